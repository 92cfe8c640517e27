"""Polynomials, held as coefficients with the highest power first."""

import math
import operator
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import is_symbolic, max_dim
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax._shapes import common_shape
from cotan.numpy._promotion import as_array, convert, promote_dtypes, promote_dtypes_inexact, to_inexact_array

__all__ = ["poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval", "roots"]


def _order(name: str, value: Any) -> int:
    order = concrete_or_error(operator.index, value, f"The order given to {name} must be known.")
    if order < 0:
        raise ValueError(with_user_line(f"{name} needs an order of at least 0, got {order}."))
    return order


def _without_leading(p: Array, name: str, tolerance: float = 0) -> Array:
    values = np.asarray(concrete_or_error(None, p, f"{name} cannot trim leading zeros while tracing; turn that off."))
    significant = np.flatnonzero(~(np.abs(values) <= tolerance))
    return p[significant[0] if significant.size else len(p) :]


def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """The polynomial's value at `x`, by Horner's rule. More than `unroll` coefficients make a loop."""
    p, x = promote_dtypes(p, x, name="polyval")
    total = jnp.zeros(common_shape(p.shape[1:], x.shape), x.dtype)
    if is_symbolic(*p.shape[:1]) or len(p) > unroll:
        return lax.scan(lambda total, coefficient: (total * x + coefficient, None), total, p, unroll=unroll)[0]
    for coefficient in p:
        total = total * x + coefficient
    return total


def _same_length(name: str, a1: ArrayLike, a2: ArrayLike) -> list[Array]:
    pair = [jnp.atleast_1d(p) for p in promote_dtypes(a1, a2, name=name)]
    length = max_dim(*[p.shape[0] for p in pair])
    return [lax.pad(p, convert(0, p.dtype), [(length - p.shape[0], 0, 0)] + [(0, 0, 0)] * (p.ndim - 1)) for p in pair]


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    return jnp.add(*_same_length("polyadd", a1, a2))


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    return jnp.subtract(*_same_length("polysub", a1, a2))


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Array:
    """The product of two polynomials. Trimming makes the shape depend on the values, so it cannot be traced."""
    pair = promote_dtypes_inexact(a1, a2, name="polymul")
    if trim_leading_zeros and max(map(len, pair)) > 1:
        pair = [_without_leading(p, "polymul") for p in pair]
    a1, a2 = (p if len(p) else jnp.zeros(1, p.dtype) for p in pair)
    return jnp.convolve(a1, a2)


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """The quotient and the remainder. The remainder is as long as `u`, unless it is trimmed."""
    u, v = (convert(p, p.dtype) for p in promote_dtypes_inexact(u, v, name="polydiv"))
    quotient, rest = jnp.zeros(1, u.dtype), u
    if len(u) >= len(v):
        # The window holds the terms that the next multiple of `v` changes.
        def step(window: Array, incoming: Array) -> tuple[Array, Array]:
            window = jnp.append(window, incoming)
            factor = window[0] / v[0]
            return (window - factor * v)[1:], factor

        window, quotient = lax.scan(step, u[: len(v) - 1], u[len(v) - 1 :])
        rest = jnp.concatenate([jnp.zeros_like(quotient), window])
    if trim_leading_zeros:
        rest = _without_leading(rest, "polydiv", math.sqrt(dtypes.finfo(u.dtype).eps))
    return quotient, rest


