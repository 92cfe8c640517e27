"""Scaled dot-product attention: its arguments, and the choice between tiles and, if short, the plain formula."""

import functools
import math
import operator
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan._core.tree import tree_map
from cotan._core.typing import ArrayLike, DType, Shape
from cotan.lax._attention import fused_attention
from cotan.lax._traced_once import traced_once
from cotan.nn._scores import Band, Operands, Style, dropout_factors, finished_scores
from cotan.nn._softmax import logsumexp, softmax
from cotan.nn._tiled_attention import tiled_attention


def _hidden_score(dtype: DType) -> float:
    """The score of a hidden key. It is finite, so a query that sees no key gives all of them equal weight."""
    return -0.7 * float(dtypes.finfo(dtype).max)


def _plain_attention(x: Operands, style: Style, with_residual: bool) -> tuple[Array, Any]:
    heads = ((0, 1), (0, 1))
    scores = lax.dot_general(x.query, lax.squeeze(x.key, (2,)), (((4,), (3,)), heads))
    rows = lax.broadcasted_iota(dtypes.int32, (1, 1, 1, scores.shape[3], 1), 3)
    columns = lax.broadcasted_iota(dtypes.int32, (1, 1, 1, 1, scores.shape[4]), 4)
    scores = finished_scores(scores, x, style, rows, columns, _hidden_score(scores.dtype))
    weights = softmax(scores)
    if x.seed is not None:
        weights = weights * dropout_factors(rows, columns, x.seed, style.dropout)
    out = lax.dot_general(weights, lax.squeeze(x.value, (2,)), (((4,), (2,)), heads))
    return out, logsumexp(scores, -1, keepdims=True) if with_residual else None


def _long_attention(x: Operands, style: Style) -> tuple[Array, Any]:
    weighted, total, largest = tiled_attention(x, style)
    hiding = x.bias, x.mask, x.length, x.query_segments, x.blocks, style.band.before
    if all(part is None for part in hiding) and (style.band.after or 0) >= 0:
        return weighted * (1 / total), largest + lax.log(total)
    blind = total == 0
    total = jnp.where(blind, 1, total)
    out = jnp.where(blind, jnp.mean(x.value, -2, keepdims=True), weighted * (1 / total))
    return out, jnp.where(blind, _hidden_score(total.dtype), largest + lax.log(total))


def _is_long(x: Operands, style: Style) -> bool:
    sizes = (*x.query.shape[-2:], *x.value.shape[-2:])
    if is_symbolic(*sizes) or 0 in x.query.shape + x.value.shape:
        return False
    return x.blocks is not None or min(x.query.shape[-2], x.key.shape[-2]) > min(style.tile)


