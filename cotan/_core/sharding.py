"""Descriptions of where an array's elements are. So far each array is whole, on one device."""

import functools
from collections.abc import Iterator
from typing import Any

from cotan._core.devices import Device
from cotan._core.source import with_user_line
from cotan._core.typing import Shape


class PartitionSpec:
    """For each axis of an array, the mesh axis or axes that it is split over, or None."""

    __slots__ = ("_partitions",)

    def __init__(self, *partitions: Any) -> None:
        self._partitions = tuple(map(_canonical_partition, partitions))

    def __len__(self) -> int:
        return len(self._partitions)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._partitions)

    def __getitem__(self, index: Any) -> Any:
        return self._partitions[index]

    def __add__(self, other: Any) -> "PartitionSpec":
        return PartitionSpec(*self, *other)

    def __radd__(self, other: Any) -> "PartitionSpec":
        return PartitionSpec(*other, *self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartitionSpec) and self._partitions == other._partitions

    def __hash__(self) -> int:
        return hash(self._partitions)

    def __reduce__(self) -> tuple[Any, ...]:
        return PartitionSpec, self._partitions

    def __repr__(self) -> str:
        return f"P{self._partitions!r}"

    def update(self, *, partitions: Any) -> "PartitionSpec":
        """A spec with other entries."""
        return PartitionSpec(*partitions)


P = PartitionSpec


def _canonical_partition(axes: Any) -> Any:
    if not isinstance(axes, (tuple, list)):
        return axes
    return tuple(axes) if len(axes) > 1 else axes[0] if axes else None


class _EmptyMesh:
    """The mesh in force when the user has set none."""

    empty = True
    size = 0
    axis_names = axis_sizes = axis_types = shape_tuple = manual_axes = auto_axes = explicit_axes = ()

    @property
    def shape(self) -> dict[str, int]:
        return {}

    @property
    def abstract_mesh(self) -> "_EmptyMesh":
        return self

    def __reduce__(self) -> str:
        return "empty_mesh"

    def __repr__(self) -> str:
        return "AbstractMesh((), axis_types=())"


empty_mesh = _EmptyMesh()


def get_abstract_mesh() -> _EmptyMesh:
    """The mesh in force, which is empty for a program on one device."""
    return empty_mesh


class Sharding:
    """How an array is laid out over devices."""

    memory_kind: str | None = None
    is_fully_addressable = True
    is_fully_replicated = True

    def _key(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def shard_shape(self, global_shape: Shape) -> Shape:
        """The shape of the part that each device holds."""
        return tuple(global_shape)


class NamedSharding(Sharding):
    """A layout given by a mesh and a `PartitionSpec`. Every abstract value has one."""

    def __init__(self, mesh: Any, spec: PartitionSpec, *, memory_kind: str | None = None) -> None:
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"NamedSharding needs a PartitionSpec, got {spec!r}.")
        if mesh is not empty_mesh or any(axes is not None for axes in spec):
            raise NotImplementedError(f"Arrays cannot be split over a mesh yet, but got {spec} on {mesh}.")
        self.mesh, self.spec, self.memory_kind = mesh, spec, memory_kind

    def _key(self) -> tuple[Any, ...]:
        return self.mesh, self.spec, self.memory_kind

    def update(self, **changes: Any) -> "NamedSharding":
        """A copy with the given fields replaced."""
        fields: dict[str, Any] = {"mesh": self.mesh, "spec": self.spec, "memory_kind": self.memory_kind}
        return NamedSharding(**fields | changes)

    def __repr__(self) -> str:
        return f"NamedSharding(mesh={self.mesh}, spec={self.spec})"


class SingleDeviceSharding(Sharding):
    """The whole array is on one device."""

    num_devices = 1

    def __init__(self, device: Device, *, memory_kind: str | None = None) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"SingleDeviceSharding needs one of cotan.devices(), got {device!r}.")
        self._device, self.memory_kind = device, memory_kind or "device"

    def _key(self) -> tuple[Any, ...]:
        return self._device, self.memory_kind

    @property
    def device_set(self) -> set[Device]:
        return {self._device}

    addressable_devices = device_set

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        """The slices of an array that each device holds."""
        return {self._device: (slice(None),) * len(global_shape)}

    addressable_devices_indices_map = devices_indices_map

    def is_equivalent_to(self, other: Sharding, ndim: int) -> bool:
        """Whether the two put the same elements on the same devices."""
        return self == other

    def with_memory_kind(self, kind: str) -> "SingleDeviceSharding":
        """The same layout in another of the device's memories."""
        return SingleDeviceSharding(self._device, memory_kind=kind)

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self._device!r}, memory_kind={self.memory_kind})"


def make_single_device_sharding(device: Device, *, memory_kind: str | None = None) -> SingleDeviceSharding:
    """The layout of an array that is whole on `device`."""
    return SingleDeviceSharding(device, memory_kind=memory_kind)


@functools.cache
def unsharded(ndim: int) -> NamedSharding:
    """The sharding of an abstract value that is not split."""
    return NamedSharding(empty_mesh, PartitionSpec(*[None] * ndim))


def check_unsplit(out_sharding: Any) -> None:
    """Refuse an `out_sharding` argument that asks for a result split over devices."""
    spec = getattr(out_sharding, "spec", out_sharding)
    if spec is not None and not (isinstance(spec, PartitionSpec) and all(axes is None for axes in spec)):
        raise ValueError(with_user_line(f"out_sharding={out_sharding!r} needs a mesh, and none is set. Pass None."))
