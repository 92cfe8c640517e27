import math

import numpy as np
import pytest
from expressions import as_function, check_expression, check_expression_error, table
from oracle import assert_close, x64
from primitive_checks import check_batching, check_derivatives, sample

import cotan
from cotan import lax
from cotan._core.contexts import allow_f16_reductions

DIFFERENTIABLE = """
    lax.broadcast_in_dim(x, (2, 3, 5, 4), (1, 3)), lax.broadcast_in_dim(x[:1], (2, 4, 1), (0, 1))
    lax.broadcast(v, (2,))
    lax.broadcast_in_dim(x, (4, 2, 3), (2, 0)), lax.broadcast_to_rank(v, 3), lax.broadcast_like(x, t)
    lax.reshape(t, (6, 4)), lax.reshape(t, (4, 6), (2, 0, 1)), lax.collapse(t, 1), lax.reshape(e, (3, 0, 2))
    lax.reshape_p.bind(t, new_sizes=(4, 6), dimensions=(2, 0, 1), sharding=None)
    lax.transpose(t, (1, 2, 0)), lax.rev(t, (0, 2)), lax.squeeze(lax.expand_dims(x, (0, -1, 2)), (0, -1))
    lax.tile(x, (2, 3)), lax.tile(x, (0, 1)), lax.copy_p.bind(x)
    lax.slice(t, (0, 1, 1), (2, 3, 4), (1, 5, 2)), lax.slice(v, (2,), (2,), (3,)), lax.slice_in_dim(x, -3, None, 2, 1)
    lax.index_in_dim(t, -1, 1), lax.index_in_dim(t, 1, 2, False)
    lax.pad(x, v[0], ((1, 2, 1), (0, 1, 0))), lax.pad(x, v[1], ((-2, -1, 2), (-1, 3, 1)))
    lax.pad(v, 0.0, ((3, -4, 0),))
    lax.pad(e, v[0], ((1, 2, 3), (0, 0, 1)))
    lax.concatenate([x, t[0], x[:1]], 0), lax.concatenate([x, np.ones((3, 1), x.dtype)], 1)
    lax.split(t, (1, 0, 3), 2)[::2]
    lax.stack([x, t[1]], 1), lax.stack([x, t[1], x], -1), lax.stack([x]), lax.unstack(t, 1)[1:]
    lax.reduce_sum(t, (0, 2)), lax.reduce_sum(z, (1,)), lax.reduce_sum(e, (0,))
    lax.reduce_prod(t, (2, 1)), lax.reduce_prod(v, (0,)), lax.reduce_prod(z, (1,)), lax.reduce_prod(e, (0,))
    lax.reduce_max(t, (1,)), lax.reduce_min(t, (0, 2))
    lax.reduce((t, -t), (0.0, 1.0), lambda p, q: (p[0] + q[0], lax.max(p[1], q[1])), (1, 2))
    lax.reduce(x, 0.0, lax.add, (0,)), lax.reduce(x, 0, lax.add, (0,)), lax.reshape(x, x.size)
"""


@table(DIFFERENTIABLE)
def test_matches_jax(expression):
    check_expression(expression)


@table(DIFFERENTIABLE)
def test_derivatives(expression):
    function, arrays = as_function(expression)
    check_derivatives(lambda *args: function(cotan, *args), *arrays)


@table(DIFFERENTIABLE + "lax.argmax(t, 1, int), lax.argmin(t, 0, int), lax.reduce_xor(n, (1,))")
def test_batching(expression):
    function, arrays = as_function(expression)
    check_batching(lambda *args: function(cotan, *args), *arrays)


@table("""
    lax.reduce_and(n, (0,)), lax.reduce_or(b, (0,)), lax.reduce_xor(n, (0, 1)), lax.reduce_and(e > 0, (0,))
    lax.reduce_max(e, (0,)), lax.reduce_min(e.astype(int), (0,)), lax.reduce_max(b, (0,)), lax.reduce_min(z, (1,))
    lax.reduce_sum(n.astype("int8") * 20, (0, 1)), lax.reduce_prod(n, (1,)), lax.reduce_max(v.at[2].set(np.nan), (0,))
    lax.argmax(i, 0, "int8"), lax.argmin(b, 0, int), lax.argmin(v.at[1:3].set(np.nan), 0, int), lax.argmax(t, 1, int)
    lax.reduce(n, 0, lax.bitwise_or, (1,)), lax.reduce(e, 1.0, lambda p, q: p * q, (0,))
    jax.grad(lambda p: lax.reduce_max(p, (0,)))(i.astype(float)), lax.shape_as_value((2, 3)) + k, lax.iota(complex, 2)
""")
def test_other_dtypes_and_edges_match_jax(expression):
    check_expression(expression)


