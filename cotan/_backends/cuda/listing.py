"""A GPU program's launches as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from cotan._backends.cuda import plan
from cotan._backends.cuda.launching import BlockProgram, Choose, Place, Repeat, Stage
from cotan._compiler.listing import kernel_lines


def _place_name(place: Place | None) -> str:
    return "" if place is None else f"{place.space}{place.at}"


def _memory_names(buffers: Sequence[plan.Memory]) -> str:
    return " ".join(f"{memory.place}{memory.offset}" for memory in buffers)


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def _block_lines(items: Sequence[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Stage):
            how = item.schedule
            kept, summed = (", ".join(f"i{n}<{how.kernel.extents[n]}" for n in axes) for axes in (how.kept, how.summed))
            sums = f" reducing {summed} in teams of {how.team}" * bool(summed)
            yield f"kernel {kept}{sums}, {how.chunk or 'all'} in a tile" if how.kernel.extents else "one thread"
            yield from kernel_lines(how.kernel, list(map(_place_name, item.places)))
        elif isinstance(item, Repeat):
            yield f"loop {item.length or 'while ' + _place_name(item.test)}"
            yield from _indented(_block_lines(item.body))
        elif isinstance(item, Choose):
            for number, branch in enumerate(item.branches):
                yield f"if {_place_name(item.choice)} is {number}"
                yield from _indented(_block_lines(branch))
        else:
            yield "barrier"


def step_lines(steps: Sequence[plan.Step], programs: dict[str, BlockProgram]) -> Iterator[str]:
    """`programs` has a block program for each kernel's name."""
    for step in steps:
        if isinstance(step, plan.Launch):
            program = programs[step.kernel]
            yield f"{step.kernel}, {step.blocks} blocks of {step.threads}: {_memory_names(step.buffers)}"
            yield from _indented(_block_lines(program.first + program.body + program.last))
        elif isinstance(step, plan.Loop):
            yield f"loop {step.length if step.test is None else 'while ' + _memory_names([step.test])}"
            yield from _indented(step_lines(step.body, programs))
        elif isinstance(step, plan.Branch):
            for number, branch in enumerate(step.branches):
                yield f"if {_memory_names([step.index])} is {number}"
                yield from _indented(step_lines(branch, programs))
        else:
            yield str(step)
