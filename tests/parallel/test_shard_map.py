import numpy as np
import pytest
from meshes import assert_trees_close, collectives, mesh_of, numbers, put

import cotan as jax
import cotan.numpy as jnp
from cotan import P, lax

LINE, GRID = mesh_of(d=4), mesh_of(a=2, b=2)
HALVES = [[0, 2], [3, 1]]

# Each maps a (4, 4) block to a block, and is also run with vmap in place of devices.
BODIES = {
    "psum": lambda x, n: lax.psum(x**2, n) * x,
    "pmean": lambda x, n: x - lax.pmean(x, n),
    "pmax": lambda x, n: lax.pmax(x, n) * x + lax.pmin(x, n),
    "all_gather": lambda x, n: lax.all_gather(x, n, axis=1)[:, 1] * x,
    "all_gather tiled": lambda x, n: lax.all_gather(x, n, tiled=True)[3:7] * x,
    "all_gather invarying": lambda x, n: lax.all_gather(x, n, to="invarying")[2] * x,
    "psum_scatter": lambda x, n: lax.psum_scatter(x**2, n, scatter_dimension=1) * x,
    "all_to_all": lambda x, n: lax.all_to_all(x, n, 1, 0) * x,
    "ppermute": lambda x, n: lax.ppermute(x, n, [(0, 1), (1, 3), (3, 0)]) * x,
    "axis_index": lambda x, n: x * lax.axis_index(n),
    "scan": lambda x, n: lax.scan(lambda c, r: (c * r + lax.psum(c, n), c), jnp.ones(4), jnp.tanh(x))[1],
    "shared carry": lambda x, n: x * lax.scan(lambda c, r: (lax.pmean(c * r, n), c), jnp.ones(4), x)[0],
    "cond": lambda x, n: lax.cond(lax.axis_index(n) < 2, lambda s: s * x, jnp.sin, lax.psum(x, n)),
    "remat": lambda x, n: jax.checkpoint(lambda y: jnp.sin(lax.psum(y, n)) * y)(x),
    "jit": lambda x, n: jax.jit(lambda s, y: jax.nn.relu(s) * y)(lax.psum(x, n), x),
}
GROUPED = {
    "psum groups": lambda x, n: lax.psum(x, n, axis_index_groups=HALVES) * x,
    "all_gather groups": lambda x, n: lax.all_gather(x, n, axis_index_groups=HALVES)[0] * x,
}


def emulated(body):
    return lambda x: jax.vmap(lambda block: body(block, "d"), axis_name="d")(x.reshape(4, 4, 4)).reshape(16, 4)


def with_gradient(f):
    return jax.jit(lambda x: (f(x), jax.grad(lambda x: jnp.sin(f(x)).sum())(x)))


@pytest.mark.parametrize("name", [*BODIES, *GROUPED])
@pytest.mark.parametrize("check_vma", [True, False])
def test_collectives_and_their_gradients_match_vmap(name, check_vma):
    body, x = (BODIES | GROUPED)[name], numbers(16, 4) / 2
    f = jax.shard_map(lambda x: body(x, "d"), mesh=LINE, in_specs=P("d"), out_specs=P("d"), check_vma=check_vma)
    assert_trees_close(with_gradient(f)(x), with_gradient(emulated(body))(x), 1e-4)


@pytest.mark.parametrize("name", BODIES)
def test_batches_over_two_axes(name):
    body, xs, both = BODIES[name], numbers(16, 3, 4) / 2, ("b", "a")
    f = jax.shard_map(lambda x: body(x, both), mesh=GRID, in_specs=P(both), out_specs=P(both))
    assert_trees_close(jax.vmap(f, 1)(xs), jax.vmap(emulated(body), 1)(xs), 1e-4)


def test_gradient_through_all_to_all():
    def body(rows):
        return lax.all_to_all(rows, "d", split_axis=1, concat_axis=0, tiled=True) ** 2 * (lax.axis_index("d") + 1)

    f = jax.shard_map(body, mesh=LINE, in_specs=P("d", None), out_specs=P(None, "d"))
    x, scale = np.arange(96, dtype=np.float32).reshape(8, 12), np.repeat([1, 2, 3, 4], 3)
    np.testing.assert_array_equal(f(x), x**2 * scale)
    assert f(x).sharding.spec == P(None, "d")
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda v: f(v).sum()))(x), 2 * x * scale)


