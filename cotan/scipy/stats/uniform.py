"""The uniform distribution from `loc` to `loc + scale`."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy._arguments import strong
from cotan.scipy.stats._common import quantile, standardize, valid

__all__ = ["cdf", "logpdf", "pdf", "ppf"]


def logpdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    x, loc, scale = promote_args_inexact("uniform.logpdf", x, loc, scale)
    density = jnp.where((x < loc) | (x > loc + scale), -math.inf, -jnp.log(scale))
    return valid((scale > 0) & (x == x), density)


def pdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, loc, scale))


def cdf(x: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The probability of a value no greater than `x`."""
    z, _ = standardize("uniform.cdf", x, loc, scale)
    return strong(jnp.where(z < 0, 0, jnp.where(z > 1, 1, z)))


def ppf(q: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The inverse of `cdf`."""
    return quantile("uniform.ppf", lambda q: q, q, loc, scale)
