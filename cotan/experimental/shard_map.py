"""`shard_map` with the parameters that it had before it became `cotan.shard_map`."""

from collections.abc import Callable
from typing import Any

from cotan._core.typing import PyTree
from cotan._transforms import shard_map as current

__all__ = ["shard_map"]


def shard_map(f: Callable[..., Any], mesh: Any, in_specs: PyTree, out_specs: PyTree, check_rep: bool = True) -> Any:
    """`cotan.shard_map` over all the axes of `mesh`. `check_rep` is its `check_vma`."""
    return current.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_rep)
