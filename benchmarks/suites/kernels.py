"""Our experts, convolution and scans beside stock ONNX Runtime's best operators for them.

Each graph holds one node for each of a model's layers, so that weights come from memory as they
do in a real step. The weights are random.
"""

from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import timeit
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from edgellm.exporters.onnx.functions import attach_functions
from edgellm.exporters.onnx.nodes import DOMAIN
from edgellm.exporters.onnx.translate import OPSET
from edgellm.ops.schema import SCHEMAS
from edgellm.runtime.backends.libraries import kernel_library
from edgellm.runtime.backends.onnx.session import session_options

Arrays = dict[str, NDArray[Any]]
_LAYERS = 8
_HIDDEN, _INNER, _EXPERTS, _TOP = 1024, 512, 32, 8  # Granite 3.1 1B-A400M
_CHANNELS, _SIZE, _WIDTH = 1536, 16, 4  # Mamba-130M
_MICROSOFT = "com.microsoft"
_rng = np.random.default_rng(0)


def _floats(*shape: int) -> NDArray[np.float32]:
    return _rng.uniform(0, 0.1, shape).astype(np.float32)


def _codes(*shape: int) -> NDArray[np.uint8]:
    return _rng.integers(256, size=shape, dtype=np.uint8)


def _runner(
    op: tuple[str, str, dict[str, Any]],
    fed: Arrays,
    weights: Arrays,
    threads: int,
    *,
    order: str | None = None,
    outputs: int = 1,
    native: bool = True,
) -> Callable[[], object]:
    """`order` names the node's inputs, with - for an absent one."""
    domain, op_type, attributes = op
    names = order.split() if order else list(SCHEMAS[op_type].inputs)
    inputs, initializers, nodes, feeds = [], [], [], {}
    for layer in range(_LAYERS):
        values = {}
        for name, array in (fed | weights).items():
            # Rolled, or ONNX Runtime would see that the layers are one.
            tensor = ir.tensor(np.roll(array, layer) if name in weights else array)
            values[name] = value = ir.val(f"{name}{layer}", tensor.dtype, list(array.shape))
            if name in weights:
                value.const_value = tensor
                initializers.append(value)
            else:
                inputs.append(value)
                feeds[value.name] = array
        results = [ir.val(f"y{layer}_{i}", ir.DataType.FLOAT) for i in range(outputs)]
        operands = [values.get(name) for name in names]
        nodes.append(ir.node(op_type, operands, attributes, domain=domain, outputs=results))
    results = [value for node in nodes for value in node.outputs]
    opsets = {"": OPSET, _MICROSOFT: 1}
    graph = ir.Graph(
        inputs, results, nodes=nodes, initializers=initializers, opset_imports=opsets, name="layers"
    )
    model = ir.Model(graph, ir_version=10)
    attach_functions(model)
    options = session_options([nodes[0].op_type], kernel_library() if native else None, threads)
    # Or an idle session's threads would spin while the next one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return partial(session.run, None, feeds)


