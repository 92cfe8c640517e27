"""Sizes that are not numbers: symbolic ones, and those that differ between the examples of a `vmap`."""

import collections
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from cotan._core import dtypes
from cotan._core.array import SCALAR_AVALS, Array, ArrayImpl
from cotan._core.avals import DynamicSize, SymbolicSize
from cotan._core.config import settings
from cotan._core.errors import InconclusiveDimensionOperation
from cotan._core.source import is_user_file, with_user_line


class bint(dtypes.ExtendedDType):
    """The dtype of integers from 0 to `bound`. Under `vmap`, such an integer can be the size of an axis."""

    storage = dtypes.int32
    # What a mapped function sees has a dtype that names its size, so that the size survives `jit` and other tracing.
    dynamic_size: Any = None

    def __init__(self, bound: int) -> None:
        self.bound = operator.index(bound)
        if not 0 <= self.bound < 2**31:
            raise ValueError(with_user_line(f"The bound of a bint must be in [0, 2**31), but got {bound}."))
        self.name = f"bint{{≤{self.bound}}}"

    def __eq__(self, other: object) -> bool:
        return type(other) is bint and self.bound == other.bound and self.dynamic_size == other.dynamic_size

    def __hash__(self) -> int:
        return hash((self.bound, self.dynamic_size))

    def format_array(self, x: ArrayImpl) -> str:
        return f"Array({x._numpy().tolist()}, dtype={self.name})"


def is_symbolic(*sizes: Any) -> bool:
    """Whether any of these is a symbolic size."""
    for size in sizes:  # quicker than `any`, and every slice asks
        if isinstance(size, SymbolicSize):
            return True
    return False


def as_size(size: Any) -> Any:
    """`operator.index`, but a symbolic size passes too."""
    return size if isinstance(size, SymbolicSize) else operator.index(size)


def definitely(compare: Callable[[Any, Any], Any], a: Any, b: Any) -> bool:
    """Whether a comparison of two sizes is known to hold, whatever the values of their variables."""
    try:
        return bool(compare(a, b))
    except InconclusiveDimensionOperation:
        return False


def at_most(a: Any, b: Any) -> bool:
    """Whether `a <= b` is known. A short cut for small sizes asks this."""
    return a <= b if type(a) is type(b) is int else definitely(operator.le, a, b)


def typical(size: Any) -> int:
    """A size, or a likely value of a symbolic one, for choosing among ways that all give the right result."""
    if not isinstance(size, SymbolicSize):
        return size
    from cotan._core.symbolic import evaluate

    return max(evaluate(size, collections.defaultdict(lambda: 128)), 2)


def fits_int32(size: Any) -> bool:
    """Whether int32 can count up to a size. A program is never run with a symbolic size that is too large for it."""
    return isinstance(size, SymbolicSize) or size < 2**31


def check_positions(name: str, size: Any, dtype: Any) -> None:
    """Refuse to give positions along an axis as int32 if they would wrap round."""
    if dtype == dtypes.int32 and not fits_int32(size - 1):
        raise OverflowError(
            with_user_line(f"{name}: positions among {size} elements do not fit in int32. Turn on jax_enable_x64.")
        )


def max_dim(d1: Any, d2: Any) -> Any:
    """The larger of two sizes, which may be symbolic."""
    if isinstance(d1, SymbolicSize):
        return d1.extreme("max", d2)
    return d2.extreme("max", d1) if isinstance(d2, SymbolicSize) else max(d1, d2)


def min_dim(d1: Any, d2: Any) -> Any:
    """The smaller of two sizes, which may be symbolic."""
    if isinstance(d1, SymbolicSize):
        return d1.extreme("min", d2)
    return d2.extreme("min", d1) if isinstance(d2, SymbolicSize) else min(d1, d2)


def canonical_size(size: Any) -> Any:
    """`dynamic_size`, for a shape. Compiled code relies on a symbolic one never being negative."""
    if isinstance(size, SymbolicSize) and not size >= 0:  # type: ignore[operator]
        raise TypeError(with_user_line(f"Shapes must have non-negative sizes, got {size}."))
    return dynamic_size(size)


def dynamic_size(x: Any) -> Any:
    """The size that `x` stands for inside a ragged `vmap`, or None."""
    return x if isinstance(x, DynamicSize) else getattr(getattr(x, "dtype", None), "dynamic_size", None)


class Length:
    """One unknown: the length that each example has along some axes."""

    def __init__(self, name: str, bound: int) -> None:
        self.name, self.bound = name, bound


def _user_asks() -> bool:
    """Whether the operator that is running was applied in the user's code."""
    return is_user_file(sys._getframe(2).f_code.co_filename)


class RaggedSize(Array, DynamicSize):
    """A constant times a product of lengths. In a shape it is a size, and in arithmetic an integer scalar."""

    __slots__ = ("lengths", "factor", "bound")

    def __init__(self, lengths: Iterable[Length], factor: int = 1) -> None:
        self.lengths, self.factor = tuple(lengths), factor
        self.bound = factor * math.prod(length.bound for length in self.lengths)
        self.aval = SCALAR_AVALS[settings.jax_enable_x64][int]

    def _key(self) -> tuple[Any, ...]:
        return frozenset(collections.Counter(self.lengths).items()), self.factor

    def _is(self, other: object) -> bool:
        return type(other) is RaggedSize and self._key() == other._key()

    def _may_equal(self, other: object) -> bool:
        """Whether a value other than this size equals it in some examples."""
        return isinstance(other, (Array, numbers.Number, np.ndarray)) and not self._is(other)

    # Shape rules ask whether two sizes are the same symbol. A user asks about the length, and gets a traced answer.
    def __eq__(self, other: object) -> Any:
        return Array.__eq__(self, other) if _user_asks() and self._may_equal(other) else self._is(other)

    def __ne__(self, other: object) -> Any:
        return Array.__ne__(self, other) if _user_asks() and self._may_equal(other) else not self._is(other)

    def __hash__(self) -> int:
        return hash(self._key())

    def __mul__(self, other: Any) -> Any:
        if type(other) is RaggedSize:
            return RaggedSize(self.lengths + other.lengths, self.factor * other.factor)
        if type(other) is int and other >= 0:
            return RaggedSize(self.lengths, self.factor * other) if other else 0
        return super().__mul__(other)

    __rmul__ = __mul__  # type: ignore[assignment]

    def _compare(self, compare: Callable[[Any, Any], bool], other: Any) -> Any:
        """The answer if it is the same for every example, or else a traced one."""
        if type(other) is int and compare(0, other) == compare(self.bound, other):
            return compare(0, other)
        return getattr(Array, f"__{compare.__name__}__")(self, other)

    def __lt__(self, other: Any) -> Any:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> Any:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> Any:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> Any:
        return self._compare(operator.ge, other)

    def __bool__(self) -> bool:
        if _user_asks():
            self._refuse()
        # Short cuts for empty arrays must not be taken, since other examples have elements.
        return self.bound > 0

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            with_user_line(
                f"The size {self} differs between the examples of a vmap, and this operation needs a fixed number. "
                "Along a ragged axis, use elementwise operations, reductions and contractions."
            )
        )

    __index__ = __int__ = __float__ = __array__ = _refuse

    def __repr__(self) -> str:
        factors = [f"{length.name}≤{length.bound}" for length in self.lengths]
        return "*".join(factors if self.factor == 1 else [str(self.factor), *factors])
