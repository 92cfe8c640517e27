"""Statistics of samples."""

import math
from typing import NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import as_array, to_inexact_array


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _check_policy(name: str, nan_policy: str) -> None:
    if nan_policy in ("omit", "raise"):
        raise NotImplementedError(with_user_line(f"{name} has only nan_policy='propagate'. Deal with NaN beforehand."))
    if nan_policy != "propagate":
        raise ValueError(with_user_line(f"nan_policy must be 'propagate', 'omit' or 'raise', got {nan_policy!r}."))


def _axis_last(a: Array, axis: int | None) -> Array:
    return a.ravel() if axis is None else jnp.moveaxis(jnp.atleast_1d(a), axis, -1)


def _runs(ordered: Array) -> tuple[Array, Array, Array]:
    """For each element of sorted rows: whether it begins a run of equal ones, and where its run begins and ends."""
    last = ordered.ndim - 1
    before, after = ordered[..., :-1], ordered[..., 1:]
    changes = (before != after) & ~(jnp.isnan(before) & jnp.isnan(after))
    edge = jnp.ones_like(ordered[..., :1], bool)
    opens, closes = jnp.concatenate([edge, changes], last), jnp.concatenate([changes, edge], last)
    places = lax.broadcasted_iota(int, ordered.shape, last)
    begin = lax.cummax(jnp.where(opens, places, 0), last)
    end = lax.cummin(jnp.where(closes, places + 1, ordered.shape[last]), last, reverse=True)
    return opens, begin, end


def mode(a: ArrayLike, axis: int | None = 0, nan_policy: str = "propagate", keepdims: bool = False) -> ModeResult:
    """The smallest of the most frequent values along `axis`, and how often it occurs."""
    a = jnp.atleast_1d(as_array("mode", a))
    _check_policy("mode", nan_policy)
    rows = jnp.sort(_axis_last(a, axis))
    if rows.size:
        _, begin, end = _runs(rows)
        best = jnp.argmax(end - begin, -1, keepdims=True)
        found = [jnp.take_along_axis(x, best, -1)[..., 0] for x in (rows, end - begin)]
    else:
        found = [jnp.full(rows.shape[:-1], fill, float) for fill in (math.nan, 0)]
    if keepdims:
        found = [jnp.expand_dims(x, tuple(range(a.ndim)) if axis is None else axis) for x in found]
    return ModeResult(*found)


def rankdata(a: ArrayLike, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate") -> Array:
    """Ranks from 1, as floats. Ties get their "average", "min" or "max" rank, a "dense" one, or "ordinal" ones."""
    a = as_array("rankdata", a)
    _check_policy("rankdata", nan_policy)
    if method not in ("average", "min", "max", "dense", "ordinal"):
        raise ValueError(with_user_line(f"unknown method {method!r}; use average, min, max, dense or ordinal."))
    rows = _axis_last(a, axis)
    places = lax.broadcasted_iota(int, rows.shape, rows.ndim - 1)
    ordered, order = lax.sort_key_val(rows, places)
    opens, begin, end = _runs(ordered)
    if method == "average":
        ranks = (begin.astype(float) + 1 + end) / 2
    elif method == "dense":
        ranks = jnp.cumsum(opens, -1)
    else:
        ranks = {"min": begin + 1, "max": end, "ordinal": places + 1}[method]
    ranks = lax.sort_key_val(order, ranks.astype(float))[1]
    return jnp.moveaxis(jnp.where(jnp.any(jnp.isnan(rows), -1, keepdims=True), math.nan, ranks), -1, axis or 0)


def sem(
    a: ArrayLike, axis: int | None = 0, ddof: int = 1, nan_policy: str = "propagate", *, keepdims: bool = False
) -> Array:
    """The standard error of the mean along `axis`. With `nan_policy="omit"`, NaN is left out."""
    a = to_inexact_array("sem", a)
    if nan_policy not in ("propagate", "omit"):
        raise ValueError(with_user_line(f"nan_policy must be 'propagate' or 'omit', got {nan_policy!r}."))
    counted = ~jnp.isnan(a) if nan_policy == "omit" else jnp.ones(a.shape, bool)
    spread = jnp.std(a, axis, ddof=ddof, keepdims=keepdims, where=counted)
    return spread / jnp.sqrt(jnp.sum(counted, axis, keepdims=keepdims)).astype(spread.dtype)
