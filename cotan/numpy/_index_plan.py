"""Reading a NumPy-style index: what it selects along each axis, and how the result is laid out."""

import functools
import operator
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes, errors
from cotan._core.array import Array, ArrayImpl, scalar, to_array
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.device_array import DeviceArray
from cotan._core.sizes import at_most, is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, concrete_numpy, concrete_value
from cotan._core.typing import Shape
from cotan.lax._checks import raise_if
from cotan.lax._convert import convert
from cotan.lax._typed import index_dtype
from cotan.numpy._conversion import asarray
from cotan.numpy._dynamic_slices import Slice
from cotan.numpy._spans import Span, run, span_of

_BASIC = (int, slice, type(None), type(Ellipsis), bool, Slice)
_STATIC = frozenset({int, type(None)})

_UNREAD = (Tracer, DeviceArray)  # indices whose values are not looked at


def _entry(x: Any) -> Any:
    """One entry of an index, as a `_BASIC` value, a NumPy array with at least one axis, or an integer tracer."""
    if type(x) in _BASIC or is_symbolic(x):
        return x
    if isinstance(x, (list, tuple, range)):
        x = asarray(x)
        x = x if x.size else np.zeros(x.shape, np.int32)
    elif hasattr(x, "__jax_array__"):
        x = x.__jax_array__()
    elif not hasattr(x, "dtype") and hasattr(x, "__index__"):
        return operator.index(x)
    if isinstance(x, Tracer) and x.aval.kind == "b":
        if concrete_value(x) is None:
            raise errors.NonConcreteBooleanIndexError(x.aval)
        x = concrete_value(x)
    is_far = type(x) is DeviceArray and x.ndim and x.aval.kind in "iu"  # reading it would wait for its device
    value: Any = x if isinstance(x, Tracer) or is_far else concrete_numpy(x)
    if dtypes.kind(x.dtype if isinstance(x, Array) else value.dtype) not in "biu":
        described = f"dtype {x.dtype}" if hasattr(x, "dtype") else repr(x)
        raise TypeError(with_user_line(f"Indexer must have integer or boolean type, got {described}."))
    return value if isinstance(value, Tracer) or value.ndim else value.item()


def _axes_used(entry: Any) -> int:
    if entry is None or entry is Ellipsis or type(entry) is bool:
        return 0
    return entry.ndim if type(entry) is np.ndarray and entry.dtype == bool else 1


def check_bounds(index: Any, axis: int, shape: Shape, wrap: bool) -> None:
    """Raise IndexError, now or when the program runs, if a position is not on its axis."""
    size = shape[axis]
    lowest = -size if wrap else 0
    problem = with_user_line(f"is out of bounds for axis {axis} with size {size}, in an array of shape {shape}.")

    def error(values: Any) -> IndexError:
        values = np.asarray(values)
        if is_symbolic(size):
            return IndexError(f"one of the indices {values} {problem}")
        return IndexError(f"index {values[(values < lowest) | (values >= size)].flat[0]} {problem}")

    if isinstance(index, _UNREAD) or is_symbolic(index, size):
        position = positions(index, size, wrap)
        raise_if(((position < 0) | (position >= size)).any(), error, index)
    elif np.size(index) and (np.min(index) < lowest or np.max(index) >= size):
        raise error(index)


def positions(index: Any, size: int, wrap: bool) -> Array:
    """Indices as signed integers that count from the start. Those that are out of bounds stay so, on the same side."""
    dtype = index_dtype(size)
    if is_symbolic(index):
        index = to_array(index)
    elif not isinstance(index, _UNREAD) and is_symbolic(size):
        known: Any = concrete_numpy(index)
        wrap = wrap and bool((known < 0).any())
        index = to_array(np.clip(known.astype(np.float64), -(2**31), 2**31 - 1).astype(np.int32))
    if not isinstance(index, _UNREAD) and not is_symbolic(size):
        values: Any = concrete_numpy(index)
        values = (np.minimum(values, size) if values.dtype == np.uint64 else values).astype(np.int64)
        values = np.minimum(np.maximum(np.where(values < 0, values + size, values) if wrap else values, -1), size)
        return ArrayImpl(ShapedArray(values.shape, dtype), np.asarray(values, dtype, order="C"))
    given = index.aval
    if given.dtype.itemsize >= dtype.itemsize:
        dtype = np.dtype(f"int{8 * given.dtype.itemsize}")
        if given.kind == "u":
            index = lax.min(index, scalar(size, ShapedArray((), given.dtype)))
    index = index if given.dtype == dtype else convert(index, dtype)
    if not wrap or given.kind == "u":
        return index
    element = ShapedArray((), dtype, True)
    return lax.select(lax.lt(index, scalar(0, element)), lax.add(index, scalar(size, element)), index)


