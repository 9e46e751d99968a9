"""The nodes that one layer of a CPU bundle takes."""

import onnx
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

import edgellm
from edgellm.bundle.graphs import residual_name
from edgellm.bundle.manifest import GRAPH
from edgellm.checkpoints.origin import locate_model
from edgellm.checkpoints.source import read_checkpoint
from edgellm.exporters import contents
from edgellm.exporters.onnx.passes import fuse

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


@pytest.fixture(scope="module")
def steps(checkpoint):
    """Between them, these use every rule."""
    names = ("gemma4-e2b", "granitemoe", "mamba", "bert")
    sources = [read_checkpoint(*locate_model(str(checkpoint(name)))) for name in names]
    return [contents.step_graphs(s, s.model.state_specs("float16"))[GRAPH] for s in sources]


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


@pytest.mark.parametrize("rule", dict.fromkeys(rule for rule, _ in fuse.RULES))
def test_each_rule_removes_nodes(rule, steps, monkeypatch):
    def count(step):
        fused = step.clone()
        fuse.fuse(fused.graph, coarse=False, quantized=False)
        fused.graph.sort()
        return len(RemoveUnusedNodesPass()(fused).model.graph)

    with_all = [count(step) for step in steps]
    monkeypatch.setattr(fuse, "RULES", [entry for entry in fuse.RULES if entry[0] is not rule])
    saved = [count(step) - nodes for step, nodes in zip(steps, with_all, strict=True)]
    assert min(saved) >= 0 and max(saved) > 0


def test_an_encoders_layer_norms_are_folded_away(bundle):
    kinds = " ".join(node.op_type.split("_")[0] for node in graph_of(bundle("bert", "int8")).node)
    assert " ".join(["Linear FullAttention Linear Linear Linear"] * 2) in kinds


@pytest.mark.parametrize("name", [*FIRST_LAYERS, "laguna"])
def test_a_step_may_ask_for_no_logits_unless_stock_operators_would_fail(name, bundle):
    assert edgellm.load(bundle(name, "int4")).manifest.optional_logits == (name != "laguna")
