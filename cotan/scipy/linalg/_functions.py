"""Functions of matrices, and Sylvester's equation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan._transforms.autodiff import jvp
from cotan.lax._traced_once import traced_once
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    as_row,
    cast,
    diagonal,
    eye,
    iota,
    matmul,
    nan_of,
    on_diagonal,
    transposed,
    triu,
    where,
)
from cotan.numpy._promotion import promote_dtypes_inexact
from cotan.numpy.linalg._inverses import square_matrix
from cotan.scipy._arguments import check_option
from cotan.scipy.linalg._factorisations import rsf2csf, same_batch, schur


def _pade(a: Array, degree: int, upper_triangular: bool) -> Array:
    """The diagonal Padé approximant to the exponential, of degree 7 or 13."""
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [eye(a.shape, a.dtype), matmul(a, a)]
    powers.append(matmul(powers[1], powers[1]))
    powers.append(matmul(powers[1], powers[2]))

    def in_squares(coefficients: list[float]) -> Array:
        low = [c * x for c, x in zip(coefficients, powers)]
        high = [c * x for c, x in zip(coefficients[4:], powers[1:])]
        total = sum(low[1:], low[0])
        return total + matmul(powers[3], sum(high[1:], high[0])) if high else total

    even, odd = in_squares(weights[::2]), matmul(a, in_squares(weights[1::2]))
    if upper_triangular:
        return lax.linalg.triangular_solve(even - odd, even + odd, left_side=True)
    return jnp.linalg.solve(even - odd, even + odd)


@functools.partial(traced_once, compile_from=0)
def _expm(a: Array, *, upper_triangular: bool, max_squarings: int) -> Array:
    # The degree, and the norm up to which it is exact to rounding, are from Higham (2005).
    degree, reach = (13, 5.371920351148152) if dtypes.finfo(a.dtype).bits == 64 else (7, 3.925724783138660)
    needed = jnp.log2(jnp.linalg.matrix_norm(lax.stop_gradient(a), ord=1, keepdims=True) / reach)
    within = needed < max_squarings + 1
    squarings = where(within, jnp.maximum(jnp.ceil(needed), 0), 0)
    shrink = jnp.ldexp(jnp.ones_like(needed), -cast(squarings, np.int32))
    result = _pade(a * cast(shrink, a.dtype), degree, upper_triangular)
    most = jnp.max(squarings)

    def square(count: Any, x: Array) -> Array:
        # A matrix that is finished must not overflow, which would spoil its gradient.
        active = where(squarings > count, x, 0)
        return where(squarings > count, matmul(active, active), x)

    def maybe_square(count: Array, x: Array) -> Array:
        return lax.cond(count < most, square, lambda _, x: x, count, x)

    result = lax.fori_loop(0, max_squarings + 1, lambda k, x: maybe_square(cast(k, most.dtype), x), result)
    return where(within, result, nan_of(a))


def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """The matrix exponential, by scaling and squaring. NaN if the norm is beyond about `2 ** (max_squarings + 3)`."""
    A = square_matrix("expm", A)
    return _expm(A, upper_triangular=bool(upper_triangular), max_squarings=max_squarings) if A.size else A


def expm_frechet(A: ArrayLike, E: ArrayLike, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """`expm(A)`, unless `compute_expm` is false, and its derivative in the direction `E`."""
    A, E = square_matrix("expm_frechet", A), square_matrix("expm_frechet", E)
    if A.shape[-1] != E.shape[-1]:
        raise ValueError(
            with_user_line(f"expm_frechet needs matrices of one size, got shapes {A.shape} and {E.shape}.")
        )
    A, E = same_batch(*promote_dtypes_inexact(A, E))
    value, derivative = jvp(expm, (A,), (E,))
    return (value, derivative) if compute_expm else derivative


def _column(x: Array, j: Array) -> Array:
    return lax.dynamic_slice_in_dim(x, j, 1, x.ndim - 1)


def _by_columns(step: Callable[[Array, Array], Array], start: Array) -> Array:
    """Replace each column `j` in turn by `step(matrix, j)`."""

    def fill(j: Array, x: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, step(x, j), j, x.ndim - 1)

    return lax.fori_loop(0, start.shape[-1], fill, start) if start.size else start


def _solve_above(t: Array, pivots: Array, b: Array, j: Array) -> Array:
    """Solve the first `j` rows of a triangular system that has `pivots` as its diagonal. Zero pivots count as one."""
    above = iota(b.shape, -2) < cast(j, np.int32)
    system = where(on_diagonal(t.shape), where(above & (pivots != 0), pivots, 1), t)
    return lax.linalg.triangular_solve(system, where(above, b, 0), left_side=True)


def sqrtm(A: ArrayLike, blocksize: int = 1) -> Array:
    """The principal square root, which is always complex here. It is not finite if there is none."""
    t, z = schur(square_matrix("sqrtm", A), "complex")
    roots = as_column(lax.sqrt(diagonal(t)))

    def step(u: Array, j: Array) -> Array:
        pivots = roots + _column(transposed(roots), j)
        above = _solve_above(u, pivots, _column(t, j), j)
        return where((pivots == 0) & (above != 0), np.inf, above) + _column(u, j)

    return matmul(matmul(z, _by_columns(step, where(on_diagonal(t.shape), roots, 0))), adjoint(z))


def funm(A: ArrayLike, func: Callable[[Array], Array], disp: bool = True) -> Any:
    """`func` of a matrix, by Parlett's recurrence, for distinct eigenvalues. `disp=False` adds an error estimate."""
    A = square_matrix("funm", A)
    if A.ndim != 2:
        raise ValueError(with_user_line(f"funm takes one matrix, got shape {A.shape}. Use vmap for several."))
    t, z = rsf2csf(*schur(A))
    eigenvalues = diagonal(t)
    values = as_column(cast(jnp.asarray(func(eigenvalues)), t.dtype))
    gaps = as_column(eigenvalues) - as_row(eigenvalues)

    def step(f: Array, j: Array) -> Array:
        coupling = _column(triu(t, 1), j)
        known = matmul(f, coupling) - coupling * _column(transposed(values), j)
        return _solve_above(t, _column(gaps, j), known, j) + _column(f, j)

    result = matmul(matmul(z, _by_columns(step, where(on_diagonal(t.shape), values, 0))), adjoint(z))
    if disp:
        return result
    eps = float(dtypes.finfo(t.dtype).eps)
    closest = jnp.min(lax.abs(where(on_diagonal(t.shape), t[0, 0], gaps)))
    error = jnp.clip(eps / where(closest == 0, eps, closest) * jnp.linalg.norm(triu(t, 1), 1), eps, 1)
    return result, where(jnp.isinf(result).any(), np.inf, error)


