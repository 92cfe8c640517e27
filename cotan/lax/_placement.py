"""`device_put` as a primitive, for programs that bind it."""

from collections.abc import Sequence
from typing import Any

from cotan._core.placement import device_put
from cotan.lax._builtin import Builtin

__all__ = ["device_put_p"]


class DevicePut(Builtin):
    """Each operand on its entry of `devices`. Within a program, which runs on one device, that changes nothing."""

    multiple_results = True

    def evaluate(self, *args: Any, devices: Sequence[Any], **params: Any) -> list[Any]:
        return device_put(list(args), list(devices))

    def expand(self, *args: Any, **params: Any) -> list[Any]:
        return list(args)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return list(cotangents)


device_put_p = DevicePut("device_put")
