"""Whether a graph can run a step that asks for no logits."""

import onnx_ir as ir

# Those that are tested on empty tensors. ONNX Runtime 1.23 divides by zero in some others.
_OPS = {"Reshape", "Cast", "Gather", "Add", "Mul", "Div", "Columns", "Elementwise", "RmsNorm"}
_OPS |= {"Linear", "Attention", "Router", "Experts", "ExpertsHalf", "ExpertsPacked"}


def runs_without_logits(graph: ir.Graph) -> bool:
    """`graph` is sorted, and its nodes have their final names."""
    empty = {value for value in graph.inputs if value.name == "wanted"}
    for node in graph:
        if empty.intersection(node.inputs):
            if node.op_type.partition("_")[0] not in _OPS:
                return False
            empty.update(node.outputs)
    return True
