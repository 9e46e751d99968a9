"""The official client against a real server."""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

import edgellm
from edgellm.runtime.text.chats import ChatTokenizer
from edgellm.runtime.text.messages import checked_messages
from edgellm.runtime.text.tool_prompt import in_plain_messages
from edgellm.server import chats, schemas
from tests.server.support import CHAT, HELLO, serving

SAMPLED = {"max_tokens": 12, "temperature": 1.5, "seed": 4}
PARAMETERS = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in "ab"
]


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    names = {"llama": "llama-gqa-tied", "bert": "bert", "ranker": "bert-reranker", "t5": "t5"}
    for name, case in names.items():
        (folder / name).symlink_to(bundle(case))
    with serving(*(f"{folder / name}/" for name in names)) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as running:
        yield running


@pytest.fixture(scope="module")
def model(bundle):
    return edgellm.load(bundle())


def test_models_and_health(client, server):
    assert [entry.id for entry in client.models.list()] == ["llama", "bert", "ranker", "t5"]
    assert client.models.retrieve("bert").object == "model"
    assert server.ask("/health")[1]["status"] == "ok"
    with pytest.raises(openai.NotFoundError, match="There is llama, bert") as caught:
        client.chat.completions.create(model="other", messages=HELLO)
    assert caught.value.code == "model_not_found"


def test_chat_whole_and_streamed(client, model):
    expected = model.chat(HELLO, **SAMPLED)
    text, options = "".join(expected), SAMPLED | {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(model="llama", messages=HELLO, n=2, **options)
    type(whole).model_validate(whole.to_dict())
    first, second = whole.choices
    assert (first.message.role, first.message.content) == ("assistant", text)
    assert (first.finish_reason, second.index) == (expected.finish_reason, 1)
    assert second.message.content != text
    assert [len(token.top_logprobs) for token in first.logprobs.content] == [2] * len(expected.ids)

    with client.chat.completions.stream(
        model="llama", messages=HELLO, stream_options={"include_usage": True}, **options
    ) as stream:
        for event in stream:
            if event.type == "chunk":
                type(event.chunk).model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == text
    usage = streamed.usage
    assert usage.prompt_tokens == len(expected.prompt_ids)
    assert usage.completion_tokens == len(expected.ids)
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_completions(client, model, bundle):
    replies = [model.generate(prompt, **SAMPLED) for prompt in ("the", "a b")]
    texts = ["".join(reply) for reply in replies]
    whole = client.completions.create(model="llama", prompt=["the", "a b"], logprobs=1, **SAMPLED)
    type(whole).model_validate(whole.to_dict())
    assert [choice.text for choice in whole.choices] == texts
    assert len(whole.choices[0].logprobs.token_logprobs) == len(replies[0].ids)
    chunks = client.completions.create(model="llama", prompt="the", stream=True, **SAMPLED)
    assert "".join(chunk.choices[0].text for chunk in chunks) == texts[0]
    beams = "".join(edgellm.load(bundle("t5")).generate("the", num_beams=3, max_tokens=16))
    answer = client.completions.create(model="t5", prompt="the", extra_body={"num_beams": 3})
    assert answer.choices[0].text == beams


def test_every_text_part_is_used_in_order(client, model):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages = [{"role": "developer", "content": parts}, *HELLO]
    answer = client.chat.completions.create(model="llama", messages=messages, **SAMPLED)
    expected = model.chat([{"role": "system", "content": "one\ntwo"}, *HELLO], **SAMPLED)
    assert answer.choices[0].message.content == "".join(expected)


def test_structured_output(client):
    class Light(pydantic.BaseModel):
        on: bool

    answer = client.chat.completions.parse(model="llama", messages=HELLO, response_format=Light)
    assert isinstance(answer.choices[0].message.parsed, Light)


def test_demanded_tool_calls_meet_their_schema_and_can_be_answered(client):
    ask = {"model": "llama", "tools": TOOLS, "temperature": 1, "seed": 1}
    choice = client.chat.completions.create(messages=HELLO, tool_choice="required", **ask).choices[
        0
    ]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)

    named = {"type": "function", "function": {"name": "b"}}
    with client.chat.completions.stream(messages=HELLO, tool_choice=named, **ask) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [call.function.name for call in message.tool_calls] == ["b"]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "21"}
    answer = client.chat.completions.create(messages=[*HELLO, message, result], max_tokens=3, **ask)
    assert answer.usage.completion_tokens == 3


CALL = '{"name": "a", "arguments": {"unit": "C"}}'


@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        ("No <tool here", "No <tool here", 0),
        ('{"name": "Ann"}', '{"name": "Ann"}', 0),
        (f"Wait.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Wait.", 2),
        (f"[{CALL}]", None, 1),
        (CALL.replace("arguments", "parameters"), None, 1),
    ],
)
def test_calls_that_a_model_chooses_to_make(written, content, calls, model):
    grammar = f"start: {json.dumps(written)}"  # which makes the random model write it
    body = {"model": "m", "messages": HELLO, "tools": TOOLS, "grammar": grammar}
    (answer,) = chats.chat(model, schemas.parsed(json.dumps(body).encode(), schemas.Chat), bool)
    (choice,) = answer["choices"]
    assert choice["message"]["content"] == content
    called = [call["function"] for call in choice["message"].get("tool_calls", [])]
    assert called == [{"name": "a", "arguments": '{"unit": "C"}'}] * calls
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


