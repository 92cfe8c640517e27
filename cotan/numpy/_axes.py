"""Functions that reshape an array, or move, add, remove or reverse its axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import Array, to_array
from cotan._core.avals import canonicalize_axis, canonicalize_shape
from cotan._core.errors import InconclusiveDimensionOperation
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import at_most, is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer
from cotan._core.typing import ArrayLike, Shape
from cotan.lax import _shapes
from cotan.lax._creation import as_shape
from cotan.numpy._conversion import array
from cotan.numpy._creation import static_int
from cotan.numpy._promotion import as_array, as_arrays, broadcast_together

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "matrix_transpose",
    "moveaxis",
    "ndim",
    "permute_dims",
    "ravel",
    "reshape",
    "roll",
    "rollaxis",
    "rot90",
    "shape",
    "size",
    "squeeze",
    "swapaxes",
    "transpose",
]


def axis_tuple(axis: Any) -> tuple[int, ...]:
    """One static axis or several, as a tuple."""
    if type(axis) is int:
        return (axis,)
    several = isinstance(axis, (tuple, list)) or np.ndim(axis)
    return tuple([static_int(one, "axis argument") for one in (axis if several else (axis,))])


def _canonical_axes(axis: Any, ndim: int) -> list[int]:
    return [canonicalize_axis(one, ndim) for one in axis_tuple(axis)]


def shape(a: Any) -> Shape:
    """The size of each axis."""
    return np.shape(a.__jax_array__() if hasattr(a, "__jax_array__") else a)


def ndim(a: Any) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: Any, axis: int | Sequence[int] | None = None) -> int:
    """The number of elements, in all or along the given axes."""
    sizes = shape(a)
    if axis is None:
        return math.prod(sizes)
    axes = _canonical_axes(axis, len(sizes))
    if len(set(axes)) != len(axes):
        raise ValueError(with_user_line(f"size got a repeated axis: {axis}"))
    return math.prod(sizes[one] for one in axes)


def _resolve_shape(x: Array, wanted: Any) -> Shape:
    """A requested shape with its -1, if it has one, worked out."""
    wanted = wanted if isinstance(wanted, (tuple, list)) or np.ndim(wanted) else (wanted,)
    try:
        sizes = list(map(operator.index, wanted))
    except TypeError:
        sizes = [n if type(n) is int or is_symbolic(n) else canonicalize_shape((n,))[0] for n in wanted]
    if sizes.count(-1) > 1:
        raise TypeError(with_user_line(f"Only one size of a new shape can be -1, got {tuple(sizes)}."))
    if -1 in sizes and not at_most(known := -math.prod(sizes), 0) and x.aval.size % known == 0:
        sizes[sizes.index(-1)] = x.aval.size // known
    if -1 in sizes and is_symbolic(x.aval.size, known):
        message = f"Cannot divide evenly the sizes of shapes {x.shape} and {tuple(sizes)}. Use a size like '2*b'."
        raise InconclusiveDimensionOperation(with_user_line(message))
    if math.prod(sizes) != x.aval.size or -1 in sizes:
        message = f"cannot reshape array of shape {x.shape} (size {x.size}) into shape {tuple(sizes)}"
        raise TypeError(with_user_line(message))
    return tuple(sizes)


def reshape(a: ArrayLike, shape: Any, order: str = "C", *, copy: bool | None = None, out_sharding: Any = None) -> Array:
    """The same elements in a new shape, one of whose sizes may be -1. `order` is "C" (rows first) or "F"."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, reshape, a, shape, order, copy=copy)
    x = as_array("reshape", a)
    sizes = _resolve_shape(x, shape)
    if isinstance(a, (np.ndarray, np.generic)) and order in ("C", "F"):
        # As in JAX, NumPy data stays NumPy data, so that checks on it still run under `jit`.
        kept: Any = a.reshape(sizes, order="C" if order == "C" else "F")
        return kept.copy() if copy else kept
    if order == "C":
        result = lax.reshape(x, sizes)
        return array(result) if copy else result
    if order == "F":
        return transpose(lax.reshape(transpose(x), sizes[::-1]))
    error = NotImplementedError if order in ("A", "K") else ValueError
    raise error(with_user_line(f"order must be 'C' or 'F', got {order!r}."))


def ravel(a: ArrayLike, order: str = "C", *, out_sharding: Any = None) -> Array:
    """The elements as a vector."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, ravel, a, order)
    x = as_array("ravel", a)
    return reshape(x, (x.aval.size,), order)


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """Put the axes in the order `axes`, or reverse their order."""
    x = as_array("transpose", a)
    rank = x.aval.ndim
    return lax.transpose(x, range(rank - 1, -1, -1) if axes is None else _canonical_axes(axes, rank))


def permute_dims(a: ArrayLike, /, axes: Sequence[int]) -> Array:
    """Put the axes in the order `axes`."""
    return transpose(as_array("permute_dims", a), axes)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    x = as_array("swapaxes", a)
    order = list(range(x.aval.ndim))
    try:
        order[axis1], order[axis2] = order[axis2], order[axis1]
    except IndexError:
        raise IndexError(with_user_line(f"Axes {axis1} and {axis2} are out of bounds for shape {x.shape}.")) from None
    return lax.transpose(x, order)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Exchange the last two axes."""
    x = as_array("matrix_transpose", x)
    if x.ndim < 2:
        raise ValueError(with_user_line(f"x must be at least two-dimensional for matrix_transpose; got {x.shape}."))
    return swapaxes(x, -1, -2)


