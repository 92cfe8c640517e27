"""How arguments become the elements that a mapped function sees, and how its results are stacked."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cotan._core import dtypes, hooks
from cotan._core.array import to_array, typeof
from cotan._core.avals import canonicalize_axis, mapped_aval, unmapped_aval
from cotan._core.config import settings
from cotan._core.leaks import check_leaks
from cotan._core.source import with_user_line
from cotan._core.trace import TraceTag, named_axis, set_current_trace, state
from cotan.interpreters.ad import Zero
from cotan.interpreters.batching._ragged import Jumble, JumbleAxis, RaggedAxis, jumble_dim, make_jumble
from cotan.interpreters.batching._trace import AxisData, BatchTrace, batch_flat, move_batch_axis, zero_if_mapped

Vmappable: TypeAlias = Any
Elt: TypeAlias = Any
MapSpec: TypeAlias = Any
AxisSize: TypeAlias = Any
GetIdx = Callable[[], Any]
ToEltHandler = Callable[[Callable[..., Any], GetIdx, Vmappable, MapSpec], Elt]
FromEltHandler = Callable[[Callable[..., Any], AxisSize, Elt, MapSpec], Vmappable]
MakeIotaHandler = Callable[[AxisSize], Any]

vmappables: dict[type, tuple[type, type]] = {}
spec_types: set[type] = {JumbleAxis}
to_elt_handlers: dict[type, ToEltHandler] = {}
from_elt_handlers: dict[type, FromEltHandler] = {}
make_iota_handlers: dict[type, MakeIotaHandler] = {}


def register_vmappable(
    data_type: type,
    spec_type: type,
    axis_size_type: type,
    to_elt: ToEltHandler,
    from_elt: FromEltHandler,
    make_iota: MakeIotaHandler | None,
) -> None:
    """Let `vmap` map over a container, with instances of `spec_type` in `in_axes` and `out_axes`."""
    vmappables[data_type] = spec_type, axis_size_type
    spec_types.add(spec_type)
    to_elt_handlers[data_type] = to_elt
    from_elt_handlers[data_type] = from_elt
    if make_iota is not None:
        make_iota_handlers[axis_size_type] = make_iota


def unregister_vmappable(data_type: type) -> None:
    """Undo `register_vmappable`, keeping what other containers still use."""
    spec_type, axis_size_type = vmappables.pop(data_type)
    del to_elt_handlers[data_type], from_elt_handlers[data_type]
    if spec_type is not JumbleAxis and all(spec_type is not other for other, _ in vmappables.values()):
        spec_types.discard(spec_type)
    if all(axis_size_type is not other for _, other in vmappables.values()):
        make_iota_handlers.pop(axis_size_type, None)


def is_vmappable(x: Any) -> bool:
    """Whether `vmap` treats `x` as one leaf with handlers of its own."""
    return type(x) is Jumble or type(x) in vmappables


def make_iota(axis_size: AxisSize) -> Any:
    """The index of each example."""
    handler = make_iota_handlers.get(type(axis_size))
    return hooks.iota(dtypes.int32, (axis_size,), 0) if handler is None else handler(axis_size)


def matchaxis(axis_name: Hashable, sz: int, mesh_axis: Any, src: Any, dst: Any, x: Any, sum_match: bool = False) -> Any:
    """`x` with its examples moved from `src` to `dst`. Only a sum can take a batched value to an unbatched one."""
    if type(dst) is JumbleAxis:
        ragged = dict(src.move_stacked_axis(0).ragged_axes) if type(src) is RaggedAxis else {}
        data = move_batch_axis(x, sz, src.stacked_axis if ragged else src, 0)
        sizes = [ragged.get(axis, size) for axis, size in enumerate(typeof(data).shape)]
        return make_jumble(sz, sizes[1:], typeof(data).dtype, data)
    if type(src) is RaggedAxis:
        raise TypeError(with_user_line("vmap got a ragged output. Give it batching.jumble_axis in out_axes."))
    if dst is zero_if_mapped:
        dst = None if src is None else 0
    if dst is None:
        if src is None:
            return x
        if sum_match:
            return hooks.reduce_sum(x, (src,))
        named = "" if axis_name is None else f" (axis_name={axis_name!r})"
        raise ValueError(
            with_user_line(
                f"vmap has mapped output{named} but out_axes is None. The value differs between examples, "
                "so give it an axis, or reduce it first with a collective such as lax.pmean."
            )
        )
    if type(dst) is not int:
        raise TypeError(with_user_line(f"The batch axis of an array must be an int or None, but got {dst!r}."))
    aval = typeof(x)
    dst = canonicalize_axis(dst, aval.ndim + (src is None))
    if aval.kind == "0" and src is None:
        return np.zeros((*aval.shape[:dst], sz, *aval.shape[dst:]), dtypes.float0)
    return move_batch_axis(x, sz, src, dst)


def match_axes(
    axis_data: AxisData, sources: Sequence[Any], targets: Sequence[Any], values: Sequence[Any], sum_match: bool = False
) -> list[Any]:
    """`matchaxis` for each value. A `Zero` among them has the type of one example, and gets the type of the batch."""
    return [
        Zero(unmapped_aval(axis_data.size, None if target is zero_if_mapped else target, x.aval))
        if type(x) is Zero
        else matchaxis(axis_data.name, axis_data.size, axis_data.explicit_mesh_axis, source, target, x, sum_match)
        for source, target, x in zip(sources, targets, values, strict=True)
    ]


def batch_with_zeros(
    function: Callable[..., Sequence[Any]],
    axis_data: AxisData,
    args: Sequence[Any],
    dims: Sequence[Any],
    tag: TraceTag | None = None,
) -> tuple[list[Any], list[Any]]:
    """`batch_flat` for arguments that may be `Zero`. One that comes out is unbatched; see `match_axes`."""
    values = [Zero(mapped_aval(axis_data.size, dim, x.aval)) if type(x) is Zero else x for x, dim in zip(args, dims)]
    return batch_flat(function, axis_data, values, [None if type(x) is Zero else d for x, d in zip(args, dims)], tag)


def to_elt(trace: BatchTrace, get_idx: GetIdx, x: Vmappable, spec: MapSpec) -> Elt:
    """What a mapped function sees of the argument `x`."""
    if (handler := to_elt_handlers.get(type(x))) is not None:
        return handler(functools.partial(to_elt, trace, get_idx), get_idx, x, spec)
    if type(x) is Jumble:
        return trace.wrap(x.data, jumble_dim(x, spec))
    if spec is None:
        return x
    if type(spec) is not int:
        raise TypeError(with_user_line(f"vmap cannot map a value of type {type(x).__name__} along {spec!r}."))
    return trace.wrap(to_array(x), canonicalize_axis(spec, typeof(x).ndim))


def from_elt(trace: BatchTrace, axis_size: AxisSize, mesh_axis: Any, i: int, x: Elt, spec: MapSpec) -> Vmappable:
    """The stacked form of `x`, a mapped function's output number `i`."""
    if (handler := from_elt_handlers.get(type(x))) is not None:
        return handler(lambda size, value, axis: from_elt(trace, size, mesh_axis, i, value, axis), axis_size, x, spec)
    value, dim = trace.to_batch_info(x)
    with set_current_trace(trace.parent_trace):
        return matchaxis(trace.axis_data.name, axis_size, mesh_axis, dim, spec, value)


