"""Flat forms of wrapped functions, for transformations written outside Cotan."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core.staging import DebugInfo
from cotan._core.tree import PyTreeDef, tree_flatten
from cotan.interpreters import _linear_util as lu

__all__ = ["debug_info", "flatten_fun", "flatten_fun_nokwargs"]


def debug_info(traced_for: str, fun: Callable[..., Any], args: Sequence[Any], kwargs: Any, **options: Any) -> DebugInfo:
    """A description of a function and of what it is traced for, for error messages."""
    return DebugInfo(traced_for, fun)


def _call_flat(function: Callable[..., Any], store: lu.Store, in_tree: PyTreeDef, named: bool, *leaves: Any) -> Any:
    args, kwargs = in_tree.unflatten(leaves) if named else (in_tree.unflatten(leaves), {})
    outputs, out_tree = tree_flatten(function(*args, **kwargs))
    store.store(out_tree)
    return outputs


def flatten_fun(fun: lu.WrappedFun, in_tree: PyTreeDef) -> tuple[lu.WrappedFun, Callable[[], PyTreeDef]]:
    """`fun` on the leaves of `(args, kwargs)`, and a function that gives its result's structure once it has run."""
    return lu.transformation_with_aux2(_call_flat, fun, in_tree, True)


def flatten_fun_nokwargs(fun: lu.WrappedFun, in_tree: PyTreeDef) -> tuple[lu.WrappedFun, Callable[[], PyTreeDef]]:
    """`flatten_fun`, where `in_tree` is the structure of `args` alone."""
    return lu.transformation_with_aux2(_call_flat, fun, in_tree, False)
