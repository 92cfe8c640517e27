"""The protocols by which other libraries use arrays: DLPack, the buffer protocol and the array API standard."""

import ctypes
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cotan import numpy as jnp
from cotan._core import devices, dtypes
from cotan._core.array import Array, ArrayImpl, to_array
from cotan._core.avals import ShapedArray
from cotan._core.capsules import capsule_contents
from cotan._core.device_array import DeviceArray
from cotan._core.errors import ConcretizationTypeError
from cotan._core.sharding import SingleDeviceSharding
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer
from cotan._core.typing import DType
from cotan.numpy._conversion import placed
from cotan.numpy._methods import add_members

__all__ = ["__array_api_version__", "__array_namespace_info__", "from_dlpack"]

__array_api_version__ = "2024.12"
STANDARD_DTYPES = tuple(dtype for dtype in dtypes.NUMPY_KINDS if dtype.isbuiltin == 1 and dtype != dtypes.float16)

_DL_CPU, _DL_CUDA = 1, 2
_DL_UINT, _DL_BFLOAT = 1, 4
# Where the type code lies in each kind of capsule: 20 bytes into the tensor, which a version header may precede.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """The byte that says what kind of number a DLPack capsule holds. NumPy carries bfloat16 only as uint16."""
    name, address = capsule_contents(capsule)
    if name not in _TYPE_CODE_OFFSETS:
        raise BufferError(f"Expected an unused DLPack capsule, got one named {name!r}.")
    return ctypes.c_uint8.from_address(address + _TYPE_CODE_OFFSETS[name])


class _Export:
    """Members of every concrete array."""

    def __dlpack__(
        self: Any, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """A DLPack capsule that shares the elements, read-only. A consumer too old to know that flag gets a copy."""
        if type(self) is DeviceArray and (dl_device is None or tuple(dl_device) != (_DL_CPU, 0)):
            if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
                raise BufferError(f"The array is on {self.device}, not on DLPack's {dl_device}. Use device_put first.")
            source = self.__copy__() if copy else self
            return self.device.client.to_dlpack(source.buffer(), self.aval, stream, max_version)
        if type(self) is DeviceArray and copy is False:
            raise BufferError(f"An array on {self.device} reaches the host only as a copy, but copy=False was given.")
        value = self.__array__()
        is_bfloat = dtypes.is_bfloat16(value.dtype)
        if copy is None and (max_version is None or max_version[0] < 1):
            copy = True
        value = value.view(np.uint16) if is_bfloat else value
        value = value.copy() if copy else value
        capsule = value.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)
        if is_bfloat:
            _type_code(capsule).value = _DL_BFLOAT
        return capsule

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return self.device.client.dlpack_device(self.device) if type(self) is DeviceArray else (_DL_CPU, 0)

    def __buffer__(self: Any, flags: int) -> memoryview:
        return self.__array__().data

    @property
    def __cuda_array_interface__(self: Any) -> Any:
        if type(self) is DeviceArray and self.device.platform == "gpu" and self.dtype in dtypes.NUMPY_KINDS:
            if describe := getattr(self.device.client, "cuda_array_interface", None):
                return describe(self.buffer(), self.aval)
        raise AttributeError("__cuda_array_interface__ is only defined for arrays of NumPy's dtypes on a GPU.")


class _NoExport:
    """Members of every tracer."""

    def __dlpack__(self, **options: Any) -> Any:
        raise ConcretizationTypeError(self, "A traced value has no memory to share through DLPack.")


class _Namespace:
    """Members of every array."""

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        """The module that holds the array API standard's functions."""
        if api_version not in (None, __array_api_version__):
            raise ValueError(f"api_version={api_version!r} is not available; only {__array_api_version__!r} is.")
        return jnp

    def __array_module__(self, types: Sequence[type]) -> Any:
        return jnp if all(issubclass(other, (Array, np.ndarray)) for other in types) else NotImplemented

    @property
    def __numpy_dtype__(self: Any) -> DType:
        return self.dtype


add_members(ArrayImpl, _Export)
add_members(Tracer, _NoExport)
add_members(Array, _Namespace)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array of another library's tensor. Memory is shared where it can be, so do not change the tensor later."""
    if not hasattr(x, "__dlpack__") or not hasattr(x, "__dlpack_device__"):
        raise TypeError(with_user_line(f"from_dlpack needs __dlpack__ and __dlpack_device__ methods; got {type(x)}."))
    kind, number = x.__dlpack_device__()
    if kind == _DL_CUDA:
        source = devices.devices("gpu")[number]
        buffer, aval = source.client.from_dlpack(x, source, copy)
        return placed(DeviceArray(aval, buffer, source, SingleDeviceSharding(source)), device)
    found_bfloat = []

    def export(**options: Any) -> Any:
        capsule = x.__dlpack__(**options)
        if (code := _type_code(capsule)).value == _DL_BFLOAT:
            code.value = _DL_UINT
            found_bfloat.append(True)
        return capsule

    value = np.from_dlpack(SimpleNamespace(__dlpack__=export, __dlpack_device__=x.__dlpack_device__))
    value = value.view("bfloat16") if found_bfloat else value
    if not copy and value.flags.c_contiguous and value.flags.aligned and dtypes.checked(value.dtype) == value.dtype:
        value.flags.writeable = False
        return placed(ArrayImpl(ShapedArray(value.shape, value.dtype), value), device)
    if copy is False:
        message = f"A {value.dtype} tensor with strides {value.strides} needs converting, but copy=False was given."
        raise ValueError(with_user_line(message))
    return placed(to_array(value), device)


class __array_namespace_info__:
    """What `cotan.numpy` supports, in the terms of the array API standard."""

    def capabilities(self) -> dict[str, Any]:
        """Results whose shape depends on values exist, but are not promised, since they cannot be traced."""
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> None:
        """None: an array is tied to no device unless it is put on one."""

    def devices(self) -> list[Any]:
        """The values that `device=` accepts."""
        return [None, *devices.devices()]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """The dtype that each kind of number gets when none is asked for."""
        return {
            "real floating": dtypes.default_float(),
            "complex floating": dtypes.default_complex(),
            "integral": dtypes.default_int(),
            "indexing": dtypes.default_int(),
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes that arrays can have now, by name: all of them, or those of a `kind`."""
        available = [dtype for dtype in STANDARD_DTYPES if dtypes.canonicalize_dtype(dtype) == dtype]
        return {dtype.name: dtype for dtype in available if kind is None or jnp.isdtype(dtype, kind)}
