"""The binomial distribution: the successes in `n` trials of probability `p`."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import except_where, log_choose, valid

__all__ = ["logpmf", "pmf"]


def logpmf(k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The logarithm of the probability of `k`."""
    k, n, p, loc = promote_args_inexact("binom.logpmf", k, n, p, loc)
    k = k - loc

    def mass(k: Array) -> Array:
        return log_choose(n, k) + special.xlogy(k, p) + special.xlog1py(n - k, -p)

    return valid((n >= 0) & (p >= 0) & (p <= 1), except_where((k < 0) | (k > n), -math.inf, mass, k, 0))


def pmf(k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of `k`."""
    return jnp.exp(logpmf(k, n, p, loc))
