"""Functions that build indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import at_most, fits_int32
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.lax._convert import convert
from cotan.numpy._axes import axis_tuple
from cotan.numpy._promotion import as_array, as_arrays, user_dtype
from cotan.numpy._ranges import meshgrid

__all__ = ["index_exp", "ix_", "ravel_multi_index", "s_", "unravel_index"]

s_, index_exp = np.s_, np.index_exp


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Index arrays that together pick every combination of the given positions or masks."""
    vectors = as_arrays("ix_", *args)
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(with_user_line(f"ix_ takes vectors, got shapes {[x.shape for x in vectors]}."))
    vectors = [jnp.nonzero(x)[0] if x.aval.kind == "b" else x if x.size else x.astype(int) for x in vectors]
    return tuple(meshgrid(*vectors, indexing="ij", sparse=True))


def _able_to_hold(x: Array, count: int) -> Array:
    """`x`, widened if its dtype cannot hold `count`."""
    if not dtypes.is_integer(x.dtype) or at_most(count, dtypes.iinfo(x.dtype).max):
        return x
    return convert(x, dtypes.int32 if fits_int32(count) else dtypes.int64)


def unravel_index(indices: ArrayLike, shape: Any) -> tuple[Array, ...]:
    """The coordinates in `shape` of flat positions. Negative ones count from the end, and the rest are clipped."""
    index = as_array("unravel_index", indices)
    sizes = list(shape) if isinstance(shape, (tuple, list)) or np.ndim(shape) else [shape]
    if any(np.ndim(size) for size in sizes):
        raise ValueError(with_user_line("The shape of unravel_index must be a scalar or a vector."))
    rest = _able_to_hold(index, max([size for size in sizes if type(size) is int], default=0))
    coordinates = []
    for size in reversed(sizes):
        rest, coordinate = jnp.divmod(rest, size)
        coordinates.append(coordinate)
    # What is left is 0 for a position counted from the start, and -1 for one counted from the end.
    above, below = rest > 0, (rest < -1 if rest.aval.kind != "u" else False)
    return tuple(jnp.where(above, size - 1, jnp.where(below, 0, x)) for size, x in zip(sizes, reversed(coordinates)))


def ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: Any, mode: str = "raise", order: str = "C", *, dtype: DTypeLike = None
) -> Array:
    """The flat positions of coordinates in shape `dims`. Traced ones need `mode` "clip", "wrap" or "ignore"."""
    coordinates, sizes = as_arrays("ravel_multi_index", *multi_index), axis_tuple(dims)
    if len(coordinates) != len(sizes):
        raise ValueError(with_user_line(f"Shape {sizes} needs {len(sizes)} coordinates, got {len(coordinates)}."))
    if mode not in ("raise", "clip", "wrap", "ignore") or order not in ("C", "F"):
        message = f"mode must be 'raise', 'clip', 'wrap' or 'ignore', and order 'C' or 'F'; got {mode!r} and {order!r}."
        raise ValueError(with_user_line(message))
    dtype = dtypes.result_type(int, *coordinates) if dtype is None else user_dtype("ravel_multi_index", dtype)
    if not dtypes.is_integer(dtype) or any(x.aval.kind not in "biu" for x in coordinates):
        raise ValueError(with_user_line(f"Coordinates must be integers, got {[x.aval for x in coordinates]}."))
    if at_most(int(dtypes.iinfo(dtype).max) + 2, math.prod(sizes)):
        raise ValueError(with_user_line(f"Positions in shape {sizes} do not fit in {dtype}. Pass a wider dtype."))
    flat = convert(0, dtype)
    for x, size in list(zip(coordinates, sizes))[:: 1 if order == "C" else -1]:
        if mode == "raise":
            known = concrete_or_error(np.asarray, x, "Give jnp.ravel_multi_index another mode to trace it.")
            if known.size and (known.min() < 0 or known.max() >= size):
                raise ValueError(with_user_line(f"invalid entry in coordinates array for shape {sizes}"))
        elif mode != "ignore":
            x = _able_to_hold(x, size)
            x = jnp.clip(x, 0, size - 1) if mode == "clip" else x % size
        flat = flat * convert(size, dtype) + convert(x, dtype)
    return flat
