"""What the distributions share: standardising arguments, supports, and logarithms that keep their tails."""

import math
from collections.abc import Callable

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import promote_args_inexact
from cotan.scipy.special import betaln

LOG_2PI = math.log(2 * math.pi)


def valid(condition: Array, x: ArrayLike) -> Array:
    """`x`, or NaN where the parameters break `condition`."""
    return jnp.where(condition, x, math.nan)


def _parameters(name: str, x: ArrayLike, loc: ArrayLike, scale: ArrayLike, *shapes: ArrayLike) -> list[Array]:
    x, loc, scale, *rest = promote_args_inexact(name, x, loc, scale, *shapes)
    for parameter in (scale, *rest):
        scale = valid(parameter > 0, scale)
    return [x, loc, scale, *rest]


def standardize(name: str, x: ArrayLike, loc: ArrayLike, scale: ArrayLike, *shapes: ArrayLike) -> list[Array]:
    """`(x - loc) / scale`, the scale, and the shape parameters. The first two are NaN unless the rest are positive."""
    x, loc, scale, *rest = _parameters(name, x, loc, scale, *shapes)
    return [(x - loc) / scale, scale, *rest]


def quantile(
    name: str, standard: Callable[..., Array], q: ArrayLike, loc: ArrayLike, scale: ArrayLike, *shapes: ArrayLike
) -> Array:
    """A quantile, given `standard(q, *shapes)` for location 0 and scale 1."""
    q, loc, scale, *rest = _parameters(name, q, loc, scale, *shapes)
    return loc + scale * standard(valid((q >= 0) & (q <= 1), q), *rest)


def except_where(outside: Array, value: float, formula: Callable[[Array], Array], z: Array, safe: float = 0.5) -> Array:
    """`formula(z)`, or `value` where `outside`. The formula sees `safe` there, so its derivative stays finite."""
    return jnp.where(outside, value, formula(jnp.where(outside, safe, z)))


def log_probability(p: Array, complement: Array) -> Array:
    """`log(p)`, from whichever of `p` and `1 - p` holds more digits of it."""
    small = p < 0.5
    return jnp.where(small, jnp.log(jnp.where(small, p, 1)), jnp.log1p(-jnp.where(small, 0, complement)))


def log1mexp(x: Array) -> Array:
    """`log(1 - exp(x))` for negative `x`."""
    return log_probability(-jnp.expm1(x), jnp.exp(x))


def log_choose(n: Array, k: Array) -> Array:
    return -jnp.log1p(n) - betaln(n - k + 1, k + 1)
