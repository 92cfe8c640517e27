"""Functions that give an array with elements added, removed or overwritten."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.config import settings
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax._convert import convert
from cotan.lax._shapes import common_shape, replaced
from cotan.numpy._axes import axis_or_flat, axis_tuple, moveaxis, ravel
from cotan.numpy._conversion import asarray
from cotan.numpy._index_plan import check_bounds, positions
from cotan.numpy._promotion import as_array, as_arrays
from cotan.numpy._spans import span_of
from cotan.numpy._take import along_axis_arguments, integer_indices, take, where, wrapped

__all__ = ["delete", "fill_diagonal", "insert", "place", "put", "put_along_axis", "resize", "trim_zeros"]


def _unused_positions(used: Array, size: int) -> Array:
    """In order, the numbers below `size` that are not among the distinct numbers `used`."""
    free = lax.full((size,), True).at[used].set(False, mode="drop")
    return jnp.compress(free, lax.iota(used.dtype, size), size=size - len(used))


def delete(arr: ArrayLike, obj: Any, axis: int | None = None, *, assume_unique_indices: bool = False) -> Array:
    """`arr` without the positions, slice or mask `obj`. Traced positions need `assume_unique_indices`."""
    x, axis = axis_or_flat(as_array("delete", arr), axis)
    size = x.shape[axis]
    if not isinstance(obj, slice):
        index = as_array("delete", obj)
        if index.aval.kind not in "biu" or (index.aval.kind == "b" and index.shape != (size,)):
            raise ValueError(with_user_line(f"delete needs integers, or a mask of length {size}; got {index.aval}."))
        if isinstance(index, Tracer) and assume_unique_indices and index.aval.kind != "b":
            return take(x, _unused_positions(positions(ravel(index), size, True), size), axis, mode="clip")
        obj = concrete_or_error(np.asarray, index, "To delete traced positions, pass assume_unique_indices=True.")
        if obj.dtype != bool and not obj.ndim:
            position = int(obj) + size * (int(obj) < 0) if is_symbolic(size) else canonicalize_axis(obj, size)
            obj = slice(position, position + 1)
        elif obj.dtype != bool:
            check_bounds(obj, axis, x.shape, True)
    if isinstance(obj, slice) and (span := span_of(obj, size)).length and span.stride == 1:
        sides = lax.slice_in_dim(x, 0, span.start, 1, axis), lax.slice_in_dim(x, span.limit, size, 1, axis)
        return lax.concatenate(sides, axis)
    kept = np.ones(size, bool)
    kept[obj] = False
    return x[(slice(None),) * axis + (kept,)]


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` with `values` put before the positions `obj`, which may be traced. Those out of bounds are clipped."""
    x, axis = axis_or_flat(as_array("insert", arr), axis)
    size = x.shape[axis]
    index = jnp.arange(*obj.indices(size)) if isinstance(obj, slice) else asarray(obj)
    if index.ndim > 1 or (index.size and index.aval.kind not in "iu"):
        raise ValueError(with_user_line(f"insert needs an integer, a vector of them, or a slice; got {index.aval}."))
    values = lax.broadcast_to_rank(convert(as_array("insert", values), x.dtype, x.weak_type), x.ndim)
    values = values if index.ndim else moveaxis(values, 0, axis)
    index = jnp.clip(positions(ravel(index if index.size else index.astype(int)), size, True), 0, size)
    # Each new element also moves along by one for every new element that goes before it.
    if index.size == 1:
        targets = index + lax.iota(index.dtype, values.shape[axis])
    else:
        targets = index.at[jnp.argsort(index, stable=True)].add(lax.iota(index.dtype, len(index)))
    total, before = size + len(targets), (slice(None),) * axis
    out = lax.full_like(x, 0, shape=replaced(x.shape, axis, total))
    return out.at[(*before, targets)].set(values).at[(*before, _unused_positions(targets, total))].set(x)


