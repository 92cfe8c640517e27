#!/usr/bin/env python3
"""Each single kernel's share of this machine's memory bandwidth or peak FLOP/s.

The bandwidth is that of a compiled negation that moves as many bytes, and so sits in the same level of cache. The peak
is that of a loop of multiply-adds in registers on every core. Each is timed in turn with the kernel.
"""

import ctypes
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import workloads  # noqa: F401
from library import WORKLOADS, jax, jnp

from cotan._backends.cpu import ir, linker, target

FLOPS = {
    "matmul": 2 * 1024**3,
    "convolution_grad": 3 * 2 * 16 * 32 * 32 * 64 * 9 * 64,
    "attention_grad": 7 * 2 * 8 * 1024 * 1024 * 64 // 2,  # seven products, on the causal half
}
STREAMING = (
    "gelu softmax layer_norm_grad column_moments transpose_add small_batched_matmul argsort cumsum segment_sum "
    "random_normal"
).split()


def peak_loop(flops):
    """A call that does this many operations as fast as the cores can."""
    host, threads, f = target.target_for("host"), target.thread_count(), ir.Function()
    kind = ir.vector_of("float", host.vector_bytes // 4)
    starts = [
        f.splat(f(f"sitofp i64 {f.add('%count', n)} to float"), "float", host.vector_bytes // 4) for n in range(13)
    ]
    with f.loop(0, "%count", 1, [(kind, x) for x in starts[1:]]) as loop:
        factors = f"{kind} {starts[0]}, {kind} {starts[0]}"
        loop.carried = [f(f"call {kind} @llvm.fma({factors}, {kind} {total})") for total in loop.carried]
    for total in loop.carried:
        f.do(f"store volatile {kind} {total}, ptr {f.alloca(kind, 1, 64)}")
    library = linker.link(linker.compile_texts([ir.define("peak", "i64 %count", f.body())], host), host, {}, ["peak"])
    function, pool = ctypes.CFUNCTYPE(None, ctypes.c_int64)(library["peak"]), ThreadPoolExecutor(threads)
    counts = [flops // (threads * 12 * host.vector_bytes // 2)] * threads
    return lambda library=library: list(pool.map(function, counts))


def in_turns(*calls):
    times = [[] for _ in calls]
    for _ in range(25):
        for call, found in zip(calls, times):
            jax.block_until_ready(call())
            start = time.perf_counter()
            jax.block_until_ready(call())
            found.append(time.perf_counter() - start)
    return map(statistics.median, times)


def row(name):
    function, args = WORKLOADS[name]()
    function, args = jax.jit(function), jax.device_put(args)
    if name in FLOPS:
        work, unit, limit = FLOPS[name], "GFLOP/s", peak_loop(FLOPS[name])
    else:
        work, unit = sum(x.nbytes for x in jax.tree.leaves((args, function(*args)))), "GB/s"
        negate, x = jax.jit(jnp.negative), jnp.ones(work // 8)

        def limit():
            return negate(x)

    ours, best = in_turns(lambda: function(*args), limit)
    return f"| `{name}` | {work / ours / 1e9:.3g} {unit} | {work / best / 1e9:.3g} {unit} | {best / ours:.0%} |"


if __name__ == "__main__":
    print("| kernel | reached | limit | share |\n|---|--:|--:|--:|")
    for name in [*STREAMING, *FLOPS]:
        print(row(name), flush=True)
