"""A `CompilerCache` refresh after one layer of twelve changes, beside a cold compilation: python bench/refresh.py

Each round is a fresh process that has already compiled a small unrelated program, so that neither time counts imports
or the runtime. Nothing is read from disk, and tracing is counted in neither.
"""

import json
import statistics
import subprocess
import sys
import time

import cotan as jax
import cotan.numpy as jnp
from cotan import program

LAYERS, CHANGED, ROUNDS = 12, 6, 5


def array(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def network(activations):
    """Layers of twelve widths, so that no two share a kernel."""
    widths = [512 - 32 * n for n in range(LAYERS + 1)]

    def forward(layers, x):
        for (w, b), activation in zip(layers, activations):
            x = activation(jax.nn.standardize(x @ w + b))
        return x

    return forward, [(array(m, n), array(n)) for m, n in zip(widths, widths[1:])], array(64, widths[0])


def transformer(activations):
    """Twelve equal blocks, whose kernels a cold compilation also compiles only once."""

    def forward(layers, x):
        for (qkv, out, up, down), activation in zip(layers, activations):
            q, k, v = (part.reshape(8, 64, 4, 32) for part in jnp.split(jax.nn.standardize(x) @ qkv, 3, -1))
            weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 32**0.5)
            x = x + jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape) @ out
            x = x + activation(jax.nn.standardize(x) @ up) @ down
        return x

    layer = array(128, 384), array(128, 128), array(128, 512), array(512, 128)
    return forward, [layer] * LAYERS, array(8, 64, 128)


def traced(model, trains, activations):
    forward, *specs = model(activations)
    function = jax.value_and_grad(lambda layers, x: (forward(layers, x) ** 2).mean()) if trains else forward
    return program.from_function(function, *specs)


CASES = {
    f"{model.__name__}, {'gradient' if trains else 'forward'}": (model, trains)
    for model in (network, transformer)
    for trains in (False, True)
}


def one_round(case):
    jax.config.update("jax_enable_compilation_cache", False)
    program.CompilerCache().refresh(program.from_function(lambda x: (x @ x).sum(), array(40, 40)))
    activations, cache, results = [jax.nn.gelu] * LAYERS, program.CompilerCache(), []
    for activations[CHANGED] in jax.nn.gelu, jax.nn.silu:
        version = traced(*CASES[case], activations)
        start = time.perf_counter()
        update = cache.refresh(version)
        results.append((time.perf_counter() - start, update.compiled_kernels, update.times))
    print(json.dumps(results))


def main():
    print("| program | cold (ms) | refresh (ms) | share | kernels compiled |\n|---|---|---|---|---|")
    for case in CASES:
        rounds = [json.loads(subprocess.check_output([sys.executable, __file__, case])) for _ in range(ROUNDS)]
        cold, again = (statistics.median(x[n][0] for x in rounds) for n in range(2))
        counts = f"{rounds[0][1][1]} of {rounds[0][0][1]}"
        print(f"| {case} | {1e3 * cold:.0f} | {1e3 * again:.0f} | {again / cold:.2f} | {counts} |", flush=True)


if __name__ == "__main__":
    one_round(sys.argv[1]) if sys.argv[1:] else main()
