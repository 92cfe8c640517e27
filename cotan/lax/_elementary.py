"""Exponentials, logarithms, powers, and the circular, hyperbolic and error functions."""

import math
from typing import Any

import numpy as np

from cotan._core.array import Array
from cotan._core.avals import ShapedArray
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._algorithms import circular, complex_math, error_function, exponential
from cotan.lax._arithmetic import Accuracy
from cotan.lax._elementwise import FLOAT, INEXACT, NUMBER, Elementwise, Rule, from_scipy, widen
from cotan.lax._formula import Term, where

__all__ = [
    "acos",
    "acos_p",
    "acosh",
    "acosh_p",
    "asin",
    "asin_p",
    "asinh",
    "asinh_p",
    "atan",
    "atan2",
    "atan2_p",
    "atan_p",
    "atanh",
    "atanh_p",
    "cbrt",
    "cbrt_p",
    "cos",
    "cos_p",
    "cosh",
    "cosh_p",
    "erf",
    "erf_inv",
    "erf_inv_p",
    "erf_p",
    "erfc",
    "erfc_p",
    "exp",
    "exp2",
    "exp2_p",
    "exp_p",
    "expm1",
    "expm1_p",
    "log",
    "log1p",
    "log1p_p",
    "log_p",
    "logistic",
    "logistic_p",
    "pow",
    "pow_p",
    "rsqrt",
    "rsqrt_p",
    "sin",
    "sin_p",
    "sinh",
    "sinh_p",
    "tan",
    "tan_p",
    "tanh",
    "tanh_p",
]

_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _function(name: str, compute: Rule, formula: Rule, complex_formula: Rule | None, derivative: Rule) -> Elementwise:
    kinds = [FLOAT if complex_formula is None else INEXACT]
    return Elementwise(name, kinds, compute, derivative, formula=formula, complex_formula=complex_formula)


def _expm1(x: np.ndarray) -> np.ndarray:
    # NumPy's complex version overflows early.
    return np.where(x.real > 1, np.exp(x) - 1, np.expm1(x)) if x.dtype.kind == "c" else np.expm1(x)


def _log1p(x: np.ndarray) -> np.ndarray:
    # NumPy's complex version adds 1 first, which loses small arguments.
    return from_scipy("log1p")(x) if x.dtype.kind == "c" else np.log1p(x)


