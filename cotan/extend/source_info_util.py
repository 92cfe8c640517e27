"""Where in the user's code an operation comes from, and the stack of named scopes round it."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from cotan._core import source
from cotan._core.scopes import NameStack, scopes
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


class SourceInfo(NamedTuple):
    """`traceback` is one line of the user's code, or None."""

    traceback: source.Source | None
    name_stack: NameStack

    def replace(self, *, traceback: Any = None, name_stack: NameStack | None = None) -> "SourceInfo":
        """A copy with the given fields replaced."""
        return SourceInfo(traceback or self.traceback, self.name_stack if name_stack is None else name_stack)


def new_name_stack(name: str = "") -> NameStack:
    """A stack of one scope, or an empty one."""
    return NameStack().extend(name) if name else NameStack()


def new_source_info() -> SourceInfo:
    """Source information that says nothing."""
    return SourceInfo(None, NameStack())


def current_name_stack() -> NameStack:
    """The scopes that this thread is in."""
    return scopes.names


def current() -> SourceInfo:
    """The line that is running, and the scopes round it."""
    return SourceInfo(state.source or source.user_source(), scopes.names)


def summarize(source_info: Any, num_frames: int = 1) -> str:
    """The file, line and function of a `SourceInfo`, or of an equation's `source_info`."""
    return str(getattr(source_info, "traceback", None) or "")


def register_exclusion(path: str) -> None:
    """Treat the files under `path` as a library's, so that errors blame its caller."""
    source.exclude(path)


@contextlib.contextmanager
def set_name_stack(name_stack: NameStack) -> Iterator[NameStack]:
    """A context that has exactly these scopes."""
    previous, scopes.names = scopes.names, NameStack() + name_stack
    try:
        yield scopes.names
    finally:
        scopes.names = previous


@contextlib.contextmanager
def extend_name_stack(name: str) -> Iterator[NameStack]:
    """A context with one more scope."""
    with set_name_stack(scopes.names.extend(name)) as names:
        yield names


@contextlib.contextmanager
def transform_name_stack(name: str) -> Iterator[NameStack]:
    """A context with one more transformation."""
    with set_name_stack(scopes.names.transform(name)) as names:
        yield names


def reset_name_stack() -> contextlib.AbstractContextManager[NameStack]:
    """A context with no scopes."""
    return set_name_stack(NameStack())


@contextlib.contextmanager
def user_context(traceback: source.Source | None, *, name_stack: NameStack | None = None) -> Iterator[None]:
    """A context whose equations are blamed on this line. An interpreter uses it to keep an equation's origin."""
    previous, state.source = state.source, traceback or state.source
    try:
        with set_name_stack(scopes.names if name_stack is None else name_stack):
            yield
    finally:
        state.source = previous
