"""Kernels made from other kernels, by putting expressions in place of their axes. Unrolling and tiling are this."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cotan._compiler import index as ix
from cotan._compiler.kernel import Kernel, Op, Write, index_dependencies, index_in


def needed_ops(kernel: Kernel, writes: Sequence[Write]) -> list[int]:
    """The numbers of the operations that some writes depend on, in order."""

    def values_in(position: ix.Index | None) -> list[int]:
        return [] if position is None else [atom.source for atom in ix.leaves(position) if atom.kind == ix.VALUE]

    needed = {n for write in writes for n in (write.value, write.guard, *values_in(write.position)) if n is not None}
    for number in reversed(range(len(kernel.ops))):
        if number in needed:
            needed.update(kernel.ops[number].args, values_in(index_in(kernel.ops[number])))
    return sorted(needed)


class Rewriter:
    """Builds a kernel with these extents. `axes` has an index for each; those of extent 1 get no loop."""

    def __init__(self, extents: Sequence[int]) -> None:
        self.extents: list[int] = []
        self.axes: list[ix.Index] = []
        for extent in extents:
            self.axes.append(ix.single(ix.Atom(ix.AXIS, len(self.extents), 1, 0, extent - 1)))
            self.extents += [extent] * (extent > 1)
        self.ops: dict[Op, int] = {}
        self.writes: list[Write] = []

    def op(self, name: str, dtype: str, args: tuple[int, ...] = (), attr: Any = None) -> int:
        return self.ops.setdefault(Op(name, dtype, args, attr), len(self.ops))

    def within(self, position: ix.Index, size: int) -> int | None:
        """The test that an index is in `range(size)`, or None if it always is."""
        low, high = ix.bounds(position)
        if low >= 0 and high < size:
            return None
        # Neighbours that can only pass or fail together get one test, and so can be loaded together.
        step = math.gcd(size, *(factor for _, factor in position.terms))
        return self.op("within", "bool", (), (position._replace(offset=position.offset // step * step), size))

    def both(self, *tests: int | None) -> int | None:
        found = None
        for test in dict.fromkeys(tests):
            if test is not None:
                found = test if found is None else self.op("and", "bool", (found, test))
        return found

    def add(
        self,
        kernel: Kernel,
        axes: Sequence[ix.Index],
        writes: Sequence[Write] | None = None,
        redirected: Mapping[int, tuple[int, ix.Index]] | None = None,
    ) -> None:
        """Add a kernel's writes at the point `axes`, if that is one of its points.

        `redirected` gives some of its loads, by number, another slot and an index over the new axes.
        """
        writes = kernel.writes if writes is None else writes
        masks, new = kernel.dependencies(), dict[int, int]()
        exists = [self.within(position, extent) for position, extent in zip(axes, kernel.extents, strict=True)]
        tests: dict[int, int | None] = {}  # for each `within`, what it has become

        def moved(position: ix.Index) -> ix.Index:
            return ix.weighted_sum([(moved_atom(atom), factor) for atom, factor in position.terms], position.offset)

        def moved_atom(atom: ix.Atom) -> ix.Index:
            if atom.kind == ix.AXIS:
                return axes[atom.source]
            return ix.single(atom._replace(source=new[atom.source] if atom.kind == ix.VALUE else moved(atom.source)))

        def guard(own: int | None, mask: int) -> int | None:
            return self.both(
                *(test for axis, test in enumerate(exists) if mask >> axis & 1),
                None if own is None else tests.get(own, new[own]),
            )

        for number in needed_ops(kernel, writes):
            name, dtype, args, attr = kernel.ops[number]
            if name == "load":
                test = guard(args[0] if args else None, index_dependencies(attr[1], masks))
                place = (redirected or {}).get(number) or (attr[0], moved(attr[1]))
                new[number] = self.op(name, dtype, () if test is None else (test,), place)
            elif name == "within":
                test = tests[number] = self.within(moved(attr[0]), attr[1])
                new[number] = self.op("const", dtype, (), 1) if test is None else test
            else:
                new[number] = self.op(
                    name, dtype, tuple([new[n] for n in args]), moved(attr) if name == "index" else attr
                )
        for write in writes:
            position, test = moved(write.position), guard(write.guard, -1)
            self.writes.append(write._replace(position=position, value=new[write.value], guard=test))

    def finish(self, slots: Sequence[tuple[str, int]]) -> Kernel:
        return Kernel(tuple(self.extents), tuple(self.ops), tuple(self.writes), tuple(slots))


def part_of(kernel: Kernel, writes: Sequence[Write]) -> Kernel:
    """A kernel that does only some of another's writes."""
    new = Rewriter(kernel.extents)
    new.add(kernel, new.axes, writes)
    return new.finish(kernel.slots)


def with_plain_updates(kernel: Kernel) -> Kernel:
    """Updates that never meet one another, as loads and plain writes."""
    ops, writes = list(kernel.ops), []
    for write in kernel.writes:
        if write.combine is not None and not write.reduces:
            dtype, guard = ops[write.value].dtype, () if write.guard is None else (write.guard,)
            ops += [Op("load", dtype, guard, write[:2]), Op(write.combine, dtype, (len(ops), write.value))]
            write = write._replace(value=len(ops) - 1, combine=None)
        writes.append(write)
    return kernel._replace(ops=tuple(ops), writes=tuple(writes))


def unrolled(kernel: Kernel, axis: int, factor: int) -> Kernel:
    """Each point does the work of `factor` neighbours along an axis. The axes keep their numbers."""
    if factor == 1:
        return kernel
    extents = [-(-extent // factor) if n == axis else extent for n, extent in enumerate(kernel.extents)]
    new = Rewriter(())
    new.extents = extents
    axes = [ix.single(ix.Atom(ix.AXIS, n, 1, 0, extent - 1)) for n, extent in enumerate(extents)]
    for lane in range(factor):
        new.add(kernel, [ix.weighted_sum([(x, factor)], lane) if n == axis else x for n, x in enumerate(axes)])
    return new.finish(kernel.slots)


def joined(outer: ix.Index, inner: ix.Index, size: int) -> ix.Index:
    """An axis from the two that it was cut into, of which `inner` has this size."""
    return ix.weighted_sum([(outer, size), (inner, 1)])
