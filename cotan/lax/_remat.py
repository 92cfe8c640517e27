"""Rematerialisation: a call whose derivative computes its residuals again, in place of storing them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray, unmapped_aval
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, memoised
from cotan._core.lists import merge, negated, partition, select, split_list
from cotan._core.primitive import no_effects
from cotan._core.staging import trace_closed
from cotan.interpreters import partial_eval as pe
from cotan.lax._barrier import optimization_barrier
from cotan.lax._bodies import rewired, with_types
from cotan.lax._builtin import Builtin
from cotan.lax._call import Jit

Policy = Callable[..., Any]  # (primitive, *avals, **params) -> whether an equation's outputs may be stored


class _Choice(NamedTuple):
    name: str

    def __bool__(self) -> bool:
        return self.name == "Saveable"

    def __repr__(self) -> str:
        return self.name


Saveable, Recompute = _Choice("Saveable"), _Choice("Recompute")


class Name(Builtin):
    """A label that a policy can look for. Tangents do not carry it."""

    def abstract(self, x: Any, *, name: str) -> Any:
        return x

    def expand(self, x: Any, *, name: str) -> Any:
        return x

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, name: str) -> tuple[Any, Any]:
        return self.bind(*primals, name=name), tangents[0]

    def transpose(self, cotangent: Any, x: Any, *, name: str) -> list[Any]:
        return [cotangent]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, name: str) -> tuple[Any, Any]:
        return self.bind(*args, name=name), dims[0]


name_p = Name("name")


def _split_branches(branches: Sequence[ClosedJaxpr], policy: Policy | None) -> tuple[Any, Any, list[Any]]:
    """`_split_by_policy` for a `cond`. A branch stores zeros in the places of the others' values."""
    parts = [_split_by_policy(branch, policy) for branch in branches]
    count = len(branches[0].outvars)
    groups = [storing.out_avals[count:] for storing, _ in parts]

    def widened(number: int) -> tuple[ClosedJaxpr, ClosedJaxpr]:
        storing, loading = parts[number]
        before, after = sum(groups[:number], []), sum(groups[number + 1 :], [])

        def padded(*args: Any) -> list[Any]:
            outputs, own = split_list(storing(*args), count)
            return [*outputs, *map(hooks.zeros, before), *own, *map(hooks.zeros, after)]

        inputs, own = split_list(loading.invars, len(storing.invars))
        invars = [*inputs, *map(Var, before), *own, *map(Var, after)]
        return trace_closed(padded, storing.in_avals), rewired(loading, invars)

    storing, loading = zip(*map(widened, range(len(parts))))
    return storing, loading, sum(groups, [])


def _split_equation(eqn: JaxprEqn, policy: Policy | None) -> tuple[JaxprEqn, JaxprEqn, list[Var]]:
    """`_split_by_policy` for a call, a `scan` or a `cond`: its two equations, and the variables between them."""
    key = "branches" if eqn.primitive.name == "cond" else "jaxpr"
    if key == "branches":
        storing, loading, avals = _split_branches(eqn.params[key], policy)
    else:
        storing, loading = _split_by_policy(eqn.params[key], policy)
        avals = storing.out_avals[len(eqn.outvars) :]
    if eqn.primitive.name == "scan":
        avals = [unmapped_aval(eqn.params["length"], 0, aval) for aval in avals]
    extra = [Var(aval) for aval in avals]
    first = eqn.replace(outvars=[*eqn.outvars, *extra], params=eqn.params | {key: storing})
    return (
        first,
        eqn.replace(invars=[*eqn.invars, *extra], params=eqn.params | {key: loading}, effects=no_effects),
        extra,
    )


def _split_by_rule(eqn: JaxprEqn, policy: Policy | None) -> tuple[list[JaxprEqn], list[JaxprEqn], list[Var]]:
    """`_split_by_policy` for a primitive with a rule of its own. All its inputs are known, and can be had again."""
    rule, count = pe.partial_eval_jaxpr_custom_rules[eqn.primitive], len(eqn.invars)
    first, again, _, available, residuals = rule(
        policy or (lambda *_, **__: False), [False] * count, [True] * count, eqn
    )
    kept = [var for var, flag in zip(eqn.outvars, available, strict=True) if not flag]
    if again is not None:  # a variable is either stored or computed again
        kept += [var for var in residuals if var not in eqn.invars and var not in kept]
        again = again.replace(outvars=[Var(var.aval) if var in kept else var for var in again.outvars])
    return [first], [] if again is None else [again], kept


