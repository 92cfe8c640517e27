"""Train a small GPT on the bytes of a text, then sample from it. `cotan demo` runs this.

It is ordinary user code: copy it and change it. With `cotan` changed to `jax` in the imports, it runs on JAX.
"""

import functools
import textwrap
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import cotan as jax
import cotan.numpy as jnp

Params = Any  # nested dictionaries and lists of arrays

STEPS = 1200
SHORTEST_TEXT = 1000  # bytes; the tenth that is held back must fill a window


class Config(NamedTuple):
    layers: int = 3
    width: int = 128
    heads: int = 4
    context: int = 64  # how many bytes the model sees at once
    batch: int = 16
    learning_rate: float = 4e-3
    weight_decay: float = 0.1


# The model.


def initial_params(key: jax.Array, config: Config) -> Params:
    keys, width = iter(jax.random.split(key, 3 + 4 * config.layers)), config.width

    def matrix(rows: int, columns: int, scale: float = 0.5) -> jax.Array:
        return jax.random.normal(next(keys), (rows, columns)) * (scale / rows**0.5)

    def block() -> Params:
        return {
            "attention_gain": jnp.ones(width),
            "qkv": matrix(width, 3 * width),
            "mix": matrix(width, width, 0.1),
            "mlp_gain": jnp.ones(width),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width, 0.1),
        }

    return {
        "bytes": matrix(256, width, 2.0),
        "positions": matrix(config.context, width),
        "blocks": [block() for _ in range(config.layers)],
        "gain": jnp.ones(width),
        "output": matrix(width, 256),
    }


def normalise(x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5) * gain


def predict(params: Params, tokens: jax.Array, config: Config) -> jax.Array:
    """For each position of `tokens` (batch, context), the logits of the byte that follows it."""
    x = params["bytes"][tokens] + params["positions"]
    for block in params["blocks"]:
        qkv = normalise(x, block["attention_gain"]) @ block["qkv"]
        query, key, value = jnp.split(qkv.reshape(*tokens.shape, 3 * config.heads, -1), 3, axis=2)
        x += jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape) @ block["mix"]
        x += jax.nn.gelu(normalise(x, block["mlp_gain"]) @ block["up"]) @ block["down"]
    return normalise(x, params["gain"]) @ params["output"]


@functools.partial(jax.jit, static_argnames="config")
def loss(params: Params, windows: jax.Array, config: Config) -> jax.Array:
    """The mean surprise, in nats, at each byte of `windows` but the first."""
    log_probabilities = jax.nn.log_softmax(predict(params, windows[:, :-1], config))
    return -jnp.take_along_axis(log_probabilities, windows[:, 1:, None], axis=-1).mean()


# Training.


