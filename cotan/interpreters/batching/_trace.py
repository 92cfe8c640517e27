"""The batching trace, and the batching of flat functions and jaxprs."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.avals import mapped_aval, unmapped_aval
from cotan._core.jaxpr import ClosedJaxpr, memoised
from cotan._core.lists import one_each
from cotan._core.primitive import Primitive
from cotan._core.staging import trace_closed
from cotan._core.trace import Trace, Tracer, TraceTag, labelled_contents, named_axis, reopened, state
from cotan._core.typing import Params
from cotan.interpreters.batching._ragged import RaggedAxis, element_type

not_mapped = None
NotMapped = type(None)


class ZeroIfMapped:
    """The class of `zero_if_mapped`, the destination "axis 0 if the value is batched, and otherwise none"."""

    def __repr__(self) -> str:
        return "zero_if_mapped"


zero_if_mapped = ZeroIfMapped()


class AxisData(NamedTuple):
    """The axis that is being mapped."""

    name: Hashable
    size: int
    spmd_name: Any = None
    explicit_mesh_axis: Any = None


# (axis_data, args, dims, **params) -> (out, dim). Called even when nothing is batched, for collectives.
fancy_primitive_batchers: dict[Primitive, Callable[..., Any]] = {}


def bind_unbatched(primitive: Primitive, args: Sequence[Any], params: Params) -> tuple[Any, Any]:
    """What a batching rule returns when the mapped axis does not concern it."""
    out = primitive.bind(*args, **params)
    return out, [None] * len(out) if primitive.multiple_results else None


class _SimpleRules:
    """`primitive_batchers`: rules of the form (args, dims, **params), skipped when nothing is batched."""

    def __init__(self) -> None:
        self._rules: dict[Primitive, Callable[..., Any]] = {}

    def __setitem__(self, primitive: Primitive, rule: Callable[..., Any]) -> None:
        def fancy(axis_data: AxisData, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> Any:
            if all(dim is None for dim in dims):
                return bind_unbatched(primitive, args, params)
            return rule(args, dims, **params)

        self._rules[primitive], fancy_primitive_batchers[primitive] = rule, fancy

    def __getitem__(self, primitive: Primitive) -> Callable[..., Any]:
        return self._rules[primitive]

    def __delitem__(self, primitive: Primitive) -> None:
        del self._rules[primitive], fancy_primitive_batchers[primitive]

    def get(self, primitive: Primitive, default: Any = None) -> Any:
        return self._rules.get(primitive, default)

    def __contains__(self, primitive: Primitive) -> bool:
        return primitive in self._rules


primitive_batchers = _SimpleRules()


class BatchTracer(Tracer):
    """One example of `val`, whose examples lie along `batch_dim`."""

    __slots__ = ("val", "batch_dim")

    def __init__(self, trace: "BatchTrace", val: Any, batch_dim: Any, source_info: Any = None) -> None:
        self._trace, self.val, self.batch_dim = trace, val, batch_dim
        if type(batch_dim) is RaggedAxis:
            self.aval = element_type(batch_dim, typeof(val))
        else:
            self.aval = mapped_aval(trace.axis_data.size, batch_dim, typeof(val))

    def _contents(self) -> str:
        contents = labelled_contents("val", self.val)
        return contents and f"{contents}, batch_dim={self.batch_dim}"

    def _origin(self) -> str:
        return "\nIt holds a different value for each example of a vmap."


class BatchTrace(Trace):
    """Applies each primitive to every example."""

    def __init__(self, parent_trace: Trace, tag: TraceTag, axis_data: AxisData) -> None:
        self.parent_trace, self.tag, self.axis_data, self.staging = parent_trace, tag, axis_data, parent_trace.staging

    def to_batch_info(self, x: Any) -> tuple[Any, Any]:
        return (x.val, x.batch_dim) if type(x) is BatchTracer and x._trace.tag is self.tag else (x, None)

    def wrap(self, value: Any, dim: Any) -> Any:
        return value if dim is None else BatchTracer(self, value, dim)

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        values, dims = zip(*map(self.to_batch_info, args)) if args else ((), ())
        rule = fancy_primitive_batchers.get(primitive)
        previous = state.trace
        state.trace = self.parent_trace
        try:
            if rule is not None:
                out, dim = rule(self.axis_data, values, dims, **params)
            elif all(dim is None for dim in dims):
                return primitive.bind(*values, **params)
            else:
                raise NotImplementedError(
                    f"Batching rule for '{primitive}' not implemented. Add one to batching.primitive_batchers."
                )
        finally:
            state.trace = previous
        if primitive.multiple_results:
            return [self.wrap(x, d) for x, d in zip(out, dim, strict=True)]
        return self.wrap(out, dim)


def moveaxis(x: Any, src: int, dst: int) -> Any:
    """Move one axis of an array."""
    ndim = typeof(x).ndim
    source, destination = src % ndim, dst % ndim
    if source == destination:
        return x
    order = [axis for axis in range(ndim) if axis != source]
    order.insert(destination, source)
    return hooks.transpose(x, order)


def broadcast(x: Any, sz: int, axis: int, mesh_axis: Any = None) -> Any:
    """Repeat an array `sz` times along a new axis."""
    shape = list(typeof(x).shape)
    axis %= len(shape) + 1
    shape.insert(axis, sz)
    return hooks.broadcast_in_dim(x, shape, [other for other in range(len(shape)) if other != axis])


def move_batch_axis(x: Any, size: int, source: int | None, destination: int) -> Any:
    """`x` with its examples along `destination`, repeated if it had no batch axis."""
    return broadcast(x, size, destination) if source is None else moveaxis(x, source, destination)


def bdim_at_front(x: Any, bdim: int | None, size: int, mesh_axis: Any = None) -> Any:
    """`x` with its examples along the first axis."""
    return move_batch_axis(x, size, bdim, 0)


def batch_size(args: Sequence[Any], dims: Sequence[int | None]) -> int:
    """The number of examples, read from the first batched argument."""
    return next(typeof(x).shape[dim] for x, dim in zip(args, dims) if dim is not None)


def batches_in_front(args: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """The batched arguments with their examples along the first axis, and the others as they are."""
    return [x if dim is None else moveaxis(x, dim, 0) for x, dim in zip(args, dims)]


def on_one_axis(args: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], int]:
    """Every argument with its examples where the first batched one has them, and that axis."""
    size, axis = batch_size(args, dims), next(dim for dim in dims if dim is not None)
    return [move_batch_axis(x, size, dim, axis) for x, dim in zip(args, dims)], axis


def batch_flat(
    function: Callable[..., Sequence[Any]],
    axis_data: AxisData,
    args: Sequence[Any],
    dims: Sequence[Any],
    tag: TraceTag | None = None,
) -> tuple[list[Any], list[Any]]:
    """A flat function's outputs on a batch, and the batch axis of each. `tag` re-enters a trace."""
    parent = state.trace
    trace = BatchTrace(parent, tag or TraceTag(), axis_data)
    state.trace = trace
    try:
        with named_axis(axis_data.name, axis_data.size), reopened([tag]) if tag else contextlib.nullcontext():
            outputs = function(*[trace.wrap(x, dim) for x, dim in zip(args, dims, strict=True)])
    finally:
        state.trace = parent
        if tag is None:
            trace.tag.ended = True
    pairs = [trace.to_batch_info(x) for x in outputs]
    return [x for x, _ in pairs], [dim for _, dim in pairs]


