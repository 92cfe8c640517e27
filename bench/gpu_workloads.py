"""Programs at the sizes that GPUs run. With BENCH_SMALL=1 they are tiny, for the simulated GPU.

Each gives a function to jit and its arguments. `KINDS` has the target that it is held to, if any.
"""

import os

import numpy as np
from library import dense, integers, jax, jnp, lax, normal

SMALL = os.environ.get("BENCH_SMALL") == "1"
PROGRAMS, KINDS = {}, {}
ROWS, COLUMNS = (32, 128) if SMALL else (16384, 8192)
SIDE = 32 if SMALL else 8192


def program(kind=None):
    def register(build):
        PROGRAMS[build.__name__], KINDS[build.__name__] = build, kind
        return build

    return register


def half(x):
    return x.astype(jnp.bfloat16)


def layer_norm(x, gain, bias):
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    return (centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias).astype(x.dtype)


@program("memory")
def bias_gelu():
    return lambda x, b: jax.nn.gelu(x + b), (normal(ROWS, COLUMNS), normal(COLUMNS))


@program("memory")
def softmax():
    return jax.nn.softmax, (normal(ROWS, COLUMNS),)


@program("memory")
def layer_norm_bfloat16():
    return layer_norm, (half(normal(8 * ROWS, COLUMNS // 8)), normal(COLUMNS // 8), normal(COLUMNS // 8))


@program("memory")
def column_sums():
    return lambda x: (x * x).sum(0), (normal(ROWS, COLUMNS),)


@program("memory")
def transpose_add():
    return lambda x, y: x.T + y, (normal(ROWS, COLUMNS), normal(COLUMNS, ROWS))


@program("matmul")
def matmul_bfloat16():
    return jnp.matmul, (half(normal(SIDE, SIDE)), half(normal(SIDE, SIDE)))


@program("matmul")
def matmul_tf32():
    return jnp.matmul, (normal(SIDE, SIDE), normal(SIDE, SIDE))


@program()
def cumsum():
    return lambda x: jnp.cumsum(x, 1), (normal(ROWS, COLUMNS),)


@program()
def sort():
    return jnp.sort, (normal(ROWS * COLUMNS // 8),)


@program()
def segment_sum():
    return lambda x, ids: jax.ops.segment_sum(x, ids, ROWS // 4), (normal(ROWS, COLUMNS), integers(ROWS // 4, ROWS))


@program()
def random_normal():
    return lambda seed: jax.random.normal(jax.random.key(seed), (ROWS, COLUMNS)), (np.int32(1),)


@program()
def convolution_grad():
    batch, side, channels = (2, 8, 8) if SMALL else (128, 56, 128)

    def loss(x, w):
        return (lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")) ** 2).mean()

    return jax.grad(loss, (0, 1)), (normal(batch, side, side, channels), normal(3, 3, channels, channels, scale=0.05))


@program()
def lstm_grad():
    steps, batch, width = (3, 4, 8) if SMALL else (128, 256, 1024)

    def loss(params, xs):
        ((w, b),) = params

        def cell(state, x):
            i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ w + b, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        return (lax.scan(cell, (jnp.zeros((batch, width)),) * 2, xs)[0][0] ** 2).mean()

    return jax.grad(loss), (dense(2 * width, 4 * width), normal(steps, batch, width))


@program("step")
def gpt2_small_step():
    """AdamW on GPT-2 small, computed in bfloat16 with float32 weights. The state is donated."""
    batch, length, vocabulary, width, heads, depth = (2, 8, 64, 16, 2, 1) if SMALL else (8, 1024, 50304, 768, 12, 12)

    def linear(x, layer):
        return x @ half(layer[0]) + half(layer[1])

    def block(x, p):
        q, k, v = (
            y.reshape(batch, length, heads, -1) for y in jnp.split(linear(layer_norm(x, *p["norm1"]), p["qkv"]), 3, -1)
        )
        fused = "cudnn" if jax.default_backend() == "gpu" else None
        x = x + linear(
            jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=fused).reshape(x.shape), p["out"]
        )
        return x + linear(jax.nn.gelu(linear(layer_norm(x, *p["norm2"]), p["up"])), p["down"])

    def loss(params, tokens):
        x = half(params["embed"][tokens[:, :-1]] + params["position"])
        for p in params["blocks"]:
            x = block(x, p)
        logits = (layer_norm(x, *params["norm"]) @ half(params["embed"]).T).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, 1:, None], -1).mean()

    def step(state, tokens):
        params, mean, square = state
        value, gradient = jax.value_and_grad(loss)(params, tokens)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
        square = jax.tree.map(lambda s, g: 0.95 * s + 0.05 * g * g, square, gradient)
        params = jax.tree.map(lambda p, m, s: p - 3e-4 * (m / (jnp.sqrt(s) + 1e-8) + 0.1 * p), params, mean, square)
        return (params, mean, square), (value, jnp.sqrt(sum((g * g).sum() for g in jax.tree.leaves(gradient))))

    def norm():
        return np.ones(width, np.float32), np.zeros(width, np.float32)

    def layer(m, n):
        return normal(m, n, scale=0.02), np.zeros(n, np.float32)

    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [
        {"norm1": norm(), "norm2": norm()} | {name: layer(*x) for name, x in shapes.items()} for _ in range(depth)
    ]
    embeddings = {"embed": normal(vocabulary, width, scale=0.02), "position": normal(length, width, scale=0.01)}
    params = embeddings | {"blocks": blocks, "norm": norm()}
    state = params, jax.tree.map(np.zeros_like, params), jax.tree.map(np.zeros_like, params)
    return step, (state, integers(vocabulary, batch, length + 1))