def solve_sylvester(A: ArrayLike, B: ArrayLike, C: ArrayLike, *, method: str = "schur", tol: float = 1e-8) -> Array:
    """The `X` with `A @ X + X @ B == C`. NaN if eigenvalues of `A` and `-B` come within `tol` of each other.

    The `"eigen"` method is quicker than `"schur"`, but loses accuracy if the eigenvectors are nearly dependent.
    """
    check_option("method", method, "schur", "eigen")
    A, B, C = promote_dtypes_inexact(square_matrix("solve_sylvester", A), square_matrix("solve_sylvester", B), C)
    if C.shape[-2:] != (A.shape[-1], B.shape[-1]):
        raise ValueError(
            with_user_line(f"solve_sylvester needs C of shape [..., {A.shape[-1]}, {B.shape[-1]}], got {C.shape}.")
        )
    A, B, C = same_batch(A, B, C)
    if method == "eigen":
        (left, u), (right, v) = jnp.linalg.eig(A), jnp.linalg.eig(B)
        sums = as_column(left) + as_row(right)
        x = matmul(matmul(u, jnp.linalg.solve(u, matmul(cast(C, u.dtype), v)) / sums), jnp.linalg.inv(v))
    else:
        (r, u), (s, v) = schur(A, "complex"), schur(B, "complex")
        sums, coupling = as_column(diagonal(r)) + as_row(diagonal(s)), triu(s, 1)

        def step(y: Array, j: Array) -> Array:
            shifted = where(on_diagonal(r.shape), _column(sums, j), r)
            return lax.linalg.triangular_solve(shifted, _column(y, j) - matmul(y, _column(coupling, j)), left_side=True)

        x = matmul(matmul(u, _by_columns(step, matmul(matmul(adjoint(u), cast(C, u.dtype)), v))), adjoint(v))
    x = x if C.aval.kind == "c" else x.real
    return where(jnp.any(lax.abs(sums) < tol, (-2, -1), keepdims=True), nan_of(x), x)
