"""Finding elements: where they are nonzero, and where they belong in a sorted vector."""

import math
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.device_array import DeviceArray, beside
from cotan._core.sizes import as_size, check_positions, max_dim
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error, state
from cotan._core.typing import ArrayLike
from cotan.lax._search import searchsorted_p
from cotan.lax._typed import cast, counting
from cotan.numpy._promotion import as_array, as_arrays, promote_dtypes

__all__ = ["argwhere", "digitize", "flatnonzero", "nonzero", "searchsorted"]

_METHODS = ("scan", "scan_unrolled", "sort", "compare_all")


def static_size(name: str, size: Any) -> int:
    return concrete_or_error(as_size, size, f"The `size` of {name} must be known while tracing.")


def true_positions(name: str, mask: Array, size: Any, fill: int = 0) -> tuple[Array, Array | None]:
    """The first `size` places where a vector is true, padded with `fill`, and which of them are real.

    If `size` is None they are all wanted, so the vector must be concrete, and the second result is None.
    """
    check_positions(name, mask.size, dtypes.default_int())
    if size is None and type(mask) is DeviceArray and not state.trace.staging:  # only the count comes to the host
        return true_positions(name, mask, int(jnp.count_nonzero(mask)), fill)[0], None
    if size is None:
        hint = f"The shape of {name}'s result depends on the values. Give `size`, to use it under jit or vmap."
        return beside(to_array(np.flatnonzero(concrete_or_error(np.asarray, mask, hint))), mask), None
    size, dtype = static_size(name, size), dtypes.default_int()
    flags = cast(mask, dtype)
    slots = jnp.where(mask, lax.cumsum(flags) - 1, size)
    found = lax.scatter(
        lax.full((size,), fill, dtype),
        lax.reshape(slots, (mask.size, 1)),
        counting(mask.shape, 0, dtype),
        lax.ScatterDimensionNumbers((), (0,), (0,)),
    )
    return found, counting((size,), 0, dtype) < lax.reduce_sum(flags, (0,))


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """The indices of the nonzero elements, one vector for each axis.

    Under `jit` give `size`: the vectors are cut to it, or padded with `fill_value` (0, a number, or one for each axis).
    """
    x = as_array("nonzero", a)
    if not x.ndim:
        raise ValueError(with_user_line("Calling nonzero on 0d arrays is not allowed. Use atleast_1d first."))
    flat, real = true_positions("nonzero", lax.reshape(x if x.dtype == dtypes.bool_ else x != 0, (x.size,)), size)
    indices = []
    for axis, extent in enumerate(x.shape):
        stride = math.prod(x.shape[axis + 1 :])
        index = flat if stride in (0, 1) else lax.div(flat, jnp.asarray(stride, flat.dtype))
        indices.append(lax.rem(index, jnp.asarray(max_dim(extent, 1), flat.dtype)) if axis else index)
    if real is None or fill_value is None:
        return tuple(indices)
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * x.ndim
    if len(fills) != x.ndim or any(np.shape(fill) for fill in fills):
        raise ValueError(with_user_line(f"fill_value must be a scalar or a tuple of {x.ndim}; got {fill_value}."))
    return tuple(jnp.where(real, index, fill) for index, fill in zip(indices, fills))


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The positions of the nonzero elements in the flattened array. See `nonzero` for `size`."""
    return nonzero(as_array("flatnonzero", a).ravel(), size=size, fill_value=fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The indices of the nonzero elements, one row for each. See `nonzero` for `size`."""
    x = as_array("argwhere", a)
    rows = jnp.stack(nonzero(jnp.atleast_1d(x), size=size, fill_value=fill_value), 1)
    return rows if x.ndim else rows[:, :0]


def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None, *, method: str = "scan"
) -> Array:
    """Where each of `v` would go in the sorted vector `a`: before equal elements, or after them if `side` is "right".

    `sorter` gives the positions that sort `a`. Every `method` is a binary search.
    """
    table, queries = promote_dtypes(a, v, name="searchsorted")
    if table.ndim != 1:
        raise ValueError(with_user_line(f"searchsorted needs a 1-dimensional `a`, got shape {table.shape}."))
    if side not in ("left", "right") or method not in _METHODS:
        raise ValueError(
            with_user_line(f"side must be 'left' or 'right', and method in {_METHODS}: {side!r}, {method!r}.")
        )
    if sorter is not None:
        table = table[as_array("searchsorted", sorter)]
    return searchsorted_p.bind(table, queries, right=side == "right")


def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: str | None = None) -> Array:
    """The bin that each value is in, given rising or falling edges. `right` puts an edge in the bin below it."""
    values, edges = as_arrays("digitize", x, bins)
    if edges.ndim != 1:
        raise ValueError(with_user_line(f"digitize needs 1-dimensional bins, got shape {edges.shape}."))
    if not edges.size:
        return lax.full(values.shape, 0, dtypes.int32)
    side = "left" if concrete_or_error(bool, right, "The `right` argument of digitize must be static.") else "right"
    rising = edges[-1] >= edges[0]
    passed = searchsorted(jnp.where(rising, edges, edges[::-1]), values, side, method=method or "scan")
    return jnp.where(rising, passed, edges.size - passed)