@table("""
    lax.broadcast_in_dim(x, (3, 5), (0, 1))
    lax.broadcast_in_dim(x, (3, 4), (0,))
    lax.broadcast_in_dim(x, (3, 4), (0, 2))
    lax.transpose(x, (0, 0))
    lax.rev(x, (2,))
    lax.squeeze(x, (0,))
    lax.slice(v, (0,), (6,))
    jax.jit(lambda p: lax.slice(p, (-1,), (2,)))(v)
    jax.jit(lambda p: lax.slice(p, (0,), (2,)))(x)
    lax.index_in_dim(v, 5)
    lax.pad(v, 0, ((1, 1, 0),))
    lax.pad(v, 0.0, ((-3, -3, 0),))
    lax.pad(v, 0.0, ((0, 0, -1),))
    lax.concatenate([v, i], 0)
    lax.concatenate([x, x], 2)
    lax.split(v, (2, 2))
    lax.full((2,), v)
    lax.iota(bool, 2)
    lax.reduce_sum(x, (0, 0))
    lax.reduce_sum(x, (2,))
    lax.reduce_and(x, (0,))
    lax.argmax(e, 0, int)
    lax.reduce(x, 0, lambda p, q: p + q, (0,))
""")
def test_errors_match_jax(expression):
    check_expression_error(expression)


def test_impossible_layouts_are_refused():
    with pytest.raises(TypeError, match="total size"):
        lax.reshape(np.ones(4), (5,))
    with pytest.raises(TypeError, match="strides must be positive"):
        lax.slice(np.ones(4), (0,), (2,), (0,))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_are_accurate_along_any_axis(dtype):
    x = np.full((200_000, 2), 0.1, dtype)
    with x64():
        for total in (lax.reduce_sum(x, (0,)), lax.reduce_sum(x.reshape(400, 1, 500, 2), (0, 2))[0]):
            np.testing.assert_allclose(total, math.fsum(x[:, 0]), rtol=16 * np.finfo(dtype).eps)


def test_half_precision_sums_can_be_refused():
    x = np.ones((1, 3), np.float16)
    with allow_f16_reductions(False):
        assert lax.reduce_sum(x, (0,)).shape == (3,) and cotan.numpy.sum(x) == 3
        with pytest.raises(ValueError, match="jax_allow_f16_reductions"):
            lax.reduce_sum(x, (1,))


def test_negative_padding_may_cut_anywhere():
    x = np.arange(1, 4, dtype=np.int32)
    for interior in range(3):
        wide = np.zeros(3 + 2 * interior + 20, np.int32)
        wide[10 : -10 : interior + 1] = x
        for low in range(-8, 3):
            for high in range(max(-8, -low - 3 - 2 * interior), 3):
                assert_close(lax.pad(x, 0, [(low, high, interior)]), wide[10 - low : len(wide) - 10 + high])


@pytest.mark.parametrize("count", [1, 2, 7, 12])
def test_reduce_keeps_the_order_of_its_elements(count):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    scales, shifts = sample(count), sample(count, seed=1)
    expected = np.float32(1), np.float32(0)
    for step in zip(scales, shifts):
        expected = compose(expected, step)
    cotan.tree.map(assert_close, lax.reduce((scales, shifts), (1.0, 0.0), compose, (0,)), expected)


def test_reduce_may_close_over_a_tracer():
    def shifted_sum(shift):
        return lax.reduce(np.ones(5, np.float32), 0.0, lambda p, q: p + q + shift, (0,))

    assert cotan.value_and_grad(shifted_sum)(2.0) == (15, 5)


def test_pad_checks_its_value_even_if_it_adds_nothing():
    with pytest.raises(ValueError, match="scalar"):
        lax.pad(np.ones(3, np.float32), np.ones(2, np.float32), [(0, 0, 0)])


def test_reduce_needs_an_operand():
    with pytest.raises(ValueError, match="at least one array"):
        lax.reduce((), (), lambda a, b: (), (0,))
