"""Functions that work on the parts of floats: signs, exponents, neighbours, and values that are not finite."""

import math

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.dtypes import accumulator
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType
from cotan.lax._traced_once import traced_once
from cotan.numpy._arithmetic import require_real
from cotan.numpy._promotion import as_array, as_arrays, convert, promote_args_inexact, to_inexact_array

__all__ = ["copysign", "frexp", "ldexp", "log10", "log2", "nan_to_num", "nextafter", "signbit", "spacing"]

# log10(2) in two parts, the first so short that any exponent times it is exact.
_LOG10_2_HEAD, _LOG10_2_TAIL = 1233 / 4096, 4.605038981195214e-06


def _integer_like(dtype: DType) -> DType:
    return np.dtype(f"int{8 * dtype.itemsize}")


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type_p.bind(x, new_dtype=_integer_like(x.dtype))


def _widened(x: Array) -> Array:
    return convert(x, accumulator(x.dtype))


def signbit(x: ArrayLike, /) -> Array:
    """Where the sign bit is set, which it is for -0.0."""
    x = as_array("signbit", x)
    require_real("signbit", x, ValueError)
    return convert((_bits(_widened(x)) if x.aval.kind == "f" else x) < 0, dtypes.bool_)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The magnitude of `x1` with the sign of `x2`."""
    x1, x2 = promote_args_inexact("copysign", x1, x2)
    require_real("copysign", x1)
    size = lax.abs(x1)
    return jnp.where(signbit(x2), -size, size)


def nextafter(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The float next to `x` in the direction of `y`."""
    return lax.nextafter(*promote_args_inexact("nextafter", x, y))


def spacing(x: ArrayLike, /) -> Array:
    """The step from `x` to the next float away from zero."""
    x = to_inexact_array("spacing", x)
    require_real("spacing", x, ValueError)
    return convert(lax.nextafter(x, copysign(math.inf, x)) - x, x.dtype)


def _power_of_two(n: Array, dtype: DType) -> Array:
    """Exact, for the exponents of normal numbers."""
    info = dtypes.finfo(dtype)
    bits = (convert(n, _integer_like(dtype)) + int(info.maxexp - 1)) << int(info.nmant)
    return lax.bitcast_convert_type_p.bind(bits, new_dtype=dtype)


def _scale(x: Array, exponent: Array) -> Array:
    """`x * 2 ** exponent`, rounded once, although that power may not be a float itself."""
    info = dtypes.finfo(x.dtype)
    highest, lowest = int(info.maxexp) - 1, int(info.minexp)

    # A step down stops a mantissa's width short, so that only the last one can round.
    for _ in range(2):
        step = jnp.where(exponent > highest, highest, jnp.where(exponent < lowest, lowest + int(info.nmant) + 1, 0))
        x, exponent = x * _power_of_two(step, x.dtype), exponent - step
    return x * _power_of_two(jnp.clip(exponent, lowest, highest), x.dtype)


@traced_once
def _ldexp(x: Array, exponent: Array) -> Array:
    # Going through a float saturates an exponent of any width.
    exponent = convert(jnp.clip(convert(exponent, dtypes.float32), -9999, 9999), dtypes.int32)
    return convert(_scale(_widened(x), exponent), x.dtype)


def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2 ** x2`, for an integer `x2`."""
    x1, x2 = as_arrays("ldexp", x1, x2)
    if x1.aval.kind == "c" or x2.aval.kind not in "biu":
        raise ValueError(with_user_line(f"ldexp takes a real number and an integer, got {x1.dtype} and {x2.dtype}."))
    return _ldexp(to_inexact_array("ldexp", x1), x2)


@traced_once
def _frexp(x: Array) -> tuple[Array, Array]:
    wide = _widened(x)
    info = dtypes.finfo(wide.dtype)
    digits, size = int(info.nmant), lax.abs(wide)
    subnormal = size < float(info.tiny)
    field = convert(_bits(jnp.where(subnormal, size * 2.0**digits, size)) >> digits, dtypes.int32)
    exponent = field + int(info.minexp) - jnp.where(subnormal, digits, 0)
    exponent = jnp.where(lax.is_finite(wide) & (wide != 0), exponent, 0)
    return convert(_scale(wide, -exponent), x.dtype), exponent


def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """`(m, e)` such that `x == m * 2 ** e`, where the magnitude of `m` is at least 0.5 and less than 1."""
    x = to_inexact_array("frexp", x)
    require_real("frexp", x)
    return _frexp(x)


@traced_once
def _logarithm(x: Array, *, base: int) -> Array:
    """Taking the exponent out first makes the result exact at whole powers of the base."""
    wide = _widened(x)
    if x.aval.kind == "c":
        return lax.log(wide) / math.log(base)
    info = dtypes.finfo(wide.dtype)
    root_half = np.array(math.sqrt(0.5), wide.dtype).view(_integer_like(wide.dtype)).item()
    exponent = jnp.clip((_bits(wide) - root_half) >> int(info.nmant), int(info.minexp), -int(info.minexp))
    rest = lax.log(wide * _power_of_two(-exponent, wide.dtype)) * (1 / math.log(base))
    whole = convert(convert(exponent, dtypes.int32), wide.dtype)
    total = whole + rest if base == 2 else whole * _LOG10_2_HEAD + (whole * _LOG10_2_TAIL + rest)
    return convert(total, x.dtype)


def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2."""
    return _logarithm(to_inexact_array("log2", x), base=2)


def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10."""
    return _logarithm(to_inexact_array("log10", x), base=10)


def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: ArrayLike = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Array:
    """Replace NaN, then +inf, then -inf; by default, with zero and with the extreme finite values."""
    x = as_array("nan_to_num", x)
    if x.aval.kind == "c":
        return lax.complex(*[nan_to_num(part, copy, nan, posinf, neginf) for part in (lax.real(x), lax.imag(x))])
    if x.aval.kind != "f":
        return x
    info = dtypes.finfo(x.dtype)
    result = jnp.where(jnp.isnan(x), jnp.asarray(nan, x.dtype), x)
    result = jnp.where(jnp.isposinf(result), jnp.asarray(info.max if posinf is None else posinf, x.dtype), result)
    return jnp.where(jnp.isneginf(result), jnp.asarray(info.min if neginf is None else neginf, x.dtype), result)
