"""Sharing values between the processes of a job. Every process must make the same calls."""

import contextlib
import functools
import signal
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cotan import distributed
from cotan._core.array import to_array
from cotan._core.devices import Device, devices, process_count, process_index
from cotan._core.mesh import Mesh
from cotan._core.sharding import NamedSharding, PartitionSpec
from cotan._core.source import with_user_line
from cotan._core.tree import broadcast_prefix, tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan._parallel.arrays import ShardedArray, local_part, make_array_from_process_local_data
from cotan._parallel.dispatch import put_on_mesh

__all__ = [
    "ProcessFailureError",
    "assert_equal",
    "broadcast_one_to_all",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "live_devices",
    "process_allgather",
    "reached_preemption_sync_point",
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


class ProcessFailureError(Exception):
    """Other processes did not finish the body of `live_devices`. Their devices are `failed_devices`."""

    def __init__(self, failed_devices: Iterable[Device]) -> None:
        self.failed_devices = set(failed_devices)
        super().__init__(self.failed_devices)

    def __str__(self) -> str:
        return f"The processes {sorted({x.process_index for x in self.failed_devices})} failed within live_devices."


@contextlib.contextmanager
def live_devices(devices: Sequence[Device]) -> Iterator[list[Device]]:
    """A context that waits for the processes of `devices`, and gives the devices of those still in the job.

    Its body succeeds in all of them or raises in all: if it raises in one, the others get `ProcessFailureError`.
    A process that is killed still ends the whole job, as MPI has it.
    """
    if not distributed.is_initialized():
        raise RuntimeError(with_user_line("live_devices needs a job. Call distributed.initialize() first."))
    from cotan._parallel.mpi import poll

    ranks = sorted({device.process_index for device in devices})
    if process_index() not in ranks:
        raise ValueError(with_user_line(f"live_devices needs a device of process {process_index()}, got {devices}."))
    present = poll(ranks, "the start of live_devices", True)
    live = [device for device in devices if device.process_index in present]
    error = None
    try:
        yield live
    except Exception as caught:
        error = caught
    fine = poll(ranks, "the end of live_devices", error is None, patient=True)
    if error is not None:
        raise error
    if failed := [device for device in live if not fine.get(device.process_index)]:
        raise ProcessFailureError(failed)


@functools.cache
def _preemption_notice() -> threading.Event:
    """From the first call on, SIGTERM sets this event and no longer ends the process."""
    notice, previous = threading.Event(), signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: Any) -> None:
        notice.set()
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, note)
    return notice


def reached_preemption_sync_point(step_id: int) -> bool:
    """Whether to save a checkpoint now. It is true once, at one step in all processes, after any of them gets SIGTERM.

    Every process calls it at every step, the first time from the main thread. Outside a job it is always false.
    """
    if not distributed.is_initialized():
        return False
    from cotan._parallel.mpi import poll

    notice = _preemption_notice()
    reached = any(poll(range(process_count()), f"the sync point of step {step_id}", notice.is_set()).values())
    if reached:
        notice.clear()
    return reached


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
