"""From nodes to a kernel: each array is a function of a position, and views are arithmetic on that position."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from cotan._compiler import elements, sizes
from cotan._compiler import index as ix
from cotan._compiler.graph import IN_MEMORY, Layout, Node
from cotan._compiler.kernel import Kernel, Op, Routine, Write
from cotan._core.typing import Shape

INLINED_DATA = 64  # elements up to which a constant array's values may be written into the code


def domain_of(node: Node) -> Shape:
    """The shape that computing a node loops over."""
    if node.op == "reduce" and not is_short_reduction(node):
        return node.args[0].shape
    return node.args[1].shape if node.op == "update" else node.shape


class _Body:
    """The operations of one kernel, each made once."""

    def __init__(self, stored: Container[Node], buffer_of: Callable[[Node], Any]) -> None:
        self.stored, self.buffer_of = stored, buffer_of
        self.ops: list[Op] = []
        self.writes: list[Write] = []
        self.slots: dict[Any, int] = {}
        self.known: dict[tuple[Node, ix.Index, int | None], int] = {}
        self._numbers: dict[Op, int] = {}

    def op(self, name: str, dtype: str, args: tuple[int, ...] = (), attr: Any = None) -> int:
        op = Op(name, dtype, args, attr)
        number = self._numbers.get(op)
        if number is None:
            number = self._numbers[op] = len(self.ops)
            self.ops.append(op)
        return number

    def slot(self, node: Node) -> int:
        return self.slots.setdefault(self.buffer_of(node), len(self.slots))

    def element(self, node: Node, position: ix.Index, guard: int | None) -> int:
        """A node's element. Where `guard` is false the position may be out of range, and the result is not used."""
        if node.size == 1:
            position, guard = ix.ZERO, None
        key = (node, position, guard)
        value = self.known.get(key)
        if value is None:
            in_memory = node.op in IN_MEMORY or node in self.stored
            value = self.known[key] = (self._load if in_memory else self.compute)(node, position, guard)
        return value

    def _load(self, node: Node, position: ix.Index, guard: int | None) -> int:
        position = ix.without_assumptions(position)
        safe = ix.is_within(position, node.size) and all(atom.kind <= ix.VALUE for atom, _ in position.terms)
        if node.op == "data" and safe and ix.is_constant(position) and node.size <= INLINED_DATA:
            held = node.attr.reshape(-1).view(f"u{elements.BYTES[node.dtype]}")
            return self.op("const", node.dtype, (), int(held[position.offset]))
        return self.op("load", node.dtype, () if guard is None or safe else (guard,), (self.slot(node), position))

    def compute(self, node: Node, position: ix.Index, guard: int | None) -> int:
        op, args = node.op, node.args
        if op == "const":
            return self.op("const", node.dtype, (), node.attr)
        if op == "size":
            return self.op("index", node.dtype, (), ix.constant(node.attr))
        if op == "view":
            return self.element(args[0], self._through(node.attr, node.shape, args[1:], position, guard), guard)
        if op == "copy":
            return self.element(args[0], position, guard)
        if op == "iota":
            if ix.is_constant(position):
                return self.op("const", node.dtype, (), elements.to_bits(position.offset, node.dtype))
            return self.op("index", node.dtype, (), ix.without_assumptions(position))
        if op == "pad":
            return self._padded(node, position, guard)
        if op == "reduce":
            return self._unrolled(node, position, guard)
        return self.op(op, node.dtype, tuple([self.element(x, position, guard) for x in args]), node.attr)

    def _through(
        self, layout: Layout, shape: Shape, starts: Sequence[Node], position: ix.Index, guard: Any
    ) -> ix.Index:
        parts = [(ix.restride(position, shape, layout.strides, layout.offset), 1)]
        for start, (stride, limit) in zip(starts, layout.starts):
            value = self.element(start, position, guard)
            if (op := self.ops[value]).name == "const":
                parts.append((ix.constant(sizes.smaller(max(elements.from_bits(op.attr, op.dtype), 0), limit)), stride))
            else:
                inside = not start.shape and start.span[0] >= 0 and sizes.at_most(start.span[1], limit)
                clamped = self.op("convert", "i64", (value,)) if inside else self.op("clamp", "i64", (value,), limit)
                parts.append((ix.single(ix.Atom(ix.VALUE, clamped, 0, 0, limit)), stride))
        return ix.weighted_sum(parts) if starts else parts[0][0]

    def _padded(self, node: Node, position: ix.Index, guard: int | None) -> int:
        source, fill = node.args[0], self.element(node.args[1], ix.ZERO, None)
        # Neighbouring axes with no padding are walked as one.
        axes: list[tuple[int, int, int]] = []
        for total, size, low in zip(node.shape, source.shape, node.attr):
            if axes and total == size and axes[-1][0] == axes[-1][1]:
                total = size = size * axes.pop()[0]
            axes.append((total, size, low))
        coordinates, inside = [], None
        for coordinate, (_, size, low) in zip(ix.unravel(position, [axis[0] for axis in axes]), axes):
            coordinate = ix.Index(coordinate.terms, coordinate.offset - low)
            least, greatest = ix.bounds(coordinate)
            if sizes.at_most(greatest, -1) or sizes.at_most(size, least):
                return fill
            if not ix.is_within(coordinate, size):
                test = self.op("within", "bool", (), (ix.without_assumptions(coordinate), size))
                inside = test if inside is None else self.op("and", "bool", (inside, test))
                coordinate = ix.assume_within(coordinate, size)
            coordinates.append(coordinate)
        position = ix.weighted_sum(zip(coordinates, ix.row_major([axis[1] for axis in axes])))
        if inside is None:
            return self.element(source, position, guard)
        value = self.element(source, position, inside if guard is None else self.op("and", "bool", (guard, inside)))
        return self.op("select", node.dtype, (inside, value, fill))

    def _unrolled(self, node: Node, position: ix.Index, guard: int | None) -> int:
        (source,), (combine, axes) = node.args, node.attr
        strides = ix.row_major(source.shape)
        first = ix.restride(position, node.shape, [stride for n, stride in enumerate(strides) if n not in axes])
        offsets = [first.offset]
        for axis in axes:
            offsets = [offset + n * strides[axis] for offset in offsets for n in range(source.shape[axis])]
        total = self.element(source, ix.Index(first.terms, offsets[0]), guard)
        for offset in offsets[1:]:
            at = ix.Index(first.terms, offset)
            if combine == "add" and source.op == "mul" and source.dtype[0] == "f" and source not in self.stored:
                total = self.op("fma", node.dtype, (*(self.element(x, at, guard) for x in source.args), total))
            else:
                total = self.op(combine, node.dtype, (total, self.element(source, at, guard)))
        return total

    def write(self, node: Node, position: ix.Index, kept: bool) -> None:
        """Compute a stored node at one position of its domain. Later nodes of this kernel take the value as it is."""
        if node.op == "update":
            _, values, mask, *starts = node.args
            target = self._through(node.attr.layout, values.shape, starts, position, None)
            guard = None if mask.op == "const" and mask.attr else self.element(mask, position, None)
            value = self.element(values, position, None)
            self.writes.append(Write(self.slot(node), target, value, node.attr.combine, guard))
            return
        value = self.known[node, position, None] = self.compute(node, position, None)
        if kept:
            self.writes.append(Write(self.slot(node), position, value))

    def accumulate(self, node: Node, position: ix.Index) -> None:
        (source,), (combine, axes) = node.args, node.attr
        kept = iter(ix.row_major(node.shape))
        target = ix.restride(position, source.shape, [0 if n in axes else next(kept) for n in range(len(source.shape))])
        self.writes.append(Write(self.slot(node), target, self.element(source, position, None), combine, None, True))

    def finish(self, extents: Sequence[int]) -> tuple[Kernel, list[Any]]:
        slots = tuple((buffer.dtype, buffer.size) for buffer in self.slots)
        return Kernel(tuple(extents), tuple(self.ops), tuple(self.writes), slots), list(self.slots)


