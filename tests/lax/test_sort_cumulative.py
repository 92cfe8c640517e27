import ml_dtypes
import numpy as np
import pytest
from oracle import assert_close, check, check_error, x64
from primitive_checks import check_batching, check_derivatives, sample

import cotan
from cotan import lax

SPECIAL = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.0, -1.0]
RUNNING = ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"]


def awkward(shape, dtype, seed=0):
    """Values over the whole range of a type, with many ties."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        pool = np.concatenate(
            [rng.integers(info.min, info.max, 100, dtype), np.array([info.min, info.max, 0] * 5, dtype)]
        )
    else:
        pool = np.concatenate([sample(100, dtype, seed), np.array(SPECIAL * 2).astype(dtype)])
    return rng.choice(pool, shape)


@pytest.mark.parametrize("length", [9, 300])
@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int32, np.int64, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64]
)
def test_sort_is_stable_for_every_dtype(dtype, length):
    with x64():
        x, positions = awkward((2, length), dtype), np.arange(2 * length, dtype=np.int32).reshape(2, length)
        check(lambda m, x, i: (m.lax.sort(x), m.lax.sort_key_val(x, i)), x, positions, tol=0)


@pytest.mark.parametrize("shape", [(5, 3, 2), (250, 2), (1, 4), (0, 3), (3, 0)])
def test_several_keys(shape):
    arrays = awkward(shape, bool), awkward(shape, np.float32), sample(shape)
    check(lambda m, *arrays: m.lax.sort(arrays, 0, num_keys=2), *arrays, tol=0)


@pytest.mark.parametrize(("length", "k"), [(6, 0), (6, 6), (40, 3), (40, 20), (400, 12), (400, 100)])
@pytest.mark.parametrize("dtype", [np.uint32, np.float32, np.float64])
def test_top_k(dtype, length, k):
    with x64():
        x = awkward((3, length), dtype)
        x[1], x[2] = np.arange(length), np.zeros(length)
        check(lambda m, x: m.lax.top_k(x, k), x, tol=0)


def test_sorting_derivatives_and_batching():
    x, y = sample((4, 5)), sample((4, 5), seed=1)
    check(lambda m, x: (m.lax.top_k(x, 2, axis=0), m.lax.approx_min_k(x, 2), m.lax.approx_max_k(x, 3, 0)), x)
    check_derivatives(lambda x, y: (lax.sort((x, y), 0), lax.top_k(x, 2)[0], lax.approx_min_k(y, 2)[0]), x, y)
    check_batching(lambda x, y: (lax.sort((x, y), 0), lax.top_k(x, 2), lax.approx_min_k(y, 2)), x, y)


@pytest.mark.parametrize(
    ("shape", "axis", "reverse"), [((7,), 0, False), ((2, 6, 3), 1, True), ((2, 3), 1, True), ((0, 2), 0, False)]
)
@pytest.mark.parametrize("name", RUNNING)
def test_running_totals(name, shape, axis, reverse):
    x = sample(shape)
    check(lambda m, x: getattr(m.lax, name)(x, axis, reverse), x)
    check_derivatives(lambda x: getattr(lax, name)(x, axis, reverse), x)
    check_batching(lambda x: getattr(lax, name)(x, axis, reverse), x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.complex64])
@pytest.mark.parametrize("name", RUNNING[:4])
def test_running_dtypes(name, dtype):
    check(lambda m, x: getattr(m.lax, name)(x, 1), sample((2, 9), dtype))


@pytest.mark.parametrize(("shape", "reverse"), [((70_001,), False), ((2, 40_000, 2), True)])
@pytest.mark.parametrize("name", ["cumsum", "cummax", "cumlogsumexp"])
def test_long_rows_in_chunks(name, shape, reverse):
    def running(x):
        return getattr(lax, name)(x, len(shape) // 2, reverse)

    x = sample(shape)
    assert_close(
        cotan.jit(running)(x),
        getattr(lax, name + "_p").reference(x, axis=len(shape) // 2, reverse=reverse).astype(x.dtype),
    )


@pytest.mark.parametrize("transform", [lambda f: f, cotan.jit])
def test_sums_do_not_stall(transform):
    assert transform(lax.cumsum)(np.ones(4096, ml_dtypes.bfloat16))[-1] == 4096
    assert transform(lax.cumsum)(np.float32([2**24, *[1] * 100]))[-1] == 2**24 + 100


def test_running_special_values():
    x = np.float32([-np.inf, -np.inf, 1, 1, np.inf, np.inf, np.nan, 0])
    check(lambda m, x: (m.lax.cumlogsumexp(x), m.lax.cummax(x), m.lax.cummin(x, reverse=True)), x)
    check(lambda m, x: m.grad(lambda x: m.lax.cumlogsumexp(x).sum())(x), np.zeros(6, np.float32))
    check(lambda m, x: m.jacrev(m.lax.cumprod)(x), np.float32([2, 0, 3, 0, 5, 1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.lax.sort(()),
        lambda m, x: m.lax.sort((x, x[1:])),
        lambda m, x: m.lax.sort((x,), num_keys=2),
        lambda m, x: m.lax.sort(x, 1),
        lambda m, x: m.lax.top_k(x, 4),
        lambda m, x: m.lax.top_k(x, -1),
        lambda m, x: m.lax.top_k(x + 0j, 1),
        lambda m, x: m.lax.cumsum(x, -1),
        lambda m, x: m.lax.cumsum(x > 0),
    ],
)
def test_errors(function):
    check_error(function, sample(3))
