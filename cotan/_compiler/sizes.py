"""Sizes that are known only at run time. One can stand for an integer anywhere in a shape, a stride or an offset.

Arithmetic and `==` are exact. `<`, `min` and arithmetic with floats go by an estimate, and so are only for choosing
among ways that are all correct; `at_most`, `smaller` and `larger` are the exact forms. A size is estimated to be above
`_NEVER_SMALL`, so nothing with one is unrolled or kept in registers.
"""

import collections
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from cotan._core.sizes import SymbolicSize, max_dim, min_dim

MAX_VARIABLE = 2**31 - 1
MAX_VALUE = 1 << 48  # of any size, which leaves room in 64 bits for all the arithmetic on positions
_EXAMPLES = (128, 1, 10**6)  # values of the variables; estimates take the first
_NEVER_SMALL = 64
# A minimum or maximum that is at least 1 becomes a variable, so that what is built on it stays short.
DERIVED: dict[str, tuple[str, Any, Any]] = {}


class NeedsConstant(Exception):
    """Some part of a program cannot be compiled for every size at once."""


def _example(x: Any, number: int) -> int:
    """A size's value when each variable is one of the examples."""
    if type(x) is Size:
        return x.examples[number]
    if type(x) is int:
        return x
    return sum(times * math.prod(_atom_example(atom, number) for atom in atoms) for times, atoms in x.terms)


def _atom_example(atom: Any, number: int) -> int:
    if type(atom) is str and atom not in DERIVED:
        return _EXAMPLES[number]
    operation, *operands = DERIVED.get(atom) or atom
    a, b = (_example(operand, number) for operand in operands)
    if operation in ("max", "min"):
        return max(a, b) if operation == "max" else min(a, b)
    return a // (b or 1) if operation == "floordiv" else a % (b or 1)


def _exact(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, float):
            return function(other, self.estimate) if reflected else function(self.estimate, other)
        return _computed(function, other, self) if reflected else _computed(function, self, other)

    return method


def _estimated(function: Callable[[Any, Any], bool]) -> Callable[["Size", Any], bool]:
    def method(self: "Size", other: Any) -> bool:
        if type(other) is Size:
            return function(self.estimate, other.estimate)
        if other == 0 and not (at_most(0, self) or at_most(self, 0)):
            raise NeedsConstant(f"the sign of {self} is unknown")
        return function(math.copysign(max(abs(self.estimate), _NEVER_SMALL + 1), self.estimate), other)

    return method


class Size:
    """A symbolic dimension. Its `estimate` is never 0, and is negative only if the size cannot be positive."""

    __slots__ = ("dim", "examples", "_hash")

    def __init__(self, dim: Any) -> None:
        self.dim, self._hash = dim, hash(dim)
        self.examples = [_example(dim, number) for number in range(len(_EXAMPLES))]

    @property
    def estimate(self) -> int:
        typical = self.examples[0]
        return typical if typical > 0 else max(-typical, 1) * (-1 if at_most(self, 0) else 1)

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self.dim == other.dim

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return str(self.dim).replace(" ", "")

    def __index__(self) -> int:
        raise NeedsConstant(f"the size {self} is needed as a number")

    def __float__(self) -> float:
        return float(self.estimate)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self > 0 else -self

    def __truediv__(self, other: Any) -> float:
        return self.estimate / float(other)

    def __rtruediv__(self, other: Any) -> float:
        return other / self.estimate

    __add__ = __radd__ = _exact(operator.add)
    __mul__ = __rmul__ = _exact(operator.mul)
    __sub__, __rsub__ = _exact(operator.sub), _exact(operator.sub, True)
    __floordiv__, __rfloordiv__ = _exact(operator.floordiv), _exact(operator.floordiv, True)
    __mod__, __rmod__ = _exact(operator.mod), _exact(operator.mod, True)
    __lt__, __le__, __gt__, __ge__ = map(_estimated, (operator.lt, operator.le, operator.gt, operator.ge))


@functools.lru_cache(maxsize=1 << 14)
def _computed(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return of(function(*(x.dim if type(x) is Size else int(x) for x in (a, b))))


def of(x: Any) -> Any:
    """A dimension, or nested tuples of them, in the compiler's form."""
    if type(x) is tuple:
        return tuple([item if type(item) is int else of(item) for item in x])
    return Size(x) if isinstance(x, SymbolicSize) else x


def are_known(*sizes: Any) -> bool:
    return Size not in map(type, sizes)


def estimate(x: Any) -> int:
    return x.estimate if type(x) is Size else x


def at_most(a: Any, b: Any) -> bool:
    """Whether `a <= b` is certain."""
    gap = b - a
    return _is_not_negative(gap) if type(gap) is Size else gap >= 0


@functools.lru_cache(maxsize=1 << 12)
def _is_not_negative(x: Size) -> bool:
    # An example is much quicker than a search for a proof.
    if not x.dim.scope.constraints and min(x.examples) < 0:
        return False
    return x.dim.bounds()[0] >= 0


def smaller(a: Any, b: Any) -> Any:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme("min", a, b)


def larger(a: Any, b: Any) -> Any:
    return a if at_most(b, a) else b if at_most(a, b) else _extreme("max", a, b)


def _extreme(operation: str, a: Any, b: Any) -> Size:
    if not (any if operation == "max" else all)(at_most(1, x) for x in (a, b)):
        return _computed(max_dim if operation == "max" else min_dim, a, b)
    name = f"{operation}#{hashlib.sha256(f'{a} {b}'.encode()).hexdigest()[:12]}"
    DERIVED[name] = operation, a, b
    return Size((a if type(a) is Size else b).dim.scope.make({(name,): 1}))


def parts(total: Any, size: Any) -> Any:
    """How many parts of a size it takes to hold a total."""
    return total // size if total % size == 0 else (total + size - 1) // size


def scaled(amount: float, by: Any) -> Any:
    """An amount that was worked out from the estimate of `by`, made to grow with `by` itself."""
    if type(by) is not Size or amount < 1:
        return int(amount)
    return by * round(amount / by.estimate) if amount > 4 * by.estimate else 8 * by // round(8 * by.estimate / amount)


def quotient_below(a: Any, divisor: Any) -> Any:
    """A plain `q`, near `a // divisor`, for which `q * divisor <= a` is certain."""
    if are_known(a, divisor) or a % divisor == 0:
        return a // divisor
    whole = sum(term // divisor for term in _terms(a) if term % divisor == 0)
    rest = a - whole * divisor
    near = whole + _example(rest, 0) // estimate(divisor)
    fitting = next((q for q in (near, whole, whole - 1, 0) if at_most(q * divisor, a)), None)
    return a // divisor if fitting is None else fitting


def _terms(x: Any) -> Iterable[Any]:
    return [of(x.dim.scope.make({atoms: times})) for times, atoms in x.dim.terms] if type(x) is Size else [x]


def gcd(*sizes: Any) -> Any:
    """A large common divisor."""
    return math.gcd(*sizes) if are_known(*sizes) else functools.reduce(_common_divisor, sizes)


def _common_divisor(a: Any, b: Any) -> Any:
    if are_known(a, b):
        return math.gcd(a, b)
    for x, y in (a, b), (b, a):
        if x != 0 and y % x == 0:
            return abs(x)
    terms = [term for x in (a, b) for term in (x.dim.terms if type(x) is Size else [(x, ())])]
    shared = functools.reduce(operator.and_, (collections.Counter(atoms) for _, atoms in terms))
    whole = math.gcd(*(coefficient for coefficient, _ in terms))
    return abs(of(a.dim.scope.make({tuple(shared.elements()): whole}))) if shared else whole
