"""Python's operators on arrays. Importing this module adds them to `Array`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan.numpy import _arithmetic, _logic

__all__: list[str] = []

_OPERANDS = (Array, float, int, np.ndarray, np.generic, complex)
# Left to Python, `x == [1, 2]` would be False and `[1, 2] * x` would repeat the list.
_CONTAINERS = (list, tuple, dict, set)


def _foreign(symbol: str, *operands: Any) -> Any:
    if any(type(x) in _CONTAINERS for x in operands):
        names = " and ".join(repr(type(x).__name__) for x in operands)
        raise TypeError(with_user_line(f"unsupported operand type(s) for {symbol}: {names}. Use `asarray` first."))
    if any(type(x).__module__.startswith(("jax.", "jaxlib.")) and hasattr(x, "aval") for x in operands):
        raise TypeError(
            with_user_line(
                f"unsupported operand type(s) for {symbol}: an array of Cotan's and one of JAX's. To run a library "
                "that imports JAX, start with `python -m cotan.compat`. To convert one array, use `np.asarray`."
            )
        )
    return NotImplemented


def _operator(symbol: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Array, other: Any) -> Any:
        if isinstance(other, _OPERANDS) or hasattr(other, "__jax_array__"):
            return function(self, other)
        return _foreign(symbol, self, other)

    return forward


def _reflected(symbol: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def backward(self: Array, other: Any) -> Any:
        if isinstance(other, _OPERANDS) or hasattr(other, "__jax_array__"):
            return function(other, self)
        return _foreign(symbol, other, self)

    return backward


def _round(self: Array, ndigits: int | None = None) -> Array:
    return jnp.round(self).astype(int) if ndigits is None else jnp.round(self, ndigits)


_ARITHMETIC: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("+", _arithmetic.add),
    "sub": ("-", _arithmetic.subtract),
    "mul": ("*", _arithmetic.multiply),
    "truediv": ("/", _arithmetic.true_divide),
    "floordiv": ("//", _arithmetic.floor_divide),
    "mod": ("%", _arithmetic.remainder),
    "divmod": ("divmod", _arithmetic.divmod),
    "pow": ("**", _arithmetic.power),
    "matmul": ("@", lambda a, b: jnp.matmul(a, b)),
    "and": ("&", _logic.bitwise_and),
    "or": ("|", _logic.bitwise_or),
    "xor": ("^", _logic.bitwise_xor),
    "lshift": ("<<", _logic.left_shift),
    "rshift": (">>", _logic.right_shift),
}
_COMPARISONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "eq": ("==", _logic.equal),
    "ne": ("!=", _logic.not_equal),
    "lt": ("<", _logic.less),
    "le": ("<=", _logic.less_equal),
    "gt": (">", _logic.greater),
    "ge": (">=", _logic.greater_equal),
}
_METHODS: dict[str, Any] = {
    "neg": _arithmetic.negative,
    "pos": _arithmetic.positive,
    "abs": _arithmetic.absolute,
    "invert": _logic.invert,
    "round": _round,
    **{name: _operator(*entry) for name, entry in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"r{name}": _reflected(*entry) for name, entry in _ARITHMETIC.items()},
}
for _name, _method in _METHODS.items():
    setattr(Array, f"__{_name}__", _method)
