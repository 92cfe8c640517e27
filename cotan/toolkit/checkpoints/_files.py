"""What the formats share: the paths of leaves, and arrays that are still on disk."""

import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cotan import numpy as jnp

LeafPath = tuple[str, ...]
_PIECE = 1 << 20  # elements that are converted and written at a time


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit the tree that it is loaded into."""


def shown(path: LeafPath) -> str:
    return repr("/".join(path))


class Stored(NamedTuple):
    """An array in a file, whose bytes lie in the `(offset, length)` spans. A NumPy scalar has `is_scalar`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]
    is_scalar: bool = False

    def read(self, file: Any) -> Any:
        array = np.empty(self.shape, self.dtype)
        unfilled = array.reshape(-1).view(np.uint8)
        for offset, length in self.spans:
            file.seek(offset)
            if file.readinto(unfilled[:length]) != length:
                raise CheckpointError("the file was truncated while it was being read.")
            unfilled = unfilled[length:]
        return array[()] if self.is_scalar else array


def number_dtype(name: Any) -> np.dtype:
    """The dtype that NumPy or Cotan calls `name`. Only numbers are allowed, so no object can come out of a file."""
    scalar_type = getattr(jnp, name, None) if isinstance(name, str) else None
    if not isinstance(scalar_type, type) or not name.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        raise CheckpointError(f"{name!r} is not a dtype of numbers.")
    return np.dtype(scalar_type)


def stored(dtype: np.dtype, shape: Any, spans: tuple[tuple[int, int], ...]) -> Stored:
    """A `Stored` from a file's own description, which must add up."""
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise CheckpointError(f"{shape!r:.80} is not a shape.")
    found = sum(length for _, length in spans)
    if found != math.prod(shape) * dtype.itemsize:
        raise CheckpointError(f"{found} bytes do not make a {dtype} array of shape {tuple(shape)}.")
    return Stored(dtype, tuple(shape), spans)


def write_elements(file: BinaryIO, elements: Any, dtype: np.dtype) -> None:
    """Write a vector as `dtype`, with no converted copy of the whole."""
    for start in range(0, len(elements), _PIECE):
        piece = np.ascontiguousarray(elements[start : start + _PIECE], dtype)
        file.write(piece.view(np.uint8).data)
