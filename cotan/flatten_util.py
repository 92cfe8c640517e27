"""A pytree of arrays as one vector, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.source import with_user_line
from cotan._core.tree import PyTreeDef, tree_flatten
from cotan._core.typing import DType, PyTree, Shape

__all__ = ["ravel_pytree"]


class _Layout(NamedTuple):
    treedef: PyTreeDef
    shapes: tuple[Shape, ...]
    sizes: tuple[int, ...]
    leaf_dtypes: tuple[DType, ...]
    dtype: DType


class _Unravel:
    """Equal for equal layouts, so that it can be a static argument without causing a new trace."""

    def __init__(self, layout: _Layout) -> None:
        self.layout = layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unravel) and self.layout == other.layout

    def __hash__(self) -> int:
        return hash(self.layout)

    def __call__(self, flat: Any) -> PyTree:
        treedef, shapes, sizes, leaf_dtypes, dtype = self.layout
        if not shapes:
            return treedef.unflatten([])
        parts = [lax.reshape(part, shape) for part, shape in zip(lax.split(flat, sizes), shapes)]
        # Where no leaf was converted, a vector of any dtype can be unravelled.
        if any(leaf_dtype != dtype for leaf_dtype in leaf_dtypes):
            if (given := typeof(flat).dtype) != dtype:
                raise TypeError(with_user_line(f"unravel function given array of dtype {given}, but expected {dtype}"))
            parts = list(map(_restore, parts, leaf_dtypes))
        return treedef.unflatten(parts)


def _restore(part: Array, dtype: DType) -> Array:
    if part.aval.kind == "c" and dtypes.kind(dtype) != "c":
        part = lax.real(part)
    return lax.convert_element_type(part, dtype)


def ravel_pytree(pytree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """The leaves joined in one vector of their common dtype, and the function that undoes that."""
    leaves, treedef = tree_flatten(pytree)
    arrays = [jnp.asarray(leaf) for leaf in leaves]
    leaf_dtypes = tuple(x.dtype for x in arrays)
    dtype = dtypes.result_type(*leaf_dtypes) if arrays else dtypes.float32
    layout = _Layout(treedef, tuple(x.shape for x in arrays), tuple(x.size for x in arrays), leaf_dtypes, dtype)
    if not arrays:
        return jnp.zeros(0, dtype), _Unravel(layout)
    if len(set(leaf_dtypes)) > 1:
        arrays = [lax.convert_element_type(x, dtype) for x in arrays]
    return lax.concatenate([lax.reshape(x, (x.size,)) for x in arrays], 0), _Unravel(layout)
