"""The Python calls. Each imports what it needs, so that running a bundle never imports Torch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from edgellm.bundle.folder import is_bundle, open_bundle, open_config
from edgellm.bundle.manifest import Dialect, Method, Precision
from edgellm.bundle.staging import check_destination
from edgellm.bundle.state import KvPrecision
from edgellm.bundle.trust import trust as mark_trusted
from edgellm.devices.detection import find_profile
from edgellm.errors import EdgellmError, missing_extra, one_of
from edgellm.exporters.recipe import DEFAULT_DEVICE, checked_recipe
from edgellm.exporters.targets.abilities import FolderFormat, abilities_of, format_of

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

    `draft` is a smaller bundle for speculative decoding, `slots` is how many replies advance
    together, and `cache_bytes` is the memory for prefixes that later prompts may reuse.
    """
    from edgellm.runtime.model import Model

    opened = open_bundle(Path(bundle).expanduser())
    draft_model = None if draft is None else open_bundle(Path(draft).expanduser())
    return Model(opened, provider, threads, draft_model, slots, cache_bytes)


def trust(bundle: Location) -> None:
    """Allow an MLIR bundle from another machine to run here. It holds machine code."""
    mark_trusted(open_bundle(Path(bundle).expanduser()))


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
    it, `source` may be a quantized bundle, whose codes and scales are kept. The same holds for
    the other values of `format`: "mlir" writes a bundle for IREE, in the `dialect` "linalg" or
    "torch", and "optimum" writes a folder for Optimum's ORTModel classes, and no bundle.
    """
    profile = find_profile(os.fspath(device or DEFAULT_DEVICE))
    rebuilds = False
    stored = open_config(folder)[0] if is_bundle(folder := Path(source).expanduser()) else None
    if stored and (device or stored.compiled or format != format_of(stored)):
        asked = (precision or stored.precision, method or stored.method, calibration, max_size)
        if rebuilds := asked == (stored.precision, stored.method, None, None):
            precision, method = stored.precision, stored.method
            if stored.kv_dtype == "int8" and abilities_of(format, profile.provider).any_kv_type:
                kv_cache = kv_cache or "int8"
    text = None if calibration is None else Path(calibration).expanduser()
    recipe = checked_recipe(
        precision or "fp32", method, kv_cache, text, max_size, profile, format, dialect
    )
    destination = Path(output).expanduser()
    check_destination(destination)
    if is_bundle(destination) and destination.resolve() == folder.resolve():
        raise EdgellmError(f"{output} is the model being read. Choose another output folder.")
    with _export_extra():
        from edgellm.data.files import read_documents
        from edgellm.exporters.targets.registry import target_for
        from edgellm.exporters.write import write_bundle
        from edgellm.quant.sources import read_model

    target = target_for(recipe)
    target.check_installed()
    documents = read_documents(text) if text else None
    source_model = read_model(
        os.fspath(source), None if adapter is None else os.fspath(adapter), rebuilds
    )
    return write_bundle(source_model, destination, target, documents)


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
