"""The places where a lower layer calls a higher one. `cotan/_wiring.py` fills them all."""

from collections.abc import Callable
from typing import Any

# Array operations that the generic interpreters need from `lax`.
zeros: Callable[..., Any]  # (aval)
add: Callable[..., Any]  # (x, y): the sum of two tangents
broadcast_in_dim: Callable[..., Any]
transpose: Callable[..., Any]
reduce_sum: Callable[..., Any]
iota: Callable[..., Any]
reshape: Callable[..., Any]
fill_beyond: Callable[..., Any]
dim_as_value: Callable[..., Any]
add_primitive: Any

# (closed_jaxpr, args) -> outputs: compile once, then run.
execute: Callable[..., list[Any]]
# (primitive, numpy_inputs, avals, params, out_avals) -> NumPy outputs, or None to use the reference rule.
accelerate: Callable[..., Any]
# (primitive, numpy_inputs, outputs): raise if `debug_nans` or `debug_infs` objects to an eager result.
check_values: Callable[..., None]
# (closed_jaxpr) -> the same program, which raises where `debug_nans` or `debug_infs` objects.
instrument: Callable[..., Any]

# False once the CPU is known to be the only platform in use; `devices.accelerators_in_use` finds that out.
accelerators = True
# (name) -> the `Platform` of that name.
start_platform: Callable[..., Any]
# (primitive, args, params) -> the result of an eager operation on its arguments' device, or NotImplemented.
run_on_device: Callable[..., Any]

# Programs on several devices. Nothing below is called until the first mesh is made.
meshes_exist = False
# (primitive, avals, params, result) -> `abstract_eval`'s result with shardings and varying axes, if it has any.
place_types: Callable[..., Any]
# (eqn) -> its parameters, with the jaxprs among them typed as its operands are.
placed_params: Callable[..., Any]
# (x, aval, is_cotangent) -> `x`, varying over the mesh axes of that type. A cotangent is summed over any others.
conform: Callable[..., Any]
# (primitive, args, params) -> the result of an eager operation on a distributed array.
run_on_mesh: Callable[..., Any]
# (closed_jaxpr, args, donated) -> outputs, or None if the call involves no mesh.
execute_on_mesh: Callable[..., Any]
# (x, named_sharding) -> `x`, which may be traced, laid out in that way.
put_on_mesh: Callable[..., Any]
# (x, model) -> a new array `x`, which varies as `model` does and, if it has the same shape, lies as that does.
placed_like: Callable[..., Any]
