"""LoRA adapters, against PEFT running them unmerged."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import edgellm
from edgellm import EdgellmError
from edgellm.models.reference import Reference
from edgellm.quant.sources import read_model
from tests.support import (
    assert_matches,
    bundle_logits,
    edit_json,
    edit_tensors,
    error_of,
    save_tokenizer,
    token_ids,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = token_ids(30)
ALL = {"target_modules": "all-linear"}


@torch.no_grad()
def train(source, folder, options, **saving):
    """Saves an adapter with random factors, and returns its logits."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(source)
    before = base(torch.tensor([IDS])).logits[0].numpy()
    model = get_peft_model(base, LoraConfig(**{"r": 4, "lora_alpha": 6} | options)).eval()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.add_(0.05 * torch.randn_like(tensor))
    model.save_pretrained(folder, **saving)
    after = model(torch.tensor([IDS])).logits[0].numpy()
    assert error_of(after, before) > 0.01
    return after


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
    ],
)
def test_a_merged_adapter_matches_peft(name, options, checkpoint, tmp_path):
    expected = train(checkpoint(name), tmp_path, options)
    merged = read_model(str(checkpoint(name)), str(tmp_path))
    assert_matches(Reference(merged.model, merged.weights).logits(IDS).numpy(), expected)


def test_export_drift_and_the_adapters_own_template(checkpoint, tmp_path):
    source, adapter = checkpoint("llama-gqa-tied"), tmp_path / "adapter"
    expected = train(source, adapter, ALL, safe_serialization=False)
    save_tokenizer(adapter, "tuned {{ messages[0].content }}")
    model = edgellm.load(edgellm.export(source, tmp_path / "out", adapter=adapter))
    assert_matches(bundle_logits(model, IDS), expected)
    assert "lm_head.weight" not in model.manifest.tensors
    assert (
        model.text.decode(model.text.encode_chat([{"role": "user", "content": "a"}])) == "tuned a"
    )
    assert edgellm.measure_drift(tmp_path / "out", chunks=1).mean_kl < 1e-9
    shutil.rmtree(adapter)
    with pytest.raises(EdgellmError, match="adapter, is gone"):
        edgellm.measure_drift(tmp_path / "out")


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"target_parameters": ["experts.down_proj"]},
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
        (checkpoint("gpt2"), tmp_path, "does not fit.*the checkpoint has no"),
        (bundle(), tmp_path, "is a bundle"),
        (source, source, "has no adapter_config.json"),
    ]:
        with pytest.raises(EdgellmError, match=message):
            read_model(str(model), adapter and str(adapter))


def test_a_tied_table_saved_under_the_heads_name(own_checkpoint, tmp_path):
    expected = train(own_checkpoint, tmp_path / "adapter", {"target_modules": ["lm_head"]})
    edit_tensors(
        own_checkpoint, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})
    )
    merged = read_model(str(own_checkpoint), str(tmp_path / "adapter"))
    assert_matches(Reference(merged.model, merged.weights).logits(IDS).numpy(), expected)
