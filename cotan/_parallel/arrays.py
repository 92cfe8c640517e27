"""Arrays whose elements are spread over the devices of a mesh."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import ShapedArray, canonicalize_shape
from cotan._core.device_array import DeviceArray, moved
from cotan._core.devices import Device
from cotan._core.placement import Shard, device_put
from cotan._core.sharding import Index, NamedSharding, Sharding, SingleDeviceSharding, typed
from cotan._core.source import with_user_line
from cotan._core.tree import broadcast_prefix, tree_flatten
from cotan._core.typing import DTypeLike, PyTree, Shape

Block = Any  # a NumPy array for a CPU, and a `DeviceArray` for an accelerator


def _corner(index: Index) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)


def _elements(block: Block) -> np.ndarray:
    return block._numpy() if isinstance(block, DeviceArray) else block


def _block_on(device: Device, array: ArrayImpl) -> Block:
    return array._numpy() if device.client is None else moved(array, device, None)


class ShardedArray(ArrayImpl):
    """`_blocks` has the elements on each device of this process. Blocks never change, so replicas may share one."""

    __slots__ = ("_blocks",)
    is_fully_addressable = property(lambda self: self._sharding.is_fully_addressable)
    is_fully_replicated = property(lambda self: self._sharding.is_fully_replicated)

    def __init__(self, aval: ShapedArray, sharding: NamedSharding, blocks: dict[Device, Block]) -> None:
        self.aval, self._value, self._sharding = typed(aval, sharding), None, sharding
        self._blocks: dict[Device, Block] | None = blocks

    def blocks(self) -> dict[Device, Block]:
        if self._blocks is None:
            ArrayImpl._numpy(self)  # raises the error for a deleted array
        return self._blocks or {}

    def _numpy(self) -> np.ndarray:
        blocks = self.blocks()
        if blocks and self.is_fully_replicated:
            return _elements(next(iter(blocks.values())))
        indices = self._sharding.devices_indices_map(self.shape)
        if {_corner(indices[device]) for device in blocks} != set(map(_corner, indices.values())):
            raise RuntimeError(
                with_user_line(
                    "Fetching the value of an array that spans non-addressable devices is not possible. "
                    "Use multihost_utils.process_allgather, or read this process's `addressable_shards`."
                )
            )
        whole = np.empty(self.shape, self.aval.storage)
        for device, block in reversed(blocks.items()):  # where replicas differ, the first one counts
            whole[indices[device]] = _elements(block)
        return whole

    def _alias(self, aval: ShapedArray) -> "ShardedArray":
        return ShardedArray(aval, self._sharding, self.blocks())

    def block_until_ready(self) -> "ShardedArray":
        for device, block in self.blocks().items():
            if device.client is not None:
                block.block_until_ready()
        return self

    def is_ready(self) -> bool:
        return all(device.client is None or block.is_ready() for device, block in (self._blocks or {}).items())

    def delete(self) -> None:
        self._blocks = None

    def is_deleted(self) -> bool:
        return self._blocks is None

    @property
    def device(self) -> Any:
        """The array's device if it has just one, and otherwise its sharding."""
        return self._sharding if self._sharding.num_devices > 1 else self._sharding.mesh.flat_devices[0]

    @property
    def global_shards(self) -> list[Shard]:
        """The parts of the array, one for each device. Those of other processes have no data."""
        blocks, replicas, shards = self.blocks(), collections.Counter[Any](), []
        for device, index in self._sharding.devices_indices_map(self.shape).items():
            data: Any = None
            if device in blocks:
                aval = self.aval.update(shape=blocks[device].shape)
                data = ArrayImpl(aval, blocks[device]) if device.client is None else blocks[device]._alias(aval)
                data._sharding = SingleDeviceSharding(device)
            shards.append(Shard(device, index, replicas[_corner(index)], data))
            replicas[_corner(index)] += 1
        return shards

    @property
    def addressable_shards(self) -> list[Shard]:
        """The parts of the array that this process holds."""
        return [shard for shard in self.global_shards if shard.data is not None]

    def __copy__(self) -> "ShardedArray":
        return self._alias(self.aval)

    def __repr__(self) -> str:
        if self.is_deleted() or self.is_fully_addressable or self.is_fully_replicated:
            return super().__repr__()
        return f"Array(shape={self.shape}, dtype={self.dtype.name})"

    def __str__(self) -> str:
        return super().__str__() if self.is_fully_addressable or self.is_fully_replicated else repr(self)


def _for_each_block(shape: Shape, sharding: Sharding, make: Callable[[Index], Any]) -> dict[Device, Any]:
    """`make(index)` for each device of this process, called once for replicas of one block."""
    indices = sharding.addressable_devices_indices_map(shape)
    made = {corner: make(index) for corner, index in {_corner(index): index for index in indices.values()}.items()}
    return {device: made[_corner(index)] for device, index in indices.items()}


def distribute(x: Any, sharding: NamedSharding) -> ShardedArray:
    """Cut up an array of which this process can read every element."""
    array = to_array(x)
    if type(array) is DeviceArray and sharding.is_fully_replicated:
        return ShardedArray(array.aval, sharding, {d: _block_on(d, array) for d in sharding.addressable_devices})
    whole = array._numpy()
    blocks = _for_each_block(array.shape, sharding, lambda index: np.array(whole[(*index, ...)], order="C"))
    for device, block in blocks.items():
        if device.client is not None:
            blocks[device] = _block_on(device, ArrayImpl(array.aval.update(shape=block.shape), block))
    return ShardedArray(array.aval, sharding, blocks)


