"""Roots, exponentials, logarithms and trigonometry. All of these make floats of integers."""

import math

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.numpy._arithmetic import imag, real
from cotan.numpy._promotion import as_array, convert, promote_args_inexact, to_inexact_array

__all__ = [
    "acos", "acosh", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin",
    "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "deg2rad", "degrees", "exp", "exp2", "expm1", "log",
    "log1p", "rad2deg", "radians", "sin", "sinh", "sqrt", "tan", "tanh",
]  # fmt: skip


def sqrt(x: ArrayLike, /) -> Array:
    """The square root."""
    return lax.sqrt(to_inexact_array("sqrt", x))


def cbrt(x: ArrayLike, /) -> Array:
    """The real cube root."""
    return lax.cbrt(to_inexact_array("cbrt", x))


def exp(x: ArrayLike, /) -> Array:
    """`e ** x`."""
    return lax.exp(to_inexact_array("exp", x))


def exp2(x: ArrayLike, /) -> Array:
    """`2 ** x`."""
    return lax.exp2(to_inexact_array("exp2", x))


def expm1(x: ArrayLike, /) -> Array:
    """`exp(x) - 1`, accurate near zero."""
    return lax.expm1(to_inexact_array("expm1", x))


def log(x: ArrayLike, /) -> Array:
    """The natural logarithm."""
    return lax.log(to_inexact_array("log", x))


def log1p(x: ArrayLike, /) -> Array:
    """`log(1 + x)`, accurate near zero."""
    return lax.log1p(to_inexact_array("log1p", x))


def sin(x: ArrayLike, /) -> Array:
    """The sine of an angle in radians."""
    return lax.sin(to_inexact_array("sin", x))


def cos(x: ArrayLike, /) -> Array:
    """The cosine of an angle in radians."""
    return lax.cos(to_inexact_array("cos", x))


def tan(x: ArrayLike, /) -> Array:
    """The tangent of an angle in radians."""
    return lax.tan(to_inexact_array("tan", x))


def arcsin(x: ArrayLike, /) -> Array:
    """The inverse sine."""
    return lax.asin(to_inexact_array("arcsin", x))


def arccos(x: ArrayLike, /) -> Array:
    """The inverse cosine."""
    return lax.acos(to_inexact_array("arccos", x))


def arctan(x: ArrayLike, /) -> Array:
    """The inverse tangent."""
    return lax.atan(to_inexact_array("arctan", x))


def sinh(x: ArrayLike, /) -> Array:
    """The hyperbolic sine."""
    return lax.sinh(to_inexact_array("sinh", x))


def cosh(x: ArrayLike, /) -> Array:
    """The hyperbolic cosine."""
    return lax.cosh(to_inexact_array("cosh", x))


def tanh(x: ArrayLike, /) -> Array:
    """The hyperbolic tangent."""
    return lax.tanh(to_inexact_array("tanh", x))


def arcsinh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic sine."""
    return lax.asinh(to_inexact_array("arcsinh", x))


def arccosh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic cosine."""
    return lax.acosh(to_inexact_array("arccosh", x))


def arctanh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic tangent."""
    return lax.atanh(to_inexact_array("arctanh", x))


def arctan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The angle of the point `(x2, x1)`, between -pi and pi."""
    return lax.atan2(*promote_args_inexact("arctan2", x1, x2))


def deg2rad(x: ArrayLike, /) -> Array:
    """Degrees in radians."""
    return to_inexact_array("deg2rad", x) * (math.pi / 180)


def rad2deg(x: ArrayLike, /) -> Array:
    """Radians in degrees."""
    return to_inexact_array("rad2deg", x) * (180 / math.pi)


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The angle of a complex number, in radians or in degrees."""
    z = as_array("angle", z)
    z = convert(z, z.dtype if z.aval.kind in "fc" else dtypes.default_float())
    result = lax.atan2(imag(z), real(z))
    return rad2deg(result) if deg else result


asin, acos, atan, atan2 = arcsin, arccos, arctan, arctan2
asinh, acosh, atanh = arcsinh, arccosh, arctanh
radians, degrees = deg2rad, rad2deg
