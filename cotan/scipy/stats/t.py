"""Student's t distribution, with `df` degrees of freedom."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.scipy import special
from cotan.scipy.stats._common import LOG_2PI, standardize

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The logarithm of the density."""
    z, scale, df = standardize("t.logpdf", x, loc, scale, df)
    normal = df == math.inf
    df = jnp.where(normal, 1, df)
    student = -(df + 1) / 2 * jnp.log1p(z * z / df) - (jnp.log(df) / 2 + special.betaln(df / 2, 0.5))
    return jnp.where(normal, -(z * z + LOG_2PI) / 2, student) - jnp.log(scale)


def pdf(x: ArrayLike, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, df, loc, scale))
