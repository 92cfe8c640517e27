"""What `gather` and `scatter` share: how an array of indices names windows of an operand."""

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.source import with_user_line
from cotan._core.trace import eval_trace, state
from cotan._core.typing import Shape
from cotan.lax._builtin import Builtin

__all__ = ["GatherDimensionNumbers", "GatherScatterMode", "ScatterDimensionNumbers"]


class GatherDimensionNumbers(NamedTuple):
    """How `gather` reads. The indices' last axis holds the start of a window; their other axes list the windows."""

    offset_dims: tuple[int, ...]  # the result's axes that run within a window
    collapsed_slice_dims: tuple[int, ...]  # the operand's axes where a window has size 1, and gets no axis
    start_index_map: tuple[int, ...]  # the operand's axis for each entry of a start
    operand_batching_dims: tuple[int, ...] = ()  # each is indexed by the position along its partner, below
    start_indices_batching_dims: tuple[int, ...] = ()


class ScatterDimensionNumbers(NamedTuple):
    """How `scatter` writes: the fields of `GatherDimensionNumbers`, with the updates in place of the result."""

    update_window_dims: tuple[int, ...]
    inserted_window_dims: tuple[int, ...]
    scatter_dims_to_operand_dims: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    scatter_indices_batching_dims: tuple[int, ...] = ()


class GatherScatterMode(enum.Enum):
    """What happens to a window that does not lie wholly inside the operand.

    CLIP moves it inside. FILL_OR_DROP reads it as a fill value and does not write it. With PROMISE_IN_BOUNDS and
    ONE_HOT, a read is clipped and a write is dropped.
    """

    CLIP = enum.auto()
    FILL_OR_DROP = enum.auto()
    PROMISE_IN_BOUNDS = enum.auto()
    ONE_HOT = enum.auto()

    @staticmethod
    def from_any(s: "str | GatherScatterMode | None") -> "GatherScatterMode":
        """The mode that a string names. None means FILL_OR_DROP."""
        if isinstance(s, GatherScatterMode):
            return s
        if s not in _MODES:
            raise ValueError(with_user_line(f'Unknown gather mode "{s}". Use one of {list(_MODES)}.'))
        return _MODES[s]


CLIP, FILL_OR_DROP, PROMISE_IN_BOUNDS, ONE_HOT = GatherScatterMode
_MODES = {
    None: FILL_OR_DROP,
    "clip": CLIP,
    "fill": FILL_OR_DROP,
    "drop": FILL_OR_DROP,
    "promise_in_bounds": PROMISE_IN_BOUNDS,
    "one_hot": ONE_HOT,
}


class Indexing(Builtin):
    """A primitive that takes indices, which the option `cotan_check_bounds` has checked."""

    def bind(self, *args: Any, **params: Any) -> Any:
        if settings.cotan_check_bounds:
            from cotan.lax._out_of_bounds import check_direct_call  # it is built on these primitives

            check_direct_call(self, args, params)
        trace = state.trace  # `Primitive.bind` is written out, since passing the keywords on would double its cost
        return self.run(args, params) if trace is eval_trace else trace.process_primitive(self, args, params)


def canonical_numbers(numbers: Any, kind: Any) -> Any:
    """Dimension numbers as a `kind` that holds tuples, whatever sequences the caller used."""
    if type(numbers) is kind and set(map(type, numbers)) == {tuple}:
        return numbers
    return kind(*[tuple(map(int, axes)) for axes in numbers])


def window_axes(ndim: int, numbers: Any) -> list[int]:
    """The operand's axes that are also axes of a window."""
    return [axis for axis in range(ndim) if axis not in numbers[1] and axis not in numbers[3]]


