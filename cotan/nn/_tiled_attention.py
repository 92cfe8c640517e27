"""Attention a tile of scores at a time, so that they stay in cache and are never stored (Dao et al., 2022).

The query is already scaled. A tile of scores has the inner loop's axis first: its sums are then sums of whole vectors,
and only what that loop holds fixed is transposed.
The loops are scans round a `cond` that skips hidden tiles, so higher derivatives follow from the usual rules.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.tree import PyTreeDef, tree_flatten, tree_map
from cotan._core.typing import Shape
from cotan.interpreters import ad
from cotan.lax._builtin import Builtin
from cotan.lax._elementwise import unbroadcast
from cotan.lax._traced_once import traced_once
from cotan.nn import _strip_attention as strips
from cotan.nn._scores import Band, Operands, Style, capped, dropout_factors, heads_shape, visible

_LANES = 16
_ORIGIN = np.int32(0)
_compiled = functools.partial(traced_once, compile_from=0)


def tile_size(length: int, most: int) -> int:
    """The size of the equal tiles, in whole vectors if `most` allows, that cover `length` with little to spare."""
    return min(most, _LANES * math.ceil(length / math.ceil(length / most) / _LANES))


def _sum_over_rows(a: Array, b: Array) -> Array:
    """a.T @ b."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())))


def _transposed(x: Array) -> Array:
    """A transpose that is made once, and not again at each step of the loop that uses it."""
    return lax.optimization_barrier(x.T)


def _times(x: Array, factors: Array | None) -> Array:
    return x if factors is None else x * factors


class _Tile(NamedTuple):
    scores: Array  # -inf where hidden
    slope: Array | None  # of the scores, with respect to the products
    kept: Array | None  # what dropout multiplies the weights by


class _Head:
    """One head's tiles. The lengths are whole numbers of tiles."""

    def __init__(self, x: Operands, style: Style, heads: Shape, number: Array) -> None:
        self.x, self.style = x, style
        self.index: list[Array] = []
        for size in reversed(heads):
            size = jnp.asarray(size, dtypes.int32)
            self.index.insert(0, lax.rem(number, size))
            number = lax.div(number, size)
        self.rows, self.columns = style.tile
        self.length = None if x.length is None else self._block(x.length, (_ORIGIN, _ORIGIN), (1, 1)).reshape(())

    def _block(self, array: Array, starts: Sequence[Any], sizes: Shape) -> Array:
        sizes = tuple(map(min, sizes, array.shape[-2:]))
        corner = [_ORIGIN if size == 1 else start for start, size in zip((*self.index, *starts), array.shape)]
        block = lax.dynamic_slice(array, corner, (1,) * len(self.index) + sizes, allow_negative_indices=False)
        return lax.reshape(block, sizes)

    def of_queries(self, array: Array, row: Array) -> Array:
        return self._block(array, (row, _ORIGIN), (self.rows, array.shape[-1]))

    def of_keys(self, array: Array, column: Array) -> Array:
        return self._block(array, (column, _ORIGIN), (self.columns, array.shape[-1]))

    def of_scores(self, array: Array, row: Array, column: Array) -> Array:
        return self._block(array, (row, column), (self.rows, self.columns))

    def _pattern_number(self, row: Array, column: Array) -> Array:
        corner = lax.div(row, scalar_like(row, self.rows)), lax.div(column, scalar_like(column, self.columns))
        return self._block(self.x.blocks, corner, (1, 1)).reshape(())

    def _segments(self, row: Array, column: Array) -> tuple[Array, Array]:
        return self.of_queries(self.x.query_segments, row), self.of_keys(self.x.key_segments, column).T

    def tile(self, products: Array, row: Array, column: Array, keys_first: bool = True) -> _Tile:
        """A tile, from the products of its queries and keys. With `keys_first`, the patterns come transposed."""
        x, style = self.x, self.style

        def oriented(array: Array) -> Array:
            return array.T if keys_first else array

        scores = products if x.bias is None else products + oriented(self.of_scores(x.bias, row, column))
        scores, slope = capped(scores, style.cap)
        queries = oriented(row + lax.broadcasted_iota(dtypes.int32, (self.rows, 1), 0))
        keys = oriented(column + lax.broadcasted_iota(dtypes.int32, (1, self.columns), 1))
        masks = [] if x.mask is None else [oriented(self.of_scores(x.mask, row, column))]
        if x.query_segments is not None:
            masks.append(lax.eq(*map(oriented, self._segments(row, column))))
        if x.blocks is not None:
            first = self._pattern_number(row, column) * products.shape[0]
            masks.append(self._block(x.patterns, (first, _ORIGIN), products.shape))
        if (seen := visible(queries, keys, style.band, self.length, *masks)) is not None:
            scores = jnp.where(seen, scores, -math.inf)
        if x.seed is None:
            return _Tile(scores, slope, None)
        seed = self._block(x.seed, (_ORIGIN, _ORIGIN), (1, 2))
        return _Tile(scores, slope, dropout_factors(queries, keys, seed, style.dropout))

    def unless_hidden(self, row: Array, column: Array, update: Callable[[Any], Any], state: Any) -> Any:
        """`update(state)`, or `state` if no query of the tile sees any of its keys."""
        x, sizes = self.x, (self.columns, self.rows)
        reach = Band(*(None if limit is None else limit + size - 1 for limit, size in zip(self.style.band, sizes)))
        tests = [] if x.mask is None else [jnp.any(self.of_scores(x.mask, row, column))]
        if x.query_segments is not None:
            queries, keys = self._segments(row, column)
            tests.append((queries.min() <= keys.max()) & (keys.min() <= queries.max()))
        if x.blocks is not None:
            tests.append(self._pattern_number(row, column) >= 0)
        seen = visible(row, column, reach, self.length, *tests)
        return update(state) if seen is None else lax.cond(seen, update, lambda state: state, state)


