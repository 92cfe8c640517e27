"""A reduction that only streams through one large array reads both halves of it at once.

A core fetches memory about half as fast again when it follows two distant streams rather than one.
"""

import math
from collections.abc import Callable

from cotan._compiler import index as ix
from cotan._compiler import sizes
from cotan._compiler.kernel import Kernel, Op, Write, cost_of, index_in
from cotan._compiler.schedule import is_complete
from cotan._compiler.steps import Buffer, Call

_LARGE = 512 << 10  # bytes
_CHEAP = 8  # cycles for each vector, beyond which memory is not the limit


def _halved(position: ix.Index, axis: int, extent: int, start: int) -> ix.Index:
    """An index for the `extent` points of an axis from `start` on."""
    terms = [(a._replace(high=extent - 1) if a[:2] == (ix.AXIS, axis) else a, factor) for a, factor in position.terms]
    return ix.Index(tuple(terms), position.offset + start * ix.axis_stride(position, axis))


def _both_halves(kernel: Kernel, axis: int) -> Kernel:
    """If the axis has an odd length, both halves have its middle point."""
    total, masks = kernel.extents[axis], kernel.dependencies()
    extent, ops = total - total // 2, list(kernel.ops)
    second: dict[int, int] = {}  # for each operation that moves along the axis, its twin in the second half
    for number, op in enumerate(kernel.ops):
        if masks[number] >> axis & 1:
            twin = op._replace(args=tuple(second.get(n, n) for n in op.args))
            if op.name == "load":
                ops[number], twin = (
                    op._replace(attr=(op.attr[0], _halved(op.attr[1], axis, extent, start)))
                    for start in (0, total // 2)
                )
            second[number] = len(ops)
            ops.append(twin)
    writes: list[Write] = []
    for write in kernel.writes:
        first, other = (_halved(write.position, axis, extent, start) for start in (0, total // 2))
        value = second.get(write.value, write.value)
        if first == other:
            ops.append(Op("add", ops[value].dtype, (write.value, value)))
            writes.append(write._replace(value=len(ops) - 1))
        else:
            writes += [write._replace(position=first), write._replace(position=other, value=value)]
    extents = (*kernel.extents[:axis], extent, *kernel.extents[axis + 1 :])
    return Kernel(extents, tuple(ops), tuple(writes), kernel.slots)


def _is_affine(position: ix.Index, axis: int, masks: list[int]) -> bool:
    return all(a.kind == ix.AXIS or (a.kind == ix.VALUE and not masks[a.source] >> axis & 1) for a, _ in position.terms)


def in_two_streams(call: Call, is_read_only_here: Callable[[Buffer], bool]) -> Call:
    """The call, rewritten if that is likely to pay."""
    kernel, schedule = call.kernel, call.schedule
    points = math.prod(kernel.extents)
    if not sizes.are_known(points) or points < _LARGE // 8 or not all(write.reduces for write in kernel.writes):
        return call
    large = [x for x in call.reads if x.size >= points]
    if len(large) != 1 or large[0].nbytes < _LARGE or not is_read_only_here(large[0]):
        return call
    axis, masks = schedule.order[0], kernel.dependencies()
    if kernel.extents[axis] < 64 or sum(cost_of(op.name, op.attr) for op in kernel.ops) > _CHEAP:
        return call
    if any(op.args if op.name == "load" else index_in(op) is not None for op in kernel.ops):
        return call
    if not all(_is_affine(position, axis, masks) for _, position in kernel.accesses()):
        return call
    for write in kernel.writes:
        if ix.axis_stride(write.position, axis):
            if not is_complete(write, schedule, masks):
                return call
        elif write.combine != "add" or kernel.extents[axis] % 2 or kernel.slots[write.slot][0][0] != "f":
            return call
    halves = Call(_both_halves(kernel, axis), call.buffers, schedule, call.cycles)
    halves.nodes = call.nodes
    return halves
