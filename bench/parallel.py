#!/usr/bin/env python3
"""The transformer of `workloads.py` on several processes and devices.

    parallel.py [processes] [devices] [lowering] [--rounds N]

Each figure comes from a fresh process, the contestants taking turns, and the best round counts.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from compare import seconds_per_call

ROWS, LENGTH = 16, 128  # of a batch
SPLIT_BY_TENSOR = {"qkv": 1, "up": 1, "out": 0, "down": 0}


def sharded_step(mesh, strategy):
    """The jitted step, the parameters, and the shardings of those and of a batch."""
    import workloads
    from library import jax

    step, (params, _) = workloads.transformer_step()

    def sharding(path, x):
        axis = {"data": None, "sharded": 0, "tensor": SPLIT_BY_TENSOR.get(path[-1].key)}[strategy]
        return jax.NamedSharding(mesh, jax.P() if axis is None else jax.P(*[None] * axis, "devices"))

    of_params = jax.tree.map_with_path(sharding, params)
    of_batch = jax.NamedSharding(mesh, jax.P() if strategy == "tensor" else jax.P("devices"))
    return jax.jit(lambda *args: step(*args)[::2], out_shardings=(None, of_params)), params, of_params, of_batch


def train(strategy, devices):
    """The seconds that a step takes on some CPU devices or, if there are 0, on the processes of an MPI job."""
    from library import jax

    if devices == "0":
        jax.distributed.initialize()
    else:
        jax.config.update("jax_num_cpu_devices", int(devices))
    step, params, of_params, of_batch = sharded_step(jax.sharding.Mesh(jax.devices(), "devices"), strategy)
    tokens = np.random.default_rng(0).integers(0, 2048, (ROWS, LENGTH + 1), dtype=np.int32)
    args = jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
        (params, tokens),
        (of_params, of_batch),
    )
    loss = float(step(*args)[0])
    # With no time budget, every process makes the same number of calls.
    seconds = min(seconds_per_call(lambda: jax.block_until_ready(step(*args)), budget=0) for _ in range(2))
    return {"seconds": seconds, "loss": loss} if jax.process_index() == 0 else None


def lower(devices):
    from library import jax

    mesh = jax.sharding.AbstractMesh((int(devices),), ("devices",))
    step, params, of_params, of_batch = sharded_step(mesh, "data")
    params = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), params, of_params
    )
    start = time.perf_counter()
    lowered = step.lower(params, jax.ShapeDtypeStruct((2048, LENGTH + 1), "int32", sharding=of_batch))
    heading = lowered.as_text().splitlines()[0]
    return {"seconds": time.perf_counter() - start, "heading": heading}


def race(rounds, *contestants):
    """The best result of each contestant, which is a launcher, arguments for a worker, and an environment."""

    def run(launcher, args, environment):
        command = [*launcher, sys.executable, __file__, "--worker", *map(str, args)]
        done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)

    results = zip(*[[run(*contestant) for contestant in contestants] for _ in range(rounds)])
    best = [min(each, key=lambda result: result["seconds"]) for each in results]
    if not all(math.isclose(each.get("loss", 0), best[0].get("loss", 0), rel_tol=1e-4) for each in best):
        sys.exit(f"The losses differ: {best}")
    return best


def processes(rounds):
    mpiexec, alone = str(Path(sys.executable).with_name("mpiexec")), {"COTAN_NUM_THREADS": "1"}
    jobs = [([mpiexec, "-n", str(count)], ["train", "data", 0], alone) for count in (1, 2)]
    one, two = (ROWS * LENGTH / result["seconds"] for result in race(rounds, *jobs))
    print(f"tokens per second: one process {one:.0f}, two processes {two:.0f}, ratio {two / one:.2f} (target 1.7)")


def devices(rounds):
    for strategy in "data", "sharded", "tensor":
        jobs = [([], ["train", strategy, 2], {"BENCH_LIBRARY": name}) for name in ("jax", "cotan")]
        peer, ours = (1e3 * result["seconds"] for result in race(rounds, *jobs))
        print(f"{strategy} on two devices: JAX {peer:.0f} ms, Cotan {ours:.0f} ms, ratio {peer / ours:.2f} (target 1)")


def lowering(rounds):
    for result in race(rounds, *[([], ["lower", count], {}) for count in (4, 1024)]):
        print(f"lowering takes {1e3 * result['seconds']:.0f} ms: {result['heading']}")


def main():
    parts = {part.__name__: part for part in (processes, devices, lowering)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.worker:
        for name in options.parts or parts:
            parts[name](options.rounds)
    elif result := {"train": train, "lower": lower}[options.parts[0]](*options.parts[1:]):
        print(json.dumps(result))


if __name__ == "__main__":
    main()
