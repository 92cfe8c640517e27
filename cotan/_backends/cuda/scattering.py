"""Scatters on a GPU, whose threads write in no order, and for which a pass over memory is dear."""

import functools
import math
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.cuda.planning import may_clash
from cotan._compiler import index as ix
from cotan._compiler.graph import Graph, Layout, Node, Update
from cotan._compiler.translate.walker import RULES, Parts, Walker
from cotan._core import dtypes
from cotan._core.array import scalar_like, typeof
from cotan._core.jaxpr import JaxprEqn
from cotan.lax._typed import cast, counting


def _last_of_duplicates(graph: Graph, update: Node, window: tuple[int, ...]) -> Node:
    """Which of a scatter's elements no later one overwrites. All that differ only in `window` share the answer."""
    _, values, mask, *starts = update.args
    shape = tuple(1 if axis in window else size for axis, size in enumerate(values.shape))
    mask, *starts = (graph.view(x, shape, Layout(ix.row_major(x.shape))) if x.shape else x for x in (mask, *starts))
    strides, offset, moves = update.attr.layout
    strides = tuple(stride * (size > 1) for stride, size in zip(strides, shape))
    gap = math.gcd(offset, *strides, *(stride for stride, _ in moves)) or update.size
    layout = Layout(tuple(n // gap for n in strides), offset // gap, tuple((n // gap, limit) for n, limit in moves))
    dtype = "i32" if values.size < 2**31 else "i64"
    numbers = graph.reshape(graph.node("iota", (), (math.prod(shape),), dtype), shape)
    # Only the places that are written to are cleared, so that the cost does not grow with the target.
    latest = graph.fresh("empty", (), (-(-update.size // gap),), dtype)
    latest = graph.update(latest, graph.const(0, dtype, shape), Update(layout), starts)
    latest = graph.update(latest, numbers, Update(layout, "max"), starts, mask)
    is_last = graph.apply("eq", graph.view(latest, shape, layout, starts), numbers)
    return graph.broadcast(graph.apply("and", mask, is_last), values.shape)


def scatter(w: Walker, eqn: JaxprEqn, x: Parts, indices: Parts, updates: Parts) -> Parts | None:
    """Of updates to one place the last wins, as on the CPU, although threads write in no order."""
    results, numbers = RULES["scatter"](w, eqn, x, indices, updates), eqn.params["dimension_numbers"]
    if results is None or results is x or eqn.params["unique_indices"] or not may_clash(results[0]):
        return results
    apart = set(numbers.scatter_dims_to_operand_dims) <= set(numbers.inserted_window_dims)
    mask = _last_of_duplicates(w.graph, results[0], tuple(numbers.update_window_dims) * apart)
    return tuple(w.graph.update(old, new.args[1], new.attr, new.args[3:], mask) for old, new in zip(x, results))


def _in_words(primitive: Any, x: Any, indices: Any, updates: Any, **params: Any) -> Any:
    """Atomic instructions take whole words, so small integers and booleans are widened."""
    aval = typeof(x)
    if aval.kind not in "biu" or aval.storage.itemsize >= 4 or math.prod(typeof(indices).shape[:-1]) == 1:
        return NotImplemented
    params |= {"update_jaxpr": None, "update_consts": ()}
    return cast(primitive.bind(cast(x, dtypes.int32), indices, cast(updates, dtypes.int32), **params), aval.dtype)


def add_by_comparing(x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any, **params: Any) -> Any:
    """One update for each row, as in the gradient of a cross-entropy, as elementwise operations that can be fused."""
    aval, index_type, (_, _, indexed, batching, partners) = typeof(x), typeof(indices).dtype, dimension_numbers
    if len(indexed) != 1 or aval.kind != "f" or list(partners) != sorted(partners):
        return NotImplemented
    [axis] = indexed
    rows, last = tuple(n for n in range(aval.ndim) if n != axis), aval.shape[axis] - 1
    shape = tuple(aval.shape[n] for n in rows)
    if batching != rows or typeof(updates).size != math.prod(shape) or last > np.iinfo(index_type).max:
        return NotImplemented
    if mode is lax.GatherScatterMode.CLIP:
        indices = lax.clamp(scalar_like(indices, 0), indices, scalar_like(indices, last))
    chosen, added = (lax.broadcast_in_dim(lax.reshape(y, shape), aval.shape, rows) for y in (indices, updates))
    return lax.select(lax.eq(counting(aval.shape, axis, index_type), chosen), lax.add(x, added), x)


_COMBINING = lax.scatter_add_p, lax.scatter_sub_p, lax.scatter_mul_p, lax.scatter_min_p, lax.scatter_max_p
EXPANSIONS = {primitive.name: functools.partial(_in_words, primitive) for primitive in _COMBINING}
