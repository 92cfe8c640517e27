"""A recording as a trace for Perfetto or for TensorBoard, and as a table of kernels."""

import functools
import gzip
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from cotan._backends.cpu.timing import Part
from cotan._core.tables import table
from cotan.profiler._protobuf import message
from cotan.profiler._recorder import MOST_SPANS, Compiled, Recorder, Span

_CATEGORIES = {"trace": "Tracing", "compile": "compiling", "eager": "eager operations"}


def _label(part: Part) -> str:
    return part.description.name if part.kind == "kernel" else f"{part.kind}: {part.description.name}"


def _kernel_span(function: str, part: Part) -> Span:
    """All but its time and its thread."""
    (operations, scopes, lines), work = part.description, part.work
    details: dict[str, Any] = {"function": function, "kind": part.kind, "operations": ", ".join(operations)}
    details |= {"source": lines[0], "all sources": "\n".join(lines)} if lines else {}
    details |= {"scope": ", ".join(scopes)} if scopes else {}
    details |= {"flops": work.operations, "bytes": work.nbytes} if work.exact else {}
    return Span("kernel", "/".join([*scopes[:1], _label(part)]), 0, 0, 0, details)


def _spans(recorder: Recorder) -> Iterator[Span]:
    """Every span, timed from the start of the trace. The kernels' details are shared."""
    origin = recorder.start
    for span in recorder.spans:
        details = {key: str(value) for key, value in span.details.items() if value is not None}
        yield span._replace(start=max(span.start - origin, 0), end=span.end - origin, details=details)
    kinds = {x: [_kernel_span(x.compiled.name, part) for part in x.parts()] for x in recorder.totals}
    for callee, thread, times in recorder.kernels:
        for mark, start, end in (times - [0, origin, origin]).clip(0).tolist():
            # One starts where the last ends, and a viewer that rounds microseconds must not see them overlap.
            yield kinds[callee][mark - 1]._replace(start=start, end=max(start, end - 2), thread=thread)


def trace_file(recorder: Recorder) -> bytes:
    """In Chrome's JSON format."""
    process = os.getpid()
    events: list[Any] = [{"ph": "M", "pid": process, "name": "process_name", "args": {"name": "Cotan"}}]
    for thread, name in recorder.threads.items():
        events.append({"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": name}})
    for category, name, start, end, thread, details in _spans(recorder):
        timing = {"ph": "X", "pid": process, "tid": thread, "ts": start / 1e3, "dur": (end - start) / 1e3}
        events.append(timing | {"cat": category, "name": name, "args": details})
    return gzip.compress(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}).encode(), compresslevel=3)


def xplane_file(recorder: Recorder) -> bytes:
    """As an `XSpace` message, with one plane that has a line for each thread."""
    names: dict[str, int] = {}
    keys: dict[str, int] = {}
    lines: dict[int, list[Any]] = {thread: [] for thread in recorder.threads}

    @functools.cache
    def described(name: str, *details: tuple[str, Any]) -> bytes:
        stats = [message((1, keys.setdefault(key, len(keys) + 1)), (5, str(value))) for key, value in details]
        return message((1, names.setdefault(name, len(names) + 1)), *((4, stat) for stat in stats))

    for _, name, start, end, thread, details in _spans(recorder):
        event = described(name, *details.items()) + message((2, 1000 * start), (3, 1000 * (end - start)))
        lines[thread].append((4, event))
    plane: list[Any] = [(2, "/host:CPU")]
    plane += [(3, message((1, thread), (2, recorder.threads[thread]), *events)) for thread, events in lines.items()]
    for field, numbers in (4, names), (5, keys):
        plane += [(field, message((1, n), (2, message((1, n), (2, text))))) for text, n in numbers.items()]
    return message((1, message(*plane)))


def summary_text(recorder: Recorder) -> str:
    ran: dict[tuple[Compiled, int], Any] = {}  # the time, runs, bytes and operations of each part, over all sizes
    for callee, totals in recorder.totals.items():
        for number, (part, (time, runs)) in enumerate(zip(callee.parts(), totals.tolist())):
            if runs:
                figures = np.array([time, runs, runs * part.work.nbytes, runs * part.work.operations], float)
                ran[callee.compiled, number] = ran.get((callee.compiled, number), 0) + figures
    whole = sum(figures[0] for figures in ran.values())
    rows = [["ms", "share", "runs", "GB/s", "GFLOP/s", "function", "kernel", "scope", "source"]]
    for (compiled, number), (time, runs, *amounts) in sorted(ran.items(), key=lambda row: -row[1][0]):
        part = compiled.parts[number]
        rates = [f"{amount / time:.1f}" if part.work.exact and time else "-" for amount in amounts]
        scope, line = (texts[0] if texts else "-" for texts in part.description[1:])
        names = compiled.name, _label(part), scope, os.path.basename(line)
        rows.append([f"{time / 1e6:.3f}", f"{time / max(whole, 1):.1%}", f"{runs:.0f}", *rates, *names])
    others = ", ".join(f"{label} {recorder.times[category] / 1e6:.1f} ms" for category, label in _CATEGORIES.items())
    lines = [f"{others}, kernels {whole / 1e6:.1f} ms, of {(recorder.end - recorder.start) / 1e6:.1f} ms in all."]
    if recorder.span_count > MOST_SPANS:
        lines.append(f"The trace has only its first {MOST_SPANS:,} spans. This table counts them all.")
    return "\n".join([*lines, table(rows, 5) if ran else "No compiled code ran."]) + "\n"