def _from_blocks(shape: Shape, sharding: Sharding, arrays: dict[Device, Any], dtype: DTypeLike) -> ArrayImpl:
    if dtype is None and not arrays:
        raise ValueError(with_user_line("This process holds no part of the array, so `dtype` must be given."))
    first = next(iter(arrays.values()), None)
    aval = ShapedArray(shape, first.dtype if dtype is None else dtypes.checked(dtype))  # type: ignore[union-attr]
    wanted = sharding.shard_shape(shape)
    for device, array in arrays.items():
        if not isinstance(array, ArrayImpl) or array.shape != wanted or array.dtype != aval.dtype:
            raise ValueError(
                with_user_line(
                    f"Each shard of an array of type {aval} with {sharding} must be a concrete array of shape "
                    f"{wanted} and that dtype, but the one for {device} is {array.aval}."
                )
            )
    if not isinstance(sharding, NamedSharding):
        return device_put(first, sharding)
    return ShardedArray(aval, sharding, {device: _block_on(device, array) for device, array in arrays.items()})


def make_array_from_callback(
    shape: Shape, sharding: Sharding, data_callback: Callable[[Index], Any], dtype: DTypeLike = None
) -> ArrayImpl:
    """An array whose blocks come from `data_callback(slices)`. It is asked only for those that this process holds."""
    shape = canonicalize_shape(shape)
    blocks = _for_each_block(shape, sharding, lambda index: to_array(data_callback(index)))
    return _from_blocks(shape, sharding, blocks, dtype)


def make_array_from_single_device_arrays(
    shape: Shape, sharding: Sharding, arrays: Sequence[Any], *, dtype: DTypeLike = None
) -> ArrayImpl:
    """An array from its blocks: one on each of this process's devices in `sharding`."""
    shape = canonicalize_shape(shape)
    wanted = sharding.addressable_devices_indices_map(shape)
    given = {getattr(array, "device", None): array for array in arrays}
    if len(arrays) != len(wanted) or given.keys() != wanted.keys():
        found = [getattr(array, "device", None) for array in arrays]
        raise ValueError(
            with_user_line(f"Expected one array on each of {list(wanted)}, but they are on {found}. Use device_put.")
        )
    return _from_blocks(shape, sharding, {device: given[device] for device in wanted}, dtype)


def local_blocks(sharding: Sharding, ndim: int) -> tuple[Shape, list[list[int]]]:
    """For each axis, into how many blocks it is cut, and which of them this process holds."""
    probe = (sharding.num_devices,) * ndim
    sizes = sharding.shard_shape(probe)
    corners = list(map(_corner, sharding.addressable_devices_indices_map(probe).values()))
    held = [sorted({corner[axis] // size for corner in corners}) for axis, size in enumerate(sizes)]
    return tuple(whole // size for whole, size in zip(probe, sizes)), held


def _from_local(sharding: Sharding, data: Any, shape: Shape | None) -> ArrayImpl:
    array = to_array(data)
    local = array._numpy()
    counts, held = local_blocks(sharding, local.ndim)
    if shape is None:
        shape = tuple(size * count // len(mine) for size, count, mine in zip(local.shape, counts, held))
    block = sharding.shard_shape(shape)
    partial = tuple(size * len(mine) for size, mine in zip(block, held))
    if len(shape) != local.ndim or any(size not in fits for size, *fits in zip(local.shape, shape, partial)):
        raise ValueError(
            with_user_line(
                f"Of an array of shape {shape} with {sharding}, this process holds a part of shape {partial}, "
                f"but the local data has shape {local.shape}."
            )
        )

    def fetch(index: Index) -> ArrayImpl:
        starts = [
            start if given == whole else mine.index(start // size) * size
            for start, given, whole, mine, size in zip(_corner(index), local.shape, shape, held, block)
        ]
        part = local[(*[slice(start, start + size) for start, size in zip(starts, block)], ...)]
        return ArrayImpl(array.aval.update(shape=block), np.array(part, order="C"))

    return make_array_from_callback(shape, sharding, fetch, array.dtype)


def make_array_from_process_local_data(sharding: PyTree, local_data: PyTree, global_shape: PyTree = None) -> PyTree:
    """A global array from the part that each process has loaded. All three arguments may be matching pytrees."""

    def is_shape(x: Any) -> bool:
        return x is None or (isinstance(x, tuple) and all(isinstance(size, (int, np.integer)) for size in x))

    leaves, tree = tree_flatten(local_data)
    shardings, shapes = broadcast_prefix(sharding, tree), broadcast_prefix(global_shape, tree, is_shape)
    return tree.unflatten(map(_from_local, shardings, leaves, shapes))


def local_part(x: ShardedArray) -> ArrayImpl:
    """The blocks that this process holds, joined: the inverse of `make_array_from_process_local_data`."""
    held, block = local_blocks(x._sharding, x.ndim)[1], x._sharding.shard_shape(x.shape)
    local = np.empty([size * len(mine) for size, mine in zip(block, held)], x.aval.storage)
    for device, index in x._sharding.addressable_devices_indices_map(x.shape).items() if local.size else ():
        starts = [mine.index(start // size) * size for start, mine, size in zip(_corner(index), held, block)]
        local[tuple(slice(start, start + size) for start, size in zip(starts, block))] = _elements(x.blocks()[device])
    return ArrayImpl(x.aval.update(shape=local.shape), local)
