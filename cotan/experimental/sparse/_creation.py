"""Empty, identity and random sparse arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cotan import numpy as jnp
from cotan import random
from cotan._core.array import Array
from cotan._core.typing import Shape
from cotan._transforms.vmap import vmap
from cotan.experimental.sparse._base import JAXSparse, check_layout, checked_shape, refuse
from cotan.experimental.sparse._batched import checked_index_dtype, static_nse
from cotan.experimental.sparse._bcoo import BCOO, bcoo_fromdense, packed
from cotan.experimental.sparse._bcsr import BCSR
from cotan.experimental.sparse._entries import Entries, fitting, unravel
from cotan.experimental.sparse._matrices import COO, CSR


def _split_shape(shape: Shape, n_batch: int, n_dense: int) -> tuple[Shape, Shape, Shape]:
    check_layout(shape, n_batch, n_dense)
    return shape[:n_batch], shape[n_batch : len(shape) - n_dense], shape[len(shape) - n_dense :]


def _in_format(mat: BCOO, name: str) -> JAXSparse:
    if name not in ("bcoo", "bcsr", "coo", "csr", "csc"):
        refuse(ValueError, f"sparse_format must be 'bcoo', 'bcsr', 'coo', 'csr' or 'csc', got {name!r}.")
    if name == "bcoo":
        return mat
    if mat.n_sparse != 2 or (name != "bcsr" and mat.ndim != 2):
        refuse(ValueError, f"{name.upper()} must have ndim=2 sparse axes; got {mat}. Use 'bcoo'.")
    if name == "coo":
        return COO((mat.data, *mat.indices.T), shape=mat.shape, rows_sorted=True, cols_sorted=True)
    rows = BCSR.from_bcoo(mat.T if name == "csc" else mat)
    if name == "bcsr":
        return rows
    plain = CSR((rows.data, rows.indices, rows.indptr), shape=rows.shape)
    return plain.T if name == "csc" else plain


def _empty(shape: Shape, dtype: Any, index_dtype: Any, n_batch: int = 0, n_dense: int = 0, nse: int = 0) -> BCOO:
    batch, sparse, dense = _split_shape(shape, n_batch, n_dense)
    places = jnp.zeros((*batch, static_nse(nse)), "int32")
    data = jnp.zeros(places.shape + dense, dtype)
    return packed(Entries(data, (places,) * len(sparse), places > 0, shape, index_dtype), True, True)


def empty(
    shape: Sequence[int], dtype: Any = None, index_dtype: Any = "int32", sparse_format: str = "bcoo", **kwargs: Any
) -> Any:
    """A sparse array of zeros. BCOO and BCSR also take `n_batch`, `n_dense` and `nse`."""
    return _in_format(_empty(checked_shape(shape), dtype, checked_index_dtype(index_dtype), **kwargs), sparse_format)


def _eye(shape: Shape, k: int, dtype: Any, index_dtype: Any, n_batch: int = 0, n_dense: int = 0) -> BCOO:
    _split_shape(shape, n_batch, n_dense)
    length = min(shape[0] + min(k, 0), shape[1] - max(k, 0))
    if length <= 0:
        return _empty(shape, dtype, index_dtype, n_batch, n_dense)
    if n_dense or n_batch == 2:
        nse = 1 if n_batch + n_dense == 2 else length
        dense = jnp.eye(shape[0], shape[1], k, dtype)
        return bcoo_fromdense(dense, nse=nse, n_batch=n_batch, n_dense=n_dense, index_dtype=index_dtype)
    rows = jnp.arange(shape[0])[:, None] if n_batch else jnp.arange(length) - min(k, 0)
    valid = (rows + k >= 0) & (rows + k < shape[1])
    return packed(
        Entries(jnp.ones(rows.shape, dtype), (rows, rows + k)[n_batch:], valid, shape, index_dtype), True, True
    )


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    **kwargs: Any,
) -> Any:
    """A sparse `N` by `M` matrix with ones on diagonal `k`. BCOO also takes `n_batch` and `n_dense`."""
    shape = checked_shape((N, N if M is None else M))
    return _in_format(_eye(shape, int(k), dtype, checked_index_dtype(index_dtype), **kwargs), sparse_format)


def random_bcoo(
    key: Array,
    shape: Sequence[int],
    *,
    dtype: Any = float,
    indices_dtype: Any = None,
    nse: float = 0.2,
    n_batch: int = 0,
    n_dense: int = 0,
    unique_indices: bool = True,
    sorted_indices: bool = False,
    generator: Callable[..., Array] = random.uniform,
    **kwargs: Any,
) -> BCOO:
    """Values from `generator(key, shape, dtype, **kwargs)` at random positions. An `nse` below 1 is a fraction."""
    sizes = checked_shape(shape)
    batch, sparse, dense = _split_shape(sizes, n_batch, n_dense)
    room = math.prod(sparse)
    if not 0 <= nse <= room:
        refuse(ValueError, f"got nse={nse}, expected to be between 0 and {room}.")
    count = math.ceil(nse * room) if nse < 1 else int(nse)
    index_dtype = checked_index_dtype(int if indices_dtype is None else indices_dtype)
    fitting(index_dtype, room)
    keys = random.split(key, math.prod(batch) + 1)
    data = generator(keys[0], shape=(*batch, count, *dense), dtype=dtype, **kwargs)
    flat = vmap(lambda own: random.choice(own, room, (count,), replace=not unique_indices))(keys[1:])
    flat = flat.reshape(*batch, count)
    mat = packed(Entries(data, unravel(flat, sparse), jnp.ones(flat.shape, bool), sizes, index_dtype))
    return mat.sort_indices() if sorted_indices else mat
