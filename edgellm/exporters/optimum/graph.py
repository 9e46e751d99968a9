"""Putting a step's graph behind Optimum's inputs and outputs.

A batch's rows are laid end to end, padding and all. Only attention needs to see them apart.
"""

import onnx_ir as ir

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.manifest import BLOCK, HIDDEN, Task
from edgellm.exporters.onnx.emitter import FLOAT, Emitter
from edgellm.exporters.onnx.fallbacks.full import attended, indices, shared_gains
from edgellm.exporters.onnx.gpu.dense import Dense
from edgellm.exporters.onnx.gpu.lower import dense_lowerings, replace_nodes
from edgellm.exporters.onnx.nodes import attribute, find_input, get_input, size

_INT64 = ir.DataType.INT64


def lower_for_optimum(graph: ir.Graph, task: Task, encoding: Encoding | None) -> None:
    op, ours = Emitter(graph), {str(value.name): value for value in graph.inputs}
    graph.inputs.clear()
    batch = _Batch(op, encoding)
    replace_nodes(
        op,
        dense_lowerings(Dense(op, (), accuracy_level=4))
        | {"Embedding": lambda node: _look_up(op, node)}
        | {"FullAttention": batch.full_attention, "Attention": batch.cached_attention},
    )
    for name, value in ours.items():
        if name in batch.step:
            value.replace_all_uses_with(batch.step[name])

    results = {str(value.name): value for value in graph.outputs}
    x = results[HIDDEN if task == "embedding" else "logits"]
    outputs = {"last_hidden_state" if task == "embedding" else "logits": batch.by_row(x)}
    if task == "sequence-classification":
        outputs = {"logits": x}
    elif task == "question-answering":
        outputs = {
            name: op.Gather(outputs["logits"], index, axis=2)
            for index, name in enumerate(("start_logits", "end_logits"))
        }
    if task == "sequence-classification":
        ours["wanted"].replace_all_uses_with(batch.firsts)
    else:
        ours["wanted"].replace_all_uses_with(indices(op, batch.step["ids"], 0))
    graph.outputs.clear()
    for name, value in results.items():
        value.name = f"packed_{name}"
    for name, value in (outputs | batch.presents).items():
        value.name = name
        graph.outputs.append(value)


def _look_up(op: Emitter, node: ir.Node) -> ir.Value:
    ids, table = get_input(node, "ids"), get_input(node, "weight")
    rows = op.as_type(op.Gather(table, ids), FLOAT)
    if not (scales := find_input(node, "scales")):
        return rows
    bits, blocks = size(table, 2) * 8 // BLOCK, size(table, 1)
    if bits == 4:
        rows = op.Unsqueeze(rows, [3])
        high = op.Floor(op.Div(rows, 16.0))
        rows = op.Reshape(op.Concat(op.Sub(rows, op.Mul(high, 16.0)), high, axis=3), [0, 0, -1])
    steps = op.Unsqueeze(op.as_type(op.Gather(scales, ids), FLOAT), [2])
    values = op.Reshape(op.Mul(op.Sub(rows, 2.0 ** (bits - 1)), steps), [-1, blocks * BLOCK])
    return op.Slice(values, [0], [attribute(node, "width")], [1])


