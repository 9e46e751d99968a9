"""The Python calls. Each imports what it needs, so that running a bundle never imports Torch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from edgellm.bundle.folder import is_bundle, open_bundle, open_config
from edgellm.bundle.manifest import Dialect, KvPrecision, Method, Precision
from edgellm.bundle.staging import check_destination
from edgellm.bundle.trust import trust as vouch_for
from edgellm.devices.detection import find_profile
from edgellm.errors import EdgellmError, missing_extra, one_of
from edgellm.exporters.recipe import FolderFormat, checked_recipe

if TYPE_CHECKING:
    from edgellm.analysis.drift.report import Drift, TaskDrift
    from edgellm.analysis.inspect import Inspection
    from edgellm.analysis.plan import Plan
    from edgellm.exporters.write import Exported
    from edgellm.runtime.model import Model

Location = str | os.PathLike[str]


def load(
    bundle: Location,
    provider: str = "auto",
    threads: int | None = None,
    *,
    draft: Location | None = None,
    slots: int | None = None,
    cache_bytes: int | None = None,
) -> Model:
    """Open a bundle. `threads` defaults to the physical cores, within any CPU quota.

    `draft` is a smaller bundle that guesses tokens, `slots` is how many replies advance together,
    and `cache_bytes` is the memory for prefixes that later prompts may reuse.
    """
    from edgellm.runtime.model import Model

    own, smaller = open_bundle(Path(bundle).expanduser()), None
    if draft is not None:
        smaller = open_bundle(Path(draft).expanduser())
    return Model(own, provider, threads, smaller, slots, cache_bytes)


def trust(bundle: Location) -> None:
    """Allow an MLIR bundle from another machine to run here. It holds machine code."""
    vouch_for(open_bundle(Path(bundle).expanduser()))


def export(
    source: Location,
    output: Location,
    precision: Precision | None = None,
    method: Method | None = None,
    kv_cache: KvPrecision | None = None,
    *,
    calibration: Location | None = None,
    max_size: int | str | None = None,
    adapter: Location | None = None,
    device: Location | None = None,
    format: FolderFormat = "onnx",
    dialect: Dialect | None = None,
) -> Exported:
    """Write a hub model, a checkpoint folder or a float bundle to `output`, as a bundle.

    `precision` defaults to fp32. `method` defaults to gptq for int4, and to rtn for int8.
    `kv_cache` defaults to fp32 in an fp32 bundle, and to fp16 in the others. `calibration` is a
    file of text or chats, `max_size` a count of bytes or a size such as "220MB", and `adapter` a
    PEFT adapter to merge. `source` may itself be an adapter, which names its base.

    `device` is a profile's name or file, or "auto" for this machine, and defaults to "cpu". With
    it, `source` may be a quantized bundle, whose rounded weights are kept. The same holds for
    the other values of `format`: "mlir" writes a bundle for IREE, in the `dialect` "linalg" or
    "torch", and "optimum" writes a folder for Optimum's ORTModel classes, and no bundle.
    """
    profile, rebuilds = find_profile(os.fspath(device or "cpu")), False
    own = open_config(folder)[0] if is_bundle(folder := Path(source).expanduser()) else None
    if own and (device or format != "onnx" or own.compiled):
        asked = (precision or own.precision, method or own.method, calibration, max_size)
        if rebuilds := asked == (own.precision, own.method, None, None):
            precision, method = own.precision, own.method
            if own.kv_dtype == "int8" and (
                format == "mlir" or (format, profile.provider) == ("onnx", "cpu")
            ):
                kv_cache = kv_cache or "int8"
    text = None if calibration is None else Path(calibration).expanduser()
    recipe = checked_recipe(
        precision or "fp32", method, kv_cache, text, max_size, profile, format, dialect
    )
    destination = Path(output).expanduser()
    check_destination(destination)
    if is_bundle(destination) and destination.resolve() == Path(source).expanduser().resolve():
        raise EdgellmError(f"{output} is the model being read. Choose another output folder.")
    with _export_extra():
        from edgellm.data.files import read_documents
        from edgellm.exporters.write import write_bundle
        from edgellm.quant.sources import read_model
        from edgellm.runtime.backends.iree.packages import check_can_export
        from edgellm.runtime.backends.libraries import onnxruntime

    # The self-check needs the runtime, so say so before the long work.
    (check_can_export if format == "mlir" else onnxruntime)()
    documents = read_documents(text) if text else None
    source_model = read_model(
        os.fspath(source), None if adapter is None else os.fspath(adapter), rebuilds
    )
    return write_bundle(source_model, destination, recipe, documents)


def quantize(
    model: Location,
    output: Location,
    precision: Precision = "int4",
    method: Method | None = None,
    kv_cache: KvPrecision | None = None,
    *,
    calibration: Location | None = None,
    max_size: int | str | None = None,
    adapter: Location | None = None,
    device: Location | None = None,
    format: FolderFormat = "onnx",
    dialect: Dialect | None = None,
) -> Exported:
    """`export`, to int8 or int4."""
    one_of("precision", precision, ("int8", "int4"))
    return export(
        model,
        output,
        precision,
        method,
        kv_cache,
        calibration=calibration,
        max_size=max_size,
        adapter=adapter,
        device=device,
        format=format,
        dialect=dialect,
    )


def measure_drift(
    bundle: Location,
    reference: Location | None = None,
    text: str | os.PathLike[str] | None = None,
    *,
    chunks: int = 16,
    blame: bool = True,
    provider: str = "auto",
    threads: int | None = None,
) -> Drift | TaskDrift:
    """Compare a bundle with its source, or with `reference`, in Torch and float32.

    `text` is the text itself, or the `Path` of a file of text or chats.
    """
    model = load(bundle, provider, threads)
    with _export_extra():
        from edgellm.analysis.drift.measure import measure

    return measure(model, None if reference is None else os.fspath(reference), text, chunks, blame)


def inspect(
    model: Location, context: int | None = None, kv_cache: KvPrecision | None = None
) -> Inspection:
    """Describe a hub model, a checkpoint folder, a config.json or a bundle, reading no weights."""
    if kv_cache:
        one_of("kv_cache", kv_cache, get_args(KvPrecision))
    with _export_extra():
        from edgellm.analysis import inspect as inspection

    return inspection.inspect(os.fspath(model), context, kv_cache)


def plan(
    model: Location,
    device: Location = "auto",
    context: int | None = None,
    kv_cache: KvPrecision | None = None,
) -> Plan:
    """What each precision of a model needs on a device, reading no weights."""
    profile = find_profile(os.fspath(device))
    with _export_extra():
        from edgellm.analysis import plan as planning

    return planning.plan(os.fspath(model), profile, context, kv_cache)


@contextmanager
def _export_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra("This", error.name, "export") from error