@functools.partial(traced_once, compile_from=1 << 15)
def _attention(
    scale: ArrayLike, query_lengths: Array | None, *fields: Any, style: Style, heads_first: bool, with_residual: bool
) -> tuple[Array, Array | None]:
    def swapped(array: Array) -> Array:
        return array if heads_first else jnp.swapaxes(array, 1, 2)

    x = Operands(*map(swapped, fields[:3]), *fields[3:])
    (batch, heads, queries, _), key_heads, dtype = x.query.shape, x.key.shape[1], x.query.dtype
    working = dtypes.float64 if dtype == dtypes.float64 else dtypes.float32

    def grouped(array: Array) -> Array:
        """Split the head axis into the key's head and the place in the group of query heads that share it."""
        outer = 1 if array.shape[1] == 1 else key_heads
        return lax.reshape(array, (array.shape[0], outer, array.shape[1] // outer, *array.shape[2:]))

    def ungrouped(array: Array) -> Array:
        return swapped(lax.reshape(array, (batch, heads, *array.shape[3:]))).astype(dtype)

    query, key, value, bias = tree_map(lambda array: array.astype(working), x[:4])
    x = tree_map(grouped, Operands(query * jnp.asarray(scale, working), key, value, bias, *x[4:]))
    out, residual = _long_attention(x, style) if _is_long(x, style) else _plain_attention(x, style, with_residual)
    if query_lengths is not None:
        real = lax.broadcasted_iota(dtypes.int32, (1, 1, 1, queries, 1), 3) < query_lengths.reshape(batch, 1, 1, 1, 1)
        out = jnp.where(real, out, 0)
        if with_residual:
            residual = jnp.where(real, residual, _hidden_score(working))
    return ungrouped(out), lax.stop_gradient(ungrouped(residual)[..., 0]) if with_residual else None


def attend(x: Operands, scale: ArrayLike, style: Style, *, heads_first: bool) -> Array:
    """Attention on checked operands, each (batch, heads, rows, columns).

    Without `heads_first`, the query, key, value and result have their rows before their heads.
    """
    return _attention(scale, None, *x, style=style, heads_first=heads_first, with_residual=False)[0]


def checked_argument(
    name: str, x: ArrayLike | None, sizes: Shape, dtype: DType = None, broadcasts: bool = False
) -> Any:
    """An optional argument as an array of the rank of `sizes`, after checking it. A size of -1 is free."""
    if x is None:
        return None
    x = jnp.asarray(x)
    given = x.shape
    x = lax.broadcast_to_rank(x, len(sizes)) if x.ndim < len(sizes) else x
    fits = all(wanted in (-1, size) or (broadcasts and size == 1) for size, wanted in zip(x.shape, sizes))
    if x.ndim != len(sizes) or not fits:
        raise ValueError(with_user_line(f"{name} shape should be {sizes}, but got {given}."))
    if dtype is not None and x.dtype != dtype:
        raise ValueError(with_user_line(f"{name} dtype should be {dtype}, but got {x.dtype}."))
    return x


def _band(is_causal: bool, window: Any) -> Band:
    if window is None:
        return Band(None, 0 if is_causal else None)
    before, after = map(operator.index, window if isinstance(window, (tuple, list)) else (window, window))
    longest = 1 << 30  # so that positions plus a window fit in int32
    return Band(min(before, longest), min(after, 0 if is_causal else longest))


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """softmax(scale * query @ key.T + bias) @ value for each head, in memory linear in the length.

    The arrays are ([batch,] length, heads, width); several query heads may share a key head. `bias` and `mask`
    broadcast to (batch, heads, queries, keys). `local_window_size` is how far a query sees, or (before, after).
    With `return_residual`, the log of each softmax's denominator is returned too. On a GPU,
    `implementation="cudnn"` uses cuDNN's kernel if there are no options but a constant `scale` and `is_causal`.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            with_user_line(f"Unsupported implementation option: {implementation!r}. Pass None or 'cudnn'.")
        )
    shape = jnp.shape(query)
    key = checked_argument("key", key, (-1,) * 4)
    batch, keys, key_heads, width = key.shape
    query = checked_argument("query", query, (batch, -1, -1, width), key.dtype)
    _, queries, heads, _ = query.shape
    if not key_heads or heads % key_heads:
        raise ValueError(with_user_line(f"The {heads} query heads must be a multiple of the {key_heads} key heads."))
    value = checked_argument("value", value, key.shape, key.dtype)
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    if implementation == "cudnn" and lax.platform_dependent(cuda=lambda: True, default=lambda: False):
        options = bias, mask, query_seq_lengths, key_value_seq_lengths, local_window_size, return_residual or None
        if all(x is None for x in options) and not isinstance(scale, Array) and 0 not in query.shape + key.shape:
            return lax.reshape(fused_attention(query, key, value, float(scale), bool(is_causal)), shape)
    lengths = checked_argument("key_value_seq_lengths", key_value_seq_lengths, (batch,), dtypes.int32)
    out, residual = _attention(
        scale,
        checked_argument("query_seq_lengths", query_seq_lengths, (batch,), dtypes.int32),
        query,
        key,
        value,
        checked_argument("bias", bias, (batch, heads, queries, keys), broadcasts=True),
        checked_argument("mask", mask, (batch, heads, queries, keys), dtypes.bool_, broadcasts=True),
        None if lengths is None else lax.reshape(lengths, (batch, 1, 1, 1)),
        style=Style(_band(is_causal, local_window_size)),
        heads_first=False,
        with_residual=bool(return_residual),
    )
    out = lax.reshape(out, shape)
    return out if residual is None else (out, lax.reshape(residual, shape[:-1]))
