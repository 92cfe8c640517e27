"""Giving values to the size variables of a jaxpr."""

from collections.abc import Callable, Mapping
from typing import Any

from cotan._core.avals import AbstractValue, ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var, all_equations
from cotan._core.symbolic.dim import Dim, SymbolicDim, evaluate, variable

SIZED_CALL = "sized_call"  # the primitive whose jaxpr has variables of its own


def sized_aval(aval: Any, sizes: Mapping[str, Dim]) -> Any:
    """A type with values for its size variables."""
    if SymbolicDim not in map(type, getattr(aval, "shape", ())):
        return aval
    if type(aval) is not ShapedArray:  # a reference
        return type(aval)(sized_aval(aval.inner_aval, sizes))
    return aval.update(shape=tuple(evaluate(dim, sizes) for dim in aval.shape), sharding=aval._sharding)


class _Specializer:
    def __init__(self, sizes: Mapping[str, Dim]) -> None:
        self.sizes = sizes
        self.done: dict[Any, Any] = {}  # a jaxpr that is called many times stays one jaxpr

    def once(self, key: Any, function: Callable[[], Any]) -> Any:
        if key not in self.done:
            self.done[key] = function()
        return self.done[key]

    def value(self, x: Any) -> Any:
        if type(x) is SymbolicDim:
            return self.once(x, lambda: evaluate(x, self.sizes))
        if isinstance(x, AbstractValue):
            return self.once(x, lambda: sized_aval(x, self.sizes))
        if type(x) is ClosedJaxpr:
            return self.once(x, lambda: ClosedJaxpr(self.value(x.jaxpr), x.consts))
        if type(x) is Jaxpr:
            return self.once(x, lambda: self.jaxpr(x))
        if isinstance(x, (tuple, list)):
            items = [self.value(item) for item in x]
            if any(new is not old for new, old in zip(items, x)):
                return x._make(items) if hasattr(x, "_make") else type(x)(items)
        return x

    def jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        renamed: dict[Var, Var] = {}

        def define(variables: Any) -> list[Var]:
            renamed.update({var: type(var)(self.value(var.aval)) for var in variables})
            return [renamed[var] for var in variables]

        constvars, invars = define(jaxpr.constvars), define(jaxpr.invars)
        eqns = [
            self.equation(eqn.replace(invars=[renamed.get(x, x) for x in eqn.invars], outvars=define(eqn.outvars)))
            for eqn in jaxpr.eqns
        ]
        return Jaxpr(constvars, invars, [renamed.get(x, x) for x in jaxpr.outvars], eqns, debug_info=jaxpr.debug_info)

    def equation(self, eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name == SIZED_CALL:
            eqn.primitive, eqn.params = eqn.primitive.as_plain_call(  # type: ignore[attr-defined]
                **eqn.params | {"sizes": self.value(eqn.params["sizes"])}
            )
        else:
            eqn.params = {name: self.value(value) for name, value in eqn.params.items()}
        # Compiled code trusts the types, so they are checked again, with the rules that sizes of 0 and 1 may meet.
        found = eqn.primitive.infer([atom.aval for atom in eqn.invars], eqn.params)[0]
        for aval, var in zip(found if eqn.primitive.multiple_results else [found], eqn.outvars, strict=True):
            if getattr(aval, "shape", None) != getattr(var.aval, "shape", None):
                raise TypeError(f"With the sizes {dict(self.sizes)}, {eqn.primitive} gives {aval} and not {var.aval}.")
        return eqn


def specialize(jaxpr: ClosedJaxpr, sizes: Mapping[str, Dim]) -> ClosedJaxpr:
    """The jaxpr with a value for each size variable. The values are ints, or symbolic sizes of any scope."""
    return _Specializer(sizes).value(jaxpr)


def without_sized_calls(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, in which every call has the sizes of its caller."""
    if not any(eqn.primitive.name == SIZED_CALL for eqn in all_equations(jaxpr.jaxpr, SIZED_CALL)):
        return jaxpr
    return specialize(
        jaxpr, {name: variable(name, dim.scope) for dim in symbolic_sizes(jaxpr) for name in dim.variables}
    )


def symbolic_shapes(jaxpr: ClosedJaxpr) -> list[tuple[Dim, ...]]:
    """The distinct shapes, of all the values in a jaxpr, that have a symbolic size."""
    if symbolic_shapes not in jaxpr.memo:
        variables = [*jaxpr.invars, *(var for eqn in all_equations(jaxpr.jaxpr, SIZED_CALL) for var in eqn.outvars)]
        shapes = dict.fromkeys(getattr(var.aval, "shape", ()) for var in variables)
        jaxpr.memo[symbolic_shapes] = [shape for shape in shapes if SymbolicDim in map(type, shape)]
    return jaxpr.memo[symbolic_shapes]


def symbolic_sizes(jaxpr: ClosedJaxpr) -> set[SymbolicDim]:
    """The symbolic sizes in a jaxpr's shapes and parameters."""
    pending: list[Any] = [tuple(eqn.params.values()) for eqn in all_equations(jaxpr.jaxpr, SIZED_CALL)]
    pending += symbolic_shapes(jaxpr)
    found = set()
    while pending:
        if type(value := pending.pop()) is SymbolicDim:
            found.add(value)
        elif isinstance(value, (tuple, list)):
            pending += value
    return found
