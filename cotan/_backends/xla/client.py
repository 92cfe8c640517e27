"""The devices of one PJRT client, as one of Cotan's platforms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._backends.platforms import Buffer, Platform
from cotan._backends.xla import pjrt
from cotan._backends.xla.module import lower
from cotan._backends.xla.program import OnDevice, OnMesh, from_tensor, to_tensor
from cotan._core.avals import ShapedArray
from cotan._core.devices import Device
from cotan._core.jaxpr import ClosedJaxpr

_DL_CPU = 1


class PjrtPlatform(Platform):
    """A buffer is one of jaxlib's arrays."""

    def __init__(self, name: str, client: Any) -> None:
        self.name = self.platform = name
        self._is_cpu = name == "xla_cpu"
        self._handles = {Device(x.id, self, x.device_kind): x for x in client.local_devices()}
        self.devices = list(self._handles)
        if not self.devices:
            raise RuntimeError("It has no devices.")

    def put(self, value: np.ndarray, aval: ShapedArray, device: Device) -> Buffer:
        return pjrt.put(to_tensor(value, aval), self._handles[device])

    def fetch(self, buffer: Buffer, aval: ShapedArray) -> np.ndarray:
        return from_tensor(pjrt.fetch(buffer), aval)

    def copy(self, buffer: Buffer, aval: ShapedArray, device: Device) -> Buffer:
        return pjrt.copy(buffer, self._handles[device])

    def wait(self, buffer: Buffer) -> None:
        with pjrt.explained():
            buffer.block_until_ready()

    def is_ready(self, buffer: Buffer) -> bool:
        return buffer.is_ready()

    def compile(self, jaxpr: ClosedJaxpr, donated: tuple[int, ...], device: Device) -> OnDevice:
        module = lower(jaxpr, donated=donated, hoists=True, calls_python=self._is_cpu)
        return OnDevice(module, [device], (self._handles[device],))

    def compile_together(self, jaxpr: ClosedJaxpr, devices: Sequence[Device], donated: tuple[int, ...]) -> OnMesh:
        given = [position - 1 for position in donated]
        module = lower(jaxpr, donated=given, replicas=len(devices), hoists=True, calls_python=self._is_cpu)
        return OnMesh(module, devices, tuple(self._handles[device] for device in devices))

    def memory_stats(self, device: Device) -> dict[str, int] | None:
        return self._handles[device].memory_stats()

    def _check_shareable(self) -> None:
        if not self._is_cpu:
            raise BufferError(f"Arrays on a {self.name} device cannot be shared through DLPack. Use device_get.")

    def dlpack_device(self, device: Device) -> tuple[int, int]:
        self._check_shareable()
        return _DL_CPU, 0

    def to_dlpack(self, buffer: Buffer, aval: ShapedArray, stream: int | None, max_version: Any) -> Any:
        self._check_shareable()
        return self.fetch(buffer, aval).__dlpack__(max_version=max_version)
