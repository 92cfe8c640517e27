"""The binomial distribution whose probability is drawn from a beta distribution."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import except_where, log_choose, valid

__all__ = ["logpmf", "pmf"]


def logpmf(k: ArrayLike, n: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The logarithm of the probability of `k`."""
    k, n, a, b, loc = promote_args_inexact("betabinom.logpmf", k, n, a, b, loc)
    k = jnp.floor(k - loc)

    def mass(k: Array) -> Array:
        return log_choose(n, k) + special.betaln(k + a, n - k + b) - special.betaln(a, b)

    return valid((n >= 0) & (a > 0) & (b > 0), except_where((k < 0) | (k > n), -math.inf, mass, k, 0))


def pmf(k: ArrayLike, n: ArrayLike, a: ArrayLike, b: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of `k`."""
    return jnp.exp(logpmf(k, n, a, b, loc))
