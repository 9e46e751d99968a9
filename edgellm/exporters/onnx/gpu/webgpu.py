"""The lowerings for WebGPU, which takes no kernels of ours."""

import numpy as np
import onnx_ir as ir

from edgellm.bundle.formats import packed_format
from edgellm.exporters.capture import PARAMETER_PREFIX
from edgellm.exporters.onnx.emitter import Emitter
from edgellm.exporters.onnx.fallbacks.dense import activated, added
from edgellm.exporters.onnx.gpu.caches import as_cached, attention_mask, store_kv
from edgellm.exporters.onnx.gpu.stock import STOCK, StockEmitter
from edgellm.exporters.onnx.nodes import FLOAT, MICROSOFT, OpNode, size
from edgellm.ops import SILU
from edgellm.ops.lowerings import Lowering, Lowerings


def attention(op: Emitter, node: OpNode) -> ir.Value:
    """In plain matmuls. On Mesa's Vulkan, the fused operator is wrong from 32 queries on."""
    kv_heads, head_size = size(node.keys, 1), size(node.keys, 3)
    group = node.heads // kv_heads
    q = as_cached(op, node, "q", -1, kv_heads, group, head_size)
    # The queries are transposed, since they are far smaller than the keys.
    q = op.Transpose(op.Mul(q, node.scale), perm=[1, 3, 0, 2])
    scores = op.MatMul(node.keys, op.Reshape(q, [1, kv_heads, head_size, -1]))
    scores = op.as_type(op.Transpose(scores, perm=[0, 1, 3, 2]), FLOAT)
    weights = op.Softmax(op.Add(scores, attention_mask(op, node, group, FLOAT)), axis=-1)
    y = op.MatMul(op.as_type(weights, node.keys.dtype), node.values)
    y = op.Transpose(op.Reshape(y, [kv_heads, -1, group, head_size]), perm=[1, 0, 2, 3])
    return op.Reshape(y, [-1, size(node.y, 1)])


def causal_conv(op: Emitter, node: OpNode) -> list[ir.Value]:
    past, channels = size(node.state, 1), size(node.state, 2)
    y, after = op.CausalConvWithState(
        op.Reshape(op.Transpose(node.x, perm=[1, 0]), [1, channels, -1]),
        op.Reshape(op.Transpose(node.taps, perm=[1, 0]), [channels, 1, -1]),
        node.bias,
        op.Reshape(node.state, [1, channels, past]),  # only this node reads it: any order will do
        _domain=MICROSOFT,
        _outputs=2,
    )
    y = op.Transpose(op.Reshape(y, [channels, -1]), perm=[1, 0])
    return [activated(op, y, node.activation), op.Reshape(after, [1, past, channels])]


def selective_scan(op: Emitter, node: OpNode) -> list[ir.Value]:
    """Gated linear attention, with C as the queries, B as the keys and x as the values."""
    channels, state_size = size(node.state, 1), size(node.state, 2)
    heads = size(node.a, 0)
    x = op.Reshape(node.x, [-1, heads, channels // heads])
    if node.steps:
        steps = added(op, node.steps, node.step_bias)
        # Softplus, in a form that cannot overflow.
        steps = op.Add(op.Relu(steps), op.Log(op.Add(op.Exp(op.Neg(op.Abs(steps))), 1.0)))
        steps = op.Clip(steps, node.low, min(node.high, 1e30))
        steps = op.Reshape(steps, [-1, heads, 1])
    else:
        steps = op.Add(op.Mul(op.Slice(x, [0], [1], [2]), 0.0), 1.0)

    def for_each_head(name: str) -> ir.Value:
        shared = op.Reshape(node[name], [-1, node.groups, 1, state_size])
        expanded = op.Expand(shared, [heads // node.groups, 1])
        return op.Reshape(expanded, [1, -1, heads * state_size])

    y, after = op.LinearAttention(
        for_each_head("c"),
        for_each_head("b"),
        op.Reshape(op.Mul(x, steps), [1, -1, channels]),
        op.Reshape(node.state, [1, heads, state_size, -1]),
        op.Reshape(op.Mul(steps, node.a), [1, -1, heads * size(node.a, 1)]),
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule="gated",
        scale=1.0,
        _domain=MICROSOFT,
        _outputs=2,
    )
    y = op.Reshape(y, [-1, channels])
    if skip := node.skip:
        y = op.Add(y, op.Reshape(op.Mul(x, op.Reshape(skip, [-1, 1])), [-1, channels]))
    if gate := node.gate:
        y = op.Mul(y, activated(op, gate, SILU))
    return [y, op.Reshape(after, [1, channels, state_size])]


def experts(op: StockEmitter, node: OpNode) -> ir.Value | None:
    """MoE and QMoE do their own routing, so they get scores that lead to our ids and weights."""
    if node.up.name.removeprefix(PARAMETER_PREFIX) not in op.stock_experts:
        return None
    top = size(node.expert_ids, 1)
    expert_ids = op.Reshape(op.as_type(node.expert_ids, FLOAT), [-1, top, 1])
    one_hot = op.as_type(op.Equal(expert_ids, np.arange(node.count, dtype=float)), FLOAT)
    spread = op.Mul(one_hot, op.Reshape(node.routing_weights, [-1, top, 1]))
    scores = op.Log(op.Add(op.ReduceSum(spread, [1], keepdims=0), 1e-30))

    def stack(name: str) -> ir.Value:
        stored = node[name]
        stored = stored if stored.dtype == ir.DataType.UINT8 else op.as_type(stored, FLOAT)
        if name.startswith("down"):
            return op.Reshape(stored, [node.count, size(node.y, 1), -1])
        # The CPU's operator, which checks the export, takes gate and up rows only interleaved.
        halves = op.Reshape(stored, [node.count, 2, node.inner, -1])
        return op.Reshape(op.Transpose(halves, perm=[0, 2, 1, 3]), [node.count, 2 * node.inner, -1])

    options = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0}
    options |= {"activation_beta": 0.0, "k": top, "normalize_routing_weights": 1}
    if node.up_scales:
        packed = packed_format(size(node.up, 2))
        options |= {"block_size": packed.group_size, "expert_weight_bits": packed.bits}
        operands = [stack("up"), stack("up_scales"), None, stack("down"), stack("down_scales")]
        y = op.QMoE(node.x, scores, *operands, _domain=MICROSOFT, **options)
    else:
        y = op.MoE(node.x, scores, stack("up"), None, stack("down"), _domain=MICROSOFT, **options)
    return op.Mul(y, op.ReduceSum(node.routing_weights, [1]))


WEBGPU = Lowerings(
    "WebGPU",
    STOCK
    | {
        "store_kv": Lowering(store_kv),
        "attention": Lowering(attention, ["buckets", "query_bias"]),
        "experts": Lowering(experts),
        "causal_conv": Lowering(causal_conv, ["bias"]),
        "selective_scan": Lowering(selective_scan, ["steps", "step_bias", "skip", "gate"]),
        "modal_scan": Lowering(),
    },
)
