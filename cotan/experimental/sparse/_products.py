"""Contractions and convolutions of entries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import ShapedArray
from cotan._core.staging import trace_closed
from cotan._core.typing import DType, Shape
from cotan.experimental.sparse._entries import Entries, accumulate, masked, pattern, take, total, widened
from cotan.experimental.sparse._layout import lowered, transposed, with_layout
from cotan.experimental.sparse._ordering import capped


def dense_shape(function: Callable[..., Any], *shapes: Shape) -> Shape:
    """The shape that a function gives for dense arrays of these shapes. It raises that function's errors."""
    avals = [ShapedArray(shape, dtypes.float32) for shape in shapes]
    return trace_closed(lambda *arrays: [function(*arrays)], avals).out_avals[0].shape


def product_shape(lhs: Shape, rhs: Shape, numbers: Any) -> Shape:
    avals = [ShapedArray(shape, dtypes.float32) for shape in (lhs, rhs)]
    params = {"dimension_numbers": numbers, "precision": None, "preferred_element_type": None, "out_sharding": None}
    return lax.dot_general_p.infer(avals, params)[0].shape


def free_axes(rank: int, *used: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in used)]


def _product_dtype(lhs: Array, rhs: Array, preferred: DType | None) -> DType:
    return jnp.result_type(lhs, rhs) if preferred is None else preferred


def _working_dtype(lhs: Array, rhs: Array, out: DType) -> DType:
    """A scatter adds one term at a time, which narrow floats are too coarse for."""
    return dtypes.accumulator(jnp.result_type(lhs.dtype, rhs.dtype, out))


