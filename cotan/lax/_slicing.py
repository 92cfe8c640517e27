"""Primitives that cut arrays apart and put them together, at positions known while tracing."""

import builtins
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax  # for the modules that import this one
from cotan._core import dtypes, hooks
from cotan._core.array import Array, to_array, typeof
from cotan._core.avals import ShapedArray, canonicalize_axis
from cotan._core.sizes import RaggedSize, as_size, max_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, Shape
from cotan.interpreters import ad, batching
from cotan.lax._builtin import Builtin, aval_of
from cotan.lax._creation import filled, zeros
from cotan.lax._ragged import slice_ragged
from cotan.lax._shapes import (
    broadcast_in_dim,
    check_axes,
    dilated,
    expand_dims,
    inserted,
    replaced,
    size_tuple,
    squeeze,
    without,
)

__all__ = [
    "concatenate",
    "concatenate_p",
    "index_in_dim",
    "pad",
    "pad_p",
    "slice",
    "slice_in_dim",
    "slice_p",
    "split",
    "split_p",
    "stack",
    "stack_p",
    "unstack",
    "unstack_p",
]

PaddingConfig = tuple[tuple[int, int, int], ...]


def _joined_type(primitive: Builtin, avals: Sequence[ShapedArray], shape: Shape) -> ShapedArray:
    """The type of an array made from the elements of all of `avals`."""
    primitive.check_dtypes(avals)
    varying = avals[0].vma.union(*[aval.vma for aval in avals])
    return ShapedArray(shape, avals[0].dtype, all(aval.weak_type for aval in avals), vma=varying)


def _linear_only(cotangents: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in zip(cotangents, args)]


def slice_length(start: int, limit: int, step: int) -> int:
    return (limit - start + step - 1) // step


