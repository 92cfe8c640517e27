"""The least and greatest values of integer nodes, which make most checks on a loop's indices unnecessary."""

from collections.abc import Sequence
from typing import Any

from cotan._compiler import elements, sizes

Span = tuple[int, int]


def span_of(op: str, spans: Sequence[Span], dtype: str, attr: Any) -> Span:
    """The span of an operation's result, given those of its arguments."""
    whole = low, high = elements.LIMITS[dtype]
    if op == "const":
        low = high = elements.from_bits(attr, dtype)
    elif op == "convert" and dtype != "bool":
        low, high = spans[0]
    elif op == "size":
        least, most = attr.dim.bounds()
        low, high = max(least, -sizes.MAX_VALUE), min(most, sizes.MAX_VALUE)
    elif op == "clamp":
        low, high = (max(end, 0) for end in spans[0])
        low, high = (min(low, attr), min(high, attr)) if sizes.are_known(attr) else (0, high)
    elif op == "add":
        low, high = spans[0][0] + spans[1][0], spans[0][1] + spans[1][1]
    elif op == "sub":
        low, high = spans[0][0] - spans[1][1], spans[0][1] - spans[1][0]
    elif op == "mul":
        corners = [a * b for a in spans[0] for b in spans[1]]
        low, high = min(corners), max(corners)
    elif op in ("min", "max"):
        low, high = map(min if op == "min" else max, *spans)
    elif op == "select":
        low, high = min(spans[1][0], spans[2][0]), max(spans[1][1], spans[2][1])
    elif op == "and" and any(least >= 0 for least, _ in spans):
        low, high = 0, min(greatest for least, greatest in spans if least >= 0)
    elif op in ("div", "rem") and spans[0][0] >= 0 and spans[1][0] > 0:
        low, high = 0, spans[0][1] // spans[1][0] if op == "div" else spans[1][1] - 1
    elif op == "shift_right_logical" and spans[0][0] >= 0 and spans[1][0] >= 0:
        low, high = 0, spans[0][1] >> spans[1][0]
    # A result that may have wrapped round could be anything.
    return (low, high) if whole[0] <= low and high <= whole[1] else whole


def compare(op: str, a: Span, b: Span) -> bool | None:
    """The result of a comparison, if the spans settle it."""
    if op in ("gt", "ge"):
        op, a, b = "l" + op[1], b, a
    if op in ("eq", "ne"):
        return op == "ne" if a[1] < b[0] or b[1] < a[0] else None
    slack = op == "le"
    return True if a[1] < b[0] + slack else False if a[0] >= b[1] + slack else None
