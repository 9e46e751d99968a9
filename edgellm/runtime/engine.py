"""One step of a bundle's graph on ONNX Runtime or IREE, with its state bound in place."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import Provider
from edgellm.bundle.steps import packed_texts
from edgellm.devices import host
from edgellm.devices.detection import available_memory
from edgellm.devices.nvidia import NoGpu
from edgellm.errors import EdgellmError, RunFailed, notice, whole_number
from edgellm.runtime.backends.inputs import StepInputs
from edgellm.runtime.backends.iree.backend import IreeBackend
from edgellm.runtime.backends.onnx.backend import OnnxBackend
from edgellm.runtime.backends.onnx.graph import Settings
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS, Unavailable
from edgellm.runtime.backends.weights_guard import WeightsGuard
from edgellm.runtime.cache.buffers import Buffers, StepIO, T
from edgellm.runtime.cache.cache import Cache
from edgellm.runtime.cache.state import Buffer, Inputs, Source, check_room

PROVIDERS = ("auto", *EXECUTION_PROVIDERS)
_MAX_THREADS = 1024

Ids = NDArray[np.int64]
Logits = NDArray[np.float32]
Taps = dict[str, list[NDArray[np.float32]]]  # further outputs of the graph, from each step so far


class Step(NamedTuple):
    """Packed tokens of one or more sequences. Each field but the last has an entry per token."""

    ids: Ids
    slots: Ids
    positions: Ids
    lengths: Ids  # of the token's sequence, once all that was fed with it is in
    logit_indices: Ids  # the tokens that get logits, if any


class Overflowed(RunFailed):
    pass


def open_engine(
    bundle: Bundle, provider: str, threads: int | None, *, shares_cores: bool = False
) -> "Engine":
    """`auto` is the bundle's own provider, or the CPU where that cannot run."""
    built_for = bundle.manifest.provider
    if provider not in PROVIDERS:
        raise EdgellmError(f"Unknown provider {provider!r}. Choose from {', '.join(PROVIDERS)}.")
    name = built_for if provider == "auto" else cast(Provider, provider)
    try:
        return _open_on(bundle, name, threads, shares_cores)
    except Unavailable as error:
        if provider != "auto":
            raise
        notice(f"Using the CPU, which is slow for a bundle built for {built_for}. {error}")
        return _open_on(bundle, "cpu", threads, shares_cores)


def _open_on(
    bundle: Bundle, provider: Provider, threads: int | None, shares_cores: bool
) -> "Engine":
    manifest = bundle.manifest
    runner = EXECUTION_PROVIDERS[provider]
    if not manifest.compiled:
        runner.check()
    if runner.is_gpu and provider != manifest.provider:
        raise EdgellmError(
            f"{bundle.folder} is built for {manifest.provider}. Rebuild it with "
            f"`edgellm export {bundle.folder} -o DIR --device {provider}"
            f"{' --format mlir' if manifest.compiled else ''}`."
        )
    try:
        free = available_memory(provider)
    except NoGpu as error:
        raise runner.unavailable(str(error), "Use the CPU, or install the driver.") from error
    if manifest.required_bytes > free:
        raise EdgellmError(
            f"{bundle.folder} needs {manifest.required_bytes:,} bytes for its weights, and "
            f"{free:,} are free. Free some memory, or see what fits with `edgellm plan`."
        )
    engine = Engine(bundle, provider, threads, shares_cores=shares_cores)
    host.count_mapped_weights(engine, bundle.folder, manifest.required_bytes)
    if runner.is_gpu:
        engine.try_once()
    return engine


class Backend(Protocol):
    name: str
    kernels: str | None  # the set that runs, if it uses our kernel library
    inputs: StepInputs

    def new_buffers(self, slots: int) -> Buffers: ...

    def encode(self, step: Inputs, taps: bool = False) -> Inputs:
        """The encoder's outputs, as arrays. `taps` adds the residual stream, if it gives that."""

    def read_source(self, step: Inputs) -> dict[str, Buffer]:
        """The same, left where the decoder reads them."""

    def failure(self, what: str, error: Exception) -> EdgellmError: ...


