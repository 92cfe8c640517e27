"""Where translating for a GPU differs from translating for a CPU."""

from collections.abc import Callable, Mapping
from typing import Any

from cotan._backends.cuda import products, scattering
from cotan._backends.cuda.expansions import EXPANSIONS
from cotan._backends.cuda.merging import MergePass
from cotan._backends.cuda.plan import Routine
from cotan._compiler.translate.walker import Parts, Rules, Walker, expansion
from cotan._core.jaxpr import JaxprEqn
from cotan.interpreters import mlir


class _Declined(Exception):
    pass


def _expanding(*functions: Any) -> Callable[..., Any]:
    """A rule that uses the first of some expansions that does not return `NotImplemented`."""
    traced: dict[Any, Any] = {}

    def expand(*args: Any, **params: Any) -> Any:
        for function in functions:
            if (result := function(*args, **params)) is not NotImplemented:
                return result
        raise _Declined

    def rule(w: Walker, eqn: JaxprEqn, *args: Parts) -> Any:
        avals = [x.aval for x in eqn.invars]
        key = (*avals, *(value if type(value) in (int, bool, str) else id(value) for value in eqn.params.values()))
        if key not in traced:
            try:
                traced[key] = eqn, expansion(expand, eqn, avals)
            except _Declined:
                traced[key] = eqn, None
        if (jaxpr := traced[key][1]) is None:
            return None
        results = w.walk(jaxpr, args)
        return results if eqn.primitive.multiple_results else results[0]

    return rule


def _scatter_add(in_place: Callable[..., Any]) -> Callable[..., Any]:
    """A constant is not in memory yet, so an update to it saves nothing by being made in place."""
    comparing = _expanding(scattering.add_by_comparing)

    def rule(w: Walker, eqn: JaxprEqn, x: Parts, *rest: Parts) -> Any:
        return (x[0].op == "const" and comparing(w, eqn, x, *rest)) or in_place(w, eqn, x, *rest)

    return rule


def _unfilled(w: Walker, eqn: JaxprEqn) -> Parts:
    aval = eqn.outvars[0].aval
    return w.unpacked(w.stored("empty", aval, None), aval)


def _foreign_call(w: Walker, eqn: JaxprEqn, *args: Parts) -> None:
    if not isinstance(function := eqn.params["function"], (Routine, MergePass)):
        place = f"\nAt {eqn.source_info}." if eqn.source_info else ""
        raise NotImplementedError(
            f"This operation needs {function.name}, a routine that runs only on the CPU. Put its operands there with "
            f'device_put(x, devices("cpu")[0]), and call it outside the GPU\'s jitted function.{place}'
        )


def rules_with(expansions: Mapping[str, Callable[..., Any]]) -> Rules:
    """The GPU's rules. `expansions`, by primitive name, come before its own, and may return `NotImplemented`."""
    tables = expansions, _for_accelerators(), EXPANSIONS, scattering.EXPANSIONS
    names = dict.fromkeys(name for table in tables for name in table)
    rules = {name: _expanding(*(table[name] for table in tables if name in table)) for name in names}
    own: Rules = {"dot_general": products.dot_general, "scatter": scattering.scatter, "unfilled": _unfilled}
    return rules | own | {"scatter-add": _scatter_add(rules["scatter-add"]), "foreign_call": _foreign_call}


def _for_accelerators() -> dict[str, Callable[..., Any]]:
    found = {primitive.name: getattr(primitive, "expand_on_accelerator", None) for primitive in mlir.lowerings}
    return {name: function for name, function in found.items() if function is not None}
