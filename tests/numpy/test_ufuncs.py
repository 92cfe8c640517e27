"""Elementwise functions, operators and promotion."""

import itertools
import operator
import pickle

import mpmath
import numpy as np
import pytest
from calls import Call
from numpy.testing import assert_allclose, assert_array_equal
from oracle import check, check_error, x64

import cotan
import cotan.numpy as jnp
from cotan.test_util import check_grads

SPECIAL = np.float32([-np.inf, -7.5, -1, -0.3, -0.0, 0, 0.5, 1, 2.5, 40, np.inf, np.nan])
FLOATS = np.float32([-7.5, -2, -0.3, 0.5, 2.5, 9])
INTS = np.int32([-7, -2, 1, 3, 4, 9])
BOOLS = np.array([True, False, True, True, False, False])
COMPLEX = (FLOATS / 4 + 0.3j * INTS).astype(np.complex64)
SAMPLES = {"f": FLOATS, "i": INTS, "u": np.uint8([1, 2, 3, 7, 20, 200]), "b": BOOLS, "c": COMPLEX, "s": SPECIAL}

UNARY = {
    "sibc": "abs conj real imag square positive isnan isinf isfinite iscomplex isreal logical_not rint "
    "nan_to_num angle",
    "sic": "negative sign reciprocal sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh round sinc "
    "arcsin arccos arctan arcsinh arccosh arctanh deg2rad rad2deg",
    "si": "fabs cbrt floor ceil trunc signbit isposinf isneginf frexp spacing",
    "fi": "modf i0",
    "iub": "invert bitwise_count",
}
BINARY = {
    "sibc": "add multiply divide maximum minimum equal not_equal less less_equal greater greater_equal logical_and "
    "logical_or logical_xor isclose",
    "fic": "subtract float_power logaddexp logaddexp2",
    "si": "fmax fmin arctan2 hypot copysign nextafter heaviside remainder fmod",
    "fiu": "floor_divide divmod",
    "iub": "bitwise_and bitwise_or bitwise_xor left_shift right_shift",
    "iu": "gcd lcm",
    "fc": "power",
}


def cases(table):
    return [(name, kind) for kinds, names in table.items() for name in names.split() for kind in kinds]


def marked(table):
    """Integers mostly just become floats, so those cases are left to the wide run."""
    promoted = {"sic", "fic"}
    return [
        pytest.param(name, kind, marks=pytest.mark.slow if kinds in promoted and kind == "i" else ())
        for kinds, names in table.items()
        for name, kind in cases({kinds: names})
    ]


def both(function):
    return function, cotan.jit(function)


@pytest.mark.parametrize(("name", "kind"), marked(UNARY))
def test_unary(name, kind):
    Call(name, SAMPLES[kind]).check()


@pytest.mark.parametrize(("name", "kind"), marked(BINARY))
def test_binary(name, kind):
    Call(name, SAMPLES[kind][:, None], SAMPLES[kind]).check()


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("name", sorted({name for name, _ in cases(UNARY) + cases(BINARY)}))
def test_result_types(name, wide):
    import jax

    count = 1 if any(name == unary for unary, _ in cases(UNARY)) else 2
    operands = [True, 2, 2.5, *(np.ones(2, dtype) for dtype in ("uint8", "int64", jnp.bfloat16, "float64"))]
    with x64(wide):
        for args in itertools.product(operands, repeat=count):
            try:
                expected = jax.make_jaxpr(getattr(jax.numpy, name))(*args).out_avals
            except (TypeError, ValueError, NotImplementedError):
                continue
            found = cotan.make_jaxpr(getattr(jnp, name))(*args).out_avals
            assert [a.dtype for a in found] == [a.dtype for a in expected], args
            if name == "power" and isinstance(args[1], int):  # whose type depends on whether it is traced
                continue
            # JAX follows no rule for the weakness of booleans, or of an integer array met with a Python float.
            if not found[0].shape and found[0].dtype != bool:
                assert [a.weak_type for a in found] == [a.weak_type for a in expected], args


OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne".split()


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_promote_as_jax_does(name):
    apply = getattr(operator, name)

    def mixtures(library, *arrays):
        f, i, h, weak = map(library.numpy.asarray, arrays)
        pairs = [(f, 2), (2, f), (i, 2), (i, 2.5), (2.5, i), (h, 1.5), (f, i), (h, weak), (weak, 3), (arrays[0], h)]
        return [apply(x, y) for x, y in pairs]

    check(mixtures, np.float32([1, 2.5]), np.int8([2, 3]), np.float16([1, 3]), 2.0)


