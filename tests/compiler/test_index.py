"""The index algebra and the integer ranges, against brute force."""

import itertools
import operator
import random

import pytest

from cotan._compiler import index as ix
from cotan._compiler import ranges


def evaluate(index, point):
    total = index.offset
    for atom, factor in index.terms:
        value = point[atom.source] if atom.kind == ix.VALUE else evaluate(atom.source, point)
        if atom.kind in (ix.QUOTIENT, ix.REMAINDER):
            assert value >= 0
            value = divmod(value, atom.scale)[atom.kind == ix.REMAINDER]
        assert atom.low <= value <= atom.high
        total += factor * value
    return total


@pytest.mark.parametrize("seed", range(4))
def test_division_equals_pythons(seed):
    rng = random.Random(seed)
    for _ in range(300):
        sizes = [rng.randint(1, 5) for _ in range(3)]
        atoms = [ix.single(ix.Atom(ix.VALUE, n, 0, 0, size - 1)) for n, size in enumerate(sizes)]
        index = ix.weighted_sum(
            [(x, rng.choice([-12, -4, -1, 1, 2, 3, 5, 8, 13, 24])) for x in atoms], rng.randint(-9, 40)
        )
        for _ in range(2):
            divisor = rng.choice([1, 2, 3, 4, 6, 8, 12, 24])
            results = ix.divide(index, divisor)
            for point in itertools.product(*map(range, sizes)):
                assert tuple(evaluate(x, point) for x in results) == divmod(evaluate(index, point), divisor)
            index = rng.choice(results)


def test_sliding_windows_need_no_division():
    rows, columns, down, across = (ix.single(ix.Atom(ix.AXIS, n, 1, 0, high)) for n, high in enumerate((7, 7, 2, 2)))
    position = ix.weighted_sum([(rows, 10), (down, 10), (columns, 1), (across, 1)])
    assert list(map(ix.show, ix.unravel(position, (10, 10)))) == ["i0 + i2", "i1 + i3"]


def test_spans_hold_every_result_even_one_that_wraps():
    rng = random.Random(0)
    functions = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "and": operator.and_,
        "min": min,
        "max": max,
    }
    for _ in range(300):
        spans = [(low := rng.randint(-128, 120), low + rng.randint(0, 7)) for _ in range(2)]
        pairs = list(itertools.product(*(range(low, high + 1) for low, high in spans)))
        for name, function in functions.items():
            low, high = ranges.span_of(name, spans, "i8", None)
            assert all(low <= (function(a, b) + 128) % 256 - 128 <= high for a, b in pairs)
        for name in "lt le gt ge eq ne".split():
            settled = ranges.compare(name, *spans)
            assert settled is None or {getattr(operator, name)(a, b) for a, b in pairs} == {settled}
