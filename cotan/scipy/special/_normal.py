"""The error function's relatives, and the normal distribution."""

import functools
import math

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms.circular import sin_and_cos_pi
from cotan.lax._algorithms.error_function import ERFC_LIMIT, erf_inv_with_gap, erfcx_positive, gaussian
from cotan.lax._elementwise import COMPLEX, FLOAT, Elementwise, from_scipy
from cotan.lax._formula import Term, fma, make_complex, polynomial, where
from cotan.lax._wide import Wide
from cotan.numpy._promotion import promote_args_inexact, promote_dtypes_complex
from cotan.scipy._arguments import strong
from cotan.scipy.special._apply import call, real_args

ROOT_PI, ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)


def _density(x: Term) -> Term:
    return F.exp(-0.5 * x * x) * (ROOT_HALF / ROOT_PI)


def _upper_tail(x: Term) -> Term:
    """The normal distribution's mass above `|x|`."""
    size = F.at_most(abs(x), ERFC_LIMIT[x.double] / ROOT_HALF + 0.1)
    return gaussian(size, 0.5 * F.rational(size * ROOT_HALF, C.ERFCX[x.double]), 0.5)


def _ndtr(x: Term) -> Term:
    tail = _upper_tail(x)
    return where(x < 0, tail, 1 - tail)


def _log_ndtr(x: Term) -> Term:
    below = fma(-0.5 * x, x, F.log(0.5 * erfcx_positive(x * -ROOT_HALF)))
    return where(x < 0, below, F.log1p(-_upper_tail(x)))


def _ndtri(p: Term) -> Term:
    return erf_inv_with_gap(2 * p - 1, 2 * where(p < 0.5, p, 1 - p)) * math.sqrt(2)


def _erfcx(x: Term) -> Term:
    positive, square = erfcx_positive(abs(x)), x * x
    growth = 2 * F.exp(square)
    growth = where(F.is_finite(growth), fma(growth, fma(x, x, -square), growth), growth)
    return where(x < 0, growth - positive, positive)


def _series_past_one(x: Term, sign: int) -> Term:
    """The asymptotic series of `sqrt(pi) x erfcx(x) - 1` (sign -1) or of `2 x dawsn(x) - 1` (sign 1), from 8 up."""
    terms = [math.prod(range(1, 2 * k, 2)) * (sign / 2) ** k for k in range(1, 21 if x.double else 8)]
    inverse = 1 / (x * x)
    return inverse * polynomial(inverse, terms)


# The plain formulas of these two derivatives cancel for large arguments.
def _erfcx_derivative(t: Term, out: Term, x: Term) -> Term:
    far = x > 8
    return t * where(far, _series_past_one(where(far, x, 8), -1) * (2 / ROOT_PI), 2 * x * out - 2 / ROOT_PI)


def _dawsn_derivative(t: Term, out: Term, x: Term) -> Term:
    far = abs(x) > 8
    return t * where(far, -_series_past_one(where(far, x, 8), 1), 1 - 2 * x * out)


ndtr_p = Elementwise("ndtr", [FLOAT], from_scipy("ndtr"), lambda t, out, x: t * _density(x), formula=_ndtr)
ndtri_p = Elementwise("ndtri", [FLOAT], from_scipy("ndtri"), lambda t, out, p: t / _density(out), formula=_ndtri)
erfcx_p = Elementwise("erfcx", [FLOAT], from_scipy("erfcx"), _erfcx_derivative, formula=_erfcx)
log_ndtr_p = Elementwise(
    "log_ndtr", [FLOAT], from_scipy("log_ndtr"), lambda t, out, x: t * F.apply("log_ndtr_slope", x), formula=_log_ndtr
)


def _log_ndtr_curvature(t: Term, out: Term, x: Term) -> Term:
    far = x < -12
    excess = _series_past_one(where(far, x, -12) * ROOT_HALF, -1)
    return t * (-out * where(far, x * excess / (1 + excess), x + out))


