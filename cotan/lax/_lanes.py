"""Control flow under `vmap` when the examples, or lanes, do not all take the same path."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cotan._core import dtypes, hooks
from cotan._core.array import scalar_like, typeof
from cotan._core.avals import mapped_aval
from cotan._core.jaxpr import ClosedJaxpr, all_equations, memoised
from cotan._core.lists import merge, partition
from cotan._core.primitive import Primitive
from cotan._core.staging import trace_closed
from cotan.interpreters import ad, batching
from cotan.lax._arithmetic import stop_gradient
from cotan.lax._builtin import Builtin
from cotan.lax._creation import full_like, iota
from cotan.lax._dynamic import dynamic_index_in_dim
from cotan.lax._logic import select_n_p
from cotan.lax._reductions import reduce_max, reduce_or
from cotan.lax._scan import bind_scan
from cotan.lax._slicing import concatenate, index_in_dim, slice_in_dim


def any_lane(mask: Any) -> Any:
    ndim = typeof(mask).ndim
    return reduce_or(mask, tuple(range(ndim))) if ndim else mask


def largest(counts: Any) -> Any:
    """The largest of the lanes' counts, or zero if there are no lanes."""
    return reduce_max(counts, tuple(range(typeof(counts).ndim))) if typeof(counts).size else scalar_like(counts, 0)


def select_lanes(mask: Any, on_true: Any, on_false: Any) -> Any:
    """Choose lane by lane between two arrays whose leading axes are those of `mask`."""
    ndim, aval = typeof(mask).ndim, typeof(on_true)
    if aval.kind == "0":
        return on_true
    if 0 < ndim < aval.ndim:
        mask = hooks.broadcast_in_dim(mask, aval.shape, tuple(range(ndim)))
    return select_n_p.bind(mask, on_false, on_true)


def borrow_lane(active: Any, *values: Any) -> list[Any]:
    """The values with those of an active lane in place of each idle lane's. The lanes are the last axis of `active`."""
    shape = typeof(active).shape
    if len(shape) > 1:
        axis_data = batching.AxisData(None, shape[0])
        outputs, dims = batching.batch_flat(borrow_lane, axis_data, (active, *values), [0] * (len(values) + 1))
        return [batching.bdim_at_front(x, dim, shape[0]) for x, dim in zip(outputs, dims)]
    if not shape[0]:
        return list(values)
    lanes = iota(dtypes.int32, shape[0])
    lender = reduce_max(select_lanes(active, lanes, full_like(lanes, 0)), (0,))
    lent = [dynamic_index_in_dim(stop_gradient(x), lender, 0, keepdims=False) for x in values]
    return [select_lanes(active, x, batching.broadcast(y, shape[0], 0)) for x, y in zip(values, lent)]


class ActiveLanes(Builtin):
    """The identity on values whose results will be thrown away in the lanes that are not `active`.

    It costs nothing until it is differentiated. An idle lane may compute NaN, and NaN times a zero cotangent is NaN,
    so the derivative cuts those lanes' tangents. That cannot protect an operand which all lanes share; with `borrow`,
    idle lanes also repeat the work of an active one, so that they compute nothing that it does not.
    """

    multiple_results = True

    def abstract(self, active: Any, *avals: Any, borrow: bool) -> list[Any]:
        return list(avals)

    def expand(self, active: Any, *values: Any, borrow: bool) -> list[Any]:
        return list(values)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, borrow: bool) -> Any:
        active, *values = primals
        cut = [t if type(t) is ad.Zero else select_lanes(active, t, hooks.zeros(typeof(t))) for t in tangents[1:]]
        return borrow_lane(active, *values) if borrow else self.bind(*primals, borrow=False), cut

    def transpose(self, cotangents: Sequence[Any], active: Any, *values: Any, borrow: bool) -> list[Any]:
        return [
            None,
            *[x if type(x) is ad.Zero else select_lanes(active, x, hooks.zeros(typeof(x))) for x in cotangents],
        ]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, borrow: bool) -> Any:
        size = batching.batch_size(args, dims)
        # Unless the mask differs along the new axis, a value that does not can stay as it is.
        moved = [dim is not None or dims[0] is not None for dim in dims[1:]]
        kept, values = partition(moved, zip(args[1:], dims[1:]))
        outputs = self.bind(
            *[batching.bdim_at_front(x, dim, size) for x, dim in [(args[0], dims[0]), *values]], borrow=borrow
        )
        shared = self.bind(args[0], *[x for x, _ in kept], borrow=borrow) if kept else []
        return merge(moved, shared, outputs), [0 if flag else None for flag in moved]