@memoised
def _split_by_policy(jaxpr: ClosedJaxpr, policy: Policy | None) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The program with what may be stored as extra outputs, and the program that takes those as extra inputs."""
    first: list[JaxprEqn] = []
    again: list[JaxprEqn] = []
    stored: list[Var] = []
    rules = pe.partial_eval_jaxpr_custom_rules
    for eqn in jaxpr.eqns:
        if eqn.primitive in rules:
            forwards, backwards, extra = _split_by_rule(eqn, policy)
            first += forwards
            again += backwards
            stored += extra
            continue
        if eqn.primitive.name in ("jit", "scan", "cond") and (policy is not None or eqn.effects or rules):
            storing, loading, extra = _split_equation(eqn, policy)
            first.append(storing)
            again.append(loading)
            stored += extra
            continue
        first.append(eqn)
        # An effect must not happen twice.
        if eqn.effects or (policy is not None and policy(eqn.primitive, *[x.aval for x in eqn.invars], **eqn.params)):
            stored += [var for var in eqn.outvars if isinstance(var.aval, ShapedArray)]
        else:
            again.append(eqn)
    return (
        jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=first, outvars=[*jaxpr.outvars, *stored])),
        jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=again, invars=[*jaxpr.invars, *stored])),
    )


@memoised
def _split(
    jaxpr: ClosedJaxpr, unknowns: Sequence[bool], policy: Policy | None
) -> tuple[ClosedJaxpr, ClosedJaxpr, list[bool], list[bool]]:
    """Partial evaluation that stores only what the policy allows.

    Gives a jaxpr from the known inputs to (known outputs, stored values); one from (the known inputs that it needs,
    stored values, unknown inputs) to the unknown outputs; which known inputs it needs; and which outputs are unknown.
    """
    known, unknown, unknowns_out, residual_avals = pe.partial_eval_jaxpr_nounits(jaxpr, unknowns, False)
    count = len(known.outvars) - len(residual_avals)
    is_residual = [position >= count for position in range(len(known.outvars))]
    storing, loading = _split_by_policy(known, policy)
    loading, used = pe.dce_closed_jaxpr(loading, is_residual)
    used_inputs, used_stored = split_list(used, len(known.invars))
    storing, _ = pe.dce_closed_jaxpr(storing, negated(is_residual) + used_stored, True)

    def later(*args: Any) -> list[Any]:
        available, tangents = split_list(args, len(loading.invars))
        return unknown(*loading(*available), *tangents)

    return storing, trace_closed(later, loading.in_avals + select(unknowns, jaxpr.in_avals)), used_inputs, unknowns_out


class Remat(Jit):
    """`differentiated` marks the second computation, which the compiler must not merge with the first."""

    def evaluate(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return with_types(jaxpr(*args), jaxpr.out_avals)

    def expand(self, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        if params["differentiated"] and params["prevent_cse"]:
            # The cotangents pass the barrier too, so the work waits until the backward pass gets here.
            is_array = [isinstance(typeof(x), ShapedArray) for x in args]
            others, arrays = partition(is_array, args)
            return jaxpr(*merge(is_array, others, optimization_barrier(arrays)))
        return jaxpr(*args)

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        unknowns = [trace.owns(x) for x in args]
        known_args, unknown_args = partition(unknowns, args)
        now, later, needed, unknowns_out = _split(jaxpr, unknowns, params["policy"])
        known_outputs, stored = split_list(now(*known_args), unknowns_out.count(False))
        inputs = [*select(needed, known_args), *stored, *unknown_args]
        staged = trace.stage(self, inputs, params | {"jaxpr": later, "differentiated": True})
        return merge(unknowns_out, known_outputs, staged)


remat_p = Remat("remat2")
