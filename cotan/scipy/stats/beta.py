"""The beta distribution, with shapes `a` and `b`."""

import math
from collections.abc import Callable

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.scipy import special
from cotan.scipy.stats._common import except_where, standardize
from cotan.scipy.stats._tails import betaincc_p, log_betainc_p, log_betaincc_p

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


def _mass(name: str, inside: Callable[..., Array], at_0: float, at_1: float, *args: ArrayLike) -> Array:
    z, _, a, b = standardize(name, *args)
    return jnp.where(z >= 1, at_1, except_where((z <= 0) | (z >= 1), at_0, lambda z: inside(a, b, z), z))


def cdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    return _mass("beta.cdf", special.betainc, 0, 1, x, loc, scale, a, b)


def sf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value greater than `x`."""
    return _mass("beta.sf", betaincc_p.bind, 1, 0, x, loc, scale, a, b)


def logcdf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `cdf`."""
    return _mass("beta.logcdf", log_betainc_p.bind, -math.inf, 0, x, loc, scale, a, b)


def logsf(x: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of `sf`."""
    return _mass("beta.logsf", log_betaincc_p.bind, 0, -math.inf, x, loc, scale, a, b)
