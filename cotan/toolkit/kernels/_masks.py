"""Lazy masks: each computes any part of itself on demand, and can tell which blocks are hidden without doing so."""

import abc
import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core.source import with_user_line

SKIP, PARTIAL, FULL = 0, 1, 2


class Mask(abc.ABC):
    """Which keys (columns) each query (row) sees. Index it with integers and slices to get NumPy booleans."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def _at(self, *positions: np.ndarray) -> np.ndarray:
        """The elements at every combination of these positions, of which there is an array for each axis."""

    def _summary(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """SKIP, FULL or, if in doubt, PARTIAL for each block between these edges."""
        return np.full((len(rows) - 1, len(columns) - 1), PARTIAL, np.int8)

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > len(self.shape):
            raise IndexError(f"Too many indices for a mask of shape {self.shape}: {index}.")
        chosen = [range(size)[part] for size, part in zip(self.shape, (*parts, *[slice(None)] * len(self.shape)))]
        spans = [np.array([x]) if isinstance(x, int) else np.arange(x.start, x.stop, x.step) for x in chosen]
        return self._at(*spans)[tuple(0 if isinstance(x, int) else slice(None) for x in chosen)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __and__(self, other: "Mask") -> "Mask":
        return _combined(self, other, np.minimum)

    def __or__(self, other: "Mask") -> "Mask":
        return _combined(self, other, np.maximum)

    def __bool__(self) -> bool:
        raise TypeError(with_user_line("A mask has no truth value. Combine masks with & and |, not `and` and `or`."))


@dataclasses.dataclass(frozen=True)
class _Combined(Mask):
    """The least or the greatest of two masks, which is right for their elements and for their summaries."""

    shape: tuple[int, ...]
    left: Mask
    right: Mask
    combine: Any

    def _at(self, *positions: np.ndarray) -> np.ndarray:
        return self.combine(self.left._at(*positions), self.right._at(*positions))

    def _summary(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.combine(self.left._summary(rows, columns), self.right._summary(rows, columns))


def _combined(left: Mask, right: Any, combine: Any) -> Any:
    if not isinstance(right, Mask):
        return NotImplemented
    counts = {mask.shape[0] for mask in (left, right) if isinstance(mask, MultiHeadMask)}
    if left.shape[-2:] != right.shape[-2:] or len(counts) > 1:
        raise ValueError(with_user_line(f"Masks of shapes {left.shape} and {right.shape} cannot be combined."))
    if not counts:
        return _Combined(left.shape, left, right, combine)
    heads = [mask.masks if isinstance(mask, MultiHeadMask) else [mask] * max(counts) for mask in (left, right)]
    return MultiHeadMask([_Combined(a.shape, a, b, combine) for a, b in zip(*heads)])


class BandMask(Mask):
    """Query i sees key j if `lowest <= j - i <= highest`."""

    def __init__(self, shape: Sequence[int], lowest: int | None, highest: int | None) -> None:
        self.shape = tuple(map(operator.index, shape))
        if len(self.shape) != 2 or min(self.shape) < 0:
            raise ValueError(with_user_line(f"A mask's shape is (queries, keys), but got {self.shape}."))
        # A limit beyond every difference is as good as none, and this way all of them are small integers.
        low, high = -self.shape[0], self.shape[1]
        self.lowest = low if lowest is None else min(max(operator.index(lowest), low), high)
        self.highest = high if highest is None else min(max(operator.index(highest), low), high)

    def _at(self, *positions: np.ndarray) -> np.ndarray:
        queries, keys = positions[0][:, None], positions[1]
        return (queries + self.lowest <= keys) & (keys <= queries + self.highest)

    def _summary(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        least, most = columns[:-1] - (rows[1:, None] - 1), (columns[1:] - 1) - rows[:-1, None]
        some = np.maximum(least, self.lowest) <= np.minimum(most, self.highest)
        return some.astype(np.int8) + ((self.lowest <= least) & (most <= self.highest))

    def _key(self) -> tuple[Any, ...]:
        return self.shape, self.lowest, self.highest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BandMask) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape}, {self.lowest} <= j - i <= {self.highest})"


class FullMask(BandMask):
    """Every query sees every key."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__(shape, None, None)


class CausalMask(BandMask):
    """Query i sees key j if `j <= i + offset`."""

    def __init__(self, shape: Sequence[int], offset: int = 0) -> None:
        super().__init__(shape, None, offset)


class LocalMask(BandMask):
    """With `window_size` as (l, r), query i sees key j if `-l <= j - i - offset <= r`. None leaves a side open."""

    def __init__(self, shape: Sequence[int], window_size: tuple[int | None, int | None], offset: int = 0) -> None:
        left, right = window_size
        super().__init__(shape, None if left is None else offset - left, None if right is None else offset + right)


class NumpyMask(Mask):
    """A matrix of booleans, which is copied."""

    def __init__(self, array: Any) -> None:
        self.array = np.array(array)
        if self.array.ndim != 2 or self.array.dtype != bool:
            found = f"{self.array.dtype}{list(self.array.shape)}"
            raise ValueError(with_user_line(f"A NumpyMask needs a matrix of booleans, but got {found}."))
        self.shape = self.array.shape

    def _at(self, *positions: np.ndarray) -> np.ndarray:
        return self.array[np.ix_(*positions)]


class MultiHeadMask(Mask):
    """A mask for each head, all of one shape. Combined with a single mask, each head is."""

    def __init__(self, masks: Iterable[Any]) -> None:
        self.masks = tuple(mask if isinstance(mask, Mask) else NumpyMask(mask) for mask in masks)
        shapes = {mask.shape for mask in self.masks}
        if len(shapes) != 1 or len(self.masks[0].shape) != 2:
            raise ValueError(with_user_line(f"A MultiHeadMask needs masks of one (queries, keys) shape: got {shapes}."))
        self.shape = (len(self.masks), *shapes.pop())

    def _at(self, *positions: np.ndarray) -> np.ndarray:
        heads = [self.masks[head]._at(*positions[1:]) for head in positions[0]]
        return np.array(heads, bool).reshape([len(axis) for axis in positions])


def by_head(mask: Any) -> MultiHeadMask:
    """Any mask, or an array of two or three axes, as one with heads."""
    if isinstance(mask, MultiHeadMask):
        return mask
    return MultiHeadMask([mask] if isinstance(mask, Mask) or np.ndim(mask) < 3 else np.asarray(mask))
