"""The samplers that the others are built on: bits, uniform, normal, integers and coin tosses."""

import math
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar, scalar_like, to_array
from cotan._core.avals import ShapedArray
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape, ShapeLike
from cotan.lax._convert import convert
from cotan.random._arguments import aligned, as_shape, dtype_of_kind, parameters, result_shape, sampler, shape_of
from cotan.random._generators import UNSIGNED, bitcast
from cotan.random._keys import one_key, split
from cotan.random._primitives import random_bits_p


@sampler
def _bits(key: Array, *, width: int, shape: Shape) -> Array:
    return random_bits_p.bind(key, bit_width=width, shape=shape)


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Unsigned integers in which every bit is random."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, bits, key, shape, dtype)
    dtype = dtype_of_kind("bits", dtype, "u")
    if dtype not in UNSIGNED.values():
        raise TypeError(with_user_line(f"bits needs a dtype of 8, 16, 32 or 64 bits, got {dtype}."))
    return _bits(one_key("bits", key), width=8 * dtype.itemsize, shape=as_shape(shape))


def unit_interval(key: Array, shape: Shape, dtype: DType) -> Array:
    """Uniform on [0, 1): random fraction bits under the exponent of 1.0, less one."""
    info = dtypes.finfo(dtype)
    if info.bits not in UNSIGNED:
        raise TypeError(with_user_line(f"Uniform sampling needs a dtype of 8, 16, 32 or 64 bits, got {dtype}."))
    width, unsigned = 8 if info.nmant < 8 else info.bits, UNSIGNED[info.bits]
    drawn = random_bits_p.bind(key, bit_width=width, shape=shape)
    if width != info.bits:
        drawn = convert(drawn, unsigned)
    fraction = lax.shift_right_logical(drawn, scalar_like(drawn, width - info.nmant))
    from_one = bitcast(lax.bitwise_or(fraction, scalar_like(drawn, int(np.ones((), dtype).view(unsigned)))), dtype)
    return lax.sub(from_one, scalar_like(from_one, 1))


def between(key: Array, low: Any, high: Any, shape: Shape, dtype: DType) -> Array:
    """Uniform on [low, high), for bounds that are Python floats or arrays from `parameters`."""
    low, high = (x if isinstance(x, Array) else scalar(x, ShapedArray((), dtype)) for x in (low, high))
    return lax.max(low, lax.add(lax.mul(unit_interval(key, shape, dtype), lax.sub(high, low)), low))


