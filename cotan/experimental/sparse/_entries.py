"""`Entries`, the unpacked form in which every sparse format is computed on, and its gathers and scatters."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.config import settings
from cotan._core.typing import DType, Shape
from cotan.experimental.sparse._base import check_layout, refuse


def fitting(dtype: DType, largest: int) -> DType:
    """An integer dtype that holds `largest`: this one if it can."""
    for candidate in (dtype, dtypes.int32):
        if largest <= np.iinfo(candidate).max:
            return candidate
    if not settings.jax_enable_x64 or largest >= 2**63:
        refuse(ValueError, f"A sparse index of {largest} is too large. Up to 2**63 - 1 is allowed with jax_enable_x64.")
    return dtypes.int64


def widened(column: Array, largest: int) -> Array:
    return column.astype(fitting(column.dtype, largest))


def counter(shape: Shape, axis: int) -> Array:
    return lax.broadcasted_iota(fitting(dtypes.int32, shape[axis]), shape, axis)


def masked(x: Array, keep: Array) -> Array:
    """`x`, with zeros where `keep`, which has its leading axes, is false."""
    return lax.select(lax.broadcast_in_dim(keep, x.shape, range(keep.ndim)), x, lax.full_like(x, 0))


def total(x: Array, axes: Sequence[int]) -> Array:
    """A sum that keeps the dtype."""
    if not axes:
        return x
    return lax.reduce_or(x, tuple(axes)) if x.dtype == dtypes.bool_ else lax.reduce_sum(x, tuple(axes))


def _index_vectors(columns: Sequence[Array], valid: Array) -> Array:
    return jnp.stack([jnp.where(valid, columns[0], -1), *columns[1:]], -1)


def take(x: Array, columns: Sequence[Array], valid: Array) -> Array:
    """`x[*columns]`, with zeros where `valid` is false."""
    indexed, rest = tuple(range(len(columns))), x.shape[len(columns) :]
    if not x.size or not valid.size:
        return jnp.zeros((*valid.shape, *rest), x.dtype)
    if not columns:
        return masked(lax.broadcast(x, valid.shape), valid)
    numbers = lax.GatherDimensionNumbers(tuple(range(valid.ndim, valid.ndim + len(rest))), indexed, indexed)
    sizes = (1,) * len(columns) + rest
    return lax.gather(x, _index_vectors(columns, valid), numbers, sizes, mode="fill", fill_value=0)


def accumulate(values: Array, columns: Sequence[Array], valid: Array, sizes: Shape, n_batch: int) -> Array:
    """Add up the valid values by position, along new axes of the given sizes. The first `n_batch` axes are kept."""
    if not columns:
        return total(masked(values, valid), range(n_batch, valid.ndim))
    out = jnp.zeros((*valid.shape[:n_batch], *sizes, *values.shape[valid.ndim :]), values.dtype)
    if not out.size or not values.size:
        return out
    batch, indexed = tuple(range(n_batch)), tuple(range(n_batch, n_batch + len(columns)))
    numbers = lax.ScatterDimensionNumbers(tuple(range(valid.ndim, values.ndim)), indexed, indexed, batch, batch)
    scatter = lax.scatter_max if values.dtype == dtypes.bool_ else lax.scatter_add
    return scatter(out, _index_vectors(columns, valid), values, numbers, mode="drop")


def unravel(flat: Array, sizes: Shape) -> tuple[Array, ...]:
    columns = []
    for size in reversed(sizes[1:]):
        divisor = jnp.asarray(max(size, 1), flat.dtype)
        columns.append(lax.rem(flat, divisor))
        flat = lax.div(flat, divisor)
    return (flat, *reversed(columns)) if sizes else ()


class Entries(NamedTuple):
    """The stored entries of an array whose axes are batch axes, then sparse ones, then dense ones.

    `valid` has the shape `(*batch, nse)`, which is called the grid. So has each column, which holds the positions along
    one sparse axis; `data` has the dense axes after it. What an entry holds means nothing unless it is valid.
    """

    data: Array
    columns: tuple[Array, ...]
    valid: Array
    shape: Shape
    index_dtype: DType

    @property
    def n_batch(self) -> int:
        return self.valid.ndim - 1

    @property
    def first_dense(self) -> int:
        return self.n_batch + len(self.columns)

    @property
    def n_dense(self) -> int:
        return len(self.shape) - self.first_dense

    @property
    def nse(self) -> int:
        return self.valid.shape[-1]

    @property
    def sparse_shape(self) -> Shape:
        return self.shape[self.n_batch : self.first_dense]

    def coordinates(self, axes: Sequence[int]) -> list[Array]:
        """Each entry's position along these axes, none of which is dense."""
        grid, n_batch = self.valid.shape, self.n_batch
        return [counter(grid, axis) if axis < n_batch else self.columns[axis - n_batch] for axis in axes]

    def only(self, keep: Any) -> "Entries":
        return self._replace(valid=self.valid & keep)

    def regrid(self, function: Callable[[Array], Array]) -> "Entries":
        """Rearrange the grid, with a function that leaves any further axes alone."""
        columns = tuple(map(function, self.columns))
        return self._replace(data=function(self.data), columns=columns, valid=function(self.valid))

    def reshaped_grid(self, grid: Shape) -> "Entries":
        return self.regrid(lambda x: lax.reshape(x, (*grid, *x.shape[self.valid.ndim :])))

    def broadcast_grid(self, grid: Shape, axes: Sequence[int]) -> "Entries":
        def broadcast(x: Array) -> Array:
            shape = (*grid, *x.shape[self.valid.ndim :])
            return lax.broadcast_in_dim(x, shape, (*axes, *range(len(grid), len(shape))))

        return self.regrid(broadcast)

    def packed(self) -> tuple[Array, Array]:
        """BCOO buffers, in which an entry that is not valid holds zero, just past the end of every sparse axis."""
        sizes = self.sparse_shape
        dtype = fitting(self.index_dtype, max(sizes, default=0))
        columns = [jnp.where(self.valid, widened(x, size), size).astype(dtype) for x, size in zip(self.columns, sizes)]
        indices = lax.stack(columns, self.valid.ndim) if columns else jnp.zeros((*self.valid.shape, 0), dtype)
        return masked(self.data, self.valid), indices

    def todense(self) -> Array:
        return accumulate(self.data, self.columns, self.valid, self.sparse_shape, self.n_batch)

    def read(self, dense: Array) -> Array:
        """The elements of an array of this shape at the entries."""
        return take(dense, self.coordinates(range(self.first_dense)), self.valid)


