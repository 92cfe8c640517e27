"""Where calls, eager operations and `device_put` go once a mesh is involved."""

import functools
from collections.abc import Sequence
from typing import Any

from cotan._core import errors
from cotan._core.array import typeof
from cotan._core.avals import same_type
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.mesh import with_devices
from cotan._core.primitive import Primitive
from cotan._core.sharding import UNCONSTRAINED, NamedSharding, padded
from cotan._core.staging import trace_closed
from cotan._core.trace import Tracer, eval_trace, set_current_trace, state
from cotan._core.typing import Params
from cotan._parallel.arrays import ShardedArray, distribute
from cotan._parallel.grid import fits_with
from cotan._parallel.program import meshes_of, program_for
from cotan.lax._placement import sharding_constraint_p


def involves_mesh(closed: ClosedJaxpr, args: Sequence[Any]) -> bool:
    return any(type(x) is ShardedArray for x in args) or bool(meshes_of(closed))


def _run(closed: ClosedJaxpr, args: Sequence[Any], interpret: bool = False, donated: tuple[int, ...] = ()) -> list[Any]:
    for x, aval in zip(args, closed.in_avals, strict=True):
        if isinstance(x, Tracer):
            raise errors.leaked_tracer(x)
        if not same_type(typeof(x), aval):  # native code trusts these types
            raise TypeError(f"A program that was compiled for an argument of type {aval} was given {typeof(x)}.")
    program = program_for(closed, [x._sharding if type(x) is ShardedArray else None for x in args])
    return program(args, interpret, donated)


def execute_on_mesh(closed: ClosedJaxpr, args: Sequence[Any], donated: Sequence[int]) -> list[Any] | None:
    return _run(closed, args, donated=tuple(donated)) if involves_mesh(closed, args) else None


@functools.lru_cache(4096)
def _one_operation(primitive: Primitive, avals: tuple[Any, ...], params: tuple[Any, ...], options: Any) -> ClosedJaxpr:
    def apply(*args: Any) -> list[Any]:
        result = primitive.bind(*args, **dict(params))
        return result if primitive.multiple_results else [result]

    with set_current_trace(eval_trace):
        return trace_closed(apply, avals)


def run_on_mesh(primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
    """An eager operation is partitioned like any program, but each device's part runs on NumPy."""
    make = _one_operation if primitive.cache_types else _one_operation.__wrapped__
    closed = make(primitive, tuple(map(typeof, args)), tuple(params.items()), (settings.key, state.source is None))
    outputs = _run(closed, args, interpret=True)
    return outputs if primitive.multiple_results else outputs[0]


def put_on_mesh(x: Any, sharding: NamedSharding) -> Any:
    if isinstance(x, Tracer) or state.trace.staging:
        return sharding_constraint_p.bind(x, sharding=sharding)
    current = x._sharding if type(x) is ShardedArray else None
    sharding = sharding.update(mesh=with_devices(sharding.mesh, getattr(current, "mesh", None)))
    if UNCONSTRAINED not in padded(sharding.spec, typeof(x).ndim):
        if current is None or not fits_with(sharding.mesh, [current.mesh]):
            return distribute(x, sharding)
        if current.devices_indices_map(x.shape) == sharding.devices_indices_map(x.shape):
            return ShardedArray(x.aval, sharding, x.blocks())
    return run_on_mesh(sharding_constraint_p, [x], {"sharding": sharding})
