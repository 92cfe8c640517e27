"""Sharing a GPU's memory with other libraries.

NumPy makes and consumes the capsules, with the device's address passed off as the host's. It never reads the elements,
and such an array must not leave this file.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cotan._backends.cuda.runtime.card import Buffer, Card, Event, Owned
from cotan._backends.cuda.runtime.driver import check, cu
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.capsules import capsule_contents

HOST, CUDA = 1, 2
_UINT, _BFLOAT = 1, 4
_LEGACY_STREAM, _NO_STREAM = 1, -1
_HEADER_BYTES = {b"dltensor": 0, b"dltensor_versioned": 32}


class _Tensor(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    ]


def _tensor_in(capsule: Any) -> _Tensor:
    name, address = capsule_contents(capsule)
    if name not in _HEADER_BYTES:
        raise BufferError(f"Expected an unused DLPack capsule, got one named {name!r}.")
    return _Tensor.from_address(address + _HEADER_BYTES[name])


def array_interface(buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype, read_only: bool) -> dict[str, Any]:
    return {"shape": shape, "typestr": dtype.str, "data": (buffer.address, read_only), "strides": None, "version": 3}


def export(buffer: Buffer, aval: ShapedArray, stream: int | None, max_version: Any) -> Any:
    """A capsule that keeps the buffer alive. The consumer's stream is made to wait for the elements."""
    is_bfloat = aval.kind == "f" and dtypes.is_bfloat16(aval.dtype)
    if aval.kind == "x" or not (is_bfloat or aval.dtype.isbuiltin == 1):
        raise BufferError(f"DLPack cannot describe an array of dtype {aval.dtype}. Convert it first.")
    if stream is not None and (type(stream) is not int or stream == 0 or stream < _NO_STREAM):
        raise ValueError(f"DLPack's stream must be None, -1 or the address of a CUDA stream, got {stream!r}.")
    if stream != _NO_STREAM:
        with buffer.card.current:
            check(cu.cuStreamWaitEvent(stream or _LEGACY_STREAM, buffer.ready.handle, 0))
    interface = array_interface(buffer, aval.shape, np.dtype(np.uint16) if is_bfloat else aval.storage, False)
    # The consumer lets go as soon as it has queued its last read, on a stream that may be gone by then.
    loan = Owned(buffer.card, buffer, lambda _: check(cu.cuCtxSynchronize()))
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, loan=loan)).__dlpack__(max_version=max_version)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA, buffer.card.ordinal
    if is_bfloat:
        tensor.type_code = _BFLOAT
    return capsule


class Imported(NamedTuple):
    """Element `i` of a tensor is `start + sum(i * strides)` elements into the buffer."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype
    start: int
    strides: tuple[int, ...]
    is_row_major: bool


def adopt(card: Card, source: Any) -> Imported:
    """Another library's tensor, which is kept alive for as long as the buffer is."""
    try:
        capsule = source.__dlpack__(stream=int(card.stream), max_version=(1, 0))
    except TypeError:  # it is older than DLPack 1.0
        capsule = source.__dlpack__(stream=int(card.stream))
    tensor = _tensor_in(capsule)
    if (tensor.device_type, tensor.device_id) != (CUDA, card.ordinal):
        raise BufferError(f"The tensor said that it is on cuda:{card.ordinal}, but its DLPack capsule does not.")
    is_bfloat = tensor.type_code == _BFLOAT
    tensor.device_type, tensor.type_code = HOST, _UINT if is_bfloat else tensor.type_code
    owner = SimpleNamespace(view=np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule)))
    shape, size = owner.view.shape, owner.view.itemsize
    low, high = np.lib.array_utils.byte_bounds(owner.view) if all(shape) else (0, 0)
    buffer = Buffer(card, low, high - low, owner)
    with card:
        buffer.ready = Event(card, card.stream)
    dtype = "bfloat16" if is_bfloat else owner.view.dtype
    start, strides = (owner.view.ctypes.data - low) // size, tuple(stride // size for stride in owner.view.strides)
    return Imported(buffer, shape, np.dtype(dtype), start, strides, owner.view.flags.c_contiguous)
