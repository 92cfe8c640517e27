import numpy as np
import pytest
from meshes import assert_trees_close, collectives, mesh_of, numbers

import cotan as jax
import cotan.numpy as jnp
from cotan import P, lax
from cotan.experimental.maps import SerialLoop, serial_loop, xmap

GRID = mesh_of(a=2, b=2)
X, W = numbers(8, 4), numbers(4, 12)


def product(**options):
    return xmap(lambda x, w: lax.pdot(x, w, "k"), (["i", "k"], ["k", "j"]), ["i", "j"], **options)


@pytest.mark.parametrize(
    "resources",
    [
        {},
        {"i": "a", "j": "b"},
        {"k": ("b", "a")},
        {"i": ("a", SerialLoop(2)), "k": "b"},
        {"i": "steps", "j": ("b", SerialLoop(3), SerialLoop(2))},
    ],
)
def test_resources_never_change_the_result(resources):
    with GRID, serial_loop("steps", 4):
        f = product(axis_resources=resources)
        assert_trees_close(f(X, W), X @ W)
        assert_trees_close(jax.grad(lambda x: jnp.sin(f(x, W)).sum())(X), np.cos(X @ W) @ W.T)


def test_mesh_resources_split_the_work():
    with GRID:
        f = product(axis_resources={"i": "a", "k": "b"})
        assert f(X, W).sharding.spec == P("a", None)
        assert collectives(f, X, W) == ["all-reduce f32[4,12]"]


def test_specs_named_shapes_and_nesting():
    def inner(x, y):
        assert (x.shape, x.named_shape, (x * y).named_shape) == ((), {"i": 4, "j": 8}, {"i": 4, "j": 8, "n": 3})
        return x * lax.axis_index("n") + y

    def outer(data):
        assert (data["x"].shape, data["x"].named_shape) == ((8,), {"i": 4})
        nested = xmap(inner, (["j"], ["n"]), {1: "n", 0: "j"})(data["x"], jnp.ones(3))
        return nested, lax.pmax(data["x"], "i"), 1.0

    found = xmap(outer, ({"x": {1: "i"}},), (["i", ...], [...], ["m"]), axis_sizes={"m": 2})({"x": X})
    assert_trees_close(found, (X.T[..., None] * np.arange(3) + 1, X.max(1), np.ones(2)))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (xmap(jnp.sin, ["i", "j"], ["i"]), TypeError, "axis 'j', which out_axes lacks"),
        (xmap(jnp.sin, ["i"], ["i"]), ValueError, "rank 2"),
        (xmap(jnp.sin, ["i", "i"], ["i"]), ValueError, "distinct names"),
        (xmap(jnp.sin, {-1: "i"}, ["i", ...]), ValueError, "negative"),
        (xmap(jnp.sin, ["i", ...], ["z", ...]), ValueError, "unknown names"),
        (xmap(jnp.sin, ["i", ...], ["i", ...], axis_sizes={"i": 3}), ValueError, "size 3"),
        (xmap(xmap(jnp.sin, ["i"], ["i"]), ["i", ...], ["i", ...]), ValueError, "already in use"),
        (xmap(jnp.sin, ["i", ...], ["i", ...], axis_resources={"i": "c"}), ValueError, "neither"),
        (xmap(jnp.sin, ["i", ...], ["i", ...], axis_resources={"i": SerialLoop(3)}), ValueError, "not divisible"),
        (xmap(jnp.sin, ["i", "j"], ["i", "j"], axis_resources={"i": "a", "j": "a"}), ValueError, "share a resource"),
        (xmap(lambda x: lax.psum(x, "i"), ["i", ...], [...], axis_resources={"i": SerialLoop(2)}), NameError, "serial"),
    ],
)
def test_errors(function, error, message):
    with GRID, pytest.raises(error, match=message):
        function(X)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "any", "count_nonzero"])
def test_reductions_take_names(name):
    reduce, expected, x = getattr(jnp, name), getattr(np, name), numbers(4, 3, 2)
    f = lambda x: (reduce(x, "i"), reduce(x, ("i", 1), keepdims=True))
    with GRID:
        found = xmap(f, ["i", ...], [...], axis_resources={"i": "a"})(x)
    assert_trees_close(found, (expected(x, 0), expected(x, (0, 2))[:, None]))