class _Batch:
    def __init__(self, op: Emitter, encoding: Encoding | None) -> None:
        self._op, self.presents = op, dict[str, ir.Value]()
        ids = op.input("input_ids", _INT64, "batch_size", "sequence_length")
        seen = "sequence_length" if encoding else "total_sequence_length"
        mask = op.input("attention_mask", _INT64, "batch_size", seen)
        self._shape, self._seen = op.Shape(ids), op.Unsqueeze(op.Equal(mask, 1), [1, 2])
        length = op.Slice(self._shape, [1], [2])
        self.firsts = op.Mul(indices(op, ids, 0), length)

        given = {"ids": ids}
        if not encoding:
            positions = op.input("position_ids", _INT64, "batch_size", "sequence_length")
            given["lengths"] = op.Expand(op.Add(op.ReduceMax(positions), 1), self._shape)
        elif (padding := encoding.padding_id) is None:
            positions = op.Expand(indices(op, ids, 1), self._shape)
        else:
            real = op.as_type(op.Not(op.Equal(ids, padding)), _INT64)
            positions = op.Add(op.Mul(op.CumSum(real, 1), real), padding)
        if encoding:
            given["spans"] = op.Expand(op.ReduceSum(mask, [1]), self._shape)
            given["types"] = op.Mul(ids, 0)
            if encoding.types > 1 and encoding.typed_pairs:
                given["types"] = op.input("token_type_ids", _INT64, "batch_size", "sequence_length")
        self.step = {k: op.Reshape(x, [-1]) for k, x in (given | {"positions": positions}).items()}

    def by_row(self, x: ir.Value, *last: int) -> ir.Value:
        return self._op.Reshape(x, self._op.Concat(self._shape, list(last) or [-1], axis=0))

    def full_attention(self, node: ir.Node) -> ir.Value:
        qkv = [self.by_row(get_input(node, name)) for name in "qkv"]
        gains = [
            (x := find_input(node, n)) and self.by_row(x) for n in ("query_gains", "key_gains")
        ]
        return attended(self._op, node, qkv, self._seen, [find_input(node, "buckets"), *gains])

    def cached_attention(self, node: ir.Node) -> ir.Value:
        op, store = self._op, get_input(node, "keys").producer()
        assert store
        cache = get_input(store, "keys")
        kv_heads, head_size, layer = size(cache, 1), size(cache, 3), len(self.presents) // 2
        whole = []
        for name, x in (("key", "k"), ("value", "v")):
            # Optimum guesses the heads of the first, empty cache, and for some families wrongly.
            shape = ("batch_size", "past_heads", "past_sequence_length", "past_head_size")
            past = op.input(f"past_key_values.{layer}.{name}", FLOAT, *shape)
            batch, length = op.Shape(past, end=1), op.Shape(past, start=2, end=3)
            past = op.Reshape(
                past, op.Concat(batch, [kv_heads], length, [head_size], axis=0), allowzero=1
            )
            new = self.by_row(get_input(store, x), kv_heads, head_size)
            whole.append(op.Concat(past, op.Transpose(new, perm=[0, 2, 1, 3]), axis=2))
            self.presents[f"present.{layer}.{name}"] = whole[-1]
        keys, values = (op.Unsqueeze(x, [2]) for x in whole)  # an axis for each head's group

        places = indices(op, whole[0], 2)
        own = op.Slice(places, op.Neg(op.Slice(self._shape, [1], [2])), [2**62])
        ages = op.Sub(op.Unsqueeze(own, [1]), places)
        visible = op.And(self._seen, op.GreaterOrEqual(ages, 0))
        if window := attribute(node, "window"):
            visible = op.And(visible, op.Less(ages, window))
        mask = op.Unsqueeze(op.Mul(op.Sub(op.as_type(visible, FLOAT), 1.0), 1e30), [1])

        if buckets := find_input(node, "buckets"):
            gains = shared_gains(op, node, ages, buckets, get_input(node, "query_gains"))
            mask = op.Add(mask, op.Unsqueeze(gains, [1]))  # each head has its own keys

        q = op.Mul(get_input(node, "q"), attribute(node, "scale"))
        q = op.Transpose(self.by_row(q, kv_heads, -1, head_size), perm=[0, 2, 3, 1, 4])
        scores = op.MatMul(q, op.Transpose(keys, perm=[0, 1, 2, 4, 3]))
        y = op.MatMul(op.Softmax(op.Add(scores, mask), axis=-1), values)
        return op.Reshape(op.Transpose(y, perm=[0, 3, 1, 2, 4]), [-1, size(node.outputs[0], 1)])
