"""Rules for the primitives that move data. Reading becomes a view, and writing an update."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._compiler import elements, sizes
from cotan._compiler import index as ix
from cotan._compiler.graph import Graph, Layout, Node, Update
from cotan._compiler.translate.arithmetic import narrow, wide_dtype, widen
from cotan._compiler.translate.walker import Parts, Walker, rule, shape_of
from cotan._core import dtypes
from cotan._core.array import ArrayImpl
from cotan._core.jaxpr import JaxprEqn
from cotan._core.primitive import quietly
from cotan._core.typing import Shape
from cotan.lax import _addressing

_COMBINES = {"scatter": None, "scatter-add": "add", "scatter-sub": "add", "scatter-mul": "mul"}
_COMBINES |= {"scatter-min": "min", "scatter-max": "max"}


def _viewed(w: Walker, eqn: JaxprEqn, x: Parts, layout: Layout, starts: Sequence[Node] = ()) -> Parts:
    return tuple(w.graph.view(part, shape_of(eqn.outvars[0].aval), layout, starts) for part in x)


@rule("iota")
def _iota(w: Walker, eqn: JaxprEqn) -> Parts:
    aval, axis = eqn.outvars[0].aval, eqn.params["dimension"]
    shape = shape_of(aval)
    fits = not sizes.at_most(2**31, shape[axis])
    if fits:
        w.graph.require(shape[axis], 2**31 - 1)
    ramp = w.graph.node("iota", (), (shape[axis],), "i32" if fits else "i64")
    return (w.graph.broadcast(narrow(w, ramp, aval.dtype), shape, (axis,)), *w.zeros(aval)[1:])


@rule("broadcast_in_dim")
def _broadcast(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    return tuple(
        w.graph.broadcast(part, shape_of(eqn.outvars[0].aval), eqn.params["broadcast_dimensions"]) for part in x
    )


@rule("reshape", "squeeze")
def _reshape(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    if eqn.primitive.name == "reshape" and (order := eqn.params.get("dimensions")) is not None:
        x = tuple(w.graph.transpose(part, order) for part in x)
    return tuple(w.graph.reshape(part, shape_of(eqn.outvars[0].aval)) for part in x)


@rule("transpose")
def _transpose(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    return tuple(w.graph.transpose(part, eqn.params["permutation"]) for part in x)


def _sliced(shape: Shape, starts: Sequence[int], steps: Sequence[int] | None = None) -> Layout:
    strides = ix.row_major(shape)
    offset = sum(start * stride for start, stride in zip(starts, strides))
    return Layout(strides if steps is None else tuple(step * stride for step, stride in zip(steps, strides)), offset)


@rule("slice")
def _slice(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    return _viewed(w, eqn, x, _sliced(x[0].shape, *sizes.of((eqn.params["start_indices"], eqn.params["strides"]))))


@rule("rev")
def _reverse(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    flipped = [axis in eqn.params["dimensions"] for axis in range(len(x[0].shape))]
    starts = [(size - 1) * flag for size, flag in zip(x[0].shape, flipped)]
    return _viewed(w, eqn, x, _sliced(x[0].shape, starts, [-1 if flag else 1 for flag in flipped]))


@rule("strided_view")
def _strided_view(w: Walker, eqn: JaxprEqn, x: Parts) -> Parts:
    layout = _sliced(x[0].shape, sizes.of(eqn.params["starts"]))
    strides = tuple(0 if step is None else layout.strides[step[0]] * step[1] for step in sizes.of(eqn.params["steps"]))
    return _viewed(w, eqn, x, Layout(strides, layout.offset))


def _padded(graph: Graph, x: Node, fill: Node, shape: Shape, config: Sequence[tuple[int, int, int]]) -> Node:
    # Negative padding cuts elements off, so first slice to those that remain.
    firsts, counts, lows, steps = [], [], [], []
    for size, total, (low, _, interior) in zip(x.shape, shape, config):
        step = interior + 1 if size > 1 else 1
        first = sizes.larger(-(low // step), 0)
        firsts.append(first)
        counts.append(sizes.larger(sizes.smaller(size, (total - 1 - low) // step + 1) - first, 0))
        lows.append(low + first * step)
        steps.append(step)
    kept = graph.view(x, tuple(counts), _sliced(x.shape, firsts))
    if kept.shape == shape:
        return kept
    if not kept.size or max(steps) > 1:
        return graph.update(graph.broadcast(fill, shape), kept, Update(_sliced(shape, lows, steps)))
    return graph.node("pad", (kept, fill), shape, x.dtype, tuple(lows))


@rule("pad")
def _pad(w: Walker, eqn: JaxprEqn, x: Parts, fill: Parts) -> Parts:
    shape = shape_of(eqn.outvars[0].aval)
    return tuple(_padded(w.graph, *pair, shape, sizes.of(eqn.params["padding_config"])) for pair in zip(x, fill))


@rule("concatenate")
def _concatenate(w: Walker, eqn: JaxprEqn, *operands: Parts) -> Parts:
    shape, axis = shape_of(eqn.outvars[0].aval), eqn.params["dimension"]
    strides, results = ix.row_major(shape), []
    for pieces in zip(*operands):
        whole, offset = w.graph.fresh("empty", (), shape, pieces[0].dtype), 0
        for piece in pieces:
            how = Update(Layout(strides, offset), piece=True)
            whole = piece if piece.shape == shape else w.graph.update(whole, piece, how)
            offset += piece.shape[axis] * strides[axis]
        results.append(whole)
    return tuple(results)


def _window(
    w: Walker, shape: Shape, window: Shape, starts: Sequence[Parts], atoms: Sequence[Any]
) -> tuple[Layout, Any]:
    strides = ix.row_major(shape)
    moves = tuple((stride, total - size) for stride, total, size in zip(strides, shape, window))
    return Layout(strides, 0, moves), [widen(w, start[0], atom.aval.dtype) for start, atom in zip(starts, atoms)]


@rule("dynamic_slice")
def _dynamic_slice(w: Walker, eqn: JaxprEqn, x: Parts, *starts: Parts) -> Parts:
    return _viewed(w, eqn, x, *_window(w, x[0].shape, shape_of(eqn.outvars[0].aval), starts, eqn.invars[1:]))


@rule("dynamic_update_slice")
def _dynamic_update_slice(w: Walker, eqn: JaxprEqn, x: Parts, values: Parts, *starts: Parts) -> Parts:
    if x[0].shape == values[0].shape:
        return values
    layout, nodes = _window(w, x[0].shape, values[0].shape, starts, eqn.invars[2:])
    return tuple(w.graph.update(*pair, Update(layout), nodes) for pair in zip(x, values))


def _windows(w: Walker, eqn: JaxprEqn, indices: Parts, shape: Shape, widths: Sequence[int]) -> tuple[Layout, Any, Node]:
    """For a gather's result or a scatter's updates of this shape: the layout, the starts, and which are in range."""
    graph, operand_shape, numbers = w.graph, shape_of(eqn.invars[0].aval), eqn.params["dimension_numbers"]
    window, _, indexed, batching, partners = numbers
    operand_strides, strides = ix.row_major(operand_shape), [0] * len(shape)
    listing = [axis for axis in range(len(shape)) if axis not in window]
    for axis, position in zip(_addressing.window_axes(len(operand_shape), numbers), window):
        strides[position] = operand_strides[axis]
    for axis, partner in zip(batching, partners):
        strides[listing[partner]] = operand_strides[axis]

    table = widen(w, indices[0], eqn.invars[1].aval.dtype)
    listed = table.shape[:-1] if table.size > len(indexed) else ()
    unsigned = "u" + table.dtype[1:]
    starts, moves, inside = [], [], graph.const(1, "bool")
    for entry, axis in enumerate(indexed):
        start = graph.view(table, listed, Layout(ix.row_major(table.shape)[:-1], entry))
        limit = operand_shape[axis] - widths[axis]
        highest = graph.const(sizes.smaller(limit, elements.limits(table.dtype)[1]), unsigned)
        inside = graph.apply("and", inside, graph.apply("le", graph.convert(start, unsigned), highest))
        starts.append(graph.broadcast(start, shape, listing) if listed else start)
        moves.append((operand_strides[axis], limit))
    return (
        Layout(tuple(strides), 0, tuple(moves)),
        starts,
        graph.broadcast(inside, shape, listing) if listed else inside,
    )


@rule("gather")
def _gather(w: Walker, eqn: JaxprEqn, x: Parts, indices: Parts) -> Parts:
    aval = eqn.outvars[0].aval
    layout, starts, inside = _windows(w, eqn, indices, shape_of(aval), sizes.of(eqn.params["slice_sizes"]))
    result = _viewed(w, eqn, x, layout, starts)
    if eqn.params["mode"] is not _addressing.FILL_OR_DROP:
        return result
    fill = ArrayImpl(aval.update(shape=()), quietly(np.array(eqn.params["fill_value"]).astype, aval.storage))
    return tuple(w.graph.apply("select", inside, *pair) for pair in zip(result, w.constant(fill)))


@rule(*_COMBINES)
def _scatter(w: Walker, eqn: JaxprEqn, x: Parts, indices: Parts, updates: Parts) -> Parts | None:
    graph, name, dtype = w.graph, eqn.primitive.name, eqn.outvars[0].aval.dtype
    combine, numbers, shape = _COMBINES[name], eqn.params["dimension_numbers"], updates[0].shape
    if (combine is None and eqn.params["update_jaxpr"] is not None) or (len(x) == 2 and combine not in (None, "add")):
        return None
    if not updates[0].size:
        return x
    if dtype == dtypes.bool_:
        combine = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(combine or "")
    widths = [1] * len(x[0].shape)
    for axis, position in zip(_addressing.window_axes(len(widths), numbers), numbers.update_window_dims):
        widths[axis] = shape[position]
    layout, starts, inside = _windows(w, eqn, indices, shape, widths)
    mask = None if eqn.params["mode"] is _addressing.CLIP else inside
    widens = combine is not None and wide_dtype(dtype) != dtype
    results = []
    for target, values in zip(x, updates):
        if widens:
            target, values = widen(w, target, dtype), widen(w, values, dtype)
        if name == "scatter-sub":
            values = graph.apply("neg", values)
        result = graph.update(target, values, Update(layout, combine), starts, mask)
        results.append(narrow(w, result, dtype) if widens else result)
    return tuple(results)
