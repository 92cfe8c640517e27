"""Functions that pick elements by position or by condition."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.config import settings
from cotan._core.sizes import max_dim
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax._addressing import FILL_OR_DROP, GatherScatterMode
from cotan.lax._convert import convert
from cotan.lax._creation import zeros
from cotan.lax._shapes import common_shape, replaced, without
from cotan.numpy._axes import axis_or_flat, moveaxis, ravel
from cotan.numpy._creation import static_int
from cotan.numpy._index_plan import check_bounds, positions
from cotan.numpy._indexing import get
from cotan.numpy._promotion import as_array, as_arrays, promote_dtypes, promote_shapes, reject_out

__all__ = ["choose", "compress", "extract", "take", "take_along_axis", "where"]


def where(
    condition: ArrayLike,
    x: ArrayLike = None,
    y: ArrayLike = None,
    /,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """`x` where `condition` holds, and `y` elsewhere. With only a condition, the same as `nonzero`."""
    mask = as_array("where", condition)
    if x is None and y is None:
        return jnp.nonzero(mask, size=size, fill_value=fill_value)
    if size is not None or fill_value is not None:
        raise ValueError(with_user_line("size and fill_value are for the one-argument form of where."))
    x, y = promote_dtypes(x, y, name="where")
    mask = mask if mask.aval.kind == "b" else convert(mask, dtypes.bool_)
    shapes = mask.aval.shape, x.aval.shape, y.aval.shape
    if len({shape for shape in shapes if shape}) > 1:
        common_shape(*shapes)  # for its error, which is NumPy's
        mask, x, y = promote_shapes("where", mask, x, y)
    return lax.select_n_p.bind(mask, y, x)


def integer_indices(name: str, indices: ArrayLike, error: type[Exception] = TypeError) -> Array:
    index = as_array(name, indices)
    if index.aval.kind not in "iu":
        raise error(with_user_line(f"{name} indices must be of integer type, got {index.dtype}."))
    return index


def wrapped(index: Array, size: int) -> Array:
    """Indices modulo `size`, in a dtype that can hold it."""
    return (index if index.dtype.itemsize >= 4 else convert(index, dtypes.int32)) % max_dim(size, 1)


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
) -> Array:
    """The elements at `indices` along `axis`. Out of bounds, `mode` is "fill" (the default), "clip" or "wrap"."""
    reject_out("take", out)
    x, index = as_arrays("take", a, indices)
    index = convert(index, dtypes.int32) if index.aval.kind == "b" else integer_indices("take", index, ValueError)
    x, axis = axis_or_flat(x, axis)
    if mode == "raise":
        raise NotImplementedError(with_user_line("take has no 'raise' mode. Turn on the option cotan_check_bounds."))
    if mode not in (None, "fill", "clip", "wrap"):
        raise ValueError(with_user_line(f"Invalid mode {mode!r} for take. Use 'fill', 'clip' or 'wrap'."))
    if mode == "wrap":
        index, mode = wrapped(index, x.shape[axis]), "clip"
    entries = (slice(None),) * axis + (index,)
    return get(x, entries, mode, fill_value, mode != "clip", indices_are_sorted, unique_indices, FILL_OR_DROP)


def along_axis_arguments(name: str, arr: ArrayLike, indices: ArrayLike, axis: int | None) -> tuple[Array, Array, int]:
    """The checked arguments of `take_along_axis` or `put_along_axis`. Without an axis the array is flattened."""
    x, index = as_array(name, arr), integer_indices(name, indices)
    x, axis = (ravel(x), 0) if axis is None else (x, axis)
    if index.ndim != x.ndim:
        message = f"indices and arr must have the same number of dimensions; got shapes {index.shape} and {x.shape}."
        raise ValueError(with_user_line(message))
    return x, index, canonicalize_axis(axis, x.ndim)


def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: Any = None,
    fill_value: Any = None,
    *,
    wrap_negative_indices: bool = True,
) -> Array:
    """From each line along `axis`, the elements that the matching line of `indices` names. Other axes broadcast."""
    x, index, axis = along_axis_arguments("take_along_axis", arr, indices, axis)
    shape, rule = common_shape(replaced(x.shape, axis, 1), index.shape), GatherScatterMode.from_any(mode)
    if not all(shape):
        return zeros(x.aval.update(shape=shape))
    if not x.shape[axis]:
        raise IndexError(with_user_line(f"Cannot take elements from the empty axis {axis} of shape {x.shape}."))
    if mode is None and settings.cotan_check_bounds:
        check_bounds(index, axis, x.shape, wrap_negative_indices)
    # Where the indices broadcast, a whole window is read at once; where both have the axis, it is a batch.
    windows = tuple(i for i in range(x.ndim) if i != axis and index.shape[i] == 1)
    batches = tuple(i for i in range(x.ndim) if i != axis and index.shape[i] == x.shape[i] != 1)
    listing = without(range(x.ndim), windows)
    numbers = lax.GatherDimensionNumbers(
        windows, without(range(x.ndim), windows + batches), (axis,), batches, tuple(map(listing.index, batches))
    )
    starts = lax.reshape(positions(index, x.shape[axis], wrap_negative_indices), (*without(index.shape, windows), 1))
    sizes = [size if i in windows else 1 for i, size in enumerate(x.shape)]
    return lax.gather(x, starts, numbers, sizes, mode=rule, fill_value=fill_value)


def choose(a: ArrayLike, choices: Sequence[ArrayLike], out: None = None, mode: str = "raise") -> Array:
    """At each position, the element of `choices[a]`. A traced `a` needs `mode` "clip" or "wrap"."""
    reject_out("choose", out)
    index = integer_indices("choose", a, ValueError)
    options = promote_dtypes(*choices, name="choose")
    if mode == "raise":
        known = concrete_or_error(np.asarray, index, "Give jnp.choose mode='clip' or 'wrap' to trace it.")
        if known.size and (known.min() < 0 or known.max() >= len(options)):
            raise ValueError(with_user_line(f"invalid entry in choice array: there are {len(options)} choices."))
    elif mode == "wrap":
        index = wrapped(index, len(options))
    elif mode != "clip":
        raise ValueError(with_user_line(f"Invalid mode {mode!r} for choose. Use 'raise', 'clip' or 'wrap'."))
    index, *options = jnp.broadcast_arrays(index, *options)
    stacked = convert(lax.stack(options), options[0].dtype)
    return take_along_axis(stacked, index[None], 0, "clip", wrap_negative_indices=False)[0]


def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    out: None = None,
) -> Array:
    """The slices along `axis` at which `condition` holds. A traced condition needs `size`, padded with `fill_value`."""
    reject_out("compress", out)
    mask, x = as_arrays("compress", condition, a)
    if mask.ndim != 1:
        raise ValueError(with_user_line(f"The condition of compress must be a vector, got shape {mask.shape}."))
    x, axis = (ravel(x), 0) if axis is None else (moveaxis(x, axis, 0), axis)
    if size is None:
        known = concrete_or_error(np.asarray, mask, "Give jnp.compress or jnp.extract a static size to trace it.")
        if known[len(x) :].any():
            raise ValueError(with_user_line(f"The condition selects entries beyond the {len(x)} that there are."))
        return moveaxis(x[known.nonzero()], 0, axis)
    size = static_int(size, "'size' argument of jnp.compress")
    if not 0 <= size <= x.shape[0]:
        raise ValueError(
            with_user_line(f"size must be between 0 and the length of the axis, {x.shape[0]}; got {size}.")
        )
    mask, x = convert(mask[: x.shape[0]], dtypes.bool_), x[: mask.size]
    targets = where(mask, lax.cumsum(convert(mask, dtypes.int32)) - 1, size)
    blank = jnp.full((size, *x.shape[1:]), fill_value, x.dtype)
    return moveaxis(blank.at[targets].set(x, mode="drop"), 0, axis)


def extract(condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0) -> Array:
    """`compress` on the flattened arguments."""
    mask, x = as_arrays("extract", condition, arr)
    return compress(ravel(mask), x, size=size, fill_value=fill_value)
