"""Changing the axes of entries. An operation that would mix kinds of axis first makes them sparse, at no cost."""

import math
from collections.abc import Iterator, Sequence

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import Shape
from cotan.experimental.sparse._entries import Entries, counter, masked, total, unravel, widened
from cotan.experimental.sparse._ordering import capped, joined


def repeated(entries: Entries, sizes: Shape) -> tuple[Entries, tuple[Array, ...]]:
    """Each entry once for every position in a block of the given sizes, and those positions."""
    *batch, nse = entries.valid.shape
    spread, grid = (*batch, nse, *sizes), (*batch, nse * math.prod(sizes))
    positions = tuple(counter(spread, axis).reshape(grid) for axis in range(len(batch) + 1, len(spread)))
    return entries.broadcast_grid(spread, range(len(batch) + 1)).reshaped_grid(grid), positions


def lowered(entries: Entries, n_batch: int | None = None, n_dense: int | None = None) -> Entries:
    """The same array with at most this many batch axes and dense axes."""
    if n_batch is not None and n_batch < entries.n_batch:
        grid = entries.valid.shape
        columns = (*entries.coordinates(range(n_batch, entries.n_batch)), *entries.columns)
        entries = entries._replace(columns=columns).reshaped_grid((*grid[:n_batch], math.prod(grid[n_batch:])))
    if n_dense is not None and n_dense < entries.n_dense:
        end = len(entries.shape) - n_dense
        spread, positions = repeated(entries._replace(data=entries.valid), entries.shape[entries.first_dense : end])
        data = entries.data.reshape(*spread.valid.shape, *entries.shape[end:])
        entries = spread._replace(data=data, columns=spread.columns + positions)
    return entries


def with_layout(entries: Entries, n_batch: int, n_dense: int) -> Entries:
    """The same array with exactly this many batch axes and dense axes. Adding one stores zeros along it."""
    entries = lowered(entries, n_batch, n_dense)
    while entries.n_dense < n_dense:
        grid, data = entries.valid.shape, entries.data
        spread = (*grid, entries.sparse_shape[-1])
        here = counter(spread, len(grid)) == entries.columns[-1][..., None]
        data = jnp.broadcast_to(jnp.expand_dims(data, len(grid)), (*spread, *data.shape[len(grid) :]))
        entries = entries._replace(data=masked(data, here), columns=entries.columns[:-1])
    while (axis := entries.n_batch) < n_batch:
        grid = (*entries.shape[: axis + 1], entries.nse)
        spread_out = entries.broadcast_grid(grid, (*range(axis), axis + 1))
        entries = spread_out._replace(columns=spread_out.columns[1:]).only(spread_out.columns[0] == counter(grid, axis))
    return entries


def alike(parts: Sequence[Entries]) -> list[Entries]:
    """Arrays of one rank, in a common layout."""
    n_batch, n_dense = min(part.n_batch for part in parts), min(part.n_dense for part in parts)
    return [lowered(part, n_batch, n_dense) for part in parts]


def transposed(entries: Entries, permutation: Sequence[int]) -> Entries:
    rank = len(permutation)
    closed = [cut for cut in range(rank + 1) if set(permutation[:cut]) == set(range(cut))]
    n_batch = max(cut for cut in closed if cut <= entries.n_batch)
    first_dense = min(cut for cut in closed if cut >= entries.first_dense)
    entries = lowered(entries, n_batch, rank - first_dense)
    entries = entries.regrid(lambda x: lax.transpose(x, (*permutation[:n_batch], *range(n_batch, x.ndim))))
    dense = [axis - first_dense + n_batch + 1 for axis in permutation[first_dense:]]
    return entries._replace(
        data=lax.transpose(entries.data, (*range(n_batch + 1), *dense)),
        columns=tuple(entries.coordinates(permutation[n_batch:first_dense])),
        shape=tuple(entries.shape[axis] for axis in permutation),
    )


def reduced(entries: Entries, axes: Sequence[int]) -> Entries:
    """The sum over some axes, which for those of size 1 just removes them."""
    n_batch, first_dense = entries.n_batch, entries.first_dense
    kept = [axis for axis in range(len(entries.shape)) if axis not in axes]
    batch = [axis for axis in kept if axis < n_batch]
    merged = [axis for axis in range(n_batch) if axis in axes]
    entries = entries._replace(
        data=total(entries.data, [axis - first_dense + n_batch + 1 for axis in axes if axis >= first_dense]),
        columns=tuple(entries.coordinates([axis for axis in kept if n_batch <= axis < first_dense])),
        shape=tuple(entries.shape[axis] for axis in kept),
    ).regrid(lambda x: lax.transpose(x, (*batch, *merged, *range(n_batch, x.ndim))))
    grid = entries.valid.shape
    return entries.reshaped_grid((*grid[: len(batch)], math.prod(grid[len(batch) :])))


