"""What saving and loading both need to know about a tree's leaves and the options for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import cotan
from cotan import numpy as jnp
from cotan.toolkit.checkpoints._files import CheckpointError, LeafPath, shown
from cotan.toolkit.utils import flatten_tree


def is_none(x: Any) -> bool:
    return x is None


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, cotan.dtypes.prng_key)


def checked_float_dtype(dtype: Any) -> np.dtype | None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"float_dtype must be a floating dtype or None, got {dtype!r}.")
    return None if dtype is None else np.dtype(dtype)


def leaf_functions(kind: str, functions: Any, paths: Sequence[LeafPath]) -> dict[LeafPath, Callable[[Any], Any]]:
    """The function for each array, from None, one function or a tree of them."""
    if functions is None:
        return {}
    named = flatten_tree(functions, sep=".")
    chosen: dict[LeafPath, Any] = {path: named.get(".".join(path), named.get("")) for path in paths}
    for path, function in chosen.items():
        if not callable(function):
            raise CheckpointError(f"{kind} has no function for leaf {shown(path)}. It needs one for every array.")
    return chosen


def bare_parameters(tree: Any) -> Any:
    """A tree without the `{"params": ...}` that Flax puts round parameters, if it has that."""
    return tree["params"] if isinstance(tree, Mapping) and list(tree) == ["params"] else tree
