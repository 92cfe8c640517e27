"""The devices of one program, and how an array lies on them.

A program may mention several meshes over the same devices. The grid has the coarsest axes from which all of theirs
can be built, so a mesh axis is a run of grid axes, and one of size 1 is none at all.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core.mesh import Mesh, with_devices
from cotan._core.sharding import NamedSharding, PartitionSpec, entry_names, padded
from cotan._core.source import with_user_line
from cotan._core.typing import Shape

Axes = tuple[int, ...]  # grid axes, the slowest first
Layout = tuple[Axes, ...]  # for each axis of an array, the grid axes that split it


def _cuts(mesh: Any) -> list[int]:
    return list(itertools.accumulate(mesh.axis_sizes, int.__mul__, initial=1))


def fits_with(mesh: Any, others: Sequence[Any]) -> bool:
    """Whether one grid can serve a mesh and those others."""
    meshes = [mesh, *others]
    cuts = sorted({cut for each in meshes for cut in _cuts(each)})
    orders = {each.flat_devices for each in meshes if isinstance(each, Mesh)}
    same = len(orders) <= 1 and len({each.size for each in meshes}) == 1
    return same and all(later % earlier == 0 for earlier, later in itertools.pairwise(cuts))


def incompatible(first: Any, second: Any) -> ValueError:
    def described(mesh: Any) -> str:
        return f"{mesh} on devices {mesh.device_ids.ravel().tolist()}" if isinstance(mesh, Mesh) else str(mesh)

    return ValueError(
        with_user_line(
            f"Received incompatible devices for jitted computation: it uses both {described(first)} and "
            f"{described(second)}. Move the arrays to one mesh with device_put."
        )
    )


def whole(ndim: int) -> Layout:
    return ((),) * ndim


def used_axes(layout: Iterable[Axes]) -> set[int]:
    return {axis for axes in layout for axis in axes}


class Grid:
    """Axes over the devices of some meshes. Results are described on the first mesh that can describe them."""

    def __init__(self, meshes: Sequence[Any]) -> None:
        self.meshes = [with_devices(mesh, *meshes) for mesh in meshes]
        self.devices = next((mesh.flat_devices for mesh in self.meshes if isinstance(mesh, Mesh)), None)
        self._cuts = sorted({cut for mesh in meshes for cut in _cuts(mesh)})
        self.sizes = tuple(later // earlier for earlier, later in itertools.pairwise(self._cuts))
        self.size = self._cuts[-1]
        self._named = functools.cache(self._axes_by_name)

    def _axes_by_name(self, mesh: Any) -> dict[Hashable, Axes]:
        bounds = itertools.pairwise(map(self._cuts.index, _cuts(mesh)))
        return {name: tuple(range(*pair)) for name, pair in zip(mesh.axis_names, bounds)}

    def axes(self, mesh: Any, names: Iterable[Hashable]) -> Axes:
        return tuple(axis for name in names for axis in self._named(mesh)[name])

    def count(self, axes: Iterable[int]) -> int:
        """The number of devices along some axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def layout(self, mesh: Any, spec: PartitionSpec, ndim: int) -> Layout:
        return tuple(self.axes(mesh, entry_names(entry)) for entry in padded(spec, ndim))

    def local_shape(self, shape: Shape, layout: Layout) -> Shape:
        return tuple(size // self.count(axes) for size, axes in zip(shape, layout, strict=True))

    def _leading_names(self, mesh: Any, axes: Axes) -> list[Hashable]:
        """The mesh axes that make up as many of the first of `axes` as they can."""
        for name, run in self._named(mesh).items():
            if run and axes[: len(run)] == run:
                return [name, *self._leading_names(mesh, axes[len(run) :])]
        return []

    def sharding(self, layout: Layout) -> NamedSharding:
        """A sharding with this layout, or with less splitting if no mesh can describe it."""
        found = []
        for mesh in self.meshes:
            entries = [self._leading_names(mesh, axes) for axes in layout]
            while entries and not entries[-1] and not mesh.explicit_axes:
                entries.pop()
            found.append(NamedSharding(mesh, PartitionSpec(*entries)))
        return next((x for x in found if self.layout(x.mesh, x.spec, len(layout)) == layout), found[0])

    def describe(self, axes: Axes) -> str:
        """Some axes, in the user's names."""
        spec = self.sharding((axes,)).spec
        return ",".join(map(str, entry_names(spec[0]))) if spec and spec[0] else f"grid{list(axes)}"

    def group(self, position: int, axes: Axes, subgroups: Sequence[Sequence[int]] | None) -> tuple[int, ...]:
        """The positions of the devices with which the one at `position` takes part in a collective, in order."""
        place = np.unravel_index(position, self.sizes)
        line = np.arange(self.size).reshape(self.sizes)[
            tuple(slice(None) if axis in axes else at for axis, at in enumerate(place))
        ]
        members = line.transpose([sorted(axes).index(axis) for axis in axes]).ravel().tolist()
        if subgroups is None:
            return tuple(members)
        return next(
            tuple(members[n] for n in subgroup) for subgroup in subgroups if members.index(position) in subgroup
        )
