import numpy as np
import pytest
from oracle import assert_close, check, check_error
from primitive_checks import check_batching, check_derivatives, sample

import cotan
from cotan import lax

# operand shape, indices, dimension numbers, window
CASES = [
    ((5,), [[0], [2], [2], [7], [-1]], ((), (0,), (0,)), (1,)),
    ((5, 3), [[[1], [4]], [[9], [1]]], ((2,), (0,), (0,)), (1, 3)),
    ((3, 5, 2), [[4], [0], [5]], ((0, 2), (1,), (1,)), (3, 1, 2)),
    ((6, 5), [[1, 2], [2, 3], [3, 9]], ((0, 2), (), (1, 0)), (2, 3)),
    ((6, 5), [2, 1], ((0,), (0,), (0, 1)), (1, 3)),
    ((6, 2, 4), [[[1], [3]], [[5], [0]], [[1], [1]]], ((1,), (2,), (0,), (1,), (1,)), (2, 1, 1)),
    ((4, 3), np.zeros((2, 0)), ((1, 2), (), ()), (2, 3)),
    ((4, 3), np.zeros((0, 1)), ((1,), (0,), (0,)), (1, 3)),
]
SCATTERS = ["scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max"]


@pytest.mark.parametrize("mode", ["clip", "fill"])
@pytest.mark.parametrize(("shape", "indices", "numbers", "sizes"), CASES)
def test_gather(shape, indices, numbers, sizes, mode):
    def gather(m, x, i, fill=None):
        return m.lax.gather(x, i, m.lax.GatherDimensionNumbers(*numbers), sizes, mode=mode, fill_value=fill)

    x, indices = sample(shape), np.array(indices, np.int32)
    check(gather, x, indices)
    check_derivatives(lambda x: gather(cotan, x, indices, 2.0), x)
    check_batching(lambda x, i: gather(cotan, x, i), x, indices)


def _updates(shape, indices, numbers, sizes, dtype=np.float32):
    return sample(lax.gather(sample(shape), indices, lax.GatherDimensionNumbers(*numbers), sizes).shape, dtype, 1)


@pytest.mark.parametrize("mode", ["clip", "drop"])
@pytest.mark.parametrize(("shape", "indices", "numbers", "sizes"), CASES)
@pytest.mark.parametrize(
    "name", [*SCATTERS[:2], *[pytest.param(name, marks=pytest.mark.slow) for name in SCATTERS[2:]]]
)
def test_scatter(name, shape, indices, numbers, sizes, mode):
    def scatter(m, x, i, u, name=name):
        return getattr(m.lax, name)(x, i, u, m.lax.ScatterDimensionNumbers(*numbers), mode=mode)

    x, indices = sample(shape), np.array(indices, np.int32)
    updates = _updates(shape, indices, numbers, sizes)
    if name == "scatter":  # JAX leaves open which of two updates wins.
        assert_close(
            cotan.jit(lambda *args: scatter(cotan, *args))(x, indices, updates), scatter(cotan, x, indices, updates)
        )
        check(scatter, x, indices, np.ones_like(updates))
    else:
        check(scatter, x, indices, updates)
    if name == "scatter_mul":
        check_derivatives(lambda x: scatter(cotan, x, indices, updates.astype(x.dtype)), x)
    else:
        check_derivatives(lambda x, u: scatter(cotan, x, indices, u), x, updates)
    if mode == "drop":
        check_batching(lambda *args: scatter(cotan, *args), x, indices, updates)


def _on_vector(m, name, x, indices, updates, **options):
    return getattr(m.lax, name)(x, indices[:, None], updates, m.lax.ScatterDimensionNumbers((), (0,), (0,)), **options)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex64])
@pytest.mark.parametrize("name", SCATTERS[1:])
def test_scatter_dtypes(name, dtype):
    indices = np.array([0, 3, 3, 9, 1], np.uint8)
    check(lambda m, *args: _on_vector(m, name, *args), sample(4, dtype), indices, sample(5, dtype, 1))


def test_the_last_update_wins_and_gets_the_gradient():
    indices, updates = np.array([1, 0, 1, 1, 5]), np.arange(5, dtype=np.float32)
    for transform in (lambda f: f), cotan.jit:
        write = transform(lambda u: _on_vector(cotan, "scatter", np.zeros(3, np.float32), indices, u))
        assert np.asarray(write(updates)).tolist() == [1, 3, 0]
        assert np.asarray(cotan.grad(lambda u, write=write: write(u).sum())(updates)).tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("name", ["scatter_min", "scatter_max"])
def test_ties_share_the_gradient(name):
    def gradient(m, x, u):
        return m.grad(lambda x, u: _on_vector(m, name, x, np.array([0, 0, 1, 2]), u).sum(), (0, 1))(x, u)

    check(gradient, np.float32([1, 2, 3]), np.float32([1, 1, 0, 5]))


def test_scatter_mul_derivative_needs_unique_indices():
    indices, x, u = np.array([2, 0]), sample(3), sample(2, seed=1)
    check_derivatives(lambda x, u: _on_vector(cotan, "scatter_mul", x, indices, u, unique_indices=True), x, u)
    check_error(lambda m: m.grad(lambda u: _on_vector(m, "scatter_mul", x, indices, u).sum())(u))


