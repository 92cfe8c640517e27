"""Operations on each row. They are plain formulas: the compiler runs them, and their gradients, a tile at a time."""

import functools
from typing import Any

import cotan
from cotan import Array, lax, nn
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit._arrays import widened
from cotan.typing import ArrayLike


def _widened(name: str, x: Array) -> Array:
    if not x.ndim or not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(with_user_line(f"{name} needs rows of floats, but got {cotan.typeof(x).str_short()}."))
    return widened(x)


@functools.partial(cotan.jit, static_argnames="name")
def _normalised(x: Array, weight: Any, bias: Any, eps: Any, name: str) -> Array:
    y = _widened(name, x)
    for role, part in ("weight", weight), ("bias", bias):
        if part is not None and part.shape not in ((), x.shape[-1:]):
            raise ValueError(
                with_user_line(f"{name}: {role} has shape {part.shape}, but the rows have {x.shape[-1:]}.")
            )
    if name == "layer_norm":
        y = y - jnp.mean(y, -1, keepdims=True)
    y = y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + jnp.asarray(eps, y.dtype))
    if weight is not None:
        y = y * lax.broadcast_to_rank(weight.astype(y.dtype), y.ndim)
    if bias is not None:
        y = y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    return y.astype(x.dtype)


def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, computed in float32 or wider."""
    return _normalised(x, weight, bias, eps, "layer_norm")


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight + bias` along the last axis, computed in float32 or wider."""
    return _normalised(x, weight, bias, eps, "rms_norm")


@functools.partial(cotan.jit, static_argnames="axis")
def softmax(x: Array, axis: int = -1) -> Array:
    """`exp(x)` scaled to sum to 1 along `axis`, computed in float32 or wider."""
    return nn.softmax(_widened("softmax", x), axis).astype(x.dtype)
