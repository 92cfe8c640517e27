"""Sampling arrays between their elements."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.config import numpy_dtype_promotion
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import broadcast_together

__all__ = ["map_coordinates"]


def _inside(index: Array, size: int, mode: str) -> Array:
    """The element that stands for an index beyond the edge."""
    if mode in ("constant", "nearest") or size == 1:
        return jnp.clip(index, 0, size - 1)
    if mode == "wrap":
        return index % size
    period = 2 * size - (2 if mode == "mirror" else 0)
    index = index % period
    return jnp.minimum(index, period - (mode == "reflect") - index)


def map_coordinates(
    input: ArrayLike, coordinates: Sequence[ArrayLike], order: int, mode: str = "constant", cval: ArrayLike = 0.0
) -> Array:
    """Sample `input` at coordinates, one array for each axis, by the nearest element (`order` 0) or linearly (1).

    Beyond its edges the array is `cval` (`"constant"`), or continues by `"nearest"`, `"mirror"`, `"reflect"` or
    `"wrap"`. The first and last are SciPy's `"grid-constant"` and `"grid-wrap"`.
    """
    values = jnp.asarray(input)
    points = broadcast_together("map_coordinates", *map(jnp.asarray, coordinates))
    if len(points) != values.ndim:
        raise ValueError(
            with_user_line(f"An array of {values.ndim} axes needs as many coordinates, got {len(points)}.")
        )
    if order not in (0, 1) or mode not in ("constant", "nearest", "mirror", "reflect", "wrap"):
        raise NotImplementedError(
            with_user_line(
                "map_coordinates has orders 0 and 1, and the modes 'constant', 'nearest', 'mirror', 'reflect' and "
                f"'wrap', but got order {order} and mode {mode!r}."
            )
        )

    def sample(indices: list[Array]) -> Array:
        """Interpolate along the axes that have no index yet."""
        if len(indices) == values.ndim:
            found = values.at[tuple(_inside(i, size, mode) for i, size in zip(indices, values.shape))].get(mode="clip")
            if mode != "constant":
                return found
            within = [(index >= 0) & (index < size) for index, size in zip(indices, values.shape)]
            return jnp.where(functools.reduce(operator.and_, within, True), found, jnp.asarray(cval, values.dtype))
        point = points[len(indices)]
        if not dtypes.is_inexact(point.dtype):
            return sample([*indices, point.astype(np.int32)])
        if order == 0:
            return sample([*indices, lax.round(point).astype(np.int32)])
        below = jnp.floor(point)
        index, fraction = below.astype(np.int32), point - below
        with numpy_dtype_promotion("standard"):  # The values may be integers or complex.
            return (1 - fraction) * sample([*indices, index]) + fraction * sample([*indices, index + 1])

    result = sample([])
    if dtypes.is_integer(values.dtype) and dtypes.is_inexact(result.dtype):
        result = lax.round(result)
    return result.astype(values.dtype)
