"""Folders as sentence-transformers saves them and as people edit them, against that library.

The encoder runs in Torch here, since these files change only what comes before and after it.
"""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from edgellm import EdgellmError
from edgellm.bundle.manifest import PROJECTIONS, TOKENIZER
from edgellm.checkpoints.sentence.config import TRANSFORMER_CONFIGS
from edgellm.checkpoints.sentence.pooling import ACTIVATIONS
from edgellm.models.reference.runner import Reference
from edgellm.quant.sources import read_model
from edgellm.runtime.encoders.tasks import Encoder
from edgellm.runtime.text.tokenizer import TextTokenizer
from tests.support import edit_json

TEXTS = ["a", " the cat sat on the mat\n", "ABC, or not?", "word " * 12 + "end"]
PAIRS = [("cat", text) for text in TEXTS]
TRANSFORMER, LIBRARY = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


def ours(source, adapter=None):
    original = read_model(str(source), adapter and str(adapter))
    model, text = original.model, original.text
    reference = Reference(model, original.weights)
    manifest = SimpleNamespace(
        encoding=text.encoding,
        task=model.task,
        context=model.context,
        special_tokens=text.special_tokens,
    )
    return Encoder(
        manifest,
        TextTokenizer(text.files[TOKENIZER], model.context),
        text.files.get(PROJECTIONS),
        lambda step: tuple(output.numpy() for output in reference.encode(step)),
    )


def assert_embeds_alike(folder):
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    np.testing.assert_allclose(ours(folder).embed(TEXTS, truncate=True), expected, atol=2e-5)


def assert_reranks_alike(folder, **options):
    expected = CrossEncoder(str(folder)).predict(PAIRS, **options)
    actual = ours(folder).rerank("cat", TEXTS, truncate=True, **options)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def embedder(encoder, *after, mode="cls", **options):
    first = [modules.Transformer(str(encoder)), modules.Pooling(64, mode)]
    return SentenceTransformer(modules=[*first, *after], **options)


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def edit_modules(folder, edit):
    listed = json.loads((folder / "modules.json").read_text())
    edit(listed)
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.fixture
def folder(checkpoint, once, tmp_path):
    def save(to):
        saved(embedder(checkpoint("bert"), modules.Dense(64, 20), modules.Normalize()), to)

    return shutil.copytree(once("dense-embedder", save), tmp_path / "embedder")


@pytest.fixture
def reranker(checkpoint, tmp_path):
    return saved(CrossEncoder(str(checkpoint("bert-reranker"))), tmp_path / "reranker")


@pytest.mark.parametrize("name", TRANSFORMER_CONFIGS)
def test_each_name_of_the_transformers_config_sets_the_length_and_the_case(name, folder):
    (folder / TRANSFORMER).write_text("{}")
    (folder / name).write_text('{"max_seq_length": 12, "do_lower_case": true}')
    assert_embeds_alike(folder)
    assert ours(folder).manifest.encoding.longest_text == 12


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (TRANSFORMER, {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 9}}),
        (TRANSFORMER, {"max_seq_length": 9, "processor_kwargs": {"truncation_side": "left"}}),
        (TRANSFORMER, {"max_seq_length": 30, "processing_kwargs": {"text": {"max_length": 9}}}),
        (TRANSFORMER, {"config_args": {"hidden_act": "relu"}, "model_args": {"dtype": "float32"}}),
        ("tokenizer_config.json", {"model_max_length": 9, "truncation_side": "left"}),
        (POOLING, {"pooling_mode": ["lasttoken"]}),
        (LIBRARY, {"prompts": {"a": "ask ", "b": None}, "default_prompt_name": "a"}),
        (LIBRARY, {"prompts": {}, "default_prompt_name": "query", "truncate_dim": 5}),
    ],
)
def test_a_setting_changes_the_embedding_as_it_does_there(file, changes, folder):
    before = ours(folder).embed(TEXTS)
    edit_json(folder / file, **changes)
    assert_embeds_alike(folder)
    assert not np.array_equal(before, ours(folder).embed(TEXTS, truncate=True))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_dense_layers_activation(name, folder):
    edit_json(folder / DENSE, activation_function=f"torch.nn.{name}")
    assert_embeds_alike(folder)


def test_residuals_layer_norm_and_dropout(checkpoint, tmp_path):
    norm = modules.LayerNorm(20)
    for tensor in norm.parameters():
        torch.nn.init.normal_(tensor)
    after = [
        modules.Dense(128, 20, bias=False, use_residual=True),
        modules.Dropout(0.5),
        modules.Normalize(),
        modules.Dense(20, 20, activation_function=torch.nn.GELU(), use_residual=True),
        norm,
    ]
    model = embedder(checkpoint("bert"), *after, mode=("mean", "cls"))
    model.save(str(tmp_path), create_model_card=False, safe_serialization=False)
    assert_embeds_alike(tmp_path)


