"""A mask cut into blocks: which are hidden, which are whole, and the distinct patterns of the rest."""

import operator
from typing import Any, NamedTuple

import numpy as np

from cotan._core.source import with_user_line
from cotan.toolkit.kernels._masks import FULL, PARTIAL, SKIP, Mask, by_head


class MaskInfo(NamedTuple):
    """The first three have an entry for each (head, block of queries, block of keys).

    `block_mask` is 0 for a block to skip, 1 for a partial one and 2 for a full one. Counting in row-major order from
    an entry itself, and wrapping round, `data_next` is the key block of the next one that is not skipped, and
    `mask_next` the place in `partial_mask_blocks` of the next partial one. `q_sequence` is the queries' positions.
    """

    data_next: np.ndarray
    mask_next: np.ndarray
    block_mask: np.ndarray
    partial_mask_blocks: np.ndarray
    q_sequence: np.ndarray


def _classify(mask: Mask, block_shape: tuple[int, ...], patterns: dict[bytes, int]) -> tuple[np.ndarray, np.ndarray]:
    """One head's kinds of block, and the numbers of its partial blocks' patterns, which are added to `patterns`."""
    rows, columns = (np.append(np.arange(0, size, step), size) for size, step in zip(mask.shape, block_shape))
    kinds = mask._summary(rows, columns)
    numbers = np.zeros(kinds.shape, np.int32)
    for i, j in np.argwhere(kinds == PARTIAL):
        block = mask[rows[i] : rows[i + 1], columns[j] : columns[j + 1]]
        if block.all() or not block.any():
            kinds[i, j] = FULL if block.any() else SKIP
            continue
        whole = np.zeros(block_shape, bool)
        whole[: block.shape[0], : block.shape[1]] = block
        numbers[i, j] = patterns.setdefault(whole.tobytes(), len(patterns))
    return kinds, numbers


def _next(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each entry, the value at the first wanted one from there on."""
    places = np.flatnonzero(wanted)
    if not places.size:
        return np.zeros(wanted.shape, np.int32)
    earlier = np.cumsum(wanted).reshape(wanted.shape) - wanted
    return np.broadcast_to(values, wanted.shape)[wanted][earlier % places.size].astype(np.int32)


def process_mask(mask: Any, block_shape: tuple[int, int] = (128, 128)) -> MaskInfo:
    """Cut a mask into blocks, evaluating only those that its structure leaves in doubt. Edge blocks may be ragged."""
    mask, shape = by_head(mask), tuple(map(operator.index, block_shape))
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(with_user_line(f"block_shape must be two positive sizes, but got {block_shape}."))
    patterns: dict[bytes, int] = {}
    distinct = {head: _classify(head, shape, patterns) for head in dict.fromkeys(mask.masks)}
    kinds, numbers = map(np.stack, zip(*[distinct[head] for head in mask.masks]))
    return MaskInfo(
        data_next=_next(np.arange(kinds.shape[2]), kinds != SKIP),
        mask_next=_next(numbers, kinds == PARTIAL),
        block_mask=kinds,
        partial_mask_blocks=np.frombuffer(b"".join(patterns), bool).reshape(-1, *shape),
        q_sequence=np.arange(mask.shape[1], dtype=np.int32),
    )
