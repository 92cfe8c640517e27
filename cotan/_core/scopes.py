"""Named scopes: the stack of them that a thread is in, and their record in equations."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from cotan._core.source import Source
from cotan._core.trace import state


class _Entry(NamedTuple):
    name: str
    is_transform: bool


class NameStack:
    """Named scopes and transformations, outermost first. It prints as a path, such as `model/jvp(layer)`."""

    def __init__(self, stack: tuple[_Entry, ...] = ()) -> None:
        self.stack = tuple(stack)

    def extend(self, name: str) -> "NameStack":
        """This stack with one more scope."""
        return NameStack((*self.stack, _Entry(name, False)))

    def transform(self, transform_name: str) -> "NameStack":
        """This stack with one more transformation, which wraps the name of the next scope."""
        return NameStack((*self.stack, _Entry(transform_name, True)))

    def __len__(self) -> int:
        return len(self.stack)

    def __add__(self, other: Any) -> "NameStack":
        return NameStack(self.stack + getattr(other, "stack", other))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NameStack) and self.stack == other.stack

    def __hash__(self) -> int:
        return hash(self.stack)

    def __str__(self) -> str:
        parts: list[str] = []
        for name, is_transform in reversed(self.stack):
            parts.append(f"{name}({parts.pop() if parts else ''})" if is_transform else name)
        return "/".join(reversed(parts))


class _Scopes(threading.local):
    names = NameStack()


scopes = _Scopes()


class _ScopedSource(Source):
    """The source of an equation in the scope `name`. `inner` is its source within that scope."""

    name: str
    inner: Source

    @property
    def name_stack(self) -> Any:
        return NameStack().extend(self.name) + self.inner.name_stack


def _programs() -> Iterator[list[Any]]:
    """The equations so far of every program that is being recorded."""
    trace = state.trace
    while trace is not None:
        if hasattr(trace, "eqns"):
            yield trace.eqns
        trace = trace.parent_trace


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Label a block of operations. The label changes no result, and is in each equation's `source_info.name_stack`."""
    if not isinstance(name, str):
        raise TypeError(f"named_scope name argument must be a string, got {name!r}.")
    starts = [(eqns, len(eqns)) for eqns in _programs()]
    outer, scopes.names = scopes.names, scopes.names.extend(name)
    try:
        yield
    finally:
        scopes.names = outer
    # Labelling afterwards keeps scopes out of the cost of recording an equation.
    for eqns, start in starts:
        for eqn in eqns[start:]:
            if (inner := eqn.source_info) is not None:
                eqn.source_info = scoped = tuple.__new__(_ScopedSource, inner)
                scoped.name, scoped.inner = name, inner
