"""`pad`, in all of NumPy's modes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import as_size, is_symbolic, max_dim, min_dim
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, concrete_or_error
from cotan._core.tree import tree_leaves, tree_map
from cotan._core.typing import ArrayLike
from cotan.lax._convert import convert
from cotan.lax._shapes import broadcast_to, replaced
from cotan.numpy._conversion import asarray
from cotan.numpy._promotion import as_array

__all__ = ["pad"]


def _per_side(values: Any, ndim: int, name: str) -> list[tuple[Any, Any]]:
    """A (before, after) pair for each axis, from a number, one pair, or a pair for each axis."""
    traced = any(isinstance(leaf, Tracer) for leaf in tree_leaves(values))
    table = asarray(values) if traced else np.asarray(values)
    if table.shape not in ((), (1,), (2,), (1, 1), (1, 2), (ndim, 1), (ndim, 2)):
        message = f"{name} must be a number, a pair, or a pair for each of {ndim} axes; got shape {table.shape}."
        raise ValueError(with_user_line(message))
    if not table.ndim:
        return [(table, table)] * ndim
    table = (jnp if traced else np).broadcast_to(table, (ndim, 2))
    return [(before, after) for before, after in table]


def _static_counts(values: Any, ndim: int, name: str) -> list[tuple[int, int]]:
    advice = f"It arose in the '{name}' argument of jnp.pad."
    counts = np.asarray(tree_map(lambda leaf: concrete_or_error(None, leaf, advice), values))
    if counts.size and counts.dtype.kind not in "iu" and not is_symbolic(*counts.flat):
        raise TypeError(with_user_line(f"`{name}` must be of integral type, got {values}."))
    if (counts < 0).any():
        raise ValueError(with_user_line(f"`{name}` must not be negative, got {values}. To crop, use a slice."))
    return [(as_size(before), as_size(after)) for before, after in _per_side(np.atleast_1d(counts), ndim, name)]


def _end(x: Array, axis: int, after: bool, count: int, skip: int = 0) -> Array:
    """The `count` elements at one end of an axis, once the outermost `skip` are passed over."""
    start = x.shape[axis] - count - skip if after else skip
    return lax.slice_in_dim(x, start, start + count, 1, axis)


def _repeated(x: Array, axis: int, count: int) -> Array:
    return broadcast_to(x, replaced(x.shape, axis, count))


# Each of these makes the padding for one side of one axis: (x, axis, after, count, the mode's option).


def _constant(x: Array, axis: int, after: bool, count: int, value: Any) -> Array:
    return broadcast_to(convert(value, x.dtype, x.weak_type), replaced(x.shape, axis, count))


def _edge(x: Array, axis: int, after: bool, count: int, option: Any = None) -> Array:
    return _repeated(_end(x, axis, after, 1), axis, count)


def _beyond(x: Array, axis: int, after: bool, count: int) -> Array:
    """The positions that the padding would have, if the axis went on."""
    return jnp.arange(count) + (x.shape[axis] if after else -count)


def _wrap(x: Array, axis: int, after: bool, count: int, option: None) -> Array:
    if is_symbolic(count, x.shape[axis]):
        return jnp.take(x, _beyond(x, axis, after, count), axis, mode="wrap")
    copies = lax.tile(x, replaced((1,) * x.ndim, axis, -(-count // x.shape[axis])))
    return _end(copies, axis, not after, count)


def _mirror(skip: int, x: Array, axis: int, after: bool, count: int, reflect_type: str) -> Array:
    if reflect_type not in ("even", "odd"):
        raise ValueError(with_user_line(f"reflect_type must be 'even' or 'odd', got {reflect_type!r}."))
    if x.shape[axis] == 1:
        return _edge(x, axis, after, count)
    if is_symbolic(count, x.shape[axis]) and reflect_type == "even":
        period = max_dim(2 * (x.shape[axis] - skip), 1)
        phase = _beyond(x, axis, after, count) % period
        return jnp.take(x, jnp.minimum(phase, period - 1 + skip - phase), axis, mode="clip")
    # Padding that is longer than the array is a mirror image of what has been made so far.
    images: list[Array] = []
    while count:
        if images:
            x = lax.concatenate([x, images[-1]] if after else [images[-1], x], axis)
        length = min(count, x.shape[axis] - skip)
        image = lax.rev(_end(x, axis, after, length, skip), (axis,))
        images.append(image if reflect_type == "even" else 2 * _end(x, axis, after, 1) - image)
        count -= length
    return lax.concatenate(images if after else images[::-1], axis)


def _ramp(x: Array, axis: int, after: bool, count: int, end_value: Any) -> Array:
    edge = lax.squeeze(_end(x, axis, after, 1), (axis,))
    ramp = convert(jnp.linspace(end_value, edge, count, False, dtype=x.dtype, axis=axis), x.dtype, x.weak_type)
    return lax.rev(ramp, (axis,)) if after else ramp


def _statistic(name: str, x: Array, axis: int, after: bool, count: int, length: int | None) -> Array:
    if length == 0:
        raise ValueError(with_user_line("stat_length of 0 yields no value for padding"))
    sample = x if length is None else _end(x, axis, after, min_dim(length, x.shape[axis]))
    value = getattr(jnp, name)(sample, axis=axis, keepdims=True)
    value = jnp.round(value) if x.aval.kind in "iu" else value
    return _repeated(convert(value, x.dtype, x.weak_type), axis, count)


# For each mode: what makes its padding, and the name and default of its option.
_MODES: dict[str, tuple[Callable[..., Array], str | None, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, None, 0),
    "edge": (_edge, None, None),
    "wrap": (_wrap, None, None),
    "reflect": (functools.partial(_mirror, 1), "reflect_type", "even"),
    "symmetric": (functools.partial(_mirror, 0), "reflect_type", "even"),
    "linear_ramp": (_ramp, "end_values", 0),
    "maximum": (functools.partial(_statistic, "max"), "stat_length", None),
    "minimum": (functools.partial(_statistic, "min"), "stat_length", None),
    "mean": (functools.partial(_statistic, "mean"), "stat_length", None),
    "median": (functools.partial(_statistic, "median"), "stat_length", None),
}


def pad(array: ArrayLike, pad_width: Any, mode: str | Callable[..., Any] = "constant", **kwargs: Any) -> Array:
    """Extend each axis by `pad_width`: one number, a (before, after) pair, a pair for each axis, or a dict by axis.

    `mode` is "constant" (with `constant_values`), "edge", "wrap", "reflect" or "symmetric" (`reflect_type`),
    "linear_ramp" (`end_values`), "maximum", "minimum", "mean" or "median" (`stat_length`), or "empty". It may also be
    a function `(line, widths, axis, kwargs)` that returns a line with its zero padding filled in.
    """
    x = as_array("pad", array)
    if isinstance(pad_width, dict):
        by_axis = {canonicalize_axis(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [_static_counts(by_axis.get(axis, 0), 1, "pad_width")[0] for axis in range(x.ndim)]
    if not x.ndim:
        return x
    widths = _static_counts(pad_width, x.ndim, "pad_width")
    if callable(mode):
        x = pad(x, widths)
        for axis, pair in enumerate(widths):
            x = jnp.apply_along_axis(mode, axis, x, pair, axis, kwargs)
        return x
    if mode not in _MODES:
        raise NotImplementedError(with_user_line(f"Unknown padding mode {mode!r}. Use one of {list(_MODES)}."))
    make, keyword, default = _MODES[mode]
    if unknown := set(kwargs) - {keyword}:
        raise ValueError(with_user_line(f"unsupported keyword arguments for mode {mode!r}: {unknown}"))
    option = kwargs.get(keyword or "", default)
    if make is _constant and not isinstance(option, (tuple, list)) and not np.ndim(option):
        return lax.pad(x, convert(option, x.dtype, x.weak_type), [(*pair, 0) for pair in widths])
    if option is None or keyword == "reflect_type":
        options = [(option, option)] * x.ndim
    else:
        options = (_static_counts if keyword == "stat_length" else _per_side)(option, x.ndim, str(keyword))
    for axis, (counts, pair) in enumerate(zip(widths, options)):
        if any(counts) and not x.shape[axis] and make is not _constant:
            raise ValueError(with_user_line(f"Cannot apply {mode!r} padding to the empty axis {axis} of {x.shape}."))
        before, after = (
            [make(x, axis, bool(side), counts[side], pair[side])] if counts[side] else [] for side in (0, 1)
        )
        x = lax.concatenate([*before, x, *after], axis)
    return x