active_lanes_p = ActiveLanes("active_lanes")


def mark_active(active: Any, values: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
    """Pass the batched values through `active_lanes_p`, if any value can have a derivative."""
    inexact = [typeof(x).kind in "fc" for x in values]
    if not any(inexact):
        return list(values)
    shared, own = partition(batched, values)
    borrow = any(partition(batched, inexact)[0])
    return merge(batched, shared, active_lanes_p.bind(active, *own, borrow=borrow))


class LaneMax(Builtin):
    """The largest value that a scalar has in any lane of any enclosing `vmap`. Without one, it is the identity."""

    def abstract(self, x: Any) -> Any:
        return x

    def expand(self, x: Any) -> Any:
        return x

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> Any:
        return self.bind(largest(args[0])), None


lane_max_p = LaneMax("lane_max")


@memoised
def uses_axis(jaxpr: ClosedJaxpr, name: Hashable) -> bool:
    """Whether a collective in the jaxpr names this axis, so that its lanes must run together."""
    if name is None:
        return False
    found = [eqn.params.get("axis_name", eqn.params.get("axes")) for eqn in all_equations(jaxpr.jaxpr)]
    return any(name in (axes if isinstance(axes, tuple) else (axes,)) for axes in found)


def map_lanes(function: Callable[..., Sequence[Any]], size: int, args: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
    """Apply a flat function, which closes over no tracer, to one lane after another. The results' lanes come first."""
    batched = [dim is not None for dim in dims]
    consts, xs = partition(batched, batching.batches_in_front(args, dims))
    avals = [typeof(x) for x in consts] + [mapped_aval(size, 0, typeof(x)) for x in xs]
    body = trace_closed(lambda *parts: function(*merge(batched, parts[: len(consts)], parts[len(consts) :])), avals)
    return bind_scan(body, consts, [], xs, size)


def map_slices(
    function: Callable[..., Sequence[Any]], size: int, width: int, args: Sequence[Any], dims: Sequence[Any]
) -> list[Any]:
    """`map_lanes` for a function of `width` lanes, which come first. Copies of the last lane fill the last slice."""
    count = -(-size // width)

    def cut(x: Any, dim: int) -> Any:
        x = batching.moveaxis(x, dim, 0)
        if size % width:
            last = stop_gradient(index_in_dim(x, size - 1, keepdims=False))
            x = concatenate([x, batching.broadcast(last, -size % width, 0)], 0)
        return hooks.reshape(x, (count, width, *x.shape[1:]))

    slices = [x if dim is None else cut(x, dim) for x, dim in zip(args, dims)]
    outputs = map_lanes(function, count, slices, [None if dim is None else 0 for dim in dims])
    return [slice_in_dim(hooks.reshape(x, (count * width, *x.shape[2:])), 0, size) for x in outputs]


def lane_by_lane(
    primitive: Primitive, size: int, args: Sequence[Any], dims: Sequence[Any], params: dict[str, Any]
) -> Any:
    """A batching rule that loops over the lanes, so that each has exactly the effects that it would have alone."""
    outputs = map_lanes(lambda *parts: primitive.bind(*parts, **params), size, args, dims)
    return outputs, [0] * len(outputs)
