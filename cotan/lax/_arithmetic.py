"""Arithmetic, rounding, and the identities that only transformations notice."""

import builtins
import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, is_array_like, to_array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.source import with_user_line
from cotan._core.trace import eval_trace, state
from cotan._core.tree import tree_flatten
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.interpreters import ad
from cotan.lax import _formula as F
from cotan.lax._algorithms import complex_math
from cotan.lax._convert import convert, requested_dtype
from cotan.lax._elementwise import ANY, FLOAT, INEXACT, NUMBER, ORDERED, REAL, Elementwise, Linear
from cotan.lax._formula import Term, where
from cotan.lax._shapes import broadcast_to

__all__ = [
    "AccuracyMode",
    "RoundingMethod",
    "Tolerance",
    "abs",
    "abs_p",
    "add",
    "add_p",
    "ceil",
    "ceil_p",
    "clamp",
    "clamp_p",
    "copy_p",
    "div",
    "div_p",
    "floor",
    "floor_p",
    "integer_pow",
    "integer_pow_p",
    "max",
    "max_p",
    "min",
    "min_p",
    "mul",
    "mul_p",
    "neg",
    "neg_p",
    "reciprocal",
    "rem",
    "rem_p",
    "round",
    "round_p",
    "sign",
    "sign_p",
    "sqrt",
    "sqrt_p",
    "square",
    "square_p",
    "stop_gradient",
    "stop_gradient_p",
    "sub",
    "sub_p",
]

T = TypeVar("T")


class RoundingMethod(enum.IntEnum):
    """Where `round` sends a value that is halfway between two integers."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


class AccuracyMode(enum.Enum):
    """A request for accuracy. Each function has one implementation, which serves both."""

    HIGHEST = 1
    DEFAULT = 2


class Tolerance:
    """A request for accuracy as error bounds. It does not change the implementation."""

    def __init__(self, atol: float = 0.0, rtol: float = 0.0, ulps: int = 0) -> None:
        if atol < 0 or rtol < 0 or ulps < 0:
            raise ValueError("Tolerances must be non-negative.")
        if not (atol or rtol or ulps):
            raise ValueError("At least one of atol, rtol, or ulps must be set.")
        self.atol, self.rtol, self.ulps = atol, rtol, ulps


Accuracy = Tolerance | AccuracyMode | None


def _same(x: Any, *unused: Any) -> Any:
    return x


def _negated(x: Any, *unused: Any) -> Any:
    return neg_p.bind(x)


class Sum(Linear):
    """Addition or subtraction, whose tangent is the same operation on the tangents."""

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], accuracy: Any = None, **params: Any) -> Any:
        if type(tangents[0]) is ad.Zero or type(tangents[1]) is ad.Zero:
            return super().jvp(primals, tangents)
        return self.bind(*primals), self.bind(*tangents)


def _add_any(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x if x.dtype == dtypes.float0 else np.add(x, y)


def _times(x: Any, y: Any) -> Any:
    return None if type(y) is ad.UndefinedPrimal else mul_p.bind(x, y)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "fc":
        return np.divide(x, y)
    # Taking the remainder off first makes NumPy's floor division round toward zero.
    return np.where(y == 0, ~np.zeros((), x.dtype), (x - np.fmod(x, y)) // y)


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c` without rounding the product, which expansions rely on."""
    if a.dtype != dtypes.float64:
        return a.astype(np.float64) * b + c
    (a_part, a_exponent), (b_part, b_exponent) = np.frexp(a), np.frexp(b)
    a_high, b_high = np.rint(a_part * 2**26) / 2**26, np.rint(b_part * 2**26) / 2**26
    a_low, b_low = a_part - a_high, b_part - b_high
    lost = (a_high * b_high - a_part * b_part + a_high * b_low + a_low * b_high) + a_low * b_low
    product = a * b
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c) + np.ldexp(lost, a_exponent + b_exponent)
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


