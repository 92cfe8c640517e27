"""Symbolic shapes as users write them."""

from collections.abc import Sequence
from typing import Any

from cotan._core import dtypes
from cotan._core.avals import ShapeDtypeStruct
from cotan._core.source import with_user_line
from cotan._core.symbolic import Dim, SymbolicDim, SymbolicScope, parse_shape
from cotan._core.tree import broadcast_prefix, tree_flatten, tree_structure


def _scope_for(constraints: Sequence[str], scope: SymbolicScope | None) -> SymbolicScope:
    if scope is not None and constraints:
        raise ValueError(with_user_line("Cannot specify both a `scope` and `constraints`: a scope has its own."))
    return scope or SymbolicScope(constraints)


def symbolic_shape(
    shape_spec: str | None,
    *,
    constraints: Sequence[str] = (),
    scope: SymbolicScope | None = None,
    like: Sequence[int | None] | None = None,
) -> tuple[Dim, ...]:
    """The shape that a text such as `"b, 2*n + 1, 64"` describes. Each variable stands for any size of at least 1.

    `_` takes one size from `like`, and a final `...` the rest. Sizes that are to be used together need one `scope`.
    """
    return parse_shape(shape_spec, _scope_for(constraints, scope), like)


def spec_for_each_leaf(specs: Any, tree: Any) -> list[Any]:
    """The text, or None, that a prefix of a pytree gives to each of its leaves."""
    try:
        return broadcast_prefix(specs, tree_structure(tree), is_leaf=lambda spec: spec is None)
    except ValueError as error:
        message = f"The symbolic shapes {specs!r:.200} must be a prefix of the pytree of arguments. {error}"
        raise ValueError(with_user_line(message)) from None


def symbolic_args_specs(
    args: Any, shapes_specs: Any, constraints: Sequence[str] = (), scope: SymbolicScope | None = None
) -> Any:
    """A `ShapeDtypeStruct` for each array in `args`, with the shape that a prefix pytree of texts gives it.

    The texts are those of `symbolic_shape`, with the array's own shape as `like`. None keeps that shape.
    """
    scope, (leaves, tree) = _scope_for(constraints, scope), tree_flatten(args)
    if isinstance(args, tuple) and isinstance(shapes_specs, list):
        shapes_specs = tuple(shapes_specs)
    structs = []
    for x, spec in zip(leaves, spec_for_each_leaf(shapes_specs, args)):
        dtype = dtypes.dtype_and_weak(x)[0]
        structs.append(ShapeDtypeStruct(parse_shape(spec, scope, getattr(x, "shape", ())), dtype))
    return tree.unflatten(structs)


def is_symbolic_dim(p: Any) -> bool:
    """Whether a size is symbolic."""
    return type(p) is SymbolicDim