def test_scatter_apply():
    def apply(m, x, func):
        numbers = m.lax.ScatterDimensionNumbers((), (0,), (0,))
        return m.lax.scatter_apply(x, np.array([[1], [1], [7], [2]]), func, numbers, update_shape=(4,))

    x = sample(4)
    check(lambda m, x: apply(m, x, lambda v: v * v + 1), x)
    check_batching(lambda x: apply(cotan, x, lax.sin), x)
    check_derivatives(lambda x: apply(cotan, x, lax.sin), x, order=1)
    assert_close(cotan.jit(lambda x, s: apply(cotan, x, lambda v: v * s))(x, 2.0), x * np.float32([1, 4, 2, 1]))


@pytest.mark.parametrize("dtype", [bool, np.int16, np.uint8, np.complex64])
def test_default_fill_value(dtype):
    def gather(m, x, i):
        return m.lax.gather(x, i, m.lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="fill")

    check(gather, sample(3, dtype), np.array([[1], [2**32 - 1]], np.uint32))


@pytest.mark.parametrize("starts", [(1, 2), (-2, -1), (9, -9), (0, 4)])
def test_dynamic_slices(starts):
    x, update = sample((4, 5)), sample((2, 3), seed=1)
    check(lambda m, x, i, j: m.lax.dynamic_slice(x, (i, j), (2, 3)), x, *starts)
    check(
        lambda m, x, i: m.lax.dynamic_slice(x, m.numpy.asarray(i), (2, 3), allow_negative_indices=[False, True]),
        x,
        np.array(starts),
    )
    check(lambda m, x, u, i: m.lax.dynamic_update_slice(x, u, (i, starts[1])), x, update, starts[0])
    check(lambda m, x, i: m.lax.dynamic_index_in_dim(x, i, 1, keepdims=False), x, starts[0])
    check(lambda m, x, i: m.lax.dynamic_update_index_in_dim(x, x[:, 0], i, 1), x, starts[0])
    check_derivatives(
        lambda x, u: lax.dynamic_update_slice(x, u * lax.dynamic_slice(x, starts, (2, 3)), starts), x, update
    )


def test_dynamic_slice_batching():
    x, i, j = sample((4, 5)), np.array(-1, np.int32), np.array(2, np.uint8)
    check_batching(lambda x, i, j: lax.dynamic_slice(x, (i, j), (2, 3)), x, i, j)
    check_batching(lambda x, i, j: lax.dynamic_slice(x, (i, j), (2, 5)), x, i, j)
    check_batching(lambda x, u, i: lax.dynamic_update_slice(x, u, (i, 1)), x, sample((2, 3)), i)


def test_a_narrow_negative_start_counts_from_the_end_of_a_long_axis():
    last = cotan.jit(lambda x, i: lax.dynamic_index_in_dim(x, i, keepdims=False))(np.arange(300), np.int8(-1))
    assert last == 299


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, i: m.lax.dynamic_slice(x, (0,), (1, 1)),
        lambda m, x, i: m.lax.dynamic_slice(x, (0, 0), (5, 1)),
        lambda m, x, i: m.lax.dynamic_slice(x, (0.0, 0.0), (1, 1)),
        lambda m, x, i: m.lax.dynamic_update_slice(x, x[0], (0, 0)),
        lambda m, x, i: m.lax.dynamic_update_slice(x, i, (0, 0)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((1,), (0,), (0,)), (2, 3)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 4)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((2,), (0,), (0,)), (1, 3)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((1,), (0,), (0, 1)), (1, 3)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((1,), (0,), (2,)), (1, 3)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,)), (1, 1)),
        lambda m, x, i: m.lax.gather(x, i, m.lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 3), mode="wrap"),
        lambda m, x, i: m.lax.scatter(x, i, x, m.lax.ScatterDimensionNumbers((1,), (0,), (0,))),
        lambda m, x, i: m.lax.scatter_add(
            x, i, np.ones((2, 4), np.float32), m.lax.ScatterDimensionNumbers((1,), (0,), (0,))
        ),
    ],
)
def test_errors(function):
    check_error(function, sample((4, 3)), np.zeros((2, 1), np.int32))


@pytest.mark.parametrize("transform", [lambda f: f, cotan.jit])
def test_check_bounds_refuses_a_stray_start(transform):
    previous = cotan.config.cotan_check_bounds
    cotan.config.update("cotan_check_bounds", True)
    try:
        window = transform(lambda x, i: lax.dynamic_slice(x, (i,), (2,)))
        assert np.asarray(window(np.arange(4), 2)).tolist() == [2, 3]
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            window(np.arange(4), 3)
    finally:
        cotan.config.update("cotan_check_bounds", previous)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"])
@pytest.mark.parametrize("name, update, count, exact", [("add", 1 / 16, 3000, 190.5), ("multiply", 3, 3, 81)])
def test_narrow_floats_are_combined_in_float32(dtype, name, update, count, exact):
    def combined(x, updates):
        return getattr(x.at[np.zeros(count, np.int32)], name)(updates)

    args = cotan.numpy.full(2, 3, dtype), cotan.numpy.full(count, update, dtype)
    for function in combined, cotan.jit(combined):
        np.testing.assert_array_equal(function(*args), np.float32([exact, 3]).astype(dtype), strict=True)
