"""Constraints and prompts past their limits are refused, and harm nothing."""

import json
import os
import re
import signal
import threading

import numpy as np
import pytest

import edgellm
from edgellm import EdgellmError
from edgellm.devices import host
from edgellm.errors import NoRoom, TooCostly, TooLong
from edgellm.runtime.sampling import constraints
from edgellm.runtime.sampling.matching import client
from edgellm.runtime.text import tokenizer as text
from tests.runtime.test_batching import letters


@pytest.fixture(scope="module")
def model(bundle):
    return edgellm.load(bundle())


def chain(length):
    links = [
        {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}}
        for at in range(length - 1)
    ]
    return {"$defs": dict(enumerate([*links, {"type": "null"}])), "$ref": "#/$defs/0"}


def nested(depth):
    schema = {}
    for _ in range(depth - 1):
        schema = {"type": "array", "items": schema}
    return schema


def rules(name, length):
    links = (f'{name}{at}: "[" {name}{at + 1}\n' for at in range(length))
    return f'start: {name}0\n{"".join(links)}{name}{length}: "]"'


@pytest.mark.parametrize(
    ("option", "first"),
    [
        ({"json_schema": chain(constraints.MOST_REFERENCES)}, "{"),
        ({"json_schema": nested(constraints.MOST_DEPTH)}, "["),
        ({"grammar": f"start: %json {json.dumps(chain(2000))}"}, "{"),
        ({"grammar": rules("r", 4000)}, "["),
        ({"grammar": rules("T", 1000)}, "["),
    ],
)
def test_deep_constraints_work_even_from_a_small_stack(option, first, model):
    replies, usual = [], threading.stack_size(512 << 10)
    try:
        thread = threading.Thread(
            target=lambda: replies.extend(model.generate("a", max_tokens=3, **option))
        )
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert replies[0][0] == first


@pytest.mark.parametrize(
    ("option", "limit"),
    [
        ({"json_schema": chain(constraints.MOST_REFERENCES + 1)}, "limit is 2,000"),
        ({"json_schema": nested(constraints.MOST_DEPTH + 1)}, "100 levels"),
        ({"json_schema": "[" * 10**5}, "100 levels"),
        ({"json_schema": {"const": "a" * 2**20}}, "limit is 1,048,576"),
        ({"regex": "a" * (2**20 + 1)}, "limit is 1,048,576"),
        ({"grammar": "a" * (2**20 + 1)}, "limit is 1,048,576"),
        ({"regex": "\ud800"}, "regex cannot be used"),
    ],
)
def test_a_constraint_past_a_limit_is_refused(option, limit, model):
    with pytest.raises(EdgellmError, match=limit):
        model.generate("a", **option)


@pytest.mark.parametrize(
    ("option", "limit"),
    [({"grammar": rules("r", 45_000)}, "64 MiB of stack"), ({"regex": "a?" * 30_000}, "256 MiB")],
    ids=["stack", "memory"],
)
def test_a_costly_constraint_is_refused_and_another_reply_goes_on(option, limit, model):
    other = model.generate("a", regex="[0-9]{5}-[a-z]{5}", speculate=False)
    written = next(other) + next(other)
    with pytest.raises(TooCostly, match=limit):
        model.generate("a", **option)
    assert re.fullmatch("[0-9]{5}-[a-z]{5}", written + "".join(other))


def test_a_token_that_takes_too_long_ends_its_reply(model, monkeypatch):
    monkeypatch.setattr(client, "_TOKEN_SECONDS", 0.002)
    ambiguous = "start: start start | /[a-z]/"  # each token costs more than the last
    with pytest.raises(TooCostly, match="for a token"):
        "".join(model.generate("a", grammar=ambiguous, min_tokens=900))


def test_replies_survive_the_loss_of_their_matchers(model):
    replies = [model.generate("a", regex=f"{n}{{4}}x", speculate=False) for n in range(3)]
    begun = [next(reply) for reply in replies]
    os.kill(model.vocabulary.matchers._idle.child.pid, signal.SIGKILL)
    assert [a + "".join(b) for a, b in zip(begun, replies, strict=True)] == [
        f"{str(n) * 4}x" for n in range(3)
    ]


class Counted:
    def __init__(self, tokenizer):
        self.tokenizer, self.lengths = tokenizer, []

    def __getattr__(self, name):
        def call(*arguments, **options):
            if name.startswith("encode"):
                self.lengths.append((name, len("".join(arguments[0]))))
            return getattr(self.tokenizer, name)(*arguments, **options)

        return call


def text_with_context(model, context):
    made = text.TextTokenizer(model.bundle.read("tokenizer.json"), context)
    made.tokenizer = Counted(made.tokenizer)
    return made


def test_an_overlong_prompt_is_read_in_pieces_and_only_past_the_context(model):
    wide = text_with_context(model, 100_000)
    with pytest.raises(TooLong, match="100,000 tokens"):
        wide.check_fits(letters(300_000))
    names, lengths = zip(*wide.tokenizer.lengths, strict=True)
    assert max(lengths) <= 8192 and sum(lengths) < 110_000
    assert "encode" not in names  # which holds the GIL


@pytest.mark.parametrize("unit", ["the", "夢", "<end>", "c"])
def test_a_prompt_that_just_fits_is_let_through(unit, model):
    prompt = "c" + unit * 30_000
    text_with_context(model, len(model.text.encode(prompt))).check_fits(prompt)


def test_no_context_lifts_the_limit_on_characters(model):
    endless = text_with_context(model, 2**31)
    endless.check_fits("a" * text.MOST_CHARACTERS)
    with pytest.raises(TooLong, match="limit is 8,388,608"):
        endless.check_fits("a" * (text.MOST_CHARACTERS + 1))
    assert not endless.tokenizer.lengths


def test_text_is_not_tokenized_without_the_memory_for_it(model, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 10**7)
    with pytest.raises(NoRoom, match="Tokenizing"):
        model.text.encode("a" * 10**6)


def test_too_many_ids_are_refused_before_they_are_listed():
    with pytest.raises(TooLong):
        text.checked_ids(np.broadcast_to(1, 2**40), 10, 1024)
