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
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS, ExecutionProvider
from edgellm.runtime.cache.state import Buffer

# IREE takes its count of threads from flags of the whole process.
_FLAGS = threading.Lock()


def installed_version() -> tuple[int, int]:
    return version_of(metadata.version("iree-base-runtime"))


class Program:
    def __init__(self, bundle: Bundle, provider: Provider, threads: int) -> None:
        compiled = bundle.manifest.compiled
        assert compiled
        self._iree = iree = package("iree.runtime", "An MLIR bundle")
        check_trusted(bundle)
        self._provider = EXECUTION_PROVIDERS[provider]
        architecture = compiled.architecture
        obstacle = why_not_here(architecture)
        if obstacle and self._provider.is_gpu:
            raise self._provider.unavailable(obstacle, "Use the CPU, or export for this machine.")
        if obstacle or provider != bundle.manifest.provider:
            architecture = host_architectures()[0]
        self._device = _open_device(iree, self._provider, threads)
        if (architecture, installed_version()) == (compiled.architecture, compiled.iree):
            code = bundle.read(MODULE)
        else:
            code = compiled_here(bundle, architecture, str(installed_version()))

        instance = iree.VmInstance()
        weights = iree.ParameterIndex()
        weights.load(str(bundle.folder / PARAMETERS))
        module = iree.VmModule.copy_buffer(instance, code)
        modules = [
            iree.create_io_parameters_module(
                instance, weights.create_provider(scope=PARAMETER_SCOPE)
            ),
            iree.create_hal_module(instance, self._device),
            module,
        ]
        self._context = iree.VmContext(instance, modules)
        self._lock = threading.Lock()
        self.entry_points = compiled.entry_points
        self._functions = {name: module.lookup_function(name) for name in self.entry_points}

    def upload(self, array: NDArray[Any]) -> Buffer:
        iree = self._iree
        array = array.astype(np.int32) if array.dtype == np.int64 else array
        return self._device.allocator.allocate_buffer_copy(
            iree.MemoryType.DEVICE_LOCAL,
            iree.BufferUsage.DEFAULT,
            self._device,
            np.ascontiguousarray(array),
            iree.array_interop.map_dtype_to_element_type(array.dtype),
        )

    def download(self, view: Buffer) -> NDArray[Any]:
        """It may be the device's own memory, so copy what is to be kept."""
        iree = self._iree
        if self._provider.is_gpu:  # DeviceArray would copy to a pointer that Vulkan refuses
            memory = iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE
            usage = iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING
            staging = self._device.allocator.allocate_buffer(memory, usage, view.byte_length)
            self.copy(view.get_buffer(), staging)
            view = iree.HalBufferView(staging, view.shape, view.element_type)
        return view.map().asarray(view.shape, iree.HalElementType.map_to_dtype(view.element_type))

    def copy(self, source: Any, target: Any) -> None:
        """Between two HAL buffers."""
        copied = self._device.create_semaphore(0)
        self._device.queue_copy(source, target, [], [(copied, 1)])
        copied.wait(1)

    def call(self, name: str, inputs: Mapping[str, Any], outputs: list[str]) -> list[Buffer]:
        """Inputs are arrays, or tensors on the device. The `outputs` stay there."""
        iree = self._iree
        entry = self.entry_points[name]
        arguments = iree.VmVariantList(len(entry.inputs))
        results = iree.VmVariantList(len(entry.outputs))
        for value in map(inputs.__getitem__, entry.inputs):
            arguments.push_ref(self.upload(value) if isinstance(value, np.ndarray) else value)
        with self._lock:  # a context takes one call at a time
            self._context.invoke(self._functions[name], arguments, results)
        return [results.get_as_object(entry.outputs.index(x), iree.HalBufferView) for x in outputs]


def _open_device(iree: Any, provider: ExecutionProvider, threads: int) -> Any:
    if not provider.is_gpu:
        with _FLAGS:
            iree.flags.parse_flags(f"--task_topology_group_count={threads}")
            # The public call shares one driver, and with it the first caller's threads.
            driver = iree._binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
            return driver.create_default_device()
    try:
        return iree.get_device(provider.iree_driver)
    except (RuntimeError, ValueError, IndexError) as error:
        repair = f"Install the GPU's {provider.iree_driver} driver, or use the CPU."
        raise provider.unavailable(summary(error), repair) from error
