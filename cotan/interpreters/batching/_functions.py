"""Batching as transformations of wrapped functions, which is the form that interpreters written for JAX use."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cotan._core import hooks
from cotan._core.array import typeof
from cotan._core.lists import split_list
from cotan._core.trace import TraceTag
from cotan._core.tree import PyTreeDef, tree_flatten
from cotan.interpreters import _linear_util as lu
from cotan.interpreters.batching._elements import batch_with_zeros, is_vmappable, map_elements, match_axes
from cotan.interpreters.batching._trace import AxisData, batch_flat

Dims = Sequence[Any] | Callable[[], Sequence[Any]]


def _forced(dims: Dims) -> Sequence[Any]:
    return dims() if callable(dims) else dims


def batch(fun: Any, axis_data: AxisData, in_dims: Dims, out_dim_dests: Dims) -> lu.WrappedFun:
    """`vmap` of a flat function. Either list of axes may be a function that gives it."""

    def batched(function: Callable[..., Any], *args: Any) -> list[Any]:
        return map_elements(function, axis_data, args, _forced(in_dims), lambda: _forced(out_dim_dests))

    return lu.transformation2(batched, fun)


def _subtrace(function: Any, store: lu.Store, tag: TraceTag, axis_data: AxisData, in_dims: Dims, *args: Any) -> Any:
    outputs, dims = batch_flat(function, axis_data, args, _forced(in_dims), tag)
    store.store(tuple(dims))
    return outputs


def batch_subtrace(fun: Any, tag: TraceTag, axis_data: AxisData, in_dims: Dims) -> tuple[lu.WrappedFun, Any]:
    """A flat function batched within the `vmap` that has this tag, and a function giving its outputs' batch axes."""
    return lu.transformation_with_aux2(_subtrace, fun, tag, axis_data, in_dims)


def _jvp_subtrace(function: Any, store: lu.Store, tag: TraceTag, axis_data: AxisData, in_dims: Dims, *args: Any) -> Any:
    results, dims = batch_with_zeros(function, axis_data, args, list(_forced(in_dims)) * 2, tag)
    joint = [second if first is None else first for first, second in zip(*split_list(dims, len(dims) // 2))]
    store.store(tuple(joint))
    return match_axes(axis_data, dims, joint * 2, results)


def batch_custom_jvp_subtrace(fun: Any, tag: TraceTag, axis_data: AxisData, in_dims: Dims) -> tuple[lu.WrappedFun, Any]:
    """`batch_subtrace` for a function of primals and then tangents. Each output and its tangent get one batch axis."""
    return lu.transformation_with_aux2(_jvp_subtrace, fun, tag, axis_data, in_dims)


def batch_custom_vjp_bwd(bwd: Any, tag: TraceTag, axis_data: AxisData, in_dims: Dims, out_dim_dests: Dims) -> Any:
    """A flat backward rule, batched. The cotangent of an input that was not batched is summed over the examples."""

    def batched(function: Callable[..., Any], *args: Any) -> list[Any]:
        results, dims = batch_with_zeros(function, axis_data, args, _forced(in_dims), tag)
        return match_axes(axis_data, dims, _forced(out_dim_dests), results, sum_match=True)

    return lu.transformation2(batched, bwd)


def vtile(
    f_flat: Any, in_axes_flat: Dims, out_axes_flat: Dims, tile_size: int | None, axis_name: Hashable
) -> lu.WrappedFun:
    """Cut each mapped axis into `tile_size` tiles, map a flat function over the tiles, and join its outputs' tiles."""

    def cut(x: Any, axis: int | None, tiles: int) -> Any:
        if axis is None:
            return x
        shape = typeof(x).shape
        if tiles <= 0 or shape[axis] % tiles:
            raise ValueError(f"vtile cannot cut axis {axis} of shape {shape} into {tiles} equal tiles.")
        return hooks.reshape(x, (*shape[:axis], tiles, shape[axis] // tiles, *shape[axis + 1 :]))

    def join(x: Any, axis: int | None) -> Any:
        if axis is None:
            return x
        shape = typeof(x).shape
        return hooks.reshape(x, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def tiled(function: Callable[..., Any], *args: Any) -> list[Any]:
        axes = [axis if axis is None else axis % typeof(x).ndim for x, axis in zip(args, _forced(in_axes_flat))]
        tiles = tile_size or next((typeof(x).shape[axis] for x, axis in zip(args, axes) if axis is not None), None)
        if tiles is None:
            raise ValueError("vtile needs a tile_size, or an argument with a mapped axis.")
        destinations: list[Any] = []

        def flat(*elements: Any) -> Any:
            outputs = function(*elements)
            pairs = zip(outputs, _forced(out_axes_flat), strict=True)
            destinations.extend(axis if axis is None else axis % typeof(x).ndim for x, axis in pairs)
            return outputs

        inputs = [cut(x, axis, tiles) for x, axis in zip(args, axes, strict=True)]
        outputs = map_elements(flat, AxisData(axis_name, tiles), inputs, axes, lambda: destinations)
        return list(map(join, outputs, destinations))

    return lu.transformation2(tiled, f_flat)


def _flat_for_vmap(function: Any, store: lu.Store, in_tree: PyTreeDef, *leaves: Any) -> list[Any]:
    args, kwargs = in_tree.unflatten(leaves)
    outputs, out_tree = tree_flatten(function(*args, **kwargs), is_vmappable)
    store.store(out_tree)
    return outputs


def flatten_fun_for_vmap(fun: Any, in_tree: PyTreeDef) -> tuple[lu.WrappedFun, Any]:
    """A flat form of a function of `(args, kwargs)` whose vmappable results are leaves, and its output's structure."""
    return lu.transformation_with_aux2(_flat_for_vmap, fun, in_tree)
