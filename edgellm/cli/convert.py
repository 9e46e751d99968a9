"""`export`, `quantize` and `trust`."""

from typing import TYPE_CHECKING, Any, get_args

import click

from edgellm import api
from edgellm.bundle.manifest import Dialect, Method, Precision
from edgellm.bundle.state import KvPrecision
from edgellm.cli.options import choice_option, combined, json_option, print_json, print_table
from edgellm.exporters.targets.abilities import FolderFormat

if TYPE_CHECKING:
    from edgellm.exporters.write import Exported

_shared_options = combined(
    click.option("-o", "--output", required=True, metavar="DIR", help="The bundle to write."),
    click.option(
        "--device",
        metavar="NAME",
        help="What to build for: a profile such as cuda or jetson-orin-nano, a profile's JSON "
        "file, or auto for this machine.  [default: cpu]",
    ),
    click.option(
        "--format",
        type=click.Choice(get_args(FolderFormat)),
        default="onnx",
        show_default=True,
        help="onnx is a bundle for ONNX Runtime, mlir one for IREE, and optimum a folder for "
        "Optimum's ORTModel classes.",
    ),
    choice_option("--dialect", Dialect, "Of the MLIR.  [default: linalg]"),
    choice_option(
        "--method",
        Method,
        "How weights are quantized: gptq calibrates, and rtn is quick round-to-nearest.  "
        "[default: gptq for int4, rtn for int8]",
    ),
    click.option(
        "--calibration",
        metavar="FILE",
        help="UTF-8 text, or JSONL chats, to calibrate on.  [default: a built-in mix]",
    ),
    click.option(
        "--max-size",
        metavar="SIZE",
        help="Widen the matrices that matter most, until the folder is this large, as in 220MB.",
    ),
    click.option(
        "--adapter", metavar="SOURCE", help="A PEFT adapter to merge: a folder or a hub id."
    ),
    choice_option(
        "--kv-cache",
        KvPrecision,
        "How keys and values are stored.  [default: fp32 in an fp32 bundle, or else fp16]",
    ),
    json_option,
)


@click.command()
@click.argument("source")
@choice_option("--precision", Precision, "[default: fp32; a bundle's own, with --device]")
@_shared_options
def export(source: str, output: str, as_json: bool, **options: Any) -> None:
    """Export SOURCE, a hub id or the folder of a checkpoint or an adapter, as a bundle.

    With --device, SOURCE may be any bundle, which is rebuilt with the same weights.
    """
    _report(api.export(source, output, **options), as_json)


@click.command()
@click.argument("model")
@click.option("--precision", type=click.Choice(["int8", "int4"]), default="int4", show_default=True)
@_shared_options
def quantize(model: str, output: str, as_json: bool, **options: Any) -> None:
    """Quantize MODEL: a float bundle, a hub id, or the folder of a checkpoint or an adapter."""
    _report(api.quantize(model, output, **options), as_json)


@click.command()
@click.argument("bundle")
def trust(bundle: str) -> None:
    """Allow BUNDLE, an MLIR export from another machine, to run here. It holds machine code."""
    api.trust(bundle)
    click.echo(f"{bundle} may now run here.")


def _report(exported: "Exported", as_json: bool) -> None:
    if as_json:
        return print_json(exported)
    formats = sorted(exported.parameters.items(), key=lambda item: -item[1])
    rows = {
        "Bundle": exported.path,
        "Device": f"{exported.device}: {exported.provider}, {exported.activations} activations",
        "Weights": f"{exported.weight_bytes / 1e6:,.1f} MB, in a folder of "
        f"{exported.folder_bytes / 1e6:,.1f} MB",
        "Parameters": ", ".join(f"{count:,} in {name}" for name, count in formats),
        "KV cache": exported.kv_cache or "none",
        "Self-check": str(exported.self_check),
    }
    if exported.architecture:
        rows["Compiled for"] = exported.architecture
    if used := exported.calibration:
        resumed = ", going on from an earlier run" if used.resumed else ""
        rows["Calibrated on"] = f"{used.tokens:,} tokens of {used.text}{resumed}"
    if wide := exported.kept_in_fp16:
        more = f" and {len(wide) - 3} more" if len(wide) > 3 else ""
        rows["Kept in fp16"] = f"{', '.join(wide[:3])}{more}, which would drift too much in INT8"
    if small := len(exported.left_in_float) - len(wide):
        rows["Left in float"] = f"{small} small tensors, such as norms (--json names them)"
    if towers := exported.towers_left_out:
        plural = "s" if len(towers) > 1 else ""
        rows["Left out"] = f"the {' and '.join(towers)} tower{plural}: this bundle takes only text"
    print_table(rows)
