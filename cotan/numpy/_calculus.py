"""Differences, slopes, integrals and interpolation of sampled functions."""

import math
import operator
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax._traced_once import traced_once
from cotan.numpy._arithmetic import require_real
from cotan.numpy._promotion import as_array, as_arrays, convert, promote_dtypes_inexact, to_inexact_array
from cotan.numpy._reductions import Axis, reduced_axes
from cotan.numpy._spans import span_of

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


def _part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    span = span_of(slice(start, stop), x.shape[axis])
    return lax.slice_in_dim(x, span.start, span.limit, axis=axis)


def diff(a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None) -> Array:
    """Each element less the one before it, `n` times over, after adding `prepend` and `append` at the ends."""
    a = as_array("diff", a)
    n = concrete_or_error(operator.index, n, "The 'n' argument of diff must be known.")
    if n == 0:
        return a
    if n < 0 or a.ndim == 0:
        raise ValueError(with_user_line(f"diff needs n >= 0 and at least one axis; got n={n} and shape {a.shape}."))
    axis = canonicalize_axis(concrete_or_error(operator.index, axis, "The axis of diff must be known."), a.ndim)
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        pieces = as_arrays("diff", *[x for x in (prepend, a, append) if x is not None])
        a = jnp.concatenate([x if x.ndim else jnp.broadcast_to(x, edge) for x in pieces], axis)
    for _ in range(n if is_symbolic(a.shape[axis]) else min(n, a.shape[axis])):
        a = (lax.ne if a.aval.kind == "b" else lax.sub)(_part(a, axis, 1, None), _part(a, axis, None, -1))
    return a


def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Array:
    """The differences of the flattened array, with `to_begin` before them and `to_end` after."""
    flat = as_array("ediff1d", ary).ravel()
    steps = lax.sub(flat[1:], flat[:-1])
    if to_begin is None and to_end is None:
        return steps
    pieces = as_arrays("ediff1d", *[x for x in (to_begin, steps, to_end) if x is not None])
    return jnp.concatenate([x.ravel().astype(flat.dtype) for x in pieces])


def _slope(f: Array, spacing: Array, axis: int, edge_order: int) -> Array:
    size = f.shape[axis]
    if size <= edge_order:
        raise ValueError(
            with_user_line(f"gradient needs more than {edge_order} element along axis {axis}; got {size}.")
        )
    if spacing.shape not in ((), (size,)):
        raise ValueError(with_user_line(f"The spacing of axis {axis} must be a scalar or {size} coordinates."))
    steps = spacing if spacing.ndim == 0 else diff(spacing).reshape([-1 if i == axis else 1 for i in range(f.ndim)])
    secants = diff(f, axis=axis) / steps
    first, last = _part(secants, axis, None, 1), _part(secants, axis, -1, None)
    if spacing.ndim == 0:
        inner = (_part(f, axis, 2, None) - _part(f, axis, None, -2)) / (2 * steps)
    else:
        # The slope of the parabola through three points leans toward the secant of the shorter step.
        before, after = _part(steps, axis, None, -1), _part(steps, axis, 1, None)
        inner = (after * _part(secants, axis, None, -1) + before * _part(secants, axis, 1, None)) / (before + after)
    if edge_order == 2:
        # A secant of a parabola is the mean of the slopes at its ends.
        first, last = 2 * first - _part(inner, axis, None, 1), 2 * last - _part(inner, axis, -1, None)
    return jnp.concatenate([first, inner, last], axis)


def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axis = None, edge_order: int | None = None) -> Any:
    """The slope of sampled values along each axis, by central differences.

    `varargs` is one spacing, or for each axis a spacing or the coordinates. Several axes give a list.
    """
    if edge_order not in (None, 1, 2):
        raise ValueError(with_user_line(f"edge_order must be 1 or 2, got {edge_order}."))
    f, *spacings = promote_dtypes_inexact(f, *(varargs or [1]), name="gradient")
    axes = reduced_axes("gradient", axis, f.ndim)
    if len(spacings) not in (1, len(axes)):
        raise TypeError(with_user_line(f"gradient got {len(spacings)} spacing arguments for {len(axes)} axes."))
    slopes = [_slope(f, spacings[i % len(spacings)], along, edge_order or 1) for i, along in enumerate(axes)]
    return slopes[0] if len(slopes) == 1 else slopes


