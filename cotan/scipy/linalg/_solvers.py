"""Linear systems with SciPy's arguments."""

import functools
from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import warn
from cotan._core.typing import ArrayLike
from cotan.lax.linalg import _lu
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    as_row,
    conj,
    diagonal,
    iota,
    offsets,
    stretch,
    transposed,
    where,
)
from cotan.numpy._promotion import as_array, promote_dtypes_inexact
from cotan.numpy.linalg._inverses import solve_broadcasting
from cotan.scipy._arguments import check_option


def _solve_with(name: str, solver: Callable[[Array, Array], Array], a: ArrayLike, b: ArrayLike) -> Array:
    a, b = promote_dtypes_inexact(a, b, name=name)
    many_vectors = b.ndim > 1 and a.ndim == b.ndim + 1 and a.shape[-1] == b.shape[-1]
    if many_vectors:
        warn(
            f"{name}: batched 1D solves with b.ndim > 1 are deprecated, since b could be a matrix. "
            "Pass b[..., None] and drop the result's last axis.",
            FutureWarning,
        )
    return solve_broadcasting(name, solver, a, b, b.ndim == 1 or many_vectors)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """Solve `a @ x = b` from one triangle of `a`. `trans` 1 or `"T"` transposes `a`; 2 or `"C"` conjugates it too."""
    check_option("trans", trans, 0, 1, 2, "N", "T", "C")
    solver = functools.partial(
        lax.linalg.triangular_solve,
        left_side=True,
        lower=lower,
        transpose_a=trans not in (0, "N"),
        conjugate_a=trans in (2, "C"),
        unit_diagonal=unit_diagonal,
    )
    return _solve_with("solve_triangular", solver, a, b)


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """Solve `a @ x = b`, given what `cho_factor(a)` returns."""
    factor, lower = c_and_lower

    def solver(c: Array, x: Array) -> Array:
        for flipped in (not lower, lower):
            x = lax.linalg.triangular_solve(c, x, left_side=True, lower=lower, transpose_a=flipped, conjugate_a=flipped)
        return x

    return _solve_with("cho_solve", solver, factor, b)


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve `a @ x = b`, given what `lu_factor(a)` returns. `trans` 1 transposes `a`, and 2 conjugates it too."""
    check_option("trans", trans, 0, 1, 2)
    factors, pivots = lu_and_piv

    def solver(factors: Array, x: Array) -> Array:
        order = lax.linalg.lu_pivots_to_permutation(as_array("lu_solve", pivots), factors.shape[-1])
        order = lax.reshape(order, factors.shape[-1:]) if factors.ndim == 2 else stretch(order, factors.shape[:-1])
        return _lu.lu_solve(conj(factors) if trans == 2 else factors, order, x, trans != 0)

    return _solve_with("lu_solve", solver, factors, b)


def _solve_structured(a: Array, b: Array, lower: bool, assume_a: str) -> Array:
    """Factor one triangle of `a`, but differentiate as for a whole matrix."""
    fixed = lax.stop_gradient(a)
    mirror = transposed(fixed) if assume_a == "sym" else adjoint(fixed)
    if assume_a == "pos":
        # Moving the diagonal of a Cholesky factor to its adjoint gives LU factors.
        factor = lax.linalg.cholesky(fixed if lower else mirror, symmetrize_input=False)
        roots = diagonal(factor)
        factors = where(offsets(a.shape) < 0, factor / as_row(roots), as_column(roots) * adjoint(factor))
        order = iota(roots.shape, -1)
    else:
        factors, _, order = lax.linalg.lu(
            where(offsets(a.shape) <= 0 if lower else offsets(a.shape) >= 0, fixed, mirror)
        )
    return _lu.factored_solve_p.bind(a, factors, order, b, transpose=False)


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Array:
    """Solve `a @ x = b`. If `a` is said to be `"sym"`, `"her"` or `"pos"` (definite), only one triangle is read."""
    check_option("assume_a", assume_a, "gen", "sym", "her", "pos")
    if assume_a == "gen":
        return jnp.linalg.solve(a, b)
    return _solve_with("solve", functools.partial(_solve_structured, lower=lower, assume_a=assume_a), a, b)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse of a square matrix."""
    return jnp.linalg.inv(a)


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant of a square matrix."""
    return jnp.linalg.det(a)
