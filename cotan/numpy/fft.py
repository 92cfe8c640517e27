"""Discrete Fourier transforms of any length.

A length `n`, or lengths `s`, cut the signal or fill it with zeros. `norm` says which direction divides by the number of
points: `"backward"` (the default), `"forward"`, or `"ortho"` for its square root in both.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import as_size, max_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.lax._fft import FftType
from cotan.numpy._promotion import as_array

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Sizes = Sequence[int] | None
_FORWARD_POWERS = {None: 0, "backward": 0, "ortho": -0.5, "forward": -1}


def _resolve(name: str, kind: FftType, a: Array, s: Sizes, axes: Sizes) -> tuple[list[int], list[int]]:
    """The axes to transform, and the signal's length along each."""
    if axes is None:
        axes = range(a.ndim) if s is None else range(-len(s), 0)
    axes = [canonicalize_axis(axis, a.ndim) for axis in axes]
    if len(set(axes)) != len(axes):
        raise ValueError(with_user_line(f"{name} cannot transform an axis twice, got axes {axes}."))
    if s is None:
        lengths = [a.shape[axis] for axis in axes]
        return axes, [*lengths[:-1], max(2 * lengths[-1] - 2, 0)] if kind == FftType.IRFFT and axes else lengths
    lengths = list(map(as_size, s))
    if len(lengths) != len(axes) or min(lengths, default=0) < 0:
        raise ValueError(
            with_user_line(f"{name} needs a length that is not negative for each of axes {axes}, got {s}.")
        )
    return axes, lengths


def _transform(name: str, kind: FftType, a: ArrayLike, s: Sizes, axes: Sizes, norm: str | None) -> Array:
    a = as_array(name, a)
    if norm not in _FORWARD_POWERS:
        raise ValueError(with_user_line(f'Invalid norm value {norm!r}. Use "backward", "ortho" or "forward".'))
    axes, lengths = _resolve(name, kind, a, s, axes)
    if not axes:
        return a
    wanted = dict(zip(axes, lengths))
    if kind == FftType.IRFFT and lengths[-1]:
        wanted[axes[-1]] = lengths[-1] // 2 + 1
    padding = [(0, wanted.get(axis, size) - size, 0) for axis, size in enumerate(a.shape)]
    if any(after for _, after, _ in padding):
        a = lax.pad(a, scalar_like(a, 0), padding)
    order = [axis for axis in range(a.ndim) if axis not in axes] + axes
    out = lax.transpose(lax.fft(lax.transpose(a, order), kind, lengths), [order.index(axis) for axis in range(a.ndim)])
    power = _FORWARD_POWERS[norm] * (-1 if kind in (FftType.IFFT, FftType.IRFFT) else 1)
    return out * max_dim(math.prod(lengths), 1) ** float(power) if power else out


def _transform_1d(name: str, kind: FftType, a: ArrayLike, n: int | None, axis: int, norm: str | None) -> Array:
    if isinstance(axis, (list, tuple)):
        raise ValueError(with_user_line(f"{name} takes one axis, got {axis}. Use {name}n for several."))
    return _transform(name, kind, a, None if n is None else (n,), None if axis is None else (axis,), norm)


def _transform_2d(name: str, kind: FftType, a: ArrayLike, s: Sizes, axes: Sequence[int], norm: str | None) -> Array:
    if len(axes) != 2:
        raise ValueError(with_user_line(f"{name} takes two axes, got {axes}."))
    return _transform(name, kind, a, s, axes, norm)


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The spectrum of a signal, along one axis."""
    return _transform_1d("fft", FftType.FFT, a, n, axis, norm)


def fft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """`fft` over two axes."""
    return _transform_2d("fft2", FftType.FFT, a, s, axes, norm)


def fftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """`fft` over any axes, and by default over all."""
    return _transform("fftn", FftType.FFT, a, s, axes, norm)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The signal that has a given spectrum, along one axis."""
    return _transform_1d("ifft", FftType.IFFT, a, n, axis, norm)


def ifft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """`ifft` over two axes."""
    return _transform_2d("ifft2", FftType.IFFT, a, s, axes, norm)


def ifftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """`ifft` over any axes, and by default over all."""
    return _transform("ifftn", FftType.IFFT, a, s, axes, norm)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The spectrum of a real signal, without its negative frequencies, along one axis."""
    return _transform_1d("rfft", FftType.RFFT, a, n, axis, norm)


def rfft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """`rfft` over two axes. Only the last has half a spectrum."""
    return _transform_2d("rfft2", FftType.RFFT, a, s, axes, norm)


def rfftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """`rfft` over any axes, and by default over all. Only the last has half a spectrum."""
    return _transform("rfftn", FftType.RFFT, a, s, axes, norm)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The real signal that has a given half of a spectrum, along one axis."""
    return _transform_1d("irfft", FftType.IRFFT, a, n, axis, norm)


def irfft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """`irfft` over two axes. Only the last has half a spectrum."""
    return _transform_2d("irfft2", FftType.IRFFT, a, s, axes, norm)


def irfftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """`irfft` over any axes, and by default over all. Only the last has half a spectrum."""
    return _transform("irfftn", FftType.IRFFT, a, s, axes, norm)


def _opposite(norm: str | None) -> str | None:
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The real spectrum of a Hermitian signal, given its first half."""
    return _transform_1d("hfft", FftType.IRFFT, jnp.conj(as_array("hfft", a)), n, axis, _opposite(norm))


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The first half of the Hermitian signal that has a given real spectrum."""
    return lax.conj(_transform_1d("ihfft", FftType.RFFT, a, n, axis, _opposite(norm)))


def _frequencies(name: str, n: int, d: ArrayLike, dtype: DTypeLike, device: Any) -> Array:
    if isinstance(n, (list, tuple)) or isinstance(d, (list, tuple)):
        raise ValueError(with_user_line(f"{name} takes one length and one spacing, got n={n} and d={d}."))
    n, dtype = as_size(n), dtypes.default_float() if dtype is None else dtype
    cycles = jnp.arange(n // 2 + 1 if name == "rfftfreq" else n, dtype=np.int32, device=device)
    if name == "fftfreq":
        cycles = jnp.where(cycles < (n + 1) // 2, cycles, cycles - n)
    return cycles.astype(dtype) / jnp.asarray(d * n, dtype)


def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike = None, device: Any = None) -> Array:
    """The frequency of each entry of the `fft` of `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike = None, device: Any = None) -> Array:
    """The frequency of each entry of the `rfft` of `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _roll_by_half(x: Array, axes: Sizes | int, direction: int) -> Array:
    axes = range(x.ndim) if axes is None else (axes,) if isinstance(axes, (int, np.integer)) else axes
    for axis in axes:
        x = jnp.roll(x, direction * (x.shape[axis] // 2), axis)
    return x


def fftshift(x: ArrayLike, axes: Sizes | int = None) -> Array:
    """Move the zero frequency from the start of each axis to its middle."""
    return _roll_by_half(as_array("fftshift", x), axes, 1)


def ifftshift(x: ArrayLike, axes: Sizes | int = None) -> Array:
    """Undo `fftshift`."""
    return _roll_by_half(as_array("ifftshift", x), axes, -1)
