"""Bessel functions and spherical harmonics."""

import math
import operator
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._elementwise import FLOAT, Elementwise, Rule, from_scipy
from cotan.lax._formula import Term, where
from cotan.numpy._promotion import as_arrays, promote_args_inexact
from cotan.scipy.special._apply import call, real_args


def _unscaled(order: int, derivative: Rule) -> Elementwise:
    """A modified Bessel function from its scaled form. The whole exponential would overflow before the function."""

    def compute(x: np.ndarray) -> np.ndarray:
        root = np.exp(0.5 * np.abs(x), dtype=np.float64)
        return np.where(np.isinf(x), x**order, from_scipy(f"i{order}e")(x)) * root * root

    def formula(x: Term) -> Term:
        root = F.exp(0.5 * abs(x))
        return where(abs(x) == math.inf, x if order else 1, F.apply(f"bessel_i{order}e", x)) * root * root

    return Elementwise(f"bessel_i{order}", [FLOAT], compute, derivative, formula=formula)


def _i1_derivative(t: Term, out: Term, x: Term) -> Term:
    tiny = abs(x) < 1e-3
    return t * (
        F.apply("bessel_i0", x) - where(tiny, F.polynomial(x * x, (0.5, 1 / 16, 1 / 384)), out / where(tiny, 1, x))
    )


i0_p = _unscaled(0, lambda t, out, x: t * F.apply("bessel_i1", x))
i1_p = _unscaled(1, _i1_derivative)


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return call("i0", i0_p, x)


def i1(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 1."""
    return call("i1", i1_p, x)


def i0e(x: ArrayLike) -> Array:
    """`exp(-abs(x)) * i0(x)`, without overflow."""
    return call("i0e", lax.bessel_i0e_p, x)


def i1e(x: ArrayLike) -> Array:
    """`exp(-abs(x)) * i1(x)`, without overflow."""
    return call("i1e", lax.bessel_i1e_p, x)


def bessel_jn(z: ArrayLike, *, v: int, n_iter: int = 50) -> Array:
    """The Bessel functions of the first kind, of orders 0 to `v` along a new first axis.

    They come from a recurrence that starts at order `n_iter`, which must be well above `abs(z)` and `v`.
    """
    (z,) = real_args("bessel_jn", jnp.asarray(z))
    v, n_iter = (concrete_or_error(operator.index, n, "v and n_iter of bessel_jn must be static.") for n in (v, n_iter))

    # Miller's method, on the ratios J(k) / J(k - 1), which cannot overflow. J0 + 2 J2 + 2 J4 + ... = 1 sets the scale.
    def step(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        ratio = z / (2 * k.astype(z.dtype) - z * carry[0])
        return (ratio, ratio * (jnp.where(k % 2 == 0, 2, 0).astype(z.dtype) + carry[1])), ratio

    zeros = jnp.zeros(z.shape, z.dtype)
    (_, rest), ratios = lax.scan(step, (zeros, zeros), jnp.arange(1, max(n_iter, v) + 2), reverse=True)
    return jnp.cumprod(jnp.concatenate([(1 / (1 + rest))[None], ratios[:v]]), axis=0)


def sph_harm_y(
    n: ArrayLike, m: ArrayLike, theta: ArrayLike, phi: ArrayLike, diff_n: int | None = None, n_max: int | None = None
) -> Array:
    """The spherical harmonic of degree `n` and order `m` at polar angle `theta` and azimuth `phi`.

    If `n` is traced, `n_max` must give its largest value.
    """
    if diff_n is not None:
        raise NotImplementedError(with_user_line("sph_harm_y does not support diff_n. Use grad or jacfwd."))
    n, m = as_arrays("sph_harm_y", n, m)
    largest = jnp.max(n, initial=0) if n_max is None else n_max
    n_max = concrete_or_error(int, largest, "sph_harm_y needs a static n_max when n is traced.")
    theta, phi = promote_args_inexact("sph_harm_y", theta, phi)
    degree, order, theta = jnp.broadcast_arrays(n.astype(theta.dtype), jnp.abs(m).astype(theta.dtype), theta)
    cosine, sine = jnp.cos(theta), jnp.abs(jnp.sin(theta))

    # The normalised Legendre functions: along the diagonal up to the order, then upward in degree.
    def step(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Any]:
        previous, current = carry
        above = k > order
        gap = jnp.where(above, k * k - order * order, 1)
        back = jnp.where(above, jnp.abs(((k - 1) ** 2 - order * order) / (4 * (k - 1) ** 2 - 1)), 0)
        upward = jnp.sqrt((4 * k * k - 1) / gap) * (cosine * current - jnp.sqrt(back) * previous)
        following = jnp.where(above, upward, -jnp.sqrt(1 + 0.5 / k) * sine * current)
        return (current, jnp.where(k <= degree, following, current)), None

    start = jnp.full(theta.shape, 0.5 / math.sqrt(math.pi), theta.dtype)
    (_, legendre), _ = lax.scan(step, (start, start), jnp.arange(1, n_max + 1).astype(theta.dtype))
    legendre = jnp.where(order > degree, 0, jnp.where((m < 0) & (m % 2 == 1), -legendre, legendre))
    angle = m.astype(phi.dtype) * phi
    return lax.complex(legendre * jnp.cos(angle), legendre * jnp.sin(angle))
