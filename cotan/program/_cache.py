"""Recompiling one program as it changes, without doing again what the change has not touched."""

import threading
import time
from typing import Any, NamedTuple

from cotan._core.source import with_user_line
from cotan.program._program import Program
from cotan.program._running import compiling
from cotan.program._stages import Lowered, Options, Prepared, compile, emit, job_type, lower, prepare

_KEPT_FUNCTIONS = 4096  # besides those of the current program


class WorkLimitError(RuntimeError):
    """A refresh would have compiled more kernels than its request allows."""


class CacheUpdate(NamedTuple):
    """What a refresh gave, and what it took.

    `reused` says that every stage after the first was reused, and `request_changed` that the executable differs from
    the one before. `changed` names the products that differ: "lowered", "prepared", "artifact" and "executable".
    """

    executable: Any
    prepared: Prepared
    reused: bool
    request_changed: bool
    changed: tuple[str, ...]
    times: dict[str, float]  # the seconds of each stage
    compiled_kernels: int
    reused_kernels: int
    source: str
    variant: str


def _same_graph(old: Lowered, new: Lowered) -> bool:
    first, second = ([node.op for node in x._job.nodes] for x in (old, new))  # much quicker to make than the text
    return (old.options, old._job.setting, first) == (new.options, new._job.setting, second) and old.text == new.text


def _same_data(old: Any, new: Any) -> bool:
    """Whether two nodes have the same constant or callback, which a graph's text leaves out."""
    if old.op == "data":
        return old.attr is new.attr or old.attr.tobytes() == new.attr.tobytes()
    return old.op != "host" or old.attr[0] is new.attr[0]


def _changes(old: Lowered | None, new: Lowered) -> tuple[str, ...]:
    """The products that have to be made again."""
    if old is None or not _same_graph(old, new):
        return "lowered", "prepared", "artifact", "executable"
    if not all(map(_same_data, old._job.nodes, new._job.nodes)):
        return "lowered", "executable"
    first, second = ((x.program.jaxpr.in_avals, x.program.jaxpr.out_avals) for x in (old, new))
    return () if first == second else ("executable",)


class CompilerCache:
    """Compiles the successive versions of one program. Executables from earlier refreshes stay valid.

    `current` and `current_prepared` are from the last refresh that succeeded, and None before the first.
    """

    def __init__(self, backend: str = "cpu") -> None:
        job_type(backend)
        self.backend = backend
        self.current: Any = None
        self.current_prepared: Prepared | None = None
        self._lowered: Lowered | None = None
        self._functions: dict[str, Any] = {}  # machine code by name, which is a hash of what it computes
        self._lock = threading.Lock()

    def refresh(
        self,
        p: Program,
        options: Options = None,
        source: str = "",
        variant: str = "",
        *,
        max_new_kernels: int | None = None,
    ) -> CacheUpdate:
        """Compile this version. `source` and `variant` are labels, which the result and any error repeat.

        If more than `max_new_kernels` would have to be compiled, it raises `WorkLimitError`. A failure changes nothing.
        """
        with self._lock, compiling(p):
            try:
                return self._refresh(p, options, source, variant, max_new_kernels)
            except Exception as error:
                error.add_note(f"While refreshing {source!r}, variant {variant!r}. The cache is as it was.")
                raise

    def _refresh(self, program: Program, options: Options, source: str, variant: str, limit: int | None) -> CacheUpdate:
        times = dict.fromkeys(("lower", "prepare", "emit", "compile", "load"), 0.0)

        def timed(function: Any, *args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            times[function.__name__] = time.perf_counter() - start
            return result

        old, new = self._lowered, timed(lower, program, options, backend=self.backend)
        changed, job = _changes(old, new), new._job
        functions = self._functions if old is not None and old._job.setting == job.setting else {}
        if old is not None and "prepared" not in changed:
            job.take_code(old._job)
        else:
            job.reuse(functions)
        prepared = timed(prepare, new)
        artifact = timed(emit, prepared)
        fresh, kept = job.kernel_counts() if "prepared" in changed else (0, sum(job.kernel_counts()))
        if limit is not None and fresh > limit:
            message = f"This version needs {fresh} new kernels, and the request allows {limit}. Raise max_new_kernels."
            raise WorkLimitError(with_user_line(message))
        executable = timed(timed(compile, artifact).load) if changed else self.current

        own = job.functions()
        others = [item for item in functions.items() if item[0] not in own]
        self._functions, self._lowered = dict(others[-_KEPT_FUNCTIONS:]) | own, new
        self.current, self.current_prepared = executable, prepared
        return CacheUpdate(
            executable,
            prepared,
            reused=not changed,
            request_changed=bool(changed),
            changed=changed,
            times=times,
            compiled_kernels=fresh,
            reused_kernels=kept,
            source=source,
            variant=variant,
        )
