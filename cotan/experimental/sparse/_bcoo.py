"""`BCOO`, the general sparse format: making one, reading it, and changing how it is stored."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import warn
from cotan._core.typing import ArrayLike
from cotan.experimental.sparse import _layout, _ordering, _primitives
from cotan.experimental.sparse._base import SparseEfficiencyError, SparseEfficiencyWarning, check_layout, refuse
from cotan.experimental.sparse._batched import Batched, checked_index_dtype, fromdense_params, register, static_nse
from cotan.experimental.sparse._entries import Entries, check_buffers, fitting, unpack


class BCOO(Batched):
    """A sparse array that lists the coordinates of its entries.

    `indices` has the shape `(*batch, nse, n_sparse)` and `data` has `(*batch, nse, *dense)`; a batch axis of size 1 in
    either is shared. Entries at one position add up, and an entry whose index is out of range is padding.
    """

    _buffers = ("data", "indices")

    def __init__(
        self, args: Sequence[Any], *, shape: Sequence[int], indices_sorted: bool = False, unique_indices: bool = False
    ) -> None:
        super().__init__(args, shape=shape)
        self.data, self.indices = map(jnp.asarray, args)
        self.indices_sorted, self.unique_indices = indices_sorted, unique_indices
        check_buffers(self.data, self.indices, self.shape)

    @property
    def nse(self) -> int:
        return self.indices.shape[-2]

    @property
    def n_batch(self) -> int:
        return self.indices.ndim - 2

    @property
    def n_sparse(self) -> int:
        return self.indices.shape[-1]

    def _entries(self) -> Entries:
        return unpack(self.data, self.indices, self.shape)

    @classmethod
    def fromdense(
        cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32, n_dense: int = 0, n_batch: int = 0
    ) -> "BCOO":
        """The nonzero elements of an array. Under `jit`, give `nse`: they are cut or padded to that many."""
        return bcoo_fromdense(mat, nse=nse, index_dtype=index_dtype, n_dense=n_dense, n_batch=n_batch)

    @classmethod
    def from_scipy_sparse(cls, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> "BCOO":
        """A SciPy sparse matrix or array, in any of its formats."""
        coo = mat.tocoo()
        dtype = fitting(checked_index_dtype(index_dtype or np.int32), max(coo.shape))
        made = cls((coo.data, np.column_stack(coo.coords).astype(dtype)), shape=coo.shape)
        return made.update_layout(n_batch=n_batch, n_dense=n_dense, on_inefficient=None)

    def todense(self) -> Array:
        """The same values as an ordinary array."""
        return bcoo_todense(self)

    def sort_indices(self) -> "BCOO":
        """The same array with its entries in row-major order."""
        return bcoo_sort_indices(self)

    def sum_duplicates(self, nse: int | None = None, remove_zeros: bool = True) -> "BCOO":
        """The same array with one entry at each position, in order. Under `jit`, give the `nse` of the result."""
        return bcoo_sum_duplicates(packed(_ordering.without_zeros(self._entries())) if remove_zeros else self, nse)

    def update_layout(
        self, *, n_batch: int | None = None, n_dense: int | None = None, on_inefficient: str | None = "error"
    ) -> "BCOO":
        """The same array with other numbers of batch and dense axes. See `bcoo_update_layout`."""
        return bcoo_update_layout(self, n_batch=n_batch, n_dense=n_dense, on_inefficient=on_inefficient)


register(BCOO)


def assembled(buffers: Sequence[Array], shape: Sequence[int], ordered: bool = False, unique: bool = False) -> BCOO:
    nse, n_sparse = buffers[1].shape[-2:]
    # With no sparse axis there is no index to mark padding with, so it counts as a duplicate that holds zero.
    return BCOO(buffers, shape=shape, indices_sorted=ordered, unique_indices=unique and (n_sparse > 0 or nse <= 1))


def packed(entries: Entries, ordered: bool = False, unique: bool = False) -> BCOO:
    return assembled(entries.packed(), entries.shape, ordered, unique)


def entries_of(mat: Any) -> Entries:
    return checked(mat)._entries()


def checked(mat: Any) -> BCOO:
    if not isinstance(mat, BCOO):
        refuse(TypeError, f"Expected a BCOO array, got {type(mat).__name__}. Make one with BCOO.fromdense.")
    return mat


def bcoo_todense(mat: BCOO) -> Array:
    """A BCOO array as an ordinary one."""
    return _primitives.bcoo_todense_p.bind(checked(mat).data, mat.indices, spinfo=mat._info)


def bcoo_fromdense(
    mat: ArrayLike, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0, index_dtype: Any = np.int32
) -> BCOO:
    """The nonzero elements of an array. Under `jit`, give `nse`: they are cut or padded to that many."""
    dense = jnp.asarray(mat)
    params = fromdense_params(dense, nse, index_dtype, n_batch=n_batch, n_dense=n_dense)
    return assembled(_primitives.bcoo_fromdense_p.bind(dense, **params), dense.shape, True, True)


def bcoo_extract(sparr: BCOO, arr: ArrayLike, *, assume_unique: bool | None = None) -> BCOO:
    """The elements of `arr` at the entries of `sparr`. A repeated position gets zero, unless `assume_unique`."""
    dense = jnp.asarray(arr)
    if checked(sparr).shape != dense.shape:
        refuse(ValueError, f"bcoo_extract needs equal shapes, got {sparr.shape} and {dense.shape}.")
    unique = sparr.unique_indices if assume_unique is None else bool(assume_unique)
    return sparr._replace(data=_primitives.bcoo_extract_p.bind(sparr.indices, dense, assume_unique=unique))


def bcoo_sort_indices(mat: BCOO) -> BCOO:
    """The same array with its entries in row-major order."""
    buffers = _primitives.bcoo_sort_indices_p.bind(checked(mat).data, mat.indices, spinfo=mat._info)
    return assembled(buffers, mat.shape, True, mat.unique_indices)


def bcoo_sum_duplicates(mat: BCOO, nse: int | None = None) -> BCOO:
    """The same array with one entry at each position, in order, cut or padded to `nse` entries if that is given."""
    nse = static_nse(_ordering.distinct_counts(entries_of(mat)).max(initial=0) if nse is None else nse)
    buffers = _primitives.bcoo_sum_duplicates_p.bind(checked(mat).data, mat.indices, spinfo=mat._info, nse=nse)
    return assembled(buffers, mat.shape, True, True)


def bcoo_update_layout(
    mat: BCOO, *, n_batch: int | None = None, n_dense: int | None = None, on_inefficient: str | None = "error"
) -> BCOO:
    """The same array with other numbers of batch and dense axes.

    A new batch or dense axis multiplies the storage by its size. `on_inefficient` is "error", "warn" or None.
    """
    n_batch = checked(mat).n_batch if n_batch is None else operator.index(n_batch)
    n_dense = mat.n_dense if n_dense is None else operator.index(n_dense)
    if on_inefficient not in ("error", "warn", None):
        refuse(ValueError, f"on_inefficient must be 'error', 'warn' or None, got {on_inefficient!r}.")
    check_layout(mat.shape, n_batch, n_dense)
    if (n_batch, n_dense) == (mat.n_batch, mat.n_dense):
        return mat
    growth = math.prod(mat.shape[mat.n_batch : n_batch] + mat.shape[mat.ndim - n_dense : mat.ndim - mat.n_dense])
    if growth > 1 and on_inefficient is not None:
        message = (
            f"With n_batch={n_batch} and n_dense={n_dense}, {mat} needs {growth} times the storage. "
            "Pass on_inefficient=None to allow it."
        )
        if on_inefficient == "error":
            refuse(SparseEfficiencyError, message)
        warn(message, SparseEfficiencyWarning)
    return packed(_layout.with_layout(mat._entries(), n_batch, n_dense))
