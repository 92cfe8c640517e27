"""The collectives that users call: on pytrees, over tuples of named axes, and within groups."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.avals import canonicalize_axis
from cotan._core.config import settings
from cotan._core.source import with_user_line
from cotan._core.tree import tree_flatten, tree_map
from cotan._core.typing import PyTree
from cotan.interpreters import batching
from cotan.lax._axis_names import listed, resolve, size_of
from cotan.lax._collectives import (
    all_gather_p,
    all_to_all_p,
    assume_invariant_p,
    axis_index,
    checked_groups,
    cut_axis,
    join_axes,
    pmax_p,
    pmin_p,
    ppermute_p,
    psum_p,
    pvary,
    reduce_scatter_p,
    regroup,
    senders_of,
    with_zero_row,
)

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_size",
    "pbroadcast",
    "pcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
]

P = ParamSpec("P")


def axis_size(axis_name: Any) -> int:
    """The size of a named axis, or the product of the sizes of a tuple of them."""
    return size_of(resolve(axis_name))


def pcast(x: PyTree, axis_name: Any, *, to: str) -> PyTree:
    """With `to="varying"`, treat a value as differing between the devices along some axes of a `shard_map`.

    The value is unchanged, but a gradient with respect to the result is each device's own and is not summed.
    """
    if to in ("unreduced", "reduced"):
        raise NotImplementedError(with_user_line(f"pcast to {to!r} is not supported. Use psum."))
    if to != "varying":
        raise ValueError(with_user_line(f"pcast needs to='varying', got {to!r}."))
    axis_size(axis_name)
    return tree_map(lambda leaf: pvary(leaf, settings.cotan_checked_axes.intersection(resolve(axis_name))), x)


def _in_any_groups(collective: Callable[P, PyTree]) -> Callable[P, PyTree]:
    """Groups of an axis that `xmap` has split cross devices, so each gathers the axis and keeps its own results."""

    @functools.wraps(collective)
    def call(*args: Any, **options: Any) -> PyTree:
        if options.get("axis_index_groups") is None:
            return collective(*args, **options)
        options |= dict(zip(("x", "axis_name", "split_axis", "concat_axis"), args))
        names = resolve(options["axis_name"])
        if len(names) == len(listed(options["axis_name"])):
            return collective(**options)  # type: ignore[call-arg]
        leaves, tree = tree_flatten(all_gather(options["x"], names))
        whole = batching.AxisData(object(), size_of(names))
        on_whole = functools.partial(call, **options | {"axis_name": whole.name})
        stacks, _ = batching.batch_flat(lambda *xs: on_whole(x=xs), whole, leaves, [0] * len(leaves))
        return tree.unflatten(lax.dynamic_index_in_dim(stack, axis_index(names), keepdims=False) for stack in stacks)

    return call


@_in_any_groups
def psum(x: PyTree, axis_name: Any, *, axis_index_groups: Any = None) -> PyTree:
    """The sum over a named axis, for every example. Booleans are counted, and a Python or NumPy value stays one."""

    def total(leaf: Any) -> Any:
        if type(leaf) in (int, float, complex):
            return leaf * checked_groups(axis_index_groups, resolve(axis_name))[1]
        if type(leaf) is np.ndarray and leaf.dtype.kind in "iuf" and leaf.itemsize >= 4:
            if int not in map(type, listed(axis_name)):  # every example has the same constant
                return np.asarray(leaf * total(1)).astype(typeof(leaf).dtype)
        leaf = lax.convert_element_type(leaf, dtypes.int32) if typeof(leaf).kind == "b" else leaf
        return psum_p.apply(leaf, axis_name, axis_index_groups)

    return tree_map(total, x)


def pmean(x: PyTree, axis_name: Any, *, axis_index_groups: Any = None) -> PyTree:
    """The mean over a named axis, for every example."""
    count = axis_size(axis_name) if axis_index_groups is None else len(axis_index_groups[0])

    def mean(leaf: Any) -> Any:
        dtype = typeof(leaf).dtype
        if dtypes.kind(dtype) == "f" and dtype.itemsize < 4:  # the sum and the count may not fit in it
            return lax.convert_element_type(mean(lax.convert_element_type(leaf, dtypes.float32)), dtype)
        return psum(leaf, axis_name, axis_index_groups=axis_index_groups) / count

    return tree_map(mean, x)


@_in_any_groups
def pmax(x: PyTree, axis_name: Any, *, axis_index_groups: Any = None) -> PyTree:
    """The maximum over a named axis, for every example."""
    return tree_map(lambda leaf: pmax_p.apply(leaf, axis_name, axis_index_groups), x)


@_in_any_groups
def pmin(x: PyTree, axis_name: Any, *, axis_index_groups: Any = None) -> PyTree:
    """The minimum over a named axis, for every example."""
    return tree_map(lambda leaf: pmin_p.apply(leaf, axis_name, axis_index_groups), x)


def _axis_by_axis(axis_name: Any, axis_index_groups: Any) -> tuple[list[dict[str, Any]], int]:
    """A collective's parameters for each of the named axes, and how many examples work together in all."""
    names = resolve(axis_name)
    groups, size = checked_groups(axis_index_groups, names)
    sizes = [size] if groups else [size_of((name,)) for name in names]
    return [{"axis_name": (name,), "axis_index_groups": groups, "axis_size": n} for name, n in zip(names, sizes)], size


