"""Continuous distributions that are a formula in uniform or normal samples."""

import math
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.config import settings
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape, ShapeLike
from cotan.random._arguments import as_shape, dtype_of_kind, parameters, result_shape, sampler, shape_of
from cotan.random._basic import between, normal, rademacher, uniform, unit_interval
from cotan.random._keys import one_key, split
from cotan.random._primitives import random_bits_p


def _uniform_above(name: str, key: ArrayLike, shape: Any, dtype: DTypeLike, least: str, out_sharding: Any) -> Array:
    """Uniform samples below 1 and from the attribute `least` of the dtype's `finfo`, so that they are never 0."""
    dtype = dtype_of_kind(name, dtype, "f")
    low = float(getattr(dtypes.finfo(dtype), least))
    return uniform(one_key(name, key), shape, dtype, low, out_sharding=out_sharding)


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Exponential samples with mean 1."""
    dtype = dtype_of_kind("exponential", dtype, "f")
    return lax.neg(lax.log1p(lax.neg(uniform(one_key("exponential", key), shape, dtype, out_sharding=out_sharding))))


def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Standard Cauchy samples."""
    return lax.tan(math.pi * (_uniform_above("cauchy", key, shape, dtype, "eps", out_sharding) - 0.5))


def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Standard logistic samples."""
    u = _uniform_above("logistic", key, shape, dtype, "tiny", out_sharding)
    return lax.log(u) - lax.log1p(-u)


def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Standard Laplace samples."""
    dtype = dtype_of_kind("laplace", dtype, "f")
    u = uniform(one_key("laplace", key), shape, dtype, float(dtypes.finfo(dtype).epsneg) - 1, out_sharding=out_sharding)
    return lax.sign(u) * lax.log1p(-lax.abs(u))


def _gumbel_from_two_words(key: Array, shape: Shape, dtype: DType) -> Array:
    """Read two words as one long fraction, and measure it from the nearer of 0 and 1, so both tails are finely cut."""
    width, wide = 8 * dtype.itemsize, dtypes.promote_types(dtype, dtypes.float32)
    high, low = random_bits_p.bind(key, bit_width=width, shape=(2, *shape))
    near_zero = lax.clz(high) > 0
    high, low = (lax.select(near_zero, word, ~word).astype(wide) for word in (high, low))
    distance = (high + jnp.where(near_zero, lax.max(low, lax.full_like(low, 0.5)), low + 1) * 2.0**-width) * 2.0**-width
    return -lax.log(-lax.select(near_zero, lax.log1p(-distance), lax.log(distance)))


@sampler
def _gumbel(key: Array, *, shape: Shape, dtype: DType, mode: str) -> Array:
    info = dtypes.finfo(dtype)
    if mode == "low":
        return -lax.log(-lax.log(between(key, float(info.tiny), 1.0, shape, dtype)))
    if mode == "highest":
        return lax.convert_element_type(_gumbel_from_two_words(key, shape, dtype), dtype)
    # The upper tail comes from values near 0, so a second draw fills in their missing low bits.
    coarse, rest = unit_interval(key, (2, *shape), dtype)
    u = lax.select(coarse >= 0.5, coarse, coarse + float(info.eps) * rest + float(info.tiny))
    return -lax.log(-lax.log1p(-u))


def gumbel(
    key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, mode: str | None = None, *, out_sharding: Any = None
) -> Array:
    """Standard Gumbel samples. Modes 'high' and 'highest' spend more bits to reach further into the upper tail."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, gumbel, key, shape, dtype, mode)
    if mode is None:
        mode = "high" if settings.jax_high_dynamic_range_gumbel else "low"
    if mode not in ("low", "high", "highest"):
        raise ValueError(with_user_line(f"gumbel's mode is 'low', 'high' or 'highest', got {mode!r}."))
    return _gumbel(one_key("gumbel", key), shape=as_shape(shape), dtype=dtype_of_kind("gumbel", dtype, "f"), mode=mode)


def pareto(
    key: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike = None, *, out_sharding: Any = None
) -> Array:
    """Pareto samples from 1 upwards, with tail index `b`."""
    shape, b = parameters("pareto", shape, dtype_of_kind("pareto", dtype, "f"), b)
    return lax.exp(exponential(one_key("pareto", key), shape, b.dtype, out_sharding=out_sharding) / b)


def weibull_min(
    key: ArrayLike, scale: ArrayLike, concentration: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None
) -> Array:
    """Weibull samples."""
    draws = exponential(one_key("weibull_min", key), shape, dtype_of_kind("weibull_min", dtype, "f"))
    return jnp.power(draws, jnp.divide(1.0, concentration)) * scale


def rayleigh(
    key: ArrayLike,
    scale: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Rayleigh samples."""
    shape, scale = parameters("rayleigh", shape, dtype_of_kind("rayleigh", dtype, "f"), scale)
    u = uniform(one_key("rayleigh", key), shape, scale.dtype, out_sharding=out_sharding)
    return scale * lax.sqrt(-2 * lax.log(u))


