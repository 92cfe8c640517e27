"""`Term`, which lets the rules of elementwise primitives be written as formulas.

A term's operators bind one primitive each, with no promotion and no narrowing of 64-bit types. A Python number takes
the dtype of the term beside it. Primitives are found by name, because every family's rules use every other family.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import scalar, typeof
from cotan._core.avals import ShapedArray
from cotan._core.primitive import Primitive
from cotan._core.typing import DType

PRIMITIVES: dict[str, Primitive] = {}


def _operator(name: str, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    return (lambda x, y: apply(name, y, x)) if reflected else (lambda x, y: apply(name, x, y))


class Term:
    """An array inside a formula."""

    __slots__ = ("value", "dtype")
    __array_ufunc__ = None  # so that `numpy_scalar * term` comes to us

    def __init__(self, value: Any) -> None:
        self.value, self.dtype = value, typeof(value).dtype

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")
    __lshift__ = _operator("shift_left")

    def __rshift__(self, count: Any) -> "Term":
        return apply("shift_right_arithmetic" if self.kind == "i" else "shift_right_logical", self, count)

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def __invert__(self) -> "Term":
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a term; use `where`.")

    @property
    def kind(self) -> str:
        return dtypes.kind(self.dtype)

    @property
    def double(self) -> bool:
        """Whether the term has double precision."""
        return self.dtype in (dtypes.float64, dtypes.complex128)

    @property
    def info(self) -> Any:
        return dtypes.finfo(self.dtype)

    @property
    def real(self) -> "Term":
        return apply("real", self) if self.kind == "c" else self

    @property
    def imag(self) -> "Term":
        return apply("imag", self)

    def like(self, number: Any) -> "Term":
        """A number as a term of this one's dtype."""
        return Term(_operand(number, self.dtype))

    def astype(self, dtype: DType) -> "Term":
        if dtype == self.dtype:
            return self
        weak = typeof(self.value).weak_type and dtype != dtypes.bool_
        return apply("convert_element_type", self, new_dtype=dtype, weak_type=weak, sharding=None)

    def view(self, dtype: DType) -> "Term":
        """The same bits as another dtype of the same width."""
        return self if dtype == self.dtype else apply("bitcast_convert_type", self, new_dtype=dtype)

    @property
    def bits(self) -> "Term":
        """The same bits as a signed integer."""
        return self.view(np.dtype(f"int{dtypes.itemsize_bits(self.dtype)}"))


def _operand(x: Any, dtype: DType) -> Any:
    return x.value if type(x) is Term else scalar(x, ShapedArray((), dtype, dtype != dtypes.bool_))


def _dtype_among(args: Sequence[Any]) -> DType:
    for x in args:
        if type(x) is Term:
            return x.dtype
    raise TypeError("An operation in a formula needs a Term among its operands.")


def apply(name: str, *args: Any, **params: Any) -> Term:
    """Bind a primitive on terms and numbers."""
    dtype = _dtype_among(args)
    return Term(PRIMITIVES[name].bind(*[_operand(x, dtype) for x in args], **params))


def where(condition: Term, if_true: Any, if_false: Any) -> Term:
    dtype = _dtype_among((if_true, if_false))
    return Term(PRIMITIVES["select_n"].bind(condition.value, _operand(if_false, dtype), _operand(if_true, dtype)))


def _function(name: str) -> Callable[..., Term]:
    return lambda *args, **params: apply(name, *args, **params)


fma, maximum, minimum, make_complex, conj = map(_function, ("fma", "max", "min", "complex", "conj"))
sqrt, rsqrt, floor, sign, is_finite = map(_function, ("sqrt", "rsqrt", "floor", "sign", "is_finite"))
exp, expm1, log, log1p, power = map(_function, ("exp", "expm1", "log", "log1p", "pow"))
sin, cos, tan, atan, atan2 = map(_function, ("sin", "cos", "tan", "atan", "atan2"))
sinh, cosh, tanh, asinh = map(_function, ("sinh", "cosh", "tanh", "asinh"))
erf, erfc, lgamma, digamma = map(_function, ("erf", "erfc", "lgamma", "digamma"))


def rint(x: Term) -> Term:
    """The nearest integer, with ties to even."""
    return apply("round", x, rounding_method=1)


def at_most(x: Term, limit: float) -> Term:
    """`minimum` against a number. It keeps NaN too, yet is one instruction on x86."""
    return where(x > limit, limit, x)


def at_least(x: Term, limit: float) -> Term:
    return where(x < limit, limit, x)


def sign_mask(x: Term) -> int:
    return -(1 << (dtypes.itemsize_bits(x.dtype) - 1))


def flip_sign(x: Term, source: Term) -> Term:
    """`x`, negated where `source` has its sign bit set."""
    return (x.bits ^ (source.bits & sign_mask(source))).view(x.dtype)


def copysign(x: Term, source: Term) -> Term:
    return flip_sign(abs(x), source)


def polynomial(x: Term, coefficients: Sequence[Any]) -> Term:
    """Horner's rule, for coefficients that start with the constant term."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def rational(x: Term, coefficients: Sequence[Sequence[float]]) -> Term:
    return polynomial(x, coefficients[0]) / polynomial(x, coefficients[1])
