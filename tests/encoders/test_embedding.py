"""Embeddings and scores against sentence-transformers, on tiny models."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from click import ClickException
from click.testing import CliRunner
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import edgellm
from edgellm import EdgellmError
from edgellm.cli import encoders, main
from tests.support import edit_json

TEXTS = ["a", "the cat sat on the mat", "ABC, or not?", "word " * 12, ""]
ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="session")
def embedder(checkpoint, once):
    def save(folder):
        encoder = modules.Transformer(str(checkpoint("bert-masked")), max_seq_length=70)
        pooling = modules.Pooling(64, ALL_MODES, include_prompt=False)
        SentenceTransformer(
            modules=[encoder, pooling, modules.Dense(384, 20), modules.Normalize()],
            prompts={"query": "ask: ", "document": "tell me: "},
            default_prompt_name="query",
            truncate_dim=12,
        ).save(str(folder), create_model_card=False)

    source = once("embedder", save)
    return source, once("embedder-bundle", lambda folder: edgellm.export(source, folder))


@pytest.mark.parametrize("prompt_name", [None, "document"])
def test_a_folder_embeds_as_its_library_does(prompt_name, embedder):
    expected = SentenceTransformer(str(embedder[0])).encode(TEXTS, prompt_name=prompt_name)
    actual = edgellm.load(embedder[1]).embed(TEXTS, prompt_name=prompt_name)
    assert actual.shape == (5, 12) and actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_first_layout_of_those_files_and_a_bare_checkpoint(checkpoint, bundle, tmp_path):
    bare = SentenceTransformer(str(checkpoint("bert"))).encode(TEXTS)
    np.testing.assert_allclose(edgellm.load(bundle("bert")).embed(TEXTS), bare, atol=1e-5)

    source = shutil.copytree(checkpoint("bert"), tmp_path / "source")
    (source / "1_Pooling").mkdir()
    listed = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(listed)
        ],
        "sentence_bert_config.json": {"max_seq_length": 30, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_cls_token": True}
        | {"pooling_mode_mean_tokens": False},
    }
    for name, content in files.items():
        (source / name).write_text(json.dumps(content))
    model = edgellm.load(edgellm.export(source, tmp_path / "bundle"))
    expected = SentenceTransformer(str(source)).encode(TEXTS)
    np.testing.assert_allclose(model.embed(TEXTS, truncate=True), expected, atol=1e-5)
    with pytest.raises(EdgellmError, match="Text 4 has 50 tokens, and this model takes 30"):
        model.embed(TEXTS)

    files["modules.json"][2]["type"] = "sentence_transformers.models.LSTM"
    (source / "modules.json").write_text(json.dumps(files["modules.json"]))
    with pytest.raises(EdgellmError, match="the module LSTM"):
        edgellm.export(source, tmp_path / "bundle")


def test_quantizing_a_bundle_keeps_its_pooling_and_is_calibrated(embedder, tmp_path):
    calibrated = edgellm.quantize(embedder[1], tmp_path / "int4")
    plain = edgellm.quantize(embedder[1], tmp_path / "rtn", method="rtn")
    assert calibrated.calibration and edgellm.load(calibrated).embed(TEXTS).shape == (5, 12)
    better, worse = (
        edgellm.measure_drift(folder, embedder[0], chunks=4) for folder in (calibrated, plain)
    )
    assert better.measure == "mean_cosine"
    assert worse.agreement < better.agreement < 1


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_other_texts_change_no_embedding(precision, bundle, kernels):
    model, short = edgellm.load(bundle("bert", precision)), "a short one"
    beside = model.embed(["word " * 49, short, *["b c d"] * 120])
    limit = 0.02 if (precision, kernels) == ("int8", "0") else 1e-5  # its sums change their order
    np.testing.assert_allclose(beside[1], model.embed([short])[0], atol=limit)
    assert model.embed([]).shape == (0, 64)


def test_rerank_gives_the_scores_of_a_cross_encoder(checkpoint, bundle):
    expected = CrossEncoder(str(checkpoint("bert-reranker"))).predict(
        [("cat", t) for t in TEXTS[:4]]
    )
    actual = edgellm.load(bundle("bert-reranker")).rerank("cat", TEXTS[:4])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_pair_has_no_types_if_its_tokenizer_keeps_them_from_the_model(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("bert-reranker"), tmp_path / "source")
    edit_json(source / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    typed, plain = (
        CrossEncoder(str(folder)).predict([("cat", "a dog")])
        for folder in (checkpoint("bert-reranker"), source)
    )
    assert abs(typed - plain) > 1e-3
    model = edgellm.load(edgellm.export(source, tmp_path / "out"))
    np.testing.assert_allclose(model.rerank("cat", ["a dog"]), plain, atol=1e-5)


def test_dpr_embeds_by_its_projected_first_token(bundle):
    model = edgellm.load(bundle("dpr-question"))
    np.testing.assert_allclose(
        model.embed(["a b"])[0], model.head(model.text.encode("a b"))[0], atol=1e-5
    )
    assert model.embed(["a b"]).shape == (1, 20)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert", lambda m: m.embed("one text"), "list of texts"),
        ("bert", lambda m: m.embed(["a", None]), "Text 2 is not a string"),
        ("bert", lambda m: m.embed(["\udcff"]), "not valid UTF-8"),
        ("bert", lambda m: m.embed(["a"], prompt_name="query"), "no prompt called"),
        ("bert", lambda m: m.encode([5] * 201), "context of 200"),
        ("bert", lambda m: m.encode([5, 6], [0, 2]), "from 0 to 1"),
        ("bert", lambda m: m.generate("a"), "Use `embed`"),
        ("bert", lambda m: m.rerank("a", ["b"]), "cannot rerank"),
        ("bert-sequence", lambda m: m.rerank("a", ["b"]), "3 labels"),
        ("bert-reranker", lambda m: m.rerank("a", ["b " * 300]), "--truncate"),
        ("bert-masked", lambda m: m.fill(["no mask"]), r"has no \[MASK\]"),
        ("bert-answer", lambda m: m.answer("why?", " "), "context is empty"),
        ("llama-gqa-tied", lambda m: m.embed(["a"]), "Use `generate`"),
        ("llama-gqa-tied", lambda m: m.start([5]), "takes no ids"),
        ("t5", lambda m: m.start(), "needs its source"),
    ],
)
def test_a_wrong_call_names_the_right_one(name, call, message, bundle):
    with pytest.raises(EdgellmError, match=message):
        call(edgellm.load(bundle(name)))


@pytest.mark.parametrize(
    "change",
    [
        {"is_decoder": True},
        {"position_embedding_type": "relative_key"},
        {"architectures": ["BertLMHeadModel"]},
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(change, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("bert"), tmp_path / "source")
    edit_json(source / "config.json", **change)
    with pytest.raises(EdgellmError, match=next(iter(change))):
        edgellm.export(source, tmp_path / "bundle")


def command(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


def test_texts_come_alike_from_arguments_a_file_and_stdin(bundle, tmp_path):
    folder, saved = bundle("bert"), b"\xef\xbb\xbfa cat\r\n\r\nthe dog \r\n"
    (tmp_path / "texts.txt").write_bytes(saved)
    given = command("embed", folder, "a cat", "the dog").stdout
    np.testing.assert_allclose(
        np.loadtxt(given.splitlines()), edgellm.load(folder).embed(["a cat", "the dog"]), rtol=1e-6
    )
    assert command("embed", folder, "--file", tmp_path / "texts.txt").stdout == given
    assert command("embed", folder, input=saved).stdout == given
    rows = json.loads(command("embed", folder, "a cat", "the dog", "--json").stdout)
    assert [row["text"] for row in rows] == ["a cat", "the dog"]
    assert "not UTF-8" in command("embed", folder, input=b"caf\xe9").stderr
    assert "no text" in command("embed", folder, input=b"\n").stderr
    assert "file of records" in command("embed", folder, "--file", "texts.JSONL").stderr


@pytest.mark.parametrize("arguments", [["embed"], ["rerank", "cat"], ["classify"]])
def test_a_closed_stream_gets_an_error(arguments, monkeypatch):
    name, *rest = arguments
    with open(os.open(os.devnull, os.O_WRONLY)) as unreadable:  # noqa: PTH123
        # Python sets a stream to None if it starts with that stream closed.
        for stream, value, message in [
            ("stdin", None, "Give some texts"),
            ("stdin", unreadable, "Cannot read"),
            ("stdout", None, "Stdout is closed"),
        ]:
            with monkeypatch.context() as patch, pytest.raises(ClickException, match=message):
                patch.setattr(sys, stream, value)
                main([name, "unread", *rest], standalone_mode=False)


def test_input_past_the_limits_is_refused_before_the_model_is_read(monkeypatch):
    monkeypatch.setattr(encoders, "_MAX_CHARACTERS", 100)
    monkeypatch.setattr(encoders, "_MAX_TEXTS", 3)
    assert "NUL bytes" in command("embed", "unread", "--file", "/dev/zero").stderr
    assert "over 100 characters" in command("embed", "unread", input="a" * 101).stderr
    assert "over 3 texts" in command("embed", "unread", "--file", "-", input="a\n" * 4).stderr


def test_a_passage_stays_one_field_of_one_line(bundle):
    printed = command("rerank", bundle("bert-reranker"), "cat", "a\tb\nc").stdout
    assert printed.split("\t")[1] == "a b c\n"


def test_the_counts_are_of_the_tokens_that_the_model_read(embedder, bundle):
    model = edgellm.load(embedder[1])
    assert model.embed_counted(["ab", "a " * 9999], truncate=True)[1] == len("[ask:ab]") + 70
    assert edgellm.load(bundle("bert-reranker")).rerank_counted("a", ["b", "cd"])[1] == 5 + 6


def test_rerank_and_classify_print_their_findings(bundle):
    ranked = json.loads(
        command("rerank", bundle("bert-reranker"), "cat", *TEXTS[:4], "--json").stdout
    )
    assert [row["score"] for row in ranked] == sorted(
        (row["score"] for row in ranked), reverse=True
    )
    assert all(row["text"] == TEXTS[row["index"]] for row in ranked)
    (labels,) = json.loads(command("classify", bundle("bert-sequence"), "a cat", "--json").stdout)
    assert {label["label"] for label in labels} == {"O", "B-PLACE", "I-PLACE"}
    assert sum(label["score"] for label in labels) == pytest.approx(1)
    for name, arguments in {
        "bert-token": ["a cat", "b"],
        "bert-masked": ["a [MASK]", "[MASK] b [MASK]"],
        "bert-answer": ["a cat", "word " * 300, "--question=who?"],
    }.items():
        done = command("classify", bundle(name), *arguments)
        assert done.exit_code == 0 and len(done.stdout.splitlines()) == 2


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("bert", "mean_cosine"),
        ("bert-reranker", "rank_agreement"),
        ("bert-sequence", "label_agreement"),
        ("bert-token", "label_agreement"),
        ("bert-masked", "label_agreement"),
        ("bert-answer", "answer_agreement"),
        ("t5", "same_top_token"),
    ],
)
def test_drift_uses_the_measure_of_the_task(name, measure, bundle):
    drift = edgellm.testing.assert_drift(bundle(name), min_agreement=0.9999, chunks=1)
    assert drift.measure == measure


def test_drift_fails_a_build_by_that_measure(bundle):
    done = command("drift", bundle("bert", "int4"), "--chunks=1", "--min-agreement=0.9999")
    assert done.exit_code == 1 and "Mean cosine" in done.stdout and "below the limit" in done.stderr
    assert "has no KL" in command("drift", bundle("bert"), "--chunks=1", "--max-kl=1").stderr


@pytest.mark.parametrize("name", ["bert-masked", "deberta", "deberta-3", "t5", "flan-t5", "bart"])
def test_inspect_plan_and_bench_know_the_model(name, checkpoint, bundle):
    saved = load_file(checkpoint(name) / "model.safetensors")
    unused = 2 * 2 * 64 if name == "bart" else -2 * 64 if name == "deberta" else 0
    assert (
        edgellm.inspect(bundle(name)).parameters.total
        == sum(t.size for t in saved.values()) - unused
    )
    assert edgellm.plan(checkpoint(name), "jetson-orin-nano").best == "fp32"
    assert command("bench", bundle(name), "--prompt-tokens=20", "--new-tokens=2").exit_code == 0
