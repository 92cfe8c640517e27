"""Tapers for spectral analysis."""

import math
from collections.abc import Callable

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike

__all__ = ["bartlett", "blackman", "hamming", "hanning", "kaiser"]


def _window(length: int, profile: Callable[[Array], Array]) -> Array:
    """`profile` at evenly spaced points from -1 to 1."""
    length = concrete_or_error(int, length, "The length of a window must be known.")
    if length <= 1:
        return jnp.ones(max(length, 0), float)
    return profile(jnp.arange(1 - length, length, 2, dtype=float) / (length - 1))


def bartlett(M: int) -> Array:
    """A triangular window of `M` points."""
    return _window(M, lambda t: 1 - jnp.abs(t))


def blackman(M: int) -> Array:
    """A Blackman window of `M` points."""
    return _window(M, lambda t: 0.42 + 0.5 * jnp.cos(math.pi * t) + 0.08 * jnp.cos(2 * math.pi * t))


def hamming(M: int) -> Array:
    """A Hamming window of `M` points."""
    return _window(M, lambda t: 0.54 + 0.46 * jnp.cos(math.pi * t))


def hanning(M: int) -> Array:
    """A Hann window of `M` points."""
    return _window(M, lambda t: 0.5 + 0.5 * jnp.cos(math.pi * t))


def kaiser(M: int, beta: ArrayLike) -> Array:
    """A Kaiser window of `M` points, which narrows as `beta` grows."""
    return _window(M, lambda t: jnp.i0(beta * jnp.sqrt(jnp.maximum((1 - t) * (1 + t), 0))) / jnp.i0(beta))
