"""The confluent and Gauss hypergeometric functions. See chapters 13 and 15 of NIST's DLMF."""

import functools
import math

from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._algorithms.gamma_function import is_pole
from cotan.lax._elementwise import from_scipy
from cotan.lax._formula import Term, where
from cotan.lax._wide import Wide, repeat
from cotan.scipy.special._apply import call
from cotan.scipy.special._gamma import gamma_sign

# A series that would need more terms than this gives NaN.
_MOST_TERMS = 100_000
_RESCALE = 2.0**200


def _series(top: list[Term], bottom: list[Term], x: Term, count: Term) -> tuple[Term, Term]:
    """The first `count` terms of a hypergeometric series: their sum is `total * exp(log_scale)`."""

    def step(k: Term, term: Term, total: Term, rescales: Term) -> list[Term]:
        rise = math.prod((a + (k - 1) for a in top), start=x)
        fall = math.prod((b + (k - 1) for b in bottom), start=k)
        # A polynomial ends before it meets a pole.
        term = where((k > count) | ((fall == 0) & (term == 0)), 0, term * (rise / fall))
        large = abs(term) > _RESCALE
        scale = where(large, 1 / _RESCALE, x.like(1))
        return [term * scale, (total + term) * scale, where(large, rescales + 1, rescales)]

    affordable = count <= _MOST_TERMS
    _, total, rescales = repeat(where(affordable, count, 0), step, x.like(1), x.like(1), x.like(0))
    return where(affordable, total, math.nan), rescales * math.log(_RESCALE)


def _grow(value: Term, logarithm: Term) -> Term:
    root = F.exp(0.5 * logarithm)
    return value * root * root


def _hyp1f1(a: Term, b: Term, x: Term, polynomials: bool = True) -> Term:
    ends = is_pole(a) if polynomials else a != a
    # Kummer's transformation spares a negative argument the alternating series.
    mirror = (x < 0) & ~ends
    top, z, shift = where(mirror, b - a, a), where(mirror, -x, x), where(mirror, x, 0)
    far = ~is_pole(top) & ~ends & (z > 100 + (abs(b - top) + 1) * (abs(1 - top) + 1))
    count = z + 10 * F.sqrt(z) + 3 * F.sqrt(abs(top) * z) + F.at_least(-b, 0) + 30
    count = where(ends, -a, where(is_pole(top) & (z > 1000), -top, where(far, 40, count)))
    asymptotic = _series([b - top, 1 - top], [], 1 / z, where(far, count, 0))[0] * gamma_sign(b) * gamma_sign(top)
    log_size = F.lgamma(b) - F.lgamma(top) + (top - b) * F.log(z) + where(mirror, 0, z)
    total, log_scale = _series([top], [b], z, where(far, 0, count))
    result = _grow(where(far, asymptotic, total), where(far, log_size, log_scale + shift))
    return where(is_pole(b) & ~(is_pole(a) & (a >= b)), math.inf, result)


def _gauss_series(a: Term, b: Term, c: Term, z: Term, count: Term) -> Term:
    return _grow(*_series([a, b], [c], z, count))


def _continue_toward_one(a: Term, b: Term, c: Term, gap: Term, start: Term, value: Term, slope: Term) -> Term:
    """Follow the differential equation from `1 - start` to `1 - gap`, by Taylor steps that at most halve the distance.

    Unlike the connection formulas, this has no special cases where `c - a - b` is an integer.
    """
    terms = where(gap < start, 60 + 2 * (abs(a) + abs(b) + abs(c - a - b)), 0)

    def leg(_: Term, here: Term, value: Term, slope: Term) -> list[Term]:
        there = where(0.5 * here > gap, 0.5 * here, gap)
        # In t = (z' - z) / here, the Taylor coefficients obey a three-term recurrence.
        t, z = 1 - there / here, 1 - here

        def step(k: Term, previous: Term, current: Term, power: Term, total: Term, rate: Term) -> list[Term]:
            n = k - 1
            pull = (n + a) * (n + b) * here * previous - k * (n * (here - z) + c - (a + b + 1) * z) * current
            following = pull / (z * k * (k + 1))
            return [current, following, power * t, total + current * power * t, rate + k * current * power]

        first = slope * here
        total, rate = repeat(F.at_most(terms, _MOST_TERMS), step, value, first, t.like(1), value, t.like(0))[3:]
        return [there, total, rate / here]

    legs = where(gap > 0, F.at_most(F.log(start / gap) / math.log(2) + 1, 1100), 0)
    return repeat(where(gap < start, legs, 0), leg, start, value, slope)[1]


