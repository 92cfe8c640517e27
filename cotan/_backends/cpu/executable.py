"""Compiling a jaxpr, and calling the result."""

import collections
import copy
import ctypes
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._backends import disk_cache
from cotan._backends.cpu import allocator, helpers, linker
from cotan._backends.cpu.program_code import ModuleWriter, emit_program, needs_arena
from cotan._backends.cpu.runtime import runtime
from cotan._backends.cpu.target import Target, target_for, thread_count
from cotan._compiler import listing, sizes, steps
from cotan._compiler.graph import Graph, Node
from cotan._compiler.planning import make_plan
from cotan._compiler.schedule import Machine
from cotan._compiler.simplify import simplify
from cotan._compiler.translate import translate
from cotan._core.config import settings
from cotan._core.errors import JaxRuntimeError
from cotan._core.jaxpr import ClosedJaxpr
from cotan.lax._opaque import Foreign

_HOLDS_GIL = 20_000  # cycles up to which releasing the GIL would cost too much
_KEPT_PROGRAMS = 512
_COMPILING_THREADS = 8
_BYTE = np.dtype(np.uint8)
_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)


class Details(NamedTuple):
    """What calling a program's code takes. It is stored with the code, as JSON."""

    arena: int  # bytes that the caller provides, apart from each thread's scratch; estimates if sizes are symbolic
    thread_scratch: int
    temporaries: int
    reused: list[int | None]  # for each output, the donated input whose memory it takes
    span: float  # the cycles from its start to its end, roughly
    bounded: bool  # whether every loop has a constant length
    helpers: list[str]
    foreign: list[Any]


_loaded: collections.OrderedDict[str, tuple[Details, Any]] = collections.OrderedDict()
_linked_helpers: dict[tuple[str, Target], Any] = {}


def _debugging(stage: str) -> bool:
    return settings.cotan_debug == "1" or stage in settings.cotan_debug


