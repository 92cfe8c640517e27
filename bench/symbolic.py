#!/usr/bin/env python3
"""An MLP over 50 different batch sizes: Cotan's one compilation against one for each size, in Cotan and in JAX.

    symbolic.py [--rounds N]

Each way runs in a fresh process with an empty cache. "all sizes" is the time to trace, compile and run the 50 batches
once. Then the code for any size and the code for one size are timed in turns, on the same batches.
"""

import argparse
import importlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

WIDTHS = (256, 512, 512, 10)
SIZES = [int(size) for size in np.random.default_rng(0).permutation(np.arange(1, 257))[:50]]
WAYS = {"symbolic": "cotan", "fixed": "cotan", "jax": "jax"}


def prepare(jax):
    def mlp(params, x):
        for w, b in params[:-1]:
            x = jax.nn.gelu(x @ w + b)
        return jax.nn.log_softmax(x @ params[-1][0] + params[-1][1])

    rng = np.random.default_rng(1)
    params = [
        (rng.standard_normal((m, n), np.float32) / m**0.5, rng.standard_normal(n, np.float32))
        for m, n in zip(WIDTHS, WIDTHS[1:])
    ]
    batches = [rng.standard_normal((size, WIDTHS[0]), np.float32) for size in SIZES]
    jax.jit(lambda x: jax.nn.relu(x) + 1)(
        np.ones(3, np.float32)
    ).block_until_ready()  # start-up is not what is measured
    return mlp, *jax.block_until_ready(jax.device_put((params, batches)))


def first_pass(way):
    jax = importlib.import_module(WAYS[way])
    mlp, params, batches = prepare(jax)
    compiled, handler = [], logging.Handler()
    handler.emit = lambda record: compiled.append(record.getMessage().startswith("Compiling"))
    logging.getLogger(WAYS[way]).handlers = [handler]
    start = time.perf_counter()
    with jax.log_compiles(way != "jax"):
        function = (
            jax.jit(mlp, compiler_options={"symbolic_shapes": (None, "b, _")}) if way == "symbolic" else jax.jit(mlp)
        )
        results = [function(params, x).block_until_ready() for x in batches]
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "compilations": sum(compiled), "results": np.concatenate(results).tolist()}


def steady():
    """For each size, the seconds that one call takes with the shared code and with its own."""
    import cotan

    mlp, params, batches = prepare(cotan)
    functions, times = [cotan.jit(mlp, compiler_options={"symbolic_shapes": (None, "b, _")}), cotan.jit(mlp)], []
    for x in batches:
        samples = [[], []]
        for _ in range(5):
            for function, found in zip(functions, samples):
                for _ in range(6):
                    start = time.perf_counter()
                    function(params, x).block_until_ready()
                    found.append(time.perf_counter() - start)
        times.append([statistics.median(found) for found in samples])
    return times


def in_new_process(part):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "JAX_PLATFORMS": "cpu"}
        done = subprocess.run(
            [sys.executable, __file__, "--part", part], env=environment, check=True, stdout=subprocess.PIPE
        )
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2, help="the best round counts")
    parser.add_argument("--part", choices=[*WAYS, "steady"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return print(json.dumps(steady() if options.part == "steady" else first_pass(options.part)))
    rounds = [{way: in_new_process(way) for way in WAYS} for _ in range(options.rounds)]
    best = {way: min(found[way]["seconds"] for found in rounds) for way in WAYS}
    for way, library in WAYS.items():
        np.testing.assert_allclose(rounds[0][way]["results"], rounds[0]["jax"]["results"], atol=1e-3)
        count = f", {rounds[0][way]['compilations']} compiled" if library == "cotan" else ""
        print(f"all sizes, {way:8} {best[way]:7.3f} s, {best['jax'] / best[way]:5.1f} times sooner than JAX{count}")
    shared, own = np.array(in_new_process("steady")).T
    worst = np.argmax(shared / own)
    print(
        f"one pass over the sizes takes {1e3 * shared.sum():.2f} ms with one compilation and {1e3 * own.sum():.2f} ms with 50"
    )
    print(
        f"ratio {shared.sum() / own.sum():.2f}; the worst, at a batch of {SIZES[worst]}, is {shared[worst] / own[worst]:.2f}"
    )


if __name__ == "__main__":
    main()
