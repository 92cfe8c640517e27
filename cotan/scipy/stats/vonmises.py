"""The von Mises distribution of angles, with concentration `kappa`."""

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy.stats._common import LOG_2PI, valid

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, kappa: ArrayLike) -> Array:
    """The logarithm of the density."""
    x, kappa = promote_args_inexact("vonmises.logpdf", x, kappa)
    return valid(kappa >= 0, -2 * kappa * jnp.square(jnp.sin(x / 2)) - jnp.log(lax.bessel_i0e(kappa)) - LOG_2PI)


def pdf(x: ArrayLike, kappa: ArrayLike) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, kappa))
