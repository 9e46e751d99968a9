"""Adapters, against PEFT running them unmerged."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import edgellm
from edgellm import EdgellmError
from edgellm.models.reference.packing import pack
from edgellm.models.reference.runner import Reference
from edgellm.quant.sources import read_model
from tests.support import (
    assert_matches,
    bundle_logits,
    edit_json,
    edit_tensors,
    error_of,
    reference_logits,
    save_tokenizer,
    token_ids,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
IDS = token_ids(30)
ALL = {"target_modules": "all-linear"}
QV = {"target_modules": ["q_proj", "v_proj"]}
TIED, UNTIED = "llama-gqa-tied", "llama-mha-odd"


@torch.no_grad()
def trained(base, options):
    """`options` are LoRA's, or a whole config."""
    torch.manual_seed(0)
    is_lora = isinstance(options, dict)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6} | options) if is_lora else options
    model = get_peft_model(base, config).eval()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.add_(0.05 * torch.randn_like(tensor))
    return model


@torch.no_grad()
def train(source, folder, options, ids=IDS, vocabulary=None, **saving):
    """Saves an adapter with random factors, and returns its logits."""
    base = AutoModelForCausalLM.from_pretrained(source)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    before = base(torch.tensor([ids])).logits[0].numpy()
    model = trained(base, options)
    model.save_pretrained(folder, **saving)
    after = model(torch.tensor([ids])).logits[0].numpy()
    assert error_of(after, before) > 0.01
    return after


def logits(model, adapter=None, ids=IDS, **inputs):
    merged = read_model(str(model), adapter and str(adapter))
    return Reference(merged.model, merged.weights).logits(ids, **inputs).numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-gqa-tied", ALL),
        ("llama-gqa-tied", {"target_modules": ["lm_head", "v_proj"]}),
        ("llama-gqa-tied", {"target_modules": ["embed_tokens"]}),
        ("llama-gqa-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-gqa-tied", ALL | {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama-mha-odd", ALL | {"bias": "all", "use_rslora": True}),
        (
            "qwen3",
            ALL | {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}},
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("gemma3-tower", {"target_modules": ["q_proj", "down_proj"]}),
        ("gemma4-e2b", ALL),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
        ("mamba", {"target_modules": ["in_proj", "x_proj"]}),
        *((name, ALL) for name in ("bloom", "gpt-neo", "laguna")),
        (TIED, {"target_modules": ["lm_head", "embed_tokens", "o_proj"], "use_dora": True}),
        ("gpt2", ALL | {"use_dora": True}),
        (UNTIED, ALL | {"lora_bias": True}),
        *((TIED, ALL | {"init_lora_weights": start}) for start in ("pissa", "olora", "mica")),
        ("gpt2", ALL | {"init_lora_weights": "pissa"}),
        (TIED, QV | {"modules_to_save": ["embed_tokens"]}),
        (TIED, QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, QV | {"trainable_token_indices": IDS[:3]}),
        (TIED, QV | {"trainable_token_indices": {"embed_tokens": IDS[:3], "lm_head": [7]}}),
        (UNTIED, QV | {"trainable_token_indices": IDS[:3]}),
        (TIED, peft.TrainableTokensConfig(token_indices=IDS[:3])),
        (
            UNTIED,
            peft.IA3Config(
                target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]
            ),
        ),
        ("gpt2", peft.IA3Config()),
        ("deepseek-v4", {"target_modules": ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"]}),
        (TIED, peft.LoHaConfig(r=4, alpha=40, alpha_pattern={"v_proj": 80}, **QV)),
        (TIED, peft.LoKrConfig(r=2, rank_pattern={"v_proj": 8}, **QV)),
        (TIED, peft.LoKrConfig(r=2, alpha=64, decompose_both=True, **QV)),
        (TIED, peft.AdaLoraConfig(init_r=6, lora_alpha=300, total_step=9, **QV)),
        # On a mixture, "all-linear" also takes in the routers and the stacks of experts.
        ("mixtral", ALL),
        ("qwen3-moe", ALL),
        ("jamba", QV | {"target_parameters": ["experts.down_proj"]}),
        ("granitemoe", QV | {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]}),
        ("gemma4-26b", QV | {"target_parameters": ["experts.gate_up_proj"], "use_rslora": True}),
    ],
)
def test_a_merged_adapter_matches_peft(name, options, checkpoint, tmp_path):
    expected = train(checkpoint(name), tmp_path, options)
    assert_matches(logits(checkpoint(name), tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "options", "saving"),
    [
        (TIED, QV, {}),
        (UNTIED, QV, {}),
        ("gemma3-tower", QV | {"modules_to_save": ["embed_tokens", "lm_head"]}, {}),
        (TIED, {"target_modules": ["embed_tokens"]}, {}),
        (TIED, QV | {"modules_to_save": ["embed_tokens"]}, {}),
        (TIED, QV | {"modules_to_save": ["lm_head"]}, {}),
        (UNTIED, QV | {"trainable_token_indices": [-1]}, {}),
        (TIED, QV | {"trainable_token_indices": [-1, -2]}, {"save_embedding_layers": False}),
    ],
)
def test_added_tokens(name, options, saving, checkpoint, tmp_path):
    size = (
        transformers.AutoConfig.from_pretrained(checkpoint(name)).get_text_config().vocab_size + 2
    )
    ids = [*IDS, size - 1, size - 2, 5]
    if tokens := options.get("trainable_token_indices"):
        options = options | {"trainable_token_indices": [size + token for token in tokens]}
    expected = train(checkpoint(name), tmp_path, options, ids, size, **saving)
    assert_matches(logits(checkpoint(name), tmp_path, ids), expected)