def test_einsum_takes_names():
    f = xmap(lambda x, w: jnp.einsum("i{k},{k,j}->i{j}", x, w), ({1: "k"}, ["k", "j"]), {1: "j"})
    assert_trees_close(f(X, W), X @ W)


RING = [(n, (n + 1) % 8) for n in range(7)]
GROUPS = [[0, 3, 5, 6], [1, 2, 4, 7]]


@jax.custom_jvp
def centred(x):
    return x - lax.pmean(x, "i")


centred.defjvp(lambda primals, tangents: (centred(*primals), tangents[0] - lax.pmean(tangents[0], "i")))


def everything(x, w):
    """`x` has the axis i, and `w` the axis j."""
    return {
        "reduced": (lax.psum(x * w, "i"), lax.pmean(x * w, ("j", "i")), lax.pmax(x, "i"), lax.psum(w, "i")),
        "index": (lax.axis_index("i"), lax.axis_index(("j", "i")), lax.psum(1, "i"), lax.axis_size("j")),
        "gathered": (lax.all_gather(x, "i", axis=1), lax.all_gather(x * w, ("j", "i"), tiled=True)),
        "exchanged": (lax.all_to_all(x, "i", 0, 0), lax.psum_scatter(x * w, "i"), lax.ppermute(x, "i", RING)),
        "grouped": (lax.pmean(x, "i", axis_index_groups=GROUPS), lax.all_gather(x, "i", axis_index_groups=GROUPS)),
        "called": jax.jit(lambda x: lax.scan(lambda c, _: (c + lax.pmin(c * w, "i"), c), x, length=2)[0])(x),
        "own gradient": jax.grad(lambda w: lax.psum(jnp.sin(centred(x) * w), "i").sum())(w),
        "custom": centred(x),
        "branched": lax.cond(lax.axis_index("i") < 1, lambda: lax.psum(x @ jnp.outer(w, x), "i"), lambda: w),
    }


@pytest.mark.parametrize(
    ("mesh", "resources"),
    [
        (GRID, {"i": "a", "j": "b"}),
        (GRID, {"i": ("b", "a")}),
        (mesh_of(j=2, i=4), {"i": "j", "j": "i"}),
        (mesh_of(j=2, i=4), {"i": "j"}),
    ],
)
def test_collectives_are_those_of_nested_vmaps(mesh, resources):
    x, w = numbers(8, 8), numbers(4, 8)
    nested = jax.vmap(jax.vmap(everything, (None, 0), axis_name="j"), (0, None), axis_name="i")
    mapped = xmap(everything, (["i", ...], ["j", ...]), ["i", "j", ...], axis_resources=resources)

    def with_gradient(f):
        loss = lambda x, w: sum(jnp.sin(y / 64).sum() for y in jax.tree.leaves(f(x, w)))
        return f(x, w), jax.jit(jax.grad(loss, (0, 1)))(x, w)

    expected = with_gradient(nested)
    with mesh:
        assert_trees_close(with_gradient(mapped), expected)


def test_a_loop_with_a_collective_runs_until_every_device_is_done():
    def count_up(n):
        return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] + lax.psum(c[0], "i")), (0, 0))[1]

    limits = np.array([1, 2, 5, 3])
    with GRID:
        found = xmap(count_up, ["i"], ["i"], axis_resources={"i": "a"})(limits)
    assert found.tolist() == jax.vmap(count_up, axis_name="i")(limits).tolist()


def test_it_is_a_shard_map_and_named_reductions_gather_nothing():
    f = xmap(lambda x: (jnp.sum(x, "i"), jnp.var(x, ("i", 0))), ["i", ...], [...], axis_resources={"i": "a"})
    with GRID:
        assert "shard_map" in str(jax.make_jaxpr(f)(X))
        assert {line.split()[0] for line in collectives(f, X)} == {"all-reduce"}


def shared(function):
    return xmap(function, (["i"], ["j"]), [...], axis_resources={"i": "a", "j": "a"})


