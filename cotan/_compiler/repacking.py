"""Small operands that a kernel reads many times across their layout are first copied into the layout it wants."""

import math

from cotan._compiler import index as ix
from cotan._compiler.graph import Block
from cotan._compiler.kernel import Kernel, Op, Write
from cotan._compiler.schedule import Machine, can_repack, schedule_kernel
from cotan._compiler.steps import Buffer, Call


def _over(extents: list[int], strides: list[int], offset: int) -> ix.Index:
    return ix.restride(ix.loop_position(extents), extents, strides, offset)


def with_repacking(call: Call, block: Block, machine: Machine) -> list[Call]:
    """The copies that a call's schedule counts on, and then the call."""
    kernel, schedule = call.kernel, call.schedule
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, op in enumerate(kernel.ops if schedule.vector is not None else ()):
        if op.name == "load" and can_repack(kernel, op) and ix.axis_stride(op.attr[1], schedule.vector) not in (0, 1):  # type: ignore[arg-type]
            axes = [axis for axis in schedule.order if ix.axis_stride(op.attr[1], axis) and axis != schedule.vector]
            groups.setdefault((*axes, schedule.vector), []).append(number)  # type: ignore[arg-type]
    if not groups:
        return [call]

    ops, buffers, copies = list(kernel.ops), list(call.buffers), []
    for axes, numbers in groups.items():
        extents = [kernel.extents[axis] for axis in axes]
        strides = dict(zip(axes, ix.row_major(extents)))
        packed = _over(list(kernel.extents), [strides.get(axis, 0) for axis in range(len(kernel.extents))], 0)
        loads: list[Op] = []
        writes: list[Write] = []
        slots: list[Buffer] = []
        for number in numbers:
            dtype, (slot, position) = ops[number].dtype, ops[number].attr
            source = _over(extents, [ix.axis_stride(position, axis) for axis in axes], position.offset)
            writes.append(Write(len(slots) + 1, ix.loop_position(extents), len(loads)))
            loads.append(Op("load", dtype, (), (len(slots), source)))
            slots += [buffers[slot], Buffer(dtype, math.prod(extents), block)]
            ops[number] = Op("load", dtype, (), (len(buffers), packed))
            buffers.append(slots[-1])
        copy = Kernel(tuple(extents), tuple(loads), tuple(writes), tuple((x.dtype, x.size) for x in slots))
        copies.append(Call(copy, slots, *schedule_kernel(copy, machine)))
    kernel = kernel._replace(ops=tuple(ops), slots=tuple((x.dtype, x.size) for x in buffers))
    repacked = Call(kernel, buffers, schedule, call.cycles)
    repacked.nodes = call.nodes
    return [*copies, repacked]
