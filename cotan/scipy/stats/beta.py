"""The beta distribution, with shapes `a` and `b`."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.scipy import special
from cotan.scipy.stats._common import except_where, log_probability, standardize

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def logpdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    z, scale, a, b = standardize("beta.logpdf", x, loc, scale, a, b)

    def kernel(z: Array) -> Array:
        return special.xlogy(a - 1, z) + special.xlog1py(b - 1, -z)

    return except_where((z < 0) | (z > 1), -math.inf, kernel, z) - (special.betaln(a, b) + jnp.log(scale))


def pdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, a, b, loc, scale))


def cdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    z, _, a, b = standardize("beta.cdf", x, loc, scale, a, b)
    return jnp.where(z >= 1, 1, except_where((z <= 0) | (z >= 1), 0, lambda z: special.betainc(a, b, z), z))


def sf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    z, _, a, b = standardize("beta.sf", x, loc, scale, a, b)
    return jnp.where(z <= 0, 1, except_where((z <= 0) | (z >= 1), 0, lambda z: special.betainc(b, a, 1 - z), z))


def logcdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    return log_probability(cdf(x, a, b, loc, scale), sf(x, a, b, loc, scale))


def logsf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    return log_probability(sf(x, a, b, loc, scale), cdf(x, a, b, loc, scale))
