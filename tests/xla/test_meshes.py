"""Sharded programs on several PJRT devices, against the same programs on one CPU."""

import numpy as np
import pytest
from meshes import assert_trees_close, numbers, put

import cotan
import cotan.numpy as jnp
from cotan import P, lax
from cotan.sharding import AxisType, Mesh


@pytest.fixture
def mesh(xla_devices):
    # The order of the devices is not that of their numbers.
    return Mesh(np.reshape(xla_devices[::-1], (2, 4)), ("a", "b"))


def loss(weights, x):
    def layer(h, w):
        return jnp.tanh(h @ w), h.max()

    h, peaks = lax.scan(layer, x, weights)
    return cotan.nn.logsumexp(h, 1).mean() + peaks.sum()


AUTOMATIC = {
    "gradient": cotan.value_and_grad(loss),
    "reductions": lambda w, x: (x.prod(0), x.min(), (x > 2).any(), (x > -2).all(0), x.argmax(0), (x * 1j).sum(0)),
    "movement": lambda w, x: (jnp.sort(x, 0), x.T + w[0], x[::-1].cumsum(0), x.reshape(4, 16), x[x.argmin(0)]),
    "random": lambda w, x: x + cotan.random.normal(cotan.random.key(0), x.shape),
    "narrow": lambda w, x: [(x.astype(t) + x.astype(t).T).astype("float32") for t in ("bfloat16", "int4")],
}


@pytest.mark.parametrize("name", AUTOMATIC)
def test_automatic_shardings(name, mesh):
    w, x = numbers(3, 8, 8), numbers(8, 8, seed=1)
    found = cotan.jit(AUTOMATIC[name])(put(w, mesh, None, None, "b"), put(x, mesh, "a", "b"))
    assert all(y.devices() == set(mesh.devices.flat) for y in cotan.tree.leaves(found))
    assert_trees_close(found, AUTOMATIC[name](jnp.asarray(w), jnp.asarray(x)), 1e-4)


COLLECTIVES = {
    "psum": lambda x: lax.psum(x, ("a", "b")) + lax.pmean(x, "a"),
    "in groups": lambda x: lax.psum(x, "b", axis_index_groups=[[0, 3], [2, 1]]),
    "extremes": lambda x: lax.pmax(x, "b") - lax.pmin(x, "a"),
    "all_gather": lambda x: lax.all_gather(x, "b", axis=1, tiled=True),
    "psum_scatter": lambda x: lax.psum_scatter(x, "b"),
    "all_to_all": lambda x: lax.all_to_all(x, "b", 0, 1),
    "ppermute": lambda x: lax.ppermute(x, "b", [(0, 1), (1, 3)]) * lax.axis_index(("b", "a")),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_and_their_gradients(name, mesh):
    f, x = COLLECTIVES[name], numbers(2, 4, 4, 3)
    mapped = cotan.shard_map(
        lambda x: f(x[0, 0])[None, None], mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"), check_vma=False
    )
    vectorised = cotan.vmap(cotan.vmap(f, axis_name="b"), axis_name="a")

    def with_gradient(g):
        return cotan.jit(lambda x: (g(x), cotan.grad(lambda x: jnp.sin(g(x)).sum())(x)))

    assert_trees_close(with_gradient(mapped)(x), with_gradient(vectorised)(x), 1e-4)


def test_constraints_and_eager_operations(mesh):
    x, wanted = numbers(8, 8), cotan.NamedSharding(mesh, P("b", "a"))
    y = cotan.jit(lambda x: lax.with_sharding_constraint(x * 2, wanted))(put(x, mesh, "a")) + 1
    assert y.sharding == wanted
    for shard in y.addressable_shards:
        assert shard.data.device == shard.device
        np.testing.assert_allclose(shard.data, (x * 2 + 1)[shard.index], rtol=1e-6)


def test_explicit_axes_and_pmap(xla_devices):
    x = numbers(4, 4)
    with cotan.set_mesh(Mesh(np.array(xla_devices[:4]), ("a",), (AxisType.Explicit,))):
        y = cotan.jit(lambda x: jnp.dot(x.T, x, out_sharding=P("a")))(cotan.device_put(x, P("a")))
    assert_trees_close(y, x.T @ x)
    y = cotan.pmap(lambda row: lax.psum(row, "i"), "i", devices=xla_devices[4:])(x)
    assert y.devices() == set(xla_devices[4:])
    assert_trees_close(y, np.tile(x.sum(0), (4, 1)))


def test_a_donated_argument_gives_its_memory_to_the_result(mesh):
    def addresses(x):
        return [block.buffer().unsafe_buffer_pointer() for block in x.blocks().values()]

    step, x = cotan.jit(lambda x: x + 1, donate_argnums=0), put(numbers(8, 8), mesh, "a", "b")
    before, y = addresses(x), step(x)
    assert x.is_deleted() and addresses(y) == before
    shard = y.addressable_shards[0]
    step(y).block_until_ready()
    assert_trees_close(shard.data, numbers(8, 8)[shard.index] + 1)


def test_stages(mesh):
    x = put(numbers(8, 8), mesh, "a", "b")
    lowered = cotan.jit(lambda x: x.sum(1)).lower(x)
    assert "stablehlo.all_reduce" in lowered.as_text() and "num_replicas = 8" in lowered.as_text()
    compiled = lowered.compile()
    assert "all-reduce(" in compiled.as_text() and compiled.memory_analysis().argument_size_in_bytes == 32
    assert_trees_close(compiled(x), numbers(8, 8).sum(1))


def test_callbacks_see_the_callers_options(mesh):
    def body(x):
        return cotan.pure_callback(lambda y: y + jnp.array(1e-12), x, x)

    with cotan.enable_x64(True):
        y = cotan.jit(cotan.shard_map(body, mesh=mesh, in_specs=P("b"), out_specs=P("b"), check_vma=False))(np.ones(4))
    np.testing.assert_array_equal(y, np.ones(4) + 1e-12)


def test_a_callback_that_fails_on_one_device_stops_none(mesh):
    def fail(index):
        if index == 2:
            raise KeyError("third")

    def body(x):
        cotan.debug.callback(fail, lax.axis_index("b"))
        return lax.psum(x, "b")

    with pytest.raises(cotan.errors.JaxRuntimeError, match="third"):
        cotan.jit(cotan.shard_map(body, mesh=mesh, in_specs=P("b"), out_specs=P()))(numbers(4))
