"""The stages of a jitted function, for those who want to look at one or compile before the first call."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from cotan._backends import dispatch, routing
from cotan._compiler import listing
from cotan._compiler.work import work_of
from cotan._core.avals import ShapeDtypeStruct, same_type
from cotan._core.device_array import choose_device
from cotan._core.devices import Device, devices, host
from cotan._core.sharding import SingleDeviceSharding
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.trace import Tracer, eval_trace, state
from cotan._core.tree import PyTreeDef, tree_structure
from cotan._transforms import jit_arguments as arguments
from cotan.lax._call import jit_p
from cotan.lax._refs import discharge, takes_refs

CompilerOptions = dict[str, Any]


class ArgInfo:
    """The type of one flat argument, and whether it is donated."""

    def __init__(self, aval: Any, donated: bool) -> None:
        self._aval, self.shape, self.dtype, self.donated = aval, aval.shape, aval.dtype, donated

    def __repr__(self) -> str:
        return f"ArgInfo({self._aval}, donated={self.donated})"


class CompiledMemoryStats(NamedTuple):
    """The bytes that one call needs."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int
    temp_size_in_bytes: int


class Placement(NamedTuple):
    """Where a function is to run: a device, or a platform's name. A sharding commits its results there."""

    target: Device | str = "cpu"
    sharding: Any = None

    @property
    def backend(self) -> str:
        return self.target if isinstance(self.target, str) else self.target._backend

    @property
    def device(self) -> Device:
        return devices(self.target)[0] if isinstance(self.target, str) else self.target

    def committed(self) -> Any:
        """The sharding that keeps a call on its accelerator, or None for the CPU."""
        return None if self.backend == "cpu" else self.sharding or SingleDeviceSharding(self.device)


def placement_of(leaves: Sequence[Any]) -> Placement:
    """Where a call with these arguments, which may be `ShapeDtypeStruct`s, would run."""
    for x in leaves:
        if type(x) is ShapeDtypeStruct and isinstance(x.sharding, SingleDeviceSharding):
            return Placement(x.sharding._device, x.sharding)
    return Placement(*choose_device(leaves))


def _without_statics(signature: Any) -> PyTreeDef:
    args, kwargs = signature.tree.unflatten(range(signature.tree.num_leaves))
    static = {place for place, _, _ in signature.statics}
    dynamic = (
        tuple(x for n, x in enumerate(args) if n not in static),
        {k: x for k, x in kwargs.items() if k not in static},
    )
    return tree_structure(dynamic)


class _Stage:
    def __init__(self, parts: Sequence[Any], place: Placement) -> None:
        function, signature, staged, donated = self._parts = parts
        self._place = place
        self._function, self._staged, self.donate_argnums = function, staged, donated
        self.in_tree, self.out_tree, self._avals = _without_statics(signature), staged.out_tree, signature.avals

    @property
    def in_avals(self) -> Any:
        return self.in_tree.unflatten(self._avals)

    @property
    def args_info(self) -> Any:
        """An `ArgInfo` for each array in `(args, kwargs)`."""
        return self.in_tree.unflatten(ArgInfo(x, n in self.donate_argnums) for n, x in enumerate(self._avals))

    @property
    def out_info(self) -> Any:
        """The shapes and dtypes of the results."""
        avals = self._staged.jaxpr.out_avals
        return self.out_tree.unflatten(ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals)


class _Planned(_Stage):
    _program: Any
    _donated: tuple[int, ...]

    def __init__(self, parts: Sequence[Any], place: Placement) -> None:
        super().__init__(parts, place)
        if any(isinstance(x, Tracer) for x in self._staged.captured):
            raise TypeError(with_user_line("A function that closes over a traced value cannot be lowered by itself."))
        jaxpr = self._staged.jaxpr
        self._program, self._donated = (discharge(jaxpr)[0], ()) if takes_refs(jaxpr) else (jaxpr, self.donate_argnums)

    @functools.cached_property
    def _lowering(self) -> Any:
        with host:
            return dispatch.lower(self._program, self._donated)

    def cost_analysis(self) -> dict[str, float]:
        """The arithmetic operations of one call, and the bytes of the arrays that its steps read and write."""
        plan = self._lowering.plan
        touched = [x for step in plan.steps for x in (*step.reads, *step.writes) if x.place != "tile"]
        return {"flops": float(work_of(plan.steps).operations), "bytes accessed": float(sum(x.nbytes for x in touched))}