def _logistic(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    negative = x.real < 0
    small = np.exp(np.where(negative, x, -x))
    return np.where(negative, small, 1) / (1 + small)


def _atan2(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _asin_slope(x: Term) -> Term:
    return F.rsqrt(1 - x) * F.rsqrt(-(-1 - x)) if x.kind == "c" else F.rsqrt((1 - x) * (1 + x))


def _asinh_slope(x: Term) -> Term:
    if x.kind == "c":
        return _asin_slope(F.make_complex(-x.imag, x.real))
    large = abs(x) > math.sqrt(float(x.info.max)) / 2
    small = where(large, 0, x)
    return where(large, 1 / where(large, abs(x), 1), F.rsqrt(small * small + 1))


def _over_squared_norm(x: Term, y: Term) -> Term:
    """`x / (x^2 + y^2)`, scaled so that the squares stay in range."""
    scale = F.apply("stop_gradient", F.maximum(abs(x), abs(y))).astype(x.dtype)
    x, y = x / scale, y / scale
    return x / (x * x + y * y) / scale


exp_p = _function("exp", np.exp, exponential.exp, complex_math.exp, lambda t, out, x: t * out)
exp2_p = _function("exp2", np.exp2, exponential.exp2, complex_math.exp2, lambda t, out, x: t * (out * math.log(2)))
expm1_p = _function("expm1", _expm1, exponential.expm1, complex_math.expm1, lambda t, out, x: t * F.exp(x))
log_p = _function("log", np.log, exponential.log, complex_math.log, lambda t, out, x: t / x)
log1p_p = _function("log1p", _log1p, exponential.log1p, complex_math.log1p, lambda t, out, x: t / (x + 1))
logistic_p = _function(
    "logistic", _logistic, exponential.logistic, complex_math.logistic, lambda t, out, x: t * (out * (1 - out))
)
rsqrt_p = _function(
    "rsqrt",
    lambda x: 1 / np.sqrt(x),
    lambda x: 1 / F.sqrt(x),
    complex_math.rsqrt,
    lambda t, out, x: t * (-0.5 * (out / x)),
)
cbrt_p = _function("cbrt", np.cbrt, exponential.cbrt, None, lambda t, out, x: t * (1 / 3 / (out * out)))
sin_p = _function("sin", np.sin, circular.sin, complex_math.sin, lambda t, out, x: t * F.cos(x))
cos_p = _function("cos", np.cos, circular.cos, complex_math.cos, lambda t, out, x: t * -F.sin(x))
tan_p = _function("tan", np.tan, circular.tan, complex_math.tan, lambda t, out, x: t * (1 + out * out))
asin_p = _function("asin", np.arcsin, circular.asin, complex_math.asin, lambda t, out, x: t * _asin_slope(x))
acos_p = _function("acos", np.arccos, circular.acos, complex_math.acos, lambda t, out, x: t * -_asin_slope(x))
atan_p = _function("atan", np.arctan, circular.atan, complex_math.atan, lambda t, out, x: t / (1 + x * x))
sinh_p = _function("sinh", np.sinh, exponential.sinh, complex_math.sinh, lambda t, out, x: t * F.cosh(x))
cosh_p = _function("cosh", np.cosh, exponential.cosh, complex_math.cosh, lambda t, out, x: t * F.sinh(x))
tanh_p = _function("tanh", np.tanh, exponential.tanh, complex_math.tanh, lambda t, out, x: t * ((1 + out) * (1 - out)))
asinh_p = _function("asinh", np.arcsinh, exponential.asinh, complex_math.asinh, lambda t, out, x: t * _asinh_slope(x))
acosh_p = _function(
    "acosh", np.arccosh, exponential.acosh, complex_math.acosh, lambda t, out, x: t * (F.rsqrt(x - 1) * F.rsqrt(x + 1))
)
atanh_p = _function(
    "atanh", np.arctanh, exponential.atanh, complex_math.atanh, lambda t, out, x: t / ((1 - x) * (1 + x))
)
erf_p = _function(
    "erf", from_scipy("erf"), error_function.erf, None, lambda t, out, x: t * (_ERF_SLOPE * F.exp(-(x * x)))
)
erfc_p = _function(
    "erfc", from_scipy("erfc"), error_function.erfc, None, lambda t, out, x: t * (-_ERF_SLOPE * F.exp(-(x * x)))
)
erf_inv_p = _function(
    "erf_inv",
    error_function.erf_inv_reference,
    error_function.erf_inv,
    None,
    lambda t, out, x: t * (F.exp(out * out) * (1 / _ERF_SLOPE)),
)
atan2_p = Elementwise(
    "atan2",
    [INEXACT, INEXACT],
    _atan2,
    lambda t, out, y, x: t * _over_squared_norm(x, y),
    lambda t, out, y, x: t * -_over_squared_norm(y, x),
    formula=circular.atan2,
    complex_formula=complex_math.atan2,
)


def _pow_by_base(t: Term, out: Term, x: Term, y: Term) -> Term:
    # x ** 0 is constant, also at x = 0, where the usual formula would give 0 * inf.
    constant = y == 0 if y.dtype != x.dtype else (y == 0) & (x == 0)
    return t * (y.astype(x.dtype) * F.power(x, where(constant, 0, y - 1)))


def _pow_by_exponent(t: Term, out: Term, x: Term, y: Term) -> Term:
    return t * (F.log(where(x == 0, 1, x)) * out)


class Pow(Elementwise):
    """A power, whose exponent may also be an integer."""

    def abstract(self, x: ShapedArray, y: ShapedArray, **params: Any) -> ShapedArray:  # type: ignore[override]
        self.check_kinds((x, y))
        if y.kind in INEXACT:
            self.check_dtypes((x, y))
        return self.result_aval((x, y), x.dtype, x.weak_type and y.weak_type)


pow_p = Pow(
    "pow",
    [INEXACT, NUMBER],
    lambda x, y: np.power(x, widen(y)),
    _pow_by_base,
    _pow_by_exponent,
    formula=exponential.power,
    complex_formula=complex_math.power,
)


def exp(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """`e ** x`."""
    return exp_p.bind(x)


def exp2(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """`2 ** x`."""
    return exp2_p.bind(x)


def expm1(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """`exp(x) - 1`, accurate near zero."""
    return expm1_p.bind(x)


def log(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The natural logarithm."""
    return log_p.bind(x)


def log1p(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """`log(1 + x)`, accurate near zero."""
    return log1p_p.bind(x)


def logistic(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The sigmoid, `1 / (1 + exp(-x))`."""
    return logistic_p.bind(x)


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """`x ** y`, where `y` has the dtype of `x` or is an integer."""
    return pow_p.bind(x, y)


def rsqrt(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """`1 / sqrt(x)`."""
    return rsqrt_p.bind(x)


def cbrt(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The real cube root."""
    return cbrt_p.bind(x)


def sin(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The sine of an angle in radians."""
    return sin_p.bind(x)


def cos(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The cosine of an angle in radians."""
    return cos_p.bind(x)


def tan(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The tangent of an angle in radians."""
    return tan_p.bind(x)


def asin(x: ArrayLike) -> Array:
    """The inverse sine."""
    return asin_p.bind(x)


def acos(x: ArrayLike) -> Array:
    """The inverse cosine."""
    return acos_p.bind(x)


def atan(x: ArrayLike) -> Array:
    """The inverse tangent."""
    return atan_p.bind(x)


def atan2(x: ArrayLike, y: ArrayLike) -> Array:
    """The angle, from -pi to pi, of the point with ordinate `x` and abscissa `y`."""
    return atan2_p.bind(x, y)


def sinh(x: ArrayLike) -> Array:
    """The hyperbolic sine."""
    return sinh_p.bind(x)


def cosh(x: ArrayLike) -> Array:
    """The hyperbolic cosine."""
    return cosh_p.bind(x)


def tanh(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The hyperbolic tangent."""
    return tanh_p.bind(x)


def asinh(x: ArrayLike) -> Array:
    """The inverse hyperbolic sine."""
    return asinh_p.bind(x)


def acosh(x: ArrayLike) -> Array:
    """The inverse hyperbolic cosine."""
    return acosh_p.bind(x)


def atanh(x: ArrayLike) -> Array:
    """The inverse hyperbolic tangent."""
    return atanh_p.bind(x)


def erf(x: ArrayLike) -> Array:
    """The error function."""
    return erf_p.bind(x)


def erfc(x: ArrayLike) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return erfc_p.bind(x)


def erf_inv(x: ArrayLike) -> Array:
    """The inverse of the error function."""
    return erf_inv_p.bind(x)
