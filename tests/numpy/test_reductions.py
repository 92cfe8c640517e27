"""Reductions, quantiles, statistics and the methods of ufuncs."""

import numpy as np
import pytest
from calls import Call
from numpy.testing import assert_allclose, assert_array_equal
from oracle import check, x64

import cotan
import cotan.numpy as jnp
from cotan.test_util import check_grads

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4, 5)).astype(np.float32)
MATRIX, VECTOR, EMPTY = X[0], X[0, 0], X[:, :0]
INTS, MASK = (X * 3).astype(np.int8), X[1] > -0.5
HALF, COMPLEX = X.astype(np.float16), X + 1j * X[::-1]
HOLES = np.where(X > 0.8, np.nan, X)
HOLES[1, :, 2] = np.nan
COUNTS, Q = np.int32([1, 3, 0, 2, 2]), np.float32([0, 0.3, 0.55, 1])

PLAIN = "sum prod max min ptp mean var std all any count_nonzero argmax argmin cumsum cumprod median average".split()
SKIPPING = [f"nan{name}" for name in "sum prod max min mean var std argmax argmin cumsum cumprod median".split()]

CALLS = [
    *[Call(name, x, axis) for name in PLAIN for x, axis in [(X, None), (INTS, -1), (HOLES, 1)]],
    *[Call(name, x, axis) for name in SKIPPING for x, axis in [(HOLES, 1), (INTS, None)]],
    *[
        Call(name, X, axis=(2, 0), keepdims=True)
        for name in PLAIN + SKIPPING
        if "arg" not in name and "cum" not in name
    ],
    *[Call(name, 2.0) for name in PLAIN],
    *[Call(name, MASK) for name in "sum prod max mean var argmax cumsum".split()],
    *[Call(name, EMPTY, 1) for name in "sum prod mean var all any cumsum".split()],
    *[Call(name, HALF, 0) for name in "sum prod mean var std nanvar median".split()],
    *[Call(name, COMPLEX, 0) for name in "sum prod mean var std max any".split()],
    *[Call(name, X, 1, where=MASK) for name in "sum prod mean var std all any".split()],
    *[Call(name, X, 1, where=MASK, initial=0.5) for name in "sum prod max min nansum nanmax".split()],
    *[Call(name, HOLES, 1, where=MASK) for name in "nanmean nanvar".split()],
    *[Call(name, X, dtype=dtype) for name in ("sum", "cumsum") for dtype in (bool, np.int16, np.float16)],
    *[Call(name, INTS, axis=1, include_initial=True) for name in ("cumulative_sum", "cumulative_prod")],
    Call("sum", INTS, promote_integers=False),
    Call("sum", X, ()),
    Call("sum", INTS.astype(np.uint8), initial=2.5),
    Call("mean", INTS, dtype=int),
    Call("max", EMPTY, 0),
    Call("max", EMPTY, initial=1),
    Call("argmax", X, keepdims=True),
    Call("nanargmin", HOLES, 1, keepdims=True),
    Call("var", X, 0, None, None, np.array(1)),
    Call("var", X, 0, ddof=3),
    Call("var", COMPLEX, dtype=np.complex64),
    Call("std", X, 1, correction=1.5, mean=X[:, :1]),
    Call("nanstd", HOLES, 1, ddof=3),
    *[
        Call(name, HOLES, Q, 2, method=method)
        for name in ("quantile", "nanquantile")
        for method in "linear lower higher midpoint nearest inverted_cdf".split()
    ],
    Call("percentile", INTS, Q * 100, (0, 2), keepdims=True),
    Call("nanpercentile", HOLES, 30, keepdims=True),
    Call("quantile", VECTOR, np.float32([-1, 2, np.nan])),
    Call("quantile", X, Q[1:], -1, method="inverted_cdf", weights=COUNTS),
    Call("nanquantile", HOLES[0], Q[1:2], method="inverted_cdf", weights=np.abs(X[1])),
    Call("average", X, 2, COUNTS, returned=True),
    Call("average", X, (2, 1), np.abs(MATRIX.T), keepdims=True),
    Call("average", INTS, 0, returned=True),
    Call("cov", MATRIX),
    Call("cov", VECTOR, X[1, 1], bias=True),
    Call("cov", MATRIX, X[1], rowvar=False, ddof=2),
    Call("cov", VECTOR, X[1, 1], rowvar=False),
    Call("cov", COMPLEX[0], fweights=COUNTS, aweights=np.abs(VECTOR)),
    Call("cov", INTS[0], fweights=COUNTS, dtype=np.float16),
    Call("cov", MATRIX[:, :0]),
    Call("corrcoef", MATRIX, X[1]),
    Call("corrcoef", COMPLEX[0]),
    Call("corrcoef", VECTOR),
    *[
        Call(f"{name}.{method}", x, **options)
        for names, x in [
            ("add subtract multiply maximum minimum logaddexp logaddexp2", MATRIX),
            ("bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor", INTS[0]),
        ]
        for name in names.split()
        for method, options in [("reduce", {"axis": 1, "keepdims": True}), ("accumulate", {"axis": -1})]
    ],
    *[Call(f"{name}.reduce", INTS[0], None, initial=1, where=MASK) for name in "add subtract bitwise_and".split()],
    Call("logaddexp.reduce", MATRIX, initial=np.float32(1), where=MASK),
    Call("add.reduceat", MATRIX, np.int32([0, 3, 1, 4]), 1),
    Call("maximum.reduceat", MATRIX, np.int32([1, 2])),
    Call("subtract.outer", MATRIX, VECTOR),
    *[Call(f"{name}.at", VECTOR, COUNTS, X[1, 1], inplace=False) for name in "add multiply maximum logaddexp".split()],
    Call("add.at", MASK, (COUNTS, COUNTS), True, inplace=False),
    Call("negative.at", MATRIX, COUNTS, inplace=False),
]


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_against_jax(call):
    call.check()


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_against_jax_in_64_bits(call):
    with x64():
        call.check()


