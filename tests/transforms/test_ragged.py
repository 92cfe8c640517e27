"""Ragged vmap against a Python loop over the unpadded examples. The padding holds NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cotan as jax
import cotan.numpy as jnp
from cotan import core, lax
from cotan._core.config import check_bounds
from cotan.interpreters import batching
from cotan.interpreters.batching import Jumble, jumble_axis

COUNTS, BOUND = [2, 1, 4], 5
WEIGHTS = np.float32([0.5, -1.5, 2.0])


def sizes(counts=COUNTS, bound=BOUND):
    return lax.convert_element_type(jnp.array(counts), core.bint(bound))


def padded_data():
    data = np.random.default_rng(0).uniform(0.5, 2, (len(COUNTS), BOUND, 3)).astype(np.float32)
    for row, count in zip(data, COUNTS):
        row[count:] = np.nan
    return data


def jumble_of(data, lengths=None):
    like = jax.vmap(lambda k: jnp.ones((k, 3)), out_axes=jumble_axis)(sizes() if lengths is None else lengths)
    return Jumble(like.aval, data)


@jax.custom_jvp
def steep(x):
    return x * x


steep.defjvps(lambda t, out, x: 7 * t * x)


@jax.custom_vjp
def scaled(x, w):
    return x * w


scaled.defvjp(lambda x, w: (x * w, (x, w)), lambda saved, g: (3 * g * saved[1], (g * saved[0]).sum(0)))

PROGRAMS = {
    "sum": lambda x, w: (jnp.log(x) * w).sum(),
    "mean": lambda x, w: (x * w).mean() + x.mean(0) @ w,
    "variance": lambda x, w: (x * w).var(0).sum(),
    "length": lambda x, w: (x * w).sum() / x.shape[0],
    "extremes": lambda x, w: (x * w).max() - (x * w).min(0).sum() + (x * w).max(1).sum(),
    "product": lambda x, w: (x @ w).prod(),
    "argmax": lambda x, w: jnp.argmax(-x[:, 0]) * w.sum(),
    "logic": lambda x, w: (jnp.all(x > 0) + jnp.any(x != x) * 10) * w.sum(),
    "gram": lambda x, w: w @ (x.T @ x) @ w,
    "attention": lambda x, w: (jax.nn.softmax(jnp.einsum("id,jd->ij", x * w, x), -1) @ x).sum(),
    "columns": lambda x, w: (x[:, 1:] * w[:2]).sum() + x[:, None, ::-2].sum() + x[..., jnp.array([2, 2])].sum(),
    "lax slice": lambda x, w: (lax.slice_in_dim(x, 1, 2, axis=1).squeeze(1) * w[0]).sum(),
    "join": lambda x, w: jnp.tanh(jnp.concatenate([x, x * w], 1)).sum() + jnp.stack([x, x]).sum(),
    "cumsum": lambda x, w: jnp.sin(jnp.cumsum(x * w, 0)).sum(),
    "positions": lambda x, w: (jnp.arange(x.shape[0]) * (x @ w)).sum(),
    "table": lambda x, w: (jnp.tile(w, 2)[jnp.arange(x.shape[0])] * x[:, 0]).sum(),
    "where": lambda x, w: jnp.where(x > 1, jnp.sqrt(x) * w, 1 / x).sum(),
    "relu": lambda x, w: jax.nn.relu(x * w).sum(),
    "custom_jvp": lambda x, w: steep(x * w).sum(),
    "custom_vjp": lambda x, w: scaled(x, w).sum(),
    "jit": lambda x, w: jax.jit(lambda y: jnp.exp(y * w).mean())(x),
    "checkpoint": lambda x, w: jax.checkpoint(lambda y: jnp.exp(y * w).sum())(x),
    "inner grad": lambda x, w: (jax.grad(lambda y: jnp.sin(y[:, :2] @ w[:2]).sum())(x) * x).sum(),
    "inner vmap": lambda x, w: jax.vmap(lambda column, a: (column * a).mean(), (1, 0))(x, w).sum(),
    "scan": lambda x, w: lax.scan(lambda y, a: (jnp.sin(y * a), y.sum()), x, w)[1].sum(),
    "cond": lambda x, w: lax.cond(x.sum() > 6, lambda: (x * w).mean(), lambda: (x / w).sum()),
    "while": lambda x, w: lax.while_loop(lambda y: y.sum() < 20, lambda y: y * (2 + w**2), x).mean(),
    "sorted rows": lambda x, w: (jnp.sort(x * w, 1)[:, 0] ** 2).sum(),
    "causal": lambda x, w: (jnp.tril(x @ (x * w).T) + jnp.eye(x.shape[0]) * w[0]).sum(),
    "segments": lambda x, w: jnp.sin(jax.ops.segment_sum(x * w, jnp.arange(0, x.shape[0]) % 2, 2)).sum(),
    "scattered maximum": lambda x, w: w.at[jnp.arange(x.shape[0]) % 3].max(x[:, 0]).sum(),
    "is its length": lambda x, w: jnp.where(x.shape[0] == 2, w[0], w[1]) + (x.shape[0] != 1),
    "vmap along it": lambda x, w: jax.vmap(lambda row: jnp.tanh(row @ w) * row[::-1][0])(x).sum(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_match_a_loop(name):
    f, data = PROGRAMS[name], padded_data()

    def mapped(data, w):
        return jax.vmap(f, (jumble_axis, None))(jumble_of(data), w)

    def looped(data, w):
        return jnp.stack([f(data[i, :count], w) for i, count in enumerate(COUNTS)])

    def with_gradients(g):
        return lambda *args: (g(*args), *jax.grad(lambda *args: (g(*args) ** 2).sum(), (0, 1))(*args))

    args = jnp.asarray(data), jnp.asarray(WEIGHTS)
    expected = with_gradients(looped)(*args)
    for run in (with_gradients(mapped), jax.jit(with_gradients(mapped))):
        for got, want in zip(run(*args), expected):
            assert_allclose(got, want, rtol=2e-4, atol=1e-4, equal_nan=False)


def test_second_derivatives_ignore_padding():
    data = padded_data()
    f = PROGRAMS["where"]
    got = jax.hessian(lambda w: (jax.vmap(f, (jumble_axis, None))(jumble_of(data), w) ** 2).sum())(WEIGHTS)
    want = jax.hessian(lambda w: sum(f(data[i, :n], w) ** 2 for i, n in enumerate(COUNTS)))(WEIGHTS)
    assert_allclose(got, want, rtol=1e-5)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_sizes_make_ragged_axes(outer, inner):
    n = sizes([2, 0, 3], 4)
    assert_array_equal(outer(jax.vmap(inner(lambda k: (jnp.arange(k) + 1).sum())))(n), [3, 0, 6])
    assert_array_equal(outer(jax.vmap(inner(lambda k: jnp.ones((k, 2, k)).sum() + k.astype(int))))(n), [10, 0, 21])
    j = outer(jax.vmap(inner(lambda k: jnp.arange(k) * 2), out_axes=jumble_axis))(n)
    assert j.data.shape == (3, 4) and j.aval.length == 3
    assert_array_equal(j.aval.elt_ty.shape[0].lengths.astype(int), [2, 0, 3])
    assert_array_equal(j.data[2, :3], [0, 2, 4])
    assert_array_equal(outer(jax.vmap(inner(lambda r: r @ r), in_axes=jumble_axis))(j), [4, 0, 20])


def test_two_ragged_axes_and_a_dense_jumble():
    outer = jax.vmap(lambda a, b: jnp.arange(a)[:, None] * 10 + lax.iota(np.int32, b), out_axes=jumble_axis)
    j = jax.jit(outer)(sizes([2, 1], 2), sizes([1, 3], 3))
    assert j.data.shape == (2, 2, 3)
    totals = jax.vmap(lambda x: x.T.sum(), jumble_axis, jumble_axis)(j)
    assert totals.aval.elt_ty.shape == ()
    assert_array_equal(totals.data, [10, 3])
    assert_array_equal(jax.vmap(lambda x: x + 1, jumble_axis)(totals), [11, 4])


def test_a_ragged_axis_anywhere_in_an_output():
    def heads(x):
        return jnp.einsum("te,ihe->thi", x, np.ones((4, 2, 3), np.float32))

    j = jax.jit(jax.vmap(heads, jumble_axis, jumble_axis))(jumble_of(padded_data()))
    assert j.data.shape == (3, BOUND, 2, 4)
    assert_allclose(j.data[0, :2], heads(padded_data()[0, :2]), rtol=1e-6)


def test_only_real_indices_are_checked_against_bounds():
    read = jax.vmap(lambda k: jnp.asarray(WEIGHTS)[jnp.arange(k)].sum())
    with check_bounds(True):
        assert_array_equal(read(sizes([3, 1])), [1, 0.5])
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            read(sizes([1, 4]))


def test_a_jumble_made_by_hand_with_plain_lengths():
    size = batching.IndexedAxisSize("i", np.array([1, 3]))
    j = Jumble(batching.JumbleTy("i", 2, core.ShapedArray((size,), np.float32)), np.float32([[1, 9, 9], [1, 2, 3]]))
    assert_array_equal(jax.vmap(jnp.sum, jumble_axis)(j), [1, 6])
    with pytest.raises(ValueError, match="cannot hold data"):
        jax.vmap(jnp.sum, jumble_axis)(Jumble(j.aval, np.ones((3, 3))))


def test_gradient_with_respect_to_a_jumble():
    j = jumble_of(jnp.asarray(padded_data()))
    gradient = jax.grad(lambda j: jax.vmap(jnp.sum, jumble_axis)(j).sum(), allow_int=True)(j)
    assert_array_equal(gradient.data, ~np.isnan(padded_data()))


def test_axes_combine_only_if_they_share_lengths():
    data = padded_data()
    add = jax.vmap(lambda x, y: (x + y).sum(), jumble_axis)
    for run in (add, jax.jit(add)):
        assert_allclose(run(jumble_of(data), jumble_of(data)), 2 * np.nansum(data, (1, 2)), rtol=1e-6)
    for run in (add, jax.jit(add)):
        with pytest.raises((TypeError, ValueError), match="(?i)incompatible shapes"):
            run(jumble_of(data), jumble_of(data, sizes([1, 1, 4])))
    with pytest.raises((TypeError, ValueError), match="(?i)incompatible shapes"):
        jax.vmap(lambda x: (x + jnp.ones((BOUND, 3))).sum(), jumble_axis)(jumble_of(data))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[0],
        lambda x: x[::-1],
        lambda x: x[1:],
        lambda x: jnp.flip(x, 0),
        lambda x: jnp.sort(x, 0),
        lambda x: x.reshape(-1),
        lambda x: jnp.concatenate([x, x]),
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.pad(x, 1),
        lambda x: jnp.median(x, 0),
        lambda x: lax.scan(lambda c, row: (c, row), 0, x)[1],
        lambda x: x * len(x),
        lambda x: x if x.shape[0] else -x,
        lambda x: x if x.shape[0] == 2 else -x,
        lambda x: x if x.shape != (2, 3) else -x,
        lambda x: x.at[jnp.arange(x.shape[0])].add(x),
    ],
)
def test_what_would_move_padding_is_refused(f):
    with pytest.raises((TypeError, NotImplementedError)):
        jax.vmap(f, jumble_axis, jumble_axis)(jumble_of(padded_data()))


def test_misuse():
    with pytest.raises(TypeError, match="ragged output"):
        jax.vmap(jnp.arange)(sizes())
    with pytest.raises(TypeError, match="jumble_axis in in_axes"):
        jax.vmap(jnp.sum)(jumble_of(padded_data()))
    with pytest.raises(ValueError, match="do not fit"):
        sizes([6])
    assert_array_equal(jax.jit(lambda n: n.astype(core.bint(3)).astype(int))(np.array([-1, 2, 9])), [0, 2, 3])
