"""The devices of one PJRT client, as one of Cotan's platforms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._backends.platforms import Buffer, MeshProgram, Platform
from cotan._backends.xla import pjrt
from cotan._backends.xla.module import lower
from cotan._backends.xla.program import Program, from_tensor, to_tensor
from cotan._core.avals import ShapedArray
from cotan._core.devices import Device
from cotan._core.jaxpr import ClosedJaxpr

_DL_CPU = 1


class PjrtPlatform(Platform):
    """A buffer is one of jaxlib's arrays."""

    def __init__(self, name: str, client: Any) -> None:
        self.name = self.platform = name
        self._client = client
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

    def _program(self, jaxpr: ClosedJaxpr, devices: Sequence[Device], **options: Any) -> Program:
        module = lower(jaxpr, hoists=True, calls_python=self.name == "xla_cpu", **options)
        return Program(module, devices, tuple(self._handles[device] for device in devices))

    def compile(self, jaxpr: ClosedJaxpr, donated: tuple[int, ...], device: Device) -> Program:
        return self._program(jaxpr, [device], donated=donated)

    def compile_together(self, jaxpr: ClosedJaxpr, devices: Sequence[Device]) -> MeshProgram:
        program = self._program(jaxpr, devices, replicas=len(devices))
        return lambda buffers: program.run([given[1:] for given in buffers])  # a replica knows its own position

    def memory_stats(self, device: Device) -> dict[str, int] | None:
        return self._handles[device].memory_stats()

    def _check_shareable(self) -> None:
        if self.name != "xla_cpu":
            raise BufferError(f"Arrays on a {self.name} device cannot be shared through DLPack. Use device_get.")

    def dlpack_device(self, device: Device) -> tuple[int, int]:
        self._check_shareable()
        return _DL_CPU, 0

    def to_dlpack(self, buffer: Buffer, aval: ShapedArray, stream: int | None, max_version: Any) -> Any:
        self._check_shareable()
        return self.fetch(buffer, aval).__dlpack__(max_version=max_version)
