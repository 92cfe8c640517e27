"""The `jax` modules and names that libraries use and that are no part of Cotan's own interface."""

# Modules that have every name of these Cotan modules. Any other `jax.x` is `cotan.x`.
WHOLE_MODULES: dict[str, tuple[str, ...]] = {
    "jax": ("cotan",),
    "jax.core": ("cotan.core", "cotan.extend.core"),
    "jax.experimental.hijax": ("cotan.compat._hijax",),
    "jax.experimental.layout": ("cotan.compat._layout",),
    "jax.monitoring": ("cotan.compat._monitoring",),
    "jax._src.checkify": ("cotan.experimental.checkify",),
    "jax._src.core": ("cotan.core", "cotan.extend.core"),
    "jax._src.dtypes": ("cotan.dtypes", "cotan._core.dtypes"),
    "jax._src.flatten_util": ("cotan.flatten_util",),
    "jax._src.traceback_util": ("cotan.compat._tracebacks",),
    "jax._src.tree_util": ("cotan.tree_util",),
}

_INTERNALS = "cotan.compat._internals"
_UNSUPPORTED = "cotan.compat._unsupported"

# For each `jax` module, further names under the Cotan module that defines them.
EXTRAS: dict[str, dict[str, str]] = {
    "jax": {_INTERNALS: "__version__ __version_info__"},
    "jax.version": {_INTERNALS: "__version__ __version_info__"},
    "jax.experimental": {"cotan.compat._hijax": "cur_qdd"},
    "jax.experimental.array_serialization.serialization": {
        _UNSUPPORTED: "GlobalAsyncCheckpointManager GlobalAsyncCheckpointManagerBase get_tensorstore_spec"
    },
    "jax.experimental.colocated_python": {
        _UNSUPPORTED: "colocated_cpu_devices colocated_python colocated_python_class"
    },
    "jax.experimental.colocated_python.func": {},
    "jax.experimental.colocated_python.serialization": {_UNSUPPORTED: "DeviceList"},
    "jax.extend.ifrt_programs": {_UNSUPPORTED: "ifrt_programs"},
    "jax.interpreters.pxla": {},
    "jax.experimental.pjit": {_INTERNALS: "pjit"},
    "jax.interpreters.mlir": {_INTERNALS: "emit_python_callback"},
    "jax._src.ad_util": {"cotan.lax": "stop_gradient_p"},
    "jax._src.array": {"cotan._core.array": "ArrayImpl", _INTERNALS: "_reconstruct_array"},
    "jax._src.checkify": {_INTERNALS: "Out"},
    "jax._src.compiler": {},
    "jax._src.core": {_INTERNALS: "trace_state_clean"},
    "jax._src.dispatch": {_INTERNALS: "wait_for_tokens"},
    "jax._src.distributed": {_INTERNALS: "global_state"},
    "jax._src.state.types": {"cotan.ref": "AbstractRef"},
    "jax._src.tree_util": {_INTERNALS: "_registry prefix_errors"},
    "jax._src.xla_bridge": {_INTERNALS: "_backends"},
}
