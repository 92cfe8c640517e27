"""Collectives over the named axes of vmap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import check, check_error

import cotan
from cotan import lax

X = np.random.default_rng(0).normal(size=(4, 4, 8)).astype(np.float32)
OPERATIONS = {
    "psum": lambda lax, x: lax.psum(x, "i"),
    "psum of a tree": lambda lax, x: lax.psum({"a": x, "b": np.float32(2) * lax.psum(1, "i")}, "i")["a"] * x,
    "psum with a position": lambda lax, x: lax.psum(x, ("i", 0)),
    "pmean": lambda lax, x: x - lax.pmean(x, "i"),
    "axis_index": lambda lax, x: x * lax.axis_index("i") * lax.axis_size("i"),
    "all_gather": lambda lax, x: lax.all_gather(x, "i", axis=1),
    "all_gather tiled": lambda lax, x: lax.all_gather(x, "i", axis=1, tiled=True),
    "psum_scatter": lambda lax, x: lax.psum_scatter(x, "i"),
    "psum_scatter tiled": lambda lax, x: lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
    "all_to_all": lambda lax, x: lax.all_to_all(x, "i", 0, 0),
    "all_to_all tiled": lambda lax, x: lax.all_to_all(x, "i", 1, 0, tiled=True),
    "pswapaxes": lambda lax, x: lax.pswapaxes(x, "i", 0),
    "ppermute": lambda lax, x: lax.ppermute(x, "i", [(i, (i + 1) % 4) for i in range(4)]),
    "pshuffle": lambda lax, x: lax.pshuffle(x, "i", [2, 0, 3, 1]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_agrees_with_jax(name):
    def run(jax, x):
        def f(y):
            return OPERATIONS[name](jax.lax, y)

        def loss(y):
            return jax.numpy.sin(f(y)).sum()

        return (
            jax.vmap(jax.jit(f), 1, axis_name="i")(x),
            jax.vmap(jax.grad(loss), axis_name="i")(x),
            jax.grad(lambda y: jax.vmap(loss, axis_name="i")(y).sum())(x),
        )

    check(run, X, tol=1e-4, weak=False)


@pytest.mark.parametrize("name", OPERATIONS)
def test_other_axes_pass_through(name):
    def f(y):
        return OPERATIONS[name](lax, y)

    stack = np.stack([X, 2 * X], -1)
    expected = np.stack([cotan.vmap(f, axis_name="i")(stack[..., k]) for k in range(2)], 1)
    assert_allclose(cotan.vmap(cotan.vmap(f, -1, axis_name="j"), axis_name="i")(stack), expected, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if "position" not in name])
def test_two_axes_act_as_one_and_groups_as_separate_axes(name):
    class Renamed:
        def __init__(self, axis, **options):
            self.axis, self.options = axis, options

        def __getattr__(self, function):
            return lambda *args, **kwargs: getattr(lax, function)(
                *[self.axis if isinstance(x, str) else x for x in args], **kwargs, **self.options
            )

    operation = OPERATIONS[name]
    plain = cotan.vmap(lambda y: operation(lax, y), axis_name="i")
    nested = cotan.vmap(cotan.vmap(lambda y: operation(Renamed(("a", "b")), y), axis_name="b"), axis_name="a")
    assert_allclose(nested(X.reshape(2, 2, 4, 8)).reshape(plain(X).shape), plain(X), atol=1e-5)
    if name not in ("axis_index", "ppermute", "pshuffle"):
        groups, both = [[0, 3, 4, 6], [7, 1, 2, 5]], np.concatenate([X, X[::-1] + 1])
        got = cotan.vmap(lambda y: operation(Renamed("i", axis_index_groups=groups), y), axis_name="i")(both)
        for group in groups:
            assert_allclose(np.asarray(got)[group], plain(both[group]), atol=1e-5)


def test_all_to_all_between_different_axes():
    exchange = cotan.vmap(lambda y: lax.all_to_all(y, "i", 0, 1), axis_name="i")
    assert_array_equal(exchange(X), X.transpose(1, 2, 0))
    assert_array_equal(cotan.linear_transpose(exchange, X)(X.transpose(1, 2, 0))[0], X)


def test_extremes_counts_and_partial_permutations():
    def f(x):
        moved = lax.ppermute(x, "i", [(0, 2)]), lax.pbroadcast(x, "i", 1)
        return lax.pmax(x, "i"), lax.pmin(x, "i"), lax.psum(x > 1, "i"), *moved

    x = np.float32([3, 1, 3])
    assert_array_equal(cotan.vmap(f, axis_name="i")(x), [[3] * 3, [1] * 3, [2] * 3, [0, 0, 3], [1] * 3])
    assert_array_equal(cotan.vmap(cotan.grad(lambda y: lax.pmax(y, "i")), axis_name="i")(x), [1.5, 0, 1.5])


def test_collectives_inside_control_flow_and_custom_rules():
    def f(x):
        total = lax.fori_loop(0, 2, lambda _, c: c + lax.axis_index("i"), 0)
        chosen = lax.cond(True, lambda: lax.psum(np.int32(5), "i"), lambda: 0)
        return total, chosen, cotan.nn.relu(x) + cotan.checkpoint(lambda: lax.axis_index("i"))()

    assert_array_equal(cotan.vmap(f, axis_name="i")(np.ones(3)), [[0, 2, 4], [15] * 3, [1, 2, 3]])


@pytest.mark.parametrize(
    "f",
    [
        lambda lax, x: lax.psum(x, "j"),
        lambda lax, x: lax.axis_index("j"),
        lambda lax, x: lax.all_to_all(x, "i", 1, 0),
        lambda lax, x: lax.pshuffle(x, "i", [0, 0, 1, 2]),
    ],
)
def test_fails_as_jax_does(f):
    check_error(lambda jax: jax.vmap(lambda x: f(jax.lax, x), axis_name="i")(X))


def test_a_primitive_refuses_an_axis_that_its_operand_lacks():
    params = {"axis_name": ("i",), "axis_size": 2, "tiled": False}
    with pytest.raises(ValueError, match=r"must be in range\(2\), got 5"):
        lax.all_gather_p.abstract(cotan.typeof(np.ones(3)), all_gather_dimension=5, **params)
