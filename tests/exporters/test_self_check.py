"""Faults are put into the graph that an export builds, and the self-check must name their layer."""

import math
from functools import partial
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.bundle.graphs import residual_name
from edgellm.bundle.manifest import ENCODER, GRAPH
from edgellm.exporters import contents
from edgellm.exporters.onnx.nodes import our_nodes, size
from edgellm.exporters.self_check.bundles import check_bundle
from edgellm.exporters.self_check.verdict import Check
from edgellm.exporters.self_check.weights import AuditedWeights
from edgellm.exporters.taps import TappedEngine
from edgellm.ops.moe import mix
from edgellm.quant.sources import read_bundle

SMOL, ROBERTA = "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"


def drop_layer(graph, layer):
    values = {value.name: value for node in graph for value in node.outputs}
    before, after = (values[residual_name(count)] for count in (layer, layer + 1))
    copy = ir.node("Identity", [before], outputs=[ir.Value(type=after.type, shape=after.shape)])
    after.replace_all_uses_with(copy.outputs[0])
    after.producer().append(copy)
    copy.outputs[0].name, after.name = after.name, "dropped"


def swap_heads(graph, layer):
    """The first two heads' outputs change places."""
    attention = [*our_nodes(graph, "Attention", "FullAttention")][layer]
    y, heads = attention.y, attention.heads
    order = torch.arange(size(y, 1)).view(heads, -1)[[1, 0, *range(2, heads)]].flatten()
    columns = ir.node("Constant", [], {"value": ir.tensor(order.numpy())})
    swapped = ir.Value(type=y.type, shape=y.shape)
    y.replace_all_uses_with(swapped)
    gather = ir.node("Gather", [y, columns.outputs[0]], {"axis": 1}, outputs=[swapped])
    attention.raw.append([columns, gather])


def narrow_window(graph, layer):
    """Only the two decode steps see a difference."""
    [*our_nodes(graph, "Attention")][layer].set(window=30)


