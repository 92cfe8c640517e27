"""Kernels as the GPU sees them: the roles of their axes, and their cost."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cotan._backends.cuda.rewriting import Rewriter, joined, part_of
from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.kernel import Kernel, Op, Write, cost_of, stride_along
from cotan._compiler.steps import Buffer, Step

# Schedules depend on these and not on the card, so that every card adds up a sum in the same order.
PROCESSORS = 132
ENOUGH_BLOCKS = 4 * PROCESSORS
LAUNCH_CYCLES = 4000  # what one more kernel costs, however small
WARP, THREADS = 32, 256
_COSTS = {"clamp": 16, "to_bfloat16": 1, "from_bfloat16": 0, "from_float16": 0}  # a clamp stands for its gather
NEAR = 4  # the largest stride at which a warp still uses much of each cache line


def power_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


class Nest(NamedTuple):
    """A kernel's axes by their roles. In each role, neighbouring threads differ along the last."""

    kept: tuple[int, ...]
    summed: tuple[int, ...]
    fastest: int | None  # the axis along which most of its memory runs
    reused: tuple[int, ...]  # kept axes along which, as in a product, it reads the same terms again
    cost: int  # of one point, in instructions
    cycles: float  # on one multiprocessor


def _summed_axes(kernel: Kernel, write: Write) -> tuple[int, ...]:
    return tuple(axis for axis in range(len(kernel.extents)) if not ix.axis_stride(write.position, axis))


def _cost(op: Op) -> int:
    return _COSTS[op.name] if op.name in _COSTS else cost_of(op.name, op.attr)


def _waste(kernel: Kernel, axis: int, masks: Sequence[int]) -> float:
    """Roughly the bytes that move for each point, if neighbouring threads differ along this axis."""
    total, points = 0.0, math.prod(kernel.extents)
    for slot, position in kernel.accesses():
        dtype, size = kernel.slots[slot]
        stride = stride_along(position, axis, masks)
        factor = 4 if stride is None else 8 if abs(stride) > NEAR else abs(stride) > 0
        total += factor * elements.BYTES[dtype] * (1 if 8 * size >= points else 0.25)
    return total


@functools.lru_cache(maxsize=1024)
def nest_of(kernel: Kernel) -> Nest:
    masks, axes = kernel.dependencies(), range(len(kernel.extents))
    summed = next((_summed_axes(kernel, write) for write in kernel.writes if write.reduces), ())
    fastest = axes[-1] if axes else None
    if summed and kernel.extents[-1] > NEAR:
        fastest = min((n for n in reversed(axes) if kernel.extents[n] > NEAR), key=lambda n: _waste(kernel, n, masks))
    order = sorted(axes, key=lambda axis: axis == fastest)
    kept = tuple(axis for axis in order if axis not in summed)

    terms = [mask for op, mask in zip(kernel.ops, masks) if op.name == "load" and any(mask >> n & 1 for n in summed)]
    reused: tuple[int, ...] = ()
    if len(summed) and all(any(not mask >> axis & 1 for axis in kept) for mask in terms):
        reused = tuple(axis for axis in kept if any(not mask >> axis & 1 for mask in terms))[-2:]
    points, cost = math.prod(kernel.extents), sum(map(_cost, kernel.ops)) + len(kernel.writes)
    moved = sum(min(size, points) * elements.BYTES[dtype] for dtype, size in kernel.slots)
    cycles = points * (cost + 2) / 64 + moved / 32
    return Nest(kept, tuple(axis for axis in order if axis in summed), fastest, reused, cost, cycles)


class Work(Step):
    """A kernel on its buffers. Its reductions are all over the same axes, and its other combining writes are atomic."""

    def __init__(self, kernel: Kernel, buffers: Sequence[Buffer]) -> None:
        self.kernel, self.buffers, self.nest = kernel, list(buffers), nest_of(kernel)
        self.reads = {buffers[op.attr[0]] for op in kernel.ops if op.name == "load"}
        self.reads |= {buffers[write.slot] for write in kernel.writes if write.combine and not write.reduces}
        self.writes = {buffers[write.slot] for write in kernel.writes}
        self.cycles = self.nest.cycles
        self.points = math.prod(kernel.extents)

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.kernel.extents[axis] for axis in axes)

    def touched(self) -> list[Buffer]:
        return [x for x in dict.fromkeys(self.buffers) if x in self.reads or x in self.writes]


def slots_of(buffers: Sequence[Buffer]) -> tuple[tuple[str, int], ...]:
    return tuple((buffer.dtype, buffer.size) for buffer in buffers)


def _over(size: int, ops: Sequence[Op], buffers: Sequence[Buffer]) -> Work:
    write = Write(0, ix.loop_position([size]), len(ops) - 1)
    return Work(Kernel((size,) * (size > 1), tuple(ops), (write,), slots_of(buffers)), buffers)


def copying(source: Buffer, target: Buffer) -> Work:
    return _over(target.size, [Op("load", target.dtype, (), (1, ix.loop_position([target.size])))], [target, source])


def filling(target: Buffer, bits: int) -> Work:
    return _over(target.size, [Op("const", target.dtype, (), bits)], [target])


def counting(counter: Buffer) -> Work:
    ops = [Op("load", "i64", (), (0, ix.ZERO)), Op("const", "i64", (), 1), Op("add", "i64", (0, 1))]
    return _over(1, ops, [counter])


def combining(partials: Buffer, target: Buffer, combine: str) -> Work:
    """Reduce the rows of `partials`, each of which is like `target`."""
    new = Rewriter((partials.size // target.size, target.size))
    value = new.op("load", target.dtype, (), (1, joined(new.axes[0], new.axes[1], target.size)))
    new.writes.append(Write(0, new.axes[1], value, combine, None, True))
    return Work(new.finish(slots_of([target, partials])), [target, partials])


def by_reduction(kernel: Kernel, buffers: Sequence[Buffer]) -> list[Work]:
    """One piece of work for each set of axes that a kernel reduces over."""
    kinds: dict[tuple[int, ...], list[Write]] = {}
    for write in kernel.writes:
        if write.reduces:
            kinds.setdefault(_summed_axes(kernel, write), []).append(write)
    if len(kinds) < 2:
        return [Work(kernel, buffers)]
    first, *others = (kinds[axes] for axes in sorted(kinds, reverse=True))
    main = Work(part_of(kernel, [write for write in kernel.writes if not write.reduces] + first), buffers)
    rest = [Work(part_of(kernel, writes), buffers) for writes in others]
    return [*rest, main] if any(work.reads & main.writes for work in rest) else [main, *rest]
