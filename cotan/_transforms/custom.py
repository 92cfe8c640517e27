"""Conveniences built on `custom_jvp` and `custom_vjp`."""

import functools
from collections.abc import Callable
from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.tree import PyTreeDef, register_pytree_node, tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan.interpreters import ad
from cotan.interpreters._tracing import trace_tree
from cotan.lax._custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp


class _TracedRule:
    """A backward function as a pytree whose leaves are the tracers that it closed over."""

    def __init__(self, jaxpr: ClosedJaxpr, captured: Any, out_tree: PyTreeDef) -> None:
        self.jaxpr, self.captured, self.out_tree = jaxpr, captured, out_tree


register_pytree_node(
    _TracedRule,
    lambda rule: (rule.captured, (rule.jaxpr, rule.out_tree)),
    lambda static, captured: _TracedRule(static[0], captured, static[1]),
)


def custom_gradient(fun: Callable[..., Any]) -> custom_vjp:
    """`custom_vjp` in one function, which returns its value and a function from its cotangent to the arguments'."""

    @functools.wraps(fun, updated=())
    def value(*args: Any) -> Any:
        return fun(*args)[0]

    def forward(*args: Any) -> tuple[Any, _TracedRule]:
        result, rule = fun(*args)
        outputs, tree = tree_flatten((result,))
        avals = [typeof(x).to_tangent_aval() for x in outputs]
        return result, _TracedRule(*trace_tree(rule, tree, avals, "custom_gradient"))

    def backward(rule: _TracedRule, cotangent: PyTree) -> Any:
        results = rule.out_tree.unflatten(rule.jaxpr(*rule.captured, *tree_leaves(cotangent)))
        return results if type(results) in (tuple, list) else (results,)

    function = custom_vjp(value)
    function.defvjp(forward, backward)
    return function


def closure_convert(fun: Callable[..., Any], *example_args: Any) -> tuple[Callable[..., Any], list[Any]]:
    """`(converted, values)`, where `converted(*args, *values)` is `fun(*args)` and closes over no traced value.

    A function with a custom derivative can then take `values` as arguments, and so be differentiated in them.
    """
    leaves, in_tree = tree_flatten(example_args)
    jaxpr, captured, out_tree = trace_tree(fun, in_tree, [typeof(x) for x in leaves], "closure_convert")
    count, name = len(captured), function_name(fun)

    def converted(*args: Any) -> Any:
        leaves, tree = tree_flatten(args[: len(args) - count])
        if tree != in_tree:
            raise TypeError(
                with_user_line(
                    f"The inputs to the closure produced by closure_convert of {name} must have the structure of the "
                    f"example arguments, {in_tree}, followed by {count} closed-over values; got {tree}."
                )
            )
        return out_tree.unflatten(jaxpr(*args[len(args) - count :], *leaves))

    return converted, captured


def custom_vjp_primal_tree_values(tree: PyTree) -> PyTree:
    """The values in a tree of `CustomVJPPrimal`s."""

    def value(leaf: Any) -> Any:
        if type(leaf) is not CustomVJPPrimal:
            raise TypeError(with_user_line(f"Expected a tree of CustomVJPPrimal, but found a {type(leaf).__name__}."))
        return leaf.value

    return tree_map(value, tree)


def zero_from_primal(val: PyTree, symbolic_zeros: bool = False) -> PyTree:
    """Zero tangents for a tree of values, as `SymbolicZero`s or as arrays."""
    if symbolic_zeros:
        return tree_map(SymbolicZero.from_primal_value, val)
    return tree_map(lambda x: ad.materialise(ad.Zero.from_primal_value(x)), val)
