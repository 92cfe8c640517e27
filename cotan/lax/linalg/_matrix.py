"""Small operations on the last two axes of arrays, in which the rules of the factorisations are written."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like
from cotan._core.sizes import max_dim, min_dim
from cotan._core.typing import DType, Shape


def is_complex(x: Array) -> bool:
    return x.aval.kind == "c"


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def conj(x: Array) -> Array:
    return lax.conj(x) if is_complex(x) else x


def real(x: Array) -> Array:
    return lax.real(x) if is_complex(x) else x


def transposed(x: Array) -> Array:
    return lax.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def adjoint(x: Array) -> Array:
    return conj(transposed(x))


def symmetrized(x: Array) -> Array:
    """The Hermitian part of a matrix."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise TypeError(f"Only a square matrix, of shape [..., n, n], can be symmetrized, but got shape {x.shape}.")
    x = cast(x, dtypes.to_inexact(x.dtype))
    return lax.mul(lax.add(x, adjoint(x)), scalar_like(x, 0.5))


def matmul(a: Array, b: Array) -> Array:
    batch = tuple(range(a.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)), precision="highest")


def stretch(x: Array, shape: Shape) -> Array:
    """Broadcast as NumPy does, aligning the last axes."""
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, tuple(range(len(shape) - x.ndim, len(shape))))


def where(condition: Array, x: Any, y: Any) -> Array:
    """`select` with broadcasting. One of `x` and `y` may be a Python number."""
    x = x if isinstance(x, Array) else scalar_like(y, x)
    y = y if isinstance(y, Array) else scalar_like(x, y)
    shape = lax.broadcast_shapes(condition.shape, x.shape, y.shape)
    return lax.select(stretch(condition, shape), stretch(x, shape), stretch(y, shape))


def nan_of(x: Array) -> complex:
    return complex(np.nan, np.nan) if is_complex(x) else np.nan


def iota(shape: Shape, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, shape, axis % len(shape))


def offsets(shape: Shape) -> Array:
    """Which diagonal each element of a matrix is on: its column minus its row."""
    return lax.sub(iota(shape[-2:], 1), iota(shape[-2:], 0))


def on_diagonal(shape: Shape) -> Array:
    return lax.eq(iota(shape[-2:], 1), iota(shape[-2:], 0))


def tril(x: Array, k: int = 0) -> Array:
    return where(lax.le(offsets(x.shape), np.int32(k)), x, 0)


def triu(x: Array, k: int = 0) -> Array:
    return where(lax.ge(offsets(x.shape), np.int32(k)), x, 0)


def eye(shape: Shape, dtype: DType) -> Array:
    return stretch(cast(on_diagonal(shape), dtype), shape)


def diagonal(x: Array) -> Array:
    """The main diagonal, as a strided slice of the flattened matrix."""
    *batch, m, n = x.shape
    flat = lax.reshape(x, (*batch, m * n))
    return lax.slice_in_dim(flat, 0, max_dim(0, (min_dim(m, n) - 1) * (n + 1) + 1), n + 1, len(batch))


def as_row(v: Array) -> Array:
    return lax.expand_dims(v, (v.ndim - 1,))


def as_column(v: Array) -> Array:
    return lax.expand_dims(v, (v.ndim,))


def part(x: Array, axis: int, start: int, stop: int | None = None) -> Array:
    """A range along one axis; `x` itself if that is all of it."""
    stop = x.shape[axis] if stop is None else stop
    return x if (start, stop) == (0, x.shape[axis]) else lax.slice_in_dim(x, start, stop, 1, axis % x.ndim)


def join(parts: Sequence[Array], axis: int) -> Array:
    """Concatenate, leaving out what is empty."""
    filled = [x for x in parts if x.shape[axis]] or [parts[0]]
    return filled[0] if len(filled) == 1 else lax.concatenate(filled, axis % filled[0].ndim)


def padded(x: Array, axis: int, before: int, after: int) -> Array:
    """Add zeros along one axis, or with a negative count cut elements off."""
    if not before and not after:
        return x
    config = [(before, after, 0) if other == axis % x.ndim else (0, 0, 0) for other in range(x.ndim)]
    return lax.pad(x, scalar_like(x, 0), config)


def resized(x: Array, rows: int, columns: int) -> Array:
    """A matrix cut, or filled with zeros, at its bottom and its right."""
    return padded(padded(x, -2, 0, rows - x.shape[-2]), -1, 0, columns - x.shape[-1])
