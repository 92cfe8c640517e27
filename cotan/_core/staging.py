"""Tracing a Python function into a jaxpr."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core import errors, events
from cotan._core.array import ArrayImpl, to_array, typeof
from cotan._core.avals import ShapeDtypeStruct, SymbolicSize
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from cotan._core.leaks import check_leaks
from cotan._core.primitive import Primitive
from cotan._core.source import user_source
from cotan._core.trace import Trace, Tracer, set_current_trace, state
from cotan._core.typing import Params


class DebugInfo:
    """What is being traced and why, for error messages. `arg_names` gives a name for each flat input, on demand."""

    __slots__ = ("traced_for", "function", "arg_names")

    def __init__(self, traced_for: str, function: Any, arg_names: Callable[[], Sequence[str]] | None = None) -> None:
        self.traced_for, self.function, self.arg_names = traced_for, describe_function(function), arg_names


def function_name(function: Any) -> str:
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def describe_function(function: Any) -> str:
    """A function's name and, if it has source, where that is."""
    code = getattr(inspect.unwrap(function) if inspect.isfunction(function) else function, "__code__", None)
    place = f" at {code.co_filename}:{code.co_firstlineno}" if inspect.iscode(code) else ""
    return function_name(function) + place


class JitTracer(Tracer):
    """A variable of the program that is being recorded, or one of its literals."""

    __slots__ = ("_var",)

    def __init__(self, trace: "StagingTrace", var: Any) -> None:
        self._trace, self._var, self.aval = trace, var, var.aval

    def to_concrete_value(self) -> Any:
        return self._var.val if type(self._var) is Literal else None

    def _demanded(self) -> Any:
        value = self.to_concrete_value()
        return self._trace.peeker.value(self) if value is None and self._trace.peeker else value

    def __str__(self) -> str:
        return self._trace.peeker.text(self) if self._trace.peeker else repr(self)

    def _origin(self) -> str:
        return self._trace.explain(self._var)


