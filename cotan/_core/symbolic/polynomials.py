"""Integer polynomials, as dictionaries from a monomial (a sorted tuple of atoms) to a coefficient that is not zero.

An atom is a variable's name, or `(operation, left, right)` with operands that are ints or symbolic sizes.
"""

from typing import Any

Atom = Any
Monomial = tuple[Atom, ...]
Polynomial = dict[Monomial, int]

_MOST_TERMS = 1024
_HIGHEST_DEGREE = 64


def atom_text(atom: Atom) -> str:
    return atom if type(atom) is str else f"{atom[0]}({atom[1]}, {atom[2]})"


def _atom_order(atom: Atom) -> tuple[bool, str]:
    return type(atom) is not str, atom_text(atom)


def monomial_order(monomial: Monomial) -> tuple[Any, ...]:
    """A key that sorts by degree, and that multiplication preserves, as long division needs."""
    return len(monomial), [_atom_order(atom) for atom in reversed(monomial)]


def polynomial_of(dim: Any) -> Polynomial:
    if type(dim) is int:
        return {(): dim} if dim else {}
    return {monomial: coefficient for coefficient, monomial in dim.terms}


def combine(a: Polynomial, b: Polynomial, times_b: int = 1, times_a: int = 1) -> Polynomial:
    """`times_a * a + times_b * b`."""
    total = {monomial: times_a * coefficient for monomial, coefficient in a.items()}
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + times_b * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    if len(a) * len(b) > _MOST_TERMS or max(map(len, a), default=0) + max(map(len, b), default=0) > _HIGHEST_DEGREE:
        raise ValueError(f"A symbolic size can have at most {_MOST_TERMS} terms, of degree {_HIGHEST_DEGREE}.")
    product: Polynomial = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right, key=_atom_order)) if left and right else left + right
            product[monomial] = product.get(monomial, 0) + x * y
    return {monomial: coefficient for monomial, coefficient in product.items() if coefficient}


def cancel(monomial: Monomial, factor: Monomial) -> Monomial | None:
    """`monomial / factor`, or None if that is not a monomial."""
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def atoms_of(polynomial: Polynomial) -> list[Atom]:
    return list(dict.fromkeys(atom for monomial in polynomial for atom in monomial))


def split(polynomial: Polynomial, atom: Atom) -> tuple[Polynomial, Polynomial]:
    """`rest` and `factor`, such that the polynomial is `rest + factor * atom`."""
    rest = {monomial: n for monomial, n in polynomial.items() if atom not in monomial}
    return rest, {cancel(monomial, (atom,)) or (): n for monomial, n in polynomial.items() if atom in monomial}


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: a quotient, and a remainder whose leading term the divisor's does not divide."""
    leading = max(divisor, key=monomial_order)
    quotient: Polynomial = {}
    while dividend and len(quotient) < _MOST_TERMS:
        first = max(dividend, key=monomial_order)
        monomial = cancel(first, leading)
        if monomial is None or dividend[first] % divisor[leading]:
            break
        quotient[monomial] = dividend[first] // divisor[leading]
        dividend = combine(dividend, multiply({monomial: quotient[monomial]}, divisor), -1)
    return quotient, dividend
