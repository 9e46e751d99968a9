"""The ops that have kernels of our own on CUDA. WebGPU takes none, so they use ONNX Runtime's."""

import numpy as np
import onnx_ir as ir

from edgellm.bundle.manifest import BLOCK
from edgellm.exporters.onnx.emitter import FLOAT, Emitter
from edgellm.exporters.onnx.fallbacks.dense import activated
from edgellm.exporters.onnx.gpu.dense import MICROSOFT
from edgellm.exporters.onnx.nodes import attribute, find_input, get_input, size
from edgellm.ops import SILU


def causal_conv(op: Emitter, node: ir.Node) -> list[ir.Value]:
    state = get_input(node, "state")
    past, channels = size(state, 1), size(state, 2)
    y, after = op.CausalConvWithState(
        op.Reshape(op.Transpose(get_input(node, "x"), perm=[1, 0]), [1, channels, -1]),
        op.Reshape(op.Transpose(get_input(node, "taps"), perm=[1, 0]), [channels, 1, -1]),
        find_input(node, "bias"),
        op.Reshape(state, [1, channels, past]),  # only this node reads it, so any order will do
        _domain=MICROSOFT,
        _outputs=2,
    )
    y = op.Transpose(op.Reshape(y, [channels, -1]), perm=[1, 0])
    return [activated(op, y, attribute(node, "activation")), op.Reshape(after, [1, past, channels])]


def selective_scan(op: Emitter, node: ir.Node) -> list[ir.Value]:
    """Gated linear attention, with C as the queries, B as the keys and x as the values."""
    state, a = get_input(node, "state"), get_input(node, "a")
    channels, state_size, heads = size(state, 1), size(state, 2), size(a, 0)
    groups = attribute(node, "groups")
    x = op.Reshape(get_input(node, "x"), [-1, heads, channels // heads])
    if steps := find_input(node, "steps"):
        bias = find_input(node, "step_bias")
        steps = op.Add(steps, bias) if bias else steps
        # Softplus, in a form that cannot overflow.
        steps = op.Add(op.Relu(steps), op.Log(op.Add(op.Exp(op.Neg(op.Abs(steps))), 1.0)))
        steps = op.Clip(steps, attribute(node, "low"), min(attribute(node, "high"), 1e30))
        steps = op.Reshape(steps, [-1, heads, 1])
    else:
        steps = op.Add(op.Mul(op.Slice(x, [0], [1], [2]), 0.0), 1.0)

    def for_each_head(name: str) -> ir.Value:
        shared = op.Reshape(get_input(node, name), [-1, groups, 1, state_size])
        return op.Reshape(op.Expand(shared, [heads // groups, 1]), [1, -1, heads * state_size])

    y, after = op.LinearAttention(
        for_each_head("c"),
        for_each_head("b"),
        op.Reshape(op.Mul(x, steps), [1, -1, channels]),
        op.Reshape(state, [1, heads, state_size, -1]),
        op.Reshape(op.Mul(steps, a), [1, -1, heads * size(a, 1)]),
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule="gated",
        scale=1.0,
        _domain=MICROSOFT,
        _outputs=2,
    )
    y = op.Reshape(y, [-1, channels])
    if skip := find_input(node, "skip"):
        y = op.Add(y, op.Reshape(op.Mul(x, op.Reshape(skip, [-1, 1])), [-1, channels]))
    if gate := find_input(node, "gate"):
        y = op.Mul(y, activated(op, gate, SILU))
    return [y, op.Reshape(after, [1, channels, state_size])]


def experts(op: Emitter, node: ir.Node) -> ir.Value:
    """MoE and QMoE do their own routing, so they get scores that lead to our choices and shares."""
    count, inner = attribute(node, "count"), attribute(node, "inner")
    x, chosen, shares = (get_input(node, name) for name in ("x", "chosen", "shares"))
    hidden, top = size(node.outputs[0], 1), size(chosen, 1)
    is_chosen = op.Equal(
        op.Reshape(op.as_type(chosen, FLOAT), [-1, top, 1]),
        np.arange(count, dtype=float),
    )
    spread = op.Mul(op.as_type(is_chosen, FLOAT), op.Reshape(shares, [-1, top, 1]))
    scores = op.Log(op.Add(op.ReduceSum(spread, [1], keepdims=0), 1e-30))

    def weights(name: str) -> ir.Value:
        stored = get_input(node, name)
        stored = stored if stored.dtype == ir.DataType.UINT8 else op.as_type(stored, FLOAT)
        if name.startswith("down"):
            return op.Reshape(stored, [count, hidden, -1])
        # The CPU's operator, which checks the export, takes gate and up rows only in turns.
        in_turns = op.Transpose(op.Reshape(stored, [count, 2, inner, -1]), perm=[0, 2, 1, 3])
        return op.Reshape(in_turns, [count, 2 * inner, -1])

    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0}
    options |= {"activation_beta": 0.0, "k": top, "normalize_routing_weights": 1}
    if find_input(node, "up_scales"):
        operands = [
            weights("up"),
            weights("up_scales"),
            None,
            weights("down"),
            weights("down_scales"),
        ]
        options |= {"block_size": BLOCK, "expert_weight_bits": 4}
        y = op.QMoE(x, scores, *operands, _domain=MICROSOFT, **options)
    else:
        y = op.MoE(x, scores, weights("up"), None, weights("down"), _domain=MICROSOFT, **options)
    return op.Mul(y, op.ReduceSum(shares, [1]))
