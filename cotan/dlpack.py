"""Sharing memory with other array libraries. To export, pass an array to the other library's `from_dlpack`."""

from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.typing import DTypeLike
from cotan.numpy import _interchange

__all__ = ["from_dlpack", "is_supported_dtype"]


def from_dlpack(external_array: Any, device: Any = None, copy: bool | None = None) -> Array:
    """An array of another library's tensor; see `cotan.numpy.from_dlpack`."""
    return _interchange.from_dlpack(external_array, device=device, copy=copy)


def is_supported_dtype(dtype: DTypeLike) -> bool:
    """Whether arrays of this dtype can pass through DLPack."""
    if dtype is None:
        raise TypeError("is_supported_dtype needs a dtype, got None.")
    supported = (*_interchange.STANDARD_DTYPES, dtypes.float16)
    if isinstance(dtype, dtypes.ExtendedDType):
        return False
    return np.dtype(dtype) in supported or dtypes.is_bfloat16(np.dtype(dtype))
