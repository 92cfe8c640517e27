import numpy as np
import pytest
from meshes import mesh_of, put

import cotan as jax
import cotan.numpy as jnp
from cotan import P, lax
from cotan.experimental import checkify

LINE = mesh_of(d=4)


def checked_root(x):
    checkify.check(x.min() >= 0, "got {}", x.min())
    return lax.psum(jnp.sqrt(x), "d")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_checkify_goes_into_per_device_code(wrap):
    for f in (jax.pmap(checked_root, "d"), jax.shard_map(checked_root, mesh=LINE, in_specs=P("d"), out_specs=P())):
        checked = wrap(checkify.checkify(f))
        error, total = checked(jnp.array([1.0, 4, 9, 16]))
        assert error.get() is None and total[0] == 10
        assert "got -9" in checked(jnp.array([1.0, 4, -9, -16]))[0].get()


def test_zeros_like_keeps_a_sharding():
    x = put(np.ones(8), LINE, "d")
    assert jnp.zeros_like(x).sharding == jnp.ones_like(x, int).sharding == x.sharding
