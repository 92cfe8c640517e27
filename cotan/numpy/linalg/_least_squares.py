"""The pseudo-inverse and least squares."""

from collections.abc import Sequence

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import max_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._custom_derivatives import custom_jvp
from cotan.lax.linalg._matrix import (
    adjoint,
    as_column,
    cast,
    matmul,
    symmetrized,
    transposed,
    where,
)
from cotan.numpy._promotion import promote_dtypes_inexact, to_inexact_array
from cotan.numpy.linalg._decompositions import svd


@custom_jvp
def _known_pinv(a: Array, p: Array) -> Array:
    """The pseudo-inverse `p` that has been found for `a`, with its derivative."""
    return p


@_known_pinv.defjvp
def _known_pinv_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    # The derivative at constant rank (Golub and Pereyra, 1973), which needs no gaps between singular values.
    a, da, p = primals[0], tangents[0], _known_pinv(*primals)
    wide = a.shape[-2] < a.shape[-1]
    a, q, da = (transposed(x) if wide else x for x in (a, p, da))
    # For a tall matrix, this order of products forms nothing larger than the matrix.
    outside = adjoint(da) - matmul(matmul(adjoint(da), a), q)
    back = matmul(matmul(adjoint(da), adjoint(q)), q)
    dq = matmul(matmul(q, adjoint(q)), outside) + back - matmul(matmul(q, a), back) - matmul(matmul(q, da), q)
    return p, transposed(dq) if wide else dq


def _divide_rows(x: Array, s: Array, kept: Array) -> Array:
    return x / as_column(cast(where(kept, s, np.inf), x.dtype))


@custom_jvp
def _least_squares(a: Array, b: Array, u: Array, s: Array, vh: Array, kept: Array) -> Array:
    # Applying the factors one at a time is more accurate than multiplying by the pseudo-inverse.
    return matmul(adjoint(vh), _divide_rows(matmul(adjoint(u), b), s, kept))


@_least_squares.defjvp
def _least_squares_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    a, b, u, s, vh, kept = primals
    p = matmul(adjoint(vh), _divide_rows(adjoint(u), s, kept))
    p, dp = _known_pinv_jvp((a, p), tangents)
    return _least_squares(*primals), matmul(dp, b) + matmul(p, tangents[1])


def pinv(
    a: ArrayLike, rtol: ArrayLike | None = None, hermitian: bool = False, *, rcond: ArrayLike | None = None
) -> Array:
    """The Moore-Penrose inverse. Singular values up to `rtol` (or `rcond`) times the largest count as zero."""
    if rcond is not None and rtol is not None:
        raise ValueError(with_user_line("pinv takes only one of rtol and rcond."))
    a = to_inexact_array("pinv", a)
    if a.ndim < 2:
        raise ValueError(with_user_line(f"Argument to pinv must have shape [..., m, n], got {a.shape}."))
    if not a.size:
        return transposed(a)
    if rtol is None:
        rtol = 10 * max_dim(*a.shape[-2:]) * float(dtypes.finfo(a.dtype).eps) if rcond is None else rcond
    a = symmetrized(a) if hermitian else a
    u, s, vh = svd(lax.stop_gradient(a), full_matrices=False, hermitian=hermitian)
    cutoff = as_column(jnp.broadcast_to(jnp.asarray(rtol, s.dtype), a.shape[:-2])) * s[..., :1]
    return _known_pinv(a, matmul(adjoint(vh), _divide_rows(adjoint(u), s, s > cutoff)))


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: float | None = None, *, numpy_resid: bool = False
) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `norm(a @ x - b)`, the squared residuals, and `a`'s rank and singular values.

    With `numpy_resid` the residuals are empty unless `a` is tall and of full rank, which cannot be known under `jit`.
    """
    a, b = promote_dtypes_inexact(a, b, name="lstsq")
    if a.shape[:1] != b.shape[:1]:
        raise ValueError(with_user_line(f"lstsq needs as many rows in b as in a, got shapes {a.shape} and {b.shape}."))
    if a.ndim != 2 or b.ndim > 2:
        raise TypeError(with_user_line(f"lstsq takes a matrix, and a matrix or vector, got {a.shape} and {b.shape}."))
    (m, n), columns = a.shape, as_column(b) if b.ndim == 1 else b
    eps = float(dtypes.finfo(a.dtype).eps)
    cutoff = jnp.asarray(eps * max_dim(m, n) if rcond is None else rcond, dtypes.to_real(a.dtype))
    u, s, vh = svd(a, full_matrices=False)
    kept = (s > 0) & (s >= where(cutoff < 0, eps, cutoff) * s[:1])
    rank = jnp.sum(kept)
    x = _least_squares(a, columns, *map(lax.stop_gradient, (u, s, vh)), kept)
    if numpy_resid and (m <= n or rank < n):
        residuals = jnp.zeros(0)
    else:
        residuals = jnp.sum(lax.abs(columns - matmul(a, x)) ** 2, 0)
    return x[:, 0] if b.ndim == 1 else x, residuals, rank, s
