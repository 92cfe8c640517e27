"""The Bernoulli distribution: 1 with probability `p`, and otherwise 0."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import valid

__all__ = ["cdf", "logpmf", "pmf", "ppf"]


def logpmf(k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The logarithm of the probability of `k`."""
    k, p, loc = promote_args_inexact("bernoulli.logpmf", k, p, loc)
    k = k - loc
    mass = jnp.where((k < 0) | (k > 1), -math.inf, special.xlogy(k, p) + special.xlog1py(1 - k, -p))
    return valid((p >= 0) & (p <= 1), mass)


def pmf(k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of `k`."""
    return jnp.exp(logpmf(k, p, loc))


def cdf(k: ArrayLike, p: ArrayLike) -> Array:
    """The probability of a value no greater than `k`."""
    k, p = promote_args_inexact("bernoulli.cdf", k, p)
    return valid((p >= 0) & (p <= 1) & (k == k), jnp.where(k < 0, 0, jnp.where(k < 1, 1 - p, 1)))


def ppf(q: ArrayLike, p: ArrayLike) -> Array:
    """The inverse of `cdf`."""
    q, p = promote_args_inexact("bernoulli.ppf", q, p)
    return valid((p >= 0) & (p <= 1) & (q >= 0) & (q <= 1), jnp.where(q > 1 - p, jnp.ones_like(q), 0))
