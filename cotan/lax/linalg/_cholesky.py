"""The Cholesky factorisation, its rank-one update, and symmetric products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import Array, scalar_like, to_array
from cotan._core.avals import ShapedArray
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._base import MatrixPrimitive, Results, square_size, succeeded
from cotan.lax.linalg._lapack import Updated, lapack, wrapper
from cotan.lax.linalg._matrix import (
    cast,
    conj,
    diagonal,
    iota,
    join,
    matmul,
    nan_of,
    offsets,
    on_diagonal,
    padded,
    part,
    real,
    symmetrized,
    transposed,
    tril,
    where,
)
from cotan.lax.linalg._triangular import swap_leading, triangular_solve


class Cholesky(MatrixPrimitive):
    """Reads the lower triangle. A matrix that is not positive definite gives a lower triangle of NaN."""

    def results(self, a: ShapedArray) -> Results:
        square_size(self.name, a.shape)
        return [(a.shape, a.dtype)]

    def direct(self, a: np.ndarray) -> list[np.ndarray] | None:
        factor, info = wrapper("potrf", a.dtype)(a.T)
        # Not every LAPACK reports a NaN, but one anywhere reaches the last pivot.
        return [factor.T] if info == 0 and factor[-1, -1].real > 0 else None

    def single(self, a: Array) -> list[Array]:
        n = a.shape[0]
        factor, info = lapack("potrf", a.dtype, "U", n, Updated(a), n)
        last = real(lax.index_in_dim(diagonal(factor), n - 1, keepdims=False))
        return [tril(where(lax.bitwise_and(succeeded(info), lax.gt(last, scalar_like(last, 0))), factor, nan_of(a)))]

    def inline(self, a: Array) -> list[Array]:
        n = a.shape[0]
        columns = []
        for k in range(n):
            first = part(a, 1, 0, 1)
            pivot = real(part(first, 0, 0, 1))
            column = cast(lax.sqrt(pivot), a.dtype)
            if k < n - 1:
                below = lax.div(part(first, 0, 1), column)
                a = lax.sub(part(part(a, 0, 1), 1, 1), lax.mul(below, conj(swap_leading(below))))
                column = join([column, below], 0)
            columns.append(padded(column, 0, k, 0))
        # A pivot that is not positive makes every later one NaN or negative, so the last tells all.
        factor = join(columns, 1)
        above = lax.lt(iota(factor.shape, 0), iota(factor.shape, 1))
        return [where(lax.bitwise_or(lax.gt(pivot, scalar_like(pivot, 0)), above), factor, nan_of(a))]

    def derivative(self, a: Array, da: Any) -> tuple[Array, Array]:
        # With S = inv(L) dA inv(L)^H, dL is L times the lower half of S.
        factor = self.bind(a)
        s = triangular_solve(factor, da, lower=True, transpose_a=True, conjugate_a=True)
        s = triangular_solve(factor, s, lower=True, left_side=True)
        return factor, matmul(factor, where(on_diagonal(s.shape), lax.mul(s, scalar_like(s, 0.5)), tril(s)))


class CholeskyUpdate(MatrixPrimitive):
    """Rotates the vector into each row of the factor in turn."""

    ranks = (2, 1)

    def results(self, r: ShapedArray, w: ShapedArray) -> Results:
        if square_size(self.name, r.shape) != w.shape[0]:
            raise ValueError(
                f"cholesky_update needs a vector as long as the matrix, got shapes {r.shape} and {w.shape}."
            )
        if r.kind != "f":
            raise TypeError(f"cholesky_update takes real matrices only, got dtype {r.dtype}.")
        return [(r.shape, r.dtype)]

    def single(self, r: Array, w: Array) -> list[Array]:
        def rotate(w: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            row, k = step
            x, y = (lax.dynamic_index_in_dim(v, k, keepdims=False) for v in (row, w))
            scale = lax.max(lax.abs(x), lax.abs(y))
            x, y = where(scale == 0, 1, x / where(scale == 0, 1, scale)), y / where(scale == 0, 1, scale)
            length = lax.sqrt(x * x + y * y)
            cos, sin = x / length, y / length
            return cos * w - sin * row, where(iota(w.shape, 0) >= k, cos * row + sin * w, row)

        return [lax.scan(rotate, lax.convert_element_type(w, w.dtype), (r, iota(w.shape, 0)))[1]]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self._expanded_jvp(primals, tangents)


class SymmetricProduct(MatrixPrimitive):
    ranks = (2, 2)
    composed = True

    def results(self, a: ShapedArray, c: ShapedArray, *, alpha: float, beta: float) -> Results:
        if c.shape != (a.shape[0],) * 2:
            raise ValueError(
                f"symmetric_product needs shapes [..., m, n] and [..., m, m], got {a.shape} and {c.shape}."
            )
        return [(c.shape, c.dtype)]

    def single(self, a: Array, c: Array, *, alpha: float, beta: float) -> list[Array]:
        product = lax.mul(matmul(a, transposed(a)), scalar_like(a, alpha))
        return [lax.add(product, lax.mul(c, scalar_like(c, beta))) if beta else product]

    def derivative(self, a: Array, c: Array, da: Any, dc: Any, **params: Any) -> tuple[Any, Any]:
        return self._expanded_jvp((a, c), (da, dc), **params)


cholesky_p = Cholesky("cholesky")
cholesky_update_p = CholeskyUpdate("cholesky_update")
symmetric_product_p = SymmetricProduct("symmetric_product")


def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Array:
    """The lower triangular `l` with `l @ l.conj().T == x`, or NaN if `x` is not positive definite."""
    return cholesky_p.bind(symmetrized(to_array(x)) if symmetrize_input else x)


def cholesky_update(r_matrix: ArrayLike, w_vector: ArrayLike) -> Array:
    """The upper triangular factor of `r.T @ r + outer(w, w)`, in quadratic time."""
    return cholesky_update_p.bind(r_matrix, w_vector)


def symmetric_product(
    a_matrix: ArrayLike, c_matrix: ArrayLike, *, alpha: float = 1.0, beta: float = 0.0, symmetrize_output: bool = False
) -> Array:
    """`alpha * a @ a.T + beta * c`. With `symmetrize_output`, the upper triangle mirrors the lower."""
    out = symmetric_product_p.bind(a_matrix, c_matrix, alpha=alpha, beta=beta)
    return where(offsets(out.shape) > 0, transposed(out), out) if symmetrize_output else out
