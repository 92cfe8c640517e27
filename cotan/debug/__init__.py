"""Look at the values inside a traced program while it runs."""

from cotan.debug._breakpoint import breakpoint
from cotan.debug._printing import log, print
from cotan.debug._shardings import inspect_array_sharding, visualize_array_sharding, visualize_sharding
from cotan.lax._callbacks import DebugEffect, OrderedDebugEffect
from cotan.lax._callbacks import debug_callback as callback

__all__ = [
    "DebugEffect",
    "OrderedDebugEffect",
    "breakpoint",
    "callback",
    "inspect_array_sharding",
    "log",
    "print",
    "visualize_array_sharding",
    "visualize_sharding",
]