log_ndtr_slope_p = Elementwise(
    "log_ndtr_slope",
    [FLOAT],
    lambda x: (2 * ROOT_HALF / ROOT_PI) / from_scipy("erfcx")(x.astype(np.float64) * -ROOT_HALF),
    _log_ndtr_curvature,
    formula=lambda x: (2 * ROOT_HALF / ROOT_PI) / _erfcx(x * -ROOT_HALF),
)


@functools.cache
def _weideman(count: int = 40) -> tuple[float, list[float]]:
    """The scale and the coefficients of Weideman's "Computation of the Complex Error Function" (1994)."""
    scale = math.sqrt(count * ROOT_HALF)
    angles = np.arange(1 - 2 * count, 2 * count) * (np.pi / (2 * count))
    t = scale * np.tan(angles / 2)
    values = np.exp(-t * t) * (scale * scale + t * t)
    return scale, [math.fsum(values * np.cos(k * angles)) / (4 * count) for k in range(1, count + 1)]


def _faddeeva_above(x: Term, y: Term) -> Term:
    """`wofz(x + iy)` for `y >= 0`."""
    scale, coefficients = _weideman()
    inverse = 1 / make_complex(scale + y, -x)
    z = make_complex(scale - y, x) * inverse
    # Dividing by the quadratic that has z as a root evaluates a real polynomial in real arithmetic.
    twice_real, minus_norm = 2 * z.real, -fma(z.real, z.real, z.imag * z.imag)
    first, second = x.like(0), x.like(0)
    for coefficient in reversed(coefficients):
        first, second = fma(twice_real, first, fma(minus_norm, second, coefficient)), first
    total = make_complex(fma(-z.real, second, first), z.imag * second)
    return where((abs(x) == math.inf) | (y == math.inf), 0, (2 * total * inverse + 1 / ROOT_PI) * inverse)


def _wofz(z: Term) -> Term:
    x, y = z.real, z.imag
    below = y < 0
    above = _faddeeva_above(where(below, -x, x), abs(y))
    bell = F.exp(make_complex((y - x) * (y + x), where(y == 0, 0, -2 * x * y)))
    mirrored = make_complex(2 * bell.real, 2 * bell.imag) - above
    return where(below, mirrored, where(y == 0, make_complex(bell.real, above.imag), above))


def _dawsn(x: Term) -> Term:
    return where(abs(x) < 2.0**-30, x, _faddeeva_above(x, x.like(0)).imag * (ROOT_PI / 2))


wofz_p = Wide(
    "wofz", from_scipy("wofz"), _wofz, lambda t, out, z: t * (2j / ROOT_PI - 2 * z * out), kinds=COMPLEX, loops=False
)
dawsn_p = Wide("dawsn", from_scipy("dawsn"), _dawsn, _dawsn_derivative, loops=False)


def _fresnel(x: Term, sine: bool) -> Term:
    size, square = abs(x), x * x
    odd, angle = int(sine), square * (math.pi / 2)
    terms = [(-1) ** k / (math.factorial(2 * k + odd) * (4 * k + 2 * odd + 1)) for k in range(11)]
    series = (size * angle if sine else size) * polynomial(angle * angle, terms)
    turns = 0.5 * square
    phase_sine, phase_cosine = sin_and_cos_pi((turns - 2 * F.rint(0.5 * turns)) + 0.5 * fma(x, x, -square))
    corner = size * (ROOT_PI / 2)
    spiral = make_complex(phase_cosine, phase_sine) * _faddeeva_above(corner, corner)
    far = 0.5 * (1 - spiral.real + (-spiral.imag if sine else spiral.imag))
    return F.flip_sign(where(size < 1, series, where(size > 1e17, 0.5, far)), x)


def _fresnel_part(name: str, position: int) -> Wide:
    return Wide(
        name,
        lambda x: from_scipy("fresnel")(x)[position],
        functools.partial(_fresnel, sine=position == 0),
        lambda t, out, x: t * (F.cos if position else F.sin)(x * x * (math.pi / 2)),
        loops=False,
    )


