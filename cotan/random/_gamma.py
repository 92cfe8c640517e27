"""The gamma distribution, and those made from it."""

import functools
from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, to_array
from cotan._core.avals import ShapedArray
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike, Shape, ShapeLike
from cotan._transforms.vmap import vmap
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin
from cotan.random._arguments import as_shape, dtype_of_kind, looping_sampler, parameters, result_shape, shape_of, spread
from cotan.random._basic import normal, rademacher, uniform
from cotan.random._continuous import exponential
from cotan.random._keys import one_key, split
from cotan.random._primitives import random_split_p
from cotan.random._reuse import consuming


def _marsaglia_tsang(key: Array, a: Array, log_space: bool) -> Array:
    """One sample, by "A simple method for generating gamma variables" (2000)."""
    dtype = a.dtype
    small = a < 1  # These are drawn for a + 1, and then shrunk by a uniform sample to the power 1 / a.
    d = jnp.where(small, a + 1, a) - 1 / 3
    c = (1 / 3) / lax.sqrt(d)

    def draw_normal(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, use = split(state[0])
        return key, normal(use, (), dtype)

    def propose(key: Array) -> tuple[Array, Array, Array]:
        key, normal_key, test_key = split(key, 3)
        _, x = lax.while_loop(lambda state: 1 + state[1] * c <= 0, draw_normal, draw_normal((normal_key, c)))
        base, square, u = 1 + x * c, x * x, uniform(test_key, (), dtype)
        v = base * base * base
        rejected = (u >= 1 - 0.0331 * (square * square)) & (lax.log(u) >= square / 2 + d * (1 - v + lax.log(v)))
        return key, v, rejected

    key, shrink_key = split(key)
    start = (key, jnp.ones((), dtype), jnp.ones((), bool))
    _, v, _ = lax.while_loop(lambda state: state[2], lambda state: propose(state[0]), start)
    u = uniform(shrink_key, (), dtype)
    if log_space:
        return lax.log(d) + lax.log(v) + jnp.where(small & (u != 0), lax.log1p(-u) * (1 / a), 0)
    return d * v * jnp.where(small, lax.pow(1 - u, 1 / a), 1)


@looping_sampler
def _gamma(keys: Array, a: Array, *, log_space: bool) -> Array:
    # Every element has a key of its own, so its sample does not depend on how often the others are rejected.
    each = random_split_p.bind(keys, shape=(a.size // max(keys.size, 1),))
    sample = vmap(functools.partial(_marsaglia_tsang, log_space=log_space))
    return lax.reshape(sample(lax.reshape(each, (a.size,)), lax.reshape(a, (a.size,))), a.shape)


class RandomGamma(Builtin):
    """Gamma samples, or their logarithms. The shape of the keys is a prefix of that of the concentrations."""

    def abstract(self, keys: Any, a: Any, *, log_space: bool) -> ShapedArray:
        if a.shape[: keys.ndim] != keys.shape or a.kind != "f":
            raise TypeError(f"random_gamma needs floats whose shape starts with that of the keys, got {keys} and {a}.")
        return ShapedArray(a.shape, a.dtype)

    def expand(self, keys: Array, a: Array, *, log_space: bool) -> Array:
        return _gamma(keys, to_array(a), log_space=log_space)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, log_space: bool) -> tuple[Array, Array]:
        # The sample moves with `a` so as to stay at the same quantile (Figurnov et al., 2018).
        a, sample = primals[1], self.bind(*primals, log_space=log_space)
        if not log_space:
            return sample, lax.mul(tangents[1], lax.random_gamma_grad(a, sample))
        x = lax.max(lax.exp(sample), scalar_like(sample, float(dtypes.finfo(sample.dtype).tiny)))
        return sample, lax.mul(tangents[1], lax.random_gamma_grad(a, x) / x)

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], *, log_space: bool) -> tuple[Array, int]:
        size = batching.batch_size(args, dims)
        leading = [lax.broadcast(x, (size,)) if d is None else batching.moveaxis(x, d, 0) for x, d in zip(args, dims)]
        return self.bind(*leading, log_space=log_space), 0


random_gamma_p = RandomGamma("random_gamma")


