"""GPT-2, and generation with a key-value cache. This file uses only what JAX also has.

Parameters have Hugging Face's names, but every matrix is `(out, in)`, so that one output reads one run of memory.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cotan as jax
from cotan import lax
from cotan import numpy as jnp

Linear = Callable[[dict[str, Any], jax.Array], jax.Array]


class Config(NamedTuple):
    """What the parameters' shapes do not say."""

    heads: int
    epsilon: float = 1e-5


def float_linear(layer: dict[str, Any], x: jax.Array) -> jax.Array:
    y = lax.dot_general(x, layer["weight"], (((x.ndim - 1,), (1,)), ((), ())))
    return y + layer["bias"] if "bias" in layer else y


def _norm(layer: dict[str, Any], x: jax.Array, epsilon: float) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + epsilon) * layer["weight"] + layer["bias"]


def _attention(qkv: jax.Array, heads: int, cache: Any, start: Any) -> tuple[jax.Array, Any]:
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    if cache is not None:
        k, v = cache = tuple(lax.dynamic_update_slice_in_dim(old, new, start, 2) for old, new in zip(cache, (k, v)))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q * q.shape[-1] ** -0.5, k)
    is_seen = jnp.arange(k.shape[2]) <= start + jnp.arange(length)[:, None]
    weights = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bqhd", weights, v).reshape(batch, length, -1), cache


def _states(params: Any, tokens: jax.Array, config: Config, linear: Linear, caches: Any, start: Any) -> tuple[Any, Any]:
    """The last layer's output for tokens at positions from `start`, and the caches with those positions filled."""
    x = params["wte"]["weight"][tokens] + lax.dynamic_slice_in_dim(params["wpe"]["weight"], start, tokens.shape[1])
    filled = []
    for block, cache in zip(params["h"], caches):
        qkv = linear(block["attn"]["c_attn"], _norm(block["ln_1"], x, config.epsilon))
        mixed, cache = _attention(qkv, config.heads, cache, start)
        x = x + linear(block["attn"]["c_proj"], mixed)
        hidden = linear(block["mlp"]["c_fc"], _norm(block["ln_2"], x, config.epsilon))
        x = x + linear(block["mlp"]["c_proj"], jax.nn.gelu(hidden))
        filled.append(cache)
    return _norm(params["ln_f"], x, config.epsilon), filled


def _head(params: Any) -> dict[str, Any]:
    return params.get("lm_head", params["wte"])


def logits(params: Any, tokens: jax.Array, config: Config, linear: Linear = float_linear) -> jax.Array:
    """For tokens `[batch, length]`, the scores of the token that follows each."""
    return linear(_head(params), _states(params, tokens, config, linear, [None] * len(params["h"]), 0)[0])


@functools.partial(jax.jit, static_argnames=("config", "count", "temperature", "top_k", "linear"))
def generate(
    params: Any,
    prompt: jax.Array,
    key: jax.Array,
    config: Config,
    count: int,
    temperature: float = 0.0,
    top_k: int = 40,
    linear: Linear = float_linear,
) -> jax.Array:
    """`count` more tokens for each row of `prompt`: the likeliest or, at a temperature, drawn from the `top_k`."""
    (batch, length), (positions, width) = prompt.shape, params["wpe"]["weight"].shape
    if length + count > positions:
        raise ValueError(f"{length} tokens and {count} more do not fit in the model's {positions} positions.")

    def advance(tokens: jax.Array, caches: Any, start: Any) -> tuple[jax.Array, Any]:
        states, caches = _states(params, tokens, config, linear, caches, start)
        scores = linear(_head(params), states[:, -1])
        if temperature == 0:
            return jnp.argmax(scores, -1), caches
        scores, candidates = lax.top_k(scores, min(top_k, scores.shape[-1]))
        drawn = jax.random.categorical(jax.random.fold_in(key, start), scores / temperature)
        return candidates[jnp.arange(batch), drawn], caches

    def step(carry: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        token, caches = advance(carry[0][:, None], carry[1], position)
        return (token, caches), token

    empty = jnp.zeros((batch, config.heads, length + count - 1, width // config.heads))
    first, caches = advance(prompt, [(empty, empty)] * len(params["h"]), 0)
    _, rest = lax.scan(step, (first, caches), length + jnp.arange(count - 1))
    return jnp.concatenate([first[None], rest]).T