class Engine:
    def __init__(
        self,
        bundle: Bundle,
        provider: Provider,
        threads: int | None,
        *,
        copy_weights: bool = True,
        graphs: Mapping[str, bytes] | None = None,
        shares_cores: bool = False,
    ) -> None:
        self.manifest = bundle.manifest
        self.provider: Provider = provider
        threads = host.default_threads() if threads is None else threads
        self.threads = whole_number("threads", threads, 1, _MAX_THREADS)
        settings = Settings(provider, self.threads, copy_weights, graphs or {}, shares_cores)
        with bundle.unchanged():
            self.check_weights = WeightsGuard(bundle).check
            self.backend: Backend = (
                IreeBackend(bundle, provider, self.threads)
                if self.manifest.compiled
                else OnnxBackend(bundle, settings)
            )
        self.kernels = self.backend.kernels
        self.native = self.kernels is not None
        self._longest_chunk = 0

    def check_scratch(self, tokens: int) -> None:
        """Refuse a chunk too long for its one step. The runtime keeps what earlier ones took."""
        if (more := tokens - self._longest_chunk) > 0 and self.manifest.scratch_per_token:
            needed = more * self.manifest.scratch_per_token
            check_room(tokens, needed, available_memory(self.provider))
            self._longest_chunk = tokens

    def run(
        self, step: Step, buffers: Buffers, logits: Logits, source: Source | None, taps: Taps
    ) -> None:
        """Advance the state, fill `logits` [logit_indices, vocabulary], and add to `taps`."""
        ids, slots, positions, lengths, logit_indices = step
        if not len(logit_indices) and not (self.native and self.manifest.optional_logits):
            logit_indices = np.array([len(ids) - 1])
            logits = np.empty((1, self.manifest.vocab_size), np.float32)
        given = {"ids": ids, "slots": slots, "positions": positions, "lengths": lengths}
        given["wanted"] = logit_indices
        if source:
            given["starts"] = np.zeros_like(ids)
            given["spans"] = np.full_like(ids, source.length)
        encoded = source.tensors if source else {}
        read = self.backend.inputs  # which may read the weights file too
        tapped = self._guarded(
            lambda: buffers.run(StepIO(read(given), encoded, positions, logits, [*taps]))
        )
        self._check_finite(logits)
        for steps in taps.values():
            steps.append(tapped.pop(0))

    def encode(self, step: Inputs) -> tuple[Logits, Logits]:
        """An encoder's outputs for the selected tokens, and the hidden state of every token."""
        outputs, hidden = self.encoder_outputs(step).values()
        self._check_finite(outputs)
        self._check_finite(hidden)
        return outputs, hidden

    def encoder_outputs(self, step: Inputs, *, taps: bool = False) -> Inputs:
        return self._guarded(self.backend.encode, step, taps)

    def read_source(self, ids: Sequence[int]) -> Source:
        return Source(len(ids), self._guarded(self.backend.read_source, packed_texts([ids])))

    def try_once(self) -> None:
        """A provider may load, and still have no code for this GPU."""
        zero = np.zeros(1, np.int64)
        with suppress(Overflowed):
            if self.manifest.encoding:
                self.encode(packed_texts([[0]]) | {"wanted": zero})
                return
            cache = Cache(self.manifest, lambda: self.backend.new_buffers(1), mixed=False)
            source = self.read_source([0]) if self.manifest.task == "text2text" else None
            cache.grow(0, 0, 1)
            step = Step(zero, zero, zero, zero + 1, zero)
            logits = np.empty((1, self.manifest.vocab_size), np.float32)
            self.run(step, cache.locate(0)[0], logits, source, {})

    def _guarded(self, function: Callable[..., T], *arguments: object) -> T:
        self.check_weights()
        try:
            return function(*arguments)
        except Exception as error:  # the runtimes' errors share no base class
            raise self.backend.failure("run the bundle", error) from error
        finally:
            self.check_weights()

    def _check_finite(self, values: Logits) -> None:
        if np.isfinite(values).all():
            return
        way_out = "Export it in fp32."
        if self.manifest.activations == "fp16":
            way_out = "Rebuild it for a device profile with fp32 activations."
        raise Overflowed(f"The model's logits are not finite: a value overflowed. {way_out}")
