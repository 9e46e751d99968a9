"""Drift on files of records."""

import json
import shutil

import pytest
import torch
from torch.nn import functional
from transformers import AutoTokenizer

import edgellm
from edgellm import EdgellmError
from edgellm.analysis.drift.passages import choose_passages, documents_of
from edgellm.data.layouts import Chat
from tests.support import BOS, TEMPLATE, bundle_logits, reference_logits


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


CHATS = [chat("the sky", "is blue by day"), chat("a cat", "purrs", "and a dog", "barks at the cat")]


@pytest.fixture
def chats_file(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("\n".join(json.dumps({"messages": messages}) for messages in CHATS))
    return path


@pytest.fixture
def model(bundle):
    return edgellm.load(bundle())


def test_chats_are_scored_as_transformers_renders_them(chats_file, bundle, checkpoint):
    source, model = checkpoint("llama-gqa-tied"), edgellm.load(bundle(precision="int4"))
    tokenizer, divergences = AutoTokenizer.from_pretrained(source), []
    for messages in CHATS:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        ours, theirs = (
            torch.tensor(logits[len(ids) // 2 :]).double().log_softmax(1)
            for logits in (bundle_logits(model, ids[:-1]), reference_logits(source, ids[:-1]))
        )
        divergences += functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)

    drift = edgellm.testing.assert_drift(model.bundle.folder, text=chats_file, max_kl=1)
    assert (drift.tokens, drift.passages_in_words) == (len(divergences), "2 chats")
    assert drift.mean_kl == pytest.approx(float(torch.stack(divergences).mean()), rel=1e-3)
    prompts = (tokenizer.apply_chat_template(c[:-1], add_generation_prompt=True) for c in CHATS)
    expected = {tokenizer.decode(p["input_ids"], skip_special_tokens=True) for p in prompts}
    assert {run.prompt for run in drift.greedy} == expected and drift.blame


def test_a_long_chat_is_scored_at_its_end(model, checkpoint):
    messages = chat("instructions " * 1000, "the reply")  # past the model's context
    (passage,) = choose_passages(model, [Chat(messages)], 1)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint("llama-gqa-tied"))
    whole = tokenizer.apply_chat_template(messages)["input_ids"]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert (passage.ids, passage.prompt) == ([BOS, *whole[-511:]], [BOS, *prompt[-511:]])


def test_chunks_bound_the_chats_and_their_tokens(model):
    assert len(choose_passages(model, [Chat(CHATS[0])] * 100, 2)) == 8
    assert len(choose_passages(model, [Chat(chat("x" * 280, "b"))] * 100, 2)) == 3


def test_texts_run_on_and_are_never_formatted_twice(model):
    formatted = Chat(chat("<s>user: a<end>", "b"), joined="<s>user: a<end>b")
    (passage,) = choose_passages(model, [formatted, "the end"], 1)
    assert passage.ids == model.text.encode("<s>user: a<end>b\n\nthe end", add_special_tokens=False)


def with_template(template, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "source")
    path = source / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    return edgellm.load(edgellm.export(source, tmp_path / "out"))


def test_a_model_without_a_template_gets_plain_text(checkpoint, tmp_path):
    model, path = with_template(None, checkpoint, tmp_path), tmp_path / "a.json"
    path.write_text(json.dumps([{"prompt": "the sky is", "completion": " blue"}, CHATS[0]]))
    (passage,) = choose_passages(model, documents_of(path, 1), 1)
    expected = "the sky is blue\n\nuser: the sky\nassistant: is blue by day"
    assert passage.ids == model.text.encode(expected)


def test_chats_that_the_template_refuses(chats_file, checkpoint, tmp_path, caplog):
    refusal = "{% if messages | length > 2 %}{{ raise_exception('One turn only') }}{% endif %}"
    model = with_template(refusal + TEMPLATE, checkpoint, tmp_path)
    documents = documents_of(chats_file, 1)
    assert len(choose_passages(model, documents, 1)) == 1
    assert "Skipped 1 of 2 chats. The first is on line 2" in caplog.text
    with pytest.raises(EdgellmError, match=r"None of the chats.*line 2.*One turn only"):
        choose_passages(model, documents[1:], 1)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("bert", [message["content"] for messages in CHATS for message in messages]),
        ("t5", ["the sky", "a cat\npurrs\nand a dog"]),
    ],
)
def test_encoders_get_messages_and_encoder_decoders_prompts(name, texts, chats_file, bundle):
    plain = chats_file.with_name("texts.json")
    plain.write_text(json.dumps(texts))
    found = edgellm.measure_drift(bundle(name, "int4"), text=chats_file)
    assert found.texts == len(texts)
    assert found == edgellm.measure_drift(bundle(name, "int4"), text=plain)


def test_a_string_is_the_text_itself(chats_file, caplog):
    assert documents_of(chats_file.read_text(), 1) == [chats_file.read_text()]
    assert "JSON syntax included" in caplog.text
    with pytest.raises(EdgellmError, match=r"give Path\("):
        documents_of(str(chats_file), 1)