def check_batch(name: str, buffer: Any, shape: Shape, n_batch: int) -> None:
    if any(size not in (1, wanted) for size, wanted in zip(buffer.shape[:n_batch], shape)):
        refuse(ValueError, f"{name} batch dimensions not compatible for {name}.shape={buffer.shape}, shape={shape}.")


def check_indices(indices: Any, shape: Shape) -> None:
    if not dtypes.issubdtype(indices.dtype, np.integer):
        refuse(TypeError, f"Sparse indices must be integers, got {indices.dtype}.")
    if indices.ndim < 2 or indices.ndim - 2 + indices.shape[-1] > len(shape):
        refuse(
            ValueError,
            f"Indices of shape {indices.shape} do not fit an array of shape {shape}. "
            "They must have the shape (*batch, nse, n_sparse).",
        )
    check_batch("indices", indices, shape, indices.ndim - 2)


def check_data(data: Any, shape: Shape, n_batch: int, n_sparse: int, nse: int) -> None:
    expected = (*shape[:n_batch], nse, *shape[n_batch + n_sparse :])
    check_batch("data", data, shape, n_batch)
    if data.ndim != len(expected) or data.shape[n_batch:] != expected[n_batch:]:
        refuse(ValueError, f"Invalid data.shape={data.shape} for nse={nse} and shape={shape}; expected {expected}.")


def check_buffers(data: Any, indices: Any, shape: Shape) -> None:
    check_indices(indices, shape)
    check_data(data, shape, indices.ndim - 2, indices.shape[-1], indices.shape[-2])


def from_columns(data: Array, given: Sequence[Array], grid: Shape, shape: Shape, index_dtype: DType) -> Entries:
    """Entries from a user's indices: negative ones count from the end, and those out of range mark padding."""
    n_batch = len(grid) - 1
    valid = jnp.ones(grid, bool)
    columns: list[Array] = []
    for column, size in zip(given, shape[n_batch:]):
        signed = column.dtype.kind == "i"
        dtype = dtypes.int64 if column.dtype.itemsize == 8 else fitting(dtypes.int32, size)
        column = jnp.broadcast_to(column.astype(dtype), grid)
        if signed:
            column = jnp.where(column < 0, column + size, column)
        inside = (column >= 0) & (column < size)
        valid = valid & inside if columns else inside
        columns.append(column)
    data = jnp.broadcast_to(data, (*grid, *shape[n_batch + len(columns) :]))
    return Entries(data, tuple(columns), valid, shape, index_dtype)


def pattern(indices: Array, shape: Shape, data: Array | None = None) -> Entries:
    """The entries at BCOO indices. Without `data` they hold zeros."""
    check_indices(indices, shape)
    columns = [lax.index_in_dim(indices, axis, -1, keepdims=False) for axis in range(indices.shape[-1])]
    grid = (*shape[: indices.ndim - 2], indices.shape[-2])
    return from_columns(jnp.zeros((), bool) if data is None else data, columns, grid, shape, indices.dtype)


def unpack(data: Array, indices: Array, shape: Shape) -> Entries:
    check_buffers(data, indices, shape)
    return pattern(indices, shape, data)


def occupied(dense: Array, n_batch: int, n_dense: int) -> Array:
    """Which blocks of an array are not all zero, with its sparse axes flattened into one."""
    check_layout(dense.shape, n_batch, n_dense)
    flags = total(dense.astype(bool), range(dense.ndim - n_dense, dense.ndim))
    return flags.reshape(*flags.shape[:n_batch], math.prod(flags.shape[n_batch:]))


def from_dense(dense: Array, nse: int, n_batch: int, n_dense: int, index_dtype: Any) -> Entries:
    """The first `nse` blocks of each batch that are not all zero, in order."""
    flags = occupied(dense, n_batch, n_dense)
    places = counter(flags.shape, n_batch)
    counts = flags.astype(places.dtype)
    slots = lax.cumsum(counts, n_batch) - 1
    flat = accumulate(places, [slots], flags, (nse,), n_batch)
    valid = counter(flat.shape, n_batch) < total(counts, [n_batch])[..., None]
    columns = unravel(flat, dense.shape[n_batch : dense.ndim - n_dense])
    found = Entries(dense, columns, valid, dense.shape, np.dtype(index_dtype))
    return found._replace(data=found.read(dense))


def whole(dense: Array) -> Entries:
    """An array as one entry, all of whose axes are dense."""
    return Entries(dense[None], (), jnp.ones(1, bool), dense.shape, dtypes.int32)
