"""The normal distribution, cut to lie between `a` and `b` standard deviations from `loc`."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy._arguments import strong
from cotan.scipy.stats._common import LOG_2PI, except_where, log1mexp, standardize, valid

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def _standardize(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike, scale: ArrayLike) -> tuple[Array, ...]:
    x, a, b, loc, scale = promote_args_inexact("truncnorm", x, a, b, loc, scale)
    return *standardize("truncnorm", x, loc, valid(a < b, scale)), a, b


def _log_ndtr(z: Array) -> Array:
    # An open end must not put NaN into the derivative.
    return jnp.where(z == -math.inf, -math.inf, except_where(jnp.isinf(z), 0, special.log_ndtr, z))


def _log_mass(a: Array, b: Array) -> Array:
    """The logarithm of the standard normal probability between two points."""
    mirror = a > -b  # Probabilities have their digits in the left tail.
    low, high = _log_ndtr(jnp.where(mirror, -b, a)), _log_ndtr(jnp.where(mirror, -a, b))
    return strong(high + log1mexp(low - high))


def _log_below(z: Array, a: Array, b: Array) -> Array:
    outside = (z <= a) | (z >= b)
    inner = jnp.where(outside, jnp.where(jnp.isinf(a), jnp.minimum(b, 0) - 1, a + jnp.minimum(b - a, 1) / 2), z)
    whole = _log_mass(a, b)
    below, above = _log_mass(a, inner) - whole, _log_mass(inner, b) - whole
    result = jnp.where(below < above, below, jnp.log1p(-jnp.exp(jnp.where(below < above, -1, above))))
    return jnp.where(z <= a, -math.inf, jnp.where(z >= b, 0, result))


def logpdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    z, scale, a, b = _standardize(x, a, b, loc, scale)
    normalizer = LOG_2PI / 2 + jnp.log(scale) + _log_mass(a, b)
    return jnp.where((z < a) | (z > b), -math.inf, -z * z / 2 - normalizer)


def pdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, a, b, loc, scale))


def logcdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    z, _, a, b = _standardize(x, a, b, loc, scale)
    return _log_below(z, a, b)


def logsf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    z, _, a, b = _standardize(x, a, b, loc, scale)
    return _log_below(-z, -b, -a)


def cdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    return jnp.exp(logcdf(x, a, b, loc, scale))


def sf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    return jnp.exp(logsf(x, a, b, loc, scale))
