"""A damaged request gets an answer or a refusal, never a failure of the server."""

import copy
import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.support import CHAT, serving
from tests.support import WRONG_VALUES, leaves

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
SAMPLING = {
    "model": "writer",
    "max_tokens": 3,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "n": 1,
}
SAMPLING |= {
    "seed": 1,
    "stop": ["x"],
    "logit_bias": {"5": 1},
    "presence_penalty": 0.1,
    "min_p": 0.1,
}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
VALID = [
    (CHAT, SAMPLING | {"messages": HISTORY, "logprobs": True, "top_logprobs": 2}),
    (CHAT, SAMPLING | {"messages": HISTORY[:1], "response_format": FORMAT}),
    (CHAT, {"model": "writer", "max_tokens": 3, "messages": HISTORY, "tools": TOOLS}),
    (
        "/v1/completions",
        SAMPLING | {"prompt": ["a"], "regex": "a+", "stream": False, "min_tokens": 0},
    ),
    (
        "/v1/embeddings",
        {"model": "reader", "input": ["a", "b"], "dimensions": 64, "truncate": True},
    ),
    ("/v1/rerank", {"model": "reader", "query": "a", "documents": ["b", "c"], "top_n": 1}),
]


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "writer").symlink_to(bundle("gemma4-e2b"))
    (folder / "reader").symlink_to(bundle("bert-reranker"))
    with serving(folder / "writer", folder / "reader") as running:
        yield running


def status_of(server, path, content):
    with closing(server.send(path, content)) as connection:
        response = connection.getresponse()
        assert response.read()
        return response.status


@settings(max_examples=400)
@given(data=st.data(), value=WRONG_VALUES, form=st.sampled_from(["value", "value", "bytes"]))
def test_a_damaged_request(data, value, form, server):
    path, body = copy.deepcopy(data.draw(st.sampled_from(VALID)))
    if form == "value":
        places = [place for place in leaves(body) if place[1] != "max_tokens"]
        node, key = places[data.draw(st.integers(0, len(places) - 1))]
        node[key] = value
    content = bytearray(json.dumps(body).encode())
    if form == "bytes":
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    assert status_of(server, path, bytes(content)) in {200, 400, 404}


def test_the_undamaged_requests_are_answered(server):
    for path, body in VALID:
        assert server.ask(path, body)[0] == 200


def test_json_that_nests_without_end_is_refused(server):
    assert status_of(server, CHAT, b'{"messages":' + b"[" * 10**5) == 400
