"""Products, norms, gates and rotations."""

from collections.abc import Collection

import onnx_ir as ir

from edgellm.bundle.manifest import BLOCK
from edgellm.exporters.onnx.emitter import FLOAT, HALF, Emitter, narrow_source
from edgellm.exporters.onnx.fallbacks.dense import activated, gated
from edgellm.exporters.onnx.nodes import attribute, find_input, get_input, size

MICROSOFT = "com.microsoft"


class Dense:
    """The products with a weight in `narrow` run in float16, and so do the nodes between them."""

    def __init__(
        self, op: Emitter, narrow: Collection[str], accuracy_level: int = 0, row_multiple: int = 1
    ) -> None:
        """A rounded matrix is lengthened, as it loads, to a multiple of `row_multiple` rows."""
        self._op, self._narrow, self._accuracy_level = op, narrow, accuracy_level
        self._row_multiple = row_multiple

    def _is_narrow_product(self, node: ir.Node) -> bool:
        return node.op_type == "Linear" and get_input(node, "weight").name in self._narrow

    def _x(self, node: ir.Node, may_be_narrow: bool = True) -> ir.Value:
        x = get_input(node, "x")
        return (may_be_narrow and narrow_source(x)) or x

    def linear(self, node: ir.Node) -> ir.Value:
        op, dtype = self._op, HALF if self._is_narrow_product(node) else FLOAT
        x, weight = op.as_type(get_input(node, "x"), dtype), get_input(node, "weight")
        if scales := find_input(node, "scales"):
            outputs = attribute(node, "outputs")
            spare = -outputs % self._row_multiple if outputs > self._row_multiple else 0
            y = op.MatMulNBits(
                x,
                self._lengthened(weight, spare),
                self._lengthened(op.as_type(scales, dtype), spare),
                K=size(get_input(node, "x"), 1),
                N=outputs + spare,
                bits=size(weight, 2) * 8 // BLOCK,
                block_size=BLOCK,
                accuracy_level=self._accuracy_level,
                _domain=MICROSOFT,
            )
            y = op.Slice(y, [0], [outputs], [1]) if spare else y
        else:
            y = op.Gemm(x, op.as_type(weight, dtype), transB=1)
        bias = find_input(node, "bias")
        return op.Add(y, op.as_type(bias, dtype)) if bias else y

    def _lengthened(self, rows: ir.Value, spare: int) -> ir.Value:
        op = self._op
        return op.Concat(rows, op.Slice(rows, [0], [spare]), axis=0) if spare else rows

    def rms_norm(self, node: ir.Node) -> ir.Value:
        # A norm's weight can be large enough to overflow, unless its result is bound for the cache.
        readers = {reader.op_type for reader in node.outputs[0].consumers()}
        op, x = self._op, self._x(node, readers <= {"Rotary", "StoreKv", "Attention"})
        weight = get_input(node, "weight")
        run, width = size(weight, 0), size(node.outputs[0], 1)
        y = op.SimplifiedLayerNormalization(
            x if run == width else op.Reshape(x, [-1, run]),
            op.as_type(weight, x.dtype),
            axis=-1,
            epsilon=attribute(node, "epsilon"),
            stash_type=1,
        )
        return y if run == width else op.Reshape(y, [-1, width])

    def columns(self, node: ir.Node) -> ir.Value:
        start, stop = attribute(node, "start"), attribute(node, "stop")
        return self._op.Slice(self._x(node), [start], [stop], [1])

    def gate(self, node: ir.Node) -> ir.Value:
        """Or a plain activation."""
        narrow = all(map(self._is_narrow_product, node.outputs[0].consumers()))
        apply = gated if node.op_type == "Gate" else activated
        return apply(self._op, self._x(node, narrow), attribute(node, "kind"))

    def rotary(self, node: ir.Node) -> ir.Value:
        op, x, width = self._op, self._x(node), size(node.outputs[0], 1)
        cos, sin = get_input(node, "cos"), get_input(node, "sin")
        y = op.RotaryEmbedding(
            op.Reshape(x, [1, -1, width]),
            [0],  # the angles are the step's own, so its first token has their first row
            op.as_type(cos, x.dtype),
            op.as_type(sin, x.dtype),
            num_heads=width // attribute(node, "head_size"),
            rotary_embedding_dim=2 * size(cos, 1),
            _domain=MICROSOFT,
        )
        return op.Reshape(y, [-1, width])
