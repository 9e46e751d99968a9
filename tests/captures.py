"""One capture of each model for all of its exports, since that is most of a tiny export's time.

It depends on neither weights nor device. A test compares such an export with a fresh one.
"""

import hashlib

import onnx_ir as ir

from edgellm.exporters.capture import PARAMETER_PREFIX


def shared_graphs(step_graphs, once, source_model, state):
    """In the place of `step_graphs`."""
    model = source_model.model
    widens = state == model.state_specs("float32")
    captured = model.state_specs("float16") if widens else state
    key = hashlib.sha256(repr((source_model.config, captured)).encode()).hexdigest()
    folder = once(f"capture-{key}", lambda out: _save(step_graphs(source_model, captured), out))
    graphs = {path.name[2:]: ir.load(path, format="protobuf") for path in sorted(folder.iterdir())}
    if widens:
        for graph in graphs.values():
            _widen_caches(graph.graph)
    return graphs


def _save(graphs, folder):
    folder.mkdir()
    for index, (name, model) in enumerate(graphs.items()):
        for key, value in model.graph.initializers.items():
            if key.startswith(PARAMETER_PREFIX):  # it has no values yet
                value.const_value = ir.ExternalTensor(
                    "none", 0, 0, value.dtype, shape=value.shape, name=key
                )
        ir.save(model, folder / f"{index} {name}", format="protobuf")


def _widen_caches(graph):
    """KV caches are a capture's only float16 values, and only our ops touch them."""
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.dtype == ir.DataType.FLOAT16:
            assert all(node.domain == "ai.edgellm" for node in value.consumers()), value
            value.dtype = ir.DataType.FLOAT
