"""Elementwise arithmetic."""

import builtins
import operator
from collections.abc import Callable

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, scalar_like
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, eval_trace, state
from cotan._core.typing import ArrayLike
from cotan.lax._shapes import common_shape
from cotan.lax._traced_once import traced_once
from cotan.numpy._promotion import (
    as_array,
    as_arrays,
    broadcast_together,
    check_arraylike,
    convert,
    promote_args,
    promote_args_inexact,
    promote_args_numeric,
    promote_dtypes_numeric,
    promote_pair,
    promote_shapes,
    to_inexact_array,
)

__all__ = [
    "abs", "absolute", "clip", "conj", "conjugate", "divide", "divmod", "fabs", "float_power", "floor_divide", "fmax",
    "fmin", "fmod", "gcd", "heaviside", "imag", "lcm", "mod", "positive", "pow", "power", "real", "reciprocal",
    "remainder", "sign", "square", "true_divide",
]  # fmt: skip


def require_real(name: str, x: Array, error: type[Exception] = TypeError) -> None:
    if x.aval.kind == "c":
        raise error(with_user_line(f"{name} does not support complex-valued inputs. Pass real parts or magnitudes."))


def add(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x + y`; for booleans, their logical or."""
    x, y = promote_pair("add", x, y)
    return lax.bitwise_or(x, y) if x.aval.kind == "b" else lax.add(x, y)


def subtract(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x - y`."""
    x, y = promote_pair("subtract", x, y)
    return lax.sub(x, y)


def multiply(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x * y`; for booleans, their logical and. A boolean array of the result's shape masks even NaN and infinity."""
    if isinstance(y, Array) and y.aval.kind == "b" and _fits_mask(x, y):
        return _masked(x, y)
    if isinstance(x, Array) and x.aval.kind == "b" and _fits_mask(y, x):
        return _masked(y, x)
    x, y = promote_pair("multiply", x, y)
    return lax.bitwise_and(x, y) if x.aval.kind == "b" else lax.mul(x, y)


def _fits_mask(x: ArrayLike, mask: Array) -> bool:
    return (
        isinstance(x, (Array, float, complex, np.ndarray, np.generic))
        and dtypes.kind(dtypes.dtype_and_weak(x)[0]) in "fc"
        and np.shape(x) in ((), mask.shape)
    )


def _masked(x: ArrayLike, mask: Array) -> Array:
    """JAX's compiler turns such a product into a selection, and libraries count on `inf * mask` being 0."""
    dtypes.result_type(x, mask)  # for its error, when promotion is strict
    return lax.select_n_p.bind(mask, scalar_like(x, 0), as_array("multiply", x))


def negative(x: ArrayLike, /) -> Array:
    """`-x`."""
    return lax.neg(as_array("negative", x))


def positive(x: ArrayLike, /) -> Array:
    """`+x`, which is `x` as an array."""
    return as_array("positive", x)


def true_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 / x2`. Integers become floats."""
    if isinstance(x1, Array) and x1.aval.kind in "fc":
        return lax.div(*promote_pair("true_divide", x1, x2))
    return lax.div(*promote_args_inexact("true_divide", x1, x2))


def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x`. Integers become floats."""
    return lax.integer_pow(to_inexact_array("reciprocal", x), -1)


def square(x: ArrayLike, /) -> Array:
    """`x * x`."""
    x = as_array("square", x)
    return lax.square(convert(x, dtypes.int32) if x.aval.kind == "b" else x)


def absolute(x: ArrayLike, /) -> Array:
    """The magnitude of each element."""
    x = as_array("absolute", x)
    return x if x.aval.kind in "bu" else lax.abs(x)


def fabs(x: ArrayLike, /) -> Array:
    """The magnitude of each real element, as a float."""
    x = to_inexact_array("fabs", x)
    require_real("fabs", x)
    return lax.abs(x)


def sign(x: ArrayLike, /) -> Array:
    """-1, 0 or 1; for a complex number, the point of the unit circle in its direction."""
    return lax.sign(as_array("sign", x))


def real(val: ArrayLike, /) -> Array:
    """The real part of each element."""
    val = as_array("real", val)
    return lax.real(val) if val.aval.kind == "c" else val


def imag(val: ArrayLike, /) -> Array:
    """The imaginary part of each element."""
    val = as_array("imag", val)
    return lax.imag(val) if val.aval.kind == "c" else lax.full_like(val, 0)


def conjugate(x: ArrayLike, /) -> Array:
    """The complex conjugate of each element."""
    x = as_array("conjugate", x)
    return lax.conj(x) if x.aval.kind == "c" else x


def maximum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The larger of each pair, or NaN if either is NaN."""
    return lax.max(*promote_pair("maximum", x, y))


def minimum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """The smaller of each pair, or NaN if either is NaN."""
    return lax.min(*promote_pair("minimum", x, y))


def fmax(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The larger of each pair, ignoring a NaN."""
    x1, x2 = promote_args("fmax", x1, x2)
    return jnp.where((x1 > x2) | jnp.isnan(x2), x1, x2)


def fmin(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The smaller of each pair, ignoring a NaN."""
    x1, x2 = promote_args("fmin", x1, x2)
    return jnp.where((x1 < x2) | jnp.isnan(x2), x1, x2)


def clip(arr: ArrayLike = None, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """Limit the elements to lie between `min` and `max`. Either may be None; if they cross, `max` wins."""
    if arr is None:
        raise ValueError(with_user_line("No input was provided to the clip function."))
    arr = as_array("clip", arr)
    if any(jnp.iscomplexobj(x) for x in (arr, min, max)):
        raise ValueError(with_user_line("clip received a complex value, and those have no order. Clip the parts."))
    if arr.aval.kind in "iu":
        # A bound that the dtype cannot hold would wrap round to one that it can.
        limits = dtypes.iinfo(arr.dtype)
        min = builtins.max(min, int(limits.min)) if type(min) is int else min
        max = builtins.min(max, int(limits.max)) if type(max) is int else max
    if min is not None:
        arr = maximum(min, arr)
    return arr if max is None else minimum(max, arr)


def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x1, x2 = promote_args_inexact("heaviside", x1, x2)
    require_real("heaviside", x1)
    return jnp.where(x1 < 0, 0, jnp.where(x1 > 0, 1, jnp.where(jnp.isnan(x1), x1, x2)))


def _crosses_zero(rest: Array, divisor: Array) -> Array:
    """Where truncating division and flooring division differ."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _nonzero_divisor(y: Array) -> Array:
    return jnp.where(y == 0, 1, y) if y.aval.kind in "iu" else y


@traced_once
def _floor_divide(x: Array, y: Array) -> Array:
    if x.aval.kind == "u":
        return lax.div(x, y)
    rest = lax.rem(x, y)
    if x.aval.kind == "i":
        quotient = lax.div(x, y)
        return jnp.where((lax.sign(x) != lax.sign(y)) & (rest != 0), quotient - 1, quotient)
    # Dividing x - rest, a whole multiple of y, keeps the quotient in step with the remainder.
    quotient = (x - rest) / y
    quotient = lax.round(jnp.where(_crosses_zero(rest, y), quotient - 1, quotient))
    plain = lax.stop_gradient(x / y)
    return jnp.where(y == 0, plain, jnp.where(quotient == 0, plain * 0, quotient))


@traced_once
def _remainder(x: Array, y: Array) -> Array:
    y = _nonzero_divisor(y)
    rest = lax.rem(x, y)
    return rest if x.aval.kind == "u" else jnp.where(_crosses_zero(rest, y), rest + y, rest)


def _by_positive_int(x: ArrayLike, y: ArrayLike) -> bool:
    """Whether this is index arithmetic: signed integers over a positive Python integer, where only `x` has a sign."""
    return type(y) is int and isinstance(x, Array) and x.aval.kind == "i" and 0 < y <= dtypes.iinfo(x.dtype).max


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 // x2`: the quotient, rounded down."""
    if _by_positive_int(x1, x2):
        if x2.bit_count() == 1:
            return x1 >> (x2.bit_length() - 1)
        # Flipping the bits of a negative number, before and after, turns truncation into flooring.
        flip = x1 >> (dtypes.itemsize_bits(x1.dtype) - 1)
        return lax.div(x1 ^ flip, scalar_like(x1, x2)) ^ flip
    x1, x2 = promote_args_numeric("floor_divide", x1, x2)
    require_real("floor_divide", x1)
    return _floor_divide(x1, x2)


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 % x2`, which has the sign of `x2`."""
    if _by_positive_int(x1, x2):
        if x2.bit_count() == 1:
            return x1 & (x2 - 1)
        rest = lax.rem(x1, scalar_like(x1, x2))
        return lax.select(rest < 0, rest + x2, rest)
    return _remainder(*promote_args_numeric("remainder", x1, x2))


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`(x1 // x2, x1 % x2)`."""
    return floor_divide(x1, x2), remainder(x1, x2)


def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The remainder that has the sign of `x1`."""
    x1, x2 = promote_args_numeric("fmod", x1, x2)
    return lax.rem(x1, _nonzero_divisor(x2))


def _until_zero(step: Callable[..., tuple[Array, ...]], *values: Array) -> Array:
    """Repeat `step` until the last of the values is zero everywhere, and give the first."""
    if state.trace is not eval_trace:
        return lax.while_loop(lambda values: jnp.any(values[-1]), lambda values: step(*values), values)[0]
    while jnp.any(values[-1]):  # An eager `while_loop` would compile for each new shape.
        values = step(*values)
    return values[0]


@traced_once
def _integer_power(base: Array, exponent: Array) -> Array:
    def step(result: Array, factor: Array, bits: Array) -> tuple[Array, ...]:
        return jnp.where(bits & 1 == 1, result * factor, result), factor * factor, bits >> 1

    if base.aval.kind == "i":
        # A negative power is a fraction, which truncates to zero, unless the base is 1 or -1.
        base = jnp.where((exponent < 0) & (absolute(base) != 1), 0, base)
        exponent = jnp.where(exponent < 0, 2 + (exponent & 1), exponent)
    ones = lax.full_like(base, 1, shape=common_shape(base.shape, exponent.shape))
    return _until_zero(step, ones, base, exponent)


def _static_exponent(x: ArrayLike) -> int | None:
    if isinstance(x, Tracer) or isinstance(x, float) or (type(x) is ArrayImpl and x.aval.kind not in "iu"):
        return None
    try:
        return operator.index(x)
    except TypeError:
        return None


def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. An exponent that is a known integer is applied by multiplication, and keeps the dtype of `x1`."""
    if type(x2) in (int, float) and isinstance(x1, Array) and x1.aval.kind in "fc":
        return lax.integer_pow(x1, x2) if type(x2) is int else lax.pow(*promote_pair("power", x1, x2))
    check_arraylike("power", x1, x2)
    if (exponent := _static_exponent(x2)) is not None:
        return lax.integer_pow(promote_dtypes_numeric(x1, name="power")[0], exponent)
    if type(x2) is not float:
        base, exponents = as_arrays("power", x1, x2)
        if base.aval.kind in "fc" and exponents.aval.kind in "iu":
            # An integer exponent stays one, so that the derivatives of x ** 0 are zero at x = 0.
            base = convert(base, base.dtype, base.weak_type and exponents.weak_type)
            return lax.pow(*promote_shapes("power", base, exponents))
    x1, x2 = promote_args_numeric("power", x1, x2)
    return _integer_power(x1, x2) if x1.aval.kind in "iu" else lax.pow(x1, x2)


def float_power(x: ArrayLike, y: ArrayLike, /) -> Array:
    """`x ** y`, computed in floating point."""
    return lax.pow(*promote_args_inexact("float_power", x, y))


def _magnitudes(name: str, x1: ArrayLike, x2: ArrayLike) -> list[Array]:
    x1, x2 = promote_args(name, x1, x2)
    if x1.aval.kind not in "iu":
        raise ValueError(with_user_line(f"Arguments to {name} must be integers, got {x1.dtype}."))
    return broadcast_together(name, absolute(x1), absolute(x2))


@traced_once
def _euclid(x: Array, y: Array) -> Array:
    def step(a: Array, b: Array) -> tuple[Array, ...]:
        return jnp.where(b == 0, a, b), lax.rem(a, _nonzero_divisor(b))

    # The most negative integer is its own magnitude, so signs can outlive the first step.
    return absolute(_until_zero(step, x, y))


def gcd(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The greatest common divisor of each pair of integers."""
    return _euclid(*_magnitudes("gcd", x1, x2))


def lcm(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The least common multiple of each pair of integers."""
    x1, x2 = _magnitudes("lcm", x1, x2)
    return x1 * lax.div(x2, _nonzero_divisor(_euclid(x1, x2)))


abs = absolute
conj = conjugate
divide = true_divide
mod = remainder
pow = power
