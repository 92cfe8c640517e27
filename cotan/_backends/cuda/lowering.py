"""Compiling a jaxpr for a GPU. Nothing here needs a driver or a card."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotan._backends.cuda import ptx
from cotan._backends.cuda.kernel_code import Module
from cotan._backends.cuda.launching import BlockProgram
from cotan._backends.cuda.listing import step_lines
from cotan._backends.cuda.plan import DevicePlan, Gpu, Launch, Memory
from cotan._backends.cuda.planning import MACHINE, Launches
from cotan._backends.cuda.rules import rules_with
from cotan._compiler import listing
from cotan._compiler.simplify import simplify
from cotan._compiler.translate import translate
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.trace import eval_trace, set_current_trace


class Lowering:
    """A jaxpr on its way to a device plan.

    `expansions` are as in `rules_with`. With `any_size`, kernels take their extents and strides as arguments, so that
    other shapes need no new PTX. `callbacks` has a function and its input and output types for each callback's number.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        donated: Sequence[int] = (),
        gpu: Gpu = Gpu(),  # noqa: B008
        expansions: Mapping[str, Callable[..., Any]] | None = None,
        any_size: bool = False,
    ) -> None:
        self.jaxpr, self.donated, self.gpu = jaxpr, tuple(donated), gpu
        with set_current_trace(eval_trace):
            self.graph = translate(jaxpr, MACHINE, rules_with(expansions or {}))
        self.nodes = simplify(self.graph)
        self.constants = [node.attr for node in self.nodes if node.op == "data"]
        self.callbacks = [node.attr for node in self.nodes if node.op == "host"]
        self._module = Module(any_size)
        self.programs: dict[str, BlockProgram] = {}  # by the name of the kernel

    def _launch(self, program: BlockProgram, buffers: tuple[Memory, ...]) -> Launch:
        launch = self._module.launch(program, buffers)
        self.programs[launch.kernel] = program
        return launch

    @functools.cached_property
    def without_code(self) -> DevicePlan:
        """The plan, but for its PTX."""
        launches = Launches(self.nodes, self.graph, self.donated, self._module.any_size)
        reused = tuple(buffer.offset if buffer.place == "input" else None for buffer in launches.outputs)
        with set_current_trace(eval_trace):
            return DevicePlan("", launches.device_steps(self._launch), launches.arena, reused)

    def text(self, stage: str) -> str:
        """The "program", "kernels", "llvm" or "ptx"."""
        if stage == "program":
            return listing.graph_text(self.nodes, self.graph)
        plan = self.without_code
        if stage == "kernels":
            return "\n".join([*step_lines(plan.steps, self.programs), f"arena {plan.arena} bytes"])
        text = self._module.text()
        return text if stage == "llvm" or not text else ptx.compile_text(text, self.gpu)

    def device_plan(self) -> DevicePlan:
        for stage in "program", "kernels", "llvm", "ptx":
            if settings.cotan_debug == "1" or stage in settings.cotan_debug:
                listing.report(stage, self.text(stage))
        return self.without_code._replace(ptx=self.text("ptx"))
