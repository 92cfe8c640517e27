"""Primitives that rearrange an array's axes and keep its elements."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core import hooks
from cotan._core.array import Array, to_array, typeof
from cotan._core.avals import ShapedArray, SymbolicSize, canonicalize_axis, canonicalize_shape
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import as_size, max_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, Shape, ShapeLike
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin

__all__ = [
    "broadcast",
    "broadcast_in_dim",
    "broadcast_in_dim_p",
    "broadcast_like",
    "broadcast_shapes",
    "broadcast_to_rank",
    "collapse",
    "expand_dims",
    "reshape",
    "reshape_p",
    "rev",
    "rev_p",
    "squeeze",
    "squeeze_p",
    "tile",
    "tile_p",
    "transpose",
    "transpose_p",
]

Axes = tuple[int, ...]


def int_tuple(values: Iterable[Any]) -> tuple[int, ...]:
    """Static integers, in the form that parameters have."""
    return tuple(map(operator.index, values))


def size_tuple(values: Iterable[Any]) -> tuple[int, ...]:
    """`int_tuple`, for sizes and positions, which may be symbolic."""
    return tuple([value if type(value) is int else as_size(value) for value in values])


def dilated(size: int, dilation: int) -> int:
    """The extent of `size` elements that lie `dilation` apart."""
    return size if dilation == 1 else size + max_dim(size - 1, 0) * (dilation - 1)


def without(values: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
    return tuple([value for position, value in enumerate(values) if position not in positions])


def inserted(values: Sequence[Any], position: int, value: Any) -> tuple[Any, ...]:
    return (*values[:position], value, *values[position:])


def replaced(values: Sequence[Any], position: int, value: Any) -> tuple[Any, ...]:
    return (*values[:position], value, *values[position + 1 :])


def skipping(axes: Iterable[int], batch_axis: int) -> Axes:
    """Where the axes of one example lie in a batch of them."""
    return tuple([axis + (axis >= batch_axis) for axis in axes])


def check_axes(name: str, axes: Sequence[int], ndim: int, error: type[Exception] = ValueError) -> None:
    if len(set(axes)) != len(axes):
        raise error(f"{name} was given an axis more than once: {axes}.")
    if not all(0 <= axis < ndim for axis in axes):
        raise error(f"{name} was given axes {axes}, which are out of bounds for an array of dimension {ndim}.")


class BroadcastInDim(Builtin):
    """Operand axis `i` becomes axis `broadcast_dimensions[i]`. New axes and axes of size 1 repeat."""

    linear = True

    def abstract(self, x: ShapedArray, *, shape: Shape, broadcast_dimensions: Axes, sharding: Any = None) -> Any:
        problem = f"broadcast_in_dim cannot take shape {x.shape} to {shape} along dimensions {broadcast_dimensions}"
        if len(broadcast_dimensions) != x.ndim:
            raise TypeError(f"{problem}: it needs one dimension for each axis of the operand.")
        check_axes("broadcast_in_dim", broadcast_dimensions, len(shape), TypeError)
        if list(broadcast_dimensions) != sorted(broadcast_dimensions):
            raise TypeError(f"{problem}: the dimensions must increase.")
        if any(size not in (1, shape[axis]) for size, axis in zip(x.shape, broadcast_dimensions)):
            raise TypeError(f"{problem}: each size must be 1 or equal to the size that it becomes.")
        return x.update(shape=shape)

    def reference(self, x: np.ndarray, *, shape: Shape, broadcast_dimensions: Axes, sharding: Any = None) -> Any:
        if x.size == math.prod(shape):
            return x.reshape(shape)
        if x.ndim:
            aligned = [1] * len(shape)
            for size, axis in zip(x.shape, broadcast_dimensions):
                aligned[axis] = size
            x = x.reshape(aligned)
        out = np.empty(shape, x.dtype)
        out[...] = x
        return out

    def transpose(self, cotangent: Any, x: Any, *, shape: Shape, broadcast_dimensions: Axes, **params: Any) -> Any:
        kept = [axis for size, axis in zip(x.aval.shape, broadcast_dimensions) if size == shape[axis]]
        repeated = tuple([axis for axis, size in enumerate(shape) if axis not in kept and size != 1])
        return [reshape(hooks.reduce_sum(cotangent, repeated), x.aval.shape)]

    def batch(self, args: Any, dims: Any, *, shape: Shape, broadcast_dimensions: Axes, **params: Any) -> Any:
        (x,), (dim,) = args, dims
        # The batch axis keeps its place among the operand's axes, so nothing is transposed.
        out_dim = broadcast_dimensions[dim - 1] + 1 if dim else 0
        axes = inserted(skipping(broadcast_dimensions, out_dim), dim, out_dim)
        return broadcast_in_dim(x, inserted(shape, out_dim, x.shape[dim]), axes), out_dim


class Reshape(Builtin):
    """The elements in row-major order, after transposing by `dimensions` unless that is None."""

    linear = True

    def abstract(self, x: ShapedArray, *, new_sizes: Shape, dimensions: Axes | None, sharding: Any = None) -> Any:
        if math.prod(new_sizes) != x.size:
            raise TypeError(f"reshape total size must be unchanged, got new_sizes {new_sizes} for shape {x.shape}.")
        if dimensions is not None and sorted(dimensions) != list(range(x.ndim)):
            raise TypeError(f"reshape dimensions {dimensions} must be a permutation of the axes of shape {x.shape}.")
        return x.update(shape=new_sizes)

    def reference(self, x: np.ndarray, *, new_sizes: Shape, dimensions: Axes | None, sharding: Any = None) -> Any:
        return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)

    def transpose(self, cotangent: Any, x: Any, *, dimensions: Axes | None, **params: Any) -> Any:
        if dimensions is None:
            return [reshape(cotangent, x.aval.shape)]
        permuted = reshape(cotangent, [x.aval.shape[axis] for axis in dimensions])
        return [transpose(permuted, inverse_permutation(dimensions))]

    def batch(self, args: Any, dims: Any, *, new_sizes: Shape, dimensions: Axes | None, **params: Any) -> Any:
        (x,), (dim,) = args, dims
        if dimensions is not None:
            x, dim = transpose(x, (dim, *skipping(dimensions, dim))), 0
        size, before = x.shape[dim], math.prod(x.shape[:dim])
        for out_dim in range(len(new_sizes) + 1):
            if x.size and math.prod(new_sizes[:out_dim]) == before:
                return reshape(x, inserted(new_sizes, out_dim, size)), out_dim
        return reshape(batching.moveaxis(x, dim, 0), (size, *new_sizes)), 0


class Transpose(Builtin):
    linear = True

    def abstract(self, x: ShapedArray, *, permutation: Axes) -> ShapedArray:
        if sorted(permutation) != list(range(x.ndim)):
            raise TypeError(f"transpose needs a permutation of the axes of shape {x.shape}, got {permutation}.")
        return x.update(shape=tuple([x.shape[axis] for axis in permutation]))

    def reference(self, x: np.ndarray, *, permutation: Axes) -> np.ndarray:
        return x.transpose(permutation)

    def transpose(self, cotangent: Any, x: Any, *, permutation: Axes) -> Any:
        return [transpose(cotangent, inverse_permutation(permutation))]

    def batch(self, args: Any, dims: Any, *, permutation: Axes) -> Any:
        return transpose(args[0], (dims[0], *skipping(permutation, dims[0]))), 0


class Squeeze(Builtin):
    linear = True

    def abstract(self, x: ShapedArray, *, dimensions: Axes) -> ShapedArray:
        check_axes("squeeze", dimensions, x.ndim)
        if any(x.shape[axis] != 1 for axis in dimensions):
            raise ValueError(f"Only axes of size one can be squeezed out, got shape {x.shape} and axes {dimensions}.")
        return x.update(shape=without(x.shape, dimensions))

    def reference(self, x: np.ndarray, *, dimensions: Axes) -> np.ndarray:
        return x.squeeze(dimensions)

    def transpose(self, cotangent: Any, x: Any, *, dimensions: Axes) -> Any:
        return [expand_dims(cotangent, dimensions)]

    def batch(self, args: Any, dims: Any, *, dimensions: Axes) -> Any:
        axes = skipping(dimensions, dims[0])
        return self.bind(args[0], dimensions=axes), dims[0] - sum(axis < dims[0] for axis in axes)


class Rev(Builtin):
    linear = True

    def abstract(self, x: ShapedArray, *, dimensions: Axes) -> ShapedArray:
        check_axes("rev", dimensions, x.ndim, TypeError)
        return x

    def reference(self, x: np.ndarray, *, dimensions: Axes) -> np.ndarray:
        return x[tuple([slice(None, None, -1 if axis in dimensions else 1) for axis in range(x.ndim)])]

    def transpose(self, cotangent: Any, x: Any, *, dimensions: Axes) -> Any:
        return [self.bind(cotangent, dimensions=dimensions)]

    def batch(self, args: Any, dims: Any, *, dimensions: Axes) -> Any:
        return self.bind(args[0], dimensions=skipping(dimensions, dims[0])), dims[0]


class Tile(Builtin):
    linear = True

    def abstract(self, x: ShapedArray, *, reps: Shape) -> ShapedArray:
        if len(reps) != x.ndim:
            raise TypeError(f"tile needs one count for each axis of shape {x.shape}, got {reps}.")
        return x.update(shape=tuple(map(operator.mul, reps, x.shape)))

    def reference(self, x: np.ndarray, *, reps: Shape) -> np.ndarray:
        return np.tile(x, reps)

    @staticmethod
    def _interleaved(reps: Shape, shape: Shape) -> list[int]:
        return [size for pair in zip(reps, shape) for size in pair]

    def expand(self, x: Any, *, reps: Shape) -> Array:
        copies = broadcast_in_dim(x, self._interleaved(reps, x.shape), range(1, 2 * len(reps), 2))
        return reshape(copies, tuple(map(operator.mul, reps, x.shape)))

    def transpose(self, cotangent: Any, x: Any, *, reps: Shape) -> Any:
        copies = reshape(cotangent, self._interleaved(reps, x.aval.shape))
        return [hooks.reduce_sum(copies, range(0, 2 * len(reps), 2))]

    def batch(self, args: Any, dims: Any, *, reps: Shape) -> Any:
        return self.bind(args[0], reps=inserted(reps, dims[0], 1)), dims[0]


broadcast_in_dim_p = BroadcastInDim("broadcast_in_dim")
reshape_p = Reshape("reshape")
transpose_p = Transpose("transpose")
squeeze_p = Squeeze("squeeze")
rev_p = Rev("rev")
tile_p = Tile("tile")


def inverse_permutation(permutation: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def common_shape(*shapes: Shape) -> Shape:
    """The shape that the given ones broadcast to."""
    result = max(shapes, key=len, default=())
    for shape in shapes:
        lead = len(result) - len(shape)
        if shape == result[lead:]:
            continue
        pairs = list(zip(result[lead:], shape))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise ValueError(with_user_line(f"Incompatible shapes for broadcasting: shapes={list(shapes)}"))
        result = result[:lead] + tuple(b if a == 1 else a for a, b in pairs)
    return result


def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape that NumPy's broadcasting makes of the given shapes."""
    return common_shape(*map(canonicalize_shape, shapes))


