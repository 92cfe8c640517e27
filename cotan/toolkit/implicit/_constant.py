"""`SymbolicConstant`: an array that holds one value throughout, and takes no memory."""

import dataclasses
from typing import Any

import numpy as np

import cotan
from cotan import lax
from cotan.core import ShapedArray, eval_context
from cotan.extend.core import Primitive
from cotan.toolkit.implicit._array import ArrayValue, ImplicitArray, aux_field
from cotan.toolkit.implicit._handlers import primitive_handler
from cotan.toolkit.implicit._trace import as_array

_ELEMENTWISE = [p for p in vars(lax).values() if isinstance(p, Primitive) and getattr(p, "elementwise", False)]
_VIEWS = "broadcast_in_dim dynamic_slice reshape rev slice squeeze tile transpose".split()
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # as the right operand


@dataclasses.dataclass
class SymbolicConstant(ImplicitArray):
    """`full(shape, value, dtype)`, for a number `value`. Elementwise operations and views of it stay symbolic."""

    value: Any = aux_field()

    def __post_init__(self) -> None:
        given = vars(self)
        self.shape = given["shape"] or ()
        self.dtype = cotan.typeof(self.value).dtype if given["dtype"] is None else given["dtype"]
        self.value = np.asarray(self.value).astype(self.dtype).item()

    def materialize(self) -> Any:
        return lax.full(self.shape, self.value, self.dtype)


def _result_type(primitive: Primitive, args: Any, params: dict[str, Any]) -> ShapedArray:
    return primitive.abstract_eval(*[cotan.typeof(as_array(x)) for x in args], **params)[0]


@primitive_handler(_VIEWS)
def _view(primitive: Primitive, x: SymbolicConstant, *starts: cotan.Array, **params: Any) -> Any:
    return x._with(shape=_result_type(primitive, (x, *starts), params).shape)


@primitive_handler(_ELEMENTWISE, precedence=-1)
def _elementwise(primitive: Primitive, *args: ArrayValue, **params: Any) -> Any:
    constant = [isinstance(x, SymbolicConstant) for x in args]
    if not any(constant) or primitive.multiple_results:
        return NotImplemented
    result = _result_type(primitive, args, params)
    pairs: list[tuple[Any, bool]] = list(zip(args, constant))
    if all(
        flag or (isinstance(x, cotan.Array) and not isinstance(x, cotan.core.Tracer) and not x.shape)
        for x, flag in pairs
    ):
        with eval_context():
            value = primitive.bind(*[np.array(x.value, x.dtype) if flag else x for x, flag in pairs], **params)
        return SymbolicConstant(np.asarray(value), shape=result.shape, dtype=result.dtype)
    if primitive.name in _NEUTRAL:
        for (x, _), (y, flag) in [pairs, pairs[::-1]] if primitive.name in ("add", "mul") else [pairs]:
            if flag and y.value == _NEUTRAL[primitive.name] and (x.shape, x.dtype) == (result.shape, result.dtype):
                return x
    # Next to a real array the fill costs nothing, so there is nothing to warn of.
    return primitive.bind(*[x.materialize() if flag else x for x, flag in pairs], **params)