@functools.partial(jax.jit, static_argnames="config", donate_argnames=("params", "moments"))
def train_step(
    params: Params, moments: Params, windows: jax.Array, step: int, steps: int, config: Config
) -> tuple[Params, Params, jax.Array]:
    """One step of AdamW, counted from 1. The learning rate rises for a twentieth of the steps, then falls to 0."""
    value, grads = jax.value_and_grad(loss)(params, windows, config)
    rate = config.learning_rate * jnp.minimum(20 * step / steps, 1 - (step - 1) / steps)
    means = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, moments[0], grads)
    squares = jax.tree.map(lambda square, grad: 0.99 * square + 0.01 * grad * grad, moments[1], grads)
    mean_bias, square_bias = 1 - 0.9**step, 1 - 0.99**step

    def update(weight: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        decay = config.weight_decay if weight.ndim > 1 else 0.0
        return weight - rate * (mean / mean_bias / (jnp.sqrt(square / square_bias) + 1e-8) + decay * weight)

    return jax.tree.map(update, params, means, squares), (means, squares), value


def cut_windows(text: np.ndarray, starts: np.ndarray, config: Config) -> np.ndarray:
    return text[starts[..., None] + np.arange(config.context + 1)].astype(np.int32)


def train(text: np.ndarray, steps: int, config: Config) -> Iterator[tuple[Params, float]]:
    """Yield the parameters and the batch's loss after each step. The next step takes over the parameters' memory."""
    params = initial_params(jax.random.key(0), config)
    moments = jax.tree.map(jnp.zeros_like, (params, params))
    places = np.random.default_rng(0)
    for step in range(1, steps + 1):
        windows = cut_windows(text, places.integers(len(text) - config.context, size=config.batch), config)
        params, moments, value = train_step(params, moments, windows, step, steps, config)
        yield params, float(value)


def bigram_loss(text: np.ndarray, windows: np.ndarray) -> float:
    """The loss to beat: that of predicting each byte from the one before, by counting the pairs in `text`."""
    counts = np.bincount(text[:-1].astype(np.int32) * 256 + text[1:], minlength=256 * 256).reshape(256, 256) + 0.01
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    return float(-np.log(probabilities[windows[..., :-1], windows[..., 1:]]).mean())


# Sampling.


@functools.partial(jax.jit, static_argnames=("length", "config"))
def sample(params: Params, key: jax.Array, prompt: jax.Array, length: int, config: Config) -> jax.Array:
    """Continue `prompt`, a full context of bytes. The whole loop is one compiled call."""

    def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = predict(params, window[None], config)[0, -1]
        token = jax.random.categorical(key, logits / 0.7).astype(window.dtype)
        return jnp.append(window[1:], token), token

    return jax.lax.scan(extend, prompt, jax.random.split(key, length))[1]


def printable(tokens: Any) -> str:
    """Bytes as text, with nothing in it that a terminal would take for a command."""
    text = np.asarray(tokens, np.uint8).tobytes().decode(errors="replace").replace("\r\n", "\n")
    return "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)


def python_manual() -> bytes:
    """The help topics that ship with Python, less their tables."""
    from pydoc_data.topics import topics

    # Keep each paragraph once: the topics repeat many, which would leak into the held-back part.
    paragraphs = dict.fromkeys(map(textwrap.dedent, "\n\n".join(topics.values()).split("\n\n")))
    return "\n\n".join(paragraph for paragraph in paragraphs if "+---" not in paragraph).encode()


def run(data: bytes, steps: int = STEPS, config: Config = Config()) -> None:  # noqa: B008
    """Train on the first nine tenths of `data`, report the loss on the rest, and print a sample."""
    text, held_back = np.split(np.frombuffer(data, np.uint8), [len(data) * 9 // 10])
    starts = np.linspace(0, len(held_back) - config.context - 1, 8 * config.batch).astype(int)
    test_batches = cut_windows(held_back, starts.reshape(8, config.batch), config)
    print(f"Training on {len(text):,} bytes for {steps:,} steps, with {len(held_back):,} bytes held back.", flush=True)

    began = time.perf_counter()
    with tqdm(total=steps, unit="step") as bar:
        for step, (params, _) in enumerate(train(text, steps, config), 1):
            if step % 100 == 0 or step in (1, steps):
                test_loss = np.mean([float(loss(params, windows, config)) for windows in test_batches])
            speed = step * config.batch * config.context / (time.perf_counter() - began)
            bar.set_postfix_str(f"{speed:,.0f} tokens/s, held-back loss {test_loss:.3f}", refresh=False)
            bar.update()

    size = sum(weight.size for weight in jax.tree.leaves(params))
    print(f"Trained {size:,} parameters at {speed:,.0f} tokens per second, counting compilation and evaluation.")
    print(f"Held-back loss: {test_loss:.3f} nats per byte. A bigram model: {bigram_loss(text, test_batches):.3f}.")
    prompt = test_batches[0, 0, :-1]
    print(f"\nA sample, which continues {config.context} bytes of the held-back text:\n")
    print(printable(np.concatenate([prompt, sample(params, jax.random.key(1), prompt, 400, config)])))