def broadcast_in_dim(
    operand: ArrayLike, shape: ShapeLike, broadcast_dimensions: Sequence[int], *, out_sharding: Any = None
) -> Array:
    """Repeat `operand` to fill `shape`, with its axis `i` at position `broadcast_dimensions[i]`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, broadcast_in_dim, operand, shape, broadcast_dimensions)
    shape, axes = canonicalize_shape(shape), int_tuple(broadcast_dimensions)
    if len(axes) > 1 and (ordered := tuple(sorted(axes))) != axes and len(axes) == typeof(operand).ndim:
        operand, axes = transpose(operand, sorted(range(len(axes)), key=axes.__getitem__)), ordered
    if len(axes) == len(shape) and typeof(operand).shape == shape and axes == tuple(range(len(shape))):
        return to_array(operand)
    return broadcast_in_dim_p.bind(operand, shape=shape, broadcast_dimensions=axes, sharding=None)


def broadcast(operand: ArrayLike, sizes: ShapeLike, *, out_sharding: Any = None) -> Array:
    """Repeat `operand` along new leading axes of the given sizes."""
    shape = (*sizes, *typeof(operand).shape)
    return broadcast_in_dim(operand, shape, range(len(sizes), len(shape)), out_sharding=out_sharding)


def broadcast_to(x: ArrayLike, shape: Shape) -> Array:
    """NumPy's broadcasting: the trailing axes line up."""
    given = typeof(x).shape
    if given == shape:
        return to_array(x)
    extra = len(shape) - len(given)
    if extra < 0 or any(size != 1 and size != target for size, target in zip(given, shape[extra:])):
        raise ValueError(with_user_line(f"Incompatible shapes for broadcasting: {given} and requested shape {shape}"))
    return broadcast_in_dim(x, shape, range(extra, len(shape)))