@pytest.mark.parametrize("check_vma", [True, False])
def test_second_derivatives_of_shared_and_captured_values(check_vma):
    def sharded(w, v, x):
        body = lambda w, x: lax.psum(jnp.tanh(x @ w + v).sum(), "a") + w.sum()
        return jax.shard_map(body, mesh=GRID, in_specs=(P(), P("a")), out_specs=P(), check_vma=check_vma)(w, x)

    def derivatives(f):
        first = jax.grad(f, (0, 1, 2))
        second = jax.grad(lambda *args: sum(jnp.sum(g**2) for g in first(*args)), (0, 1, 2))
        return first(*args), second(*args), jax.jvp(f, args, args)

    args = numbers(3, 2), numbers(2), numbers(4, 3)
    assert_trees_close(derivatives(sharded), derivatives(lambda w, v, x: jnp.tanh(x @ w + v).sum() + w.sum()), 1e-4)


def ignoring_its_second(x):
    product = jax.custom_vjp(jnp.multiply)
    product.defvjp(lambda a, b: (a * b, None), lambda _, cotangent: (cotangent, None))
    return jax.vjp(product, x, x)[1](x)[1]


# Each gives zero, and is as free to differ between devices as its argument is.
ZEROS = {
    "grad": lambda x: jax.grad(lambda a, b: b)(x, x),
    "stop_gradient": jax.grad(lax.stop_gradient),
    "jvp": lambda x: jax.jvp(jnp.floor, (x,), (x,))[1],
    "linearize": lambda x: jax.linearize(lambda a: x, x)[1](x),
    "linear_transpose": lambda x: jax.linear_transpose(lambda a, b: b, x, x)(x)[0],
    "hessian": jax.hessian(lambda a: 2 * a),
    "custom_vjp": ignoring_its_second,
    "empty slice": lambda x: x[None][:0].sum(),
    "isinf of an integer": lambda x: jnp.isinf(x.astype("int32")).astype("float32"),
}


@pytest.mark.parametrize("name", ZEROS)
def test_a_gradient_with_respect_to_a_zero_of_each_device_is_not_summed(name):
    body = lambda x: jax.grad(jnp.multiply)(ZEROS[name](x[0]), x[0])[None]
    x = np.arange(4.0, dtype=np.float32)
    np.testing.assert_array_equal(jax.shard_map(body, mesh=LINE, in_specs=P("d"), out_specs=P("d"))(x), x)


def test_a_gradient_inside_is_summed_only_for_a_shared_value():
    x = np.arange(4.0, dtype=np.float32)

    def run(loss, prepare=lambda w: w, **options):
        body = lambda x: jax.grad(loss)(prepare(jnp.float32(1)), x[0])[None]
        return jax.shard_map(body, mesh=LINE, in_specs=P("d"), out_specs=P("d"), **options)(x).tolist()

    assert run(jnp.multiply) == [6] * 4
    assert run(jnp.add) == [4] * 4
    assert run(lambda w, x: lax.fori_loop(0, 2, lambda i, c: c + w * x, 0.0)) == [12] * 4
    assert run(lambda w, x: lax.cond(x > 1, lambda: w * x, lambda: w)) == [7] * 4
    assert run(jnp.multiply, lambda w: lax.pcast(w, "d", to="varying")) == [0, 1, 2, 3]
    assert run(jnp.multiply, check_vma=False) == [0, 1, 2, 3]


