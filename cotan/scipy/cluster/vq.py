"""Vector quantisation."""

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_dtypes_inexact

__all__ = ["vq"]


def vq(obs: ArrayLike, code_book: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """For each observation, the position of the nearest entry of `code_book` and the distance to it."""
    obs, codes = promote_dtypes_inexact(obs, code_book, name="vq")
    if obs.ndim != codes.ndim or obs.ndim not in (1, 2):
        raise ValueError(
            with_user_line(f"vq takes two vectors or two matrices, got shapes {obs.shape} and {codes.shape}.")
        )
    if obs.ndim == 1:
        obs, codes = obs[:, None], codes[:, None]
    distances = jnp.linalg.norm(obs[:, None] - codes[None], axis=-1)
    return jnp.argmin(distances, -1), jnp.min(distances, -1)
