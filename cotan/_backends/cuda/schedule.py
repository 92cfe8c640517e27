"""How the threads of a block share a kernel's points."""

import math
from typing import NamedTuple

from cotan._backends.cuda.rewriting import unrolled
from cotan._backends.cuda.work import ENOUGH_BLOCKS, PROCESSORS, THREADS, WARP, Work, power_above, power_below
from cotan._compiler import elements
from cotan._compiler.kernel import Kernel, stride_along

VECTOR_BYTES = 16
_LONGEST_BODY = 960  # instructions, after unrolling
_MOST_LOADS = 192  # bytes that a thread holds at once, which must fit in its registers
_REGISTER_TILE = 4


class Schedule(NamedTuple):
    """A tile has `chunk` of the kernel's kept points or, if it `sweeps`, of its summed points. 0 means all of them.

    `team` threads share the terms of each sum. They are neighbours, unless `across`: then neighbours have neighbouring
    sums. A thread works on `batch` points at a time, so that their loads overlap.
    """

    kernel: Kernel
    kept: tuple[int, ...]
    summed: tuple[int, ...]
    chunk: int
    team: int
    across: bool
    batch: int
    sweeps: bool = False

    def count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.kernel.extents[axis] for axis in axes)

    @property
    def is_light(self) -> bool:
        """Whether a thread should manage with 64 registers."""
        kernel = self.kernel
        totals = {write[:2]: elements.BYTES[kernel.slots[write.slot][0]] for write in kernel.writes if write.reduces}
        held = _loads(kernel) * min(self.batch, math.prod(kernel.extents)) + sum(totals.values())
        return held <= _MOST_LOADS * 2 // 3 and not any(op.name == "routine" and op.dtype == "f64" for op in kernel.ops)


def _loads(kernel: Kernel) -> int:
    return sum(max(elements.BYTES[op.dtype], 2) for op in kernel.ops if op.name == "load") or 1


def _vector_width(work: Work) -> int:
    """How many neighbours along the fastest axis make one access of the widest kind."""
    kernel, axis = work.kernel, work.nest.fastest
    if axis is None or any(write.combine and not write.reduces for write in kernel.writes):
        return 1
    masks = kernel.dependencies()
    streams = [access for access in kernel.accesses() if 8 * kernel.slots[access[0]][1] >= work.points]
    strides = [
        (stride_along(position, axis, masks), kernel.slots[slot][0]) for slot, position in streams or kernel.accesses()
    ]
    widths = [abs(stride) * elements.BYTES[dtype] for stride, dtype in strides if stride in (-2, -1, 1, 2)]
    most = min(_LONGEST_BODY // work.nest.cost, _MOST_LOADS // _loads(kernel))
    return math.gcd(power_below(min(VECTOR_BYTES // max(widths, default=VECTOR_BYTES), most)), kernel.extents[axis])


def _widened(work: Work, width: int, threads: int) -> Kernel:
    """The kernel with vectors of this width, and with tiles of results in registers if `threads` stay busy."""
    nest, kernel, results = work.nest, work.kernel, work.count(work.nest.kept)
    if nest.fastest is not None:
        kernel = unrolled(kernel, nest.fastest, width)
        results //= width if nest.fastest in nest.kept else 1
    for axis in nest.reused:
        room = min(results // threads, _LONGEST_BODY // (len(kernel.ops) + nest.cost), 16 // len(kernel.writes) * width)
        if axis != nest.fastest or width == 1:
            factor = power_below(min(_REGISTER_TILE, kernel.extents[axis] // 2, room, _MOST_LOADS // _loads(kernel)))
            if any(write.guard is not None for write in work.kernel.writes):
                factor = math.gcd(factor, kernel.extents[axis])  # a guard is for terms or for results, but not both
            kernel, results = unrolled(kernel, axis, factor), results // factor
    return kernel


def _batch(work: Work, kernel: Kernel) -> int:
    cost = work.nest.cost * len(kernel.writes) // len(work.kernel.writes)
    return power_below(min(4, _LONGEST_BODY // 2 // cost, _MOST_LOADS // 2 // _loads(kernel)))


def _is_across(work: Work) -> bool:
    return work.nest.fastest not in work.nest.summed


def _team(sums: int, terms: int, threads: int, across: bool) -> int:
    """The threads for each of a block's sums. A warp or less needs no shared memory, so more must be idle otherwise."""
    spare = max(threads // power_above(sums), 1)
    wanted = spare if across else max(spare, min(WARP, power_above(terms) // 4), 8 * (terms > 4))
    return min(wanted, power_above(terms), threads)


def alone(work: Work) -> tuple[Schedule, int, int]:
    """The schedule of a kernel that has a launch to itself, its number of tiles, and the threads for each."""
    nest, across = work.nest, _is_across(work)
    kernel = _widened(work, min(_vector_width(work), power_below(work.points // THREADS)), PROCESSORS * THREADS)
    schedule = Schedule(kernel, nest.kept, nest.summed, 0, 1, across, _batch(work, kernel))
    sums, terms = schedule.count(nest.kept), schedule.count(nest.summed)
    threads = THREADS if work.points > 1 else 1
    if not nest.summed:
        batch = min(schedule.batch, power_below(sums // (ENOUGH_BLOCKS * threads)))
        schedule = schedule._replace(chunk=threads * batch, batch=batch)
    else:
        if across:
            spread = min(power_above(ENOUGH_BLOCKS * THREADS // sums), power_below(terms // 4))
            team = min(spread, threads // min(WARP if sums >= WARP * PROCESSORS else WARP // 4, power_above(sums)))
        else:
            threads *= 2 if sums < ENOUGH_BLOCKS and terms >= 16 * THREADS else 1
            team = _team(power_below(min(sums // ENOUGH_BLOCKS, 4 * threads // terms)), terms, threads, False)
        schedule = schedule._replace(chunk=threads // team, team=team)
    return schedule, -(-sums // schedule.chunk), threads


def in_rows(work: Work, tile: int, rows: int, threads: int, sweeps: bool = False) -> Schedule:
    """The schedule by which a block does `tile` of the `rows` rows of a kernel."""
    nest, across = work.nest, _is_across(work)
    role = nest.summed if sweeps else nest.kept
    width = min(_vector_width(work), power_above(-(-work.points // rows * tile // threads)))
    if nest.fastest in role:
        width = math.gcd(width, work.count(role) // rows * tile)
    kernel = _widened(work, width, threads * rows // tile)
    schedule = Schedule(kernel, nest.kept, nest.summed, 0, 1, across, _batch(work, kernel), sweeps)
    chunk = schedule.count(role) * tile // rows
    sums, terms = (schedule.count(nest.kept), chunk) if sweeps else (chunk, schedule.count(nest.summed))
    batch = chunk if threads == 1 else schedule.batch  # so that one thread's arrays can live in its registers
    return schedule._replace(chunk=chunk * (tile < rows), team=_team(sums, terms, threads, across), batch=batch)
