import functools

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, check, check_error
from primitive_checks import check_batching, check_derivatives, sample

import cotan
from cotan import lax

NHWC = ("NHWC", "HWIO", "NHWC")


def random_convolution(seed):
    """Operands and options with random layouts, strides, dilations, paddings and groups."""
    rng = np.random.default_rng(seed)
    rank = rng.choice([0, 1, 1, 2, 2, 2, 3])
    feature_groups, batch_groups = [(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)][rng.integers(5)]
    batch, inputs, outputs = rng.integers(1, 4, 3)
    lhs = sample((batch * batch_groups, inputs * feature_groups, *rng.integers(4, 7, rank)), seed=seed)
    rhs = sample((outputs * feature_groups * batch_groups, inputs, *rng.integers(1, 5, rank)), seed=seed + 1)
    orders = [rng.permutation(rank + 2) for _ in range(3)]
    options = {
        "window_strides": rng.choice([1, 1, 2, 3], rank).tolist(),
        "padding": rng.integers(-1, 5, (rank, 2)).tolist(),
        "lhs_dilation": rng.choice([1, 1, 2, 3], rank).tolist(),
        "rhs_dilation": rng.choice([1, 1, 1, 2], rank).tolist(),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }
    specs = [tuple(np.argsort(order).tolist()) for order in orders]

    def convolve(m, lhs, rhs):
        return m.lax.conv_general_dilated(lhs, rhs, dimension_numbers=m.lax.ConvDimensionNumbers(*specs), **options)

    return convolve, lhs.transpose(orders[0]), rhs.transpose(orders[1])


@pytest.mark.parametrize("seed", [*range(25), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 150)]])
def test_random_convolutions(seed):
    convolve, lhs, rhs = random_convolution(seed)
    check(convolve, lhs, rhs)
    ours = functools.partial(convolve, cotan)
    params = cotan.make_jaxpr(ours)(lhs, rhs).eqns[0].params
    assert_close(lax.conv_general_dilated_p.expand(lhs, rhs, **params), ours(lhs, rhs))
    check_derivatives(ours, lhs, rhs)
    check_batching(ours, lhs, rhs)


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [(np.int8, np.int32), (np.complex64, None), (ml_dtypes.bfloat16, np.float32), (np.float16, None)],
)
def test_dtypes(dtype, preferred):
    check(
        lambda m, a, b: m.lax.conv(a, b, (1,), "SAME", None, preferred),
        sample((2, 3, 7), dtype),
        sample((4, 3, 2), dtype),
    )


@pytest.mark.parametrize("padding", ["SAME", "VALID", "SAME_LOWER"])
def test_named_padding(padding):
    def gradient(m, x, w):
        def loss(x, w):
            return (m.lax.conv_general_dilated(x, w, (2, 1), padding, None, (1, 2), NHWC) ** 2).sum()

        return m.value_and_grad(loss, (0, 1))(x, w)

    check(gradient, sample((2, 8, 7, 3)), sample((3, 2, 3, 4)), tol=1e-4)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(1, 0), (2, 1)]])
@pytest.mark.parametrize(("kernel", "strides"), [((3, 4), (2, 2)), ((1, 2), (3, 1)), ((5, 4), (2, 3))])
@pytest.mark.parametrize("flags", [False, True])
def test_conv_transpose(padding, kernel, strides, flags):
    def enlarge(m, x, w):
        return m.lax.conv_transpose(x, w, strides, padding, transpose_kernel=flags, use_consistent_padding=flags)

    x, w = sample((2, 4, 3, 2)), sample((*kernel, 2, 2))
    check(enlarge, x, w)
    if not flags:
        assert lax.conv_transpose_shape_tuple(x.shape, w.shape, strides, padding, NHWC) == enlarge(cotan, x, w).shape


def test_an_infinite_input_of_a_transposed_convolution_stays_local():
    x = np.float32([0, np.inf, 0]).reshape(1, 3, 1)
    out = cotan.jit(lambda x: lax.conv_transpose(x, np.ones((3, 1, 1), np.float32), (2,), "VALID"))(x)
    assert np.asarray(out).ravel().tolist() == [0, 0, np.inf, np.inf, np.inf, 0, 0]


def test_patches_and_unshared_kernels():
    x = sample((2, 5, 4, 3))
    check(lambda m, x: m.lax.conv_general_dilated_patches(x, (2, 3), (2, 1), "SAME", dimension_numbers=NHWC), x)
    local = sample((4, 2, 18, 5))
    check(lambda m, x, w: m.lax.conv_general_dilated_local(x, w, (1, 1), "VALID", (2, 3), None, None, NHWC), x, local)


def test_shape_helpers():
    assert lax.conv_general_shape_tuple((1, 9, 8, 2), (3, 3, 2, 4), (2, 2), "SAME", NHWC) == (1, 5, 4, 4)
    assert lax.conv_shape_tuple((2, 2, 9), (4, 2, 3), (2,), [(1, 1)], 2) == (1, 4, 5)
    assert lax.conv_general_permutations(("NHWC", "WHIO", "NCHW")) == ((0, 3, 2, 1), (3, 2, 0, 1), (0, 1, 3, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.lax.conv(x, x.astype(np.float16), (1,), "SAME"),
        lambda m, x: m.lax.conv(x, x, (1, 1), "SAME"),
        lambda m, x: m.lax.conv(x, x, (1,), "FULL"),
        lambda m, x: m.lax.conv(x, x[0], (1,), "SAME"),
        lambda m, x: m.lax.conv(x, x[:, :1], (1,), "SAME"),
        lambda m, x: m.lax.conv_general_dilated(x, x, (1,), "SAME", (2,)),
        lambda m, x: m.lax.conv_general_dilated(x, x, (1,), [1]),
        lambda m, x: m.lax.conv_general_dilated(x, x, (1,), [(-3, -3)]),
        lambda m, x: m.lax.conv_general_dilated(x, x, (1,), "SAME", feature_group_count=0),
        lambda m, x: m.lax.conv_general_dilated(x, x, (1,), "SAME", dimension_numbers=("NCH", "OIW", "NCH")),
    ],
)
def test_errors(function):
    check_error(function, sample((1, 2, 3)))
