"""The LU factorisation with row pivoting, and the solution of general systems by it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import Array, scalar_like, to_array
from cotan._core.avals import ShapedArray
from cotan._core.sizes import as_size, min_dim
from cotan._core.typing import ArrayLike
from cotan.interpreters import ad
from cotan.lax.linalg._base import MatrixPrimitive, Results, batch_as_columns, batch_in_front, is_small, square_size
from cotan.lax.linalg._lapack import INT, Output, Updated, lapack, wrapper
from cotan.lax.linalg._matrix import (
    as_column,
    as_row,
    cast,
    eye,
    iota,
    is_complex,
    join,
    matmul,
    on_diagonal,
    part,
    real,
    resized,
    transposed,
    tril,
    triu,
    where,
)
from cotan.lax.linalg._triangular import triangular_solve


def _swapped(pivots: np.ndarray, size: int) -> np.ndarray:
    order = list(range(size))
    for row, other in enumerate(pivots.tolist()):
        if 0 <= other < size:
            order[row], order[other] = order[other], order[row]
    return np.array(order, INT)


def _chosen_row(chosen: Array, rows: Array) -> Array:
    """The row at which a mask is set, found without a dynamic index."""
    return lax.expand_dims(lax.reduce_sum(where(chosen, rows, 0), (0,)), (0,))


class PivotsToPermutation(MatrixPrimitive):
    """Applies row swaps to `arange(permutation_size)`. A pivot that is out of range swaps nothing."""

    ranks = (1,)
    indices = (0,)

    def results(self, pivots: ShapedArray, *, permutation_size: int) -> Results:
        if permutation_size < pivots.size:
            raise ValueError(f"A permutation of size {permutation_size} is too short for {pivots.size} pivots.")
        return [((permutation_size,), INT)]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [iota(avals[0].shape, -1)]

    def direct(self, pivots: np.ndarray, *, permutation_size: int) -> list[np.ndarray]:
        return [_swapped(pivots, permutation_size)]

    def _in_range(self, pivots: Array, size: int) -> Array:
        pivots = cast(pivots, INT)
        return where(lax.bitwise_and(pivots >= 0, pivots < size), pivots, iota(pivots.shape, 0))

    def single(self, pivots: Array, *, permutation_size: int) -> list[Array]:
        def swap(order: Array, rows: tuple[Array, Array]) -> tuple[Array, None]:
            values = [lax.dynamic_slice(order, (row,), (1,), allow_negative_indices=False) for row in rows]
            for row, value in zip(rows, reversed(values)):
                order = lax.dynamic_update_slice(order, value, (row,), allow_negative_indices=False)
            return order, None

        swaps = iota(pivots.shape, 0), self._in_range(pivots, permutation_size)
        return [lax.scan(swap, iota((permutation_size,), 0), swaps)[0]]

    def inline(self, pivots: Array, *, permutation_size: int) -> list[Array]:
        # Follow each position back through the swaps, to the row that it started as.
        pivots = self._in_range(pivots, permutation_size)
        order = iota((permutation_size, *pivots.shape[1:]), 0)
        for k in reversed(range(pivots.shape[0])):
            other = part(pivots, 0, k, k + 1)
            order = where(order == k, other, where(lax.eq(order, other), k, order))
        return [order]


class Lu(MatrixPrimitive):
    multiple_results = True

    def results(self, a: ShapedArray) -> Results:
        return [(a.shape, a.dtype), ((min_dim(*a.shape),), INT), (a.shape[:1], INT)]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [*super().when_empty(avals[:2]), iota(avals[2].shape, -1)]

    def direct(self, a: np.ndarray) -> list[np.ndarray]:
        factors, pivots, _ = wrapper("getrf", a.dtype)(a)
        return [factors, pivots, _swapped(pivots, len(a))]

    def single(self, a: Array) -> list[Array]:
        m, n = a.shape
        factors, pivots, _ = lapack("getrf", a.dtype, m, n, Updated(transposed(a)), m, Output((min(m, n),), INT))
        pivots = lax.sub(pivots, np.int32(1))
        return [transposed(factors), pivots, lu_pivots_to_permutation(pivots, m)]

    def inline(self, a: Array) -> list[Array]:
        m, n, *lanes = a.shape
        # Each row carries its first position in an extra column, so that one select moves both.
        rest = join([cast(iota((m, 1, *lanes), 0), a.dtype), a], 1)
        done, pivots = [], []
        for k in range(min(m - 1, n)):
            column = part(rest, 1, k + 1, k + 2)
            size = lax.add(lax.abs(lax.real(column)), lax.abs(lax.imag(column))) if is_complex(a) else lax.abs(column)
            rows = lax.add(iota(size.shape, 0), np.int32(k))
            smaller = lax.lt(size, lax.expand_dims(lax.reduce_max(size, (0,)), (0,)))
            pivots.append(lax.reduce_min(where(smaller, m, rows), (0,)))
            chosen = lax.eq(rows, lax.expand_dims(pivots[-1], (0,)))
            top = _chosen_row(chosen, rest)
            rest = where(part(chosen, 0, 1), part(rest, 0, 0, 1), part(rest, 0, 1))
            pivot = part(top, 1, k + 1, k + 2)
            factors = lax.div(part(rest, 1, k + 1, k + 2), where(lax.eq(pivot, scalar_like(pivot, 0)), 1, pivot))
            trailing = lax.sub(part(rest, 1, k + 2), lax.mul(factors, part(top, 1, k + 2)))
            rest = join([part(rest, 1, 0, k + 1), factors, trailing], 1)
            done.append(top)
        if m <= n:
            pivots.append(lax.full((1, *lanes), m - 1, INT))
        table = join([*done, rest], 0)
        return [part(table, 1, 1), join(pivots, 0), cast(real(lax.index_in_dim(table, 0, 1, keepdims=False)), INT)]

    def derivative(self, a: Array, da: Any) -> tuple[list[Array], list[Any]]:
        # With L and U made square, inv(L) P dA inv(U) is inv(L) dL below the diagonal and dU inv(U) on and above it.
        factors, pivots, permutation = self.bind(a)
        m, n = a.shape[-2:]
        lower = where(on_diagonal((m, m)), 1, resized(tril(factors), m, m))
        upper = resized(triu(factors), n, n)
        if m < n:
            upper = where(iota((n, n), 0) >= m, eye((n, n), a.dtype), upper)
        change = triangular_solve(lower, permute_rows(to_array(da), permutation), left_side=True, lower=True)
        change = triangular_solve(upper, change)
        tangent = lax.add(matmul(lower, tril(change, -1)), matmul(triu(change), upper))
        return [factors, pivots, permutation], [tangent, *map(ad.Zero.from_primal_value, (pivots, permutation))]


def permute_rows(b: Array, permutation: Array, inverse: bool = False) -> Array:
    """`b[permutation]` for each matrix of a batch, or the rows put back where they came from."""
    *batch, n, columns = b.shape
    axis, leading = len(batch), tuple(range(len(batch)))
    if not b.size:
        return b
    if is_small(n, ()):
        positions = iota((*batch, n, n), axis + 1 if inverse else axis)
        chosen = lax.eq(positions, as_column(permutation) if inverse else as_row(permutation))
        return lax.reduce_sum(where(as_column(chosen), lax.expand_dims(b, (axis + 1,)), 0), (axis,))
    if inverse:
        scattered = lax.ScatterDimensionNumbers((), (axis,), (axis,), leading, leading)
        rows = iota(permutation.shape, axis)
        permutation = lax.scatter(rows, as_column(permutation), rows, scattered, mode="clip")
    gathered = lax.GatherDimensionNumbers((axis + 1,), (axis,), (axis,), leading, leading)
    return lax.gather(b, as_column(permutation), gathered, (*[1] * axis, 1, columns), mode="clip")


def lu_solve(factors: Array, permutation: Array, b: Array, transpose: bool = False) -> Array:
    """Solve `a @ x = b`, or `a.T @ x = b`, from the factors of `a`. Derivatives pass through the factors."""
    options = {"left_side": True, "transpose_a": transpose}
    if transpose:
        b = triangular_solve(
            factors, triangular_solve(factors, b, **options), lower=True, unit_diagonal=True, **options
        )
        return permute_rows(b, permutation, inverse=True)
    b = triangular_solve(factors, permute_rows(b, permutation), lower=True, unit_diagonal=True, **options)
    return triangular_solve(factors, b, **options)


class FactoredSolve(MatrixPrimitive):
    """`lu_solve` that is also given the matrix, and differentiates by it: a derivative is then one more solve."""

    ranks = (2, 2, 1, 2)
    indices = (2,)
    composed = True

    def results(
        self, a: ShapedArray, factors: ShapedArray, order: ShapedArray, b: ShapedArray, **params: Any
    ) -> Results:
        n = square_size("solve", a.shape)
        if (factors.shape, order.shape, b.shape[0]) != (a.shape, (n,), n):
            raise ValueError(
                f"solve needs a right-hand side with {n} rows for shape {a.shape}, but got shape {b.shape}."
            )
        return [(b.shape, b.dtype)]

    def direct(self, a: Any, factors: np.ndarray, order: np.ndarray, b: np.ndarray, *, transpose: bool) -> list[Any]:
        trsm = wrapper("trsm", b.dtype, "blas")
        if not transpose:
            return [trsm(1, factors.T, trsm(1, factors.T, b[order].T, 1, 0, 0, 1), 1, 1, 0, 0).T]
        x = np.empty_like(b)
        x[order] = trsm(1, factors.T, trsm(1, factors.T, b.T, 1, 1, 1, 0), 1, 0, 1, 1).T
        return [x]

    def single(self, a: Array, factors: Array, order: Array, b: Array, *, transpose: bool) -> list[Array]:
        return [lu_solve(factors, order, b, transpose)]

    def derivative(self, *args: Any, **params: Any) -> tuple[Array, Any]:
        *system, b, da, _, _, db = args
        x = self.bind(*system, b, **params)
        if type(da) is not ad.Zero:
            da = to_array(da)
            db = ad.add_tangents(db, lax.neg(matmul(transposed(da) if params["transpose"] else da, x)))
        return x, db if type(db) is ad.Zero else self.bind(*system, db, **params)

    def transpose(self, cotangent: Any, *args: Any, transpose: bool) -> list[Any]:
        zero = type(cotangent) is ad.Zero
        return [None, None, None, None if zero else self.bind(*args[:3], cotangent, transpose=not transpose)]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if any(dim is not None for dim in dims[:3]):
            return batch_in_front(self, args, dims, **params)
        return batch_as_columns(lambda b: self.bind(*args[:3], b, **params), args[3], dims[3])


lu_p = Lu("lu")
lu_pivots_to_permutation_p = PivotsToPermutation("lu_pivots_to_permutation")
factored_solve_p = FactoredSolve("factored_solve")


def lu(x: ArrayLike) -> tuple[Array, Array, Array]:
    """`l` (without its unit diagonal) and `u` in one matrix, the row swaps, and the `p` with `x[p] == l @ u`."""
    return lu_p.bind(x)


def lu_pivots_to_permutation(pivots: ArrayLike, permutation_size: int) -> Array:
    """The order that rows have after row `i` is swapped with row `pivots[i]`, for each `i` in turn."""
    return lu_pivots_to_permutation_p.bind(pivots, permutation_size=as_size(permutation_size))


def solve(a: Array, b: Array) -> Array:
    """Solve `a @ x = b` for matrices with equal batch axes."""
    factors, _, permutation = lu_p.bind(lax.stop_gradient(a))
    return factored_solve_p.bind(a, factors, permutation, b, transpose=False)
