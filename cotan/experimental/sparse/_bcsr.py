"""`BCSR`: sparse arrays with two sparse axes, the first of which is compressed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike
from cotan.experimental.sparse import _layout, _ordering, _primitives
from cotan.experimental.sparse._arithmetic import bcoo_dot_general, dense_times_sparse
from cotan.experimental.sparse._base import is_sparse, refuse
from cotan.experimental.sparse._batched import Batched, checked_index_dtype, fromdense_params, product_params, register
from cotan.experimental.sparse._bcoo import BCOO, bcoo_sum_duplicates, entries_of, packed
from cotan.experimental.sparse._entries import Entries, fitting
from cotan.experimental.sparse._shapes import bcoo_broadcast_in_dim, bcoo_concatenate


class BCSR(Batched):
    """A sparse array in compressed rows: row `i` has the entries from `indptr[..., i]` to `indptr[..., i + 1]`.

    `indices` holds their columns. Batch axes come first in every buffer, and dense axes last in `data`.
    """

    _buffers = ("data", "indices", "indptr")

    indptr: Array

    def __init__(
        self, args: Sequence[Any], *, shape: Sequence[int], indices_sorted: bool = False, unique_indices: bool = False
    ) -> None:
        super().__init__(args, shape=shape)
        self.data, self.indices, self.indptr = map(jnp.asarray, args)
        _primitives.check_compressed(self.data, self.indices, self.indptr, self.shape)
        self.indices_sorted, self.unique_indices = indices_sorted, unique_indices

    @property
    def nse(self) -> int:
        return self.indices.shape[-1]

    @property
    def n_batch(self) -> int:
        return self.indices.ndim - 1

    @property
    def n_sparse(self) -> int:
        return 2

    def _entries(self) -> Entries:
        return _primitives.decompress(self.data, self.indices, self.indptr, self.shape)

    @classmethod
    def fromdense(
        cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32, n_dense: int = 0, n_batch: int = 0
    ) -> "BCSR":
        """The nonzero elements of an array. Under `jit`, give `nse`: they are cut or padded to that many."""
        return bcsr_fromdense(mat, nse=nse, index_dtype=index_dtype, n_dense=n_dense, n_batch=n_batch)

    @classmethod
    def from_scipy_sparse(cls, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> "BCSR":
        """A SciPy sparse matrix or array, in any of its formats."""
        if n_dense or n_batch:
            refuse(NotImplementedError, "Both axes of a BCSR matrix are sparse, so n_dense and n_batch must be 0.")
        csr = mat.tocsr()
        dtype = fitting(checked_index_dtype(index_dtype or np.int32), max(csr.nnz, csr.shape[-1]))
        return cls((csr.data, csr.indices.astype(dtype), csr.indptr.astype(dtype)), shape=csr.shape)

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> "BCSR":
        """A BCOO array that has two sparse axes, with its rows compressed."""
        entries = entries_of(arr)
        if arr.n_sparse != 2:
            refuse(NotImplementedError, f"BCSR needs n_sparse=2, but {arr} has {arr.n_sparse}. Use update_layout.")
        return cls(_primitives.compress(_ordering.in_order(entries)[0]), shape=arr.shape)

    def to_bcoo(self) -> BCOO:
        """The same entries, each with its row."""
        return packed(self._entries(), self.indices_sorted, self.unique_indices)

    def todense(self) -> Array:
        """The same values as an ordinary array."""
        return bcsr_todense(self)

    def sum_duplicates(self, nse: int | None = None, remove_zeros: bool = True) -> "BCSR":
        """The same array with one entry at each position, in order. Under `jit`, give the `nse` of the result."""
        return _from_summed(self.to_bcoo().sum_duplicates(nse, remove_zeros))


register(BCSR)


def _from_summed(mat: BCOO) -> BCSR:
    return BCSR(_primitives.compress(mat._entries()), shape=mat.shape, indices_sorted=True, unique_indices=True)


def _checked(mat: Any) -> BCSR:
    if not isinstance(mat, BCSR):
        refuse(TypeError, f"Expected a BCSR array, got {type(mat).__name__}. Make one with BCSR.fromdense.")
    return mat


def as_bcoo(x: Any) -> Any:
    return x.to_bcoo() if isinstance(x, BCSR) else x


def bcsr_todense(mat: BCSR) -> Array:
    """A BCSR array as an ordinary one."""
    return _primitives.bcsr_todense_p.bind(_checked(mat).data, mat.indices, mat.indptr, spinfo=mat._info)


def bcsr_fromdense(
    mat: ArrayLike, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0, index_dtype: Any = np.int32
) -> BCSR:
    """The nonzero elements of an array. Under `jit`, give `nse`: they are cut or padded to that many."""
    dense = jnp.asarray(mat)
    params = fromdense_params(dense, nse, index_dtype, n_batch=n_batch, n_dense=n_dense)
    return BCSR(_primitives.bcsr_fromdense_p.bind(dense, **params), shape=dense.shape)


def bcsr_extract(indices: ArrayLike, indptr: ArrayLike, mat: ArrayLike) -> Array:
    """The elements of a dense array at the entries that `indices` and `indptr` describe."""
    return _primitives.bcsr_extract_p.bind(*map(jnp.asarray, (indices, indptr, mat)))


def bcsr_sum_duplicates(mat: BCSR, nse: int | None = None) -> BCSR:
    """The same array with one entry at each position, in order, cut or padded to `nse` entries if that is given."""
    return _from_summed(bcoo_sum_duplicates(_checked(mat).to_bcoo(), nse))


def bcsr_broadcast_in_dim(
    mat: BCSR, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCSR:
    """`lax.broadcast_in_dim`. New axes in front become batch axes, and new axes at the end dense ones."""
    out = bcoo_broadcast_in_dim(_checked(mat).to_bcoo(), shape=shape, broadcast_dimensions=broadcast_dimensions)
    return BCSR.from_bcoo(packed(_layout.with_layout(out._entries(), out.n_batch, out.ndim - out.n_batch - 2)))


def bcsr_concatenate(operands: Sequence[BCSR], *, dimension: int) -> BCSR:
    """Join arrays of one dtype and layout along a batch or sparse axis."""
    return BCSR.from_bcoo(bcoo_concatenate([_checked(x).to_bcoo() for x in operands], dimension=dimension))


def bcsr_dot_general(
    lhs: Any,
    rhs: Any,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`lax.dot_general` where either operand may be sparse. If both are, the result is a BCOO array."""
    params = product_params(dimension_numbers, preferred_element_type)
    if isinstance(lhs, BCSR) and not is_sparse(rhs):
        operands = lhs.data, lhs.indices, lhs.indptr, jnp.asarray(rhs)
        return _primitives.bcsr_dot_general_p.bind(*operands, **params, lhs_spinfo=lhs._info)
    if isinstance(rhs, BCSR) and not is_sparse(lhs):
        return dense_times_sparse(bcsr_dot_general, lhs, rhs, params)
    return bcoo_dot_general(as_bcoo(lhs), as_bcoo(rhs), precision=precision, **params)
