"""Attention and its reverse derivative as one primitive each, which is the form that cuDNN has kernels for.

Arrays are (batch, position, head, feature). Several heads of the query may share one of the key and the value.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, to_array
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin
from cotan.lax._custom_derivatives import custom_vjp


def _by_heads(x: Any, heads: int) -> Array:
    """(batch, head of the key, rows, feature), where the rows are the positions of each head that shares it."""
    batch, length, own, features = to_array(x).shape
    return lax.reshape(lax.transpose(x, (0, 2, 1, 3)), (batch, heads, own // heads * length, features))


def _by_positions(x: Array, like: Any) -> Array:
    batch, length, heads, _ = to_array(like).shape
    x = lax.reshape(lax.convert_element_type(x, like.dtype), (batch, heads, length, x.shape[-1]))
    return lax.transpose(x, (0, 2, 1, 3))


def _product(a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
    numbers = ((a_axis,), (b_axis,)), ((0, 1), (0, 1))
    return lax.dot_general(lax.convert_element_type(a, b.dtype), b, numbers, preferred_element_type=_sums(b.dtype))


def _sums(dtype: Any) -> Any:
    return dtype if dtype == dtypes.float64 else dtypes.float32


def _scores(query: Array, key: Array, length: int, scale: float, causal: bool) -> Array:
    scores = _product(query, key, 3, 3)
    scores = lax.mul(scores, scalar_like(scores, scale))
    if not causal:
        return scores
    row, column = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (2, 3))
    return lax.select(lax.le(column, lax.rem(row, np.int32(length))), scores, lax.full_like(scores, -np.inf))


def _minus(scores: Array, per_row: Array) -> Array:
    return lax.sub(scores, lax.broadcast_in_dim(lax.reshape(per_row, scores.shape[:3]), scores.shape, (0, 1, 2)))


class _OnBatches(Builtin):
    multiple_results = True

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[list[Array], list[int]]:
        size = batching.batch_size(args, dims)
        stacked = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims)]
        outputs = self.bind(*[lax.collapse(x, 0, 2) for x in stacked], **params)
        return [lax.reshape(x, (*stacked[0].shape[:2], *x.shape[1:])) for x in outputs], [0] * len(outputs)


class Attention(_OnBatches):
    """The result, and the log of each query's sum of weights as (batch, head, position)."""

    def expand(self, query: Any, key: Any, value: Any, *, scale: float, causal: bool) -> list[Array]:
        batch, length, heads, _ = query.shape
        q, k, v = (_by_heads(x, key.shape[2]) for x in (query, key, value))
        scores = _scores(q, k, length, scale, causal)
        largest = lax.reduce_max(scores, (3,))
        log_sums = lax.add(largest, lax.log(lax.reduce_sum(lax.exp(_minus(scores, largest)), (3,))))
        out = _product(lax.exp(_minus(scores, log_sums)), v, 3, 2)
        return [_by_positions(out, query), lax.reshape(log_sums, (batch, heads, length))]


class AttentionBackward(_OnBatches):
    """The cotangents of the query, the key and the value."""

    def expand(self, *args: Any, scale: float, causal: bool) -> list[Array]:
        q, k, v, out, d_out = (_by_heads(x, args[1].shape[2]) for x in args[:5])
        weights = lax.exp(_minus(_scores(q, k, args[0].shape[1], scale, causal), args[5]))
        mean = lax.reduce_sum(lax.mul(*(lax.convert_element_type(x, weights.dtype) for x in (out, d_out))), (3,))
        d_scores = lax.mul(lax.mul(weights, scalar_like(weights, scale)), _minus(_product(d_out, v, 3, 3), mean))
        parts = _product(d_scores, k, 3, 2), _product(d_scores, q, 2, 2), _product(weights, d_out, 2, 2)
        return list(map(_by_positions, parts, args))


fused_attention_p = Attention("fused_attention")
fused_attention_backward_p = AttentionBackward("fused_attention_backward")


@functools.partial(custom_vjp, nondiff_argnums=(3, 4))
def fused_attention(query: Array, key: Array, value: Array, scale: float, causal: bool) -> Array:
    """softmax(scale * query @ key.T) @ value. Its derivative is in reverse mode only."""
    return _forward(query, key, value, scale, causal)[0]


def _forward(query: Array, key: Array, value: Array, scale: float, causal: bool) -> tuple[Array, Any]:
    out, log_sums = fused_attention_p.bind(query, key, value, scale=float(scale), causal=bool(causal))
    return out, (query, key, value, out, log_sums)


def _backward(scale: float, causal: bool, kept: Any, d_out: Array) -> tuple[Array, ...]:
    return tuple(fused_attention_backward_p.bind(*kept[:4], d_out, kept[4], scale=float(scale), causal=bool(causal)))


fused_attention.defvjp(_forward, _backward)
