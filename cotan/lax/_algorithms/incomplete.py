"""Formulas for the incomplete gamma and beta functions, in float64. See chapter 8 of NIST's DLMF."""

import math

from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms.error_function import erfcx_positive
from cotan.lax._algorithms.gamma_function import HALF_LOG_TWO_PI, STIRLING_FROM, stirling_remainder
from cotan.lax._formula import Term, fma, polynomial, where
from cotan.lax._wide import differentiate, repeat

# Above this, the loops would be long, and three terms of Temme's uniform expansion are enough (DLMF 8.12).
_UNIFORM_FROM = 1e5
_UNIFORM = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760),
    (25 / 6048,),
)
_MOST_STEPS = 20_000


def _curvature(offset: Term) -> Term:
    """`(offset - log1p(offset)) / offset^2`, for offsets of at most 1/4."""
    inverse = 1 / (2 + offset)
    s = offset * inverse
    return inverse * (1 - s * inverse * polynomial(s * s, C.LOG_DOUBLE))


def _deviance(a: Term, x: Term) -> Term:
    """`x - a - a log(x / a)`, without cancellation where `x` is near `a`."""
    offset = (x - a) / a
    return where(abs(offset) < 0.25, (x - a) * offset * _curvature(offset), x - a - a * F.log(x / a))


def _log_peak(a: Term) -> Term:
    """`a log(a) - a - lgamma(a)`."""
    far = 0.5 * F.log(a) - HALF_LOG_TWO_PI - stirling_remainder(a)
    return where(a < STIRLING_FROM, a * F.log(a) - a - F.lgamma(a), far)


def log_gamma_kernel(a: Term, x: Term) -> Term:
    """`log(x^a exp(-x) / gamma(a))`."""
    return where(a < STIRLING_FROM, a * F.log(x) - x - F.lgamma(a), _log_peak(a) - _deviance(a, x))


def _gamma_tail(a: Term, x: Term) -> tuple[Term, Term]:
    """Whether `x` is in the upper tail, and the mass of its tail over `exp(log_gamma_kernel(a, x))`."""
    upper, uniform = x > a + 1, a > _UNIFORM_FROM
    series_steps = F.minimum(9 * F.sqrt(a) + 25, 40 / F.log(F.maximum((a + 1) / x, 1)) + 3)
    steps = where(upper, 110 / x + 10 * F.apply("cbrt", a) + 10, series_steps)

    def step(k: Term, rest: Term) -> list[Term]:
        # Legendre's continued fraction, or the power series, from the inside out.
        ratio = where(upper, k * (a - k), x) / where(upper, x - a + (2 * k + 1) + rest, a + k)
        return [where(upper, ratio, ratio * (1 + rest))]

    (rest,) = repeat(where(uniform | (a < 0) | (x < 0), 0, steps), step, x.like(0), backward=True)
    summed = where(upper, 1 / (x - a + 1 + rest), (1 + rest) / a)

    offset = F.at_most(F.at_least((x - a) / a, -0.25), 0.25)  # beyond that, the tail underflows
    eta, side = offset * F.sqrt(2 * _curvature(offset)), where(upper, x.like(1), -1)
    series = polynomial(1 / a, [polynomial(eta, row) for row in _UNIFORM])
    scaled = 0.5 * erfcx_positive(side * eta * F.sqrt(0.5 * a)) + side * series * F.rsqrt(2 * math.pi * a)
    return upper, where(uniform, scaled * F.exp(-_log_peak(a)), summed)


def log_gamma_tail(a: Term, x: Term) -> tuple[Term, Term]:
    """Whether `x` is in the upper tail, and the logarithm of the mass of its tail."""
    upper, ratio = _gamma_tail(a, x)
    return upper, F.at_most(log_gamma_kernel(a, x) + F.log(ratio), 0)


def _regularised_gamma(a: Term, x: Term, complement: bool) -> Term:
    upper, ratio = _gamma_tail(a, x)
    mass = F.at_most(F.exp(log_gamma_kernel(a, x)) * ratio, 1)
    result = where(upper, mass, 1 - mass) if complement else where(upper, 1 - mass, mass)
    nothing, everything = (x == 0) | (a == math.inf), (a == 0) | (x == math.inf)
    result = where(nothing, int(complement), where(everything, int(not complement), result))
    return where((a >= 0) & (x >= 0) & ~((a == x) & nothing), result, math.nan)


def igamma(a: Term, x: Term) -> Term:
    return _regularised_gamma(a, x, complement=False)


def igammac(a: Term, x: Term) -> Term:
    return _regularised_gamma(a, x, complement=True)


def igamma_grad_a(a: Term, x: Term) -> Term:
    return where((a > 0) & (x >= 0), differentiate(igamma, 0)(a, x), math.nan)


def random_gamma_grad(a: Term, x: Term) -> Term:
    """How a gamma sample moves with `a` at a fixed quantile: minus `igamma_grad_a`, over the density."""
    kernel = log_gamma_kernel(a, x)

    def scaled_upper_mass(shape: Term) -> Term:
        upper, ratio = _gamma_tail(shape, x)
        return where(upper, ratio, -ratio) * F.exp(log_gamma_kernel(shape, x) - kernel)

    slope = where(x == 0, 0, x * differentiate(scaled_upper_mass, 0)(a))
    return where((a > 0) & (x >= 0), slope, math.nan)


def log_beta_kernel(a: Term, b: Term, x: Term, y: Term) -> Term:
    """`log(x^a y^b / beta(a, b))` for `x + y = 1`, in pieces that stay small when `a` and `b` are large."""
    total = a + b
    return _log_peak(a) + _log_peak(b) - _log_peak(total) - _deviance(a, total * x) - _deviance(b, total * y)


def _beta_tail(a: Term, b: Term, x: Term) -> tuple[Term, Term]:
    """Whether `x` is in the upper tail, and `exp(log_beta_kernel)` over the mass of its tail."""
    # The continued fraction (DLMF 8.17.22) is quick below the mean; above it, use the mirror image.
    mirror = x * (a + b + 2) > a + 1
    p, q, z = where(mirror, b, a), where(mirror, a, b), where(mirror, 1 - x, x)

    def step(k: Term, rest: Term) -> list[Term]:
        middle = p + (2 * k - 1)
        even = k * (q - k) * z / (middle * (middle + 1))
        odd = -(p + (k - 1)) * (p + q + (k - 1)) * z / ((p + 2 * (k - 1)) * middle)
        return [odd / (1 + even / (1 + rest))]

    steps = F.at_most(fma(F.apply("cbrt", F.minimum(a, b)), 8, 20) + 12 * F.log1p(F.maximum(a, b)), _MOST_STEPS)
    (rest,) = repeat(steps, step, x.like(0), backward=True)
    return mirror, p * (1 + rest)


def log_beta_tail(a: Term, b: Term, x: Term) -> tuple[Term, Term]:
    """Whether `x` is in the upper tail, and the logarithm of the mass of its tail."""
    upper, divisor = _beta_tail(a, b, x)
    return upper, F.at_most(log_beta_kernel(a, b, x, 1 - x) - F.log(divisor), 0)


def betainc(a: Term, b: Term, x: Term) -> Term:
    mirror, divisor = _beta_tail(a, b, x)
    mass = F.at_most(F.exp(log_beta_kernel(a, b, x, 1 - x)) / divisor, 1)
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)  # where all the mass is
    result = where(at_zero, 1, where(at_one, 0, where(mirror, 1 - mass, mass)))
    result = where(x == 0, 0, where(x == 1, 1, result))
    return where((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one), result, math.nan)
