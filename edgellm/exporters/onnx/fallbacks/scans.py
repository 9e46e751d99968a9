"""The convolution and the scans, each as a loop over the step's tokens."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from edgellm.exporters.onnx.fallbacks.dense import activated, product
from edgellm.exporters.onnx.nodes import Value, attribute, get_input, size
from edgellm.ops import SILU

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def _walk(
    op: Any,
    advance: Callable[..., tuple[Value, Value]],
    state: Value,
    slots: Value,
    positions: Value,
    *rows: Value,
) -> tuple[Value, Value]:
    """`advance` takes a token's state and its row of each of `rows`, and gives y and its state."""

    def step(op: Any, whole: Value, slot: Value, position: Value, *own: Value) -> Value:
        before = op.Where(
            op.Equal(position, 0), op.Constant(value_float=0.0), op.Gather(whole, slot)
        )
        y, after = advance(op, before, *own)
        # The write depends on the only read, so the state may be bound in place.
        return op.ScatterND(whole, op.Reshape(slot, [1, 1]), op.Unsqueeze(after, [0])), y

    inputs = [ir.val("whole", _FLOAT), ir.val("slot", _INT64), ir.val("position", _INT64)]
    inputs += [ir.val(f"row_{index}", _FLOAT) for index in range(len(rows))]
    body = op.builder.subgraph(
        step, inputs, [ir.val("next_whole", _FLOAT), ir.val("own_y", _FLOAT)]
    )
    state, y = op.Scan(
        state, slots, positions, *rows, body=body, num_scan_inputs=2 + len(rows), _outputs=2
    )
    return y, state


def _columns(op: Any, node: ir.Node, name: str, x: Value, width: int) -> Value:
    offset = attribute(node, f"{name}_offset")
    return op.Slice(x, [offset], [offset + width], [1])


def causal_conv(
    op: Any,
    node: ir.Node,
    x: Value,
    state: Value,
    slots: Value,
    positions: Value,
    taps: Value,
    bias: Value,
) -> tuple[Value, Value]:
    width, channels = (size(get_input(node, "taps"), axis) for axis in range(2))

    def advance(op: Any, past: Value, x: Value) -> tuple[Value, Value]:
        window = op.Concat(past, op.Unsqueeze(x, [0]), axis=0)
        return op.ReduceSum(op.Mul(window, taps), [0], keepdims=0), op.Slice(window, [1], [width])

    y, state = _walk(op, advance, state, slots, positions, _columns(op, node, "x", x, channels))
    return activated(
        op, y if bias is None else op.Add(y, bias), attribute(node, "activation")
    ), state


def selective_scan(
    op: Any,
    node: ir.Node,
    x: Value,
    state: Value,
    slots: Value,
    positions: Value,
    a: Value,
    b: Value,
    c: Value,
    steps: Value,
    step_bias: Value,
    skip: Value,
    gate: Value,
    weight: Value,
    scales: Value,
) -> tuple[Value, Value]:
    channels, state_size = (size(get_input(node, "state"), axis) for axis in (1, 2))
    heads, groups = size(get_input(node, "a"), 0), attribute(node, "groups")
    x = op.Reshape(_columns(op, node, "x", x, channels), [0, heads, -1])
    b = op.Reshape(_columns(op, node, "b", b, groups * state_size), [0, groups, 1, -1])
    c = op.Reshape(_columns(op, node, "c", c, groups * state_size), [0, groups, -1, 1])
    if steps is None:
        steps = op.Expand(op.Constant(value_float=1.0), op.Shape(x, end=2))
    else:
        rank = attribute(node, "rank")
        steps = _columns(op, node, "steps", steps, rank or heads)
        if rank:
            steps = product(op, steps, weight, scales, get_input(node, "weight"), (heads, rank))
        steps = op.Softplus(steps if step_bias is None else op.Add(steps, step_bias))
        steps = op.Min(op.Max(steps, attribute(node, "low")), attribute(node, "high"))
    steps = op.Unsqueeze(steps, [2])
    inputs = op.Reshape(op.Mul(x, steps), [0, groups, -1, 1])

    def advance(op: Any, before: Value, step: Value, x: Value, b: Value, c: Value) -> Value:
        decay = op.Unsqueeze(op.Exp(op.Mul(step, a)), [1])
        kept = op.Mul(op.Reshape(before, [heads, -1, state_size]), decay)
        after = op.Add(op.Reshape(kept, [groups, -1, state_size]), op.Mul(x, b))
        return op.Reshape(op.MatMul(after, c), [heads, -1]), op.Reshape(after, [-1, state_size])

    y, state = _walk(op, advance, state, slots, positions, steps, inputs, b, c)
    if skip is not None:
        y = op.Add(y, op.Mul(x, op.Unsqueeze(skip, [1])))
    y = op.Reshape(y, [-1, channels])
    if gate is not None:
        y = op.Mul(y, activated(op, _columns(op, node, "gate", gate, channels), SILU))
    return y, state


def modal_scan(
    op: Any, node: ir.Node, x: Value, state: Value, slots: Value, positions: Value, system: Value
) -> tuple[Value, Value]:
    rank = (size(get_input(node, "system"), 1) - 3) // 2
    poles, c, b = (op.Gather(system, op.Constant(value_int=row), axis=1) for row in range(3))
    cos, sin = op.Split(poles, axis=1, num_outputs=2, _outputs=2)
    if rank:
        left = op.Slice(system, [3], [3 + rank], [1])
        right = op.Slice(system, [3 + rank], [3 + 2 * rank], [1])

    def advance(op: Any, before: Value, x: Value) -> tuple[Value, Value]:
        u, v = op.Split(before, axis=1, num_outputs=2, _outputs=2)
        real = op.Sub(op.Mul(u, cos), op.Mul(v, sin))
        after = op.Concat(real, op.Add(op.Mul(u, sin), op.Mul(v, cos)), axis=1)
        after = op.Add(after, op.Mul(op.Unsqueeze(x, [1]), b))
        if rank:
            mixed = op.ReduceSum(op.Mul(right, op.Unsqueeze(before, [1])), [2])
            after = op.Add(after, op.ReduceSum(op.Mul(left, mixed), [1], keepdims=0))
        return op.ReduceSum(op.Mul(after, c), [1], keepdims=0), after

    return _walk(op, advance, state, slots, positions, x)


def running_max(
    op: Any, node: ir.Node, x: Value, state: Value, slots: Value, positions: Value
) -> tuple[Value, Value]:
    def advance(op: Any, before: Value, x: Value, start: Value) -> tuple[Value, Value]:
        most = op.Max(op.Add(before, start), x)
        return op.Squeeze(most, [0]), most

    # The zeros that a sequence starts from must lose to any value.
    starts = op.Where(op.Equal(positions, 0), op.Constant(value_float=float("-inf")), 0.0)
    return _walk(op, advance, state, slots, positions, x, starts)
