"""The Gumbel distribution of maxima, whose long tail is on the right."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.scipy.stats._common import log1mexp, quantile, standardize

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def logpdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    z, scale = standardize("gumbel_r.logpdf", x, loc, scale)
    return jnp.where(z == -math.inf, z, -z - jnp.exp(-z)) - jnp.log(scale)


def pdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, loc, scale))


def logcdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    z, _ = standardize("gumbel_r.logcdf", x, loc, scale)
    return -jnp.exp(-z)


def cdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    return jnp.exp(logcdf(x, loc, scale))


def sf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    return -jnp.expm1(logcdf(x, loc, scale))


def logsf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    z, _ = standardize("gumbel_r.logsf", x, loc, scale)
    # Far out, where exp(-z) may underflow, the result is -z to the last digit.
    far = z > 40
    return jnp.where(far, -z, log1mexp(-jnp.exp(-jnp.where(far, 0, z))))


def ppf(p: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The inverse of `cdf`."""
    return quantile("gumbel_r.ppf", lambda p: -jnp.log(-jnp.log(p)), p, loc, scale)
