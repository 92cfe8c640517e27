"""Calculus, polynomials, windows, bits, files, and functions that take functions."""

import io

import numpy as np
import pytest
from calls import Call
from numpy.testing import assert_allclose, assert_array_equal
from oracle import check, check_error, x64

import cotan
import cotan.numpy as jnp
from cotan.test_util import check_grads

RNG = np.random.default_rng(1)
X = RNG.normal(size=(3, 4, 5)).astype(np.float32)
MATRIX, VECTOR = X[0], X[0, 0]
GRID, INTS = np.float32([-1, -0.25, 0, 0.5, 1.5]), np.int32([0, 3, -4, 9, 1])
BYTES = RNG.integers(0, 256, (2, 3), np.uint8)

CALLS = [
    Call("diff", X, 2, 1),
    Call("diff", X, 9),
    Call("diff", X > 0),
    Call("diff", MATRIX, 1, 0, 1, MATRIX),
    Call("ediff1d", INTS, 1.5, MATRIX),
    Call("gradient", X),
    Call("gradient", INTS, 0.5),
    Call("gradient", MATRIX, GRID, 2, axis=(1, 0)),
    Call("trapezoid", INTS),
    Call("trapezoid", X, GRID),
    Call("trapezoid", X, X[::-1], axis=1),
    Call("trapezoid", X, dx=0.1, axis=0),
    Call("unwrap", X * 5, axis=1),
    Call("unwrap", X * 5, 4.0, period=3),
    Call("unwrap", INTS, period=4),
    Call("interp", X, GRID, VECTOR),
    Call("interp", 0.3, GRID, VECTOR * 1j),
    Call("interp", INTS, GRID, INTS, -7, "extrapolate"),
    Call("interp", X * 4, GRID, VECTOR, period=3.1),
    Call("interp", GRID, np.float32([-1, 0, 0, 1]), VECTOR[:4]),
    Call("interp", GRID, GRID[2:3], VECTOR[:1]),
    Call("select", [X > 1, MATRIX > 0], [INTS, 2.5], -1),
    Call("piecewise", VECTOR, [VECTOR > 0, VECTOR > 0.5], [lambda x, k: x * k, 7, lambda x, k: -x], 3),
    Call("piecewise", INTS, [INTS > 0], [lambda x: x * 1.5]),
    Call("apply_along_axis", lambda v, k: v[:, None] * v[None, :2] * k, 1, X, 2),
    Call("apply_along_axis", lambda v: v.sum(), 0, X),
    Call("apply_over_axes", lambda a, axis: a.sum(axis), X, [0, -1]),
    Call("packbits", X > 0),
    Call("packbits", BYTES % 2, 0, "little"),
    Call("unpackbits", BYTES),
    Call("unpackbits", BYTES, 0, -3, "little"),
    Call("unpackbits", BYTES, 1, 30),
    *[Call(name, size) for name in "bartlett blackman hamming hanning".split() for size in (0, 1, 6)],
    Call("kaiser", 7, np.array(3.5)),
    Call("polyval", INTS, 2),
    Call("polyval", MATRIX, GRID),
    Call("polyval", X.ravel(), GRID / 2, unroll=4),
    Call("polyval", GRID[:0], GRID),
    Call("polyadd", INTS, GRID[:2]),
    Call("polysub", INTS[:1], INTS),
    Call("polymul", INTS, GRID),
    Call("polydiv", VECTOR, GRID[:3]),
    Call("polydiv", VECTOR, GRID[:1]),
    Call("polydiv", VECTOR[:2], GRID),
    *[Call("polyder", INTS, m) for m in (0, 2, 7)],
    Call("polyint", INTS),
    Call("polyint", INTS, 2, GRID[:2]),
    Call("poly", INTS),
    Call("poly", np.float32([np.nan, 1])),
    Call("signbit", 2),
    Call("logical_and", 2, 3),
    Call("poly", GRID[:0]),
    Call("poly", MATRIX[:3, :3]),
    Call("polyfit", GRID, VECTOR, 2, full=True),
    Call("polyfit", GRID, VECTOR, 1, cov=True),
    Call("polyfit", GRID, MATRIX.T, 1, w=np.abs(VECTOR), cov=True),
    Call("polyfit", GRID, MATRIX.T, 1, cov="unscaled"),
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
        Call("diff", X, -1),
        Call("diff", 1.0),
        Call("gradient", GRID[:1]),
        Call("gradient", MATRIX, 1, 2, 3),
        Call("gradient", VECTOR, GRID[:3]),
        Call("unwrap", X * 1j),
        Call("interp", X, GRID, GRID[:2]),
        Call("interp", X, GRID, GRID, "nearest"),
        Call("interp", X, GRID, GRID, period=GRID),
        Call("select", [], []),
        Call("piecewise", GRID, [GRID > 0], [1, 2, 3]),
        Call("packbits", X),
        Call("unpackbits", INTS),
        Call("unpackbits", BYTES, bitorder="middle"),
        Call("poly", MATRIX),
        Call("roots", MATRIX),
        Call("polyder", GRID, -1),
        Call("polyint", GRID, 2, GRID),
        Call("polyfit", GRID, VECTOR[:2], 1),
        Call("polyfit", GRID, VECTOR, 4, cov=True),
        Call("vectorize", abs, excluded={-1}),
    ],
    ids=str,
)
def test_errors(call):
    call.check_error()


