"""One program's way through the compiler to CPU code, a stage at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from cotan._backends.cpu.executable import Executable
from cotan._backends.cpu.incremental import NamedLowering, digest, entry_name, fingerprint
from cotan._backends.cpu.target import named_target, required_features, runs_here
from cotan._compiler import listing, steps
from cotan._compiler.memory import buffers_of
from cotan._compiler.origins import Origins
from cotan._core import config
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan.program._options import LIBRARY_OPERATIONS, CompileOptions
from cotan.program._program import Program
from cotan.program._running import CpuExecutor
from cotan.program._summaries import ArtifactKernel, BufferPlan, BufferSlot, LaunchGeometry, PreparedKernel, Schedule


class _Launch(NamedTuple):
    item: int
    step: Any
    tasks: Any
    scratch: Any


def _launches(plan: steps.Plan) -> Iterator[_Launch]:
    """The steps that call a function. Scalar code is part of its caller."""
    items = [x for step in steps.all_steps(plan.steps) for x in getattr(step, "calls", [step])]
    tiles = {call: step for step in steps.all_steps(plan.steps) for call in getattr(step, "calls", ())}
    for item, step in enumerate(items):
        if isinstance(step, (steps.Multiply, steps.External)) or (isinstance(step, steps.Call) and not step.is_inline):
            owner: Any = tiles.get(step, step)
            yield _Launch(item, step, getattr(owner, "tiles", owner).tasks if owner.parallel else 1, owner.scratch)


def _name(step: Any) -> str:
    if isinstance(step, steps.External):
        return f"callback_{step.target}" if isinstance(step.target, int) else step.target[1]
    return entry_name(step)


def _counts(step: Any) -> tuple[Any, int]:
    """The elements that a step computes, and the operations in its body."""
    if isinstance(step, steps.Call):
        return math.prod(step.kernel.extents), len(step.kernel.ops)
    return sum(x.size for x in step.writes), 1


def _layouts(step: Any) -> tuple[str, str]:
    """Hashes of the types and positions of what a step reads, and of what it writes."""
    if not isinstance(step, steps.Call):
        strides = getattr(step, "product", None)
        reads, writes = ([(x.dtype, x.size) for x in step.buffers if x in side] for side in (step.reads, step.writes))
        return digest(reads, strides), digest(writes)
    accesses = [(step.kernel.slots[slot], position) for slot, position in step.kernel.accesses()]
    loads = len(accesses) - len(step.kernel.writes)
    return digest(accesses[:loads]), digest(accesses[loads:])


class CpuJob:
    code_format = "llvm-ir"

    def __init__(self, jaxpr: ClosedJaxpr, options: CompileOptions) -> None:
        self.options = options
        with config.num_threads(options.threads or config.settings.cotan_num_threads):
            self.lowering = NamedLowering(jaxpr, named_target(options.cpu))
        self.times, self.nodes, self.graph = self.lowering.times, self.lowering.nodes, self.lowering.graph
        # All that the code depends on, apart from the graph.
        scopes = {repr(dim.scope) for aval in jaxpr.in_avals for dim in aval.shape if type(dim) is not int}
        self.setting = self.lowering.target, self.lowering.threads, tuple(self.graph.variables), tuple(scopes)

    def prepare(self) -> Any:
        return self.lowering.plan

    def emit(self) -> Any:
        return self.lowering.module

    def compile(self) -> tuple[bytes, ...]:
        return tuple(self.lowering.compiled[1])

    def load(self, program: Program) -> CpuExecutor:
        if not runs_here(self.lowering.target):
            message = f"Code for {self.options.cpu} cannot run on this processor. Compile for 'host', or use `build`."
            raise RuntimeError(with_user_line(message))
        return CpuExecutor._of(program, Executable(self.lowering))

    def plan_text(self) -> str:
        return listing.plan_text(self.lowering.plan)

    def code(self) -> str:
        return self.lowering.module.text()

    def buffer_plan(self) -> BufferPlan:
        plan = self.lowering.plan
        buffers = dict.fromkeys(x for step in plan.steps for x in buffers_of(step))
        slots = [BufferSlot(x.place, x.offset, x.nbytes) for x in buffers]
        shown = tuple(slot for slot in slots if slot.place in ("input", "constant", "output", "arena"))
        return BufferPlan(shown, plan.arena + self.lowering.threads * plan.thread_scratch)

    @functools.cached_property
    def _kernels(self) -> list[tuple[Any, PreparedKernel]]:
        plan, found = self.lowering.plan, []
        origins = Origins(plan)
        for item, step, tasks, scratch in _launches(plan):
            geometry = LaunchGeometry(tasks, min(self.lowering.threads, tasks if type(tasks) is int else 1 << 30))
            kernel = PreparedKernel(
                work_item_id=item,
                entry_name=_name(step),
                argument_count=len(step.buffers),
                body_fingerprint=digest(step.target) if isinstance(step, steps.External) else fingerprint(step),
                shared_memory_bytes=scratch,
                launch_geometry=geometry,
                schedule=Schedule("matrix" if isinstance(step, steps.Multiply) else "flat", geometry.threads),
                operations=origins.describe([step]).operations,
                ir=listing.plan_text(plan._replace(steps=[step])).rpartition("\n")[0],
            )
            found.append((step, kernel))
        return found

    def prepared_kernels(self) -> list[PreparedKernel]:
        return [kernel for _, kernel in self._kernels]

    def _source(self, step: Any, kernel: PreparedKernel) -> str:
        if isinstance(step, steps.External):
            return "handwritten" if isinstance(step.target, int) else "library"
        is_kept = self.options.library_kernels and not LIBRARY_OPERATIONS.isdisjoint(kernel.operations)
        return "library" if is_kept else "generated"

    def artifact_kernels(self) -> Iterator[ArtifactKernel]:
        functions, ids = self.lowering.module.functions, dict[str, int]()
        for step, kernel in self._kernels:
            name, is_outside = kernel.entry_name, isinstance(step, steps.External)
            yield ArtifactKernel(
                self._source(step, kernel),
                ids.setdefault(name, len(ids)),
                kernel.work_item_id,
                name,
                *_counts(step),
                *_layouts(step),
                code_format="external" if is_outside else self.code_format,
                code_size=0 if is_outside else len(functions[name][1]),
                required_features=required_features(self.lowering.target),
                launch_geometry=kernel.launch_geometry,
            )

    def reuse(self, functions: dict[str, Any]) -> None:
        """Call these, which `functions` gave for the same setting, rather than compile them again."""
        self.lowering.known = functions

    def functions(self) -> dict[str, Any]:
        return self.lowering.functions()

    def take_code(self, other: "CpuJob") -> None:
        """Skip every stage, since a job that has been loaded had the same graph and setting."""
        for product in "plan", "module", "compiled", "library", "reused":
            setattr(self.lowering, product, getattr(other.lowering, product))

    def kernel_counts(self) -> tuple[int, int]:
        """How many distinct kernels the emitted code defines, and how many it reuses."""
        sides = self.lowering.defined(), self.lowering.reused
        new, old = (sum(name.startswith(("kernel", "product")) for name in names) for names in sides)
        return new, old
