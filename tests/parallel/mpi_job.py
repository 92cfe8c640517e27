"""What each process of the jobs in `test_mpi.py` runs."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotan as jax
import cotan.numpy as jnp
from cotan import NamedSharding, P, lax
from cotan.experimental import multihost_utils
from cotan.sharding import Mesh

jax.distributed.initialize()
rank, count = jax.process_index(), jax.process_count()
mesh = Mesh(jax.devices()[::-1], "d")
rows = NamedSharding(mesh, P("d"))


def collectives(x):
    ring = [(n, n + 1) for n in range(count - 1)]
    return {
        "sums": lax.psum((x, x.astype(jnp.int8), x.astype(jnp.bfloat16), x * 1j, x[0] > 3), "d"),
        "extremes": (lax.pmax(jnp.where(x == 5, jnp.nan, x), "d"), lax.pmin(x, "d")),
        "gathered": lax.all_gather(x * lax.axis_index("d"), "d", axis=1),
        "scattered": lax.psum_scatter(x, "d", tiled=True),
        "exchanged": lax.all_to_all(x, "d", 0, 0, tiled=True),
        "grouped": lax.psum(x, "d", axis_index_groups=[range(0, count, 2), range(1, count, 2)]),
        "passed": lax.scan(lambda c, _: (lax.ppermute(c, "d", ring) + 1, c), x, length=3)[1],
    }


def values():
    assert (jax.device_count(), jax.local_devices()) == (count, [jax.devices()[rank]])
    whole = np.arange(4.0 * count, dtype=np.float32).reshape(count, 4)
    place = count - 1 - rank
    x = jax.make_array_from_process_local_data(rows, whole[place : place + 1])
    assert x.shape == whole.shape and not x.is_fully_addressable and float(x.sum()) == whole.sum()
    body = lambda x: jax.tree.map(lambda y: y[None], collectives(x[0]))
    found = multihost_utils.process_allgather(jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, jax.vmap(collectives, axis_name="d")(whole)))):
        np.testing.assert_array_equal(ours, theirs)
    local = multihost_utils.global_array_to_host_local_array(x, mesh, P("d"))
    assert local.tolist() == [whole[place].tolist()]
    assert multihost_utils.host_local_array_to_global_array(local, mesh, P("d")).shape == whole.shape
    assert multihost_utils.broadcast_one_to_all(np.int32(rank + 7), is_source=rank == 1) == 8
    assert jax.pmap(lambda x: lax.psum(x, "i"), "i")(np.array([rank])).tolist() == [sum(range(count))]
    for refused, error in (
        (lambda: np.asarray(x), RuntimeError),
        (lambda: multihost_utils.assert_equal(rank), AssertionError),
    ):
        try:
            refused()
        except error:
            continue
        sys.exit("nothing was raised")
    multihost_utils.sync_global_devices("end")
    print("fine")


def total(columns=2):
    return jax.jit(lambda x: x.sum(0))(jax.make_array_from_process_local_data(rows, np.ones((1, columns))))


def fail():
    raise KeyError("a missing file")


def survival():
    reached = []
    for step in range(5):
        if (step, rank) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        reached.append(multihost_utils.reached_preemption_sync_point(step))
    assert reached == [False, False, True, False, False]

    with jax.thread_guard(True), pytest.raises(RuntimeError, match="thread guard"):
        total()
        ThreadPoolExecutor().submit(total).result()

    with multihost_utils.live_devices(jax.devices()) as live:
        assert live == jax.devices() and total().tolist() == [count] * 2
    with pytest.raises(KeyError if rank == 1 else multihost_utils.ProcessFailureError) as caught:
        with multihost_utils.live_devices(jax.devices()):
            rank == 1 and fail()
    assert rank == 1 or caught.value.failed_devices == {jax.devices()[1]}
    # The others are waiting in a program when this one fails.
    with pytest.raises(KeyError if rank == 1 else jax.errors.JaxRuntimeError):
        with multihost_utils.live_devices(jax.devices()):
            fail() if rank == 1 else total()

    if rank != 1:
        with multihost_utils.live_devices(jax.devices()) as live:
            rest = NamedSharding(Mesh(live, "d"), P("d"))
            assert float(jax.make_array_from_process_local_data(rest, np.ones(1)).sum()) == len(live) == count - 1
    print("fine")


FAULTS = {
    "raises": fail,
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "leaves": sys.exit,
    "differs": lambda: total(3),
}
if sys.argv[1] == "values":
    values()
elif sys.argv[1] == "survival":
    survival()
else:
    total()
    (FAULTS[sys.argv[1]] if rank == 1 else total)()
