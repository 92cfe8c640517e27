"""A recording as a trace in Chrome's JSON format, which Perfetto opens, and as a table of kernels."""

import gzip
import json
import os
from collections.abc import Iterator
from typing import Any

from cotan._backends.cpu.timing import Part
from cotan.profiler._recorder import MOST_SPANS, Recorder

_CATEGORIES = {"trace": "Tracing", "compile": "compiling", "eager": "eager operations"}


def _label(part: Part) -> str:
    return part.description.name if part.kind in ("kernel", "product") else f"{part.kind}: {part.description.name}"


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
    kinds = {compiled: [_kernel_event(compiled.name, part) for part in compiled.parts] for compiled in recorder.totals}
    for compiled, thread, spans in recorder.kernels:
        for mark, start, end in spans.tolist():
            yield kinds[compiled][mark - 1] | timing(thread, start, end)


def trace_file(recorder: Recorder) -> bytes:
    text = json.dumps({"displayTimeUnit": "ns", "traceEvents": list(_events(recorder))})
    return gzip.compress(text.encode(), compresslevel=3)


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def summary_text(recorder: Recorder) -> str:
    ran = [
        (time, count, compiled.name, part)
        for compiled, totals in recorder.totals.items()
        for part, (time, count) in zip(compiled.parts, totals.tolist())
        if count
    ]
    whole = sum(row[0] for row in ran)
    rows = [("ms", "share", "runs", "GB/s", "GFLOP/s", "function", "kernel", "scope", "source")]
    for time, count, function, part in sorted(ran, key=lambda row: -row[0]):
        (_, scopes, lines), (operations, nbytes, exact) = part.description, part.work
        rates = [f"{amount * count / time:.1f}" if exact and time else "-" for amount in (nbytes, operations)]
        texts = function, _label(part), (*scopes, "-")[0], os.path.basename((*lines, "-")[0])
        rows.append((f"{time / 1e6:.3f}", f"{time / max(whole, 1):.1%}", str(count), *rates, *map(_one_line, texts)))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = [
        "  ".join(cell.rjust(width) if n < 5 else cell.ljust(width) for n, (cell, width) in enumerate(zip(row, widths)))
        for row in rows
    ]
    others = ", ".join(f"{label} {recorder.times[category] / 1e6:.1f} ms" for category, label in _CATEGORIES.items())
    lines = [f"{others}, kernels {whole / 1e6:.1f} ms, of {(recorder.end - recorder.start) / 1e6:.1f} ms in all."]
    if recorder.span_count > MOST_SPANS:
        lines.append(f"The trace has only its first {MOST_SPANS:,} spans. This table counts them all.")
    return "\n".join([*lines, *map(str.rstrip, table if ran else ["No compiled code ran."])]) + "\n"