class Lowering:
    """A jaxpr on its way to machine code. `times` has the seconds that each pass took."""

    variant = ""  # tells apart the code of a subclass that changes the plan
    writer = ModuleWriter

    def __init__(self, jaxpr: ClosedJaxpr, donated: Sequence[int] = (), target: Target | None = None) -> None:
        self.jaxpr, self.donated, self.times = jaxpr, tuple(donated), dict[str, float]()
        self.target, self.threads = target or target_for(settings.cotan_cpu_target), thread_count()
        self.machine = Machine(self.target.vector_bytes, self.target.registers, self.threads, self.target.paired)
        self.graph: Graph = self._timed("translate", translate, jaxpr, self.machine)
        self.nodes: list[Node] = self._timed("simplify", simplify, self.graph)
        self.constants = [node.attr for node in self.nodes if node.op == "data"]

    def _timed(self, name: str, function: Any, *args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        self.times[name] = time.perf_counter() - start
        return result

    @functools.cached_property
    def plan(self) -> steps.Plan:
        return self._timed("plan", make_plan, self.nodes, self.graph, self.machine, self.donated)

    @functools.cached_property
    def module(self) -> Any:
        counts = len(self.jaxpr.invars), len(self.constants)
        return self._timed("emit", emit_program, self.plan, *counts, self.target, self.writer)

    def _compile(self) -> tuple[dict[str, Any], list[bytes]]:
        plan, module = self.plan, self.module
        loops = [step for step in steps.all_steps(plan.steps) if isinstance(step, steps.Loop)]
        details = Details(
            arena=sizes.estimate(plan.arena) if needs_arena(plan) else 0,
            thread_scratch=sizes.estimate(plan.thread_scratch),
            temporaries=sizes.estimate(plan.arena + self.threads * plan.thread_scratch),
            reused=[buffer.offset if buffer.place == "input" else None for buffer in plan.outputs],
            span=sum(step.cycles / (self.threads if step.parallel else 1) for step in plan.steps),
            bounded=all(loop.length is not None for loop in loops) and not plan.variables,
            helpers=module.helpers,
            foreign=module.foreign,
        )
        known = runtime().helpers
        new = [name for name in module.helpers if (name, self.target) not in known]
        texts = [*map(helpers.helper_text, new), *module.texts(min(self.threads, _COMPILING_THREADS))]
        objects = self._timed("llvm", linker.compile_texts, texts, self.target, min(self.threads, _COMPILING_THREADS))
        known.update({(name, self.target): code for name, code in zip(new, objects)})
        # An entry on disk is whole: it has its helpers too.
        shared = [known[name, self.target] for name in module.helpers]
        return details._asdict(), shared + objects[len(new) :]

    def _link(self, details: Details, objects: list[bytes], given: Any = (), wanted: Sequence[str] = ()) -> Any:
        """`given` has the addresses of functions that the code calls, and `wanted` names more of its own to look up."""
        imports = {f"foreign{n}": Foreign(*function).address() for n, function in enumerate(details.foreign)}
        imports.update(given)
        for name, code in zip(details.helpers, objects):
            if (name, self.target) not in _linked_helpers:
                _linked_helpers[name, self.target] = linker.link([code], self.target, {}, [name])
            imports[name] = _linked_helpers[name, self.target][name]
        exports = ["entry", *wanted, *["measure"] * bool(self.graph.variables)]
        return linker.link(objects[len(details.helpers) :], self.target, runtime().symbols | imports, exports)

    def load(self) -> tuple[Details, Any]:
        """The program's code, from memory or disk if an equal graph has been compiled before."""
        text = self._timed("describe", listing.graph_text, self.nodes, self.graph)
        if _debugging("program"):
            listing.report("program", f"{self.jaxpr}\n{text}")
        if _debugging("kernels"):
            listing.report("kernels", listing.plan_text(self.plan))
        if _debugging("llvm"):
            listing.report("llvm", self.module.text())
        key = linker.cache_key(self.target, f"{self.variant} {self.threads} {self.donated} {text}")
        with linker.lock:
            if key not in _loaded:
                if (entry := disk_cache.read(key)) is None:
                    entry = self._compile()
                    disk_cache.write(key, *entry)
                details = Details(**entry[0])
                _loaded[key] = details, self._timed("link", self._link, details, entry[1])
                if len(_loaded) > _KEPT_PROGRAMS:
                    _loaded.popitem(last=False)
            loaded = _loaded[key]
        if _debugging("time"):
            listing.report("time", ", ".join(f"{name} {1e3 * seconds:.1f} ms" for name, seconds in self.times.items()))
        return loaded


def forget_programs() -> None:
    with linker.lock:
        _loaded.clear()


class _Callbacks:
    """What native code calls, with a callback's number and the address of a pointer to each input and output."""

    __slots__ = ("entries",)

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries

    def __call__(self, number: int, address: int) -> None:
        function, inputs, outputs = self.entries[number]
        pointers: Any = (ctypes.c_void_p * (len(inputs) + len(outputs))).from_address(address)
        args = [np.empty(aval.shape, aval.storage) for aval in inputs]
        for arg, pointer in zip(args, pointers):
            ctypes.memmove(arg.ctypes.data, pointer, arg.nbytes)
        for aval, result, pointer in zip(outputs, function(*args), pointers[len(inputs) :], strict=True):
            result = np.asarray(result, aval.storage, order="C")
            if result.shape != aval.shape:
                raise JaxRuntimeError(f"A callback returned shape {result.shape} for a result of type {aval}.")
            ctypes.memmove(pointer, result.ctypes.data, result.nbytes)


class Executable:
    """Compiled code. Called with a C-contiguous array of the right type for each input, it gives one for each output.

    It may write to the donated inputs, and return them.
    """

    def __init__(self, lowering: Lowering) -> None:
        self.details, self._library = lowering.load()
        self.in_avals, self.out_avals = lowering.jaxpr.in_avals, lowering.jaxpr.out_avals
        self.donated, self.constants, self.variables = lowering.donated, lowering.constants, lowering.graph.variables
        self.callbacks = _Callbacks([node.attr for node in lowering.nodes if node.op == "host"])
        self.arena = self.details.arena + lowering.threads * self.details.thread_scratch
        long = self.details.span > _HOLDS_GIL or not self.details.bounded or bool(self.details.foreign)
        self.descriptor = np.array([self._library["entry"], lowering.threads, long], np.int64)
        self.native = runtime().call

    def for_sizes(self, values: Mapping[str, int]) -> "Executable | None":
        """This code, which has symbolic sizes, for one value of each variable; or None if it is not valid for those."""
        from cotan._core.symbolic import evaluate

        given = [values[name] for name in self.variables]
        if not all(0 < value <= sizes.MAX_VARIABLE for value in given):
            return None
        variables, measured = np.array(given, np.int64), np.zeros(2, np.int64)
        if _MEASURE(self._library["measure"])(variables.ctypes.data, measured.ctypes.data):
            return None
        sized, (arena, scratch) = copy.copy(self), measured.tolist()
        sized.in_avals, sized.out_avals = (
            [aval.update(shape=tuple(evaluate(dim, values) for dim in aval.shape)) for aval in avals]
            for avals in (self.in_avals, self.out_avals)
        )
        sized.constants, sized.variables = [*self.constants, variables], []
        sized.arena = max(
            arena + int(self.descriptor[1]) * scratch, self.details.arena + self.details.thread_scratch > 0
        )
        return sized

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [
            allocator.empty(aval.shape, aval.storage, aval.nbytes) if reused is None else _recast(inputs[reused], aval)
            for aval, reused in zip(self.out_avals, self.details.reused)
        ]
        self.run(inputs, outputs)
        return outputs

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        arena = [allocator.pooled((self.arena,), _BYTE, self.arena)] if self.arena else []
        self.native(self.descriptor, self.callbacks, *inputs, *self.constants, *outputs, *arena)


def _recast(array: np.ndarray, aval: Any) -> np.ndarray:
    if array.shape == aval.shape and array.dtype == aval.storage:
        return array
    return array.reshape(-1).view(aval.storage).reshape(aval.shape)
