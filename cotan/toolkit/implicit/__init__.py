"""Implicit arrays: objects that stand for an array, and that a function can use without the array being formed."""

from cotan.toolkit.implicit import _calls as _calls
from cotan.toolkit.implicit._array import ArrayValue, ImplicitArray, aux_field, materialize_nested
from cotan.toolkit.implicit._constant import SymbolicConstant
from cotan.toolkit.implicit._handlers import primitive_handler
from cotan.toolkit.implicit._trace import use_implicit_args

__all__ = [
    "ArrayValue",
    "ImplicitArray",
    "SymbolicConstant",
    "aux_field",
    "materialize_nested",
    "primitive_handler",
    "use_implicit_args",
]
