"""Initial values for weights. Each initializer is a function of (key, shape, dtype); most names here make one."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from cotan import lax, random
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_shape
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape, ShapeLike

__all__ = [
    "Initializer",
    "constant",
    "delta_orthogonal",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

_Axes = int | Sequence[int]
# The standard deviations of a standard normal, real and complex, that is cut off at a distance of 2.
_TRUNCATED_DEVIATION = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
_TRUNCATED_COMPLEX_DEVIATION = math.sqrt(1 - 5 * math.exp(-4))  # 1% low, as in JAX, so that seeds reproduce


@runtime_checkable
class Initializer(Protocol):
    """The type of a function that makes initial weights."""

    def __call__(self, key: Array, shape: ShapeLike, dtype: DTypeLike = None, out_sharding: Any = None) -> Array: ...


def _initializer(draw: Any, default_dtype: DTypeLike) -> Initializer:
    def init(key: Array, shape: ShapeLike, dtype: DTypeLike = default_dtype, out_sharding: Any = None) -> Array:
        if out_sharding is not None:
            return with_out_sharding(out_sharding, init, key, shape, dtype)
        sizes = canonicalize_shape((shape,) if isinstance(shape, int) else shape)
        return draw(key, sizes, dtypes.checked(float if dtype is None else dtype))

    return init


def constant(value: ArrayLike, dtype: DTypeLike = None) -> Initializer:
    """An initializer that fills the weights with `value`."""
    return _initializer(lambda key, shape, dtype: jnp.full(shape, value, dtype), dtype)


def zeros(key: Array, shape: ShapeLike, dtype: DTypeLike = None, out_sharding: Any = None) -> Array:
    """Weights that are all 0. The key is not used."""
    return constant(0)(key, shape, dtype, out_sharding)


def ones(key: Array, shape: ShapeLike, dtype: DTypeLike = None, out_sharding: Any = None) -> Array:
    """Weights that are all 1. The key is not used."""
    return constant(1)(key, shape, dtype, out_sharding)


def uniform(scale: Any = 0.01, dtype: DTypeLike = None) -> Initializer:
    """An initializer that is uniform on [0, scale)."""
    return _initializer(lambda key, shape, dtype: random.uniform(key, shape, dtype) * jnp.asarray(scale, dtype), dtype)


def normal(stddev: Any = 0.01, dtype: DTypeLike = None) -> Initializer:
    """An initializer that is normal with mean 0."""
    return _initializer(lambda key, shape, dtype: random.normal(key, shape, dtype) * jnp.asarray(stddev, dtype), dtype)


def truncated_normal(stddev: Any = 0.01, dtype: DTypeLike = None, lower: Any = -2.0, upper: Any = 2.0) -> Initializer:
    """An initializer that scales by `stddev` a standard normal cut off at `lower` and `upper`."""

    def draw(key: Array, shape: Shape, dtype: DType) -> Array:
        return random.truncated_normal(key, lower, upper, shape, dtype) * jnp.asarray(stddev, dtype)

    return _initializer(draw, dtype)


def _fans(shape: Shape, in_axis: _Axes, out_axis: _Axes, batch_axis: _Axes) -> dict[str, float]:
    if in_axis == -2 and len(shape) < 2:
        raise ValueError(with_user_line(f"Weights of shape {shape} have no input and output axes. Give two or more."))
    inputs, outputs, batch = (
        math.prod(shape[i] for i in (axes if isinstance(axes, Sequence) else (axes,)))
        for axes in (in_axis, out_axis, batch_axis)
    )
    window = math.prod(shape) / (inputs * outputs * batch)
    fan_in, fan_out = inputs * window, outputs * window
    return {
        "fan_in": fan_in,
        "fan_out": fan_out,
        "fan_avg": (fan_in + fan_out) / 2,
        "fan_geo_avg": (fan_in * fan_out) ** 0.5,
    }


def _unit_variance(key: Array, distribution: str, shape: Shape, dtype: DType) -> Array:
    if distribution == "normal":
        return random.normal(key, shape, dtype)
    if dtypes.kind(dtype) != "c":
        if distribution == "uniform":
            return random.uniform(key, shape, dtype, -1) * math.sqrt(3)
        return random.truncated_normal(key, -2, 2, shape, dtype) / _TRUNCATED_DEVIATION
    area, turn = (random.uniform(part, shape, dtypes.to_real(dtype)) for part in random.split(key))
    if distribution == "uniform":
        radius = lax.sqrt(2 * area)
    else:
        radius = lax.sqrt(-lax.log1p(math.expm1(-4) * area)) / _TRUNCATED_COMPLEX_DEVIATION
    return lax.complex(radius * lax.cos(2 * math.pi * turn), radius * lax.sin(2 * math.pi * turn))


def variance_scaling(
    scale: Any,
    mode: str,
    distribution: str,
    in_axis: _Axes = -2,
    out_axis: _Axes = -1,
    batch_axis: _Axes = (),
    dtype: DTypeLike = None,
) -> Initializer:
    """An initializer with variance `scale / n`.

    `mode` says what `n` is: 'fan_in', 'fan_out', 'fan_avg' or 'fan_geo_avg'. `distribution` is 'truncated_normal',
    'normal' or 'uniform'. Axes that are not named count as a convolution's window.
    """

    def draw(key: Array, shape: Shape, dtype: DType) -> Array:
        if distribution not in ("truncated_normal", "normal", "uniform"):
            raise ValueError(with_user_line(f"invalid distribution for variance scaling initializer: {distribution}"))
        if 0 in shape:
            return jnp.zeros(shape, dtype)
        fans = _fans(shape, in_axis, out_axis, batch_axis)
        if mode not in fans:
            raise ValueError(with_user_line(f"variance_scaling's mode is one of {[*fans]}, got {mode!r}."))
        return _unit_variance(key, distribution, shape, dtype) * jnp.asarray((scale / fans[mode]) ** 0.5, dtype)

    return _initializer(draw, dtype)


def _preset(name: str, scale: float, mode: str, distribution: str) -> Any:
    def make(in_axis: _Axes = -2, out_axis: _Axes = -1, batch_axis: _Axes = (), dtype: DTypeLike = None) -> Initializer:
        return variance_scaling(scale, mode, distribution, in_axis, out_axis, batch_axis, dtype)

    make.__name__ = make.__qualname__ = name
    make.__doc__ = f"The initializer `variance_scaling({scale}, {mode!r}, {distribution!r})`."
    return make


glorot_uniform = xavier_uniform = _preset("glorot_uniform", 1.0, "fan_avg", "uniform")
glorot_normal = xavier_normal = _preset("glorot_normal", 1.0, "fan_avg", "truncated_normal")
he_uniform = kaiming_uniform = _preset("he_uniform", 2.0, "fan_in", "uniform")
he_normal = kaiming_normal = _preset("he_normal", 2.0, "fan_in", "truncated_normal")
lecun_uniform = _preset("lecun_uniform", 1.0, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1.0, "fan_in", "truncated_normal")


def orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: DTypeLike = None) -> Initializer:
    """An initializer of `scale` times a random orthogonal matrix, whose rows are all axes but `column_axis`."""

    def draw(key: Array, shape: Shape, dtype: DType) -> Array:
        if len(shape) < 2:
            raise ValueError(with_user_line(f"orthogonal initializer requires at least a 2D shape, got {shape}."))
        others = list(shape)
        columns = others.pop(column_axis)
        matrix = random.orthogonal(key, math.prod(others), (), dtype, columns)
        return jnp.asarray(scale, dtype) * jnp.moveaxis(matrix.reshape(*others, columns), -1, column_axis)

    return _initializer(draw, dtype)


def delta_orthogonal(scale: Any = 1.0, column_axis: int = -1, dtype: DTypeLike = None) -> Initializer:
    """An initializer of convolution kernels that are 0 but for an orthogonal matrix at the window's centre."""

    def draw(key: Array, shape: Shape, dtype: DType) -> Array:
        if not 3 <= len(shape) <= 5 or shape[-1] < shape[-2]:
            raise ValueError(
                with_user_line(f"delta_orthogonal needs 3 to 5 axes, and no fewer outputs than inputs, got {shape}.")
            )
        centre = tuple((size - 1) // 2 for size in shape[:-2])
        return jnp.zeros(shape, dtype).at[centre].set(orthogonal(scale, column_axis)(key, shape[-2:], dtype))

    return _initializer(draw, dtype)
