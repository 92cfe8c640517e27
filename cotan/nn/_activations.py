"""Activation functions."""

import math

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array, scalar_like
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.lax._custom_derivatives import custom_jvp
from cotan.lax._traced_once import traced_once
from cotan.numpy._promotion import as_array, to_inexact_array


def _gate(keep: Array, tangent: Array) -> Array:
    return lax.select_n_p.bind(keep, scalar_like(tangent, 0), tangent)


def identity(x: ArrayLike) -> Array:
    """`x` itself, as an array."""
    return as_array("identity", x)


@custom_jvp
def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# The test is on the result, which the next layer keeps anyway, so `x` need not be stored.
_relu.defjvps(lambda tangent, y, x: _gate(y > 0, tangent))
_call_relu = traced_once(_relu)


def relu(x: ArrayLike) -> Array:
    """max(x, 0). Its slope at 0 is 0."""
    return _call_relu(as_array("relu", x))


@custom_jvp
def _relu6(x: Array) -> Array:
    return jnp.minimum(jnp.maximum(x, 0), 6.0)


_relu6.defjvps(lambda tangent, y, x: _gate((y > 0) & (y < 6), tangent))
_call_relu6 = traced_once(_relu6)


def relu6(x: ArrayLike) -> Array:
    """`x` clipped to [0, 6]. Its slope at both corners is 0."""
    return _call_relu6(as_array("relu6", x))


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where it is at least 0, and `negative_slope * x` elsewhere."""
    x = as_array("leaky_relu", x)
    return jnp.where(x >= 0, x, negative_slope * x)


def hard_tanh(x: ArrayLike) -> Array:
    """`x` clipped to [-1, 1]."""
    x = as_array("hard_tanh", x)
    return jnp.where(x > 1, 1, jnp.where(x < -1, -1, x))


def hard_sigmoid(x: ArrayLike) -> Array:
    """A ramp from 0 at -3 to 1 at 3."""
    return relu6(as_array("hard_sigmoid", x) + 3.0) / 6.0


def hard_silu(x: ArrayLike) -> Array:
    """x * hard_sigmoid(x)."""
    x = as_array("hard_silu", x)
    return x * hard_sigmoid(x)


def sparse_plus(x: ArrayLike) -> Array:
    """0 below -1 and `x` above 1, joined by the parabola (x + 1)² / 4."""
    x = as_array("sparse_plus", x)
    return jnp.where(x <= -1.0, 0.0, jnp.where(x >= 1.0, x, jnp.square(x + 1.0) / 4))


def sparse_sigmoid(x: ArrayLike) -> Array:
    """A ramp from 0 at -1 to 1 at 1: the slope of `sparse_plus`."""
    return 0.5 * jnp.clip(as_array("sparse_sigmoid", x) + 1.0, 0.0, 2.0)


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """(x + sqrt(x² + b)) / 2, a smooth `relu` that needs no exponential."""
    x = as_array("squareplus", x)
    return (x + jnp.sqrt(jnp.square(x) + as_array("squareplus", b))) / 2


def soft_sign(x: ArrayLike) -> Array:
    """x / (|x| + 1)."""
    x = as_array("soft_sign", x)
    return x / (jnp.abs(x) + 1)


def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x))."""
    return lax.logistic(as_array("sigmoid", x))


def silu(x: ArrayLike) -> Array:
    """x * sigmoid(x)."""
    x = as_array("silu", x)
    return lax.mul(x, lax.logistic(x))


@custom_jvp
def _softplus(x: Array) -> Array:
    return lax.max(x, scalar_like(x, 0)) + lax.log1p(lax.exp(-lax.abs(x)))


_softplus.defjvps(lambda tangent, y, x: tangent * lax.logistic(x))
_call_softplus = traced_once(_softplus)


def softplus(x: ArrayLike) -> Array:
    """log(1 + exp(x)), without overflow."""
    x = to_inexact_array("softplus", x)
    return jnp.logaddexp(x, 0) if x.aval.kind == "c" else _call_softplus(x)


def log_sigmoid(x: ArrayLike) -> Array:
    """log(sigmoid(x)), without underflow."""
    return -softplus(-to_inexact_array("log_sigmoid", x))


def mish(x: ArrayLike) -> Array:
    """x * tanh(softplus(x))."""
    x = to_inexact_array("mish", x)
    return x * lax.tanh(softplus(x))


@traced_once
def _exponential_linear(x: Array, alpha: ArrayLike) -> Array:
    # The inner `where` keeps an overflow in the unused branch out of the gradient.
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0.0, x)))


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return _exponential_linear(as_array("elu", x), alpha)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere, so that the slope is continuous."""
    x = as_array("celu", x)
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0.0, x) / alpha))


def selu(x: ArrayLike) -> Array:
    """`elu` with the constants that keep a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@traced_once
def _gelu(x: Array, *, approximate: bool) -> Array:
    x = lax.convert_element_type(x, x.dtype)  # never weakly typed, as in JAX
    if not approximate:
        return 0.5 * x * lax.erfc(x * -math.sqrt(0.5))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper, and does not cancel for negative x.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * lax.logistic(x * (slope + (slope * 0.044715) * lax.square(x)))


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the standard normal distribution function of `x`, by default in its tanh approximation."""
    return _gelu(to_inexact_array("gelu", x), approximate=bool(approximate))


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `x` along `axis`, times the sigmoid of the second half."""
    x = as_array("glu", x)
    axis = canonicalize_axis(axis, x.ndim)
    if x.shape[axis] % 2:
        raise AssertionError(with_user_line(f"glu halves axis {axis}, so its size must be even, not {x.shape[axis]}."))
    value, gate = lax.split(x, (x.shape[axis] // 2,) * 2, axis)
    return value * sigmoid(gate)


@custom_jvp
def _log1mexp(x: Array) -> Array:
    # Each form is accurate on its side of log 2 (Mächler, 2012).
    return jnp.where(x < math.log(2), lax.log(-lax.expm1(-x)), lax.log1p(-lax.exp(-x)))


_log1mexp.defjvps(lambda tangent, y, x: tangent / lax.expm1(x))


def log1mexp(x: ArrayLike) -> Array:
    """log(1 - exp(-x)), accurate for all positive `x`."""
    return _log1mexp(to_inexact_array("log1mexp", x))


swish = silu
hard_swish = hard_silu
