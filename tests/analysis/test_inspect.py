import json
import mmap

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import edgellm
from edgellm import EdgellmError
from edgellm.cli import main
from tests.cases import CASES, GEMMA4_E
from tests.other_references import OTHER_REFERENCES
from tests.support import random_model, state_of, token_ids


def gemma4(period, layers, **sizes):
    """A config with the published sizes; the rest are transformers' defaults."""
    types = ["sliding_attention"] * (period - 1) + ["full_attention"]
    text = {"num_hidden_layers": layers, "layer_types": types * (layers // period), **sizes}
    return {"model_type": "gemma4", "text_config": text}


E2B = gemma4(
    5,
    35,
    hidden_size=1536,
    intermediate_size=6144,
    num_key_value_heads=1,
    num_kv_shared_layers=20,
    use_double_wide_mlp=True,
)
E4B = gemma4(
    6, 42, hidden_size=2560, intermediate_size=10240, num_key_value_heads=2, num_kv_shared_layers=18
)


def inspect_config(config, folder, **options):
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    return edgellm.inspect(folder / "config.json", **options)


@pytest.mark.parametrize(
    ("config", "billions", "state", "donors"),
    [
        (E2B, (4.629, 2.280), (811_597_824, 1_082_130_432, 2_415_919_104), (15, 13, 14)),
        (E4B, (7.463, 4.644), (2_168_455_168, 1_626_341_376, 7_516_192_768), (24, 22, 23)),
    ],
    ids=["E2B", "E4B"],
)
def test_gemma_4_at_its_longest_context(config, billions, state, donors, tmp_path):
    result = inspect_config(config, tmp_path, context=131072)
    parameters, found = result.parameters, result.state_bytes
    assert (round(parameters.total / 1e9, 3), round(parameters.effective / 1e9, 3)) == billions
    assert (found.bf16, found.saved_by_sharing, found.bf16 + found.saved_by_windows) == state

    first, sliding, full = donors
    assert {layer.kv_donor for layer in result.layers[:first]} == {None}
    shared = {(x.kind, x.head_size, x.window, x.kv_donor) for x in result.layers[first:]}
    assert shared == {("sliding attention", 256, 512, sliding), ("full attention", 512, None, full)}


@pytest.mark.parametrize("name", [name for name in CASES if "tower" not in name])
def test_parameters_and_operations_are_those_of_the_reference(name, checkpoint):
    result, case = edgellm.inspect(checkpoint(name), context=1), CASES[name]
    reference = random_model(case.model_type, case.config)
    # PaLM's norms keep a bias as a buffer, Transformer-XL ties projections that we store apart, and
    # Reformer has a second bias on its head, which it never reads.
    more = {"palm": 3 * 64, "transfo-xl": 64 * (32 + 16), "reformer": -300}.get(name, 0)
    assert result.parameters.total == sum(p.numel() for p in reference.parameters()) + more
    layers = sorted({layer.index for layer in result.layers})
    assert layers == list(range(len(layers)))
    if case.model_type in OTHER_REFERENCES:
        return
    assert len(layers) == reference.config.num_hidden_layers
    # Torch counts only products, and a scan is not one. The others' references work in other ways.
    if not any(x.state_size for x in result.layers) and name not in {
        "zaya",
        "deepseek-v4",
        "reformer",
    }:
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        reference = AutoModelForCausalLM.from_pretrained(checkpoint(name), **eager)
        with FlopCounterMode(display=False) as counter:
            reference(torch.tensor([[5]]))
        assert result.operations_per_token.decode == counter.get_total_flops()


def test_mixtral_8x7b_reads_12_9_of_its_46_7_billion_parameters(tmp_path):
    result = inspect_config({"model_type": "mixtral"}, tmp_path)
    assert result.parameters.total == 46_702_792_704
    assert round((result.parameters.active + 31999 * 4096) / 1e9, 1) == 12.9
    assert {(layer.experts, layer.active_experts) for layer in result.layers} == {(8, 2)}


def test_recurrent_state_does_not_grow(bundle):
    short, long = (edgellm.inspect(bundle("mamba"), n).state_bytes for n in (1, 100_000))
    allocated = edgellm.load(bundle("mamba")).engine.backend.new_buffers(1).tensors.values()
    assert short == long
    assert long.stored == sum(tensor.nbytes for tensor in allocated) == 2 * 128 * (3 + 16) * 4
    lines = CliRunner().invoke(main, ["inspect", str(bundle("jamba"))]).stdout.splitlines()
    assert " ".join(lines[1].split()) == "0 selective scan 128 - 1 - - 16 4 2"
    assert " ".join(lines[2].split()) == "1 full attention 4 2 16 - - - - -"


def test_active_parameters_leave_out_the_rows_that_are_not_read(checkpoint):
    tied, untied = (edgellm.inspect(checkpoint(n)).parameters for n in ("llama-gqa-tied", "qwen2"))
    assert tied.active == tied.total
    assert untied.active == untied.total - 299 * 64


def resident_bytes(tensors):
    """Counts the pages that the system has given, from its own page map."""
    pages = 0
    with open("/proc/self/pagemap", "rb") as pagemap:  # noqa: PTH123
        for tensor in tensors:
            pagemap.seek(tensor.ctypes.data // mmap.PAGESIZE * 8)
            entries = np.frombuffer(pagemap.read(-(-tensor.nbytes // mmap.PAGESIZE) * 8), np.uint64)
            pages += int((entries >> 63).sum())
    return pages * mmap.PAGESIZE


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's page map")
@pytest.mark.parametrize("kv_cache", ["fp32", "fp16", "int8"])
def test_the_runtime_allocates_what_inspect_predicts(kv_cache, tmp_path):
    config = GEMMA4_E | {"head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072}
    random_model("gemma4_text", config).save_pretrained(tmp_path / "source")
    exported = edgellm.export(tmp_path / "source", tmp_path / "out", "int8", kv_cache=kv_cache)
    sequence = edgellm.load(exported).start()
    tensors = state_of(sequence).tensors.values()
    assert sum(t.nbytes for t in tensors) == edgellm.inspect(exported).state_bytes.stored

    for context in (100, 2000):
        sequence.feed(token_ids(context - sequence.length))
        predicted = edgellm.inspect(exported, context).state_bytes
        assert predicted == edgellm.inspect(tmp_path / "source", context, kv_cache).state_bytes
        # The last page of each head is partly used.
        assert 0 <= resident_bytes(tensors) - predicted.stored < len(tensors) * mmap.PAGESIZE


def test_the_command(bundle):
    def run(*options):
        return CliRunner().invoke(main, ["inspect", str(bundle("gemma4-e2b")), *options]).stdout

    lines = [line.split() for line in run("--context", "100").splitlines()]
    assert ["3", "sliding", "attention", "4", "1", "16", "8", "2"] in lines
    assert ["State", "in", "bf16", "13,824", "bytes", "(0.0", "MB)"] in lines
    assert json.loads(run("--json"))["state_bytes"]["stored_as"] == "float32"


def test_bad_requests(bundle):
    with pytest.raises(EdgellmError, match="from 1 to 1,024"):
        edgellm.inspect(bundle(), context=1025)
    with pytest.raises(EdgellmError, match="not valid JSON"):
        edgellm.inspect(bundle() / "weights.bin")
