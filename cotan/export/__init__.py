"""A jitted function as a value that can be saved, loaded without its source, and called at many sizes."""

from cotan._core.symbolic import SymbolicScope
from cotan._transforms.symbolic_specs import is_symbolic_dim, symbolic_args_specs, symbolic_shape
from cotan.export._exported import VERSION, DisabledSafetyCheck, Exported, default_export_platform, export
from cotan.export._serialization import deserialize
from cotan.export._trees import register_namedtuple_serialization, register_pytree_node_serialization

minimum_supported_calling_convention_version = maximum_supported_calling_convention_version = VERSION

__all__ = [
    "DisabledSafetyCheck",
    "Exported",
    "SymbolicScope",
    "default_export_platform",
    "deserialize",
    "export",
    "is_symbolic_dim",
    "maximum_supported_calling_convention_version",
    "minimum_supported_calling_convention_version",
    "register_namedtuple_serialization",
    "register_pytree_node_serialization",
    "symbolic_args_specs",
    "symbolic_shape",
]
