"""The check behind `jax_check_tracer_leaks`."""

import gc
import types
from typing import Any

from cotan._core import errors
from cotan._core.source import with_user_line
from cotan._core.trace import Trace, Tracer


def _tracers_of(trace: Trace) -> list[Tracer]:
    return [x for x in gc.get_referrers(trace) if isinstance(x, Tracer) and x._trace is trace]


def _describe_holder(holder: Any, tracer: Tracer) -> str:
    if type(holder) is dict:
        return next((f"a dictionary or an object, under {key!r}" for key, x in holder.items() if x is tracer), "a dict")
    return "a closure" if type(holder) is types.CellType else f"a {type(holder).__name__}"


def check_leaks(trace: Trace) -> None:
    """Raise if anything still holds a tracer of a trace that has ended. The caller must hold none itself."""
    if not _tracers_of(trace):
        return
    gc.collect()  # a tracer that only garbage holds has not leaked
    leaked = _tracers_of(trace)
    if not leaked:
        return
    tracer = leaked[0]
    holders = [x for x in gc.get_referrers(tracer) if x is not leaked and not isinstance(x, types.FrameType)]
    held_by = _describe_holder(holders[0], tracer) if holders else "a running function"
    raise errors.UnexpectedTracerError(
        with_user_line(
            f"Leaked trace {type(trace).__name__}. Leaked tracer(s): {len(leaked)}, such as a {tracer._describe()}\n"
            f"It is held by {held_by}. Return the value from the transformed function instead of storing it."
        )
    )