def _starts(length: int, size: int) -> Array:
    return lax.iota(dtypes.int32, length // size) * size


def _for_query_tiles(x: Operands, style: Style, heads: Shape, function: Callable[[_Head, Array], Any]) -> list[Array]:
    """Join `function(head, first row)` of all tiles, each (width, rows). They are independent, and run in parallel."""
    queries, (rows, columns) = x.query.shape[-2], style.tile
    if x.patterns is not None:
        turned = jnp.swapaxes(x.patterns.reshape(*x.patterns.shape[:-2], -1, rows, columns), -1, -2)
        x = x._replace(patterns=lax.optimization_barrier(turned.reshape(*turned.shape[:-3], -1, rows)))

    def task(number: Array) -> Any:
        count = scalar_like(number, queries // rows)
        head = _Head(x, style, heads, lax.div(number, count))
        return [part.T for part in function(head, lax.rem(number, count) * rows)]

    parts = lax.map(task, lax.iota(dtypes.int32, math.prod(heads) * (queries // rows)))
    return [lax.reshape(part, (*heads, queries, part.shape[-1])) for part in parts]


def _over_keys(head: _Head, row: Array, update: Callable[[Array, Any], Any], start: Any) -> Any:
    def step(state: Any, column: Array) -> tuple[Any, None]:
        return head.unless_hidden(row, column, functools.partial(update, column), state), None

    return lax.scan(step, start, _starts(head.x.key.shape[-2], head.columns))[0]


def _zero_sums(head: _Head) -> tuple[Array, Array]:
    value = head.x.value
    return jnp.zeros((value.shape[-1], head.rows), value.dtype), jnp.zeros((1, head.rows), value.dtype)


@_compiled
def _forward(*leaves: Array, layout: PyTreeDef, style: Style) -> list[Array]:
    x = layout.unflatten(leaves)

    def tile(head: _Head, row: Array) -> Any:
        query = _transposed(head.of_queries(x.query, row))

        def update(column: Array, state: Any) -> Any:
            weighted, total, previous = state
            scores, _, kept = head.tile(head.of_keys(x.key, column) @ query, row, column)
            largest = lax.max(previous, jnp.max(scores, 0, keepdims=True))
            weights, decay = lax.exp(scores - largest), lax.exp(previous - largest)
            weighted = decay * weighted + _sum_over_rows(head.of_keys(x.value, column), _times(weights, kept))
            return weighted, decay * total + jnp.sum(weights, 0, keepdims=True), largest

        lowest = jnp.full((1, head.rows), dtypes.finfo(query.dtype).min, query.dtype)
        return _over_keys(head, row, update, (*_zero_sums(head), lowest))

    return _for_query_tiles(x, style, heads_shape(leaves), tile)


@_compiled
def _tangent(*leaves: Array, layout: PyTreeDef, style: Style) -> list[Array]:
    x, largest, dx = layout.unflatten(leaves)

    def tile(head: _Head, row: Array) -> Any:
        query, d_query, shift = (_transposed(head.of_queries(a, row)) for a in (x.query, dx.query, largest))

        def update(column: Array, state: Any) -> Any:
            key, d_key, value, d_value = (head.of_keys(array, column) for array in (x.key, dx.key, x.value, dx.value))
            scores, slope, kept = head.tile(key @ query, row, column)
            weights = lax.exp(scores - shift)
            d_scores = key @ d_query + d_key @ query
            if dx.bias is not None:
                d_scores = d_scores + head.of_scores(dx.bias, row, column).T
            d_weights = weights * _times(d_scores, slope)
            d_weighted = _sum_over_rows(value, _times(d_weights, kept)) + _sum_over_rows(d_value, _times(weights, kept))
            return state[0] + d_weighted, state[1] + jnp.sum(d_weights, 0, keepdims=True)

        return _over_keys(head, row, update, _zero_sums(head))

    return _for_query_tiles(x, style, heads_shape(leaves), tile)


def _added_at(whole: Array, part: Array, corner: tuple[Any, Any]) -> Array:
    """Add a tile into a matrix, summing it along any axis that the matrix broadcasts."""
    part = unbroadcast(part, tuple(map(min, part.shape, whole.shape)))
    return lax.dynamic_update_slice(whole, lax.dynamic_slice(whole, corner, part.shape) + part, corner)


@_compiled
def _backward(*leaves: Array, layout: PyTreeDef, style: Style, with_bias: bool) -> list[Array]:
    """The cotangents of the query, key, value and bias of every head, from scores that are computed again."""
    x, largest, d_weighted, d_total = layout.unflatten(leaves)
    heads, queries, keys = heads_shape(leaves), x.query.shape[-2], x.key.shape[-2]

    def for_head(number: Array) -> list[Array]:
        head = _Head(x, style, heads, number)

        def key_tile(shared: Any, column: Array) -> Any:
            key, value = head.of_keys(x.key, column), head.of_keys(x.value, column)
            key_columns, value_columns = _transposed(key), _transposed(value)

            def update(row: Array, state: Any) -> Any:
                (d_query, *d_bias), (d_key, d_value) = state
                query, shift, d_out, d_sum = (head.of_queries(a, row) for a in (x.query, largest, d_weighted, d_total))
                scores, slope, kept = head.tile(query @ key_columns, row, column, keys_first=False)
                weights = lax.exp(scores - shift)
                d_scores = _times(weights * (_times(d_out @ value_columns, kept) + d_sum), slope)
                d_query = _added_at(d_query, d_scores @ key, (row, _ORIGIN))
                d_bias = [_added_at(whole, d_scores, (row, column)) for whole in d_bias]
                own = d_key + _sum_over_rows(d_scores, query), d_value + _sum_over_rows(_times(weights, kept), d_out)
                return [d_query, *d_bias], own

            def step(state: Any, row: Array) -> tuple[Any, None]:
                return head.unless_hidden(row, column, functools.partial(update, row), state), None

            zeros = jnp.zeros_like(key), jnp.zeros_like(value)
            return lax.scan(step, (shared, zeros), _starts(queries, head.rows))[0]

        zeros = [jnp.zeros(a.shape[-2:], a.dtype) for a in ([x.query, x.bias] if with_bias else [x.query])]
        (d_query, *d_bias), own = lax.scan(key_tile, zeros, _starts(keys, head.columns))
        return [d_query, *(lax.reshape(part, (keys, part.shape[-1])) for part in own), *d_bias]

    parts = lax.map(for_head, lax.iota(dtypes.int32, math.prod(heads)))
    return [lax.reshape(part, heads + part.shape[1:]) for part in parts]


class _OnHeads(Builtin):
    """A primitive on the leaves of `layout`, which treats each head by itself."""

    multiple_results = True

    def abstract(self, *avals: Any, **params: Any) -> list[ShapedArray]:
        rows, value = (*heads_shape(avals), avals[0].shape[-2]), avals[2]
        return [ShapedArray((*rows, value.shape[-1]), value.dtype), ShapedArray((*rows, 1), value.dtype)]

    def apply(self, operands: Any, style: Style, **params: Any) -> list[Array]:
        leaves, layout = tree_flatten(operands)
        return self.bind(*leaves, layout=layout, style=style, **params)

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
        leading = [lax.broadcast(x, (1,)) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
        results = self.bind(*leading, **params)
        return results, [0] * len(results)


class Attention(_OnHeads):
    """For each query: the values weighted by exp(score - largest), the sum of those weights, and the largest score.

    The last has no derivative, so only what is independent of that shift, such as the first two's ratio, may be used.
    """

    expand = staticmethod(_forward)
    expand_on_accelerator = staticmethod(strips.forward)

    def abstract(self, *avals: Any, **params: Any) -> list[ShapedArray]:
        weighted, total = super().abstract(*avals, **params)
        return [weighted, total, total]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, layout: PyTreeDef, style: Style) -> Any:
        outputs = self.bind(*primals, layout=layout, style=style)
        given = layout.unflatten(tangents)
        query, key, value = map(ad.instantiate_zeros, given[:3])
        dx = Operands(query, key, value, None if type(given.bias) is ad.Zero else given.bias)
        derived = attention_tangent_p.apply((layout.unflatten(primals), outputs[2], dx), style)
        return outputs, [*derived, ad.Zero(typeof(outputs[2]))]


class AttentionTangent(_OnHeads):
    """The tangents of the two sums, from (operands, largest scores, tangents of the operands)."""

    expand = staticmethod(_tangent)
    expand_on_accelerator = staticmethod(strips.tangent)

    def transpose(self, cotangents: Sequence[Any], *args: Any, layout: PyTreeDef, style: Style) -> list[Any]:
        x, largest, dx = layout.unflatten(args)
        operands = x, largest, *map(ad.instantiate_zeros, cotangents)
        parts = attention_backward_p.apply(operands, style, with_bias=dx.bias is not None)
        found = [unbroadcast(part, a.aval.shape) if ad.is_undefined_primal(a) else None for part, a in zip(parts, dx)]
        return [None] * (len(args) - len(found)) + found


class AttentionBackward(_OnHeads):
    """Each head's cotangents of the operands, from (operands, largest scores, cotangents of the two sums)."""

    expand = staticmethod(_backward)
    expand_on_accelerator = staticmethod(strips.backward)

    def abstract(self, *avals: Any, **params: Any) -> list[ShapedArray]:
        return [ShapedArray(heads_shape(avals) + a.shape[-2:], a.dtype) for a in avals[: 3 + params["with_bias"]]]

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return ad.transpose_function(functools.partial(_backward, **params), args, cotangents)


attention_p = Attention("tiled_attention")
attention_tangent_p = AttentionTangent("tiled_attention_tangent")
attention_backward_p = AttentionBackward("tiled_attention_backward")


def tiled_attention(x: Operands, style: Style) -> list[Array]:
    """The results of `Attention`, for sequences of any length."""
    queries, keys = x.query.shape[-2], x.key.shape[-2]
    style = style._replace(tile=(tile_size(queries, style.tile[0]), tile_size(keys, style.tile[1])))
    more_queries, more_keys = -queries % style.tile[0], -keys % style.tile[1]

    def padded(array: Array, rows: int, columns: int = 0) -> Array:
        widths = [(0, rows, 0), (0, columns, 0)]
        return lax.pad(array, scalar_like(array, 0), [(0, 0, 0)] * (array.ndim - 2) + widths)

    if more_queries or more_keys:
        length = x.length
        if more_keys:
            length = jnp.full((1,) * x.key.ndim, keys, dtypes.int32) if length is None else jnp.minimum(length, keys)
        bias, mask = tree_map(
            lambda a: padded(a, more_queries * (a.shape[-2] > 1), more_keys * (a.shape[-1] > 1)), (x.bias, x.mask)
        )
        query, query_segments = tree_map(lambda a: padded(a, more_queries), (x.query, x.query_segments))
        key, value, key_segments = tree_map(lambda a: padded(a, more_keys), (x.key, x.value, x.key_segments))
        x = Operands(query, key, value, bias, mask, length, query_segments, key_segments, x.blocks, x.patterns, x.seed)
    # Copies in which each head is contiguous, since rows that lie far apart evict each other from the cache.
    x = x._replace(key=lax.optimization_barrier(x.key), value=lax.optimization_barrier(x.value))
    return [part[..., :queries, :] for part in attention_p.apply(x, style)]
