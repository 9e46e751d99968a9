"""A bundle's compiled module on one of IREE's devices."""

import threading
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import MODULE, PARAMETER_SCOPE, PARAMETERS, Provider
from edgellm.bundle.trust import check_trusted
from edgellm.devices.architectures import host_architectures, why_not_here
from edgellm.devices.profiles import version_of
from edgellm.errors import summary
from edgellm.runtime.backends.iree.compiler import compiled_here
from edgellm.runtime.backends.iree.packages import package
from edgellm.runtime.backends.onnx.session import Unavailable

_DRIVERS = {"cuda": "cuda", "webgpu": "vulkan"}
# IREE takes its count of threads from flags of the whole process.
_FLAGS = threading.Lock()


def installed_version() -> tuple[int, int]:
    return version_of(metadata.version("iree-base-runtime"))


class Program:
    def __init__(self, bundle: Bundle, provider: Provider, threads: int) -> None:
        assert bundle.manifest.compiled
        compiled, self._iree = bundle.manifest.compiled, package("iree.runtime", "An MLIR bundle")
        check_trusted(bundle)
        iree, architecture = self._iree, compiled.architecture
        obstacle = why_not_here(architecture)
        if obstacle and provider != "cpu":
            raise Unavailable(provider, obstacle, "Use the CPU, or export for this machine.")
        if obstacle or provider != bundle.manifest.provider:
            architecture = host_architectures()[0]
        self._device, self._on_gpu = _open_device(iree, provider, threads), provider != "cpu"
        if (architecture, installed_version()) == (compiled.architecture, compiled.iree):
            code = bundle.read(MODULE)
        else:
            code = compiled_here(bundle, architecture, str(installed_version()))

        instance, weights = iree.VmInstance(), iree.ParameterIndex()
        weights.load(str(bundle.folder / PARAMETERS))
        module = iree.VmModule.copy_buffer(instance, code)
        modules = [
            iree.create_io_parameters_module(
                instance, weights.create_provider(scope=PARAMETER_SCOPE)
            ),
            iree.create_hal_module(instance, self._device),
            module,
        ]
        self._context, self._turn = iree.VmContext(instance, modules), threading.Lock()
        self.entry_points = compiled.entry_points
        self._functions = {name: module.lookup_function(name) for name in self.entry_points}

    def upload(self, array: NDArray[Any]) -> Any:
        iree = self._iree
        array = array.astype(np.int32) if array.dtype == np.int64 else array
        return self._device.allocator.allocate_buffer_copy(
            iree.MemoryType.DEVICE_LOCAL,
            iree.BufferUsage.DEFAULT,
            self._device,
            np.ascontiguousarray(array),
            iree.array_interop.map_dtype_to_element_type(array.dtype),
        )

    def download(self, view: Any) -> NDArray[Any]:
        """It may be the device's own memory, so copy what is to be kept."""
        iree, device, source = self._iree, self._device, view.get_buffer()
        if self._on_gpu:  # DeviceArray would copy to a pointer that Vulkan refuses
            memory = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE
            usage = iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING
            near = device.allocator.allocate_buffer(memory, usage, view.byte_length)
            copied = device.create_semaphore(0)
            device.queue_copy(source, near, [], [(copied, 1)])
            copied.wait(1)
            view = iree.HalBufferView(near, view.shape, view.element_type)
        return view.map().asarray(view.shape, iree.HalElementType.map_to_dtype(view.element_type))

    def call(self, name: str, inputs: Mapping[str, Any], wanted: list[str]) -> list[Any]:
        """Inputs are arrays, or tensors on the device. The `wanted` results stay there."""
        iree, entry = self._iree, self.entry_points[name]
        arguments, results = (iree.VmVariantList(len(own)) for own in (entry.inputs, entry.outputs))
        for value in map(inputs.__getitem__, entry.inputs):
            arguments.push_ref(self.upload(value) if isinstance(value, np.ndarray) else value)
        with self._turn:  # a context takes one call at a time
            self._context.invoke(self._functions[name], arguments, results)
        return [results.get_as_object(entry.outputs.index(w), iree.HalBufferView) for w in wanted]


def _open_device(iree: Any, provider: Provider, threads: int) -> Any:
    if provider == "cpu":
        with _FLAGS:
            iree.flags.parse_flags(f"--task_topology_group_count={threads}")
            # The public call shares one driver, and with it the first caller's threads.
            driver = iree._binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
            return driver.create_default_device()
    try:
        return iree.get_device(_DRIVERS[provider])
    except (RuntimeError, ValueError, IndexError) as error:
        repair = f"Install the GPU's {_DRIVERS[provider]} driver, or use the CPU."
        raise Unavailable(provider, summary(error), repair) from error
