"""Distributions of counts: geometric, Poisson, binomial and multinomial.

The loops run on whole arrays until every element is done, as JAX's do, so that a key gives the same counts.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape, ShapeLike
from cotan.random._arguments import dtype_of_kind, looping_sampler, parameters, result_shape, shape_of, spread
from cotan.random._basic import uniform
from cotan.random._keys import one_key, split


def geometric(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """The number of trials, each a success with probability `p`, up to and including the first success."""
    dtype = dtype_of_kind("geometric", dtype, "iu")
    shape, p = parameters("geometric", shape, dtypes.to_inexact(dtypes.result_type(p)), p)
    u = uniform(one_key("geometric", key), shape, p.dtype, out_sharding=out_sharding)
    return lax.convert_element_type(lax.floor(lax.log(u) / lax.log1p(-p)) + 1, dtype)


def _count_arrivals(key: Array, unfinished: Callable[[Array], Array], gap: Callable[..., Any], like: Array) -> Array:
    """How many gaps can be added up while the total stays `unfinished`. `gap(key)` gives (next key, gaps)."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, count, total = state
        key, gaps = gap(key)
        return key, jnp.where(unfinished(total), count + 1, count), total + gaps

    start = (key, jnp.full_like(like, -1), jnp.zeros_like(like))
    return lax.while_loop(lambda state: jnp.any(unfinished(state[2])), step, start)[1]


def _transformed_rejection(
    key: Array, a: Array, b: Array, centre: Array, sure: Array, accepts: Callable[[Array, Array, Array], Array]
) -> Array:
    """Hörmann's method (1993). `accepts(k, v, margin)` judges the candidates that miss the box of height `sure`."""

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, u_key, v_key = split(state[0], 3)
        u, v = uniform(u_key, a.shape, a.dtype) - 0.5, uniform(v_key, a.shape, a.dtype)
        margin = 0.5 - lax.abs(u)
        k = lax.floor((2 * a / margin + b) * u + centre)
        accepted = ((margin >= 0.07) & (v <= sure)) | accepts(k, v, margin)
        return key, lax.select(accepted, k, state[1]), state[2] | accepted

    start = (key, jnp.full_like(a, -1), jnp.zeros(a.shape, bool))
    return lax.while_loop(lambda state: ~jnp.all(state[2]), step, start)[1]


def _poisson_by_rejection(key: Array, rate: Array) -> Array:
    b = 0.931 + 2.53 * lax.sqrt(rate)
    a = -0.059 + 0.02483 * b
    height, log_rate = 1.1239 + 1.1328 / (b - 3.4), lax.log(rate)

    def accepts(k: Array, v: Array, margin: Array) -> Array:
        # The plain form cancels: from a rate of a million on, its rounding would change the distribution.
        offset = (k - rate) / rate
        deviance = (k - rate) * offset * (1 - offset * (1 / 3 - offset / 6))
        stirling = -0.5 * (deviance + offset + log_rate + math.log(2 * math.pi))
        log_mass = lax.select(rate < 1e6, -rate + k * log_rate - lax.lgamma(k + 1), stirling)
        below = lax.log(v * height / (a / (margin * margin) + b)) <= log_mass
        return below & (k >= 0) & ((margin >= 0.013) | (v <= margin))

    return _transformed_rejection(key, a, b, rate + 0.43, 0.9277 - 3.6224 / (b - 2), accepts)


@looping_sampler
def _poisson(key: Array, rate: Array, *, shape: Shape, dtype: DType) -> Array:
    rate = spread(rate, shape)
    large = rate >= 10
    small_rate = jnp.where(large, 0, rate)

    def gap(key: Array) -> tuple[Array, Array]:
        key, use = split(key)
        return key, -lax.log(uniform(use, shape, rate.dtype))

    arrivals = _count_arrivals(key, lambda total: total < small_rate, gap, rate)
    # An infinite rate would never be accepted.
    proposed = _poisson_by_rejection(key, jnp.where(large & lax.is_finite(rate), rate, 1e5))
    counts = jnp.where(large, jnp.where(lax.is_finite(rate), proposed, rate), jnp.where(rate == 0, 0, arrivals))
    return lax.convert_element_type(counts, dtype)


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Poisson counts with mean `lam`. A negative or NaN mean gives -1."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, poisson, key, lam, shape, dtype)
    shape, rate = parameters("poisson", shape, dtypes.float32, lam)
    dtype = dtypes.checked(int if dtype is None else dtype)
    return _poisson(one_key("poisson", key), lax.stop_gradient(rate), shape=shape, dtype=dtype)


# log(k!) less Stirling's approximation to it.
_STIRLING_ERRORS = np.array(
    [math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + (k + 1) - math.log(2 * math.pi) / 2 for k in range(10)]
)


