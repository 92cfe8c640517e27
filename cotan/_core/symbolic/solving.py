"""Finding the values of size variables from the shapes of a call's arguments."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from cotan._core.sizes import definitely
from cotan._core.source import with_user_line
from cotan._core.symbolic.dim import Dim, SymbolicDim, evaluate


class _Equation(NamedTuple):
    dim: Dim
    value: Dim
    place: tuple[int, int] | None  # the argument and the axis, or None for a constraint


def _unknown(dim: Dim, known: Any) -> tuple[str, int] | None:
    """The one variable of `dim` that is not known, with its coefficient, if it is alone in its term."""
    names = [name for name in getattr(dim, "variables", ()) if name not in known]
    if len(names) != 1:
        return None
    terms = [term for term in dim.terms if names[0] in SymbolicDim((term,), dim.scope).variables]
    return (names[0], terms[0][0]) if len(terms) == 1 and terms[0][1] == (names[0],) else None


def _equations(avals: Sequence[Any], shapes: Sequence[Sequence[Dim]]) -> tuple[list[_Equation], list[Any]]:
    equations = [
        _Equation(dim, size, (argument, axis))
        for argument, (aval, shape) in enumerate(zip(avals, shapes, strict=True))
        for axis, (dim, size) in enumerate(zip(aval.shape, shape))
    ]
    scopes = dict.fromkeys(equation.dim.scope for equation in equations if type(equation.dim) is SymbolicDim)
    constraints = [constraint for scope in scopes for constraint in scope.constraints]
    for left, relation, right, _ in constraints:
        if relation == "==":
            # Subtracting would apply the constraint to itself.
            terms = (*left.terms, *((-n, atoms) for n, atoms in getattr(right, "terms", [(right, ())])))
            equations.append(_Equation(SymbolicDim(terms, left.scope), 0, None))
    return equations, constraints


def _order(equations: Sequence[_Equation]) -> list[tuple[str, int, _Equation]]:
    """The variables that can be found, each with its coefficient in the equation that gives it."""
    found: dict[str, tuple[str, int, _Equation]] = {}
    pending = [equation for equation in equations if type(equation.dim) is SymbolicDim]
    while True:
        count = len(found)
        for equation in pending:
            if (unknown := _unknown(equation.dim, found)) is not None:
                found[unknown[0]] = (*unknown, equation)
        if len(found) == count:
            break
    missing = {name for equation in pending if equation.place for name in equation.dim.variables} - set(found)
    if missing:
        sizes = ", ".join(dict.fromkeys(f"'{equation.dim}'" for equation in pending if equation.place))
        raise ValueError(
            with_user_line(
                f"Cannot solve for values of dimension variables {set(sorted(missing))} from the sizes {sizes}. "
                "Each variable needs a size of the form `k*variable + rest`, where `rest` has only variables "
                "that other sizes give."
            )
        )
    return list(found.values())


def solvable(avals: Sequence[Any]) -> set[str]:
    """The variables that the shapes of arguments of these types determine. It is an error if one of theirs is not."""
    return {name for name, _, _ in _order(_equations(avals, [aval.shape for aval in avals])[0])}


def solve(avals: Sequence[Any], shapes: Sequence[Sequence[Dim]], names: Sequence[str] | None = None) -> dict[str, Dim]:
    """The value of each variable, for arguments of the given shapes. Any mismatch or broken constraint is a ValueError.

    The shapes may be symbolic too, in another scope. `names` says what to call the arguments in an error.
    """
    sizes: dict[str, Dim] = {}

    def name_of(argument: int) -> str:
        return f"args[{argument}]" if names is None else names[argument]

    def fail(problem: str) -> NoReturn:
        specs = ", ".join(f"{name_of(i)}.shape = {aval.shape}" for i, aval in enumerate(avals) if aval.shape)
        if not any(type(dim) is SymbolicDim for aval in avals for dim in aval.shape):
            raise ValueError(with_user_line(f"{problem}."))
        found = ", ".join(f"'{name}' = {value}" for name, value in sizes.items())
        raise ValueError(
            with_user_line(
                f"Input shapes do not match the polymorphic shapes specification. {problem}. "
                f"The specification is {specs:.1000}." + (f" The shapes give {found}." if found else "")
            )
        )

    def value_of(dim: Dim) -> Dim:
        try:
            return evaluate(dim, sizes)
        except ZeroDivisionError:
            fail(f"The size '{dim}' divides by zero")

    for argument, (aval, shape) in enumerate(zip(avals, shapes, strict=True)):
        if len(aval.shape) != len(shape):
            fail(f"Rank mismatch for {name_of(argument)}: expected {aval.shape} and called with {tuple(shape)}")
    equations, constraints = _equations(avals, shapes)
    for name, coefficient, (dim, value, _) in _order(equations):
        sizes[name] = 0
        sizes[name], remainder = divmod(value - value_of(dim), coefficient)
        if remainder != 0:
            del sizes[name]
            fail(f"Division had remainder {remainder} when computing the value of '{name}' from '{dim}' = {value}")
        if not definitely(operator.ge, sizes[name], 1):
            fail(f"Expected value >= 1 for dimension variable '{name}'")
    for dim, value, place in equations:
        if place is not None and type(dim) is int and dim != value:
            fail(f"Shape mismatch for {name_of(place[0])}.shape[{place[1]}]: expected {dim} and called with {value}")
        if place is not None and value_of(dim) != value:
            fail(
                f"Found inconsistency between dimension size {name_of(place[0])}.shape[{place[1]}] (= {value}) "
                f"and the specification '{dim}' (= {value_of(dim)})"
            )
    for left, relation, right, text in constraints:
        if all(name in sizes for side in (left, right) for name in getattr(side, "variables", ())):
            if not definitely(operator.eq if relation == "==" else operator.ge, value_of(left), value_of(right)):
                fail(f"Expected '{text}' to hold")
    return sizes
