"""Elementwise primitives through StableHLO, on the values where devices tend to differ."""

import numpy as np
import pytest
from on_xla import check

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan.scipy import special

INTEGERS = "int2 uint2 int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()
SMALL_FLOATS = "float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz".split()
SMALL_FLOATS += "float8_e5m2 float8_e5m2fnuz float8_e8m0fnu".split()
FLOATS = ["bfloat16", "float16", "float32", "float64"]
ALL = ["bool", *INTEGERS, *SMALL_FLOATS, *FLOATS, "complex64", "complex128"]
QUICK = "bool int4 int32 uint64 bfloat16 float32 complex64".split()
EDGES = [0, -0.0, 0.3, -0.5, 1, -1, 1.5, 2.5, -3, 7, 49, -130, 300, 7e4, 3e9, -1e19, np.inf, -np.inf, np.nan]


def among(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in names]


@pytest.fixture(autouse=True)
def wide_types():
    with cotan.enable_x64(True), np.errstate(all="ignore"):
        yield


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        info = jnp.iinfo(dtype)
        wanted = [info.min, info.max, info.max - 1, -3, -1, 0, 1, 2, 5, info.bits - 1, info.bits, 100]
        return np.array(sorted({int(x) for x in wanted if info.min <= x <= info.max}), dtype)
    values = np.array(EDGES).astype(dtype)
    return values[~(abs(values.astype(complex)) < 1e-37) | (values == 0)]  # XLA flushes subnormal numbers


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


def applied(names, module=lax):
    return lambda *args: {name: getattr(module, name)(*args) for name in names.split()}


@pytest.mark.parametrize("dtype", among(INTEGERS))
def test_integers(dtype):
    binary = applied(
        "add sub mul div rem max min eq lt ge bitwise_and bitwise_xor shift_left shift_right_logical "
        "shift_right_arithmetic"
    )
    unary = applied("neg sign square bitwise_not population_count clz")
    check(lambda x, y: (binary(x, y), unary(x), lax.clamp(x, y, x[::-1]), lax.select_n(x, y, x, ~y)), *pairs(dtype))


def test_integers_and_constants():
    def by_constants(x):
        return [f(x, np.int32(y)) for f in (lax.div, lax.rem, lax.shift_left) for y in (0, -1, 3, 40)]

    check(by_constants, edges("int32"))


@pytest.mark.parametrize("dtype", among(SMALL_FLOATS + FLOATS))
def test_exact_operations_on_floats(dtype):
    binary, unary = (
        applied("add sub mul div rem max min eq ne lt ge"),
        applied("neg abs sign floor ceil round is_finite"),
    )
    x, y = pairs(dtype)
    check(
        lambda x, y: (
            binary(x, y),
            unary(x),
            jnp.round(x),
            lax.clamp(x, y, x[::-1]),
            lax.lt_to_p.bind(x, y) | (x != x) | (y != y),
        ),
        x,
        y,
        tol=0,
    )


def test_signed_zeros():
    def signs(x, y):
        return {
            name: jnp.signbit(z) for name, z in (applied("add mul max min")(x, y) | applied("sign ceil")(x)).items()
        }

    check(signs, np.float32([0, -0.0, 0, -0.0]), np.float32([0, 0, -0.0, -0.0]))


def test_constants_do_not_let_arithmetic_be_rearranged():
    check(lambda x: (x / 49, (x / 100 + 2.0**52) - 2.0**52), np.arange(1.0, 200) * 49, tol=0)


@pytest.mark.parametrize("dtype", among(ALL))
def test_conversions(dtype):
    targets = [name for name in ALL if "complex" in name or "complex" not in dtype]
    check(lambda x: {name: lax.convert_element_type(x, name) for name in targets}, edges(dtype), tol=0)


def test_a_cast_down_and_up_rounds():
    check(lambda x: [x.astype(name).astype("float32") for name in ("bfloat16", "float16")], np.float32([1.0001]), tol=0)


@pytest.mark.parametrize("dtype", among(["int4", "uint8", "bfloat16", "float32", "int64"]))
def test_bitcasts(dtype):
    def casts(x):
        narrow = lax.bitcast_convert_type(x, "uint4")
        return narrow, lax.bitcast_convert_type(narrow, dtype), lax.bitcast_convert_type(x, f"uint{bits}")

    bits = (jnp.iinfo if "int" in dtype else jnp.finfo)(dtype).bits
    check(casts, edges(dtype)[:-1])


ELEMENTARY = "exp exp2 expm1 log log1p logistic sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"


@pytest.mark.parametrize("dtype", among(FLOATS))
def test_elementary_functions(dtype):
    functions = applied(ELEMENTARY + " cbrt erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e")
    check(functions, np.concatenate([edges(dtype), np.linspace(-9.1, 30, 41).astype(dtype)]))
    check(applied("pow atan2"), *pairs(dtype))


def test_small_results_are_accurate_too():
    x = np.float32([1e-20, 1e-6, -1e-3, 0.04, -7, -30, 9])
    functions = applied("exp expm1 logistic sin tanh sinh asinh erf erfc")
    check(lambda x: {name: jnp.log(abs(y)) for name, y in functions(x).items()}, x, tol=2e-6)


def test_powers_with_integer_exponents():
    x, n = np.meshgrid(edges("float32"), np.int32([0, 1, -1, 2, 3, -3, 2**30 + 1]))
    check(lambda x, n: (lax.pow(x, n), x**3, x**-2, lax.nextafter(x + 0.1, 2 * x)), x, n)


@pytest.mark.parametrize("dtype", among(["complex64", "complex128"]))
def test_complex_functions(dtype):
    parts = np.array([0.3, -0.7, 2.5, -6, 11])
    z = (parts + 1j * parts[:, None]).astype(dtype).ravel()
    check(lambda z: (applied(ELEMENTARY + " abs sign conj")(z), applied("mul div pow max eq")(z, z[::-1] / 4)), z)
    check(lambda z: (abs(z), z / z, lax.sqrt(z)), np.array([1e30 + 1e30j, complex(-4, -0.0), -4], dtype))


SPECIAL = {
    1: "dawsn erfcx gamma gammasgn i0 i1 log_ndtr logit ndtr ndtri spence expi fresnel sici",
    2: "beta betaln owens_t poch xlog1py xlogy gammainc gammaincc",
    3: "betainc hyp1f1",
}


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_special_functions(count, dtype):
    x = np.array([0.01, 0.4, 0.93, 2.5, 11], dtype)
    check(applied(SPECIAL[count], special), *[x, x[::-1] + 1, x / 12][:count])
