import json
import re

import jsonschema
import numpy as np
import pytest

import edgellm
from edgellm import EdgellmError
from tests.support import BOS, EOS

HELLO = [{"role": "user", "content": "the"}]
WORD = {"type": "string", "maxLength": 8}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"name": WORD, "age": {"type": "integer", "minimum": 0, "maximum": 130}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["red", "夢", None, 7]}, "minItems": 2, "maxItems": 5},
    {"$defs": {"w": WORD}, "anyOf": [{"$ref": "#/$defs/w"}, {"type": "boolean"}]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
]


@pytest.fixture(scope="module")
def model(bundle):
    return edgellm.load(bundle())


def test_200_of_200_replies_of_a_random_model_validate(model):
    for seed in range(200):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        reply = model.chat(HELLO, json_schema=schema, temperature=1.5, seed=seed)
        jsonschema.validate(json.loads("".join(reply)), schema)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"[0-9]{2,4}-(é|夢)"}, r"[0-9]{2,4}-(é|夢)"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= ("yes" | "no") "!"'}, "(yes|no)!"),
    ],
)
@pytest.mark.parametrize("name", ["jamba", "bart"])
def test_patterns_and_grammars(name, option, pattern, bundle):
    model = edgellm.load(bundle(name))
    for seed in range(8):
        assert re.fullmatch(
            pattern, "".join(model.generate("a", temperature=1, seed=seed, **option))
        )


def test_a_reply_that_is_cut_short_says_so(model):
    reply = model.chat(HELLO, regex="[0-9]{9}", max_tokens=4)
    assert (len("".join(reply)), reply.finish_reason) == (4, "length")


def test_logprobs_are_the_models_own(model):
    reply = model.generate("the", logprobs=3, max_tokens=4, min_tokens=4, temperature=2, seed=0)
    "".join(reply)
    logits = model.start().feed(reply.prompt_ids + reply.ids[:-1], all_logits=True)[-4:]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for token, row in zip(reply.tokens, expected, strict=True):
        assert token.logprob == pytest.approx(row[token.id], abs=1e-4)
        assert [other for other, _ in token.alternatives] == np.argsort(-row)[:3].tolist()


def test_bias_and_penalties_shift_the_choice(model):
    def ids(**options):
        reply = model.generate("the", max_tokens=30, min_tokens=30, **options)
        "".join(reply)
        return reply.ids

    assert set(ids(logit_bias={270: 100})) == {270}
    both = {270: 100, 271: 100, BOS: -100, EOS: -100}
    assert abs(ids(logit_bias=both, frequency_penalty=2).count(270) - 15) <= 2
    assert len(set(ids(presence_penalty=2))) > len(set(ids(presence_penalty=-2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": 3}, "Expected `str.* at `regex`"),
        ({"grammar": "start: missing"}, "grammar cannot be used"),
        ({"grammar": "root ::= ("}, "grammar cannot be used"),
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {}, "regex": "a"}, "only one of json_schema and regex"),
        ({"regex": "a", "num_beams": 2}, "Beam search takes no"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {9999: 1}}, "logit_bias"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
    ],
)
def test_what_cannot_be_held_to_is_refused(options, message, model):
    with pytest.raises(EdgellmError, match=message):
        model.chat(HELLO, **options)