@consuming
def _draw(key: Array, a: Array, shape: Shape, log_space: bool) -> Array:
    return random_gamma_p.bind(key, spread(a, shape), log_space=log_space)


def gamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Gamma samples with concentration `a` and scale 1. They are differentiable in `a`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, gamma, key, a, shape, dtype)
    shape, a = parameters("gamma", shape, dtype_of_kind("gamma", dtype, "f"), a)
    return _draw(one_key("gamma", key), a, shape, False)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """The logarithms of gamma samples, which stay accurate for an `a` so small that the samples would be 0."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, loggamma, key, a, shape, dtype)
    shape, a = parameters("loggamma", shape, dtype_of_kind("loggamma", dtype, "f"), a)
    return _draw(one_key("loggamma", key), a, shape, True)


def beta(
    key: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Beta samples."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, beta, key, a, b, shape, dtype)
    shape, a, b = parameters("beta", shape, dtype_of_kind("beta", dtype, "f"), a, b)
    a_key, b_key = split(one_key("beta", key))
    return lax.logistic(_draw(a_key, a, shape, True) - _draw(b_key, b, shape, True))


def dirichlet(
    key: ArrayLike,
    alpha: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Dirichlet samples: probability vectors along the last axis, which `shape` leaves out."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, dirichlet, key, alpha, shape, dtype)
    if not (sizes := shape_of("dirichlet", alpha)):
        raise ValueError(with_user_line("dirichlet requires alpha.ndim >= 1, got a scalar."))
    shape = (*result_shape("dirichlet", shape, sizes[:-1]), sizes[-1])
    logs = loggamma(one_key("dirichlet", key), alpha, shape, dtype_of_kind("dirichlet", dtype, "f"))
    weights = lax.exp(logs - lax.stop_gradient(jnp.max(logs, -1, keepdims=True, initial=-jnp.inf)))
    return weights / jnp.sum(weights, -1, keepdims=True)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Chi-squared samples with `df` degrees of freedom."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, chisquare, key, df, shape, dtype)
    shape, df = parameters("chisquare", shape, dtype_of_kind("chisquare", dtype, "f"), df)
    return 2 * lax.exp(_draw(one_key("chisquare", key), df / 2, shape, True))


def f(
    key: ArrayLike,
    dfnum: ArrayLike,
    dfden: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Samples of Fisher's F: a ratio of two chi-squared samples, each over its degrees of freedom."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, f, key, dfnum, dfden, shape, dtype)
    shape, *degrees = parameters("f", shape, dtype_of_kind("f", dtype, "f"), dfnum, dfden)
    parts = zip(split(one_key("f", key)), reversed(degrees))
    below, above = (chisquare(part, df, shape, df.dtype) / df for part, df in parts)
    return above / below


def t(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Samples of Student's t with `df` degrees of freedom."""
    shape, df = parameters("t", shape, dtype_of_kind("t", dtype, "f"), df)
    normal_key, gamma_key = split(one_key("t", key))
    half = df / 2
    draws = normal(normal_key, shape, df.dtype, out_sharding=out_sharding)
    return draws * lax.sqrt(half / _draw(gamma_key, half, shape, False))


def generalized_normal(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Samples whose density is proportional to exp(-|x| ** p)."""
    name = "generalized_normal"
    shape, p = parameters(name, as_shape(shape), dtype_of_kind(name, dtype, "f"), p)
    size_key, sign_key = split(one_key(name, key))
    signs = rademacher(sign_key, shape, p.dtype, out_sharding=out_sharding)
    return signs * lax.pow(_draw(size_key, 1 / p, shape, False), 1 / p)


def ball(
    key: ArrayLike, d: int, p: float = 2, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Points spread evenly in the unit ball of the p-norm in `d` dimensions (Barthe et al., 2005)."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, ball, key, d, p, shape, dtype)
    shape, dtype = as_shape(shape), dtype_of_kind("ball", dtype, "f")
    point_key, slack_key = split(one_key("ball", key))
    points = generalized_normal(point_key, p, (*shape, d), dtype)
    total = jnp.sum(jnp.abs(points) ** p, -1) + exponential(slack_key, shape, dtype)
    return points / (total ** (1 / p))[..., None]