add_p = Sum("add", [NUMBER, NUMBER], np.add, _same, _same, transposes=[_same, _same])
add_any_p = Sum("add_any", [ANY, ANY], _add_any, _same, _same, transposes=[_same, _same])
sub_p = Sum("sub", [NUMBER, NUMBER], np.subtract, _same, _negated, transposes=[_same, _negated])
neg_p: Linear = Linear("neg", [NUMBER], np.negative, _negated, transposes=[_negated])
mul_p: Linear = Linear(
    "mul",
    [NUMBER, NUMBER],
    lambda x, y, out_dtype=None: np.multiply(x, y),
    lambda t, out, x, y: mul_p.bind(t, y),
    lambda t, out, x, y: mul_p.bind(x, t),
    transposes=[_times, _times],
    complex_formula=complex_math.multiply,
)
div_p: Linear = Linear(
    "div",
    [NUMBER, NUMBER],
    _divide,
    lambda t, out, x, y: div_p.bind(t, y),
    lambda t, out, x, y: mul_p.bind(t, neg_p.bind(div_p.bind(out, y))),
    transposes=[lambda ct, y: None if type(y) is ad.UndefinedPrimal else div_p.bind(ct, y), None],
    complex_formula=complex_math.divide,
)
rem_p = Elementwise(
    "rem", [REAL, REAL], _remainder, lambda t, out, x, y: t, lambda t, out, x, y: t * -F.rint((x - out) / y)
)
fma_p = Elementwise(
    "fma", [FLOAT] * 3, _fused, lambda t, out, a, b, c: t * b, lambda t, out, a, b, c: a * t, lambda t, *_: t
)


def _abs_derivative(t: Term, out: Term, x: Term) -> Term:
    if x.kind != "c":
        return where(x >= 0, t, -t)
    size = where(out == 0, 1, out)
    return t.real * (x.real / size) + t.imag * (x.imag / size)


def _sign(x: Term) -> Term:
    if x.kind == "u":
        return F.minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, x))


def _sign_reference(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, x, np.sign(x))


def _sign_derivative(t: Term, out: Term, x: Term) -> Term | None:
    if x.kind != "c":
        return None
    # Only the part of the tangent that is across the ray through `x` turns the direction.
    turn = (t * F.conj(out)).imag / where(x == 0, 1, builtins.abs(x))
    return out * F.make_complex(0, turn)


abs_p = Elementwise(
    "abs", ["ifc"], np.abs, _abs_derivative, complex_formula=complex_math.magnitude, result=dtypes.to_real
)
sign_p = Elementwise(
    "sign", [NUMBER], _sign_reference, _sign_derivative, formula=_sign, complex_formula=complex_math.sign
)


