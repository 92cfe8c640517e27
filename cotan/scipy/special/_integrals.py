"""The exponential, sine and cosine integrals, and the dilogarithm. See chapters 6, 8 and 25 of NIST's DLMF."""

import functools
import math

import numpy as np

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._algorithms.gamma_function import bernoulli
from cotan.lax._elementwise import from_scipy
from cotan.lax._formula import Term, make_complex, polynomial, where
from cotan.lax._wide import Wide, repeat
from cotan.scipy._arguments import strong
from cotan.scipy.special._apply import call, real_args

EULER = float(np.euler_gamma)


def _scaled_expn(n: Term, x: Term, steps: Term) -> Term:
    """`exp(x) expn(n, x)` from its continued fraction, for real or complex `x` away from zero."""

    def step(k: Term, rest: Term) -> list[Term]:
        k = k.astype(x.dtype)
        return [-k * (n + k - 1) / (x + n + 2 * k + rest)]

    return 1 / (x + n + repeat(steps, step, x.like(0), backward=True)[0])


def _expn(n: Term, x: Term) -> Term:
    near = x <= 1
    logarithmic = F.digamma(n) - F.log(x)

    def step(k: Term, term: Term, total: Term) -> list[Term]:
        return [term * -x / k, total + term * where(k == n, logarithmic, 1 / (n - k))]

    _, series = repeat(where(near, x.like(21), 0), step, x.like(1), x.like(0))
    fraction = F.exp(-x) * _scaled_expn(n, x, where(near, 0, 110 / x + 12))
    result = where(n == 0, F.exp(-x) / x, where(near, series, fraction))
    result = where(x == 0, where(n > 1, 1 / (n - 1), math.inf), result)
    return where((n < 0) | (x < 0) | (F.floor(n) != n), math.nan, result)


def _expn_reference(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    return from_scipy("expn")(np.where(np.floor(n) == n, n, np.nan), x)


def _expn_derivative(t: Term, out: Term, n: Term, x: Term) -> Term:
    return t * -where(n < 1, out * (1 + 1 / where(n < 1, x, 1)), F.apply("expn", F.at_least(n - 1, 0), x))


def _expi(x: Term) -> Term:
    near = x < 42
    (rest,) = repeat(
        where(near & (x > 0), 2.5 * x + 20, 0),
        lambda k, rest: [(1 + rest) * x * (k / ((k + 1) * (k + 1)))],
        x.like(0),
        backward=True,
    )
    growth = F.exp(0.5 * x)
    far = growth / x * polynomial(1 / x, [float(math.factorial(k)) for k in range(40)]) * growth
    positive = where(near, EULER + F.log(x) + x * (1 + rest), where(x == math.inf, x, far))
    return where(x < 0, -_expn(x.like(1), -x), positive)


def _sici(x: Term, sine: bool) -> Term:
    size, odd = abs(x), int(sine)
    terms = [(-1) ** (n // 2) / (n * math.factorial(n)) for n in range(2 - odd, 34, 2)]
    series = polynomial(x * x, terms)
    near = size <= 4
    # E1(ix) = -Ci(x) + i (Si(x) - pi/2)
    z = make_complex(0, size)
    far = _scaled_expn(z.like(1), z, where(near, 0, 200 / size + 8)) * make_complex(F.cos(size), -F.sin(size))
    far = where(size == math.inf, 0, far)
    if sine:
        return F.flip_sign(where(near, size * series, math.pi / 2 + far.imag), x)
    return where(near, EULER + F.log(size) + x * x * series, -far.real)


def _spence(x: Term) -> Term:
    """The dilogarithm of `1 - x`, by its series in a logarithm of at most log(2)."""
    logarithm = F.log(x)
    u = where(x < 0.5, -F.log1p(-x), where(x > 2, -F.log1p(-1 / x), -logarithm))
    odd_terms = [bernoulli(2 * k) / math.factorial(2 * k + 1) for k in range(1, 10)]
    series = u + u * u * (u * polynomial(u * u, odd_terms) - 0.25)
    reflected = math.pi**2 / 6 + where(x == 0, 0, logarithm * u) - series
    inverted = series - math.pi**2 / 6 - 0.5 * logarithm * logarithm + where(x == math.inf, 0, logarithm * u)
    return where(x < 0.5, reflected, where(x > 2, inverted, series))


def _spence_reference(x: np.ndarray) -> np.ndarray:
    return np.where(x == np.inf, -np.inf, from_scipy("spence")(x))


def _spence_derivative(t: Term, out: Term, x: Term) -> Term:
    gap = 1 - x
    near = abs(gap) < 0.02
    series = polynomial(where(near, gap, 0), [-1 / k for k in range(1, 11)])
    return t * where(near, series, F.log(x) / where(near, 1, gap))


expn_p = Wide("expn", _expn_reference, _expn, lambda *_: None, _expn_derivative)
expi_p = Wide("expi", from_scipy("expi"), _expi, lambda t, out, x: t * (F.exp(x) / x))
spence_p = Wide("spence", _spence_reference, _spence, _spence_derivative, loops=False)
sine_integral_p = Wide(
    "sine_integral",
    lambda x: from_scipy("sici")(x)[0],
    functools.partial(_sici, sine=True),
    lambda t, out, x: t * Term(jnp.sinc((x / math.pi).value)),
)
cosine_integral_p = Wide(
    "cosine_integral",
    lambda x: from_scipy("sici")(np.abs(x))[1],
    functools.partial(_sici, sine=False),
    lambda t, out, x: t * (F.cos(x) / x),
)


def expn(n: ArrayLike, x: ArrayLike) -> Array:
    """The integral of `exp(-x t) / t ** n` over t from 1 to infinity, for a whole `n`."""
    return strong(expn_p.bind(*real_args("expn", n, x)))


def exp1(x: ArrayLike) -> Array:
    """The integral of `exp(-t) / t` from `x` to infinity."""
    return strong(expn_p.bind(*real_args("exp1", 1, x)))


def expi(x: ArrayLike) -> Array:
    """The principal value of the integral of `exp(t) / t` from minus infinity to `x`."""
    return strong(expi_p.bind(*real_args("expi", x)))


def sici(x: ArrayLike) -> tuple[Array, Array]:
    """The integral of `sin(t) / t` from 0 to `x`, and minus that of `cos(t) / t` from `x` to infinity."""
    (x,) = real_args("sici", x)
    return strong(sine_integral_p.bind(x)), strong(cosine_integral_p.bind(x))


def spence(x: ArrayLike) -> Array:
    """The integral of `log(t) / (1 - t)` from 1 to `x`: the dilogarithm of `1 - x`."""
    return strong(call("spence", spence_p, jnp.asarray(x)))
