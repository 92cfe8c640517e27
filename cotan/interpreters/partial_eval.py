"""Partial evaluation: compute what is known now, and record the rest. Also the removal of dead code."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, consts_to_inputs, memoised
from cotan._core.lists import negated, one_each, select
from cotan._core.primitive import Primitive
from cotan._core.staging import JitTracer, StagingTrace, trace_closed, trace_to_jaxpr
from cotan._core.trace import Trace, state
from cotan._core.typing import Params

__all__ = [
    "DynamicJaxprTracer",
    "JaxprTracer",
    "PartialVal",
    "Val",
    "custom_partial_eval_rules",
    "dce_jaxpr",
    "dce_jaxpr_call_rule",
    "dce_jaxpr_closed_call_rule",
    "dce_jaxpr_consts",
    "dce_rules",
    "partial_eval_jaxpr_custom_rules",
    "trace_to_jaxpr_dynamic",
    "trace_to_jaxpr_nounits",
]

DynamicJaxprTracer = JitTracer
Val = Any

# (trace, *args, **params) -> outputs, for a primitive that can compute some outputs from some inputs. The rule runs
# under the parent trace: it binds the known part as usual, and records the rest with `trace.stage`.
custom_partial_eval_rules: dict[Primitive, Callable[..., Any]] = {}
# (saveable, unknown_inputs, available_inputs, eqn) -> (first equation, second equation, unknown_outputs,
# available_outputs, residuals), for a primitive that decides itself what `checkpoint` stores. The first equation is
# run forwards and also gives the residuals; the second takes them, and gives the available outputs again.
partial_eval_jaxpr_custom_rules: dict[Primitive, Callable[..., Any]] = {}
# (used_outputs, eqn) -> (used_inputs, a smaller equation or None)
dce_rules: dict[Primitive, Callable[..., tuple[list[bool], JaxprEqn | None]]] = {}


class PartialVal(tuple):
    """`(aval, None)` for a value that is not known yet, or `(None, value)`."""

    @classmethod
    def known(cls, const: Any) -> "PartialVal":
        return cls((None, const))

    @classmethod
    def unknown(cls, aval: Any) -> "PartialVal":
        return cls((aval, None))

    def is_known(self) -> bool:
        return self[0] is None

    def get_known(self) -> Any:
        return self[1]

    def get_aval(self) -> Any:
        return typeof(self[1]) if self[0] is None else self[0]


class JaxprTracer(JitTracer):
    """A value that is not known yet. Known values need no tracer."""

    __slots__ = ()


class JaxprTrace(StagingTrace):
    """Records the operations that depend on an unknown value, and passes the others to its parent."""

    tracer_type = JaxprTracer

    def __init__(self, parent: Trace) -> None:
        super().__init__(parent)
        self.staging = parent.staging

    def owns(self, x: Any) -> bool:
        return type(x) is JaxprTracer and x._trace is self

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        for x in args:
            if type(x) is JaxprTracer and x._trace is self:
                rule = custom_partial_eval_rules.get(primitive)
                if rule is None:
                    return self.stage(primitive, args, params)
                break
        else:
            rule = None
        previous = state.trace
        state.trace = self.parent_trace
        try:
            return primitive.bind(*args, **params) if rule is None else rule(self, *args, **params)
        finally:
            state.trace = previous


def trace_partially(
    function: Callable[..., Sequence[Any]], pvals: Sequence[PartialVal], forced: Callable[[int], Sequence[bool]]
) -> tuple[Jaxpr, list[PartialVal], list[Any]]:
    """`trace_to_jaxpr_nounits`, where `forced(number of outputs)` says which outputs count as unknown regardless."""
    parent = state.trace
    trace = JaxprTrace(parent)
    state.trace = trace
    try:
        outputs = function(*[value if aval is None else trace.new_input(aval) for aval, value in pvals])
        unknowns = [force or trace.owns(x) for x, force in zip(outputs, forced(len(outputs)), strict=True)]
        jaxpr, consts = trace.finish(select(unknowns, outputs))
    finally:
        state.trace = parent
        trace.ended = True
    results = [PartialVal.unknown(typeof(x)) if flag else PartialVal.known(x) for x, flag in zip(outputs, unknowns)]
    eqns, needed = _live_equations(jaxpr.eqns, jaxpr.outvars)
    used = [var in needed for var in jaxpr.constvars]
    return jaxpr.replace(constvars=select(used, jaxpr.constvars), eqns=eqns), results, select(used, consts)


def trace_to_jaxpr_nounits(
    fun: Any, pvals: Sequence[PartialVal], instantiate: bool | Sequence[bool] = False
) -> tuple[Jaxpr, list[PartialVal], list[Any]]:
    """Run a flat function on partly known inputs.

    Gives the jaxpr from the unknown inputs to the unknown outputs, a `PartialVal` for each output, and the jaxpr's
    constants, which are the residuals.
    """
    function = getattr(fun, "call_wrapped", fun)
    return trace_partially(function, pvals, lambda n: one_each(instantiate, n))


def trace_to_jaxpr_dynamic(
    fun: Any,
    in_avals: Sequence[Any],
    *,
    keep_inputs: Sequence[bool] | None = None,
    lower: bool = False,
    auto_dce: bool = False,
) -> tuple[Jaxpr, list[Any], list[Any]]:
    """Trace a flat function: its jaxpr, output types and constants. It gets the inputs flagged in `keep_inputs`."""
    function = getattr(fun, "call_wrapped", fun)
    kept = [True] * len(in_avals) if keep_inputs is None else keep_inputs
    jaxpr, consts = trace_to_jaxpr(lambda *args: function(*select(kept, args)), in_avals)
    if auto_dce:
        jaxpr, used, _ = dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), True)
        consts = select(used, consts)
    return jaxpr, [atom.aval for atom in jaxpr.outvars], consts


@memoised
def partial_eval_jaxpr_nounits(
    jaxpr: ClosedJaxpr, unknowns: Sequence[bool], instantiate: bool | Sequence[bool]
) -> tuple[ClosedJaxpr, ClosedJaxpr, list[bool], list[Any]]:
    """Split a jaxpr in two; also gives which outputs are unknown, and the residuals' types.

    The first maps the known inputs to (known outputs, residuals), and the second maps (residuals, unknown inputs) to
    the unknown outputs.
    """
    found: list[Any] = []

    def known_part(*known: Any) -> list[Any]:
        given = iter(known)
        pvals = [
            PartialVal.unknown(aval) if flag else PartialVal.known(next(given))
            for aval, flag in zip(jaxpr.in_avals, unknowns, strict=True)
        ]
        rest, results, residuals = trace_to_jaxpr_nounits(jaxpr, pvals, instantiate)
        found.extend((rest, [not result.is_known() for result in results]))
        return [result.get_known() for result in results if result.is_known()] + residuals

    known = trace_closed(known_part, select(negated(unknowns), jaxpr.in_avals))
    rest, unknowns_out = found
    return known, consts_to_inputs(rest), unknowns_out, [var.aval for var in rest.constvars]


def _live_equations(eqns: Sequence[JaxprEqn], outputs: Sequence[Any]) -> tuple[list[JaxprEqn], set[Any]]:
    needed = set(outputs)
    kept = []
    for eqn in reversed(eqns):
        if not eqn.effects and needed.isdisjoint(eqn.outvars):
            continue
        if (rule := dce_rules.get(eqn.primitive)) is not None:
            smaller = rule([var in needed for var in eqn.outvars], eqn)[1]
            if smaller is None:
                continue
            eqn = smaller
        kept.append(eqn)
        needed.update(eqn.invars)
    return kept[::-1], needed


@memoised
def dce_jaxpr(
    jaxpr: Jaxpr, used_outputs: Sequence[bool], instantiate: bool | Sequence[bool] = False
) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr without what the used outputs and its effects do not need, and which inputs it still takes."""
    outvars = select(used_outputs, jaxpr.outvars)
    eqns, needed = _live_equations(jaxpr.eqns, [atom for atom in outvars if type(atom) is not Literal])
    forced = one_each(instantiate, len(jaxpr.invars))
    used = [force or var in needed for var, force in zip(jaxpr.invars, forced, strict=True)]
    if all(used) and all(used_outputs) and eqns == jaxpr.eqns:
        return jaxpr, used
    return jaxpr.replace(invars=select(used, jaxpr.invars), outvars=outvars, eqns=eqns), used


