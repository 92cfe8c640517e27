"""Slices whose start is computed. A start is always moved so that the slice lies inside the array."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, scalar, scalar_like, to_array, typeof
from cotan._core.avals import ShapedArray, canonicalize_axis, canonicalize_shape
from cotan._core.sizes import fits_int32, is_symbolic, max_dim
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer
from cotan._core.typing import ArrayLike, Shape
from cotan.interpreters import ad, batching
from cotan.lax import _arithmetic, _creation, _logic, _shapes, _slicing
from cotan.lax._addressing import CLIP, GatherDimensionNumbers, Indexing, ScatterDimensionNumbers
from cotan.lax._builtin import aval_of
from cotan.lax._gather import gather
from cotan.lax._scatter import scatter
from cotan.lax._typed import cast, index_dtype

__all__ = [
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_slice_p",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
    "dynamic_update_slice_p",
]

ZERO: ArrayImpl = scalar(0, ShapedArray((), dtypes.int32))


def _check(name: str, operand: ShapedArray, sizes: Shape, starts: Sequence[ShapedArray]) -> frozenset[Any]:
    """Refuse a slice that cannot fit, and return the mesh axes that it varies over."""
    if len(starts) != operand.ndim or any(start.ndim or start.kind not in "iu" for start in starts):
        raise TypeError(
            f"{name} needs a scalar integer start per axis of {operand.shape}, got [{', '.join(map(str, starts))}]."
        )
    if len(sizes) != operand.ndim or not all(0 <= size <= limit for size, limit in zip(sizes, operand.shape)):
        raise TypeError(f"{name}: a slice of shape {sizes} does not fit in an operand of shape {operand.shape}.")
    return operand.vma.union(*[start.vma for start in starts])


def _region(shape: Shape, sizes: Shape, starts: Sequence[np.ndarray]) -> tuple[Any, ...]:
    firsts = [max(0, min(int(start), limit - size)) for start, size, limit in zip(starts, sizes, shape)]
    return (*[slice(first, first + size) for first, size in zip(firsts, sizes)], ...)


def _start_vectors(starts: Sequence[Any], dims: Sequence[Any], axes: Sequence[int], shape: Shape, size: int) -> Any:
    """The starts along `axes` as the indices of a gather or a scatter, with one row for each example."""
    columns = [starts[axis] for axis in axes]
    if len({typeof(x).dtype for x in columns}) > 1:
        columns = [_as_index(x, functools.reduce(max_dim, shape)) for x in columns]
    spread = [
        _shapes.broadcast_in_dim(x, (size, 1), () if dims[axis] is None else (0,)) for x, axis in zip(columns, axes)
    ]
    return spread[0] if len(spread) == 1 else _slicing.concatenate(spread, 1)


def _as_index(start: Any, limit: int) -> Any:
    """A start in the index type for `limit` elements, kept from wrapping round."""
    dtype = typeof(start).dtype
    if is_symbolic(limit):
        limit = 2**31 - 1
    if dtypes.iinfo(dtype).max > limit:
        start = _arithmetic.clamp(scalar_like(start, 0), start, scalar_like(start, limit))
    return cast(start, index_dtype(limit))


def _moving_axes(shape: Shape, sizes: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, (limit, size) in enumerate(zip(shape, sizes)) if size != limit)


class DynamicSlice(Indexing):
    """`operand[start : start + size]` along every axis."""

    def abstract(self, operand: ShapedArray, *starts: ShapedArray, slice_sizes: Shape) -> ShapedArray:
        return operand.update(shape=slice_sizes, vma=_check(self.name, operand, slice_sizes, starts))

    def reference(self, operand: np.ndarray, *starts: np.ndarray, slice_sizes: Shape) -> np.ndarray:
        return operand[_region(operand.shape, slice_sizes, starts)]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(ad.instantiate_zeros(tangents[0]), *primals[1:], **params)

    def transpose(self, cotangent: Any, operand: Any, *starts: Any, slice_sizes: Shape) -> list[Any]:
        return [dynamic_update_slice_p.bind(_creation.zeros(operand.aval), cotangent, *starts), *[None] * len(starts)]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, slice_sizes: Shape) -> tuple[Any, Any]:
        (operand, *starts), (dim, *start_dims) = args, dims
        size = batching.batch_size(args, dims)
        shape = tuple(n for axis, n in enumerate(typeof(operand).shape) if axis != dim)
        axes = _moving_axes(shape, slice_sizes)
        if all(start_dims[axis] is None for axis in axes):
            starts = [start if start_dim is None else ZERO for start, start_dim in zip(starts, start_dims)]
            if dim is None:
                return self.bind(operand, *starts, slice_sizes=slice_sizes), None
            return self.bind(
                operand, *_shapes.inserted(starts, dim, ZERO), slice_sizes=_shapes.inserted(slice_sizes, dim, size)
            ), dim
        indices = _start_vectors(starts, start_dims, axes, shape, size)
        window = tuple(range(1, len(shape) + 1))
        if dim is None:
            return gather(operand, indices, GatherDimensionNumbers(window, (), axes), slice_sizes, mode=CLIP), 0
        numbers = GatherDimensionNumbers(window, (), tuple(axis + (axis >= dim) for axis in axes), (dim,), (0,))
        sizes = _shapes.inserted(slice_sizes, dim, int(size != 0))
        return gather(operand, indices, numbers, sizes, mode=CLIP, unique_indices=True), 0


class DynamicUpdateSlice(Indexing):
    """The operand with `update` written at `starts`."""

    def abstract(self, operand: ShapedArray, update: ShapedArray, *starts: ShapedArray) -> ShapedArray:
        self.check_dtypes((operand, update))
        vma = _check(self.name, operand, update.shape, starts) | update.vma
        return operand.update(weak_type=False, vma=vma)

    def reference(self, operand: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        out = operand.copy()
        out[_region(operand.shape, update.shape, starts)] = update
        return out

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return self.bind(*primals), self.bind(*map(ad.instantiate_zeros, tangents[:2]), *primals[2:])

    def transpose(self, cotangent: Any, operand: Any, update: Any, *starts: Any) -> list[Any]:
        given, results = aval_of(update), [None] * (2 + len(starts))
        if ad.is_undefined_primal(operand):
            results[0] = self.bind(cotangent, _creation.zeros(given), *starts)
        if ad.is_undefined_primal(update):
            results[1] = dynamic_slice_p.bind(cotangent, *starts, slice_sizes=given.shape)
        return results

    def batch(self, args: Sequence[Any], dims: Sequence[Any]) -> tuple[Any, Any]:
        size = batching.batch_size(args, dims)
        starts, start_dims = args[2:], dims[2:]
        shape, sizes = (tuple(n for axis, n in enumerate(typeof(args[i]).shape) if axis != dims[i]) for i in (0, 1))
        axes = _moving_axes(shape, sizes)
        dim = dims[0] or 0  # The operand is the large one, so it stays as it lies.
        operand = batching.move_batch_axis(args[0], size, dims[0], dim)
        if all(start_dims[axis] is None for axis in axes):
            starts = [start if start_dim is None else ZERO for start, start_dim in zip(starts, start_dims)]
            update = batching.move_batch_axis(args[1], size, dims[1], dim)
            return self.bind(operand, update, *_shapes.inserted(starts, dim, ZERO)), dim
        indices = _start_vectors(starts, start_dims, axes, shape, size)
        window = tuple(range(1, len(shape) + 1))
        numbers = ScatterDimensionNumbers(window, (), tuple(axis + (axis >= dim) for axis in axes), (dim,), (0,))
        update = batching.bdim_at_front(args[1], dims[1], size)
        return scatter(operand, indices, update, numbers, mode=CLIP, unique_indices=True), dim


dynamic_slice_p = DynamicSlice("dynamic_slice")
dynamic_update_slice_p = DynamicUpdateSlice("dynamic_update_slice")


def read_element(vector: Any, position: Any) -> Any:
    """`vector[position]`, for loops in expansions. The position is clipped, and never counts from the end."""
    return _shapes.reshape(dynamic_slice_p.bind(vector, position, slice_sizes=(1,)), ())


def write_element(vector: Any, position: Any, value: Any) -> Any:
    """The vector with one element replaced; see `read_element`."""
    return dynamic_update_slice_p.bind(vector, _shapes.reshape(value, (1,)), position)


def _start(start: Any, limit: int, wrap: bool) -> Any:
    """One start as the primitives take it: a negative one has been counted from the end if `wrap` says so."""
    if type(start) is not int:
        start = to_array(start) if is_symbolic(start) else start
        aval = typeof(start)
        if aval.shape or aval.kind not in "iu":
            return start  # The primitive refuses it.
        if isinstance(start, Tracer):
            if not wrap or aval.kind == "u":
                return start
            start = cast(start, dtypes.int32) if aval.dtype.itemsize < 4 else start
            from_end = _arithmetic.add(start, scalar_like(start, limit))
            return _logic.select(_logic.lt(start, scalar_like(start, 0)), from_end, start)
        start = int(start)
    elif start < 0 and not wrap:
        raise ValueError(with_user_line(f"The start {start} is negative, but allow_negative_indices is False."))
    if start < 0 and wrap:
        start += limit
        if is_symbolic(start):
            return scalar(start, ZERO.aval)
    reach = 2**31 - 1 if fits_int32(limit) else limit  # A start beyond this is clipped anyway.
    return scalar(max(-reach, min(start, reach)), ShapedArray((), index_dtype(limit))) if start else ZERO


def _starts(shape: Shape, start_indices: Any, wrap: bool | Sequence[bool]) -> list[Any]:
    if not isinstance(start_indices, (tuple, list)):
        given = typeof(start_indices).shape
        if len(given) != 1:
            raise ValueError(with_user_line(f"Slice indices must be a 1D sequence, got shape {given}."))
        if isinstance(start_indices, Tracer):
            start_indices = [_slicing.index_in_dim(start_indices, i, keepdims=False) for i in range(given[0])]
        else:
            start_indices = list(np.asarray(start_indices))
    wraps = [wrap] * len(shape) if isinstance(wrap, (bool, np.bool_)) else wrap
    if not len(start_indices) == len(wraps) == len(shape):
        raise ValueError(
            with_user_line(
                f"An operand of shape {shape} needs {len(shape)} start indices, and as many allow_negative_indices "
                f"if that is a sequence; got {len(start_indices)} and {len(wraps)}."
            )
        )
    return list(map(_start, start_indices, shape, wraps))


def _starts_along(shape: Shape, axis: int, start: Any, wrap: bool) -> list[Any]:
    starts = [ZERO] * len(shape)
    starts[axis] = _start(start, shape[axis], wrap)
    return starts


def dynamic_slice(
    operand: ArrayLike,
    start_indices: Any,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """A slice of fixed size whose start may be traced. A start that would overrun the end is moved back."""
    starts = _starts(typeof(operand).shape, start_indices, allow_negative_indices)
    return dynamic_slice_p.bind(operand, *starts, slice_sizes=canonicalize_shape(slice_sizes))


def dynamic_update_slice(
    operand: ArrayLike, update: ArrayLike, start_indices: Any, *, allow_negative_indices: bool | Sequence[bool] = True
) -> Array:
    """`operand` with `update` written at a start that may be traced, and is moved so that the update fits."""
    starts = _starts(typeof(operand).shape, start_indices, allow_negative_indices)
    return dynamic_update_slice_p.bind(operand, update, *starts)


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_slice` along one axis."""
    shape = typeof(operand).shape
    axis = canonicalize_axis(axis, len(shape))
    sizes = canonicalize_shape((*shape[:axis], slice_size, *shape[axis + 1 :]))
    starts = _starts_along(shape, axis, start_index, allow_negative_indices)
    return dynamic_slice_p.bind(operand, *starts, slice_sizes=sizes)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Array:
    """The slice at one position along an axis; the position may be traced."""
    out = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return out if keepdims else _shapes.squeeze(out, (operator.index(axis),))


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_update_slice` along one axis."""
    shape = typeof(operand).shape
    starts = _starts_along(shape, canonicalize_axis(axis, len(shape)), start_index, allow_negative_indices)
    return dynamic_update_slice_p.bind(operand, update, *starts)


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`operand` with the slice at one position replaced. `update` may have or lack that axis."""
    ndim = typeof(operand).ndim
    if typeof(update).ndim == ndim - 1:
        update = _shapes.expand_dims(update, (canonicalize_axis(axis, ndim),))
    return dynamic_update_slice_in_dim(operand, update, index, axis, allow_negative_indices=allow_negative_indices)