@pytest.mark.parametrize("options", [QV, {"target_modules": ["embed_tokens"]}])
def test_a_vocabulary_cut_to_its_tokenizer(options, checkpoint, tmp_path):
    expected = train(checkpoint(UNTIED), tmp_path, options, vocabulary=292)
    assert_matches(logits(checkpoint(UNTIED), tmp_path), expected)


@pytest.mark.parametrize("name", [UNTIED, "gemma4-e2b"])
def test_added_tokens_whose_rows_were_never_saved(name, checkpoint, tmp_path, caplog):
    size = transformers.AutoConfig.from_pretrained(checkpoint(name)).vocab_size + 2
    options, ids = QV | {"trainable_token_indices": [size - 1]}, [*IDS, size - 2, size - 1]
    base = AutoModelForCausalLM.from_pretrained(checkpoint(name))
    base.resize_token_embeddings(size)
    model = trained(base, options)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    # transformers adds a little noise to the mean, which a norm then magnifies.
    assert error_of(logits(tmp_path, ids=ids), expected) < 0.01
    assert "the mean of the old rows" in caplog.text


@pytest.mark.parametrize("name", ["t5", "bart"])
@torch.no_grad()
def test_an_encoder_decoder_with_added_tokens(name, checkpoint, tmp_path):
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint(name))
    size = base.config.vocab_size + 1
    base.resize_token_embeddings(size)
    model, ids = trained(base, ALL | {"task_type": "SEQ_2_SEQ_LM"}), [5, size - 1, 7]
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([ids[::-1]]), decoder_input_ids=torch.tensor([ids])).logits[0]
    assert_matches(logits(tmp_path, ids=ids, source=ids[::-1]), expected.numpy())


