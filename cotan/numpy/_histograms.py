"""Counting how many values fall in each bin."""

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import as_size
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax._typed import cast
from cotan.numpy._promotion import as_array, as_arrays, promote_dtypes_inexact, to_inexact_array
from cotan.numpy._searching import searchsorted

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def _totals(bins: Array, weights: Array | None, length: int) -> Array:
    """The count or the total weight of each bin in `range(length)`. Other bins are dropped."""
    weights = lax.full(bins.shape, 1, dtypes.default_int()) if weights is None else weights
    terms = cast(weights, dtypes.accumulator(weights.dtype))
    empty, numbers = lax.full((length,), 0, terms.dtype), lax.ScatterDimensionNumbers((), (0,), (0,))
    return cast(lax.scatter_add(empty, lax.reshape(bins, (bins.size, 1)), terms, numbers), weights.dtype)


def _weights(name: str, weights: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if weights is None:
        return None
    array = as_array(name, weights)
    if array.shape != shape:
        raise ValueError(with_user_line(f"{name} needs weights of shape {shape}, got {array.shape}."))
    return (cast(array, dtypes.default_int()) if array.dtype == dtypes.bool_ else array).ravel()


def bincount(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    out_sharding: Any = None,
) -> Array:
    """How often each of 0, 1, 2, ... occurs in a vector of integers, or its total weight. Negative values count as 0.

    Under `jit` give the `length` of the result; larger values are then left out.
    """
    if out_sharding is not None:
        return with_out_sharding(out_sharding, bincount, x, weights, minlength, length=length)
    values = as_array("bincount", x)
    if values.aval.kind not in "biu":
        raise TypeError(with_user_line(f"bincount needs integers, got dtype {values.dtype}."))
    if values.ndim != 1:
        raise ValueError(with_user_line(f"bincount needs a 1-dimensional input, got shape {values.shape}."))
    hint = "The length of bincount's result must be known while tracing. Give a static `length`."
    if length is None:
        largest = int(concrete_or_error(np.asarray, values, hint).max()) if values.size else -1
        length = max(concrete_or_error(operator.index, minlength, hint), max(largest, 0) + 1 if values.size else 0)
    bins = cast(values, dtypes.int32) if values.dtype == dtypes.bool_ else jnp.maximum(values, 0)
    return _totals(bins, _weights("bincount", weights, values.shape), concrete_or_error(as_size, length, hint))


def histogram_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Sequence[ArrayLike] | None = None, weights: ArrayLike | None = None
) -> Array:
    """The edges that `histogram` uses: `bins` itself, or that many equal bins over `range` or the range of the data."""
    if isinstance(bins, str):
        raise TypeError(with_user_line(f"bins must be a number or the edges. For {bins!r}, use NumPy to find them."))
    x = to_inexact_array("histogram_bin_edges", a)
    if np.ndim(bins) == 1:
        return jnp.asarray(bins, x.dtype)
    count = concrete_or_error(operator.index, bins, "The number of bins of a histogram must be known while tracing.")
    if range is None:
        range = (x.min(), x.max()) if x.size else (0, 1)
    limits = jnp.asarray(range, x.dtype)
    if limits.shape != (2,):
        raise ValueError(with_user_line(f"`range` must be None or a pair of scalars, got {range}."))
    margin = jnp.where(limits[0] == limits[1], 0.5, 0)
    return jnp.linspace(limits[0] - margin, limits[1] + margin, count + 1, dtype=x.dtype)


def _binned(columns: Sequence[Array], edges: Sequence[Array], weights: Array | None, density: bool | None) -> Array:
    """The histogram of points whose coordinates are `columns`. The last bin of an axis includes its upper edge."""
    shape = tuple(max(x.size - 1, 0) for x in edges)
    flat, inside = lax.full(columns[0].shape, 0, dtypes.int32), lax.full(columns[0].shape, True)
    for column, edge, count in zip(columns, edges, shape):
        if count:
            flat = flat * count + searchsorted(edge[1:-1], column, "right")
            inside &= (column >= edge[0]) & (column <= edge[-1])
    totals = _totals(jnp.where(inside, flat, -1), weights, math.prod(shape)).reshape(shape)
    if not density:
        return totals
    totals = cast(totals, dtypes.result_type(totals, edges[0]))
    result = totals / totals.sum()
    for axis, edge in enumerate(edges):
        result /= lax.broadcast_in_dim(jnp.diff(edge), shape, (axis,))
    return result


def histogram(
    a: ArrayLike,
    bins: Any = 10,
    range: Sequence[ArrayLike] | None = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, Array]:
    """The count or total weight in each bin, and the bins' edges. With `density`, the bins' areas sum to 1."""
    x = to_inexact_array("histogram", a)
    if weights is not None:
        x, weights = promote_dtypes_inexact(a, weights, name="histogram")
    edges = histogram_bin_edges(x, bins, range)
    return cast(_binned([x.ravel()], [edges], _weights("histogram", weights, x.shape), density), x.dtype), edges


def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None, density: bool | None = None
) -> tuple[Array, list[Array]]:
    """The histogram of points that are the rows of `sample`, and its edges. `bins` and `range` can differ by axis."""
    points = to_inexact_array("histogramdd", sample)
    if weights is not None:
        points, weights = promote_dtypes_inexact(sample, weights, name="histogramdd")
    if points.ndim != 2:
        raise ValueError(with_user_line(f"histogramdd needs a sample of shape (points, axes), got {points.shape}."))
    count, ndim = points.shape
    per_axis = bins if isinstance(bins, (list, tuple)) or np.ndim(bins) else [bins] * ndim
    ranges = [None] * ndim if range is None else range
    if len(per_axis) != ndim or len(ranges) != ndim:
        raise ValueError(with_user_line(f"histogramdd needs bins, and a range if any, for each of the {ndim} axes."))
    columns = [points[:, axis] for axis in builtins.range(ndim)]
    edges = list(map(histogram_bin_edges, columns, per_axis, ranges))
    return _binned(columns, edges, _weights("histogramdd", weights, (count,)), density), edges


def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, Array, Array]:
    """The histogram of the points (x, y), and its edges along each axis."""
    if (isinstance(bins, (list, tuple)) or np.ndim(bins)) and len(bins) != 2:
        bins = [jnp.asarray(bins)] * 2
    totals, edges = histogramdd(jnp.stack(as_arrays("histogram2d", x, y), 1), bins, range, weights, density)
    return totals, edges[0], edges[1]