def _experts(tokens: int, threads: int) -> dict[str, Callable[[], object]]:
    x, scores = _floats(tokens, _HIDDEN), _floats(tokens, _EXPERTS)
    shapes = {"up": (2 * _INNER, _HIDDEN), "down": (_HIDDEN, _INNER)}
    tiled: Arrays = {}
    stock: Arrays = {}
    for name, (rows, columns) in shapes.items():
        tiles = (_EXPERTS * rows // 16, columns // 32)
        tiled |= {name: _codes(*tiles, 4, 16, 4), f"{name}_scales": _floats(*tiles, 16).astype("e")}
        stock[name] = _codes(_EXPERTS, rows, columns // 2)
        stock[f"{name}_scales"] = _floats(_EXPERTS, rows, columns // 32)
    routed: Arrays = {
        "x": x,
        "expert_ids": scores.argsort()[:, :_TOP].copy(),
        "routing_weights": _floats(tokens, _TOP),
    }
    ours = {"count": _EXPERTS, "inner": _INNER, "activation": 1, "gated": 1, "epsilon": 0.0}
    theirs = {
        "k": _TOP,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "expert_weight_bits": 4,
        "block_size": 32,
        "normalize_routing_weights": 1,
        "accuracy_level": 4,
    }
    return {
        "Experts": _runner((DOMAIN, "Experts", ours), routed, tiled, threads),
        "QMoE": _runner(
            (_MICROSOFT, "QMoE", theirs),
            {"x": x, "scores": scores},
            stock,
            threads,
            order="x scores up up_scales - down down_scales",
        ),
    }


def _recurrent(
    op_type: str, attributes: dict[str, Any], fed: Arrays, weights: Arrays, threads: int
) -> dict[str, Callable[[], object]]:
    """The kernel, and its fallback, which is a `Scan`."""
    tokens = len(fed["x"])
    fed = fed | {"slots": np.zeros(tokens, np.int64), "positions": np.arange(1, tokens + 1)}
    run = partial(_runner, (DOMAIN, op_type, attributes), fed, weights, threads, outputs=2)
    return {op_type: run(), "Scan, as our fallback": run(native=False)}


def _plain_scan() -> ir.Graph:
    """The least that a `Scan` can do for Mamba: one sequence, with no softplus, skip or gate."""
    state, step, x, b, c, a = (ir.val(f"own_{name}", ir.DataType.FLOAT) for name in "hsxbca")
    tape = ir.tape.Tape()
    kept = tape.op("Mul", [state, tape.op("Exp", [tape.op("Mul", [step, a])])])
    after = tape.op("Add", [kept, tape.op("Mul", [tape.op("Mul", [step, x]), b])])
    y = tape.op("MatMul", [after, c])
    a.const_value = ir.tensor(-_floats(_CHANNELS, _SIZE), name=a.name)
    inputs = [state, step, x, b, c]
    return ir.Graph(inputs, [after, y], nodes=tape.nodes, initializers=[a], name="token")


def _selective_scan(tokens: int, threads: int) -> dict[str, Callable[[], object]]:
    fed = {name: _floats(tokens, _CHANNELS) for name in ("x", "steps", "gate")}
    fed |= {name: _floats(tokens, _SIZE) for name in "bc"} | {"state": _floats(1, _CHANNELS, _SIZE)}
    weights = {"a": -_floats(_CHANNELS, _SIZE), "skip": _floats(_CHANNELS)}
    attributes = {"groups": 1, "rank": 0, "low": 0.0, "high": np.inf}
    attributes |= {f"{name}_offset": 0 for name in SCHEMAS["SelectiveScan"].offsets}
    plain = {name: fed[name][..., None] for name in ("steps", "x", "c")}
    plain |= {"state": fed["state"][0], "b": fed["b"]}
    op = ("", "Scan", {"body": _plain_scan(), "num_scan_inputs": 4})
    return _recurrent("SelectiveScan", attributes, fed, weights, threads) | {
        "Scan": _runner(op, plain, {}, threads, order="state steps x b c", outputs=2)
    }


def _causal_conv(tokens: int, threads: int) -> dict[str, Callable[[], object]]:
    fed = {"x": _floats(tokens, _CHANNELS), "state": _floats(1, _WIDTH - 1, _CHANNELS)}
    weights = {"taps": _floats(_WIDTH, _CHANNELS), "bias": _floats(_CHANNELS)}
    # It is given its own layout, channels first, at no charge.
    stock = _runner(
        (_MICROSOFT, "CausalConvWithState", {"activation": "silu"}),
        {"x": _floats(1, _CHANNELS, tokens), "state": _floats(1, _CHANNELS, _WIDTH - 1)},
        weights | {"taps": _floats(_CHANNELS, 1, _WIDTH)},
        threads,
        order="x taps bias state",
        outputs=2,
    )
    runners = _recurrent("CausalConv", {"x_offset": 0, "activation": 1}, fed, weights, threads)
    return runners | {"CausalConvWithState": stock}


def _modal_scan(tokens: int, threads: int) -> dict[str, Callable[[], object]]:
    fed = {"x": _floats(tokens, 512), "state": _floats(1, 512, 64)}
    return _recurrent("ModalScan", {}, fed, {"system": _floats(512, 5, 64)}, threads)


def compare_kernels(threads: int, rounds: int) -> None:
    print(f"\n## Kernels\n\nMilliseconds for one layer on {threads} threads, as medians\n")
    print("| Kernel | Tokens | Ours | Stock | Stock's best | Ratio |")
    print("| --- | ---: | ---: | ---: | --- | ---: |")
    for make in (_experts, _selective_scan, _causal_conv, _modal_scan):
        for tokens, repeats in ((1, 50), (512, 1)):
            runners = make(tokens, threads)
            times: dict[str, list[float]] = {name: [] for name in runners}
            for _ in range(rounds):
                for name, run in runners.items():
                    run()
                    times[name].append(timeit(run, number=repeats) * 1e3 / repeats / _LAYERS)
            (ours, ms), *stock = ((name, median(taken)) for name, taken in times.items())
            best, taken = min(stock, key=lambda entry: entry[1])
            print(f"| {ours} | {tokens} | {ms:.3g} | {taken:.3g} | {best} | {taken / ms:.1f} |")
