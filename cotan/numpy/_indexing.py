"""Reading and updating through an index, with the cheapest primitive that can do it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes, hooks
from cotan._core.array import Array, ArrayImpl, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sizes import RaggedSize
from cotan._core.source import warn, with_user_line
from cotan._core.trace import eval_trace, state
from cotan._core.typing import ArrayLike, Shape
from cotan.interpreters.ad import zeros_like_aval
from cotan.lax._addressing import CLIP, FILL_OR_DROP, PROMISE_IN_BOUNDS, GatherScatterMode
from cotan.lax._ragged import index_ragged
from cotan.lax._shapes import broadcast_to, without
from cotan.lax._typed import index_dtype
from cotan.numpy._conversion import asarray
from cotan.numpy._index_plan import Selection, selection_of
from cotan.numpy._promotion import convert

_PLAIN = frozenset({int, slice, type(None), type(Ellipsis)})
_NUMPY_REFUSALS = (IndexError, TypeError, ValueError, OverflowError)
# For each kind of update: how it combines old and new values where each element is named once, and its scatter.
UPDATES: dict[str, tuple[Callable[..., Array] | None, Callable[..., Array]]] = {
    "set": (None, lax.scatter),
    "add": (lax.add, lax.scatter_add),
    "subtract": (lax.sub, lax.scatter_sub),
    "multiply": (lax.mul, lax.scatter_mul),
    "min": (lax.min, lax.scatter_min),
    "max": (lax.max, lax.scatter_max),
}


def _numpy_index(index: Any) -> tuple[Any, ...]:
    """The index for NumPy, which agrees with us wherever it raises no error. TypeError if it is not that simple."""
    entries = index if type(index) is tuple else (index,)
    if _PLAIN.issuperset(map(type, entries)):
        return entries
    converted = []
    for entry in entries:
        if type(entry) not in _PLAIN:
            entry = entry._numpy() if type(entry) is ArrayImpl and entry.aval.kind != "x" else entry
            if not isinstance(entry, (np.ndarray, np.integer)) or entry.dtype == np.uint64 or not entry.size:
                raise TypeError
        converted.append(entry)
    return tuple(converted)


def _index_columns(columns: Sequence[Array]) -> Array:
    """Equally shaped positions along several axes, as the index vectors that gather and scatter take."""
    dtype = max([x.dtype for x in columns], key=lambda dtype: dtype.itemsize)
    columns = [x if x.dtype == dtype else convert(x, dtype) for x in columns]
    return lax.stack(columns, -1) if len(columns) > 1 else lax.expand_dims(columns[0], (-1,))


def _read_window(x: Array, selection: Selection) -> Array:
    """A selection whose traced positions, if it has any, are scalars to be clipped."""
    starts, limits, strides = selection.box()
    if traced := selection.arrays | selection.offsets:
        sizes = [1 if axis in selection.arrays else limits[axis] - start for axis, start in enumerate(starts)]
        corner = [traced.get(axis, start) for axis, start in enumerate(starts)]
        x = lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
        starts, limits = [0] * len(sizes), sizes
    x = lax.slice(x, starts, limits, strides)
    if selection.block:
        return lax.reshape(x, selection.core)
    return lax.squeeze(x, without(range(x.ndim), selection.kept))


def _gather(x: Array, selection: Selection, **options: Any) -> Array:
    starts, limits, strides = selection.box()
    # A window that moves is read whole, and thinned out afterwards.
    windows = {axis: (limits[axis], strides[axis]) for axis in selection.offsets}
    for axis in windows:
        limits[axis], strides[axis] = x.shape[axis], 1
    x, traced = lax.slice(x, starts, limits, strides), selection.arrays | selection.offsets
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(map(selection.core_axis, selection.kept)),
        collapsed_slice_dims=without(range(x.ndim), selection.kept),
        start_index_map=tuple(traced),
    )
    vectors = _index_columns([broadcast_to(positions, selection.block) for positions in traced.values()])
    sizes = [size if axis in selection.kept else 1 for axis, size in enumerate(x.shape)]
    for axis, (size, _) in windows.items():
        sizes[axis] = size
    x = lax.gather(x, vectors, numbers, sizes, **options)
    for axis, (_, stride) in windows.items():
        x = lax.slice_in_dim(x, 0, None, stride, selection.core_axis(axis))
    return x


def get(
    x: Array,
    index: Any,
    mode: Any = None,
    fill_value: Any = None,
    wrap: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    default_mode: GatherScatterMode = PROMISE_IN_BOUNDS,
) -> Array:
    """`x[index]`. Bounds are checked, if that option is on, unless the caller names a `mode`."""
    rule = default_mode if mode is None else GatherScatterMode.from_any(mode)
    if type(x) is ArrayImpl and state.trace is eval_trace and wrap and not hooks.accelerators:
        try:
            part = np.array(x._numpy()[_numpy_index(index)], order="C")
        except _NUMPY_REFUSALS:
            pass
        else:
            return ArrayImpl(ShapedArray(part.shape, x.aval.dtype, x.aval.weak_type), part)
    if type(x.aval.size) is RaggedSize:
        options = mode, fill_value, wrap, indices_are_sorted, unique_indices, default_mode
        return index_ragged(x, index, lambda padded: get(padded, index, *options))
    clip = rule is not FILL_OR_DROP
    selection = selection_of(x.aval.shape, index, clip=clip, wrap=wrap, check=mode is None or rule is PROMISE_IN_BOUNDS)
    if not math.prod(selection.shape):
        return zeros_like_aval(x.aval.update(shape=selection.shape))
    if not x.aval.size:
        raise IndexError(with_user_line(f"Cannot take elements from an empty axis: the array has shape {x.shape}."))
    if selection.is_static or (clip and not selection.block):
        part = _read_window(x, selection)
    else:
        hints = {"indices_are_sorted": indices_are_sorted, "unique_indices": unique_indices or not selection.block}
        part = _gather(x, selection, mode=rule, fill_value=fill_value, **hints)
    part = lax.rev(part, selection.reversed_axes())
    return lax.expand_dims(part, selection.new_axes) if selection.new_axes else part


def _write_window(x: Array, selection: Selection, values: Array, combine: Callable[..., Array] | None) -> Array:
    """Update a static box."""
    starts, limits, _ = selection.box()
    values = lax.reshape(values, [span.length for span in selection.ranges])
    if combine is not None:
        values = combine(lax.slice(x, starts, limits), values)
    return values if values.shape == x.shape else lax.dynamic_update_slice(x, values, starts)


def scatter_addresses(selection: Selection) -> tuple[Array, Any]:
    """The indices and dimension numbers with which scatter takes updates of shape `selection.core`."""
    starts, _, strides = selection.box()
    windows = tuple(selection.core_axis(axis) for axis in selection.kept if strides[axis] == 1)
    # A window is contiguous, so a strided axis lists its positions as the index arrays do.
    listing = without(range(len(selection.core)), windows)
    listed: Shape = without(selection.core, windows)
    columns: dict[int, Array] = {}
    for axis, (start, stride) in enumerate(zip(starts, strides)):
        dtype = index_dtype(selection.source[axis])
        if axis in selection.arrays:
            positions, end = selection.arrays[axis], selection.block_at + len(selection.block)
            along = [listing.index(core_axis) for core_axis in range(end - positions.ndim, end)]
            columns[axis] = lax.broadcast_in_dim(positions, listed, along)
        elif stride != 1:
            along = listing.index(selection.core_axis(axis))
            counts = lax.iota_p.bind(dtype=dtype, shape=listed, dimension=along, sharding=None)
            columns[axis] = counts * stride + selection.offsets.get(axis, start)
        elif axis in selection.offsets:
            columns[axis] = lax.broadcast(selection.offsets[axis], listed)
        elif start:
            columns[axis] = lax.broadcast(convert(start, dtype), listed)
    inserted = tuple(axis for axis, stride in enumerate(strides) if axis not in selection.kept or stride != 1)
    vectors = _index_columns(list(columns.values())) if columns else lax.full((*listed, 0), 0, dtypes.int32)
    return vectors, lax.ScatterDimensionNumbers(windows, inserted, tuple(columns))


def select_for_update(x: Array, index: Any, mode: Any, wrap: bool) -> tuple[Selection, GatherScatterMode]:
    rule = GatherScatterMode.from_any(mode)
    check = mode is None or rule is PROMISE_IN_BOUNDS
    return selection_of(x.aval.shape, index, clip=rule is CLIP, wrap=wrap, check=check), rule


def _working_dtype(x: Array, values: Any, kind: str) -> Any:
    """The dtype to update in, which is wider than `x`'s only if `values` do not fit it. That draws a warning."""
    given, dtype = typeof(values), x.aval.dtype
    if given.dtype == dtype:
        return dtype
    common = dtypes.join((dtype, False), (given.dtype, given.weak_type))[0]
    if common != dtype:
        message = f"Updating an array of {dtype} with {given.dtype} values can lose information. Convert them first."
        warn(f"scatter inputs have incompatible types. {message}", FutureWarning)
    return dtype if kind == "set" else common