def broadcast(entries: Entries, shape: Shape, axes: Sequence[int]) -> Entries:
    entries, axes = transposed(entries, sorted(range(len(axes)), key=axes.__getitem__)), sorted(axes)
    old_batch, old_dense = entries.n_batch, entries.first_dense
    n_batch, first_dense = ([*axes, len(shape)][axis] for axis in (old_batch, old_dense))
    kept = {
        axes[axis]: axis - old_batch for axis in range(old_batch, old_dense) if entries.shape[axis] == shape[axes[axis]]
    }
    grown = [axis for axis in range(n_batch, first_dense) if axis not in kept]
    entries, positions = repeated(entries, tuple(shape[axis] for axis in grown))
    columns = {axis: entries.columns[source] for axis, source in kept.items()} | dict(zip(grown, positions))
    grid = (*shape[:n_batch], entries.nse)
    entries = entries._replace(columns=tuple(columns[axis] for axis in sorted(columns)), shape=shape)
    entries = entries.broadcast_grid(grid, (*axes[:old_batch], n_batch))
    dense = [axis - first_dense + len(grid) for axis in axes[old_dense:]]
    return entries._replace(
        data=lax.broadcast_in_dim(entries.data, (*grid, *shape[first_dense:]), (*range(len(grid)), *dense))
    )


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, Shape]]:
    """The shortest runs of old axes and new sizes with equal products, so that flat positions stay small."""
    i = j = 0
    while i < len(old) or j < len(new):
        end_old, end_new = i + 1, j + 1
        while (excess := math.prod(old[i:end_old]) - math.prod(new[j:end_new])) != 0:
            end_old, end_new = end_old + (excess < 0), end_new + (excess > 0)
        yield slice(i, end_old), new[j:end_new]
        i, j = end_old, end_new


def reshaped(entries: Entries, shape: Shape) -> Entries:
    if not math.prod(shape):
        nothing = jnp.zeros(0, "int32")
        data = nothing.astype(entries.data.dtype)
        return Entries(data, (nothing,) * len(shape), nothing > 0, shape, entries.index_dtype)
    cuts = [math.prod(shape[:cut]) for cut in range(len(shape) + 1)]
    while math.prod(entries.shape[: entries.n_batch]) not in cuts:
        entries = lowered(entries, n_batch=entries.n_batch - 1)
    while math.prod(entries.shape[: entries.first_dense]) not in cuts:
        entries = lowered(entries, n_dense=entries.n_dense - 1)
    last_cut = {size: cut for cut, size in enumerate(cuts)}
    n_batch, first_dense = (last_cut[math.prod(entries.shape[:end])] for end in (entries.n_batch, entries.first_dense))
    columns: list[Array] = []
    for run, sizes in _matching_runs(entries.sparse_shape, shape[n_batch:first_dense]):
        flat = widened(jnp.zeros(entries.valid.shape, "int32"), math.prod(sizes))
        for column, size in zip(entries.columns[run], entries.sparse_shape[run]):
            flat = flat * size + column
        columns += unravel(flat, sizes)
    grid = (*shape[:n_batch], entries.nse)
    entries = entries._replace(columns=tuple(columns), shape=shape).reshaped_grid(grid)
    return entries._replace(data=entries.data.reshape(*grid, *shape[first_dense:]))


def window(entries: Entries, starts: Sequence[int | Array], sizes: Shape, strides: Sequence[int]) -> Entries:
    """`sizes` elements along each axis. The starts are in range, and a traced one has a stride of 1."""

    def cut(x: Array, axis: int, along: int) -> Array:
        start, size, stride = starts[axis], sizes[axis], strides[axis]
        if isinstance(start, int):
            return lax.slice_in_dim(x, start, start + max(stride * (size - 1) + 1, 0), stride, along)
        return lax.dynamic_slice_in_dim(x, start, size, along)

    def cut_batch(x: Array) -> Array:
        for axis in range(n_batch):
            x = cut(x, axis, axis)
        return x

    n_batch, first_dense = entries.n_batch, entries.first_dense
    entries = entries.regrid(cut_batch)
    data, valid, columns = entries.data, entries.valid, []
    for axis, column in enumerate(entries.columns, n_batch):
        column = column - starts[axis]
        if strides[axis] != 1:
            valid &= column % strides[axis] == 0
            column //= strides[axis]
        valid &= (column >= 0) & (column < sizes[axis])
        columns.append(column)
    for axis in range(first_dense, len(sizes)):
        data = cut(data, axis, axis - first_dense + n_batch + 1)
    return capped(Entries(data, tuple(columns), valid, sizes, entries.index_dtype))


def flipped(entries: Entries, axes: Sequence[int]) -> Entries:
    n_batch, first_dense = entries.n_batch, entries.first_dense
    entries = entries.regrid(lambda x: lax.rev(x, [axis for axis in axes if axis < n_batch]))
    columns = [entries.shape[axis] - 1 - x if axis in axes else x for axis, x in enumerate(entries.columns, n_batch)]
    data = lax.rev(entries.data, [axis - first_dense + n_batch + 1 for axis in axes if axis >= first_dense])
    return entries._replace(data=data, columns=tuple(columns))


def _padded(entries: Entries, nse: int) -> Entries:
    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, nse - entries.nse if axis == entries.n_batch else 0) for axis in range(x.ndim)])

    return entries.regrid(pad)


def concatenated(operands: Sequence[Entries], axis: int, shape: Shape) -> Entries:
    parts = [lowered(part, n_dense=len(shape) - axis - 1) for part in alike(operands)]
    if axis < parts[0].n_batch:
        nse = max(part.nse for part in parts)
        return joined([_padded(part, nse) for part in parts], axis)._replace(shape=shape)
    moved, offset = [], 0
    for part in parts:
        columns = list(part.columns)
        columns[axis - part.n_batch] = widened(columns[axis - part.n_batch], shape[axis]) + offset
        moved.append(part._replace(columns=tuple(columns), shape=shape))
        offset += part.shape[axis]
    return joined(moved)
