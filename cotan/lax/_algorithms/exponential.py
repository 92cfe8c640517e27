"""Exponentials, logarithms, powers and hyperbolic functions of float32 and float64, without branches.

These are inlined into vector kernels, so every operation counts. `docs/accuracy.md` has the error bounds.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms.libm import integer_shifter
from cotan.lax._formula import Term, at_least, at_most, fma, polynomial, where

LN2 = math.log(2)
# ln(2) as a sum of two floats, in each precision.
_LN2_PARTS = ((0.6931471824645996, -1.904654299957768e-09), (LN2, 2.3190468138462996e-17))
# Beyond these, an exponential has overflowed or underflowed.
_EXP_LIMIT = (110.0, 760.0)


def _scale(x: Term, n: Term) -> Term:
    return F.apply("scale", x, n)


def _reduce(x: Term, low: Term | None = None, bias: int = 0) -> tuple[Term, Term, Term]:
    """Write `x + low` as `n ln(2) + r`. Returns `r`, `n`, and a float with `n + bias` in its low bits."""
    shifter = integer_shifter(x) + bias
    shifted = fma(x, 1 / LN2, shifter)
    n = shifted - shifter
    head, tail = _LN2_PARTS[x.double]
    rough = fma(n, -head, x)
    return fma(n, -tail, rough) if low is None else rough + fma(n, -tail, low), n, shifted


def _power_of_two(shifted: Term) -> Term:
    """The float whose exponent field is the low bits of `shifted`."""
    return (shifted.bits << shifted.info.nmant).view(shifted.dtype)


def _exp_reduced(r: Term, factor: float = 1.0) -> Term:
    return polynomial(r, [factor * c for c in (1, *C.EXP[r.double])])


def exp(x: Term) -> Term:
    limit = _EXP_LIMIT[x.double]
    r, n, _ = _reduce(at_most(at_least(x, -limit), limit))
    return _scale(_exp_reduced(r), n)


def exp_nonpositive(x: Term, low: Term | None = None, factor: Term | None = None) -> Term:
    """`factor * exp(x + low)` for `x <= 0`, where one offset power of two covers the whole range."""
    offset = 96 if x.double else 48
    r, _, shifted = _reduce(at_least(x, -_EXP_LIMIT[x.double]), low, x.info.maxexp - 1 + offset)
    reduced = _exp_reduced(r, 2.0**-offset)
    return (reduced if factor is None else reduced * factor) * _power_of_two(shifted)


def exp2(x: Term) -> Term:
    limit = _EXP_LIMIT[x.double] * 1.5
    x = at_most(at_least(x, -limit), limit)
    n = F.rint(x)
    return _scale(polynomial(x - n, (1, *C.EXP2[x.double])), n)


def _half_expm1(x: Term) -> Term:
    """`expm1(x) / 2`, for an `x` that is not far outside the range in which that varies."""
    r, _, shifted = _reduce(x, bias=x.info.maxexp - 2)
    half = _power_of_two(shifted)
    return fma(half, fma(r * r, polynomial(r, C.EXPM1[x.double]), r), half - 0.5)


def expm1(x: Term) -> Term:
    limited = at_most(at_least(x, -40), 710 if x.double else 89)
    return where(abs(x) < 2.0**-60, x, 2 * _half_expm1(limited))


def logistic(x: Term) -> Term:
    small = exp_nonpositive((x.bits | F.sign_mask(x)).view(x.dtype))
    return where(x < 0, small, 1) / (small + 1)


def saturating(x: Term, limit: float, coefficients: Sequence[Sequence[float]]) -> Term:
    """The odd rational function `x P(x^2) / Q(x^2)`, which reaches 1 at `limit` and stays there."""
    z = at_most(x * x, limit * limit)
    return at_most(at_least(x * polynomial(z, coefficients[0]) / polynomial(z, coefficients[1]), -1), 1)


def tanh(x: Term) -> Term:
    if not x.double:
        return saturating(x, 9, C.TANH_SINGLE)
    half = _half_expm1(2 * at_most(abs(x), 20))
    return F.flip_sign(half / (half + 1), x)


def _half_exp(x: Term) -> Term:
    """`exp(|x|) / 2`, which is finite a little further than `exp` is."""
    r, n, _ = _reduce(at_most(abs(x), _EXP_LIMIT[x.double]))
    return _scale(_exp_reduced(r, 0.5), n)


def sinh(x: Term) -> Term:
    half, z = _half_exp(x), x * x
    return where(z < 1, fma(z * polynomial(z, C.SINH[x.double]), x, x), F.flip_sign(half - 0.25 / half, x))


def cosh(x: Term) -> Term:
    half = _half_exp(x)
    return at_least(half + 0.25 / half, 1)


def _bits_of(x: Term, number: float) -> int:
    return int(np.array(number, x.dtype).view(f"i{x.dtype.itemsize}"))


def _minus_exponent(x: Term) -> Term:
    """`-e`, in the place of an exponent field, for the `e` that brings `x / 2^e` between sqrt(1/2) and sqrt(2)."""
    unit = 1 << x.info.nmant
    return (_bits_of(x, math.sqrt(0.5)) + unit - 1 - x.bits) & -unit


def _times_power(x: Term, exponent: Term) -> Term:
    return (x.bits + exponent).view(x.dtype)


def _log_reduced(f: Term, minus_exponent: Term) -> Term:
    """`log(2^e (1 + f))`, given `-e` as a float that is scaled like an exponent field."""
    if f.double:
        s = f / (f + 2)
        z = s * s
        near_one = fma(s, fma(z, polynomial(z, C.LOG_DOUBLE), -f), f)
        near_one = where(f == 0, f, near_one)
    else:
        near_one = fma(f * f, polynomial(f, C.LOG_SINGLE), f)
    return fma(minus_exponent, -LN2 / 2**f.info.nmant, near_one)


def log_normal(x: Term) -> Term:
    """The logarithm of a number that is known to be positive, normal and finite."""
    exponent = _minus_exponent(x)
    return _log_reduced(_times_power(x, exponent) - 1, exponent.astype(x.dtype))


def _split(x: Term) -> tuple[Term, Term]:
    """`f` and the scaled `-e` of `x = 2^e (1 + f)`, for an `x` that may be subnormal."""
    subnormal, digits = x < float(x.info.smallest_normal), x.info.nmant
    x = where(subnormal, x * 2.0**digits, x)
    exponent = _minus_exponent(x)
    scaled = exponent.astype(x.dtype)
    return _times_power(x, exponent) - 1, where(subnormal, scaled + digits * 2.0**digits, scaled)


def _log_edges(x: Term, ordinary: Term) -> Term:
    """`ordinary` where `x` is positive and finite, and the logarithm of `x` elsewhere."""
    return where(x <= 0, where(x == 0, -math.inf, x.like(math.nan)), where(x < math.inf, ordinary, x))


def log(x: Term) -> Term:
    return _log_edges(x, _log_reduced(*_split(x)))


def log1p(x: Term) -> Term:
    # The rounded sum only chooses e. Then f = x / 2^e - (1 - 1 / 2^e) keeps every digit of x.
    rounded = x + 1
    exponent = _minus_exponent(rounded)
    four_over_power = (exponent + _bits_of(x, 4)).view(x.dtype)  # without the 4, it could be subnormal
    f = _times_power(x, exponent) - fma(four_over_power, -0.25, 1)
    return _log_edges(rounded, _log_reduced(f, exponent.astype(x.dtype)))


def _inverse_hyperbolic(x: Term, above_one: Term) -> Term:
    """`log1p(above_one)`, or `log(2x)` where `x` is too large to have been squared."""
    large = x > 2.0**30
    result = log1p(where(large, x - 1, above_one))
    return where(large, result + LN2, result)


def asinh(x: Term) -> Term:
    size, z = abs(x), x * x
    return F.flip_sign(_inverse_hyperbolic(size, size + z / (1 + F.sqrt(z + 1))), x)


def acosh(x: Term) -> Term:
    excess = x - 1
    return where(x < 1, math.nan, _inverse_hyperbolic(x, excess + F.sqrt(excess * (x + 1))))


def atanh(x: Term) -> Term:
    size = abs(x)
    return F.flip_sign(0.5 * log1p(2 * size / (1 - size)), x)


def cbrt(x: Term) -> Term:
    size = abs(x)
    guess = exp(_log_reduced(*_split(size)) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    return where((size > 0) & (size < math.inf), F.flip_sign(root, x), x)


def _two_sum(large: Term, small: Term) -> tuple[Term, Term]:
    """A rounded sum and its rounding error. `large` must be zero, or have an exponent no lower than `small`."""
    total = large + small
    return total, small - (total - large)


def _two_product(a: Term, b: Any) -> tuple[Term, Term]:
    product = a * b
    return product, fma(a, b, -product)


def precise_log(x: Term) -> tuple[Term, Term]:
    """The logarithm of a positive, finite float64 as a sum of two, to about 64 bits."""
    f, minus_exponent = _split(x)
    # log(1 + f) = 2s + 2s^3/3 + ..., where s = f / (2 + f). The first two terms need their low parts.
    bottom, bottom_low = _two_sum(f.like(2), f)
    inverse = 1 / bottom
    s = f * inverse
    s_low = fma(-s, bottom_low, fma(-s, bottom, f)) * inverse
    z, z_low = _two_product(s, s)
    cube, cube_low = _two_product(z, s)
    cube_low = fma(z_low, s, cube_low)
    second, second_low = _two_product(cube, 2 / 3)
    second_low = fma(cube, 3.700743415417188e-17, fma(cube_low, 2 / 3, second_low))
    rest = fma(cube * z, polynomial(z, C.POW_LOG_DOUBLE), fma(2 * s_low, fma(z, z + 1, 1), second_low))
    head, tail = (-part / 2**52 for part in _LN2_PARTS[True])
    whole, whole_low = _two_product(minus_exponent, head)
    total, first_error = _two_sum(whole, 2 * s)
    total, second_error = _two_sum(total, second)
    return _two_sum(total, (first_error + second_error) + fma(minus_exponent, tail, whole_low) + rest)


def _pow_exponent(size: Term, y: Term, logarithm: Term) -> Term:
    """`y log(size)`, given a logarithm that is right for positive, finite sizes. 1^y and x^0 are 1 even for NaN."""
    logarithm = where(size == 0, -math.inf, where(size < math.inf, logarithm, size))
    return where((size == 1) | (y == 0), 0, y * logarithm)


def _positive_pow_single(size: Term, y: Term) -> Term:
    """A float32 power by way of float64, in which short polynomials have digits to spare."""
    size, y = size.astype(dtypes.float64), y.astype(dtypes.float64)
    exponent = _minus_exponent(size)
    mantissa = _times_power(size, exponent)
    s = (mantissa - 1) / (mantissa + 1)
    logarithm = fma(exponent.astype(size.dtype), -LN2 / 2**52, s * polynomial(s * s, (2, *C.POW_LOG_SINGLE)))
    t = at_most(at_least(_pow_exponent(size, y, logarithm), -_EXP_LIMIT[False]), _EXP_LIMIT[False])
    r, _, shifted = _reduce(t, bias=1023)
    return (polynomial(r, (1, *C.POW_EXP_SINGLE)) * _power_of_two(shifted)).astype(dtypes.float32)


def _positive_pow_double(size: Term, y: Term) -> Term:
    head, tail = precise_log(size)
    t, limit = _pow_exponent(size, y, head), _EXP_LIMIT[True]
    low = where((abs(t) < limit) & (t != 0), fma(y, tail, fma(y, head, -t)), 0)
    r, n, _ = _reduce(at_most(at_least(t, -limit), limit), low)
    return _scale(_exp_reduced(r), n)


def power(x: Term, y: Term) -> Term:
    size = abs(x)
    result = _positive_pow_double(size, y.astype(x.dtype)) if x.double else _positive_pow_single(size, y)
    if y.kind in "iu":
        return where((y & 1) == 1, F.flip_sign(result, x), result)
    whole = F.floor(y) == y
    odd = whole & (F.floor(0.5 * y) != 0.5 * y)
    return where(odd, F.flip_sign(result, x), where((x < 0) & (x > -math.inf) & ~whole, math.nan, result))
