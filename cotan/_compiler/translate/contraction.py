"""The rule for `dot_general`: a tiled product where both sides have free axes, and otherwise a sum of products."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.graph import Graph, Layout, Node, has_array_starts, inverse, strides_of
from cotan._compiler.kernel import Product
from cotan._compiler.product_tiles import panel_width
from cotan._compiler.schedule import Machine
from cotan._compiler.sizes import are_known, estimate
from cotan._compiler.translate.arithmetic import narrow, widen
from cotan._compiler.translate.control import choose
from cotan._compiler.translate.walker import Parts, Walker, rule, shape_of
from cotan._core.jaxpr import JaxprEqn
from cotan._core.typing import DType

_TINY = 256  # multiplications in one product, up to which register tiles do not pay
_SHORT = 64  # an axis too short to fill vectors well
_USUAL_ROWS = {1: 2, 3: 12, 24: 128, 257: 1024}  # from how many rows on, and for how many, a symbolic product is tiled
_TRANSPOSE, _COPY = 5, 2  # cycles for each vector, in the cache


class Side(NamedTuple):
    """An operand, its axes by their roles, and the axes of the result that its free ones become."""

    node: Node
    batch: Sequence[int]
    summed: Sequence[int]
    free: Sequence[int]
    places: Sequence[int]

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.node.shape[axis] for axis in axes)

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes(axes))

    def steps(self, axes: Sequence[int]) -> list[int]:
        """The strides of these axes, once those that can be walked as one have been merged."""
        strides = strides_of(self.node)
        return ix.merge_axes(self.sizes(axes), [strides[axis] for axis in axes])[1]

    def summed_order(self) -> list[int]:
        strides = strides_of(self.node)
        return sorted(range(len(self.summed)), key=lambda n: -abs(strides[self.summed[n]]))

    def has_rows(self) -> bool:
        """Whether a tiled product can load vectors from this operand where it lies."""
        return self.steps(self.free) == [1] and len(self.steps([self.summed[n] for n in self.summed_order()])) == 1


def wanted_order(w: Walker, eqn: JaxprEqn) -> Sequence[int]:
    """The order of the result's axes that its user wants, which a following transpose tells."""
    memo = w.jaxpr.memo
    if wanted_order not in memo:
        transposes = [other for other in w.jaxpr.eqns if other.primitive.name == "transpose"]
        memo[wanted_order] = {other.invars[0]: other.params.get("permutation") for other in transposes}
    return memo[wanted_order].get(eqn.outvars[0]) or range(eqn.outvars[0].aval.ndim)


def _is_invariant(graph: Graph, x: Node) -> bool:
    return graph.block.repeats and x.block.depth < graph.block.depth and graph.block.is_loop


def _long_axis_last(graph: Graph, x: Node) -> Node:
    """A matrix that a loop keeps reading, stored so that vectors can run along its longest axis."""
    if x.size < 4 * _SHORT or not _is_invariant(graph, x):
        return x
    strides, longest = strides_of(x), max(range(len(x.shape)), key=x.shape.__getitem__)
    run = max((size for size, stride in zip(x.shape, strides) if stride == 1), default=1)
    if run >= _SHORT or x.shape[longest] < 2 * run or (x.op == "view" and x.size > x.args[0].size):
        return x
    order = [axis for axis in range(len(x.shape)) if axis != longest] + [longest]
    return graph.transpose(graph.in_memory(graph.transpose(x, order)), inverse(order))


def sum_of_products(graph: Graph, sides: Sequence[Side], shape: tuple[int, ...], order: Sequence[int]) -> Node:
    position = inverse(order)
    summed = range(len(shape), len(shape) + len(sides[0].summed))
    domain = (*(shape[axis] for axis in order), *sides[0].sizes(sides[0].summed))
    factors = []
    for side in sides:
        axes = dict(zip((*side.batch, *side.free), (position[n] for n in (*range(len(side.batch)), *side.places))))
        axes.update(zip(side.summed, summed))
        x = side.node
        if x.op == "view" and x.size > x.args[0].size and x.args[0].op == "pad":
            x = graph.view(graph.node("copy", x.args[:1], x.args[0].shape, x.dtype), x.shape, x.attr, x.args[1:])
        # Bytes are widened where they are multiplied, since processors have instructions that do both.
        x = x.args[0] if x.op == "convert" and x.dtype == "i32" and x.args[0].dtype in ("i8", "u8") else x
        x = graph.broadcast(_long_axis_last(graph, x), domain, [axes[n] for n in range(len(axes))])
        factors.append(x if x.dtype == side.node.dtype else graph.node("convert", (x,), domain, side.node.dtype))
    multiply, add = ("and", "or") if factors[0].dtype == "bool" else ("mul", "add")
    products = graph.node(multiply, tuple(factors), domain, factors[0].dtype)
    return graph.transpose(graph.reduce(products, summed, add), position)


