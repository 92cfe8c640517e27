import numpy as np
import pytest
from oracle import assert_close, check, check_error

import cotan
from cotan import nn
from cotan._core.jaxpr import jaxprs_in_params
from cotan.nn import _attention
from cotan.test_util import check_grads


def operands(queries, keys, heads=4, key_heads=2, dtype=np.float32):
    rng = np.random.default_rng(queries)
    shapes = [(2, queries, heads, 8), (2, keys, key_heads, 8), (2, keys, key_heads, 8), (1, heads, queries, keys)]
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def sparse_mask(queries, keys):
    mask = np.random.default_rng(0).random((2, 1, queries, keys)) < 0.5
    mask[0, 0, 1] = mask[1, 0, :, : keys // 2 + 10] = False  # a query that sees nothing, and whole hidden tiles
    return mask


OPTIONS = {
    "plain": lambda t, s, bias: {},
    "causal": lambda t, s, bias: {"is_causal": True, "scale": 0.5},
    "bias_and_mask": lambda t, s, bias: {"bias": bias, "mask": sparse_mask(t, s)},
    "broadcast_bias": lambda t, s, bias: {"bias": bias[0, 0, 0], "mask": sparse_mask(t, s)[0, 0, :, :1]},
    "window": lambda t, s, bias: {"local_window_size": (3, 1)},
    "lengths": lambda t, s, bias: {
        "query_seq_lengths": np.int32([t, t // 2]),
        "key_value_seq_lengths": np.int32([s // 3, 0]),
        "is_causal": True,
    },
}
LENGTHS = [(9, 5), (270, 140), pytest.param(256, 384, marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_values_and_gradients_against_jax(name, queries, keys):
    def results(lib, *arrays):
        def loss(q, k, v, bias):
            out = lib.nn.dot_product_attention(q, k, v, return_residual=True, **OPTIONS[name](queries, keys, bias))
            return (out[0] ** 2).sum(), out

        return lib.jit(lib.grad(loss, (0, 1, 2, 3), has_aux=True))(*arrays)

    check(results, *operands(queries, keys), tol=2e-4, jit=False)


@pytest.mark.parametrize("length", [6, 130])
def test_eager_unbatched_and_narrow(length):
    q, k, v, _ = operands(length, length, dtype="bfloat16")
    check(lambda lib, *arrays: lib.nn.dot_product_attention(*arrays, local_window_size=2), q[0], k[0], v[0], jit=False)


def test_a_large_bias_on_a_whole_row_keeps_the_gradient():
    q, k, v, _ = operands(130, 130)
    slope = cotan.grad(lambda v: nn.dot_product_attention(q, k, v, np.float32(-1e12)).sum())(v)
    np.testing.assert_allclose(slope, 2, rtol=1e-5)


def causal(q, k, v, bias):
    return nn.dot_product_attention(q, k, v, bias, is_causal=True)


def test_tiles_have_second_derivatives_in_both_modes():
    with cotan.enable_x64():
        check_grads(causal, operands(140, 130, 2, 1, np.float64), order=2)


def test_tiles_under_vmap_equal_the_plain_formula(monkeypatch):
    q, k, v, bias = operands(130, 135)
    many, lengths = np.stack([k, -k, 2 * k], axis=1), np.int32([[135, 1], [70, 90], [0, 135]])

    def attend(q, k, length):
        return (nn.dot_product_attention(q, k, v, bias, key_value_seq_lengths=length) ** 2).sum()

    inside = cotan.vmap(cotan.grad(attend, (0, 1)), (None, 1, 0))(q, many, lengths)
    outside = cotan.grad(lambda q: cotan.vmap(attend, (None, 1, 0))(q, many, lengths).sum())(q)
    monkeypatch.setattr(_attention, "_is_long", lambda *args: False)
    monkeypatch.setattr(_attention, "_attention", _attention._attention.__wrapped__)
    expected = [
        np.stack(parts) for parts in zip(*(cotan.grad(attend, (0, 1))(q, many[:, i], lengths[i]) for i in range(3)))
    ]
    for found, wanted in zip((*inside, outside), (*expected, expected[0].sum(axis=0))):
        assert_close(found, wanted, 2e-4)


def largest_array(jaxpr):
    inner = [largest_array(part) for eqn in jaxpr.eqns for part in jaxprs_in_params(eqn.params)]
    return max([0, *inner, *(var.aval.size for eqn in jaxpr.eqns for var in eqn.outvars)])


def test_the_gradient_stores_no_matrix_of_scores():
    x = cotan.ShapeDtypeStruct((3, 1, 8192, 2, 8), np.float32)
    slope = cotan.grad(lambda *arrays: cotan.vmap(lambda *xs: causal(*xs, None))(*arrays).sum(), (0, 1, 2))
    assert largest_array(cotan.make_jaxpr(slope)(x, x, x).jaxpr) == x.size


@pytest.mark.parametrize(
    "call",
    [
        lambda attend, q, k, v: attend(q, k, v[:, :2]),
        lambda attend, q, k, v: attend(q[:, :, :3], k, v),
        lambda attend, q, k, v: attend(q.astype("float16"), k, v),
        lambda attend, q, k, v: attend(q, k, v, mask=np.ones((5, 5), np.float32)),
        lambda attend, q, k, v: attend(q, k, v, query_seq_lengths=np.int32([1])),
        lambda attend, q, k, v: attend(q, k, v, implementation="flash"),
    ],
)
def test_errors(call):
    check_error(lambda lib: call(lib.nn.dot_product_attention, *operands(5, 5)[:3]))