def moveaxis(a: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """Move axes to new positions. The others keep their order."""
    x = as_array("moveaxis", a)
    sources, targets = _canonical_axes(source, x.ndim), _canonical_axes(destination, x.ndim)
    if not len(sources) == len(targets) == len(set(sources)) == len(set(targets)):
        message = f"moveaxis needs as many distinct sources as destinations, got {source} and {destination}."
        raise ValueError(with_user_line(message))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources)):
        order.insert(target, axis)
    return lax.transpose(x, order)


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """Move `axis` to just before the axis that is now at `start`."""
    x, start = as_array("rollaxis", a), static_int(start, "'start' argument of jnp.rollaxis")
    axis = canonicalize_axis(axis, x.ndim)
    start = start if start == x.ndim else canonicalize_axis(start, x.ndim)
    return moveaxis(x, axis, start - (start > axis))


def squeeze(a: ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
    """Remove the given axes of size 1, or all of them."""
    x = as_array("squeeze", a)
    return lax.squeeze(x, [i for i, length in enumerate(x.shape) if length == 1] if axis is None else axis_tuple(axis))


def expand_dims(a: ArrayLike, axis: int | Sequence[int]) -> Array:
    """Add axes of size 1, at the given positions of the result."""
    return lax.expand_dims(as_array("expand_dims", a), axis_tuple(axis))


def _at_least(name: str, arrays: Sequence[ArrayLike], new_axes: Sequence[tuple[int, ...]]) -> Any:
    """`new_axes[k]` are the axes to add to an array that has `k`."""
    results = [lax.expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in as_arrays(name, *arrays)]
    return results[0] if len(results) == 1 else results


def atleast_1d(*arys: ArrayLike) -> Any:
    """Each argument with at least one axis. Several arguments give a list."""
    return _at_least("atleast_1d", arys, [(0,)])


def atleast_2d(*arys: ArrayLike) -> Any:
    """Each argument with at least two axes; a vector becomes a row. Several arguments give a list."""
    return _at_least("atleast_2d", arys, [(0, 1), (0,)])


def atleast_3d(*arys: ArrayLike) -> Any:
    """Each argument with at least three axes: (n,) becomes (1, n, 1), and (m, n) becomes (m, n, 1)."""
    return _at_least("atleast_3d", arys, [(0, 1, 2), (0, 2), (2,)])


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape that the given ones broadcast to."""
    return lax.broadcast_shapes(*map(as_shape, shapes))


def broadcast_to(array: ArrayLike, shape: Any, *, out_sharding: Any = None) -> Array:
    """Repeat an array to fill `shape`, by the rules of broadcasting."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, broadcast_to, array, shape)
    return _shapes.broadcast_to(as_array("broadcast_to", array), as_shape(shape))


def broadcast_arrays(*args: ArrayLike) -> list[Array]:
    """The arguments, all broadcast to one shape."""
    return broadcast_together("broadcast_arrays", *args)


def flip(m: ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
    """Reverse the elements along the given axes, or along all of them."""
    x = as_array("flip", m)
    return lax.rev(x, range(x.ndim) if axis is None else _canonical_axes(axis, x.ndim))


def fliplr(m: ArrayLike) -> Array:
    """Reverse the elements along axis 1."""
    return flip(as_array("fliplr", m), 1)


def flipud(m: ArrayLike) -> Array:
    """Reverse the elements along axis 0."""
    return flip(as_array("flipud", m), 0)


def rot90(m: ArrayLike, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    """Turn an array by `k` right angles, from the first of `axes` toward the second."""
    x = as_array("rot90", m)
    plane = _canonical_axes(axes, x.ndim)
    if len(plane) != 2 or plane[0] == plane[1]:
        raise ValueError(with_user_line(f"rot90 needs two different axes, got {axes}."))
    turns = static_int(k, "'k' argument of jnp.rot90") % 4
    x = lax.rev(x, ([], plane[1:], plane, plane[:1])[turns])
    return swapaxes(x, *plane) if turns % 2 else x


def _roll_axis(x: Array, shift: Any, axis: int) -> Array:
    length = x.shape[axis]
    if at_most(length, 1):
        return x
    if is_symbolic(length, shift):
        shift = to_array(shift)
    if isinstance(shift, Tracer) or is_symbolic(length):
        shift = shift if shift.dtype.itemsize >= 4 and shift.aval.kind in "iu" else shift.astype(np.int32)
        twice = lax.concatenate([x, x], axis)
        return lax.dynamic_slice_in_dim(twice, length - shift % length, length, axis, allow_negative_indices=False)
    cut = -int(shift) % length
    if not cut:
        return x
    return lax.concatenate([lax.slice_in_dim(x, cut, None, 1, axis), lax.slice_in_dim(x, 0, cut, 1, axis)], axis)


def roll(a: ArrayLike, shift: Any, axis: int | Sequence[int] | None = None) -> Array:
    """Shift elements along `axis`; those that fall off the end come back at the start. `shift` may be traced."""
    x = as_array("roll", a)
    if axis is None:
        return lax.reshape(roll(ravel(x), shift, 0), x.shape)
    shifts = list(shift) if isinstance(shift, (tuple, list)) or np.ndim(shift) else [shift]
    if any(type(amount) is not int and np.ndim(amount) for amount in shifts):
        raise ValueError(with_user_line("The shift of roll must be a scalar or a vector."))
    axes = _canonical_axes(axis, x.ndim)
    for position in range(lax.broadcast_shapes((len(shifts),), (len(axes),))[0]):
        x = _roll_axis(x, shifts[position % len(shifts)], axes[position % len(axes)])
    return x


def axis_or_flat(x: Array, axis: int | None) -> tuple[Array, int]:
    """An array and the axis to work along. With no axis, NumPy works along the flattened array."""
    return (ravel(x), 0) if axis is None else (x, canonicalize_axis(axis, x.ndim))
