"""Messages, templates and tools, against transformers' `apply_chat_template`."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage
from transformers import PreTrainedTokenizerFast

from edgellm import EdgellmError
from edgellm.errors import TooLong
from edgellm.runtime.text.chats import ChatTokenizer
from edgellm.runtime.text.masking import SpecialTokenMask
from edgellm.runtime.text.messages import checked_messages
from edgellm.runtime.text.tokenizer import TextTokenizer
from tests.support import END, TEMPLATE, byte_fallback_tokenizer

USER = {"role": "user", "content": "the cat"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums <end>"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
SENT_CALL = CALL | {"function": {"name": "add", "arguments": '{"a": 1}'}}
WITH_CALLS = (
    "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}"
    "{% if 'tool_calls' in m %}[{{ m.tool_calls[0].function | tojson }}]{% endif %}"
    "<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def tokenizers_with(default, tool_use=None, special=()):
    tokenizer = byte_fallback_tokenizer()
    tokenizer.add_special_tokens(list(special))
    text = TextTokenizer(tokenizer.to_str().encode(), 1024)
    templates = {"chat_template.jinja": default, "chat_template.tool_use.jinja": tool_use}
    files = {name: source.encode() for name, source in templates.items() if source}
    return text, ChatTokenizer(text, files, {"bos_token": "<s>"})


def reference(template, messages, **options):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_fallback_tokenizer(), bos_token="<s>")
    return tokenizer.apply_chat_template(messages, chat_template=template, **options)


def test_a_finished_chat_has_the_tokens_of_transformers():
    messages = [
        USER | {"tool_calls": None},
        {"role": "assistant", "content": " the cat "},
        USER,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "夢"},
    ]
    expected = reference(WITH_CALLS, messages)
    _, chats = tokenizers_with(WITH_CALLS)
    assert chats.encode(messages, add_generation_prompt=False) == expected["input_ids"]


def test_messages_come_in_each_form_that_openai_and_data_sets_use():
    parts = [{"type": "text", "text": "a", "image": None}, {"type": "text", "text": "b"}]
    given = [
        {"role": "user", "content": parts, "tool_calls": [], "name": None},
        ChatCompletionMessage(role="assistant", tool_calls=[SENT_CALL]),
        {"role": "tool", "content": {"sum": "夢"}},
    ]
    expected = [
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": '{"sum": "夢"}'},
    ]
    assert checked_messages(given) == expected == checked_messages(expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"content": [{"type": "image_url"}]}, "type 'image_url'"),
        ({"content": [{"type": "input_audio"}]}, "type 'input_audio'"),
        ({"content": ["a"]}, "type 'str'"),
        ({"content": [{"type": "text"}]}, "its 'text'"),
        ({"content": None}, "its 'content'"),
        ({"content": 3}, "its 'content'"),
        ({"role": None}, "its 'role'"),
        ({"tool_calls": "add"}, "its 'tool_calls'"),
        ({"tool_calls": [{"function": {}}]}, "its 'tool_calls'"),
    ],
)
def test_a_bad_message_is_refused_by_number_and_cause(changes, cause):
    with pytest.raises(EdgellmError, match=f"Message 2 .*{cause}"):
        checked_messages([USER, USER | changes])


@pytest.mark.parametrize("given", [TOOLS[0], [len], "add"])
def test_tools_are_a_list_of_objects(given):
    with pytest.raises(EdgellmError, match="tools must be a list"):
        tokenizers_with(WITH_CALLS)[1].encode([USER], given)


def test_tools_that_a_template_would_drop_are_described_with_one_notice(caplog):
    text, chats = tokenizers_with(TEMPLATE)
    for _ in range(2):
        ids = chats.encode([USER], TOOLS)
        assert re.match(r"system: .*Sums <end>.*user: the cat", text.decode(ids), re.DOTALL)
        assert ids.count(END) == 2
    assert caplog.text.count("no place for tools") == 1


def test_the_server_keeps_earlier_calls_when_no_tools_choose_their_template():
    text, chats = tokenizers_with(TEMPLATE, WITH_CALLS)
    history = [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    assert chats.with_json_calls(history, TOOLS) == (history, TOOLS)
    assert '"name": "add"' in text.decode(chats.encode(*chats.with_json_calls(history, [])))


@pytest.mark.parametrize(
    ("messages", "offered"),
    [
        ([USER | {"content": "<s>" * 10**5}], None),
        ([USER] * 10**4, None),
        ([USER], [{"description": ["<s>" * 10**5]}]),
    ],
    ids=["content", "messages", "tools"],
)
def test_an_oversized_chat_is_neither_masked_nor_rendered(messages, offered, monkeypatch):
    monkeypatch.delattr(SpecialTokenMask, "masked")
    with pytest.raises(TooLong):
        tokenizers_with("{{ raise_exception('rendered') }}")[1].encode(messages, offered)


def test_reasoning_that_the_template_drops_may_be_longer_than_the_context():
    text, chats = tokenizers_with(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    text.tokenizer.add_tokens(["x" * 100])
    reply = {"role": "assistant", "content": "c" * 20_000 + "</think> b "}
    assert text.decode(chats.encode([USER, reply, USER])) == "the cat b the cat"


def test_masks_do_not_lengthen_what_is_tokenized(monkeypatch):
    text, chats = tokenizers_with("{{ messages[0].content }}")
    lengths = []
    encode = text.encode_with_offsets
    monkeypatch.setattr(text, "encode_with_offsets", lambda t: lengths.append(len(t)) or encode(t))
    chats.encode([USER | {"content": "<s>" * 100}])
    assert lengths == [300]


SPECIAL = [".", "<a>", "<ab>", "<<a>>", "a>b", "[" * 40 + "a", "[" * 40 + "b"]


@given(st.lists(st.sampled_from([*SPECIAL, "<", "a", ">", "b", "["]), max_size=8).map("".join))
def test_no_spelling_of_a_special_token_becomes_one(content):
    text, chats = tokenizers_with("{{ messages[0].content }}", special=SPECIAL)
    ids = chats.encode([USER | {"content": content}])
    assert text.decode(ids) == content and not text.special.keys() & ids