@pytest.mark.parametrize(
    "call",
    [
        Call("clip", SPECIAL, -1, 2),
        Call("clip", INTS, max=2.5),
        Call("clip", FLOATS, 3, 1),
        Call("round", FLOATS / 7, 2),
        Call("round", FLOATS * 70, -1),
        Call("round", (FLOATS / 7).astype(np.float16), 1),
        Call("ldexp", FLOATS, INTS),
        Call("power", INTS, np.abs(INTS)),
        Call("power", FLOATS, INTS),
        Call("power", BOOLS, 3),
        Call("angle", COMPLEX, deg=True),
        Call("nan_to_num", SPECIAL, nan=1, posinf=2, neginf=3),
        Call("nan_to_num", SPECIAL, nan=-np.inf),
        Call("isclose", SPECIAL, SPECIAL + 0.01, rtol=0, atol=0.1, equal_nan=True),
        Call("allclose", FLOATS, FLOATS * 1.000001),
        Call("array_equal", SPECIAL, SPECIAL, equal_nan=True),
        Call("array_equal", SPECIAL, FLOATS),
        Call("array_equiv", FLOATS[None], FLOATS),
        Call("array_equiv", SPECIAL[None], FLOATS),
        Call("floor_divide", INTS, 0),
        Call("floor_divide", FLOATS, 0),
        Call("remainder", INTS, 0),
        Call("add", SAMPLES["u"], 300),
        Call("sin", 1),
        Call("sin", FLOATS[:0]),
        Call("float16", 3),
    ],
    ids=str,
)
def test_keywords(call):
    call.check()


@pytest.mark.parametrize(
    "call",
    [
        Call("add", FLOATS, [1]),
        Call("add", FLOATS, SPECIAL),
        Call("add", FLOATS[None], SPECIAL),
        Call("add", INTS, 2**31),
        Call("add", FLOATS, FLOATS, out=FLOATS),
        Call("add", np.zeros(6, cotan.dtypes.float0), FLOATS),
        Call("sin", "a"),
        Call("subtract", BOOLS, BOOLS),
        Call("bitwise_and", FLOATS, FLOATS),
        Call("power", INTS, -1),
        Call("gcd", FLOATS, INTS),
        Call("ldexp", FLOATS, FLOATS),
        Call("clip", COMPLEX, 0, 1),
        Call("round", BOOLS),
        Call("isdtype", np.float32, "whole"),
        *[Call(name, COMPLEX) for name in "fabs floor trunc signbit frexp spacing i0 isposinf".split()],
        *[Call(name, COMPLEX, COMPLEX) for name in "hypot copysign floor_divide".split()],
    ],
    ids=str,
)
def test_errors(call):
    call.check_error()


@pytest.mark.parametrize(
    "product",
    [
        lambda x, mask: (x * mask, mask * x, x.astype("float16") * mask, x.astype("complex64") * mask),
        lambda x, mask: (np.inf * mask, mask * x[0], np.full(3, np.nan, "float32") * mask, 2 * mask, mask * mask),
        lambda x, mask: (x * mask[0], x * mask[:, None], x * False),
    ],
    ids=["same shape", "other operands", "broadcast mask"],
)
def test_a_product_with_a_mask_hides_nan_where_it_does_in_jax(product):
    check(lambda lib, x: product(lib.numpy.asarray(x), lib.numpy.asarray(x) < 0), np.float32([np.inf, np.nan, -3]))


def test_a_mask_needs_promotion_too():
    with cotan.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        jnp.ones(2) * jnp.ones(2, bool)


def test_operators_and_other_objects():
    class Wrapped:
        def __jax_array__(self):
            return jnp.ones(2)

    x = jnp.ones(2)
    assert_array_equal(x + Wrapped(), [2, 2])
    assert_array_equal(jnp.sum(Wrapped()), 2)
    assert operator.eq(x, None) is False and (x != "a") is True
    assert round(jnp.float32(2.5)).dtype == np.int32
    check_error(lambda library: library.numpy.ones(2) == [1, 1])
    check_error(lambda library: [1] * library.numpy.asarray(2))


def test_promotion_options():
    with cotan.numpy_dtype_promotion("strict"):
        assert (jnp.float32(1) + 1).dtype == np.float32
        with pytest.raises(ValueError, match="strict"):
            jnp.float32(1) + jnp.int32(1)
    with cotan.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        jnp.ones((2, 2)) * jnp.ones(2)
    with cotan.numpy_rank_promotion("warn"), pytest.warns(UserWarning, match="rank promotion"):
        jnp.ones((2, 2)) * jnp.ones(2)


def test_scalar_operands_bind_one_primitive():
    jaxpr = cotan.make_jaxpr(lambda x: (2 * x + 1.5) ** 2 / 3 < x)(FLOATS)
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["mul", "add", "integer_pow", "div", "lt"]


def test_scalar_types():
    assert jnp.float32 == np.float32 and jnp.float32 != jnp.int32 and {np.float32: 1}[jnp.float32] == 1
    assert np.dtype(jnp.bfloat16).name == "bfloat16" and isinstance(np.int8(1), jnp.int8)
    assert jnp.issubdtype(jnp.bfloat16, jnp.floating) and jnp.isdtype(jnp.uint8, ("bool", "integral"))
    assert jnp.finfo(jnp.float16).max == 65504 and jnp.result_type(1, jnp.int8) == np.int8
    assert jnp.isscalar(jnp.float32(1)) and not jnp.isscalar([1]) and jnp.iscomplexobj([1j])
    assert pickle.loads(pickle.dumps([jnp.float32, jnp.add, jnp.sin])) == [jnp.float32, jnp.add, jnp.sin]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 64, 127, -3])