def lower_loops(
    roots: Sequence[tuple[Node, bool]], stored: Container[Node], buffer_of: Callable[[Node], Any], cuts: Iterable[int]
) -> tuple[Kernel, list[Any]]:
    """One loop nest for some nodes, each with whether to store it, and the buffers of its slots.

    The nest starts as one loop, split at the weights in `cuts`. It is split further wherever that saves a division.
    """
    size = math.prod(domain_of(roots[0][0]))
    weights = {1, size, *cuts}
    while True:
        ordered = sorted(weights, reverse=True)
        extents = [outer // inner for outer, inner in zip(ordered, ordered[1:])]
        if math.prod(extents) != size:
            raise sizes.NeedsConstant(f"no loop nest has the strides {ordered}")
        body, position = _Body(stored, buffer_of), ix.loop_position(extents)
        try:
            for node, kept in roots:
                if node.op == "reduce" and not is_short_reduction(node):
                    body.accumulate(node, position)
                else:
                    body.write(node, position, kept)
        except ix.FinerAxis as request:
            weights.add(request.args[0])
        else:
            return body.finish(extents)


def lower_unrolled(node: Node, stored: Container[Node], buffer_of: Callable[[Node], Any]) -> tuple[Kernel, list[Any]]:
    """A kernel with no loops, which computes each element of a small node by itself."""
    body = _Body(stored, buffer_of)
    for position in range(node.args[1].size if node.op == "update" else node.size):
        body.write(node, ix.constant(position), True)
    return body.finish(())


def lower_routine(name: str, inputs: Sequence[Node], result: Node) -> Routine:
    body = _Body((), lambda node: None)
    for number, node in enumerate(inputs):
        body.known[node, ix.ZERO, None] = body.op("argument", node.dtype, (), number)
    pending, needed = [result], {result}
    while pending:
        fresh = set(pending.pop().args) - needed
        needed |= fresh
        pending.extend(fresh)
    # In order of making, so that a long formula does not recurse deeply.
    for node in sorted(needed, key=lambda node: node.id):
        body.element(node, ix.ZERO, None)
    return Routine(name, [*body.ops, Op("bitcast", result.dtype, (body.element(result, ix.ZERO, None),))])


def is_short_reduction(node: Node) -> bool:
    """Whether a reduction is computed like an elementwise operation, as a few operations for each result."""
    return node.args[0].size // node.size <= 4