@pytest.mark.parametrize(
    "call",
    [
        Call("sum", [1, 2]),
        Call("sum", X, 3),
        Call("sum", X, (0, 0)),
        Call("sum", X, 1.0),
        Call("sum", X, out=X),
        Call("sum", X, where=INTS),
        Call("sum", X, initial=VECTOR),
        Call("max", EMPTY),
        Call("min", X, where=MASK),
        Call("argmax", EMPTY),
        Call("argmax", X, (0, 1)),
        Call("std", X, dtype=int),
        Call("var", COMPLEX, dtype=float),
        Call("var", X, ddof=1, correction=1),
        Call("cumulative_sum", X),
        Call("quantile", X, MATRIX),
        Call("quantile", COMPLEX, 0.5),
        Call("quantile", X, 0.5, method="median"),
        Call("quantile", X, 0.5, weights=X),
        Call("median", X, overwrite_input=True),
        Call("average", X, weights=VECTOR),
        Call("average", X, 0, VECTOR),
        Call("cov", X),
        Call("cov", MATRIX, fweights=VECTOR),
        Call("cov", MATRIX, aweights=Q),
        Call("negative.reduce", X),
        Call("subtract.reduce", EMPTY, 1),
        Call("maximum.reduce", X, where=MASK),
        Call("add.at", VECTOR, 0, 1),
    ],
    ids=str,
)
def test_errors(call):
    call.check_error()


def test_frompyfunc():
    def methods(library, x):
        f = library.numpy.frompyfunc(lambda a, b: a * 0.5 + b, 2, 1)
        updated = f.at(x, (np.int32([0, 0]), np.int32([1, 1])), 3.0, inplace=False)
        return f(x, x[0]), f.reduce(x, None), f.accumulate(x, 1), f.outer(x[0], x[1]), updated

    check(methods, MATRIX)


def test_quantiles_of_infinities_and_of_nothing():
    assert jnp.quantile(np.float32([1, 2, np.inf]), 0.5) == 2
    assert jnp.median(np.float32([3e38, 3e38])) == np.float32(3e38)
    assert np.isnan(jnp.median(EMPTY, 1)).all()
    weighted = {"method": "inverted_cdf", "weights": COUNTS}
    for x in (VECTOR, np.roll(VECTOR, 1), np.roll(VECTOR, 2)):
        assert_array_equal(jnp.quantile(x, Q, **weighted), np.quantile(x, Q, **weighted))


def test_narrow_floats_do_not_overflow_on_the_way():
    x = np.tile(np.float16([300, -300]), 40_000)
    assert jnp.std(x) == 300 and jnp.nanmean(np.abs(x)) == 300 and jnp.average(np.abs(x), weights=np.abs(x)) == 300


@pytest.mark.parametrize("name", "sum prod max mean var std cumsum median nanvar nanmax cov corrcoef".split())
def test_gradients_and_batching(name):
    function = getattr(jnp, name)
    assert_allclose(cotan.vmap(function)(X), [function(x) for x in X], rtol=1e-5, atol=1e-6)
    with x64():
        check_grads(function, (MATRIX.astype(np.float64),), order=2)


@pytest.mark.parametrize("function", [jnp.nansum, jnp.nanmean, jnp.nanstd, jnp.nanmin, jnp.nanmedian])
def test_nan_stays_out_of_gradients(function):
    gradient = cotan.grad(function)(np.float32([1, np.nan, 4, 2]))
    assert_allclose(gradient, np.insert(np.asarray(cotan.grad(function)(np.float32([1, 4, 2]))), 1, 0), rtol=1e-6)