def test_custom_rules_inside():
    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (lax.ppermute(2 * g, "d", [(0, 1)]),))
    f = jax.shard_map(doubled_gradient, mesh=LINE, in_specs=P("d"), out_specs=P("d"))
    assert jax.grad(lambda x: f(x).sum())(jnp.ones(4)).tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x,
        lambda x: lax.psum(x, "a"),
        lambda x: lax.all_gather(x, ("a", "b")),
        lambda x: lax.axis_index("a"),
        lambda x: lax.fori_loop(0, 3, lambda i, c: (c[1], c[1] + x[0]), (0.0, 0.0))[0],
        lambda x: lax.while_loop(lambda i: i < x[0], lambda i: i + 1, 0.0),
        lambda x: lax.cond(x[0] > 0, lambda: 1, lambda: 2),
        lambda x: lax.cond(True, lambda: lax.axis_index("a"), lambda: 2),
    ],
)
def test_the_replication_check(body):
    with pytest.raises(ValueError, match="replication which can't be statically inferred"):
        jax.shard_map(body, mesh=GRID, in_specs=P(("a", "b")), out_specs=P())(jnp.ones(4))


def test_nested_and_over_some_axes():
    x, w = numbers(4, 8), numbers(8, 6)

    def inner(x, w):
        return jax.shard_map(lambda x, w: lax.psum(x @ w, "b"), in_specs=(P(None, "b"), P("b")), out_specs=P())(x, w)

    def automatic(x, w):
        return lax.with_sharding_constraint(x, P(None, "b")) @ w

    expected = jax.value_and_grad(lambda x, w: jnp.sin(x @ w).sum(), (0, 1))(x, w)
    for body in (inner, automatic):
        f = jax.shard_map(body, mesh=GRID, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
        assert_trees_close(jax.value_and_grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))(x, w), expected)
        assert collectives(f, x, w) == ["all-reduce f32[2,6]"]


def test_smap_spmd_axis_name_and_static_arguments():
    x = numbers(4, 6)
    with jax.set_mesh(GRID):
        assert_trees_close(
            jax.smap(lambda x: lax.psum(x, "a"), in_axes=1, out_axes=None, axis_name="a")(x), x[:, :3] + x[:, 3:]
        )
        f = jax.shard_map(lambda x, how: getattr(lax, how)(x, "b"), in_specs=(P("b"), None), out_specs=P())
        result = jax.vmap(lambda x: f(x, "pmax"), spmd_axis_name="a")(x)
    assert result.sharding.spec == P("a", None)
    assert_trees_close(result, np.maximum(x[:, :3], x[:, 3:]))


def test_other_dtypes_move():
    def rotated(x):
        body = lambda x: lax.all_gather(lax.ppermute(x, "d", [(n, (n + 1) % 4) for n in range(4)]), "d")[1]
        return jax.shard_map(body, mesh=LINE, in_specs=P("d"), out_specs=P("d"))(x)

    keys = jax.random.split(jax.random.key(0), 4)
    assert (jax.random.key_data(rotated(keys)) == jax.random.key_data(keys)[0]).all()
    for dtype in (bool, np.int8, jnp.bfloat16, np.complex64):
        assert rotated(jnp.array([1, 0, 0, 0], dtype)).tolist() == [1] * 4


def test_send_receive_and_ragged_exchange():
    def passed(x):
        token = lax.optimization_barrier(lax.psend(x, "d", [(0, 2)]))
        return lax.precv(token, jax.ShapeDtypeStruct((1,), x.dtype), "d", [(0, 2)])

    assert jax.shard_map(passed, mesh=LINE, in_specs=P("d"), out_specs=P("d"))(jnp.arange(5, 9)).tolist() == [
        0,
        0,
        5,
        0,
    ]
    tables = [[1, 2, 2, 3, 4, 0], [9] * 8, [0, 1, 0, 1], [1, 2, 1, 1], [0, 0, 1, 2], [1, 1, 2, 1]]
    body = lambda *args: lax.ragged_all_to_all(*args, axis_name="d")
    found = jax.shard_map(body, mesh=mesh_of(d=2), in_specs=P("d"), out_specs=P("d"))(*map(np.array, tables))
    assert found.tolist() == [1, 3, 9, 9, 2, 2, 4, 9]


def test_a_failing_or_straying_device_is_an_error_and_not_a_hang():
    def refuse(x):
        if x[0] == 2:
            raise KeyError("device two")
        return x

    def failing(x):
        return lax.psum(jax.pure_callback(refuse, x, x), "d")

    def straying(x):
        return lax.cond(x[0] > 1, lambda: lax.psum(x, "d"), lambda: x)

    for body, message in ((failing, "device two"), (straying, "reached a collective")):
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.shard_map(body, mesh=LINE, in_specs=P("d"), out_specs=P("d"))(jnp.arange(4))