class Selection:
    """What an index picks from an array of a given shape.

    - `ranges[axis]`: the static positions along each axis; all of them for an axis that is in `arrays`.
    - `arrays[axis]`: positions given by an array or a traced scalar. Together they broadcast to the shape `block`.
    - `offsets[axis]`: for a `Slice`, the scalar position from which that axis's range counts.
    - `kept`: the axes that are sliced, and so appear in the result. The block's axes follow the first `block_at`.
    - `core`: the shape that those make. `new_axes` are the result's other axes, which None adds.
    """

    __slots__ = ("source", "ranges", "arrays", "offsets", "block", "block_at", "kept", "core", "new_axes", "shape")

    def __init__(self, source: Shape, index: Any, clip: bool, wrap: bool, check: bool) -> None:
        self.source = source
        self.ranges: list[Span] = []
        self.arrays: dict[int, Array] = {}
        self.offsets: dict[int, Array] = {}
        self.kept: list[int] = []
        entries = self._entries(index)
        layout: list[int | None] = []  # the result's axes outside the block: a size, or None for a new axis
        picked: list[int] = []  # the entries that are not slices
        shapes: list[Shape] = []
        start = 0
        for number, entry in enumerate(entries):
            axis = len(self.ranges)
            if entry is None:
                layout.append(None)
            elif type(entry) is slice:
                layout.append(self._keep(span_of(entry, source[axis])))
            elif type(entry) is Slice:
                layout.append(self._keep(self._window(entry, clip, wrap, check)))
            elif entry is Ellipsis:
                skipped = len(source) - sum(map(_axes_used, entries))
                layout += [self._keep(run(0, size)) for size in source[axis : axis + skipped]]
            else:
                start = start if picked else len(layout)
                picked.append(number)
                if type(entry) is bool:
                    shapes.append((int(entry),))
                for part in self._integer_parts(entry):
                    if check:
                        check_bounds(part, len(self.ranges), source, wrap)
                    shapes += self._pick(part, wrap)
        # NumPy's rule: the block stands where its entries do if they are neighbours, and otherwise comes first.
        self._lay_out(layout, shapes, start if picked and picked[-1] - picked[0] < len(picked) else 0)

    def _entries(self, index: Any) -> list[Any]:
        if isinstance(index, (list, range)):
            raise TypeError(
                with_user_line(
                    "Using a non-tuple sequence for multidimensional indexing is not allowed. Write "
                    "`x[jnp.array(seq)]` to pick along one axis, or `x[tuple(seq)]` to index several."
                )
            )
        entries = list(map(_entry, index)) if isinstance(index, tuple) else [_entry(index)]
        ellipses, used = sum([entry is Ellipsis for entry in entries]), sum(map(_axes_used, entries))
        if ellipses > 1:
            raise IndexError(with_user_line("an index can only have a single ellipsis ('...')"))
        if used > len(self.source):
            message = f"Too many indices: array is {len(self.source)}-dimensional, but {used} were indexed"
            raise IndexError(with_user_line(message))
        return entries if ellipses or used == len(self.source) else [*entries, Ellipsis]

    def _keep(self, span: Span) -> int:
        self.kept.append(len(self.ranges))
        self.ranges.append(span)
        return span.length

    def _window(self, window: Slice, clip: bool, wrap: bool, check: bool) -> Span:
        axis, start = len(self.ranges), _entry(window.start)
        size, span = self.source[axis], run(0, window.size, window.stride)
        if not (type(start) is int or is_symbolic(start) or (isinstance(start, Tracer) and not start.shape)):
            raise TypeError(with_user_line(f"The start of a Slice must be an integer scalar, got {window}."))
        if span.limit > size:
            raise IndexError(with_user_line(f"{window} is longer than axis {axis} of shape {self.source}."))
        offset = positions(np.int64(start) if type(start) is int else start, size, wrap)
        if span.length and check:
            check_bounds(start, axis, self.source, wrap)
            check_bounds(offset + span.limit - 1, axis, self.source, False)
        if span.length and window.stride > 1:
            # Scatter takes strided elements one at a time, so the fate of the whole window is settled here.
            inside = offset.clip(0, size - span.limit)
            offset = inside if clip else lax.select(inside == offset, offset, lax.full_like(offset, size))
        self.offsets[axis] = offset
        return span

    def _integer_parts(self, entry: Any) -> Any:
        """The integer indices that an entry stands for, one for each axis that it uses."""
        if type(entry) is bool:
            return ()
        if type(entry) is not np.ndarray or entry.dtype != bool:
            return (entry,)
        axis = len(self.ranges)
        if (expected := self.source[axis : axis + entry.ndim]) != entry.shape:
            message = f"boolean index did not match shape of indexed array: got {entry.shape}, expected {expected}"
            raise IndexError(with_user_line(message))
        return entry.nonzero()

    def _pick(self, index: Any, wrap: bool) -> list[Shape]:
        """Take the next axis by an integer index. Gives the shape that this adds to the block, if any."""
        axis = len(self.ranges)
        size = self.source[axis]
        if is_symbolic(index, size) and (type(index) is int or is_symbolic(index)):
            start = index + size if wrap and at_most(index, -1) else index
            if at_most(0, start) and at_most(start + 1, size):
                self.ranges.append(run(start, 1))
                return []
            self.arrays[axis] = positions(index, size, wrap)
        elif type(index) is int:
            if not size:
                raise IndexError(with_user_line(f"index {index} is out of bounds for axis {axis} with size 0"))
            index += size if wrap and index < 0 else 0
            if 0 <= index < size:
                self.ranges.append(run(index, 1))
                return []
            # A stray index stays in the program, where `checkify` can find it.
            limits = np.iinfo(index_dtype(size))
            self.arrays[axis] = scalar(max(limits.min, min(index, limits.max)), ShapedArray((), index_dtype(size)))
        else:
            self.arrays[axis] = positions(index, size, wrap)
        self.ranges.append(run(0, size))
        return [self.arrays[axis].shape]

    def _lay_out(self, layout: list[int | None], shapes: list[Shape], start: int) -> None:
        try:
            self.block = lax.broadcast_shapes(*shapes) if any(shapes) else ()
        except ValueError:
            message = f"Incompatible shapes for broadcasting: the index arrays have shapes {shapes}"
            raise ValueError(with_user_line(message)) from None
        self.block_at = start - layout[:start].count(None)
        layout[start:start] = self.block
        self.core = tuple([size for size in layout if size is not None])
        self.new_axes = [axis for axis, size in enumerate(layout) if size is None]
        self.shape = tuple([1 if size is None else size for size in layout])

    @property
    def is_static(self) -> bool:
        return not self.arrays and not self.offsets

    def core_axis(self, axis: int) -> int:
        """Where a kept axis lies in `core`."""
        position = self.kept.index(axis)
        return position if position < self.block_at else position + len(self.block)

    def reversed_axes(self) -> list[int]:
        """The axes of `core` that run backwards through the array."""
        return [self.core_axis(axis) for axis in self.kept if self.ranges[axis].backwards]

    def box(self) -> tuple[list[int], list[int], list[int]]:
        """The starts, limits and strides of the smallest forward slice that holds the selection, which is not empty."""
        spans = self.ranges
        return [span.start for span in spans], [span.limit for span in spans], [span.stride for span in spans]


@functools.lru_cache(maxsize=1024)
def _static_selection(source: Shape, entries: tuple[Any, ...], clip: bool, wrap: bool) -> Selection:
    index = tuple([slice(*entry) if type(entry) is tuple else entry for entry in entries])
    return Selection(source, index, clip, wrap, False)


def selection_of(source: Shape, index: Any, *, clip: bool, wrap: bool, check: bool) -> Selection:
    """What `index` selects, remembered if it is made of plain numbers. `check` lets `cotan_check_bounds` apply."""
    if check and settings.cotan_check_bounds:
        return Selection(source, index, clip, wrap, True)
    if is_symbolic(*source):  # With a symbolic size, even a plain position may be traced.
        return Selection(source, index, clip, wrap, False)
    entries = []
    for entry in index if type(index) is tuple else (index,):
        if type(entry) is slice and _STATIC.issuperset(map(type, bounds := (entry.start, entry.stop, entry.step))):
            entries.append(bounds)  # Slices are hashable only from Python 3.12.
        elif type(entry) in _STATIC or entry is Ellipsis:
            entries.append(entry)
        else:
            return Selection(source, index, clip, wrap, False)
    return _static_selection(source, tuple(entries), clip, wrap)
