"""Parameters that hold Python, to plain data and back. Above all, derivative rules are traced into graphs."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from cotan import lax
from cotan._core.jaxpr import JaxprEqn
from cotan._core.lists import merge, select, split_list
from cotan._core.primitive import Primitive
from cotan._core.staging import trace_closed
from cotan.interpreters import ad, mlir
from cotan.lax._bodies import check_types
from cotan.lax._call import jit_p
from cotan.lax._custom_call import CustomCall, ForwardRule, ReverseRule, Rule, custom_jvp_call_p, custom_lin_p
from cotan.lax._remat import remat_p
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._wire.records import POLICIES

RULE_GRAPHS = ("jvp", "forward", "backward")
STORED_ORDER = 2  # a rule may use its own function, so the tracing of rules within rules has to stop somewhere


def _inexact(avals: Sequence[Any], skipped: int = 0) -> list[bool]:
    return [position >= skipped and aval.kind in "fc" for position, aval in enumerate(avals)]


def _with_zeros(flags: Sequence[bool], avals: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    return merge(flags, [ad.Zero(aval.to_tangent_aval()) for aval, flag in zip(avals, flags) if not flag], given)


def _dense(flags: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [ad.instantiate_zeros(x) for x in select(flags, values)]


def _traced_backward(backward: Any, residuals: Sequence[Any], outputs: Sequence[Any], wanted: Sequence[Any]) -> Any:
    """A graph from the residuals and the inexact outputs' cotangents to the cotangents that `wanted` has types for."""

    def pulled(*args: Any) -> list[Any]:
        saved, given = split_list(args, len(residuals))
        results = backward(saved, _with_zeros(_inexact(outputs), outputs, given))
        pairs = [(x, aval) for x, aval in zip(results, wanted, strict=True) if aval is not None]
        return [ad.instantiate_zeros(ad.Zero(aval) if x is None else x) for x, aval in pairs]

    return trace_closed(pulled, [*residuals, *select(_inexact(outputs), outputs)])


def rule_graphs(params: dict[str, Any]) -> dict[str, Any]:
    """The graphs of a custom derivative: `jvp`, or `forward` and `backward`."""
    rule, avals, outputs = params["rule"], params["call_jaxpr"].in_avals, params["call_jaxpr"].out_avals
    if hasattr(rule, "graphs"):
        return rule.graphs
    active = _inexact(avals, 0 if isinstance(rule, ForwardRule) else params["num_consts"])
    found: list[Any] = []

    def pushed(*args: Any) -> list[Any]:
        primals, given = split_list(args, len(avals))
        results, tangents = rule.function(primals, _with_zeros(active, avals, given))
        return [*results, *_dense(_inexact(outputs), tangents)]

    def forward(*primals: Any) -> list[Any]:
        results, residuals, backward = rule.function(primals, tuple(active))
        found.append(backward)
        return [*results, *residuals]

    if isinstance(rule, ForwardRule):
        return {"jvp": trace_closed(pushed, avals + select(active, avals))}
    graph, wanted = trace_closed(forward, avals), [aval if flag else None for aval, flag in zip(avals, active)]
    return {"forward": graph, "backward": _traced_backward(found[0], graph.out_avals[len(outputs) :], outputs, wanted)}


def _stored_rule(params: dict[str, Any], name: str, graphs: dict[str, Any]) -> Rule:
    avals, outputs = params["call_jaxpr"].in_avals, params["call_jaxpr"].out_avals
    flowing, active = _inexact(outputs), _inexact(avals, 0 if graphs["jvp"] else params["num_consts"])

    def refuse(*args: Any) -> NoReturn:
        raise ProgramError(
            ErrorKind.MissingRule,
            f"This derivative of {name} was not stored: custom rules are kept to order {STORED_ORDER}, if they are "
            "plain array code, and for the function's own arguments. Differentiate before storing the program.",
        )

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results, pushed = split_list(graphs["jvp"](*primals, *_dense(active, tangents)), len(outputs))
        return results, _with_zeros(flowing, outputs, pushed)

    def forward(primals: Sequence[Any], perturbed: Sequence[bool]) -> tuple[list[Any], list[Any], Any]:
        if any(perturbed[: params["num_consts"]]):
            refuse()
        results, residuals = split_list(graphs["forward"](*primals), len(outputs))
        return results, residuals, backward

    def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return _with_zeros(active, avals, graphs["backward"](*residuals, *_dense(flowing, cotangents)))

    rule: Any = ForwardRule(refuse, name)
    if graphs["jvp"]:
        check_types(name, graphs["jvp"].in_avals, avals + select(active, avals))
        check_types(name, graphs["jvp"].out_avals, outputs + select(flowing, outputs))
        rule = ForwardRule(jvp, name)
    elif graphs["forward"] or graphs["backward"]:
        results, residuals = split_list(graphs["forward"].out_avals, len(outputs))
        check_types(name, graphs["forward"].in_avals + results, avals + outputs)
        check_types(name, graphs["backward"].in_avals, residuals + select(flowing, outputs))
        check_types(name, graphs["backward"].out_avals, select(active, avals))
        rule = ReverseRule(forward, name)
    rule.graphs = graphs
    return rule


