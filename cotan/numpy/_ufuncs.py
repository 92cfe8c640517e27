"""The functions that are `ufunc` objects, with the fast forms of their methods."""

import functools
import math
from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy import _arithmetic, _logic, _reductions, _special
from cotan.numpy._promotion import convert, to_inexact_array, user_dtype
from cotan.numpy._reductions import keep_axes, masked, operands, start_value
from cotan.numpy._ufunc import ufunc

__all__ = [
    "add", "bitwise_and", "bitwise_or", "bitwise_xor", "logaddexp", "logaddexp2", "logical_and", "logical_or",
    "logical_xor", "maximum", "minimum", "multiply", "negative", "subtract",
]  # fmt: skip


def _cast(name: str, a: Array, dtype: DTypeLike) -> Array:
    return convert(a, a.dtype if dtype is None else user_dtype(name, dtype))


def _extreme(pick: Callable[..., Array], reduce: Callable[..., Array], running: str) -> ufunc:
    def reduction(a: Array, dtype: DTypeLike, **options: Any) -> Array:
        return reduce(_cast(pick.__name__, a, dtype), **options)

    def accumulate(a: Array, axis: int, dtype: DTypeLike) -> Array:
        if axis is None:
            raise ValueError(with_user_line("accumulate does not allow multiple axes"))
        a, axis = _cast(pick.__name__, a, dtype), canonicalize_axis(axis, a.ndim)
        return convert(getattr(lax, running)(convert(a, dtypes.int8) if a.dtype == bool else a, axis), a.dtype)

    return _binary(pick, reduce=reduction, accumulate=accumulate)


def _bitwise(function: Callable[..., Array], reduce: Callable[..., Array], identity: int) -> ufunc:
    """A ufunc on bits or, if its identity is a boolean, on truth values."""
    name, logical = function.__name__, isinstance(identity, bool)

    def reduction(a: Array, axis: Any, dtype: DTypeLike, keepdims: bool, initial: Any, where: Any) -> Array:
        a, axes, where = operands(name, a, axis, None, where)
        x = _logic.truth(a) if logical else _cast(name, a, dtype)
        if x.aval.kind not in "biu":
            raise ValueError(with_user_line(f"{name} needs integers or booleans, but got {x.dtype}."))
        result = reduce(masked(x, where, identity), axes)
        if initial is not None:
            result = function(start_value(name, initial, x.dtype), result)
        return keep_axes(_cast(name, result, dtype), axes, keepdims)

    return _binary(function, identity, reduce=reduction)


def _log_of_total(
    log_base: float, a: Array, axis: Any, dtype: DTypeLike, keepdims: bool, initial: Any, where: Any
) -> Array:
    a, axes, where = operands("logaddexp.reduce", a, axis, None, where)
    x = masked(to_inexact_array("logaddexp.reduce", _cast("logaddexp.reduce", a, dtype)), where, -math.inf)
    top = lax.stop_gradient(jnp.max(jnp.real(x), axes, initial=-math.inf))
    top = convert(jnp.where(jnp.isfinite(top), top, 0), x.dtype)
    result = top + lax.log(jnp.sum(lax.exp((x - keep_axes(top, axes)) * log_base), axes)) / log_base
    if initial is not None:
        combine = _special.logaddexp if log_base == 1 else _special.logaddexp2
        result = combine(start_value("logaddexp.reduce", initial, x.dtype), result)
    return keep_axes(result, axes, keepdims)


def _update(method: str, logical_method: str) -> Callable[..., Array]:
    def at(a: Array, indices: Any, b: ArrayLike) -> Array:
        return getattr(a.at[indices], logical_method if a.dtype == bool else method)(b)

    return at


def _binary(function: Callable[..., Any], identity: Any = None, **methods: Any) -> ufunc:
    return ufunc(function, 2, 1, identity=identity, call=function, **methods)


add = _binary(_arithmetic.add, 0, reduce=_reductions.sum, accumulate=_reductions.cumsum, at=_update("add", "max"))
multiply = _binary(
    _arithmetic.multiply, 1, reduce=_reductions.prod, accumulate=_reductions.cumprod, at=_update("multiply", "min")
)
subtract = _binary(_arithmetic.subtract, at=_update("subtract", "subtract"))
negative = ufunc(_arithmetic.negative, 1, 1, call=_arithmetic.negative)
maximum = _extreme(_arithmetic.maximum, _reductions.max, "cummax")
minimum = _extreme(_arithmetic.minimum, _reductions.min, "cummin")
bitwise_and = _bitwise(_logic.bitwise_and, lax.reduce_and, -1)
bitwise_or = _bitwise(_logic.bitwise_or, lax.reduce_or, 0)
bitwise_xor = _bitwise(_logic.bitwise_xor, lax.reduce_xor, 0)
logical_and = _bitwise(_logic.logical_and, lax.reduce_and, True)
logical_or = _bitwise(_logic.logical_or, lax.reduce_or, False)
logical_xor = _bitwise(_logic.logical_xor, lax.reduce_xor, False)
logaddexp = _binary(_special.logaddexp, -math.inf, reduce=functools.partial(_log_of_total, 1.0))
logaddexp2 = _binary(_special.logaddexp2, -math.inf, reduce=functools.partial(_log_of_total, math.log(2)))
