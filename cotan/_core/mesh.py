"""Meshes: devices arranged in a grid with named axes, and the mesh that is in force."""

import collections
import contextlib
import enum
import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cotan._core import hooks
from cotan._core.config import settings
from cotan._core.devices import Device, process_index
from cotan._core.devices import devices as all_devices
from cotan._core.sharding import abstract_mesh_in_force, mesh_entered, mesh_set
from cotan._core.source import with_user_line
from cotan._core.trace import eval_trace, state


class AxisType(enum.Enum):
    """Who decides how arrays are split over a mesh axis: the compiler, the arrays' types, or per-device code."""

    Auto = enum.auto()
    Explicit = enum.auto()
    Manual = enum.auto()

    def __repr__(self) -> str:
        return self.name


class AbstractDevice(NamedTuple):
    """The kind of device that a mesh is made of."""

    device_kind: str
    num_cores: int | None
    platform: str


class ManualAxisType(NamedTuple):
    """The manual mesh axes over which a value may differ from device to device."""

    varying: frozenset[Hashable] = frozenset()
    unreduced: frozenset[Hashable] = frozenset()
    reduced: frozenset[Hashable] = frozenset()


class _Axes:
    """What a mesh has whether or not it has devices."""

    def __init__(self, sizes: Sequence[int], names: Any, types: Any) -> None:
        self.axis_sizes = tuple(map(operator.index, sizes))
        self.axis_names: tuple[Hashable, ...] = (names,) if isinstance(names, str) else tuple(names)
        if types is None:
            types = (AxisType.Auto,) * len(self.axis_names)
        self.axis_types: tuple[AxisType, ...] = (types,) if isinstance(types, AxisType) else tuple(types)
        if not all(isinstance(kind, AxisType) for kind in self.axis_types):
            raise TypeError(with_user_line(f"axis_types must be members of sharding.AxisType, got {types!r}."))
        if not len(self.axis_sizes) == len(self.axis_names) == len(self.axis_types):
            raise ValueError(
                with_user_line(
                    f"A mesh of shape {self.axis_sizes} needs one name and one type for each axis, "
                    f"but got the names {self.axis_names} and the types {self.axis_types}."
                )
            )
        if None in self.axis_names or len(set(self.axis_names)) < len(self.axis_names):
            raise ValueError(with_user_line(f"Mesh axis names must be distinct and not None, got {self.axis_names}."))
        if min(self.axis_sizes, default=1) < 1:
            raise ValueError(with_user_line(f"Mesh axes must have positive sizes, got {self.axis_sizes}."))
        self.shape_tuple = tuple(zip(self.axis_names, self.axis_sizes))
        self.empty = not self.axis_names
        self.size = 0 if self.empty else math.prod(self.axis_sizes)
        self.auto_axes, self.explicit_axes, self.manual_axes = (
            tuple(name for name, found in zip(self.axis_names, self.axis_types) if found is kind) for kind in AxisType
        )
        self._key: tuple[Any, ...] = self.shape_tuple, self.axis_types
        if not self.empty:
            hooks.meshes_exist = True

    @property
    def shape(self) -> collections.OrderedDict[Hashable, int]:
        """The size of each axis, by name."""
        return collections.OrderedDict(self.shape_tuple)

    are_all_axes_auto = property(lambda self: not self.empty and self.auto_axes == self.axis_names)
    are_all_axes_explicit = property(lambda self: not self.empty and self.explicit_axes == self.axis_names)
    are_all_axes_manual = property(lambda self: not self.empty and self.manual_axes == self.axis_names)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Axes) and self._key == other._key)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def _described(self) -> str:
        sizes = ", ".join(f"{name!r}: {size}" for name, size in self.shape_tuple)
        return f"{type(self).__name__}({sizes or '()'}, axis_types={self.axis_types})"


