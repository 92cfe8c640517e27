"""`gather`: read windows of an array at computed positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, typeof
from cotan._core.avals import ShapedArray, canonicalize_shape
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, Shape
from cotan.interpreters import ad, batching
from cotan.lax import _addressing, _arithmetic, _creation, _shapes, _slicing
from cotan.lax._addressing import (
    FILL_OR_DROP,
    PROMISE_IN_BOUNDS,
    GatherDimensionNumbers,
    GatherScatterMode,
    ScatterDimensionNumbers,
)
from cotan.lax._typed import cast

__all__ = ["gather", "gather_p", "index_take"]


class Gather(_addressing.Indexing):
    """Windows of size `slice_sizes`. `fill_value` is a Python number in mode FILL_OR_DROP, and otherwise None."""

    def abstract(
        self, operand: ShapedArray, indices: ShapedArray, *, dimension_numbers: Any, slice_sizes: Shape, **params: Any
    ) -> ShapedArray:
        numbers = dimension_numbers
        _addressing.check_numbers(self.name, operand, indices, numbers)
        # A batching axis may be empty, since the result then is too.
        room = [1 if axis in numbers.operand_batching_dims else size for axis, size in enumerate(operand.shape)]
        if len(slice_sizes) != operand.ndim or not all(0 <= n <= limit for n, limit in zip(slice_sizes, room)):
            raise TypeError(
                f"The slice_sizes of gather, {slice_sizes}, must fit in the operand's shape {operand.shape}."
            )
        collapsed = all(slice_sizes[axis] == 1 for axis in numbers.collapsed_slice_dims)
        if not collapsed or any(slice_sizes[axis] > 1 for axis in numbers.operand_batching_dims):
            raise TypeError(
                f"Collapsed and batching axes of gather need slice size 1; got {slice_sizes} and {numbers}."
            )
        within = tuple(slice_sizes[axis] for axis in _addressing.window_axes(operand.ndim, numbers))
        shape = _addressing.interleave(indices.shape[:-1], within, numbers.offset_dims)
        return operand.update(shape=shape, vma=operand.vma | indices.vma)

    def reference(
        self,
        operand: np.ndarray,
        indices: np.ndarray,
        *,
        dimension_numbers: Any,
        slice_sizes: Shape,
        mode: GatherScatterMode,
        fill_value: Any,
        **params: Any,
    ) -> np.ndarray:
        numbers, shape = dimension_numbers, operand.shape
        if not operand.nbytes:
            within = tuple(slice_sizes[axis] for axis in _addressing.window_axes(operand.ndim, numbers))
            return np.zeros(_addressing.interleave(indices.shape[:-1], within, numbers.offset_dims), operand.dtype)
        axis = _taken_axis(shape, indices.ndim - 1, numbers, slice_sizes)
        if axis is None:
            offsets, outside = _addressing.element_offsets(shape, indices, numbers, slice_sizes)
            out = operand.reshape(-1).take(offsets)
        else:
            positions = _addressing.as_int64(indices[..., 0])
            out, outside = operand.take(positions, axis, mode="clip"), None
            if mode is FILL_OR_DROP:
                outside = positions.astype(np.uint64) >= shape[axis]
                outside = outside.reshape(positions.shape + (1,) * (len(shape) - axis - 1))
        if mode is FILL_OR_DROP and outside is not None and np.count_nonzero(outside):
            out = np.array(out)
            np.copyto(out, np.array(fill_value).astype(out.dtype), where=outside)
        return out

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        if type(tangents[0]) is ad.Zero:
            return out, ad.Zero.from_primal_value(out)
        zero_fill = {"fill_value": 0} if params["mode"] is FILL_OR_DROP else {}
        return out, self.bind(tangents[0], primals[1], **params | zero_fill)

    def transpose(
        self,
        cotangent: Any,
        operand: Any,
        indices: Any,
        *,
        dimension_numbers: Any,
        slice_sizes: Shape,
        fill_value: Any,
        **params: Any,
    ) -> tuple[Any, None]:
        from cotan.lax._scatter import scatter_add  # each of the two is the other's transpose

        numbers = ScatterDimensionNumbers(*dimension_numbers)
        return scatter_add(_creation.zeros(operand.aval), indices, cotangent, numbers, **params), None

    def batch(
        self, args: Sequence[Any], dims: Sequence[Any], *, dimension_numbers: Any, slice_sizes: Shape, **params: Any
    ) -> tuple[Any, int]:
        size = batching.batch_size(args, dims)
        operand, indices = batching.batches_in_front(args, dims)
        if dims[1] is None:
            numbers, slice_sizes = _addressing.with_window_axis(dimension_numbers), (size, *slice_sizes)
        elif dims[0] is None:
            numbers = _addressing.with_listing_axis(dimension_numbers)
            params |= {"unique_indices": False, "indices_are_sorted": False}
        else:
            numbers, slice_sizes = _addressing.with_batching_axis(dimension_numbers), (int(size != 0), *slice_sizes)
        return self.bind(operand, indices, dimension_numbers=numbers, slice_sizes=slice_sizes, **params), 0


gather_p = Gather("gather")


def _taken_axis(shape: Shape, listing: int, numbers: GatherDimensionNumbers, sizes: Shape) -> int | None:
    """The axis, if this gather is `np.take` along one."""
    indexed = numbers.start_index_map
    if len(indexed) != 1 or indexed != numbers.collapsed_slice_dims or numbers.operand_batching_dims:
        return None
    axis = indexed[0]
    whole = sizes == (*shape[:axis], 1, *shape[axis + 1 :])
    in_place = numbers.offset_dims == (*range(axis), *range(axis + listing, len(shape) - 1 + listing))
    return axis if whole and in_place else None


def canonical_fill(aval: ShapedArray, fill_value: Any) -> Any:
    if aval.kind == "0":
        return 0
    if fill_value is None:
        return math.nan if aval.kind in "fc" else dtypes.extreme(aval.storage, aval.kind != "i")
    value = np.asarray(concrete_or_error(None, fill_value, "The fill_value of a gather must be a constant."))
    if value.ndim:
        raise ValueError(f"The fill_value of a gather must be a scalar, got shape {value.shape}.")
    with np.errstate(all="ignore"):
        number = value.astype(aval.storage).item()
    # Parameters are compared, and only the very same NaN counts as equal.
    return math.nan if isinstance(number, float) and math.isnan(number) else number


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: str | GatherScatterMode | None = None,
    fill_value: Any = None,
) -> Array:
    """Read windows of `operand` that start at `start_indices`. Indexing with `x[...]` is the easy way to use it."""
    mode = PROMISE_IN_BOUNDS if mode is None else GatherScatterMode.from_any(mode)
    return gather_p.bind(
        operand,
        start_indices,
        dimension_numbers=_addressing.canonical_numbers(dimension_numbers, GatherDimensionNumbers),
        slice_sizes=canonicalize_shape(slice_sizes),
        unique_indices=bool(unique_indices),
        indices_are_sorted=bool(indices_are_sorted),
        mode=mode,
        fill_value=canonical_fill(typeof(operand), fill_value) if mode is FILL_OR_DROP else None,
    )


def take_rows(x: Any, positions: Any, **options: Any) -> Array:
    """`x[positions]`, with the options of `gather`."""
    shape, listed = typeof(x).shape, typeof(positions).shape
    numbers = GatherDimensionNumbers(tuple(range(len(listed), len(listed) + len(shape) - 1)), (0,), (0,))
    return gather(x, _shapes.reshape(positions, (*listed, 1)), numbers, (1, *shape[1:]), **options)


def take_along(x: Any, positions: Any, axis: int, unique: bool = False) -> Any:
    """`take_along_axis` for positions that are in bounds and have `x`'s shape on every other axis."""
    shape, wanted = typeof(x).shape, typeof(positions).shape
    if not math.prod(wanted):
        return _creation.zeros(typeof(x).update(shape=wanted))
    others = tuple(other for other in range(len(shape)) if other != axis)
    numbers = GatherDimensionNumbers((), (axis,), (axis,), others, others)
    return gather(x, _shapes.reshape(positions, (*wanted, 1)), numbers, (1,) * len(shape), unique_indices=unique)


def index_take(src: ArrayLike, idxs: Any, axes: Sequence[int]) -> Array:
    """Index the given axes with one vector of positions each, wrapping round. The vectors' axis comes first."""
    shape = typeof(src).shape
    columns = []
    for positions, axis in zip(idxs, axes, strict=True):
        positions = cast(positions, dtypes.default_int())
        size = scalar_like(positions, shape[axis])
        wrapped = _arithmetic.rem(_arithmetic.add(_arithmetic.rem(positions, size), size), size)
        columns.append(_shapes.expand_dims(wrapped, (1,)))
    numbers = GatherDimensionNumbers(tuple(range(1, len(shape) - len(axes) + 1)), tuple(sorted(axes)), tuple(axes))
    sizes = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return gather(src, _slicing.concatenate(columns, 1), numbers, sizes)
