"""Bounds on polynomials of sizes. They are always true, though not always the tightest."""

import functools
import math
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from cotan._core.symbolic.polynomials import (
    Atom,
    Monomial,
    Polynomial,
    atoms_of,
    combine,
    multiply,
    polynomial_of,
    split,
)

Bound = Any  # an int, or an infinity
Interval = tuple[Bound, Bound]

_DEPTH = 4  # how many facts one proof may chain
_STEPS = 400  # how many polynomials one search may look at
_CACHED = 4096
_HUGE = 2**80
# At each point, a variable takes the entry that its name picks.
_POINTS = [(1, 1, 1), (2, 3, 5), (64, 64, 64), (_HUGE, 1, 1), (1, _HUGE, 1), (1, 1, _HUGE), (_HUGE, _HUGE, _HUGE)]
_ON_INTS: dict[str, Any] = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}


def _interval_of(dim: Any) -> Interval:
    return (dim, dim) if type(dim) is int else dim.bounds()


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _operation_interval(operation: str, left: Interval, right: Interval) -> Interval:
    if operation in ("max", "min"):
        choose = max if operation == "max" else min
        return choose(left[0], right[0]), choose(left[1], right[1])
    if operation == "mod":
        if right[0] >= 0:
            return 0, max(0, min(right[1] - 1, left[1] if left[0] >= 0 else math.inf))
        return (right[0] + 1, 0) if right[1] < 0 else (-math.inf, math.inf)
    if right[0] < 0:
        return -math.inf, math.inf
    # A division by zero has no value to bound, so the divisor is at least 1.
    corners = [x if abs(x) == math.inf else -(x < 0) if y == math.inf else x // max(y, 1) for x in left for y in right]
    return min(corners), max(corners)


@functools.lru_cache(maxsize=_CACHED)
def _samples(monomial: Monomial) -> list[int | None]:
    """A monomial's value at each of a few points, or None where it divides by zero."""
    values: list[Any] = [1] * len(_POINTS)
    for atom in monomial:
        if type(atom) is str:
            found: list[Any] = [point[zlib.crc32(atom.encode()) % 3] for point in _POINTS]
        else:
            pairs = zip(*(_values(polynomial_of(operand)) for operand in atom[1:]))
            undefined = (None,) if atom[0] in ("max", "min") else (None, 0)
            found = [None if a is None or b in undefined else _ON_INTS[atom[0]](a, b) for a, b in pairs]
        values = [None if x is None or y is None else x * y for x, y in zip(values, found)]
    return values


def _values(polynomial: Polynomial) -> list[int | None]:
    points = zip(*map(_samples, polynomial)) if polynomial else [()] * len(_POINTS)
    return [None if None in terms else sum(map(operator.mul, terms, polynomial.values())) for terms in points]


def _least_sample(polynomial: Polynomial) -> Bound:
    return min((value for value in _values(polynomial) if value is not None), default=math.inf)


class Prover:
    """Finds lower bounds, given polynomials that are known not to be negative."""

    def __init__(self) -> None:
        self._facts: list[Polynomial] = []
        self._ranges: dict[Monomial, Interval] = {}
        self._interval = functools.lru_cache(maxsize=_CACHED)(self._find_interval)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prover, (), {"_facts": self._facts, "_ranges": self._ranges}

    def assume(self, fact: Polynomial) -> None:
        """Take it that `fact >= 0`."""
        self._interval.cache_clear()
        monomials = [monomial for monomial in fact if monomial]
        if len(monomials) == 1:
            monomial, constant = monomials[0], fact.get((), 0)
            low, high = self._ranges.get(monomial, (-math.inf, math.inf))
            if fact[monomial] > 0:
                self._ranges[monomial] = max(low, -(constant // fact[monomial])), high
            else:
                self._ranges[monomial] = low, min(high, constant // -fact[monomial])
        else:
            self._facts.append(fact)

    def bounds(self, polynomial: Polynomial) -> Interval:
        if not self._facts and _is_plain(polynomial):
            return self._by_terms(polynomial), -self._by_terms(combine({}, polynomial, -1))
        return self.lowest(polynomial), -self.lowest(combine({}, polynomial, -1))

    def lowest(self, polynomial: Polynomial) -> Bound:
        # Short proofs come first, so that a fruitless long search cannot use up the steps that they need.
        steps = [_STEPS]
        return max(self._search(polynomial, depth, steps) for depth in (1, 2, _DEPTH))

    def _find_interval(self, monomial: Monomial) -> Interval:
        if len(monomial) != 1:
            low, high = 1, 1
            for atom in monomial:
                low, high = _product((low, high), self._interval((atom,)))
        elif type(atom := monomial[0]) is str:
            low, high = 1, math.inf
        else:
            low, high = _operation_interval(atom[0], _interval_of(atom[1]), _interval_of(atom[2]))
        known = self._ranges.get(monomial)
        return (low, high) if known is None else (max(low, known[0]), min(high, known[1]))

    def _by_terms(self, polynomial: Polynomial) -> Bound:
        return sum(
            coefficient * self._interval(monomial)[coefficient < 0] for monomial, coefficient in polynomial.items()
        )

    def _search(self, polynomial: Polynomial, depth: int, steps: list[int]) -> Bound:
        best = self._by_terms(polynomial)
        steps[0] -= 1
        if depth == 0 or steps[0] < 0:
            return best
        # No bound is above a value that is taken. Without constraints, any sample of the variables gives one.
        taken = math.inf if self._facts or self._ranges else _least_sample(polynomial)
        if best >= taken or taken < -_HUGE // 2**32:
            return best
        for smaller, scale in self._reductions(polynomial, depth, steps):
            found = self._search(smaller, depth - 1, steps)
            best = max(best, found if abs(found) == math.inf else -(-found // scale))
            if steps[0] < 0 or best >= taken:
                return best
        for atom in atoms_of(polynomial):
            if type(atom) is tuple and atom[0] in ("max", "min"):  # it is one of its operands
                rest, factor = split(polynomial, atom)
                cases = [combine(rest, multiply(factor, polynomial_of(operand))) for operand in atom[1:]]
                best = max(best, min(self._search(case, depth - 1, steps) for case in cases))
        return best

    def _reductions(self, polynomial: Polynomial, depth: int, steps: list[int]) -> Iterator[tuple[Polynomial, int]]:
        """Polynomials that are at most `scale` times this one, and in which a fact has cancelled something."""
        atoms = atoms_of(polynomial)
        facts = [*self._facts, *(fact for atom in atoms for fact in _definition(atom))]
        for fact in facts:
            for monomial, coefficient in polynomial.items():
                if monomial and fact.get(monomial, 0) * coefficient > 0:
                    yield combine(polynomial, fact, -abs(coefficient), abs(fact[monomial])), abs(fact[monomial])
        # An atom in products is cancelled from all of them, if its factor keeps one sign.
        for atom in atoms:
            factor = split(polynomial, atom)[1]
            for sign, bound in zip((1, -1), self._interval((atom,))):
                signed = combine({}, factor, sign)
                if any(factor) and self._search(signed, min(depth - 1, 2), steps) >= 0:
                    limit = [] if abs(bound) == math.inf else [combine({(atom,): sign}, {(): bound}, -sign)]
                    for fact in (*limit, *facts):
                        if (scale := sign * fact.get((atom,), 0)) > 0:
                            yield combine(polynomial, multiply(signed, fact), -1, scale), scale


def _is_plain(polynomial: Polynomial) -> bool:
    """Whether its terms can all be at their extremes together, so that no search would find better bounds."""
    terms = [(n, monomial) for monomial, n in polynomial.items() if monomial]
    return len(terms) == 1 or (
        len({n > 0 for n, _ in terms}) == 1 and all(type(x) is str for x in atoms_of(polynomial))
    )


@functools.lru_cache(maxsize=_CACHED)
def _definition(atom: Atom) -> Sequence[Polynomial]:
    """What follows from the meaning of an operation, as polynomials that are not negative."""
    if type(atom) is str:
        return ()
    operation, value, left, right = atom[0], {(atom,): 1}, polynomial_of(atom[1]), polynomial_of(atom[2])
    if operation == "max":
        return combine(value, left, -1), combine(value, right, -1)
    if operation == "min":
        return combine(left, value, -1), combine(right, value, -1)
    if _interval_of(atom[2])[0] < 1:
        return ()
    remainder = value if operation == "mod" else combine(left, multiply(value, right), -1)
    facts = [remainder, combine(combine(right, remainder, -1), {(): -1})]
    return [*facts, combine(left, value, -1)] if _interval_of(atom[1])[0] >= 0 else facts
