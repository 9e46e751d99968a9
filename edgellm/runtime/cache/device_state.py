"""One sequence's state in a GPU's memory, where it grows by copying."""

import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.manifest import Manifest, Provider
from edgellm.bundle.state import KvState, StateSpec, state_bytes
from edgellm.devices.detection import available_memory
from edgellm.runtime.backends.libraries import onnxruntime
from edgellm.runtime.backends.onnx import captures
from edgellm.runtime.backends.onnx.session import bind_inputs
from edgellm.runtime.cache.state import Inputs, Snapshot, capacity_for, check_room, padded

T = TypeVar("T")
_RING_ALIGNMENT = 16  # CUDA's fused attention takes a mask only if its rows are aligned
_ARENA_SLACK = 8 << 20
_NOT_YET = 2.0**30  # the position of an empty cell
# CUDA graphs belong to the thread that captured them, and no other model may run during a capture.
_THREAD = ThreadPoolExecutor(1, "edgellm-device")


class Device:
    """A session on a GPU, and the buffers that its sequences have finished with.

    A CUDA graph holds its buffers' addresses and can never be released, so buffers are reused.
    """

    def __init__(self, manifest: Manifest, session: Any, name: Provider, cuda_graphs: bool) -> None:
        self.manifest, self.session, self.name = manifest, session, name
        self.cuda_graphs, self.graph_ids = cuda_graphs, itertools.count(1)
        self.inputs = {value.name for value in session.get_inputs()}
        self.spare: list[_Buffers] = []

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        return _THREAD.submit(function, *arguments).result()

    def give_back(self, buffers: "_Buffers") -> None:
        if buffers.sound:
            self.spare.append(buffers)

    def upload(self, array: NDArray[Any]) -> Any:
        with captures.exclusive():  # an encoder's results are uploaded from the caller's thread
            value = onnxruntime().OrtValue.ortvalue_from_shape_and_type(
                list(array.shape), array.dtype.type, self.name, 0
            )
            value.update_inplace(np.ascontiguousarray(array))
        return value

    def cells(self, spec: StateSpec, tokens: int) -> int:
        step_tokens = self.manifest.step_tokens
        if isinstance(spec, KvState) and spec.window:
            step_tokens += -(spec.window + step_tokens - 1) % _RING_ALIGNMENT
        return spec.entries(tokens, step_tokens)


class _Buffers:
    """The state's tensors, and the decode step that was captured on them."""

    def __init__(self) -> None:
        self.capacity, self.sound = 0, True
        self.tensors: dict[str, Any] = {}
        self.decode: _Decode | None = None

    def load(self, device: Device, spec: StateSpec, content: NDArray[Any] | None) -> None:
        whole = padded(content, spec.shape(device.cells(spec, self.capacity)), spec.dtype)
        old = self.tensors.get(spec.name)
        if old and tuple(old.shape()) == whole.shape:
            old.update_inplace(whole)
        else:
            self.tensors[spec.name] = device.upload(whole)

    def bound(self, device: Device) -> Any:
        binding = device.session.io_binding()
        for name, value in self.tensors.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(f"{name}.next", value)
        return binding


def _run_options(graph_id: int) -> Any:
    options = onnxruntime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _leave_slack(device: Device) -> None:
    """Have the session's arena hold a free block, by binding an input that is never run.

    An arena that only just fits one run may have to grow in the next, and cannot during a capture.
    """
    spec = device.manifest.state[0]
    block = np.zeros(_ARENA_SLACK, np.uint8).view(spec.dtype)
    device.session.io_binding().bind_cpu_input(spec.name, block)


class _Decode:
    """A step of one token as a CUDA graph, whose inputs and logits keep their addresses."""

    def __init__(self, device: Device, buffers: _Buffers, inputs: Inputs) -> None:
        # In this order, since the binding must not be what keeps a dropped session alive.
        self._binding, self._session = buffers.bound(device), device.session
        self._options = _run_options(next(device.graph_ids))
        self._inputs = {name: device.upload(x) for name, x in inputs.items() if name != "end"}
        self._logits = device.upload(np.zeros((1, device.manifest.vocab_size), np.float32))
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        self._binding.bind_ortvalue_output("logits", self._logits)
        # The host reads this input, and only at capture, so it must cover every later step.
        self._end = np.array([buffers.capacity], np.int32)
        if "end" in inputs:
            self._binding.bind_cpu_input("end", self._end)

        # Capture runs the step several times, and a recurrence would take the token as often.
        recurrent = [s for s in device.manifest.state if not isinstance(s, KvState)]
        before = [buffers.tensors[spec.name].numpy()[0].copy() for spec in recurrent]
        _leave_slack(device)
        with captures.exclusive():
            self._session.run_with_iobinding(self._binding, self._options)
        for spec, content in zip(recurrent, before, strict=True):
            buffers.load(device, spec, content)

    def run(self, inputs: Inputs) -> NDArray[np.float32]:
        for name, value in self._inputs.items():
            value.update_inplace(inputs[name])
        self._session.run_with_iobinding(self._binding, self._options)
        return self._logits.numpy()


