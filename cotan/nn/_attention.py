"""Scaled dot-product attention: its arguments, and the plain formula that short sequences use."""

import functools
import math
import operator
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, Shape
from cotan.lax._call import composite
from cotan.nn._softmax import logsumexp, softmax
from cotan.nn._tiled_attention import TILE, Band, Operands, tiled_attention, visible


def _hidden_score(dtype: DType) -> float:
    """The score of a hidden key. It is finite, so a query that sees no key gives all of them equal weight."""
    return -0.7 * float(dtypes.finfo(dtype).max)


def _plain_attention(x: Operands, band: Band, with_residual: bool) -> tuple[Array, Any]:
    heads = ((0, 1), (0, 1))
    scores = lax.dot_general(x.query, lax.squeeze(x.key, (2,)), (((4,), (3,)), heads))
    if x.bias is not None:
        scores = scores + x.bias
    rows = lax.broadcasted_iota(dtypes.int32, (1, 1, 1, scores.shape[3], 1), 3)
    columns = lax.broadcasted_iota(dtypes.int32, (1, 1, 1, 1, scores.shape[4]), 4)
    if (seen := visible(rows, columns, band, x.mask, x.length)) is not None:
        scores = jnp.where(seen, scores, _hidden_score(scores.dtype))
    out = lax.dot_general(softmax(scores), lax.squeeze(x.value, (2,)), (((4,), (2,)), heads))
    return out, logsumexp(scores, -1, keepdims=True) if with_residual else None


def _long_attention(x: Operands, band: Band) -> tuple[Array, Any]:
    weighted, total, largest = tiled_attention(x, band)
    if x.bias is None and x.mask is None and x.length is None and band.before is None and (band.after or 0) >= 0:
        return weighted * (1 / total), largest + lax.log(total)
    blind = total == 0
    total = jnp.where(blind, 1, total)
    out = jnp.where(blind, jnp.mean(x.value, -2, keepdims=True), weighted * (1 / total))
    return out, jnp.where(blind, _hidden_score(total.dtype), largest + lax.log(total))


@functools.partial(composite, compile_from=1 << 15)
def _attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: ArrayLike,
    query_lengths: Array | None,
    key_lengths: Array | None,
    *,
    band: Band,
    with_residual: bool,
) -> tuple[Array, Array | None]:
    (batch, queries, heads, _), (_, keys, key_heads, _) = query.shape, key.shape
    dtype = query.dtype
    working = dtypes.float64 if dtype == dtypes.float64 else dtypes.float32

    def grouped(x: Array) -> Array:
        """Split the head axis into the key's head and the place in the group of query heads that share it."""
        outer = key_heads if x.shape[1] > 1 else 1
        return lax.reshape(x, (x.shape[0], outer, x.shape[1] // outer, *x.shape[2:]))

    def ungrouped(x: Array) -> Array:
        return jnp.swapaxes(lax.reshape(x, (batch, heads, *x.shape[3:])), 1, 2).astype(dtype)

    query, key, value = (grouped(jnp.swapaxes(x, 1, 2).astype(working)) for x in (query, key, value))
    operands = Operands(
        query * jnp.asarray(scale, working),
        key,
        value,
        None if bias is None else grouped(bias).astype(working),
        None if mask is None else grouped(mask),
        None if key_lengths is None else lax.reshape(key_lengths, (batch, 1, 1, 1, 1)),
    )
    if min(queries, keys) > TILE and query.size:
        out, residual = _long_attention(operands, band)
    else:
        out, residual = _plain_attention(operands, band, with_residual)
    if query_lengths is not None:
        real = lax.broadcasted_iota(dtypes.int32, (1, 1, 1, queries, 1), 3) < query_lengths.reshape(batch, 1, 1, 1, 1)
        out = jnp.where(real, out, 0)
        if with_residual:
            residual = jnp.where(real, residual, _hidden_score(working))
    return ungrouped(out), lax.stop_gradient(ungrouped(residual)[..., 0]) if with_residual else None


def _argument(name: str, x: ArrayLike | None, sizes: Shape, dtype: DType = None, broadcasts: bool = False) -> Any:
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
    With `return_residual`, the log of each softmax's denominator is returned too.
    """
    if implementation not in (None, "xla"):
        raise ValueError(with_user_line(f"Unsupported implementation option: {implementation!r}. Pass None."))
    shape = jnp.shape(query)
    key = _argument("key", key, (-1,) * 4)
    batch, keys, key_heads, width = key.shape
    query = _argument("query", query, (batch, -1, -1, width), key.dtype)
    _, queries, heads, _ = query.shape
    if not key_heads or heads % key_heads:
        raise ValueError(with_user_line(f"The {heads} query heads must be a multiple of the {key_heads} key heads."))
    out, residual = _attention(
        query,
        key,
        _argument("value", value, key.shape, key.dtype),
        _argument("bias", bias, (batch, heads, queries, keys), broadcasts=True),
        _argument("mask", mask, (batch, heads, queries, keys), dtypes.bool_, broadcasts=True),
        1 / math.sqrt(max(width, 1)) if scale is None else scale,
        _argument("query_seq_lengths", query_seq_lengths, (batch,), dtypes.int32),
        _argument("key_value_seq_lengths", key_value_seq_lengths, (batch,), dtypes.int32),
        band=_band(is_causal, local_window_size),
        with_residual=bool(return_residual),
    )
    out = lax.reshape(out, shape)
    return out if residual is None else (out, lax.reshape(residual, shape[:-1]))
