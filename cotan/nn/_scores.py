"""What attention is given, and what happens to a score between the product and the weighted sum.

Every array is (*heads, rows, columns), where any leading axis may have size 1 and broadcast. These functions serve the
whole matrix of scores and one tile of it alike, in either orientation.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.typing import Shape
from cotan.lax._threefry import threefry2x32_p

TILE = 128


class Band(NamedTuple):
    """How many positions before and after its own a query sees. None is no limit."""

    before: int | None = None
    after: int | None = None


class Style(NamedTuple):
    """The static options. A score x becomes `cap * tanh(x / cap)`. `tile` bounds the queries and keys of one tile."""

    band: Band = Band()
    cap: float | None = None
    dropout: float = 0.0
    tile: tuple[int, int] = (TILE, TILE)


class Operands(NamedTuple):
    query: Any
    key: Any
    value: Any
    bias: Any = None
    mask: Any = None
    length: Any = None  # how many of the keys are real
    query_segments: Any = None  # a column of numbers; a query sees only the keys that have its own
    key_segments: Any = None
    blocks: Any = None  # a mask by tiles: for each, the number of its pattern, or -1 if it is hidden
    patterns: Any = None  # the masks of single tiles, one below another
    seed: Any = None  # two words for each head's dropout


def heads_shape(arrays: Sequence[Any]) -> Shape:
    return lax.broadcast_shapes(*(x.shape[:-2] for x in arrays))


def visible(queries: Array, keys: Array, band: Band, length: Array | None, *masks: Array | None) -> Array | None:
    """Whether the queries at these positions see the keys at those, or None if all of them do."""
    tests = [mask for mask in masks if mask is not None]
    if band.before is not None:
        tests.append(keys >= queries - band.before)
    if band.after is not None:
        tests.append(keys <= queries + band.after)
    if length is not None:
        tests.append(keys < length)
    return functools.reduce(lax.bitwise_and, tests) if tests else None


def capped(scores: Array, cap: float | None) -> tuple[Array, Array | None]:
    """The scores after a soft cap, and the cap's slope at each."""
    if cap is None:
        return scores, None
    squashed = lax.tanh(scores * (1 / cap))
    return cap * squashed, 1 - squashed * squashed


def finished_scores(products: Array, x: Operands, style: Style, rows: Array, columns: Array, hidden: float) -> Array:
    """The scores of all heads at these positions, of which `x` holds the bias, mask and segments."""
    scores, _ = capped(products if x.bias is None else products + x.bias, style.cap)
    together = None if x.query_segments is None else x.query_segments == x.key_segments.mT
    seen = visible(rows, columns, style.band, x.length, x.mask, together)
    return scores if seen is None else jnp.where(seen, scores, hidden)


def dropout_factors(queries: Array, keys: Array, seed: Array, rate: float) -> Array:
    """0 or 1 / (1 - rate) for each weight. It depends on the positions alone, so every pass and tiling agrees on it."""
    words = jnp.broadcast_arrays(seed[..., :1], seed[..., 1:], *(x.astype(dtypes.uint32) for x in (queries, keys)))
    kept = threefry2x32_p.bind(*words)[0] >= jnp.uint32(int(rate * 2**32))
    return jnp.where(kept, 1 / (1 - rate), 0.0)
