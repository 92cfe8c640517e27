"""Batching: run a function written for one example on many at once.

A *dim* says where the batch lives in a value: an axis, `not_mapped` or a `RaggedAxis`.
"""

from cotan._core.array import Array
from cotan.interpreters.ad import Zero
from cotan.interpreters.batching._elements import *
from cotan.interpreters.batching._functions import *
from cotan.interpreters.batching._ragged import *
from cotan.interpreters.batching._rules import *
from cotan.interpreters.batching._trace import *

__all__ = [
    "Array", "AxisData", "AxisSize", "BatchTrace", "BatchTracer", "BatchingRule", "Elt", "FromEltHandler", "GetIdx",
    "IndexedAxisSize", "Jumble", "JumbleAxis", "JumbleTy", "MakeIotaHandler", "MapSpec", "NotMapped", "RaggedAxis",
    "ToEltHandler", "Vmappable", "Zero", "ZeroIfMapped", "axis_primitive_batchers", "batch",
    "batch_custom_jvp_subtrace", "batch_custom_vjp_bwd", "batch_jaxpr", "batch_jaxpr2", "batch_jaxpr_axes",
    "batch_subtrace", "bdim_at_front", "broadcast", "broadcast_batcher", "defbroadcasting", "defreducer",
    "defvectorized", "fancy_primitive_batchers", "flatten_fun_for_vmap", "from_elt", "from_elt_handlers",
    "is_vmappable", "jumble_axis", "make_iota", "make_iota_handlers", "matchaxis", "moveaxis", "not_mapped",
    "primitive_batchers", "reducer_batcher", "register_vmappable", "spec_types", "to_elt", "to_elt_handlers",
    "unregister_vmappable", "vectorized_batcher", "vmappables", "vtile", "zero_if_mapped",
]  # fmt: skip
