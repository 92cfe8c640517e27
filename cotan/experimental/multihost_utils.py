"""Sharing values between the processes of a job. Every process must make the same calls."""

import zlib
from typing import Any

import numpy as np

from cotan._core.array import to_array
from cotan._core.devices import devices, process_count, process_index
from cotan._core.mesh import Mesh
from cotan._core.sharding import NamedSharding, PartitionSpec
from cotan._core.tree import broadcast_prefix, tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan._parallel.arrays import ShardedArray, local_part, make_array_from_process_local_data
from cotan._parallel.dispatch import put_on_mesh

__all__ = [
    "assert_equal",
    "broadcast_one_to_all",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "process_allgather",
    "sync_global_devices",
]


def _is_global(x: Any) -> bool:
    return type(x) is ShardedArray and not x.is_fully_addressable


def _fetched(x: ShardedArray) -> np.ndarray:
    return np.asarray(put_on_mesh(x, x.sharding.update(spec=())))


def _stacked(x: Any) -> np.ndarray:
    row = np.asarray(to_array(x))[None]
    if process_count() == 1:
        return row
    by_process = NamedSharding(Mesh(devices(), "processes"), PartitionSpec("processes"))
    return _fetched(make_array_from_process_local_data(by_process, row))


def process_allgather(in_tree: PyTree, tiled: bool = False) -> PyTree:
    """Every process's values as NumPy arrays, stacked or with `tiled` joined. A global array is fetched whole."""

    def gather(x: Any) -> np.ndarray:
        if _is_global(x):
            return _fetched(x)
        stack = _stacked(x)
        return np.concatenate(list(stack)) if tiled and stack.ndim > 1 else stack

    return tree_map(gather, in_tree)


def broadcast_one_to_all(in_tree: PyTree, is_source: bool | None = None) -> PyTree:
    """The values of one process, by default the first, as NumPy arrays. The others pass arrays of the same types."""
    source = 0 if is_source is None else int(_stacked(is_source).argmax())
    return tree_map(lambda x: _stacked(x)[source, ...], in_tree)


def assert_equal(in_tree: PyTree, fail_message: str = "") -> None:
    """Raise `AssertionError`, in every process, unless all of them have the same values."""
    for leaf in tree_leaves(in_tree):
        stack = _fetched(leaf)[None] if _is_global(leaf) else _stacked(leaf)
        for process, row in enumerate(stack):
            if not np.array_equal(row, stack[0], equal_nan=row.dtype.kind in "fc"):
                raise AssertionError(f"{fail_message} Process 0 has {stack[0]}, but process {process} has {row}.")


def sync_global_devices(name: str) -> None:
    """Wait until every process has reached the barrier with this name."""
    message = f"sync_global_devices name mismatch: process {process_index()} is at {name!r}."
    assert_equal(np.uint32(zlib.crc32(name.encode())), message)


def _with_shardings(tree: PyTree, mesh: Mesh, pspecs: PyTree, convert: Any) -> PyTree:
    leaves, structure = tree_flatten(tree)
    specs = broadcast_prefix(pspecs, structure, lambda part: part is None)
    return structure.unflatten(
        convert(x, NamedSharding(mesh, spec or PartitionSpec())) for x, spec in zip(leaves, specs)
    )


def host_local_array_to_global_array(local_inputs: PyTree, global_mesh: Mesh, pspecs: PyTree) -> PyTree:
    """Global arrays that are made of each process's part."""

    def join(x: Any, sharding: NamedSharding) -> Any:
        return x if _is_global(x) else make_array_from_process_local_data(sharding, x)

    return _with_shardings(local_inputs, global_mesh, pspecs, join)


def global_array_to_host_local_array(global_inputs: PyTree, global_mesh: Mesh, pspecs: PyTree) -> PyTree:
    """This process's part of each global array, when that is laid out as `pspecs` says."""
    return _with_shardings(global_inputs, global_mesh, pspecs, lambda x, sharding: local_part(put_on_mesh(x, sharding)))
