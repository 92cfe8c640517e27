import ml_dtypes
import numpy as np
import pytest
import scipy.special
from oracle import check, check_error, x64

import cotan
from cotan import nn
from cotan.test_util import check_grads

ACTIVATIONS = (
    "celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log1mexp log_sigmoid mish relu relu6 selu "
    "sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"
).split()
POINTS = np.float32([-100, -6, -3, -1, -0.3, 0, 0.4, 1, 3, 6, 7.5, 100])
X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32) * 3
WHERE = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_values_and_slopes(name):
    def values(lib, x, odd):
        function = getattr(lib.nn, name)
        return (
            function(x),
            lib.vmap(lib.grad(function))(x),
            function(odd),
            function(x=x) if name != "tanh" else x,
            function(0.5),
            function(x.astype("bfloat16")),
        )

    check(values, POINTS, np.float32([np.nan, np.inf, -np.inf]))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_types(name):
    for x in (np.int32([1]), np.float16([1]), 1, 1.0):
        types = []
        for lib in (cotan, pytest.importorskip("jax")):
            try:
                found = lib.eval_shape(getattr(lib.nn, name), x)
                types.append((found.dtype, found.weak_type))
            except TypeError:
                types.append(None)
        assert types[0] == types[1] or types[1] is None, x


@pytest.mark.parametrize("name", [*ACTIVATIONS, "softmax", "log_softmax", "logsumexp", "standardize", "glu"])
def test_second_derivatives(name):
    with cotan.enable_x64():
        x = np.float64([-2.2, -0.4, 0.7, 4.1])
        check_grads(getattr(nn, name), (abs(x) if name == "log1mexp" else x,), order=2)


