"""Arrays in an accelerator's memory, and the rules for where a computation runs."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cotan._core.array import ArrayImpl
from cotan._core.avals import ShapedArray
from cotan._core.devices import Device, current_device, default_is_chosen
from cotan._core.source import with_user_line


class DeviceArray(ArrayImpl):
    """An array on one accelerator. Only the device's platform, `_device.client`, knows what `_buffer` is."""

    __slots__ = ()

    def __init__(self, aval: ShapedArray, buffer: Any, device: Device, sharding: Any = None) -> None:
        self.aval, self._value, self._buffer, self._device, self._sharding = aval, None, buffer, device, sharding

    def buffer(self) -> Any:
        if self._buffer is None:
            ArrayImpl._numpy(self)  # raises the error for a deleted array
        return self._buffer

    def _numpy(self) -> np.ndarray:
        return self._device.client.fetch(self.buffer(), self.aval)

    def _alias(self, aval: ShapedArray) -> "DeviceArray":
        return DeviceArray(aval, self.buffer(), self._device, self._sharding)

    def block_until_ready(self) -> "DeviceArray":
        self._device.client.wait(self.buffer())
        return self

    def is_ready(self) -> bool:
        return self._buffer is None or self._device.client.is_ready(self._buffer)

    def is_deleted(self) -> bool:
        return self._buffer is None

    def __copy__(self) -> "DeviceArray":
        buffer = self._device.client.copy(self.buffer(), self.aval, self._device)
        return DeviceArray(self.aval, buffer, self._device, self._sharding)


def buffer_on(x: ArrayImpl, device: Device) -> Any:
    """The elements of `x` on an accelerator. A host array keeps its last copy, so that it is sent only once."""
    if type(x) is DeviceArray:
        if x._device is device:
            return x.buffer()
        if x._device.client is device.client:
            return device.client.copy(x.buffer(), x.aval, device)
    elif type(x) is ArrayImpl:
        sent = getattr(x, "_buffer", None)
        if sent is None or sent[0] is not device:
            sent = x._buffer = device, device.client.put(x._numpy(), x.aval, device)
        return sent[1]
    return device.client.put(x._numpy(), x.aval, device)


def moved(x: ArrayImpl, device: Device, sharding: Any) -> ArrayImpl:
    """A new array on `device`, committed there if it has a sharding."""
    aval = x.aval.update(sharding=None)
    if device.client is None:
        result = ArrayImpl(aval, x._numpy())
        result._device, result._sharding = device, sharding
        return result
    buffer = buffer_on(x, device) if type(x) is DeviceArray else device.client.put(x._numpy(), aval, device)
    return DeviceArray(aval, buffer, device, sharding)


def beside(x: Any, model: Any) -> Any:
    """A new array `x`, committed to the device of `model` if that is committed to one."""
    if not {type(x), type(model)} <= {ArrayImpl, DeviceArray} or getattr(model, "_sharding", None) is None:
        return x
    return moved(x, model._sharding._device, model._sharding)


def choose_device(args: Iterable[Any]) -> tuple[Device, Any]:
    """Where a computation on these arguments runs, and the sharding that commits its results there, if any.

    Committed arguments decide. Without any it is the default device, but an array leaves an accelerator for the CPU
    only where `default_device` asks for that.
    """
    sharding: Any = None
    accelerator = None
    for x in args:
        if type(x) is DeviceArray:
            accelerator = x._device
        elif type(x) is not ArrayImpl:
            continue
        found = getattr(x, "_sharding", None)
        if found is None or found is sharding:
            continue
        if sharding is None:
            sharding = found
        elif found._device is not sharding._device and (found._device.client or sharding._device.client):
            raise ValueError(
                with_user_line(
                    f"Received incompatible devices for a computation: one argument is on {sharding._device} and "
                    f"another, of type {x.aval}, is on {found._device}. Bring them together with device_put."
                )
            )
    if sharding is not None:
        return sharding._device, sharding
    device = current_device()
    if device.client is None and accelerator is not None and not default_is_chosen():
        return accelerator, None
    return device, None
