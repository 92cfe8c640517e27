"""Reductions that pass over NaN."""

import math
from collections.abc import Callable
from typing import Any

from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy._promotion import as_array
from cotan.numpy._reductions import Axes, Axis, keep_axes, masked, operands, variance

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar",
]  # fmt: skip


def _numbers(name: str, a: ArrayLike, axis: Axis, out: None, where: ArrayLike) -> tuple[Array, Axes, Any]:
    """`operands`, with NaN taken out of the mask."""
    a, axes, where = operands(name, a, axis, out, where)
    if a.aval.kind in "fc":
        where = a == a if where is None else where & (a == a)
    return a, axes, where


def _filled(name: str, a: ArrayLike, fill: float) -> Array:
    a = as_array(name, a)
    return masked(a, a == a, fill) if a.aval.kind in "fc" else a


def nansum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """`sum`, with NaN counted as zero."""
    return jnp.sum(_filled("nansum", a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """`prod`, with NaN counted as one."""
    return jnp.prod(_filled("nanprod", a, 1), axis, dtype, out, keepdims, initial, where)


def nancumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Array:
    """`cumsum`, with NaN counted as zero."""
    return jnp.cumsum(_filled("nancumsum", a, 0), axis, dtype, out)


def nancumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Array:
    """`cumprod`, with NaN counted as one."""
    return jnp.cumprod(_filled("nancumprod", a, 1), axis, dtype, out)


def _extreme(
    name: str, reduce: Callable[..., Array], a: ArrayLike, axis: Axis, keepdims: Any, blank: Any, **options: Any
) -> Array:
    """An extreme or its position. Where there is nothing but NaN, the result is `blank`, unless that is None."""
    a = as_array(name, a)
    if a.aval.kind not in "fc":
        return reduce(a, axis, keepdims=keepdims, **options)
    result = reduce(_filled(name, a, dtypes.extreme(a.dtype, name.endswith("min"))), axis, keepdims=keepdims, **options)
    return result if blank is None else masked(result, jnp.any(a == a, axis, keepdims=keepdims), blank)


def nanmax(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The largest element that is not NaN, or NaN if there is none."""
    blank = math.nan if initial is None else None
    return _extreme("nanmax", jnp.max, a, axis, keepdims, blank, out=out, initial=initial, where=where)


def nanmin(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The smallest element that is not NaN, or NaN if there is none."""
    blank = math.nan if initial is None else None
    return _extreme("nanmin", jnp.min, a, axis, keepdims, blank, out=out, initial=initial, where=where)


def nanargmax(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The index of the first largest element that is not NaN, or -1 if there is none."""
    return _extreme("nanargmax", jnp.argmax, a, axis, keepdims, -1, out=out)


def nanargmin(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The index of the first smallest element that is not NaN, or -1 if there is none."""
    return _extreme("nanargmin", jnp.argmin, a, axis, keepdims, -1, out=out)


def nanmean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    where: ArrayLike = None,
) -> Array:
    """The mean of the elements that are not NaN."""
    a, axes, where = _numbers("nanmean", a, axis, out, where)
    return jnp.mean(a, axes, dtype, keepdims=keepdims, where=where)


def nanvar(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike = None,
    mean: ArrayLike = None,
) -> Array:
    """The variance of the elements that are not NaN."""
    a, axes, where = _numbers("nanvar", a, axis, out, where)
    return keep_axes(variance("nanvar", masked(a, where, 0), axes, where, dtype, ddof, mean), axes, keepdims)


def nanstd(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike = None,
    mean: ArrayLike = None,
) -> Array:
    """The standard deviation of the elements that are not NaN."""
    a, axes, where = _numbers("nanstd", a, axis, out, where)
    return keep_axes(variance("nanstd", masked(a, where, 0), axes, where, dtype, ddof, mean), axes, keepdims)