CALLS = {
    "options": lambda nn, x: [
        nn.elu(x, 0.3),
        nn.celu(x, 2),
        nn.leaky_relu(x, 0.2),
        nn.gelu(x, False),
        nn.squareplus(x, 1),
    ],
    "glu": lambda nn, x: [nn.glu(x), nn.glu(x.T, 0)],
    "softmax": lambda nn, x: [nn.softmax(x * 100), nn.softmax(x, 0), nn.softmax(x, None), nn.softmax(x[:, :0])],
    "softmax_where": lambda nn, x: [nn.softmax(x, where=WHERE), nn.softmax(x, (0, 1), WHERE[0])],
    "log_softmax": lambda nn, x: [nn.log_softmax(x * 100), nn.log_softmax(x, 0), nn.log_softmax(x, where=WHERE)],
    "logsumexp": lambda nn, x: [
        nn.logsumexp(x * 100),
        nn.logsumexp(x, 1, keepdims=True),
        nn.logsumexp(x, 1, where=WHERE),
    ],
    "logsumexp_weights": lambda nn, x: [nn.logsumexp(x, 0, X), nn.logsumexp(x, 0, X[0], return_sign=True)],
    "logsumexp_complex": lambda nn, x: [nn.logsumexp(x * (1 + 1j), 1), nn.logsumexp(x * 1j, 0, return_sign=True)],
    "logsumexp_infinite": lambda nn, x: [nn.logsumexp(x * np.inf, 0), nn.logsumexp(x[:0]), nn.logsumexp(x[0, 0])],
    "logmeanexp": lambda nn, x: [nn.logmeanexp(x), nn.logmeanexp(x, 0, WHERE, True)],
    "standardize": lambda nn, x: [
        nn.standardize(x),
        nn.standardize(x, 0, algorithm="stable"),
        nn.standardize(x, None, where=WHERE),
        nn.standardize(x, mean=1.0, variance=X * X, epsilon=0.1),
    ],
    "one_hot": lambda nn, x: [nn.one_hot(x.astype(int), 3), nn.one_hot(x.astype("uint32"), 2, dtype=bool, axis=1)],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wide", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_against_jax(name, wide):
    with x64(wide):
        check(lambda lib, x: CALLS[name](lib.nn, lib.numpy.asarray(x)), X)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_masked_gradients(name):
    def slope(lib, x):
        def total(x):
            y = getattr(lib.nn, name)(x, 0, where=WHERE)
            return (lib.numpy.where(lib.numpy.isfinite(y), y, 0) * X).sum()

        return lib.grad(total)(x)

    check(slope, np.where(WHERE, X, np.float32(1e30)))


def test_softmax_keeps_only_its_result_for_the_backward_pass():
    assert [leaf.shape for leaf in cotan.tree.leaves(cotan.vjp(nn.softmax, X)[1]) if leaf.ndim] == [X.shape]
    with cotan.softmax_custom_jvp(False):
        stepwise = cotan.jacrev(nn.softmax)(X[0])
    np.testing.assert_allclose(cotan.jacrev(nn.softmax)(X[0]), stepwise, atol=1e-6)


def test_tails_keep_their_relative_accuracy():
    x = np.float32([-60, -20, -9, -5])
    wide = x.astype(float)
    np.testing.assert_allclose(nn.softplus(x), np.logaddexp(wide, 0), rtol=1e-5)
    np.testing.assert_allclose(cotan.vmap(cotan.grad(nn.softplus))(x), scipy.special.expit(wide), rtol=1e-5)
    np.testing.assert_allclose(nn.gelu(x[2:], False), (wide * scipy.special.ndtr(wide))[2:], rtol=2e-5)


def test_one_hot_of_narrow_indices_and_of_a_named_axis():
    np.testing.assert_array_equal(nn.one_hot(np.uint8([3, 255]), 300), np.eye(300)[[3, 255]])
    spread = cotan.vmap(lambda _: nn.one_hot(np.int32([2, 0]), 3, axis="i"), axis_name="i")(np.zeros(3))
    np.testing.assert_array_equal(spread, np.eye(3)[[2, 0]].T)


@pytest.mark.parametrize(
    "call",
    [
        lambda lib: lib.nn.relu([1.0]),
        lambda lib: lib.nn.softmax(X, 2),
        lambda lib: lib.nn.glu(X, 0),
        lambda lib: lib.nn.standardize(X, algorithm="best"),
        lambda lib: lib.jit(lib.nn.one_hot)(1, 3),
        lambda lib: lib.nn.initializers.he_normal()(lib.random.key(0), (3,)),
        lambda lib: lib.nn.initializers.variance_scaling(1, "fan", "normal")(lib.random.key(0), (3, 3)),
        lambda lib: lib.nn.initializers.delta_orthogonal()(lib.random.key(0), (3, 3, 2)),
    ],
)
def test_errors(call):
    check_error(call)


INITIALIZERS = {
    "fixed": lambda i: [i.zeros, i.ones, i.constant(np.arange(4))],
    "plain": lambda i: [i.uniform(), i.normal(2.0), i.truncated_normal(lower=-1), i.normal(dtype="bfloat16")],
    "glorot": lambda i: [i.glorot_normal(), i.xavier_uniform(batch_axis=0)],
    "he": lambda i: [i.he_normal(in_axis=(0, 1)), i.kaiming_uniform()],
    "lecun": lambda i: [i.lecun_normal(dtype="complex64"), i.lecun_uniform(dtype="complex64")],
    "scaling": lambda i: [i.variance_scaling(3, mode, "normal") for mode in ("fan_out", "fan_geo_avg")],
    "orthogonal": lambda i: [i.orthogonal(), i.orthogonal(2.0, 0), i.delta_orthogonal()],
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializers(name):
    def weights(lib, seed):
        return [init(lib.random.key(seed), (2, 3, 4)) for init in INITIALIZERS[name](lib.nn.initializers)]

    check(weights, np.int32(1))


def test_scaled_matmul():
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(2, rows, 8)).astype(ml_dtypes.float8_e4m3fn) for rows in (3, 5))
    a_scales, b_scales = 2.0 ** rng.integers(-2, 3, (2, 3, 2)), 2.0 ** rng.integers(-2, 3, (2, 5, 4))
    expected = np.einsum(
        "bmk,bnk->bmn", a.astype(float) * a_scales.repeat(4, 2), b.astype(float) * b_scales.repeat(2, 2)
    )
    np.testing.assert_allclose(nn.scaled_matmul(a, b, a_scales, b_scales), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="a divisor of K"):
        nn.scaled_matmul(a, b, a_scales, b_scales[..., :3])


@pytest.mark.parametrize(("mode", "error"), [("mxfp8", 1 / 16), ("nvfp4", 1 / 4)])
def test_scaled_dot_general_rounds_each_block_on_its_own_scale(mode, error):
    x = (np.random.default_rng(0).uniform(1, 2, (64, 3)) * np.repeat([1, 50], 32)[:, None]).astype(np.float32)
    configs = [nn.get_scaled_dot_general_config(mode)] * 3

    def product(x):
        return nn.scaled_dot_general(6 * np.eye(64), x, (((1,), (0,)), ((), ())), configs=configs) / 6

    assert error / 8 < np.abs(product(x) / x - 1).max() <= error
    np.testing.assert_allclose(cotan.grad(lambda x: product(x).sum())(x), 1, rtol=1e-6)
