"""One sequence's state on an IREE device, where it grows by copying."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import DECODE, SEEN, STEP, Manifest, Provider, StateSpec, state_bytes
from edgellm.devices.detection import available_memory
from edgellm.runtime.device_state import capacity_for
from edgellm.runtime.iree.program import Program
from edgellm.runtime.state import Inputs, Snapshot, check_room


class IreeState:
    def __init__(self, manifest: Manifest, program: Program, provider: Provider) -> None:
        self._manifest, self._program, self._provider = manifest, program, provider
        self._capacity = 0
        self.tensors: dict[str, Any] = {}

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        if tokens <= self._capacity:
            return
        manifest, capacity = self._manifest, capacity_for(tokens, self._manifest.context)
        old, new = (
            state_bytes(manifest.state, size, manifest.step_tokens)
            for size in (self._capacity, capacity)
        )
        check_room(tokens, new - old, available_memory(self._provider))
        for spec in manifest.state:
            if (
                self._shape(spec, capacity) != self._shape(spec, self._capacity)
                or not self._capacity
            ):
                self._load(
                    spec,
                    capacity,
                    self._in_use(spec, length) if length and self._capacity else None,
                )
        self._capacity = capacity

    def _shape(self, spec: StateSpec, tokens: int) -> tuple[int, ...]:
        return spec.shape(spec.cells(tokens, self._manifest.step_tokens))

    def _load(self, spec: StateSpec, capacity: int, content: NDArray[Any] | None) -> None:
        whole = np.zeros((1, *self._shape(spec, capacity)), spec.dtype)
        if content is not None:
            whole[0][tuple(map(slice, content.shape))] = content
        self.tensors[spec.name] = self._program.upload(whole)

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
            self._load(spec, self._capacity, snapshot.tensors.get(spec.name))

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