def check_numbers(name: str, operand: ShapedArray, indices: ShapedArray, numbers: Any) -> None:
    """Refuse dimension numbers, of either kind, that do not fit the operand and the indices."""
    if indices.kind not in "iu":
        raise ValueError(f"The indices of {name} must have an integer type, got {indices.dtype}.")
    if indices.ndim == 0:
        raise TypeError(f"The indices of {name} need a last axis, to hold the start of a window.")
    window, collapsed, indexed, batching, partners = numbers
    fields = numbers._fields
    ranks = len(window) + indices.ndim - 1, operand.ndim, operand.ndim, operand.ndim, indices.ndim - 1
    for field, axes, rank in zip(fields, numbers, ranks):
        if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
            raise TypeError(f"{field} in {name} must be distinct axes in range({rank}); got {axes}.")
    for field, axes in zip(fields, (window, collapsed)):
        if list(axes) != sorted(axes):
            raise TypeError(f"{field} in {name} must be sorted; got {axes}.")
    if not set(batching).isdisjoint(collapsed + indexed):
        raise TypeError(f"{fields[3]} in {name} must be disjoint from {fields[1]} and {fields[2]}; got {numbers}.")
    if len(indexed) != indices.shape[-1]:
        raise TypeError(
            f"{fields[2]} in {name} has {len(indexed)} entries, so the last axis of the indices must too; "
            f"their shape is {indices.shape}."
        )
    if [operand.shape[axis] for axis in batching] != [indices.shape[axis] for axis in partners]:
        raise TypeError(
            f"The batching dimensions of {name} must have the same sizes in the operand and the indices; "
            f"got axes {batching} of {operand.shape} and axes {partners} of {indices.shape}."
        )
    if len(window) + len(collapsed) + len(batching) != operand.ndim:
        raise TypeError(
            f"{fields[0]}, {fields[1]} and {fields[3]} in {name} must together have one entry for each of the "
            f"operand's {operand.ndim} axes; got {numbers}."
        )


def interleave(listed: Shape, within: Shape, window: tuple[int, ...]) -> Shape:
    """The shape that has the sizes `within` at the axes `window`, and the sizes `listed` elsewhere."""
    shape = list(listed)
    for axis, size in zip(window, within):
        shape.insert(axis, size)
    return tuple(shape)


def with_window_axis(numbers: Any) -> Any:
    """The numbers for an operand with a new first axis, which every window spans."""
    window, collapsed, indexed, batching, partners = numbers
    return type(numbers)((0, *_after(window)), _after(collapsed), _after(indexed), _after(batching), partners)


def with_listing_axis(numbers: Any) -> Any:
    """The numbers for indices with a new first axis."""
    window, collapsed, indexed, batching, partners = numbers
    return type(numbers)(_after(window), collapsed, indexed, batching, _after(partners))


def with_batching_axis(numbers: Any) -> Any:
    """The numbers for an operand and indices that share a new first axis."""
    window, collapsed, indexed, batching, partners = map(_after, numbers)
    return type(numbers)(window, collapsed, indexed, (0, *batching), (0, *partners))


def _after(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def as_int64(indices: np.ndarray) -> np.ndarray:
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, np.uint64(2**63 - 1))
    return indices.astype(np.int64)


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, listed: Shape, numbers: Any, sizes: Shape) -> tuple[Any, ...]:
    window, _, indexed, batching, partners = numbers
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    ndim = len(listed) + len(window)
    listing = [axis for axis in range(ndim) if axis not in window]
    moving = [*zip(window_axes(len(shape), numbers), window), *zip(batching, [listing[axis] for axis in partners])]
    ramps = [
        (shape[axis] if axis in batching else sizes[axis], strides[axis], (-1,) + (1,) * (ndim - 1 - position))
        for axis, position in moving
    ]
    limits = np.array([shape[axis] - sizes[axis] for axis in indexed], np.int64)
    steps = np.array([strides[axis] for axis in indexed], np.int64)
    return limits, steps, interleave(listed, (1,) * len(window), window), ramps


def element_offsets(
    shape: Shape, indices: np.ndarray, numbers: Any, sizes: Shape
) -> tuple[np.ndarray, np.ndarray | None]:
    """Where each element of each clipped window lies in the flat operand, and which windows had to be clipped.

    The second is None if none had to be, and otherwise broadcasts against the first.
    """
    limits, steps, spread, ramps = _layout(shape, indices.shape[:-1], numbers, sizes)
    wanted = as_int64(indices)
    starts = np.minimum(np.maximum(wanted, 0), limits)
    moved = starts != wanted
    offsets = np.asarray(starts @ steps).reshape(spread)
    for size, stride, ramp_shape in ramps:
        offsets = offsets + np.arange(0, size * stride, stride).reshape(ramp_shape)
    return offsets, np.asarray(moved.any(-1)).reshape(spread) if np.count_nonzero(moved) else None
