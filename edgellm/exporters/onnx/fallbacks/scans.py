"""The convolution and the scans, each as a loop over the step's tokens."""

from collections.abc import Callable
from typing import Any

from edgellm.exporters.onnx.fallbacks.dense import activated, added, columns_of, matmul
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS
from edgellm.exporters.onnx.nodes import FLOAT, INT64, OpNode, Value, loop, size
from edgellm.ops import SILU


def _scan(op: Any, node: OpNode, advance: Callable[..., Any], *rows: Value) -> tuple[Value, Value]:
    """`advance` takes a token's state and its row of each of `rows`, and gives y and its state."""

    def step(op: Any, whole: Value, slot: Value, position: Value, *row: Value) -> Value:
        is_first = op.Equal(position, 0)
        before = op.Where(is_first, op.Constant(value_float=0.0), op.Gather(whole, slot))
        y, after = advance(op, before, *row)
        # The write depends on the only read, so the state may be bound in place.
        return op.ScatterND(whole, op.Reshape(slot, [1, 1]), op.Unsqueeze(after, [0])), y

    scanned = [(node.slots, INT64), (node.positions, INT64), *((x, FLOAT) for x in rows)]
    state, y = loop(op, step, [node.state], scanned, [FLOAT])
    return y, state


@FALLBACKS.register
def causal_conv(op: Any, node: OpNode) -> tuple[Value, Value]:
    def advance(op: Any, past: Value, x: Value) -> tuple[Value, Value]:
        window = op.Concat(past, op.Unsqueeze(x, [0]), axis=0)
        y = op.ReduceSum(op.Mul(window, node.taps), [0], keepdims=0)
        return y, op.Slice(window, [1], [size(node.taps, 0)])

    y, state = _scan(op, node, advance, columns_of(op, node, "x", size(node.taps, 1)))
    return activated(op, added(op, y, node.bias), node.activation), state


@FALLBACKS.register
def selective_scan(op: Any, node: OpNode) -> tuple[Value, Value]:
    channels, state_size = size(node.state, 1), size(node.state, 2)
    heads = size(node.a, 0)
    groups = node.groups
    x = op.Reshape(columns_of(op, node, "x", channels), [0, heads, -1])
    b = op.Reshape(columns_of(op, node, "b", groups * state_size), [0, groups, 1, -1])
    c = op.Reshape(columns_of(op, node, "c", groups * state_size), [0, groups, -1, 1])
    if node.steps is None:
        steps = op.Expand(op.Constant(value_float=1.0), op.Shape(x, end=2))
    else:
        steps = columns_of(op, node, "steps", node.rank or heads)
        if node.rank:
            steps = matmul(op, steps, node.weight, node.scales, node.weight, (heads, node.rank))
        steps = op.Min(op.Max(op.Softplus(added(op, steps, node.step_bias)), node.low), node.high)
    steps = op.Unsqueeze(steps, [2])
    inputs = op.Reshape(op.Mul(x, steps), [0, groups, -1, 1])

    def advance(op: Any, before: Value, step: Value, x: Value, b: Value, c: Value) -> Value:
        decay = op.Unsqueeze(op.Exp(op.Mul(step, node.a)), [1])
        kept = op.Mul(op.Reshape(before, [heads, -1, state_size]), decay)
        after = op.Add(op.Reshape(kept, [groups, -1, state_size]), op.Mul(x, b))
        return op.Reshape(op.MatMul(after, c), [heads, -1]), op.Reshape(after, [-1, state_size])

    y, state = _scan(op, node, advance, steps, inputs, b, c)
    if node.skip is not None:
        y = op.Add(y, op.Mul(x, op.Unsqueeze(node.skip, [1])))
    y = op.Reshape(y, [-1, channels])
    if node.gate is not None:
        y = op.Mul(y, activated(op, columns_of(op, node, "gate", channels), SILU))
    return y, state


@FALLBACKS.register
def modal_scan(op: Any, node: OpNode) -> tuple[Value, Value]:
    rank = (size(node.system, 1) - 3) // 2
    poles, c, b = (op.Gather(node.system, op.Constant(value_int=row), axis=1) for row in range(3))
    cos, sin = op.Split(poles, axis=1, num_outputs=2, _outputs=2)
    if rank:
        left = op.Slice(node.system, [3], [3 + rank], [1])
        right = op.Slice(node.system, [3 + rank], [3 + 2 * rank], [1])

    def advance(op: Any, before: Value, x: Value) -> tuple[Value, Value]:
        u, v = op.Split(before, axis=1, num_outputs=2, _outputs=2)
        real = op.Sub(op.Mul(u, cos), op.Mul(v, sin))
        after = op.Concat(real, op.Add(op.Mul(u, sin), op.Mul(v, cos)), axis=1)
        after = op.Add(after, op.Mul(op.Unsqueeze(x, [1]), b))
        if rank:
            mixed = op.ReduceSum(op.Mul(right, op.Unsqueeze(before, [1])), [2])
            after = op.Add(after, op.ReduceSum(op.Mul(left, mixed), [1], keepdims=0))
        return op.ReduceSum(op.Mul(after, c), [1], keepdims=0), after

    return _scan(op, node, advance, node.x)


@FALLBACKS.register
def running_max(op: Any, node: OpNode) -> tuple[Value, Value]:
    def advance(op: Any, before: Value, x: Value, start: Value) -> tuple[Value, Value]:
        peak = op.Max(op.Add(before, start), x)
        return op.Squeeze(peak, [0]), peak

    # The zeros that a sequence starts from must lose to any value.
    starts = op.Where(op.Equal(node.positions, 0), op.Constant(value_float=float("-inf")), 0.0)
    return _scan(op, node, advance, node.x, starts)
