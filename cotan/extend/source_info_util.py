"""Where in the user's code an operation comes from, and the stack of named scopes round it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from cotan._core import source
from cotan._core.trace import state

__all__ = [
    "NameStack",
    "SourceInfo",
    "current",
    "current_name_stack",
    "extend_name_stack",
    "new_name_stack",
    "new_source_info",
    "register_exclusion",
    "reset_name_stack",
    "set_name_stack",
    "summarize",
    "transform_name_stack",
    "user_context",
]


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


class SourceInfo(NamedTuple):
    """`traceback` is one line of the user's code, or None."""

    traceback: source.Source | None
    name_stack: NameStack

    def replace(self, *, traceback: Any = None, name_stack: NameStack | None = None) -> "SourceInfo":
        """A copy with the given fields replaced."""
        return SourceInfo(traceback or self.traceback, self.name_stack if name_stack is None else name_stack)


class _Scopes(threading.local):
    names = NameStack()


_scopes = _Scopes()


def new_name_stack(name: str = "") -> NameStack:
    """A stack of one scope, or an empty one."""
    return NameStack().extend(name) if name else NameStack()


def new_source_info() -> SourceInfo:
    """Source information that says nothing."""
    return SourceInfo(None, NameStack())


def current_name_stack() -> NameStack:
    """The scopes that this thread is in."""
    return _scopes.names


def current() -> SourceInfo:
    """The line that is running, and the scopes round it."""
    return SourceInfo(state.source or source.user_source(), _scopes.names)


def summarize(source_info: Any, num_frames: int = 1) -> str:
    """The file, line and function of a `SourceInfo`, or of an equation's `source_info`."""
    return str(getattr(source_info, "traceback", None) or "")


def register_exclusion(path: str) -> None:
    """Treat the files under `path` as a library's, so that errors blame its caller."""
    source.exclude(path)


@contextlib.contextmanager
def set_name_stack(name_stack: NameStack) -> Iterator[NameStack]:
    """A context that has exactly these scopes."""
    previous, _scopes.names = _scopes.names, NameStack() + name_stack
    try:
        yield _scopes.names
    finally:
        _scopes.names = previous


@contextlib.contextmanager
def extend_name_stack(name: str) -> Iterator[NameStack]:
    """A context with one more scope."""
    with set_name_stack(_scopes.names.extend(name)) as names:
        yield names


@contextlib.contextmanager
def transform_name_stack(name: str) -> Iterator[NameStack]:
    """A context with one more transformation."""
    with set_name_stack(_scopes.names.transform(name)) as names:
        yield names


def reset_name_stack() -> contextlib.AbstractContextManager[NameStack]:
    """A context with no scopes."""
    return set_name_stack(NameStack())


@contextlib.contextmanager
def user_context(traceback: source.Source | None, *, name_stack: NameStack | None = None) -> Iterator[None]:
    """A context whose equations are blamed on this line. An interpreter uses it to keep an equation's origin."""
    previous, state.source = state.source, traceback or state.source
    try:
        with set_name_stack(_scopes.names if name_stack is None else name_stack):
            yield
    finally:
        state.source = previous
