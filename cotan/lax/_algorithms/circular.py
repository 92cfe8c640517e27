"""Sines, tangents and their inverses for float32 and float64, without branches but for huge arguments."""

import math
from collections.abc import Sequence

from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms.libm import integer_shifter, rarely
from cotan.lax._formula import Term, fma, polynomial, where

# pi/2 as a sum of three floats, in each precision. All are positive, so that taking none of them leaves -0 as it is.
_HALF_PI = (
    (1.570796251296997, 7.549789415861596e-08, 5.390302529957765e-15),
    (1.5707963267948966, 6.123233995736765e-17, 1.0828566739219140e-32),
)
# Above these, three parts are too few.
_LIMIT = (2.0**17, 2.0**40)


def _subtract_quarter_turns(x: Term, count: Term, each: int) -> Term:
    for part in _HALF_PI[x.double]:
        x = fma(count, -each * part, x)
    return x


def _odd_series(x: Term, z: Term, coefficients: Sequence[float]) -> Term:
    """`x + x z P(z)`. The added zero keeps the sign of `x = -0` when P is negative."""
    return fma(polynomial(z, (0, *coefficients)), x, x)


def _negate_if_odd(x: Term, count: Term) -> Term:
    return (x.bits ^ (count << (x.info.bits - 1))).view(x.dtype)


def _or_libm(name: str, x: Term, result: Term) -> Term:
    return rarely(abs(x) > _LIMIT[x.double], result, name, x)


def sin_and_cos_reduced(r: Term) -> tuple[Term, Term]:
    """The sine and cosine of an angle of at most pi/4."""
    z = r * r
    return _odd_series(r, z, C.SIN[r.double]), polynomial(z, (1, *C.COS[r.double]))


def _quadrant(x: Term) -> tuple[Term, Term, Term]:
    """The number of quarter turns in `x` (in the low bits), and the sine and cosine of what is left."""
    shifted = fma(x, 2 / math.pi, integer_shifter(x))
    return shifted.bits, *sin_and_cos_reduced(_subtract_quarter_turns(x, shifted - integer_shifter(x), 1))


def _sine_in_quadrant(count: Term, sine: Term, cosine: Term) -> Term:
    return _negate_if_odd(where((count & 1) == 0, sine, cosine), count >> 1)


def sin(x: Term) -> Term:
    if x.double:
        return _or_libm("sin", x, _sine_in_quadrant(*_quadrant(x)))
    # In float32, one polynomial over half a turn is accurate enough, and cheaper than choosing between two.
    shifted = fma(x, 1 / math.pi, integer_shifter(x))
    r = _subtract_quarter_turns(x, shifted - integer_shifter(x), 2)
    return _or_libm("sin", x, _negate_if_odd(_odd_series(r, r * r, C.SIN_HALF_TURN), shifted.bits))


def cos(x: Term) -> Term:
    count, sine, cosine = _quadrant(x)
    return _or_libm("cos", x, _sine_in_quadrant(count + 1, sine, cosine))


def tan(x: Term) -> Term:
    count, sine, cosine = _quadrant(x)
    even = (count & 1) == 0
    return _or_libm("tan", x, where(even, sine, -cosine) / where(even, cosine, sine))


def sin_and_cos_pi(x: Term) -> tuple[Term, Term]:
    """`sin(pi x)` and `cos(pi x)`, with their zeros exactly where they belong."""
    x = x - 2 * F.rint(0.5 * x)
    shifted = fma(x, 2, integer_shifter(x))
    sine, cosine = sin_and_cos_reduced(math.pi * fma(shifted - integer_shifter(x), -0.5, x))
    return _sine_in_quadrant(shifted.bits, sine, cosine), _sine_in_quadrant(shifted.bits + 1, sine, cosine)


def _quarter_turns_minus(count: int, angle: Term) -> Term:
    head, tail, _ = _HALF_PI[angle.double]
    return count * head - (angle - count * tail)


def _asin_reduced(x: Term) -> tuple[Term, Term]:
    """Whether `|x| > 1/2`, and then `acos(|x|)`, from the half-angle formula; elsewhere `asin(x)`."""
    outer = abs(x) > 0.5
    z = where(outer, fma(abs(x), -0.5, 0.5), x * x)
    return outer, _odd_series(where(outer, 2 * F.sqrt(z), x), z, C.ASIN[x.double])


def asin(x: Term) -> Term:
    outer, angle = _asin_reduced(x)
    return where(outer, F.flip_sign(_quarter_turns_minus(1, angle), x), angle)


def acos(x: Term) -> Term:
    outer, angle = _asin_reduced(x)
    return where(outer, where(x < 0, _quarter_turns_minus(2, angle), angle), _quarter_turns_minus(1, angle))


def _atan_reduced(ratio: Term, inverted: Term) -> Term:
    angle = _odd_series(ratio, ratio * ratio, C.ATAN[ratio.double])
    return where(inverted, _quarter_turns_minus(1, angle), angle)


def atan(x: Term) -> Term:
    size = abs(x)
    steep = size > 1
    return F.flip_sign(_atan_reduced(where(steep, 1 / size, size), steep), x)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = where(steep, run, rise) / where(steep, rise, run)
    ratio = where(rise == run, where(rise == 0, 0, y.like(1)), ratio)  # 0/0 and inf/inf have angles too
    angle = _atan_reduced(ratio, steep)
    return F.flip_sign(where(x.bits < 0, _quarter_turns_minus(2, angle), angle), y)
