"""`SymbolicDim`, a size that is an expression in variables, and the scope that holds what is known of them."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cotan._core import hooks
from cotan._core.array import SCALAR_AVALS, Array, aval_handlers
from cotan._core.avals import SymbolicSize
from cotan._core.config import settings
from cotan._core.errors import InconclusiveDimensionOperation
from cotan._core.sizes import definitely, max_dim, min_dim
from cotan._core.source import with_user_line
from cotan._core.symbolic import polynomials
from cotan._core.symbolic.bounds import Interval, Prover
from cotan._core.symbolic.polynomials import Monomial, Polynomial, combine, multiply, polynomial_of

Dim = Any  # an int or a SymbolicDim

_LONGEST_TEXT = 10_000
_MOST_REWRITES = 256
_CACHED_BOUNDS = 4096


class Constraint(NamedTuple):
    """`left >= right` or `left == right`. An equality's left side is as it was written, before any rewriting."""

    left: Dim
    relation: str
    right: Dim
    text: str


def _is_remainder(atom: polynomials.Atom) -> bool:
    return type(atom) is tuple and atom[0] == "mod" and type(atom[2]) is int


class SymbolicScope:
    """A family of size variables, with constraints such as `"a >= b + 2"`, `"a <= 64"` or `"a * b == c"`.

    An equality is a rewrite rule: its left side, which must be one term, is replaced by its right side.
    """

    __module__ = "cotan.export"

    def __init__(self, constraints_str: Sequence[str] = ()) -> None:
        if isinstance(constraints_str, str):
            raise ValueError(f"The symbolic constraints should be a sequence of strings. Got {constraints_str!r}.")
        self.constraints: list[Constraint] = []
        self._rules: list[tuple[int, Monomial, Polynomial]] = []
        self._prover = Prover()
        self._bounds: dict[Any, Interval] = {}
        for text in constraints_str:
            self._add(text)

    def _add(self, text: str) -> None:
        from cotan._core.symbolic.parsing import parse_constraint

        left, relation, right = parse_constraint(text, self)
        difference = combine(polynomial_of(left), polynomial_of(right), -1)
        if not any(difference):
            if not (left == right if relation == "==" else left >= right):
                raise ValueError(f"Unsatisfiable explicit constraint: {text}")
            return
        if relation == "==":
            if type(left) is int or len(left.terms) != 1:
                raise ValueError(
                    f"Invalid equality constraint: {text}. The left-hand-side must be of the form `term * coefficient`."
                )
            self._prover.assume(combine({}, difference, -1))
            ((scale, monomial),) = left.terms
            if scale == len(monomial) == 1 and _is_remainder(monomial[0]):  # It settles the quotient too.
                _, dividend, divisor = monomial[0]
                self._rules.append((divisor, (("floordiv", dividend, divisor),), polynomial_of(dividend - right)))
            self._rules.append((scale, monomial, polynomial_of(right)))
        self._prover.assume(difference)
        self._bounds.clear()
        self.constraints.append(Constraint(left, relation, right, text))

    def _rewrite(self, polynomial: Polynomial) -> Polynomial:
        for _ in range(_MOST_REWRITES):
            for (monomial, coefficient), (scale, pattern, value) in itertools.product(polynomial.items(), self._rules):
                if coefficient % scale == 0 and (rest := polynomials.cancel(monomial, pattern)) is not None:
                    polynomial = combine(polynomial, {monomial: coefficient}, -1)
                    polynomial = combine(polynomial, multiply({rest: coefficient // scale}, value))
                    break
            else:
                return polynomial
        raise ValueError(f"The equality constraints rewrite each other without end: {self}")

    def _without_remainders(self, polynomial: Polynomial) -> Polynomial:
        """Write a remainder by its quotient where that is shorter, which shows that `b - b % 4` is a multiple of 4."""
        for atom in polynomials.atoms_of(polynomial):
            if _is_remainder(atom):
                rest, factor = polynomials.split(polynomial, atom)
                remainder = combine(polynomial_of(atom[1]), polynomial_of(atom[1] // atom[2]), -atom[2])
                polynomial = min(polynomial, combine(rest, multiply(factor, remainder)), key=len)
        return polynomial

    def make(self, polynomial: Polynomial) -> Dim:
        """The canonical size that equals a polynomial."""
        if len(polynomial) > 1:
            polynomial = self._without_remainders(polynomial)
        if self._rules:
            polynomial = self._rewrite(polynomial)
        if not any(polynomial):
            return polynomial.get((), 0)
        ordered = (
            sorted(polynomial, key=polynomials.monomial_order, reverse=True) if len(polynomial) > 1 else polynomial
        )
        return SymbolicDim(tuple((polynomial[monomial], monomial) for monomial in ordered), self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SymbolicScope":
        return self

    def __repr__(self) -> str:
        return f"SymbolicScope({[constraint.text for constraint in self.constraints]})"


default_scope = SymbolicScope()


def _arithmetic(name: str, on_sizes: Callable[[Dim, Dim, SymbolicScope], Dim] | None) -> tuple[Any, Any]:
    """An operator and its reflection. With anything but an integer, a size acts as an integer array."""
    on_arrays = getattr(operator, name)

    def apply(left: Any, right: Any, scope: SymbolicScope) -> Any:
        a, b = _as_dim(left, scope), _as_dim(right, scope)
        if on_sizes is not None and a is not None and b is not None:
            return on_sizes(a, b, scope)
        if not all(
            isinstance(x, (SymbolicDim, Array, np.ndarray, np.generic, int, float, complex)) for x in (left, right)
        ):
            return NotImplemented
        return on_arrays(*(x.__jax_array__() if type(x) is SymbolicDim else x for x in (left, right)))

    return lambda self, other: apply(self, other, self.scope), lambda self, other: apply(other, self, self.scope)


def _as_dim(x: Any, scope: SymbolicScope) -> Dim:
    if type(x) is SymbolicDim:
        if x.scope is not scope:
            raise ValueError(
                with_user_line(
                    f"Invalid mixing of symbolic scopes: '{x}' belongs to another scope than the size that it meets. "
                    "Make both in one call of symbolic_shape, or pass the same `scope` to each."
                )
            )
        return x
    is_integer = isinstance(x, (int, np.integer)) or (type(x) is np.ndarray and not x.ndim and x.dtype.kind in "iu")
    return int(x) if is_integer else None


def _add(a: Dim, b: Dim, scope: SymbolicScope) -> Dim:
    return scope.make(combine(polynomial_of(a), polynomial_of(b)))


def _subtract(a: Dim, b: Dim, scope: SymbolicScope) -> Dim:
    return scope.make(combine(polynomial_of(a), polynomial_of(b), -1))


def _multiply(a: Dim, b: Dim, scope: SymbolicScope) -> Dim:
    return b if a == 1 else a if b == 1 else scope.make(multiply(polynomial_of(a), polynomial_of(b)))


def _power(a: Dim, b: Dim, scope: SymbolicScope) -> Dim:
    if type(b) is not int:
        raise InconclusiveDimensionOperation(with_user_line(f"A size cannot be raised to the symbolic power '{b}'."))
    if b < 0:
        raise ValueError(with_user_line(f"The symbolic size '{a}' cannot be raised to the negative power {b}."))
    return math.prod(itertools.repeat(a, b))


def _atom(operation: str, a: Dim, b: Dim, scope: SymbolicScope) -> Dim:
    if len(str(a)) + len(str(b)) > _LONGEST_TEXT:
        raise ValueError(f"A symbolic size cannot take more than {_LONGEST_TEXT} characters to write.")
    return scope.make({((operation, a, b),): 1})


def _divmod(a: Dim, b: Dim, scope: SymbolicScope) -> tuple[Dim, Dim]:
    if type(b) is not int:
        quotient, remainder = map(scope.make, polynomials.divide(polynomial_of(a), polynomial_of(b)))
        if remainder == 0 or (definitely(operator.ge, remainder, 0) and definitely(operator.lt, remainder, b)):
            return quotient, remainder
        return _atom("floordiv", a, b, scope), _atom("mod", a, b, scope)
    if b == 0:
        raise ZeroDivisionError(with_user_line(f"The symbolic size '{a}' is divided by zero."))
    if b < 0:
        quotient, remainder = divmod(-a, -b)
        return quotient, -remainder
    # Multiples of the divisor and common factors come out, so that equal quotients are written alike.
    terms = polynomial_of(a)
    whole = {monomial: n // b for monomial, n in terms.items() if n % b == 0 or not monomial}
    rest = combine(terms, whole, -b)
    common = math.gcd(b, *(n for monomial, n in rest.items() if monomial))
    part, divisor = scope.make(combine({}, {monomial: n // common for monomial, n in rest.items()})), b // common
    low, high = (part, part) if type(part) is int else part.bounds()
    if high - low < divisor and low // divisor == high // divisor:
        quotient, remainder = low // divisor, part - low // divisor * divisor
    else:
        quotient, remainder = _quotient(part, divisor, scope), _atom("mod", part, divisor, scope)
    return scope.make(combine({}, whole)) + quotient, remainder * common + rest.get((), 0) % common


def _quotient(a: "SymbolicDim", divisor: int, scope: SymbolicScope) -> Dim:
    """`a // divisor`, as one division where `a` is itself a quotient."""
    coefficient, (atom, *others) = a.terms[0]
    if coefficient == 1 and not others and type(atom) is tuple and atom[0] == "floordiv" and type(atom[2]) is int:
        return (atom[1] + scope.make(polynomial_of(a - scope.make({(atom,): 1}))) * atom[2]) // (atom[2] * divisor)
    return _atom("floordiv", a, divisor, scope)


def _comparison(name: str, symbol: str, sign: int, margin: int) -> Any:
    """The operator that says whether `sign * (self - other) >= margin`."""

    def compare(self: "SymbolicDim", other: Any) -> Any:
        if (dim := _as_dim(other, self.scope)) is None:
            if isinstance(other, float) and math.isinf(other):
                return sign * other < 0
            return getattr(operator, name)(self.__jax_array__(), other)
        difference = self - dim if sign > 0 else dim - self
        low, high = (difference, difference) if type(difference) is int else difference.bounds()
        if low >= margin or high < margin:
            return low >= margin
        raise InconclusiveDimensionOperation(
            with_user_line(
                f"Symbolic dimension comparison '{self}' {symbol} '{dim}' is inconclusive: it may hold for some sizes "
                "and not for others. Add a constraint to the symbolic shapes, or use core.max_dim or core.min_dim."
            )
        )

    return compare


class SymbolicDim(SymbolicSize):
    """A size that is a polynomial, never a constant one. With floats and arrays, it acts as a weak integer scalar.

    `terms` is a tuple of `(coefficient, atoms)`, with the constant (no atoms) last. An atom is a variable's name, or
    `(operation, left, right)` for "floordiv", "mod", "max" or "min". A power repeats its atom. Two sizes are equal
    if they are written alike, so `==` means "for every value of the variables", and `!=` only "not known to be equal".
    """

    __slots__ = ("terms", "scope", "_hash", "_text")
    __array_priority__ = 1000
    weak_type = True

    def __init__(self, terms: tuple[tuple[int, Monomial], ...], scope: SymbolicScope) -> None:
        self.terms, self.scope, self._hash, self._text = terms, scope, hash(terms), ""

    @property
    def variables(self) -> frozenset[str]:
        names: set[str] = set()
        for _, monomial in self.terms:
            for atom in monomial:
                names.update(
                    [atom] if type(atom) is str else (n for x in atom[1:] for n in getattr(x, "variables", ()))
                )
        return frozenset(names)

    @property
    def dtype(self) -> np.dtype:
        return SCALAR_AVALS[settings.jax_enable_x64][int].dtype

    def bounds(self) -> Interval:
        """Numbers that the size lies between, inclusive. Either may be infinite."""
        known = self.scope._bounds
        if (found := known.get(self.terms)) is None:
            if len(known) >= _CACHED_BOUNDS:
                known.clear()
            found = known[self.terms] = self.scope._prover.bounds(polynomial_of(self))
        return found

    def extreme(self, operation: str, other: Dim) -> Dim:
        if definitely(operator.ge, self, other):
            return self if operation == "max" else other
        if definitely(operator.le, self, other):
            return other if operation == "max" else self
        # What the two have in common comes out, and most maxima become minima, so that equal sizes are written alike.
        other, difference = _as_dim(other, self.scope), polynomial_of(self - other)
        extra, lacking = (
            self.scope.make({monomial: sign * n for monomial, n in difference.items() if sign * n > 0})
            for sign in (1, -1)
        )
        a, b = sorted((extra, lacking), key=str, reverse=True)
        if operation == "max" and self == extra:
            return _atom("max", a, b, self.scope)
        least = self - extra + _atom("min", a, b, self.scope)
        return least if operation == "min" else self + other - least

    def __jax_array__(self) -> Any:
        return hooks.dim_as_value(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> Any:
        if type(other) is SymbolicDim:
            return self.terms == other.terms and self.scope is other.scope
        return NotImplemented if isinstance(other, Array) else False

    __add__, __radd__ = _arithmetic("add", _add)
    __sub__, __rsub__ = _arithmetic("sub", _subtract)
    __mul__, __rmul__ = _arithmetic("mul", _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", lambda a, b, scope: _divmod(a, b, scope)[0])
    __mod__, __rmod__ = _arithmetic("mod", lambda a, b, scope: _divmod(a, b, scope)[1])
    __truediv__, __rtruediv__ = _arithmetic("truediv", None)
    __pow__, __rpow__ = _arithmetic("pow", _power)
    __ge__, __gt__ = _comparison("ge", ">=", 1, 0), _comparison("gt", ">", 1, 1)
    __le__, __lt__ = _comparison("le", "<=", -1, 0), _comparison("lt", "<", -1, 1)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Dim:
        return 0 - self

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> Dim:
        return max_dim(self, -self)

    def _not_constant(self) -> str:
        return with_user_line(
            f"Symbolic dimension '{self}' used in a context that requires a constant. "
            "Use it in shapes or in operations on arrays, or give this axis a fixed size."
        )

    def __int__(self) -> NoReturn:
        raise InconclusiveDimensionOperation(self._not_constant())

    def __index__(self) -> NoReturn:
        raise TypeError(self._not_constant())

    __float__ = __index__

    def __deepcopy__(self, memo: dict[int, Any]) -> "SymbolicDim":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return SymbolicDim, (self.terms, self.scope)

    def __repr__(self) -> str:
        if not self._text:
            words = []
            for coefficient, monomial in self.terms:
                runs = [(polynomials.atom_text(atom), len(list(run))) for atom, run in itertools.groupby(monomial)]
                factors = [text if power == 1 else f"{text}^{power}" for text, power in runs]
                scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
                words += ["-" if coefficient < 0 else "+", "*".join(scale + factors)]
            self._text = " ".join(words).removeprefix("+ ")
        return self._text


aval_handlers[SymbolicDim] = lambda dim: SCALAR_AVALS[settings.jax_enable_x64][int]


def variable(name: str, scope: SymbolicScope | None = None) -> Dim:
    """The size called `name`. Without a scope, it is in one that has no constraints and that everyone shares."""
    return (scope or default_scope).make({(name,): 1})


OPERATIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max_dim, "min": min_dim}


def evaluate(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """The value of a size, given that of each variable. Those values may be symbolic in their turn."""
    if type(dim) is not SymbolicDim:
        return dim
    total = 0
    for term, monomial in dim.terms:
        for atom in monomial:
            if type(atom) is str:
                term *= sizes[atom]
            else:
                term *= OPERATIONS[atom[0]](evaluate(atom[1], sizes), evaluate(atom[2], sizes))
        total += term
    return total
