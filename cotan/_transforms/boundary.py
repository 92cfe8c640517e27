"""Where user code enters a transformation: checks on the function, and tracebacks without Cotan's frames."""

import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from cotan._core.config import settings
from cotan._core.source import is_user_file, with_user_line

F = TypeVar("F", bound=Callable[..., Any])
_NOTE = "Cotan's own frames are hidden. Set JAX_TRACEBACK_FILTERING=off to see them."
_TOO_DEEP = (
    "Transformations and control flow nest about 40 deep within Python's usual recursion limit. A function that calls "
    "itself inside lax.cond is traced without end: use lax.while_loop. Otherwise, see sys.setrecursionlimit."
)


class UnfilteredStackTrace(Exception):
    """With `jax_traceback_filtering="remove_frames"`, the cause of an error: it has the frames that were removed."""


def check_callable(function: Any) -> None:
    """Refuse what no transformation can take."""
    if not callable(function):
        raise TypeError(with_user_line(f"Expected a callable value, got {function!r:.200}"))
    if inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_GENERATOR:
        raise TypeError(with_user_line(f"Expected a function, got a generator function: {function}"))


def hide_own_frames(error: BaseException) -> None:
    """Leave only the user's frames in the traceback of an error that is being handled."""
    if type(error) is RecursionError and _TOO_DEEP not in getattr(error, "__notes__", ()):
        error.add_note(_TOO_DEEP)
    if settings.jax_traceback_filtering == "off":
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if settings.jax_traceback_filtering == "tracebackhide":  # pytest and IPython leave out the frames so marked
        for entry in entries:
            if not is_user_file(entry.tb_frame.f_code.co_filename):
                entry.tb_frame.f_locals["__tracebackhide__"] = True
        return
    if settings.jax_traceback_filtering == "remove_frames" and not isinstance(error.__cause__, UnfilteredStackTrace):
        whole = UnfilteredStackTrace(f"{type(error).__name__}: {error}").with_traceback(error.__traceback__)
        whole.__cause__, error.__cause__ = error.__cause__, whole
    shorter = None
    for entry in reversed(entries):
        if is_user_file(entry.tb_frame.f_code.co_filename):
            shorter = TracebackType(shorter, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = shorter
    if _NOTE not in getattr(error, "__notes__", ()):
        error.add_note(_NOTE)


def api_boundary(fun: F, **options: Any) -> F:
    """Wrap a function so that the errors that leave it show only the user's frames."""

    @functools.wraps(fun)
    def with_short_traceback(*args: Any, **kwargs: Any) -> Any:
        try:
            return fun(*args, **kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise

    return with_short_traceback  # type: ignore[return-value]


def transformed(original: Callable[..., Any], function: Callable[..., Any], description: str) -> Any:
    """`function` as users get it from a transformation: named after `original`, and behind `api_boundary`."""

    def with_short_traceback(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise

    wrapper: Any = with_short_traceback
    name = getattr(original, "__name__", None)
    wrapper.__name__ = name = name if isinstance(name, str) else "<unnamed function>"
    wrapper.__qualname__ = str(getattr(original, "__qualname__", name))
    wrapper.__module__ = getattr(original, "__module__", None)
    wrapper.__doc__ = f"{description} of {name}.\n\n{getattr(original, '__doc__', None) or ''}"
    wrapper.__wrapped__ = original
    return wrapper
