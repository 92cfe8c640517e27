"""Functions that say for themselves what `vmap` does with them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan._core.array import typeof
from cotan._core.avals import same_type, unmapped_aval
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import merge, partition, select, split_list
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.trace import set_current_trace
from cotan._core.tree import PyTreeDef, broadcast_prefix, tree_flatten
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.interpreters._tracing import trace_tree
from cotan.lax._builtin import Builtin
from cotan.lax._custom_call import Closure

__all__ = ["custom_vmap", "sequential_vmap"]

# (size, which inputs are batched, inputs) -> (outputs, which of them are batched). Batches lie along axis 0.
_FlatRule = Callable[[int, Sequence[bool], Sequence[Any]], tuple[list[Any], list[bool]]]


def _by_default(call: ClosedJaxpr, size: int, batched: Sequence[bool], args: Sequence[Any]) -> tuple[Any, Any]:
    dims = [0 if flag else None for flag in batched]
    outputs, out_dims = batching.batch_flat(call, batching.AxisData(None, size), args, dims)
    moved = batching.batches_in_front(outputs, out_dims)
    return moved, [dim is not None for dim in out_dims]


class _CustomVmapCall(Builtin):
    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, call: ClosedJaxpr, rule: _FlatRule) -> list[Any]:
        return call.out_avals

    def effects(self, *avals: Any, call: ClosedJaxpr, rule: _FlatRule) -> frozenset[Any]:
        return call.effects

    def expand(self, *args: Any, call: ClosedJaxpr, rule: _FlatRule) -> list[Any]:
        return call(*args)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, call: ClosedJaxpr, rule: _FlatRule) -> Any:
        moved = batching.batches_in_front(args, dims)
        outputs, batched = rule(batching.batch_size(args, dims), [dim is not None for dim in dims], moved)
        return outputs, [0 if flag else None for flag in batched]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, call: ClosedJaxpr, rule: _FlatRule) -> Any:
        count, nonzeros = len(primals), ad.nonzero_flags(tangents)
        zeros = partition(nonzeros, tangents)[0]
        both, nonzeros_out = ad.jvp_jaxpr(call, nonzeros, False)
        tangent_map = pe.dce_closed_jaxpr(both, [i >= len(call.outvars) for i in range(len(both.outvars))], True)[0]

        def derivative_of_rule(size: int, batched: Sequence[bool], args: Sequence[Any]) -> tuple[Any, Any]:
            if not any(batched[:count]):
                return _by_default(tangent_map, size, batched, args)
            # A value and its tangent have to be batched alike.
            either = [a or b for a, b in zip(batched, merge(nonzeros, [False] * count, batched[count:]))]
            wanted = either + select(nonzeros, either)
            args = [batching.broadcast(x, size, 0) if want > has else x for x, has, want in zip(args, batched, wanted)]
            found: list[bool] = []

            def mapped(*inputs: Any) -> list[Any]:
                outputs, flags = rule(size, either, inputs)
                found.extend(flags)
                return outputs

            values, given = split_list(args, count)
            results = select(nonzeros_out, ad.jvp_flat(mapped, values, merge(nonzeros, zeros, given))[1])
            return list(map(ad.instantiate_zeros, results)), select(nonzeros_out, found)

        outputs = self.bind(*primals, call=call, rule=rule)
        results = self.bind(*primals, *select(nonzeros, tangents), call=tangent_map, rule=derivative_of_rule)
        return outputs, ad.with_zeros(outputs, nonzeros_out, results)

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, call: ClosedJaxpr, rule: _FlatRule) -> list[Any]:
        # The rule covers the whole call, and reverse mode needs its two halves apart.
        with set_current_trace(trace):
            return call(*args)


_custom_vmap_call_p = _CustomVmapCall("custom_vmap_call")


class custom_vmap:
    """A function with a batching rule of your own, given with `def_vmap`."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fun)
        self.fun = fun
        self.vmap_rule: Any = None

    def def_vmap(self, vmap_rule: Callable[..., Any]) -> Callable[..., Any]:
        """Set the rule: `vmap_rule(axis_size, in_batched, *args)` gives the result, and which parts are batched."""
        self.vmap_rule = vmap_rule
        return vmap_rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.vmap_rule is None:
            name = function_name(self.fun)
            raise AttributeError(f"No batching rule defined for custom_vmap function {name} using def_vmap.")
        if kwargs:
            bound = inspect.signature(self.fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if not kwargs.keys().isdisjoint(bound.kwargs):
                raise TypeError(with_user_line("The keyword arguments of a custom_vmap function must have positions."))
            args = bound.args
        leaves, in_tree = tree_flatten(args)
        call, captured, out_tree = trace_tree(self.fun, in_tree, [typeof(x) for x in leaves], "custom_vmap")
        rule = functools.partial(_flat_rule, self.vmap_rule, Closure(captured), call, in_tree, out_tree)
        return out_tree.unflatten(_custom_vmap_call_p.bind(*captured, *leaves, call=call, rule=rule))


def _flat_rule(
    vmap_rule: Callable[..., Any],
    closure: Closure,
    call: ClosedJaxpr,
    in_tree: PyTreeDef,
    out_tree: PyTreeDef,
    size: int,
    batched: Sequence[bool],
    args: Sequence[Any],
) -> tuple[list[Any], list[bool]]:
    name, count = function_name(vmap_rule), len(closure.tracers)
    if any(batched[:count]):
        raise ValueError(
            with_user_line(f"The custom vmap rule {name} cannot map a closed-over value. Pass it as an argument.")
        )
    flags: list[bool] = []

    def apply(*leaves: Any) -> list[Any]:
        result, out_batched = vmap_rule(size, list(in_tree.unflatten(batched[count:])), *in_tree.unflatten(leaves))
        outputs, tree = tree_flatten(result)
        if tree != out_tree:
            raise ValueError(
                with_user_line(
                    f"The custom vmap rule {name} returned the structure {tree}, but should give {out_tree}."
                )
            )
        flags.extend(map(bool, broadcast_prefix(out_batched, tree)))
        return outputs

    outputs = closure.call(args[:count], apply, *args[count:]) if count else apply(*args)
    for x, flag, aval in zip(outputs, flags, call.out_avals):
        if not same_type(typeof(x), expected := unmapped_aval(size, 0 if flag else None, aval)):
            raise TypeError(with_user_line(f"The custom vmap rule {name} gave {typeof(x)} where {expected} is needed."))
    return outputs, flags


def sequential_vmap(f: Callable[..., Any]) -> custom_vmap:
    """`f`, for which `vmap` is a loop over the examples."""
    function = custom_vmap(f)

    @function.def_vmap
    def loop(axis_size: int, in_batched: Any, *args: Any) -> tuple[Any, bool]:
        leaves, tree = tree_flatten(args)
        flags = tree_flatten(in_batched)[0]
        shared, mapped = partition(flags, leaves)
        return lax.map(lambda example: function(*tree.unflatten(merge(flags, shared, example))), mapped), True

    return function