def test_names_that_never_meet_may_share_a_resource():
    with GRID:
        found = shared(lambda x, y: jnp.sum(jax.jit(lambda x, y: lax.psum(x, "i") * y)(x, y), "j"))(X[:, 0], W[0])
    assert_trees_close(found, X[:, 0].sum() * W[0].sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: lax.psum(x * y, ("i", "j")),
        lambda x, y: lax.psum(lax.psum(y, "i"), "j"),
        lambda x, y: jax.jit(lambda x, y: jnp.sum(jnp.sum(x + y, "i"), "j"))(x, y),
        lambda x, y: lax.psum(lax.fori_loop(0, 2, lambda _, c: (x, lax.psum(c[0] * y, "j")), (0.0, 0.0))[1], "i"),
        lambda x, y: lax.psum(lax.cond(x > 0, lambda: lax.psum(y, "j"), lambda: 0.0), "i"),
    ],
)
def test_names_that_share_a_resource_may_not_meet_anywhere(function):
    with GRID, pytest.raises(ValueError, match="'i' and 'j' meet in one value"):
        shared(function)(X[:, 0], W[0])


@pytest.mark.parametrize("inner", [{}, {"j": "b"}, {"j": ("b", SerialLoop(2))}])
@pytest.mark.parametrize("outer", [{}, {"i": "a"}])
def test_nested_maps_see_each_others_names(outer, inner):
    def element(x, scale):
        assert (x.named_shape, (x * scale).named_shape) == ({"i": 8, "j": 4},) * 2
        return x * scale - lax.pmean(x, "i")

    def row(x):
        scale = x.sum()
        lax.map(lambda y: shapes.append((y * scale).named_shape), jnp.ones(2))
        return xmap(lambda y: element(y, scale), ["j"], ["j"], axis_resources=inner)(x)

    shapes = []
    with GRID:
        found = xmap(row, ["i", ...], ["i", ...], axis_resources=outer)(X)
    assert_trees_close(found, X * X.sum(1, keepdims=True) - X.mean(0))
    assert shapes == [{"i": 8}]


def test_the_mesh_cannot_change_inside():
    def row(x):
        with mesh_of(c=2):
            return xmap(jnp.sin, ["j"], ["j"])(x)

    with GRID, pytest.raises(RuntimeError, match="mesh cannot change"):
        xmap(row, ["i", ...], ["i", ...])(X)


def test_on_explicit_axes():
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        found = product(axis_resources={"i": ("a", SerialLoop(2)), "k": "b"})(X, jax.reshard(W, P(None, "a")))
    assert_trees_close(found, X @ W)


def normalised(x):
    return jnp.einsum("a,{i}->a", x, lax.axis_index("i") * 1.0) + x / jnp.max(jnp.abs(x), "i")


def noise(x):
    return x + jax.random.normal(jax.random.fold_in(jax.random.key(0), lax.axis_index("i")), x.shape)


@pytest.mark.parametrize("function", [normalised, noise, jax.checkpoint(centred)])
@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda x: jax.vmap(f, 2)(jnp.stack([x, -x], 2)),
        lambda f: lambda x: jax.jvp(jax.grad(lambda x: jnp.sin(f(x)).sum()), (x,), (x,)),
        lambda f: lambda x: lax.scan(lambda c, _: (f(c), c), x, length=2),
        lambda f: jax.shard_map(f, mesh=GRID, in_specs=P(None, "b"), out_specs=P(None, "b"), axis_names={"b"}),
    ],
)
def test_under_transformations(function, around):
    with GRID:
        found, expected = (
            around(xmap(function, ["i", ...], ["i", ...], axis_resources=resources))(X)
            for resources in ({"i": "a"}, {})
        )
    assert_trees_close(found, expected)


def test_sizes_alone_and_donation():
    with GRID:
        counted = xmap(lambda: lax.axis_index("i"), (), ["i"], axis_sizes={"i": 8}, axis_resources={"i": ("b", "a")})
        x = counted()
        assert x.tolist() == list(range(8)) and x.sharding.spec == P(("b", "a"))
        doubled = xmap(lambda x: 2 * x, ["i"], ["i"], axis_resources={"i": ("b", "a")}, donate_argnums=0)(x)
    assert x.is_deleted() and doubled.tolist() == list(range(0, 16, 2))
