#!/usr/bin/env python3
"""Compare Cotan with JAX on the same programs, in one run.

    compare.py [NAME ...] [--peer-python PATH] [--rounds N] [--warm] [--json FILE]

Each program runs in a fresh process per library and round, the libraries taking turns; the best round counts.
Every ratio is JAX's figure over Cotan's, so above 1 Cotan wins. A result that differs from JAX's fails the run.
JAX against itself gives a mean within 5% of 1, and most rows from 0.7 to 1.5: rerun a close row with more rounds.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TOLERANCE = 2e-4  # of the largest magnitude in each output


def seconds_per_call(call, budget=0.5):
    call()
    samples, stop = [], time.perf_counter() + budget
    while len(samples) < 5 or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure(suite, name, outputs):
    """Time one program in this process. `first` is trace + compile + one run."""
    start = time.perf_counter()
    from library import WORKLOADS, jax, jnp

    jax.jit(lambda x: x * 2 + 1)(jnp.ones(3)).block_until_ready()
    if name == "start_up":
        return {"run": time.perf_counter() - start}
    from overheads import OVERHEADS

    if name in OVERHEADS:
        call = OVERHEADS[name]()
        np.savez(outputs, np.asarray(call()))
        return {"run": seconds_per_call(call)}
    importlib.import_module(suite)
    function, args = WORKLOADS[name]()
    function, args = jax.jit(function), jax.block_until_ready(jax.device_put(args))
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    first = time.perf_counter() - start
    run = seconds_per_call(lambda: jax.block_until_ready(function(*args)))
    # Not getrusage, whose peak a child inherits from its parent.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    np.savez(outputs, *map(np.asarray, jax.tree.leaves(result)))
    return {"run": run, "first": first, "memory": peak}


def child(python, library, *args, warm=False):
    with tempfile.TemporaryDirectory() as cache:
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        env |= {"BENCH_LIBRARY": library, "XDG_CACHE_HOME": cache}
        if warm and library == "jax":
            env |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        for _ in range(1 + warm):
            done = subprocess.run([python, __file__, *args], env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{library}: {(done.stderr.strip().splitlines() or [done.returncode])[-1]}")
    return json.loads(done.stdout.splitlines()[-1])


def check_agreement(ours, theirs):
    if len(ours.files) != len(theirs.files):
        raise RuntimeError("the number of outputs differs")
    for key in theirs.files:
        a, b = ours[key], theirs[key]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise RuntimeError(f"{key} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}")
        close = np.abs(a - b).max() <= TOLERANCE * np.abs(b).max() if b.dtype.kind in "fc" else np.array_equal(a, b)
        if not close:
            raise RuntimeError(f"{key} has wrong values")


def compare(name, options):
    sides = [(sys.executable, options.library), (options.peer_python, "jax")]
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{side}.npz") for side in range(2)]
        words = "--suite", options.suite, "--measure", name
        rounds = [
            [child(*side, *words, str(file), warm=options.warm) for side, file in zip(sides, files)]
            for _ in range(options.rounds)
        ]
        if files[1].exists():
            check_agreement(*map(np.load, files))
    return [{key: min(r[side][key] for r in rounds) for key in rounds[0][side]} for side in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="programs, or the groups 'compiled' and 'overheads'")
    parser.add_argument("--library", default="cotan")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has JAX")
    parser.add_argument("--suite", default="workloads", help="the module that defines the programs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="fill each library's disk cache first")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--groups", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.suite, *options.measure)))
    if options.groups:
        importlib.import_module(options.suite)
        from library import WORKLOADS
        from overheads import OVERHEADS

        return print(json.dumps({"compiled": list(WORKLOADS), "overheads": ["start_up", *OVERHEADS]}))

    groups = child(options.peer_python, "jax", "--suite", options.suite, "--groups")
    names = [name for word in options.names or groups for name in groups.get(word, [word])]
    results, failed = {}, []
    print(
        f"{'':28}{'cotan ms':>11}{'jax ms':>11}{'run':>8}{'cotan first':>13}{'jax first':>11}{'first':>8}{'memory':>8}"
    )
    for name in names:
        try:
            ours, theirs = compare(name, options)
        except RuntimeError as error:
            failed.append(name)
            print(f"{name:28}FAILED {error}", flush=True)
            continue
        ratio = {key: theirs[key] / ours[key] for key in ours}
        results[name] = {"cotan": ours, "jax": theirs, "ratio": ratio}
        line = f"{name:28}{ours['run'] * 1e3:11.4f}{theirs['run'] * 1e3:11.4f}{ratio['run']:8.2f}"
        if "first" in ours:
            line += (
                f"{ours['first'] * 1e3:13.0f}{theirs['first'] * 1e3:11.0f}{ratio['first']:8.2f}{ratio['memory']:8.2f}"
            )
        print(line, flush=True)
    if options.json:
        options.json.write_text(json.dumps({"results": results, "failed": failed}, indent=1))
    compiled = [result["ratio"] for result in results.values() if "first" in result["ratio"]]
    if compiled:
        means = ", ".join(f"{key} {statistics.geometric_mean(r[key] for r in compiled):.2f}" for key in compiled[0])
        print(f"geometric means over {len(compiled)}: {means}; worst run {min(r['run'] for r in compiled):.2f}")
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
