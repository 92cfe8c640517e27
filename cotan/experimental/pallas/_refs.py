"""Making Refs inside a kernel, and reading and writing them under a mask."""

import functools
from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import ShapedArray
from cotan._core.source import with_user_line
from cotan._core.tree import tree_map
from cotan.experimental.pallas._loops import unwritten
from cotan.numpy._dynamic_slices import Slice
from cotan.ref import RefView, freeze, new_ref


def array_type(x: Any) -> ShapedArray:
    """The plain type of anything that has a shape and a dtype."""
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise ValueError(
            with_user_line(
                f"Expected a shape and a dtype, as in ShapeDtypeStruct((8,), 'float32'), but got {x!r:.100}."
            )
        )
    return ShapedArray(tuple(x.shape), dtypes.checked(x.dtype))


def empty_ref_like(x: Any) -> Any:
    """A Ref with the shape and dtype of `x`, to be written before it is read."""
    return new_ref(unwritten(array_type(x)))


def run_scoped(f: Callable[..., Any], *types: Any, collective_axes: Any = (), **kw_types: Any) -> Any:
    """Call `f` with a new Ref in place of each type, and give its result."""
    if collective_axes:
        raise NotImplementedError(with_user_line("Programs cannot share a run_scoped Ref. Use `scratch_shapes`."))
    refs, named = tree_map(empty_ref_like, (types, kw_types))
    return f(*refs, **named)


def with_scoped(*types: Any, collective_axes: Any = (), **kw_types: Any) -> Callable[..., Any]:
    """A decorator: each call of the function also gets a new Ref for each type, after its own arguments."""

    def decorator(f: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(f)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(f, *args, **kwargs)
            return run_scoped(bound, *types, collective_axes=collective_axes, **kw_types)

        return scoped

    return decorator


def run_state(f: Callable[[Any], None]) -> Callable[[Any], Any]:
    """Turn a function that changes a pytree of Refs into one from their first values to their last."""

    def pure(values: Any) -> Any:
        refs = tree_map(new_ref, values)
        f(refs)
        return tree_map(freeze, refs)

    return pure


class _Choice:
    def __init__(self, index: Any, refs: tuple[Any, ...]) -> None:
        self.index, self.refs = index, refs

    shape = property(lambda self: self.refs[0].shape)
    dtype = property(lambda self: self.refs[0].dtype)

    def __getitem__(self, index: Any) -> Array:
        return lax.switch(self.index, [functools.partial(ref.get, index) for ref in self.refs])

    def __setitem__(self, index: Any, value: Any) -> None:
        lax.switch(self.index, [functools.partial(ref.set, value, index) for ref in self.refs])


def select_ref(idx: Any, *refs: Any) -> Any:
    """Something that is read and written by indexing as `refs[idx]` is, for an `idx` that may be traced."""
    return _Choice(idx, refs)


def _located(ref: Any, index: Any) -> tuple[Any, tuple[Any, ...]]:
    """A Ref and an index into it, given either those or the view `ref.at[index]`."""
    if index is None and type(ref) is RefView:
        ref, index = ref.parent, ref.index
    return ref, (...,) if index is None else index if isinstance(index, tuple) else (index,)


def _coordinates(shape: tuple[int, ...], index: tuple[Any, ...]) -> list[Array] | None:
    """Along each axis, the position of every element that `index` takes; or None if it is made of plain slices.

    A `Slice` that runs past the end keeps its place, where plain indexing would move all of it inside.
    """
    if not any(isinstance(part, Slice) or getattr(part, "ndim", 0) for part in index):
        return None
    extents, offsets, parts, axis = list(shape), [0] * len(shape), [], 0
    for part in index:
        if isinstance(part, Slice) and axis < len(shape):
            extents[axis], offsets[axis] = part.size * part.stride, part.start
            part = slice(None, None, part.stride)
        axis += len(shape) - sum(x is not None for x in index) + 1 if part is ... else part is not None
        parts.append(part)
    return [lax.broadcasted_iota(dtypes.int32, extents, n)[tuple(parts)] + offsets[n] for n in range(len(shape))]


def load(ref: Any, idx: Any = None, *, mask: Any = None, other: Any = None, **hints: Any) -> Array:
    """`ref[idx]`, with `other` (by default 0) where `mask` is false. What is masked may lie outside the Ref."""
    ref, index = _located(ref, idx)
    if mask is None:
        return ref[index]
    coordinates = _coordinates(ref.shape, index)
    values = ref[index] if coordinates is None else ref[...].at[tuple(coordinates)].get(mode="clip")
    return jnp.where(
        jnp.broadcast_to(mask, values.shape), values, jnp.asarray(0 if other is None else other, ref.dtype)
    )


def store(ref: Any, idx: Any, val: Any = None, *, mask: Any = None, **hints: Any) -> None:
    """`ref[idx] = val` where `mask` is true, or `store(view, val)`. What is masked may lie outside the Ref."""
    if val is None:
        idx, val = None, idx
    ref, index = _located(ref, idx)
    if mask is None:
        ref[index] = val
    elif (coordinates := _coordinates(ref.shape, index)) is None:
        ref[index] = jnp.where(mask, val, ref[index])
    else:
        wanted = jnp.broadcast_to(mask, coordinates[0].shape)
        ref[(jnp.where(wanted, coordinates[0], ref.shape[0]), *coordinates[1:])] = val  # one past the end is dropped