@memoised
def dce_closed_jaxpr(
    jaxpr: ClosedJaxpr, used_outputs: Sequence[bool], instantiate: bool | Sequence[bool] = False
) -> tuple[ClosedJaxpr, list[bool]]:
    """`dce_jaxpr` for a closed jaxpr. One with nothing to drop is returned as it is, and so keeps its memo."""
    smaller, used = dce_jaxpr(jaxpr.jaxpr, used_outputs, instantiate)
    return (jaxpr if smaller is jaxpr.jaxpr else ClosedJaxpr(smaller, jaxpr.consts)), used


def dce_jaxpr_consts(
    jaxpr: Jaxpr, used_outputs: Sequence[bool], instantiate: bool | Sequence[bool] = False
) -> tuple[Jaxpr, list[bool], list[bool]]:
    """`dce_jaxpr` that drops constants too: the smaller jaxpr, the constants it uses and the inputs it uses."""
    smaller, used_inputs = dce_jaxpr(jaxpr, used_outputs, instantiate)
    needed = {atom for eqn in smaller.eqns for atom in eqn.invars}.union(smaller.outvars)
    used_consts = [var in needed for var in jaxpr.constvars]
    return smaller.replace(constvars=select(used_consts, jaxpr.constvars)), used_consts, used_inputs


def dce_call(used_outputs: Sequence[bool], eqn: JaxprEqn, parameter: str) -> tuple[list[bool], JaxprEqn | None]:
    """The rule for an equation that passes its inputs to the jaxpr in `parameter`, and gives that one's outputs."""
    called = eqn.params[parameter]
    smaller, used = (dce_closed_jaxpr if type(called) is ClosedJaxpr else dce_jaxpr)(called, used_outputs)
    if not any(used_outputs) and not eqn.effects:
        return used, None
    if smaller is called:
        return used, eqn
    invars, outvars = select(used, eqn.invars), select(used_outputs, eqn.outvars)
    return used, eqn.replace(invars=invars, outvars=outvars, params=eqn.params | {parameter: smaller})


def dce_jaxpr_call_rule(used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """An entry of `dce_rules` for a primitive that calls the jaxpr, open or closed, in its `call_jaxpr`."""
    return dce_call(used_outputs, eqn, "call_jaxpr")


dce_jaxpr_closed_call_rule = dce_jaxpr_call_rule