def _hyp2f1(a: Term, b: Term, c: Term, x: Term, polynomials: bool = True) -> Term:
    excess = c - a - b
    ends = (is_pole(a) | is_pole(b)) if polynomials else a != a
    mirror_ends = (is_pole(c - a) | is_pole(c - b)) & ~ends & (x < 1) if polynomials else ends
    # Euler's transformation gives a polynomial, or else Pfaff's brings a negative argument between 0 and 1.
    pfaff = (x < 0) & ~ends & ~mirror_ends
    kept, other = where(a < b, a, b), where(a < b, b, a)
    p, q = where(mirror_ends, c - kept, kept), where(mirror_ends | pfaff, c - other, other)
    factor = where(mirror_ends | pfaff, F.power(1 - x, where(pfaff, -kept, excess)), 1)
    z, gap = where(pfaff, x / (x - 1), x), where(pfaff, 1 / (1 - x), 1 - x)

    finite = ends | mirror_ends
    direct = finite | (gap >= 0.1)
    origin = where(direct, z, 0.9)
    degree = F.minimum(where(is_pole(p), -p, math.inf), where(is_pole(q), -q, math.inf))
    reach = abs(p) + abs(q) + F.at_least(-c, 0)
    count = where(finite, degree, (45 + 4 * reach) / -F.log(F.at_least(origin, 0.1)) + reach)
    value = _gauss_series(p, q, c, origin, count)
    slope = p * q / c * _gauss_series(p + 1, q + 1, c + 1, origin, where(direct, 0, count))
    continued = _continue_toward_one(p, q, c, where(direct, 0.1, gap), x.like(0.1), value, slope)
    result = factor * where(direct, value, continued)

    signs = gamma_sign(c) * gamma_sign(excess) * gamma_sign(c - a) * gamma_sign(c - b)
    at_one = signs * F.exp(F.lgamma(c) + F.lgamma(excess) - F.lgamma(c - a) - F.lgamma(c - b))
    at_one = where(excess > 0, where(is_pole(c - a) | is_pole(c - b), 0, at_one), math.inf)
    result = where(ends, result, where(x == 1, at_one, where(x > 1, math.inf, result)))
    return where(x == 0, 1, where(is_pole(c) & ~(ends & (degree <= -c)), math.inf, result))


# A series that ends has a derivative that does not, so derivatives in the parameters take the general route.
hyp1f1_p = Wide(
    "hyp1f1",
    from_scipy("hyp1f1"),
    _hyp1f1,
    None,
    None,
    lambda t, out, a, b, x: t * (a / b * F.apply("hyp1f1", a + 1, b + 1, x)),
    smooth=functools.partial(_hyp1f1, polynomials=False),
)
hyp2f1_p = Wide(
    "hyp2f1",
    from_scipy("hyp2f1"),
    _hyp2f1,
    None,
    None,
    None,
    lambda t, out, a, b, c, x: t * where(a * b == 0, 0, a * b / c * F.apply("hyp2f1", a + 1, b + 1, c + 1, x)),
    smooth=functools.partial(_hyp2f1, polynomials=False),
)


def hyp1f1(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Kummer's confluent hypergeometric function."""
    return call("hyp1f1", hyp1f1_p, a, b, x)


def hyp2f1(a: ArrayLike, b: ArrayLike, c: ArrayLike, x: ArrayLike) -> Array:
    """Gauss's hypergeometric function, for `x <= 1` unless it is a polynomial."""
    return call("hyp2f1", hyp2f1_p, a, b, c, x)
