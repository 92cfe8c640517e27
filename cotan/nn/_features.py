"""Preparing a layer's inputs: one-hot codes and standardisation."""

from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import as_size
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy._promotion import as_array


def one_hot(x: Any, num_classes: int, *, dtype: DTypeLike = None, axis: Any = -1) -> Array:
    """Vectors along a new axis that are 1 at index `x` and 0 elsewhere. An index out of range gives all zeros."""
    count = concrete_or_error(as_size, num_classes, "It is `num_classes` of nn.one_hot, which is a size.")
    x, dtype = jnp.asarray(x), float if dtype is None else dtype
    # The indices are compared in a type that holds every class.
    if x.dtype.itemsize < 4:
        x = x.astype(dtypes.float32 if x.aval.kind == "f" else dtypes.int32)
    if not hasattr(axis, "__index__"):
        if count != (size := lax.axis_size(axis)):
            raise ValueError(with_user_line(f"num_classes is {count}, but the axis {axis!r} has size {size}."))
        return (x == lax.axis_index(axis).astype(x.dtype)).astype(dtype)
    position = canonicalize_axis(axis, x.ndim + 1)
    classes = lax.broadcasted_iota(x.dtype, (1,) * position + (count,) + (1,) * (x.ndim - position), position)
    return lax.convert_element_type(lax.eq(lax.expand_dims(x, (position,)), classes), dtypes.checked(dtype))


def standardize(
    x: ArrayLike,
    axis: Any = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
    *,
    algorithm: str = "fast",
) -> Array:
    """(x - mean) / sqrt(variance + epsilon). The 'fast' variance takes one pass but cancels if the mean is large."""
    if algorithm not in ("fast", "stable"):
        raise ValueError(with_user_line(f"standardize's algorithm is 'fast' or 'stable', got {algorithm!r}."))
    x = as_array("standardize", x)
    mean = jnp.mean(x, axis, keepdims=True, where=where) if mean is None else as_array("standardize", mean)
    centred = x - mean
    if variance is None:
        variance = jnp.mean(jnp.square(x if algorithm == "fast" else centred), axis, keepdims=True, where=where)
        if algorithm == "fast":
            variance = jnp.maximum(variance - jnp.square(mean), 0)
    return centred * lax.rsqrt(as_array("standardize", variance) + epsilon)
