"""Eager operations on large arrays, which go to the compiler because NumPy has one thread and no pool of memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._backends import dispatch
from cotan._core import hooks
from cotan._core.config import settings
from cotan._core.primitive import Primitive
from cotan._core.staging import trace_closed
from cotan._core.trace import eval_trace, set_current_trace

# Compiled code may round differently from NumPy. So that a repeated operation repeats its result, only size decides
# for those; exact ones are also compiled at smaller sizes, once they have been seen often enough to pay for it.
_ALWAYS, _REPEATED, _REPETITIONS = 1 << 20, 1 << 16, 16
_EXACT = frozenset(
    "add add_any sub mul div neg abs max min sqrt square eq ne lt le gt ge and or xor not select_n "
    "convert_element_type broadcast_in_dim transpose pad concatenate gather reduce_max reduce_min".split()
)
_INEXACT = frozenset(
    "reduce_sum dot_general conv_general_dilated scatter-add cumsum reduce_window_sum select_and_scatter_add".split()
)
_KEPT = 1024
_seen: dict[Any, Any] = {}  # a count, and then a jaxpr


def accelerate(
    primitive: Primitive, values: Sequence[np.ndarray], avals: Sequence[Any], params: dict[str, Any], out: Any
) -> np.ndarray | None:
    """An operation's result from compiled code, or None if it should run on NumPy."""
    name = primitive.name
    if primitive.multiple_results or settings.cotan_interpret or settings.jax_debug_nans or settings.jax_debug_infs:
        return None
    size = max([out.size, *[aval.size for aval in avals if name != "gather"]])
    exact = name in _EXACT and all(aval.kind in "biuf" for aval in (*avals, out))
    if size < (_REPEATED if exact else _ALWAYS) or name == "stop_gradient":
        return None
    if not (exact or name in _INEXACT or getattr(primitive, "elementwise", False)):
        return None
    key = (primitive, *avals, *params.items())
    if len(_seen) > _KEPT:
        _seen.clear()
    found = _seen.get(key, 0)
    if type(found) is int:
        if size < _ALWAYS and found < _REPETITIONS:
            _seen[key] = found + 1
            return None
        with set_current_trace(eval_trace):
            found = _seen[key] = trace_closed(lambda *args: [primitive.bind(*args, **params)], avals)
    return dispatch.executable_for(found, name=name)(values)[0]


def forget() -> None:
    _seen.clear()
    if hooks.accelerators:
        from cotan._backends import routing

        routing.forget()
