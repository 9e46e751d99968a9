"""Putting a step's graph behind Optimum's inputs and outputs.

A batch's rows are laid end to end, padding and all. Only attention needs to see them apart.
"""

import onnx_ir as ir

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.formats import packed_format
from edgellm.bundle.graphs import HIDDEN
from edgellm.bundle.manifest import Task
from edgellm.exporters.onnx.fallbacks.dense import dequantized, unpacked
from edgellm.exporters.onnx.fallbacks.full import attended, indices, shared_bias
from edgellm.exporters.onnx.gpu.stock import STOCK, StockEmitter
from edgellm.exporters.onnx.nodes import FLOAT, INT64, OpNode, size
from edgellm.ops.lowerings import Lowering, Lowerings


def lower_for_optimum(graph: ir.Graph, task: Task, encoding: Encoding | None) -> None:
    ours = {str(value.name): value for value in graph.inputs}
    graph.inputs.clear()
    op = _BatchEmitter(graph, encoding)
    op.lower(OPTIMUM)
    for name, value in ours.items():
        if name in op.step:
            value.replace_all_uses_with(op.step[name])

    results = {str(value.name): value for value in graph.outputs}
    logit_indices = indices(op, op.step["ids"], 0)
    if task == "embedding":
        outputs = {"last_hidden_state": op.by_row(results[HIDDEN])}
    elif task == "sequence-classification":
        outputs = {"logits": results["logits"]}
        logit_indices = op.row_starts
    elif task == "question-answering":
        logits = op.by_row(results["logits"])
        names = ("start_logits", "end_logits")
        outputs = {name: op.Gather(logits, index, axis=2) for index, name in enumerate(names)}
    else:
        outputs = {"logits": op.by_row(results["logits"])}
    ours["wanted"].replace_all_uses_with(logit_indices)
    graph.outputs.clear()
    for name, value in results.items():
        value.name = f"packed_{name}"
    for name, value in (outputs | op.presents).items():
        value.name = name
        graph.outputs.append(value)


class _BatchEmitter(StockEmitter):
    accuracy_level = 4  # INT8 activations

    def __init__(self, graph: ir.Graph, encoding: Encoding | None) -> None:
        super().__init__(graph)
        self.presents: dict[str, ir.Value] = {}
        axes = ("batch_size", "sequence_length")
        ids = self.input("input_ids", INT64, *axes)
        seen = "sequence_length" if encoding else "total_sequence_length"
        mask = self.input("attention_mask", INT64, "batch_size", seen)
        self.shape = self.Shape(ids)
        self.length = self.Slice(self.shape, [1], [2])
        self.unmasked = self.Unsqueeze(self.Equal(mask, 1), [1, 2])
        self.row_starts = self.Mul(indices(self, ids, 0), self.length)

        given = {"ids": ids}
        if not encoding:
            positions = self.input("position_ids", INT64, *axes)
            given["lengths"] = self.Expand(self.Add(self.ReduceMax(positions), 1), self.shape)
        elif (padding := encoding.padding_id) is None:
            positions = self.Expand(indices(self, ids, 1), self.shape)
        else:
            real = self.as_type(self.Not(self.Equal(ids, padding)), INT64)
            positions = self.Add(self.Mul(self.CumSum(real, 1), real), padding)
        given["positions"] = positions
        if encoding:
            given["spans"] = self.Expand(self.ReduceSum(mask, [1]), self.shape)
            given["types"] = self.Mul(ids, 0)
            if encoding.types > 1 and encoding.typed_pairs:
                given["types"] = self.input("token_type_ids", INT64, *axes)
        self.step = {name: self.Reshape(x, [-1]) for name, x in given.items()}

    def by_row(self, x: ir.Value, *last: int) -> ir.Value:
        return self.Reshape(x, self.Concat(self.shape, list(last) or [-1], axis=0))


def _embedding(op: _BatchEmitter, node: OpNode) -> ir.Value:
    rows = op.as_type(op.Gather(node.weight, node.ids), FLOAT)
    if not node.scales:
        return rows
    packed = packed_format(size(node.weight, 2))
    scales = op.as_type(op.Gather(node.scales, node.ids), FLOAT)
    return dequantized(op, node, unpacked(op, rows, packed), scales, packed)


def _full_attention(op: _BatchEmitter, node: OpNode) -> ir.Value:
    return attended(op, node, lambda name: op.by_row(node[name]), op.unmasked)


def _attention(op: _BatchEmitter, node: OpNode) -> ir.Value:
    store = OpNode(node.keys.producer())
    kv_heads, head_size = size(store.keys, 1), size(store.keys, 3)
    layer = len(op.presents) // 2
    whole = []
    for name, x in (("key", store.k), ("value", store.v)):
        # Optimum guesses the heads of the first, empty cache, and for some families wrongly.
        axes = ("batch_size", "past_heads", "past_sequence_length", "past_head_size")
        past = op.input(f"past_key_values.{layer}.{name}", FLOAT, *axes)
        batch, length = op.Shape(past, end=1), op.Shape(past, start=2, end=3)
        shape = op.Concat(batch, [kv_heads], length, [head_size], axis=0)
        new = op.Transpose(op.by_row(x, kv_heads, head_size), perm=[0, 2, 1, 3])
        whole.append(op.Concat(op.Reshape(past, shape, allowzero=1), new, axis=2))
        op.presents[f"present.{layer}.{name}"] = whole[-1]
    keys, values = (op.Unsqueeze(x, [2]) for x in whole)  # an axis for each head's group

    key_positions = indices(op, whole[0], 2)
    query_positions = op.Slice(key_positions, op.Neg(op.length), [2**62])
    ages = op.Sub(op.Unsqueeze(query_positions, [1]), key_positions)
    visible = op.And(op.unmasked, op.GreaterOrEqual(ages, 0))
    if node.window:
        visible = op.And(visible, op.Less(ages, node.window))
    mask = op.Unsqueeze(op.Mul(op.Sub(op.as_type(visible, FLOAT), 1.0), 1e30), [1])
    if node.buckets:  # each head then has its own keys
        mask = op.Add(mask, op.Unsqueeze(shared_bias(op, node, ages), [1]))

    q = op.by_row(op.Mul(node.q, node.scale), kv_heads, -1, head_size)
    q = op.Transpose(q, perm=[0, 2, 3, 1, 4])
    scores = op.MatMul(q, op.Transpose(keys, perm=[0, 1, 2, 4, 3]))
    y = op.MatMul(op.Softmax(op.Add(scores, mask), axis=-1), values)
    return op.Reshape(op.Transpose(y, perm=[0, 3, 1, 2, 4]), [-1, size(node.y, 1)])


OPTIMUM = Lowerings(
    "Optimum",
    STOCK
    | {
        "embedding": Lowering(_embedding),
        "full_attention": Lowering(_full_attention, ["buckets", "query_bias", "key_bias"]),
        "store_kv": Lowering(),  # attention takes it in
        "attention": Lowering(_attention, ["buckets", "query_bias"]),
    },
)
