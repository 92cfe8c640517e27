#!/usr/bin/env python3
"""Compare Cotan with JAX on one GPU, and with the card's own limits.

    gpu.py [NAME ...] [--peer-python PATH] [--at-once N] [--simulated]

Each program runs in a fresh process for each library, with empty caches. `run` and `first` are JAX's time over Cotan's.
A result that differs from JAX's fails the run; a target that is missed is marked. With --simulated, tiny programs run
on the tests' simulated GPU against JAX on the CPU: that shows that this works, and its times mean nothing. With
--at-once, the processes of so many programs start and make their arguments together; they are still timed one at a time.
"""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TARGETS = {"memory": (0.85, "copy bandwidth"), "matmul": (0.95, "cuBLAS"), "step": (1.0, "JAX")}
FIRST_CALL_TARGET = 3.0
TOLERANCE = 2e-2  # of the largest magnitude in each output, since bfloat16 and TF32 round differently in each library
SAMPLE = 1 << 16  # elements of each output that are compared
GEMM = {"cublasCreate_v2": "p", "cublasSetStream_v2": "pp", "cublasGemmEx": "piiiiippiipiippiiii"}
SMALL = os.environ.get("BENCH_SMALL") == "1"
READY = "ready"


def seconds_per_call(call, wait):
    """Calls are queued ten at a time, so that this is the time of the GPU and not of waking the host."""
    rounds, calls, samples = (1, 2, []) if SMALL else (9, 10, [])
    for _ in range(1 + rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


def copy_bandwidth(jax):
    """Bytes read and written in a second by the driver's own copy."""
    x = jax.device_put(np.zeros(1 << (12 if SMALL else 28), np.float32))
    return 2 * x.nbytes / seconds_per_call(x.__copy__, jax.block_until_ready)


def cublas_seconds(a, b):
    """The time of `cublasGemmEx` on two square matrices, with none of Cotan's choices."""
    from cotan._backends.cuda.runtime.card import Event
    from cotan._backends.cuda.runtime.driver import check, cu
    from cotan._backends.cuda.runtime.libraries import binding, cublas

    library, card, n = binding.Library("cublas", GEMM), a.buffer().card, len(a)
    kind, one, zero = binding.DATA_TYPES[a.dtype.name][1], ctypes.c_float(1), ctypes.c_float(0)
    compute = cublas.C.CUBLAS_COMPUTE_32F_FAST_TF32 if a.dtype == np.float32 else cublas.C.CUBLAS_COMPUTE_32F
    with card:
        handle, out = binding.created(library.cublasCreate_v2), card.allocate(a.nbytes)
        library.cublasSetStream_v2(handle, int(card.stream))
        operands = ctypes.byref(one), b.buffer().address, kind, n, a.buffer().address, kind, n, ctypes.byref(zero)
        return seconds_per_call(
            lambda: library.cublasGemmEx(handle, 0, 0, n, n, n, *operands, out.address, kind, n, compute, -1),
            lambda _: check(cu.cuEventSynchronize(Event(card, card.stream).handle)),
        )


def measure(name, outputs):
    """Time one program in this process. `first` is trace + compile + one run."""
    from gpu_workloads import KINDS, PROGRAMS
    from library import NAME, jax, jnp, lax

    # Loading the compiler, cuBLAS and cuDNN is no part of either library's first call.
    warm_up = jax.jit(lambda a, x: (a @ a + 1, lax.conv(x, x, (1, 1), "SAME")))
    jax.block_until_ready(warm_up(jnp.ones((64, 64)), jnp.ones((8, 8, 3, 3))))
    (function, args), kind = PROGRAMS[name](), KINDS[name]
    function = jax.jit(function, donate_argnums=(0,) if kind == "step" else ())
    args = list(jax.block_until_ready(jax.device_put(args)))

    def call():
        if kind != "step":
            return function(*args)
        args[0], result = function(*args)
        return result

    print(READY, flush=True)
    input()
    start = time.perf_counter()
    results = jax.tree.leaves(jax.block_until_ready(call()))
    found = {"first": time.perf_counter() - start, "device": jax.devices()[0].device_kind}
    np.savez(outputs, *[np.asarray(x).ravel()[:: 1 + x.size // SAMPLE].astype(np.float64) for x in results])
    found["run"] = seconds_per_call(call, jax.block_until_ready)
    if NAME == "cotan" and kind == "memory":
        found["bandwidth"] = copy_bandwidth(jax)
        found["limit"] = sum(x.nbytes for x in (*args, *results)) / found["bandwidth"]
    if NAME == "cotan" and kind == "matmul":
        found["limit"] = cublas_seconds(*args)
    return found


class Child:
    """A process that prepares one program for one library, and waits to be told to time it."""

    def __init__(self, library, name, options):
        self.library, self.folder = library, tempfile.TemporaryDirectory()
        self.outputs, self.errors = Path(self.folder.name, "outputs.npz"), Path(self.folder.name, "errors")
        env = os.environ | dict.fromkeys(["XDG_CACHE_HOME", "CUDA_CACHE_PATH"], self.folder.name)
        env |= {"BENCH_LIBRARY": library, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        env |= {"BENCH_SMALL": "1", "JAX_PLATFORMS": "cpu"} if options.simulated else {"JAX_PLATFORMS": "cuda"}
        python = sys.executable if library == "cotan" else options.peer_python
        flags = ["--simulated"] * (options.simulated and library == "cotan")
        with self.errors.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "text": True}
            self.process = subprocess.Popen(
                [python, __file__, *flags, "--measure", name, self.outputs], env=env, **pipes
            )

    def wait_until_ready(self):
        next((line for line in self.process.stdout if line.strip() == READY), None)

    def measure(self):
        output = self.process.communicate("\n")[0]
        if self.process.returncode:
            raise RuntimeError(f"{self.library}: {' '.join(self.errors.read_text().strip().splitlines()[-2:])}")
        return json.loads(output.splitlines()[-1])


def prepared(names, options):
    """Each name with its two processes. No other process is busy meanwhile."""
    for first in range(0, len(names), options.at_once):
        batch = names[first : first + options.at_once]
        pairs = {name: [Child(library, name, options) for library in ("cotan", "jax")] for name in batch}
        for child in itertools.chain(*pairs.values()):
            child.wait_until_ready()
        yield from pairs.items()


def compare(pair):
    found = [child.measure() for child in pair]
    for ours, theirs in zip(*[np.load(child.outputs).values() for child in pair], strict=True):
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= TOLERANCE * np.abs(theirs).max():
            raise RuntimeError("the results differ")
    return found


def verdict(value, target, of):
    return f"{value:.2f} of {of}, target {target:.2f}: {'met' if value >= target else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has JAX for CUDA")
    parser.add_argument("--at-once", type=int, default=1, help="each takes about 4 GB, on the host and on the GPU")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        with contextlib.ExitStack() as stack:
            if options.simulated:
                sys.path.append(str(Path(__file__).parent.parent / "tests"))
                stack.enter_context(__import__("simulated_gpu").gpus())
            return print(json.dumps(measure(*options.measure)))
    from gpu_workloads import KINDS

    if unknown := set(options.names) - set(KINDS):
        parser.error(f"there is no program {', '.join(unknown)}; the programs are {', '.join(KINDS)}")
    rows, failed = [], []
    print(f"{'':22}{'cotan ms':>10}{'jax ms':>10}{'run':>7}{'cotan first':>13}{'jax first':>11}{'first':>7}")
    for name, pair in prepared(options.names or list(KINDS), options):
        try:
            ours, theirs = compare(pair)
        except RuntimeError as error:
            failed.append(name)
            print(f"{name:22}FAILED {error}", flush=True)
            continue
        rows.append(ours | {"ratio": theirs["first"] / ours["first"]})
        line = f"{name:22}{ours['run'] * 1e3:10.3f}{theirs['run'] * 1e3:10.3f}{theirs['run'] / ours['run']:7.2f}"
        line += f"{ours['first'] * 1e3:13.0f}{theirs['first'] * 1e3:11.0f}{rows[-1]['ratio']:7.2f}"
        if KINDS[name]:
            line += "  " + verdict(ours.get("limit", theirs["run"]) / ours["run"], *TARGETS[KINDS[name]])
        print(line, flush=True)
    if rows:
        first = statistics.geometric_mean(row["ratio"] for row in rows)
        print(f"speed of first calls, geometric mean: {verdict(first, FIRST_CALL_TARGET, 'JAX')}")
        copies = [f"; copy bandwidth {row['bandwidth'] / 1e9:.1f} GB/s" for row in rows if "bandwidth" in row]
        print(f"on {rows[0]['device']}{''.join(copies[:1])}")
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
