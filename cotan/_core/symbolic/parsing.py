"""Reading sizes, shapes and constraints from text such as `"b, 2*n + 1, _, ..."`."""

import operator
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from cotan._core.source import with_user_line
from cotan._core.symbolic.dim import OPERATIONS, Dim, SymbolicDim, SymbolicScope, default_scope, variable

_TOKEN = re.compile(r"[0-9]+|[^\W\d]\w*|\.\.\.|//|\*\*|[<>=]=|\S")
_PRODUCTS = {"*": operator.mul, "//": operator.floordiv, "%": operator.mod}
_LONGEST = 20_000
_DEEPEST = 32
_LARGEST = 2**63


class _Parser:
    def __init__(self, text: str, scope: SymbolicScope) -> None:
        if len(text) > _LONGEST:
            raise ValueError(f"A symbolic shape can have at most {_LONGEST} characters, but one has {len(text)}.")
        self.text, self.scope, self.depth = text, scope, 0
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def fail(self, problem: str) -> NoReturn:
        raise ValueError(with_user_line(f"syntax error in symbolic shape {self.text!r:.200}: {problem}."))

    def accept(self, *wanted: str) -> str | None:
        return self.tokens.pop() if self.tokens[-1] in wanted else None

    def expect(self, *wanted: str) -> str:
        if self.tokens[-1] not in wanted:
            names = " or ".join(repr(token) if token else "the end" for token in wanted)
            self.fail(f"expected {names}, but found {repr(self.tokens[-1]) if self.tokens[-1] else 'the end'}")
        return self.tokens.pop()

    def bounded(self, dim: Dim) -> Dim:
        if any(abs(n) >= _LARGEST for n in ([dim] if type(dim) is int else [n for n, _ in dim.terms])):
            self.fail("a number is too large")
        return dim

    def sum(self) -> Dim:
        self.depth += 1
        if self.depth > _DEEPEST:
            self.fail(f"it is nested more than {_DEEPEST} deep")
        total = self.product()
        while sign := self.accept("+", "-"):
            total = total + self.product() if sign == "+" else total - self.product()
        self.depth -= 1
        return total

    def product(self) -> Dim:
        value = self.power()
        while symbol := self.accept(*_PRODUCTS):
            value = self.apply(_PRODUCTS[symbol], value, self.power())
        return value

    def apply(self, operation: Any, left: Dim, right: Dim) -> Dim:
        try:
            return self.bounded(operation(left, right))
        except ZeroDivisionError:
            self.fail("it divides by zero")

    def power(self) -> Dim:
        sign = -1 if self.accept("+", "-") == "-" else 1
        value = self.factor()
        if self.accept("^", "**"):
            exponent = self.factor()
            if type(exponent) is not int or not 0 <= exponent <= 64:
                self.fail("an exponent must be a whole number from 0 to 64")
            value = value**exponent
        return self.bounded(sign * value)

    def factor(self) -> Dim:
        token = self.tokens.pop()
        if token == "(":
            value = self.sum()
        elif token in OPERATIONS and self.accept("("):
            left = self.sum()
            self.expect(",")
            value = self.apply(OPERATIONS[token], left, self.sum())
        elif token.isascii() and token.isdigit():
            return int(token[:20])
        elif token.isidentifier() and token != "_":
            return variable(token, self.scope)
        else:
            self.fail(f"expected a size, but found {repr(token) if token else 'the end'}")
        self.expect(")")
        return value

    def is_bracketed(self) -> bool:
        """Whether the first token is a bracket that the last one closes."""
        depth = 0
        for position in range(len(self.tokens) - 1, 0, -1):
            depth += (self.tokens[position] == "(") - (self.tokens[position] == ")")
            if depth == 0:
                return position == 1 and self.tokens[-1] == "("
        return False

    def entries(self) -> list[Any]:
        """The sizes of a shape, with None for `_` and Ellipsis for a final `...`."""
        if self.is_bracketed():
            self.tokens[1:] = self.tokens[2:-1]
        found: list[Any] = []
        while self.tokens[-1] and ... not in found[-1:]:
            found.append(... if self.accept("...") else None if self.accept("_") else self.sum())
            if self.tokens[-1]:
                self.expect(",")
        self.expect("")
        return found


def parse_dim(text: str, scope: SymbolicScope | None = None) -> Dim:
    """The size that `str` wrote as `text`. Bad text is a ValueError."""
    parser = _Parser(text, scope or default_scope)
    dim = parser.sum()
    parser.expect("")
    return dim


def parse_constraint(text: str, scope: SymbolicScope) -> tuple[Dim, str, Dim]:
    """The two sides of a constraint, with ">=" or "==" between them."""
    if not isinstance(text, str) or not re.search("[<>=]=", text):
        raise ValueError(f"Constraint parsing error: must contain one of '==' or '>=' or '<=', but got {text!r:.200}.")
    parser = _Parser(text, scope)
    left, relation, right = parser.sum(), parser.expect(">=", "<=", "=="), parser.sum()
    parser.expect("")
    return (right, ">=", left) if relation == "<=" else (left, relation, right)


def parse_shape(text: str | None, scope: SymbolicScope, like: Sequence[Any] | None = None) -> tuple[Dim, ...]:
    """A shape. `_` is one size of `like`, and a final `...` (or no text at all) is the rest of them."""
    if text is not None and not isinstance(text, str):
        raise ValueError(with_user_line(f"A polymorphic shape spec should be None or a string. Found {text!r:.200}."))
    parser = _Parser("..." if text is None else text, scope)
    entries = parser.entries()
    if like is None:
        if None in entries or ... in entries:
            parser.fail("it has a placeholder, but no `like` shape was given to fill it from")
        return tuple(entries)
    if ... in entries:
        entries[-1:] = [None] * (len(like) - len(entries) + 1)
    if len(entries) != len(like):
        parser.fail(f"it has {len(entries)} sizes, but the shape {tuple(like)} has {len(like)}")
    for entry, size in zip(entries, like):
        if entry is None and size is None:
            parser.fail(f"a placeholder stands for an unknown size of {tuple(like)}")
        if type(entry) is int and size is not None and type(size) is not SymbolicDim and entry != size:
            parser.fail(f"it has the different size {entry} where the shape {tuple(like)} has {size}")
    return tuple(size if entry is None else entry for entry, size in zip(entries, like))