@pytest.mark.parametrize(
    ("name", "head", "task"),
    [
        ("bert", "SequenceClassification", "SEQ_CLS"),
        ("roberta", "SequenceClassification", "SEQ_CLS"),
        ("distilbert-maskedlm", "SequenceClassification", "SEQ_CLS"),
        ("bert-masked", "TokenClassification", "TOKEN_CLS"),
        ("bert-masked", "QuestionAnswering", "QUESTION_ANS"),
        ("bert-sequence", "SequenceClassification", None),
        ("bert", "TokenClassification", None),
    ],
)
@torch.no_grad()
def test_a_head_that_comes_with_the_adapter(name, head, task, checkpoint, tmp_path):
    labels, ids = 2 if task == "QUESTION_ANS" else 5, token_ids(9, 60)
    kind = getattr(transformers, f"AutoModelFor{head}")
    base = kind.from_pretrained(checkpoint(name), num_labels=labels, ignore_mismatched_sizes=True)
    options = {"target_modules": ["query", "q_lin"], "task_type": task}
    model = trained(base, options | {"modules_to_save": None if task else ["classifier"]})
    model.save_pretrained(tmp_path)
    output = model(torch.tensor([ids]))
    expected = torch.stack(output[:2], 2) if task == "QUESTION_ANS" else output.logits
    expected = expected.reshape(-1, labels)

    merged = read_model(str(tmp_path))
    tokens, step = pack(merged.model, [ids], None)
    inputs = {"ids": tokens, "wanted": torch.arange(len(expected))}
    inputs |= {key: value for key, value in vars(step).items() if torch.is_tensor(value)}
    actual, _ = Reference(merged.model, merged.weights).encode(
        {k: v.numpy() for k, v in inputs.items()}
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_labels_come_from_a_config_beside_the_adapter(checkpoint, tmp_path):
    names = dict(enumerate(["bad", "fair", "good"]))
    kind = transformers.AutoModelForSequenceClassification
    base = kind.from_pretrained(checkpoint("bert"), id2label=names)
    trained(base, {"task_type": "SEQ_CLS"}).save_pretrained(tmp_path)
    assert read_model(str(tmp_path)).text.encoding.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    base.config.save_pretrained(tmp_path)
    assert read_model(str(tmp_path)).text.encoding.labels == ("bad", "fair", "good")


def test_an_adapter_for_features_drops_its_bases_head(checkpoint, tmp_path):
    base = transformers.AutoModel.from_pretrained(checkpoint("bert-masked"))
    trained(base, ALL | {"task_type": "FEATURE_EXTRACTION"}).save_pretrained(tmp_path)
    assert read_model(str(tmp_path)).model.task == "embedding"


def test_an_adapter_beside_full_weights_is_applied(own_checkpoint, caplog):
    expected = train(own_checkpoint, own_checkpoint, ALL)
    assert_matches(reference_logits(own_checkpoint, IDS), expected)
    edit_json(own_checkpoint / "adapter_config.json", base_model_name_or_path="/moved")
    assert_matches(logits(own_checkpoint), expected)
    assert "both full weights and an adapter" in caplog.text
    assert_matches(logits(own_checkpoint, own_checkpoint), expected)  # and only once


def test_an_adapter_as_the_source(checkpoint, tmp_path, caplog):
    expected = train(checkpoint(TIED), tmp_path, ALL, vocabulary=304)
    assert_matches(logits(tmp_path), expected)
    assert f"the base model that it names, {checkpoint(TIED)}" in caplog.text
    shutil.copy(checkpoint(TIED) / "config.json", tmp_path)  # as some trainers leave one
    assert_matches(logits(tmp_path), expected)
    totals = [edgellm.inspect(model).parameters.total for model in (checkpoint(TIED), tmp_path)]
    assert totals[1] - totals[0] == 4 * 64
    assert edgellm.plan(tmp_path, "cpu").best


@pytest.mark.parametrize(
    ("base", "message"), [(None, "names no base"), ("/moved/base", "No such folder: /moved/base")]
)
def test_an_adapter_whose_base_is_not_to_be_had(base, message, checkpoint, tmp_path):
    train(checkpoint(TIED), tmp_path, QV)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=base)
    with pytest.raises(EdgellmError, match=f"{message}.*--adapter"):
        read_model(str(tmp_path))


def test_what_peft_passes_over_gets_a_notice(checkpoint, tmp_path, caplog):
    expected = train(checkpoint(TIED), tmp_path, QV)
    edit_json(tmp_path / "adapter_config.json", trainer_note="ours")
    path = tmp_path / "adapter_model.safetensors"
    save_file(load_file(path) | {"v_head.summary.bias": torch.ones(1)}, path)
    assert_matches(logits(tmp_path), expected)
    assert "trainer_note" in caplog.text
    assert "v_head.summary.bias" in caplog.text


