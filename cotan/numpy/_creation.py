"""Arrays that hold one value throughout."""

from typing import Any

import numpy as np

from cotan._core import dtypes, hooks
from cotan._core.array import Array, typeof
from cotan._core.avals import canonicalize_shape
from cotan._core.device_array import beside
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import as_size
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.lax._creation import as_shape, filled
from cotan.numpy._conversion import placed
from cotan.numpy._promotion import as_array, user_dtype

__all__ = ["empty", "empty_like", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]


def static_int(value: Any, what: str) -> int:
    """An argument that has to be known while tracing. `what` names it, as in "'k' argument of jnp.eye"."""
    return value if type(value) is int else concrete_or_error(as_size, value, f"It arose in the {what}.")


def float_unless_given(name: str, dtype: DTypeLike) -> DType:
    if dtype is None:
        return dtypes.default_float()
    if isinstance(dtype, int):
        raise TypeError(with_user_line(f"{dtype} is not a dtype. Give {name} its shape as one tuple: {name}((2, 3))."))
    return user_dtype(name, dtype)


def _fill_value(name: str, value: Any) -> Any:
    return value if isinstance(value, (int, float, complex, np.generic, np.ndarray)) else as_array(name, value)


def zeros(shape: Any, dtype: DTypeLike = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of zeros."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, zeros, shape, dtype, device=device)
    return placed(filled(as_shape(shape), 0, float_unless_given("zeros", dtype)), device)


def ones(shape: Any, dtype: DTypeLike = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of ones."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, ones, shape, dtype, device=device)
    return placed(filled(as_shape(shape), 1, float_unless_given("ones", dtype)), device)


def empty(shape: Any, dtype: DTypeLike = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array whose values are not specified. They are in fact zeros."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, empty, shape, dtype, device=device)
    return placed(filled(as_shape(shape), 0, float_unless_given("empty", dtype)), device)


def full(
    shape: Any, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """An array of `shape`, filled by broadcasting `fill_value`."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, full, shape, fill_value, dtype, device=device)
    value = _fill_value("full", fill_value)
    given = typeof(value)
    if dtype is None:
        return placed(filled(as_shape(shape), value, given.dtype, given.weak_type), device)
    return placed(filled(as_shape(shape), value, user_dtype("full", dtype)), device)


def _like(name: str, a: Any, value: Any, dtype: DTypeLike, shape: Any, device: Any) -> Array:
    if hasattr(a, "__jax_array__") or not (hasattr(a, "shape") and hasattr(a, "dtype")):
        a = as_array(name, a)
    shape = canonicalize_shape(a.shape) if shape is None else as_shape(shape)
    if dtype is not None:
        result = filled(shape, value, user_dtype(name, dtype))
    else:
        dtype, weak = (a.dtype, a.weak_type) if isinstance(a, Array) else dtypes.dtype_and_weak(a)
        result = filled(shape, value, dtype, weak and not typeof(value).shape)
    if hooks.accelerators and device is None:
        result = beside(result, a)
    if hooks.meshes_exist and device is None:
        result = hooks.placed_like(result, a)
    return placed(result, device)


def zeros_like(
    a: Any, dtype: DTypeLike = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """Zeros with the shape and dtype of `a`, unless others are given."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, zeros_like, a, dtype, shape, device=device)
    return _like("zeros_like", a, 0, dtype, shape, device)


def ones_like(
    a: Any, dtype: DTypeLike = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """Ones with the shape and dtype of `a`, unless others are given."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, ones_like, a, dtype, shape, device=device)
    return _like("ones_like", a, 1, dtype, shape, device)


def empty_like(prototype: Any, dtype: DTypeLike = None, shape: Any = None, *, device: Any = None) -> Array:
    """`empty`, with the shape and dtype of `prototype` unless others are given."""
    return _like("empty_like", prototype, 0, dtype, shape, device)


def full_like(
    a: Any,
    fill_value: ArrayLike,
    dtype: DTypeLike = None,
    shape: Any = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`full`, with the shape and dtype of `a` unless others are given."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, full_like, a, fill_value, dtype, shape, device=device)
    return _like("full_like", a, _fill_value("full_like", fill_value), dtype, shape, device)
