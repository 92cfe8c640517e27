"""The positions that a slice picks along one axis, whose size may be symbolic."""

from typing import Any, NamedTuple

from cotan._core import errors
from cotan._core.sizes import as_size, is_symbolic, max_dim, min_dim
from cotan._core.source import with_user_line
from cotan.lax._shapes import dilated


class Span(NamedTuple):
    """The `length` positions from `start` up to `limit` by `stride`, which are read last first if `backwards`."""

    start: int
    limit: int
    length: int
    stride: int = 1
    backwards: bool = False


def run(start: int, length: int, stride: int = 1, backwards: bool = False) -> Span:
    """The span of `length` positions whose lowest is `start`."""
    if length in (0, 1):
        return Span(start, start + length, length)
    return Span(start, start + dilated(length, stride), length, stride, backwards)


def _clamped(bound: Any, size: Any, shift: int) -> Any:
    """One bound of a slice, as a number of elements from 0 to `size`. `shift` is 1 in a slice that runs backwards."""
    bound = as_size(bound)
    return max_dim(bound + size + shift, 0) if bound < 0 else min_dim(bound + shift, size)


def _symbolic_span(entry: slice, size: Any) -> Span:
    step = 1 if entry.step is None else as_size(entry.step)
    if step == 0:
        raise ValueError(with_user_line("slice step cannot be zero"))
    backwards = step < 0
    low, high, stride = (entry.stop, entry.start, -step) if backwards else (entry.start, entry.stop, step)
    start = 0 if low is None else _clamped(low, size, backwards)
    limit = size if high is None else _clamped(high, size, backwards)
    start = min_dim(start, limit)
    length = (limit - start + stride - 1) // stride
    return Span(limit - dilated(length, stride) if backwards else start, limit, length, stride, backwards)


def span_of(entry: slice, size: int) -> Span:
    """What `entry` picks along an axis of this size."""
    try:
        if is_symbolic(size, entry.start, entry.stop, entry.step):
            return _symbolic_span(entry, size)
        picked = range(*entry.indices(size))
    except errors.TracerIntegerConversionError:
        raise IndexError(
            with_user_line(
                f"Slice entries must be static integers, since they fix the result's shape. Got {entry}. "
                "For a slice of fixed size at a traced position, use lax.dynamic_slice or lax.dynamic_update_slice."
            )
        ) from None
    lowest = picked[-1] if picked and picked.step < 0 else picked.start
    return run(lowest, len(picked), abs(picked.step), picked.step < 0)
