"""Descriptions of where an array's elements are."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from cotan._core import hooks
from cotan._core.config import Option, settings
from cotan._core.devices import Device, process_index
from cotan._core.source import with_user_line
from cotan._core.typing import Shape

Index = tuple[slice, ...]

# These are made at import: a traced option that appeared later would make every jitted function trace again.
mesh_set = Option("cotan_mesh", None, "The mesh that `set_mesh` has set.", traced=True)
mesh_entered = Option("cotan_entered_mesh", None, "The mesh of the innermost `with mesh:`.", traced=True)
remove_size_one_mesh_axis_from_type = Option(
    "jax_remove_size_one_mesh_axis_from_type", False, "Leave mesh axes of size 1 out of types.", traced=True
)
auto_pcast = Option(
    "jax_auto_pcast", True, "In `shard_map`, let an array that devices share meet one that varies.", traced=True
)
abstract_mesh_in_force = Option("cotan_abstract_mesh", None, "The axes of the mesh in force.", traced=True)
checked_axes = Option("cotan_checked_axes", frozenset(), "The manual axes whose variation types track.", traced=True)
ambiguity_allowed = Option(
    "cotan_ambiguity_allowed", False, "Let the partitioner choose where an explicit sharding is ambiguous.", traced=True
)


class IndivisibleError(ValueError):
    """An array cannot be cut into equal blocks in the way that was asked for."""


class DuplicateSpecError(ValueError):
    """A spec uses one mesh axis twice."""


class ShardingTypeError(TypeError):
    """The explicit shardings of an operation's operands do not settle that of its result."""


class _Unconstrained:
    def __repr__(self) -> str:
        return "UNCONSTRAINED"

    def __reduce__(self) -> str:
        return "UNCONSTRAINED"


UNCONSTRAINED = _Unconstrained()


class PartitionSpec:
    """For each axis of an array, the mesh axis or axes that it is split over, or None."""

    __slots__ = ("_partitions",)
    UNCONSTRAINED = UNCONSTRAINED  # an entry that leaves the choice to the partitioner
    unreduced = reduced = frozenset[Hashable]()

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
        if isinstance(other, tuple):
            other = PartitionSpec(*other)
        return isinstance(other, PartitionSpec) and self._partitions == other._partitions

    def __hash__(self) -> int:
        return hash(self._partitions)

    def __reduce__(self) -> tuple[Any, ...]:
        return PartitionSpec, self._partitions

    def __repr__(self) -> str:
        return f"P{self._partitions!r}"

    def index(self, value: Any) -> int:
        """The first axis that has this entry."""
        return self._partitions.index(_canonical_partition(value))

    def count(self, value: Any) -> int:
        """How many axes have this entry."""
        return self._partitions.count(_canonical_partition(value))

    def update(self, *, partitions: Any) -> "PartitionSpec":
        """A spec with other entries."""
        return PartitionSpec(*partitions)


P = PartitionSpec


def _canonical_partition(axes: Any) -> Any:
    if not isinstance(axes, (tuple, list)):
        return axes
    return tuple(axes) if len(axes) > 1 else axes[0] if axes else None


def entry_names(entry: Any) -> tuple[Hashable, ...]:
    """The mesh axes in one entry of a spec."""
    return () if entry is None or entry is UNCONSTRAINED else entry if isinstance(entry, tuple) else (entry,)


def spec_names(spec: PartitionSpec) -> tuple[Hashable, ...]:
    """All the mesh axes that a spec mentions."""
    return tuple(name for entry in spec for name in entry_names(entry))


def padded(spec: PartitionSpec, ndim: int) -> tuple[Any, ...]:
    """One entry of a spec for each of `ndim` axes."""
    if any(entry is not None for entry in spec[ndim:]):
        raise ValueError(with_user_line(f"{spec} is only valid for values of rank at least {len(spec)}, not {ndim}."))
    return spec[:ndim] + (None,) * (ndim - len(spec))


class Sharding:
    """How an array is laid out over devices. A subclass gives `device_set` and `devices_indices_map`."""

    memory_kind: str | None = None
    is_fully_replicated = True

    def _key(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    def device_set(self) -> set[Device]:
        raise NotImplementedError

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, Index]:
        raise NotImplementedError

    @property
    def num_devices(self) -> int:
        return len(self.device_set)

    @property
    def addressable_devices(self) -> set[Device]:
        """The devices that belong to this process."""
        return {device for device in self.device_set if device.process_index == process_index()}

    # Checkpoint libraries read these two.
    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        return tuple(self.device_set)

    @property
    def _addressable_device_assignment(self) -> tuple[Device, ...]:
        return tuple(device for device in self._device_assignment if device.process_index == process_index())

    @property
    def is_fully_addressable(self) -> bool:
        return self.addressable_devices == self.device_set

    def addressable_devices_indices_map(self, global_shape: Shape) -> dict[Device, Index]:
        """The slices of an array that each device of this process holds."""
        process, everywhere = process_index(), self.devices_indices_map(global_shape)
        return {device: index for device, index in everywhere.items() if device.process_index == process}

    def shard_shape(self, global_shape: Shape) -> Shape:
        """The shape of the part that each device holds."""
        return tuple(global_shape)

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        """Whether the two put the same elements on the same devices."""
        shape = (self.num_devices * other.num_devices,) * ndim
        return self.devices_indices_map(shape) == other.devices_indices_map(shape)


