"""Norms, condition numbers and rank."""

import math
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import max_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._traced_once import traced_once
from cotan.numpy._promotion import as_array, to_inexact_array
from cotan.numpy._reductions import reduced_axes
from cotan.numpy.linalg._decompositions import svd, svdvals
from cotan.numpy.linalg._inverses import inv


@traced_once
def _vector_norm(x: Array, *, order: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    if order is None or order == 2:
        squares = x.real * x.real + x.imag * x.imag if x.aval.kind == "c" else x * x
        return lax.sqrt(jnp.sum(squares, axes, keepdims=keepdims))
    if isinstance(order, str):
        hint = f" Use {order.replace('inf', 'jnp.inf')} instead." if "inf" in order else ""
        raise ValueError(with_user_line(f"Invalid order {order!r} for vector norm.{hint}"))
    size = lax.abs(x)
    if order == math.inf:
        return jnp.max(size, axes, keepdims=keepdims, initial=0)
    if order == -math.inf:
        return jnp.min(size, axes, keepdims=keepdims)
    if order == 0:
        return jnp.sum(x != 0, axes, dtype=size.dtype, keepdims=keepdims)
    if order == 1:
        return jnp.sum(size, axes, keepdims=keepdims)
    return jnp.sum(size ** float(order), axes, keepdims=keepdims) ** (1 / float(order))


def _matrix_norm(x: Array, order: Any, rows: int, columns: int, keepdims: bool) -> Array:
    if order in (None, "f", "fro"):
        return _vector_norm(x, order=2, axes=(rows, columns), keepdims=keepdims)
    x = jnp.moveaxis(x, (rows, columns), (-2, -1))
    if order in (1, -1, math.inf, -math.inf):
        values = jnp.sum(lax.abs(x), -2 if abs(order) == 1 else -1)
    elif order in (2, -2, "nuc"):
        values = svdvals(x)
    else:
        raise ValueError(with_user_line(f"Invalid order {order!r} for matrix norm. Use 'fro', 'nuc', ±1, ±2 or ±inf."))
    result = (
        jnp.sum(values, -1) if order == "nuc" else jnp.max(values, -1, initial=0) if order > 0 else jnp.min(values, -1)
    )
    return jnp.expand_dims(result, (rows, columns)) if keepdims else result


def _static(order: Any) -> Any:
    return order.item() if isinstance(order, (np.ndarray, Array)) else order


def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """A vector norm along one axis, or a matrix norm along two. By default, the root of the sum of all squares."""
    x = to_inexact_array("norm", x)
    axes = reduced_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(x, order=_static(ord), axes=axes, keepdims=bool(keepdims))
    if len(axes) != 2:
        raise ValueError(with_user_line(f"norm takes one or two axes, got {axes}. Use vector_norm for more."))
    return _matrix_norm(x, _static(ord), axes[0], axes[1], bool(keepdims))


def vector_norm(x: ArrayLike, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """The `ord`-norm of the elements along any number of axes."""
    x = to_inexact_array("vector_norm", x)
    return _vector_norm(x, order=_static(ord), axes=reduced_axes("vector_norm", axis, x.ndim), keepdims=bool(keepdims))


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """The norm of each matrix along the last two axes."""
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: ArrayLike, p: Any = None) -> Array:
    """The condition number `norm(x, p) * norm(inv(x), p)`; by default, the ratio of the extreme singular values."""
    x = as_array("cond", x)
    if x.ndim < 2 or 0 in x.shape[-2:]:
        raise ValueError(with_user_line(f"cond needs matrices that are not empty, got shape {x.shape}."))
    if p in (None, 2, -2):
        s = svdvals(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        ratio = matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    return jnp.where(jnp.isnan(ratio) & ~jnp.isnan(x).any((-2, -1)), math.inf, ratio)


def matrix_rank(
    M: ArrayLike, rtol: ArrayLike | None = None, *, hermitian: bool = False, tol: ArrayLike | None = None
) -> Array:
    """The number of singular values above a threshold, which by default is the rounding error in the largest."""
    if rtol is not None and tol is not None:
        raise ValueError(with_user_line("matrix_rank takes only one of rtol and tol."))
    M = to_inexact_array("matrix_rank", M)
    if M.ndim < 2:
        return jnp.any(M != 0).astype(np.int32)
    s = svd(M, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return jnp.sum(s > jnp.broadcast_to(tol, s.shape[:-1])[..., None], -1)
    rtol = max_dim(*M.shape[-2:]) * float(dtypes.finfo(s.dtype).eps) if rtol is None else rtol
    return jnp.sum(s > (jnp.max(s, -1, initial=0) * rtol)[..., None], -1)
