"""What the control-flow primitives share: tracing a user's function, checking its types, and reshaping its jaxpr."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._core import dtypes, hooks
from cotan._core.array import ArrayImpl, is_array_like, typeof
from cotan._core.avals import same_type
from cotan._core.caches import remember
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, Var, consts_to_inputs, jaxprs_in_params, memoised
from cotan._core.lists import either, partition, split_list
from cotan._core.primitive import Primitive
from cotan._core.source import with_user_line
from cotan._core.staging import DebugInfo, function_name, trace_closed, trace_to_jaxpr
from cotan._core.trace import state
from cotan._core.tree import PyTreeDef, leaf_paths, tree_flatten
from cotan.lax._convert import convert_element_type

_CACHED_TRACES = 64
_traces: "weakref.WeakKeyDictionary[Any, dict[Any, Body]]" = weakref.WeakKeyDictionary()


class Body(NamedTuple):
    """A traced function. Its jaxpr takes `consts`, the values that it closed over, before its arguments."""

    jaxpr: ClosedJaxpr
    consts: list[Any]
    out_tree: PyTreeDef


def _direct(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def trace_body(
    caller: str, function: Any, in_tree: PyTreeDef, avals: Sequence[Any], adapter: Callable[..., Any] = _direct
) -> Body:
    """Trace `adapter(function, *args)`, once for each set of types for as long as `function` lives."""
    key = (adapter, in_tree, settings.key, state.axes, *avals)
    try:
        # A callable that defines equality, such as a bound method, may equal one that behaves differently.
        cache = _traces.setdefault(function, {}) if type(function).__eq__ is object.__eq__ else {}
    except TypeError:
        cache = {}
    if (found := cache.get(key)) is not None:
        return found
    out_trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, out_tree = tree_flatten(adapter(function, *in_tree.unflatten(args)))
        out_trees.append(out_tree)
        for position, leaf in enumerate(leaves):
            if not is_array_like(leaf):
                raise TypeError(
                    with_user_line(
                        f"{caller}: {function_name(function)} returned {leaf!r:.200} of type {type(leaf)} as "
                        f"result{leaf_paths(out_tree)[position]}, which is not a valid JAX type. "
                        "Return arrays and numbers, or pytrees of them."
                    )
                )
        return leaves

    jaxpr, consts = trace_to_jaxpr(flat, avals, DebugInfo(caller, function))
    body = Body(consts_to_inputs(jaxpr), consts, out_trees[0])
    if all(type(x) is ArrayImpl for x in consts):
        remember(cache, key, body, _CACHED_TRACES)
    return body


def clear_traces() -> None:
    _traces.clear()


def require_callable(caller: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(with_user_line(f"{caller}: {name} must be callable, but got {function!r:.200}."))


def origin(jaxpr: ClosedJaxpr, position: int) -> str:
    """The user's line that computes an output, or nothing if no equation does."""
    atom = jaxpr.outvars[position]
    source = next((eqn.source_info for eqn in jaxpr.eqns if atom in eqn.outvars), None)
    return "" if source is None else f"{source.file}:{source.line}"


def trace_loop_body(
    caller: str,
    function: Any,
    carry: list[Any],
    carry_tree: PyTreeDef,
    trace: Callable[[list[Any]], tuple[Body, PyTreeDef]],
    paths: Callable[[PyTreeDef], list[str]] = leaf_paths,
) -> tuple[Body, list[Any]]:
    """Trace a loop's body and check its carry. Also gives the first carry, whose weak types may have had to adapt.

    `trace(carry types)` gives the body and the structure of the carry that it returns, first among its outputs.
    """
    for _ in range(len(carry) + 1):
        body, returned_tree = trace([x.aval for x in carry])
        if returned_tree != carry_tree:
            raise TypeError(
                with_user_line(
                    f"{caller}: carry input and carry output must have the same pytree structure, but the carry "
                    f"enters {function_name(function)} as {carry_tree} and leaves as {returned_tree}.\n"
                    "Each step feeds the next, so return the same containers, with the same keys, as came in."
                )
            )
        adapted = [_adapt(x, aval) for x, aval in zip(carry, body.jaxpr.out_avals)]
        if all(new is old for new, old in zip(adapted, carry)):
            break
        carry = adapted
    for position, (x, aval) in enumerate(zip(carry, body.jaxpr.out_avals)):
        if not same_type(x.aval, aval):
            name, line, after = "carry" + paths(carry_tree)[position], origin(body.jaxpr, position), aval.str_short()
            raise TypeError(
                with_user_line(
                    f"{caller}: {name} enters {function_name(function)} as {x.aval.str_short()} but leaves as {after}."
                    + (f"\nThe new value comes from {line}." if line else "")
                    + "\nEach step feeds the next, so carry input and carry output must have equal types. "
                    f"Start {name} as {after}, or convert it before returning."
                )
            )
    return body, carry


def _adapt(x: Any, returned: Any) -> Any:
    if returned.vma:  # under shard_map, a carry that comes to differ between devices does so from the start
        x = hooks.conform(x, returned, False)
    if not x.aval.weak_type or x.aval.dtype == returned.dtype or returned.kind not in "iufc":
        return x
    dtype = dtypes.result_type(x, returned)
    return x if dtype == x.aval.dtype else convert_element_type(x, dtype)


