"""The gamma, beta and zeta functions, and what is built from them."""

import math
import operator

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._algorithms import gamma_function
from cotan.lax._algorithms.circular import sin_and_cos_pi
from cotan.lax._algorithms.gamma_function import (
    HALF_LOG_TWO_PI,
    STIRLING_FROM,
    alternating_sign,
    is_pole,
    stirling_remainder,
)
from cotan.lax._elementwise import COMPLEX, FLOAT, Elementwise, from_scipy
from cotan.lax._formula import Term, make_complex, where
from cotan.lax._wide import Wide
from cotan.numpy._promotion import as_array, promote_args_inexact
from cotan.scipy._arguments import strong
from cotan.scipy.special._apply import call, real_args


def gamma_sign(x: Term) -> Term:
    """The sign of gamma: that of a zero at zero, and NaN at the other poles."""
    negative = where(is_pole(x), math.nan, alternating_sign(F.floor(x)))
    return where(x < 0, negative, where(x == x, F.flip_sign(x.like(1), x), x))


def _gamma_positive(x: Term) -> Term:
    x = F.at_most(x, 200)
    root = F.power(x, 0.5 * x - 0.25)
    far = root * F.exp(-x) * root * F.exp(stirling_remainder(x) + HALF_LOG_TWO_PI)
    near = where(x < 1, F.exp(F.lgamma(x + 1)) / x, F.exp(F.lgamma(x)))
    result = where(x < STIRLING_FROM, near, far)
    # Factorials that a float holds exactly come out exactly.
    factorial = x.like(1)
    for k in range(2, 23):
        factorial = where(x > k, math.factorial(k), factorial)
    return where((F.floor(x) == x) & (x >= 1) & (x <= 23), factorial, result)


def _gamma_real(x: Term) -> Term:
    positive = _gamma_positive(abs(x))
    reflected = -math.pi / (x * positive) / sin_and_cos_pi(x)[0]
    return where(abs(x) < 2.0**-60, 1 / x, where(x < 0, where(is_pole(x), math.nan, reflected), positive))


def _loggamma_complex(z: Term) -> Term:
    x, y = z.real, abs(z.imag)
    left = x < 0
    w = make_complex(where(left, 1 - x, x), where(left, -y, y))
    # Step right to where Stirling's series holds. Two factors at a time keep each angle below pi.
    steps = sum((F.log((w + k) * (w + (k + 1))) for k in range(2, 10, 2)), F.log(w) + F.log(w + 1))
    steps = where(abs(w) > 1e100, 10 * F.log(w), steps)
    w = w + 10
    inverse, series = 1 / w, w.like(0)
    for k in range(8, 0, -1):
        series = series * (inverse * inverse) + gamma_function.bernoulli(2 * k) / (2 * k * (2 * k - 1))
    right = (w - 0.5) * F.log(w) - w + HALF_LOG_TWO_PI + series * inverse - steps
    # In the upper half plane, sin(pi z) = i/2 exp(-i pi z) (1 - exp(2 i pi z)) has a continuous logarithm.
    wave = F.log(-F.expm1(make_complex(-2 * math.pi * y, 2 * math.pi * (x - F.rint(x)))))
    reflected = make_complex(2 * HALF_LOG_TWO_PI - math.pi * y, math.pi * (x - 0.5)) - wave - right
    result = where(left, reflected, right)
    return where(is_pole(x) & (y == 0), complex(math.nan, math.nan), _conjugate_below(result, z))


def _conjugate_below(value: Term, z: Term) -> Term:
    return make_complex(value.real, F.flip_sign(value.imag, z.imag))


def _digamma_complex(z: Term) -> Term:
    left = z.real < 0
    w = where(left, 1 - z, z)
    steps = sum((1 / (w + k) for k in range(1, 10)), 1 / w)
    inverse, series = 1 / (w + 10), w.like(0)
    for k in range(8, 0, -1):
        series = (series + gamma_function.bernoulli(2 * k) / (2 * k)) * (inverse * inverse)
    right = F.log(w + 10) - 0.5 * inverse - series - steps
    return where(left, right - math.pi / F.tan(math.pi * z), right)


def log_rise(x: Term, step: Term) -> Term:
    """`lgamma(x + step) - lgamma(x)`, without cancellation where `x` is much the larger."""
    end = x + step
    far = (x - 0.5) * F.log1p(step / x) + step * (F.log(end) - 1) + (stirling_remainder(end) - stirling_remainder(x))
    return where((x >= STIRLING_FROM) & (end >= STIRLING_FROM), far, F.lgamma(end) - F.lgamma(x))


def _poles_cancel(small: Term, large: Term) -> Term:
    """Whether `gamma(small)` and `gamma(small + large)` both have poles. The sum may round to a pole that it misses."""
    return is_pole(small) & (small + large <= 0) & (large > 0) & (F.floor(large) == large)


