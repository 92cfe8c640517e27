#!/usr/bin/env python3
"""Show that long attention never holds its scores, that a mask's cost follows its blocks, and what Pallas costs.

    attention.py [memory | blocks | pallas]

Each row of the first table runs in a process of its own, so that the peak is its own.
"""

import re
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
from library import normal

import cotan as jax
import cotan.numpy as jnp
from cotan.experimental import pallas as pl
from cotan.toolkit import kernels

LENGTH, HEADS, WIDTH, BLOCK = 8192, 2, 64, 128
SHAPE, MB = (LENGTH, LENGTH), 1 << 20


def splash():
    return jax.vmap(kernels.make_splash_mha(kernels.CausalMask(SHAPE) | kernels.LocalMask(SHAPE, (0, 0), 500)))


# Each gives a function and whether its heads come before its rows.
ATTENTIONS = {
    "nn.dot_product_attention": lambda: (lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), False),
    "efficient_attention": lambda: (kernels.efficient_attention, False),
    "flash_attention": lambda: (lambda *qkv: kernels.flash_attention(*qkv, sm_scale=0.125, causal=True), True),
    "splash": lambda: (splash(), True),
}


def with_gradient(attention):
    return jax.grad(lambda *qkv: (attention(*qkv) ** 2).sum(), (0, 1, 2))


def milliseconds(functions, *args):
    """Each function's best time over some rounds, in which they take turns."""
    calls = [lambda f=f: jax.block_until_ready(f(*args)) for f in map(jax.jit, functions)]
    return 1e3 * np.min([[timeit.timeit(call, number=1) for call in calls] for _ in range(10)], 0)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def one_row(name, mode):
    attention, heads_first = ATTENTIONS[name]()
    shape = (1, HEADS, LENGTH, WIDTH) if heads_first else (1, LENGTH, HEADS, WIDTH)
    args = jax.device_put([normal(*shape, scale=0.3) for _ in range(3)])
    compiled = jax.jit(with_gradient(attention) if mode == "gradient" else attention).lower(*args).compile()
    before = resident("VmRSS")
    jax.block_until_ready(compiled(*args))
    planned, peak = compiled.memory_analysis().temp_size_in_bytes, resident("VmHWM") - before
    print(f"| `{name}` | {mode} | {planned / MB:.0f} | {peak / MB:.0f} |")
    if max(planned, peak) >= 4 * LENGTH**2:
        sys.exit("That is room for one head's scores.")


def memory():
    print(f"Length {LENGTH}, {HEADS} heads of {WIDTH}. The scores would take {4 * HEADS * LENGTH**2 // MB} MB.\n")
    print("| attention | pass | planned temporaries, MB | rise in peak memory, MB |\n|---|---|--:|--:|", flush=True)
    for name in ATTENTIONS:
        for mode in "forward", "gradient":
            subprocess.run([sys.executable, __file__, "one_row", name, mode], check=True)


def blocks():
    masks = {"full": kernels.FullMask(SHAPE), "causal": kernels.CausalMask(SHAPE)}
    masks |= {f"local, {n} back": kernels.LocalMask(SHAPE, (n, 0)) for n in (2048, 512, 128)}
    masks["two local bands"] = kernels.LocalMask(SHAPE, (128, 0)) | kernels.LocalMask(SHAPE, (128, 0), -4096)
    args = jax.device_put([normal(HEADS, LENGTH, WIDTH, scale=0.3) for _ in range(3)])
    attentions = list(map(kernels.make_splash_mha, masks.values()))
    times = milliseconds([*attentions, *map(with_gradient, attentions)], *args).reshape(2, -1)
    print(
        "| mask | blocks kept | forward, ms | µs a block | with gradient, ms | µs a block |\n|---|--:|--:|--:|--:|--:|"
    )
    for (name, mask), pair in zip(masks.items(), times.T):
        kept = HEADS * np.count_nonzero(kernels.process_mask(mask, (BLOCK, BLOCK)).block_mask)
        print(f"| {name} | {kept} | " + " | ".join(f"{ms:.1f} | {1e3 * ms / kept:.0f}" for ms in pair) + " |")


def matmul_kernel(x, y, out):
    @pl.when(pl.program_id(2) == 0)
    def _():
        out[...] = jnp.zeros_like(out)

    out[...] += x[...] @ y[...]


def softmax_kernel(x, out):
    weights = jnp.exp(x[...] - x[...].max(1, keepdims=True))
    out[...] = weights / weights.sum(1, keepdims=True)


def pallas():
    x, size = jnp.asarray(normal(2048, 2048)), 256
    left, right, out = (
        pl.BlockSpec((size, size), f) for f in (lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j))
    )
    matmul = pl.pallas_call(matmul_kernel, x, grid=(len(x) // size,) * 3, in_specs=[left, right], out_specs=out)
    rows = pl.BlockSpec((8, len(x)), lambda i: (i, 0))
    softmax = pl.pallas_call(softmax_kernel, x, grid=len(x) // 8, in_specs=[rows], out_specs=rows)
    print("| 2048 x 2048 | Pallas kernel, ms | built in, ms |\n|---|--:|--:|")
    for name, kernel, built_in, args in (
        ("matmul", matmul, jnp.matmul, (x, x)),
        ("softmax", softmax, jax.nn.softmax, (x,)),
    ):
        np.testing.assert_allclose(kernel(*args), built_in(*args), atol=1e-3, rtol=1e-3)
        print("| {} | {:.1f} | {:.1f} |".format(name, *milliseconds([kernel, built_in], *args)))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {f.__name__: f for f in (memory, blocks, pallas, one_row)}[sys.argv[1]](*sys.argv[2:])
    else:
        for table in memory, blocks, pallas:
            table()
            print()
