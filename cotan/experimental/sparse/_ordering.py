"""Sorting entries, and finding those at the same position."""

import math

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan.experimental.sparse._entries import Entries, accumulate, counter, masked, take, total, unravel


def in_order(entries: Entries) -> tuple[Entries, Array]:
    """The entries in row-major order with the padding last, and the place that each came from."""
    axis, sizes = entries.n_batch, entries.sparse_shape
    keys = [jnp.where(entries.valid, column, size) for column, size in zip(entries.columns, sizes)]
    keys = keys or [jnp.where(entries.valid, 0, 1)]
    *keys, order = lax.sort([*keys, counter(entries.valid.shape, axis)], axis, num_keys=len(keys))
    valid = keys[0] < (sizes[0] if sizes else 1)
    data = take(entries.data, [*entries.coordinates(range(axis)), order], valid)
    return entries._replace(data=data, columns=tuple(keys[: len(sizes)]), valid=valid), order


def _runs(ordered: Entries) -> tuple[Array, Array]:
    """Which sorted entries are the first at their position, and the number of each one's position."""
    places = counter(ordered.valid.shape, ordered.n_batch)
    first = places == 0
    for column in ordered.columns:
        first |= column != jnp.roll(column, 1, -1)
    first &= ordered.valid
    return first, lax.cumsum(first.astype(places.dtype), ordered.n_batch) - 1


def _unsorted(values: Array, ordered: Entries, order: Array) -> Array:
    return accumulate(values, [order], ordered.valid, (ordered.nse,), ordered.n_batch)


def first_occurrences(entries: Entries) -> Array:
    """Which entries are valid and at a position that no earlier one has."""
    ordered, order = in_order(entries)
    return _unsorted(_runs(ordered)[0], ordered, order)


def distinct_counts(entries: Entries) -> Array:
    """How many positions each batch has."""
    return _runs(in_order(entries)[0])[0].sum(-1)


def summed(entries: Entries, nse: int) -> Entries:
    """One entry for each of the first `nse` positions, in order."""
    ordered, axis = in_order(entries)[0], entries.n_batch
    first, slots = _runs(ordered)
    data = accumulate(ordered.data, [slots], ordered.valid, (nse,), axis)
    columns = tuple(accumulate(column, [slots], first, (nse,), axis) for column in ordered.columns)
    return entries._replace(data=data, columns=columns, valid=accumulate(first, [slots], first, (nse,), axis))


def capped(entries: Entries) -> Entries:
    """The same array with no more entries than it has positions. It needs no sort, as each position gets a slot."""
    sizes, axis = entries.sparse_shape, entries.n_batch
    grid = (*entries.shape[:axis], math.prod(sizes))
    if entries.nse <= grid[-1]:
        return entries
    data = entries.todense().reshape(*grid, *entries.shape[entries.first_dense :])
    valid = entries._replace(data=entries.valid).todense().reshape(grid)
    return entries._replace(data=data, columns=unravel(counter(grid, axis), sizes), valid=valid)


def joined(parts: list[Entries], axis: int | None = None) -> Entries:
    """Parts of one layout, joined along an axis of the grid. By default that is the last, which gives their sum."""
    axis = parts[0].n_batch if axis is None else axis
    return parts[0]._replace(
        data=lax.concatenate([part.data for part in parts], axis),
        columns=tuple(jnp.concatenate(columns, axis) for columns in zip(*[part.columns for part in parts])),
        valid=lax.concatenate([part.valid for part in parts], axis),
    )


def look_up(table: Entries, queries: Entries) -> tuple[Array, Array]:
    """The value of `table` at each entry of `queries`, which has its layout, and whether it stores one there."""
    axis = table.n_batch
    blank = queries._replace(data=jnp.zeros(queries.data.shape, table.data.dtype))
    ordered, order = in_order(joined([blank, table]))
    slots = _runs(ordered)[1]
    wanted = [*queries.coordinates(range(axis)), _unsorted(slots, ordered, order)[..., : queries.nse]]

    def fetch(values: Array) -> Array:
        return take(accumulate(values, [slots], ordered.valid, (ordered.nse,), axis), wanted, queries.valid)

    return fetch(ordered.data), fetch(order >= queries.nse)


def without_zeros(entries: Entries) -> Entries:
    nonzero = masked(entries.data, entries.valid).astype(bool)
    return entries.only(total(nonzero, range(entries.valid.ndim, nonzero.ndim)))
