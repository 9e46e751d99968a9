"""One sequence's tensors in a GPU's memory, and its decode step as a CUDA graph."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgellm.bundle.manifest import Manifest, Provider
from edgellm.bundle.state import KvState, StateSpec
from edgellm.devices.profiles import version_of
from edgellm.runtime.backends import captures
from edgellm.runtime.backends.libraries import onnxruntime
from edgellm.runtime.backends.onnx.graph import Graph
from edgellm.runtime.backends.onnx.session import bind_inputs, bind_state
from edgellm.runtime.cache.buffers import Buffers, StepIO, padded
from edgellm.runtime.cache.state import Array, Buffer, Inputs

_RING_ALIGNMENT = 16  # CUDA's fused attention takes a mask only if its rows are aligned
_ARENA_SLACK = 8 << 20
_EMPTY_POSITION = 2.0**30  # of a cache entry that holds no token yet
_NO_CUDA_GRAPH = -1


@dataclass
class _Storage:
    """What outlives a sequence: its tensors, and the decode step that was captured on them."""

    tensors: dict[str, Buffer] = field(default_factory=dict)
    capacities: list[int] = field(default_factory=lambda: [0])
    backups: dict[int, dict[str, Buffer]] = field(default_factory=dict)
    decode: "_CapturedDecode | None" = None
    is_reusable: bool = True  # false after a failed step, which may have left a NaN


class Device:
    """A session on a GPU, and the storage that its sequences have finished with.

    A CUDA graph holds its buffers' addresses and can never be released, so buffers are reused.
    """

    def __init__(self, graph: Graph, provider: Provider) -> None:
        self.graph = graph
        self.provider: Provider = provider
        self.graph_ids = itertools.count(1)
        self.pool: list[_Storage] = []
        # In 1.23, update_inplace takes only an array.
        self.copies_in_place = version_of(onnxruntime().__version__) >= (1, 32)

    def give_back(self, storage: _Storage) -> None:
        if storage.is_reusable and storage.capacities[0]:
            self.pool.append(storage)

    def upload(self, array: Array) -> Buffer:
        with captures.exclusive():  # an encoder's results are uploaded from the caller's thread
            value = onnxruntime().OrtValue.ortvalue_from_shape_and_type(
                list(array.shape), array.dtype.type, self.provider, 0
            )
            value.update_inplace(np.ascontiguousarray(array))
        return value


class GpuBuffers(Buffers):
    call = staticmethod(captures.on_device_thread)

    def __init__(self, manifest: Manifest, device: Device) -> None:
        """On the device's thread."""
        super().__init__(manifest, device.provider)
        self._device = device
        self._windows = {s.window or 0: s for s in manifest.state if isinstance(s, KvState)}
        self._storage = storage = device.pool.pop() if device.pool else _Storage()
        self.tensors = storage.tensors
        self.capacities = storage.capacities
        self.backups = storage.backups
        self.release(0)
        weakref.finalize(self, device.give_back, storage)

    def shape(self, spec: StateSpec, tokens: int) -> tuple[int, ...]:
        step_tokens = self.manifest.step_tokens
        if isinstance(spec, KvState) and spec.window:
            step_tokens += -(spec.window + step_tokens - 1) % _RING_ALIGNMENT
        return spec.shape(spec.entries(tokens, step_tokens))

    def available_bytes(self, needed: int) -> int:
        if needed > super().available_bytes(needed):
            self._device.pool.clear()
        return super().available_bytes(needed)

    def allocate(self, content: Array) -> Buffer:
        if not self.capacities[0]:  # it is growing, and the graph's binding holds the old tensors
            self._storage.decode = None
        return self._device.upload(content)

    def read(self, buffer: Buffer) -> Array:
        return buffer.numpy()

    def write(self, buffer: Buffer, content: Array) -> None:
        buffer.update_inplace(padded(content, buffer.shape()[1:]))

    def copy(self, source: Buffer, target: Buffer) -> None:
        target.update_inplace(source if self._device.copies_in_place else source.numpy())

    def run(self, step: StepIO) -> list[Array]:
        return self.call(self._run, step)

    def _run(self, step: StepIO) -> list[Array]:
        graph = self._device.graph
        storage = self._storage
        inputs = step.inputs | self._cache_layout(step.positions)
        was_reusable, storage.is_reusable = storage.is_reusable, False
        if graph.cuda_graphs and len(step.positions) == 1 and not step.taps:
            storage.decode = storage.decode or _CapturedDecode(self._device, self, inputs)
            outputs = [storage.decode.run(inputs)]
        else:
            # Bound anew, since state that a CPU node reads is copied when it is bound.
            binding = bind_state(graph.session, self.tensors)
            bind_inputs(binding, inputs, step.source)
            for name in ("logits", *step.taps):
                binding.bind_output(name)
            graph.session.run_with_iobinding(binding, _run_options(_NO_CUDA_GRAPH))
            outputs = [x.numpy().copy() for x in binding.get_outputs()[len(self.tensors) :]]
        step.logits[...] = outputs[0]
        storage.is_reusable = was_reusable and bool(np.isfinite(step.logits).all())
        return outputs[1:]

    def _cache_layout(self, positions: Array) -> Inputs:
        """Where the step writes, and the position that each cache entry then holds."""
        last = int(positions[-1])
        names = self._device.graph.inputs.names
        inputs: Inputs = {"last": np.array([last], np.int32), "end": np.array([last + 1], np.int32)}
        for window, spec in self._windows.items():
            entries = self.shape(spec, self.capacities[0])[1]
            inputs[f"places.{window}"] = positions % entries
            if f"held.{window}" in names:
                held = last - (last - np.arange(entries)) % entries
                held = np.where(held < 0, _EMPTY_POSITION, held)
                inputs[f"held.{window}"] = held.astype(np.float32)
        return {name: value for name, value in inputs.items() if name in names}


