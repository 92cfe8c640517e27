"""Formulas for the logarithm of the gamma function, its derivatives, and the zeta function."""

import functools
import math

from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms.circular import sin_and_cos_pi
from cotan.lax._formula import Term, fma, polynomial, rational, where
from cotan.lax._wide import repeat

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
STIRLING_FROM = 8
# The positive zero of digamma as a sum of two floats, in each precision.
_DIGAMMA_ROOT = ((1.4616321325302124, 1.2438149938918909e-08), (1.4616321449683622, 9.549995429965697e-17))


@functools.cache
def bernoulli(n: int) -> float:
    """The Bernoulli number of a small, even index, from the recurrence of the tangent numbers."""
    half = n // 2
    tangent = [math.factorial(k) for k in range(half)]
    for first in range(1, half):
        for k in range(first, half):
            tangent[k] = (k - first) * tangent[k - 1] + (k - first + 2) * tangent[k]
    return (-1) ** (half - 1) * n * tangent[-1] / (4**half * (4**half - 1))


def is_pole(x: Term) -> Term:
    """Whether `x` is zero or a negative integer."""
    return (x <= 0) & (F.floor(x) == x)


def stirling_remainder(x: Term) -> Term:
    """`lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2`, from `STIRLING_FROM` up."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, C.STIRLING[x.double])


def lgamma(x: Term) -> Term:
    size = abs(x)
    small, logarithm = size < 1, F.log(size)
    u = where(small, size, size - 1)
    middle = u * (u - 1) * rational(u, C.LGAMMA[x.double])  # lgamma(1 + u), with its zeros factored out
    far = fma(size - 0.5, logarithm - 1, stirling_remainder(size) + (HALF_LOG_TWO_PI - 0.5))
    shifted = where(size < STIRLING_FROM, middle, far)
    sine = where(size < 2.0**-30, size, abs(sin_and_cos_pi(size)[0]) * (1 / math.pi))
    reflected = -F.log(where(small, sine, sine * size)) - shifted
    return where(size == math.inf, size, where(x < 0, reflected, where(small, shifted - logarithm, shifted)))


def digamma(x: Term) -> Term:
    y = where(x < 0, 1 - x, x)
    small, inverse = y < 1, 1 / y
    head, tail = _DIGAMMA_ROOT[x.double]
    u = where(small, y, y - 1)
    middle = (u - (head - 1) - tail) * rational(u, C.DIGAMMA[x.double])
    far = F.log(y) - inverse * fma(inverse, polynomial(inverse * inverse, C.DIGAMMA_FAR[x.double]), 0.5)
    positive = where(y < STIRLING_FROM, where(small, middle - inverse, middle), far)
    sine, cosine = sin_and_cos_pi(x)
    return where(x < 0, where(sine == 0, math.nan, positive - math.pi * cosine / sine), positive)


def trigamma(x: Term) -> Term:
    steps, terms = (9, 9) if x.double else (4, 4)
    y = where(x < 0, 1 - x, x)
    inverse = 1 / (y + steps)
    series = polynomial(inverse * inverse, [bernoulli(2 * k + 2) for k in range(terms)])
    total = inverse * fma(inverse, fma(inverse, series, 0.5), 1)
    for k in reversed(range(steps)):
        inverse = 1 / (y + k)
        total = fma(inverse, inverse, total)
    cosecant = math.pi / sin_and_cos_pi(x)[0]
    return where(x < 0, fma(cosecant, cosecant, -total), total)


def hurwitz(s: Term, q: Term) -> Term:
    """The zeta function for positive `q`, continued to `s < 1`: ten terms, then the Euler-Maclaurin formula."""
    (total,) = repeat(where(s == s, s.like(10), 0), lambda k, total: [total + F.power(q + (k - 1), -s)], s.like(0))
    end = q + 10
    correction, inverse = s.like(0), 1 / end
    for k in range(10, 0, -1):
        rise = (s + (2 * k - 1)) * inverse * (s + 2 * k) * inverse
        correction = fma(correction, rise, bernoulli(2 * k) / math.factorial(2 * k))
    first = F.power(end, 1 - s)
    return total + where(first == 0, 0, first * (1 / (s - 1) + inverse * (0.5 + s * inverse * correction)))


def alternating_sign(n: Term) -> Term:
    """`(-1) ** n` for a whole float."""
    return where(F.floor(0.5 * n) == 0.5 * n, n.like(1), -1)


def zeta(s: Term, q: Term) -> Term:
    # For negative q, the terms before the sign change are a difference of two more zeta functions.
    negative, fraction = q < 0, q - F.floor(q)
    before = alternating_sign(s) * (hurwitz(s, F.floor(q) + 1 - q) - hurwitz(s, 1 - q))
    total = hurwitz(s, where(negative, fraction, q)) + where(negative, where(F.floor(s) == s, before, math.nan), 0)
    return where(s < 1, math.nan, where((s == 1) | is_pole(q), math.inf, total))


def polygamma(m: Term, x: Term) -> Term:
    higher = -alternating_sign(m) * F.exp(F.lgamma(m + 1)) * zeta(m + 1, x)
    return where((m < 0) | (F.floor(m) != m), math.nan, where(m == 0, F.digamma(x), higher))
