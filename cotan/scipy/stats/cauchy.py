"""The Cauchy distribution."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.scipy.stats._common import log_probability, quantile, standardize

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _below(z: Array) -> Array:
    return jnp.arctan2(1, -z) / math.pi


def _quantile(q: Array) -> Array:
    # Each range measures its angle from the point near which the tangent is accurate.
    tail = jnp.minimum(q, 1 - q)
    outer = jnp.sign(q - 0.5) / jnp.tan(math.pi * tail)
    return jnp.where(tail < 0.25, outer, jnp.tan(math.pi * (q - 0.5)))


def logpdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    z, scale = standardize("cauchy.logpdf", x, loc, scale)
    return -2 * jnp.log(jnp.hypot(1, z)) - jnp.log(math.pi * scale)


def pdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, loc, scale))


def cdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    z, _ = standardize("cauchy.cdf", x, loc, scale)
    return _below(z)


def sf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    z, _ = standardize("cauchy.sf", x, loc, scale)
    return _below(-z)


def logcdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    return log_probability(cdf(x, loc, scale), sf(x, loc, scale))


def logsf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    return log_probability(sf(x, loc, scale), cdf(x, loc, scale))


def ppf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The inverse of `cdf`."""
    return quantile("cauchy.ppf", _quantile, q, loc, scale)


def isf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The inverse of `sf`."""
    return quantile("cauchy.isf", lambda q: -_quantile(q), q, loc, scale)
