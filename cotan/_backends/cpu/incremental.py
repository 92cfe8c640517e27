"""Code whose functions are named by what they compute, so that a later program can call those that exist already."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cotan._backends.cpu import linker
from cotan._backends.cpu.executable import Details, Lowering
from cotan._backends.cpu.ir import Function
from cotan._backends.cpu.linker import Library
from cotan._backends.cpu.program_code import Module, ModuleWriter
from cotan._backends.cpu.target import Target
from cotan._compiler import steps
from cotan._compiler.memory import buffers_of
from cotan._compiler.steps import Plan
from cotan._core.jaxpr import ClosedJaxpr


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def fingerprint(step: steps.Call | steps.Multiply) -> str:
    """A hash of all that a step's function depends on, apart from the processor and the symbolic variables."""
    if isinstance(step, steps.Call):
        return digest(step.kernel, step.schedule)
    return digest(step.product, step.tiles, step.parallel, list(map(step.buffers.index, step.buffers)))


def entry_name(step: steps.Call | steps.Multiply) -> str:
    return f"{'kernel' if isinstance(step, steps.Call) else 'product'}_{fingerprint(step)[:32]}"


class Loaded(NamedTuple):
    """A function that is in memory."""

    declaration: str
    library: Library


class _NamingWriter(ModuleWriter):
    """Declares the functions that are in `known`, and enters them in `reused`, rather than write them."""

    def __init__(self, known: Mapping[str, Loaded], reused: dict[str, Loaded], plan: Plan, target: Target) -> None:
        super().__init__(plan, target)
        self._known, self._reused = known, reused
        self._names: dict[Any, str] = {}
        self._written: set[str] = set()
        self._next_names: dict[str, str] = {}  # by kind, for the function that is being written

    def _exists(self, name: str) -> bool:
        if name in self._known:
            self._reused[name] = self._known[name]
        return name in self._reused or name in self._written

    def _kernel_name(self, call: steps.Call) -> str:
        key = call.kernel, call.schedule
        return self._names.get(key) or self._names.setdefault(key, entry_name(call))

    def function(self, kind: str, parameters: str, f: Function, result: Any = None) -> str:
        returned = "void" if result is None else result.type
        body = f.body(f"ret {returned} {result.text if result else ''}")
        # Each module numbers the C functions that it calls for itself.
        outside = list(self.foreign) if "@foreign" in body else None
        name = self._next_names.pop(kind, None) or f"{kind}_{digest(parameters, body, f.is_hot, outside)[:32]}"
        if not self._exists(name):
            self._written.add(name)
            self.functions[parameters, f"; {name}\n{body}", f.is_hot, returned] = name
        return name

    def call_kernel(self, f: Function, call: steps.Call, pointers: Sequence[str], *rows: str) -> None:
        if (call.kernel, call.schedule) not in self.named:
            if self._exists(name := self._kernel_name(call)):
                self.named[call.kernel, call.schedule] = name
            else:
                self._next_names["kernel"] = name
        super().call_kernel(f, call, pointers, *rows)

    def task(self, step: steps.Step, write: Callable[[], Function]) -> str:
        if isinstance(step, (steps.Multiply, steps.Tiles)):
            if self._exists(name := entry_name(step) if isinstance(step, steps.Multiply) else self._tiles_name(step)):
                return name
            self._next_names["task"] = name
        return super().task(step, write)

    def _tiles_name(self, step: steps.Tiles) -> str:
        kernels, buffers = [self._kernel_name(call) for call in step.calls], buffers_of(step)
        for name in kernels:
            self._exists(name)
        numbers = [
            list(map(buffers.index, x)) for x in (*(call.buffers for call in step.calls), *step.partials.items())
        ]
        memory = [(x.nbytes, x.offset if x.place == "tile" else None) for x in buffers]
        return f"task_{digest(kernels, numbers, memory, step.units, step.tile, step.tasks)[:32]}"

    def finish(self, entry: str) -> Module:
        module = super().finish(entry)
        module.functions.update({name: (loaded.declaration, "") for name, loaded in self._reused.items()})
        return module


class NamedLowering(Lowering):
    """Set `known` before `module` is made, to functions that were made for the same processor and variables."""

    def __init__(self, jaxpr: ClosedJaxpr, target: Target) -> None:
        super().__init__(jaxpr, (), target)
        self.known: Mapping[str, Loaded] = {}
        self.reused: dict[str, Loaded] = {}

    @property
    def writer(self) -> Any:  # type: ignore[override]
        return functools.partial(_NamingWriter, self.known, self.reused)

    def defined(self) -> list[str]:
        """The functions that have to be compiled, apart from the entry."""
        return [name for name in self.module.functions if name != "entry" and name not in self.reused]

    @functools.cached_property
    def compiled(self) -> tuple[Details, list[bytes]]:
        with linker.lock:
            details, objects = self._compile()
        return Details(**details), objects

    @functools.cached_property
    def library(self) -> Library:
        imports = {name: loaded.library[name] for name, loaded in self.reused.items()}
        with linker.lock:
            linked = self._timed("link", self._link, *self.compiled, imports, self.defined())
        linked.needs = [loaded.library for loaded in self.reused.values()]
        return linked

    def load(self) -> tuple[Details, Library]:
        return self.compiled[0], self.library

    def functions(self) -> dict[str, Loaded]:
        """Every function that the program names, for a later one to use."""
        return self.reused | {name: Loaded(self.module.functions[name][0], self.library) for name in self.defined()}
