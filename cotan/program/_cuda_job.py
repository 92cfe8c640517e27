"""One program's way through the compiler to PTX, a stage at a time. Only `load` needs a GPU."""

import copy
import functools
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from cotan._backends.cpu.incremental import digest
from cotan._backends.cuda import plan
from cotan._backends.cuda.launching import Stage
from cotan._backends.cuda.listing import step_lines
from cotan._backends.cuda.lowering import Lowering
from cotan._compiler.kernel import Kernel
from cotan._core.device_array import DeviceArray, buffer_on
from cotan._core.devices import devices
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan.program._options import CompileOptions
from cotan.program._program import Program
from cotan.program._running import check_arguments
from cotan.program._summaries import ArtifactKernel, BufferPlan, BufferSlot, LaunchGeometry, PreparedKernel, Schedule

_CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 120)
_SOURCES = {plan.Launch: "generated", plan.Matmul: "library", plan.LibraryCall: "library", plan.Callback: "handwritten"}


def _loop_nests(item: Any) -> Iterator[Kernel]:
    """Those in a block's program, or in any part of one."""
    if isinstance(item, Stage):
        yield item.schedule.kernel
    elif isinstance(item, tuple):
        for part in item:
            yield from _loop_nests(part)


def _sides(step: Any) -> tuple[list[Any], list[Any]]:
    """The layouts that a library or a callback reads, and those that it writes."""
    if isinstance(step, plan.Matmul):
        return [step.left[1:], step.right[1:]], [step.out[1:]]
    written = step.outputs if isinstance(step, plan.Callback) else [step.buffers[n] for n in step.written]
    return [x.nbytes for x in plan.memories_of(step) if x not in written], [x.nbytes for x in written]


class CudaJob:
    code_format = "ptx"

    def __init__(self, jaxpr: ClosedJaxpr, options: CompileOptions) -> None:
        if options.capability not in _CAPABILITIES:
            raise ValueError(with_user_line(f"capability must be one of {_CAPABILITIES}, not {options.capability!r}."))
        if not all(type(dim) is int for aval in jaxpr.in_avals for dim in aval.shape):
            raise ValueError(with_user_line("Code for a GPU needs constant sizes, but this program has symbolic ones."))
        self.setting, self.times = plan.Gpu(options.capability), dict[str, float]()
        self.lowering = self._timed("translate", lambda: Lowering(jaxpr, gpu=self.setting))
        self.nodes, self.graph = self.lowering.nodes, self.lowering.graph

    def _timed(self, name: str, function: Callable[[], Any]) -> Any:
        start, result = time.perf_counter(), function()
        self.times.setdefault(name, time.perf_counter() - start)
        return result

    def prepare(self) -> plan.DevicePlan:
        return self._timed("plan", lambda: self.lowering.without_code)

    def emit(self) -> str:
        return self._timed("llvm", lambda: self.lowering.text("ptx"))

    code = emit

    def compile(self) -> tuple[bytes, ...]:
        return (self.emit().encode(),)

    def load(self, program: Program) -> Callable[..., tuple[Any, ...]]:
        device = devices("cuda")[0]
        from cotan._backends.cuda.runtime.executable import Executable  # it needs NVIDIA's bindings

        code = Executable(device.client.card(device), self.lowering)

        def run(*inputs: Any) -> tuple[Any, ...]:
            check_arguments(program, inputs)
            results = code(
                [buffer_on(parameter._checked(x), device) for parameter, x in zip(program.parameters, inputs)]
            )
            return tuple(DeviceArray(aval, x, device, None) for aval, x in zip(program.jaxpr.out_avals, results))

        return run

    def plan_text(self) -> str:
        return self.lowering.text("kernels")

    def _launches(self) -> list[tuple[int, Any]]:
        return [
            (item, step) for item, step in enumerate(plan.all_steps(self.prepare().steps)) if type(step) in _SOURCES
        ]

    def buffer_plan(self) -> BufferPlan:
        memories = dict.fromkeys(memory for _, step in self._launches() for memory in plan.memories_of(step))
        return BufferPlan(tuple(BufferSlot(*memory) for memory in memories), self.prepare().arena)

    def _summary(self, item: int, step: Any) -> PreparedKernel:
        programs, count = self.lowering.programs, len(plan.memories_of(step))
        text = "\n".join(step_lines([step], programs))
        if isinstance(step, plan.Launch):
            names = [op.attr if op.name == "routine" else op.name for x in self._nests(step) for op in x.ops]
            names = [str(name).partition("#")[0] for name in names if name not in ("load", "const", "index")]
            shape = LaunchGeometry(step.blocks, step.threads), Schedule("flat", step.threads)
            body = digest(programs[step.kernel])
            return PreparedKernel(
                item, step.kernel, count, body, step.shared, *shape, tuple(dict.fromkeys(names)), text
            )
        is_product = isinstance(step, plan.Matmul)
        name = "matmul" if is_product else step.routine.name if isinstance(step, plan.LibraryCall) else "callback"
        body = digest(name, _sides(step), step[3:] if is_product else step[0])
        shape = LaunchGeometry(0, 0), Schedule("matrix" if is_product else "flat", 0)  # the library chooses
        return PreparedKernel(item, name, count, body, 0, *shape, (name,), text)

    def _nests(self, step: plan.Launch) -> list[Kernel]:
        return list(_loop_nests(self.lowering.programs[step.kernel]))

    def prepared_kernels(self) -> list[PreparedKernel]:
        return [self._summary(item, step) for item, step in self._launches()]

    @functools.cached_property
    def _code_sizes(self) -> dict[str, int]:
        return {x[1]: len(x[0]) for x in re.finditer(r"\.entry (\w+)\(.*?^}", self.emit(), re.DOTALL | re.MULTILINE)}

    def artifact_kernels(self) -> Iterator[ArtifactKernel]:
        ids: dict[str, int] = {}
        for (item, step), kernel in zip(self._launches(), self.prepared_kernels()):
            if is_own := isinstance(step, plan.Launch):
                nests = self._nests(step)
                counts = max((math.prod(x.extents) for x in nests), default=0), sum(len(x.ops) for x in nests)
                reads = [(x.slots[op.attr[0]], op.attr[1]) for x in nests for op in x.ops if op.name == "load"]
                sides = reads, [(x.slots[write.slot], write.position) for x in nests for write in x.writes]
            else:
                elements = step.batches * step.rows * step.columns if isinstance(step, plan.Matmul) else 0
                counts, sides = (elements, 1), _sides(step)
            yield ArtifactKernel(
                _SOURCES[type(step)],
                ids.setdefault(kernel.body_fingerprint, len(ids)),
                item,
                kernel.entry_name,
                *counts,
                digest(sides[0]),
                digest(sides[1]),
                code_format=self.code_format if is_own else "external",
                code_size=self._code_sizes[step.kernel] if is_own else 0,
                required_features=(f"sm_{self.setting.capability}",),
                launch_geometry=kernel.launch_geometry,
            )

    # The driver compiles a whole module at a time, so a cache can reuse all of a program's code or none.
    def reuse(self, functions: dict[str, Any]) -> None:
        pass

    def functions(self) -> dict[str, Any]:
        return {}

    def take_code(self, other: "CudaJob") -> None:
        own, self.lowering = self.lowering, copy.copy(other.lowering)
        self.lowering.jaxpr, self.lowering.constants, self.lowering.callbacks = own.jaxpr, own.constants, own.callbacks

    def kernel_counts(self) -> tuple[int, int]:
        return len(self.lowering.programs), 0
