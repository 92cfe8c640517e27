"""Symbolic sizes, against integer arithmetic."""

import itertools
import operator
import random

import pytest

from cotan._core.avals import ShapedArray
from cotan._core.symbolic import SymbolicScope, evaluate, max_dim, min_dim, parse_dim, parse_shape, solve
from cotan.errors import InconclusiveDimensionOperation

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max_dim, min_dim]


def random_expression(rng, depth):
    if depth == 0:
        leaf = rng.choice(["a", "b", "a", "b", -3, 1, 2, 3, 4, 6])
        return lambda sizes: sizes.get(leaf, leaf)
    operation = rng.choice(OPERATIONS)
    left, right = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    return lambda sizes: operation(left(sizes), right(sizes))


@pytest.mark.parametrize("constraints", [(), ("a >= b + 2", "b <= 6"), ("mod(a, 2) == 0", "a * b >= 4")])
def test_values_bounds_and_text_agree_with_integers(constraints):
    rng, scope = random.Random(0), SymbolicScope(constraints)
    variables = {name: parse_dim(name, scope) for name in "ab"}
    points = [{"a": a, "b": b} for a, b in itertools.product([1, 2, 3, 4, 7, 12, 101], repeat=2)]
    points = [point for point in points if all(eval(text, {"mod": operator.mod}, point) for text in constraints)]
    for _ in range(300):
        expression = random_expression(rng, 3)
        for point in points:
            try:
                expected = expression(point)
            except ZeroDivisionError:
                break
        else:
            dim = expression(variables)
            low, high = (dim, dim) if type(dim) is int else dim.bounds()
            assert parse_dim(str(dim), scope) == dim
            for point in points:
                expected = expression(point)
                assert evaluate(dim, point) == expected and low <= expected <= high, (dim, point)


@pytest.mark.parametrize(
    "left, right",
    [
        ("(12*b) // (4*b)", "3"),
        ("(12*b) % 4", "0"),
        ("(2*b + 1) // 2", "b"),
        ("(a^2 - b^2) // (a + b)", "a - b"),
        ("(b // 2) // 2", "b // 4"),
        ("((b + 1) // 2 + 1) // 2", "(b + 3) // 4"),
        ("max(b, 1)", "b"),
        ("(b + -b % 4) % 4", "0"),
        ("4 * (b // 4) + b % 4", "b"),
        ("min(b, 2) + max(b - 2, 0)", "b"),
        ("min(a, b)", "min(b, a)"),
        ("max(min(b, 3), b)", "b"),
    ],
)
def test_equal_sizes_are_written_alike(left, right):
    assert parse_dim(left) == parse_dim(right)
    assert hash(parse_dim(left)) == hash(parse_dim(right))


@pytest.mark.parametrize(
    "constraints, larger, smaller",
    [
        ((), "a*b", "a"),
        ((), "b^2", "b"),
        ((), "a*b + 1", "a + b"),
        ((), "max(a - 2, 0) * max(b - 2, 0)", "0"),
        (("mod(b, 4) == 0",), "4 * (b // 4)", "b"),
        ((), "b", "2*(b // 2)"),
        ((), "8*((b + 7) // 8)", "b"),
        ((), "a*8*((b + 7) // 8)", "a*b"),
        ((), "b", "max(b - 2, 0)"),
        ((), "b", "min(b, 2) + max(b - 2, 0)"),
        ((), "b", "b % 3"),
        (("a >= b + 8", "b >= c"), "a", "c + 8"),
        (("b <= 16",), "32", "2*b"),
        (("a * b == c",), "c", "a"),
    ],
)
def test_comparisons_that_can_be_decided(constraints, larger, smaller):
    scope = SymbolicScope(constraints)
    larger, smaller = parse_dim(larger, scope), parse_dim(smaller, scope)
    assert larger >= smaller and not larger < smaller and larger + 1 > smaller


def test_what_cannot_be_decided_is_an_error():
    a, b = parse_shape("a, b", SymbolicScope())
    for undecided in (lambda: a >= b, lambda: a > 1, lambda: int(a), lambda: ShapedArray((a - 2,), "float32")):
        with pytest.raises(InconclusiveDimensionOperation):
            undecided()
    with pytest.raises(ValueError, match="mixing of symbolic scopes"):
        a + parse_dim("a")


@pytest.mark.parametrize(
    "text", ["a b", "a +", "(a", "a,,", "1 // 0", "a^b", "_", "..., a", "(" * 99, "9" * 99, "a.b", "(a+b+c+d+e)^64"]
)
def test_bad_shapes(text):
    with pytest.raises(ValueError):
        parse_shape(text, SymbolicScope())


@pytest.mark.parametrize(
    "spec, constraints, shape, expected",
    [
        ("a + b, 2*b + 1, a*b", (), (5, 7, 6), {"a": 2, "b": 3}),
        ("a, b", ("a * b == c",), (2, 3), {"a": 2, "b": 3, "c": 6}),
        ("b, b", (), (2, 3), "inconsistency"),
        ("b, 4", (), (2, 3), "Shape mismatch"),
        ("2*b", (), (3,), "remainder 1"),
        ("b", (), (0,), ">= 1"),
        ("b", ("b >= 4",), (3,), "'b >= 4'"),
        ("b", ("mod(b, 2) == 0",), (3,), "to hold"),
        ("a*b", (), (4,), "Cannot solve"),
        ("b", (), (4, 1), "Rank mismatch"),
    ],
)
def test_solving(spec, constraints, shape, expected):
    aval = ShapedArray(parse_shape(spec, SymbolicScope(constraints)), "float32")
    if isinstance(expected, dict):
        assert solve([aval], [shape]) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            solve([aval], [shape])