def test_trimming():
    Call("polymul", INTS, INTS, trim_leading_zeros=True).check(jit=False)
    Call("polydiv", VECTOR, GRID[:3], trim_leading_zeros=True).check(jit=False)
    with pytest.raises(cotan.errors.ConcretizationTypeError):
        cotan.jit(jnp.roots)(GRID)


def test_roots():
    p = np.float32([0, 0, 2, -2, -12, 0])
    assert_allclose(np.sort(jnp.roots(p)), [-2, 0, 3], atol=1e-5)
    padded = cotan.jit(lambda p: jnp.roots(p, strip_zeros=False))
    assert_allclose(np.sort(padded(p)[:3]), [-2, 0, 3], atol=1e-5)
    assert np.isnan(padded(p)[3:]).all() and np.isnan(padded(0 * p)).all()


@pytest.mark.parametrize("spacing", [0.5, GRID])
@pytest.mark.parametrize("edge_order", [1, 2])
def test_gradient_edges(spacing, edge_order):
    options = {"axis": 1, "edge_order": edge_order}
    assert_allclose(jnp.gradient(MATRIX, spacing, **options), np.gradient(MATRIX, spacing, **options), atol=1e-5)


def test_interp_beside_infinite_values():
    values = np.float32([1, np.inf, np.inf, 2, 3])
    assert_array_equal(jnp.interp(GRID, GRID, values), values)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.interp(x / 2, GRID + x / 50, x**2),
        lambda x: jnp.piecewise(x, [x > 0], [jnp.sqrt, jnp.sin]),
        lambda x: jnp.polydiv(x, x[:2] + 2),
        lambda x: jnp.polyval(x, x, unroll=2),
        jnp.poly,
    ],
)
def test_gradients(function):
    with x64():
        check_grads(function, (VECTOR.astype(np.float64),), order=2)


def test_vectorize():
    def calls(library, x):
        vectorize = library.numpy.vectorize
        return (
            vectorize(lambda m, v: (m @ v, m.sum()), signature="(m,n),(n)->(m),()")(x, x[:2, None, 0]),
            vectorize(lambda a, b, c: a if b is None else c)(x[:1], None, x[0, 0]),
            vectorize(lambda k, a, *, p: a**p * len(k), excluded={0, "p"})("ab", x[:, :0], p=2),
        )

    check(calls, X)
    for signature, args in [
        ("(n)", (X,)),
        ("(n),(n)->()", (X, X[..., :2])),
        ("(n)->(n)", (X,)),
        ("(n)->(),()", (X,)),
        ("(n)->()", ()),
    ]:
        check_error(lambda library: library.numpy.vectorize(lambda *v: v[0].sum(), signature=signature)(*args))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.bool])
def test_save_and_load(dtype):
    x, file = jnp.asarray(X, dtype), io.BytesIO()
    jnp.save(file, x)
    file.seek(0)
    loaded = jnp.load(file)
    assert isinstance(loaded, cotan.Array) and loaded.dtype == dtype and jnp.array_equal(loaded, x)


def test_printing():
    x = jnp.array([1 / 3])
    with jnp.printoptions(precision=2):
        assert repr(x) == "Array([0.33], dtype=float32)"
    assert jnp.array_str(x, precision=1) == "[0.3]" and "[0.3]" in jnp.array_repr(x, precision=1)


def test_unwrap_keeps_integers_congruent():
    assert_array_equal(jnp.unwrap(INTS, period=5), np.unwrap(INTS, period=5))
