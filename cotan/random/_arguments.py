"""What all samplers do with their arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, is_array_like, typeof
from cotan._core.avals import SymbolicSize, canonicalize_shape
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape
from cotan.lax._traced_once import traced_once
from cotan.numpy._promotion import user_dtype
from cotan.random._reuse import consuming

F = TypeVar("F", bound=Callable[..., Any])


def sampler(function: F) -> F:
    """Trace a sampler once for each set of types, and compile it when an eager draw is large."""
    return consuming(traced_once(function, compile_from=1 << 15))


def looping_sampler(function: F) -> F:
    """Like `sampler`, for one with a loop, which would otherwise be traced and compiled again at every eager call."""
    return consuming(traced_once(function, compile_from=0))


def dtype_of_kind(name: str, dtype: DTypeLike, kinds: str) -> DType:
    """A sampler's `dtype` argument, which must be of one of `kinds`. None is the default type of the first."""
    if isinstance(dtype, (int, float)):
        way_out = "Give the shape as one tuple, and any argument after `dtype`, such as `minval`, by its name."
        raise TypeError(with_user_line(f"`{name}` got {dtype} as its dtype. {way_out}"))
    default, word = {"f": (float, "a float"), "i": (int, "an integer"), "u": (np.uint64, "an unsigned")}[kinds[0]]
    dtype = dtypes.checked(default) if dtype is None else user_dtype(name, dtype)
    if dtypes.kind(dtype) not in kinds:
        raise ValueError(with_user_line(f"dtype argument to `{name}` must be {word} dtype, got {dtype}."))
    return dtype


def as_shape(shape: Any) -> Shape:
    """A sampler's `shape` argument, which may be one integer."""
    return canonicalize_shape((shape,) if isinstance(shape, (int, np.integer, SymbolicSize)) else shape)


def result_shape(name: str, shape: Any, *parameter_shapes: Shape) -> Shape:
    """The shape of a draw: `shape`, which the parameters must broadcast to, or for None their common shape."""
    if shape is None:
        return lax.broadcast_shapes(*parameter_shapes)
    shape = as_shape(shape)
    for given in parameter_shapes:
        if len(given) > len(shape) or any(size not in (1, wanted) for size, wanted in zip(given[::-1], shape[::-1])):
            raise ValueError(
                with_user_line(
                    f"{name} parameter shapes must be broadcast-compatible with shape argument {shape}, "
                    f"but one has shape {given}."
                )
            )
    return shape


def shape_of(name: str, parameter: ArrayLike) -> Shape:
    if not is_array_like(parameter):
        raise TypeError(with_user_line(f"{name} takes arrays or numbers as parameters, got {type(parameter)}."))
    return typeof(parameter).shape


def spread(x: Array, shape: Shape) -> Array:
    """`x` broadcast to `shape` by NumPy's rule."""
    return lax.broadcast_in_dim(x, shape, tuple(range(len(shape) - x.ndim, len(shape))))


def aligned(x: Array, shape: Shape) -> Array:
    """`x` as an operand that `lax` broadcasts against `shape`: a scalar, or an array of its rank."""
    return lax.broadcast_to_rank(x, len(shape)) if x.ndim else x


def parameters(name: str, shape: Any, dtype: DType, *given: ArrayLike) -> tuple[Any, ...]:
    """The shape of a draw, and then each parameter as an `aligned` array of `dtype`."""
    shape = result_shape(name, shape, *[shape_of(name, x) for x in given])
    return shape, *[aligned(lax.convert_element_type(x, dtype), shape) for x in given]
