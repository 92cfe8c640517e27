"""Functions of pytrees: flattening their arguments, and tracing them."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.array import to_array
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.staging import DebugInfo, hoist_tracers, trace_to_jaxpr
from cotan._core.tree import PyTreeDef, tree_flatten
from cotan._core.typing import PyTree


def flatten_arrays(tree: PyTree) -> tuple[list[Any], PyTreeDef]:
    """The leaves of a tree, each as an `Array`, and its structure."""
    leaves, treedef = tree_flatten(tree)
    return [to_array(x) for x in leaves], treedef


def trace_tree(
    function: Callable[..., Any], in_tree: PyTreeDef, avals: Sequence[Any], traced_for: str
) -> tuple[ClosedJaxpr, list[Any], PyTreeDef]:
    """The jaxpr of `function(*args)`, the closed-over tracers that it takes first, and its result's structure."""
    out_trees = []

    def flat(*leaves: Any) -> list[Any]:
        outputs, out_tree = tree_flatten(function(*in_tree.unflatten(leaves)))
        out_trees.append(out_tree)
        return outputs

    return *hoist_tracers(*trace_to_jaxpr(flat, avals, DebugInfo(traced_for, function))), out_trees[0]