@sampler
def _uniform(key: Array, low: Any = None, high: Any = None, *, shape: Shape, dtype: DType) -> Array:
    return unit_interval(key, shape, dtype) if low is None else between(key, low, high, shape, dtype)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DTypeLike = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    out_sharding: Any = None,
) -> Array:
    """Floats spread evenly over [minval, maxval)."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, uniform, key, shape, dtype, minval, maxval)
    key, shape, dtype = one_key("uniform", key), as_shape(shape), dtype_of_kind("uniform", dtype, "f")
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return _uniform(key, shape=shape, dtype=dtype)
    low, high = (aligned(lax.convert_element_type(x, dtype), shape) for x in (minval, maxval))
    return _uniform(key, low, high, shape=shape, dtype=dtype)


@sampler
def _normal(key: Array, *, shape: Shape, dtype: DType) -> Array:
    if dtypes.kind(dtype) == "c":
        parts = [_normal(part, shape=shape, dtype=dtypes.to_real(dtype)) for part in split(key)]
        return lax.complex(*[part / math.sqrt(2) for part in parts])
    quantile = lax.erf_inv(between(key, float(dtypes.finfo(dtype).epsneg) - 1, 1.0, shape, dtype))
    return lax.mul(scalar_like(quantile, math.sqrt(2)), quantile)


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Normal samples with mean 0 and variance 1, real or complex."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, normal, key, shape, dtype)
    return _normal(one_key("normal", key), shape=as_shape(shape), dtype=dtype_of_kind("normal", dtype, "fc"))


@sampler
def _truncated_normal(key: Array, lower: Array, upper: Array, *, shape: Shape) -> Array:
    root = math.sqrt(2)
    x = root * lax.erf_inv(between(key, lax.erf(lower / root), lax.erf(upper / root), shape, lower.dtype))
    # Rounding can reach a bound, or infinity; the interval is open.
    least = lax.nextafter(lax.stop_gradient(lower), scalar_like(x, math.inf))
    most = lax.nextafter(lax.stop_gradient(upper), scalar_like(x, -math.inf))
    return lax.min(lax.max(x, least), most)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Standard normal samples, given that they lie strictly between `lower` and `upper`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, truncated_normal, key, lower, upper, shape, dtype)
    name = "truncated_normal"
    shape, lower, upper = parameters(name, shape, dtype_of_kind(name, dtype, "f"), lower, upper)
    return _truncated_normal(one_key(name, key), lower, upper, shape=shape)


def _saturate(x: Array, dtype: DType) -> Array:
    """Integers converted to `dtype`, with those outside its range moved to the nearest end."""
    source, target = dtypes.iinfo(x.dtype), dtypes.iinfo(dtype)
    if source.min < target.min:
        x = lax.max(x, scalar_like(x, int(target.min)))
    if source.max > target.max:
        x = lax.min(x, scalar_like(x, int(target.max)))
    return lax.convert_element_type(x, dtype)


@sampler
def _randint(key: Array, low: Array, high: Array, *, shape: Shape, dtype: DType) -> Array:
    info = dtypes.iinfo(dtype)
    if info.bits < 32:  # Drawn as int32, where the bias of a remainder is negligible.
        low, high = (_saturate(x, dtypes.int32) for x in (low, high))
        low, high = jnp.clip(low, int(info.min), int(info.max)), jnp.clip(high, int(info.min), int(info.max) + 1)
        return lax.convert_element_type(_randint(key, low, high, shape=shape, dtype=dtypes.int32), dtype)
    unsigned = UNSIGNED[info.bits]
    past_range = high > scalar_like(high, int(info.max)) if dtypes.iinfo(high.dtype).max > info.max else None
    low, high = _saturate(low, dtype), _saturate(high, dtype)
    span = lax.convert_element_type(lax.sub(high, low), unsigned)
    if past_range is not None:
        span = lax.add(span, lax.convert_element_type(past_range, unsigned))
    span = jnp.where(lax.le(high, low), scalar_like(span, 1), span)
    # Two draws stand for one number of twice the width, whose remainder is found from theirs.
    upper, lower = (lax.rem(random_bits_p.bind(part, bit_width=info.bits, shape=shape), span) for part in split(key))
    root = lax.rem(scalar_like(span, 1 << info.bits // 2), span)
    offset = lax.rem(lax.add(lax.mul(upper, lax.rem(lax.mul(root, root), span)), lower), span)
    return lax.add(low, lax.convert_element_type(offset, dtype))


def randint(
    key: ArrayLike,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Integers spread evenly over [minval, maxval)."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, randint, key, shape, minval, maxval, dtype)
    dtype = dtypes.checked(int if dtype is None else dtype)
    if not dtypes.is_integer(dtype):
        raise TypeError(with_user_line(f"randint only accepts integer dtypes, got {dtype}."))
    shape = result_shape("randint", as_shape(shape), shape_of("randint", minval), shape_of("randint", maxval))
    bounds = [to_array(x) for x in (minval, maxval)]
    bounds = [x if x.aval.kind in "iu" else lax.convert_element_type(x, dtypes.default_int()) for x in bounds]
    low, high = (aligned(x, shape) for x in bounds)
    return _randint(one_key("randint", key), low, high, shape=shape, dtype=dtype)


@sampler
def _bernoulli(key: Array, p: Array, *, shape: Shape, fine: bool) -> Array:
    if not fine:
        return lax.lt(unit_interval(key, shape, p.dtype), p)
    coarse, rest = unit_interval(key, (2, *shape), p.dtype)
    return lax.lt(rest * float(dtypes.finfo(p.dtype).eps), lax.sub(p, coarse))


def bernoulli(
    key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None, mode: str = "low", *, out_sharding: Any = None
) -> Array:
    """Booleans that are true with probability `p`. Mode 'high' spends twice the bits, for a very small `p`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, bernoulli, key, p, shape, mode)
    if mode not in ("low", "high"):
        raise ValueError(with_user_line(f"got mode={mode!r}, expected 'high' or 'low'."))
    p = p if isinstance(p, Array) else jnp.asarray(p)
    if p.aval.kind != "f":
        raise TypeError(with_user_line(f"bernoulli probability `p` must have a floating dtype, got {p.dtype}."))
    shape, p = parameters("bernoulli", shape, p.dtype, p)
    return _bernoulli(one_key("bernoulli", key), p, shape=shape, fine=mode == "high")


def rademacher(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike = None, *, out_sharding: Any = None) -> Array:
    """Signs: -1 or 1, with equal probability."""
    dtype = dtypes.checked(int if dtype is None else dtype)
    heads = lax.convert_element_type(bernoulli(key, 0.5, shape, out_sharding=out_sharding), dtype)
    return lax.sub(lax.add(heads, heads), scalar_like(heads, 1))