def _betaln(a: Term, b: Term) -> Term:
    small, large = where(a < b, a, b), where(a < b, b, a)
    total = a + b
    both_large = (small - 0.5) * F.log(small / total) - large * F.log1p(small / large) - 0.5 * F.log(large)
    both_large += HALF_LOG_TWO_PI + stirling_remainder(a) + stirling_remainder(b) - stirling_remainder(total)
    result = where(small >= STIRLING_FROM, both_large, F.lgamma(small) - log_rise(large, small))
    limit = F.lgamma(large) + F.lgamma(1 - total) - F.lgamma(1 - small)
    result = where(_poles_cancel(small, large), limit, where(is_pole(small), math.inf, result))
    result = where(large == math.inf, where(small > 0, -large, large), result)
    return where(small == -math.inf, math.inf, result)


def _beta(a: Term, b: Term) -> Term:
    small, large = where(a < b, a, b), where(a < b, b, a)
    sign = gamma_sign(a) * gamma_sign(b) * where(is_pole(a + b), 1, gamma_sign(a + b))
    sign = where(is_pole(a) | is_pole(b), where(_poles_cancel(small, large), alternating_sign(large), 1), sign)
    return sign * F.exp(_betaln(a, b))


def _beta_reference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    value = from_scipy("beta")(a, b)
    at_pole = ((a <= 0) & (np.floor(a) == a)) | ((b <= 0) & (np.floor(b) == b))
    return np.where(at_pole & np.isinf(value), np.inf, value)  # the sign depends on the side


def _poch_reference(z: np.ndarray, m: np.ndarray) -> np.ndarray:
    return np.where((z <= 0) & (np.floor(z) == z) & (np.floor(m) != m), 0, from_scipy("poch")(z, m))


def _poch(z: Term, m: Term) -> Term:
    end = z + m
    ordinary = where(is_pole(z), 0, gamma_sign(z) * gamma_sign(end) * F.exp(log_rise(z, m)))
    between_poles = alternating_sign(m) * F.exp(log_rise(1 - end, m))
    at_pole = where((F.floor(m) == m) & (z < 1), between_poles, where(is_pole(z), z.like(0), math.inf))
    return where(m == 0, 1, where(is_pole(end), at_pole, ordinary))


def _riemann_zeta(s: Term) -> Term:
    left = s < -0.5
    right = gamma_function.hurwitz(where(left, 1 - s, s), s.like(1))
    size = F.exp(F.lgamma(1 - s) + (s - 1) * (2 * HALF_LOG_TWO_PI))
    sine = sin_and_cos_pi(0.5 * s)[0]
    return where(left, where((sine == 0) & (size == math.inf), 0, 2 * sine * size * right), right)


def _digamma_gap(t: Term, x: Term, other: Term) -> Term:
    return t * (F.digamma(x) - F.digamma(x + other))


gammasgn_p = Elementwise("gammasgn", [FLOAT], from_scipy("gammasgn"), formula=gamma_sign)
gamma_p = Wide("gamma", from_scipy("gamma"), _gamma_real, lambda t, out, x: t * (out * F.digamma(x)), loops=False)
complex_digamma_p = Wide("complex_digamma", from_scipy("psi"), _digamma_complex, None, kinds=COMPLEX, loops=False)
loggamma_p = Wide(
    "loggamma",
    from_scipy("loggamma"),
    _loggamma_complex,
    lambda t, out, z: t * F.apply("complex_digamma", z),
    kinds=COMPLEX,
    loops=False,
)
betaln_p = Wide(
    "betaln",
    from_scipy("betaln"),
    _betaln,
    lambda t, out, a, b: _digamma_gap(t, a, b),
    lambda t, out, a, b: _digamma_gap(t, b, a),
    loops=False,
)
beta_p = Wide(
    "beta",
    _beta_reference,
    _beta,
    lambda t, out, a, b: _digamma_gap(t, a, b) * out,
    lambda t, out, a, b: _digamma_gap(t, b, a) * out,
    loops=False,
)
poch_p = Wide(
    "poch",
    _poch_reference,
    _poch,
    lambda t, out, z, m: -_digamma_gap(t, z, m) * out,
    lambda t, out, z, m: t * (out * F.digamma(z + m)),
    loops=False,
)
riemann_zeta_p = Wide("riemann_zeta", from_scipy("zeta"), _riemann_zeta, None)


def gamma(x: ArrayLike) -> Array:
    """The gamma function of real or complex numbers."""
    (x,) = promote_args_inexact("gamma", x)
    return strong(lax.exp(loggamma_p.bind(x)) if x.aval.kind == "c" else gamma_p.bind(x))


def gammaln(x: ArrayLike) -> Array:
    """The logarithm of the absolute value of the gamma function."""
    return call("gammaln", lax.lgamma_p, x)


