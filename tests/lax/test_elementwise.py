"""Elementwise primitives against JAX: values, types, errors, derivatives and batching."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import lax
from cotan._core import dtypes
from cotan.lax._arithmetic import fma_p
from cotan.test_util import check_grads

# Functions of `lax` by their number of operands and the kinds of dtype that they take.
FAMILIES = [
    (1, "iufc", "neg sign square"),
    (1, "ifc", "abs"),
    (1, "f", "floor ceil round is_finite cbrt erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e"),
    (1, "fc", "sqrt rsqrt reciprocal exp exp2 expm1 log log1p logistic sin cos tan asin acos atan"),
    (1, "fc", "sinh cosh tanh asinh acosh atanh"),
    (1, "c", "real imag conj"),
    (1, "biu", "bitwise_not"),
    (1, "iu", "population_count clz"),
    (2, "iufc", "add sub mul div"),
    (2, "iuf", "rem"),
    (2, "biufc", "max min eq ne"),
    (2, "biuf", "lt le gt ge"),
    (2, "biu", "bitwise_and bitwise_or bitwise_xor"),
    (2, "iu", "shift_left shift_right_logical shift_right_arithmetic mulhi"),
    (2, "fc", "pow atan2"),
    (2, "f", "nextafter igamma igammac"),
    (3, "iuf", "clamp"),
]
OPERATIONS = {name: (count, kinds) for count, kinds, names in FAMILIES for name in names.split()}
USUAL = {"b": np.bool_, "i": np.int32, "u": np.uint8, "f": np.float32, "c": np.complex64}
SIGNED_FLOAT8 = [f"float8_{name}" for name in "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz".split()]
OTHERS = [np.int8, np.uint16, np.int64, np.uint64, np.float16, np.dtype("bfloat16"), np.float64, np.complex128]
SMOOTH = [name for name, (_, kinds) in OPERATIONS.items() if "f" in kinds and "b" not in kinds] + ["max", "min"]
SMOOTH = [name for name in SMOOTH if name not in ("is_finite", "nextafter")]


def operands(name, dtype, shapes=((2, 9), (1, 9), ())):
    rng, kind = np.random.default_rng(0), dtypes.kind(np.dtype(dtype))
    shapes = [(), shapes[0], ()] if name == "clamp" else shapes[: OPERATIONS[name][0]]
    if kind in "iu":
        info = np.iinfo(dtype)
        pool = np.array([0, 1, 2, 3, 7, info.bits, info.max, info.min, info.max // 3, info.min // 5], dtype)
        return [rng.choice(np.concatenate([pool, ~pool]), shape) for shape in shapes]
    low, high = {"acosh": (1.1, 3), "round": (-3, 3), "abs": (-1, 1), "max": (-1, 1)}.get(name, (0.1, 0.9))
    values = [rng.uniform(low, high, shape) + (1j * rng.normal(size=shape) if kind == "c" else 0) for shape in shapes]
    return [np.asarray(x > 0.5 if kind == "b" else x).astype(dtype) for x in values]


def apply_all(names):
    return lambda library, arguments: [getattr(library.lax, name)(*args) for name, args in zip(names, arguments)]


@pytest.mark.parametrize(
    "dtype", [*USUAL.values(), *[pytest.param(dtype, marks=pytest.mark.slow) for dtype in OTHERS]], ids=str
)
@pytest.mark.parametrize("names", [names for _, _, names in FAMILIES])
def test_values_match_jax(names, dtype):
    names = [name for name in names.split() if dtypes.kind(np.dtype(dtype)) in OPERATIONS[name][1]]
    with x64(dtypes.to_real(np.dtype(dtype)).itemsize == 8):
        check(apply_all(names), [operands(name, dtype) for name in names])


@pytest.mark.parametrize("name", OPERATIONS)
def test_other_kinds_of_dtype_are_refused(name):
    for kind in set(USUAL) - set(OPERATIONS[name][1]):
        if (name, kind) not in [("conj", "f"), ("clamp", "b"), ("clamp", "c")]:
            with pytest.raises(TypeError, match="does not accept dtype|negative powers"):
                getattr(lax, name)(*operands(name, USUAL[kind]))


ONES = np.ones(3, np.float32)
CALLS = [
    lambda lax: lax.add(1.0, 2.0),
    lambda lax: lax.add(1.0, ONES),
    lambda lax: lax.eq(1, 1),
    lambda lax: lax.abs(1j),
    lambda lax: lax.complex(1.0, np.inf),
    lambda lax: lax.conj(ONES),
    lambda lax: lax.exp(ONES[:0]),
    lambda lax: lax.exp(ONES, accuracy=lax.AccuracyMode.DEFAULT),
    lambda lax: lax.mul(np.int8(100), np.int8(3), out_dtype=np.int32),
    lambda lax: lax.pow(-2 * ONES, np.int32([-1, 0, 3])),
    lambda lax: [lax.integer_pow(1.5 * ONES, y) for y in (-3, 0, 1, 2, 11)],
    lambda lax: lax.integer_pow(np.int32([3, -7]), 25),
    lambda lax: [lax.round(np.float32([-1.5, -0.5, 0.49999997, 0.5, 2.5]), way) for way in lax.RoundingMethod],
    lambda lax: lax.select(True, 1.0, 2.0),
    lambda lax: lax.select_n(np.int32([-1, 1, 5]), ONES, 2 * ONES, 3 * ONES),
    lambda lax: lax.select_n(np.int32([0, 0, 0]), ONES),
    lambda lax: lax.convert_element_type(300, np.int8),
    lambda lax: lax.convert_element_type(1.5, float),
    lambda lax: lax.stop_gradient({"a": lax.neg(ONES)}),
    lambda lax: lax.bitcast_convert_type(np.uint8(0x21), np.dtype("uint4")),
]
ERRORS = [
    lambda lax: lax.add(ONES, 1),
    lambda lax: lax.add(ONES, ONES[None]),
    lambda lax: lax.add(ONES, ONES[:2]),
    lambda lax: lax.add([1.0], 1.0),
    lambda lax: lax.pow(ONES, ONES.astype(np.float16)),
    lambda lax: lax.integer_pow(1, -1),
    lambda lax: lax.select(True, ONES, 1.0),
    lambda lax: lax.select(ONES > 0, 1.0, 1.0),
    lambda lax: lax.select(ONES, ONES, ONES),
    lambda lax: lax.select(True, 1, 1.0),
    lambda lax: lax.select_n(True, 1, 2, 3),
    lambda lax: lax.clamp(ONES, 1.0, ONES),
    lambda lax: lax.complex(np.float16(1), np.float16(1)),
    lambda lax: lax.convert_element_type(1.0, None),
    lambda lax: lax.bitcast_convert_type(True, np.int8),
    lambda lax: lax.bitcast_convert_type(np.zeros(3, np.uint8), np.int32),
    lambda lax: lax.Tolerance(),
]


@pytest.mark.parametrize("call", CALLS)
def test_calls_match_jax(call):
    check(lambda library: call(library.lax))


@pytest.mark.parametrize("call", ERRORS)
def test_errors_match_jax(call):
    check_error(lambda library: call(library.lax))


def test_floats_saturate_as_integers():
    x = np.float32([np.nan, np.inf, -np.inf, -1e20, -129.5, -0.9, 0.9, 127.9, 255.5, 2**31, 2**32, 2**63, 1e20])
    with x64():
        check(lambda library, x: [library.lax.convert_element_type(x, f"{k}{n}") for k in "iu" for n in (1, 4, 8)], x)


@pytest.mark.parametrize("old, new", list(itertools.permutations([np.uint8, np.int16, np.float32, np.int64], 2)))
def test_bitcasts_between_widths(old, new):
    x = np.arange(1, 49, dtype=np.uint8).view(old).reshape(3, 2, -1)
    x = x[..., 0] if x.itemsize > np.dtype(new).itemsize else x[..., : np.dtype(new).itemsize // x.itemsize]
    with x64():
        check(lambda library, x: library.lax.bitcast_convert_type(x, new), x)
        check(lambda library, x: library.vmap(lambda y: library.lax.bitcast_convert_type(y, new), 1)(x), x)
        assert_close(lax.bitcast_convert_type_p.expand(x, new_dtype=np.dtype(new)), lax.bitcast_convert_type(x, new))


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["float32", "float16", "bfloat16", *SIGNED_FLOAT8])), ids=str)
def test_nextafter_at_the_edges(dtype):
    info = dtypes.finfo(dtype)
    sizes = np.float32([0, info.smallest_subnormal, info.smallest_normal, 1, info.max])
    x, y = (grid.astype(dtype) for grid in np.meshgrid([*sizes, *-sizes, np.nan], [*sizes, *-sizes, np.nan]))
    expected = np.nextafter(x, y).astype(np.float32)
    for function in (lax.nextafter, lax.nextafter_p.expand, cotan.jit(lax.nextafter)):
        np.testing.assert_array_equal(np.asarray(function(x, y)).astype(np.float32), expected)


def test_nextafter_in_the_type_that_has_only_powers_of_two():
    x, y = np.meshgrid(*[2.0 ** np.arange(-127, 128, 2)] * 2)
    for function in (lax.nextafter, cotan.jit(lax.nextafter)):
        found = function(x.astype("float8_e8m0fnu"), y.astype("float8_e8m0fnu"))
        np.testing.assert_array_equal(np.asarray(found).astype(float), x * 2 ** np.sign(y - x))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_reduce_precision(dtype):
    x = np.concatenate([np.random.default_rng(0).normal(size=200) * 3, [0, np.inf, np.nan, 1.5, 2.5, 250]]).astype(
        dtype
    )
    formats = [(5, 10), (8, 7), (4, 3), (2, 1), (3, 0)]
    check(lambda library, x: [library.lax.reduce_precision(x, *bits) for bits in formats], x, tol=0)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_high_half_of_a_64_bit_product(dtype):
    x, y = np.frombuffer(np.random.default_rng(0).bytes(1600), dtype).reshape(2, -1)
    with x64():
        assert lax.mulhi(x, y).tolist() == [int(a) * int(b) >> 64 for a, b in zip(x, y)]


def test_fused_product_is_not_rounded():
    a, b = np.random.default_rng(0).normal(size=(2, 100)) * [[1e300], [1e-290]]
    with x64():
        expected = [float(Fraction(x) * Fraction(y) - Fraction(x * y)) for x, y in zip(a, b)]
        assert fma_p.bind(a, b, -a * b).tolist() == cotan.jit(fma_p.bind)(a, b, -a * b).tolist() == expected


def test_extrema_order_zeros_and_keep_nan():
    x, y = np.float32([0, -0.0, np.nan, 1]), np.float32([-0.0, 0, 1, np.nan])
    for function, negative in [(lax.max, False), (lax.min, True)]:
        for result in map(np.asarray, (function(x, y), cotan.jit(function)(x, y))):
            assert list(np.signbit(result[:2])) == [negative] * 2 and np.isnan(result[2:]).all()


def test_total_order():
    x = np.float32([-np.nan, -np.inf, -1, -0.0, 0, 1e-45, np.inf, np.nan])
    rank = np.arange(x.size)
    for primitive, compare in [(lax.lt_to_p, np.less), (lax.le_to_p, np.less_equal), (lax.eq_to_p, np.equal)]:
        for function in (primitive.bind, cotan.jit(primitive.bind)):
            assert_close(function(x[:, None], x[None]), compare(rank[:, None], rank[None]))


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives(name):
    with x64():
        check_grads(getattr(lax, name), operands(name, np.float64, ((2, 3), (1, 3), ())), order=2, eps=1e-5)
        if "c" in OPERATIONS[name][1] and name not in ("max", "min"):
            check_grads(getattr(lax, name), operands(name, np.complex128, ((2, 3), (1, 3), ())), order=2, eps=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: lax.imag(lax.conj(lax.complex(x, y)) * lax.complex(y, x) ** 2),
        lambda x, y: lax.real(lax.exp(lax.convert_element_type(x, np.complex128))) - y,
        lambda x, y: lax.select_n(np.int32([0, 1, 2]), x, x * y, -x),
        lambda x, y: lax.select_n_p.bind(np.array([True, False, True]), x * x, y),
        lambda x, y: lax.integer_pow(x, -3) + lax.integer_pow(y, 1) + lax.integer_pow(y, 0),
        lambda x, y: lax.pow(x * y, np.int32([0, -2, 3])),
        lambda x, y: fma_p.bind(x, y, x),
        lambda x, y: lax.copy_p.bind(x) * lax.reduce_precision(y, 11, 50),
    ],
)
def test_derivatives_of_structural_primitives(function):
    with x64():
        check_grads(function, (np.array([0.3, 0.7, 1.2]), np.array(0.9)), order=2)


def test_derivatives_at_corners_match_jax():
    def corners(library):
        grad, lax = library.grad, library.lax
        clamped = [grad(lax.clamp, (0, 1, 2))(0.0, x, 1.0) for x in (-1.0, 0.0, 0.5, 1.0, 2.0)]
        stopped = grad(lambda x: x * lax.stop_gradient(x))(3.0)
        return grad(lax.abs)(0.0), grad(lax.abs)(0j), grad(lax.max, (0, 1))(1.0, 1.0), clamped, stopped

    check(corners, weak=False)


@pytest.mark.parametrize("exponents", [np.arange(4), np.arange(4.0)])
def test_powers_of_zero_have_finite_derivatives(exponents):
    series = lambda x: lax.pow(x, exponents).sum()
    assert [cotan.grad(series)(0.0), cotan.grad(cotan.grad(series))(0.0)] == [1, 2]


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_derivatives_survive_squares_that_would_not(size):
    np.testing.assert_allclose(cotan.grad(lax.asinh)(-size), 1 / np.hypot(1, size), rtol=1e-6)
    slopes = cotan.grad(lax.atan2, (0, 1))(3 * size, 4 * size)
    np.testing.assert_allclose(slopes, [0.16 / size, -0.12 / size], rtol=1e-6)


def test_a_product_of_tangents_cannot_be_transposed():
    with pytest.raises(NotImplementedError, match="not linear"):
        cotan.linear_transpose(lambda x: lax.mul(x, x), 1.0)(1.0)


@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((2, 1), (1, 3)), ((), (2, 3)), ((2, 3), ()), ((), ())])
@pytest.mark.parametrize("function", [lax.sub, lax.igamma, lambda x, y: lax.select_n_p.bind(lax.lt(x, y), x, y)])
def test_batching(function, shapes):
    rng = np.random.default_rng(0)
    for axes in itertools.product(*[[None, *range(len(shape) + 1)] for shape in shapes]):
        if axes != (None, None):
            full = [shape if axis is None else (*shape[:axis], 4, *shape[axis:]) for shape, axis in zip(shapes, axes)]
            args = [np.float32(rng.uniform(1, 2, shape)) for shape in full]
            pick = lambda index: [x if axis is None else x.take(index, axis) for x, axis in zip(args, axes)]
            assert_close(cotan.vmap(function, axes)(*args), np.stack([function(*pick(index)) for index in range(4)]))


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["int2", "int4", "uint2", "uint4"])), ids=str)
def test_small_integers_wrap_at_their_own_width(dtype):
    info = dtypes.iinfo(dtype)
    x, y = np.meshgrid(*[np.arange(info.min, info.max + 1)] * 2)
    mask = (1 << info.bits) - 1
    signed = (x & mask) - 2 * (x & (mask + 1) // 2)
    cases = {
        lax.add: x + y,
        lax.mul: x * y,
        lax.max: np.maximum(x, y),
        lax.shift_left: x << (y & mask),
        lax.shift_right_logical: (x & mask) >> (y & mask),
        lax.shift_right_arithmetic: signed >> (y & mask),
    }
    for function, expected in cases.items():
        np.testing.assert_array_equal(function(x.astype(dtype), y.astype(dtype)), expected.astype(dtype))


@pytest.mark.parametrize("transform", [lambda f: f, cotan.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_bit_counts_of_narrow_integers_see_only_their_own_bits(dtype, transform):
    patterns = range(16)
    x = np.array(patterns).astype(dtype)
    assert np.asarray(transform(lax.population_count)(x)).tolist() == [p.bit_count() for p in patterns]
    assert np.asarray(transform(lax.clz)(x)).tolist() == [4 - p.bit_length() for p in patterns]
