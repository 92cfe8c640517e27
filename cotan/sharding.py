"""How arrays are laid out over devices."""

from cotan._core.sharding import (
    NamedSharding,
    PartitionSpec,
    Sharding,
    SingleDeviceSharding,
    get_abstract_mesh,
    make_single_device_sharding,
)

__all__ = [
    "NamedSharding",
    "PartitionSpec",
    "Sharding",
    "SingleDeviceSharding",
    "get_abstract_mesh",
    "make_single_device_sharding",
]
