"""Abstract values, tracers and jaxprs, for code that works on traced programs."""

from typing import Any, TypeAlias

from cotan._core.avals import AbstractValue, ShapedArray
from cotan._core.jaxpr import Atom, eval_jaxpr
from cotan._core.sizes import bint, max_dim, min_dim
from cotan._core.trace import Trace, Tracer, ensure_compile_time_eval, eval_trace, set_current_trace

__all__ = [
    "AbstractValue",
    "Atom",
    "ParamDict",
    "ShapedArray",
    "Trace",
    "Tracer",
    "Value",
    "bint",
    "ensure_compile_time_eval",
    "eval_context",
    "eval_jaxpr",
    "max_dim",
    "min_dim",
]

ParamDict: TypeAlias = dict[str, Any]
Value: TypeAlias = Any


def eval_context() -> set_current_trace:
    """A context in which operations are computed at once, whatever transformations are running."""
    return set_current_trace(eval_trace)
