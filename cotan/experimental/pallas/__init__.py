"""Pallas: write a kernel for one block of the data, and run it over a grid. Cotan's own compiler compiles it."""

from cotan.experimental.pallas._call import pallas_call
from cotan.experimental.pallas._cores import kernel
from cotan.experimental.pallas._costs import CostEstimate, estimate_cost
from cotan.experimental.pallas._helpers import (
    align_to,
    broadcast_to,
    cdiv,
    debug_check,
    debug_print,
    dot,
    empty_like,
    enable_debug_checks,
    loop,
    multiple_of,
    next_power_of_2,
    reciprocal,
    strides_from_shape,
    when,
)
from cotan.experimental.pallas._loops import pallas_call_p
from cotan.experimental.pallas._position import num_programs, program_id
from cotan.experimental.pallas._refs import empty_ref_like, load, run_scoped, run_state, select_ref, store, with_scoped
from cotan.experimental.pallas._specs import (
    ANY,
    BlockDim,
    Blocked,
    BlockSpec,
    BoundedSlice,
    CompilerParams,
    Element,
    GridSpec,
    Indirect,
    MemoryRef,
    MemorySpace,
    Squeezed,
    no_block_spec,
    squeezed,
)
from cotan.lax import empty
from cotan.numpy._dynamic_slices import Slice, ds

dslice = ds

__all__ = [
    "ANY", "BlockDim", "BlockSpec", "Blocked", "BoundedSlice", "CompilerParams", "CostEstimate", "Element", "GridSpec",
    "Indirect", "MemoryRef", "MemorySpace", "Slice", "Squeezed", "align_to", "broadcast_to", "cdiv", "debug_check",
    "debug_print", "dot", "ds", "dslice", "empty", "empty_like", "empty_ref_like", "enable_debug_checks",
    "estimate_cost", "kernel", "load", "loop", "multiple_of", "next_power_of_2", "no_block_spec", "num_programs",
    "pallas_call", "pallas_call_p", "program_id", "reciprocal", "run_scoped", "run_state", "select_ref", "squeezed",
    "store", "strides_from_shape", "when", "with_scoped",
]  # fmt: skip