def test_division_by_a_python_integer(divisor):
    x = np.arange(-128, 128).astype(np.int8)
    for divide in both(lambda x: divmod(jnp.asarray(x), divisor)):
        assert_array_equal(divide(x), divmod(x, divisor), strict=True)


def test_integers_agree_with_numpy():
    x, n = np.int32([3, -5, 1, -1, 2, 7]), np.int32([64, 65, 1000, 1001, 40, 2**31 - 1])
    for power in both(jnp.power):
        assert_array_equal(power(x, n), x**n)
        assert_array_equal(power(x, -n), [0, 0, 1, -1, 0, 0])
    values = np.int32([-251, -250, -150, -49, 0, 50, 149, 150, 2**30 + 50])
    assert_array_equal(jnp.round(values, -2), np.round(values, -2))
    assert_array_equal(jnp.clip(SAMPLES["u"], -1, 300), SAMPLES["u"])
    assert jnp.uint32(5) & 0xFFFFFFFE == 4


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_float_parts_are_exact(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = np.frombuffer(rng.bytes(4096), dtype)
    x = np.concatenate([x[np.isfinite(x)], dtype([0, info.smallest_subnormal, info.tiny / 3, info.max])])
    n = rng.integers(-3 * info.maxexp, 3 * info.maxexp, x.shape, np.int32)
    with x64(), np.errstate(all="ignore"):
        for ldexp, frexp in zip(both(jnp.ldexp), both(jnp.frexp)):
            assert_array_equal(ldexp(x, n), np.ldexp(x, n))
            assert_array_equal(frexp(x), np.frexp(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logarithms_are_exact_at_powers(dtype):
    info = np.finfo(dtype)
    twos, tens = np.arange(info.minexp, info.maxexp), np.arange(-37, 39)
    x = np.exp(np.random.default_rng(0).uniform(-100, 88, 500) ** np.repeat([1, -1], 250)).astype(dtype)
    with x64():
        for log2, log10 in zip(both(jnp.log2), both(jnp.log10)):
            assert_array_equal(log2(np.ldexp(dtype(1), twos)), twos)
            assert_array_equal(log10(dtype([float(f"1e{n}") for n in tens])), tens)
            assert_allclose(log2(x), np.log2(x), rtol=3 * info.eps)
            assert_allclose(log10(x), np.log10(x), rtol=3 * info.eps)


def test_extreme_floats_agree_with_numpy():
    with np.errstate(all="ignore"):
        assert_array_equal(jnp.modf(SPECIAL), np.modf(SPECIAL))
        assert_array_equal(jnp.floor_divide(SPECIAL[:, None], SPECIAL), SPECIAL[:, None] // SPECIAL)
        assert_allclose(jnp.logaddexp(SPECIAL[:, None], SPECIAL), np.logaddexp(SPECIAL[:, None], SPECIAL), rtol=1e-6)
    assert_allclose(jnp.hypot(3e30, 4e30), 5e30, rtol=1e-6)
    assert_allclose(jnp.i0(np.float32([0, 0.9, 1.1, 91])), np.i0([0, 0.9, 1.1, 91]), rtol=1e-5)
    assert jnp.round(np.float32(3e38), 5) == np.float32(3e38) and jnp.round(123.0, -60) == 0


@pytest.mark.parametrize(
    ("function", "exact", "points"),
    [
        (jnp.log10, mpmath.log10, [0.3, 1, 8]),
        (jnp.sinc, mpmath.sincpi, [0, 1e-6, 0.3, 0.33, -2.2]),
        (jnp.i0, lambda x: mpmath.besseli(0, x), [0, 1e-6, -0.99, 1.01, 8]),
        (lambda x: jnp.logaddexp(x, 0), lambda x: mpmath.log(1 + mpmath.exp(x)), [0, -20, 3]),
        (lambda x: jnp.logaddexp2(1, x), lambda x: mpmath.log(2 + 2**x, 2), [1, -4]),
        (lambda x: jnp.hypot(x, 2), lambda x: mpmath.hypot(x, 2), [0, 2, -2, 5]),
    ],
)
def test_derivatives_where_formulas_change(function, exact, points):
    with x64(), mpmath.workdps(40):
        for order in range(4):
            expected = [float(mpmath.diff(exact, x, order)) for x in points]
            assert_allclose(cotan.vmap(function)(np.float64(points)), expected, rtol=1e-9, atol=1e-13)
            function = cotan.grad(function)


def test_logaddexp_derivatives_are_finite_at_the_extremes():
    for x, y in [(1e9, 1e9), (-np.inf, -np.inf), (np.inf, 1.0), (-np.inf, 0.0)]:
        assert sum(cotan.grad(jnp.logaddexp, (0, 1))(x, y)) == 1


@pytest.mark.parametrize("name", "divide power remainder fmod floor_divide copysign fmax hypot arctan2".split())
def test_gradients(name):
    with x64():
        check_grads(getattr(jnp, name), (np.float64([0.7, 5.3]), np.float64([-2.1, 1.2])), order=2)