class _CapturedDecode:
    """A step of one token as a CUDA graph, whose inputs and logits keep their addresses."""

    def __init__(self, device: Device, buffers: GpuBuffers, inputs: Inputs) -> None:
        session = device.graph.session
        state = buffers.manifest.state
        # In this order, since the binding must not be what keeps a dropped session alive.
        self._binding = bind_state(session, buffers.tensors)
        self._session = session
        self._options = _run_options(next(device.graph_ids))
        self._inputs = {name: device.upload(x) for name, x in inputs.items() if name != "end"}
        self._logits = device.upload(np.zeros((1, buffers.manifest.vocab_size), np.float32))
        self._binding.bind_ortvalue_output("logits", self._logits)
        # The host reads `end`, and only at capture, so it must cover every later step. Only a full
        # KV cache has that input, and its growth drops this graph.
        self._end = {"end": np.array(buffers.capacities, np.int32)} if "end" in inputs else {}
        bind_inputs(self._binding, self._end, self._inputs)

        # Capture runs the step several times, and a recurrence would take the token as often.
        recurrent = [buffers.tensors[s.name] for s in state if not isinstance(s, KvState)]
        before = [tensor.numpy().copy() for tensor in recurrent]
        # An arena that only just fits one run may have to grow in the next, and cannot during a
        # capture. Binding an input that is never run leaves it a free block.
        slack = np.zeros(_ARENA_SLACK, np.uint8).view(state[0].dtype)
        session.io_binding().bind_cpu_input(state[0].name, slack)
        with captures.exclusive():
            session.run_with_iobinding(self._binding, self._options)
        for tensor, content in zip(recurrent, before, strict=True):
            tensor.update_inplace(content)

    def run(self, inputs: Inputs) -> Array:
        for name, value in self._inputs.items():
            value.update_inplace(inputs[name])
        self._session.run_with_iobinding(self._binding, self._options)
        return self._logits.numpy()


def _run_options(graph_id: int) -> Any:
    options = onnxruntime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
