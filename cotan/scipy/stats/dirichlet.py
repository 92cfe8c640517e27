"""The Dirichlet distribution. The components of `x` lie along its first axis; the last may be left out."""

import math

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_dtypes_inexact
from cotan.scipy.special import gammaln, xlogy

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """The logarithm of the density."""
    x, alpha = promote_dtypes_inexact(x, alpha, name="dirichlet.logpdf")
    if alpha.ndim != 1 or x.ndim == 0 or len(alpha) - len(x) not in (0, 1):
        message = f"alpha must be a vector, and x as long or one shorter; got shapes {alpha.shape} and {x.shape}."
        raise ValueError(with_user_line(message))
    if len(x) < len(alpha):
        x = jnp.concatenate([x, 1 - jnp.sum(x, 0, keepdims=True)])
    powers = (alpha - 1).reshape((-1,) + (1,) * (x.ndim - 1))
    normalizer = jnp.sum(gammaln(alpha)) - gammaln(jnp.sum(alpha))
    outside = jnp.any(x < 0, 0) | (jnp.abs(jnp.sum(x, 0) - 1) > max(1e-6, float(jnp.finfo(x.dtype).eps)))
    return jnp.where(outside, -math.inf, jnp.sum(xlogy(powers, x), 0) - normalizer)


def pdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, alpha))
