"""The everyday functions on pytrees, under short names. `cotan.tree_util` has the rest."""

from typing import Any

from cotan.tree_util import tree_all as all
from cotan.tree_util import tree_broadcast as broadcast
from cotan.tree_util import tree_flatten as flatten
from cotan.tree_util import tree_flatten_with_path as flatten_with_path
from cotan.tree_util import tree_leaves as leaves
from cotan.tree_util import tree_leaves_with_path as leaves_with_path
from cotan.tree_util import tree_map as map
from cotan.tree_util import tree_map_with_path as map_with_path
from cotan.tree_util import tree_reduce as reduce
from cotan.tree_util import tree_reduce_associative as reduce_associative
from cotan.tree_util import tree_structure as structure
from cotan.tree_util import tree_transpose as transpose
from cotan.tree_util import tree_unflatten as unflatten

__all__ = [
    "all",
    "broadcast",
    "flatten",
    "flatten_with_path",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "reduce",
    "reduce_associative",
    "static",
    "structure",
    "transpose",
    "unflatten",
]


def static(**kwargs: Any) -> Any:
    """A `dataclasses.field` that `register_dataclass` treats as structure rather than as a leaf."""
    import dataclasses

    metadata = {**(kwargs.pop("metadata", None) or {}), "static": True}
    return dataclasses.field(metadata=metadata, **kwargs)
