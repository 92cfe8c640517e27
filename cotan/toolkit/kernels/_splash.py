"""Splash attention: a mask that is known beforehand, so that the blocks it hides cost nothing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import cotan
from cotan import Array
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.nn._attention import attend
from cotan.nn._scores import Band, Style
from cotan.nn._tiled_attention import tile_size
from cotan.toolkit.kernels._attention import BlockSizes, checked_operands, largest_tile
from cotan.toolkit.kernels._blocks import process_mask
from cotan.toolkit.kernels._masks import PARTIAL, SKIP, BandMask, MultiHeadMask, by_head
from cotan.tree_util import Partial


def _band(lowest: int, highest: int, queries: int, keys: int) -> Band:
    """The band in which `lowest <= key - query <= highest`."""
    return Band(None if lowest <= 1 - queries else -lowest, None if highest >= keys - 1 else highest)


def _by_blocks(mask: MultiHeadMask, style: Style) -> tuple[dict[str, Array], Band]:
    """The operands `blocks` and `patterns`, of which the first hides nothing; and a band that holds all the blocks."""
    rows, columns = map(tile_size, mask.shape[1:], style.tile)
    info = process_mask(mask, (rows, columns))
    blocks = np.select([info.block_mask == SKIP, info.block_mask == PARTIAL], [-1, info.mask_next + 1], 0)
    patterns = np.concatenate([np.ones((1, rows, columns), bool), info.partial_mask_blocks]).reshape(1, 1, -1, columns)
    _, i, j = np.nonzero(info.block_mask)
    corners = j * columns - i * rows
    band = _band(int(corners.min(initial=0)) - rows + 1, int(corners.max(initial=0)) + columns - 1, *mask.shape[1:])
    with cotan.ensure_compile_time_eval():
        return {"blocks": jnp.asarray(blocks[None], jnp.int32), "patterns": jnp.asarray(patterns)}, band


def make_splash_mha(
    mask: Any, block_sizes: BlockSizes | None = None, attn_logits_soft_cap: float | None = None
) -> Callable[..., Array]:
    """`f(q, k, v, segment_ids=None)`: `softmax(q @ k.T, masked) @ v` on (heads, length, D), with no scaling.

    `mask` is a `Mask` or a boolean array, for each head or for all. With a cap c, a score x becomes `c * tanh(x / c)`.
    A query that sees no key gets the mean of the values. Use `vmap` for a batch. `f` can be passed to `jit`.
    """
    mask, cap = by_head(mask), attn_logits_soft_cap
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(with_user_line(f"attn_logits_soft_cap must be positive and finite, or None, but got {cap}."))
    style = Style(cap=None if cap is None else float(cap), tile=largest_tile(block_sizes))
    (heads, queries, keys), first = mask.shape, mask.masks[0]
    shared = len(set(mask.masks)) == 1
    tables: dict[str, Array] = {}
    if shared and isinstance(first, BandMask):
        style = style._replace(band=_band(first.lowest, first.highest, queries, keys))
    elif queries and keys:
        tables, band = _by_blocks(by_head(first) if shared else mask, style)
        style = style._replace(band=band)

    def splash_attention(q: Any, k: Any, v: Any, segment_ids: Any = None) -> Array:
        x = checked_operands("HTD", q, k, v, None, segment_ids)
        found = (*x.query.shape[1:3], x.key.shape[2])
        if found[1:] != (queries, keys) or heads not in (1, found[0]):
            raise ValueError(with_user_line(f"The mask has shape {mask.shape}, but (heads, queries, keys) is {found}."))
        return attend(x._replace(**tables), 1.0, style, heads_first=True)[0]

    return Partial(splash_attention)


def make_splash_mqa(
    mask: Any, block_sizes: BlockSizes | None = None, attn_logits_soft_cap: float | None = None
) -> Callable[..., Array]:
    """`make_splash_mha` where all heads share one `k` and one `v`, each (length, D)."""
    attention = make_splash_mha(mask, block_sizes, attn_logits_soft_cap)

    def splash_attention(q: Any, k: Any, v: Any, segment_ids: Any = None) -> Array:
        return attention(q, *(jnp.expand_dims(x, 0) if jnp.ndim(x) == 2 else x for x in (k, v)), segment_ids)

    return Partial(splash_attention)
