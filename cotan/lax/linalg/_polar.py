"""The polar decomposition, by the QR-based dynamically weighted Halley iteration (Nakatsukasa, Bai and Gygi, 2010)."""

import math

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._matrix import adjoint, cast, eye, iota, join, matmul, part, symmetrized, where
from cotan.lax.linalg._qr import qr


def _weights(least: float, eps: float) -> list[tuple[float, float, float]]:
    """The steps that take singular values in [least, 1] to 1, and then Halley's own, which may be repeated.

    A step is `u * p + u inv(I + c u^H u) * q * sqrt(c)`, and is given as `(p, q, sqrt(c))`.
    """
    steps = []
    while True:
        least = 1.0 if least > 1 - 5 * eps else least
        d = (4 * (1 - least**2) / least**4) ** (1 / 3)
        a = math.sqrt(1 + d) + math.sqrt(2 - d + 2 * (2 - least**2) / (least**2 * math.sqrt(1 + d)))
        b = (a - 1) ** 2 / 4
        c = a + b - 1
        steps.append((b / c, (a - b / c) / math.sqrt(c), math.sqrt(c)))
        if least == 1:
            return steps
        least *= (a + b * least**2) / (1 + c * least**2)


def qdwh(
    x: ArrayLike,
    *,
    is_hermitian: bool = False,
    max_iterations: int | None = None,
    eps: float | None = None,
    dynamic_shape: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`(u, h, iterations, converged)`, where `x == u @ h`, `u` is orthonormal and `h` is positive semidefinite.

    `x` has full rank and no more columns than rows. `dynamic_shape` gives the part of it that is not padding.
    """
    x = to_array(x)
    if x.ndim != 2 or x.shape[0] < x.shape[1]:
        raise ValueError(with_user_line(f"qdwh needs a matrix with no more columns than rows, got shape {x.shape}."))
    x = cast(x, dtypes.to_inexact(x.dtype))
    (m, n), dtype = x.shape, x.dtype
    if dynamic_shape is not None:
        x = where((iota(x.shape, 0) < dynamic_shape[0]) & (iota(x.shape, 1) < dynamic_shape[1]), x, 0)
    eps = float(dtypes.finfo(dtype).eps if eps is None else eps)
    if not 0 < eps < 1:
        raise ValueError(with_user_line(f"qdwh needs eps between 0 and 1, got {eps}."))
    weights = np.array(_weights(max(eps, 1e-60), max(eps, 1e-15)), dtype)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, count, _ = state
        keep, mix, root = lax.dynamic_index_in_dim(weights, count, keepdims=False)
        q, _ = qr(join([root * u, eye((n, n), dtype)], 0), full_matrices=False)
        new = keep * u + mix * matmul(part(q, 0, 0, m), adjoint(part(q, 0, m)))
        settled = lax.reduce_sum(lax.abs(new - u) ** 2, (0, 1)) <= (10 * eps) ** (2 / 3)
        return new, count + 1, settled & (count >= len(weights) - 2)

    size = lax.abs(lax.stop_gradient(x))
    norms = [lax.sqrt(lax.reduce_max(lax.reduce_sum(size, (axis,)), (0,))) for axis in (0, 1)]
    bound = cast(norms[0] * norms[1], dtype)  # at least the largest singular value
    limit = 10 if max_iterations is None else max_iterations
    start = x / where(bound == 0, 1, bound), 0, False
    u, count, converged = lax.while_loop(lambda state: (state[1] < limit) & ~state[2], step, start)
    u = 1.5 * u - 0.5 * matmul(u, matmul(adjoint(u), u))  # a Newton-Schulz step restores the last digits
    return u, symmetrized(matmul(adjoint(u), x)), count, converged
