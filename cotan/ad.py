"""What `vjp(f, x)[1].with_refs(...)` takes in place of a Ref, and what it gives in place of a cotangent."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan._core.source import with_user_line
from cotan._core.tree import PyTreeDef, leaf_paths, tree_flatten, tree_leaves
from cotan.lax._convert import convert
from cotan.lax._refs import get_p, is_ref, swap_p
from cotan.tree_util import register_static

__all__ = ["DidntWant", "DontWant", "GradRef", "GradValue"]


class _Marker:
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class GradValue(_Marker):
    """Asks for a cotangent as an array."""


class DontWant(_Marker):
    """Says that a cotangent is not needed."""


class GradRef(_Marker):
    """Stands for a cotangent that was added to a Ref."""


class DidntWant(_Marker):
    """Stands for a cotangent that was not asked for."""


# These are results, so a jitted function has to be able to return them.
register_static(GradRef)
register_static(DidntWant)


def _deliver(cotangent: Any, target: Any) -> Any:
    if not is_ref(target):
        return DidntWant() if type(target) is DontWant else cotangent
    swap_p.bind(target, convert(lax.add(get_p.bind(target), cotangent), target.dtype, target.aval.weak_type))
    return GradRef()


def delivering(
    pullback: Callable[[Any], Any], in_tree: PyTreeDef, avals: Sequence[Any], targets: Sequence[Any]
) -> Callable[[Any], Any]:
    """`pullback`, with each of its results sent where the same leaf of `targets` says."""
    leaves, tree = tree_flatten(tuple(targets))
    if tree != in_tree:
        raise ValueError(with_user_line(f"with_refs needs a value for each input, as in {in_tree}, but got {tree}."))
    for path, target, aval in zip(leaf_paths(tree), leaves, avals):
        if is_ref(target) and (target.shape, target.dtype) != (aval.shape, aval.dtype):
            raise ValueError(
                with_user_line(f"with_refs got a {target.aval} for args{path}, whose cotangent is {aval.str_short()}.")
            )
    return lambda cotangent: in_tree.unflatten(map(_deliver, tree_leaves(pullback(cotangent)), leaves))
