"""The discrete cosine transform of type 2 and its inverse, each by one real FFT of the same length (Makhoul, 1980)."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax.linalg._matrix import cast, join, padded, part
from cotan.numpy._promotion import to_inexact_array

__all__ = ["dct", "dctn", "idct", "idctn"]

Sizes = Sequence[int] | None


def _twiddles(x: Array, norm: str | None) -> np.ndarray:
    """What takes half the spectrum of the reordered signal to the transform: entry k, minus i times entry n - k."""
    n = x.shape[-1]
    k = np.arange(n // 2 + 1)
    scale = np.sqrt(np.where(k == 0, 1, 2) / n) if norm == "ortho" else 1 / n if norm == "forward" else 2
    return (scale * np.exp(-0.5j * np.pi * k / n)).reshape(*[1] * (x.ndim - 1), -1)


def _forward(x: Array, norm: str | None) -> Array:
    reordered = join([x[..., ::2], x[..., 1::2][..., ::-1]], -1)
    z = jnp.fft.rfft(reordered) * _twiddles(x, norm).astype(dtypes.to_complex(x.dtype))
    return join([z.real, -part(z.imag, -1, 1, (x.shape[-1] + 1) // 2)[..., ::-1]], -1)


def _backward(x: Array, norm: str | None) -> Array:
    n, evens = x.shape[-1], (x.shape[-1] + 1) // 2
    z = lax.complex(part(x, -1, 0, n // 2 + 1), -padded(part(x, -1, evens)[..., ::-1], -1, 1, 0))
    reordered = jnp.fft.irfft(z * (1 / _twiddles(x, norm)).astype(z.dtype), n)
    pairs = jnp.stack([part(reordered, -1, 0, evens), padded(part(reordered, -1, evens)[..., ::-1], -1, 0, n % 2)], -1)
    return part(pairs.reshape(*x.shape[:-1], 2 * evens), -1, 0, n)


def _transform(
    name: str, step: Callable[..., Array], x: ArrayLike, type: int, s: Sizes, axes: Sizes, norm: str | None
) -> Array:
    x = to_inexact_array(name, x)
    if type != 2:
        raise NotImplementedError(with_user_line(f"{name} has only type 2, got type {type}."))
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(with_user_line(f'Invalid norm value {norm!r}. Use "backward", "ortho" or "forward".'))
    if x.aval.kind == "c":
        return lax.complex(*[_transform(name, step, half, type, s, axes, norm) for half in (x.real, x.imag)])
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    axes = [canonicalize_axis(axis, x.ndim) for axis in axes]
    lengths = [x.shape[axis] for axis in axes] if s is None else list(map(operator.index, s))
    if len(lengths) != len(set(axes)) or len(lengths) != len(axes) or min(lengths, default=1) < 1:
        raise ValueError(
            with_user_line(f"{name} needs distinct axes with a positive length each, got {axes} and {lengths}.")
        )
    x = cast(x, dtypes.to_real(dtypes.to_complex(x.dtype)))
    for axis, n in zip(axes, lengths):
        x = jnp.moveaxis(step(jnp.moveaxis(padded(x, axis, 0, n - x.shape[axis]), axis, -1), norm), -1, axis)
    return x


def dct(x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The cosine transform along one axis, after cutting or padding it to `n` points."""
    return _transform("dct", _forward, x, type, None if n is None else (n,), (axis,), norm)


def idct(x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `dct`."""
    return _transform("idct", _backward, x, type, None if n is None else (n,), (axis,), norm)


def dctn(x: ArrayLike, type: int = 2, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """`dct` along several axes, and by default along all."""
    return _transform("dctn", _forward, x, type, s, axes, norm)


def idctn(x: ArrayLike, type: int = 2, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """The inverse of `dctn`."""
    return _transform("idctn", _backward, x, type, s, axes, norm)
