"""Rounding to whole numbers and to decimal places."""

import math
import operator
import sys
from collections.abc import Callable

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.dtypes import accumulator
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.numpy._arithmetic import require_real
from cotan.numpy._promotion import as_array, convert, reject_out, to_inexact_array

__all__ = ["around", "ceil", "floor", "modf", "rint", "round", "trunc"]


def floor(x: ArrayLike, /) -> Array:
    """Round down. Integers stay as they are."""
    x = as_array("floor", x)
    return x if x.aval.kind in "biu" else lax.floor(x)


def ceil(x: ArrayLike, /) -> Array:
    """Round up. Integers stay as they are."""
    x = as_array("ceil", x)
    return x if x.aval.kind in "biu" else lax.ceil(x)


def trunc(x: ArrayLike) -> Array:
    """Round toward zero. Integers stay as they are."""
    x = as_array("trunc", x)
    require_real("trunc", x)
    return x if x.aval.kind in "biu" else lax.select(x < 0, lax.ceil(x), lax.floor(x))


def modf(x: ArrayLike, /, out: None = None) -> tuple[Array, Array]:
    """The fractional part and the whole part, both with the sign of `x`."""
    reject_out("modf", out)
    x = to_inexact_array("modf", x)
    whole = trunc(x)
    return lax.select(jnp.isinf(x), lax.sign(x) * 0, x - whole), whole


def _by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    return lax.complex(function(lax.real(x)), function(lax.imag(x))) if x.aval.kind == "c" else function(x)


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def rint(x: ArrayLike, /) -> Array:
    """The nearest whole number, with ties to even, as a float."""
    x = as_array("rint", x)
    return convert(x, dtypes.default_float()) if x.aval.kind in "biu" else _by_parts(_nearest, x)


def _round_float(x: Array, decimals: int) -> Array:
    wide = convert(x, accumulator(x.dtype), x.weak_type)
    factor = 10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf
    if decimals < 0:
        return convert(_nearest(wide / factor) * min(factor, float(dtypes.finfo(wide.dtype).max)), x.dtype, x.weak_type)
    scaled = wide * factor
    # A number too large to scale has no digits that far down.
    rounded = lax.select(lax.is_finite(scaled), _nearest(scaled) / factor, lax.stop_gradient(wide))
    return convert(rounded, x.dtype, x.weak_type)


def _round_integer(x: Array, unit: int) -> Array:
    if unit > dtypes.iinfo(x.dtype).max:
        return x * 0
    below, rest = x // unit, x % unit
    up = (rest > unit // 2) | ((rest == unit // 2) & (below & 1 == 1))
    return (below + convert(up, x.dtype, x.weak_type)) * unit


def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """Round to a number of decimal places, with ties to even. A negative number rounds to tens, hundreds and so on."""
    reject_out("round", out)
    a = as_array("round", a)
    decimals = concrete_or_error(operator.index, decimals, "The 'decimals' argument of round must be known.")
    if a.aval.kind in "iu":
        return a if decimals >= 0 else _round_integer(a, 10 ** min(-decimals, 20))
    if a.aval.kind not in "fc":
        raise ValueError(with_user_line(f"round needs numbers, but got dtype {a.dtype}."))
    return _by_parts(_nearest if decimals == 0 else lambda x: _round_float(x, decimals), a)


around = round
