"""Kernels as the GPU sees them, and the rewrites that turn an awkward one into two that suit it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from cotan._backends.cuda.rewriting import Rewriter, joined, part_of
from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.graph import Block
from cotan._compiler.kernel import Kernel, Op, Write, cost_of, stride_along
from cotan._compiler.steps import Buffer, Step

# Schedules depend on these and not on the card, so that every card adds up a sum in the same order.
PROCESSORS = 132
ENOUGH_BLOCKS = 4 * PROCESSORS
LAUNCH_CYCLES = 4000  # what one more kernel costs, however small
WARP, THREADS = 32, 256
_COSTS = {"clamp": 16, "to_bfloat16": 1, "from_bfloat16": 0, "from_float16": 0}  # a clamp stands for its gather
_NEAR = 4  # the largest stride at which a warp still uses much of each cache line
_LONGEST_CHAIN = 2048  # terms that one thread adds one after another, so that rounding errors stay small
_TILE, _TRANSPOSED_BYTES = 32, 32 << 10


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
        factor = 4 if stride is None else 8 if abs(stride) > _NEAR else abs(stride) > 0
        total += factor * elements.BYTES[dtype] * (1 if 8 * size >= points else 0.25)
    return total


@functools.lru_cache(maxsize=1024)
def nest_of(kernel: Kernel) -> Nest:
    masks, axes = kernel.dependencies(), range(len(kernel.extents))
    summed = next((_summed_axes(kernel, write) for write in kernel.writes if write.reduces), ())
    fastest = axes[-1] if axes else None
    if summed and kernel.extents[-1] > _NEAR:
        fastest = min((n for n in reversed(axes) if kernel.extents[n] > _NEAR), key=lambda n: _waste(kernel, n, masks))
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


def in_two_rounds(work: Work, block: Block) -> list[Work] | None:
    """A reduction with too few results to fill the GPU, as one that gives partial results and others that end it."""
    kernel, nest = work.kernel, work.nest
    results, terms = work.count(nest.kept), work.count(nest.summed)
    along_rows = nest.fastest in nest.summed
    blocks, team = (results, 4 * THREADS) if along_rows else (-(-results // (4 * WARP)), THREADS // WARP)
    most_blocks = results if along_rows else -(-results // WARP)
    crowded = most_blocks < PROCESSORS * (1 if along_rows else 4) and work.cycles > 2 * LAUNCH_CYCLES * most_blocks
    wanted = min(2 * ENOUGH_BLOCKS // blocks, terms // (4 * team)) if crowded else 1
    wanted = max(wanted, terms // (team * _LONGEST_CHAIN))
    if wanted < 2:
        return None

    # The outer summed axes become kept ones. The last of them is cut in two, if all of it would be too many.
    lengths: dict[int, int] = {}
    for axis in nest.summed:
        extent = kernel.extents[axis]
        length = -(-extent // wanted)
        lengths[axis] = min(extent, length + -length % (team if axis == nest.fastest else 1))
        wanted //= -(-extent // lengths[axis])
        if wanted < 2:
            break
    counts = {axis: -(-kernel.extents[axis] // length) for axis, length in lengths.items()}
    if (parts := math.prod(counts.values())) == 1:
        return None
    new = Rewriter([*counts.values(), *(lengths.get(n, extent) for n, extent in enumerate(kernel.extents))])
    outer, inner = dict(zip(counts, new.axes)), new.axes[len(counts) :]
    new.add(kernel, [joined(outer[n], x, lengths[n]) if n in outer else x for n, x in enumerate(inner)])
    part, buffers, after = ix.weighted_sum(zip(outer.values(), ix.row_major([*counts.values()]))), work.buffers[:], []
    for number, write in enumerate(new.writes):
        if write.reduces:
            target = buffers[write.slot]
            buffers[write.slot] = Buffer(target.dtype, parts * target.size, block)
            new.writes[number] = write._replace(position=joined(part, write.position, target.size))
            after.append(combining(buffers[write.slot], target, write.combine or ""))
    return [Work(new.finish(slots_of(buffers)), buffers), *after]


def _transposed_loads(kernel: Kernel) -> tuple[int, list[int]]:
    """An axis other than the last along which some loads run, and the numbers of those loads."""
    last, found = len(kernel.extents) - 1, dict[int, list[int]]()
    for number, op in enumerate(kernel.ops):
        if op.name != "load" or op.args or abs(ix.axis_stride(op.attr[1], last)) <= _NEAR:
            continue
        if all(atom.kind == ix.AXIS for atom, _ in op.attr[1].terms):
            near = [atom.source for atom, factor in op.attr[1].terms if abs(factor) <= 2 and atom.high >= 7]
            if near:
                found.setdefault(near[-1], []).append(number)
    return max(found.items(), key=lambda item: len(item[1]), default=(0, []))


def through_tiles(work: Work, block: Block) -> list[Work] | None:
    """A transposition as two kernels, of which the first reads along rows into a tile and the second along its columns.

    Run as one launch, they keep the tiles in shared memory, and both read and write whole cache lines.
    """
    kernel, last = work.kernel, len(work.kernel.extents) - 1
    if last < 1 or work.nest.summed or work.cycles < LAUNCH_CYCLES or kernel.extents[last] < 8:
        return None
    across, loads = _transposed_loads(kernel)
    if not loads or any(work.buffers[kernel.ops[n].attr[0]] in work.writes for n in loads):
        return None
    size = max(elements.BYTES[kernel.ops[n].dtype] for n in loads)
    side = _TILE * (2 if size < 4 else 1)
    high, wide = (min(side, power_above(kernel.extents[axis])) for axis in (across, last))
    pitch = high + max(4 // size, 1)  # so that a column is spread over the banks
    loads = loads[: _TRANSPOSED_BYTES // (wide * pitch * size)]
    lengths = {across: high, last: wide}
    counts = [-(-extent // lengths.get(axis, 1)) for axis, extent in enumerate(kernel.extents)]
    tiles = [Buffer(kernel.ops[n].dtype, math.prod(counts) * wide * pitch, block) for n in loads]
    buffers, first = [*work.buffers, *tiles], len(work.buffers)

    def point(new: Rewriter, row: ix.Index, column: ix.Index) -> tuple[list[ix.Index], ix.Index]:
        """A point of the kernel, and its place in the tiles."""
        outer, inner = new.axes[:-2], {across: row, last: column}
        tile = ix.weighted_sum(zip(outer, ix.row_major(counts)))
        axes = [joined(x, inner[n], lengths[n]) if n in inner else x for n, x in enumerate(outer)]
        return axes, joined(tile, joined(column, row, pitch), wide * pitch)

    reading, using = Rewriter([*counts, wide, high]), Rewriter([*counts, high, wide])
    axes, place = point(reading, reading.axes[-1], reading.axes[-2])
    reading.add(kernel, axes, [Write(first + n, ix.ZERO, load) for n, load in enumerate(loads)])
    reading.writes = [write._replace(position=place, guard=None) for write in reading.writes]
    axes, place = point(using, using.axes[-2], using.axes[-1])
    using.add(kernel, axes, None, {load: (first + n, place) for n, load in enumerate(loads)})
    return [Work(new.finish(slots_of(buffers)), buffers) for new in (reading, using)]
