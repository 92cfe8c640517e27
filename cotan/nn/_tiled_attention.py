"""Attention a tile of scores at a time, so that they stay in cache and are never stored (Dao et al., 2022).

Every array is (*heads, rows, columns), where any leading axis may have size 1 and broadcast. A tile of scores has
the inner loop's axis first: its sums are then sums of whole vectors, and only what that loop holds fixed is transposed.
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
from cotan.lax._call import composite
from cotan.lax._elementwise import unbroadcast

TILE = 128
_LANES = 16
_ORIGIN = np.int32(0)
_compiled = functools.partial(composite, compile_from=0)


class Band(NamedTuple):
    """How many positions before and after its own a query sees. None is no limit."""

    before: int | None
    after: int | None


class Operands(NamedTuple):
    query: Any  # already scaled
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    length: Any = None  # how many of the keys are real


def visible(queries: Array, keys: Array, band: Band, mask: Array | None, length: Array | None) -> Array | None:
    """Whether the queries at these positions see the keys at those, or None if all of them do."""
    tests = [] if mask is None else [mask]
    if band.before is not None:
        tests.append(keys >= queries - band.before)
    if band.after is not None:
        tests.append(keys <= queries + band.after)
    if length is not None:
        tests.append(keys < length)
    return functools.reduce(lax.bitwise_and, tests) if tests else None


def _tile_size(length: int) -> int:
    """The size of the equal tiles, in whole vectors, that cover `length` with little to spare."""
    return _LANES * math.ceil(length / math.ceil(length / TILE) / _LANES)


def _sum_over_rows(a: Array, b: Array) -> Array:
    """a.T @ b."""
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())))


def _transposed(x: Array) -> Array:
    """A transpose that is made once, and not again at each step of the loop that uses it."""
    return lax.optimization_barrier(x.T)


def _heads_shape(arrays: Sequence[Any]) -> Shape:
    return np.broadcast_shapes(*(x.shape[:-2] for x in arrays))


class _Head:
    """One head's tiles. The lengths are whole numbers of tiles."""

    def __init__(self, x: Operands, band: Band, heads: Shape, number: Array) -> None:
        self.x, self.band = x, band
        self.index: list[Array] = []
        for size in reversed(heads):
            self.index.insert(0, lax.rem(number, scalar_like(number, size)))
            number = lax.div(number, scalar_like(number, size))
        self.rows, self.columns = _tile_size(x.query.shape[-2]), _tile_size(x.key.shape[-2])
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

    def scores(self, products: Array, row: Array, column: Array, keys_first: bool = True) -> Array:
        """A tile of the products of queries and keys, with the bias added and with -inf for what is hidden."""

        def oriented(array: Array) -> Array:
            return array.T if keys_first else array

        scores = products if self.x.bias is None else products + oriented(self.of_scores(self.x.bias, row, column))
        queries = oriented(row + lax.broadcasted_iota(dtypes.int32, (self.rows, 1), 0))
        keys = oriented(column + lax.broadcasted_iota(dtypes.int32, (1, self.columns), 1))
        mask = None if self.x.mask is None else oriented(self.of_scores(self.x.mask, row, column))
        seen = visible(queries, keys, self.band, mask, self.length)
        return scores if seen is None else jnp.where(seen, scores, -math.inf)

    def unless_hidden(self, row: Array, column: Array, update: Callable[[Any], Any], state: Any) -> Any:
        """`update(state)`, or `state` if no query of the tile sees any of its keys."""
        sizes = (self.columns, self.rows)
        reach = Band(*(None if limit is None else limit + size - 1 for limit, size in zip(self.band, sizes)))
        mask = None if self.x.mask is None else jnp.any(self.of_scores(self.x.mask, row, column))
        seen = visible(row, column, reach, mask, self.length)
        return update(state) if seen is None else lax.cond(seen, update, lambda state: state, state)


