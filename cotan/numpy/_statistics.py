"""Weighted averages, covariance and correlation."""

import math
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.dtypes import accumulator
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy._promotion import as_array, convert, promote_dtypes_inexact, user_dtype
from cotan.numpy._reductions import Axis, reduced_axes

__all__ = ["average", "corrcoef", "cov"]


def aligned_weights(name: str, a: Array, weights: ArrayLike, axis: Axis) -> Array:
    """Weights for all of `a`, or for its reduced axes alone, in a shape that broadcasts against it."""
    weights = as_array(name, weights)
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise ValueError(with_user_line(f"{name}: give an axis, since a is {a.shape} and weights are {weights.shape}."))
    axes = reduced_axes(name, axis, a.ndim)
    if weights.shape != tuple(a.shape[i] for i in axes):
        raise ValueError(with_user_line(f"{name}: weights {weights.shape} do not fit axis {axis} of shape {a.shape}."))
    weights = lax.transpose(weights, tuple(np.argsort(axes).tolist()))
    return weights.reshape([size if i in axes else 1 for i, size in enumerate(a.shape)])


def average(
    a: ArrayLike, axis: Axis = None, weights: ArrayLike = None, returned: bool = False, keepdims: bool = False
) -> Any:
    """The weighted mean over `axis`; with `returned`, also the sum of the weights."""
    a = as_array("average", a)
    axes = reduced_axes("average", axis, a.ndim)
    total: ArrayLike
    if weights is None:
        result, total = jnp.mean(a, axes, keepdims=keepdims), math.prod(a.shape[i] for i in axes)
    else:
        a, weights = promote_dtypes_inexact(a, aligned_weights("average", a, weights, axis))
        wide, weights = (convert(x, accumulator(a.dtype)) for x in (a, weights))
        total = jnp.sum(weights, axes, keepdims=keepdims)
        result = convert(jnp.sum(wide * weights, axes, keepdims=keepdims) / total, a.dtype)
    return (result, jnp.broadcast_to(convert(total, result.dtype), result.shape)) if returned else result


def _variables(x: Array, name: str, transpose: bool) -> Array:
    """A matrix with a row for each variable."""
    if x.ndim > 2:
        raise ValueError(with_user_line(f"{name} has more than 2 dimensions: its shape is {x.shape}."))
    return x.T if transpose and x.ndim == 2 else jnp.atleast_2d(x)


def _sample_weights(name: str, weights: ArrayLike, data: Array) -> Array:
    weights = as_array("cov", weights)
    if weights.shape != data.shape[1:]:
        raise RuntimeError(with_user_line(f"cov needs {name} of shape {data.shape[1:]}, got {weights.shape}."))
    if name == "fweights" and weights.aval.kind not in "iu":
        raise TypeError(with_user_line(f"fweights are counts, so they must be integers; got {weights.dtype}."))
    return convert(jnp.abs(weights), data.dtype)


def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    dtype: DTypeLike = None,
) -> Array:
    """The covariance matrix of the rows of `m` and `y`, or of their columns.

    `fweights` say how often each observation occurred, and `aweights` how much each is trusted.
    """
    arrays = promote_dtypes_inexact(*([m] if y is None else [m, y]), name="cov")
    dtype = arrays[0].dtype if dtype is None else user_dtype("cov", dtype)
    if not dtypes.is_inexact(dtype):
        raise ValueError(with_user_line(f"cov: dtype must be a float or complex type; got {dtype}."))
    parts = [_variables(arrays[0], "m", not rowvar)]
    if y is not None:
        parts.append(_variables(arrays[1], "y", not rowvar and len(jnp.atleast_2d(arrays[1])) != 1))
    data = jnp.concatenate(parts).astype(accumulator(dtype))
    ddof = int(not bias) if ddof is None else ddof

    if fweights is None and aweights is None:
        weighted = centered = data - jnp.mean(data, 1, keepdims=True)
        freedom = data.shape[1] - ddof
    else:
        trust = 1 if aweights is None else _sample_weights("aweights", aweights, data)
        weights: Any = trust if fweights is None else trust * _sample_weights("fweights", fweights, data)
        total = jnp.sum(weights)
        centered = data - jnp.sum(data * weights[None], 1, keepdims=True) / total
        weighted, freedom = centered * weights[None], total - ddof * jnp.sum(weights * trust) / total
    result = jnp.matmul(centered, jnp.conj(weighted).T) / freedom
    return convert(result if data.shape[1] else result * math.nan, dtype).squeeze()


def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, dtype: DTypeLike = None) -> Array:
    """Pearson's correlation between each pair of the variables that `cov` would take."""
    covariance = cov(x, y, rowvar, dtype=dtype)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = convert(lax.sqrt(jnp.real(jnp.diagonal(covariance))), covariance.dtype)
    result = covariance / spread[:, None] / spread[None, :]
    # Rounding can take a perfect correlation past 1.
    if result.aval.kind == "c":
        return lax.complex(jnp.clip(lax.real(result), -1, 1), jnp.clip(lax.imag(result), -1, 1))
    return jnp.clip(result, -1, 1)