fresnel_sine_p, fresnel_cosine_p = _fresnel_part("fresnel_sine", 0), _fresnel_part("fresnel_cosine", 1)


def _owens_t(h: Term, a: Term) -> Term:
    height, slope = abs(h), abs(a)
    far = where(height == 0, 0, height * slope)
    steep = slope > 1  # then reflect the wedge in the diagonal
    level, end = where(steep, far, height), where(steep, 1 / slope, slope)
    end = F.minimum(end, 9 / level)  # the integrand is negligible beyond
    nodes, weights = np.polynomial.legendre.leggauss(40)
    total = h.like(0)
    for node, weight in zip(nodes[20:].tolist(), weights[20:].tolist()):  # the integrand is even
        spread = fma(end * end, node * node, 1)
        total = fma(F.exp(-0.5 * level * level * spread) / spread, weight / (2 * math.pi), total)
    first, second = _upper_tail(height), _upper_tail(far)
    return F.flip_sign(where(steep, 0.5 * (first + second) - first * second - total * end, total * end), a)


owens_t_p = Wide(
    "owens_t",
    from_scipy("owens_t"),
    _owens_t,
    lambda t, out, h, a: t * (-0.5 * _density(h) * F.erf(a * h * ROOT_HALF)),
    lambda t, out, h, a: t * (F.exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a))),
    loops=False,
)


def erf(x: ArrayLike) -> Array:
    """The error function."""
    return call("erf", lax.erf_p, x)


def erfc(x: ArrayLike) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return call("erfc", lax.erfc_p, x)


def erfinv(x: ArrayLike) -> Array:
    """The inverse of the error function."""
    return call("erfinv", lax.erf_inv_p, x)


def erfcx(x: ArrayLike) -> Array:
    """`exp(x ** 2) * erfc(x)`, without underflow. `x` may be complex."""
    z = Term(promote_args_inexact("erfcx", x)[0])
    return strong(wofz_p.bind(make_complex(-z.imag, z.real).value) if z.kind == "c" else erfcx_p.bind(z.value))


def wofz(z: ArrayLike) -> Array:
    """The Faddeeva function, `exp(-z ** 2) * erfc(-iz)`."""
    return strong(wofz_p.bind(*promote_dtypes_complex(z, name="wofz")))


def dawsn(x: ArrayLike) -> Array:
    """Dawson's integral: `exp(-x ** 2)` times the integral of `exp(t ** 2)` from 0 to `x`."""
    return strong(dawsn_p.bind(*real_args("dawsn", x)))


def fresnel(x: ArrayLike) -> tuple[Array, Array]:
    """The integrals of `sin(pi t ** 2 / 2)` and of `cos(pi t ** 2 / 2)` from 0 to `x`."""
    return strong(call("fresnel", fresnel_sine_p, x)), strong(call("fresnel", fresnel_cosine_p, x))


def ndtr(x: ArrayLike) -> Array:
    """The standard normal distribution's mass below `x`."""
    return strong(call("ndtr", ndtr_p, jnp.asarray(x)))


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """The logarithm of `ndtr`, accurate in both tails whatever `series_order` is."""
    if not isinstance(series_order, int):
        raise TypeError("series_order must be a Python integer.")
    if not 0 <= series_order <= 30:
        raise ValueError(f"series_order must be from 0 to 30, got {series_order}.")
    return strong(call("log_ndtr", log_ndtr_p, jnp.asarray(x)))


def ndtri(p: ArrayLike) -> Array:
    """The standard normal distribution's quantile: the inverse of `ndtr`."""
    return strong(call("ndtri", ndtri_p, p))


def owens_t(h: ArrayLike, a: ArrayLike) -> Array:
    """Owen's T: the probability that standard normal X and Y have `X > h` and `0 < Y < a X`."""
    return strong(owens_t_p.bind(*real_args("owens_t", h, a)))