def _starts(length: int) -> Array:
    size = _tile_size(length)
    return lax.iota(dtypes.int32, length // size) * size


def _for_query_tiles(x: Operands, band: Band, heads: Shape, function: Callable[[_Head, Array], Any]) -> list[Array]:
    """Join `function(head, first row)` of all tiles, each (width, rows). They are independent, and run in parallel."""
    queries = x.query.shape[-2]
    rows = _tile_size(queries)

    def task(number: Array) -> Any:
        count = scalar_like(number, queries // rows)
        head = _Head(x, band, heads, lax.div(number, count))
        return [part.T for part in function(head, lax.rem(number, count) * rows)]

    parts = lax.map(task, lax.iota(dtypes.int32, math.prod(heads) * (queries // rows)))
    return [lax.reshape(part, (*heads, queries, part.shape[-1])) for part in parts]


def _over_keys(head: _Head, row: Array, update: Callable[[Array, Any], Any], start: Any) -> Any:
    def step(state: Any, column: Array) -> tuple[Any, None]:
        return head.unless_hidden(row, column, functools.partial(update, column), state), None

    return lax.scan(step, start, _starts(head.x.key.shape[-2]))[0]


def _zero_sums(head: _Head) -> tuple[Array, Array]:
    value = head.x.value
    return jnp.zeros((value.shape[-1], head.rows), value.dtype), jnp.zeros((1, head.rows), value.dtype)


@_compiled
def _forward(*leaves: Array, layout: PyTreeDef, band: Band) -> list[Array]:
    x = layout.unflatten(leaves)

    def tile(head: _Head, row: Array) -> Any:
        query = _transposed(head.of_queries(x.query, row))

        def update(column: Array, state: Any) -> Any:
            weighted, total, previous = state
            scores = head.scores(head.of_keys(x.key, column) @ query, row, column)
            largest = lax.max(previous, jnp.max(scores, 0, keepdims=True))
            weights, decay = lax.exp(scores - largest), lax.exp(previous - largest)
            weighted = decay * weighted + _sum_over_rows(head.of_keys(x.value, column), weights)
            return weighted, decay * total + jnp.sum(weights, 0, keepdims=True), largest

        lowest = jnp.full((1, head.rows), dtypes.finfo(query.dtype).min, query.dtype)
        return _over_keys(head, row, update, (*_zero_sums(head), lowest))

    return _for_query_tiles(x, band, _heads_shape(leaves), tile)


@_compiled
def _tangent(*leaves: Array, layout: PyTreeDef, band: Band) -> list[Array]:
    x, largest, dx = layout.unflatten(leaves)

    def tile(head: _Head, row: Array) -> Any:
        query, d_query, shift = (_transposed(head.of_queries(a, row)) for a in (x.query, dx.query, largest))

        def update(column: Array, state: Any) -> Any:
            key, d_key, value, d_value = (head.of_keys(array, column) for array in (x.key, dx.key, x.value, dx.value))
            weights = lax.exp(head.scores(key @ query, row, column) - shift)
            d_scores = key @ d_query + d_key @ query
            if dx.bias is not None:
                d_scores = d_scores + head.of_scores(dx.bias, row, column).T
            d_weights = weights * d_scores
            d_weighted = _sum_over_rows(value, d_weights) + _sum_over_rows(d_value, weights)
            return state[0] + d_weighted, state[1] + jnp.sum(d_weights, 0, keepdims=True)

        return _over_keys(head, row, update, _zero_sums(head))

    return _for_query_tiles(x, band, _heads_shape(leaves), tile)


@_compiled
def _backward(*leaves: Array, layout: PyTreeDef, band: Band, with_bias: bool) -> list[Array]:
    """The cotangents of the query, key, value and bias of every head, from scores that are computed again."""
    x, largest, d_weighted, d_total = layout.unflatten(leaves)
    heads, queries, keys = _heads_shape(leaves), x.query.shape[-2], x.key.shape[-2]

    def for_head(number: Array) -> list[Array]:
        head = _Head(x, band, heads, number)

        def key_tile(shared: Any, column: Array) -> Any:
            key, value = head.of_keys(x.key, column), head.of_keys(x.value, column)
            key_columns, value_columns = _transposed(key), _transposed(value)

            def update(row: Array, state: Any) -> Any:
                (d_query, *d_bias), (d_key, d_value) = state
                query, shift, d_out, d_sum = (head.of_queries(a, row) for a in (x.query, largest, d_weighted, d_total))
                weights = lax.exp(head.scores(query @ key_columns, row, column, keys_first=False) - shift)
                d_scores = weights * (d_out @ value_columns + d_sum)
                so_far = lax.dynamic_slice(d_query, (row, _ORIGIN), query.shape)
                d_query = lax.dynamic_update_slice(d_query, so_far + d_scores @ key, (row, _ORIGIN))
                d_bias = [lax.dynamic_update_slice(whole, d_scores, (row, column)) for whole in d_bias]
                own = d_key + _sum_over_rows(d_scores, query), d_value + _sum_over_rows(weights, d_out)
                return [d_query, *d_bias], own

            def step(state: Any, row: Array) -> tuple[Any, None]:
                return head.unless_hidden(row, column, functools.partial(update, row), state), None

            return lax.scan(step, (shared, (jnp.zeros_like(key), jnp.zeros_like(value))), _starts(queries))[0]

        shapes = [x.query.shape[-2:], *[(queries, keys)] * with_bias]
        (d_query, *d_bias), own = lax.scan(key_tile, [jnp.zeros(s, x.query.dtype) for s in shapes], _starts(keys))
        return [d_query, *(lax.reshape(part, (keys, part.shape[-1])) for part in own), *d_bias]

    parts = lax.map(for_head, lax.iota(dtypes.int32, math.prod(heads)))
    return [lax.reshape(part, heads + part.shape[1:]) for part in parts]


class _OnHeads(Builtin):
    """A primitive on the leaves of `layout`. Its results have a row for each query."""

    multiple_results = True

    def abstract(self, *avals: Any, **params: Any) -> list[ShapedArray]:
        rows, value = (*_heads_shape(avals), avals[0].shape[-2]), avals[2]
        return [ShapedArray((*rows, value.shape[-1]), value.dtype), ShapedArray((*rows, 1), value.dtype)]

    def apply(self, operands: Any, band: Band) -> list[Array]:
        leaves, layout = tree_flatten(operands)
        return self.bind(*leaves, layout=layout, band=band)

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
        leading = [lax.broadcast(x, (1,)) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
        results = self.bind(*leading, **params)
        return results, [0] * len(results)


class Attention(_OnHeads):
    """For each query: the values weighted by exp(score - largest), the sum of those weights, and the largest score.

    The last has no derivative, so only what is independent of that shift, such as the first two's ratio, may be used.
    """

    expand = staticmethod(_forward)

    def abstract(self, *avals: Any, **params: Any) -> list[ShapedArray]:
        weighted, total = super().abstract(*avals, **params)
        return [weighted, total, total]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, layout: PyTreeDef, band: Band) -> Any:
        outputs = self.bind(*primals, layout=layout, band=band)
        given = layout.unflatten(tangents)
        query, key, value = map(ad.instantiate_zeros, given[:3])
        dx = Operands(query, key, value, None if type(given.bias) is ad.Zero else given.bias)
        derived = attention_tangent_p.apply((layout.unflatten(primals), outputs[2], dx), band)
        return outputs, [*derived, ad.Zero(typeof(outputs[2]))]


class AttentionTangent(_OnHeads):
    """The tangents of the two sums, from (operands, largest scores, tangents of the operands)."""

    expand = staticmethod(_tangent)

    def transpose(self, cotangents: Sequence[Any], *args: Any, layout: PyTreeDef, band: Band) -> list[Any]:
        x, largest, dx = layout.unflatten(args)
        leaves, backward_layout = tree_flatten((x, largest, *map(ad.instantiate_zeros, cotangents)))
        parts = _backward(*leaves, layout=backward_layout, band=band, with_bias=dx.bias is not None)
        found = [unbroadcast(part, a.aval.shape) if ad.is_undefined_primal(a) else None for part, a in zip(parts, dx)]
        return [None] * (len(args) - len(found)) + found


attention_p = Attention("tiled_attention")
attention_tangent_p = AttentionTangent("tiled_attention_tangent")


def tiled_attention(x: Operands, band: Band) -> list[Array]:
    """The results of `Attention`, for sequences of any length."""
    queries, keys = x.query.shape[-2], x.key.shape[-2]
    more_queries, more_keys = -queries % _tile_size(queries), -keys % _tile_size(keys)

    def padded(array: Array, rows: int, columns: int) -> Array:
        widths = [(0, 0 if size == 1 else extra, 0) for size, extra in zip(array.shape[-2:], (rows, columns))]
        return lax.pad(array, scalar_like(array, 0), [(0, 0, 0)] * (array.ndim - 2) + widths)

    if more_queries or more_keys:
        length = x.length
        if more_keys:
            length = jnp.full((1,) * x.key.ndim, keys, dtypes.int32) if length is None else jnp.minimum(length, keys)
        bias, mask = tree_map(lambda array: padded(array, more_queries, more_keys), (x.bias, x.mask))
        key, value = (padded(array, more_keys, 0) for array in (x.key, x.value))
        x = Operands(padded(x.query, more_queries, 0), key, value, bias, mask, length)
    # Copies in which each head is contiguous, since rows that lie far apart evict each other from the cache.
    x = x._replace(key=lax.optimization_barrier(x.key), value=lax.optimization_barrier(x.value))
    return [part[..., :queries, :] for part in attention_p.apply(x, band)]
