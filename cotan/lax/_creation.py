"""Arrays made from nothing: constants and counting."""

import operator
from typing import Any

import numpy as np

from cotan import lax  # for the modules that import this one
from cotan._core import dtypes, hooks
from cotan._core.array import Array, ArrayImpl, scalar, typeof
from cotan._core.avals import ShapedArray, canonicalize_shape
from cotan._core.device_array import beside
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape, ShapeLike
from cotan.lax._builtin import Builtin
from cotan.lax._shapes import broadcast_in_dim_p, broadcast_to

__all__ = ["broadcasted_iota", "empty", "full", "full_like", "iota", "iota_p", "shape_as_value"]


class Iota(Builtin):
    """Each element is its own index along `dimension`."""

    def abstract(self, *, dtype: DType, shape: Shape, dimension: int, sharding: Any = None) -> ShapedArray:
        if dtypes.kind(dtype) not in "iufc":
            raise TypeError(f"iota counts in numbers, and does not accept dtype {dtype}.")
        if not 0 <= dimension < len(shape):
            raise ValueError(f"iota dimension {dimension} is not an axis of shape {shape}.")
        return ShapedArray(shape, dtype)

    def reference(self, *, dtype: DType, shape: Shape, dimension: int, sharding: Any = None) -> np.ndarray:
        counts = np.arange(shape[dimension], dtype=dtype if dtype == dtypes.int32 else None).astype(dtype, copy=False)
        return broadcast_in_dim_p.reference(counts, shape=shape, broadcast_dimensions=(dimension,))

    def expand_complex(self, *, dtype: DType, **params: Any) -> Array:
        return lax._convert.convert(self.bind(dtype=dtypes.to_real(dtype), **params), dtype)


iota_p = Iota("iota")


def broadcasted_iota(dtype: DTypeLike, shape: ShapeLike, dimension: int, *, out_sharding: Any = None) -> Array:
    """An array in which each element is its own index along `dimension`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, broadcasted_iota, dtype, shape, dimension)
    return iota_p.bind(
        dtype=dtypes.checked(dtype),
        shape=canonicalize_shape(shape),
        dimension=operator.index(dimension),
        sharding=None,
    )


def iota(dtype: DTypeLike, size: int) -> Array:
    """The numbers 0, 1, ..., `size - 1`."""
    return broadcasted_iota(dtype, (size,), 0)


def as_shape(shape: Any) -> Shape:
    """A shape given as a sequence of sizes, or as one size."""
    return canonicalize_shape(shape if isinstance(shape, (tuple, list)) or np.ndim(shape) else (shape,))


def _repeat(element: Array, shape: Shape) -> Array:
    return broadcast_in_dim_p.bind(element, shape=shape, broadcast_dimensions=(), sharding=None) if shape else element


def zeros(aval: ShapedArray) -> Array:
    """Zeros of exactly this type, which may be 64-bit, extended or float0."""
    element = ShapedArray((), aval.dtype, aval.weak_type)
    return _repeat(ArrayImpl(element, np.zeros((), aval.storage)), aval.shape)


def filled(shape: Shape, value: ArrayLike, dtype: DType, weak_type: bool = False) -> Array:
    """`full` for a canonical shape and a dtype that is not to be narrowed."""
    element = ShapedArray((), dtype, weak_type)
    if type(value) in (int, float, bool):
        if element.kind in "x0":
            return zeros(element.update(shape=shape))
        if element.kind == "f" or value in (0, 1):
            return _repeat(scalar(value, element), shape)
    return broadcast_to(lax._convert.convert(value, dtype, weak_type), shape)


def _scalar_type(fill_value: ArrayLike) -> ShapedArray:
    aval = typeof(fill_value)
    if aval.shape:
        raise TypeError(with_user_line(f"full must be called with scalar fill_value, got shape {aval.shape}."))
    return aval


def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, sharding: Any = None) -> Array:
    """An array of `shape` in which every element is `fill_value`."""
    if sharding is not None:
        return with_out_sharding(sharding, full, shape, fill_value, dtype)
    given, shape = _scalar_type(fill_value), as_shape(shape)
    if dtype is None:
        return filled(shape, fill_value, given.dtype, given.weak_type)
    return filled(shape, fill_value, dtypes.checked(dtype))


def full_like(
    x: Any, fill_value: ArrayLike, dtype: DTypeLike = None, shape: ShapeLike | None = None, sharding: Any = None
) -> Array:
    """An array full of `fill_value`, with the shape and type of `x` unless others are given."""
    if sharding is not None:
        return with_out_sharding(sharding, full_like, x, fill_value, dtype, shape)
    _scalar_type(fill_value)
    shape = as_shape(np.shape(x) if shape is None else shape)
    if dtype is not None:
        result = filled(shape, fill_value, dtypes.checked(dtype))
    elif isinstance(x, Array):
        result = filled(shape, fill_value, x.aval.dtype, x.aval.weak_type)
    else:
        return filled(shape, fill_value, *dtypes.dtype_and_weak(x))
    result = beside(result, x) if hooks.accelerators else result
    return hooks.placed_like(result, x) if hooks.meshes_exist else result


def empty(shape: ShapeLike, dtype: DTypeLike, *, out_sharding: Any = None) -> Array:
    """An array whose values are not specified. They are in fact zeros."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, empty, shape, dtype)
    return zeros(ShapedArray(as_shape(shape), dtypes.checked(dtype)))


class DimAsValue(Builtin):
    """The value of the size `dim`, as a weakly typed integer scalar. It is an int once the program is specialized."""

    def abstract(self, *, dim: Any, dtype: DType) -> ShapedArray:
        if dtypes.kind(dtype) != "i" or not (type(dim) is int or is_symbolic(dim)):
            raise TypeError(f"dim_as_value takes a size and a signed integer dtype, but got {dim!r} and {dtype}.")
        return ShapedArray((), dtype, True)

    def reference(self, *, dim: Any, dtype: DType) -> np.ndarray:
        if is_symbolic(dim):
            raise ValueError(
                with_user_line(f"The size '{dim}' has a value only inside the function that it is traced for.")
            )
        return np.array((dim + 2**63) % 2**64 - 2**63).astype(dtype)


dim_as_value_p = DimAsValue("dim_as_value")


def dim_as_value(dim: Any, aval: ShapedArray | None = None) -> Array:
    """A symbolic size as a scalar of the given type, or else as a weakly typed integer."""
    aval = aval or typeof(dim)
    value = dim_as_value_p.bind(dim=dim, dtype=dtypes.int32 if aval.dtype == dtypes.int32 else dtypes.int64)
    return lax._convert.convert(value, aval.dtype, aval.weak_type)


def shape_as_value(shape: ShapeLike) -> Array:
    """A shape as a vector of integers."""
    shape = canonicalize_shape(shape)
    if is_symbolic(*shape):
        return lax.concatenate([filled((1,), size, dtypes.default_int()) for size in shape], 0)
    sizes = np.array(shape, dtypes.default_int())
    return ArrayImpl(typeof(sizes), sizes)