class StagingTrace(Trace):
    """Records every primitive as an equation. Values from outside become constants, in order of first use."""

    staging = True
    tracer_type: type[JitTracer] = JitTracer
    peeker: Any = None  # set where the inputs are known, as in an eager `shard_map`; it computes values on demand

    def __init__(self, parent: Trace, debug: DebugInfo | None = None) -> None:
        self.parent_trace, self.debug = parent, debug
        self.invars: list[Var] = []
        self.eqns: list[JaxprEqn] = []
        self.constvars: list[Var] = []
        self.consts: list[Any] = []
        self._captured: dict[int, tuple[Any, Var]] = {}  # holding each value keeps its id from being reused

    def new_input(self, aval: Any) -> JitTracer:
        var = Var(aval)
        self.invars.append(var)
        return self.tracer_type(self, var)

    def atom(self, x: Any) -> Any:
        """The variable or literal that stands for a value."""
        if isinstance(x, Tracer):
            if x._trace is self:
                return x._var
            if x._trace.main.ended:
                if type(x) is JitTracer and type(x._var) is Literal:
                    return x._var
                raise errors.leaked_tracer(x)
            value = x
        elif type(x) is ShapeDtypeStruct:  # it will do for `eval_shape`; running the program is what fails
            value = x
        elif isinstance(x, SymbolicSize):
            with set_current_trace(self):
                return self.atom(to_array(x))
        else:
            aval = typeof(x)
            if not aval.shape and getattr(aval, "kind", "x") in "biufc":
                return Literal(ArrayImpl(aval, x._numpy()) if type(x) is ArrayImpl else to_array(x), aval)
            value = None
        if (known := self._captured.get(id(x))) is not None:
            return known[1]
        value = to_array(x) if value is None else value
        var = Var(typeof(value))
        self._captured[id(x)] = x, var
        self.constvars.append(var)
        self.consts.append(value)
        return var

    def stage(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        """Append one equation, and return tracers for its outputs."""
        tracer_type = self.tracer_type
        invars = [x._var if type(x) is tracer_type and x._trace is self else self.atom(x) for x in args]
        out, effects = primitive.infer([atom.aval for atom in invars], params)
        outvars = [Var(aval) for aval in out] if primitive.multiple_results else [Var(out)]
        self.eqns.append(JaxprEqn(invars, outvars, primitive, params, effects, state.source or user_source()))
        if primitive.multiple_results:
            return [tracer_type(self, var) for var in outvars]
        return tracer_type(self, outvars[0])

    process_primitive = stage

    def finish(self, outputs: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
        """The recorded jaxpr, and the values of its constants."""
        outvars = [self.atom(x) for x in outputs]
        return Jaxpr(self.constvars, self.invars, outvars, self.eqns, debug_info=self.debug), self.consts

    def explain(self, var: Var) -> str:
        """Where a variable came from, as sentences for an error message."""
        lines = []
        if self.debug is not None:
            lines.append(f"It was made while tracing {self.debug.function} for {self.debug.traced_for}.")
        needed, source = {var}, None
        for eqn in reversed(self.eqns):
            if not needed.isdisjoint(eqn.outvars):
                source = source or eqn.source_info
                needed.update(eqn.invars)
        if source is not None:
            lines.append(f"It was computed at {source}.")
        if self.debug is not None and self.debug.arg_names is not None:
            names = [name for name, invar in zip(self.debug.arg_names(), self.invars) if invar in needed]
            if names:
                lines.append(f"It depends on the value of the argument {', '.join(names[:5])}.")
        return "".join("\n" + line for line in lines)


def traced_scalar(x: Any) -> Any:
    """A scalar that the user has just made, as a tracer of the program that is being recorded, if there is one.

    It adds no equation. An inner function that closes over it gets a constant where it would have had a literal, as it
    does for a computed value: libraries run the jaxpr of one such closure on the constants of another.
    """
    trace = state.trace
    if not trace.staging or type(x) is not ArrayImpl or x.aval.shape or x.aval.kind not in "biufc":
        return x
    while trace is not None and type(trace) is not StagingTrace:
        trace = trace.parent_trace
    return x if trace is None else JitTracer(trace, Literal(x, x.aval))


def trace_to_jaxpr(
    function: Callable[..., Sequence[Any]], avals: Sequence[Any], debug: DebugInfo | None = None
) -> tuple[Jaxpr, list[Any]]:
    """Trace a function from flat arguments to flat results. Its constants may be tracers of outer transformations."""
    if events.recorder is not None and debug is not None:
        function = events.recorder.timed_trace(function, debug)
    previous = state.trace
    trace = StagingTrace(previous, debug)
    state.trace = trace
    try:
        traced = trace.finish(function(*[trace.new_input(aval) for aval in avals]))
    finally:
        state.trace = previous
        trace.ended = True
    if settings.jax_check_tracer_leaks:
        check_leaks(trace)
    return traced


def trace_closed(
    function: Callable[..., Sequence[Any]], avals: Sequence[Any], debug: DebugInfo | None = None
) -> ClosedJaxpr:
    """`trace_to_jaxpr` for a function that closes over no tracer."""
    return ClosedJaxpr(*trace_to_jaxpr(function, avals, debug))


def hoist_tracers(jaxpr: Jaxpr, consts: Sequence[Any]) -> tuple[ClosedJaxpr, list[Any]]:
    """Close a jaxpr over its concrete constants. The other constants become leading inputs, and are returned."""
    fixed = [type(x) is ArrayImpl for x in consts]
    if all(fixed):
        return ClosedJaxpr(jaxpr, consts), []
    kept = [var for var, is_fixed in zip(jaxpr.constvars, fixed) if is_fixed]
    moved = [var for var, is_fixed in zip(jaxpr.constvars, fixed) if not is_fixed]
    closed = ClosedJaxpr(
        jaxpr.replace(constvars=kept, invars=moved + jaxpr.invars), [x for x in consts if type(x) is ArrayImpl]
    )
    return closed, [x for x in consts if type(x) is not ArrayImpl]
