"""Resampling images. Pixel `i` covers the interval from `i` to `i + 1`, so its centre is at `i + 0.5`."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis, canonicalize_shape
from cotan._core.sizes import typical
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, Shape
from cotan.numpy._promotion import as_array, promote_dtypes_inexact, to_inexact_array

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]

_ALIASES = {
    **dict.fromkeys(("bilinear", "trilinear", "triangle"), "linear"),
    **dict.fromkeys(("bicubic", "tricubic"), "cubic"),
    "bicubic-pytorch": "cubic-pytorch",
}


class ResizeMethod(enum.Enum):
    """How the values between pixels are found."""

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4
    CUBIC_PYTORCH = 5
    AREA = 6

    @staticmethod
    def from_string(s: str) -> "ResizeMethod":
        """The method with a name such as "bilinear" or "lanczos3"."""
        names = {method.name.lower().replace("_", "-"): method for method in ResizeMethod}
        if _ALIASES.get(s, s) not in names:
            raise ValueError(with_user_line(f'Unknown resize method "{s}". Use one of {list(names)}.'))
        return names[_ALIASES.get(s, s)]


def _cubic(distance: Array, slope: float) -> Array:
    """Keys's piecewise cubic, with the given slope at distance 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return jnp.where(distance < 1, near, jnp.where(distance < 2, far, 0))


def _cubic_with_edges_repeated(centres: Array, pixels: Array) -> Array:
    """PyTorch's weights. An edge pixel also gets those of the places beyond it."""
    weights = _cubic(abs(centres - pixels), -0.75)
    for edge, outwards in (0.5, -1), (pixels.shape[0] - 0.5, 1):
        beyond = sum(_cubic(abs(centres - (edge + step * outwards)), -0.75) for step in (1, 2, 3))
        weights += jnp.where(pixels == edge, beyond, 0)
    return weights


def _kernel(method: ResizeMethod, distance: Array) -> Array:
    if method is ResizeMethod.LINEAR:
        return jnp.maximum(1 - distance, 0)
    if method in (ResizeMethod.CUBIC, ResizeMethod.CUBIC_PYTORCH):
        return _cubic(distance, -0.5)
    radius = 3 if method is ResizeMethod.LANCZOS3 else 5
    return jnp.where(distance < radius, jnp.sinc(distance) * jnp.sinc(distance / radius), 0)


def _weights(size: int, count: int, scale: Any, shift: Any, method: ResizeMethod, antialias: bool, dtype: Any) -> Array:
    """How much each of `size` input pixels (rows) adds to each of `count` output pixels (columns)."""
    footprint = 1 / scale
    centres = ((lax.iota(dtype, count) + 0.5 - shift) * footprint)[None]
    pixels = lax.iota(dtype, size)[:, None] + 0.5
    if method is ResizeMethod.CUBIC_PYTORCH and not antialias:
        return _cubic_with_edges_repeated(jnp.clip(centres, -1.5, size + 1.5), pixels)
    distance = abs(centres - pixels)
    if method is ResizeMethod.AREA:
        reach = abs(footprint) / 2
        weights = jnp.maximum(
            jnp.minimum(centres + reach, pixels + 0.5) - jnp.maximum(centres - reach, pixels - 0.5), 0
        )
    else:
        weights = _kernel(method, distance / jnp.maximum(footprint, 1) if antialias else distance)
    total = weights.sum(0, keepdims=True)
    usable = (abs(total) > 1e-4) & (centres >= 0) & (centres <= size)
    return jnp.where(usable, weights / jnp.where(usable, total, 1), 0)


def _resampled(
    x: Array, shape: Shape, maps: dict[int, Any], method: ResizeMethod, antialias: bool, precision: Any
) -> Array:
    """Resample each axis of `maps` by its (scale, shift). Those that shrink most go first, which leaves least work."""
    wide = dtypes.float64 if dtypes.to_real(x.dtype) == dtypes.float64 else dtypes.float32
    for axis in sorted(maps, key=lambda axis: typical(shape[axis]) / max(typical(x.shape[axis]), 1)):
        scale, shift = maps[axis]
        weights = _weights(x.shape[axis], shape[axis], scale, shift, method, antialias, wide).astype(x.dtype)
        x = jnp.moveaxis(lax.dot_general(x, weights, (((axis,), (0,)), ((), ())), precision), -1, axis)
    return x


def _arguments(x: Array, shape: Sequence[int], method: str | ResizeMethod) -> tuple[Shape, ResizeMethod]:
    if len(shape) != x.ndim:
        raise ValueError(with_user_line(f"shape must have a size for each axis of the image {x.shape}, got {shape}."))
    return canonicalize_shape(shape), method if isinstance(method, ResizeMethod) else ResizeMethod.from_string(method)


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> Array:
    """Stretch an array to `shape`, which lists every axis. `antialias` widens the filter along axes that shrink.

    The method "nearest" keeps the dtype, and the others give floats.
    """
    x = as_array("resize", image)
    shape, method = _arguments(x, shape, method)
    changed = {axis: (size, count) for axis, (size, count) in enumerate(zip(x.shape, shape)) if size != count}
    if not x.size and all(shape):
        raise ValueError(with_user_line(f"An empty image of shape {x.shape} cannot be resized to {shape}."))
    x = x if method is ResizeMethod.NEAREST else to_inexact_array("resize", x)
    if not all(shape):
        return lax.full_like(x, 0, shape=shape)
    if method is not ResizeMethod.NEAREST:
        maps = {axis: (count / size, 0.0) for axis, (size, count) in changed.items()}
        return _resampled(x, shape, maps, method, antialias, precision)
    for axis, (size, count) in changed.items():
        if count % size == 0:
            x = jnp.repeat(x, count // size, axis)
        else:
            x = jnp.take(x, (2 * np.arange(count) + 1) * size // (2 * count), axis, mode="clip")
    return x


def scale_and_translate(
    image: ArrayLike,
    shape: Sequence[int],
    spatial_dims: Sequence[int],
    scale: ArrayLike,
    translation: ArrayLike,
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> Array:
    """Resample so that position `p` along `spatial_dims[i]` moves to `p * scale[i] + translation[i]`.

    Output pixels that come from outside the image are zero. The scale and the translation may be traced.
    """
    x = to_inexact_array("scale_and_translate", image)
    shape, method = _arguments(x, shape, method)
    if method is ResizeMethod.NEAREST:
        raise ValueError(with_user_line("scale_and_translate cannot use the method 'nearest'. Try 'linear'."))
    scales, shifts = promote_dtypes_inexact(scale, translation, name="scale_and_translate")
    axes = [canonicalize_axis(axis, x.ndim) for axis in spatial_dims]
    if not scales.shape == shifts.shape == (len(axes),):
        raise ValueError(with_user_line(f"scale and translation need one entry for each of the axes {spatial_dims}."))
    return _resampled(x, shape, dict(zip(axes, zip(scales, shifts))), method, antialias, precision)
