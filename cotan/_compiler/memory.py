"""Where temporaries live: in registers, on the stack, in a tile's scratch, or in an arena shared out by live range."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from cotan._compiler import sizes
from cotan._compiler.index import is_constant
from cotan._compiler.steps import Buffer, Call, Step, Tiles, all_steps

_STACK_ELEMENTS, _STACK_BYTES = 64, 256 << 10
_LINE = 64


def _rounded(nbytes: int) -> int:
    # Buffers that start a multiple of 4096 bytes apart would fight over the same cache sets.
    nbytes = _LINE * sizes.parts(nbytes, _LINE)
    return nbytes + 3 * _LINE * (nbytes >= 4096 and nbytes % 256 == 0 and sizes.estimate(nbytes) % 1024 == 0)


def _place_small(steps: Sequence[Step]) -> None:
    """Small arrays that inlined kernels work on become values, or failing that, variables on the stack."""
    inlined: dict[Buffer, None] = {}
    addressed: set[Buffer] = set()
    for step in all_steps(steps):
        if isinstance(step, Call) and step.is_inline:
            kernel, buffers = step.kernel, step.buffers
            inlined.update(dict.fromkeys(buffers))
            addressed.update(buffers[slot] for slot, position in kernel.accesses() if not is_constant(position))
            addressed.update(buffers[write.slot] for write in kernel.writes if write.guard is not None)
        elif step.parallel or not step.blocks():
            addressed |= step.reads | step.writes
    total = 0
    for buffer in inlined:
        if not buffer.place and buffer.size <= _STACK_ELEMENTS:
            if buffer not in addressed and not buffer.carried:
                buffer.place = "registers"
            elif (total := total + buffer.nbytes) < _STACK_BYTES:
                buffer.place = "stack"
    for buffer in addressed:
        if buffer.place == "registers":
            buffer.place = "stack"


def _place_tiles(steps: Sequence[Step]) -> None:
    leaves = [step for step in all_steps(steps) if not step.blocks()]
    users = Counter(buffer for step in leaves for buffer in step.reads | step.writes)
    for step in leaves:
        if isinstance(step, Tiles):
            for buffer in dict.fromkeys(buffer for call in step.calls for buffer in call.buffers):
                if buffer in step.local and users[buffer] == 1 and not buffer.place and not buffer.carried:
                    buffer.place, buffer.offset = "tile", step.scratch
                    step.scratch += _rounded(buffer.nbytes // step.units * step.tile)


class _Region:
    """Hands out ranges of bytes, taking the smallest gap that fits."""

    def __init__(self) -> None:
        self.taken: list[tuple[int, int]] = []
        self.size = 0

    def take(self, nbytes: int) -> tuple[int, int]:
        ends, starts = [0, *(end for _, end in self.taken)], [start for start, _ in self.taken]
        gaps = [(b - a, n) for n, (a, b) in enumerate(zip(ends, starts)) if a != b and sizes.at_most(nbytes, b - a)]
        number = min(gaps)[1] if gaps else len(starts)
        start = ends[number]
        self.taken.insert(number, (start, start + nbytes))
        self.size = sizes.larger(self.size, start + nbytes)
        return start, start + nbytes


def buffers_of(step: Step) -> list[Buffer]:
    """A step's buffers in an order that is the same in every process, so that the plan is too."""
    if step.blocks():
        inner = [x for block in step.blocks() for nested in block for x in buffers_of(nested)]
        inner += [x for swap in getattr(step, "swaps", ()) for x in swap.buffers]
        listed = [*inner, getattr(step, "test", None), getattr(step, "index", None)]
    elif isinstance(step, Tiles):
        listed = [*(x for call in step.calls for x in call.buffers), *step.partials.values()]
    else:
        listed = getattr(step, "buffers", [])
    return list(dict.fromkeys(x for x in listed if x is not None))


class _Layout:
    def __init__(self, steps: Sequence[Step], rounded: Callable[[int], int]) -> None:
        self.thread_scratch, self.rounded = 0, rounded
        self._touched = {step: buffers_of(step) for step in all_steps(steps)}

    def block(self, steps: Sequence[Step], region: _Region, place: str, depth: int) -> None:
        """Place the buffers that belong to one block. Those of outer blocks have been placed already."""
        last = {buffer: step for step in steps for buffer in self._touched[step]}
        ranges: dict[Buffer, Any] = {}
        for step in steps:
            for buffer in self._touched[step]:
                if not buffer.place and (buffer.block.depth <= depth or not step.blocks()):
                    ranges[buffer] = region.take(self.rounded(buffer.nbytes))
                    buffer.place, buffer.offset = place, ranges[buffer][0]
            step.parallel = step.parallel and place == "arena"
            own = _Region() if step.parallel else region
            for block in step.blocks():
                self.block(block, own, "thread" if step.parallel else place, depth + 1)
            if step.parallel:
                self.thread_scratch = sizes.larger(
                    self.thread_scratch, sizes.larger(self.rounded(step.scratch), own.size)
                )
            elif step.scratch:
                taken = region.take(self.rounded(step.scratch))
                step.scratch_offset = taken[0]
                region.taken.remove(taken)
            for buffer in self._touched[step]:
                if last[buffer] is step and buffer in ranges:
                    region.taken.remove(ranges.pop(buffer))


def plan_memory(steps: Sequence[Step], rounded: Callable[[int], int] = _rounded) -> tuple[int, int]:
    """Give every temporary a place. Returns the size of the arena, and that of each thread's scratch."""
    _place_small(steps)
    _place_tiles(steps)
    layout, arena = _Layout(steps, rounded), _Region()
    layout.block(steps, arena, "arena", 0)
    return arena.size, layout.thread_scratch
