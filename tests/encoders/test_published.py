"""Real encoders and encoder-decoders from the hub. The large ones run under `make test-large`."""

import runpy
import sys

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import edgellm
from edgellm.analysis.drift.passages import default_text
from tests.support import ROOT, needs_gigabytes

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ARTICLE = (
    "The Eiffel Tower is a wrought-iron tower in Paris, France. Gustave Eiffel's company designed "
    "and built it from 1887 to 1889, as the entrance to a World's Fair. It is 330 metres tall, and "
    "was the tallest structure in the world until the Chrysler Building in New York was finished "
    "in 1930. Nearly seven million people climb it every year. It is painted again every seven "
    "years, which takes sixty tonnes of paint."
)
TEXTS = [*ARTICLE.split(". "), "Café, naïve, 東京 and 🦜", "Short"]


def test_minilm_embeds_as_its_library_does_and_int8_stays_close(published):
    expected = SentenceTransformer(MINILM).encode(TEXTS)
    np.testing.assert_allclose(edgellm.load(published(MINILM)).embed(TEXTS), expected, atol=1e-5)
    edgellm.testing.assert_drift(
        published(MINILM, "int8"), text=default_text(), min_agreement=0.999, chunks=4
    )


def test_the_reranker_scores_as_its_library_does(published):
    expected = CrossEncoder(RERANKER).predict([("How tall is it?", text) for text in TEXTS])
    actual = edgellm.load(published(RERANKER)).rerank("How tall is it?", TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def outputs_of(kind, source, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(source)(*texts, return_tensors="pt")
    with torch.no_grad():
        return inputs.input_ids[0].tolist(), kind.from_pretrained(source)(**inputs)


@needs_gigabytes
def test_named_entities(scratch):
    source = "dslim/bert-base-NER"
    ids, expected = outputs_of(transformers.AutoModelForTokenClassification, source, ARTICLE)
    model = edgellm.load(edgellm.export(source, scratch / "bundle"))
    assert model.text.encode(ARTICLE) == ids
    np.testing.assert_allclose(model.head(ids), expected.logits[0], atol=1e-4)
    pipeline = transformers.pipeline("token-classification", source, aggregation_strategy="first")
    found = [(e.label, e.start, e.end) for e in model.classify([ARTICLE])[0]]
    assert found == [(e["entity_group"], e["start"], e["end"]) for e in pipeline(ARTICLE)]


@needs_gigabytes
def test_extractive_answers(scratch):
    source, question = "distilbert/distilbert-base-cased-distilled-squad", "How tall is the tower?"
    ids, expected = outputs_of(
        transformers.AutoModelForQuestionAnswering, source, question, ARTICLE
    )
    model = edgellm.load(edgellm.export(source, scratch / "bundle"))
    both = torch.stack([expected.start_logits[0], expected.end_logits[0]], dim=1)
    np.testing.assert_allclose(model.head(ids), both, atol=1e-4)
    first, last = both.argmax(0).tolist()
    assert model.answer(question, ARTICLE).text == model.text.decode(list(ids[first : last + 1]))
    context = "Bread is made of flour and water. " * 200 + ARTICLE
    answer = model.answer(question, context)
    assert "330 metres" in answer.text == context[answer.start : answer.end]


@needs_gigabytes
@pytest.mark.parametrize("source", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_masked_words(source, scratch):
    model = edgellm.load(edgellm.export(source, scratch / "bundle"))
    text = f"The capital of France is {model.manifest.special_tokens['mask_token']}."
    ids, expected = outputs_of(transformers.AutoModelForMaskedLM, source, text)
    np.testing.assert_allclose(model.head(ids), expected.logits[0], atol=1e-3)
    assert model.fill([text])[0][0][0].label.lower() == "paris"


def assert_replies_as_transformers(source, folder, prompt, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    most = None if "bart" in source else 64  # BART's own config has a length, and four beams
    limit = {"max_new_tokens": most} if most else {}
    expected = reference.generate(**tokenizer(prompt, return_tensors="pt"), **limit, **options)[0]
    reply = edgellm.load(folder).generate(prompt, max_tokens=most, **options)
    text = "".join(reply)
    assert (
        reply.ids == expected[1:].tolist()[: len(reply.ids)] and len(reply.ids) >= len(expected) - 2
    )
    assert text == tokenizer.decode(expected, skip_special_tokens=True)


def test_flan_t5_replies_as_transformers(published):
    source = "google/flan-t5-small"
    prompt = "Translate to German: The tower is painted every year."
    assert_replies_as_transformers(source, published(source), prompt)


@needs_gigabytes
@pytest.mark.parametrize(
    ("source", "task", "options"),
    [("google-t5/t5-small", "summarize: ", {"num_beams": 4}), ("facebook/bart-large-cnn", "", {})],
    ids=["t5", "bart"],
)
def test_beam_search_summarizes_as_transformers(source, task, options, scratch):
    folder = edgellm.export(source, scratch / "bundle")
    assert_replies_as_transformers(source, folder, task + ARTICLE, **options)


@pytest.mark.large
def test_the_example_answers_from_a_folder_and_cites_it(published, tmp_path, monkeypatch, capsys):
    (tmp_path / "tower.txt").write_text(ARTICLE)
    (tmp_path / "bread.md").write_text("Bread is made of flour and water.\n\nBake it for an hour.")
    models = [
        published(MINILM, "int8"),
        published(RERANKER),
        published("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "How tall is the Eiffel Tower?", *models])
    runpy.run_path(str(ROOT / "examples" / "ask_folder.py"), run_name="__main__")
    answer, sources = capsys.readouterr().out.split("Sources:")
    assert "330" in answer and "[1] tower.txt" in sources
