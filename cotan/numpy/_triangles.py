"""The diagonals and triangles of matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, to_array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import dynamic_size, is_symbolic, max_dim, min_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike, Shape
from cotan.lax._convert import convert
from cotan.lax._creation import zeros
from cotan.lax._ragged import bounds
from cotan.numpy._axes import moveaxis, ravel
from cotan.numpy._conversion import placed
from cotan.numpy._creation import float_unless_given, static_int
from cotan.numpy._promotion import as_array, promote_dtypes_numeric, reject_out, user_dtype

__all__ = [
    "diag",
    "diag_indices",
    "diag_indices_from",
    "diagflat",
    "diagonal",
    "eye",
    "identity",
    "mask_indices",
    "trace",
    "tri",
    "tril",
    "tril_indices",
    "tril_indices_from",
    "triu",
    "triu_indices",
    "triu_indices_from",
    "vander",
]


def _diagonal_mask(compare: Callable[..., Array], shape: Shape, k: Any) -> Array:
    """`compare(column, row + k)` for one matrix of a stack, with as many axes as the stack has."""
    rows, columns = shape[-2:]
    ones = (1,) * (len(shape) - 2)
    row = lax.broadcasted_iota(dtypes.int32, (*ones, rows, 1), len(ones))
    column = lax.broadcasted_iota(dtypes.int32, (*ones, 1, columns), len(ones) + 1)
    most_rows, most_columns = (2**30 if is_symbolic(size) else size for size in bounds((rows, columns)))
    # Diagonals outside the matrix are all alike. Taking the nearest keeps `row + k` from overflowing.
    if type(k) is int:
        k = max(-most_rows, min(k, most_columns))
    else:
        k = as_array("k", k)
        if k.shape or k.aval.kind not in "iu":
            raise ValueError(with_user_line(f"The diagonal k must be an integer scalar, got {k.aval}."))
        limits = dtypes.iinfo(k.dtype)
        k = lax.clamp(scalar_like(k, max(-most_rows, limits.min)), k, scalar_like(k, min(most_columns, limits.max)))
    if isinstance(k, Array) or k:
        row = lax.add(row, convert(k, dtypes.int32))
    return compare(column, row)


def _matrix_shape(name: str, rows: Any, columns: Any) -> Shape:
    sizes = rows, rows if columns is None else columns
    shape = tuple(dynamic_size(size) or static_int(size, f"size given to jnp.{name}") for size in sizes)
    if any(size < 0 for size in bounds(shape)):
        raise ValueError(with_user_line(f"negative dimensions are not allowed, got {shape}"))
    return shape


def eye(N: int, M: int | None = None, k: Any = 0, dtype: DTypeLike = None, *, device: Any = None) -> Array:
    """An N by M matrix with ones on diagonal `k`, and zeros elsewhere. A positive `k` is above the main diagonal."""
    mask = _diagonal_mask(lax.eq, _matrix_shape("eye", N, M), k)
    return placed(convert(mask, float_unless_given("eye", dtype)), device)


def identity(n: int, dtype: DTypeLike = None) -> Array:
    """The n by n identity matrix."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = None) -> Array:
    """An N by M matrix with ones on and below diagonal `k`, and zeros above. `dtype` defaults to float32."""
    dtype = dtypes.float32 if dtype is None else user_dtype("tri", dtype)
    return convert(_diagonal_mask(lax.le, _matrix_shape("tri", N, M), k), dtype)


def _matrices(name: str, m: ArrayLike) -> Array:
    x = as_array(name, m)
    if x.ndim < 2:
        raise ValueError(with_user_line(f"The argument of {name} must have at least two axes, got shape {x.shape}."))
    return x


def _keep(compare: Callable[..., Array], x: Array, k: Any) -> Array:
    return lax.select_n_p.bind(_diagonal_mask(compare, x.shape, k), zeros(x.aval.update(shape=())), x)


