"""The GPU's rule for `dot_general`: a matrix product for cuBLASLt where that pays, and otherwise a sum of products."""

import math
from collections.abc import Sequence
from typing import Any

from cotan._backends.cuda.plan import Matmul, Matrices, Memory
from cotan._backends.cuda.schedule import VECTOR_BYTES
from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.graph import Graph, Layout, Node, inverse, strides_of
from cotan._compiler.translate.arithmetic import narrow
from cotan._compiler.translate.contraction import Side, sides_of, sum_of_products, wanted_order
from cotan._compiler.translate.walker import Parts, Walker
from cotan._core.jaxpr import JaxprEqn
from cotan.lax._precision import DotAlgorithmPreset, Precision

_SMALL = 1 << 15  # multiplications in all, up to which a product is better off inside another kernel
_SMALL_EACH = 16**3  # and in each matrix of a batch, up to which the library's tiles would be mostly empty
_HALVES = ("bfloat16", "float16")
_NAMES = {"f32": "float32", "f64": "float64", "i32": "int32"}
_WORTH_PADDING = 1 << 28  # multiplications
_UNPLACED = Memory("", 0, 0)  # until memory has been planned
_LARGEST = 2**31 - VECTOR_BYTES


def _allows_tf32(precision: Any) -> bool:
    if isinstance(precision, tuple) and isinstance(precision[0], Precision):
        return Precision.HIGHEST not in precision
    return precision in (None, DotAlgorithmPreset.DEFAULT, DotAlgorithmPreset.TF32_TF32_F32)


def _walk(x: Node, axes: Sequence[int]) -> int | None:
    """The one stride with which these axes can be walked, if there is one."""
    strides = ix.merge_axes([x.shape[axis] for axis in axes], [strides_of(x)[axis] for axis in axes])[1]
    return None if len(strides) > 1 else strides[0] if strides else 0


def _matrices(
    graph: Graph, x: Node, axes: Sequence[Sequence[int]], dtype: str, transposed: bool | None
) -> tuple[Node, Matrices]:
    """An operand as memory and the way to read it, given its batch, row and column axes. It is copied if need be."""
    _, rows, columns = (math.prod(x.shape[axis] for axis in group) for group in axes)
    batch, down, along = (_walk(x, group) for group in axes)
    source, start = (x.args[0], x.attr.offset) if x.op == "view" else (x, 0)
    if batch is not None and batch >= 0 and down and along and (x.op != "view" or len(x.args) == 1):
        lying = down == 1 and along >= rows
        leading, length = (along, rows) if lying else (down, columns)
        # Tensor cores want 16 bytes at a time, which is worth a copy if that gives it.
        whole = VECTOR_BYTES // elements.BYTES[x.dtype]
        aligned = math.gcd(start, batch, leading) % whole == 0 or (length % whole != 0 and transposed is None)
        if (lying or (along == 1 and down >= columns)) and transposed in (None, lying) and aligned:
            return graph.in_memory(source), Matrices(_UNPLACED, dtype, start, batch, leading, lying)
    if transposed is None:
        transposed = abs(strides_of(x)[axes[1][-1]]) == 1
    order = (*axes[0], *axes[2], *axes[1]) if transposed else (*axes[0], *axes[1], *axes[2])
    matrices = Matrices(_UNPLACED, dtype, 0, rows * columns, rows if transposed else columns, transposed)
    return graph.in_memory(graph.transpose(x, order)), matrices


def _padded(graph: Graph, side: Side, axis: int, multiple: int) -> Side:
    x = side.node
    shape = tuple(size + -size % multiple if n == axis else size for n, size in enumerate(x.shape))
    return side._replace(node=graph.node("pad", (x, graph.bits(0, x.dtype)), shape, x.dtype, (0,) * len(shape)))


