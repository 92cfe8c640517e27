import numpy as np
import pytest
from meshes import assert_trees_close, collectives, mesh_of, numbers, put

import cotan as jax
import cotan.numpy as jnp
from cotan import P, lax, typeof
from cotan.sharding import AxisType, auto_axes, explicit_axes, reshard

MESH = mesh_of(AxisType.Explicit, a=2, b=2)
X, W = numbers(4, 8), numbers(8, 6)


@pytest.fixture(autouse=True)
def mesh_in_force():
    with jax.set_mesh(MESH):
        yield


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: jnp.sin(x) + 1, "float32[4@a,8]"),
        (lambda x, w: x.T, "float32[8,4@a]"),
        (lambda x, w: x @ w, "float32[4@a,6@b]"),
        (lambda x, w: x.sum(0), "float32[8]"),
        (lambda x, w: x[:, 2], "float32[4@a]"),
        (lambda x, w: x.reshape(4, 2, 4), "float32[4@a,2,4]"),
        (lambda x, w: x[:, :1] * w[:1], "float32[4@a,6@b]"),
        (lambda x, w: jax.nn.softmax(x), "float32[4@a,8]"),
        (lambda x, w: lax.full_like(w, 1), "float32[8,6@b]"),
        (lambda x, w: jax.vmap(lambda row: row @ w)(x), "float32[4@a,6@b]"),
        (lambda x, w: lax.scan(lambda c, row: (c + row[:4, None], c), x, x.T)[0], "float32[4@a,8]"),
        (lambda x, w: lax.scan(lambda c, row: (c, 2 * row), 0, w)[1], "float32[8,6@b]"),
        (lambda x, w: jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), "float32[8,6@b]"),
        (lambda x, w: jax.grad(lambda x: x.mean())(x), "float32[4@a,8]"),
    ],
)
def test_types_say_where_results_are(function, expected):
    args = reshard((X, W), (P("a"), P(None, "b")))
    assert str(jax.make_jaxpr(function)(*args).out_avals[0]) == expected
    for result in (function(*args), jax.jit(function)(*args)):
        assert str(typeof(result)) == expected and result.sharding.spec == typeof(result).sharding.spec
        assert_trees_close(result, function(jnp.asarray(X), jnp.asarray(W)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_ambiguous_results_are_errors(wrap):
    x = reshard(numbers(4, 4), P("a"))
    with pytest.raises(TypeError, match="illegally sharded"):
        wrap(lambda x: x + x.T)(x)
    with pytest.raises(TypeError, match="incompatible shardings"):
        wrap(lambda x: x + reshard(x, P("b")))(x)
    with pytest.raises(TypeError, match="ambiguous.*out_sharding"):
        wrap(lambda x: x.T @ x)(x)
    with pytest.raises(TypeError, match="indexed axis is split"):
        wrap(lambda x: x[jnp.array([0, 3])])(x)
    with pytest.raises(AssertionError, match="Auto axes"):
        wrap(lambda x: lax.with_sharding_constraint(x, P("b")))(x)


def test_out_sharding_settles_them():
    x = reshard(X, P("a"))
    gram = lambda x: jnp.matmul(x.T, x, out_sharding=P("a"))
    assert collectives(gram, x) == ["reduce-scatter f32[2,4,8]"]
    assert str(typeof(gram(x))) == "float32[8@a,8]"
    assert_trees_close(jax.jit(jax.grad(lambda x: gram(x).sum()))(x), jax.grad(lambda x: (x.T @ x).sum())(X))


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda **kw: jax.random.normal(KEY, (4, 8), **kw),
        lambda **kw: jax.nn.initializers.lecun_normal()(KEY, (4, 8), **kw),
        lambda **kw: lax.broadcasted_iota(np.int32, (4, 8), 1, **kw),
        lambda **kw: jnp.asarray(W).at[np.array([3, 1])].get(**kw),
        lambda **kw: lax.reshape(X, (8, 4), **kw),
        lambda **kw: lax.broadcast(X[0], (2,), **kw),
        lambda **kw: lax.reduce_sum(X[None], (0,), **kw),
        lambda **kw: jnp.ones((2, 4), **kw),
        lambda **kw: jax.random.gumbel(KEY, (2, 4), **kw),
        lambda **kw: jnp.einsum("ab,bc->ac", X, W, **kw),
    ],
)
def test_functions_that_take_out_sharding(make):
    for result in (make(out_sharding=P(None, "b")), jax.jit(lambda: make(out_sharding=P(None, "b")))()):
        assert typeof(result).sharding.spec == P(None, "b")
        assert_trees_close(result, make())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_switching_between_kinds_of_axis(wrap):
    square = numbers(4, 4)
    result = wrap(auto_axes(lambda x: x + x.T, out_sharding=P("b")))(reshard(square, P("a")))
    assert str(typeof(result)) == "float32[4@b,4]"
    assert_trees_close(result, square + square.T)
    summed = wrap(jax.shard_map(lambda x: lax.psum(x, "a"), out_specs=P(None, "b")))(reshard(X, P("a", "b")))
    assert str(typeof(summed)) == "float32[2,8@b]"
    assert_trees_close(summed, X[:2] + X[2:])
    seen, auto = [], mesh_of(a=2, b=2)
    with jax.set_mesh(auto):
        f = explicit_axes(lambda x: seen.append(str(typeof(x))) or x.T, axes="b", in_sharding=P(None, "b"))
        result = wrap(f)(put(X, auto, "a"))
    assert seen == ["float32[4,8@b]"] and str(typeof(result)) == "float32[8,4]"
    assert_trees_close(result, X.T)


def test_the_bodies_of_vmap_and_scan_see_shardings():
    seen, x = [], reshard(X, P("a", "b"))
    jax.vmap(lambda row: seen.append(str(typeof(row))) or row)(x)
    lax.map(lambda row: seen.append(str(typeof(row))) or row, x.T)
    assert seen == ["float32[8@b]", "float32[4@a]"]


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: jnp.zeros_like(jax.eval_shape(lambda x: x.sum(1), x)), "8@x"),
        (lambda x: jnp.ones_like(jax.ShapeDtypeStruct((4, 8), "float32", sharding=P(None, "x"))), "4,8@x"),
        (lambda x: jnp.concatenate([x, x[::-1]]), "16@x,4"),
        (lambda x: jnp.pad(jnp.tile(x, (1, 2)), ((4, 0), (0, 0))), "12@x,8"),
        (jax.vmap(lambda row: jnp.ones(2), out_axes=1), "2,8@x"),
        (lambda x: lax.cond(True, jnp.sin, jnp.cos, x), "8@x,4"),
        (jax.checkpoint(jnp.sin), "8@x,4"),
        (lambda x: lax.with_sharding_constraint(x, P("x")), "8@x,4"),
    ],
)
@pytest.mark.parametrize("stage", [jax.jit, lambda f: f])
def test_results_stay_split_in_type_and_in_fact(f, expected, stage):
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        found = stage(f)(jax.reshard(np.ones((8, 4), np.float32), P("x")))
    assert str(jax.typeof(found)) == f"float32[{expected}]"
    assert found.addressable_shards[0].data.size == found.size // 4
