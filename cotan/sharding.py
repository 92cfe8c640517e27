"""How arrays are laid out over devices."""

from cotan._core.lazy import lazy_attributes as _lazy_attributes
from cotan._core.mesh import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    ManualAxisType,
    Mesh,
    get_abstract_mesh,
    get_mesh,
    set_mesh,
    use_abstract_mesh,
)
from cotan._core.sharding import (
    NamedSharding,
    PartitionSpec,
    Sharding,
    SingleDeviceSharding,
    make_single_device_sharding,
)

_LAZY = dict.fromkeys(("auto_axes", "explicit_axes", "reshard"), "cotan._transforms.resharding")
__getattr__ = _lazy_attributes(__name__, (), _LAZY)

__all__ = [
    "AbstractDevice",
    "AbstractMesh",
    "AxisType",
    "ManualAxisType",
    "Mesh",
    "NamedSharding",
    "PartitionSpec",
    "Sharding",
    "SingleDeviceSharding",
    "get_abstract_mesh",
    "get_mesh",
    "make_single_device_sharding",
    "set_mesh",
    "use_abstract_mesh",
    *_LAZY,
]
