#!/usr/bin/env python3
"""How Cotan holds up over long runs and large programs.

    endurance.py [calls] [compilations] [size]

Each part runs in a fresh process, without the disk cache.
"""

import gc
import re
import subprocess
import sys
import time
from pathlib import Path

import cotan as jax
import cotan.numpy as jnp


def resident():
    """Megabytes."""
    gc.collect()
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def calls():
    step = jax.jit(lambda state, x: jax.tree.map(lambda w: jnp.tanh(w + x.mean()), state), donate_argnums=0)
    state, x, sizes = {"small": jnp.ones(8), "other": jnp.ones((3, 5))}, jnp.ones(4), []
    for _ in range(10):
        for _ in range(100_000):
            state = step(state, x + 1)
        sizes.append(f"{resident():.1f}")
    print("MB after each 100,000 jitted and eager calls:", *sizes)


def compilations():
    sizes = []
    for number in range(1, 5001):
        jax.jit(lambda x, number=number: (x * number).sum(0))(jnp.ones((number % 70 + 2, number // 70 + 1)))
        if number % 500 == 0:
            sizes.append(f"{resident():.0f}")
    print("MB after each 500 distinct compilations:", *sizes)


def chain(x, w, operations):
    for n in range(operations // 4):
        x = jnp.sin(x * (n % 97)) + x * 0.5
    return x


def layers(x, w, operations):
    for n in range(operations // 5):
        x = jnp.tanh(x @ w + n) - x.mean(0)
    return x


def fan(x, w, operations):
    return sum([(x[n % 16] * n).max() for n in range(operations // 5)])


def size():
    for program, shape in (chain, ()), (chain, (1000,)), (layers, (16, 16)), (fan, (16, 100)):
        seconds = []
        for operations in 10_000, 100_000:
            start = time.perf_counter()
            jax.jit(program, static_argnums=2)(jnp.ones(shape), jnp.eye(16), operations).block_until_ready()
            seconds.append(time.perf_counter() - start)
        print(
            f"{program.__name__} of shape {shape}: 10,000 operations take {seconds[0]:.1f} s, and 100,000 take "
            f"{seconds[1]:.1f} s, {seconds[1] / seconds[0]:.1f} times as long (target 15)",
            flush=True,
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    parts = {part.__name__: part for part in (calls, compilations, size)}
    if len(sys.argv) == 2:
        parts[sys.argv[1]]()
    else:
        for name in sys.argv[1:] or parts:
            subprocess.run([sys.executable, __file__, name], check=True)