def _extremum(name: str, pick: np.ufunc, merge_signs: np.ufunc, complex_formula: Callable[..., Term]) -> Elementwise:
    def compute(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = pick(x, y)
        if x.dtype.kind == "f" and np.count_nonzero(ties := x == y):
            bits = f"u{x.itemsize}"  # NumPy does not put -0 below 0
            return np.where(ties, merge_signs(x.view(bits), y.view(bits)).view(x.dtype), result)
        return result

    def share(t: Term, out: Term, own: Term, other: Term) -> Term:
        return t * where(own == out, where(other == out, t.like(0.5), 1), 0)

    kinds = [ORDERED + "c"] * 2
    return Elementwise(
        name, kinds, compute, share, lambda t, out, x, y: share(t, out, y, x), complex_formula=complex_formula
    )


max_p = _extremum("max", np.maximum, np.bitwise_and, complex_math.maximum)
min_p = _extremum("min", np.minimum, np.bitwise_or, complex_math.minimum)
clamp_p = Elementwise(
    "clamp",
    [ORDERED + "c"] * 3,
    lambda low, x, high: min_p.compute(np.asarray(max_p.compute(low, x)), high),
    lambda t, out, low, x, high: where((low > x) & (low < high), t, 0),
    lambda t, out, low, x, high: where((low < x) & (x < high), t, 0),
    lambda t, out, low, x, high: where((high < x) | (high < low), t, 0),
    formula=lambda low, x, high: F.minimum(F.maximum(low, x), high),
)


def _round(x: np.ndarray, *, rounding_method: int) -> np.ndarray:
    if rounding_method == RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


floor_p = Elementwise("floor", [FLOAT], np.floor)
ceil_p = Elementwise("ceil", [FLOAT], np.ceil)
round_p = Elementwise("round", [FLOAT], _round)
sqrt_p = Elementwise("sqrt", [INEXACT], np.sqrt, lambda t, out, x: t * (0.5 / out), complex_formula=complex_math.sqrt)
square_p = Elementwise("square", [NUMBER], np.square, lambda t, out, x: t * (2 * x), formula=lambda x: x * x)


def _by_squaring(x: Any, one: Any, y: int) -> Any:
    """`x ** y` for terms and NumPy arrays alike, so that both round in the same way."""
    result, remaining = None, builtins.abs(y)
    while remaining:
        if remaining & 1:
            result = x if result is None else result * x
        remaining >>= 1
        if remaining:
            x = x * x
    return one / result if y < 0 else result


def _integer_pow_reference(x: np.ndarray, *, y: int) -> np.ndarray:
    return _by_squaring(x, x.dtype.type(1), y) if y else np.ones_like(x)


def _integer_pow(x: Term, *, y: int) -> Term:
    return _by_squaring(x, 1, y) if y else Term(broadcast_to(x.like(1).value, typeof(x.value).shape))


def _integer_pow_derivative(t: Term, out: Term, x: Term, *, y: int) -> Term | None:
    if y in (0, 1):
        return t if y else None
    return t * (y * (x if y == 2 else F.apply("integer_pow", x, y=y - 1)))


class IntegerPow(Elementwise):
    def abstract(self, x: ShapedArray, *, y: int) -> ShapedArray:  # type: ignore[override]
        if y < 0 and x.kind in "iu":
            raise TypeError(f"Integers cannot be raised to negative powers, got integer_pow({x}, {y}). Use floats.")
        return super().abstract(x)


integer_pow_p = IntegerPow(
    "integer_pow", [NUMBER], _integer_pow_reference, _integer_pow_derivative, formula=_integer_pow
)
stop_gradient_p = Elementwise("stop_gradient", [ANY], _same, formula=_same, widens=False)
copy_p: Linear = Linear(
    "copy", [ANY], np.copy, lambda t, *_: copy_p.bind(t), transposes=[_same], formula=_same, widens=False
)


def _stopped(x: Any) -> Any:
    if isinstance(x, Array):
        return stop_gradient_p.bind(x)
    return to_array(x) if is_array_like(x) else x


def stop_gradient(x: T) -> T:
    """The same pytree, as a constant to every differentiation."""
    if state.trace is eval_trace:
        return x
    leaves, tree = tree_flatten(x)
    return tree.unflatten(list(map(_stopped, leaves)))


def mul(x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike = None) -> Array:
    """`x * y`. With `out_dtype`, both are converted to it first."""
    if out_dtype is not None:
        dtype = requested_dtype(out_dtype, "mul")
        x, y = convert(x, dtype), convert(y, dtype)
    return mul_p.bind(x, y)


def integer_pow(x: ArrayLike, y: int) -> Array:
    """`x ** y` for a fixed integer `y`, by repeated multiplication."""
    return integer_pow_p.bind(x, y=operator.index(y))


def reciprocal(x: ArrayLike) -> Array:
    """`1 / x`."""
    return integer_pow_p.bind(x, y=-1)


def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """The nearest integer, as a float."""
    return round_p.bind(x, rounding_method=RoundingMethod(rounding_method))


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """`x` limited to the range from `min` to `max`, each of which is a scalar or has the shape of `x`."""
    shape = typeof(x).shape
    for name, bound in (("min", typeof(min).shape), ("max", typeof(max).shape)):
        if bound not in ((), shape):
            message = f"clamp requires {name} to be a scalar or have the operand's shape {shape}, got shape {bound}."
            raise TypeError(with_user_line(message))
    return clamp_p.bind(min, x, max)


def add(x: ArrayLike, y: ArrayLike) -> Array:
    """`x + y`."""
    return add_p.bind(x, y)


def sub(x: ArrayLike, y: ArrayLike) -> Array:
    """`x - y`."""
    return sub_p.bind(x, y)


def div(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`. Integers round toward zero, and an integer divided by zero has every bit set."""
    return div_p.bind(x, y)


def rem(x: ArrayLike, y: ArrayLike) -> Array:
    """The remainder of `x / y`, with the sign of `x`. An integer divided by zero leaves itself."""
    return rem_p.bind(x, y)


def neg(x: ArrayLike) -> Array:
    """`-x`."""
    return neg_p.bind(x)


def abs(x: ArrayLike) -> Array:
    """The absolute value, which is real for a complex number."""
    return abs_p.bind(x)


def sign(x: ArrayLike) -> Array:
    """`x / abs(x)`, leaving zeros as they are."""
    return sign_p.bind(x)


def max(x: ArrayLike, y: ArrayLike) -> Array:
    """The larger of `x` and `y`, or NaN if either is. Complex numbers compare by real part first."""
    return max_p.bind(x, y)


def min(x: ArrayLike, y: ArrayLike) -> Array:
    """The smaller of `x` and `y`, or NaN if either is. Complex numbers compare by real part first."""
    return min_p.bind(x, y)


def floor(x: ArrayLike) -> Array:
    """The largest integer that is not above `x`, as a float."""
    return floor_p.bind(x)


def ceil(x: ArrayLike) -> Array:
    """The smallest integer that is not below `x`, as a float."""
    return ceil_p.bind(x)


def sqrt(x: ArrayLike, *, accuracy: Accuracy = None) -> Array:
    """The square root."""
    return sqrt_p.bind(x)


def square(x: ArrayLike) -> Array:
    """`x * x`."""
    return square_p.bind(x)
