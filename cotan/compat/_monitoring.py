"""Events that libraries report, and the listeners that hear them. Cotan reports none of its own."""

from collections.abc import Callable
from typing import Any

_Listener = Callable[..., None]


class _Channel:
    """One kind of event."""

    def __init__(self) -> None:
        self.listeners: list[_Listener] = []

    def register(self, callback: _Listener) -> None:
        self.listeners.append(callback)

    def unregister(self, callback: _Listener) -> None:
        self.listeners.remove(callback)

    def record(self, event: str, *values: Any, **labels: str | int) -> None:
        for listener in self.listeners:
            listener(event, *values, **labels)


_channels = _events, _durations, _spans, _scalars = _Channel(), _Channel(), _Channel(), _Channel()

record_event = _events.record
register_event_listener = _events.register
unregister_event_listener = _events.unregister

record_event_duration_secs = _durations.record
register_event_duration_secs_listener = _durations.register
unregister_event_duration_listener = _durations.unregister

record_event_time_span = _spans.record
register_event_time_span_listener = _spans.register
unregister_event_time_span_listener = _spans.unregister

record_scalar = _scalars.record
register_scalar_listener = _scalars.register
unregister_scalar_listener = _scalars.unregister


def clear_event_listeners() -> None:
    """Remove every listener."""
    for channel in _channels:
        channel.listeners.clear()
