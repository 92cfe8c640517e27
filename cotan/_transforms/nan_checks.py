"""`debug_nans` and `debug_infs`: name the operation that made a NaN or an infinity which reached a result.

A NaN that is masked before it leaves a jitted function is not an error. A `traced_once` function counts as jitted.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import scalar, typeof
from cotan._core.avals import ShapedArray
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, jaxprs_in_params, memoised
from cotan._core.primitive import Primitive, quietly
from cotan._core.source import Source, user_source
from cotan._core.staging import trace_closed
from cotan._core.trace import state
from cotan.interpreters import mlir
from cotan.lax._checks import any_inf, any_nan, raise_if
from cotan.lax._replay import DeepInterpreter

_CODE = ShapedArray((), dtypes.int32)
_NO_FAULT = scalar(np.iinfo(np.int32).max, _CODE)  # the largest code, so that `min` finds the earliest fault
_REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "neg", "stop_gradient"}
_HANDING_ON = _REARRANGING.union(
    "abs concatenate convert_element_type copy dynamic_slice dynamic_update_slice gather pad select_n slice sort split "
    "stack unstack".split()
)


def _kinds() -> list[str]:
    return ["nan"] * settings.jax_debug_nans + ["inf"] * settings.jax_debug_infs


def _error(kind: str, operation: str, source: Source | None) -> FloatingPointError:
    place = "" if source is None else f"\nAt {source}. In a backward pass, that is the line being differentiated."
    return FloatingPointError(f"invalid value ({kind}) encountered in {operation}{place}")


class _Blamed(NamedTuple):
    value: Any
    code: Any  # which fault explains the bad elements of `value`


class _Blamer(DeepInterpreter):
    """Follows each bad value from the equation that made it."""

    def __init__(self) -> None:
        self.faults: list[tuple[str, str, Source | None]] = []

    def wrap(self, array: Any) -> _Blamed:
        return _Blamed(array, _NO_FAULT)

    def unwrap(self, value: _Blamed) -> Any:
        return value.value

    def apply(self, eqn: JaxprEqn, inputs: list[_Blamed]) -> list[_Blamed]:
        if eqn.primitive is lax.scan_p:
            # Each slice of xs shares the code of the whole, and the code of ys is that of its earliest fault.
            first, length = eqn.params["num_consts"] + eqn.params["num_carry"], eqn.params["length"]
            xs = [_Blamed(x.value, lax.broadcast(x.code, (length,))) for x in inputs[first:]]
            outputs = self.enter(eqn, inputs[:first] + xs)
            return [_Blamed(x, lax.reduce_min(code, (0,)) if code.ndim else code) for x, code in outputs]
        if eqn.primitive in (lax.while_p, lax.cond_p) or (eqn.primitive in mlir.lowerings and _is_call(eqn)):
            return self.enter(eqn, inputs)
        inherited = _earliest([x.code for x in inputs])
        if eqn.primitive.name in _REARRANGING and inherited is not _NO_FAULT:
            return [_Blamed(x, inherited) for x in self.bind(eqn, inputs)]
        return [_Blamed(x, self.blame(x, inherited, eqn.primitive.name)) for x in self.bind(eqn, inputs)]

    def blame(self, x: Any, inherited: Any, operation: str) -> Any:
        code = _NO_FAULT
        if typeof(x).kind not in "fc":
            return code
        for kind in reversed(_kinds()):
            own = scalar(len(self.faults), _CODE)
            self.faults.append((kind, operation, state.source))
            culprit = own if inherited is _NO_FAULT else lax.select(lax.eq(inherited, _NO_FAULT), own, inherited)
            code = lax.select(any_nan(x) if kind == "nan" else any_inf(x), culprit, code)
        return code


def _is_call(eqn: JaxprEqn) -> bool:
    """Whether an equation only runs the jaxprs that it holds, unlike a scatter or a reduction with its combiner."""
    return eqn.primitive.multiple_results and any(jaxprs_in_params(eqn.params))


def _earliest(codes: Sequence[Any]) -> Any:
    found = _NO_FAULT
    for code in {id(code): code for code in codes if code is not _NO_FAULT}.values():
        found = code if found is _NO_FAULT else lax.min(found, code)
    return found


@memoised
def instrument(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The same program, which raises FloatingPointError if an operation puts a bad value into one of its results."""

    def checked(*args: Any) -> list[Any]:
        blamer = _Blamer()
        outputs = blamer.run(jaxpr, list(map(blamer.wrap, args)))
        # A loop keeps the code of a value that one of its lanes threw away, so look at the results once more.
        codes = [blamer.blame(x, code, "a loop") for x, code in outputs if code is not _NO_FAULT]
        code, faults = _earliest(codes), blamer.faults
        raise_if(lax.ne(code, _NO_FAULT), lambda found: _error(*faults[found]), code)
        return [x.value for x in outputs]

    return trace_closed(checked, jaxpr.in_avals)


def _holds(kind: str, arrays: Sequence[np.ndarray]) -> bool:
    test = np.isnan if kind == "nan" else np.isinf
    return any(quietly(test, x).any() for x in arrays if dtypes.kind(x.dtype) in "fc")


def check_values(primitive: Primitive, inputs: Sequence[np.ndarray], outputs: Any) -> None:
    """Object to an eager result at once, unless the primitive only handed on a bad value, which may yet be masked."""
    results = [x._numpy() for x in (outputs if primitive.multiple_results else [outputs])]
    for kind in _kinds():
        if _holds(kind, results) and not (primitive.name in _HANDING_ON and _holds(kind, inputs)):
            raise _error(kind, primitive.name, state.source or user_source())
