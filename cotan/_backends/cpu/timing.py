"""A copy of a program that reads the clock after each of its parts. Only the profiler makes one."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._backends.cpu.executable import Executable, Lowering
from cotan._compiler import steps
from cotan._compiler.origins import Description, Origins
from cotan._compiler.steps import Step
from cotan._compiler.work import Work, work_of
from cotan._core import events

_WORTH_TIMING = 4000  # cycles in a pass of a loop, below which reading the clock would distort it
_MOST_SPANS = 10_000  # that one call records; the totals count the rest too
_KINDS = {steps.Multiply: "product", steps.Loop: "loop", steps.Branch: "branch", steps.External: "call"}


def now() -> int:
    """Nanoseconds on the clock that compiled code reads."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


class Part(NamedTuple):
    """What runs between two readings of the clock."""

    kind: str
    description: Description
    work: Work


class TimedLowering(Lowering):
    """`parts[n]` ends at mark `n + 1`, and mark 0 is the start."""

    variant = "timed"

    def _timed(self, name: str, function: Any, *args: Any) -> Any:
        start, result = now(), super()._timed(name, function, *args)
        if (recorder := events.recorder) is not None:
            recorder.add("compile", name, start, now())
        return result

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.parts: list[Part] = []
        self.repeats = False  # whether a mark is inside a loop
        self.plan.steps[:] = [steps.Mark(0), *self._marked(self.plan.steps, Origins(self.plan))]

    def _marked(self, block: Sequence[Step], origins: Origins) -> list[Step]:
        marked: list[Step] = []
        scalars: list[Step] = []

        def end_part(kind: str, part: list[Step]) -> None:
            if part:
                self.parts.append(Part(kind, origins.describe(part), work_of(part)))
                marked.extend([*part, steps.Mark(len(self.parts))])
                part.clear()

        for step in block:
            if isinstance(step, steps.Call) and step.is_inline:
                scalars.append(step)
            elif not isinstance(step, steps.Barrier):
                end_part("scalars", scalars)
                if step.blocks() and not step.parallel and getattr(step, "step_cycles", step.cycles) >= _WORTH_TIMING:
                    self.repeats |= isinstance(step, steps.Loop)
                    for inner in step.blocks():
                        inner[:] = self._marked(inner, origins)
                    marked.append(step)
                else:
                    end_part(_KINDS.get(type(step), "kernel"), [step])
        end_part("scalars", scalars)
        return marked


class Timings(NamedTuple):
    """One call. Times are in nanoseconds."""

    start: int
    end: int
    sizes: tuple[tuple[str, int], ...]  # the value of each symbolic variable
    totals: np.ndarray  # for each part, its time and how often it ran
    spans: np.ndarray  # rows of a part's mark, its start and its end


class TimedExecutable(Executable):
    """Gives `report` the timings of each call, which ends before it returns."""

    def __init__(self, lowering: TimedLowering, report: Callable[[Timings], None]) -> None:
        super().__init__(lowering)
        self.details = self.details._replace(bounded=False)  # so that it does not run behind its caller
        marks, native = len(lowering.parts) + 1, self.native
        capacity, names = max(marks, _MOST_SPANS * lowering.repeats), self.variables
        place = 1 + len(self.in_avals) + len(self.constants)  # of the variables' values among the arguments

        def timed(descriptor: np.ndarray, *args: Any) -> None:
            spans = np.empty((capacity, 3), np.int64)
            # See `cotan_mark` in `runtime.py` for this layout.
            log = np.concatenate([descriptor, [0, spans.ctypes.data, 0, capacity], np.zeros(2 * marks, np.int64)])
            start = now()
            try:
                native(log, *args)
            finally:
                end, own, values = now(), log[len(descriptor) :], args[place].tolist() if names else ()
                report(Timings(start, end, tuple(zip(names, values)), own[6:].reshape(-1, 2), spans[1 : own[2]].copy()))

        self.native = timed
