"""Checkpoints and configs of the families with experts or recurrent state."""

import json
import re
import shutil

import psutil
import pytest

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.manifest import WEIGHTS
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.shards import Shards
from edgellm.models.build import build_model
from tests.cases import CASES, MIXTURE
from tests.support import (
    assert_matches,
    edit_json,
    edit_tensors,
    random_model,
    reference_logits,
    token_ids,
    torch_logits,
)

IDS = token_ids(30)
ON_DISK = {
    "mixtral": "model.layers.1.block_sparse_moe.experts.5.w3.weight",
    "granitemoe": "model.layers.1.block_sparse_moe.input_linear.weight",
    "qwen3-moe": "model.layers.1.mlp.experts.5.up_proj.weight",
    "jamba": "model.layers.2.feed_forward.experts.3.down_proj.weight",
    "dbrx": "transformer.blocks.1.ffn.experts.mlp.w2",
    "gemma4-26b": "model.layers.1.experts.gate_up_proj",
}


@pytest.mark.parametrize("name", ON_DISK)
def test_the_published_key_names_are_read_and_a_missing_one_is_named(name, checkpoint, tmp_path):
    assert ON_DISK[name] in Shards(locate(str(checkpoint(name)))).shapes
    folder = shutil.copytree(checkpoint(name), tmp_path / "copy")
    edit_tensors(folder, lambda tensors: tensors.pop(ON_DISK[name]))
    with pytest.raises(EdgellmError, match=re.escape(ON_DISK[name].split(".", 1)[1])):
        torch_logits(folder, IDS)


@pytest.mark.parametrize("name", ON_DISK)
def test_the_names_in_transformers_memory_are_read_too(name, checkpoint, tmp_path):
    model = random_model(CASES[name].model_type, CASES[name].config)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(torch_logits(tmp_path, IDS), reference_logits(checkpoint(name), IDS))


def test_dbrx_takes_its_theta_from_the_published_place(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("dbrx"), tmp_path / "copy")
    edit_json(folder / "config.json", remove=["rope_parameters"])
    assert_matches(torch_logits(folder, IDS), reference_logits(checkpoint("dbrx"), IDS))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mixtral", {"hidden_act": "mish"}, "hidden_act"),
        ("mixtral", {"num_experts_per_tok": 7}, "experts for each token"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts"),
        ("dbrx", {"ffn_config": {"ffn_act_fn": {"name": "silu", "x": 1}}}, "ffn_act_fn's x"),
        ("jamba", {"sliding_window": 8}, "sliding_window"),
        ("mamba", {"rms_norm": False}, "rms_norm"),
        ("mamba2", {"n_groups": 3}, "n_groups"),
        ("retnet", {"use_output_gate": True}, "use_output_gate"),
        ("retnet", {"num_layers": 10**9}, "num_layers"),
        ("s4-low-rank", {"discretization": "zoh"}, "discretization"),
        ("s4-low-rank", {"state_size": 7}, "state_size"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(name, changes, named, checkpoint):
    config = json.loads((checkpoint(name) / "config.json").read_text())
    with pytest.raises(EdgellmError, match=named):
        build_model(config | changes)


@pytest.mark.parametrize("name", ["mixtral", "jamba", "retnet"])
def test_chat(name, bundle):
    reply = edgellm.load(bundle(name, "int4")).chat(
        [{"role": "user", "content": "a"}], max_tokens=5
    )
    assert "".join(reply)


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's memory maps")
@pytest.mark.parametrize("form", ["1", "0"], ids=["native", "functions"])
def test_decode_maps_only_the_chosen_experts(form, once, monkeypatch):
    def export(folder):
        sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 1}
        model = random_model("mixtral", MIXTURE | sizes | {"num_local_experts": 32})
        model.save_pretrained(folder / "source")
        edgellm.export(folder / "source", folder / "bundle", "fp16")

    monkeypatch.setenv("EDGELLM_KERNELS", form)
    folder = once("many-experts", export) / "bundle"
    before = psutil.Process().memory_info().rss
    model = edgellm.load(folder)
    model.start().feed([5])
    maps = [m for m in psutil.Process().memory_maps() if m.path == str(folder / WEIGHTS)]
    size = (folder / WEIGHTS).stat().st_size
    assert size / 32 < sum(m.rss for m in maps) < size / 4
    assert psutil.Process().memory_info().rss - before < size / 2
