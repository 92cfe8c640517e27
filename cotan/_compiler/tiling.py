"""Runs kernels that share their outer rows tile by tile, so that what one writes is still in the cache for the next.

Nothing here depends on the number of threads, so neither do the results.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from cotan._compiler import elements, sizes
from cotan._compiler import index as ix
from cotan._compiler.graph import Block
from cotan._compiler.kernel import Kernel, Op, Write
from cotan._compiler.repacking import with_repacking
from cotan._compiler.schedule import MAX_TASKS, TASK_CYCLES, Machine, is_complete, needs_partials, schedule_kernel
from cotan._compiler.sizes import larger, smaller
from cotan._compiler.steps import Buffer, Call, Step, Tiles
from cotan._compiler.streaming import in_two_streams

_TILE_BYTES = 24 << 10
_LARGEST_TILE = 512 << 10
_MOST_CALLS = 48  # in one group, which keeps the time to form groups linear
_TERMS_PER_TASK = 2048  # in a sum over rows, which is added up in order within a task


def scheduled(kernel: Kernel, buffers: list[Buffer], machine: Machine, repeats: bool = False) -> Call:
    return Call(kernel, buffers, *schedule_kernel(kernel, machine, repeats))


def copy_step(source: Buffer, target: Buffer, machine: Machine) -> Call:
    size, dtype = source.size, source.dtype
    positions = [ix.constant(n) for n in range(size)] if size <= 16 else [ix.loop_position([size])]
    ops = tuple(Op("load", dtype, (), (0, position)) for position in positions)
    writes = tuple(Write(1, position, n) for n, position in enumerate(positions))
    return scheduled(
        Kernel((size,) * (size > 16), ops, writes, ((dtype, size),) * 2),
        [source, target],
        machine,
        target.block.repeats or source.block.repeats,
    )


def _fill(target: Buffer, combine: str, machine: Machine) -> Call:
    ops = (Op("const", target.dtype, (), elements.identity(combine, target.dtype)),)
    write = Write(0, ix.loop_position([target.size]), 0)
    kernel = Kernel((target.size,) * (target.size > 1), ops, (write,), ((target.dtype, target.size),))
    return scheduled(kernel, [target], machine)


def _combine(partials: Buffer, target: Buffer, combine: str, machine: Machine) -> Call:
    shape = (partials.size // target.size, target.size)
    extents = tuple(size for size in shape if size > 1)
    position = ix.loop_position(extents)
    write = Write(1, ix.restride(position, shape, (0, 1)), 0, combine)
    slots = ((target.dtype, partials.size), (target.dtype, target.size))
    kernel = Kernel(extents, (Op("load", target.dtype, (), (0, position)),), (write,), slots)
    call = scheduled(kernel, [partials, target], machine)
    if not sizes.are_known(partials.size):  # or else this could need partial results of its own, without end
        call.schedule = call.schedule._replace(row_axes=0)
    return call


def _alignment(call: Call, position: ix.Index, size: int) -> int:
    """Into how many equal parts a kernel's rows can be cut so that each accesses just the same part of a buffer."""
    parts, rest = 1, position
    for axis in call.schedule.order[: call.schedule.row_axes]:
        finer = parts * call.kernel.extents[axis]
        rest = ix.Index(tuple(t for t in rest.terms if t[0].kind != ix.AXIS or t[0].source != axis), rest.offset)
        stride = ix.axis_stride(position, axis)
        if stride * finer != size or not ix.is_within(rest, stride):
            break
        parts = finer
    return parts


