"""Parallel algorithms for the primitives whose usual expansions are serial loops.

Each cuts its work into chunks, and then treats the chunks as rows. A block takes a chunk through all the steps that
stay within it, in shared memory.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.cuda.merging import MergePass
from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan.lax import _creation, _cumulative
from cotan.lax import _formula as F
from cotan.lax._algorithms import sorting
from cotan.lax._builtin import Builtin
from cotan.lax._formula import Term
from cotan.lax._gather import take_along
from cotan.lax._geometry import padded
from cotan.lax._opaque import foreign_call_p
from cotan.lax._sort import on_rows
from cotan.lax._typed import cast, counting

_RUN = 8  # neighbours that one thread accumulates
_SCANNED = _RUN**4  # the elements of a chunk
_SORTED = 1024
_COUNTED = 32  # the longest row that is sorted by comparing all pairs
_ROUNDS = 4  # the largest k for which top_k searches the row k times


class _Accumulation:
    """Running totals along the second of three axes. They are kept in the same precision as on the CPU."""

    def __init__(self, primitive: _cumulative.Cumulative, dtype: Any) -> None:
        self.primitive, self.wide = primitive, primitive.running_dtype(dtype)

    def _runs(self, x: Any, run: int) -> Any:
        """`x` with each `run` of its second axis as a row."""
        count, length, inner = typeof(x).shape
        filled = padded(x, self.primitive.identity(typeof(x).dtype), [(0, 0, 0), (0, -length % run, 0), (0, 0, 0)])
        return lax.reshape(filled, (count * -(-length // run), run, inner))

    def _items(self, x: Any) -> list[Any]:
        return [cast(lax.index_in_dim(x, n, 1), self.wide) for n in range(typeof(x).shape[1])]

    def _totals(self, runs: Any) -> Any:
        if self.primitive.reduce is None or typeof(runs).kind == "c":
            return functools.reduce(self.primitive.combine, self._items(runs))
        return lax.expand_dims(self.primitive.reduce(cast(runs, self.wide), (1,)), (1,))

    def __call__(self, x: Any, start: Any, inclusive: bool) -> Any:
        """Each element combined with `start` and those before it. Unless `inclusive`, the element is left out."""
        count, length, inner = typeof(x).shape
        if length <= _RUN:
            totals = [start]
            for item in self._items(x)[: length - 1 + inclusive]:
                totals.append(self.primitive.combine(totals[-1], item))
            return lax.concatenate([cast(total, typeof(x).dtype) for total in totals[inclusive:]], 1)
        if length > 2 * _SCANNED and inner == 1:
            return self._in_chunks(x, start, inclusive)
        runs, number = self._runs(x, _RUN), -(-length // _RUN)
        starts = self(lax.reshape(self._totals(runs), (count, number, inner)), start, False)
        out = self(runs, lax.reshape(starts, (count * number, 1, inner)), inclusive)
        return lax.slice_in_dim(lax.reshape(out, (count, number * _RUN, inner)), 0, length, axis=1)

    def _in_chunks(self, x: Any, start: Any, inclusive: bool) -> Any:
        """Long rows, in two passes: one for the totals of the chunks, and one from where each then starts."""
        count, length, _ = typeof(x).shape
        number = length // _SCANNED
        chunks = totals = self._runs(lax.slice_in_dim(x, 0, number * _SCANNED, axis=1), _SCANNED)
        while typeof(totals).size > count * number:
            totals = self._totals(lax.reshape(totals, (typeof(totals).size // _RUN, _RUN, 1)))
        totals = padded(
            lax.reshape(totals, (count, number, 1)),
            self.primitive.identity(self.wide),
            [(0, 0, 0), (0, 1, 0), (0, 0, 0)],
        )
        starts = self(totals, start, False)
        out = self(chunks, lax.reshape(lax.slice_in_dim(starts, 0, number, axis=1), (count * number, 1, 1)), inclusive)
        pieces = [lax.reshape(out, (count, number * _SCANNED, 1))]
        if length % _SCANNED:
            rest = lax.slice_in_dim(x, number * _SCANNED, None, axis=1)
            pieces.append(self(rest, lax.index_in_dim(starts, number, 1), inclusive))
        return lax.concatenate(pieces, 1)


def _accumulate(primitive: _cumulative.Cumulative, x: Any, *, axis: int, reverse: bool) -> Any:
    aval = typeof(x)
    if aval.shape[axis] == 1:
        return x
    count, inner = math.prod(aval.shape[:axis]), math.prod(aval.shape[axis + 1 :])
    flip = (lambda y: lax.rev(y, (1,))) if reverse else (lambda y: y)
    accumulation = _Accumulation(primitive, aval.dtype)
    start = _creation.filled((count, 1, inner), primitive.identity(accumulation.wide), accumulation.wide)
    rows = flip(lax.reshape(x, (count, aval.shape[axis], inner)))
    return lax.reshape(flip(accumulation(rows, start, True)), aval.shape)


def _merge_runs(arrays: Sequence[Any], run: int) -> list[Any]:
    """Sort rows whose runs of this length are sorted, by all the arrays but the last."""
    count, length = len(arrays), typeof(arrays[0]).shape[1]
    while run < length:
        results = [unfilled(typeof(x).shape, typeof(x).dtype) for x in arrays]
        written = tuple(range(count, 2 * count))
        arrays = foreign_call_p.bind(*arrays, *results, function=MergePass(length, run), written=written)
        run *= 2
    return list(arrays)


def _sorting_order(keys: Sequence[Any]) -> Any:
    """The positions that sort each row of some matrices of unsigned integers, stably."""
    count, length = typeof(keys[0]).shape
    chunk = min(length, _SORTED)
    filled = length + -length % chunk
    arrays = [
        padded(key, dtypes.extreme(typeof(key).dtype, True), [(0, 0, 0), (0, filled - length, 0)]) for key in keys
    ]
    chunks = [lax.reshape(x, (count * filled // chunk, chunk)) for x in (*arrays, counting((count, filled), 1))]
    arrays = [lax.reshape(x, (count, filled)) for x in _merge_runs(chunks, 1)]
    return lax.slice_in_dim(_merge_runs(arrays, chunk)[-1], 0, length, axis=1)


def _sort(*arrays: Any, dimension: int, is_stable: bool, num_keys: int) -> Any:
    def sort_rows(*rows: Any) -> list[Any]:
        order = _sorting_order([key.value for key in sorting.ordered_keys(rows[:num_keys])])
        return [take_along(x, order, 1, unique=True) for x in rows]

    return NotImplemented if typeof(arrays[0]).shape[dimension] <= _COUNTED else on_rows(sort_rows, arrays, dimension)


def _best_positions(rows: Any, k: int) -> Any:
    keys = ~sorting.ordered_key(rows, total=True)
    (count, length), positions = typeof(rows).shape, Term(counting(typeof(rows).shape, 1))
    if k <= _ROUNDS:
        found, left = [], positions >= 0
        for _ in range(k):
            best = lax.reduce_min(F.where(left, keys, dtypes.extreme(keys.dtype, True)).value, (1,))
            first = lax.reduce_min(
                F.where(left & (keys == Term(lax.expand_dims(best, (1,)))), positions, length).value, (1,)
            )
            found.append(lax.expand_dims(first, (1,)))
            left = left & (positions != Term(found[-1]))
        return lax.concatenate(found, 1)
    # Only the best of each chunk can be the best of all, so long rows are first cut down to those.
    arrays = [keys.value, positions.value]
    while length > _SORTED >= 4 * k:
        chunks = -(-length // _SORTED)
        config = [(0, 0, 0), (0, -length % _SORTED, 0)]
        arrays = [padded(x, dtypes.extreme(typeof(x).dtype, True), config) for x in arrays]
        arrays, length = _merge_runs([lax.reshape(x, (count * chunks, _SORTED)) for x in arrays], 1), chunks * k
        arrays = [lax.reshape(lax.slice_in_dim(x, 0, k, axis=1), (count, length)) for x in arrays]
    return take_along(arrays[1], lax.slice_in_dim(_sorting_order(arrays[:1]), 0, k, axis=1), 1)


def _top_k(x: Any, *, k: int, axis: int) -> list[Any]:
    (order,) = on_rows(lambda rows: [_best_positions(rows, k)], [x], axis)
    return [take_along(x, order, axis, unique=True), order]


class _Unfilled(Builtin):
    def abstract(self, *, aval: Any) -> Any:
        return aval


unfilled_p = _Unfilled("unfilled")


def unfilled(shape: Sequence[int], dtype: Any) -> Any:
    """An array of whatever its memory happens to hold, for something that will overwrite it."""
    return unfilled_p.bind(aval=ShapedArray(tuple(shape), np.dtype(dtype)))


_CUMULATIVE = lax.cumsum_p, lax.cumprod_p, lax.cummax_p, lax.cummin_p, lax.cumlogsumexp_p
EXPANSIONS: dict[str, Callable[..., Any]] = {"sort": _sort, "top_k": _top_k}
EXPANSIONS |= {primitive.name: functools.partial(_accumulate, primitive) for primitive in _CUMULATIVE}