class DeviceState:
    def __init__(self, device: Device) -> None:
        self._device, self._manifest = device, device.manifest
        self._buffers = buffers = device.call(self._take_buffers)
        weakref.finalize(self, device.give_back, buffers)

    @property
    def tensors(self) -> dict[str, Any]:
        return self._buffers.tensors

    def _take_buffers(self) -> _Buffers:
        device = self._device
        if not device.spare:
            return _Buffers()
        buffers = device.spare.pop()
        for spec in self._manifest.state:
            if buffers.capacity and not isinstance(spec, KvState):
                buffers.load(device, spec, None)
        return buffers

    def make_room(self, slot: int, length: int, tokens: int) -> None:
        if tokens > self._buffers.capacity:
            self._device.call(self._grow, length, tokens)

    def _grow(self, length: int, tokens: int) -> None:
        device, buffers, manifest = self._device, self._buffers, self._manifest
        capacity = capacity_for(tokens, manifest.context)
        size = partial(state_bytes, manifest.state, step_tokens=manifest.step_tokens)
        needed = size(capacity) - size(buffers.capacity)
        if needed > available_memory(device.name):
            device.spare.clear()
        check_room(tokens, needed, available_memory(device.name))
        if buffers.tensors and not needed and not self._windows():
            buffers.capacity = capacity
            return
        buffers.capacity, buffers.decode, buffers.sound = capacity, None, False
        for spec in manifest.state:
            buffers.load(device, spec, self._in_use(spec, length) if length else None)
        buffers.sound = True

    def _in_use(self, spec: StateSpec, length: int) -> NDArray[Any]:
        shape = spec.shape(self._device.cells(spec, length))
        return self.tensors[spec.name].numpy()[0][tuple(map(slice, shape))].copy()

    def snapshot(self, slot: int, length: int) -> Snapshot:
        specs = self._manifest.state if length else ()
        return Snapshot.taken(
            self._manifest,
            length,
            lambda: self._device.call(lambda: {s.name: self._in_use(s, length) for s in specs}),
        )

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        for spec in self._manifest.state if self.tensors else ():
            content = snapshot.tensors.get(spec.name)
            self._device.call(self._buffers.load, self._device, spec, content)

    def run(
        self,
        inputs: Inputs,
        positions: NDArray[np.int64],
        logits: NDArray[np.float32],
        taps: list[str],
    ) -> list[Any]:
        return self._device.call(self._run, inputs, positions, logits, taps)

    def _run(
        self,
        inputs: Inputs,
        positions: NDArray[np.int64],
        logits: NDArray[np.float32],
        taps: list[str],
    ) -> list[Any]:
        device, buffers = self._device, self._buffers
        inputs = {k: x for k, x in (inputs | self._places(positions)).items() if k in device.inputs}
        was_sound, buffers.sound, tapped = buffers.sound, False, []
        if device.cuda_graphs and len(positions) == 1 and not taps:
            buffers.decode = buffers.decode or _Decode(device, buffers, inputs)
            logits[...] = buffers.decode.run(inputs)
        else:
            # Bound anew, since state that a CPU node reads is copied when it is bound.
            binding = buffers.bound(device)
            bind_inputs(binding, inputs)
            for name in ("logits", *taps):
                binding.bind_output(name)
            device.session.run_with_iobinding(binding, _run_options(-1))
            outputs = binding.get_outputs()[len(buffers.tensors) :]
            logits[...], *tapped = (value.numpy().copy() for value in outputs)
        buffers.sound = was_sound and bool(np.isfinite(logits).all())
        return tapped

    def _windows(self) -> dict[int, KvState]:
        return {s.window or 0: s for s in self._manifest.state if isinstance(s, KvState)}

    def _places(self, positions: NDArray[np.int64]) -> Inputs:
        """Where the step writes, and the position that each cell then holds."""
        last = int(positions[-1])
        inputs: Inputs = {"last": np.array([last], np.int32), "end": np.array([last + 1], np.int32)}
        for window, spec in self._windows().items():
            cells = self._device.cells(spec, self._buffers.capacity)
            inputs[f"places.{window}"] = positions % cells
            if f"held.{window}" in self._device.inputs:
                held = last - (last - np.arange(cells)) % cells
                inputs[f"held.{window}"] = np.where(held < 0, _NOT_YET, held).astype(np.float32)
        return inputs
