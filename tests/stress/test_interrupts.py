"""Ctrl-C stops compiled code, wherever its loop is, and leaves the process usable."""

from processes import python

SOURCE = """
import signal
from cotan import lax

def doubling(x):  # which never ends unless x is negative
    return lax.while_loop(lambda x: x >= 0, lambda x: x * 2, x)

def counting(x):
    return lax.while_loop(lambda y: y < 3000, lambda y: y + 1, jnp.minimum(x, 0))

def last_is_stuck(x):
    return -jnp.ones(4096).at[-1].set(-x)

LOOPS = {
    "plain": doubling,
    "batched": lambda x: jax.vmap(doubling)(jnp.full(4096, x))[-1],
    "stuck on another thread": lambda x: jax.vmap(doubling)(last_is_stuck(x))[-1],
    "mapped": lambda x: lax.map(lambda y: doubling(jnp.sin(jnp.full(999, y)).max()), last_is_stuck(x))[-1],
    "nested": lambda x: lax.while_loop(lambda x: x >= 0, lambda x: counting(x) / 3000, x),
    "large steps": lambda x: lax.while_loop(lambda m: m[0, 0] >= 0, lambda m: m @ m, jnp.full((300, 300), x))[0, 0],
    "counted": lambda x: lax.cond(x < 0, lambda: x, lambda: lax.fori_loop(0, 2**31 - 1, lambda _, y: counting(y), x)),
    "long": lambda x: lax.cond(x < 0, lambda: x, lambda: lax.fori_loop(0, 2**31 - 1, lambda _, y: jnp.tan(y), x)),
}
"""
ON_A_MESH = """
import signal
from cotan import lax
from cotan.sharding import PartitionSpec as P

def on_each(step, starts):
    def block(x):
        x = jnp.where(jnp.array(starts)[lax.axis_index("i")], x, -1)
        return lax.pmax(lax.while_loop(lambda x: x >= 0, step, x), "i")
    return jax.shard_map(block, mesh=jax.make_mesh((3,), ("i",)), in_specs=P(), out_specs=P())

LOOPS = {
    "all": on_each(lambda x: x * 2, [True, True, True]),
    "the first": on_each(lambda x: x * 2, [True, False, False]),
    "the last": on_each(lambda x: x * 2, [False, False, True]),
    "together": on_each(lambda x: lax.psum(x, "i"), [True, True, True]),
}
"""
INTERRUPTING = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for name, loop in LOOPS.items():
    compiled = jax.jit(loop)
    before = compiled(-1.0).item()
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        compiled(1.0).block_until_ready()
    except KeyboardInterrupt:
        print(name, compiled(-1.0) == before, flush=True)
"""


def test_endless_loops_can_be_interrupted():
    lines = python(SOURCE + INTERRUPTING, COTAN_NUM_THREADS="2").splitlines()
    assert len(lines) == 8 and all(line.endswith("True") for line in lines), lines


def test_every_device_of_a_mesh_is_interrupted():
    # The process cannot end while a device is still running.
    lines = python(ON_A_MESH + INTERRUPTING, XLA_FLAGS="--xla_force_host_platform_device_count=3").splitlines()
    assert len(lines) == 4 and all(line.endswith("True") for line in lines), lines