class _Group:
    """Calls that can run tile by tile."""

    def __init__(self, call: Call) -> None:
        kernel, schedule = call.kernel, call.schedule
        self.calls, self.units, self.cycles = [call], schedule.rows(kernel), call.cycles
        self.reads, self.writes = set(call.reads), set(call.writes)
        self.alignment: dict[Buffer, int] = {}
        for slot, position in kernel.accesses():
            buffer = call.buffers[slot]
            self.alignment[buffer] = sizes.gcd(self.alignment.get(buffer, 0), _alignment(call, position, buffer.size))
        masks, rows = kernel.dependencies(), schedule.order[: schedule.row_axes]
        shared = [write for write in kernel.writes if rows and needs_partials(write, rows, masks)]
        self.partial = {call.buffers[write.slot]: write.combine or "" for write in shared}
        # A scatter's or a reduction's buffer is not simply overwritten.
        self.kept = {
            call.buffers[write.slot]
            for write in kernel.writes
            if write.combine and not is_complete(write, schedule, masks)
        }
        self.unfilled = {call.buffers[write.slot] for write in kernel.writes if write.reduces} & self.kept
        self.terms = max((math.prod(kernel.extents) // larger(buffer.size, 64) for buffer in self.partial), default=0)

    def tasks(self, other: "_Group | None" = None, units: int | None = None) -> int:
        groups = [self] if other is None else [self, other]
        cycles = sum(group.cycles for group in groups)
        points = max(math.prod(call.kernel.extents) for group in groups for call in group.calls)
        tasks = smaller(larger(1, sizes.scaled(cycles / TASK_CYCLES, points)), MAX_TASKS)
        if partial_bytes := sum(buffer.nbytes for group in groups for buffer in group.partial):
            affordable = larger(1, sizes.scaled(cycles, points) // partial_bytes)
            for_accuracy = smaller(max(group.terms for group in groups) // _TERMS_PER_TASK, _TERMS_PER_TASK)
            tasks = smaller(larger(smaller(tasks, 64), for_accuracy), larger(smaller(affordable, 2), affordable // 3))
        tasks = smaller(tasks, larger(1, units or self.units))
        return tasks if tasks >= 16 else 1 << tasks.bit_length() - 1

    def absorb(self, other: "_Group") -> bool:
        if len(self.calls) >= _MOST_CALLS:
            return False
        units = sizes.gcd(self.units, other.units)
        common = self.alignment.keys() & other.alignment.keys()
        # A buffer with partial results is whole only after the last task, however its rows are aligned.
        if not common.isdisjoint(self.partial | other.partial):
            return False
        for buffer in common & (self.writes | other.writes):
            units = sizes.gcd(units, self.alignment[buffer], other.alignment[buffer])
        touched = sum(buffer.nbytes for buffer, parts in (self.alignment | other.alignment).items() if parts > 1)
        if units == 1 or not common.isdisjoint(other.unfilled) or not _TILE_BYTES < touched <= units * _LARGEST_TILE:
            return False
        together, *apart = map(sizes.estimate, (self.tasks(other, units), self.tasks(), other.tasks()))
        if together < min(16, max(apart)):
            return False
        for buffer, parts in other.alignment.items():
            self.alignment[buffer] = sizes.gcd(self.alignment.get(buffer, 0), parts)
        self.calls, self.units, self.cycles = self.calls + other.calls, units, self.cycles + other.cycles
        self.reads, self.writes, self.partial = (
            self.reads | other.reads,
            self.writes | other.writes,
            self.partial | other.partial,
        )
        self.kept, self.unfilled, self.terms = (
            self.kept | other.kept,
            self.unfilled | other.unfilled,
            max(self.terms, other.terms),
        )
        return True

    def _tile(self, tasks: int) -> int:
        tile = sizes.parts(self.units, tasks)
        # Calls that read a buffer in different orders do not divide it, and there may be no other.
        divided = [buffer.nbytes for buffer, parts in self.alignment.items() if parts > 1]
        if len(self.calls) > 1 and divided:
            tile = larger(1, smaller(tile, _TILE_BYTES // sizes.parts(sum(divided), self.units)))
        for call in self.calls:
            # A kernel that matters gets whole vectors of rows.
            if call.schedule.vector == call.schedule.order[0] and 8 * call.cycles > self.cycles:
                multiple = call.schedule.lanes // sizes.gcd(
                    call.schedule.lanes, call.schedule.rows(call.kernel) // self.units
                )
                tile += -tile % multiple
        return tile

    def steps(self, block: Block, machine: Machine) -> list[Step]:
        tasks = self.tasks()
        tile = self._tile(tasks)
        tasks = smaller(tasks, sizes.parts(self.units, tile))
        whole = tasks == 1 and len(self.calls) == 1
        before: list[Step] = []
        for call in self.calls:
            rows, lanes, masks = call.schedule.rows(call.kernel), call.schedule.lanes, call.kernel.dependencies()
            ragged = (
                bool(rows % lanes or rows // self.units * tile % lanes)
                and call.schedule.vector == call.schedule.order[0]
            )
            call.schedule = call.schedule._replace(row_axes=0 if whole else call.schedule.row_axes, ragged=ragged)
            for write in call.kernel.writes:
                if write.reduces and not is_complete(write, call.schedule, masks):
                    before.append(_fill(call.buffers[write.slot], write.combine or "", machine))
        if whole:
            return [*tile_steps(before, block, machine), *self.calls]
        partials, after = {}, []
        for buffer, combine in self.partial.items() if tasks > 1 else ():
            partials[buffer] = Buffer(buffer.dtype, larger(tasks - 1, 1) * buffer.size, block)
            before.append(_fill(partials[buffer], combine, machine))
            after.append(_combine(partials[buffer], buffer, combine, machine))
        tiles = Tiles(self.calls, self.units, tile, tasks, partials)
        tiles.local = {x for x in self.writes - self.kept if self.alignment[x] % self.units == 0}
        return [*tile_steps(before, block, machine), tiles, *tile_steps(after, block, machine)]


def _rewritten(steps: Sequence[Step], block: Block, machine: Machine) -> Iterator[Step]:
    users = Counter(buffer for step in steps if isinstance(step, Call) for buffer in step.reads | step.writes)
    for step in steps:
        if isinstance(step, Call):
            *copies, call = with_repacking(step, block, machine)
            yield from (*copies, in_two_streams(call, lambda buffer: users[buffer] == 1))
        else:
            yield step


def tile_steps(steps: Sequence[Step], block: Block, machine: Machine) -> list[Step]:
    """The steps of one block, with each call moved up into the tiles of the latest step it depends on, if it fits."""
    placed: list[Step | _Group] = []
    last_read: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    for step in _rewritten(steps, block, machine):
        position = len(placed)
        if isinstance(step, Call) and not step.is_inline:
            group = _Group(step)
            earliest = max(
                [last_write.get(x, -1) for x in step.reads | step.writes] + [last_read.get(x, -1) for x in step.writes]
            )
            siblings = [last_read.get(x, -1) for x in step.reads if x.nbytes > _LARGEST_TILE // 4]
            for candidate in sorted({n for n in (earliest, *siblings) if n >= max(earliest, 0)}):
                if isinstance(host := placed[candidate], _Group) and host.absorb(group):
                    position = candidate
                    break
            else:
                placed.append(group)
        else:
            placed.append(step)
        last_read.update({x: max(position, last_read.get(x, -1)) for x in step.reads})
        last_write.update(dict.fromkeys(step.writes, position))
    return [part for item in placed for part in (item.steps(block, machine) if isinstance(item, _Group) else [item])]
