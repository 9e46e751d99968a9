"""The nodes that one layer of a CPU bundle takes."""

import onnx
import pytest

import edgellm
from edgellm.bundle.graphs import residual_name

ATTENTION = "Linear StoreKvHalf Attention Linear"
FIRST_LAYERS = {
    "llama-gqa-tied": f"{ATTENTION} Linear Linear",
    "qwen3": f"{ATTENTION} Linear Linear",
    "gemma4-e2b": f"{ATTENTION} Linear Linear Linear Linear",
    "granitemoe": f"{ATTENTION} Router ExpertsPacked",
    "mixtral": f"{ATTENTION} Router ExpertsPacked",
    "mamba": "Linear CausalConv Linear SelectiveScan Linear",
}


def graph_of(folder):
    return onnx.load(folder / "model.onnx", load_external_data=False).graph


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_a_layer_is_only_its_kernels(name, bundle):
    graph = graph_of(bundle(name, "int4"))
    # Gemma's per-layer inputs are made once, for all layers, before the first.
    last = next(i for i, node in enumerate(graph.node) if residual_name(1) in node.output)
    reached, kinds = {residual_name(0)}, []
    for node in graph.node[: last + 1]:
        if reached & set(node.input) and (kinds or node.domain):
            reached |= set(node.output)
            kinds.append(node.op_type.split("_")[0])
    assert kinds == FIRST_LAYERS[name].split()


def test_an_encoders_layer_norms_are_folded_away(bundle):
    kinds = " ".join(node.op_type.split("_")[0] for node in graph_of(bundle("bert", "int8")).node)
    assert " ".join(["Linear FullAttention Linear Linear Linear"] * 2) in kinds


@pytest.mark.parametrize("name", [*FIRST_LAYERS, "laguna"])
def test_a_step_may_want_no_logits_unless_stock_operators_would_fail(name, bundle):
    assert edgellm.load(bundle(name, "int4")).manifest.optional_logits == (name != "laguna")