def _normal(x: Any) -> Any:
    """A parameter in the one form that the reader accepts for it."""
    if type(x) in (tuple, list):
        return tuple(map(_normal, x))
    if type(x) is lax.DotAlgorithm:
        return lax.DotAlgorithm(np.dtype(x[0]), np.dtype(x[1]), np.dtype(x[2]), *x[3:])
    return x.item() if isinstance(x, np.generic) else x


def to_plain(eqn: JaxprEqn) -> dict[str, Any]:
    """An equation's parameters as they are stored, but for the graphs of a custom derivative."""
    primitive = eqn.primitive
    params = {key: x if key == "metadata" else _normal(x) for key, x in eqn.params.items()}
    if isinstance(primitive, CustomCall):
        params.update(dict.fromkeys(RULE_GRAPHS), rule_name=params.pop("rule").name)
    elif primitive is custom_lin_p:
        residuals, tangents = split_list([x.aval for x in eqn.invars], params["num_res"])
        graph = getattr(params["bwd"], "graph", None)
        params["bwd"] = graph or _traced_backward(params["bwd"], residuals, params["out_avals"], tangents)
    elif primitive is remat_p:  # a policy changes what is kept in memory, but no value
        params["policy"] = next((name for name, policy in POLICIES.items() if policy is params["policy"]), None)
    return params


def from_plain(primitive: Primitive, params: dict[str, Any], avals: Sequence[Any]) -> dict[str, Any]:
    """The parameters of an equation on operands of these types."""
    if isinstance(primitive, CustomCall):
        name, graphs = params.pop("rule_name"), {key: params.pop(key) for key in RULE_GRAPHS}
        params["rule"] = _stored_rule(params, name, graphs)
    elif primitive is custom_lin_p:
        graph, flowing = params["bwd"], _inexact(params["out_avals"])
        residuals, tangents = split_list(avals, params["num_res"])
        check_types(primitive.name, graph.in_avals, residuals + select(flowing, params["out_avals"]))
        check_types(primitive.name, graph.out_avals, tangents)
        params["bwd"] = lambda saved, cotangents: graph(*saved, *_dense(flowing, cotangents))
        params["bwd"].graph = graph
    elif primitive is remat_p:
        params["policy"] = POLICIES.get(params["policy"])
    return params


def as_call(eqn: JaxprEqn) -> tuple[Primitive, dict[str, Any]] | None:
    """A call to the expansion of a primitive that the format does not list, which keeps its derivative rule."""
    primitive, expand = eqn.primitive, mlir.lowerings.get(eqn.primitive)
    if expand is None:
        return None
    if hasattr(primitive, "as_plain_call"):
        return primitive.as_plain_call(**eqn.params)

    def flat(result: Any) -> list[Any]:
        return list(result) if primitive.multiple_results else [result]

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return ad.jvp_flat(lambda *args: flat(primitive.bind(*args, **eqn.params)), primals, tangents)

    body = trace_closed(lambda *args: flat(expand(*args, **eqn.params)), [x.aval for x in eqn.invars])
    check_types(f"The expansion of {primitive.name}", body.out_avals, [x.aval for x in eqn.outvars])
    if ad.primitive_jvps.get(primitive) == getattr(primitive, "_expanded_jvp", False):
        return jit_p, {"jaxpr": body, "name": primitive.name}
    return custom_jvp_call_p, {"call_jaxpr": body, "rule": ForwardRule(jvp, primitive.name), "num_consts": 0}
