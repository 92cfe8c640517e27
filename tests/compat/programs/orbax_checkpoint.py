"""Save a Flax model with Orbax into the folder that the argument names, and restore it."""

import sys

import chex
import jax
import orbax.checkpoint as ocp
from flax import nnx

state = nnx.state(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(sys.argv[1], state)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(sys.argv[1], jax.tree.map(jax.numpy.zeros_like, state))
chex.assert_trees_all_equal(restored, state)
assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(restored))
