"""Efficient and flash attention: the conventions of each, checked and handed to the one implementation."""

import operator
from typing import Any, NamedTuple

from cotan import Array, random
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.nn._attention import attend, checked_argument
from cotan.nn._scores import TILE, Band, Operands, Style
from cotan.typing import ArrayLike


class SegmentIds(NamedTuple):
    """An integer for each query and for each key. A query sees only the keys that have its own."""

    q: Any
    kv: Any


class BlockSizes(NamedTuple):
    """The most queries and keys in one block of scores. No block exceeds 128 of either, so that it stays in cache."""

    block_q: int = TILE
    block_kv: int = TILE


def largest_tile(block_sizes: Any) -> tuple[int, int]:
    rows, columns = map(operator.index, BlockSizes() if block_sizes is None else block_sizes)
    if min(rows, columns) < 1:
        raise ValueError(with_user_line(f"Block sizes must be positive, but got {rows} and {columns}."))
    return min(rows, TILE), min(columns, TILE)


def checked_operands(layout: str, q: Any, k: Any, v: Any, bias: Any = None, segment_ids: Any = None) -> Operands:
    """Operands whose axes are ordered as `layout` says: "BTHD", "BHTD" or "HTD"."""
    q, k, v = arrays = [jnp.asarray(x) for x in (q, k, v)]
    if not jnp.issubdtype(q.dtype, jnp.floating) or not q.dtype == k.dtype == v.dtype:
        raise TypeError(with_user_line(f"q, k and v need one float dtype, but have {q.dtype}, {k.dtype}, {v.dtype}."))
    problem = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, read as {layout}"
    if any(x.ndim != len(layout) for x in arrays):
        raise ValueError(with_user_line(f"{problem}, so each needs {len(layout)} axes."))
    of_q, of_k = dict(zip(layout, q.shape)), dict(zip(layout, k.shape))
    if k.shape[:-1] != v.shape[:-1] or (of_q.get("B"), of_q["D"]) != (of_k.get("B"), of_k["D"]):
        raise ValueError(with_user_line(f"{problem}. k must have q's B and D, and v must have k's B, T and H."))
    if not of_k["H"] or of_q["H"] % of_k["H"]:
        raise ValueError(with_user_line(f"{problem}. The heads of q must be a multiple of those of k."))
    batch = of_q.get("B", 1)
    bias = checked_argument("bias", bias, (batch, of_q["H"], of_q["T"], of_k["T"]), broadcasts=True)
    if bias is not None and bias.dtype == bool:
        message = "A bias is added to the scores, so booleans would hide nothing. Pass `jnp.where(mask, 0.0, -1e30)`."
        raise TypeError(with_user_line(message))
    x = Operands(q, k, v, bias) if "B" in layout else Operands(q[None], k[None], v[None], bias)
    if segment_ids is None:
        return x
    pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
    columns = [
        checked_argument("segment_ids", ids, (batch, sizes["T"]))[:, None, :, None]
        for ids, sizes in zip(pair, (of_q, of_k), strict=True)
    ]
    common = jnp.promote_types(columns[0].dtype, columns[1].dtype)
    return x._replace(query_segments=columns[0].astype(common), key_segments=columns[1].astype(common))


def _style(causal: bool, block_sizes: Any) -> Style:
    return Style(Band(None, 0 if causal else None), tile=largest_tile(block_sizes))


def efficient_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    bias: ArrayLike | None = None,
    causal: bool = True,
    *,
    dropout_rate: float = 0.0,
    dropout_rng: Any = None,
    deterministic: bool = False,
    query_chunk_size: int = 1024,
    key_chunk_size: int = 1024,
) -> Array:
    """`softmax(q @ k.T / sqrt(D) + bias) @ v` on (batch, length, heads, D), with `bias` as (batch, heads, q, k).

    Unless `deterministic`, dropout zeroes weights after the softmax; which ones does not depend on the chunk sizes.
    Those bound the scores that are held at a time, and need not divide the lengths.
    """
    x, style = checked_operands("BTHD", q, k, v, bias), _style(causal, (query_chunk_size, key_chunk_size))
    batch, _, heads, width = x.query.shape
    if not 0 <= dropout_rate < 1:
        raise ValueError(with_user_line(f"dropout_rate must be at least 0 and below 1, but got {dropout_rate}."))
    if dropout_rate and not deterministic:
        if dropout_rng is None:
            raise ValueError(with_user_line("Dropout needs a key. Pass `dropout_rng`, or `deterministic=True`."))
        x = x._replace(seed=random.bits(dropout_rng, (batch, heads, 1, 2), jnp.uint32))
        style = style._replace(dropout=float(dropout_rate))
    return attend(x, max(width, 1) ** -0.5, style, heads_first=False)


def mha(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    segment_ids: Any = None,
    sm_scale: float = 1.0,
    causal: bool = False,
    *,
    block_sizes: BlockSizes | None = None,
) -> Array:
    """`softmax(sm_scale * q @ k.T) @ v` on (batch, length, heads, D).

    `segment_ids` is a (batch, length) array, or `SegmentIds` of two.
    """
    x = checked_operands("BTHD", q, k, v, None, segment_ids)
    return attend(x, sm_scale, _style(causal, block_sizes), heads_first=False)


def flash_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    ab: ArrayLike | None = None,
    segment_ids: Any = None,
    sm_scale: float = 1.0,
    causal: bool = False,
    *,
    block_sizes: BlockSizes | None = None,
) -> Array:
    """`softmax(sm_scale * (q @ k.T + ab)) @ v` on (batch, heads, length, D). `segment_ids` is as for `mha`."""
    x = checked_operands("BHTD", q, k, v, ab, segment_ids)
    if x.bias is not None:
        x = x._replace(bias=x.bias.astype(jnp.promote_types(x.bias.dtype, jnp.float32)) * sm_scale)
    return attend(x, sm_scale, _style(causal, block_sizes), heads_first=True)
