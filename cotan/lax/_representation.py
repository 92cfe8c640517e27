"""Primitives that depend on how numbers are stored: neighbours, fewer digits, and the high half of a product."""

import math
import operator
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import ShapedArray
from cotan._core.trace import concrete_or_error, eval_trace, set_current_trace
from cotan._core.typing import ArrayLike
from cotan.lax import _formula as F
from cotan.lax._convert import convert
from cotan.lax._elementwise import FLOAT, INTEGER, Elementwise, Linear, Rule
from cotan.lax._formula import Term, where

__all__ = ["mulhi", "mulhi_p", "nextafter", "nextafter_p", "reduce_precision", "reduce_precision_p"]


def _nextafter(x: Term, target: Term) -> Term:
    word = np.dtype(f"uint{8 * x.dtype.itemsize}") if x.info.bits >= 8 else np.dtype("uint4")
    bits, sign = x.view(word), 1 << (x.info.bits - 1)
    if float(x.info.min) > 0:  # a type that has no sign
        stepped = where(target > x, bits + 1, bits - 1)
    else:
        stepped = where((target > x) == (x > 0), bits + 1, bits - 1)
        stepped = where(x == 0, where(target < 0, sign | 1, bits.like(1)), stepped)
        if "uz" in x.dtype.name:  # the pattern of -0 is its NaN
            stepped = where((stepped == sign) & (bits == sign | 1), 0, stepped)
    return where((x != x) | (target != target), x + target, where(x == target, target, stepped.view(x.dtype)))


def _not_differentiable(*unused: Term) -> None:
    raise NotImplementedError("nextafter has no derivative. Apply stop_gradient to its arguments.")


def _eagerly(formula: Rule) -> Rule:
    """A reference rule for something that NumPy lacks: the formula itself, run on NumPy a primitive at a time."""

    def compute(*values: np.ndarray, **params: Any) -> np.ndarray:
        with set_current_trace(eval_trace):
            return formula(*[Term(convert(x, x.dtype)) for x in values], **params).value._numpy()

    return compute


def _nextafter_reference(x: np.ndarray, target: np.ndarray) -> np.ndarray:
    return np.nextafter(x, target) if x.itemsize >= 4 else _eagerly(_nextafter)(x, target)


nextafter_p = Elementwise(
    "nextafter",
    [FLOAT, FLOAT],
    _nextafter_reference,
    _not_differentiable,
    _not_differentiable,
    formula=_nextafter,
    widens=False,
)


def _reduce_precision(x: Term, *, exponent_bits: int, mantissa_bits: int) -> Term:
    own = x.info
    wide = x if x.double else x.astype(dtypes.float32)
    result = abs(wide)
    if mantissa_bits < own.nmant:
        dropped = wide.info.nmant - mantissa_bits
        bits = result.bits + ((1 << (dropped - 1)) - 1) + ((result.bits >> dropped) & 1)
        result = (bits & -(1 << dropped)).view(wide.dtype)
    if exponent_bits < own.nexp:
        bias = (1 << (exponent_bits - 1)) - 1
        result = where(result >= 2.0 ** (bias + 1), math.inf, where(result < 2.0 ** (1 - bias), 0, result))
    return where(x != x, x, F.flip_sign(result, wide).astype(x.dtype))


class ReducePrecision(Linear):
    """Tangents and cotangents are rounded in the same way as values."""

    def share(self, position: int, tangent: Any, out: Any, primals: Any, params: dict[str, Any]) -> Any:
        return self.bind(tangent, **params)

    def transpose(self, cotangent: Any, *args: Any, **params: Any) -> list[Any]:
        return [self.bind(cotangent, **params) if isinstance(cotangent, Array) else None]

    def abstract(self, x: ShapedArray, *, exponent_bits: int, mantissa_bits: int) -> ShapedArray:  # type: ignore[override]
        if exponent_bits < 1 or mantissa_bits < 0:
            raise ValueError(
                "reduce_precision needs exponent_bits >= 1 and mantissa_bits >= 0, "
                f"got {exponent_bits} and {mantissa_bits}."
            )
        return super().abstract(x)


reduce_precision_p = ReducePrecision(
    "reduce_precision", [FLOAT], _eagerly(_reduce_precision), transposes=[], formula=_reduce_precision, widens=False
)


def _mulhi(x: Term, y: Term) -> Term:
    width = dtypes.itemsize_bits(x.dtype)
    if width < 64:
        wide = np.dtype(f"{x.kind}{max(width // 4, 1)}")
        return ((x.astype(wide) * y.astype(wide)) >> width).astype(x.dtype)

    # Long multiplication in 32-bit digits. The high ones carry the signs.
    def low(word: Term) -> Term:
        return word & 0xFFFFFFFF

    carry = F.apply("shift_right_logical", low(x) * low(y), 32)
    first = (x >> 32) * low(y) + carry
    second = low(x) * (y >> 32) + low(first)
    return (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)


mulhi_p = Elementwise("mulhi", [INTEGER, INTEGER], _eagerly(_mulhi), formula=_mulhi, widens=False)


def nextafter(x1: ArrayLike, x2: ArrayLike) -> Array:
    """The float next to `x1` in the direction of `x2`."""
    return nextafter_p.bind(x1, x2)


def reduce_precision(operand: ArrayLike, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round as if to a float format with fewer bits and no subnormal numbers, but keep the dtype."""
    context = "The numbers of bits in reduce_precision must be static."
    exponent_bits, mantissa_bits = (
        concrete_or_error(operator.index, n, context) for n in (exponent_bits, mantissa_bits)
    )
    return reduce_precision_p.bind(operand, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)


def mulhi(x: ArrayLike, y: ArrayLike) -> Array:
    """The high half of the full product of two integers."""
    return mulhi_p.bind(x, y)