def resize(a: ArrayLike, new_shape: Any) -> Array:
    """An array of `new_shape`, filled with the elements of `a` over and over."""
    x = ravel(as_array("resize", a))
    shape = axis_tuple(new_shape)
    if any(size < 0 for size in shape):
        raise ValueError(with_user_line(f"All elements of `new_shape` must be non-negative, got {shape}."))
    count = math.prod(shape)
    if not x.size:
        return lax.full_like(x, 0, shape=shape)
    if is_symbolic(count, x.size):
        return lax.reshape(take(x, jnp.arange(count), mode="wrap"), shape)
    return lax.reshape(lax.tile(x, (-(-count // x.size),))[:count], shape)


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: int | Sequence[int] | None = None) -> Array:
    """Remove the zeros at the front ("f") and back ("b") of the given axes. The values must not be traced."""
    x = as_array("trim_zeros", filt)
    nonzero = concrete_or_error(np.asarray, x, "The shape that jnp.trim_zeros gives depends on the values.") != 0
    index = [slice(None)] * x.ndim
    for one in range(x.ndim) if axis is None else axis_tuple(axis):
        one = canonicalize_axis(one, x.ndim)
        found = np.flatnonzero(nonzero.any(tuple(other for other in range(x.ndim) if other != one)))
        start, stop = (found[0], found[-1] + 1) if found.size else (x.shape[one], 0)
        index[one] = slice(start if "f" in trim.lower() else None, stop if "b" in trim.lower() else None)
    return x[tuple(index)]


def _refuse_in_place(name: str, inplace: bool) -> None:
    if inplace:
        message = f"{name} cannot change an array, since arrays are immutable. Pass inplace=False, and use the result."
        raise ValueError(with_user_line(message))


def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True) -> Array:
    """`a` with `v`, repeated as needed, at the flat positions `ind`. `inplace` must be False."""
    _refuse_in_place("put", inplace)
    (x, values), index = as_arrays("put", a, v), ravel(integer_indices("put", ind))
    if mode == "raise":
        raise NotImplementedError(with_user_line("put has no 'raise' mode. Turn on the option cotan_check_bounds."))
    if mode not in (None, "clip", "wrap"):
        raise ValueError(with_user_line(f"Invalid mode {mode!r} for put. Use 'clip' or 'wrap'."))
    if not values.size:
        return x
    if mode is None and settings.cotan_check_bounds:
        check_bounds(index, 0, (x.size,), True)
    target = ravel(x).at[wrapped(index, x.size) if mode == "wrap" else index]
    flat = target.set(resize(values, index.size), mode="clip", wrap_negative_indices=mode is None)
    return lax.reshape(flat, x.shape)


def put_along_axis(
    arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int | None, inplace: bool = True, *, mode: Any = None
) -> Array:
    """`arr` with `values` where `take_along_axis` would read. `inplace` must be False."""
    _refuse_in_place("put_along_axis", inplace)
    arr, values = as_arrays("put_along_axis", arr, values)
    x, index, axis = along_axis_arguments("put_along_axis", arr, indices, axis)
    common_shape(replaced(x.shape, axis, 1), index.shape)
    lines = jnp.indices(replaced(x.shape, axis, 1), sparse=True)
    return lax.reshape(x.at[replaced(lines, axis, index)].set(values, mode=mode), arr.shape)


def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """`arr` with `vals`, in order and repeated as needed, where `mask` holds. `inplace` must be False."""
    _refuse_in_place("place", inplace)
    x, mask, values = as_arrays("place", arr, mask, vals)
    if mask.size != x.size:
        raise ValueError(with_user_line(f"place needs a mask of the array's size, got {mask.shape} for {x.shape}."))
    if not values.size:
        raise ValueError(with_user_line("Cannot place values from an empty array."))
    mask = convert(ravel(mask), dtypes.bool_)
    chosen = take(convert(values, x.dtype, x.weak_type), lax.cumsum(convert(mask, dtypes.int32)) - 1, mode="wrap")
    return lax.reshape(where(mask, chosen, ravel(x)), x.shape)


def fill_diagonal(a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True) -> Array:
    """`a` with `val`, repeated as needed, on its diagonal; `wrap` starts it again down a tall matrix.

    `inplace` must be False.
    """
    _refuse_in_place("fill_diagonal", inplace)
    x, values = as_arrays("fill_diagonal", a, val)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(with_user_line(f"fill_diagonal needs a matrix, or axes of one size; got shape {x.shape}."))
    step = sum(x.shape[-1] ** power for power in range(x.ndim))
    stop = x.size if wrap else min(x.size, min(x.shape) * step)
    values = resize(values, len(range(0, stop, step))) if values.ndim else values
    return lax.reshape(ravel(x).at[:stop:step].set(values), x.shape)
