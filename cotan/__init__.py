"""Cotan: JAX's programming model on its own compiler. Use it as `import cotan as jax`."""

from cotan._core.lazy import without_collection as _without_collection

with _without_collection():
    from cotan import _wiring as _wiring
    from cotan import lax, numpy

from cotan._core import contexts as _contexts
from cotan._core.array import Array, typeof
from cotan._core.avals import ShapeDtypeStruct
from cotan._core.config import (
    check_tracer_leaks,
    config,
    debug_infs,
    debug_nans,
    default_matmul_precision,
    default_prng_impl,
    enable_checks,
    enable_x64,
    explain_cache_misses,
    log_compiles,
    numpy_dtype_promotion,
    numpy_rank_promotion,
    threefry_partitionable,
)
from cotan._core.contexts import *
from cotan._core.devices import (
    Device,
    default_backend,
    default_device,
    device_count,
    devices,
    local_device_count,
    local_devices,
    process_count,
    process_index,
    process_indices,
)
from cotan._core.dtypes import float0
from cotan._core.lazy import lazy_attributes as _lazy_attributes
from cotan._core.placement import Shard, block_until_ready, copy_to_host_async, device_get, device_put, live_arrays
from cotan._core.trace import ensure_compile_time_eval

__version__ = "0.1.0"
__version_info__ = tuple(map(int, __version__.split(".")))

_SUBMODULES = (
    "ad ad_checkpoint api_util checkpoint_policies core custom_batching custom_derivatives debug dlpack dtypes errors "
    "example_libraries experimental export extend flatten_util image interpreters memory nn ops random ref scipy "
    "sharding distributed profiler program stages test_util toolkit tree tree_util typing"
).split()
# The names that load on first use, under the module that defines them.
_LAZY = {
    "_core.mesh": "make_mesh set_mesh",
    "_core.sharding": "NamedSharding P auto_pcast remove_size_one_mesh_axis_from_type",
    "_parallel.arrays": (
        "make_array_from_callback make_array_from_process_local_data make_array_from_single_device_arrays"
    ),
    "_transforms.pmap": "pmap",
    "_transforms.resharding": "reshard",
    "_transforms.shard_map": "shard_map smap",
    "_transforms.autodiff": "grad jvp linear_transpose linearize value_and_grad vjp",
    "_environment": "print_environment_info",
    "_transforms.custom": "closure_convert custom_gradient",
    "_transforms.jacobians": "hessian jacfwd jacobian jacrev",
    "_transforms.fwd_and_bwd": "fwd_and_bwd",
    "_transforms.remat": "checkpoint remat",
    "lax._callbacks": "effects_barrier pure_callback",
    "lax._custom_derivatives": "custom_jvp custom_vjp",
    "numpy._dynamic_slices": "ds",
    "ref": "Ref empty_ref free_ref freeze new_ref",
    "_transforms.jit": "clear_caches eval_shape jit make_jaxpr",
    "_transforms.vmap": "vmap",
}
_HOMES = {name: f"cotan.{module}" for module, names in _LAZY.items() for name in names.split()}

__getattr__ = _lazy_attributes(__name__, _SUBMODULES, _HOMES)

__all__ = [
    "Array",
    "Device",
    "ShapeDtypeStruct",
    "Shard",
    "block_until_ready",
    "check_tracer_leaks",
    "config",
    "copy_to_host_async",
    "debug_infs",
    "debug_nans",
    "default_backend",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "device_count",
    "device_get",
    "device_put",
    "devices",
    "enable_checks",
    "enable_x64",
    "ensure_compile_time_eval",
    "explain_cache_misses",
    "float0",
    "lax",
    "live_arrays",
    "local_device_count",
    "local_devices",
    "log_compiles",
    "numpy",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "process_count",
    "process_index",
    "process_indices",
    "threefry_partitionable",
    "typeof",
    *_HOMES,
]
__all__ += _contexts.__all__


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_HOMES})
