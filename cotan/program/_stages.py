"""Lowering a program a stage at a time. Each stage takes a program, or the result of any stage before it."""

import functools
import hashlib
import importlib
from typing import Any, TypeVar

from cotan._compiler import listing
from cotan._core.source import with_user_line
from cotan.program._options import CompileOptions, with_library_kernels
from cotan.program._program import Program
from cotan.program._running import compiling
from cotan.program._summaries import ArtifactKernel, BufferPlan, Kernels, PreparedKernel

_JOBS = {"cpu": ("cotan.program._cpu_job", "CpuJob"), "cuda": ("cotan.program._cuda_job", "CudaJob")}
Options = CompileOptions | dict[str, Any] | None


def job_type(backend: str) -> Any:
    if backend not in _JOBS:
        raise ValueError(with_user_line(f"Unknown backend {backend!r}. The backends are {list(_JOBS)}."))
    return getattr(importlib.import_module(_JOBS[backend][0]), _JOBS[backend][1])


class _Stage:
    """`times` has the seconds of each pass so far."""

    def __init__(self, program: Program, backend: str, options: CompileOptions, job: Any) -> None:
        self.program, self.backend, self.options, self._job = program, backend, options, job
        self.times: dict[str, float] = dict(job.times)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.program.name!r} for {self.backend}>"


class Lowered(_Stage):
    """A program as the compiler's graph, which has no names. Calls are inlined, and dead code is gone."""

    @functools.cached_property
    def text(self) -> str:
        """The graph."""
        return listing.graph_text(self._job.nodes, self._job.graph)

    def fingerprint(self) -> str:
        """A hash of the graph and its constants."""
        digest = hashlib.sha256(self.text.encode())
        for node in self._job.nodes:
            digest.update(node.attr.tobytes() if node.op == "data" else b"")
        return digest.hexdigest()


class Prepared(_Stage):
    """A program as scheduled kernels, with a place for every buffer."""

    @functools.cached_property
    def kernels(self) -> Kernels[PreparedKernel]:
        """A summary of each kernel, by index or `by_work_item`."""
        return Kernels(self._job.prepared_kernels())

    @functools.cached_property
    def buffer_plan(self) -> BufferPlan:
        """Where the buffers are."""
        return self._job.buffer_plan()

    @property
    def text(self) -> str:
        """The steps, with the body of each kernel."""
        return self._job.plan_text()


class Artifact(_Stage):
    """A program as target code."""

    @property
    def code(self) -> str:
        """The code of the whole program."""
        return self._job.code()

    @property
    def code_format(self) -> str:
        """Either "llvm-ir" or "ptx"."""
        return self._job.code_format

    @functools.cached_property
    def kernels(self) -> Kernels[ArtifactKernel]:
        """A summary of each kernel's code, by index or `by_work_item`."""
        return Kernels(self._job.artifact_kernels())

    @functools.cached_property
    def buffer_plan(self) -> BufferPlan:
        """Where the buffers are."""
        return self._job.buffer_plan()


class Compiled(_Stage):
    """A program as code that is ready to load."""

    @property
    def code(self) -> tuple[bytes, ...]:
        """The object files for a CPU, or the one PTX module for a GPU."""
        return self._job.compile()

    @property
    def launch_plan(self) -> Kernels[PreparedKernel]:
        """The kernels, in the order of their launches."""
        return Kernels(self._job.prepared_kernels())

    def load(self) -> Any:
        """A function from an array for each parameter to a tuple of the outputs. On a CPU it is a `CpuExecutor`."""
        with compiling(self.program):
            return self._job.load(self.program)


S = TypeVar("S", bound=_Stage)


def _advance(x: Any, backend: str | None, options: Options, stage: type[S], *work: str) -> S:
    """What an earlier stage has done is kept if it was for the same back end and options, which are the defaults."""
    earlier = x if isinstance(x, _Stage) else None
    program = earlier.program if earlier else x
    backend = backend or (earlier.backend if earlier else "cpu")
    options = CompileOptions(**options) if isinstance(options, dict) else options
    options = options or (earlier.options if earlier else CompileOptions())
    if not isinstance(options, CompileOptions):
        raise TypeError(with_user_line(f"options must be a CompileOptions or a dict, not {options!r:.100}."))
    with compiling(program):
        if earlier and (earlier.backend, earlier.options) == (backend, options):
            job = earlier._job
        else:
            jaxpr = with_library_kernels(program.jaxpr) if options.library_kernels else program.jaxpr
            job = job_type(backend)(jaxpr, options)
        for name in work:
            getattr(job, name)()
    return stage(program, backend, options, job)


def lower(p: Any, options: Options = None, *, backend: str | None = None) -> Lowered:
    """Translate a program to the compiler's graph."""
    return _advance(p, backend, options, Lowered)


def prepare(x: Any, backend: str | None = None, options: Options = None) -> Prepared:
    """Fuse, schedule and plan memory for a back end: "cpu" (the default) or "cuda"."""
    return _advance(x, backend, options, Prepared, "prepare")


def emit(x: Any, backend: str | None = None, options: Options = None) -> Artifact:
    """Write the target's code: LLVM IR for a CPU, or PTX for a GPU."""
    return _advance(x, backend, options, Artifact, "prepare", "emit")


def compile(x: Any, backend: str | None = None, options: Options = None) -> Compiled:
    """Make code that `load()` turns into a function."""
    return _advance(x, backend, options, Compiled, "prepare", "emit", "compile")
