"""The multinomial distribution: how `n` trials fall among outcomes, which lie along the last axis."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import as_arrays, promote_dtypes_inexact
from cotan.scipy.special import gammaln, xlogy

__all__ = ["logpmf", "pmf"]


def logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The logarithm of the probability of `x`."""
    x, n, p = as_arrays("multinomial.logpmf", x, n, p)
    if x.aval.kind not in "iu" or n.aval.kind not in "iu":
        raise ValueError(with_user_line(f"x and n are counts, so they must be integers; got {x.dtype} and {n.dtype}."))
    possible = (jnp.sum(x, -1) == n) & jnp.all(x >= 0, -1)
    x, n, p = promote_dtypes_inexact(jnp.maximum(x, 0), n, p)
    mass = gammaln(n + 1) + jnp.sum(xlogy(x, p) - gammaln(x + 1), -1)
    return jnp.where(possible, mass, -math.inf)


def pmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The probability of `x`."""
    return jnp.exp(logpmf(x, n, p))
