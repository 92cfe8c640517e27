"""Where translating for a GPU differs from translating for a CPU."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from cotan._backends.cuda import products
from cotan._backends.cuda.expansions import EXPANSIONS, unfilled
from cotan._backends.cuda.merging import MergePass
from cotan._backends.cuda.plan import Routine
from cotan._backends.cuda.planning import may_clash
from cotan._compiler import index as ix
from cotan._compiler.graph import Graph, Layout, Node, Update
from cotan._compiler.translate.walker import RULES, Parts, Rules, Walker, expansion
from cotan._core.jaxpr import JaxprEqn
from cotan.interpreters import mlir

__all__ = ["rules_with", "unfilled"]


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


def _last_of_duplicates(graph: Graph, update: Node, window: tuple[int, ...]) -> Node:
    """Which of a scatter's elements no later one overwrites. All that differ only in `window` share the answer."""
    _, values, mask, *starts = update.args
    shape = tuple(1 if axis in window else size for axis, size in enumerate(values.shape))
    mask, *starts = (graph.view(x, shape, Layout(ix.row_major(x.shape))) if x.shape else x for x in (mask, *starts))
    strides, offset, moves = update.attr.layout
    strides = tuple(stride * (size > 1) for stride, size in zip(strides, shape))
    gap = math.gcd(offset, *strides, *(stride for stride, _ in moves)) or update.size
    layout = Layout(tuple(n // gap for n in strides), offset // gap, tuple((n // gap, limit) for n, limit in moves))
    dtype = "i32" if values.size < 2**31 else "i64"
    numbers = graph.reshape(graph.node("iota", (), (math.prod(shape),), dtype), shape)
    # Only the places that are written to are cleared, so that the cost does not grow with the target.
    latest = graph.fresh("empty", (), (-(-update.size // gap),), dtype)
    latest = graph.update(latest, graph.const(0, dtype, shape), Update(layout), starts)
    latest = graph.update(latest, numbers, Update(layout, "max"), starts, mask)
    is_last = graph.apply("eq", graph.view(latest, shape, layout, starts), numbers)
    return graph.broadcast(graph.apply("and", mask, is_last), values.shape)


def _scatter(w: Walker, eqn: JaxprEqn, x: Parts, indices: Parts, updates: Parts) -> Parts | None:
    """Of updates to one place the last wins, as on the CPU, although threads write in no order."""
    results, numbers = RULES["scatter"](w, eqn, x, indices, updates), eqn.params["dimension_numbers"]
    if results is None or results is x or eqn.params["unique_indices"] or not may_clash(results[0]):
        return results
    apart = set(numbers.scatter_dims_to_operand_dims) <= set(numbers.inserted_window_dims)
    mask = _last_of_duplicates(w.graph, results[0], tuple(numbers.update_window_dims) * apart)
    return tuple(w.graph.update(old, new.args[1], new.attr, new.args[3:], mask) for old, new in zip(x, results))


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
    tables = expansions, _for_accelerators(), EXPANSIONS
    names = dict.fromkeys(name for table in tables for name in table)
    rules = {name: _expanding(*(table[name] for table in tables if name in table)) for name in names}
    own = {"dot_general": products.dot_general, "scatter": _scatter, "unfilled": _unfilled}
    return rules | own | {"foreign_call": _foreign_call}


def _for_accelerators() -> dict[str, Callable[..., Any]]:
    found = {primitive.name: getattr(primitive, "expand_on_accelerator", None) for primitive in mlir.lowerings}
    return {name: function for name, function in found.items() if function is not None}