class Slice(Builtin):
    linear = True

    def abstract(self, x: ShapedArray, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Any:
        steps = (1,) * x.ndim if strides is None else strides
        problem = f"Cannot slice shape {x.shape} from {start_indices} to {limit_indices} by {steps}"
        if not len(start_indices) == len(limit_indices) == len(steps) == x.ndim:
            raise TypeError(f"{problem}: each needs one entry for each axis.")
        if not all(0 <= start <= limit <= size for start, limit, size in zip(start_indices, limit_indices, x.shape)):
            raise TypeError(f"{problem}: each axis needs 0 <= start <= limit <= size.")
        if any(step <= 0 for step in steps):
            raise TypeError(f"{problem}: strides must be positive. Use lax.rev to go backwards.")
        return x.update(shape=tuple(map(slice_length, start_indices, limit_indices, steps)))

    def reference(self, x: np.ndarray, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Any:
        return x[tuple(map(builtins.slice, start_indices, limit_indices, strides or (1,) * x.ndim))]

    def transpose(self, cotangent: Any, x: Any, *, start_indices: Shape, limit_indices: Shape, strides: Any) -> Any:
        aval, config = typeof(cotangent), []
        for size, start, count, step in zip(x.aval.shape, start_indices, aval.shape, strides or (1,) * aval.ndim):
            config.append((start, size - start - dilated(count, step), step - 1))
        return [pad(cotangent, zeros(aval.update(shape=())), config)]

    def batch(self, args: Any, dims: Any, *, start_indices: Shape, limit_indices: Shape, strides: Any) -> Any:
        (x,), (dim,) = args, dims
        starts, limits = inserted(start_indices, dim, 0), inserted(limit_indices, dim, x.shape[dim])
        return slice(x, starts, limits, None if strides is None else inserted(strides, dim, 1)), dim


class Pad(Builtin):
    """Each axis has `(low, high, interior)` copies of the value before, after and between its elements."""

    linear = True

    def abstract(self, x: ShapedArray, value: ShapedArray, *, padding_config: PaddingConfig) -> ShapedArray:
        if value.shape:
            raise ValueError(f"pad needs a scalar padding value, got shape {value.shape}.")
        if len(padding_config) != x.ndim:
            raise ValueError(f"pad needs (low, high, interior) for each axis of {x.shape}, got {padding_config}.")
        if any(interior < 0 for _, _, interior in padding_config):
            raise ValueError(f"Interior padding must not be negative, got {padding_config}.")
        shape = self._padded(x.shape, padding_config)
        if any(size < 0 for size in shape):
            raise ValueError(f"Padding shape {x.shape} by {padding_config} gives a negative size: {shape}.")
        return _joined_type(self, (x, value), shape)

    @staticmethod
    def _padded(shape: Shape, config: PaddingConfig) -> Shape:
        return tuple([low + dilated(size, interior + 1) + high for size, (low, high, interior) in zip(shape, config)])

    def reference(self, x: np.ndarray, value: np.ndarray, *, padding_config: PaddingConfig) -> np.ndarray:
        out = np.empty(self._padded(x.shape, padding_config), x.dtype)
        out[...] = value
        sources, targets = [], []
        for size, out_size, (low, _, interior) in zip(x.shape, out.shape, padding_config):
            step = interior + 1
            # Element i goes to low + i * step; negative padding cuts off those that fall outside.
            first, stop = max(0, -(low // step)), min(size, -((low - out_size) // step))
            if stop <= first:
                return out
            sources.append(builtins.slice(first, stop))
            targets.append(builtins.slice(low + first * step, low + (stop - 1) * step + 1, step))
        out[tuple(targets)] = x[tuple(sources)]
        return out

    def _padding_mask(self, shape: Shape, config: PaddingConfig) -> Array:
        return self.bind(filled(shape, False, dtypes.bool_), True, padding_config=config)

    def transpose(self, cotangent: Any, x: Any, value: Any, *, padding_config: PaddingConfig) -> Any:
        aval, shape = typeof(cotangent), aval_of(x).shape
        to_operand = to_value = None
        if ad.is_undefined_primal(x):
            restore = [(max_dim(-low, 0), max_dim(-high, 0), 0) for low, high, _ in padding_config]
            starts = [max_dim(low, 0) for low, _, _ in padding_config]
            limits = [start + dilated(size, entry[2] + 1) for start, size, entry in zip(starts, shape, padding_config)]
            restored = pad(cotangent, zeros(aval.update(shape=())), restore)
            to_operand = slice(restored, starts, limits, [interior + 1 for _, _, interior in padding_config])
        if ad.is_undefined_primal(value):
            padding = lax.select(self._padding_mask(shape, padding_config), cotangent, zeros(aval))
            to_value = hooks.reduce_sum(padding, range(aval.ndim))
        return [to_operand, to_value]

    def batch(self, args: Any, dims: Any, *, padding_config: PaddingConfig) -> Any:
        (x, value), (dim, value_dim) = args, dims
        if dim is None:
            x, dim = batching.broadcast(x, batching.batch_size(args, dims), 0), 0
        config = inserted(padding_config, dim, (0, 0, 0))
        if value_dim is None:
            return self.bind(x, value, padding_config=config), dim
        padded = self.bind(x, zeros(typeof(x).update(shape=())), padding_config=config)
        return lax.select(
            self._padding_mask(x.shape, config), broadcast_in_dim(value, padded.shape, (dim,)), padded
        ), dim


class Concatenate(Builtin):
    linear = True

    def abstract(self, *avals: ShapedArray, dimension: int) -> ShapedArray:
        shapes, first = [aval.shape for aval in avals], avals[0]
        if any(aval.ndim != first.ndim for aval in avals):
            raise TypeError(f"Cannot concatenate arrays with different numbers of dimensions: got {shapes}.")
        if not 0 <= dimension < first.ndim:
            raise TypeError(f"concatenate dimension {dimension} is out of bounds for shapes {shapes}.")
        if len({replaced(shape, dimension, 0) for shape in shapes}) > 1:
            raise TypeError(f"Cannot concatenate arrays of shapes {shapes}: only axis {dimension} may differ.")
        total = sum(shape[dimension] for shape in shapes)
        return _joined_type(self, avals, replaced(first.shape, dimension, total))

    def reference(self, *values: np.ndarray, dimension: int) -> np.ndarray:
        return np.concatenate(values, dimension)

    def transpose(self, cotangent: Any, *args: Any, dimension: int) -> list[Any]:
        return _linear_only(split(cotangent, [aval_of(x).shape[dimension] for x in args], dimension), args)

    def batch(self, args: Any, dims: Any, *, dimension: int) -> Any:
        args, dim = batching.on_one_axis(args, dims)
        return self.bind(*args, dimension=dimension + (dimension >= dim)), dim


class Split(Builtin):
    linear = True
    multiple_results = True

    def abstract(self, x: ShapedArray, *, sizes: Shape, axis: int) -> list[ShapedArray]:
        if any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis]:
            raise ValueError(f"split needs non-negative sizes that add up to {x.shape[axis]}, got {sizes}.")
        return [x.update(shape=replaced(x.shape, axis, size)) for size in sizes]

    @staticmethod
    def _bounds(sizes: Shape) -> Any:
        return itertools.pairwise(itertools.accumulate(sizes, initial=0))

    def reference(self, x: np.ndarray, *, sizes: Shape, axis: int) -> list[np.ndarray]:
        before = (builtins.slice(None),) * axis
        return [x[(*before, builtins.slice(start, stop))] for start, stop in self._bounds(sizes)]

    def expand(self, x: Any, *, sizes: Shape, axis: int) -> list[Array]:
        return [slice_in_dim(x, start, stop, axis=axis) for start, stop in self._bounds(sizes)]

    def transpose(self, cotangents: Sequence[Any], x: Any, *, sizes: Shape, axis: int) -> Any:
        return [concatenate([ad.instantiate_zeros(part) for part in cotangents], axis) if cotangents else None]

    def batch(self, args: Any, dims: Any, *, sizes: Shape, axis: int) -> Any:
        return self.bind(args[0], sizes=sizes, axis=axis + (axis >= dims[0])), [dims[0]] * len(sizes)


class Stack(Builtin):
    linear = True

    def abstract(self, *avals: ShapedArray, axis: int) -> ShapedArray:
        if any(aval.shape != avals[0].shape for aval in avals):
            shapes = list(dict.fromkeys(aval.shape for aval in avals))
            raise ValueError(f"All input arrays must have the same shape, got {shapes}.")
        check_axes("stack", (axis,), avals[0].ndim + 1)
        return _joined_type(self, avals, inserted(avals[0].shape, axis, len(avals)))

    def reference(self, *values: np.ndarray, axis: int) -> np.ndarray:
        return np.stack(values, axis) if axis else np.array(values, values[0].dtype)

    def expand(self, *args: Any, axis: int) -> Array:
        return concatenate([expand_dims(x, (axis,)) for x in args], axis)

    def transpose(self, cotangent: Any, *args: Any, axis: int) -> list[Any]:
        return _linear_only(unstack(cotangent, axis), args)

    def batch(self, args: Any, dims: Any, *, axis: int) -> Any:
        args, dim = batching.on_one_axis(args, dims)
        return self.bind(*args, axis=axis + (axis >= dim)), dim + (axis < dim)


class Unstack(Builtin):
    linear = True
    multiple_results = True

    def abstract(self, x: ShapedArray, *, axis: int) -> list[ShapedArray]:
        return [x.update(shape=without(x.shape, (axis,)))] * operator.index(x.shape[axis])

    def reference(self, x: np.ndarray, *, axis: int) -> list[np.ndarray]:
        before = (builtins.slice(None),) * axis
        places: list[Any] = [(*before, index, ...) for index in range(x.shape[axis])]
        return [x[place] for place in places]

    def expand(self, x: Any, *, axis: int) -> list[Array]:
        return [index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]

    def transpose(self, cotangents: Sequence[Any], x: Any, *, axis: int) -> Any:
        return [stack([ad.instantiate_zeros(part) for part in cotangents], axis) if cotangents else None]

    def batch(self, args: Any, dims: Any, *, axis: int) -> Any:
        parts = self.bind(args[0], axis=axis + (axis >= dims[0]))
        return parts, [dims[0] - (axis < dims[0])] * len(parts)


slice_p = Slice("slice")
pad_p = Pad("pad")
concatenate_p = Concatenate("concatenate")
split_p = Split("split")
stack_p = Stack("stack")
unstack_p = Unstack("unstack")


def slice(
    operand: ArrayLike, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None = None
) -> Array:
    """The box from `start_indices` up to `limit_indices`, in steps of `strides`. All of them are static."""
    if type(typeof(operand).size) is RaggedSize:
        return slice_ragged(operand, start_indices, limit_indices, strides)
    starts, limits = size_tuple(start_indices), size_tuple(limit_indices)
    steps = None if strides is None else size_tuple(strides)
    if steps == (1,) * len(starts):
        steps = None
    if steps is None and limits == typeof(operand).shape and starts == (0,) * len(limits):
        return to_array(operand)
    return slice_p.bind(operand, start_indices=starts, limit_indices=limits, strides=steps)


def slice_in_dim(
    operand: ArrayLike, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Array:
    """A slice along one axis. Negative bounds count from the end, and None means as far as the array goes."""
    shape = typeof(operand).shape
    axis = canonicalize_axis(axis, len(shape))
    start = 0 if start_index is None else as_size(start_index)
    limit = shape[axis] if limit_index is None else as_size(limit_index)
    starts = replaced((0,) * len(shape), axis, start + shape[axis] * (start < 0))
    limits = replaced(shape, axis, limit + shape[axis] * (limit < 0))
    return slice(operand, starts, limits, None if stride == 1 else replaced((1,) * len(shape), axis, stride))


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """The elements at one static `index` along `axis`."""
    shape, index = typeof(operand).shape, as_size(index)
    size = shape[canonicalize_axis(axis, len(shape))]
    if not -size <= index < size:
        raise IndexError(with_user_line(f"index {index} is out of bounds for axis {axis} with size {size}"))
    start = index + size * (index < 0)
    part = slice_in_dim(operand, start, start + 1, axis=axis)
    return part if keepdims else squeeze(part, (axis,))


def pad(operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Sequence[int]]) -> Array:
    """Put `padding_value` before, after and between the elements of each axis. Negative edges crop."""
    config = tuple(map(size_tuple, padding_config))
    aval, value = typeof(operand), typeof(padding_value)
    keeps_type = not value.shape and value.dtype == aval.dtype and aval.weak_type <= value.weak_type
    if keeps_type and config == ((0, 0, 0),) * aval.ndim:
        return to_array(operand)
    return pad_p.bind(operand, padding_value, padding_config=config)


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """Join arrays of one dtype end to end along `dimension`."""
    if len(operands) == 0:
        raise ValueError(with_user_line("concatenate requires a non-empty sequence of arrays."))
    if len(operands) == 1:
        return to_array(operands[0])
    return concatenate_p.bind(*operands, dimension=operator.index(dimension))


def split(operand: ArrayLike, sizes: Sequence[int], axis: int = 0) -> Sequence[Array]:
    """Cut an array along `axis` into parts of the given sizes."""
    return split_p.bind(operand, sizes=size_tuple(sizes), axis=canonicalize_axis(axis, typeof(operand).ndim))


def stack(operands: Sequence[ArrayLike], axis: int = 0) -> Array:
    """Join arrays of one shape and dtype along a new axis."""
    if len(operands) == 0:
        raise ValueError(with_user_line("stack requires a non-empty sequence of arrays."))
    return stack_p.bind(*operands, axis=canonicalize_axis(axis, typeof(operands[0]).ndim + 1))


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    return tuple(unstack_p.bind(x, axis=canonicalize_axis(axis, typeof(x).ndim)))
