"""How a kernel's loops are ordered and vectorised, for a given size of machine."""

import functools
import math
from typing import NamedTuple

from cotan._compiler import elements, sizes
from cotan._compiler import index as ix
from cotan._compiler.kernel import Kernel, Op, Write, cost_of, index_dependencies, stride_along

SHUFFLED = 8  # the largest stride that is read or written with whole vectors and shuffles
TASK_CYCLES = 6000  # the least work that is worth handing to another thread
MAX_TASKS = 256
_ENOUGH_ROWS = 256
_MOST_LANES = 64
LONGEST_CHAIN = 2048  # terms added one after another in a register, so that rounding errors stay small


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int  # only for dividing work whose result does not depend on the division
    paired: tuple[str, ...] = ()  # the 16-bit types that products can take two terms of at a time


class Schedule(NamedTuple):
    """The loops from the outermost in, and the axis whose loop takes `lanes` points at a time.

    The first `row_axes` loops are run as one, over a range of rows that the caller gives.
    """

    order: tuple[int, ...] = ()
    vector: int | None = None
    lanes: int = 1
    row_axes: int = 0
    ragged: bool = True  # whether a range of rows may end in part of a vector

    def rows(self, kernel: Kernel) -> int:
        return math.prod(kernel.extents[axis] for axis in self.order[: self.row_axes])


def register_depth(write: Write, order: tuple[int, ...], row_axes: int, masks: list[int]) -> int:
    """How many loops enclose the access to memory. Within the others, a combining write stays in registers."""
    if write.combine is None or write.guard is not None:
        return len(order)
    moving = index_dependencies(write.position, masks)
    depth = max((n + 1 for n, axis in enumerate(order) if moving >> axis & 1), default=0)
    return depth and max(depth, row_axes)


def is_complete(write: Write, schedule: Schedule, masks: list[int]) -> bool:
    """Whether a reduction writes each result once, so that its memory needs no first value."""
    depth = register_depth(write, schedule.order, schedule.row_axes, masks)
    if not write.reduces or depth < schedule.row_axes or any(atom.kind != ix.AXIS for atom, _ in write.position.terms):
        return False
    return all(ix.axis_stride(write.position, axis) for axis in schedule.order[:depth])


def is_transposed(write: Write, schedule: Schedule, masks: list[int]) -> bool:
    """Whether a write goes through square tiles, because its adjacent elements come from different vectors."""
    if schedule.vector in (None, schedule.order[-1]) or write.combine or write.guard is not None:
        return False
    across = stride_along(write.position, schedule.vector, masks)
    return across is not None and abs(across) > 4 and stride_along(write.position, schedule.order[-1], masks) == 1


def can_repack(kernel: Kernel, load: Op) -> bool:
    """Whether a load repeats so often that copying its elements into another layout first would cost little."""
    slot, position = load.attr
    if load.args or any(atom.kind != ix.AXIS for atom, _ in position.terms):
        return False
    distinct, total = math.prod(atom.high + 1 for atom, _ in position.terms), math.prod(kernel.extents)
    return total >= max(16 * distinct, 4096) and distinct <= 2 * kernel.slots[slot][1]


