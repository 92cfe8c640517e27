"""`ds`, an index entry that is like a slice but may start at a traced position."""

from typing import Any

from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer
from cotan._core.tree import register_pytree_node
from cotan.numpy._creation import static_int


class Slice:
    """`size` elements, `stride` apart, from `start`."""

    __slots__ = ("start", "size", "stride")

    def __init__(self, start: Any, size: int, stride: int = 1) -> None:
        self.start = start
        self.size, self.stride = static_int(size, "size of a Slice"), static_int(stride, "stride of a Slice")
        if self.size < 0 or self.stride < 1:
            raise ValueError(with_user_line(f"A Slice needs size >= 0 and stride >= 1, got {size} and {stride}."))

    @property
    def is_dynamic_start(self) -> bool:
        return isinstance(self.start, Tracer)

    def __eq__(self, other: object) -> bool:
        same_extent = isinstance(other, Slice) and (self.size, self.stride) == (other.size, other.stride)
        return same_extent and bool(self.start == other.start)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.start, self.size, self.stride))

    def __repr__(self) -> str:
        return f"Slice(start={self.start}, size={self.size}, stride={self.stride})"


def _flatten(span: Slice) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if isinstance(span.start, Array):
        return (span.start,), (span.size, span.stride)
    return (), (span.start, span.size, span.stride)


register_pytree_node(Slice, _flatten, lambda static, leaves: Slice(*leaves, *static))


def ds(start: Any, size: int | None = None, stride: int | None = None) -> Any:
    """An index for `size` elements from `start`, which may be traced. `ds(n)` is the first n, and `ds(None)` all.

    A window that does not fit is out of bounds as a whole: reading moves it inside, and an update drops it.
    """
    if start is None:
        return slice(None)
    start, size = (0, start) if size is None else (start, size)
    return Slice(start, size, 1 if stride is None else stride)
