"""Bits packed into bytes."""

import numpy as np

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import as_array

__all__ = ["packbits", "unpackbits"]


def _axis_last(a: Array, axis: int | None, bitorder: str) -> tuple[Array, np.ndarray]:
    """The array with the working axis last, and the place in a byte of each of eight bits along one more axis."""
    if bitorder not in ("big", "little"):
        raise ValueError(with_user_line(f"bitorder must be 'big' or 'little', got {bitorder!r}."))
    a = a.ravel() if axis is None else jnp.moveaxis(jnp.atleast_1d(a), axis, -1)
    places = np.arange(8, dtype=np.uint8).reshape((1,) * a.ndim + (8,))
    return a, 7 - places if bitorder == "big" else places


def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Pack each eight truth values along `axis` into a byte, padding the last with zeros."""
    a = as_array("packbits", a)
    if a.aval.kind not in "biu":
        raise TypeError(with_user_line(f"packbits needs integers or booleans, got {a.dtype}."))
    bits, places = _axis_last(a.astype(bool).astype(np.uint8), axis, bitorder)
    bits = jnp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 8)])
    packed = jnp.sum(bits.reshape(*bits.shape[:-1], bits.shape[-1] // 8, 8) << places, -1, np.uint8)
    return jnp.moveaxis(packed, -1, axis or 0)


def unpackbits(a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    """Unpack each byte along `axis` into eight bits. `count` keeps that many or, if negative, drops that many."""
    a = as_array("unpackbits", a)
    if a.dtype != np.uint8:
        raise TypeError(with_user_line(f"unpackbits needs uint8, got {a.dtype}."))
    a, places = _axis_last(a, axis, bitorder)
    length = 8 * a.shape[-1]
    bits = ((a[..., None] >> places) & 1).reshape(*a.shape[:-1], length)
    if count is not None and count > length:
        bits = jnp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, count - length)])
    return jnp.moveaxis(bits[..., :count], -1, axis or 0)