def tril(m: ArrayLike, k: int = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    return _keep(lax.le, _matrices("tril", m), k)


def triu(m: ArrayLike, k: int = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    return _keep(lax.ge, _matrices("triu", m), k)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The elements whose index along `axis2` is that along `axis1` plus `offset`. They form the last axis."""
    x, offset = _matrices("diagonal", a), static_int(offset, "'offset' argument of jnp.diagonal")
    if canonicalize_axis(axis1, x.ndim) == canonicalize_axis(axis2, x.ndim):
        raise ValueError(with_user_line(f"axis1 and axis2 must differ, got {axis1} and {axis2}."))
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    rows, columns = x.shape[-2:]
    first_row, first_column = max_dim(-offset, 0), max_dim(offset, 0)
    count = max_dim(0, min_dim(rows - first_row, columns - first_column))
    if is_symbolic(rows, columns, offset):
        steps = lax.iota(dtypes.int32, count)
        return x[..., steps + first_row, steps + first_column]
    # With the rows laid end to end, a diagonal is a strided slice.
    start = max(offset, -offset * columns) if count else 0
    stop = start + (count - 1) * (columns + 1) + 1 if count else 0
    return lax.slice_in_dim(lax.collapse(x, -2), start, stop, columns + 1, -1)


def trace(
    a: ArrayLike, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None, out: None = None
) -> Array:
    """The sum along a diagonal. `offset` may be traced."""
    reject_out("trace", out)
    x = _matrices("trace", a)
    if isinstance(offset, Array):
        return jnp.sum(_keep(lax.eq, moveaxis(x, (axis1, axis2), (-2, -1)), offset), (-2, -1), dtype)
    return jnp.sum(diagonal(x, offset, axis1, axis2), -1, dtype)


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """A square matrix with the flattened `v` on diagonal `k`."""
    x = ravel(as_array("diagflat", v))
    return diag(convert(x, x.dtype), k)


def _spread_diagonally(x: Array, k: int) -> Array:
    columns = lax.pad(x, zeros(x.aval.update(shape=())), [(max_dim(k, 0), max_dim(-k, 0), 0)])
    return _keep(lax.eq, lax.broadcast(columns, columns.shape), k)


def diag(v: ArrayLike, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the square matrix that has a vector as that diagonal."""
    x = as_array("diag", v)
    if x.ndim not in (1, 2):
        raise ValueError(with_user_line(f"diag takes a vector or a matrix, got shape {x.shape}."))
    k = static_int(k, "'k' argument of jnp.diag")
    return _spread_diagonally(x, k) if x.ndim == 1 else diagonal(x, k)


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose columns are the first N powers of `x`, highest first unless `increasing`."""
    (x,) = promote_dtypes_numeric(x, name="vander")
    if x.ndim != 1:
        raise ValueError(with_user_line(f"vander takes a vector, got shape {x.shape}."))
    count = _matrix_shape("vander", x.size, N)[1]
    powers = lax.iota(dtypes.int32 if x.aval.kind == "f" else x.dtype, count)
    return jnp.power(x[:, None], (powers if increasing else powers[::-1])[None])


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array that has `ndim` axes of size `n`."""
    n, ndim = _matrix_shape("diag_indices", n, ndim)
    return (lax.iota(dtypes.default_int(), n),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """`diag_indices` for the shape of `arr`."""
    shape = _matrices("diag_indices_from", arr).shape
    if len(set(shape)) > 1:
        raise ValueError(with_user_line(f"All axes must have the same size, got shape {shape}."))
    return diag_indices(shape[0], len(shape))


def _triangle_indices(find: Callable[..., Any], n: Any, k: Any, m: Any) -> tuple[Array, Array]:
    rows, columns = _matrix_shape(find.__name__, n, m)
    row, column = find(rows, static_int(k, f"'k' argument of jnp.{find.__name__}"), columns)
    return to_array(row), to_array(column)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """The rows and columns of the elements on and below diagonal `k` of an n by m matrix."""
    return _triangle_indices(np.tril_indices, n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """The rows and columns of the elements on and above diagonal `k` of an n by m matrix."""
    return _triangle_indices(np.triu_indices, n, k, m)


def _only_matrix(name: str, arr: Any) -> Shape:
    shape = arr.shape if hasattr(arr, "shape") else as_array(name, arr).shape
    if len(shape) != 2:
        raise ValueError(with_user_line(f"{name} takes a matrix, got shape {shape}."))
    return shape


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, Array]:
    """`tril_indices` for the shape of `arr`."""
    rows, columns = _only_matrix("tril_indices_from", arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, Array]:
    """`triu_indices` for the shape of `arr`."""
    rows, columns = _only_matrix("triu_indices_from", arr)
    return triu_indices(rows, k, columns)


def mask_indices(n: int, mask_func: Callable[..., Array], k: int = 0, *, size: int | None = None) -> tuple[Array, ...]:
    """The indices that `mask_func(matrix, k)`, such as `triu`, keeps of an n by n matrix."""
    return jnp.nonzero(mask_func(jnp.ones((n, n)), k), size=size)
