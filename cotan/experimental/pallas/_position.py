"""Where in the grid the kernel that is being traced is."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from cotan._core.contexts import make_user_context
from cotan._core.source import with_user_line

_current: contextvars.ContextVar[Any] = contextvars.ContextVar("grid", default=None)
# A function that asks for the grid's size must not keep the trace that it made in another grid.
_grid_in_key = make_user_context()


@contextlib.contextmanager
def inside_grid(ids: Sequence[Any], sizes: Sequence[Any]) -> Iterator[None]:
    token = _current.set((ids, sizes))
    try:
        with _grid_in_key(tuple(size if type(size) is int else None for size in sizes)):
            yield
    finally:
        _current.reset(token)


def _along(name: str, axis: int) -> tuple[Any, Any]:
    if (current := _current.get()) is None:
        raise ValueError(with_user_line(f"{name} has a meaning only inside the kernel of a pallas_call."))
    ids, sizes = current
    if not -len(ids) <= axis < len(ids):
        raise ValueError(with_user_line(f"{name}: axis {axis} is out of bounds for the grid {tuple(sizes)}."))
    return ids[axis], sizes[axis]


def program_id(axis: int) -> Any:
    """This step's position along an axis of the grid, as an int32 scalar."""
    return _along("program_id", axis)[0]


def num_programs(axis: int) -> Any:
    """The size of an axis of the grid."""
    return _along("num_programs", axis)[1]