def _stirling_error(k: Array) -> Array:
    # Past the table JAX keeps its last entry, and a key's counts depend on that.
    return jnp.take(jnp.asarray(_STIRLING_ERRORS, k.dtype), jnp.clip(k, 0, 9).astype(np.int32), mode="clip")


def _binomial_by_rejection(key: Array, n: Array, p: Array) -> Array:
    deviation = lax.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a = -0.0873 + 0.0248 * b + 0.01 * p
    height, odds, mode = (2.83 + 5.1 / b) * deviation, p / (1 - p), lax.floor((n + 1) * p)

    def accepts(k: Array, v: Array, margin: Array) -> Array:
        log_ratio = (  # of the probabilities of k and of the mode
            (mode + 0.5) * lax.log((mode + 1) / (odds * (n - mode + 1)))
            + (n + 1) * lax.log((n - mode + 1) / (n - k + 1))
            + (k + 0.5) * lax.log(odds * (n - k + 1) / (k + 1))
            + (_stirling_error(mode) + _stirling_error(n - mode) - _stirling_error(k) - _stirling_error(n - k))
        )
        return (k >= 0) & (k <= n) & (lax.log(v * height / (a / (margin * margin) + b)) <= log_ratio)

    return _transformed_rejection(key, a, b, n * p + 0.5, 0.92 - 4.2 / b, accepts)


@looping_sampler
def _binomial(key: Array, n: Array, p: Array, *, shape: Shape, dtype: DType) -> Array:
    n, p = spread(n, shape), spread(p, shape)
    valid = (n >= 0) & (p >= 0) & (p <= 1)
    # Count whichever of the successes and the failures is rarer.
    rare = jnp.where((p >= 0) & (p <= 1), lax.min(p, 1 - p), 0.01)
    many = (n * rare > 10) & lax.is_finite(n)
    n = lax.floor(n)
    few_trials = jnp.where(many | ~lax.is_finite(n), 0, n)

    def gap(key: Array) -> tuple[Array, Array]:
        use, key = split(key)
        trials = lax.ceil(lax.log(uniform(use, shape, p.dtype)) / lax.log1p(-rare))
        return key, jnp.where(rare == 0, math.inf, trials)

    arrivals = _count_arrivals(key, lambda total: total <= few_trials, gap, n)
    proposed = _binomial_by_rejection(key, jnp.where(many, n, 1e4), jnp.where(many, rare, 0.5))
    counts = lax.select(many, proposed, arrivals)
    counts = jnp.where(lax.is_finite(n), lax.select(p < 0.5, counts, n - counts), n)
    return lax.convert_element_type(jnp.where(valid, counts, math.nan), dtype)


def binomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None
) -> Array:
    """The number of successes in `n` trials of probability `p`, as floats. Invalid parameters give NaN."""
    dtype = dtype_of_kind("binomial", dtype, "f")
    shape_of("binomial", p)
    working = dtypes.to_inexact(dtypes.result_type(p))
    # In 16 bits the counts themselves would be rounded.
    shape, n, p = parameters("binomial", shape, working if working.itemsize >= 4 else dtypes.float32, n, p)
    return _binomial(one_key("binomial", key), lax.stop_gradient(n), lax.stop_gradient(p), shape=shape, dtype=dtype)


@looping_sampler
def _multinomial(key: Array, n: Array, p: Array, *, shape: Shape, unroll: int | bool) -> Array:
    p = jnp.moveaxis(spread(p, shape), -1, 0)
    # Each category takes a binomial share of what the ones before it left.
    left = lax.cumsum(p, 0, reverse=True)
    shares = jnp.clip(p / jnp.where(left == 0, 1, left), 0, 1)

    def step(trials: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        count = binomial(inputs[0], trials, inputs[1], dtype=trials.dtype)
        return trials - count, count

    return jnp.moveaxis(lax.scan(step, spread(n, shape[:-1]), (split(key, shape[-1]), shares), unroll=unroll)[1], 0, -1)


def multinomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    unroll: int | bool = 1,
) -> Array:
    """How many of `n` trials fall in each category, for the probabilities along the last axis of `p`."""
    name = "multinomial"
    if not (sizes := shape_of(name, p)):
        raise ValueError(with_user_line("multinomial needs a vector of probabilities, got a scalar."))
    shape = result_shape(name, sizes if shape is None else shape, (*shape_of(name, n), 1), sizes)
    working = dtypes.to_inexact(dtypes.result_type(n, p))
    n, p = (lax.convert_element_type(x, working) for x in (n, p))
    counts = _multinomial(one_key(name, key), n, p, shape=shape, unroll=unroll)
    return lax.convert_element_type(counts, dtypes.checked(float if dtype is None else dtype))
