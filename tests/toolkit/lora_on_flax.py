"""Run with `import jax` meaning Cotan: LoRA on unchanged Flax modules, trained by Optax."""

import warnings

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx

from cotan.toolkit.lora import XRapTure, XRapTureConfig, merge_parameters

warnings.simplefilter("error", UserWarning)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(8)(nn.gelu(nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x)))), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(11, 8)
        x = nn.Conv(8, (3,))(embed(tokens))
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return embed.attend(blocks()(x, None)[0])


tokens = np.arange(10).reshape(2, 5)
variables = jax.jit(Model().init)(jax.random.key(0), tokens)
rapture = XRapTure(XRapTureConfig(2, None, ["kernel", "embedding"]))
lora = rapture.apply_lora(Model(), variables, optax.adamw(0.05))


@jax.jit
def step(params, state):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(
            lora.lora_module.apply(params, tokens), tokens + 1
        ).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = lora.lora_tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value


params, state, first = step(lora.lora_parameters, lora.lora_opt_state)
for _ in range(30):
    params, state, last = step(params, state)
assert last < first / 2, (first, last)
merged = jax.jit(Model().apply)(merge_parameters(params), tokens)
np.testing.assert_allclose(lora.lora_module(params, tokens), merged, atol=1e-3)

graph, weights = nnx.split(nnx.Linear(5, 3, rngs=nnx.Rngs(0)))
lora = rapture.apply_lora(lambda weights, x: nnx.merge(graph, weights)(x), weights)
params, x = jax.tree.map(lambda p: p + 0.5, lora.lora_parameters), tokens.astype("f")
np.testing.assert_allclose(lora.lora_module(params, x), nnx.merge(graph, merge_parameters(params))(x), rtol=1e-4)