def _natural_lanes(kernel: Kernel, machine: Machine) -> int:
    ops = [inner for op in kernel.ops for inner in (op.attr.ops if op.name == "routine" else (op,))]
    widths = {elements.BYTES[op.dtype] for op in ops if op.name not in ("clamp", "const")}
    size = min((n for n in widths if n >= 4), default=max(widths, default=4))
    return min(machine.vector_bytes // size, 32)


def _cycles(kernel: Kernel, schedule: Schedule, masks: list[int]) -> float:
    """A rough cost, or infinity for a schedule that would be wrong."""
    order, vector, lanes = schedule.order, schedule.vector, schedule.lanes
    trips = [1.0]
    for axis in order:
        extent = sizes.estimate(kernel.extents[axis])
        trips.append(trips[-1] * (-(-extent // lanes) if axis == vector else extent))

    @functools.cache
    def runs(mask: int) -> float:
        return trips[max((n + 1 for n, axis in enumerate(order) if mask >> axis & 1), default=0)]

    def access(slot: int, position: ix.Index) -> float:
        stride = 0 if vector is None else stride_along(position, vector, masks)
        if stride is None or abs(stride) > SHUFFLED or stride < -1:
            return 3.5 * lanes
        dtype, size = kernel.slots[slot]
        jumps = abs(ix.axis_stride(position, order[-1])) * elements.BYTES[dtype] > 256 and size > 1 << 16
        return max(1.0, 1.5 * abs(stride) - 0.5) + (2 if jumps and kernel.extents[order[-1]] > 8 else 0)

    total = sum(trips) / 2
    for op, mask in zip(kernel.ops, masks):
        cost = access(*op.attr) if op.name == "load" else cost_of(op.name, op.attr)
        total += runs(mask) * (min(cost, 1.5) if op.name == "load" and can_repack(kernel, op) else cost) / 2
    for write in kernel.writes:
        depth = register_depth(write, order, 0, masks)
        stride = 1 if vector is None else stride_along(write.position, vector, masks)
        if stride is None or (stride == 0 and write.combine is None):
            return math.inf
        if is_transposed(write, schedule, masks):
            total += 4 * trips[-1]
            continue
        memory = 7 if stride == 0 else access(write.slot, write.position) * (2 if write.combine else 1)
        total += trips[depth] * memory + (trips[-1] if depth < len(order) else 0)
        vertical = vector is not None and vector in order[:depth] and kernel.slots[write.slot][0][0] == "f"
        if vertical and trips[-1] > LONGEST_CHAIN * trips[depth]:
            return math.inf
        if write.reduces and depth and not ix.axis_stride(write.position, order[0]) and kernel.extents[order[0]] < 32:
            total *= 1.5  # so few rows cannot be shared among threads
    return total


def _orders(kernel: Kernel, vector: int) -> list[tuple[int, ...]]:
    natural = tuple(range(len(kernel.extents)))
    others = tuple(axis for axis in natural if axis != vector)
    orders = [natural, (*others, vector)]
    if any(atom.kind != ix.AXIS for write in kernel.writes for atom, _ in write.position.terms):
        return orders  # the other loops of a scatter keep their order, since a later write wins
    for write in kernel.writes[:2]:
        if write.combine is not None:
            summed = [axis for axis in others if not ix.axis_stride(write.position, axis)]
            kept = [axis for axis in others if axis not in summed]
            orders += [(*kept, vector, *summed), (*kept, *summed, vector)]
    return list(dict.fromkeys(orders))


def separates(position: ix.Index, axes: tuple[int, ...]) -> bool:
    """Whether different points of these axes never give one position."""
    for axis in axes:
        stride = abs(ix.axis_stride(position, axis))
        position = ix.Index(tuple(t for t in position.terms if t[0].kind != ix.AXIS or t[0].source != axis), 0)
        low, high = ix.bounds(position)
        if not sizes.at_most(high - low + 1, stride):
            return False
    return True


def needs_partials(write: Write, axes: tuple[int, ...], masks: list[int]) -> bool:
    """Whether two rows, which are the points of these axes, might write to one element."""
    if write.reduces:
        affine = all(atom.kind == ix.AXIS for atom, _ in write.position.terms)
        return not affine or not all(ix.axis_stride(write.position, axis) for axis in axes)
    fixed = all(
        atom.kind == ix.AXIS or not index_dependencies(ix.single(atom), masks) for atom, _ in write.position.terms
    )
    distinct = fixed and all(ix.axis_stride(write.position, axis) for axis in axes)
    return not distinct and not separates(write.position, axes)


def _row_axes(kernel: Kernel, order: tuple[int, ...], vector: int | None, masks: list[int]) -> int:
    count, rows, size = 0, 1, math.prod(kernel.extents)
    for axis in order:
        if count and (axis == vector or rows >= _ENOUGH_ROWS or size < 64 * rows * kernel.extents[axis]):
            break
        clashing = [write for write in kernel.writes if needs_partials(write, order[: count + 1], masks)]
        if any(write.combine is None for write in clashing):
            break
        if rows >= 16 and any(not needs_partials(write, order[:count], masks) for write in clashing):
            break
        count, rows = count + 1, rows * kernel.extents[axis]
        if axis == vector:
            break
    return count


@functools.lru_cache(maxsize=1024)
def schedule_kernel(kernel: Kernel, machine: Machine, repeats: bool = False) -> tuple[Schedule, float]:
    """The cheapest schedule, and its cost in cycles. A kernel that `repeats` is worth more code."""
    body = sum(cost_of(op.name, op.attr) for op in kernel.ops)
    if not kernel.extents:
        return Schedule(), body / 2
    masks, natural = kernel.dependencies(), _natural_lanes(kernel, machine)
    options = [Schedule(tuple(range(len(kernel.extents))))]
    for axis, extent in reversed(list(enumerate(kernel.extents))):
        lanes = min(natural, 1 << (sizes.estimate(extent) - 1).bit_length())
        options += [Schedule(order, axis, lanes) for order in _orders(kernel, axis)]
    cycles, best = min(((_cycles(kernel, option, masks), option) for option in options), key=lambda pair: pair[0])

    if best.vector is not None and not any(is_transposed(write, best, masks) for write in kernel.writes):
        # Wider vectors are several registers, whose chains of dependent operations overlap.
        chained = sum(register_depth(write, best.order, 0, masks) < len(best.order) for write in kernel.writes)
        extent = kernel.extents[best.vector]
        factor = (
            4
            if body <= 12 and (0 < chained <= 3 or extent == 4 * natural)
            else 2
            if body < 200 and len(kernel.writes) < 6
            else 1
        )
        if (
            repeats
            and len(kernel.extents) == 1
            and extent in (natural, 2 * natural, min(4 * natural, _MOST_LANES))
            and body < 100
        ):
            return best._replace(lanes=extent), cycles  # one step, which is inlined
        while factor > 1 and (
            cycles < (10 if repeats else 500) * body or (extent % (factor * natural) and extent < 8 * factor * natural)
        ):
            factor //= 2
        best = best._replace(lanes=min(best.lanes * factor, _MOST_LANES))
    points = float(math.prod(kernel.extents))
    traffic = sum(min(float(size), points) * elements.BYTES[dtype] for dtype, size in kernel.slots)
    return best._replace(row_axes=_row_axes(kernel, best.order, best.vector, masks)), cycles + traffic / 48


def finer_cut(kernel: Kernel, schedule: Schedule, cycles: float) -> int | None:
    """Where to split a long axis of a large kernel that has too few rows to share out, as a weight."""
    if cycles < 32 * TASK_CYCLES or schedule.rows(kernel) >= 64 or not 0 < schedule.row_axes < len(schedule.order):
        return None
    axis = schedule.order[schedule.row_axes]
    extent = kernel.extents[axis]
    if not sizes.are_known(extent):
        return None
    divisors = [n for n in range(min(extent // 8, 8192), 511, -1) if extent % n == 0]
    if not divisors:
        return None
    return max(divisors, key=lambda n: math.gcd(n, 64)) * ix.row_major(kernel.extents)[axis]
