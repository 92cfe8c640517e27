"""The normal distribution of vectors, which lie along the last axis."""

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_dtypes_inexact
from cotan.scipy.stats._common import LOG_2PI

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike, allow_singular: None = None) -> Array:
    """The logarithm of the density. A scalar `cov` stands for a multiple of the identity."""
    if allow_singular is not None:
        raise NotImplementedError(with_user_line("allow_singular is not supported: cov must be positive definite."))
    x, mean, cov = promote_dtypes_inexact(x, mean, cov, name="multivariate_normal.logpdf")
    offset = jnp.subtract(*jnp.broadcast_arrays(x, mean))
    if mean.ndim == 0:
        return -(jnp.square(offset) / cov + jnp.log(cov) + LOG_2PI) / 2
    size = mean.shape[-1]
    if cov.ndim == 0:
        return -(jnp.sum(jnp.square(offset), -1) / cov + size * (jnp.log(cov) + LOG_2PI)) / 2
    if cov.shape[-2:] != (size, size):
        raise ValueError(with_user_line(f"A mean of shape {mean.shape} and a cov of shape {cov.shape} do not fit."))

    def density(root: Array, offset: Array) -> Array:
        white = lax.linalg.triangular_solve(root, offset[:, None], left_side=True, lower=True)
        return -(jnp.sum(jnp.square(white)) + size * LOG_2PI) / 2 - jnp.sum(jnp.log(jnp.diagonal(root)))

    return jnp.vectorize(density, signature="(n,n),(n)->()")(lax.linalg.cholesky(cov), offset)


def pdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    """The density."""
    return jnp.exp(logpdf(x, mean, cov))
