"""The functions that are `ufunc` objects, with the fast forms of their methods."""

from collections.abc import Callable
from typing import Any

from cotan.numpy import _arithmetic, _logic
from cotan.numpy._ufunc import ufunc

__all__ = [
    "add", "bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor", "maximum",
    "minimum", "multiply", "negative", "subtract",
]  # fmt: skip


def _binary(function: Callable[..., Any], identity: Any = None, **methods: Any) -> ufunc:
    return ufunc(function, 2, 1, identity=identity, call=function, **methods)


add = _binary(_arithmetic.add, 0)
subtract = _binary(_arithmetic.subtract)
multiply = _binary(_arithmetic.multiply, 1)
negative = ufunc(_arithmetic.negative, 1, 1, call=_arithmetic.negative)
maximum = _binary(_arithmetic.maximum)
minimum = _binary(_arithmetic.minimum)
bitwise_and = _binary(_logic.bitwise_and, -1)
bitwise_or = _binary(_logic.bitwise_or, 0)
bitwise_xor = _binary(_logic.bitwise_xor, 0)
logical_and = _binary(_logic.logical_and, True)
logical_or = _binary(_logic.logical_or, False)
logical_xor = _binary(_logic.logical_xor, False)
