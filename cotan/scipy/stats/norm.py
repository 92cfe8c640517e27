"""The normal distribution, with mean `loc` and standard deviation `scale`."""

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy._arguments import strong
from cotan.scipy.stats._common import LOG_2PI, quantile, standardize

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def logpdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    x, loc, scale = promote_args_inexact("norm.logpdf", x, loc, scale)
    return -0.5 * jnp.square((x - loc) / scale) - (jnp.log(jnp.abs(scale)) + LOG_2PI / 2)


def pdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, loc, scale))


def cdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    z, _ = standardize("norm.cdf", x, loc, scale)
    return special.ndtr(z)


def logcdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    z, _ = standardize("norm.logcdf", x, loc, scale)
    return special.log_ndtr(z)


def sf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    z, _ = standardize("norm.sf", x, loc, scale)
    return special.ndtr(-z)


def logsf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    z, _ = standardize("norm.logsf", x, loc, scale)
    return special.log_ndtr(-z)


def ppf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The inverse of `cdf`."""
    return strong(quantile("norm.ppf", special.ndtri, q, loc, scale))


def isf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The inverse of `sf`."""
    return strong(quantile("norm.isf", lambda q: -special.ndtri(q), q, loc, scale))
