"""One sequence's state on an IREE device, where it grows by copying."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.graphs import DECODE, SEEN, STEP
from edgellm.bundle.manifest import Manifest, Provider
from edgellm.bundle.state import StateSpec, state_bytes
from edgellm.devices.detection import available_memory
from edgellm.runtime.backends.iree.program import Program
from edgellm.runtime.cache.state import Inputs, Snapshot, capacity_for, check_room, padded


class IreeState:
    def __init__(self, manifest: Manifest, program: Program, provider: Provider) -> None:
        self._manifest, self._program, self._provider = manifest, program, provider
        self._capacity = 0
        self.tensors: dict[str, Any] = {}

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        if tokens <= self._capacity:
            return
        manifest, old = self._manifest, self._capacity
        new = capacity_for(tokens, manifest.context)
        # The old tensors stay until all the new are whole, so an interruption changes nothing.
        needed = state_bytes(manifest.state, new, manifest.step_tokens)
        check_room(tokens, needed, available_memory(self._provider))
        grown = {
            spec.name: self._loaded(
                spec, new, self._in_use(spec, length) if length and old else None
            )
            for spec in manifest.state
            if not old or self._shape(spec, new) != self._shape(spec, old)
        }
        self.tensors, self._capacity = self.tensors | grown, new

    def _shape(self, spec: StateSpec, tokens: int) -> tuple[int, ...]:
        return spec.shape(spec.entries(tokens, self._manifest.step_tokens))

    def _loaded(self, spec: StateSpec, capacity: int, content: NDArray[Any] | None) -> Any:
        return self._program.upload(padded(content, self._shape(spec, capacity), spec.dtype))

    def _in_use(self, spec: StateSpec, length: int) -> NDArray[Any]:
        whole = self._program.download(self.tensors[spec.name])
        return whole[0][tuple(map(slice, self._shape(spec, length)))].copy()

    def snapshot(self, slot: int, length: int) -> Snapshot:
        specs = self._manifest.state if length else ()
        return Snapshot.taken(
            self._manifest, length, lambda: {s.name: self._in_use(s, length) for s in specs}
        )

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        for spec in self._manifest.state if self._capacity else ():
            content = snapshot.tensors.get(spec.name)
            self.tensors[spec.name] = self._loaded(spec, self._capacity, content)

    def run(
        self,
        inputs: Inputs,
        positions: NDArray[np.int64],
        logits: NDArray[np.float32],
        taps: list[str],
    ) -> list[Any]:
        program, seen = self._program, np.arange(positions[-1] + 1)
        assert len(seen) <= self._capacity, "compiled code would write past the cache"
        entry = DECODE if len(positions) == 1 else STEP
        results = program.call(entry, inputs | self.tensors | {SEEN: seen}, ["logits", *taps])
        logits[...] = program.download(results[0])
        return [program.download(result).copy() for result in results[1:]]
