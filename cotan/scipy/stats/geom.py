"""The geometric distribution: the number of the first trial that succeeds."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy import special
from cotan.scipy.stats._common import valid

__all__ = ["logpmf", "pmf"]


def logpmf(k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The logarithm of the probability of `k`."""
    k, p, loc = promote_args_inexact("geom.logpmf", k, p, loc)
    k = k - loc
    return valid((p > 0) & (p <= 1), jnp.where(k <= 0, -math.inf, special.xlog1py(k - 1, -p) + jnp.log(p)))


def pmf(k: ArrayLike, p: ArrayLike, loc: ArrayLike = 0) -> Array:
    """The probability of `k`."""
    return jnp.exp(logpmf(k, p, loc))