def _for_tensor_cores(graph: Graph, rows: Side, columns: Side, always: bool) -> tuple[Side, Side]:
    """The operands with zeros added, so that each axis that lies along memory is a whole number of 16 bytes."""
    multiple = VECTOR_BYTES // elements.BYTES[rows.node.dtype]

    def is_wanted(side: Side, axes: Sequence[int], lies: bool = False) -> bool:
        lies = lies or any(strides_of(side.node)[axis] == 1 for axis in axes)
        return side.count(axes) % multiple != 0 and (always or (lies and side.node.shape[axes[-1]] > 8 * multiple))

    free = is_wanted(rows, rows.free), is_wanted(columns, columns.free, True)
    if is_wanted(rows, rows.summed) or is_wanted(columns, columns.summed):
        rows, columns = (_padded(graph, side, side.summed[-1], multiple) for side in (rows, columns))
    rows = _padded(graph, rows, rows.free[-1], multiple) if free[0] else rows
    return rows, _padded(graph, columns, columns.free[-1], multiple) if free[1] else columns


def _by_library(graph: Graph, rows: Side, columns: Side, given: str, result: str, compute: str) -> Node:
    order, integers = rows.summed_order(), given == "int8"
    left_axes = rows.batch, rows.free, [rows.summed[n] for n in order]
    right_axes = columns.batch, [columns.summed[n] for n in order], columns.free
    a, left = _matrices(graph, rows.node, left_axes, given, False if integers else None)
    b, right = _matrices(graph, columns.node, right_axes, given, True if integers else None)
    m, n = rows.count(rows.free), columns.count(columns.free)
    out = Matrices(_UNPLACED, result, 0, m * n, n, False)
    product = Matmul(out, left, right, rows.count(rows.batch), m, n, rows.count(rows.summed), compute)
    shape = (*rows.sizes(rows.batch), *rows.sizes(rows.free), *columns.sizes(columns.free))
    dtype = "u16" if result in _HALVES else next(key for key, name in _NAMES.items() if name == result)
    node = graph.node("dot", (a, b), shape, dtype, product)
    return graph.transpose(node, inverse((*range(len(rows.batch)), *rows.places, *columns.places)))


def dot_general(w: Walker, eqn: JaxprEqn, lhs: Parts, rhs: Parts) -> Parts | None:
    graph, aval = w.graph, eqn.outvars[0].aval
    if len(lhs) == 2 or len(rhs) == 2 or aval.kind == "c" or not lhs[0].size:
        return None
    sides, types = sides_of(w, eqn, lhs, rhs), [x.aval.dtype for x in eqn.invars]
    dtype = sides[0].node.dtype
    order, given = wanted_order(w, eqn), types[0].name if types[0] == types[1] else ""
    (m, n), k = (side.count(side.free) for side in sides), sides[0].count(sides[0].summed)
    is_small = min(m, n) == 1 or k <= 3 or aval.size * k <= _SMALL or m * n * k <= _SMALL_EACH
    is_int8 = given == "int8" and dtype == "i32"
    if is_small or max(m, n, k) > _LARGEST or not (dtype[0] == "f" or is_int8):
        return (narrow(w, sum_of_products(graph, sides, aval.shape, order), aval.dtype),)

    result = compute = _NAMES[dtype]
    if is_int8 or (given in _HALVES and dtype == "f32"):
        sides = [side._replace(node=x) for side, (x,) in zip(sides, (lhs, rhs))]
        result = given if given in _HALVES and aval.dtype.name == given else result
    else:
        given = result
        compute = "tf32" if dtype == "f32" and _allows_tf32(eqn.params["precision"]) else compute
    last_axis = [axis for axis in order if aval.shape[axis] > 1][-1]
    rows, columns = sides[::-1] if last_axis in sides[0].places else sides
    if is_int8 or (aval.size * k >= _WORTH_PADDING and (given in _HALVES or compute == "tf32")):
        rows, columns = _for_tensor_cores(graph, rows, columns, is_int8)
    node = _by_library(graph, rows, columns, given, result, compute)
    node = graph.view(node, aval.shape, Layout(ix.row_major(node.shape)))
    return (node if result in _HALVES else narrow(w, node, aval.dtype),)