def check_types(name: str, found: Sequence[Any], expected: Sequence[Any]) -> None:
    """The check in a shape rule: compiled code trusts that a jaxpr gets the types it was traced for."""
    if len(found) != len(expected) or not all(map(same_type, found, expected)):
        raise TypeError(f"{name}: expected values of types {list(expected)}, but got {list(found)}.")


def rewired(
    jaxpr: ClosedJaxpr, invars: Sequence[Any] | None = None, outvars: Sequence[Any] | None = None
) -> ClosedJaxpr:
    """The same equations with other lists of inputs or outputs."""
    invars, outvars = jaxpr.invars if invars is None else invars, jaxpr.outvars if outvars is None else outvars
    return jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(invars=invars, outvars=outvars))


@memoised
def _taking(jaxpr: ClosedJaxpr, positions: Sequence[int], const_avals: Sequence[Any]) -> ClosedJaxpr:
    own = dict(zip(positions, jaxpr.invars))
    consts = [own.get(position) or Var(aval) for position, aval in enumerate(const_avals)]
    return rewired(jaxpr, consts + jaxpr.invars[len(positions) :])


def share_constants(traced: Sequence[Body]) -> tuple[list[Any], tuple[ClosedJaxpr, ...]]:
    """The constants of several bodies, each once, and the bodies' jaxprs changed to take them all."""
    consts = {id(x): x for body in traced for x in body.consts}
    positions, avals = {key: position for position, key in enumerate(consts)}, [x.aval for x in consts.values()]
    jaxprs = tuple(_taking(body.jaxpr, [positions[id(x)] for x in body.consts], avals) for body in traced)
    return list(consts.values()), jaxprs


@memoised
def carrying(jaxpr: ClosedJaxpr, moved: Sequence[bool], num_carry: int, num_ys: int) -> ClosedJaxpr:
    """A discharged body in which the flagged constants, whose new values follow its ys, are the last carries."""
    consts, carry, xs = split_list(jaxpr.invars, len(moved), num_carry)
    consts, carried = partition(moved, consts)
    carry_out, ys, carried_out, rest = split_list(jaxpr.outvars, num_carry, num_ys, len(carried))
    return rewired(jaxpr, consts + carry + carried + xs, carry_out + carried_out + ys + rest)


def settle(flags: Sequence[bool], spread: Callable[[list[bool]], Sequence[bool]]) -> list[bool]:
    """The least superset of a carry's flags to which one more step of the loop, `spread`, adds nothing."""
    flags = list(flags)
    while (grown := either(flags, spread(flags)[: len(flags)])) != flags:
        flags = grown
    return flags


@memoised
def without_effects(jaxpr: Any) -> Any:
    """A jaxpr, open or closed, without the equations that are there only for their effects."""
    if type(jaxpr) is ClosedJaxpr:
        return jaxpr.replace(jaxpr=without_effects(jaxpr.jaxpr)) if jaxpr.effects else jaxpr

    def silenced(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(silenced, value))
        return without_effects(value) if isinstance(value, (Jaxpr, ClosedJaxpr)) else value

    eqns = []
    for eqn in jaxpr.eqns:
        if eqn.effects and not eqn.outvars:
            continue
        if eqn.effects and any(jaxprs_in_params(eqn.params)):
            params = {name: silenced(value) for name, value in eqn.params.items()}
            eqn = eqn.replace(params=params, effects=frozenset().union(*[x.effects for x in jaxprs_in_params(params)]))
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)


def interpreting() -> bool:
    return settings.cotan_interpret or settings.jax_disable_jit


@memoised
def _one_equation(body: ClosedJaxpr, primitive: Primitive, avals: Sequence[Any], params: Sequence[Any]) -> ClosedJaxpr:
    return trace_closed(lambda *args: primitive.bind(*args, **dict(params)), avals)


def run_compiled(primitive: Primitive, body: ClosedJaxpr, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Run a loop as a program of its own, which is compiled once for as long as its body lives."""
    return hooks.execute(_one_equation(body, primitive, [typeof(x) for x in args], list(params.items())), args)


def with_types(values: Sequence[Any], avals: Sequence[Any]) -> list[ArrayImpl]:
    """New arrays with the weak types that a shape rule promised. Donating one spares the input that it may repeat."""
    return [x._alias(aval) for x, aval in zip(values, avals, strict=True)]


@memoised
def lift_constant_carries(jaxpr: ClosedJaxpr, num_consts: int, num_carry: int) -> tuple[ClosedJaxpr, list[bool]]:
    """Make constants, after the others, of the carries that a body hands on untouched; and say which those were."""
    consts, carry = jaxpr.invars[:num_consts], jaxpr.invars[num_consts : num_consts + num_carry]
    constant = [var is atom for var, atom in zip(carry, jaxpr.outvars)]
    if not any(constant):
        return jaxpr, constant
    ordered = [var for wanted in (True, False) for var, flag in zip(carry, constant) if flag is wanted]
    outvars = [atom for atom, flag in zip(jaxpr.outvars, constant) if not flag] + jaxpr.outvars[num_carry:]
    return rewired(jaxpr, consts + ordered + jaxpr.invars[num_consts + num_carry :], outvars), constant
