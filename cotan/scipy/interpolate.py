"""Interpolation on grids."""

import math
from collections.abc import Sequence
from typing import Any

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.config import numpy_dtype_promotion
from cotan._core.source import with_user_line
from cotan._core.tree import register_pytree_node
from cotan._core.typing import ArrayLike
from cotan.numpy._promotion import as_array, promote_dtypes_inexact, to_inexact_array
from cotan.scipy._arguments import check_option

__all__ = ["RegularGridInterpolator"]


def _locate(grid: Array, x: Array) -> tuple[Array, Array]:
    """The cell of each point, and how far through the cell it lies."""
    if grid.size == 1:
        return jnp.zeros(x.shape, int), jnp.zeros_like(x)
    direction = jnp.sign(grid[-1] - grid[0])
    cell = jnp.clip(jnp.searchsorted(direction * grid, direction * x) - 1, 0, grid.size - 2)
    return cell, (x - grid[cell]) / (grid[cell + 1] - grid[cell])


class RegularGridInterpolator:
    """A function that interpolates `values` on a rectangular grid, by the `"linear"` or `"nearest"` method.

    `points` holds the grid's sorted coordinates along each axis. Outside it the result is `fill_value`, or is
    extrapolated if that is None. Instances are pytrees.
    """

    def __init__(
        self,
        points: Sequence[ArrayLike],
        values: ArrayLike,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: ArrayLike | None = math.nan,
    ) -> None:
        name = type(self).__name__
        check_option("method", method, "linear", "nearest")
        if bounds_error:
            raise NotImplementedError(with_user_line("Traced points cannot raise bounds errors. Test for fill_value."))
        self.method, self.bounds_error = method, bounds_error
        self.grid = tuple(as_array(name, axis) for axis in points)
        self.values = to_inexact_array(name, values)
        if [axis.shape for axis in self.grid] != [(size,) for size in self.values.shape[: len(self.grid)]]:
            shapes = [axis.shape for axis in self.grid]
            raise ValueError(
                with_user_line(f"Points of shapes {shapes} do not match values of shape {self.values.shape}.")
            )
        self.fill_value = None if fill_value is None else as_array(name, fill_value)
        if self.fill_value is not None and self.fill_value.aval.kind == "c" and self.values.aval.kind != "c":
            raise ValueError(with_user_line("A complex fill_value needs complex values."))

    def __call__(self, xi: Any, method: str | None = None) -> Array:
        """The values at points whose coordinates lie along the last axis of `xi`, or in a tuple of arrays."""
        method = self.method if method is None else method
        check_option("method", method, "linear", "nearest")
        rank = len(self.grid)
        if isinstance(xi, tuple):
            xi = xi[0] if len(xi) == 1 else jnp.stack(jnp.broadcast_arrays(*xi), -1)
        xi, *grid = promote_dtypes_inexact(xi, *self.grid, name=type(self).__name__)
        xi = xi.reshape(-1, rank) if xi.ndim < 2 else xi
        if xi.shape[-1] != rank:
            raise ValueError(
                with_user_line(f"The grid has {rank} axes, but the points have {xi.shape[-1]} coordinates.")
            )
        coordinates = [xi[..., axis] for axis in range(rank)]
        located = list(map(_locate, grid, coordinates))
        spread = (..., *[None] * (self.values.ndim - rank))

        def blend(indices: tuple[Array, ...]) -> Array:
            if len(indices) == rank:
                return self.values[indices]
            cell, fraction = located[len(indices)]
            if method == "nearest":
                return blend((*indices, jnp.where(fraction <= 0.5, cell, cell + 1)))
            with numpy_dtype_promotion("standard"):  # The values may be complex.
                return (1 - fraction[spread]) * blend((*indices, cell)) + fraction[spread] * blend((*indices, cell + 1))

        result = blend(())
        if self.fill_value is None:
            return result
        outside = jnp.stack([(x < axis.min()) | (x > axis.max()) for axis, x in zip(grid, coordinates)]).any(0)
        return jnp.where(outside[spread], self.fill_value, result)


def _rebuild(method: str, arrays: Sequence[Any]) -> RegularGridInterpolator:
    # The leaves of a pytree may be anything, so they are not checked.
    interpolator = object.__new__(RegularGridInterpolator)
    interpolator.grid, interpolator.values, interpolator.fill_value = arrays
    interpolator.method, interpolator.bounds_error = method, False
    return interpolator


register_pytree_node(RegularGridInterpolator, lambda f: ((f.grid, f.values, f.fill_value), f.method), _rebuild)
