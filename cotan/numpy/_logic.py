"""Elementwise comparisons, truth values and bits."""

from collections.abc import Callable

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.lax._shapes import common_shape
from cotan.lax._traced_once import traced_once
from cotan.numpy._arithmetic import absolute, imag, require_real
from cotan.numpy._promotion import (
    as_array,
    as_arrays,
    convert,
    promote_args,
    promote_args_inexact,
    promote_args_numeric,
    promote_dtypes_numeric,
    promote_pair,
    promote_shapes,
    reject_out,
)

__all__ = [
    "allclose", "array_equal", "array_equiv", "bitwise_count", "bitwise_invert", "bitwise_left_shift", "bitwise_not",
    "bitwise_right_shift", "equal", "greater", "greater_equal", "invert", "isclose", "iscomplex", "isfinite", "isinf",
    "isnan", "isneginf", "isposinf", "isreal", "left_shift", "less", "less_equal", "logical_not", "not_equal",
    "right_shift",
]  # fmt: skip


def equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x == y`."""
    return lax.eq(*promote_pair("equal", x, y))


def not_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x != y`."""
    return lax.ne(*promote_pair("not_equal", x, y))


def _order(name: str, compare: Callable[..., Array], x: ArrayLike, y: ArrayLike) -> Array:
    x, y = promote_pair(name, x, y)
    if x.aval.kind != "c":
        return compare(x, y)
    a, b = lax.real(x), lax.real(y)
    return lax.select(lax.eq(a, b), compare(lax.imag(x), lax.imag(y)), compare(a, b))


def less(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x < y`. Complex numbers are ordered by real part, then by imaginary part."""
    return _order("less", lax.lt, x, y)


def less_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x <= y`."""
    return _order("less_equal", lax.le, x, y)


def greater(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x > y`."""
    return _order("greater", lax.gt, x, y)


def greater_equal(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x >= y`."""
    return _order("greater_equal", lax.ge, x, y)


def truth(x: Array, weak: bool = False) -> Array:
    """Where `x` is not zero. With `weak`, the result is weakly typed if `x` is."""
    return convert(x, dtypes.bool_) if x.aval.kind == "b" else lax.ne(x, convert(0, x.dtype, weak))


def _truths(name: str, x: ArrayLike, y: ArrayLike) -> list[Array]:
    return promote_shapes(name, *[truth(operand, weak=True) for operand in as_arrays(name, x, y)])


def logical_and(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Where both are non-zero."""
    return lax.bitwise_and(*_truths("logical_and", x, y))


def logical_or(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Where either is non-zero."""
    return lax.bitwise_or(*_truths("logical_or", x, y))


def logical_xor(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Where exactly one is non-zero."""
    return lax.bitwise_xor(*_truths("logical_xor", x, y))


def logical_not(x: ArrayLike, /) -> Array:
    """Where `x` is zero."""
    return lax.bitwise_not(truth(as_array("logical_not", x), weak=True))


def bitwise_and(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x & y`."""
    return lax.bitwise_and(*promote_pair("bitwise_and", x, y))


def bitwise_or(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x | y`."""
    return lax.bitwise_or(*promote_pair("bitwise_or", x, y))


def bitwise_xor(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x ^ y`."""
    return lax.bitwise_xor(*promote_pair("bitwise_xor", x, y))


def invert(x: ArrayLike, /) -> Array:
    """`~x`."""
    return lax.bitwise_not(as_array("invert", x))


def _shift_operands(name: str, x: ArrayLike, y: ArrayLike) -> list[Array]:
    x, y = promote_pair(name, x, y)
    return promote_args_numeric(name, x, y) if x.aval.kind == "b" else [x, y]


def left_shift(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x << y`."""
    return lax.shift_left(*_shift_operands("left_shift", x, y))


def right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >> x2`. A signed integer keeps its sign."""
    x1, x2 = _shift_operands("right_shift", x1, x2)
    return lax.shift_right_logical(x1, x2) if x1.aval.kind == "u" else lax.shift_right_arithmetic(x1, x2)


def bitwise_count(x: ArrayLike, /) -> Array:
    """How many bits are set in the magnitude of each integer."""
    return convert(lax.population_count(absolute(*promote_dtypes_numeric(x, name="bitwise_count"))), dtypes.uint8)


def _everywhere(x: Array, value: bool) -> Array:
    return lax.full_like(x, value, dtypes.bool_)


def isnan(x: ArrayLike, /) -> Array:
    """Where an element, or a part of it, is NaN."""
    x = as_array("isnan", x)
    return lax.ne(x, x)


def isfinite(x: ArrayLike, /) -> Array:
    """Where an element is neither infinite nor NaN."""
    x = as_array("isfinite", x)
    if x.aval.kind == "c":
        return lax.is_finite(lax.real(x)) & lax.is_finite(lax.imag(x))
    return lax.is_finite(x) if x.aval.kind == "f" else _everywhere(x, True)


def _equals_infinity(x: Array, infinity: float) -> Array:
    return lax.eq(x, convert(infinity, x.dtype)) if dtypes.supports_inf(x.dtype) else _everywhere(x, False)


def isinf(x: ArrayLike, /) -> Array:
    """Where an element, or a part of it, is infinite."""
    x = as_array("isinf", x)
    if x.aval.kind == "c":
        return isinf(lax.real(x)) | isinf(lax.imag(x))
    return _equals_infinity(lax.abs(x) if x.aval.kind == "f" else x, np.inf)


def _is_signed_infinity(name: str, x: ArrayLike, out: None, infinity: float) -> Array:
    reject_out(name, out)
    x = as_array(name, x)
    require_real(name, x, ValueError)
    return _equals_infinity(x, infinity)


def isposinf(x: ArrayLike, /, out: None = None) -> Array:
    """Where an element is positive infinity."""
    return _is_signed_infinity("isposinf", x, out, np.inf)


def isneginf(x: ArrayLike, /, out: None = None) -> Array:
    """Where an element is negative infinity."""
    return _is_signed_infinity("isneginf", x, out, -np.inf)


def iscomplex(x: ArrayLike) -> Array:
    """Where an element has an imaginary part."""
    return truth(imag(as_array("iscomplex", x)), weak=True)


def isreal(x: ArrayLike) -> Array:
    """Where an element has no imaginary part."""
    return logical_not(imag(as_array("isreal", x)))


@traced_once
def _isclose(a: Array, b: Array, rtol: ArrayLike, atol: ArrayLike, *, equal_nan: bool) -> Array:
    gap = lax.abs(a - b)
    rtol, atol = (convert(x, gap.dtype) for x in (rtol, atol))
    close = (a == b) | (isfinite(b) & (gap <= atol + rtol * lax.abs(b)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Where `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    a, b = promote_args("isclose", a, b)
    if a.aval.kind == "x":
        return lax.eq(a, b)
    a, b = promote_args_inexact("isclose", a, b)
    return _isclose(a, b, rtol, atol, equal_nan=bool(equal_nan))


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds everywhere."""
    return jnp.all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and the same elements."""
    a1, a2 = jnp.asarray(a1), jnp.asarray(a2)
    if a1.shape != a2.shape:
        return jnp.asarray(False)
    same = equal(a1, a2)
    return jnp.all(same | (isnan(a1) & isnan(a2)) if equal_nan else same)


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Whether two arrays broadcast together and then have the same elements."""
    a1, a2 = jnp.asarray(a1), jnp.asarray(a2)
    try:
        common_shape(a1.shape, a2.shape)
    except ValueError:
        return jnp.asarray(False)
    return jnp.all(equal(a1, a2))


bitwise_invert = bitwise_not = invert
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
