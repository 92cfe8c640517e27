"""Comparisons, selection, and operations on bits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, scalar, typeof
from cotan._core.avals import ShapedArray
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.interpreters import ad
from cotan.lax._builtin import aval_of
from cotan.lax._elementwise import (
    ANY,
    BITS,
    FLOAT,
    INTEGER,
    ORDERED,
    Elementwise,
    broadcast_to,
    to_bool,
    unbroadcast,
    widen,
)
from cotan.lax._formula import Term

__all__ = [
    "and_p",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "clz",
    "clz_p",
    "eq",
    "eq_p",
    "eq_to_p",
    "ge",
    "ge_p",
    "gt",
    "gt_p",
    "is_finite",
    "is_finite_p",
    "le",
    "le_p",
    "le_to_p",
    "lt",
    "lt_p",
    "lt_to_p",
    "ne",
    "ne_p",
    "not_p",
    "or_p",
    "population_count",
    "population_count_p",
    "select",
    "select_n",
    "select_n_p",
    "shift_left",
    "shift_left_p",
    "shift_right_arithmetic",
    "shift_right_arithmetic_p",
    "shift_right_logical",
    "shift_right_logical_p",
    "xor_p",
]

eq_p = Elementwise(
    "eq",
    [ANY, ANY],
    lambda x, y: x == y,
    complex_formula=lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    result=to_bool,
)
ne_p = Elementwise(
    "ne",
    [ANY, ANY],
    lambda x, y: x != y,
    complex_formula=lambda x, y: (x.real != y.real) | (x.imag != y.imag),
    result=to_bool,
)
lt_p = Elementwise("lt", [ORDERED, ORDERED], np.less, result=to_bool)
le_p = Elementwise("le", [ORDERED, ORDERED], np.less_equal, result=to_bool)
gt_p = Elementwise("gt", [ORDERED, ORDERED], np.greater, result=to_bool)
ge_p = Elementwise("ge", [ORDERED, ORDERED], np.greater_equal, result=to_bool)
is_finite_p = Elementwise("is_finite", [FLOAT], np.isfinite, formula=lambda x: abs(x) < math.inf, result=to_bool)


def _total_order(name: str, compare: Callable[[Any, Any], Any]) -> Elementwise:
    """A comparison in which -NaN < -inf < -0 < 0 < inf < NaN."""

    def rank(bits: Any) -> Any:
        top = 8 * bits.dtype.itemsize - 1
        return bits ^ ((bits >> top) & ((1 << top) - 1))

    def compute(*values: np.ndarray) -> Any:
        return compare(*[rank(x.view(f"i{x.itemsize}")) if x.dtype.kind == "f" else x for x in values])

    def formula(*terms: Term) -> Term:
        return compare(*[rank(x.bits) if x.kind == "f" else x for x in terms])

    return Elementwise(name, [ORDERED, ORDERED], compute, formula=formula, result=to_bool)


eq_to_p = _total_order("eq_to", lambda x, y: x == y)
le_to_p = _total_order("le_to", lambda x, y: x <= y)
lt_to_p = _total_order("lt_to", lambda x, y: x < y)


def _unsigned(x: np.ndarray) -> np.ndarray:
    """The bits of integers, as unsigned ones."""
    bits = x.view(f"u{x.itemsize}")
    return bits & ((1 << dtypes.itemsize_bits(x.dtype)) - 1) if dtypes.wider(x.dtype) else bits


# NumPy shifts every bit out when the count is too large, and so must a negative count.
def _shift_left(x: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.left_shift(_unsigned(x), _unsigned(count))


def _shift_right_logical(x: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.right_shift(_unsigned(x), _unsigned(count))


def _shift_right_arithmetic(x: np.ndarray, count: np.ndarray) -> np.ndarray:
    width, signed = dtypes.itemsize_bits(x.dtype), f"i{x.itemsize}"
    spare = 8 * x.itemsize - width
    return (x.view(signed) << spare) >> (np.minimum(_unsigned(count), width - 1).astype(signed) + spare)


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    width, smeared = dtypes.itemsize_bits(x.dtype), _unsigned(x)
    for step in range(width.bit_length() - 1):
        smeared = smeared | (smeared >> (1 << step))
    return width - np.bitwise_count(smeared)


and_p = Elementwise("and", [BITS, BITS], np.bitwise_and)
or_p = Elementwise("or", [BITS, BITS], np.bitwise_or)
xor_p = Elementwise("xor", [BITS, BITS], np.bitwise_xor)
not_p = Elementwise("not", [BITS], np.invert)
shift_left_p = Elementwise("shift_left", [INTEGER, INTEGER], _shift_left, widens=False)
shift_right_logical_p = Elementwise("shift_right_logical", [INTEGER, INTEGER], _shift_right_logical, widens=False)
shift_right_arithmetic_p = Elementwise(
    "shift_right_arithmetic", [INTEGER, INTEGER], _shift_right_arithmetic, widens=False
)
population_count_p = Elementwise("population_count", [INTEGER], lambda x: np.bitwise_count(_unsigned(x)), widens=False)
clz_p = Elementwise("clz", [INTEGER], _leading_zeros, widens=False)


def _choose(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if len(cases) == 2 and which.dtype == dtypes.bool_:
        return np.where(which, cases[1], cases[0])
    result = np.broadcast_arrays(cases[0], which)[0]
    for index, case in enumerate(cases[1:], 1):
        result = np.where(widen(which) >= index, case, result)
    return result


class SelectN(Elementwise):
    """`cases[which]`, with `which` clipped to their range. All operands broadcast, unlike those of `select_n`."""

    def abstract(self, which: ShapedArray, *cases: ShapedArray) -> ShapedArray:  # type: ignore[override]
        if not cases:
            raise ValueError("select_n needs at least one case.")
        if which.kind not in BITS:
            raise TypeError(f"select `which` must be boolean or integer type, got {which.dtype}.")
        if which.kind == "b" and len(cases) > 2:
            raise TypeError(f"select with a boolean `which` takes at most 2 cases, got {len(cases)}.")
        self.check_dtypes(cases)
        return self.result_aval((which, *cases), cases[0].dtype, all(case.weak_type for case in cases))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], accuracy: Any = None, **params: Any) -> Any:
        out = self.bind(*primals)
        if all(type(t) is ad.Zero for t in tangents[1:]):
            return out, ad.Zero.from_primal_value(out)
        zero = _zero_like(tangents[1])
        tangent = self.bind(primals[0], *[zero if type(t) is ad.Zero else t for t in tangents[1:]])
        return out, broadcast_to(tangent, typeof(out).shape)

    def transpose(self, cotangent: Any, which: Any, *cases: Any) -> list[Any]:
        results: list[Any] = [None] * (1 + len(cases))
        if type(cotangent) is not ad.Zero:
            zero = _zero_like(cotangent)
            for index, case in enumerate(cases):
                if type(case) is ad.UndefinedPrimal:
                    picked = self.bind(which, *[cotangent if other == index else zero for other in range(len(cases))])
                    results[1 + index] = unbroadcast(picked, case.aval.shape)
        return results


def _zero_like(x: Any) -> Array:
    return scalar(0, ShapedArray((), aval_of(x).dtype, True))


select_n_p = SelectN("select_n", [], _choose, widens=False)


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """At each position, the case that `which` numbers. `which` is a scalar or has the cases' shape."""
    shapes = [typeof(case).shape for case in cases]
    if shapes and shapes.count(shapes[0]) != len(shapes):
        raise TypeError(with_user_line(f"select cases must have the same shapes, got {shapes}. Try numpy.where."))
    if shapes and typeof(which).shape not in ((), shapes[0]):
        raise TypeError(
            with_user_line(
                "select `which` must be scalar or have the same shape as cases, "
                f"got `which` shape {typeof(which).shape} but case shape {shapes[0]}."
            )
        )
    return select_n_p.bind(which, *cases)


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """`on_true` where `pred` holds, and `on_false` elsewhere."""
    return select_n(pred, on_false, on_true)


