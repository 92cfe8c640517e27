import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, check, check_error
from primitive_checks import check_batching, check_derivatives, sample

import cotan
from cotan import lax

CASES = [
    ((3,), (3,), (((0,), (0,)), ((), ()))),
    ((3, 4), (4, 5), (((1,), (0,)), ((), ()))),
    ((4, 3), (5, 4), (((0,), (1,)), ((), ()))),
    ((3,), (2,), (((), ()), ((), ()))),
    ((), (2, 3), (((), ()), ((), ()))),
    ((2, 3, 4), (2, 4, 5), (((2,), (1,)), ((0,), (0,)))),
    ((3, 2, 4, 5), (5, 6, 3, 2), (((3, 0), (0, 2)), ((1,), (3,)))),
    ((3, 2, 4), (4, 3, 2), (((1,), (2,)), ((2, 0), (0, 1)))),
    ((3, 0), (0, 2), (((1,), (0,)), ((), ()))),
]


@pytest.mark.parametrize(("lhs", "rhs", "numbers"), CASES)
def test_dot_general(lhs, rhs, numbers):
    a, b = sample(lhs), sample(rhs, seed=1)
    check(lambda m, a, b: m.lax.dot_general(a, b, numbers), a, b)
    check_derivatives(lambda a, b: lax.dot_general(a, b, numbers), a, b)
    check_batching(lambda a, b: lax.dot_general(a, b, numbers), a, b)


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        (bool, bool, None),
        (np.int8, np.int8, None),
        (np.int8, np.int8, np.int32),
        (np.uint8, np.int8, np.int32),
        (np.int32, np.int32, np.float32),
        (np.float16, np.float16, None),
        (np.complex64, np.complex64, np.float32),
        (np.float16, np.float32, None),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
        (np.float32, np.float32, ml_dtypes.bfloat16),
        (np.complex64, np.complex64, None),
        (np.float32, np.complex64, None),
    ],
)
def test_dtypes(lhs, rhs, preferred):
    check(lambda m, a, b: m.lax.dot(a, b, preferred_element_type=preferred), sample((3, 9), lhs), sample((9, 2), rhs))


def test_mixed_precision_gradient_has_the_operands_types():
    def gradient(m, a, b):
        return m.grad(lambda a, b: m.lax.dot(a, b, preferred_element_type=np.float32).sum(), (0, 1))(a, b)

    check(gradient, sample((3, 4), ml_dtypes.bfloat16), sample((4, 2), np.float16))


def test_complex_derivatives_and_expansion():
    a, b = sample((2, 3), np.complex64), sample((3, 2), np.complex64, 1)
    check_derivatives(lax.dot, a, b)
    params = cotan.make_jaxpr(lax.dot)(a, b).eqns[0].params
    for x, y in (a, b), (a.real, b), (a, b.real):
        assert_close(lax.dot_general_p.expand_complex(x, y, **params), x @ y)


def test_gradient_of_a_matrix_product_transposes_nothing():
    backward = cotan.make_jaxpr(cotan.grad(lambda a, b: lax.dot(a, b).sum(), (0, 1)))(sample((3, 4)), sample((4, 5)))
    assert "transpose" not in str(backward)


@pytest.mark.parametrize("precision", ["highest", ("high", "default"), "F32_F32_F32", "BF16_BF16_F32"])
def test_precision(precision):
    check(lambda m, a, b: m.lax.dot(a, b, precision=precision), sample((3, 4)), sample((4, 2)), tol=2e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.lax.dot(x, x),
        lambda m, x: m.lax.dot_general(x, x, (((1,), (0,)), ((), ()))),
        lambda m, x: m.lax.dot_general(x, x, (((2,), (1,)), ((), ()))),
        lambda m, x: m.lax.dot_general(x, x, (((-1,), (-1,)), ((), ()))),
        lambda m, x: m.lax.dot_general(x, x, (((1,), (1,)), ((1,), (1,)))),
        lambda m, x: m.lax.dot(x, x.T, precision="exact"),
        lambda m, x: m.lax.dot(x.astype(np.int32), x.T.astype(np.int32), preferred_element_type=np.int8),
        lambda m, x: m.lax.batch_matmul(x[0], x[0]),
    ],
)
def test_errors(function):
    check_error(function, sample((2, 3)))


@pytest.mark.parametrize("sizes", [(3, 3, 3), (0, 9, 0), (1, 1, 7), (4, 0, 2), (5, 5, 5)])
def test_ragged_dot(sizes):
    lhs, rhs, sizes = sample((9, 4)), sample((3, 4, 2)), np.array(sizes, np.int32)
    check(lambda m, *args: m.lax.ragged_dot(*args), lhs, rhs, sizes)
    check_derivatives(lambda a, b: lax.ragged_dot(a, b, sizes), lhs, rhs, order=1)


@pytest.mark.parametrize(
    ("rhs", "numbers", "sizes"),
    [
        ((3, 2, 4, 2), ((((2,), (2,)), ((0,), (1,))), [1], [0]), [[1, 2, 2], [0, 4, 0]]),
        ((2, 4, 3), ((((2,), (1,)), ((0,), (0,))), [2], []), [[1, 3], [2, 1]]),
        ((2, 4, 3), ((((2,), (1,)), ((0,), (0,))), [0], []), [1, 1]),
    ],
)
def test_ragged_dot_general(rhs, numbers, sizes):
    def product(m, *args):
        return m.lax.ragged_dot_general(*args, m.lax.RaggedDotDimensionNumbers(*numbers))

    check(product, sample((2, 5, 4)), sample(rhs), np.array(sizes, np.int32))


def test_scaled_dot():
    a, b, scale = sample((2, 8)), sample((8, 3)), np.float32([[1, 2], [4, 0.5]])
    assert_close(lax.scaled_dot(a, b, lhs_scale=scale, preferred_element_type=np.float32), (a * scale.repeat(4, 1)) @ b)
    assert lax.scaled_dot(a, b).dtype == ml_dtypes.bfloat16