class NamedSharding(Sharding):
    """A layout given by a mesh and a `PartitionSpec`. Every abstract value has one."""

    def __init__(self, mesh: Any, spec: PartitionSpec, *, memory_kind: str | None = None) -> None:
        if not isinstance(spec, PartitionSpec):
            raise TypeError(with_user_line(f"NamedSharding needs a PartitionSpec, got {spec!r}."))
        if not hasattr(mesh, "shape_tuple"):
            raise TypeError(with_user_line(f"NamedSharding needs a Mesh or an AbstractMesh, got {mesh!r}."))
        names = spec_names(spec)
        for name in names:
            if name not in mesh.axis_names:
                raise ValueError(
                    with_user_line(f"Resource axis: {name} of {spec} is not found in mesh: {mesh.axis_names}.")
                )
            if names.count(name) > 1:
                raise DuplicateSpecError(
                    with_user_line(f"{spec} has duplicate entries for `{name}`. A mesh axis can split only one axis.")
                )
        self.mesh, self.spec = mesh, spec
        self.memory_kind = memory_kind or ("device" if hasattr(mesh, "devices") else None)
        self.is_fully_replicated = all(size == 1 for name, size in mesh.shape_tuple if name in names)

    def _key(self) -> tuple[Any, ...]:
        return self.mesh, self.spec, self.memory_kind

    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        if not hasattr(self.mesh, "devices"):
            raise ValueError(with_user_line(f"{self.mesh} has no devices. Use a Mesh, or put one in force."))
        return self.mesh.flat_devices

    @property
    def device_set(self) -> set[Device]:
        return set(self._device_assignment)

    @property
    def num_devices(self) -> int:
        return self.mesh.size

    def shard_shape(self, global_shape: Shape) -> Shape:
        """The shape of the part that each device holds."""
        sizes, shape = dict(self.mesh.shape_tuple), []
        for axis, (size, entry) in enumerate(zip(global_shape, padded(self.spec, len(global_shape)))):
            blocks = math.prod(sizes[name] for name in entry_names(entry))
            if size % blocks:
                raise IndivisibleError(
                    with_user_line(
                        f"{self.spec} splits axis {axis} of an array of shape {tuple(global_shape)} over the mesh axis "
                        f"{entry!r} of size {blocks}, but {size} is not evenly divisible by {blocks}. "
                        f"Pad that axis to {size + -size % blocks}, or split another."
                    )
                )
            shape.append(size // blocks)
        return tuple(shape)

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, Index]:
        """The slices of an array that each device holds."""
        return dict(zip(self._device_assignment, _indices(self, tuple(global_shape))))

    def update(self, **changes: Any) -> "NamedSharding":
        """A copy with the given fields replaced."""
        fields = {"mesh": self.mesh, "spec": self.spec, "memory_kind": self.memory_kind} | changes
        return NamedSharding(fields["mesh"], PartitionSpec(*fields["spec"]), memory_kind=fields["memory_kind"])

    def with_memory_kind(self, kind: str) -> "NamedSharding":
        """The same layout in another of the devices' memories."""
        return self.update(memory_kind=kind)

    def __repr__(self) -> str:
        memory = f", memory_kind={self.memory_kind}" if self.memory_kind else ""
        return f"NamedSharding(mesh={self.mesh}, spec={self.spec}{memory})"


@functools.lru_cache(1024)
def _indices(sharding: NamedSharding, shape: Shape) -> list[Index]:
    mesh, block = sharding.mesh, sharding.shard_shape(shape)
    sizes = dict(mesh.shape_tuple)

    def part(place: dict[Hashable, int], entry: Any, size: int, whole: int) -> slice:
        number = functools.reduce(lambda total, name: total * sizes[name] + place[name], entry_names(entry), 0)
        return slice(None) if size == whole else slice(number * size, (number + 1) * size)

    places = [dict(zip(mesh.axis_names, place)) for place in itertools.product(*map(range, mesh.axis_sizes))]
    axes = list(zip(padded(sharding.spec, len(shape)), block, shape))
    return [tuple(part(place, *axis) for axis in axes) for place in places]


