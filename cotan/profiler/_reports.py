"""A recording as a trace in Chrome's JSON format, which Perfetto opens, and as a table of kernels."""

import gzip
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from cotan._backends.cpu.timing import Part
from cotan._core.tables import table
from cotan.profiler._recorder import MOST_SPANS, Compiled, Recorder

_CATEGORIES = {"trace": "Tracing", "compile": "compiling", "eager": "eager operations"}


def _label(part: Part) -> str:
    return part.description.name if part.kind == "kernel" else f"{part.kind}: {part.description.name}"


def _kernel_event(function: str, part: Part) -> dict[str, Any]:
    (operations, scopes, lines), work = part.description, part.work
    details: dict[str, Any] = {"function": function, "kind": part.kind, "operations": ", ".join(operations)}
    details |= {"source": lines[0], "all sources": "\n".join(lines)} if lines else {}
    details |= {"scope": ", ".join(scopes)} if scopes else {}
    details |= {"flops": work.operations, "bytes": work.nbytes} if work.exact else {}
    return {"cat": "kernel", "name": "/".join([*scopes[:1], _label(part)]), "args": details}


def _events(recorder: Recorder) -> Iterator[dict[str, Any]]:
    process = os.getpid()

    def timing(thread: int, start: int, end: int) -> dict[str, Any]:
        return {
            "ph": "X",
            "pid": process,
            "tid": thread,
            "ts": (start - recorder.start) / 1e3,
            "dur": (end - start) / 1e3,
        }

    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": "Cotan"}}
    for thread, name in recorder.threads.items():
        yield {"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": name}}
    for span in recorder.spans:
        details = {key: str(value) for key, value in span.details.items() if value is not None}
        yield {"cat": span.category, "name": span.name, "args": details} | timing(span.thread, span.start, span.end)
    kinds = {x: [_kernel_event(x.compiled.name, part) for part in x.parts()] for x in recorder.totals}
    for callee, thread, spans in recorder.kernels:
        for mark, start, end in spans.tolist():
            # One starts where the last ends, and a viewer that rounds microseconds must not see them overlap.
            yield kinds[callee][mark - 1] | timing(thread, start, max(start, end - 2))


def trace_file(recorder: Recorder) -> bytes:
    text = json.dumps({"displayTimeUnit": "ns", "traceEvents": list(_events(recorder))})
    return gzip.compress(text.encode(), compresslevel=3)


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
