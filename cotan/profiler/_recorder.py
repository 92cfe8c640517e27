"""What happens during one trace. The lower layers reach the recorder through `_core/events.py`."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._backends import dispatch
from cotan._backends.cpu.timing import Part, TimedExecutable, TimedLowering, Timings, now
from cotan._core import events
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.primitive import Primitive
from cotan._core.source import user_source, with_user_line
from cotan._core.trace import state
from cotan._transforms.jit import forget_shortcuts

MOST_SPANS = 500_000  # in a trace; the summary counts the rest too
_run_eagerly = Primitive.run
_lock = threading.Lock()


class Span(NamedTuple):
    category: str
    name: str
    start: int  # nanoseconds
    end: int
    thread: int
    details: dict[str, Any]


class Compiled:
    """One compiled function, as the profiler knows it."""

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self.parts = name, parts


class Callee(NamedTuple):
    """A compiled function, and the values of its symbolic sizes."""

    compiled: Compiled
    sizes: tuple[tuple[str, int], ...]

    def parts(self) -> list[Part]:
        return [part._replace(work=part.work.at(dict(self.sizes))) for part in self.compiled.parts]


class Recorder:
    """`totals` has the time and count of each part of each function, and `kernels` the spans of those parts."""

    def __init__(self) -> None:
        self.start = self.end = now()
        self.spans: list[Span] = []
        self.kernels: list[tuple[Callee, int, np.ndarray]] = []
        self.totals: dict[Callee, np.ndarray] = {}
        self.times: Counter[str] = Counter()  # by category
        self.threads: dict[int, str] = {}
        self.span_count = 0
        self._lock = threading.RLock()

    def add(self, category: str, name: str, start: int, end: int, details: dict[str, Any] | None = None) -> None:
        thread = threading.current_thread()
        with self._lock:
            self.span_count += 1
            if self.span_count <= MOST_SPANS and events.recorder is self:
                self.threads[thread.native_id or 0] = thread.name
                self.spans.append(Span(category, name, start, end, thread.native_id or 0, details or {}))

    def add_call(self, compiled: Compiled, timings: Timings) -> None:
        callee = Callee(compiled, timings.sizes)
        with self._lock:
            if events.recorder is not self:  # another thread has stopped the trace, and is reading it
                return
            self.add("call", compiled.name, timings.start, timings.end, dict(timings.sizes, source=user_source()))
            self.totals[callee] = self.totals.get(callee, 0) + timings.totals
            self.span_count += len(timings.spans)
            if self.span_count <= MOST_SPANS:
                self.kernels.append((callee, threading.get_native_id(), timings.spans))

    def timed_trace(self, function: Callable[..., Any], debug: Any) -> Callable[..., Any]:
        """`function`, which is about to be traced."""
        details = {"source": user_source(), "function": debug.function, "for": debug.traced_for}
        is_outermost = not state.trace.staging

        def timed(*args: Any) -> Any:
            start = now()
            try:
                return function(*args)
            finally:
                self.add("trace", f"trace {debug.function.partition(' at ')[0]}", start, now(), details)
                self.times["trace"] += is_outermost * (now() - start)

        return timed

    def compile(self, jaxpr: ClosedJaxpr, donated: tuple[int, ...], name: str) -> TimedExecutable:
        """What runs in place of a program's usual code."""
        start = now()
        lowering: Any = dispatch.lower(jaxpr, donated, TimedLowering)
        executable = TimedExecutable(lowering, functools.partial(_report, Compiled(name, lowering.parts)))
        self.add("compile", f"compile {name}", start, now(), {"source": user_source(), "types": jaxpr.in_avals})
        self.times["compile"] += now() - start
        return executable


def _report(compiled: Compiled, timings: Timings) -> None:
    if (recorder := events.recorder) is not None:
        recorder.add_call(compiled, timings)


def _run_timed(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    start, result = now(), _run_eagerly(primitive, args, params)
    if (recorder := events.recorder) is not None and primitive.reference is not None:
        end = now()
        recorder.add("eager", primitive.name, start, end, {"source": state.source or user_source()})
        recorder.times["eager"] += end - start
    return result


def start_recording() -> Recorder:
    with _lock:
        if events.recorder is not None:
            raise RuntimeError(with_user_line("Profile has already been started. Stop it before starting another."))
        events.recorder = recorder = Recorder()
        # Replacing the method spares every eager operation a test of whether the profiler is on.
        Primitive.run = _run_timed  # type: ignore[method-assign, assignment]
    forget_shortcuts()
    return recorder


def stop_recording(recorder: Recorder) -> None:
    with _lock, recorder._lock:
        Primitive.run = _run_eagerly  # type: ignore[method-assign]
        events.recorder, recorder.end = None, now()
