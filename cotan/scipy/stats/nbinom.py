"""The negative binomial distribution: the failures before the `n`th success."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import except_where, valid

__all__ = ["logpmf", "pmf"]


def logpmf(k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The logarithm of the probability of `k`."""
    k, n, p, loc = promote_args_inexact("nbinom.logpmf", k, n, p, loc)
    k = k - loc

    def mass(k: Array) -> Array:
        return special.xlogy(n, p) + special.xlog1py(k, -p) - jnp.log(n + k) - special.betaln(n, k + 1)

    return valid((n > 0) & (p > 0) & (p <= 1), except_where(k < 0, -math.inf, mass, k, 0))


def pmf(k: ArrayLike, n: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of `k`."""
    return jnp.exp(logpmf(k, n, p, loc))