def skip_rope(graph, layer):
    attention = [*our_nodes(graph, "Attention")][layer]
    attention.set(q=attention.q.producer().inputs[0])


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Exports with a fault in one of the graphs, and returns the message."""

    def export(source, precision, fault, file=GRAPH, **options):
        def faulty(*given, build=contents.step_graphs):
            graphs = build(*given)
            fault(graphs[file].graph)
            return graphs

        monkeypatch.setattr(contents, "step_graphs", faulty)
        with pytest.raises(EdgellmError, match="The self-check failed") as caught:
            edgellm.export(source, tmp_path / "out", precision, "rtn", **options)
        assert list(tmp_path.iterdir()) == []
        return str(caught.value)

    return export


@pytest.mark.parametrize(
    ("name", "precision", "fault", "options"),
    [
        *(
            ("llama-gqa-tied", precision, fault, {})
            for precision in ("fp32", "int4")
            for fault in (drop_layer, swap_heads, narrow_window, skip_rope)
        ),
        ("llama-gqa-tied", "int4", swap_heads, {"device": "cuda"}),
        ("llama-gqa-tied", "int8", swap_heads, {"format": "optimum"}),
        ("mixtral", "int4", swap_heads, {}),
        ("mamba", "int4", drop_layer, {}),
        ("bert", "int8", drop_layer, {}),
        ("bert", "int8", swap_heads, {}),
    ],
)
def test_a_fault_is_traced_to_its_layer(name, precision, fault, options, checkpoint, refusal):
    message = refusal(checkpoint(name), precision, partial(fault, layer=1), **options)
    assert "Torch: layer 1 differs" in message


@pytest.mark.parametrize(("file", "part"), [(ENCODER, "encoder layer 0"), (GRAPH, "layer 0")])
def test_both_halves_of_an_encoder_decoder_are_checked(file, part, checkpoint, refusal):
    message = refusal(checkpoint("t5"), "int4", partial(swap_heads, layer=0), file)
    assert f"Torch: {part} differs" in message


def test_a_layer_that_the_graph_lacks_is_a_failure(checkpoint, refusal):
    def unnamed(graph):
        next(v for n in graph for v in n.outputs if v.name == residual_name(2)).name = "other"

    assert "layer 1 has no valid output" in refusal(checkpoint("llama-gqa-tied"), "fp32", unnamed)


def checked(folder):
    bundle = open_bundle(folder)
    return check_bundle(bundle, read_bundle(bundle))


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_one_wrong_expert_is_found(precision, bundle, monkeypatch):
    def faulty(multiply, x, expert_ids, routing_weights, *rest):
        return mix(multiply, x, expert_ids, routing_weights * (expert_ids != 2), *rest)

    folder = bundle("mixtral", precision)
    monkeypatch.setattr("edgellm.models.reference.streaming.mix", faulty)
    check = checked(folder)
    assert (check.passed, check.part) == (False, "layer 0")


@pytest.mark.parametrize("name", ["mixtral", "zaya"])
def test_near_ties_between_experts_need_no_second_draw(name, bundle):
    opened = open_bundle(bundle(name, "int4"))
    source = read_bundle(opened)
    assert all(check_bundle(opened, source, seed=seed).passed for seed in range(8))


@pytest.mark.parametrize(
    ("name", "part"), [("residual.0", "the embedding"), ("logits", "the head")]
)
@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_the_ends_of_the_model_are_checked(name, part, factor, bundle, monkeypatch):
    def scaled(*given, trace=TappedEngine.trace):
        values = trace(*given)
        return values | {name: values[name] * factor}

    folder = bundle()
    monkeypatch.setattr(TappedEngine, "trace", scaled)
    check = checked(folder)
    assert (check.passed, check.part) == (False, part)


def test_the_verdict_reads_as_a_sentence():
    assert str(Check(0.00041, 0.0021, "layer 12")) == (
        "passed: every layer matches Torch. Nearest to its limit, layer 12 differs by 0.041%, "
        "where the limit is 0.21%"
    )


@pytest.mark.large
@pytest.mark.parametrize("fault", [drop_layer, swap_heads])
@pytest.mark.parametrize(
    ("source", "precision", "layer"), [(SMOL, "int4", 25), (ROBERTA, "int8", 5)]
)
def test_a_fault_in_a_published_model(source, precision, layer, fault, refusal):
    message = refusal(source, precision, partial(fault, layer=layer))
    print(message)
    assert f"Torch: layer {layer} differs" in message


def with_half_the_rope_base(name, rows):
    return rows * 2 ** (torch.arange(len(rows)) / len(rows)) if name == "rope.table" else rows


def with_swapped_rows(name, rows):
    return rows.roll(16, 0) if name == "layers.1.self_attn.qkv_proj.weight" else rows


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize(
    "fault", [lambda x: x / 2, lambda x: x.roll(16, 0), lambda x: x.roll(16, 1)]
)
def test_a_wrong_scale_or_order_of_stored_weights(method, fault, bundle):
    opened, name = open_bundle(bundle(precision="int4")), "layers.1.self_attn.o_proj.weight"
    right, plan = read_bundle(opened).weights, opened.manifest.tensors
    wrong = SimpleNamespace(rows=lambda *given: fault(right.rows(*given)))
    for source in (right, wrong):
        weights = AuditedWeights(source, opened.weights, plan, method)
        weights.rows(name, 0, plan[name].shape[0])
        assert weights.or_failure(Check(0, 1, "a layer")).passed == (source is right)


@pytest.mark.parametrize("source", ["llama-gqa-tied", pytest.param(SMOL, marks=pytest.mark.large)])
@pytest.mark.parametrize(
    ("fault", "part"),
    [
        (with_half_the_rope_base, "layer [01] "),
        (with_swapped_rows, "the tensor layers.1.self_attn"),
    ],
)
def test_a_fault_in_the_weights_file(source, fault, part, checkpoint, tmp_path, monkeypatch):
    def faulty(weights, name, start, stop):
        return fault(name, weights.rows(name, start, stop))

    monkeypatch.setattr("edgellm.quant.weights_file.finite_rows", faulty)
    with pytest.raises(EdgellmError, match=f"Torch: {part}") as caught:
        edgellm.export(
            source if source == SMOL else checkpoint(source), tmp_path / "out", "int4", "rtn"
        )
    print(caught.value)
