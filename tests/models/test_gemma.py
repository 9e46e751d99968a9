"""What is particular to Gemma 4. Its numbers are checked on the ladder."""

import json
import shutil

import onnx
import psutil
import pytest
from click.testing import CliRunner

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.cli import main
from edgellm.models.build import build_model
from edgellm.models.reference.model_stats import model_stats
from tests.cases import GEMMA4_E
from tests.support import (
    assert_matches,
    edit_json,
    random_model,
    reference_logits,
    token_ids,
    torch_logits,
)


@pytest.mark.parametrize(("name", "kv_heads"), [("gemma4-e2b", None), ("gemma4-31b", 1)])
def test_both_config_spellings(name, kv_heads, checkpoint, tmp_path):
    folder, ids = shutil.copytree(checkpoint(name), tmp_path / name), token_ids(20)
    assert "per_layer_config" in json.loads((folder / "config.json").read_text())
    published = {"global_head_dim": 32, "num_global_key_value_heads": kv_heads}
    edit_json(folder / "config.json", ["per_layer_config"], **published)
    assert_matches(torch_logits(folder, ids), reference_logits(checkpoint(name), ids))


@pytest.mark.parametrize(
    ("name", "said"),
    [("gemma4-e4b-towers", "the vision and audio towers"), ("gemma3-tower", "the vision tower:")],
)
def test_export_says_that_it_leaves_the_towers_out(name, said, checkpoint, tmp_path):
    result = CliRunner().invoke(
        main, ["export", str(checkpoint(name)), "-o", str(tmp_path / "out")]
    )
    assert said in result.stdout
    assert open_bundle(tmp_path / "out").manifest.generation.stop_ids == (1, 106)


def test_a_sharing_layer_owns_no_cache_and_copies_none(bundle):
    folder = bundle("gemma4-e2b-unused-kv")
    state = {spec.name: spec.window for spec in open_bundle(folder).manifest.state}
    windows = [8, None, 8]
    assert state == {f"{kind}.{i}": w for i, w in enumerate(windows) for kind in ("keys", "values")}
    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    readers = [node.op_type for node in nodes if {"keys.1.next", "keys.2.next"} & set(node.input)]
    assert len(readers) == 5
    assert all(reader.startswith("Attention") for reader in readers)


def test_prefill_stops_at_the_last_write_to_a_cache():
    model = build_model(GEMMA4_E | {"model_type": "gemma4_text"})
    matmuls = model_stats(model, model.state_specs("float16")).matmuls
    in_prefill = [matmul.weight for matmul in matmuls if matmul.in_prefill]
    assert in_prefill[-1] == "layers.2.self_attn.qkv_proj.weight"


def test_the_per_layer_table_is_quantized_and_never_resident(tmp_path):
    config = GEMMA4_E | {"hidden_size_per_layer_input": 512}
    config |= {"vocab_size": 20_000, "vocab_size_per_layer_input": 20_000}
    random_model("gemma4_text", config).save_pretrained(tmp_path / "source")
    model = edgellm.load(edgellm.export(tmp_path / "source", tmp_path / "out", "int4", "rtn"))
    (name,) = model.manifest.host_tables
    assert (model.manifest.tensors[name].format, model.manifest.tensors[name].layout) == (
        "int4",
        "rows",
    )
    graph = onnx.load(tmp_path / "out" / "model.onnx", load_external_data=False).graph
    assert not [tensor.name for tensor in graph.initializer if name in tensor.name]

    for start in range(0, 20_000, 1000):
        model.start().feed(range(start, start + 1000, 4))
    maps = {m.path: m.rss for m in psutil.Process().memory_maps()}
    assert (
        maps[str(tmp_path / "out" / "weights.bin")]
        < 5e6
        < 34e6
        < (tmp_path / "out" / "weights.bin").stat().st_size
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_key_value_heads": -1}, "num_key_value_heads"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"intermediate_size": 32}}}, "intermediate_size"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "llama_text"}, "model_type"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(changes, named):
    with pytest.raises(EdgellmError, match=named):
        build_model(GEMMA4_E | {"model_type": "gemma4_text"} | changes)
