"""Primitives, jaxprs and traces, for writing operations and interpreters of your own."""

import collections.abc
import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes, narrow_types
from cotan._core.array import is_array_like, typeof
from cotan._core.avals import mapped_aval, unmapped_aval
from cotan._core.errors import InconclusiveDimensionOperation, JaxprTypeError
from cotan._core.jaxpr import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from cotan._core.lazy import lazy_attributes as _lazy_attributes
from cotan._core.primitive import Effect, Primitive, no_effects
from cotan._core.source import user_source
from cotan._core.staging import DebugInfo
from cotan._core.trace import Trace, TraceTag, concrete_or_error, eval_trace, set_current_trace, state
from cotan._core.typing import DType, Params
from cotan.extend.core._calls import CallPrimitive, call_impl
from cotan.extend.core._checking import check_jaxpr
from cotan.extend.core._tokens import AbstractToken, Token
from cotan.interpreters.batching import BatchTrace

__all__ = [
    "AbstractToken", "CallPrimitive", "ClosedJaxpr", "DebugInfo", "DropVar", "Effect", "Effects",
    "InconclusiveDimensionOperation", "Jaxpr", "JaxprEqn", "JaxprTypeError", "Literal", "Primitive", "Token",
    "TraceTag", "Var", "array_types", "call_impl", "check_jaxpr", "concrete_or_error", "find_top_trace", "gensym",
    "get_opaque_trace_state", "jaxpr_as_fun", "jaxprs_in_params", "mapped_aval", "new_jaxpr_eqn", "no_effects",
    "nonempty_axis_env_DO_NOT_USE", "primal_dtype_to_tangent_dtype", "set_current_trace", "subjaxprs",
    "take_current_trace", "unmapped_aval", "unsafe_am_i_under_a_jit_DO_NOT_USE", "unsafe_am_i_under_a_vmap_DO_NOT_USE",
    "unsafe_get_axis_names_DO_NOT_USE", "valid_jaxtype",
]  # fmt: skip

_submodule = _lazy_attributes(__name__, ("primitives",))

Effects = collections.abc.Set[Effect]
array_types: set[type]


def __getattr__(name: str) -> Any:
    if name != "array_types":
        return _submodule(name)
    # Made on first use, since it needs `ml_dtypes`.
    scalars = {np.dtype(dtype).type for dtype in (*dtypes.NUMPY_KINDS, *narrow_types.KINDS)}
    return globals().setdefault(name, {np.ndarray, *scalars} - {np.void})


def gensym() -> Callable[[Any], Var]:
    """A function that makes a fresh variable of a given type."""
    return Var


def new_jaxpr_eqn(
    invars: Sequence[Any],
    outvars: Sequence[Var],
    primitive: Primitive,
    params: Params,
    effects: Iterable[Any],
    source_info: Any = None,
    ctx: Any = None,
) -> JaxprEqn:
    """An equation. Without `source_info`, it is blamed on the caller's line."""
    line = user_source() if source_info is None else source_info.traceback
    return JaxprEqn(list(invars), list(outvars), primitive, params, frozenset(effects), line)


def jaxpr_as_fun(closed_jaxpr: ClosedJaxpr, *args: Any) -> Callable[..., list[Any]]:
    """A closed jaxpr as a function from flat arguments, after any given here, to a list of results."""
    return lambda *rest: closed_jaxpr(*args, *rest)


def subjaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """The jaxprs in the parameters of a jaxpr's own equations."""
    for eqn in jaxpr.eqns:
        yield from jaxprs_in_params(eqn.params)


def valid_jaxtype(x: Any) -> bool:
    """Whether a value can be an argument of a primitive."""
    try:
        typeof(x)
    except (TypeError, ValueError):
        return False
    return is_array_like(x) or hasattr(x, "aval")


def primal_dtype_to_tangent_dtype(primal_dtype: Any) -> DType:
    """The dtype of a tangent: the same one if it is inexact, and float0 otherwise."""
    return dtypes.tangent_dtype(
        primal_dtype if isinstance(primal_dtype, dtypes.ExtendedDType) else np.dtype(primal_dtype)
    )


def find_top_trace(_: Any = None) -> Trace:
    """The trace that operations go to now."""
    return state.trace


@contextlib.contextmanager
def take_current_trace() -> Iterator[Trace]:
    """A context that gives the current trace, to be the parent of a new one, and computes until that is set."""
    current = state.trace
    with set_current_trace(eval_trace):
        yield current


def get_opaque_trace_state(convention: Any = None) -> Hashable:
    """A token that equals only those taken under the same trace."""
    return weakref.ref(state.trace)


def unsafe_am_i_under_a_jit_DO_NOT_USE() -> bool:
    """Whether operations are being recorded."""
    return state.trace.staging


def unsafe_am_i_under_a_vmap_DO_NOT_USE() -> bool:
    """Whether a `vmap` is running. A cached trace of a function does not ask again."""
    trace = state.trace
    while trace is not None and not isinstance(trace, BatchTrace):
        trace = trace.parent_trace
    return trace is not None


def unsafe_get_axis_names_DO_NOT_USE() -> list[Hashable]:
    """The names of the axes in scope."""
    return [name for name, _ in state.axes]


def nonempty_axis_env_DO_NOT_USE() -> bool:
    """Whether any named axis is in scope."""
    return bool(state.axes)
