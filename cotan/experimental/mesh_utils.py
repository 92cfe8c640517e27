"""Arranging devices in the shape of a mesh. CPU devices are all equally near, so only their processes matter."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core.devices import devices as all_devices
from cotan._core.source import with_user_line

__all__ = ["create_device_mesh", "create_hybrid_device_mesh"]


def create_device_mesh(
    mesh_shape: Sequence[int],
    devices: Sequence[Any] | None = None,
    *,
    contiguous_submeshes: bool = False,
    allow_split_physical_axes: bool = False,
) -> np.ndarray:
    """The devices, in their order, as an array of shape `mesh_shape`."""
    devices = all_devices() if devices is None else devices
    if math.prod(mesh_shape) != len(devices):
        raise ValueError(with_user_line(f"Number of devices {len(devices)} must equal the product of {mesh_shape}."))
    return np.array(devices, object).reshape(mesh_shape)


def create_hybrid_device_mesh(
    mesh_shape: Sequence[int],
    dcn_mesh_shape: Sequence[int],
    devices: Sequence[Any] | None = None,
    *,
    process_is_granule: bool = False,
    should_sort_granules_by_key: bool = True,
    allow_split_physical_axes: bool = False,
) -> np.ndarray:
    """A grid of processes of shape `dcn_mesh_shape`, in which each has a block of its devices of shape `mesh_shape`."""
    by_process: dict[int, list[Any]] = {}
    for device in all_devices() if devices is None else devices:
        by_process.setdefault(device.process_index, []).append(device)
    if math.prod(dcn_mesh_shape) != len(by_process) or len(mesh_shape) != len(dcn_mesh_shape):
        raise ValueError(
            with_user_line(
                f"dcn_mesh_shape {dcn_mesh_shape} must hold {len(by_process)} processes, in {len(mesh_shape)} axes."
            )
        )
    processes = sorted(by_process) if should_sort_granules_by_key else by_process
    blocks = np.reshape(
        [create_device_mesh(mesh_shape, by_process[n]) for n in processes], (*dcn_mesh_shape, *mesh_shape)
    )
    rank = len(mesh_shape)
    order = itertools.chain.from_iterable((axis, rank + axis) for axis in range(rank))
    return blocks.transpose(*order).reshape(np.multiply(dcn_mesh_shape, mesh_shape))
