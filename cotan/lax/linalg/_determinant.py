"""Determinants, from the LU factorisation or, for up to three rows, a formula."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, to_array
from cotan._core.avals import ShapedArray
from cotan.interpreters import ad
from cotan.lax._custom_derivatives import custom_jvp
from cotan.lax.linalg import _lu
from cotan.lax.linalg._base import MatrixPrimitive, Results, square_size
from cotan.lax.linalg._lapack import wrapper
from cotan.lax.linalg._matrix import (
    as_column,
    as_row,
    cast,
    diagonal,
    eye,
    iota,
    is_complex,
    matmul,
    on_diagonal,
    real,
    transposed,
    tril,
    where,
)


def _trace_of_product(a: Array, b: Array) -> Array:
    return lax.reduce_sum(transposed(a) * b, (a.ndim - 2, a.ndim - 1))


def _parity(flags: Array, dtype: Any) -> Array:
    """-1 for an odd number of flags along the last axis, and 1 for an even one."""
    return cast(1 - 2 * cast(lax.reduce_xor(flags, (flags.ndim - 1,)), np.int32), dtype)


def _swap_sign(pivots: Array, dtype: Any) -> Array:
    return _parity(lax.ne(pivots, iota(pivots.shape, -1)), dtype)


def signed_log(entries: Array, sign: Array) -> tuple[Array, Array]:
    """The sign and the log of the size of `sign` times the product of the entries."""
    last = (entries.ndim - 1,)
    singular = lax.reduce_or(entries == 0, last)
    sign = sign * lax.reduce_prod(lax.sign(entries), last)
    return where(singular, 0, sign), where(singular, -np.inf, lax.reduce_sum(lax.log(lax.abs(entries)), last))


def _product(entries: Array) -> Array:
    """A product along the last axis, by logarithms if a partial product leaves the range of floats."""
    last = (entries.ndim - 1,)
    plain = lax.reduce_prod(entries, last)
    logs = lax.log(lax.abs(entries))
    # No partial product is further from one than this, whatever the order of multiplication.
    in_range = lax.reduce_sum(lax.abs(logs), last) < -math.log(dtypes.finfo(entries.dtype).tiny)
    sign, log = signed_log(entries, scalar_like(entries, 1))
    return where(in_range, plain, sign * cast(lax.exp(log), entries.dtype))


@custom_jvp
def _known_det(a: Array, inverse: Array, determinant: Array) -> Array:
    """The determinant that has been found for `a`, with its derivative."""
    return determinant


@_known_det.defjvp
def _known_det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    determinant = _known_det(*primals)
    return determinant, determinant * _trace_of_product(primals[1], tangents[0])


def _adjugate(a: Array) -> Array:
    """`det(a) * inv(a)`, which has a limit where `a` is singular.

    A zero pivot is filled by adding `u v^T` to the matrix. The adjugate is affine in such a change, so the sum's
    determinant and inverse give it exactly.
    """
    factors, pivots, order = _lu.lu(lax.stop_gradient(a))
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


def _by_cofactors(entries: Sequence[Any]) -> Any:
    """The determinant of up to three rows, from their entries in order."""
    if len(entries) < 9:
        return entries[0] if len(entries) == 1 else entries[0] * entries[3] - entries[1] * entries[2]
    p, q, r, s, t, u, v, w, x = entries
    return p * (t * x - u * w) - q * (s * x - u * v) + r * (s * w - t * v)


def _signed_pivots(a: np.ndarray) -> np.ndarray:
    """Numbers whose product is the determinant."""
    factors, pivots, _ = wrapper("getrf", a.dtype)(a)
    return np.where(pivots == np.arange(len(a)), factors.diagonal(), -factors.diagonal())


class Det(MatrixPrimitive):
    composed = True

    def results(self, a: ShapedArray) -> Results:
        square_size(self.name, a.shape)
        return [((), a.dtype)]

    def direct(self, a: np.ndarray) -> list[Any] | None:
        if len(a) <= 3:
            return [_by_cofactors(list(a.flat))]
        partial = _signed_pivots(a).cumprod()
        size = np.abs(partial)
        return [partial[-1]] if np.finfo(a.dtype).tiny < size.min() and size.max() < np.inf else None

    def single(self, a: Array) -> list[Array]:
        *batch, n, _ = a.shape
        if not 1 <= n <= 3:
            factors, pivots, _ = _lu.lu(a)
            return [_swap_sign(pivots, a.dtype) * _product(diagonal(factors))]
        flat = lax.reshape(a, (*batch, n * n))
        return [_by_cofactors([lax.index_in_dim(flat, k, len(batch), keepdims=False) for k in range(n * n)])]

    def derivative(self, a: Array, da: Any) -> tuple[Array, Any]:
        if a.shape[-1] <= 3:
            return self._expanded_jvp((a,), (da,))
        return self.bind(a), _trace_of_product(_adjugate(a), to_array(da))


class Slogdet(MatrixPrimitive):
    multiple_results = True
    composed = True

    def results(self, a: ShapedArray) -> Results:
        square_size(self.name, a.shape)
        return [((), a.dtype), ((), dtypes.to_real(a.dtype))]

    def direct(self, a: np.ndarray) -> list[Any] | None:
        entries = _signed_pivots(a)
        return [np.sign(entries).prod(), np.log(np.abs(entries)).sum()] if entries.all() else None

    def single(self, a: Array) -> list[Array]:
        factors, pivots, _ = _lu.lu(a)
        return list(signed_log(diagonal(factors), _swap_sign(pivots, a.dtype)))

    def derivative(self, a: Array, da: Any) -> tuple[list[Array], list[Any]]:
        sign, log = self.bind(a)
        change = _trace_of_product(_lu.solve(a, eye(a.shape, a.dtype)), to_array(da))
        turn = sign * (change - cast(real(change), a.dtype)) if is_complex(a) else ad.Zero.from_primal_value(sign)
        return [sign, log], [turn, real(change)]


det_p = Det("det")
slogdet_p = Slogdet("slogdet")