def test_the_first_versions_kept_the_model_in_a_subfolder(folder):
    (inner := folder / "0_Transformer").mkdir()
    for path in [path for path in folder.glob("*.*") if path.name not in {"modules.json", LIBRARY}]:
        path.rename(inner / path.name)
    (folder / "config.json").write_text('{"__version__": "0.4.1"}')
    (inner / TRANSFORMER).write_text('{"max_seq_length": 12}')
    old = {"path": "0_Transformer", "type": "sentence_transformers.models.Transformer"}
    edit_modules(folder, lambda listed: listed[0].update(old))
    assert_embeds_alike(folder)


def test_without_modules_json_the_other_files_are_passed_over(folder, caplog):
    (folder / "modules.json").unlink()
    edit_json(folder / TRANSFORMER, max_seq_length=12)
    edit_json(folder / LIBRARY, truncate_dim=5)
    assert_embeds_alike(folder)
    assert "There is no modules.json" in caplog.text


@pytest.mark.parametrize(
    ("file", "changes", "told"),
    [
        (POOLING, {"pooling_mode_max_tokens": True}, "flags in 1_Pooling/config.json choose max"),
        (LIBRARY, {"max_seq_length": 12}, "sets max_seq_length, which is ignored"),
        (DENSE, {"scale": 2}, "sets scale, which is ignored"),
        (TRANSFORMER, {"max_seq_length": 999}, "the model has 200 positions"),
    ],
)
def test_what_the_library_passes_over_gets_a_notice(file, changes, told, folder, caplog):
    ours(folder)
    assert not [record for record in caplog.records if record.name == "edgellm"]
    edit_json(folder / file, **changes)
    assert_embeds_alike(folder)
    assert told in caplog.text


def test_weighted_layers_do_nothing_unless_the_config_asks_for_them(checkpoint, tmp_path, caplog):
    model = embedder(checkpoint("bert"))
    weighted = modules.WeightedLayerPooling(64, 2, 1)
    saved(SentenceTransformer(modules=[model[0], weighted, model[1]]), tmp_path)
    assert_embeds_alike(tmp_path)
    assert "WeightedLayerPooling is ignored" in caplog.text
    edit_json(tmp_path / "config.json", output_hidden_states=True)
    with pytest.raises(EdgellmError, match="the module WeightedLayerPooling"):
        ours(tmp_path)


def test_a_classifier_with_pooling_modules_is_an_embedder(folder, checkpoint, caplog):
    shutil.copytree(checkpoint("bert-sequence"), folder, dirs_exist_ok=True)
    assert_embeds_alike(folder)
    assert "It is read as the embedder" in caplog.text


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (LIBRARY, {"model_type": "SparseEncoder"}, "model_type SparseEncoder"),
        (LIBRARY, {"default_prompt_name": "ask"}, "no prompt called 'ask'"),
        (LIBRARY, {"truncate_dim": "64"}, "truncate_dim"),
        (TRANSFORMER, {"max_seq_length": 0}, "max_seq_length"),
        (TRANSFORMER, {"max_seq_lenght": 9}, "max_seq_lenght"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task fill-mask"),
        (TRANSFORMER, {"query_length": 32}, "query_length"),
        (TRANSFORMER, {"tokenizer_args": {"do_lower_case": False}}, "do_lower_case"),
        (TRANSFORMER, {"model_args": {"variant": "fp16"}}, "variant"),
        (TRANSFORMER, {"modality_config": {"text": {"method": "embed"}}}, "modality_config"),
        (POOLING, {"pooling_mode_cls": True}, "pooling_mode_cls"),
        (POOLING, {"pooling_mode_cls_token": "false"}, "Write true or false"),
        (POOLING, {"pooling_mode": "head"}, "'head'"),
        (DENSE, {"activation_function": "mine.Tanh"}, "activation mine.Tanh"),
        (DENSE, {"module_output_name": "scores"}, "module_output_name 'scores'"),
        (DENSE, {"bias": False}, "weights in 2_Dense"),
    ],
)
def test_a_setting_that_we_lack_or_that_is_wrong_is_named(file, changes, named, folder):
    edit_json(folder / file, **changes)
    with pytest.raises(EdgellmError, match=named):
        ours(folder)


@pytest.mark.parametrize(
    ("index", "changes", "named"),
    [
        (0, {"type": "custom_st.Transformer"}, "module custom_st.Transformer"),
        (0, {"type": "sentence_transformers.models.Router"}, "module Router"),
        (2, {"type": "sentence_transformers.models.Asym"}, "module Asym"),
        (2, {"type": "pylate.models.Dense.Dense"}, "module pylate"),
        (2, {"path": "../2_Dense"}, "outside the checkpoint"),
        (2, {"name": "1"}, "same name"),
        (1, {"path": "not_copied"}, "not_copied/config.json is missing"),
    ],
)
def test_a_module_that_we_lack_or_that_is_missing_is_named(index, changes, named, folder):
    edit_modules(folder, lambda listed: listed[index].update(changes))
    with pytest.raises(EdgellmError, match=named):
        ours(folder)


@pytest.mark.parametrize("name", ["llama-gqa-tied", "t5"])
def test_an_embedder_on_a_decoder_is_not_exported_as_a_writer(name, folder, checkpoint, caplog):
    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    with pytest.raises(EdgellmError, match="makes an embedder of a"):
        read_model(str(folder))
    edit_modules(folder, lambda listed: listed.__delitem__(slice(1, None)))
    assert read_model(str(folder)).text.encoding is None
    assert "will generate text" in caplog.text