def map_elements(
    function: Callable[..., Sequence[Any]],
    axis_data: AxisData,
    args: Sequence[Any],
    specs: Sequence[MapSpec],
    destinations: Callable[[], Sequence[MapSpec]],
    sum_match: bool = False,
) -> list[Any]:
    """`vmap` of a flat function. `destinations` is called after it, when the outputs are known."""
    parent = state.trace
    trace = BatchTrace(parent, TraceTag(), axis_data)

    index: list[Any] = []

    def get_idx() -> Any:
        if not index:
            with set_current_trace(parent):
                index.append(trace.wrap(make_iota(axis_data.size), 0))
        return index[0]

    def stack(position: int, x: Any, spec: MapSpec) -> Any:
        if sum_match and spec is None and not is_vmappable(x):
            value, dim = trace.to_batch_info(x)
            with set_current_trace(parent):
                return matchaxis(axis_data.name, axis_data.size, None, dim, None, value, True)
        return from_elt(trace, axis_data.size, axis_data.explicit_mesh_axis, position, x, spec)

    try:
        with set_current_trace(trace), named_axis(axis_data.name, axis_data.size):
            outputs = function(*[to_elt(trace, get_idx, x, spec) for x, spec in zip(args, specs, strict=True)])
        outputs = [stack(i, x, spec) for i, (x, spec) in enumerate(zip(outputs, destinations(), strict=True))]
    finally:
        trace.tag.ended = True
    if settings.jax_check_tracer_leaks:
        index.clear()
        check_leaks(trace)
    return outputs
