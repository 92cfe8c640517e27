"""The special functions that are primitives."""

import math
from typing import Any

import numpy as np

from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._algorithms import coefficients as C
from cotan.lax._algorithms import gamma_function, incomplete
from cotan.lax._elementwise import FLOAT, Elementwise, from_scipy
from cotan.lax._formula import Term, polynomial, where
from cotan.lax._wide import Wide

__all__ = [
    "bessel_i0e",
    "bessel_i0e_p",
    "bessel_i1e",
    "bessel_i1e_p",
    "betainc",
    "digamma",
    "digamma_p",
    "igamma",
    "igamma_grad_a",
    "igamma_grad_a_p",
    "igamma_p",
    "igammac",
    "igammac_p",
    "lgamma",
    "lgamma_p",
    "polygamma",
    "polygamma_p",
    "random_gamma_grad",
    "regularized_incomplete_beta_p",
    "zeta",
    "zeta_p",
]


def _lgamma_reference(x: np.ndarray) -> np.ndarray:
    tiny = np.abs(x) < 1e-30  # SciPy overflows on subnormal numbers
    return np.where(tiny, -np.log(np.abs(x)), np.where(np.isinf(x), np.inf, from_scipy("gammaln")(x)))


def _polygamma_reference(m: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where((m < 0) | (np.floor(m) != m), np.nan, from_scipy("polygamma")(m, x))


def _no_derivative_in_order(*unused: Term) -> None:
    raise ValueError("polygamma has no derivative with respect to its order, which is a whole number.")


lgamma_p = Elementwise(
    "lgamma", [FLOAT], _lgamma_reference, lambda t, out, x: t * F.digamma(x), formula=gamma_function.lgamma
)
digamma_p = Elementwise(
    "digamma", [FLOAT], from_scipy("psi"), lambda t, out, x: t * F.apply("trigamma", x), formula=gamma_function.digamma
)
# `polygamma(1, x)` is common in gradients, and needs no loop.
trigamma_p = Elementwise(
    "trigamma",
    [FLOAT],
    lambda x: from_scipy("zeta")(np.float64(2), x),
    lambda t, out, x: t * F.apply("polygamma", 2, x),
    formula=gamma_function.trigamma,
)
polygamma_p = Wide(
    "polygamma",
    _polygamma_reference,
    gamma_function.polygamma,
    _no_derivative_in_order,
    lambda t, out, m, x: t * F.apply("polygamma", m + 1, x),
)
zeta_p = Wide(
    "zeta", from_scipy("zeta"), gamma_function.zeta, None, lambda t, out, s, q: t * (-s * F.apply("zeta", s + 1, q))
)


def _gamma_density(a: Term, x: Term) -> Term:
    inside = F.exp(incomplete.log_gamma_kernel(a, x) - F.log(x))
    return where(x == 0, F.power(x, a - 1) * F.exp(-F.lgamma(a)), where(x == math.inf, 0, inside))


def _beta_density(a: Term, b: Term, x: Term) -> Term:
    inside = F.exp(incomplete.log_beta_kernel(a, b, x, 1 - x) - F.log(x) - F.log1p(-x))
    ends = F.power(x, a - 1) * F.power(1 - x, b - 1) * where(x == 0, b, a)
    return where((x == 0) | (x == 1), ends, inside)


gamma_density_p = Wide("gamma_density", None, _gamma_density, None, None, loops=False)
beta_density_p = Wide("beta_density", None, _beta_density, None, None, None, loops=False)
igamma_grad_a_p = Wide("igamma_grad_a", None, incomplete.igamma_grad_a, None, None)
random_gamma_grad_p = Wide("random_gamma_grad", None, incomplete.random_gamma_grad, None, None)
igamma_p = Wide(
    "igamma",
    from_scipy("gammainc"),
    incomplete.igamma,
    lambda t, out, a, x: t * F.apply("igamma_grad_a", a, x),
    lambda t, out, a, x: t * F.apply("gamma_density", a, x),
)
igammac_p = Wide(
    "igammac",
    from_scipy("gammaincc"),
    incomplete.igammac,
    lambda t, out, a, x: t * -F.apply("igamma_grad_a", a, x),
    lambda t, out, a, x: t * -F.apply("gamma_density", a, x),
)
regularized_incomplete_beta_p = Wide(
    "regularized_incomplete_beta",
    from_scipy("betainc"),
    incomplete.betainc,
    None,
    None,
    lambda t, out, a, b, x: t * F.apply("beta_density", a, b, x),
)


def _scaled_bessel(x: Term, near: Term, far: Any) -> Term:
    size = abs(x)
    is_near = size < (16 if x.double else 8)
    return where(is_near, near * F.exp(-size), polynomial(1 / size, far[x.double]) / F.sqrt(size))


def _i0e(x: Term) -> Term:
    return _scaled_bessel(x, polynomial(x * x, C.I0_NEAR[x.double]), C.I0_FAR)


def _i1e(x: Term) -> Term:
    return F.flip_sign(_scaled_bessel(x, abs(x) * polynomial(x * x, C.I1_NEAR[x.double]), C.I1_FAR), x)


def _i1e_derivative(t: Term, out: Term, x: Term) -> Term:
    tiny = abs(x) < float(x.info.eps)
    return t * (F.apply("bessel_i0e", x) - out * F.sign(x) - where(tiny, 0.5, out / where(tiny, 1, x)))


bessel_i0e_p = Elementwise(
    "bessel_i0e",
    [FLOAT],
    from_scipy("i0e"),
    lambda t, out, x: t * (F.apply("bessel_i1e", x) - F.sign(x) * out),
    formula=_i0e,
)
bessel_i1e_p = Elementwise("bessel_i1e", [FLOAT], from_scipy("i1e"), _i1e_derivative, formula=_i1e)


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """Derivative number `m` of `digamma`, with `m` a whole number of the dtype of `x`."""
    return polygamma_p.bind(m, x)


def lgamma(x: ArrayLike) -> Array:
    """The logarithm of the absolute value of the gamma function."""
    return lgamma_p.bind(x)


def digamma(x: ArrayLike) -> Array:
    """The derivative of `lgamma`."""
    return digamma_p.bind(x)


def zeta(x: ArrayLike, q: ArrayLike) -> Array:
    """Hurwitz's zeta function: the sum of `(q + k) ** -x` over k from 0."""
    return zeta_p.bind(x, q)


def igamma(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function: the gamma distribution's mass below `x`."""
    return igamma_p.bind(a, x)


def igammac(a: ArrayLike, x: ArrayLike) -> Array:
    """`1 - igamma(a, x)`, accurate in the upper tail."""
    return igammac_p.bind(a, x)


def igamma_grad_a(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of `igamma` with respect to `a`."""
    return igamma_grad_a_p.bind(a, x)


def random_gamma_grad(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of a gamma sample `x` with respect to its shape parameter `a`, at a fixed quantile."""
    return random_gamma_grad_p.bind(a, x)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function: the beta distribution's mass below `x`."""
    return regularized_incomplete_beta_p.bind(a, b, x)


def bessel_i0e(x: ArrayLike) -> Array:
    """`exp(-abs(x))` times the modified Bessel function of order 0."""
    return bessel_i0e_p.bind(x)


def bessel_i1e(x: ArrayLike) -> Array:
    """`exp(-abs(x))` times the modified Bessel function of order 1."""
    return bessel_i1e_p.bind(x)