@pytest.mark.parametrize("keys", [[], ["model.layers.0.mlp.up_proj.lora_A.default.weight"]])
def test_an_adapter_that_would_change_nothing_is_refused(keys, checkpoint, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({key: torch.ones(2, 64) for key in keys}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(EdgellmError, match="Save it again"):
        read_model(str(checkpoint(TIED)), str(tmp_path))


def test_experts_that_are_stacked_on_disk_too(checkpoint, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(checkpoint("mixtral"))
    base.save_pretrained(tmp_path / "base", save_original_format=False)
    expected = train(tmp_path / "base", tmp_path / "adapter", ALL)
    assert_matches(logits(tmp_path / "adapter"), expected)


def test_an_adapter_from_when_each_expert_was_a_module(checkpoint, tmp_path):
    name = "model.layers.0.block_sparse_moe.experts.1.w2"
    source = shutil.copytree(checkpoint("mixtral"), tmp_path / "merged")
    rows, columns = load_file(source / "model.safetensors")[f"{name}.weight"].shape
    left, right = torch.randn(rows, 2), torch.randn(2, columns) / 20
    edit_tensors(source, lambda tensors: tensors[f"{name}.weight"].add_(4 * left @ right))
    keys = (f"base_model.model.{name}.lora_{side}.weight" for side in "BA")
    save_file(dict(zip(keys, (left, right), strict=True)), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 8}))
    assert_matches(logits(checkpoint("mixtral"), tmp_path), reference_logits(source, IDS))


def test_export_drift_and_the_adapters_own_template(checkpoint, tmp_path):
    source, adapter = checkpoint("llama-gqa-tied"), tmp_path / "adapter"
    expected = train(source, adapter, ALL, safe_serialization=False)
    save_tokenizer(adapter, "tuned {{ messages[0].content }}")
    model = edgellm.load(edgellm.export(source, tmp_path / "out", adapter=adapter))
    assert_matches(bundle_logits(model, IDS), expected)
    assert "lm_head.weight" not in model.manifest.tensors
    assert model.text.decode(model.chats.encode([{"role": "user", "content": "a"}])) == "tuned a"
    assert edgellm.measure_drift(tmp_path / "out", chunks=1).mean_kl < 1e-9
    shutil.rmtree(adapter)
    with pytest.raises(EdgellmError, match="adapter, is gone"):
        edgellm.measure_drift(tmp_path / "out")


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "PREFIX_TUNING"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq"},
        {"alora_invocation_tokens": [5]},
        {"task_type": "SEQ_CLS"},
        {"use_new_trick": True, "peft_version": "9.0.0"},
        {"layer_replication": [[0, 2]]},
        {"lora_alpha": "high"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_options_that_we_lack_are_refused_by_name(changes, checkpoint, tmp_path):
    train(checkpoint("llama-gqa-tied"), tmp_path, ALL)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(EdgellmError, match=next(iter(changes))):
        read_model(str(checkpoint("llama-gqa-tied")), str(tmp_path))


def test_the_wrong_model_or_folder(checkpoint, bundle, tmp_path):
    source = checkpoint("llama-gqa-tied")
    train(source, tmp_path, ALL)
    for model, adapter, message in [
        (checkpoint("llama-mha-odd"), tmp_path, r"does not fit.*is for \["),
        (checkpoint("gpt2"), tmp_path, "does not fit.*is not in the checkpoint"),
        (bundle(), tmp_path, "is a bundle"),
        (source, source, "has no adapter_config.json"),
        (tmp_path, tmp_path, "It is an adapter"),
    ]:
        with pytest.raises(EdgellmError, match=message):
            read_model(str(model), adapter and str(adapter))


def test_a_tied_table_saved_under_the_heads_name(own_checkpoint, tmp_path):
    expected = train(own_checkpoint, tmp_path / "adapter", {"target_modules": ["lm_head"]})
    edit_tensors(
        own_checkpoint, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})
    )
    assert_matches(logits(own_checkpoint, tmp_path / "adapter"), expected)
