"""The `lax` operations that move elements, for BCOO arrays."""

import operator
from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.typing import ArrayLike, Shape
from cotan._transforms.vmap import vmap
from cotan.experimental.sparse import _layout, _primitives
from cotan.experimental.sparse._base import refuse
from cotan.experimental.sparse._bcoo import BCOO, assembled, checked, entries_of, packed
from cotan.experimental.sparse._entries import counter, fitting, widened
from cotan.experimental.sparse._products import dense_shape, free_axes
from cotan.lax._shapes import int_tuple


def bcoo_transpose(mat: BCOO, *, permutation: Sequence[int]) -> BCOO:
    """Permute the axes. A batch or dense axis that moves among the others becomes sparse."""
    permutation = int_tuple(permutation)
    shape = dense_shape(lambda x: lax.transpose(x, permutation), checked(mat).shape)
    if permutation == tuple(range(mat.ndim)):
        return mat
    buffers = _primitives.bcoo_transpose_p.bind(mat.data, mat.indices, permutation=permutation, spinfo=mat._info)
    return assembled(buffers, shape, unique=mat.unique_indices)


def bcoo_broadcast_in_dim(
    mat: BCOO, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCOO:
    """`lax.broadcast_in_dim`. New axes in front of the sparse ones become batch axes."""
    shape = dense_shape(lambda x: lax.broadcast_in_dim(x, shape, broadcast_dimensions), checked(mat).shape)
    return packed(_layout.broadcast(mat._entries(), shape, int_tuple(broadcast_dimensions)), unique=mat.unique_indices)


def bcoo_reshape(
    mat: BCOO, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None, sharding: Any = None
) -> BCOO:
    """`lax.reshape`: permute the axes by `dimensions`, if given, and regroup the elements."""
    shape = dense_shape(lambda x: lax.reshape(x, new_sizes, dimensions), checked(mat).shape)
    entries = mat._entries() if dimensions is None else _layout.transposed(mat._entries(), int_tuple(dimensions))
    return packed(_layout.reshaped(entries, shape), unique=mat.unique_indices)


def bcoo_squeeze(arr: BCOO, *, dimensions: Sequence[int]) -> BCOO:
    """Remove axes of size 1."""
    dense_shape(lambda x: lax.squeeze(x, dimensions), checked(arr).shape)
    axes = [canonicalize_axis(axis, arr.ndim) for axis in dimensions]
    return packed(_layout.reduced(arr._entries(), axes), arr.indices_sorted, arr.unique_indices)


def bcoo_rev(operand: BCOO, dimensions: Sequence[int]) -> BCOO:
    """Reverse along some axes."""
    dense_shape(lambda x: lax.rev(x, dimensions), checked(operand).shape)
    return packed(_layout.flipped(operand._entries(), int_tuple(dimensions)), unique=operand.unique_indices)


def bcoo_concatenate(operands: Sequence[BCOO], *, dimension: int) -> BCOO:
    """Join arrays of one dtype along an axis."""
    if not all(isinstance(x, BCOO) for x in operands):
        refuse(ValueError, f"bcoo_concatenate needs BCOO arrays, got {[type(x).__name__ for x in operands]}.")
    shape = dense_shape(lambda *arrays: lax.concatenate(arrays, dimension), *[x.shape for x in operands])
    return packed(_layout.concatenated(list(map(entries_of, operands)), operator.index(dimension), shape))


def bcoo_slice(
    mat: BCOO, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None = None
) -> BCOO:
    """`lax.slice`. The result keeps room for every entry, unless it has fewer positions than that."""
    shape = dense_shape(lambda x: lax.slice(x, start_indices, limit_indices, strides), checked(mat).shape)
    steps = (1,) * mat.ndim if strides is None else int_tuple(strides)
    return packed(_layout.window(mat._entries(), int_tuple(start_indices), shape, steps))


def clipped_window(mat: BCOO, starts: Sequence[Any], sizes: Shape) -> BCOO:
    """A window that is moved inside the array if need be. Whole axes take None as their start."""
    corner: list[Any] = []
    for start, size, extent in zip(starts, sizes, mat.shape):
        if start is None or size == extent:
            corner.append(0)
        else:
            start = jnp.clip(widened(jnp.asarray(start), extent), 0, extent - size)
            corner.append(start.astype(fitting(jnp.dtype("int32"), extent)))
    return packed(_layout.window(mat._entries(), corner, sizes, (1,) * mat.ndim))


def bcoo_dynamic_slice(mat: BCOO, start_indices: Sequence[Any], slice_sizes: Sequence[int]) -> BCOO:
    """`lax.dynamic_slice`: a window whose start may be traced."""
    starts = [jnp.asarray(start) for start in start_indices]
    sizes = dense_shape(lambda x: lax.dynamic_slice(x, starts, slice_sizes), checked(mat).shape)
    starts = [widened(start, extent) for start, extent in zip(starts, mat.shape)]
    return clipped_window(mat, [jnp.where(i < 0, i + extent, i) for i, extent in zip(starts, mat.shape)], sizes)


def bcoo_gather(
    operand: BCOO,
    start_indices: ArrayLike,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Any = None,
    fill_value: Any = None,
) -> BCOO:
    """`lax.gather`. Each window keeps room for every entry, and the only possible `fill_value` is 0."""
    vectors, numbers, sizes = jnp.asarray(start_indices), dimension_numbers, int_tuple(slice_sizes)
    shape = dense_shape(lambda x: lax.gather(x, vectors, numbers, sizes), checked(operand).shape)
    fills = mode is not None and lax.GatherScatterMode.from_any(mode) is lax.GatherScatterMode.FILL_OR_DROP
    if fills and (fill_value is None or fill_value != 0):
        refuse(NotImplementedError, "A sparse gather can only fill with zeros. Pass fill_value=0, or mode='clip'.")
    listed = vectors.shape[:-1]
    starts = {axis: vectors[..., i] for i, axis in enumerate(numbers.start_index_map)}
    for axis, partner in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        starts[axis] = counter(listed, partner)

    def read(corner: dict[int, Array], wanted: Array) -> BCOO:
        part = clipped_window(operand, [corner.get(axis) for axis in range(operand.ndim)], sizes)._entries()
        for axis, start in corner.items() if fills else ():
            start = widened(start, operand.shape[axis])
            wanted &= (start >= 0) & (start <= operand.shape[axis] - sizes[axis])
        return packed(
            _layout.reduced(part.only(wanted), (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
        )

    read_all: Any = read
    for _ in listed:
        read_all = vmap(read_all)
    sources = [*free_axes(len(shape), numbers.offset_dims), *numbers.offset_dims]
    windows = read_all(starts, jnp.ones(listed, bool))
    return bcoo_transpose(windows, permutation=[sources.index(axis) for axis in range(len(shape))])
