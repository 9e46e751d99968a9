"""The Python calls. Each imports what it needs, so that running a bundle never imports Torch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from edgellm.bundle.folder import is_bundle, open_bundle
from edgellm.bundle.manifest import KvPrecision, Method, Precision
from edgellm.bundle.staging import check_destination
from edgellm.errors import EdgellmError

if TYPE_CHECKING:
    from edgellm.drift.measure import Drift
    from edgellm.exporters.write import Exported
    from edgellm.inspection import Inspection
    from edgellm.runtime.model import Model

Location = str | os.PathLike[str]


def load(bundle: Location, provider: str = "auto", threads: int | None = None) -> Model:
    """Open a bundle. `threads` defaults to the number of physical cores."""
    from edgellm.runtime.model import Model

    return Model(open_bundle(Path(bundle).expanduser()), provider, threads)


def export(
    source: Location,
    output: Location,
    precision: Precision = "fp32",
    method: Method = "rtn",
    kv_cache: KvPrecision | None = None,
) -> Exported:
    """Write a hub model, a checkpoint folder or a float bundle to `output`, as a bundle.

    `kv_cache` defaults to fp32 in an fp32 bundle, and to fp16 in the others.
    """
    kv_cache = kv_cache or ("fp32" if precision == "fp32" else "fp16")
    _check_choice("kv_cache", kv_cache, get_args(KvPrecision))
    _check_choice("precision", precision, get_args(Precision))
    _check_choice("method", method, get_args(Method))
    destination = Path(output).expanduser()
    check_destination(destination)
    if is_bundle(destination) and destination.resolve() == Path(source).expanduser().resolve():
        raise EdgellmError(f"{output} is the model being read. Choose another output folder.")
    with _export_extra():
        from edgellm.exporters.write import write_bundle
        from edgellm.quant.sources import read_model
        from edgellm.runtime.session import onnxruntime

    onnxruntime()  # the self-check needs it, so say so before the long work
    return write_bundle(read_model(os.fspath(source)), destination, precision, method, kv_cache)


def quantize(
    model: Location,
    output: Location,
    precision: Precision = "int4",
    method: Method = "rtn",
    kv_cache: KvPrecision | None = None,
) -> Exported:
    """`export`, to int8 or int4."""
    _check_choice("precision", precision, ("int8", "int4"))
    return export(model, output, precision, method, kv_cache)


def measure_drift(
    bundle: Location,
    reference: Location | None = None,
    text: str | None = None,
    *,
    chunks: int = 16,
    provider: str = "auto",
    threads: int | None = None,
) -> Drift:
    """Compare a bundle with its source, or with `reference`, in Torch and float32."""
    model = load(bundle, provider, threads)
    with _export_extra():
        from edgellm.drift.measure import measure

    return measure(model, None if reference is None else os.fspath(reference), text, chunks)


def inspect(
    model: Location, context: int | None = None, kv_cache: KvPrecision | None = None
) -> Inspection:
    """Describe a hub model, a checkpoint folder, a config.json or a bundle, reading no weights."""
    if kv_cache:
        _check_choice("kv_cache", kv_cache, get_args(KvPrecision))
    with _export_extra():
        from edgellm import inspection

    return inspection.inspect(os.fspath(model), context, kv_cache)


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise EdgellmError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


@contextmanager
def _export_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise EdgellmError(
            f"This needs {error.name}, which comes with edgellm's `export` extra. In edgellm's "
            'source folder, run `pip install ".[export]"`.'
        ) from error
