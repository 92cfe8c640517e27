"""Sorting. NaNs come last, and the two zeros are equal."""

import operator
from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import check_positions
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.lax._gather import take_along
from cotan.lax._typed import cast, counting
from cotan.numpy._axes import axis_or_flat
from cotan.numpy._promotion import as_array, as_arrays, user_dtype

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "sort_complex"]

_KEYS_AT_ONCE = 4  # with more keys than this, a loop over them keeps the program small


def _along(name: str, a: ArrayLike, axis: int | None, kind: Any = None, order: Any = None) -> tuple[Array, int]:
    if kind is not None or order is not None:
        raise TypeError(with_user_line(f"{name} takes neither 'kind' nor 'order'. It is always stable."))
    return axis_or_flat(as_array(name, a), axis)


def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """The elements in increasing order along `axis`, or of the flattened array if that is None."""
    x, axis = _along("sort", a, axis, kind, order)
    result = lax.sort(x, axis, stable)
    return lax.rev(result, (axis,)) if descending else result


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike = None,
) -> Array:
    """The positions that would sort the array along `axis`. Equal elements keep their order, even when descending."""
    x, axis = _along("argsort", a, axis, kind, order)
    dtype = dtypes.default_int() if dtype is None else user_dtype("argsort", dtype)
    check_positions("argsort", x.shape[axis], dtype)
    arrays = [x, counting(x.shape, axis)]
    if descending and stable:
        arrays = [lax.rev(array, (axis,)) for array in arrays]
    result = cast(lax.sort(arrays, axis, stable)[1], dtype)
    return lax.rev(result, (axis,)) if descending else result


def sort_complex(a: ArrayLike) -> Array:
    """Sort along the last axis by real and then imaginary part, and give a complex result."""
    x = sort(as_array("sort_complex", a))
    return cast(x, dtypes.to_complex(x.dtype))


def lexsort(keys: Array | Sequence[ArrayLike], axis: int = -1) -> Array:
    """The positions that sort by several keys of one shape. The last key counts most."""
    if not len(keys):
        raise TypeError(with_user_line("lexsort needs at least one key."))
    stacked = None if isinstance(keys, (list, tuple)) or len(keys) <= _KEYS_AT_ONCE else as_array("lexsort", keys)
    arrays = as_arrays("lexsort", *keys) if stacked is None else [stacked[0]]
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(with_user_line(f"The keys of lexsort need one shape, got {[x.shape for x in arrays]}."))
    if not arrays[0].ndim:
        return lax.full((), 0, dtypes.default_int())
    axis = canonicalize_axis(axis, arrays[0].ndim)
    order = counting(arrays[0].shape, axis)

    def refine(order: Array, key: Array) -> tuple[Array, None]:
        return lax.sort_key_val(take_along(key, order, axis), order, axis)[1], None

    if stacked is None:
        order = lax.sort([*reversed(arrays), order], axis, num_keys=len(arrays))[-1]
    else:
        order = lax.scan(refine, order, stacked)[0]
    return cast(order, dtypes.default_int())


def _split_point(name: str, a: ArrayLike, kth: int, axis: int) -> tuple[Array, int, int]:
    x, axis = _along(name, a, axis)
    return x, canonicalize_axis(operator.index(kth), x.shape[axis]) + 1, axis


def partition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """Put the element of rank `kth` in its sorted place, with the smaller ones before it and the others after."""
    x, count, axis = _split_point("partition", a, kth, axis)
    low, high = lax.split(lax.sort(x, axis), (count, x.shape[axis] - count), axis)
    return lax.concatenate([low, lax.rev(high, (axis,))], axis)


def argpartition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """Positions that partition the array at rank `kth`: the smallest elements' in order, then the rest as they lie."""
    x, count, axis = _split_point("argpartition", a, kth, axis)
    order = lax.sort_key_val(x, counting(x.shape, axis), axis)[1]
    low, high = lax.split(order, (count, x.shape[axis] - count), axis)
    return lax.concatenate([low, lax.sort(high, axis)], axis)
