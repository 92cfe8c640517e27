"""Quantiles, percentiles and medians."""

import math
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.dtypes import accumulator
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._traced_once import traced_once
from cotan.numpy._arithmetic import require_real
from cotan.numpy._promotion import as_arrays, convert, to_inexact_array
from cotan.numpy._reductions import Axes, Axis, keep_axes, reduced_axes
from cotan.numpy._statistics import aligned_weights

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf")


def _as_rows(x: Array, axes: Axes) -> Array:
    """`x` with the given axes merged into a last one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes))
    return lax.reshape(lax.transpose(x, (*kept, *axes)), shape)


def _pick(rows: Array, index: Array) -> Array:
    index = jnp.broadcast_to(index.astype(int), (*rows.shape[:-1], index.shape[-1]))
    return jnp.take_along_axis(rows, index, axis=-1, mode="clip")


def _between(rows: Array, q: Array, count: Array, method: str) -> Array:
    """Quantiles of sorted rows whose first `count` elements are numbers."""
    last = jnp.maximum(count - 1, 0)
    if method == "median":  # in integers, which are exact for any length
        low, high, fraction = last // 2, (last + 1) // 2, 0.5
    else:
        size = convert(count, q.dtype)
        place = jnp.ceil(q * size) - 1 if method == "inverted_cdf" else q * (size - 1)
        low, high = (jnp.clip(edge(place).astype(int), 0, last) for edge in (jnp.floor, jnp.ceil))
        fraction = place - jnp.floor(place) if method in ("linear", "nearest") else 0.5
    if method in ("lower", "inverted_cdf", "higher"):
        return _pick(rows, high if method == "higher" else low)
    if method == "nearest":
        return _pick(rows, jnp.where(fraction <= 0.5, low, high))
    below, above = _pick(rows, low), _pick(rows, high)
    # Giving an infinite element a weight of zero would make NaN.
    return jnp.where(low == high, below, below * (1 - fraction) + above * fraction)


def _weighted(rows: Array, q: Array, weights: Array) -> Array:
    """The first element of each row at which the running weight reaches each fraction of the whole."""
    rows, weights = lax.sort((rows, weights), num_keys=1)
    running = jnp.cumsum(jnp.where(jnp.isnan(rows), 0, weights), -1)
    share = (running / running[..., -1:])[..., None, :]
    index = jnp.sum((share < jnp.minimum(q, 1)[..., None]) | (share == 0), -1)
    valid = jnp.all(weights >= 0, -1, keepdims=True) & (running[..., -1:] > 0)
    return jnp.where(valid, _pick(rows, index), math.nan)


@traced_once
def _quantiles(a: Array, q: Array, weights: Any, *, axes: Axes, method: str, skip_nan: bool) -> Array:
    rows = _as_rows(convert(a, accumulator(a.dtype)), axes)
    outer = rows.shape[:-1]
    if not rows.shape[-1]:
        return jnp.full(q.shape + outer, math.nan, a.dtype)
    fractions = convert(q, accumulator(q.dtype)).reshape((1,) * len(outer) + (q.size,))
    count = jnp.sum(rows == rows, -1, keepdims=True)
    if weights is None:
        found = _between(lax.sort(rows), fractions, count, method)
    else:
        found = _weighted(rows, fractions, _as_rows(convert(jnp.broadcast_to(weights, a.shape), rows.dtype), axes))
    missing = jnp.isnan(fractions) | (count == 0 if skip_nan else count < rows.shape[-1])
    return jnp.moveaxis(convert(jnp.where(missing, math.nan, found), a.dtype), -1, 0).reshape(q.shape + outer)


def _quantile(
    name: str, a: Any, q: Any, axis: Axis, out: None, overwrite: bool, method: str, keepdims: bool, weights: Any
) -> Array:
    if overwrite or out is not None:
        raise ValueError(with_user_line(f"{name} supports neither overwrite_input nor out: arrays are immutable."))
    if method not in _METHODS and not name.endswith("median"):
        raise ValueError(with_user_line(f"method can only be one of {_METHODS}, got {method!r}."))
    a, q = (to_inexact_array(name, x) for x in as_arrays(name, a, q))
    require_real(name, a, ValueError)
    if q.ndim > 1:
        raise ValueError(with_user_line(f"q must have rank <= 1, got shape {q.shape}."))
    axes = reduced_axes(name, axis, a.ndim)
    if weights is not None:
        if method != "inverted_cdf":
            raise NotImplementedError(with_user_line(f"Only method 'inverted_cdf' supports weights, not {method!r}."))
        weights = aligned_weights(name, a, weights, axis)
    if name.endswith("percentile"):
        q = convert(q, accumulator(q.dtype)) / 100
    result = _quantiles(a, q, weights, axes=axes, method=method, skip_nan=name.startswith("nan"))
    return keep_axes(result, tuple(axis + q.ndim for axis in axes), keepdims)


def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike = None,
) -> Array:
    """The values below which the fractions `q` of the data lie. `method` says how to go between two elements."""
    return _quantile("quantile", a, q, axis, out, overwrite_input, method, keepdims, weights)


def nanquantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike = None,
) -> Array:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", a, q, axis, out, overwrite_input, method, keepdims, weights)


def percentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike = None,
    out_sharding: Any = None,
) -> Array:
    """`quantile`, with `q` out of 100."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, percentile, a, q, axis, out, overwrite_input, method, keepdims, weights=weights
        )
    return _quantile("percentile", a, q, axis, out, overwrite_input, method, keepdims, weights)


def nanpercentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike = None,
) -> Array:
    """`percentile` of the elements that are not NaN."""
    return _quantile("nanpercentile", a, q, axis, out, overwrite_input, method, keepdims, weights)


def median(
    a: ArrayLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """The middle element, or the mean of the middle two."""
    return _quantile("median", a, 0.5, axis, out, overwrite_input, "median", keepdims, None)


def nanmedian(
    a: ArrayLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """`median` of the elements that are not NaN."""
    return _quantile("nanmedian", a, 0.5, axis, out, overwrite_input, "median", keepdims, None)
