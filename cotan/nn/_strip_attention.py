"""`_tiled_attention`'s three passes for accelerators: a few large products over all heads, and no branches.

A strip is as many queries as fit in a fixed amount of memory, with all of the keys that their band can reach.
"""

import math
from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.tree import PyTreeDef, tree_leaves, tree_map
from cotan._transforms.autodiff import jvp, vjp
from cotan.nn._scores import Operands, Style, dropout_factors, finished_scores, heads_shape

_SCORES_AT_ONCE = 1 << 25
_FEWEST_ROWS = 512  # that a narrow band cuts a strip down to
_AXES = Operands("q.", "k.", "k.", "qk", "qk", "..", "q.", "k.", "..", "..", "..")  # what each one's last two count


class _Strips:
    def __init__(self, x: Operands, style: Style, others: Any = ()) -> None:
        self.x, self.style, self.heads = x, style, heads_shape(tree_leaves((x, others)))
        queries, keys, (before, after) = x.query.shape[-2], x.key.shape[-2], style.band
        reach = keys if before is None or after is None else max(before + after, 0)
        most = _SCORES_AT_ONCE // (math.prod(self.heads) * min(keys, reach + _FEWEST_ROWS))
        most = min(most, max(reach, _FEWEST_ROWS)) if reach < keys else most
        tile = style.tile[0]
        rows = max(n for n in range(tile, max(min(most, queries), tile) + 1, tile) if queries % n == 0)
        self.sizes = {"q": rows, "k": min(keys, rows + reach)}
        self.starts = lax.iota(dtypes.int32, queries // rows) * rows

    def _first(self, row: Array) -> dict[str, Array]:
        column = jnp.clip(row - (self.style.band.before or 0), 0, self.x.key.shape[-2] - self.sizes["k"])
        return {"q": row, "k": column}

    def part(self, array: Any, axes: str, row: Array) -> Any:
        for axis, kind in zip((-2, -1), axes):
            if array is not None and kind != "." and array.shape[axis] > 1:
                array = lax.dynamic_slice_in_dim(array, self._first(row)[kind], self.sizes[kind], array.ndim + axis)
        return array

    def parts(self, x: Operands, row: Array) -> Operands:
        return Operands(*[self.part(array, axes, row) for array, axes in zip(x, _AXES)])

    def added(self, whole: Array, part: Array, axes: str, row: Array) -> Array:
        first = self._first(row) | {".": jnp.zeros_like(row)}
        corner = [first[kind] for kind in "." * len(self.heads) + axes]
        return lax.dynamic_update_slice(whole, self.part(whole, axes, row) + part, corner)

    def sums(self, x: Operands, row: Array, largest: Array | None = None) -> tuple[Array, Array, Array]:
        """The results of `Attention` for the operands of one strip."""
        first, ones, (tile_rows, tile_columns) = self._first(row), (1,) * len(self.heads), self.style.tile
        rows = (first["q"] + lax.iota(dtypes.int32, self.sizes["q"])).reshape(*ones, -1, 1)
        columns = (first["k"] + lax.iota(dtypes.int32, self.sizes["k"])).reshape(*ones, 1, -1)
        if x.blocks is not None:
            numbers = x.blocks[..., rows.reshape(-1, 1) // tile_rows, columns.reshape(1, -1) // tile_columns]
            seen = x.patterns.reshape(-1, tile_rows, tile_columns)[numbers, rows % tile_rows, columns % tile_columns]
            x = x._replace(mask=(numbers >= 0) & seen)
        scores = finished_scores(x.query @ x.key.mT, x, self.style, rows, columns, -math.inf)
        if largest is None:
            largest = jnp.max(scores, -1, keepdims=True, initial=dtypes.finfo(scores.dtype).min)
        weights = lax.exp(scores - largest)
        kept = weights if x.seed is None else weights * dropout_factors(rows, columns, x.seed, self.style.dropout)
        return kept @ x.value, jnp.sum(weights, -1, keepdims=True), largest

    def sums_of(self, row: Array, largest: Array, given: int) -> tuple[Callable[..., Any], Any]:
        """A strip's two sums as a function of its first `given` operands, and those."""
        x, shift = self.parts(self.x, row), self.part(largest, "q.", row)
        return lambda *varied: self.spread(self.sums(Operands(*varied, *x[given:]), row, shift)[:2]), x[:given]

    def spread(self, arrays: Any) -> Any:
        return tree_map(lambda array: jnp.broadcast_to(array, self.heads + array.shape[-2:]), arrays)

    def joined(self, function: Callable[[Array], Any]) -> list[Array]:
        parts = lax.map(lambda row: self.spread(function(row)), self.starts)
        return [jnp.moveaxis(part, 0, -3).reshape(*self.heads, -1, part.shape[-1]) for part in parts]


def forward(*leaves: Array, layout: PyTreeDef, style: Style) -> list[Array]:
    strips = _Strips(layout.unflatten(leaves), style)
    return strips.joined(lambda row: strips.sums(strips.parts(strips.x, row), row))


def tangent(*leaves: Array, layout: PyTreeDef, style: Style) -> list[Array]:
    x, largest, dx = layout.unflatten(leaves)
    strips, given = _Strips(x, style, (largest, dx)), 3 + (dx.bias is not None)
    return strips.joined(lambda row: jvp(*strips.sums_of(row, largest, given), strips.parts(dx, row)[:given])[1])


def backward(*leaves: Array, layout: PyTreeDef, style: Style, with_bias: bool) -> list[Array]:
    x, largest, *cotangents = layout.unflatten(leaves)
    strips = _Strips(x, style, (largest, cotangents))

    def step(totals: list[Array], row: Array) -> tuple[list[Array], None]:
        function, operands = strips.sums_of(row, largest, len(totals))
        incoming = strips.spread(tuple(strips.part(array, "q.", row) for array in cotangents))
        found = vjp(function, *strips.spread(operands))[1](incoming)
        return [strips.added(*each, row) for each in zip(totals, found, _AXES)], None

    zeros = [jnp.zeros(strips.heads + array.shape[-2:], array.dtype) for array in x[: 3 + with_bias]]
    return lax.scan(step, zeros, strips.starts)[0]