def _cost(graph: Graph, machine: Machine, rows: Side, columns: Side, last_axis: int) -> float:
    """Roughly the cycles of a tiled product whose vectors run along the free axes of `columns`."""
    m, n, k = map(estimate, (rows.count(rows.free), columns.count(columns.free), rows.count(rows.summed)))
    lanes = machine.vector_bytes // elements.BYTES[rows.node.dtype]
    vectors = -(-n // lanes)
    cycles = m * k * vectors * (0.7 if vectors == 1 else 0.5)
    if not columns.has_rows() and columns.node.op == "view" and columns.node.size > 2 * columns.node.args[0].size:
        cycles *= 4  # copying it would unfold its windows
    if not columns.has_rows() and not _is_invariant(graph, columns.node):
        each = _COPY if columns.steps(columns.free)[-1] == 1 else _TRANSPOSE
        cycles += k * vectors * each * (2 if columns.node.nbytes > 4 << 20 else 1)
    return cycles + (m * vectors * _TRANSPOSE if last_axis in rows.places else 0)


def _addressed(graph: Graph, x: Node) -> tuple[Node, Layout, Node]:
    """An operand as memory, a layout in it, and an offset that is known only at run time."""
    offset = graph.const(0, "i64")
    if x.op != "view" or has_array_starts(x):
        return graph.in_memory(x), Layout(ix.row_major(x.shape)), offset
    for start, (stride, limit) in zip(x.args[1:], x.attr.starts):
        clamped = graph.apply("clamp", start, dtype="i64", attr=limit)
        offset = graph.apply("add", offset, graph.apply("mul", clamped, graph.const(stride, "i64")))
    return graph.in_memory(x.args[0]), x.attr, offset


def _in_panels(graph: Graph, x: Node, panel: int) -> Node:
    *batch, terms, columns = x.shape
    panels, axis = -(-columns // panel), len(batch)
    if columns % panel:
        padded = (*batch, terms, panels * panel)
        x = graph.node("pad", (x, graph.bits(0, x.dtype)), padded, x.dtype, (0,) * len(padded))
    x = graph.transpose(graph.reshape(x, (*batch, terms, panels, panel)), (*range(axis), axis + 1, axis, axis + 2))
    return graph.in_memory(x)


def _dot(graph: Graph, args: tuple[Node, ...], shape: tuple[int, ...], product: Product) -> Node:
    """A symbolic number of rows picks among tilings at run time, since none suits both 1 and 1,000."""

    def tiled_for(rows: int) -> Node:
        return graph.node("dot", args, shape, product.dtype, product._replace(usual_rows=rows))

    if are_known(product.sizes[1]):
        return tiled_for(0)
    rows, index = graph.const(product.sizes[1], "i64"), graph.const(0, "i64")
    for least in list(_USUAL_ROWS)[1:]:
        index = graph.apply("add", index, graph.convert(graph.apply("ge", rows, graph.const(least, "i64")), "i64"))
    return choose(graph, index, shape, product.dtype, [functools.partial(tiled_for, n) for n in _USUAL_ROWS.values()])


def _tiled(graph: Graph, machine: Machine, rows: Side, columns: Side, paired: bool) -> Node:
    order = (columns if columns.has_rows() else rows).summed_order()
    left = graph.transpose(rows.node, (*rows.batch, *rows.free, *(rows.summed[n] for n in order)))
    right = graph.transpose(columns.node, (*columns.batch, *(columns.summed[n] for n in order), *columns.free))
    batches, free, summed = len(rows.batch), len(rows.free), len(order)
    n, k, invariant = columns.count(columns.free), columns.count(columns.summed), _is_invariant(graph, right)
    panel = panel_width(left.dtype, rows.count(rows.free), n, machine)
    # An operand that has to be copied anyway, or can be once for a whole loop, is copied straight into panels.
    if are_known(n) and n > panel and (k * n >= 4096 if invariant else n % panel == 0 and not columns.has_rows()):
        right = _in_panels(graph, graph.reshape(right, (*right.shape[:batches], k, n)), panel)
    else:
        right, panel = right if columns.has_rows() else graph.in_memory(right), 0
    (a, a_layout, a_offset), (b, b_layout, b_offset) = _addressed(graph, left), _addressed(graph, right)

    def walk(x: Node, layout: Layout, start: int, count: int) -> tuple[tuple[int, int], ...]:
        return tuple(zip(*ix.merge_axes(x.shape[start : start + count], layout.strides[start : start + count])))

    product = Product(
        dtype=a.dtype,
        batch=tuple(axis for axis in zip(left.shape[:batches], a_layout.strides, b_layout.strides) if axis[0] > 1),
        rows=walk(left, a_layout, batches, free),
        summed=walk(left, a_layout, batches + free, summed),
        columns=n,
        right_stride=panel or walk(right, b_layout, batches, summed)[0][1],
        offsets=(a_layout.offset, b_layout.offset),
        moving=a_offset.op != "const" or b_offset.op != "const",
        panel=panel,
        paired=paired,
    )
    offsets = (graph.in_memory(a_offset), graph.in_memory(b_offset)) if product.moving else ()
    shape = (*left.shape[: batches + free], *columns.sizes(columns.free))
    result = _dot(graph, (a, b, *offsets), shape, product)
    return graph.transpose(result, inverse((*range(batches), *rows.places, *columns.places)))


def _half_words(w: Walker, x: Node, given: DType, dtype: str) -> Any:
    """An operand as 16 bits to the element, if the machine can multiply it in pairs into totals of this type."""
    if x.op == "view" and x.size > x.args[0].size:
        return None
    if dtype == "f32" and given.name == "bfloat16" and "bfloat16" in w.machine.paired:
        return x
    if dtype == "i32" and given.name in ("int8", "uint8") and "int16" in w.machine.paired:
        return w.graph.convert(w.graph.convert(x, "i16"), "u16")
    return None


def _in_pairs(graph: Graph, x: Node, axis: int, dtype: str) -> Node:
    """Each two neighbours along an axis as one element of 32 bits."""
    count, strides = -(-x.shape[axis] // 2), ix.row_major(x.shape)
    if x.shape[axis] % 2:
        even = (*x.shape[:axis], 2 * count, *x.shape[axis + 1 :])
        x, strides = graph.node("pad", (x, graph.bits(0, x.dtype)), even, x.dtype, (0,) * len(even)), ix.row_major(even)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    steps = tuple(stride * (2 if n == axis else 1) for n, stride in enumerate(strides))
    low, high = (graph.convert(graph.view(x, shape, Layout(steps, n * strides[axis])), "u32") for n in range(2))
    words = graph.apply("or", low, graph.apply("shift_left", high, graph.const(16, "u32")))
    return graph.apply("bitcast", words, dtype=dtype)


def _accumulator(operands: Sequence[str], result: str) -> str:
    """The element type to multiply and add in."""
    floats = [dtype for dtype in (*operands, result) if dtype[0] == "f"]
    if floats:
        return max(floats)
    return result if result == "bool" or elements.BYTES[result] > 4 else "i32"


def sides_of(w: Walker, eqn: JaxprEqn, lhs: Parts, rhs: Parts) -> list[Side]:
    """The real operands of a `dot_general`, in the type to multiply and add in."""
    graph, aval = w.graph, eqn.outvars[0].aval
    result_type = "f32" if aval.kind == "f" and aval.storage.itemsize < 4 else elements.held_as(aval.storage)
    widened = [
        (x[0].args[0] if x[0].op == "view" else x[0], atom.aval.dtype) for x, atom in zip((lhs, rhs), eqn.invars)
    ]
    dtype = _accumulator([widen(w, *pair).dtype for pair in widened], result_type)

    (summed, batch), sides = eqn.params["dimension_numbers"], []
    place = len(batch[0])
    for n, ((x,), (source, given)) in enumerate(zip((lhs, rhs), widened)):
        # Convert beneath a view that repeats, so that sliding windows are not unfolded.
        if x.op == "view" and x.size >= source.size:
            x = graph.view(graph.convert(widen(w, source, given), dtype), x.shape, x.attr, x.args[1:])
        else:
            x = graph.convert(widen(w, x, given), dtype)
        if x.op == "view" and has_array_starts(x):
            x = graph.in_memory(x)
        free = [axis for axis in range(len(x.shape)) if axis not in summed[n] and axis not in batch[n]]
        sides.append(Side(x, batch[n], summed[n], free, range(place, place + len(free))))
        place += len(free)
    return sides


@rule("dot_general")
def _dot_general(w: Walker, eqn: JaxprEqn, lhs: Parts, rhs: Parts) -> Parts | None:
    graph, aval = w.graph, eqn.outvars[0].aval
    if len(lhs) == 2 or len(rhs) == 2 or aval.kind == "c":
        return None
    if not lhs[0].size:
        return w.zeros(aval)
    sides, order = sides_of(w, eqn, lhs, rhs), wanted_order(w, eqn)
    dtype = sides[0].node.dtype
    (m, n), k = (side.count(side.free) for side in sides), sides[0].count(sides[0].summed)
    if min(m, n) == 1 or k <= 3 or m * n * k <= _TINY or dtype == "bool":
        result = sum_of_products(graph, sides, shape_of(aval), order)
    else:
        last_axis = [axis for axis in order if aval.shape[axis] != 1][-1]
        halves = [_half_words(w, x[0], atom.aval.dtype, dtype) for x, atom in zip((lhs, rhs), eqn.invars)]
        if paired := all(halves) and len(sides[0].summed) == 1 and are_known(k) and k >= 16 and min(m, n) >= 8:
            sides = [side._replace(node=_in_pairs(graph, x, side.summed[0], dtype)) for side, x in zip(sides, halves)]
        rows, columns = min(sides, sides[::-1], key=lambda pair: _cost(graph, w.machine, pair[0], pair[1], last_axis))
        result = _tiled(graph, w.machine, rows, columns, paired)
    return (narrow(w, result, aval.dtype),)
