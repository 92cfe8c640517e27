"""The element types that compiled code works in. Every other dtype is held as one of these, or as a pair."""

import struct
from typing import Any

import numpy as np

NUMPY_TYPES: dict[str, np.dtype] = {
    "bool": np.dtype(np.bool_),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
NATIVE = {dtype: name for name, dtype in NUMPY_TYPES.items()}
BYTES = {name: dtype.itemsize for name, dtype in NUMPY_TYPES.items()}
_FLOAT_FORMATS = {"f32": "<f", "f64": "<d"}


def held_as(storage: np.dtype) -> str:
    """The element type for a NumPy dtype: that of a complex number's parts, and the bits of a narrow number."""
    if storage.kind == "c":
        return f"f{4 * storage.itemsize}"
    return NATIVE.get(storage) or f"u{8 * max(storage.itemsize, 1)}"


def to_bits(value: Any, dtype: str) -> int:
    """A number's bit pattern. Constants are kept so, because 0.0 equals -0.0 and NaN equals nothing."""
    if dtype[0] == "f":
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[dtype], value), "little")
    return int(value) % (1 << 8 * BYTES[dtype])


def from_bits(bits: int, dtype: str) -> Any:
    """The inverse of `to_bits`."""
    raw = bits.to_bytes(BYTES[dtype], "little")
    if dtype[0] == "f":
        return struct.unpack(_FLOAT_FORMATS[dtype], raw)[0]
    return int.from_bytes(raw, "little", signed=dtype[0] == "i")


def limits(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if dtype == "bool":
        return 0, 1
    if dtype[0] == "f":
        return -np.inf, np.inf
    span = 1 << 8 * BYTES[dtype]
    return (0, span - 1) if dtype[0] == "u" else (-span // 2, span // 2 - 1)


LIMITS = {dtype: limits(dtype) for dtype in BYTES}


def identity(combine: str, dtype: str) -> int:
    """The bits that a reduction starts from."""
    lowest, highest = limits(dtype)
    all_ones = 1 if dtype == "bool" else -1
    return to_bits({"mul": 1, "and": all_ones, "max": lowest, "min": highest}.get(combine, 0), dtype)
