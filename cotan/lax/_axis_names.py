"""What the names that a user gives to a collective stand for.

An axis of `xmap` is not mapped under its own name. It stands for the mesh axes that split it, followed by the `Part`
of it that one device vectorises, so its collectives are the ordinary ones over several axes.
"""

import math
from collections.abc import Hashable
from typing import Any, NoReturn

from cotan._core.source import with_user_line
from cotan._core.trace import state

Names = tuple[Hashable, ...]


class Part:
    """The name of the `vmap` over what one device has, in one step, of an axis of `xmap`.

    `size` is that of the whole axis, `steps` that of its serial loops together, and `meshes` are those in force.
    """

    def __init__(
        self, name: Hashable, size: int, resources: tuple[Any, ...], mesh_axes: Names, steps: int | None, meshes: Any
    ) -> None:
        self._key = name, size, resources, mesh_axes, steps, meshes
        self.name, self.size, self.resources, self.mesh_axes, self.steps, self.meshes = self._key

    def __eq__(self, other: object) -> bool:
        return type(other) is Part and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(self.name)


class Resolved(tuple):
    """Names of mapped axes. They are not looked up again, since a mesh axis may have the name of an `xmap`'s."""


def unbound(name: Any) -> NoReturn:
    raise NameError(
        with_user_line(
            f"Found an unbound axis name: {name}. The names in scope are {[known for known, _ in state.axes]}. "
            "Call the function under vmap or pmap with that axis_name, or under shard_map."
        )
    )


def parts_in_scope() -> list[Part]:
    return [name for name, _ in state.axes if type(name) is Part]


def listed(axis_name: Any) -> Names:
    return tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)


def _meaning(name: Hashable) -> Names:
    scope = [known for known, _ in state.axes]
    found = next((x for x in reversed(scope) if (x.name if type(x) is Part else x) == name), name)
    if type(found) is not Part:
        return (name,)
    if found.steps is not None:
        raise NameError(
            with_user_line(
                f"The axis {name!r} runs in a serial loop, so collectives cannot use it. "
                "Take the loop out of its axis_resources."
            )
        )
    if hidden := [axis for axis in scope[scope.index(found) :] if axis in found.mesh_axes]:
        raise NameError(
            with_user_line(f"The axis {name!r} lies on the mesh axis {hidden[0]!r}, which a vmap hides. Rename that.")
        )
    return (*found.mesh_axes, found)


def resolve(axis_name: Any) -> Resolved:
    """The mapped axes behind a name or a tuple of them, the slowest first."""
    if type(axis_name) is Resolved:
        return axis_name
    return Resolved(axis for name in listed(axis_name) for axis in _meaning(name))


def size_of(names: Names) -> int:
    """The number of examples along some mapped axes."""
    sizes = dict(state.axes)
    return math.prod(sizes[name] if name in sizes else unbound(name) for name in names)
