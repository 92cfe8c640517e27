"""The first pass: a copy of a program without calls, in which no variable is shared between two uses of a body."""

import functools
from collections.abc import Sequence
from typing import Any

from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from cotan._core.sharding import ambiguity_allowed
from cotan._core.staging import trace_closed
from cotan._parallel.relations import has_relation
from cotan.interpreters import mlir

# The primitives that keep their bodies, and the parameters that hold those.
BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",), "shard_map": ("jaxpr",)}
# Primitives without a relation whose expansions split well.
_EXPANDED = {"random_bits", "random_split", "name", "stage", "copy", "device_put"}


def plain(aval: Any) -> Any:
    """A type without its sharding and varying axes."""
    return aval.update(sharding=None, vma=frozenset()) if aval._sharding is not None or aval.vma else aval


def _contents(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The program that should replace an equation, if any."""
    primitive = eqn.primitive
    if primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    if primitive.name in BODIES or has_relation(primitive) or (lowering := mlir.lowerings.get(primitive)) is None:
        return None
    if primitive.name not in _EXPANDED and not any(jaxprs_in_params(eqn.params)):
        return None
    expand = functools.partial(lowering, **eqn.params)
    with ambiguity_allowed(True):
        flat = expand if primitive.multiple_results else lambda *args: [expand(*args)]
        return trace_closed(flat, [plain(atom.aval) for atom in eqn.invars])


class _Copy:
    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Any] = {}

    def inline(self, closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        env = {var: Var(var.aval) for var in closed.jaxpr.constvars}
        self.consts.update(zip(env.values(), closed.consts))
        env.update(zip(closed.invars, args, strict=True))
        for eqn in closed.eqns:
            inputs = [x if type(x) is Literal else env[x] for x in eqn.invars]
            if (contents := _contents(eqn)) is not None:
                env.update(zip(eqn.outvars, self.inline(contents, inputs), strict=True))
                continue
            outputs = [Var(var.aval) for var in eqn.outvars]
            bodies = {name: _flat_bodies(eqn.params[name]) for name in BODIES.get(eqn.primitive.name, ())}
            self.eqns.append(eqn.replace(invars=inputs, outvars=outputs, params=eqn.params | bodies))
            env.update(zip(eqn.outvars, outputs))
        return [x if type(x) is Literal else env[x] for x in closed.outvars]


def _flat_bodies(bodies: Any) -> Any:
    return flatten(bodies) if isinstance(bodies, ClosedJaxpr) else tuple(map(flatten, bodies))


def flatten(closed: ClosedJaxpr) -> ClosedJaxpr:
    copy, invars = _Copy(), [Var(aval) for aval in closed.in_avals]
    outvars = copy.inline(closed, invars)
    return ClosedJaxpr(Jaxpr(copy.consts, invars, outvars, copy.eqns), copy.consts.values())
