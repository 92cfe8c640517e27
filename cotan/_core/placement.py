"""Moving arrays to and from devices, waiting for them, and the attributes that say where they are."""

import contextlib
import enum
import gc
from typing import Any, NamedTuple

import numpy as np

from cotan._core import hooks
from cotan._core.array import ArrayImpl, to_array
from cotan._core.config import settings
from cotan._core.device_array import DeviceArray, moved
from cotan._core.devices import Device, accelerators_in_use, current_device, devices
from cotan._core.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding, as_named
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, state
from cotan._core.tree import broadcast_prefix, tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree


class Shard(NamedTuple):
    """The part of an array that one device holds."""

    device: Device
    index: tuple[slice, ...]  # type: ignore[assignment]
    replica_id: int
    data: ArrayImpl


class Space(enum.Enum):
    """The memories that an array can be in. On a CPU they are all one."""

    Device = enum.auto()
    Host = enum.auto()
    Any = enum.auto()


def live_arrays(platform: str | None = None) -> list[ArrayImpl]:
    """Every array that exists and has not been deleted. It searches the whole heap, so it is for debugging."""
    wanted = devices(platform)[0].platform
    classes = (ArrayImpl, *ArrayImpl.__subclasses__())  # each instance refers to its class
    arrays = []
    for x in gc.get_referrers(*classes):
        with contextlib.suppress(AttributeError):  # another thread is still making it
            if type(x) in classes and not x.is_deleted() and next(iter(x.devices())).platform == wanted:
                arrays.append(x)
    return arrays


def block_until_ready(x: PyTree) -> PyTree:
    """Wait until every array in a pytree has been computed, and return the pytree."""
    for leaf in (x,) if type(x) is ArrayImpl else tree_leaves(x):
        if hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()
    return x


def copy_to_host_async(x: PyTree) -> PyTree:
    """Start copying a pytree's arrays to the host, and return it. An array on a CPU is already there."""
    for leaf in tree_leaves(x):
        if hasattr(leaf, "copy_to_host_async"):
            leaf.copy_to_host_async()
    return x


def _to_host(x: Any) -> Any:
    if isinstance(x, Tracer):
        return x
    if isinstance(x, ArrayImpl) and x.aval.kind == "x":
        return x.block_until_ready()
    return np.asarray(x) if hasattr(type(x), "__array__") and not isinstance(x, (np.ndarray, np.generic)) else x


def device_get(x: PyTree) -> PyTree:
    """A pytree with its arrays as read-only NumPy arrays. Other leaves are kept."""
    return tree_map(_to_host, x)


def on_default_device(x: Any) -> Any:
    """An array that has just been made on the host, where its user expects it."""
    if type(x) is not ArrayImpl or getattr(x, "_device", None) or state.trace.staging or not accelerators_in_use():
        return x
    return moved(x, current_device(), None)


def _put_among_accelerators(array: ArrayImpl, place: Any, is_old: bool, may_alias: bool | None) -> ArrayImpl:
    if not isinstance(place, (Device, SingleDeviceSharding)):
        return array.__copy__() if is_old and may_alias is False else on_default_device(array)
    sharding = SingleDeviceSharding(place) if isinstance(place, Device) else place
    if state.trace.staging and type(array) is not DeviceArray:
        return array  # a constant goes where its program runs
    result = moved(array, sharding._device, sharding)
    return result.__copy__() if is_old and may_alias is False else result


def _put(x: Any, place: Any, may_alias: bool | None) -> Any:
    if isinstance(place, Space):
        place = None
    if isinstance(place, PartitionSpec) or hasattr(place, "layout"):
        place = as_named(place, "device_put")
    if isinstance(place, NamedSharding) and not place.mesh.empty:
        return hooks.put_on_mesh(x, place)
    if place is not None and not isinstance(place, (Device, Sharding)):
        raise ValueError(with_user_line(f"device_put takes a Device, a Sharding or None as the place, got {place!r}."))
    array = to_array(x)
    if hooks.accelerators and accelerators_in_use() and isinstance(array, ArrayImpl):
        return _put_among_accelerators(array, place, array is x, may_alias)
    if (
        type(array) is not ArrayImpl
        and isinstance(array, ArrayImpl)
        and isinstance(place, (Device, SingleDeviceSharding))
    ):
        array = ArrayImpl(array.aval.update(sharding=None), array._numpy().copy())
    if type(array) is not ArrayImpl or (place is None and array is not x):
        return array
    # Donation lets a call write over its argument, so the new array gets memory of its own.
    if array is x:
        if place is None and may_alias is not False:
            return array
        array = ArrayImpl(array.aval, array._numpy().copy())
    if place is None or isinstance(place, NamedSharding):
        place = getattr(x, "_sharding", None)
    array._sharding = SingleDeviceSharding(place) if isinstance(place, Device) else place
    return array


def device_put(x: PyTree, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> PyTree:
    """A pytree with its leaves as arrays on `device`: a Device, a Sharding, None, or a prefix tree of those."""
    leaves, tree = tree_flatten(x)
    places, aliases = (broadcast_prefix(option, tree, lambda part: part is None) for option in (device, may_alias))
    return tree.unflatten(map(_put, leaves, places, aliases))


class _Placement:
    """The attributes of a concrete array that say where it is. Tracers have none of them."""

    is_fully_addressable = is_fully_replicated = True

    @property
    def sharding(self: Any) -> Any:
        """How the array is laid out over devices. One that was not put anywhere is whole on the mesh in force."""
        if (sharding := getattr(self, "_sharding", None)) is not None:
            return sharding
        mesh = settings.cotan_mesh
        return SingleDeviceSharding(self.device) if mesh is None else NamedSharding(mesh, PartitionSpec())

    @property
    def committed(self: Any) -> bool:
        """Whether the array was put on its device explicitly."""
        return getattr(self, "_sharding", None) is not None

    @property
    def device(self: Any) -> Device:
        """The device that holds the array."""
        return self._sharding._device if self.committed else getattr(self, "_device", None) or current_device()

    @property
    def addressable_shards(self: Any) -> list[Shard]:
        """The parts of the array, one for each device."""
        indices = self.sharding.addressable_devices_indices_map(self.shape)
        return [Shard(device, index, replica, self) for replica, (device, index) in enumerate(indices.items())]

    global_shards = addressable_shards

    def addressable_data(self: Any, index: int) -> ArrayImpl:
        """The elements of one of `addressable_shards`."""
        return self.addressable_shards[index].data

    def devices(self: Any) -> set[Device]:
        """The devices that hold a part of the array."""
        return self.sharding.device_set

    def to_device(self: Any, device: Any, *, stream: Any = None) -> ArrayImpl:
        """The array on another device."""
        if stream is not None:
            raise NotImplementedError("to_device takes no stream: Cotan orders each device's work itself.")
        return device_put(self, device)

    def copy_to_host_async(self: Any) -> None:
        """Start a copy to the host. This only checks that the array still exists; it is copied when it is read."""
        if self.is_deleted():
            self.block_until_ready()


for _name, _attribute in vars(_Placement).items():
    if not _name.startswith("_"):
        setattr(ArrayImpl, _name, _attribute)
