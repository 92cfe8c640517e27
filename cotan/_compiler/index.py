"""Index expressions: sums of bounded terms, whose bounds cancel most divisions and remainders."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cotan._compiler.sizes import are_known, at_most, gcd, quotient_below

AXIS, VALUE, ASSUMED, QUOTIENT, REMAINDER = range(5)


class Atom(NamedTuple):
    """An integer from `low` to `high` that is not a sum.

    - AXIS: loop variable number `source`; `scale` is its weight in the position of the loop nest.
    - VALUE: the result of operation number `source`, which is known only at run time.
    - ASSUMED: the index `source`, where a guard has found it to be within these bounds.
    - QUOTIENT and REMAINDER: of the index `source`, which is not negative, and `scale`.
    """

    kind: int
    source: Any
    scale: int
    low: int
    high: int


class Index(NamedTuple):
    """`offset` plus a multiple of each atom. The terms are sorted, so equal sums are equal tuples."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int


class FinerAxis(Exception):
    """Raised to ask for a loop axis to be split in two, which would remove a division. `args[0]` is the new weight."""


ZERO = Index((), 0)


def constant(value: int) -> Index:
    return Index((), value)


def single(atom: Atom) -> Index:
    return Index((), atom.low) if atom.low == atom.high and atom.kind != ASSUMED else Index(((atom, 1),), 0)


def is_constant(index: Index) -> bool:
    return not index.terms and are_known(index.offset)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of an array that is stored in order."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def loop_position(extents: Sequence[int]) -> Index:
    """The row-major position in a loop nest, as an index over its axes."""
    axes = enumerate(zip(extents, row_major(extents)))
    return Index(tuple((Atom(AXIS, n, weight, 0, size - 1), weight) for n, (size, weight) in axes if size > 1), 0)


def weighted_sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    totals: dict[Atom, int] = {}
    for index, weight in parts:
        offset += index.offset * weight
        for atom, factor in index.terms:
            totals[atom] = totals.get(atom, 0) + factor * weight
    return Index(tuple(sorted([term for term in totals.items() if term[1]])), offset)


def bounds(index: Index) -> tuple[int, int]:
    low = high = index.offset
    for atom, factor in index.terms:
        if factor > 0:
            low, high = low + factor * atom.low, high + factor * atom.high
        else:
            low, high = low + factor * atom.high, high + factor * atom.low
    return low, high


def is_within(index: Index, size: int) -> bool:
    """Whether an index is certain to be in `range(size)`."""
    low, high = bounds(index)
    return at_most(0, low) and at_most(high + 1, size)


def _cancel(index: Index, divisor: int, nearest: bool) -> tuple[Index, Index]:
    """Write `index` as `divisor * whole + rest`, where the least value of `rest` is small and not negative."""
    whole, rest = [], []
    for atom, factor in index.terms:
        if nearest and are_known(factor, divisor):
            times = (2 * factor + divisor) // (2 * divisor)
        else:
            times = factor // divisor if factor % divisor == 0 else 0
        if times:
            whole.append((atom, times))
        if factor != times * divisor:
            rest.append((atom, factor - times * divisor))
    carried = quotient_below(bounds(Index(tuple(rest), index.offset))[0], divisor)
    return Index(tuple(whole), carried), Index(tuple(rest), index.offset - carried * divisor)


def divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """The floor quotient and the remainder."""
    if not index.terms:
        return Index((), index.offset // divisor), Index((), index.offset % divisor)
    if divisor == 1:
        return index, ZERO
    whole, rest = _cancel(index, divisor, False)
    if at_most(bounds(rest)[1] + 1, divisor):
        return whole, rest
    if at_most(bounds((diagonal := _cancel(index, divisor, True))[1])[1] + 1, divisor):
        return diagonal
    for atom, factor in rest.terms:
        if atom.kind == AXIS and divisor % factor == 0:
            inner = divisor // abs(factor)
            if inner not in (1, atom.high + 1) and (atom.high + 1) % inner == 0:
                raise FinerAxis(atom.scale * inner)
    # Terms too small to change the quotient stay outside it, so that the innermost loop remains a plain stride.
    for common in sorted({gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
        coarse, fine = _cancel(rest, common, False)
        if at_most(bounds(fine)[1] + 1, common):
            quotient, remainder = divide(coarse, divisor // common)
            return weighted_sum([(whole, 1), (quotient, 1)]), weighted_sum([(remainder, common), (fine, 1)])
    quotient = single(Atom(QUOTIENT, rest, divisor, 0, bounds(rest)[1] // divisor))
    return weighted_sum([(whole, 1), (quotient, 1)]), single(Atom(REMAINDER, rest, divisor, 0, divisor - 1))


def unravel(position: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major position."""
    coordinates = []
    for size in shape[:0:-1]:
        position, coordinate = divide(position, size)
        coordinates.append(coordinate)
    return [position, *reversed(coordinates)] if shape else []


def merge_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same strided walk in as few axes as possible."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides):
        if size == 1:
            continue
        if steps and steps[-1] == stride * size:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        else:
            sizes.append(size)
            steps.append(stride)
    return sizes, steps


def restride(position: Index, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Index:
    """Where the element at a row-major position of a strided view is."""
    sizes, steps = merge_axes(shape, strides)
    return weighted_sum(zip(unravel(position, sizes), steps), offset)


def assume_within(index: Index, size: int) -> Index:
    """`index`, for use under a guard that it is in `range(size)`."""
    return ZERO if size == 1 else single(Atom(ASSUMED, index, 0, 0, size - 1))


def without_assumptions(index: Index) -> Index:
    if all(atom.kind != ASSUMED for atom, _ in index.terms):
        return index
    parts = [(without_assumptions(a.source) if a.kind == ASSUMED else Index(((a, 1),), 0), n) for a, n in index.terms]
    return weighted_sum(parts, index.offset)


def leaves(index: Index) -> Iterator[Atom]:
    """The axes and run-time values that an index depends on."""
    for atom, _ in index.terms:
        if atom.kind <= VALUE:
            yield atom
        else:
            yield from leaves(atom.source)


def axis_stride(index: Index, axis: int) -> int:
    for atom, factor in index.terms:
        if atom.kind == AXIS and atom.source == axis:
            return factor
    return 0


def show(index: Index) -> str:
    def atom_text(atom: Atom) -> str:
        if atom.kind <= VALUE:
            return f"{'i' if atom.kind == AXIS else 'v'}{atom.source}"
        operation = {ASSUMED: "", QUOTIENT: f"//{atom.scale}", REMAINDER: f"%{atom.scale}"}[atom.kind]
        return f"(({show(atom.source)}){operation})"

    parts = [atom_text(atom) + ("" if factor == 1 else f"*{factor}") for atom, factor in index.terms]
    return " + ".join(parts + [str(index.offset)] * (index.offset != 0 or not parts))
