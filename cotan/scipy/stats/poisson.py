"""The Poisson distribution, with mean `mu`."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import LOG_2PI, except_where, valid

__all__ = ["cdf", "entropy", "logpmf", "pmf"]


_LARGE_MEAN = 50  # from which the entropy comes from its expansion
_COUNTS = 130  # enough to hold all the probability for a smaller mean
# The entropy falls short of a normal distribution's by this polynomial in 1 / mu.
_SHORTFALL = (33953 / 5040, 1375 / 1008, 863 / 2520, 9 / 80, 19 / 360, 1 / 24, 1 / 12, 0)


def logpmf(k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The logarithm of the probability of `k`."""
    k, mu, loc = promote_args_inexact("poisson.logpmf", k, mu, loc)
    k = k - loc
    impossible = (k < 0) | (k > jnp.floor(k))
    mass = except_where(impossible, -math.inf, lambda k: special.xlogy(k, mu) - special.gammaln(k + 1) - mu, k, 0)
    return valid(mu >= 0, mass)


def pmf(k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of `k`."""
    return jnp.exp(logpmf(k, mu, loc))


def cdf(k: ArrayLike, mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of a value no greater than `k`."""
    k, mu, loc = promote_args_inexact("poisson.cdf", k, mu, loc)
    k = jnp.floor(k - loc)
    return valid(mu >= 0, except_where(k < 0, 0, lambda k: special.gammaincc(k + 1, mu), k, 0))


def entropy(mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The entropy in nats, on which `loc` has no effect but to broadcast."""
    mu, _ = jnp.broadcast_arrays(*promote_args_inexact("poisson.entropy", mu, loc))
    large = mu >= _LARGE_MEAN
    counts = jnp.arange(_COUNTS, dtype=mu.dtype).reshape((1,) * mu.ndim + (-1,))
    logs = logpmf(counts, jnp.where(large | (mu == 0), 1, mu)[..., None])
    summed = jnp.where(mu == 0, 0, -jnp.sum(jnp.exp(logs) * logs, -1))
    mu = jnp.where(large, mu, _LARGE_MEAN)
    expanded = (LOG_2PI + 1 + jnp.log(mu)) / 2 - jnp.polyval(jnp.array(_SHORTFALL, mu.dtype), 1 / mu)
    return jnp.where(large, expanded, summed)