def with_lora(model, **options):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False, **options)
    model.add_adapter(lora)
    return model


@pytest.mark.parametrize("base", ["bert-masked", "embedder"])
def test_an_adapters_own_modules_and_prompt_count(base, folder, checkpoint, tmp_path):
    base = folder if base == "embedder" else checkpoint(base)
    prompts = {"prompts": {"ask": "ask: "}, "default_prompt_name": "ask"}
    model = with_lora(embedder(base, modules.Dense(64, 9), mode="max", **prompts))
    model.max_seq_length = 20
    adapter = saved(model, tmp_path / "adapter")
    assert_embeds_alike(adapter)
    np.testing.assert_allclose(
        ours(base, adapter).embed(TEXTS, truncate=True), model.encode(TEXTS), atol=2e-5
    )


def test_an_adapter_without_modules_keeps_those_of_its_base(folder, tmp_path, caplog):
    model = with_lora(SentenceTransformer(str(folder)))
    model.transformers_model.save_pretrained(tmp_path / "adapter")
    actual = ours(folder, tmp_path / "adapter").embed(TEXTS)
    np.testing.assert_allclose(actual, model.encode(TEXTS), atol=2e-5)
    assert "its base's modules and prompts apply" in caplog.text


@pytest.mark.parametrize("base", ["bert-reranker", "embedder"])
def test_a_cross_encoders_adapter_brings_its_head(base, folder, checkpoint, tmp_path):
    base = folder if base == "embedder" else checkpoint(base)
    model = with_lora(CrossEncoder(str(base)), task_type="SEQ_CLS", modules_to_save=["classifier"])
    actual = ours(saved(model, tmp_path / "adapter")).rerank("cat", TEXTS)
    np.testing.assert_allclose(actual, model.predict(PAIRS), atol=2e-5)


def test_a_classifiers_adapter_passes_over_its_bases_pooling(folder, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    model.save_pretrained(tmp_path / "adapter")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[1], return_tensors="pt")
    expected = model(**inputs).logits.softmax(-1).detach()
    np.testing.assert_allclose(ours(tmp_path / "adapter").scores(TEXTS[1:2]), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (LIBRARY, {"activation_fn": "torch.nn.Identity"}),
        (LIBRARY, {"prompts": {"ask": "ask: "}, "default_prompt_name": "ask"}),
        ("tokenizer_config.json", {"model_max_length": 12, "truncation_side": "left"}),
    ],
)
def test_a_cross_encoders_folder(file, changes, reranker):
    edit_json(reranker / file, **changes)
    assert_reranks_alike(reranker)
    model = ours(reranker)
    labelled = [labels[0].score for labels in model.classify(PAIRS, truncate=True)]
    np.testing.assert_allclose(labelled, model.rerank("cat", TEXTS, truncate=True), atol=1e-6)


def test_a_cross_encoders_named_prompt(reranker):
    edit_json(reranker / LIBRARY, prompts={"ask": "ask: "})
    assert_reranks_alike(reranker, prompt_name="ask")


@pytest.mark.parametrize(
    "changes",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        {"problem_type": "regression"},
    ],
)
def test_older_cross_encoders_keep_their_activation_in_config_json(changes, checkpoint, tmp_path):
    shutil.copytree(checkpoint("bert-reranker"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    assert_reranks_alike(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert-reranker", {"problem_type": "regression"}),
        ("bert-sequence", {"problem_type": "multi_label_classification"}),
        ("bert-sequence", {"id2label": {"2": "yes", "0": "no", "1": "maybe"}}),
        ("bert-sequence", {"id2label": None, "label2id": None, "num_labels": 3}),
        ("bert-sequence", {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}),
    ],
)
def test_labels_and_scores_are_those_of_the_pipeline(name, changes, checkpoint, tmp_path):
    shutil.copytree(checkpoint(name), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **changes)
    (expected,) = transformers.pipeline("text-classification", str(tmp_path))(["a cat"], top_k=None)
    (actual,) = ours(tmp_path).classify(["a cat"])
    assert [label.label for label in actual] == [label["label"] for label in expected]
    assert [a.score for a in actual] == pytest.approx([e["score"] for e in expected], abs=1e-5)


@pytest.mark.parametrize("labels", [("O", "B-PLACE", "I-PLACE"), ("O", "PLACE", "NAME")])
def test_entities_are_those_of_the_pipeline(labels, checkpoint, tmp_path):
    shutil.copytree(checkpoint("bert-token"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", id2label=dict(enumerate(labels)))
    text = "we met in new york, on a fine day in may, by the old bridge to queens."
    pipeline = transformers.pipeline("ner", str(tmp_path), aggregation_strategy="first")
    expected = [(e["entity_group"], e["start"], e["end"]) for e in pipeline(text)]
    assert [(e.label, e.start, e.end) for e in ours(tmp_path).classify([text])[0]] == expected
    assert expected
