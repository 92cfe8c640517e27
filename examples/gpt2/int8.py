"""GPT-2 with every matrix product in int8.

A few of GPT-2's activations are far larger than the rest, and one scale for a whole row would round the rest away. So
each layer centres its input's channels and evens out their ranges, as measured on sample text, and then spreads what
peaks are left by a rotation. Its weights and bias take up the inverse of all three.
"""

import functools
import math
from typing import Any

import scipy.linalg

import cotan as jax
from cotan import numpy as jnp
from cotan.toolkit import quant
from gpt2 import model

_dot_general = quant.make_dot_general(quant.config_v4())


def _rotated(x: jax.Array) -> jax.Array:
    """`x` with each group of channels mixed by an orthogonal matrix, which keeps the products of rows."""
    size = math.gcd(x.shape[-1], 64)
    return (x.reshape(-1, size) @ (scipy.linalg.hadamard(size) / math.sqrt(size))).reshape(x.shape)


def linear(layer: dict[str, Any], x: jax.Array) -> jax.Array:
    """A layer of `quantize`'s result. The input is quantised as it comes, with a scale for each token."""
    evened = _rotated((x - layer["centre"]) * layer["gain"])
    return _dot_general(evened, layer["weight"], (((x.ndim - 1,), (1,)), ((), ()))) + layer["bias"]


def _converted(layer: dict[str, Any], inputs: jax.Array) -> dict[str, Any]:
    # The first position's activations are far larger than any other's, and have their own scale anyway.
    inputs, weight = inputs[:, 1:].reshape(-1, inputs.shape[-1]), layer["weight"]
    centre, spread = inputs.mean(0), inputs.std(0)
    gain = jnp.sqrt(jnp.sqrt((weight**2).mean(0) + 1e-12) / (spread + 0.1 * spread.mean() + 1e-12))
    bias = model.float_linear(layer, centre)
    return {"weight": quant.quantize(_rotated(weight / gain), axes=[1]), "bias": bias, "centre": centre, "gain": gain}


@functools.partial(jax.jit, static_argnames="config")
def _converted_layers(params: Any, tokens: jax.Array, config: model.Config) -> list[dict[str, Any]]:
    layers = []

    def recording(layer: dict[str, Any], x: jax.Array) -> jax.Array:
        layers.append(_converted(layer, x))
        return model.float_linear(layer, x)

    model.logits(params, tokens, config, recording)
    return layers


def quantize(params: Any, tokens: jax.Array, config: model.Config) -> Any:
    """Parameters for `linear`, calibrated on `tokens`. Embeddings, which are only looked up, stay in float32."""
    layers = iter(_converted_layers(params, tokens, config))  # in the order in which the model calls them
    parts = {"attn": ("c_attn", "c_proj"), "mlp": ("c_fc", "c_proj")}
    blocks = [
        block | {part: {name: next(layers) for name in names} for part, names in parts.items()} for block in params["h"]
    ]
    return params | {"h": blocks, "lm_head": next(layers)}
