"""Determinants."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._call import composite
from cotan.lax._custom_derivatives import custom_jvp
from cotan.lax.linalg import _lu
from cotan.lax.linalg._matrix import (
    as_column,
    as_row,
    cast,
    diagonal,
    eye,
    iota,
    matmul,
    on_diagonal,
    transposed,
    tril,
    where,
)
from cotan.lax.linalg._qr import geqrf_p
from cotan.numpy.linalg._inverses import inv, square_matrix


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _trace_of_product(a: Array, b: Array) -> Array:
    return lax.reduce_sum(transposed(a) * b, (a.ndim - 2, a.ndim - 1))


def _parity(flags: Array, dtype: Any) -> Array:
    """-1 for an odd number of flags along the last axis, and 1 for an even one."""
    return cast(1 - 2 * cast(lax.reduce_xor(flags, (flags.ndim - 1,)), np.int32), dtype)


def _swap_sign(pivots: Array, dtype: Any) -> Array:
    return _parity(lax.ne(pivots, iota(pivots.shape, -1)), dtype)


def _signed_log(entries: Array, sign: Array) -> tuple[Array, Array]:
    """The sign and the log of the size of `sign` times the product of the entries."""
    last = (entries.ndim - 1,)
    singular = lax.reduce_or(entries == 0, last)
    sign = sign * lax.reduce_prod(lax.sign(entries), last)
    return where(singular, 0, sign), where(singular, -np.inf, lax.reduce_sum(lax.log(lax.abs(entries)), last))


@custom_jvp
def _slogdet_by_lu(a: Array) -> tuple[Array, Array]:
    factors, pivots, _ = lax.linalg.lu(a)
    return _signed_log(diagonal(factors), _swap_sign(pivots, a.dtype))


@_slogdet_by_lu.defjvp
def _slogdet_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
    sign, log = _slogdet_by_lu(*primals)
    change = _trace_of_product(inv(*primals), *tangents)
    if not jnp.iscomplexobj(change):
        return (sign, log), (jnp.zeros_like(sign), change)
    return (sign, log), (sign * (change - cast(change.real, change.dtype)), change.real)


def _slogdet_by_qr(a: Array) -> tuple[Array, Array]:
    packed, taus = geqrf_p.bind(lax.stop_gradient(a))
    # A reflector's determinant is -tau / conj(tau), unless it is the identity.
    turns = where(taus == 0, 1, -taus / where(taus == 0, 1, jnp.conj(taus)))
    sign, _ = _signed_log(diagonal(packed), jnp.prod(turns, -1))
    return sign, _signed_log(diagonal(lax.linalg.qr(a)[1]), sign)[1]


@composite
def _slogdet(a: Array, *, method: str) -> tuple[Array, Array]:
    return _slogdet_by_lu(a) if method == "lu" else _slogdet_by_qr(a)


def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant and the log of its size, found by the factorisation `"lu"` or `"qr"`."""
    if method not in (None, "lu", "qr"):
        raise ValueError(with_user_line(f"Unknown slogdet method {method!r}. Use 'lu' or 'qr'."))
    return SlogdetResult(*_slogdet(square_matrix("slogdet", a), method=method or "lu"))


def _product(entries: Array) -> Array:
    """A product along the last axis, by logarithms if a partial product leaves the range of floats."""
    last = (entries.ndim - 1,)
    plain = lax.reduce_prod(entries, last)
    logs = lax.log(lax.abs(entries))
    # No partial product is further from one than this, whatever the order of multiplication.
    in_range = lax.reduce_sum(lax.abs(logs), last) < -math.log(dtypes.finfo(entries.dtype).tiny)
    sign, log = _signed_log(entries, scalar_like(entries, 1))
    return where(in_range, plain, sign * cast(lax.exp(log), entries.dtype))


@custom_jvp
def _det_by_lu(a: Array) -> Array:
    factors, pivots, _ = lax.linalg.lu(a)
    return _swap_sign(pivots, a.dtype) * _product(diagonal(factors))


def _adjugate(a: Array) -> Array:
    """`det(a) * inv(a)`, which has a limit where `a` is singular.

    A zero pivot is filled by adding `u v^T` to the matrix. The adjugate is affine in such a change, so the sum's
    determinant and inverse give it exactly.
    """
    factors, pivots, order = lax.linalg.lu(lax.stop_gradient(a))
    entries, last = diagonal(factors), (a.ndim - 2,)
    missing = entries == 0
    scale = lax.reduce_max(lax.abs(factors), (a.ndim - 2, a.ndim - 1))
    scale = as_column(cast(where(scale == 0, 1, scale), a.dtype))
    positions = iota(entries.shape, -1)
    final = positions == as_column(lax.reduce_max(where(missing, positions, -1), last))
    v = cast(final, a.dtype)
    lower = where(on_diagonal(a.shape), 1, tril(factors))
    u = _lu.permute_rows(matmul(lower, as_column(v * scale)), order, inverse=True)
    # Any other zero pivot becomes one that is lost in rounding.
    entries = where(final, scale, where(missing, scale * float(dtypes.finfo(a.dtype).eps), entries))
    factors, filled = where(on_diagonal(a.shape), as_row(entries), factors), a + u * as_row(v)
    inverse = _lu.factored_solve_p.bind(filled, factors, order, eye(a.shape, a.dtype), transpose=False)
    row, column = matmul(as_row(v), inverse), matmul(inverse, u)
    determinant = _known_det(filled, inverse, _swap_sign(pivots, a.dtype) * _product(entries))
    return determinant[..., None, None] * ((1 - matmul(row, u)) * inverse + column * row)


@custom_jvp
def _known_det(a: Array, inverse: Array, determinant: Array) -> Array:
    """The determinant that has been found for `a`, with its derivative."""
    return determinant


@_known_det.defjvp
def _known_det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    determinant = _known_det(*primals)
    return determinant, determinant * _trace_of_product(primals[1], tangents[0])


@_det_by_lu.defjvp
def _det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _det_by_lu(*primals), _trace_of_product(_adjugate(*primals), *tangents)


@composite
def _det(a: Array) -> Array:
    n = a.shape[-1]
    if n == 0:
        return jnp.ones(a.shape[:-2], a.dtype)
    if n > 3:
        return _det_by_lu(a)
    flat = lax.reshape(a, (*a.shape[:-2], n * n))
    entries = [lax.index_in_dim(flat, k, flat.ndim - 1, keepdims=False) for k in range(n * n)]
    if n < 3:
        return entries[0] if n == 1 else entries[0] * entries[3] - entries[1] * entries[2]
    p, q, r, s, t, u, v, w, x = entries
    return p * (t * x - u * w) - q * (s * x - u * v) + r * (s * w - t * v)


def det(a: ArrayLike) -> Array:
    """The determinant of a square matrix. It can be differentiated even where it is zero."""
    return _det(square_matrix("det", a))