def _falling_powers(count: int, m: int, dtype: Any) -> Array:
    """The factors that `m` derivatives put on the first `count` coefficients of `count + m`."""
    return convert(np.prod(np.arange(count, 0, -1.0)[:, None] + np.arange(m), axis=1), dtype)


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The derivative of order `m`."""
    p, m = to_inexact_array("polyder", p), _order("polyder", m)
    if m == 0 or m >= len(p):
        return p[:0] if m else p
    return p[:-m] * _falling_powers(len(p) - m, m, p.dtype)


def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Array:
    """The integral of order `m`, with the constants `k`: one for all, or one for each integration."""
    m = _order("polyint", m)
    p, k = promote_dtypes_inexact(p, 0 if k is None else k, name="polyint")
    if p.ndim != 1:
        raise TypeError(with_user_line(f"polyint needs a vector of coefficients, got shape {p.shape}."))
    if k.shape not in ((), (1,), (m,)):
        raise ValueError(with_user_line(f"k must be a scalar or have length 1 or {m}, got shape {k.shape}."))
    for constant in jnp.broadcast_to(k, (m,)) if m else ():
        p = jnp.append(p / _falling_powers(len(p), 1, p.dtype), constant)
    return p


def poly(seq_of_zeros: ArrayLike) -> Array:
    """The monic polynomial with the given roots, or the characteristic polynomial of a square matrix."""
    zeros = jnp.atleast_1d(to_inexact_array("poly", seq_of_zeros))
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        zeros = jnp.linalg.eigvals(zeros)
    if zeros.ndim != 1:
        raise ValueError(with_user_line(f"poly needs a vector or a non-empty square matrix, got shape {zeros.shape}."))
    if not len(zeros):
        return jnp.ones((), zeros.dtype)
    one = jnp.eye(1, len(zeros) + 1, dtype=zeros.dtype)[0]
    return lax.scan(lambda p, zero: (p - jnp.pad(zero * p[:-1], (1, 0)), None), one, zeros)[0]


def _companion_roots(p: Array) -> Array:
    if len(p) < 2:
        return jnp.zeros(0, dtypes.to_complex(p.dtype))
    companion = jnp.concatenate([-p[None, 1:] / p[0], jnp.eye(len(p) - 2, len(p) - 1, dtype=p.dtype)])
    return jnp.linalg.eigvals(companion)


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """The complex roots. With `strip_zeros=False` this can be traced, and each leading zero gives a NaN at the end."""
    p = jnp.atleast_1d(to_inexact_array("roots", p))
    if p.ndim != 1:
        raise ValueError(with_user_line(f"roots needs a vector of coefficients, got shape {p.shape}."))
    if strip_zeros or len(p) < 2:
        return _companion_roots(_without_leading(p, "roots") if strip_zeros else p)
    degree = jnp.where(jnp.any(p != 0), len(p) - 1 - jnp.argmax(p != 0), 0)
    # Moving the leading zeros to the end turns them into roots at zero, which then go last and are blanked.
    found = _companion_roots(jnp.where(degree == 0, 1, jnp.roll(p, degree + 1)))
    found = lax.sort_key_val(found == 0, found)[1]
    return jnp.where(jnp.arange(len(found)) < degree, found, complex(math.nan, math.nan))


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` that fits the points, or each column of `y`, by weighted least squares.

    `full` also returns the residuals, rank, singular values and `rcond`. `cov` also returns the coefficients'
    covariance, scaled by the residuals unless it is "unscaled".
    """
    terms = _order("polyfit", deg) + 1
    x, y = promote_dtypes_inexact(x, y, name="polyfit")
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or x.size != y.shape[0]:
        raise TypeError(with_user_line(f"polyfit needs N > 0 values of x and N rows of y; got {x.shape}, {y.shape}."))
    if rcond is None:
        rcond = x.size * float(dtypes.finfo(x.dtype).eps)
    per_row = (-1,) + (1,) * (y.ndim - 1)
    matrix = jnp.vander(x, terms)
    if w is not None:
        w = convert(as_array("polyfit", w), x.dtype)
        if w.shape != x.shape:
            raise TypeError(with_user_line(f"polyfit needs one weight for each of {len(x)} points; got {w.shape}."))
        matrix, y = matrix * w[:, None], y * w.reshape(per_row)
    # Columns of unit length make the problem far better conditioned.
    scale = convert(jnp.linalg.norm(matrix, axis=0), x.dtype)
    matrix = matrix / scale[None]
    solution, residuals, rank, singular_values = jnp.linalg.lstsq(matrix, y, rcond)
    solution = solution / scale.reshape(per_row)
    if full:
        return solution, residuals, rank, singular_values, jnp.asarray(rcond)
    if not cov:
        return solution
    covariance = jnp.linalg.inv(matrix.T @ matrix) / jnp.outer(scale, scale)
    if cov == "unscaled":
        return solution, covariance if y.ndim == 1 else covariance[:, :, None]
    if len(x) <= terms:
        raise ValueError(with_user_line(f"Scaling the covariance needs more than {terms} points, got {len(x)}."))
    noise = convert(residuals, x.dtype) / (len(x) - terms)
    return solution, covariance * noise[0] if y.ndim == 1 else covariance[:, :, None] * noise[None, None]
