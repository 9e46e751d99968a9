"""Matmuls, norms, gates and rotations in ONNX Runtime's fused operators."""

from collections.abc import Collection

import onnx_ir as ir

from edgellm.bundle.formats import packed_format
from edgellm.exporters.capture import PARAMETER_PREFIX
from edgellm.exporters.onnx.emitter import Emitter, fp16_source
from edgellm.exporters.onnx.fallbacks import dense, full
from edgellm.exporters.onnx.nodes import FLOAT, HALF, MICROSOFT, OpNode, as_op, our_nodes, size
from edgellm.ops.lowerings import Lowering, Lowerings


class StockEmitter(Emitter):
    """Matmuls with a weight in `fp16_weights` run in float16, and so do the nodes between them."""

    accuracy_level = 0
    row_multiple = 1  # a quantized matrix is padded to this as it loads
    stock_experts: Collection[str] = ()  # the weights of those that MoE and QMoE can run

    def __init__(self, graph: ir.Graph, fp16_weights: Collection[str] = ()) -> None:
        super().__init__(graph)
        self._fp16_weights = {PARAMETER_PREFIX + name for name in fp16_weights}

    def is_fp16_matmul(self, node: ir.Node) -> bool:
        linear = as_op(node, "Linear")
        return linear is not None and linear.weight.name in self._fp16_weights

    def lower(self, lowerings: Lowerings) -> None:
        """Leaves the replaced nodes in the graph, unused, and the order to be sorted again."""
        for node in our_nodes(self.graph):
            function = lowerings.ops[node.schema.name].function
            if function and (results := function(self, node)):
                self.replace(node.raw, results if isinstance(results, list) else [results])


def _x(node: OpNode, may_be_fp16: bool = True) -> ir.Value:
    return (may_be_fp16 and fp16_source(node.x)) or node.x


def linear(op: StockEmitter, node: OpNode) -> ir.Value:
    dtype = HALF if op.is_fp16_matmul(node.raw) else FLOAT
    x = op.as_type(node.x, dtype)
    if node.scales:
        packed = packed_format(size(node.weight, 2))
        spare = -node.outputs % op.row_multiple if node.outputs > op.row_multiple else 0
        y = op.MatMulNBits(
            x,
            *(
                op.Concat(rows, op.Slice(rows, [0], [spare]), axis=0) if spare else rows
                for rows in (node.weight, op.as_type(node.scales, dtype))
            ),
            K=size(node.x, 1),
            N=node.outputs + spare,
            bits=packed.bits,
            block_size=packed.group_size,
            accuracy_level=op.accuracy_level,
            _domain=MICROSOFT,
        )
        y = op.Slice(y, [0], [node.outputs], [1]) if spare else y
    else:
        y = op.Gemm(x, op.as_type(node.weight, dtype), transB=1)
    return op.Add(y, op.as_type(node.bias, dtype)) if node.bias else y


def rms_norm(op: StockEmitter, node: OpNode) -> ir.Value:
    # A norm's weight can be large enough to overflow, unless its result is bound for the cache.
    readers = {reader.op_type for reader in node.y.consumers()}
    x = _x(node, readers <= {"Rotary", "StoreKv", "Attention"})
    run, width = size(node.weight, 0), size(node.y, 1)
    y = op.SimplifiedLayerNormalization(
        x if run == width else op.Reshape(x, [-1, run]),
        op.as_type(node.weight, x.dtype),
        axis=-1,
        epsilon=node.epsilon,
        stash_type=1,
    )
    return y if run == width else op.Reshape(y, [-1, width])


def gate_or_activation(op: StockEmitter, node: OpNode) -> ir.Value:
    x = _x(node, all(map(op.is_fp16_matmul, node.y.consumers())))
    return (dense.gated if node.schema.name == "gate" else dense.activated)(op, x, node.kind)


def rotary(op: StockEmitter, node: OpNode) -> ir.Value:
    x = _x(node)
    width = size(node.y, 1)
    y = op.RotaryEmbedding(
        op.Reshape(x, [1, -1, width]),
        [0],  # the angles are the step's own, so its first token has their first row
        op.as_type(node.cos, x.dtype),
        op.as_type(node.sin, x.dtype),
        num_heads=width // node.head_size,
        rotary_embedding_dim=2 * size(node.cos, 1),
        _domain=MICROSOFT,
    )
    return op.Reshape(y, [-1, width])


# What CUDA, WebGPU and Optimum share.
STOCK = {
    "linear": Lowering(linear, ["bias"]),
    "embedding": Lowering(),  # on a GPU, the host looks up every table
    "rms_norm": Lowering(rms_norm),
    "columns": Lowering(lambda op, node: op.Slice(_x(node), [node.start], [node.stop], [1])),
    "gate": Lowering(gate_or_activation),
    "activation": Lowering(gate_or_activation),
    "rotary": Lowering(rotary),
    "full_attention": Lowering(full.full_attention, ["buckets", "query_bias", "key_bias"]),
}
