"""Sums of exponentials, each shifted by its largest exponent so that none overflows."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.config import settings
from cotan._core.typing import ArrayLike
from cotan.lax._custom_derivatives import custom_jvp
from cotan.lax._traced_once import traced_once
from cotan.numpy._promotion import as_array, promote_args_inexact, to_inexact_array

Axis: TypeAlias = int | Sequence[int] | None


def _hashable(axis: Axis) -> Any:
    if axis is None or type(axis) is int:
        return axis
    return tuple(map(operator.index, axis)) if isinstance(axis, Sequence) else operator.index(axis)


def _optional(name: str, x: ArrayLike | None) -> Array | None:
    return None if x is None else as_array(name, x)


def _largest(x: Array, axis: Axis) -> Array:
    # No result depends on the shift, so it has no derivative.
    return jnp.max(lax.stop_gradient(x), axis, keepdims=True, initial=None if x.size else -math.inf)


def _probabilities(x: Array, axis: Axis) -> Array:
    weights = lax.exp(x - _largest(x, axis))
    total = jnp.sum(weights, axis, keepdims=True)
    # One division for each row is cheaper than one for each element, where the reciprocal is precise enough.
    return weights * (1 / total) if x.dtype.itemsize >= 4 else weights / total


def _masked_probabilities(x: Array, where: Array | None, axis: Axis) -> Array:
    if where is None:
        return _probabilities(x, axis)
    return jnp.where(where, _probabilities(jnp.where(where, x, -math.inf), axis), 0)


_softmax_with_rule = custom_jvp(_masked_probabilities, nondiff_argnums=(2,))


@_softmax_with_rule.defjvp
def _softmax_jvp(axis: Axis, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # This needs only the result, where the rules of the steps would also keep the exponentials and their sum.
    y, where = _softmax_with_rule(*primals, axis), primals[1]
    tangent = tangents[0] if where is None else jnp.where(where, tangents[0], 0)
    return y, y * (tangent - jnp.sum(y * tangent, axis, keepdims=True))


@traced_once
def _softmax(x: Array, where: Array | None, *, axis: Axis) -> Array:
    return (_softmax_with_rule if settings.jax_softmax_custom_jvp else _masked_probabilities)(x, where, axis)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """exp(x), scaled to sum to 1 along `axis`. Elements that `where` leaves out get 0."""
    return _softmax(to_inexact_array("softmax", x), _optional("softmax", where), axis=_hashable(axis))


@traced_once
def _log_softmax(x: Array, where: Array | None, *, axis: Axis) -> Array:
    if where is not None:
        x = jnp.where(where, x, -math.inf)
    shifted = x - _largest(x, axis)
    result = shifted - lax.log(jnp.sum(lax.exp(shifted), axis, keepdims=True))
    return result if where is None else jnp.where(where, result, -math.inf)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """log(softmax(x)), without underflow. Elements that `where` leaves out get -inf."""
    return _log_softmax(to_inexact_array("log_softmax", x), _optional("log_softmax", where), axis=_hashable(axis))


@traced_once
def _logsumexp(a: Array, b: Array | None, where: Array | None, *, axis: Axis, keepdims: bool, signed: bool) -> Any:
    if b is not None:
        a, b = jnp.broadcast_arrays(*promote_args_inexact("logsumexp", a, b))
        a = jnp.where(b != 0, a, -math.inf)  # A term of weight zero must not set the shift, or make a NaN.
    if where is not None:
        a = jnp.where(where, a, -math.inf)
    shift = _largest(jnp.real(a), axis)
    shift = jnp.where(lax.is_finite(shift), shift, 0)
    terms = lax.exp(a - shift.astype(a.dtype) if a.aval.kind == "c" else a - shift)
    total = jnp.sum(terms if b is None else terms * b, axis, keepdims=keepdims, where=None if b is None else where)
    shift = lax.reshape(shift, total.shape)
    if signed:
        return lax.log(jnp.abs(total)) + shift, jnp.sign(total)
    return lax.log(total) + (shift.astype(a.dtype) if a.aval.kind == "c" else shift)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """log(sum(b * exp(a))) along `axis`, without overflow. With `return_sign`, the log of its size, and its sign."""
    name = "logsumexp"
    a = to_inexact_array(name, a) if b is None else as_array(name, a)
    options = {"axis": _hashable(axis), "keepdims": bool(keepdims), "signed": bool(return_sign)}
    return _logsumexp(a, _optional(name, b), _optional(name, where), **options)


def logmeanexp(x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False) -> Array:
    """log(mean(exp(x))) along `axis`, without overflow."""
    total = logsumexp(x, axis, keepdims=keepdims, where=where)
    return total - lax.log(jnp.sum(jnp.ones_like(x, total.dtype), axis, keepdims=keepdims, where=where))
