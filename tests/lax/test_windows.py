import functools

import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, check, check_error
from primitive_checks import check_batching, check_derivatives, sample

import cotan
from cotan import lax

# window, strides, padding, base dilation, window dilation
WINDOWS = [
    ((2, 2), (2, 2), "VALID", None, None),
    ((3, 2), (3, 2), "SAME", None, None),
    ((3, 3), (2, 1), "SAME", None, None),
    ((1, 2), (2, 3), "VALID", None, None),
    ((2, 3), (1, 2), [(1, 0), (2, 1)], (2, 1), (3, 2)),
    ((1, 1), (1, 1), "VALID", None, None),
    ((9, 1), (1, 1), "VALID", None, None),
]


@pytest.mark.parametrize("windows", WINDOWS)
@pytest.mark.parametrize(("name", "initial"), [("add", 0.0), ("max", -np.inf), ("min", np.inf)])
def test_pooling(name, initial, windows):
    def pool(m, x):
        return m.lax.reduce_window(x, initial, getattr(m.lax, name), *windows)

    x, ours = sample((5, 7)), functools.partial(pool, cotan)
    check(pool, x)
    check_derivatives(ours, x)
    check_batching(ours, x)
    gradient = cotan.grad(lambda x: (ours(x) ** 2).sum())
    assert_close(cotan.jit(gradient)(x), gradient(x))
    check_batching(gradient, x)


@pytest.mark.parametrize("mode", ["jacfwd", "jacrev"])
def test_both_modes_break_ties_in_padded_windows_as_jax_does_in_reverse(mode):
    def jacobian(m, x):
        differentiate = getattr(m, mode if m is cotan else "jacrev")
        return differentiate(lambda x: m.lax.reduce_window(x, -np.inf, m.lax.max, (2, 2), (1, 1), "SAME"))(x)

    check(jacobian, np.float32([[0, 1, 1, 0], [1, 0, 1, 1], [1, 1, 0, 1]]))


def test_the_first_of_equal_maxima_gets_the_gradient():
    def gradient(m, x):
        return m.grad(lambda x: m.lax.reduce_window(x, -np.inf, m.lax.max, (3, 2), (2, 1), "SAME").sum())(x)

    check(gradient, (sample((6, 5)) > 0.5).astype(np.float32))


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16])
def test_pooling_dtypes(dtype):
    check(lambda m, x: m.lax.reduce_window(x, -np.inf, m.lax.max, (2,), (1,), "SAME"), sample(6, dtype))
    check(lambda m, x: m.lax.reduce_window(x, 0, m.lax.add, (2,), (1,), "SAME"), sample(6, dtype))


@pytest.mark.parametrize("windows", WINDOWS[2:])
def test_any_reduction(windows):
    def product(m, x):
        return m.lax.reduce_window(x, np.ones((), x.dtype), m.lax.mul, *windows)

    def arg_max(m, x):
        def larger(a, b):
            return tuple(m.numpy.where(a[0] >= b[0], p, q) for p, q in zip(a, b))

        return m.lax.reduce_window((x, np.arange(35).reshape(5, 7)), (-np.inf, -1), larger, *windows)

    x = sample((5, 7))
    check(product, x)
    check(arg_max, x)
    check_derivatives(functools.partial(product, cotan), x, order=1)
    check_batching(functools.partial(product, cotan), x)


def test_select_and_scatter_agrees_with_the_gradient_of_pooling():
    x, source = sample((5, 4)), sample((3, 4), seed=1)
    geometry = {"window_dimensions": (3, 2), "window_strides": (2, 1), "padding": ((1, 1), (0, 1))}
    select, add = (cotan.make_jaxpr(f)(x[0, 0], x[0, 0]).jaxpr for f in (lax.ge, lax.add))
    functions = {"select_jaxpr": select, "select_consts": (), "scatter_jaxpr": add, "scatter_consts": ()}
    got = lax.select_and_scatter_p.bind(x, source, np.float32(0), **functions, **geometry)
    assert_close(got, cotan.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, **geometry), x)[1](source)[0])
    assert lax.reduce_window_shape_tuple(x.shape, **geometry) == source.shape


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.lax.reduce_window(x, 1, m.lax.add, (1, 2)),
        lambda m, x: m.lax.reduce_window(x, 0.0, m.lax.add, (2,)),
        lambda m, x: m.lax.reduce_window(x, 0.0, m.lax.add, (2, 0)),
        lambda m, x: m.lax.reduce_window(x, x[0], m.lax.add, (1, 1)),
        lambda m, x: m.lax.reduce_window((x, x), 0.0, m.lax.add, (1, 1)),
    ],
)
def test_errors(function):
    check_error(function, sample((2, 3)))