def test_a_malformed_call_is_written_again_under_its_schema(client):
    broken = {"grammar": 'start: "<tool_call>{name"'}
    answer = client.chat.completions.create(
        model="llama", messages=HELLO, tools=TOOLS, parallel_tool_calls=False, extra_body=broken
    )
    (call,) = answer.choices[0].message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)


def test_a_template_with_tools_is_used_and_tools_stay_text(model):
    template = (
        b"{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        b"{{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    )
    native = ChatTokenizer(model.text, {"chat_template.jinja": template}, {})
    assert native.with_json_calls(HELLO, TOOLS) == (HELLO, TOOLS)
    assert model.chats.with_json_calls(HELLO, TOOLS) == (in_plain_messages(HELLO, TOOLS), [])
    assert "<end>" in model.text.decode(native.encode(HELLO, [{"description": "<end>"}]))


def test_embeddings_and_reranking(client, bundle):
    texts = ["a cat", "a dog, a cat", "b"] * 30
    expected = edgellm.load(bundle("bert")).embed(texts)
    for options in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="bert", input=texts, **options)
        np.testing.assert_allclose([row.embedding for row in answer.data], expected, atol=1e-5)
    assert answer.usage.prompt_tokens == 30 * (6 + 11 + 3)

    scores = edgellm.load(bundle("bert-reranker")).rerank("cat", texts[:3])
    body = {"model": "ranker", "query": "cat", "documents": texts[:3], "top_n": 2}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    assert [result["index"] for result in results] == np.argsort(-scores)[:2].tolist()
    assert results[0]["relevance_score"] == pytest.approx(scores.max(), abs=1e-5)


def chat(**changes):
    return CHAT, {"model": "llama", "messages": HELLO} | changes


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (CHAT, b"{", 400, "not valid"),
        (CHAT, b"[" * 100_000, 400, "not valid"),
        (CHAT, b'{"model": "\xff"}', 400, "not valid"),
        (*chat(modalities=["audio"]), 400, "modalities"),
        (*chat(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), 400, "image_url"),
        (*chat(messages=[{"role": "king", "content": ""}]), 400, "messages[0].role"),
        (*chat(messages=[{"role": "user", "content": "c" * 2000}], stream=True), 400, "context"),
        (*chat(options={}), 400, "options"),
        (*chat(json_schema={}), 400, "json_schema"),
        (*chat(temperature=-1), 400, "temperature"),
        (*chat(tool_choice="required"), 400, "tool_choice"),
        (*chat(regex="(", stream=True), 400, "regex"),
        (*chat(model="bert"), 400, "cannot write text"),
        ("/v1/completions", {"model": "llama", "prompt": "a", "echo": True}, 400, "echo"),
        ("/v1/embeddings", {"model": "bert", "input": "a " * 900}, 400, "truncate"),
        ("/v1/embeddings", {"model": "bert", "input": "a", "dimensions": 3}, 400, "dimensions"),
        ("/v1/embeddings", {"model": "llama", "input": "a"}, 400, "cannot embed"),
        ("/v1/images", {}, 404, "/v1/images"),
        (CHAT, None, 405, "GET"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_their_cause(path, body, status, message, server):
    actual, answer = server.ask(path, body)
    assert actual == status
    assert message in answer["error"]["message"]


def answer_to(model, **changes):
    body = json.dumps({"model": "m", "messages": HELLO} | changes).encode()
    return next(chats.chat(model, schemas.parsed(body, schemas.Chat), bool))["choices"][0]


def test_tools_beside_a_response_format_leave_both_open(model):
    form = {"type": "json_schema", "json_schema": {"schema": PARAMETERS, "strict": None}}
    choices = [
        answer_to(model, tools=TOOLS, response_format=form, temperature=2, seed=seed)
        for seed in range(20)
    ]
    assert {choice["finish_reason"] for choice in choices} == {"stop", "tool_calls"}


def test_only_a_strict_function_needs_a_schema_that_can_be_enforced(model):
    parameters = {"properties": {"x": {"type": "array", "uniqueItems": True}}}
    function = {"name": "f", "description": None, "parameters": parameters, "strict": None}
    tool, closing = (
        {"type": "function", "function": function},
        {ord("}") + 4: 100, ord("]") + 4: 100},
    )
    choice = answer_to(model, tools=[tool], tool_choice="required", logit_bias=closing)
    assert choice["finish_reason"] == "tool_calls"
    function["strict"] = True
    with pytest.raises(edgellm.EdgellmError, match=r"f is strict.*uniqueItems"):
        answer_to(model, tools=[tool])


def test_a_history_of_calls_becomes_turns_that_alternate():
    call = {"id": "1", "function": {"name": "a", "arguments": "{bad"}}
    result = {"role": "tool", "content": "No"}
    given = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result, result, *HELLO]
    plain = in_plain_messages(checked_messages(given), TOOLS)
    assert [message["role"] for message in plain] == ["system", "user", "assistant", "user"]
    assert "{bad" in plain[2]["content"]


def test_a_top_p_of_zero_is_greedy(model):
    assert answer_to(model, top_p=0, max_tokens=9) == answer_to(model, temperature=0, max_tokens=9)