def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The integral along `axis` by the trapezoid rule, over the points `x` or with the step `dx`."""
    if x is None:
        y, steps = to_inexact_array("trapezoid", y), as_array("trapezoid", dx)
    else:
        y, x = promote_dtypes_inexact(y, x, name="trapezoid")
        steps = diff(x) if x.ndim == 1 else jnp.moveaxis(diff(x, axis=axis), axis, -1)
    y = jnp.moveaxis(y, axis, -1)
    steps = steps.reshape((1,) * (y.ndim - steps.ndim) + steps.shape)
    return 0.5 * jnp.sum(steps * (y[..., 1:] + y[..., :-1]), -1)


def unwrap(p: ArrayLike, discont: ArrayLike = None, axis: int = -1, period: ArrayLike = 2 * math.pi) -> Array:
    """Add whole periods so that no step along `axis` exceeds half a period. Steps under `discont` are left alone."""
    p = as_array("unwrap", p)
    require_real("unwrap", p, ValueError)
    dtype = dtypes.result_type(p, period)
    p, period = convert(p, dtype), convert(period, dtype)
    steps = diff(p, axis=axis)
    axis = canonicalize_axis(axis, p.ndim)
    half = period // 2 if dtypes.is_integer(dtype) else period / 2
    wrapped = (steps + half) % period - half
    # A step of exactly half a period keeps its direction.
    wrapped = jnp.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    jumps = jnp.where(jnp.abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    return jnp.concatenate([_part(p, axis, None, 1), _part(p, axis, 1, None) + jnp.cumsum(jumps, axis)], axis)


@traced_once
def _along_segments(x: Array, xp: Array, fp: Array) -> Array:
    """Linear interpolation that continues the first and last segments."""
    after = jnp.clip(jnp.searchsorted(xp, x, side="right"), 1, xp.size - 1)
    before = jnp.maximum(after - 1, 0)
    x0, x1, f0, f1 = (values.at[index].get(mode="clip") for values in (xp, fp) for index in (before, after))
    flat = x0 == x1
    fraction = jnp.where(flat, 0, (x - x0) / jnp.where(flat, 1, x1 - x0))
    result = f0 + convert(fraction, fp.dtype) * (f1 - f0)
    # On a sample, or between equal ones, an infinite value must not turn into NaN.
    exact = jnp.where(x == x1, f1, f0)
    known = (x == x0) | (x == x1) | (f0 == f1)
    return jnp.where(known & (flat | jnp.isnan(result)) & (x == x), exact, result)


def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None, period: ArrayLike = None
) -> Array:
    """The values at `x` of the straight lines that join the points `(xp, fp)`, where `xp` increases.

    Outside them the result is `left` or `right`: the nearest value by default, or a number, or "extrapolate".
    """
    x, xp, fp = as_arrays("interp", x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(with_user_line(f"xp and fp must be 1-D, equal in size and not empty: {xp.shape}, {fp.shape}."))
    for edge in (left, right):
        if isinstance(edge, str) and edge != "extrapolate":
            raise ValueError(
                with_user_line(f"The only string that left and right take is 'extrapolate', not {edge!r}.")
            )
    (x, xp), fp = promote_dtypes_inexact(x, xp), to_inexact_array("interp", fp)
    require_real("interp", x, ValueError)
    fp = convert(fp, *dtypes.join((x.dtype, x.weak_type), (fp.dtype, fp.weak_type)))
    if period is not None:
        if (period := jnp.abs(period)).ndim:
            raise ValueError(with_user_line(f"period must be a scalar; got shape {period.shape}."))
        xp, fp = lax.sort_key_val(xp % period, fp)
        xp, fp = jnp.concatenate([xp[-1:] - period, xp, xp[:1] + period]), jnp.concatenate([fp[-1:], fp, fp[:1]])
        return _along_segments(x % period, xp, fp)
    result = _along_segments(x, xp, fp)
    if not isinstance(left, str):
        result = jnp.where(x < xp[0], fp[0] if left is None else left, result)
    if not isinstance(right, str):
        result = jnp.where(x > xp[-1], fp[-1] if right is None else right, result)
    return result