class Compiled(_Planned):
    """A function compiled for one set of types. Call it without its static arguments."""

    def __init__(self, parts: Sequence[Any], place: Placement) -> None:
        super().__init__(parts, place)
        self._executable: Any
        if (device := self._place.device).client is None:
            self._executable = dispatch.executable_for(self._program, self._donated)
        else:
            self._executable = routing.program_on(device, self._program, self._donated)

    def as_text(self) -> str:
        """The kernels, their schedules and their buffers; or an accelerator's own account of the program."""
        if hasattr(self._executable, "as_text"):
            return self._executable.as_text()
        return listing.plan_text(self._lowering.plan)

    def memory_analysis(self) -> CompiledMemoryStats:
        """The memory that one call needs."""
        if hasattr(self._executable, "memory_analysis"):
            return CompiledMemoryStats(*self._executable.memory_analysis())
        inputs, outputs, details = self._program.in_avals, self._program.out_avals, self._executable.details
        aliased = sum(x.nbytes for x, reused in zip(outputs, details.reused) if reused is not None)
        return CompiledMemoryStats(
            sum(x.nbytes for x in inputs), sum(x.nbytes for x in outputs), aliased, details.temporaries
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree, avals = arguments.flatten_arguments(self._function, (args, kwargs))
        if tree != self.in_tree:
            raise TypeError(
                with_user_line(
                    f"Function compiled with input pytree {self.in_tree} was called with {tree}. "
                    "Leave out static arguments, and pass the others as they were passed to `lower`."
                )
            )
        if any(isinstance(x, Tracer) for x in leaves):
            raise TypeError(
                with_user_line("Cannot apply JAX transformations to a compiled function. Transform the jitted one.")
            )
        for position, (given, wanted) in enumerate(zip(avals, self._avals)):
            if not same_type(given, wanted):
                name = arguments.leaf_names(self._function, tree)[position]
                raise TypeError(
                    with_user_line(
                        "Argument types differ from the types for which this computation was compiled: "
                        f"{name} was compiled with {wanted} and called with {given}. Compile again for the new types."
                    )
                )
        jaxpr, captured, out_tree = self._staged
        if self._program is jaxpr and state.trace is eval_trace:
            if (sharding := self._place.committed()) is not None:
                return out_tree.unflatten(routing.execute(jaxpr, leaves, self._donated, "compiled", sharding))
            return out_tree.unflatten(dispatch.execute(jaxpr, leaves, self._donated))
        return out_tree.unflatten(jit_p.bind(*captured, *leaves, jaxpr=jaxpr, name="compiled"))


class Lowered(_Planned):
    """A function as the compiler's graph, or as StableHLO."""

    _replicas: int | None = None

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """The simplified graph, or the program in the dialect "llvm" or "stablehlo", which is a PJRT device's own.

        With `debug_info`, each operation of StableHLO names the line that it comes from.
        """
        if dialect not in (None, "hlo", "llvm", "stablehlo"):  # the graph stands in for HLO
            raise ValueError(with_user_line(f"as_text has the dialects 'llvm' and 'stablehlo', but got {dialect!r}."))
        if self._is_stablehlo(dialect):
            from cotan._backends.xla.module import lower

            name, donated = function_name(self._function), self.donate_argnums if self._replicas else self._donated
            return lower(self._program, name, donated, replicas=self._replicas, located=debug_info).text
        if dialect == "llvm":
            return self._lowering.module.text()
        return listing.graph_text(self._lowering.nodes, self._lowering.graph)

    def _is_stablehlo(self, dialect: str | None) -> bool:
        return dialect == "stablehlo" or (dialect is None and self._place.backend not in ("cpu", "cuda"))

    def compiler_ir(self, dialect: str | None = None) -> str:
        """The StableHLO module. It is text, which MLIR's `Module.parse` takes."""
        if dialect not in (None, "stablehlo"):
            raise ValueError(with_user_line(f"compiler_ir has only the dialect 'stablehlo', but got {dialect!r}."))
        return self.as_text("stablehlo")

    def compile(self, compiler_options: CompilerOptions | None = None) -> Compiled:
        """Make the machine code. Options for XLA are ignored."""
        return Compiled(self._parts, self._place)


class Traced(_Stage):
    """A function as a jaxpr."""

    @property
    def jaxpr(self) -> Any:
        return self._staged.jaxpr

    def lower(self, *, lowering_platforms: tuple[str, ...] | None = None) -> Lowered:
        """Translate the jaxpr for its arguments' device, or for a platform that need not be there until `compile`."""
        return Lowered(self._parts, self._place_on(lowering_platforms))

    def _place_on(self, platforms: Sequence[str] | None) -> Placement:
        if platforms is None:
            return self._place
        if isinstance(platforms, str) or len(platforms) != 1:
            raise ValueError(with_user_line(f"lowering_platforms must be a tuple of one name, but got {platforms!r}."))
        return self._place if platforms[0] == self._place.backend else Placement(platforms[0])


@runtime_checkable
class Wrapped(Protocol):
    """What `jit` returns."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def trace(self, *args: Any, **kwargs: Any) -> Traced: ...
    def lower(self, *args: Any, **kwargs: Any) -> Lowered: ...
