"""What a kind of accelerator must provide, and the module that provides each."""

import abc
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core.avals import ShapedArray
from cotan._core.devices import Device
from cotan._core.jaxpr import ClosedJaxpr

Buffer = Any  # an array's elements on a device; the memory is freed with the last reference to it
Program = Callable[[list[Buffer]], Sequence[Buffer]]
MeshProgram = Callable[[list[list[Buffer]]], Sequence[Sequence[Buffer]]]  # with a list for each device

# Each has `start(name) -> Platform`, which raises a RuntimeError that says what to do if there is no such device.
_MODULES = {
    "cuda": "cotan._backends.cuda.start",
    "tpu": "cotan._backends.xla.platform",
    "xla_cpu": "cotan._backends.xla.platform",
}


class Platform(abc.ABC):
    """The accelerators of one kind. A buffer holds elements of dtype `aval.storage`, perhaps not yet computed."""

    name: str  # as `jax_platforms` has it, such as "cuda"
    platform: str  # as `device.platform` has it, such as "gpu"
    devices: list[Device]  # each made with `Device(id, self, kind)`

    @abc.abstractmethod
    def put(self, value: np.ndarray, aval: ShapedArray, device: Device) -> Buffer:
        """A new buffer with the elements of a C-contiguous array, which is not needed once this returns."""

    @abc.abstractmethod
    def fetch(self, buffer: Buffer, aval: ShapedArray) -> np.ndarray:
        """The elements, as a C-contiguous array."""

    def copy(self, buffer: Buffer, aval: ShapedArray, device: Device) -> Buffer:
        """A new buffer with the same elements, on any of this platform's devices."""
        return self.put(self.fetch(buffer, aval), aval, device)

    @abc.abstractmethod
    def wait(self, buffer: Buffer) -> None:
        """Return when the buffer has been computed, or raise the computation's error."""

    @abc.abstractmethod
    def is_ready(self, buffer: Buffer) -> bool:
        """Whether `wait` would return at once."""

    @abc.abstractmethod
    def compile(self, jaxpr: ClosedJaxpr, donated: tuple[int, ...], device: Device) -> Program:
        """A function from a buffer for each input to one for each output. Nothing else refers to the donated ones."""

    def compile_operation(self, jaxpr: ClosedJaxpr, device: Device) -> Program:
        """Like `compile`, for the one equation of an eager operation."""
        return self.compile(jaxpr, (), device)

    def compile_together(self, jaxpr: ClosedJaxpr, devices: Sequence[Device], donated: tuple[int, ...]) -> MeshProgram:
        """A per-device program for a mesh. Its collectives are `exchange` equations, which number the devices thus."""
        raise NotImplementedError(f"A mesh of {self.name} devices cannot run programs. Use one device at a time.")

    @abc.abstractmethod
    def memory_stats(self, device: Device) -> dict[str, int] | None:
        """The figures of the device's allocator."""

    @abc.abstractmethod
    def dlpack_device(self, device: Device) -> tuple[int, int]:
        """DLPack's code for the kind of device, and the device's number."""

    @abc.abstractmethod
    def to_dlpack(self, buffer: Buffer, aval: ShapedArray, stream: int | None, max_version: Any) -> Any:
        """A DLPack capsule that shares the buffer, which the consumer may use on its `stream`."""

    def from_dlpack(self, tensor: Any, device: Device, copy: bool | None) -> tuple[Buffer, ShapedArray]:
        """A buffer for another library's tensor on `device`, and its type."""
        raise BufferError(f"Tensors on {device} cannot be imported through DLPack. Copy the tensor to the host first.")


def pjrt_plugins() -> dict[str, str]:
    """The library of each platform that the user has listed as `name:path,name:path`."""
    entries = [entry.partition(":") for entry in os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS", "").split(",")]
    return {name.strip().lower(): path.strip() for name, _, path in entries if name.strip()}


def start_platform(name: str) -> Platform:
    modules = _MODULES | dict.fromkeys(pjrt_plugins(), _MODULES["tpu"])
    if name not in modules:
        raise RuntimeError(f"Unknown backend {name}. The known backends are {['cpu', 'gpu', *modules]}.")
    return importlib.import_module(modules[name]).start(name)
