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
        assert f(X, W).sharding.spec == P("a")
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