def _checked_split(operation: str, x: Any, axis: int, size: int, tiled: bool) -> int:
    axis = canonicalize_axis(axis, typeof(x).ndim)
    found = typeof(x).shape[axis]
    if found % size if tiled else found != size:
        raise ValueError(
            with_user_line(
                f"{operation} requires the size of axis {axis} of its operand ({found}) to be "
                f"{'divisible by' if tiled else 'equal to'} the size of the named axis ({size})."
            )
        )
    return axis


@_in_any_groups
def all_gather(
    x: PyTree, axis_name: Any, *, axis_index_groups: Any = None, axis: int = 0, tiled: bool = False, to: str = "varying"
) -> PyTree:
    """All the examples' values, stacked along a new `axis`, or with `tiled` joined along an existing one."""
    if to not in ("varying", "invarying"):
        raise ValueError(with_user_line(f"all_gather needs to='varying' or to='invarying', got {to!r}."))
    steps, _ = _axis_by_axis(axis_name, axis_index_groups)
    shared = tuple(name for name in resolve(axis_name) if name in settings.cotan_checked_axes)

    def gather(leaf: Any) -> Any:
        position = canonicalize_axis(axis, typeof(leaf).ndim + (not tiled))
        for count, params in enumerate(reversed(steps)):
            leaf = all_gather_p.bind(leaf, all_gather_dimension=position, tiled=tiled or count > 0, **params)
        is_shared = to == "invarying" and shared and axis_index_groups is None
        return assume_invariant_p.bind(leaf, axes=shared) if is_shared else leaf

    return tree_map(gather, x)


@_in_any_groups
def psum_scatter(
    x: PyTree, axis_name: Any, *, scatter_dimension: int = 0, axis_index_groups: Any = None, tiled: bool = False
) -> PyTree:
    """`psum`, of which each example keeps its own index along `scatter_dimension`, or with `tiled` its own block."""
    steps, size = _axis_by_axis(axis_name, axis_index_groups)

    def scatter(leaf: Any) -> Any:
        position = _checked_split("psum_scatter", leaf, scatter_dimension, size, tiled)
        for count, params in enumerate(steps, 1):
            leaf = reduce_scatter_p.bind(leaf, scatter_dimension=position, tiled=tiled or count < len(steps), **params)
        return leaf

    return tree_map(scatter, x)


@_in_any_groups
def all_to_all(
    x: PyTree, axis_name: Any, split_axis: int, concat_axis: int, *, axis_index_groups: Any = None, tiled: bool = False
) -> PyTree:
    """Send each example its part of `split_axis`, and stack (with `tiled`, join) what arrives along `concat_axis`."""
    steps, size = _axis_by_axis(axis_name, axis_index_groups)

    def exchange(leaf: Any) -> Any:
        split = _checked_split("all_to_all", leaf, split_axis, size, tiled)
        concat = canonicalize_axis(concat_axis, typeof(leaf).ndim)
        # With a leading axis for each name, an exchange turns that axis from receivers into senders.
        parts = batching.moveaxis(cut_axis(leaf, split, size) if tiled else leaf, split, 0)
        parts = regroup(parts, 0, 1, [params["axis_size"] for params in steps])
        for position, params in enumerate(steps):
            parts = all_to_all_p.bind(parts, split_axis=position, concat_axis=position, **params)
        received = batching.moveaxis(regroup(parts, 0, len(steps), [size]), 0, concat)
        return join_axes(received, concat) if tiled else received

    return tree_map(exchange, x)


def pswapaxes(x: PyTree, axis_name: Any, axis: int, *, axis_index_groups: Any = None) -> PyTree:
    """Exchange a named axis with a positional one of the same size."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: PyTree, axis_name: Any, perm: Sequence[tuple[int, int]]) -> PyTree:
    """Send values along the (sender, receiver) pairs of `perm`. An example that receives nothing gets zeros."""
    names, size = resolve(axis_name), axis_size(axis_name)
    pairs = tuple((operator.index(sender) % size, operator.index(receiver) % size) for sender, receiver in perm)
    if any(len(set(side)) < len(pairs) for side in zip(*pairs)):
        raise ValueError(with_user_line(f"ppermute sources and destinations must be unique, got {pairs}."))
    if len(names) == 1:
        return tree_map(lambda leaf: ppermute_p.bind(leaf, axis_name=tuple(names), perm=pairs), x)
    sender = lax.dynamic_index_in_dim(np.array(senders_of(pairs, size), np.int32), axis_index(names), keepdims=False)
    return tree_map(lambda leaf: lax.dynamic_index_in_dim(with_zero_row(leaf), sender, 0, False), all_gather(x, names))


def pshuffle(x: PyTree, axis_name: Any, perm: Sequence[int]) -> PyTree:
    """Give example `i` the value of example `perm[i]`."""
    if sorted(perm) != list(range(len(perm))):
        raise ValueError(with_user_line(f"`perm` does not represent a permutation: {perm}"))
    return ppermute(x, axis_name, [(sender, receiver) for receiver, sender in enumerate(perm)])


def pbroadcast(x: PyTree, axis_name: Any, source: int) -> PyTree:
    """Give every example the value of example `source`."""
    return tree_map(lambda gathered: lax.index_in_dim(gathered, source, keepdims=False), all_gather(x, axis_name))