def lognormal(
    key: ArrayLike,
    sigma: ArrayLike = 1.0,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Samples whose logarithm is normal, with mean 0 and standard deviation `sigma`."""
    shape, sigma = parameters("lognormal", shape, dtype_of_kind("lognormal", dtype, "fc"), sigma)
    return lax.exp(normal(one_key("lognormal", key), shape, sigma.dtype, out_sharding=out_sharding) * sigma)


def maxwell(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Maxwell samples: the lengths of standard normal vectors in three dimensions."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, maxwell, key, shape, dtype)
    vectors = normal(one_key("maxwell", key), (*as_shape(shape), 3), dtype_of_kind("maxwell", dtype, "f"))
    return lax.sqrt(jnp.sum(vectors * vectors, -1))


def double_sided_maxwell(
    key: ArrayLike, loc: ArrayLike, scale: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None
) -> Array:
    """`loc`, plus or minus `scale` times a Maxwell sample. The parameters' shape follows `shape` in the result."""
    name = "double_sided_maxwell"
    dtype = dtype_of_kind(name, dtype, "f")
    each = result_shape(name, None, shape_of(name, loc), shape_of(name, scale))
    shape = (as_shape(shape) or each) + each
    length_key, sign_key = split(one_key(name, key))
    loc, scale = (jnp.broadcast_to(x, shape) for x in (loc, scale))
    return rademacher(sign_key, shape, dtype) * maxwell(length_key, shape, dtype) * scale + loc


def wald(
    key: ArrayLike,
    mean: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Inverse Gaussian samples with shape parameter 1, by the method of Michael, Schucany and Haas."""
    shape, mean = parameters("wald", shape, dtype_of_kind("wald", dtype, "f"), mean)
    normal_key, choice_key = split(one_key("wald", key))
    half = mean * lax.square(normal(normal_key, shape, mean.dtype, out_sharding=out_sharding)) / 2
    # The two candidates are mean / ratio and mean * ratio. Written so, neither suffers cancellation.
    ratio = 1 + half + lax.sqrt(half * (2 + half))
    return lax.select(uniform(choice_key, shape, mean.dtype) <= ratio / (1 + ratio), mean / ratio, mean * ratio)


def triangular(
    key: ArrayLike,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Samples whose density rises in a line from `left` to `mode`, and falls in one to `right`."""
    dtype = dtype_of_kind("triangular", dtype, "f")
    shape, left, mode, right = parameters("triangular", shape, dtype, left, mode, right)
    u = uniform(one_key("triangular", key), shape, dtype, out_sharding=out_sharding)
    width = right - left
    rising = u < (mode - left) / width
    distance = lax.sqrt(width * lax.select(rising, u * (mode - left), (1 - u) * (right - mode)))
    return lax.select(rising, left + distance, right - distance)


def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    method: str = "cholesky",
    *,
    out_sharding: Any = None,
) -> Array:
    """Normal vectors with the given mean and covariance, which `method` factors: 'cholesky', 'svd' or 'eigh'."""
    name = "multivariate_normal"
    if method not in ("cholesky", "svd", "eigh"):
        raise ValueError(with_user_line(f"method must be one of 'cholesky', 'svd' and 'eigh', got {method!r}."))
    mean_shape, cov_shape = shape_of(name, mean), shape_of(name, cov)
    if not mean_shape or cov_shape[-2:] != mean_shape[-1:] * 2:
        raise ValueError(
            with_user_line(f"{name} needs a mean (..., n) and a cov (..., n, n), got {mean_shape} and {cov_shape}.")
        )
    common = dtypes.to_inexact(dtypes.result_type(mean, cov))
    mean, cov = jnp.asarray(mean, common), jnp.asarray(cov, common)
    dtype = dtype_of_kind(name, common if dtype is None else dtype, "f")
    shape = (*result_shape(name, shape, mean_shape[:-1], cov_shape[:-2]), mean_shape[-1])
    if method == "cholesky":
        factor = jnp.linalg.cholesky(cov)
    else:
        axes, variances = jnp.linalg.svd(cov)[:2] if method == "svd" else tuple(jnp.linalg.eigh(cov))[::-1]
        factor = axes * jnp.sqrt(variances)[..., None, :]
    draws = normal(one_key(name, key), shape, dtype, out_sharding=out_sharding)
    factor = lax.broadcast_to_rank(factor, len(shape) + 1) if factor.ndim > 2 else factor
    return lax.broadcast_to_rank(mean, len(shape)) + jnp.einsum("...ij,...j->...i", factor, draws)


def orthogonal(
    key: ArrayLike,
    n: int,
    shape: ShapeLike = (),
    dtype: DTypeLike = None,
    m: int | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Matrices of `n` rows and `m` columns, orthogonal or unitary, from the uniform (Haar) distribution."""
    n, m = as_shape((n, n if m is None else m))
    tall = normal(
        one_key("orthogonal", key), (*as_shape(shape), max(n, m), min(n, m)), dtype, out_sharding=out_sharding
    )
    q, r = jnp.linalg.qr(tall)
    # QR is unique, and so Q is uniform, only once R's diagonal is made positive.
    q = q * jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
    return jnp.swapaxes(q, -1, -2) if n < m else q
