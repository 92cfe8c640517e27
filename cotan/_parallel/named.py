"""The named axes that each value has in a function that `xmap` is tracing.

They are not in types. They are read off the program that has been recorded so far, as `vmap` will later find them.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, memoised
from cotan._core.lists import split_list
from cotan._core.source import with_user_line
from cotan._core.staging import JitTracer
from cotan._core.trace import state
from cotan.interpreters import ad, batching
from cotan.lax._axis_names import Part, listed
from cotan.lax._collectives import AllGather, AllReduce, Collective

Parts = frozenset[Part]
_NONE: Parts = frozenset()
_CALLED = {"jit": "jaxpr", "remat2": "jaxpr", "shard_map": "jaxpr"}
_CALLED |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def together(parts: Iterable[Part]) -> Parts:
    """The axes of one value, which must not share a resource: a device would hold only a diagonal block."""
    found, users = frozenset(parts), dict[Any, Part]()
    for part in found:
        for resource in part.resources:
            if (other := users.setdefault(resource, part)) is not part:
                first, second = sorted(map(repr, (other, part)))
                raise ValueError(
                    with_user_line(
                        f"xmap: the axes {first} and {second} meet in one value, so they cannot share a resource, but "
                        f"both have {resource!r}. Reduce over one of them first, or give it another resource."
                    )
                )
    return found


def _settled(body: ClosedJaxpr, consts: list[Parts], carry: list[Parts], xs: list[Parts]) -> list[Parts]:
    """For a loop: its carries, with every axis that they come to have, and then its body's other outputs."""
    while True:
        outputs = _through(body, consts + carry + xs)
        widened = [together(before | after) for before, after in zip(carry, outputs)]
        if widened == carry:
            return carry + outputs[len(carry) :]
        carry = widened


def _after(eqn: JaxprEqn, given: list[Parts]) -> list[Parts]:
    primitive, params = eqn.primitive, eqn.params
    if primitive.name in _CALLED:
        return _through(params[_CALLED[primitive.name]], given)
    if primitive.name == "optimization_barrier":
        return given
    if primitive.name == "scan":
        return _settled(params["jaxpr"], *split_list(given, params["num_consts"], params["num_carry"]))
    if primitive.name == "while":
        test_consts, consts, carry = split_list(given, params["cond_nconsts"], params["body_nconsts"])
        while True:
            carry = _settled(params["body_jaxpr"], consts, carry, [])
            (test,) = _through(params["cond_jaxpr"], test_consts + carry)
            if all(test <= parts for parts in carry):
                return carry
            carry = [together(parts | test) for parts in carry]
    if primitive.name == "cond":
        # Under an index that has an axis, every branch runs for each of its entries.
        operands = [together(parts | given[0]) for parts in given[1:]]
        columns = zip(*[_through(branch, operands) for branch in params["branches"]])
        return [together(given[0].union(*column)) for column in columns]
    if isinstance(primitive, Collective):
        over = {name for name in listed(params[primitive.names_param]) if type(name) is Part}
        met = together(over.union(*given))
        removes = isinstance(primitive, (AllReduce, AllGather)) and params["axis_index_groups"] is None
        return [met - over if removes else met]
    return [together(_NONE.union(*given))] * len(eqn.outvars)


def _follow(eqns: Sequence[JaxprEqn], known: dict[Any, Parts]) -> None:
    outer = state.source
    try:
        for eqn in eqns:
            state.source = eqn.source_info or outer
            known.update(zip(eqn.outvars, _after(eqn, [known.get(atom, _NONE) for atom in eqn.invars])))
    finally:
        state.source = outer


@memoised
def _through(jaxpr: ClosedJaxpr, inputs: Sequence[Parts]) -> list[Parts]:
    known: dict[Any, Parts] = dict(zip(jaxpr.invars, inputs, strict=True))
    _follow(jaxpr.eqns, known)
    return [known.get(atom, _NONE) for atom in jaxpr.outvars]


class _Progress:
    """What is known of the variables of one trace, and how many of its constants and equations that covers."""

    def __init__(self) -> None:
        self.known: dict[Any, Parts] = {}
        self.consts = self.eqns = 0


_traces: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


def declare(x: JitTracer, parts: Iterable[Part]) -> None:
    """Say which axes an input of the program that is being recorded has."""
    _traces.setdefault(x._trace, _Progress()).known[x._var] = together(parts)


def catch_up(trace: Any) -> dict[Any, Parts]:
    """The axes of every variable that a trace has so far. It is an error if two that share a resource have met."""
    done = _traces.setdefault(trace, _Progress())
    done.known.update(zip(trace.constvars[done.consts :], map(parts_of, trace.consts[done.consts :])))
    _follow(trace.eqns[done.eqns :], done.known)
    done.consts, done.eqns = len(trace.consts), len(trace.eqns)
    return done.known


def parts_of(x: Any) -> Parts:
    """The named axes of a value."""
    while isinstance(x, (batching.BatchTracer, ad.JVPTracer)):
        x = x.primal if isinstance(x, ad.JVPTracer) else x.val
    return catch_up(x._trace).get(x._var, _NONE) if isinstance(x, JitTracer) else _NONE