def gammasgn(x: ArrayLike) -> Array:
    """The sign of the gamma function, or NaN at a negative integer."""
    return strong(gammasgn_p.bind(*real_args("gammasgn", x)))


def loggamma(x: ArrayLike) -> Array:
    """The logarithm of the gamma function, cut along the negative axis only. It is NaN for negative real `x`."""
    z = Term(promote_args_inexact("loggamma", x)[0])
    return loggamma_p.bind(z.value) if z.kind == "c" else where(z < 0, math.nan, F.lgamma(z)).value


def digamma(x: ArrayLike) -> Array:
    """The derivative of `gammaln`."""
    return call("digamma", lax.digamma_p, x)


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """Derivative number `n` of `digamma`."""
    if not dtypes.is_integer(as_array("polygamma", n).dtype):
        raise ValueError(with_user_line(f"The order n of polygamma must be an integer, got {jnp.result_type(n)}."))
    return lax.polygamma_p.bind(*real_args("polygamma", n, x))


def multigammaln(a: ArrayLike, d: ArrayLike) -> Array:
    """The logarithm of the multivariate gamma function of dimension `d`, which must be static."""
    dimension = concrete_or_error(int, d, "The dimension d of multigammaln must be static.")
    (a,) = promote_args_inexact("multigammaln", a)
    halves = np.arange(dimension).astype(a.dtype) / 2
    terms = lax.lgamma(jnp.expand_dims(a, -1) - lax.expand_dims(halves.astype(a.dtype), range(a.ndim)))
    return jnp.sum(terms, axis=-1) + dimension * (dimension - 1) / 4 * math.log(math.pi)


def factorial(n: ArrayLike, exact: bool = False) -> Array:
    """`gamma(n + 1)` as a float, and 0 for negative `n`."""
    if exact:
        raise NotImplementedError("factorial with exact=True is not supported. Use math.factorial.")
    count = Term(promote_args_inexact("factorial", n)[0])
    return where(count < 0, 0, F.apply("gamma", F.at_least(count, 0) + 1)).value


def comb(N: ArrayLike, k: ArrayLike, *, repetition: bool = False) -> Array:
    """The number of ways to choose `k` of `N` things, as a float."""
    total, chosen = map(Term, promote_args_inexact("comb", N, k))
    dtype = total.dtype
    total, chosen = total.astype(dtypes.float64), chosen.astype(dtypes.float64)
    if repetition:
        total = where((total == 0) & (chosen == 0), 0, total + chosen - 1)
    impossible = (total < 0) | (chosen < 0) | (chosen > total)
    total, chosen = where(impossible, 0, total), where(impossible, 0, chosen)
    count = F.exp(-F.apply("betaln", chosen + 1, total - chosen + 1)) / (total + 1)
    # Whole arguments give a whole count. Rounding to it must leave the derivative alone.
    whole = (F.floor(total) == total) & (F.floor(chosen) == chosen) & F.is_finite(count)
    count += where(whole, F.apply("stop_gradient", F.rint(count) - count), 0)
    return where(impossible, 0, count).astype(dtype).value


def poch(z: ArrayLike, m: ArrayLike) -> Array:
    """The rising factorial, `gamma(z + m) / gamma(z)`."""
    return strong(call("poch", poch_p, z, m))


def beta(a: ArrayLike, b: ArrayLike) -> Array:
    """The beta function, `gamma(a) gamma(b) / gamma(a + b)`."""
    return strong(call("beta", beta_p, a, b))


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The logarithm of the absolute value of the beta function."""
    return call("betaln", betaln_p, a, b)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function: the beta distribution's mass below `x`."""
    return call("betainc", lax.regularized_incomplete_beta_p, a, b, x)


def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function: the gamma distribution's mass below `x`."""
    return call("gammainc", lax.igamma_p, a, x)


def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """`1 - gammainc(a, x)`, accurate in the upper tail."""
    return call("gammaincc", lax.igammac_p, a, x)


def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Array:
    """Hurwitz's zeta function, the sum of `(q + k) ** -x` over k from 0, or Riemann's if there is no `q`."""
    return call("zeta", riemann_zeta_p, x) if q is None else call("zeta", lax.zeta_p, x, q)


def bernoulli(n: int) -> Array:
    """The Bernoulli numbers up to index `n`, with -1/2 at index 1."""
    n = concrete_or_error(operator.index, n, "The argument n of bernoulli must be static.")
    if n < 0:
        raise ValueError(with_user_line(f"n must be a non-negative integer, got {n}."))
    # From index 260 on, they overflow float64.
    even = [gamma_function.bernoulli(k) if k < 260 else math.inf * (-1) ** (k // 2 + 1) for k in range(2, n + 1, 2)]
    numbers = np.zeros(n + 1)
    numbers[:2], numbers[2::2] = [1, -0.5][: n + 1], even
    return jnp.asarray(numbers)
