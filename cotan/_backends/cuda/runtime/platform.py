"""NVIDIA GPUs as a platform."""

import concurrent.futures
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends import platforms, routing
from cotan._backends.cuda import plan
from cotan._backends.cuda.lowering import Lowering
from cotan._backends.cuda.runtime import dlpack, driver, libraries
from cotan._backends.cuda.runtime.card import Buffer, Card
from cotan._backends.cuda.runtime.driver import check, cu
from cotan._backends.cuda.runtime.executable import Call, Executable
from cotan._backends.cuda.runtime.libraries import nccl
from cotan._core import config, dtypes
from cotan._core.avals import ShapedArray
from cotan._core.devices import Device
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan.lax._opaque import strided_view_p

_TARGETS = (90, 80)  # code for a compute capability also runs on every later one


def _capability(device: Any) -> int:
    attribute = cu.CUdevice_attribute
    major = check(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    return 10 * major + check(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))


class Cuda(platforms.Platform):
    """A GPU gets a context, and so takes memory, only when it is first used."""

    name, platform = "cuda", "gpu"

    def __init__(self) -> None:
        found = [check(cu.cuDeviceGet(ordinal)) for ordinal in range(driver.start())]
        names = [check(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode() for device in found]
        self.devices = [Device(ordinal, self, name) for ordinal, name in enumerate(names)]
        self._capabilities = list(map(_capability, found))
        self._cards: dict[Device, Card] = {}
        self._starting, self._mesh_turn = threading.Lock(), threading.RLock()
        self._communicators: dict[tuple[int, ...], list[int]] = {}

    def card(self, device: Device) -> Card:
        if device not in self._cards:
            capability = self._capabilities[device.id]
            if capability < _TARGETS[-1]:
                raise RuntimeError(
                    f"{device} ({device.device_kind}) has compute capability {capability / 10}, and Cotan needs 8.0 or "
                    f"more. Choose another GPU with CUDA_VISIBLE_DEVICES. {driver.OR_USE_THE_CPU}"
                )
            with self._starting:
                if device not in self._cards:
                    self._cards[device] = Card(device.id, capability)
        return self._cards[device]

    def put(self, value: np.ndarray, aval: ShapedArray, device: Device) -> Buffer:
        with (card := self.card(device)):
            return card.upload(value)

    def fetch(self, buffer: Buffer, aval: ShapedArray) -> np.ndarray:
        with buffer.card.current:
            return buffer.card.download(buffer, aval.shape, aval.storage)

    def copy(self, buffer: Buffer, aval: ShapedArray, device: Device) -> Buffer:
        with (card := self.card(device)):
            return card.copy(buffer, aval.nbytes)

    def wait(self, buffer: Buffer) -> None:
        with buffer.card.current:
            check(cu.cuEventSynchronize(buffer.ready.handle))

    def is_ready(self, buffer: Buffer) -> bool:
        with buffer.card.current:
            return buffer.ready.has_passed()

    def lower(self, jaxpr: ClosedJaxpr, donated: tuple[int, ...], device: Device, any_size: bool = False) -> Lowering:
        card = self.card(device)
        target = plan.Gpu(next(known for known in _TARGETS if known <= card.capability))
        return Lowering(jaxpr, donated, target, libraries.expansions(card), any_size=any_size)

    def compile(self, jaxpr: ClosedJaxpr, donated: tuple[int, ...], device: Device) -> Executable:
        return Executable(self.card(device), self.lower(jaxpr, donated, device))

    def compile_operation(self, jaxpr: ClosedJaxpr, device: Device) -> Executable:
        return Executable(self.card(device), self.lower(jaxpr, (), device, any_size=True))

    def compile_together(
        self, jaxpr: ClosedJaxpr, devices: Sequence[Device], donated: tuple[int, ...]
    ) -> platforms.MeshProgram:
        lowering = self.lower(jaxpr, donated, min(devices, key=lambda device: self._capabilities[device.id]))
        cards = list(map(self.card, devices))
        with self._mesh_turn:
            members = [nccl.Member(cards, position, self._communicators) for position in range(len(cards))]
            programs = [Executable(card, lowering, member) for card, member in zip(cards, members)]
        # Each GPU has a thread, since a program may wait for its GPU, and that for the others.
        threads = concurrent.futures.ThreadPoolExecutor(len(cards), "cotan-gpu")

        def allocate(program: Executable, inputs: list[Buffer]) -> Call:
            with program.card:
                return program.allocate(inputs)

        def finish(program: Executable, call: Call) -> list[Buffer]:
            with program.card:
                return program.run(call)

        def run(inputs: list[list[Buffer]]) -> list[list[Buffer]]:
            # No GPU starts unless all have their memory, and all see the collectives of two calls in one order.
            with self._mesh_turn:
                return list(threads.map(finish, programs, list(map(allocate, programs, inputs))))

        return run

    def memory_stats(self, device: Device) -> dict[str, int]:
        with (card := self.card(device)):
            return card.memory_stats()

    def dlpack_device(self, device: Device) -> tuple[int, int]:
        return dlpack.CUDA, device.id

    def to_dlpack(self, buffer: Buffer, aval: ShapedArray, stream: int | None, max_version: Any) -> Any:
        return dlpack.export(buffer, aval, stream, max_version)

    def cuda_array_interface(self, buffer: Buffer, aval: ShapedArray) -> dict[str, Any]:
        self.wait(buffer)
        return dlpack.array_interface(buffer, aval.shape, aval.storage, True)

    def from_dlpack(self, tensor: Any, device: Device, copy: bool | None) -> tuple[Buffer, ShapedArray]:
        found = dlpack.adopt(self.card(device), tensor)
        aval = ShapedArray(found.shape, dtypes.checked(found.dtype))
        if not aval.size:
            return self.put(np.empty(aval.shape, aval.storage), aval, device), aval
        is_plain = found.is_row_major and aval.dtype == found.dtype
        if is_plain and not copy and found.buffer.address % plan.ALIGNMENT == 0:
            return found.buffer, aval
        if copy is False:
            raise ValueError(
                with_user_line(
                    f"A {found.dtype} tensor with strides {found.strides} at address {found.buffer.address:#x} needs "
                    f"converting or aligning to {plan.ALIGNMENT} bytes, but copy=False was given."
                )
            )
        span = ShapedArray((found.buffer.nbytes // found.dtype.itemsize,), found.dtype)
        aligned = self.copy(found.buffer, span, device)
        if is_plain:
            return aligned, aval

        def arrange(elements: Any) -> list[Any]:
            steps = tuple((0, stride) for stride in found.strides)
            view = strided_view_p.bind(elements, shape=found.shape, starts=(found.start,), steps=steps)
            return [lax.convert_element_type(view, aval.dtype)]

        with config.enable_x64(True):
            return routing.compiled(trace_closed(arrange, [span]), self.compile_operation, device)([aligned])[0], aval