def update(
    kind: str,
    x: Array,
    index: Any,
    values: ArrayLike,
    mode: Any = None,
    wrap: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> Array:
    """`x` with `values` set, added and so on at `index`. The result has the type of `x`."""
    aval = x.aval
    values = values if isinstance(values, (Array, int, float)) else asarray(values)
    dtype = _working_dtype(x, values, kind)
    if aval.kind == "b" and dtype == aval.dtype and kind in ("add", "subtract", "multiply"):
        raise TypeError(with_user_line(f"Cannot {kind} booleans. Convert them with `.astype(int)`, or use min or max."))
    values = convert(values, dtype, aval.weak_type)
    on_numpy = type(x) is type(values) is ArrayImpl and state.trace is eval_trace and not hooks.accelerators
    if on_numpy and kind == "set" and wrap and mode is None:
        try:
            entries, out = _numpy_index(index), x._numpy().copy()
            if not values.aval.ndim or values.aval.ndim <= out[entries].ndim:
                out[entries] = values._numpy()
                return ArrayImpl(aval, out)
        except _NUMPY_REFUSALS:
            pass
    selection, rule = select_for_update(x, index, mode, wrap)
    values = broadcast_to(values, selection.shape)
    if not values.aval.size or not aval.size:
        return x
    values = lax.rev(lax.reshape(values, selection.core), selection.reversed_axes())
    x, (combine, scatter) = convert(x, dtype, aval.weak_type), UPDATES[kind]
    if selection.is_static and all(span.stride == 1 for span in selection.ranges):
        x = _write_window(x, selection, values, combine)
    else:
        vectors, numbers = scatter_addresses(selection)
        unique = unique_indices or not selection.block
        x = scatter(
            x, vectors, values, numbers, indices_are_sorted=indices_are_sorted, unique_indices=unique, mode=rule
        )
    return convert(x, aval.dtype, aval.weak_type)
