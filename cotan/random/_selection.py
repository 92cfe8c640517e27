"""Choosing among things: categories, permutations and samples from an array."""

import math
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import canonicalize_axis
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import as_size, is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, Shape, ShapeLike
from cotan.random._arguments import as_shape, result_shape, sampler, shape_of
from cotan.random._basic import randint, uniform
from cotan.random._continuous import gumbel
from cotan.random._keys import one_key, split
from cotan.random._primitives import random_bits_p


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
    mode: str | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Indices along `axis`, drawn with the probabilities `softmax(logits)`. `mode` is that of `gumbel`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, categorical, key, logits, axis, shape, replace, mode)
    key, sizes = one_key("categorical", key), shape_of("categorical", logits)
    if not -len(sizes) <= axis < len(sizes):
        raise IndexError(with_user_line(f"axis {axis} is out of bounds for logits of shape {sizes}."))
    logits, axis = to_array(logits), axis % len(sizes)
    shape = result_shape("categorical", shape, sizes[:axis] + sizes[axis + 1 :])
    extra = len(shape) - len(sizes) + 1  # the leading axes that repeat the draw
    if replace:
        noise = gumbel(key, (*shape[: extra + axis], sizes[axis], *shape[extra + axis :]), logits.dtype, mode)
        return jnp.argmax(noise + lax.broadcast_to_rank(logits, noise.ndim), extra + axis)
    count = math.prod(shape[:extra])
    if count > sizes[axis]:
        raise ValueError(with_user_line(f"Cannot draw {count} of {sizes[axis]} categories without replacement."))
    scores = logits + gumbel(key, sizes, logits.dtype, mode)
    return jnp.reshape(jnp.moveaxis(lax.top_k(jnp.moveaxis(scores, axis, -1), count)[1], -1, 0), shape)


_SHUFFLED_BY_ROUNDS = [int((2**32 - 1) ** (rounds / 3)) for rounds in range(3)]  # the most elements for 0, 1 and 2


@sampler
def _shuffle(key: Array, x: Array, *, axis: int) -> Array:
    # Equal sort keys keep their order, so sort until a tie in every round is unlikely.
    rounds = sum(x.size > most if type(x.size) is int else to_array(x.size) > most for most in _SHUFFLED_BY_ROUNDS)

    def sort_once(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, use = split(state[0])
        return key, lax.sort_key_val(random_bits_p.bind(use, bit_width=32, shape=x.shape), state[1], axis)[1]

    if type(rounds) is not int:
        return lax.fori_loop(0, rounds, sort_once, (key, x))[1]
    for number in range(rounds + (x.size >= 2**32)):
        key, x = sort_once(number, (key, x))
    return x


def permutation(
    key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False, *, out_sharding: Any = None
) -> Array:
    """`x` shuffled along `axis`, or `arange(x)` for an integer. With `independent`, each lane has its own order."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, permutation, key, x, axis, independent)
    key, sizes = one_key("permutation", key), shape_of("permutation", x)
    axis = canonicalize_axis(axis, len(sizes) or 1)
    if not sizes:
        if not dtypes.is_integer(dtypes.result_type(x)):
            raise TypeError(with_user_line("x must be an integer or at least 1-dimensional."))
        return _shuffle(key, jnp.arange(concrete_or_error(as_size, x, "It is the length of a permutation.")), axis=0)
    if independent or len(sizes) == 1:
        return _shuffle(key, to_array(x), axis=axis)
    return jnp.take(x, _shuffle(key, jnp.arange(sizes[axis]), axis=0), axis, mode="clip")


def _weighted_indices(key: Array, p: ArrayLike, count: int, shape: Shape, replace: bool, mode: str | None) -> Array:
    if (sizes := shape_of("choice", p)) != (count,):
        raise ValueError(with_user_line(f"p must be None or a vector of {count} weights, but has shape {sizes}."))
    p = jnp.asarray(p, dtypes.to_inexact(dtypes.result_type(p)))
    if replace:
        totals = jnp.cumsum(p)
        return jnp.searchsorted(totals, totals[-1] * (1 - uniform(key, shape, p.dtype)))
    return jnp.reshape(lax.top_k(gumbel(key, (count,), p.dtype, mode) + jnp.log(p), math.prod(shape))[1], shape)


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    mode: str | None = None,
) -> Array:
    """Entries of `a` along `axis`, or of `arange(a)` for an integer, drawn evenly or with the weights `p`."""
    if not isinstance(shape, (tuple, list, np.ndarray)):
        raise TypeError(with_user_line(f"shape argument of choice must be a sequence, got {shape!r}."))
    key, sizes, shape = one_key("choice", key), shape_of("choice", a), as_shape(shape)
    if sizes:
        axis = canonicalize_axis(axis, len(sizes))
    count = sizes[axis] if sizes else a if is_symbolic(a) else concrete_or_error(int, a, "It is the number of choices.")
    draws = math.prod(shape)
    if draws == 0:
        return jnp.zeros(sizes[:axis] + shape + sizes[axis + 1 :], dtypes.result_type(a))
    if count <= 0:
        raise ValueError(with_user_line("a must be greater than 0 unless no samples are taken."))
    if not replace and draws > count:
        raise ValueError(
            with_user_line(f"Cannot take a larger sample ({draws}) than population ({count}) when replace=False.")
        )
    if p is not None:
        indices = _weighted_indices(key, p, count, shape, replace, mode).astype(int)
    elif replace:
        indices = randint(key, shape, 0, count)
    else:
        indices = jnp.reshape(permutation(key, count)[:draws], shape)
    return jnp.take(a, indices, axis, mode="clip") if sizes else indices