def broadcast_like(arr: ArrayLike, like_arr: ArrayLike) -> Array:
    """Broadcast `arr` to the shape of `like_arr`."""
    return broadcast_to(arr, typeof(like_arr).shape)


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """Put axes of size 1 in front of `x` until it has `rank` axes."""
    return broadcast(x, (1,) * (rank - typeof(x).ndim))


def reshape(
    operand: ArrayLike, new_sizes: ShapeLike, dimensions: Sequence[int] | None = None, *, out_sharding: Any = None
) -> Array:
    """The same elements in a new shape. `dimensions` is a permutation of the axes to apply first."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, reshape, operand, new_sizes, dimensions)
    new_sizes = canonicalize_shape((new_sizes,) if isinstance(new_sizes, (int, SymbolicSize)) else new_sizes)
    if dimensions is not None:
        operand = transpose(operand, dimensions)
    if typeof(operand).shape == new_sizes:
        return to_array(operand)
    return reshape_p.bind(operand, new_sizes=new_sizes, dimensions=None, sharding=None)


def collapse(operand: Array, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """Merge the axes from `start_dimension` up to, but not including, `stop_dimension` into one."""
    shape = typeof(operand).shape
    start, stop, _ = slice(start_dimension, stop_dimension).indices(len(shape))
    if stop < start:
        raise ValueError(with_user_line(f"collapse got the backward range [{start}:{stop}] for shape {shape}."))
    return reshape(operand, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Array:
    """Reorder the axes: axis `i` of the result is axis `permutation[i]` of `operand`."""
    permutation = int_tuple(permutation)
    if permutation == tuple(range(typeof(operand).ndim)):
        return to_array(operand)
    return transpose_p.bind(operand, permutation=permutation)


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Remove the given axes, each of size 1."""
    ndim = typeof(array).ndim
    axes = tuple(sorted([canonicalize_axis(axis, ndim) for axis in dimensions]))
    return squeeze_p.bind(array, dimensions=axes) if axes else to_array(array)


def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Add axes of size 1, at the given positions of the result."""
    shape = list(typeof(array).shape)
    ndim = len(shape) + len(dimensions)
    axes = sorted([canonicalize_axis(axis, ndim) for axis in dimensions])
    if len(set(axes)) != len(axes):
        raise ValueError(with_user_line(f"repeated axis in expand_dims: {dimensions}"))
    for axis in axes:
        shape.insert(axis, 1)
    return broadcast_in_dim(array, shape, without(range(ndim), axes))


def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Reverse the order of the elements along the given axes."""
    axes = int_tuple(dimensions)
    return rev_p.bind(operand, dimensions=axes) if axes else to_array(operand)


def tile(operand: ArrayLike, reps: Sequence[int]) -> Array:
    """Lay `reps[i]` copies of `operand` end to end along each axis `i`."""
    reps = canonicalize_shape(reps)
    return to_array(operand) if reps == (1,) * typeof(operand).ndim else tile_p.bind(operand, reps=reps)
