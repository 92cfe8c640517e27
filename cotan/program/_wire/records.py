"""The objects that parameters may hold, each as a name and plain fields. Only these classes are ever constructed."""

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import checkpoint_policies, lax
from cotan._core import mesh, sharding
from cotan._core.devices import devices
from cotan.lax import linalg

_MAX_DEVICES = 1 << 20
_TUPLES = (lax.GatherDimensionNumbers, lax.ScatterDimensionNumbers, lax.ConvDimensionNumbers, lax.DotAlgorithm)
_ENUMS: tuple[type[enum.Enum], ...] = (
    *(lax.GatherScatterMode, lax.Precision, lax.DotAlgorithmPreset, lax.FftType, lax.RoundingMethod, lax.AccuracyMode),
    *(lax.RandomAlgorithm, linalg.EighImplementation, linalg.EigImplementation, linalg.SvdAlgorithm, mesh.AxisType),
)
_GENERATORS = ("threefry2x32", "rbg", "unsafe_rbg")
POLICIES = {
    name: getattr(checkpoint_policies, name)
    for name in ("everything_saveable", "nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable")
}


def generator(name: str) -> Any:
    """A built-in generator of random numbers."""
    from cotan.random._generators import generators

    return {known: generators[known] for known in _GENERATORS}[name]


def is_generator(x: Any) -> bool:
    return hasattr(x, "key_shape") and x.name in _GENERATORS and generator(x.name) is x


def is_axis_name(x: Any) -> bool:
    return type(x) in (str, int)


def _mesh(sizes: Any, names: Any, types: Any, ids: Any) -> Any:
    """A mesh of the devices with these numbers. Where they are missing, an abstract one serves for inspection."""
    plain = len(sizes) <= 64 and all(type(n) is int for n in sizes) and all(map(is_axis_name, names))
    if not plain or not all(type(id) is int for id in ids or ()) or math.prod(sizes) > _MAX_DEVICES:
        raise ValueError(f"a mesh needs named axes, and can have {_MAX_DEVICES} devices at most")
    present = {} if ids is None else {device.id: device for device in devices()}
    if ids is not None and all(id in present for id in ids):
        return mesh.Mesh(np.array([present[id] for id in ids], object).reshape(sizes), names, types)
    absent: Any = mesh.AbstractMesh(sizes, names, types)
    absent.stored_ids = ids
    return absent


def _partition_spec(*entries: Any) -> Any:
    return sharding.PartitionSpec(*[sharding.UNCONSTRAINED if entry is True else entry for entry in entries])


def _member(kind: type[enum.Enum]) -> Callable[[str], Any]:
    return lambda name: kind[name]


MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _TUPLES},
    **{kind.__name__: _member(kind) for kind in _ENUMS},
    "Tolerance": lax.Tolerance,
    "Generator": generator,
    "Comparison": {"ge": lax.ge_p, "le": lax.le_p}.__getitem__,
    "Mesh": _mesh,
    "PartitionSpec": _partition_spec,
    "NamedSharding": lambda mesh, spec: sharding.NamedSharding(mesh, spec),
}


def as_record(x: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The name of an object's maker and the fields to give it, or None if it has none."""
    if type(x) in _TUPLES or type(x) in _ENUMS:
        return type(x).__name__, (tuple(x) if isinstance(x, tuple) else (x.name,))
    if isinstance(x, lax.Tolerance):
        return "Tolerance", (x.atol, x.rtol, x.ulps)
    if x is lax.ge_p or x is lax.le_p:
        return "Comparison", (x.name,)
    if isinstance(x, (mesh.Mesh, mesh.AbstractMesh)):
        ids = tuple(device.id for device in x.flat_devices) if isinstance(x, mesh.Mesh) and not x.empty else None
        ids = getattr(x, "stored_ids", ids)
        return "Mesh", (x.axis_sizes, x.axis_names, x.axis_types, ids)
    if isinstance(x, sharding.PartitionSpec):
        return "PartitionSpec", tuple(True if entry is sharding.UNCONSTRAINED else entry for entry in x)
    if isinstance(x, sharding.NamedSharding):
        return "NamedSharding", (x.mesh, x.spec)
    return ("Generator", (x.name,)) if is_generator(x) else None
