"""Tridiagonal matrices: linear systems, by elimination with row pivoting, and eigenvalues."""

from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import ShapedArray
from cotan._core.typing import ArrayLike
from cotan.interpreters import ad
from cotan.lax.linalg._base import (
    MatrixPrimitive,
    Results,
    all_finite,
    batch_as_columns,
    batch_in_front,
    nan_unless,
    succeeded,
)
from cotan.lax.linalg._eigen import inverse_gaps
from cotan.lax.linalg._lapack import INT, Output, Updated, Workspace, check_size, lapack
from cotan.lax.linalg._matrix import as_column, cast, join, matmul, padded, part, transposed, where


def without_tiny_pivots(pivots: Array, above: Array, fill: Array) -> Array:
    """The diagonal of U, with entries that are negligible beside the largest in U raised to that level."""
    limits = dtypes.finfo(pivots.dtype)
    largest = lax.reduce_max(lax.abs(join([pivots, part(above, 0, 0, above.size - 1), fill], 0)), (0,))
    floor = where(largest > 0, largest, 1) * float(limits.eps)
    direction = where(pivots == 0, 1, lax.sign(pivots))
    return where(lax.abs(pivots) < floor, direction * cast(floor, pivots.dtype), pivots)


class TridiagonalSolve(MatrixPrimitive):
    """Linear in `b`. The first entry of `dl` and the last of `du` lie outside the matrix, and are not read."""

    ranks = (1, 1, 1, 2)

    def results(self, dl: ShapedArray, d: ShapedArray, du: ShapedArray, b: ShapedArray, **params: Any) -> Results:
        if not dl.shape == d.shape == du.shape == b.shape[:1]:
            raise TypeError(
                "tridiagonal_solve needs three diagonals of shape [..., m] and a right-hand side of shape [..., m, k], "
                f"got {dl.shape}, {d.shape}, {du.shape} and {b.shape}."
            )
        return [(b.shape, b.dtype)]

    def single(self, dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool) -> list[Array]:
        (n, columns), dtype = b.shape, b.dtype
        bands = Updated(padded(dl, 0, -1, 1)), Updated(d), Updated(du)
        if not perturb_singular:
            *_, x, info = lapack("gtsv", dtype, n, columns, *bands, Updated(transposed(b)), n)
            return nan_unless(succeeded(info), [transposed(x)])
        dl, d, du, fill, pivots, _ = lapack("gttrf", dtype, n, *bands, Output((n,), dtype), Output((n,), INT))
        d = without_tiny_pivots(d, du, fill)
        x, _ = lapack("gttrs", dtype, "N", n, columns, dl, d, du, fill, pivots, Updated(transposed(b)), n)
        return [transposed(x)]

    def derivative(self, *args: Any, **params: Any) -> tuple[Array, Any]:
        bands, b, band_tangents, db = args[:3], args[3], args[4:7], args[7]
        x, n = self.bind(*bands, b, **params), b.shape[-2]
        for shift, tangent in zip((-1, 0, 1), band_tangents):
            if type(tangent) is not ad.Zero and n > abs(shift):
                before, after = max(-shift, 0), max(shift, 0)
                term = as_column(part(to_array(tangent), -1, before, n - after)) * part(x, -2, after, n - before)
                db = ad.add_tangents(db, padded(-term, -2, before, after))
        return x, db if type(db) is ad.Zero else self.bind(*bands, db, **params)

    def transpose(self, cotangent: Any, dl: Any, d: Any, du: Any, b: Any, **params: Any) -> list[Any]:
        if type(cotangent) is ad.Zero:
            return [None] * 4
        below, above = padded(to_array(du), -1, 1, -1), padded(to_array(dl), -1, -1, 1)
        return [None, None, None, self.bind(below, d, above, cotangent, **params)]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if any(dim is not None for dim in dims[:3]):
            return batch_in_front(self, args, dims, **params)
        return batch_as_columns(lambda b: self.bind(*args[:3], b, **params), args[3], dims[3])


class EighTridiagonal(MatrixPrimitive):
    """The eigenvalues, and with `vectors` the eigenvectors, of a real symmetric matrix given by two diagonals."""

    ranks = (1, 1)
    multiple_results = True

    def results(self, d: ShapedArray, e: ShapedArray, *, vectors: bool) -> Results:
        if d.kind != "f" or e.size != max(d.size - 1, 0):
            raise TypeError(f"eigh_tridiagonal needs real diagonals of lengths n and n - 1, got {d} and {e}.")
        check_size(self.name, (d.size**2 + 4 * d.size + 1) * vectors)
        return [(d.shape, d.dtype), *[(d.shape * 2, d.dtype)] * vectors]

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [args[0], *[lax.full(aval.shape, 1, aval.dtype) for aval in avals[1:]]]

    def single(self, d: Array, e: Array, *, vectors: bool) -> list[Array]:
        n, dtype = d.size, d.dtype
        finite = all_finite(join([d, e], 0))
        bands = [Updated(where(finite, band, 0)) for band in (d, e)]
        tail = Output((n, n) if vectors else (1, 1), dtype), n, Workspace(dtype), Workspace(INT)
        w, _, v, info = lapack("stevd", dtype, "V" if vectors else "N", n, *bands, *tail)
        return nan_unless(finite & succeeded(info), [w, transposed(v)] if vectors else [w])

    def derivative(self, d: Array, e: Array, *tangents: Any, vectors: bool) -> tuple[list[Array], list[Any]]:
        w, v = self.bind(d, e, vectors=True)
        dd, de = (as_column(to_array(ad.instantiate_zeros(tangent))) for tangent in tangents)
        moved = dd * v
        if e.shape[-1]:
            moved += padded(de * v[..., 1:, :], -2, 0, 1) + padded(de * v[..., :-1, :], -2, 1, 0)
        dw = lax.reduce_sum(v * moved, (v.ndim - 2,))
        return ([w, v], [dw, matmul(v, inverse_gaps(w) * matmul(transposed(v), moved))]) if vectors else ([w], [dw])


tridiagonal_solve_p = TridiagonalSolve("tridiagonal_solve")
eigh_tridiagonal_p = EighTridiagonal("eigh_tridiagonal")


def tridiagonal_solve(
    dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike, *, perturb_singular: bool = False
) -> Array:
    """Solve `a @ x = b`, where row `i` of `a` holds `dl[i]`, `d[i]` and `du[i]` around its diagonal.

    A singular matrix gives NaN, unless `perturb_singular` lets tiny pivots be enlarged.
    """
    return tridiagonal_solve_p.bind(dl, d, du, b, perturb_singular=bool(perturb_singular))