class AbstractMesh(_Axes):
    """The axes of a mesh without its devices. It is enough to trace and lower a program."""

    def __init__(
        self, axis_sizes: Sequence[int], axis_names: Any, axis_types: Any = None, *, abstract_device: Any = None
    ) -> None:
        super().__init__(axis_sizes, axis_names, axis_types)
        self.abstract_device = abstract_device

    @property
    def abstract_mesh(self) -> "AbstractMesh":
        return self

    def update(self, axis_sizes: Any = None, axis_names: Any = None, axis_types: Any = None) -> "AbstractMesh":
        """A copy with the given fields replaced."""
        fields = axis_sizes or self.axis_sizes, axis_names or self.axis_names, axis_types or self.axis_types
        return AbstractMesh(*fields, abstract_device=self.abstract_device)

    def update_axis_types(self, name_to_type: dict[Hashable, AxisType]) -> "AbstractMesh":
        """A copy in which some axes have other types."""
        return self.update(axis_types=[name_to_type.get(*pair) for pair in zip(self.axis_names, self.axis_types)])

    def __reduce__(self) -> tuple[Any, ...]:
        return AbstractMesh, (self.axis_sizes, self.axis_names, self.axis_types)

    __repr__ = _Axes._described


class Mesh(_Axes, contextlib.ContextDecorator):
    """An n-dimensional array of devices, with a name for each axis. Its axes are `Auto` unless `axis_types` says."""

    def __init__(self, devices: Any, axis_names: Any, axis_types: Any = None) -> None:
        self.devices = np.array(devices, dtype=object)
        self.devices.flags.writeable = False
        super().__init__(self.devices.shape, axis_names, axis_types)
        self.flat_devices: tuple[Device, ...] = () if self.empty else tuple(self.devices.flat)
        if not all(isinstance(x, Device) for x in self.flat_devices) or len(set(self.flat_devices)) < self.size:
            raise ValueError(with_user_line(f"A mesh needs distinct members of cotan.devices(), got {devices!r:.300}."))
        kind = None if self.empty else AbstractDevice(self.flat_devices[0].device_kind, None, "cpu")
        self.abstract_mesh = AbstractMesh(self.axis_sizes, self.axis_names, self.axis_types, abstract_device=kind)
        self._key += (self.flat_devices,)

    @property
    def device_ids(self) -> np.ndarray:
        """The devices' numbers, in the mesh's shape."""
        return np.reshape([device.id for device in self.flat_devices], self.axis_sizes)

    @functools.cached_property
    def local_devices(self) -> list[Device]:
        """The mesh's devices that belong to this process."""
        return [device for device in self.flat_devices if device.process_index == process_index()]

    @property
    def local_mesh(self) -> "Mesh":
        """The block of the mesh that this process's devices form."""
        places = np.nonzero(np.vectorize(lambda device: device in self.local_devices)(self.devices))
        return self.update(self.devices[np.ix_(*map(np.unique, places))])

    @property
    def is_multi_process(self) -> bool:
        return len(self.local_devices) != self.size

    def update(self, devices: Any = None, axis_names: Any = None, axis_types: Any = None) -> "Mesh":
        """A copy with the given fields replaced."""
        devices = self.devices if devices is None else devices
        return Mesh(devices, axis_names or self.axis_names, axis_types or self.axis_types)

    def __enter__(self) -> Self:
        context = mesh_entered(self)
        context.__enter__()
        vars(state).setdefault("entered_meshes", []).append(context)
        return self

    def __exit__(self, *exception: object) -> None:
        vars(state)["entered_meshes"].pop().__exit__(None, None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.devices, self.axis_names, self.axis_types)

    __repr__ = _Axes._described


empty_mesh = AbstractMesh((), ())
_no_mesh = Mesh(np.empty((), object), ())


