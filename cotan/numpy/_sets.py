"""Distinct elements, and operations on sets.

A result's length depends on the values, so under `jit` it must be given as `size`: the result is cut or padded to it.
"""

import math
from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import at_most, min_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._typed import cast, counting
from cotan.numpy._promotion import as_array, as_arrays, convert, promote_dtypes
from cotan.numpy._searching import searchsorted, true_positions
from cotan.numpy._sorting import argsort, lexsort, sort

__all__ = [
    "intersect1d",
    "isin",
    "setdiff1d",
    "setxor1d",
    "union1d",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]

_COMPARED = 64  # up to this many candidates, `isin` compares each with every element


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _run_starts(ordered: Array, equal_nan: bool = True) -> Array:
    """Which slices along the first axis differ from the one before."""
    later, earlier = ordered[1:], ordered[:-1]
    differs = later != earlier
    if equal_nan and dtypes.is_inexact(ordered.dtype):
        differs &= ~(jnp.isnan(later) & jnp.isnan(earlier))
    differs = lax.reduce_or(differs, range(1, ordered.ndim))
    return lax.pad(differs, True, [(min_dim(ordered.shape[0], 1), 0, 0)])


def _padded(values: Array, real: Array | None, fill: Any) -> Array:
    """Replace the slices that are not real."""
    if real is None or fill is None:
        return values
    return jnp.where(lax.expand_dims(real, range(1, values.ndim)), values, jnp.asarray(fill, values.dtype))


def _taken(x: Array, positions: Array) -> Array:
    """`x[positions]`, or zeros if there is nothing to take."""
    return x[positions] if x.shape[0] else lax.full_like(x, 0, shape=positions.shape + x.shape[1:])


def _selected(name: str, x: Array, mask: Array, size: Any, fill: Any) -> Array:
    """`x[mask]`. The default padding repeats the first element selected, or is zero if there is none."""
    positions, real = true_positions(name, mask, size)
    values = _taken(x, positions)
    if real is not None and fill is None and values.shape[0]:
        fill = jnp.where(real[0], values[0], lax.full_like(values, 0, shape=()))
    return _padded(values, real, fill)


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
    sorted: bool = True,
) -> Any:
    """The distinct elements in order, or the distinct slices along `axis`.

    On request also where each first occurs, which of them each element is, and how often each occurs. Under `jit`
    give `size`: the result is cut to it, or padded with `fill_value` (by default the smallest element).
    """
    given = as_array("unique", ar)
    x = given.ravel() if axis is None else jnp.moveaxis(given, canonicalize_axis(axis, given.ndim), 0)
    length, width = x.shape[0], math.prod(x.shape[1:])
    if not length and size and fill_value is None:
        raise ValueError(with_user_line("unique of an empty array has nothing to pad with. Give a fill_value."))
    if x.ndim == 1 and not (return_index or return_inverse):
        ordered = sort(x)
    else:
        order = lexsort(x.reshape(length, width).T[::-1]) if width else counting((length,), 0, dtypes.default_int())
        ordered = x[order]
    starts = _run_starts(ordered, equal_nan)
    positions, real = true_positions("unique", starts, size)
    values = _padded(_taken(ordered, positions), real, fill_value)
    results = [values if axis is None else jnp.moveaxis(values, 0, axis)]
    if return_index:
        results.append(_taken(order, positions))
    if return_inverse:
        runs = lax.cumsum(cast(starts, order.dtype)) - 1
        inverse = lax.full_like(order, 0).at[order].set(runs, unique_indices=True)
        results.append(inverse.reshape(given.shape) if axis is None else inverse)
    if return_counts:
        results.append(jnp.diff(true_positions("unique", starts, positions.shape[0] + 1, length)[0]))
    return results[0] if len(results) == 1 else tuple(results)


def unique_values(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None) -> Array:
    """The distinct elements, with every NaN distinct. See `unique`."""
    return unique(x, equal_nan=False, size=size, fill_value=fill_value)


def unique_counts(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False, size=size, fill_value=fill_value))


def unique_inverse(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueInverseResult:
    """`unique_values`, and which of them each element is."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False, size=size, fill_value=fill_value))


def unique_all(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None) -> UniqueAllResult:
    """`unique_values`, with where each first occurs, which of them each element is, and how often each occurs."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False, size=size, fill_value=fill_value))


def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    method: str = "auto",
) -> Array:
    """Whether each element is among `test_elements`, or if `invert`, is not."""
    if method not in ("auto", "compare_all", "binary_search", "sort"):
        raise ValueError(
            with_user_line(f"method must be 'auto', 'compare_all', 'binary_search' or 'sort': {method!r}.")
        )
    x, candidates = promote_dtypes(element, test_elements, name="isin")
    candidates = candidates.ravel()
    if not candidates.size or method == "compare_all" or at_most(min_dim(x.size, candidates.size), _COMPARED):
        found = lax.reduce_or(lax.expand_dims(candidates, range(1, x.ndim + 1)) == x[None], (0,))
    else:
        candidates = sort(candidates)
        found = jnp.take(candidates, searchsorted(candidates, x), mode="clip") == x
    return convert(~found if invert else found, dtypes.bool_)


def _vectors(name: str, ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    return [x.ravel() for x in promote_dtypes(ar1, ar2, name=name)]


def union1d(ar1: ArrayLike, ar2: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None) -> Array:
    """The distinct elements that are in either array, in order. See `unique` for `size` and `fill_value`."""
    return unique(jnp.concatenate(_vectors("union1d", ar1, ar2)), size=size, fill_value=fill_value)


def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Any:
    """The distinct elements that are in both arrays, in order, and on request where each first occurs in each.

    See `unique` for `size` and `fill_value`. Indices are padded with the size of their array.
    """
    a, b = _vectors("intersect1d", ar1, ar2)
    order = argsort(a)
    ordered = a[order]
    common = _run_starts(ordered) & isin(ordered, b)
    values = _selected("intersect1d", ordered, common, size, fill_value)
    if not return_indices:
        return values
    positions, real = true_positions("intersect1d", common, size)
    other = argsort(b)
    in_second = _taken(other, searchsorted(b, values, sorter=other))
    return values, _padded(_taken(order, positions), real, a.size), _padded(in_second, real, b.size)


def setdiff1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The distinct elements of `ar1` that are not in `ar2`, sorted unless `assume_unique`.

    Under `jit` give `size`: the result is cut to it, or padded with `fill_value` (by default 0).
    """
    a, b = (x.ravel() for x in as_arrays("setdiff1d", ar1, ar2))
    a = a if assume_unique else sort(a)
    kept = isin(a, b, invert=True)
    kept = kept if assume_unique else kept & _run_starts(a)
    return _selected("setdiff1d", a, kept, size, 0 if fill_value is None else fill_value)


def setxor1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The distinct elements that are in just one of the arrays, in order. See `unique` for `size` and `fill_value`."""
    a, b = map(sort, _vectors("setxor1d", ar1, ar2))
    alone = [_run_starts(x) & isin(x, other, invert=True) for x, other in ((a, b), (b, a))]
    values, kept = lax.sort_key_val(jnp.concatenate([a, b]), jnp.concatenate(alone))
    return _selected("setxor1d", values, kept, size, fill_value)
