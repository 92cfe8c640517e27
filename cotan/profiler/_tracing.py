"""Starting and stopping a trace, and the files that it leaves."""

import contextlib
import dataclasses
import itertools
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cotan._core.files import write_file
from cotan._core.source import with_user_line
from cotan.profiler._recorder import Recorder, start_recording, stop_recording
from cotan.profiler._reports import summary_text, trace_file, xplane_file
from cotan.profiler._server import offer_to_perfetto


@dataclasses.dataclass
class ProfileOptions:
    """JAX's options for a trace. `host_tracer_level=0` keeps only compiled code in it, and the rest are ignored."""

    host_tracer_level: int = 2
    python_tracer_level: int = 1
    advanced_configuration: dict[str, Any] = dataclasses.field(default_factory=dict)
    duration_ms: int = 0
    enable_hlo_proto: bool = True
    include_dataset_ops: bool = True
    raise_error_on_start_failure: bool = False
    repository_path: str = ""
    session_id: str = ""
    start_timestamp_ns: int = 0


class _Request(NamedTuple):
    recorder: Recorder
    folder: Path
    link: bool
    copy: bool
    options: ProfileOptions


_running: list[_Request] = []
_summaries: list[str] = []  # the latest one


def start_trace(
    log_dir: str | os.PathLike[str],
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: ProfileOptions | None = None,
) -> None:
    """Record tracing, compilation, kernels and annotations, on every thread, until `stop_trace`.

    The trace goes to `log_dir/plugins/profile/<time>/<host>.trace.json.gz`, beside `<host>.xplane.pb` and
    `summary.txt`. `create_perfetto_trace` adds a copy called `perfetto_trace.json.gz`. With `create_perfetto_link`,
    `stop_trace` also prints a link that opens the trace in Perfetto, and waits until it has been opened.
    """
    folder = Path(log_dir).absolute() / "plugins" / "profile"
    folder.mkdir(parents=True, exist_ok=True)  # now, so that a bad path does not cost the whole trace
    copy, options = create_perfetto_link or create_perfetto_trace, profiler_options or ProfileOptions()
    _running.append(_Request(start_recording(), folder, create_perfetto_link, copy, options))


def _new_folder(parent: Path) -> Path:
    stamp = time.strftime("%Y_%m_%d_%H_%M_%S")
    for number in itertools.count():
        folder = parent / (f"{stamp}_{number:03}" if number else stamp)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def stop_trace() -> None:
    """End the trace that `start_trace` began, and write its files."""
    if not _running:
        raise RuntimeError(with_user_line("No profile started. Call start_trace first."))
    recorder, parent, link, copy, options = _running.pop()
    stop_recording(recorder)
    if not options.host_tracer_level:
        recorder.spans = [span for span in recorder.spans if span.category == "call"]
    _summaries[:] = [summary_text(recorder)]
    folder, host, content = _new_folder(parent), platform.node() or "host", trace_file(recorder)
    write_file(folder / f"{host}.trace.json.gz", content)
    write_file(folder / f"{host}.xplane.pb", xplane_file(recorder))
    write_file(folder / "summary.txt", _summaries[0].encode())
    if copy:
        write_file(folder / "perfetto_trace.json.gz", content)
    if link:
        offer_to_perfetto(content)


@contextlib.contextmanager
def trace(
    log_dir: str | os.PathLike[str],
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: ProfileOptions | None = None,
) -> Iterator[None]:
    """`start_trace` and `stop_trace` as a context. The trace is written even if the block raises."""
    start_trace(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options)
    try:
        yield
    finally:
        stop_trace()


def summary() -> str:
    """The kernels of the latest trace by time, each with its GB/s, GFLOP/s, named scope and source line."""
    if not _summaries:
        raise RuntimeError(with_user_line("No trace has ended yet. Call summary after `with profiler.trace(...)`."))
    return _summaries[0]
