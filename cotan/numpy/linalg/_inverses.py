"""Linear systems, inverses and powers."""

import math
import operator
from collections.abc import Callable

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._shapes import common_shape
from cotan.lax.linalg import _lu
from cotan.lax.linalg._base import batch_as_columns
from cotan.lax.linalg._matrix import (
    as_column,
    eye,
    stretch,
)
from cotan.numpy._promotion import as_array, promote_dtypes_inexact, to_inexact_array


def square_matrix(name: str, a: ArrayLike) -> Array:
    """An argument as a floating or complex array of square matrices."""
    a = to_inexact_array(name, a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(with_user_line(f"Argument to {name} must have shape [..., n, n], got {a.shape}."))
    return a


def solve_broadcasting(name: str, solver: Callable[[Array, Array], Array], a: Array, b: Array, vector: bool) -> Array:
    """Apply a solver for matrices with equal batch axes to any that broadcast, or to vectors."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or b.ndim < 2 - vector or b.shape[vector - 2] != a.shape[-1]:
        raise ValueError(
            with_user_line(
                f"{name} needs a of shape [..., n, n] and b of shape [n] or [..., n, k], got {a.shape} and {b.shape}. "
                f"For a batch of vectors, use {name}(a, b[..., None])[..., 0]."
            )
        )
    b = as_column(b) if vector else b
    if a.shape[:-2] == b.shape[:-2]:
        x = solver(a, b)
    else:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        if math.prod(a.shape[:-2]) == 1:
            # One factorisation serves every right-hand side.
            a, many = lax.reshape(a, a.shape[-2:]), lax.reshape(b, (math.prod(batch), *b.shape[-2:]))
            x, axis = batch_as_columns(lambda columns: solver(a, columns), many, 0)
            x = lax.reshape(jnp.moveaxis(x, axis, 0), batch + b.shape[-2:])
        else:
            x = solver(stretch(a, batch + a.shape[-2:]), stretch(b, batch + b.shape[-2:]))
    return lax.squeeze(x, (x.ndim - 1,)) if vector else x


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` with `a @ x == b`. `b` is a vector only if it has one axis. A singular `a` gives NaN or infinity."""
    a, b = promote_dtypes_inexact(a, b, name="solve")
    return solve_broadcasting("solve", _lu.solve, a, b, b.ndim == 1)


def inv(a: ArrayLike) -> Array:
    """The inverse of a square matrix. To apply it to something, `solve` is quicker and more accurate."""
    a = square_matrix("inv", a)
    return _lu.solve(a, eye(a.shape, a.dtype))


def matrix_power(a: ArrayLike, n: int) -> Array:
    """A square matrix to an integer power, by repeated squaring."""
    a = as_array("matrix_power", a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise TypeError(with_user_line(f"Argument to matrix_power must have shape [..., n, n], got {a.shape}."))
    n = operator.index(n)
    if n == 0:
        return eye(a.shape, a.dtype)
    result = base = inv(a) if n < 0 else a
    for bit in bin(abs(n))[3:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse of `a` under `tensordot(..., a, ind)`."""
    a, ind = as_array("tensorinv", a), operator.index(ind)
    rows, columns = a.shape[:ind], a.shape[ind:]
    if ind <= 0 or math.prod(rows) != math.prod(columns):
        raise ValueError(
            with_user_line(f"tensorinv needs a positive ind that splits shape {a.shape} into equal sizes, got {ind}.")
        )
    return inv(a.reshape(math.prod(rows), math.prod(rows))).reshape(columns + rows)


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: tuple[int, ...] | None = None) -> Array:
    """The `x` with `tensordot(a, x, x.ndim) == b`, after `axes` of `a` are moved to its end."""
    a, b = as_array("tensorsolve", a), as_array("tensorsolve", b)
    if axes is not None:
        moved = [canonicalize_axis(axis, a.ndim) for axis in axes]
        a = a.transpose([axis for axis in range(a.ndim) if axis not in moved] + moved)
    if a.shape[: b.ndim] != b.shape or a.size != b.size**2:
        raise ValueError(
            with_user_line(
                f"tensorsolve needs a of shape b.shape + x.shape with x as large as b, got {a.shape} and {b.shape}."
            )
        )
    return solve(a.reshape(b.size, b.size), b.ravel()).reshape(a.shape[b.ndim :])
