"""Joining arrays, splitting them, and repeating their elements."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import canonicalize_axis
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import is_symbolic, min_dim
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.lax._creation import as_shape
from cotan.lax._shapes import inserted, replaced, without
from cotan.numpy._axes import atleast_1d, atleast_2d, atleast_3d, moveaxis, ravel, transpose
from cotan.numpy._conversion import array, astype
from cotan.numpy._creation import static_int
from cotan.numpy._promotion import as_array, as_arrays, promote_dtypes, reject_out
from cotan.numpy._ranges import slice_values
from cotan.numpy._spans import span_of

__all__ = [
    "append",
    "array_split",
    "block",
    "c_",
    "column_stack",
    "concat",
    "concatenate",
    "dsplit",
    "dstack",
    "hsplit",
    "hstack",
    "r_",
    "repeat",
    "split",
    "stack",
    "tile",
    "unstack",
    "vsplit",
    "vstack",
]


def _in_one_dtype(name: str, arrays: Sequence[ArrayLike], dtype: DTypeLike) -> list[Array]:
    if not len(arrays):
        raise ValueError(with_user_line(f"Need at least one array to {name}."))
    if dtype is None:
        return promote_dtypes(*arrays, name=name)
    return [astype(x, dtype) for x in as_arrays(name, *arrays)]


def _is_one_array(arrays: Any) -> bool:
    """Whether the parts to join are the rows of one array, which need not be taken apart."""
    return isinstance(arrays, (Array, np.ndarray)) and arrays.ndim > 0 and arrays.shape[0] != 0


def concatenate(arrays: Any, axis: int | None = 0, dtype: DTypeLike = None) -> Array:
    """Join arrays end to end along an axis that they have. With `axis=None` they are flattened first."""
    if _is_one_array(arrays) and (axis is None or arrays.ndim > 1):
        (x,) = _in_one_dtype("concatenate", [arrays], dtype)
        if axis is None:
            return ravel(x)
        axis = canonicalize_axis(axis, x.ndim - 1)
        return lax.collapse(moveaxis(x, 0, axis), axis, axis + 2)
    parts = _in_one_dtype("concatenate", arrays, dtype)
    if axis is None:
        return lax.concatenate([ravel(x) for x in parts], 0)
    if not parts[0].aval.ndim:
        raise ValueError(with_user_line("Zero-dimensional arrays cannot be concatenated. Use stack."))
    return lax.concatenate(parts, canonicalize_axis(axis, parts[0].aval.ndim))


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Array:
    """The array API's name for `concatenate`."""
    return concatenate(arrays, axis)


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` followed by `values`. Without an axis both are flattened first."""
    return concatenate(as_arrays("append", arr, values), axis)


def stack(arrays: Any, axis: int = 0, out: None = None, dtype: DTypeLike = None) -> Array:
    """Join arrays of one shape along a new axis."""
    reject_out("stack", out)
    if _is_one_array(arrays):
        return moveaxis(_in_one_dtype("stack", [arrays], dtype)[0], 0, axis)
    return lax.stack(_in_one_dtype("stack", arrays, dtype), axis)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    return lax.unstack(as_array("unstack", x), axis)


def _raised(name: str, parts: Any, at_least: Callable[[Array], Array]) -> Any:
    """Each part with its missing axes added."""
    if _is_one_array(parts):
        x = to_array(parts)
        return lax.reshape(x, (x.shape[0], *at_least(lax.index_in_dim(x, 0, keepdims=False)).shape))
    return [at_least(x) for x in as_arrays(name, *parts)]


def vstack(tup: Any, dtype: DTypeLike = None) -> Array:
    """Join arrays along axis 0, counting a vector as one row."""
    return concatenate(_raised("vstack", tup, atleast_2d), 0, dtype)


def hstack(tup: Any, dtype: DTypeLike = None) -> Array:
    """Join arrays along axis 1, or vectors end to end."""
    parts = _raised("hstack", tup, atleast_1d)
    return concatenate(parts, int((_is_one_array(parts) or len(parts) > 0) and parts[0].ndim > 1), dtype)


def dstack(tup: Any, dtype: DTypeLike = None) -> Array:
    """Join arrays along axis 2, after `atleast_3d`."""
    return concatenate(_raised("dstack", tup, atleast_3d), 2, dtype)


def column_stack(tup: Any) -> Array:
    """Join arrays along axis 1, counting a vector as one column."""
    return concatenate(_raised("column_stack", tup, lambda x: lax.reshape(x, (x.size, 1)) if x.ndim < 2 else x), 1)


def _block(nested: Any) -> tuple[Array, int]:
    """The joined array, and how deeply its lists were nested."""
    if isinstance(nested, tuple):
        raise ValueError(with_user_line(f"block takes nested lists, not tuples; got {nested}."))
    if not isinstance(nested, list):
        return as_array("block", nested), 0
    if not nested:
        raise ValueError(with_user_line("block does not allow empty lists."))
    parts, depths = zip(*map(_block, nested))
    if len(set(depths)) > 1:
        raise ValueError(with_user_line(f"The lists given to block must be nested equally deeply, got {depths}."))
    depth = depths[0] + 1
    rank = max(depth, *[x.ndim for x in parts])
    return concatenate([lax.broadcast_to_rank(x, rank) for x in parts], -depth), depth


def block(arrays: Any) -> Array:
    """Assemble nested lists of arrays. The innermost lists join along the last axis, the next along the one before."""
    return _block(arrays)[0]


def _split(name: str, ary: ArrayLike, where: Any, axis: int, uneven: bool = False) -> list[Array]:
    x = as_array(name, ary)
    axis = canonicalize_axis(axis, x.ndim)
    length, what = x.shape[axis], f"'indices_or_sections' argument of jnp.{name}"
    if isinstance(where, (tuple, list)) or np.ndim(where):
        edges = [0, *[static_int(edge, what) for edge in where], length]
        spans = [span_of(slice(start, stop), length) for start, stop in itertools.pairwise(edges)]
        if sum(span.length for span in spans) != length:  # Edges that go backwards make parts that overlap.
            return [lax.slice_in_dim(x, span.start, span.limit, 1, axis) for span in spans]
        return list(lax.split(x, [span.length for span in spans], axis))
    count = concrete_or_error(int, where, f"It arose in the {what}.")
    if count <= 0:
        raise ValueError(with_user_line(f"The number of sections must be positive, got {count}."))
    each, rest = divmod(length, count)
    if rest and not uneven:
        message = f"array split does not result in an equal division: {length} into {count}. Use array_split."
        raise ValueError(with_user_line(message))
    starts = [part * each + min_dim(part, length - count * each) for part in range(count)]
    return list(lax.split(x, [stop - start for start, stop in itertools.pairwise([*starts, length])], axis))


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Cut an array along `axis`, into a number of equal parts or at the given positions."""
    return _split("split", ary, indices_or_sections, axis)


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Like `split`, but if the parts cannot be equal the first ones are one longer."""
    return _split("array_split", ary, indices_or_sections, axis, uneven=True)


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 0."""
    return _split("vsplit", ary, indices_or_sections, 0)


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 1, or along a vector's only axis."""
    x = as_array("hsplit", ary)
    return _split("hsplit", x, indices_or_sections, int(x.ndim != 1))


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along axis 2."""
    return _split("dsplit", ary, indices_or_sections, 2)


def tile(A: ArrayLike, reps: Any) -> Array:
    """Lay copies of `A` side by side, `reps[i]` of them along axis `i`. Trailing axes line up."""
    x, counts = as_array("tile", A), as_shape(reps)
    x = lax.broadcast_to_rank(x, len(counts))
    return lax.tile(x, (1,) * (x.ndim - len(counts)) + counts)


def repeat(
    a: ArrayLike,
    repeats: Any,
    axis: int | None = None,
    *,
    total_repeat_length: int | None = None,
    out_sharding: Any = None,
) -> Array:
    """Repeat each element along `axis`. Traced `repeats` need `total_repeat_length`, the length to give."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, repeat, a, repeats, axis, total_repeat_length=total_repeat_length)
    x = as_array("repeat", a)
    x, axis = (ravel(x), 0) if axis is None else (x, canonicalize_axis(static_int(axis, "axis of jnp.repeat"), x.ndim))
    length, counts = x.shape[axis], as_array("repeat", repeats)
    if counts.shape not in ((), (1,), (length,)) or counts.aval.kind not in "biu":
        message = f"repeats must be one integer, or one for each of the {length} elements; got {counts.aval}."
        raise ValueError(with_user_line(message))
    if total_repeat_length is None:
        advice = "To repeat by a traced amount, give jnp.repeat a static total_repeat_length."
        known = (
            np.array(repeats) if is_symbolic(repeats) else np.asarray(concrete_or_error(None, counts, advice), np.int64)
        )
        if known.size == 1:
            copies = inserted(x.shape, axis + 1, known.item())
            return lax.collapse(
                lax.broadcast_in_dim(x, copies, without(range(len(copies)), [axis + 1])), axis, axis + 2
            )
        if (known < 0).any():
            raise ValueError(with_user_line(f"repeats must not be negative, got {known}."))
        sources = to_array(np.repeat(np.arange(length), known))
    else:
        total = static_int(total_repeat_length, "'total_repeat_length' argument of jnp.repeat")
        if not length:
            return lax.full_like(x, 0, shape=replaced(x.shape, axis, total))
        # Mark where each element's run ends; the number of marks up to a position is the element that it shows.
        ends = lax.cumsum(jnp.broadcast_to(astype(counts, int), (length,)))[:-1]
        sources = lax.cumsum(lax.full((total,), 0, ends.dtype).at[ends].add(1, mode="drop"))
    return jnp.take(x, sources, axis, mode="clip")


class _Joiner:
    """Index it with arrays, numbers and slices to join them: `r_` along the first axis, and `c_` as columns.

    A leading string "axis,ndmin,position" gives the axis, the least number of axes, and where a smaller array's own
    axes start. "r" and "c" make a vector into a row or a column.
    """

    def __init__(self, axis: int, ndmin: int, position: int) -> None:
        self._defaults = axis, ndmin, position

    def __getitem__(self, key: Any) -> Array:
        items = list(key) if isinstance(key, tuple) else [key]
        directive = items.pop(0) if items and isinstance(items[0], str) else ""
        try:
            options = [] if directive in ("", "r", "c") else [int(part) for part in directive.split(",")]
            axis, ndmin, position = *options, *self._defaults[len(options) :]
        except ValueError:
            raise ValueError(with_user_line(f"Could not understand the directive {directive!r}.")) from None
        parts = []
        for item in items:
            if isinstance(item, str):
                raise ValueError(with_user_line(f"The directive {item!r} must come first."))
            x = slice_values(item) if isinstance(item, slice) else array(item, copy=False)
            if (missing := ndmin - x.ndim) > 0:
                before = position + (missing + 1) * (position < 0)
                x = lax.reshape(x, (1,) * before + x.shape + (1,) * (missing - before))
            parts.append(x)
        joined = concatenate(parts, axis) if parts else lax.iota(dtypes.default_float(), 0)
        if directive in ("r", "c") and joined.ndim == 1:
            return joined[None] if directive == "r" else transpose(joined[None])
        return joined


r_, c_ = _Joiner(0, 1, -1), _Joiner(-1, 2, 0)
