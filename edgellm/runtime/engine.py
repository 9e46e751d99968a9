"""One step of a bundle's graph on ONNX Runtime or IREE, with its state bound in place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Protocol, cast, get_args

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
from edgellm.runtime.backends.onnx.session import Unavailable, check_provider
from edgellm.runtime.backends.weights_guard import WeightsGuard
from edgellm.runtime.cache.state import Inputs, SequenceState, Source, check_room

PROVIDERS = ("auto", *get_args(Provider))
_MAX_THREADS = 1024

Ids = NDArray[np.int64]
Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Step:
    """Packed tokens of one or more sequences. Each field but `wanted` has an entry per token."""

    ids: Ids
    slots: Ids
    positions: Ids
    lengths: Ids  # of the token's sequence, once all that was fed with it is in
    wanted: Ids  # the tokens that get logits, if any

    @classmethod
    def of(cls, ids: Sequence[int], start: int, end: int, wanted: int, slot: int = 0) -> "Step":
        """Tokens of one sequence from position `start`, with logits for the last `wanted`."""
        count = len(ids)
        # One array, since each call of NumPy costs more than a few tokens do.
        rows = np.array([ids, [slot] * count, range(start, start + count), [end] * count], np.int64)
        return cls(
            rows[0], rows[1], rows[2], rows[3], np.arange(count - wanted, count, dtype=np.int64)
        )

    @classmethod
    def joined(cls, steps: Sequence["Step"]) -> "Step":
        if len(steps) == 1:
            return steps[0]
        firsts = np.cumsum([0, *(len(step.ids) for step in steps[:-1])])
        own = (
            (s.ids, s.slots, s.positions, s.lengths, s.wanted + first)
            for s, first in zip(steps, firsts, strict=True)
        )
        return cls(*map(np.concatenate, zip(*own, strict=True)))


class Overflowed(RunFailed):
    pass


def open_engine(
    bundle: Bundle, provider: str, threads: int | None, *, shares_cores: bool = False
) -> "Engine":
    """`auto` is the bundle's own provider, or the CPU where that cannot run."""
    built_for = bundle.manifest.provider
    if provider not in PROVIDERS:
        raise EdgellmError(f"Unknown provider {provider!r}. Choose from {', '.join(PROVIDERS)}.")
    try:
        return _open_on(
            bundle,
            built_for if provider == "auto" else cast(Provider, provider),
            threads,
            shares_cores,
        )
    except Unavailable as error:
        if provider != "auto":
            raise
        notice(f"Using the CPU, which is slow for a bundle built for {built_for}. {error}")
        return _open_on(bundle, "cpu", threads, shares_cores)


def _open_on(
    bundle: Bundle, provider: Provider, threads: int | None, shares_cores: bool
) -> "Engine":
    manifest = bundle.manifest
    if not manifest.compiled:
        check_provider(provider)
    if provider not in {"cpu", manifest.provider}:
        raise EdgellmError(
            f"{bundle.folder} is built for {manifest.provider}. Rebuild it with "
            f"`edgellm export {bundle.folder} -o DIR --device {provider}"
            f"{' --format mlir' if manifest.compiled else ''}`."
        )
    try:
        free = available_memory(provider)
    except NoGpu as error:
        raise Unavailable(provider, str(error), "Use the CPU, or install the driver.") from error
    if manifest.required_bytes > free:
        raise EdgellmError(
            f"{bundle.folder} needs {manifest.required_bytes:,} bytes for its weights, and "
            f"{free:,} are free. Free some memory, or see what fits with `edgellm plan`."
        )
    engine = Engine(bundle, provider, threads, shares_cores=shares_cores)
    host.count_mapped_weights(engine, bundle.folder, manifest.required_bytes)
    if provider != "cpu":
        engine.try_once()
    return engine


