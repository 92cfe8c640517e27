"""Spans that the user adds to a trace."""

import functools
from collections.abc import Callable
from typing import Any

from cotan._backends.cpu.timing import now
from cotan._core import events
from cotan._core.source import user_source, with_user_line
from cotan._core.staging import function_name


class TraceAnnotation:
    """A context that appears in the trace as `name`, with the keyword arguments as its details."""

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(with_user_line(f"The name of an annotation must be a string, not {name!r}."))
        self._name, self._details = name, kwargs
        self._starts: list[int] = []

    def __enter__(self) -> "TraceAnnotation":
        if events.recorder is not None:
            self._starts.append(now())
        return self

    def __exit__(self, *error: object) -> None:
        if self._starts:
            start, recorder = self._starts.pop(), events.recorder
            if recorder is not None and start >= recorder.start:
                details = {key: str(value) for key, value in self._details.items()}
                recorder.add("annotation", self._name, start, now(), {"source": user_source()} | details)

    def set_metadata(self, **kwargs: Any) -> None:
        """Add details, up to the end of the context."""
        self._details.update(kwargs)

    @staticmethod
    def is_enabled() -> bool:
        """Whether a trace is being recorded."""
        return events.recorder is not None


class StepTraceAnnotation(TraceAnnotation):
    """An annotation for one step of a loop. Give it the step's number as `step_num`."""


def annotate_function(func: Callable[..., Any], name: str | None = None, **kwargs: Any) -> Callable[..., Any]:
    """`func`, with each call in a `TraceAnnotation` that has `name`, or else the function's."""
    label = name or getattr(func, "__qualname__", None) or function_name(func)

    @functools.wraps(func)
    def annotated(*arguments: Any, **keywords: Any) -> Any:
        if events.recorder is None:
            return func(*arguments, **keywords)
        with TraceAnnotation(label, **kwargs):
            return func(*arguments, **keywords)

    return annotated
