"""The rewrites that turn an awkward kernel into two that suit a GPU."""

import math

from cotan._backends.cuda.rewriting import Rewriter, joined
from cotan._backends.cuda.work import (
    ENOUGH_BLOCKS,
    LAUNCH_CYCLES,
    NEAR,
    PROCESSORS,
    THREADS,
    WARP,
    Work,
    combining,
    power_above,
    slots_of,
)
from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.graph import Block
from cotan._compiler.kernel import Kernel, Write
from cotan._compiler.steps import Buffer

_LONGEST_CHAIN = 2048  # terms that one thread adds one after another, so that rounding errors stay small
_TILE, _TRANSPOSED_BYTES = 32, 32 << 10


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
        if op.name != "load" or op.args or abs(ix.axis_stride(op.attr[1], last)) <= NEAR:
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