class SingleDeviceSharding(Sharding):
    """The whole array is on one device."""

    def __init__(self, device: Device, *, memory_kind: str | None = None) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"SingleDeviceSharding needs one of cotan.devices(), got {device!r}.")
        self._device, self.memory_kind = device, memory_kind or "device"

    def _key(self) -> tuple[Any, ...]:
        return self._device, self.memory_kind

    @property
    def device_set(self) -> set[Device]:
        return {self._device}

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, tuple[slice, ...]]:
        """The slices of an array that each device holds."""
        return {self._device: (slice(None),) * len(global_shape)}

    def with_memory_kind(self, kind: str) -> "SingleDeviceSharding":
        """The same layout in another of the device's memories."""
        return SingleDeviceSharding(self._device, memory_kind=kind)

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self._device!r}, memory_kind={self.memory_kind})"


def make_single_device_sharding(device: Device, *, memory_kind: str | None = None) -> SingleDeviceSharding:
    """The layout of an array that is whole on `device`."""
    return SingleDeviceSharding(device, memory_kind=memory_kind)


def unsharded(ndim: int) -> NamedSharding:
    """The sharding of an abstract value that is split over no explicit axis."""
    return _unsharded(settings.cotan_abstract_mesh, ndim)


@functools.lru_cache(256)
def _unsharded(mesh: Any, ndim: int) -> NamedSharding:
    from cotan._core.mesh import empty_mesh

    return NamedSharding(mesh or empty_mesh, PartitionSpec(*[None] * ndim))


def typed(aval: Any, sharding: NamedSharding | None) -> Any:
    """The type of an array that has this sharding. It records the mesh's explicit axes, and no others."""
    if sharding is None or not sharding.mesh.explicit_axes:
        return aval if aval._sharding is None else aval.update(sharding=None)
    mesh = sharding.mesh.abstract_mesh
    shown = {name for name in mesh.explicit_axes if mesh.shape[name] > 1}
    if not settings.jax_remove_size_one_mesh_axis_from_type:
        shown.update(mesh.explicit_axes)
    entries = [[name for name in entry_names(entry) if name in shown] for entry in padded(sharding.spec, aval.ndim)]
    return aval.update(sharding=NamedSharding(mesh, PartitionSpec(*entries)) if any(entries) else None)


def placed_shape(aval: Any) -> str:
    """A type's shape with its explicit and varying axes, such as `[8@x,4]{V:y}`."""

    def listed(names: Any) -> str:
        return ",".join(map(str, names)) if len(names) == 1 else f"({','.join(map(str, names))})"

    entries = map(entry_names, aval.sharding.spec)
    sizes = [f"{size}@{listed(names)}" if names else str(size) for size, names in zip(aval.shape, entries)]
    return f"[{','.join(sizes)}]" + (f"{{V:{listed(sorted(aval.vma, key=str))}}}" if aval.vma else "")


def as_named(sharding: Any, needed_by: str) -> Any:
    """A sharding for a bare `PartitionSpec`, on the mesh in force. Any other `Sharding` is given back."""
    from cotan._core.mesh import mesh_in_force

    if hasattr(sharding, "layout"):  # a sharding paired with an order of elements, which here is always row-major
        sharding = sharding.sharding
    if isinstance(sharding, PartitionSpec):
        return NamedSharding(mesh_in_force(needed_by), sharding)
    if not isinstance(sharding, Sharding):
        raise TypeError(with_user_line(f"{needed_by} takes a PartitionSpec or a Sharding, got {sharding!r:.200}."))
    return sharding


def with_out_sharding(out_sharding: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The effect of an `out_sharding` argument that is not None: the function's result, laid out in that way."""
    if not hooks.meshes_exist or isinstance(out_sharding, SingleDeviceSharding):
        check_unsplit(out_sharding)
        return function(*args, **kwargs)
    if not spec_names(getattr(out_sharding, "spec", out_sharding)):
        mesh = getattr(out_sharding, "mesh", settings.cotan_abstract_mesh)
        if mesh is None or mesh.empty:
            return function(*args, **kwargs)
    sharding = as_named(out_sharding, "out_sharding")
    with ambiguity_allowed(True):
        result = function(*args, **kwargs)
    return hooks.put_on_mesh(result, sharding.update(spec=padded(sharding.spec, result.ndim)))


def check_unsplit(out_sharding: Any) -> None:
    """Refuse an `out_sharding` argument that asks for a result split over devices."""
    spec = getattr(out_sharding, "spec", out_sharding)
    if spec is not None and not (isinstance(spec, PartitionSpec) and all(axes is None for axes in spec)):
        raise ValueError(with_user_line(f"out_sharding={out_sharding!r} cannot be applied here. Use reshard."))