def test_bad_specs():
    def run(x, **options):
        return jax.shard_map(jnp.sum, **{"mesh": LINE, "in_specs": P("d"), "out_specs": P("d")} | options)(x)

    with pytest.raises(ValueError, match=r"axis 0 .* \(6,\) .* 'd' of size 4"):
        run(jnp.ones(6))
    with pytest.raises(ValueError, match="too long"):
        run(jnp.ones(4))
    with pytest.raises(ValueError, match="may only name"):
        run(jnp.ones(4), in_specs=P("e"))
    with pytest.raises(ValueError, match="needs a mesh"):
        run(jnp.ones(4), mesh=None)
    with pytest.raises(TypeError, match="PartitionSpecs"):
        run(jnp.ones(4), in_specs="d")


def test_pmap():
    x, w = numbers(4, 3), numbers(3, 2)

    def step(w, x, power):
        return {"mean": lax.pmean(jax.grad(lambda w: jnp.sum((x @ w) ** power))(w), "i"), "own": x @ w}

    options = {"axis_name": "i", "out_axes": {"mean": None, "own": 1}}
    found = jax.pmap(step, in_axes=(None, 0, None), static_broadcasted_argnums=2, **options)(w, x, 3)
    assert_trees_close(found, jax.vmap(lambda x: step(w, x, 3), **options)(x))
    assert [shard.data.shape for shard in found["own"].addressable_shards] == [(2, 1)] * 4
    normalised = lambda x: x / lax.psum(x**2, "i")
    loss = lambda mapping: jax.grad(lambda x: jnp.sin(mapping(normalised, axis_name="i")(x)).sum())(x)
    assert_trees_close(loss(jax.pmap), loss(jax.vmap))
    nested = jax.pmap(jax.pmap(lambda x: lax.psum(x, ("i", "j")), "j"), "i")(put(x, GRID, "b"))
    assert_trees_close(nested, np.full((4, 3), x.sum()))
    assert_trees_close(jax.pmap(jnp.sin).lower(x).compile()(x), np.sin(x))
    with pytest.raises(ValueError, match="size 9.* 8 devices"):
        jax.pmap(jnp.sin)(jnp.ones(9))


def test_python_can_see_values_in_an_eager_call(capsys):
    mesh, seen = mesh_of(d=2), []

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def halved(x):
        jax.debug.callback(seen.append, x)
        while lax.psum(x.sum(), "d") > 2:
            x = x / 2
        print(x)
        return x

    assert halved(jnp.array([2.0, 6.0])).tolist() == [0.5, 1.5]
    assert capsys.readouterr().out == "On the device at {'d': 0}:\n[0.5]\nOn the device at {'d': 1}:\n[1.5]\n"
    assert halved(jnp.array([1.0, 2.0])).tolist() == [0.5, 1.0] and len(seen) == 4
    for refused in (jax.jit(halved), jax.shard_map(lambda x: x or x, mesh=mesh, in_specs=P("d"), out_specs=P("d"))):
        with pytest.raises(jax.errors.TracerBoolConversionError):
            refused(jnp.ones(2))


def test_auto_pcast_can_be_turned_off():
    def run(f):
        with jax.auto_pcast(False):
            return jax.shard_map(f, mesh=mesh_of(d=2), in_specs=(P("d"), P()), out_specs=P("d"))(np.ones(4), np.ones(2))

    assert run(lambda x, w: jax.nn.relu(x) * 2 + lax.pcast(w, "d", to="varying")).tolist() == [3] * 4
    for f in (jnp.add, lambda x, w: jnp.concatenate([x, w]), lambda x, w: lax.psum(w, "d")):
        with pytest.raises(ValueError, match="requires varying manual axes to match"):
            run(f)


def test_the_older_interface_and_numpy_constants():
    from cotan.experimental.shard_map import shard_map

    def f(x):
        assert lax.psum(np.arange(2), "d").tolist() == [0, 2]
        return x

    assert shard_map(f, mesh_of(d=2), P("d"), P(), check_rep=False)(np.arange(2)).tolist() == [0]
