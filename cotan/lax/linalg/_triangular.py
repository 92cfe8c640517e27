"""Solving triangular systems."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import Array, scalar, to_array
from cotan._core.avals import ShapedArray
from cotan._core.typing import ArrayLike
from cotan.interpreters import ad
from cotan.lax.linalg._base import (
    MatrixPrimitive,
    Results,
    batch_as_columns,
    batch_in_front,
    square_size,
)
from cotan.lax.linalg._lapack import Updated, blas, wrapper
from cotan.lax.linalg._matrix import conj, join, matmul, part, transposed, tril, triu


def swap_leading(x: Array) -> Array:
    """Transpose a matrix whose batch axis, if it has one, is last."""
    return lax.transpose(x, (1, 0, *range(2, x.ndim)))


def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """Solve `a @ x = b` a row at a time, taking each solved row out of those that remain."""
    n = a.shape[0]
    solved = []
    for k in range(n) if lower else reversed(range(n)):
        column = part(a, 1, k, k + 1)
        row = part(b, 0, 0, 1) if lower else part(b, 0, k)
        solved.append(row if unit_diagonal else lax.div(row, part(column, 0, k, k + 1)))
        if len(solved) < n:
            b, factors = (part(b, 0, 1), part(column, 0, k + 1)) if lower else (part(b, 0, 0, k), part(column, 0, 0, k))
            b = lax.sub(b, lax.mul(factors, solved[-1]))
    return join(solved if lower else solved[::-1], 0)


class TriangularSolve(MatrixPrimitive):
    """Linear in `b`. Row-major operands go to BLAS as they are, which swaps the side and the triangle."""

    ranks = (2, 2)

    def results(self, a: ShapedArray, b: ShapedArray, *, left_side: bool, **params: Any) -> Results:
        if square_size(self.name, a.shape) != b.shape[0 if left_side else 1]:
            side = "left" if left_side else "right"
            raise ValueError(f"triangular_solve cannot divide shape {b.shape} on the {side} by shape {a.shape}.")
        return [(b.shape, b.dtype)]

    def direct(
        self,
        a: np.ndarray,
        b: np.ndarray,
        *,
        left_side: bool,
        lower: bool,
        transpose_a: bool,
        conjugate_a: bool,
        unit_diagonal: bool,
    ) -> list[np.ndarray]:
        a = a.conj() if conjugate_a else a
        return [wrapper("trsm", a.dtype, "blas")(1, a.T, b.T, left_side, not lower, transpose_a, unit_diagonal).T]

    def single(
        self,
        a: Array,
        b: Array,
        *,
        left_side: bool,
        lower: bool,
        transpose_a: bool,
        conjugate_a: bool,
        unit_diagonal: bool,
    ) -> list[Array]:
        a = conj(a) if conjugate_a else a
        n, (rows, columns) = a.shape[0], b.shape
        triangle, unit = "U" if lower else "L", "U" if unit_diagonal else "N"
        if b.size == n:
            return blas(
                "trsv", a.dtype, triangle, "N" if transpose_a == left_side else "T", unit, n, a, n, Updated(b), 1
            )
        options = "R" if left_side else "L", triangle, "T" if transpose_a else "N", unit
        one = scalar(1, ShapedArray((), a.dtype))
        return blas("trsm", a.dtype, *options, columns, rows, one, a, n, Updated(b), columns)

    def inline(
        self,
        a: Array,
        b: Array,
        *,
        left_side: bool,
        lower: bool,
        transpose_a: bool,
        conjugate_a: bool,
        unit_diagonal: bool,
    ) -> list[Array]:
        a = conj(a) if conjugate_a else a
        if transpose_a == left_side:
            a, lower = swap_leading(a), not lower
        if left_side:
            return [_substitute(a, b, lower, unit_diagonal)]
        return [swap_leading(_substitute(a, swap_leading(b), lower, unit_diagonal))]

    def derivative(self, a: Array, b: Array, da: Any, db: Any, **params: Any) -> tuple[Array, Array]:
        x = self.bind(a, b, **params)
        if type(da) is not ad.Zero:
            skip = int(params["unit_diagonal"])
            da = tril(to_array(da), -skip) if params["lower"] else triu(to_array(da), skip)
            da = transposed(da) if params["transpose_a"] else da
            da = conj(da) if params["conjugate_a"] else da
            db = ad.add_tangents(db, lax.neg(matmul(da, x) if params["left_side"] else matmul(x, da)))
        return x, self.bind(a, db, **params)

    def transpose(self, cotangent: Any, a: Any, b: Any, *, transpose_a: bool, **params: Any) -> list[Any]:
        if type(cotangent) is ad.Zero:
            return [None, None]
        return [None, self.bind(a, cotangent, transpose_a=not transpose_a, **params)]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if dims[0] is not None:
            return batch_in_front(self, args, dims, **params)
        return batch_as_columns(lambda b: self.bind(args[0], b, **params), args[1], dims[1], params["left_side"])


triangular_solve_p = TriangularSolve("triangular_solve")


def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """Solve `x @ a = b`, or `a @ x = b` if `left_side`, reading one triangle of `a`. `b` may be a vector."""
    a, b = to_array(a), to_array(b)
    vector = b.ndim == a.ndim - 1 and b.ndim > 0
    axis = (a.ndim - 1 if left_side else a.ndim - 2,)
    x = triangular_solve_p.bind(
        a,
        lax.expand_dims(b, axis) if vector else b,
        left_side=bool(left_side),
        lower=bool(lower),
        transpose_a=bool(transpose_a),
        conjugate_a=bool(conjugate_a) and a.aval.kind == "c",
        unit_diagonal=bool(unit_diagonal),
    )
    return lax.squeeze(x, axis) if vector else x
