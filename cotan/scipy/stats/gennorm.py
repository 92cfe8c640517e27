"""The generalised normal distribution, whose density falls as `exp(-abs(x) ** beta)`."""

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import valid

__all__ = ["cdf", "logpdf", "pdf"]


def logpdf(x: ArrayLike, beta: ArrayLike) -> Array:
    """The logarithm of the density."""
    x, beta = promote_args_inexact("gennorm.logpdf", x, beta)
    return jnp.log(beta / 2) - special.gammaln(1 / beta) - jnp.abs(x) ** beta


def pdf(x: ArrayLike, beta: ArrayLike) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, beta))


def cdf(x: ArrayLike, beta: ArrayLike) -> Array:
    """The probability of a value no greater than `x`."""
    x, beta = promote_args_inexact("gennorm.cdf", x, beta)
    tail = special.gammaincc(1 / valid(beta > 0, beta), jnp.abs(x) ** beta) / 2
    return jnp.where(x < 0, tail, 1 - tail)
