"""The Cauchy distribution wrapped round a circle, on angles from 0 to 2 pi."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy.stats._common import LOG_2PI, valid

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, c: ArrayLike) -> Array:
    """The logarithm of the density."""
    x, c = promote_args_inexact("wrapcauchy.logpdf", x, c)
    density = jnp.log1p(-c * c) - LOG_2PI - jnp.log(jnp.square(1 - c) + 4 * c * jnp.square(jnp.sin(x / 2)))
    return valid((c > 0) & (c < 1), jnp.where((x < 0) | (x > 2 * math.pi), -math.inf, density))


def pdf(x: ArrayLike, c: ArrayLike) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, c))