@memoised
def batch_jaxpr_to(
    jaxpr: ClosedJaxpr, axis_data: AxisData, in_axes: Sequence[int | None], out_axes: Sequence[int | None]
) -> tuple[ClosedJaxpr, list[int | None]]:
    """A batched jaxpr and its outputs' batch axes. An output goes where `out_axes` says; None leaves it as it falls."""
    found: list[Any] = []

    def batched(*args: Any) -> list[Any]:
        outputs, dims = batch_flat(jaxpr, axis_data, args, in_axes)
        found.extend(dim if axis is None else axis for dim, axis in zip(dims, out_axes, strict=True))
        return [
            x if dim == to else move_batch_axis(x, axis_data.size, dim, to) for x, dim, to in zip(outputs, dims, found)
        ]

    avals = [unmapped_aval(axis_data.size, axis, aval) for axis, aval in zip(in_axes, jaxpr.in_avals, strict=True)]
    return trace_closed(batched, avals), found


def batch_jaxpr2(
    closed_jaxpr: ClosedJaxpr, axis_data: AxisData, in_axes: Sequence[int | None]
) -> tuple[ClosedJaxpr, list[int | None]]:
    """A batched jaxpr, and where each output's batch axis falls."""
    return batch_jaxpr_to(closed_jaxpr, axis_data, in_axes, [None] * len(closed_jaxpr.outvars))


def batch_jaxpr_axes(
    closed_jaxpr: ClosedJaxpr, axis_data: AxisData, in_axes: Sequence[int | None], out_axes_dest: Sequence[Any]
) -> tuple[ClosedJaxpr, list[bool]]:
    """A batched jaxpr whose outputs go to axes, None or `zero_if_mapped`, and which of them are batched."""
    natural = batch_jaxpr2(closed_jaxpr, axis_data, in_axes)[1]
    pairs = list(zip(out_axes_dest, natural, strict=True))
    if any(wanted is None and dim is not None for wanted, dim in pairs):
        raise ValueError(f"The outputs have batch axes {natural}, so they cannot go to {list(out_axes_dest)}.")
    axes = [(None if dim is None else 0) if wanted is zero_if_mapped else wanted for wanted, dim in pairs]
    return batch_jaxpr_to(closed_jaxpr, axis_data, in_axes, axes)[0], [axis is not None for axis in axes]


def batch_jaxpr(
    closed_jaxpr: ClosedJaxpr, axis_data: AxisData, in_batched: Sequence[bool], instantiate: bool | Sequence[bool]
) -> tuple[ClosedJaxpr, list[bool]]:
    """A jaxpr with its batches along axis 0, and which outputs are batched. `instantiate` forces outputs to be."""
    forced = one_each(instantiate, len(closed_jaxpr.outvars))
    in_axes = [0 if flag else None for flag in in_batched]
    return batch_jaxpr_axes(closed_jaxpr, axis_data, in_axes, [0 if flag else zero_if_mapped for flag in forced])