def times_dense(lhs: Entries, rhs: Array, numbers: Any, preferred: DType | None = None) -> Array:
    """`dot_general` of entries and a dense array: gather a slice for each entry, scale it, and scatter it."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    shape, rank = product_shape(lhs.shape, rhs.shape, numbers), len(lhs.shape)
    dtype = _product_dtype(lhs.data, rhs, preferred)
    working = _working_dtype(lhs.data, rhs, dtype)
    lhs = lowered(lhs, n_dense=rank - 1 - max((*lhs_batch, *lhs_summed), default=-1))
    rhs = lax.transpose(rhs, (*rhs_batch, *rhs_summed, *free_axes(rhs.ndim, rhs_batch, rhs_summed)))
    slices = take(rhs, lhs.coordinates((*lhs_batch, *lhs_summed)), lhs.valid).astype(working)
    data, grid_rank = masked(lhs.data, lhs.valid).astype(working), lhs.valid.ndim
    slices = jnp.expand_dims(slices, range(grid_rank, data.ndim))
    terms = jnp.expand_dims(data, range(data.ndim, slices.ndim)) * slices
    kept = [*lhs_batch, *free_axes(lhs.first_dense, lhs_batch, lhs_summed)]
    n_batch = next((i for i, axis in enumerate(kept) if axis != i or i >= lhs.n_batch), len(kept))
    sums = accumulate(terms, lhs.coordinates(kept[n_batch:]), lhs.valid, shape[n_batch : len(kept)], n_batch)
    return sums.astype(dtype)


def _pairs(lhs: Entries, rhs: Entries, dtype: DType) -> tuple[Entries, Entries]:
    """Both operands, with an entry for each pair of theirs. The first holds the products, valid where both are.

    Neither has dense axes, and the batch axes of `rhs` are the first of those of `lhs`.
    """
    batch = lhs.shape[: lhs.n_batch]
    spread, grid = (*batch, lhs.nse, rhs.nse), (*batch, lhs.nse * rhs.nse)
    left = lhs.broadcast_grid(spread, range(len(batch) + 1)).reshaped_grid(grid)
    right = rhs.broadcast_grid(spread, (*range(rhs.n_batch), len(batch) + 1)).reshaped_grid(grid)
    left = left.only(right.valid)
    data = masked(left.data, left.valid).astype(dtype) * masked(right.data, left.valid).astype(dtype)
    return left._replace(data=data), right


def times_sparse(lhs: Entries, rhs: Entries, numbers: Any, preferred: DType | None = None) -> Entries:
    """`dot_general` of two sets of entries. Any pair may meet, so the result has room for every pair."""
    shape = product_shape(lhs.shape, rhs.shape, numbers)
    dtype = _product_dtype(lhs.data, rhs.data, preferred)
    lhs, rhs = (
        transposed(lowered(x, n_dense=0), (*batch, *free_axes(len(x.shape), batch, summed), *summed))
        for x, summed, batch in zip((lhs, rhs), *numbers)
    )
    n_summed, n_shared = len(numbers[0][0]), len(numbers[1][0])
    aligned = min(n_shared, lhs.n_batch, rhs.n_batch)
    lhs = lowered(lhs, len(lhs.shape) - n_summed if aligned == n_shared else aligned)
    left, right = _pairs(lhs, lowered(rhs, aligned), _working_dtype(lhs.data, rhs.data, dtype))
    n_matched = n_shared - aligned
    for position in (*range(n_matched), *range(-n_summed, 0)):
        left = left.only(left.columns[position] == right.columns[position])
    columns = left.columns[: len(left.columns) - n_summed] + right.columns[n_matched : len(right.columns) - n_summed]
    product = capped(left._replace(columns=columns, shape=shape))
    return product._replace(data=product.data.astype(dtype))


def sampled(lhs: Array, rhs: Array, indices: Array, numbers: Any) -> Array:
    """The elements of a dense `dot_general` at BCOO indices, without computing the others."""
    shape = product_shape(lhs.shape, rhs.shape, numbers)
    wanted = pattern(indices, shape)
    entries = lowered(wanted, n_dense=0)
    dtype = jnp.result_type(lhs, rhs)
    factors, start = [], len(numbers[1][0])
    for x, summed, batch in zip((lhs, rhs), *numbers):
        free = free_axes(x.ndim, batch, summed)
        columns = entries.coordinates((*range(len(batch)), *range(start, start + len(free))))
        factor = take(lax.transpose(x, (*batch, *free, *summed)), columns, entries.valid)
        factors.append(factor.astype(_working_dtype(lhs, rhs, dtype)))
        start += len(free)
    terms = factors[0] * factors[1]
    return total(terms, range(entries.valid.ndim, terms.ndim)).reshape(wanted.data.shape).astype(dtype)


def convolved(lhs: Entries, rhs: Entries, shape: Shape, params: dict[str, Any]) -> Entries:
    """`conv_general_dilated` with the primitive's parameters: each pair of entries adds to one position at most."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    dtype = _product_dtype(lhs.data, rhs.data, params["preferred_element_type"])
    left, right = _pairs(lowered(lhs, 0, 0), lowered(rhs, 0, 0), dtype)
    example, channel, *places = left.coordinates(lhs_spec)
    feature, wanted_channel, *taps = right.coordinates(rhs_spec)
    n_examples, n_features = (max(shape[axis], 1) for axis in out_spec[:2])
    # Each output feature belongs to a group, which sees only some of the channels or of the examples.
    channel_group, example_group = (
        feature // max(n_features // params[count], 1) for count in ("feature_group_count", "batch_group_count")
    )
    valid = left.valid & (channel == channel_group * rhs.shape[rhs_spec[1]] + wanted_channel)
    valid &= example // n_examples == example_group
    columns = [example % n_examples, feature]
    for i, (place, tap, axis) in enumerate(zip(places, taps, out_spec[2:])):
        stride, spacing, (before, _) = params["window_strides"][i], params["lhs_dilation"][i], params["padding"][i]
        place = widened(place, lhs.shape[lhs_spec[i + 2]] * spacing + abs(before))
        start = place * spacing + before - tap * params["rhs_dilation"][i]
        valid &= (start >= 0) & (start % stride == 0) & (start // stride < shape[axis])
        columns.append(start // stride)
    placed = tuple(columns[out_spec.index(axis)] for axis in range(len(shape)))
    n_batch = max(count for count in range(3) if math.prod(shape[:count]) == 1)
    return with_layout(Entries(left.data, placed, valid, shape, lhs.index_dtype), n_batch, 0)