def eq(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x == y`."""
    return eq_p.bind(x, y)


def ne(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x != y`."""
    return ne_p.bind(x, y)


def lt(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x < y`."""
    return lt_p.bind(x, y)


def le(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x <= y`."""
    return le_p.bind(x, y)


def gt(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x > y`."""
    return gt_p.bind(x, y)


def ge(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x >= y`."""
    return ge_p.bind(x, y)


def is_finite(x: ArrayLike) -> Array:
    """Whether `x` is neither infinite nor NaN."""
    return is_finite_p.bind(x)


def bitwise_and(x: ArrayLike, y: ArrayLike) -> Array:
    """The bits that are set in both `x` and `y`."""
    return and_p.bind(x, y)


def bitwise_or(x: ArrayLike, y: ArrayLike) -> Array:
    """The bits that are set in `x` or `y`."""
    return or_p.bind(x, y)


def bitwise_xor(x: ArrayLike, y: ArrayLike) -> Array:
    """The bits in which `x` and `y` differ."""
    return xor_p.bind(x, y)


def bitwise_not(x: ArrayLike) -> Array:
    """`x` with every bit flipped."""
    return not_p.bind(x)


def shift_left(x: ArrayLike, y: ArrayLike) -> Array:
    """Shift `x` left by `y` bits. A count that is negative or too large gives 0."""
    return shift_left_p.bind(x, y)


def shift_right_logical(x: ArrayLike, y: ArrayLike) -> Array:
    """Shift `x` right by `y` bits, filling with zeros."""
    return shift_right_logical_p.bind(x, y)


def shift_right_arithmetic(x: ArrayLike, y: ArrayLike) -> Array:
    """Shift `x` right by `y` bits, filling with copies of its top bit."""
    return shift_right_arithmetic_p.bind(x, y)


def population_count(x: ArrayLike) -> Array:
    """How many bits of `x` are set."""
    return population_count_p.bind(x)


def clz(x: ArrayLike) -> Array:
    """How many zero bits lie above the highest set bit of `x`."""
    return clz_p.bind(x)
