"""Ready-made batching rules, for users' primitives."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.primitive import Primitive
from cotan.interpreters.batching._ragged import RaggedAxis, fill_padding
from cotan.interpreters.batching._trace import AxisData, bdim_at_front, fancy_primitive_batchers, primitive_batchers

BatchingRule = Callable[..., tuple[Any, Any]]
Identity = Callable[[Any], Any]  # dtype -> the value that changes no result

# What the `def` helpers have been told, which ragged `vmap` needs too.
elementwise_primitives: set[Primitive] = set()
reduction_identities: dict[Primitive, Identity] = {}


class _AxisRules:
    """`axis_primitive_batchers`: rules of the form (size, name, None, args, dims, **params), always called."""

    def __setitem__(self, primitive: Primitive, rule: BatchingRule) -> None:
        def fancy(axis_data: AxisData, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> Any:
            return rule(axis_data.size, axis_data.name, None, args, dims, **params)

        fancy_primitive_batchers[primitive] = fancy


axis_primitive_batchers = _AxisRules()


def _bind_along(prim: Primitive, args: Sequence[Any], dim: Any, params: dict[str, Any]) -> tuple[Any, Any]:
    out = prim.bind(*args, **params)
    return out, [dim] * len(out) if prim.multiple_results else dim


def _same_dim(a: Any, b: Any) -> bool:
    if type(a) is not RaggedAxis or type(b) is not RaggedAxis:
        return type(a) is type(b) and a == b
    layouts = [[(axis, id(lengths)) for axis, lengths in dim.ragged_axes] for dim in (a, b)]
    return a.stacked_axis == b.stacked_axis and layouts[0] == layouts[1]


def vectorized_batcher(prim: Primitive, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> tuple[Any, Any]:
    """The rule for an elementwise primitive whose operands are all batched along the same axis."""
    if not all(_same_dim(dim, dims[0]) for dim in dims):
        raise ValueError(f"{prim} was registered with defvectorized, but has batch axes {dims}. Use defbroadcasting.")
    return _bind_along(prim, args, dims[0], params)


def broadcast_batcher(prim: Primitive, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> tuple[Any, Any]:
    """The rule for an elementwise primitive that broadcasts scalars, and axes of size 1."""
    arrays = [(typeof(x).shape, dim) for x, dim in zip(args, dims) if typeof(x).ndim]
    if all(shape == arrays[0][0] and _same_dim(dim, arrays[0][1]) for shape, dim in arrays):
        return _bind_along(prim, args, arrays[0][1], params)
    if any(type(dim) is RaggedAxis for dim in dims):
        raise TypeError(f"The operands of {prim} must have the same ragged axes, with the same lengths.")
    leading = [bdim_at_front(x, dim, 1) if typeof(x).ndim else x for x, dim in zip(args, dims)]
    rank = max(typeof(x).ndim for x in leading)

    def padded(x: Any) -> Any:
        shape = typeof(x).shape
        missing = rank - len(shape)
        return hooks.broadcast_in_dim(x, shape + (1,) * missing, range(len(shape))) if shape and missing else x

    return _bind_along(prim, list(map(padded, leading)), 0, params)


def reducer_batcher(
    prim: Primitive, ident: Identity | None, args: Sequence[Any], dims: Sequence[Any], axes: Any, **params: Any
) -> tuple[Any, Any]:
    """The rule for a primitive that reduces one operand over `axes`. `ident(dtype)` fills ragged padding."""
    (x,), (dim,) = args, dims
    stacked = dim.stacked_axis if type(dim) is RaggedAxis else dim
    axes = tuple(axis + (axis >= stacked) for axis in axes)

    def after(axis: int) -> int:
        return axis - sum(reduced < axis for reduced in axes)

    out_dim: Any = after(stacked)
    if type(dim) is RaggedAxis:
        if reduced := tuple(pair for pair in dim.ragged_axes if pair[0] in axes):
            if ident is None:
                raise NotImplementedError(f"To reduce a ragged axis, {prim} needs an identity. Give defreducer one.")
            x = fill_padding(x, RaggedAxis(stacked, reduced), ident)
        if kept := tuple((after(axis), lengths) for axis, lengths in dim.ragged_axes if axis not in axes):
            out_dim = RaggedAxis(out_dim, kept)
    if "input_shape" in params:
        params["input_shape"] = typeof(x).shape
    return _bind_along(prim, [x], out_dim, params | {"axes": axes})


def defvectorized(prim: Primitive) -> None:
    """Give a primitive `vectorized_batcher` as its rule."""
    primitive_batchers[prim] = functools.partial(vectorized_batcher, prim)
    elementwise_primitives.add(prim)


def defbroadcasting(prim: Primitive) -> None:
    """Give a primitive `broadcast_batcher` as its rule."""
    primitive_batchers[prim] = functools.partial(broadcast_batcher, prim)
    elementwise_primitives.add(prim)


def defreducer(prim: Primitive, ident: Identity | None = None) -> None:
    """Give a primitive `reducer_batcher` as its rule. A second argument, `ident(dtype)`, fills ragged padding."""
    primitive_batchers[prim] = functools.partial(reducer_batcher, prim, ident)
    if ident is not None:
        reduction_identities[prim] = ident


# The signature shown is that of JAX 0.10, which has dropped the identity.
defreducer.__signature__ = inspect.signature(lambda prim: None)  # type: ignore[attr-defined]
