"""Primitives that only mark a call in a recorded program."""

from typing import Any

from cotan._core.array import typeof
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, consts_to_inputs
from cotan._core.primitive import Primitive
from cotan._core.staging import StagingTrace, trace_to_jaxpr
from cotan._core.trace import state
from cotan._core.typing import Params
from cotan.interpreters import _linear_util as lu
from cotan.interpreters import mlir


def call_impl(f: Any, *args: Any, **params: Any) -> Any:
    """Call a wrapped function. The parameters are the primitive's, not the function's."""
    return f.call_wrapped(*args)


def _closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, [])


class CallPrimitive(Primitive):
    """Bound with `subfuns=(wrapped function,)` and recorded with `call_jaxpr`. Transformations see through it."""

    multiple_results = call_primitive = True
    closed = False  # whether `call_jaxpr` is a `ClosedJaxpr`

    def __init__(self, name: str) -> None:
        super().__init__(name)
        mlir.lowerings[self] = lambda *args, call_jaxpr, **params: _closed(call_jaxpr)(*args)

    def get_bind_params(self, params: Params) -> Params:
        if "subfuns" in params:
            return params
        others = {name: value for name, value in params.items() if name != "call_jaxpr"}
        return others | {"subfuns": (lu.wrap_init(_closed(params["call_jaxpr"])),)}

    def bind(self, *args: Any, **params: Any) -> Any:
        params = dict(self.get_bind_params(params))
        (function,) = params.pop("subfuns")
        trace = state.trace
        if type(trace) is not StagingTrace:
            return function.call_wrapped(*args)
        jaxpr, consts = trace_to_jaxpr(function.call_wrapped, [typeof(x) for x in args])
        call = consts_to_inputs(jaxpr)
        return trace.stage(self, [*consts, *args], params | {"call_jaxpr": call if self.closed else call.jaxpr})

    def abstract_eval(self, *avals: Any, **params: Any) -> tuple[Any, frozenset[Any]]:
        jaxpr = _closed(params["call_jaxpr"])
        return jaxpr.out_avals, jaxpr.effects


call_p = CallPrimitive("call")
closed_call_p = CallPrimitive("closed_call")
closed_call_p.closed = True