class Backend(Protocol):
    name: str
    kernels: str | None  # the set that runs, if it uses our kernel library
    inputs: StepInputs

    def new_state(self, slots: int) -> SequenceState: ...

    def encode(self, step: Inputs, taps: bool = False) -> Inputs:
        """The encoder's outputs, as arrays. `taps` adds the residual stream, if it gives that."""

    def read_source(self, step: Inputs) -> Inputs:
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
        """Without `copy_weights`, ONNX Runtime may not repack weights for its own operators.

        `graphs` stand in for the bundle's files of those names. `shares_cores` is for an engine
        that takes turns with another.
        """
        self.manifest = bundle.manifest
        self.provider: Provider = provider
        threads = host.default_threads() if threads is None else threads
        self.threads = whole_number("threads", threads, 1, _MAX_THREADS)
        with bundle.unchanged():
            self.check_weights = WeightsGuard(bundle).check
            self.backend: Backend = (
                IreeBackend(bundle, provider, self.threads)
                if self.manifest.compiled
                else OnnxBackend(
                    bundle, provider, self.threads, copy_weights, graphs or {}, shares_cores
                )
            )
        self.kernels = self.backend.kernels
        self.native, self._longest_feed = self.kernels is not None, 0

    def check_scratch(self, tokens: int) -> None:
        """Refuse a feed too long for its one step. The runtime keeps what earlier ones took."""
        if (more := tokens - self._longest_feed) > 0 and self.manifest.scratch_per_token:
            needed = more * self.manifest.scratch_per_token
            check_room(tokens, needed, available_memory(self.provider))
            self._longest_feed = tokens

    def new_state(self, slots: int = 1) -> SequenceState:
        """Unless the manifest allows mixed steps, a state has one slot."""
        return self.backend.new_state(slots)

    def run(
        self,
        step: Step,
        state: SequenceState,
        logits: Logits,
        taps: list[str] | None = None,
        source: Source | None = None,
    ) -> list[Logits]:
        """Advance the state, and fill `logits`, which is [wanted, vocabulary].

        `taps` names further outputs of the graph to return.
        """
        if not len(step.wanted) and not (self.native and self.manifest.optional_logits):
            step = replace(step, wanted=np.array([len(step.ids) - 1]))
            logits = np.empty((1, self.manifest.vocab_size), np.float32)
        given = vars(step)
        if source:
            starts = np.zeros_like(step.ids)
            given = given | {"starts": starts, "spans": starts + source.length}
        with self._running():
            inputs = self.backend.inputs(given) | (source.tensors if source else {})
            tapped = state.run(inputs, step.positions, logits, taps or [])
        self._check_finite(logits)
        return tapped

    def encode(self, step: Inputs) -> tuple[Logits, Logits]:
        """An encoder's outputs for the wanted tokens, and the hidden state of every token."""
        outputs, hidden = self.encoder_outputs(step).values()
        self._check_finite(outputs, hidden)
        return outputs, hidden

    def encoder_outputs(self, step: Inputs, *, taps: bool = False) -> Inputs:
        with self._running():
            return self.backend.encode(step, taps)

    def read_source(self, ids: Sequence[int]) -> Source:
        with self._running():
            return Source(len(ids), self.backend.read_source(packed_texts([ids])))

    def try_once(self) -> None:
        """A provider may load, and still have no code for this GPU."""
        with suppress(Overflowed):
            if self.manifest.encoding:
                self.encode(packed_texts([[0]]) | {"wanted": np.zeros(1, np.int64)})
                return
            state = self.new_state()
            source = self.read_source([0]) if self.manifest.task == "text2text" else None
            state.make_room(0, 0, 1)
            logits = np.empty((1, self.manifest.vocab_size), np.float32)
            self.run(Step.of([0], 0, 1, 1), state, logits, source=source)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.check_weights()
        try:
            yield
        except Exception as error:  # the runtimes' errors share no base class
            raise self.backend.failure("run the bundle", error) from error
        finally:
            self.check_weights()

    def _check_finite(self, *outputs: Logits) -> None:
        if all(np.isfinite(values).all() for values in outputs):
            return
        way_out = "Export it in fp32."
        if self.manifest.activations == "fp16":
            way_out = "Rebuild it for a device profile with fp32 activations."
        raise Overflowed(f"The model's logits are not finite: a value overflowed. {way_out}")
