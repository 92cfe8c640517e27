"""The gamma distribution, with shape `a`."""

import math
from collections.abc import Callable

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.scipy import special
from cotan.scipy.stats._common import except_where, standardize
from cotan.scipy.stats._tails import log_gammainc_p, log_gammaincc_p

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def logpdf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    z, scale, a = standardize("gamma.logpdf", x, loc, scale, a)
    unscaled = except_where((z < 0) | (z == math.inf), -math.inf, lambda z: special.xlogy(a - 1, z) - z, z)
    return unscaled - (special.gammaln(a) + jnp.log(scale))


def pdf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, a, loc, scale))


def cdf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    z, _, a = standardize("gamma.cdf", x, loc, scale, a)
    return except_where(z <= 0, 0, lambda z: special.gammainc(a, z), z)


def sf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    z, _, a = standardize("gamma.sf", x, loc, scale, a)
    return except_where(z <= 0, 1, lambda z: special.gammaincc(a, z), z)


def _log_mass(name: str, inside: Callable[..., Array], at_0: float, at_infinity: float, *args: ArrayLike) -> Array:
    z, _, a = standardize(name, *args)
    beyond = z == math.inf
    return jnp.where(beyond, at_infinity, except_where((z <= 0) | beyond, at_0, lambda z: inside(a, z), z))


def logcdf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    return _log_mass("gamma.logcdf", log_gammainc_p.bind, -math.inf, 0, x, loc, scale, a)


def logsf(x: ArrayLike, a: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    return _log_mass("gamma.logsf", log_gammaincc_p.bind, 0, -math.inf, x, loc, scale, a)