def make_mesh(
    axis_shapes: Sequence[int], axis_names: Sequence[str], axis_types: Any = None, *, devices: Any = None
) -> Mesh:
    """A mesh of the first devices that fill `axis_shapes`. Its axes are `Explicit` unless `axis_types` says."""
    available, needed = list(all_devices() if devices is None else np.ravel(devices)), math.prod(axis_shapes)
    if not 0 < needed <= len(available):
        raise ValueError(
            with_user_line(
                f"Number of devices {len(available)} must be >= the product of mesh_shape {tuple(axis_shapes)}, "
                "whose sizes must be positive. Set jax_num_cpu_devices before the first use of a device."
            )
        )
    types = (AxisType.Explicit,) * len(axis_shapes) if axis_types is None else axis_types
    return Mesh(np.array(available[:needed], object).reshape(axis_shapes), axis_names, types)


def get_abstract_mesh() -> AbstractMesh:
    """The axes of the mesh in force, which is empty if none is set."""
    return settings.cotan_abstract_mesh or empty_mesh


def get_mesh() -> Mesh:
    """The mesh that `set_mesh` has set, or an empty one."""
    return settings.cotan_mesh or _no_mesh


def mesh_in_force(needed_by: str) -> Any:
    """The mesh that a bare `PartitionSpec` refers to."""
    if (mesh := settings.cotan_abstract_mesh or settings.cotan_entered_mesh) is None:
        raise RuntimeError(
            with_user_line(
                f"{needed_by} requires a non-empty mesh in context if you are passing a PartitionSpec. "
                "Call cotan.set_mesh(mesh), or pass a NamedSharding."
            )
        )
    return with_devices(mesh)


def with_devices(mesh: Any, *candidates: Any) -> Any:
    """For an abstract mesh, a mesh with its axes among the candidates and those in force. Otherwise `mesh` itself."""
    if isinstance(mesh, AbstractMesh):
        for other in (*candidates, settings.cotan_mesh, settings.cotan_entered_mesh):
            if isinstance(other, Mesh) and other.shape_tuple == mesh.shape_tuple:
                return other if other.axis_types == mesh.axis_types else other.update(axis_types=mesh.axis_types)
    return mesh


class use_abstract_mesh:
    """A context in which programs are traced for a mesh with these axes."""

    def __init__(self, mesh: AbstractMesh) -> None:
        if not isinstance(mesh, AbstractMesh):
            raise ValueError(with_user_line(f"Expected an AbstractMesh, got {mesh!r}. Pass `mesh.abstract_mesh`."))
        self.mesh = mesh

    def __enter__(self) -> None:
        self._context = abstract_mesh_in_force(None if self.mesh.empty else self.mesh)
        self._context.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._context.__exit__(None, None, None)


class set_mesh:
    """Put a mesh in force for this thread: from now on or, when used in a `with` statement, until that ends."""

    def __init__(self, mesh: Mesh | None) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise ValueError(with_user_line(f"set_mesh needs a Mesh or None, got {mesh!r}."))
        if state.trace is not eval_trace:
            raise ValueError(with_user_line("set_mesh can only be used outside of jit. Use use_abstract_mesh there."))
        self._previous = settings.cotan_mesh, settings.cotan_abstract_mesh
        self._set(*((None, None) if mesh is None or mesh.empty else (mesh, mesh.abstract_mesh)))

    def _set(self, concrete: Any, abstract: Any) -> None:
        mesh_set._set_for_thread(concrete)
        abstract_mesh_in_force._set_for_thread(abstract)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._set(*self._previous)


@contextlib.contextmanager
def axes_as(mesh: Any, names: Sequence[Hashable], kind: AxisType) -> Iterator[None]:
    """A context with `mesh` in force and some of its axes of another type. Axes that are manual already stay so."""
    changes = dict.fromkeys(get_abstract_mesh().manual_axes, AxisType.Manual) | dict.fromkeys(names, kind)
    with use_abstract_mesh(mesh.abstract_mesh.update_axis_types(changes)):
        yield
