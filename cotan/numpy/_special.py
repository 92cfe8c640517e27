"""Elementwise functions whose plain formulas would overflow or lose their derivatives somewhere.

Each picks, by `where`, a formula that is smooth round the point in question, so derivatives of every order are right.
"""

import math
from collections.abc import Callable, Sequence

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.dtypes import accumulator
from cotan._core.typing import ArrayLike
from cotan.lax._traced_once import traced_once
from cotan.numpy._arithmetic import real, require_real
from cotan.numpy._promotion import convert, promote_args_inexact, to_inexact_array

__all__ = ["hypot", "i0", "sinc"]

# Power series in x ** 2, long enough for double precision while abs(x) < 1.
_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]
_I0_SERIES = [1 / (2**k * math.factorial(k)) ** 2 for k in range(10)]


def _ordered(x: Array, y: Array) -> tuple[Array, Array]:
    """The smaller and the larger. Unlike `minimum` and `maximum`, this does not blend derivatives at a tie."""
    swap = lax.gt(real(x), real(y))
    return lax.select_n_p.bind(swap, x, y), lax.select_n_p.bind(swap, y, x)


@traced_once
def _log_of_sum(x: Array, y: Array, *, log_base: float) -> Array:
    low, high = _ordered(x, y)
    gap = jnp.where((low == high) & jnp.isinf(real(high)), 0, low - high)
    total = high + (lax.log1p(lax.exp(gap)) if log_base == 1 else lax.log1p(lax.exp(gap * log_base)) / log_base)
    if total.aval.kind != "c":
        return total
    half_turn = math.pi / log_base
    return lax.complex(lax.real(total), (lax.imag(total) + half_turn) % (2 * half_turn) - half_turn)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return _log_of_sum(*promote_args_inexact("logaddexp", x1, x2), log_base=1.0)


def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log2(2 ** x1 + 2 ** x2)`, without overflow."""
    return _log_of_sum(*promote_args_inexact("logaddexp2", x1, x2), log_base=math.log(2))


@traced_once
def _hypot(x: Array, y: Array) -> Array:
    low, high = _ordered(lax.abs(x), lax.abs(y))
    origin = (low == 0) & (high == 0)
    length = high * lax.sqrt(1 + lax.square(low / jnp.where(origin, 1, high)))
    return jnp.where(jnp.isinf(low) | jnp.isinf(high), math.inf, jnp.where(origin, (low + high) / 2, length))


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`sqrt(x1 ** 2 + x2 ** 2)`, without overflow or underflow on the way."""
    x1, x2 = promote_args_inexact("hypot", x1, x2)
    require_real("hypot", x1, ValueError)
    return _hypot(x1, x2)


def _even_function(x: Array, scale: float, series: Sequence[float], formula: Callable[[Array], Array]) -> Array:
    """A function of `scale * x`, by its series near zero and by its formula elsewhere."""
    u = convert(x, accumulator(x.dtype), x.weak_type) * scale
    near = lax.abs(u) < 1
    square = lax.square(jnp.where(near, u, 0))
    total: ArrayLike = series[-1]
    for coefficient in reversed(series[:-1]):
        total = total * square + coefficient
    return convert(jnp.where(near, total, formula(jnp.where(near, 1, u))), x.dtype, x.weak_type)


@traced_once
def _sinc(x: Array) -> Array:
    return _even_function(x, math.pi, _SINC_SERIES, lambda u: lax.sin(u) / u)


def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at zero."""
    return _sinc(to_inexact_array("sinc", x))


@traced_once
def _i0(x: Array) -> Array:
    def formula(u: Array) -> Array:
        root = lax.exp(lax.abs(u) / 2)  # The whole exponential overflows before the result does.
        return jnp.where(jnp.isinf(u), math.inf, root * lax.bessel_i0e(u) * root)

    return _even_function(x, 1, _I0_SERIES, formula)


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order zero."""
    x = to_inexact_array("i0", x)
    require_real("i0", x, ValueError)
    return _i0(x)
