"""Linear systems and eigenvalues of large sparse matrices."""

import contextlib
import functools
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.trace import Tracer, eval_trace, set_current_trace
from cotan._core.typing import ArrayLike
from cotan.experimental.sparse import _banded, _primitives
from cotan.experimental.sparse._base import refuse
from cotan.experimental.sparse._entries import masked
from cotan.lax.linalg._lapack import INT, check_size

__all__ = ["lobpcg_standard", "spsolve"]


def spsolve(
    data: ArrayLike, indices: ArrayLike, indptr: ArrayLike, b: ArrayLike, tol: float = 1e-6, reorder: int = 1
) -> Array:
    """Solve `A x = b` for a square CSR matrix, by banded LU with pivoting. A singular matrix gives NaN.

    Unless `reorder` is 0 the unknowns are renumbered to narrow the band. `tol` is not used.
    """
    values, places, pointers, rhs = map(jnp.asarray, (data, indices, indptr, b))
    if values.dtype != rhs.dtype or rhs.dtype.name not in ("float32", "float64", "complex64", "complex128"):
        refuse(ValueError, f"spsolve needs data and b of one float or complex dtype, got {values.dtype}, {rhs.dtype}.")
    if rhs.ndim != 1 or reorder not in range(4):
        refuse(ValueError, f"spsolve needs a vector b and reorder from 0 to 3, got shape {rhs.shape} and {reorder}.")
    n = rhs.size
    _primitives.check_compressed(values, places, pointers, (n, n))
    if not n:
        return rhs
    # A constant pattern is analysed now, so that the program holds a band of just the right width.
    constant = not isinstance(places, Tracer) and not isinstance(pointers, Tracer)
    with set_current_trace(eval_trace) if constant else contextlib.nullcontext():
        entries = _primitives.decompress(None, places, pointers, (n, n))
        rows, cols = (masked(x, entries.valid).astype(INT) for x in entries.columns)
        numbers, needed = _banded.renumbering(rows, cols, n, bool(reorder))
        moved = numbers[rows], numbers[cols]
        widths = (int(needed),) if constant else _banded.possible_widths(n)
    check_size("spsolve", n * (3 * widths[-1] + 1))
    values = masked(values, entries.valid)

    def solve(positions: Any, _: Any, y: Array) -> Array:
        y = jnp.zeros(n, y.dtype).at[numbers].set(y)
        return _banded.band_solve_p.bind(values, *positions, y, needed, widths=widths)[numbers]

    def multiply(x: Array) -> Array:
        return jnp.zeros(n, x.dtype).at[rows].add(values * x[cols])

    return lax.custom_linear_solve(
        multiply, rhs, functools.partial(solve, moved), functools.partial(solve, moved[::-1])
    )


def lobpcg_standard(A: Any, X: ArrayLike, m: int = 100, tol: Any = None) -> tuple[Array, Array, Array]:
    """The `k` largest eigenvalues of a Hermitian matrix, their vectors, and the number of steps (Knyazev, 2001).

    `A` is a matrix, or a function that multiplies by it. `X` holds `k` independent starting columns, with `5 * k < n`.
    It stops after `m` steps, or when each residual is below `10 * n * tol * (|value| + |A v|)`.
    """
    start = jnp.asarray(X)
    if start.ndim != 2 or not 0 < 5 * start.shape[1] < start.shape[0]:
        refuse(ValueError, f"lobpcg_standard needs X of shape (n, k) with 0 < 5 * k < n, got {start.shape}.")
    n, k = start.shape
    if not callable(A) and A.shape != (n, n):
        refuse(ValueError, f"lobpcg_standard needs A of shape {(n, n)} to match X, got {A.shape}.")
    bound = 10 * n * (jnp.finfo(start.dtype).eps if tol is None else tol)

    def best_within(span: Array) -> tuple[Array, Array, Array, Array]:
        # Householder's basis stays orthonormal even when the span loses rank, as it does on convergence.
        basis = jnp.linalg.qr(span)[0]
        image = A(basis) if callable(A) else A @ basis
        if (image.shape, image.dtype) != (basis.shape, basis.dtype):
            refuse(ValueError, f"A must keep the shape and dtype of X, but took {basis.aval} to {image.aval}.")
        values, mix = jnp.linalg.eigh(basis.conj().T @ image)
        mix = mix[:, ::-1][:, :k]
        return values[::-1][:k], basis @ mix, image @ mix, basis[:, k:] @ mix[k:]

    def unfinished(search: Any) -> Array:
        steps, (values, vectors, images, _) = search
        residuals = jnp.linalg.norm(images - vectors * values, axis=0)
        return (steps < m) & (residuals > bound * (jnp.abs(values) + jnp.linalg.norm(images, axis=0))).any()

    def step(search: Any) -> Any:
        steps, (values, vectors, images, directions) = search
        return steps + 1, best_within(jnp.concatenate([vectors, images - vectors * values, directions], 1))

    steps, (values, vectors, _, _) = lax.while_loop(unfinished, step, (0, best_within(start)))
    return values, vectors, steps
