"""`COO`, `CSR` and `CSC`: plain sparse matrices, which convert and multiply."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.typing import ArrayLike, Shape
from cotan.experimental.sparse import _primitives
from cotan.experimental.sparse._base import JAXSparse, is_sparse, refuse
from cotan.experimental.sparse._batched import fromdense_params
from cotan.tree_util import register_pytree_node_class


class COOInfo(NamedTuple):
    """The static part of a COO matrix."""

    shape: Shape
    rows_sorted: bool = False
    cols_sorted: bool = False


class Matrix(JAXSparse):
    """A sparse format with exactly two axes."""

    def __init__(self, args: Sequence[Any], *, shape: Sequence[int]) -> None:
        super().__init__(args, shape=shape)
        if self.ndim != 2:
            refuse(ValueError, f"{type(self).__name__} must have ndim=2; got shape={self.shape}. Use BCOO.")
        vars(self).update(zip(self._buffers, map(jnp.asarray, args), strict=True))

    @property
    def nse(self) -> int:
        return self.data.size

    @abc.abstractmethod
    def _swapped(self) -> "Matrix": ...

    @abc.abstractmethod
    def _times(self, other: Array) -> Array: ...

    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """The transposed matrix, which shares the buffers."""
        order = (1, 0) if axes is None else tuple(axes)
        if order not in ((0, 1), (1, 0)):
            refuse(ValueError, f"The axes of a matrix transpose must be (0, 1) or (1, 0), got {axes}.")
        return self._swapped() if order[0] else self

    def __matmul__(self, other: Any) -> Array:
        if is_sparse(other) or jnp.asarray(other).ndim not in (1, 2):
            refuse(NotImplementedError, f"{type(self).__name__} multiplies only dense vectors and matrices. Use BCOO.")
        return self._times(jnp.asarray(other))

    def __rmatmul__(self, other: Any) -> Array:
        return (self.T @ other.T).T


@register_pytree_node_class
class COO(Matrix):
    """A sparse matrix that holds `data[i]` at `(row[i], col[i])`."""

    _buffers = ("data", "row", "col")
    _static = ("shape", "_rows_sorted", "_cols_sorted")

    row: Array
    col: Array

    def __init__(
        self, args: Sequence[Any], *, shape: Sequence[int], rows_sorted: bool = False, cols_sorted: bool = False
    ) -> None:
        super().__init__(args, shape=shape)
        self._rows_sorted, self._cols_sorted = rows_sorted, cols_sorted
        _primitives.check_coordinates(self.data, self.row, self.col, self.shape)

    @property
    def _info(self) -> COOInfo:
        return COOInfo(self.shape, self._rows_sorted, self._cols_sorted)

    @classmethod
    def fromdense(cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32) -> "COO":
        """The nonzero elements of a matrix. Under `jit`, give `nse`."""
        return coo_fromdense(mat, nse=nse, index_dtype=index_dtype)

    def todense(self) -> Array:
        """The same values as an ordinary array."""
        return coo_todense(self)

    def _swapped(self) -> "COO":
        flags = {"rows_sorted": self._cols_sorted, "cols_sorted": self._rows_sorted}
        return COO((self.data, self.col, self.row), shape=self.shape[::-1], **flags)

    def _times(self, other: Array) -> Array:
        return coo_matvec(self, other) if other.ndim == 1 else coo_matmat(self, other)


class Compressed(Matrix):
    """A matrix in which line `i` has the entries from `indptr[i]` to `indptr[i + 1]`, at the positions `indices`."""

    _buffers = ("data", "indices", "indptr")

    indices: Array
    indptr: Array

    def __init__(self, args: Sequence[Any], *, shape: Sequence[int]) -> None:
        super().__init__(args, shape=shape)
        by_lines = self.shape[::-1] if isinstance(self, CSC) else self.shape
        _primitives.check_compressed(self.data, self.indices, self.indptr, by_lines)


@register_pytree_node_class
class CSR(Compressed):
    """A sparse matrix in compressed rows, made from `(data, indices, indptr)`."""

    @classmethod
    def fromdense(cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32) -> "CSR":
        """The nonzero elements of a matrix. Under `jit`, give `nse`."""
        return csr_fromdense(mat, nse=nse, index_dtype=index_dtype)

    def todense(self) -> Array:
        """The same values as an ordinary array."""
        return csr_todense(self)

    def _swapped(self) -> "CSC":
        return CSC((self.data, self.indices, self.indptr), shape=self.shape[::-1])

    def _times(self, other: Array, transpose: bool = False) -> Array:
        return csr_matvec(self, other, transpose) if other.ndim == 1 else csr_matmat(self, other, transpose=transpose)


@register_pytree_node_class
class CSC(Compressed):
    """A sparse matrix in compressed columns, made from `(data, indices, indptr)`."""

    @classmethod
    def fromdense(cls, mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32) -> "CSC":
        """The nonzero elements of a matrix. Under `jit`, give `nse`."""
        return csr_fromdense(jnp.asarray(mat).T, nse=nse, index_dtype=index_dtype).T

    def todense(self) -> Array:
        """The same values as an ordinary array."""
        return self._swapped().todense().T

    def _swapped(self) -> CSR:
        return CSR((self.data, self.indices, self.indptr), shape=self.shape[::-1])

    def _times(self, other: Array) -> Array:
        return self._swapped()._times(other, transpose=True)


def _buffers_of(mat: Any, kind: type[Matrix]) -> tuple[Any, ...]:
    if not isinstance(mat, kind):
        refuse(TypeError, f"Expected a {kind.__name__} matrix, got {type(mat).__name__}.")
    return mat.tree_flatten()[0]


def coo_fromdense(mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32) -> COO:
    """The nonzero elements of a matrix, cut or padded to `nse` entries if that is given."""
    dense = jnp.asarray(mat)
    buffers = _primitives.coo_fromdense_p.bind(dense, **fromdense_params(dense, nse, index_dtype))
    return COO(buffers, shape=dense.shape, rows_sorted=True)


def coo_todense(mat: COO) -> Array:
    """A COO matrix as an ordinary array."""
    return _primitives.coo_todense_p.bind(*_buffers_of(mat, COO), spinfo=mat._info)


def coo_matvec(mat: COO, v: ArrayLike, transpose: bool = False) -> Array:
    """The product of a COO matrix, or its transpose, and a dense vector."""
    return _primitives.coo_matvec_p.bind(*_buffers_of(mat, COO), v, spinfo=mat._info, transpose=bool(transpose))


def coo_matmat(mat: COO, B: ArrayLike, *, transpose: bool = False) -> Array:
    """The product of a COO matrix, or its transpose, and a dense matrix."""
    return _primitives.coo_matmat_p.bind(*_buffers_of(mat, COO), B, spinfo=mat._info, transpose=bool(transpose))


def csr_fromdense(mat: ArrayLike, *, nse: int | None = None, index_dtype: Any = np.int32) -> CSR:
    """The nonzero elements of a matrix, cut or padded to `nse` entries if that is given."""
    dense = jnp.asarray(mat)
    return CSR(_primitives.csr_fromdense_p.bind(dense, **fromdense_params(dense, nse, index_dtype)), shape=dense.shape)


def csr_todense(mat: CSR) -> Array:
    """A CSR matrix as an ordinary array."""
    return _primitives.csr_todense_p.bind(*_buffers_of(mat, CSR), shape=mat.shape)


def csr_matvec(mat: CSR, v: ArrayLike, transpose: bool = False) -> Array:
    """The product of a CSR matrix, or its transpose, and a dense vector."""
    return _primitives.csr_matvec_p.bind(*_buffers_of(mat, CSR), v, shape=mat.shape, transpose=bool(transpose))


def csr_matmat(mat: CSR, B: ArrayLike, *, transpose: bool = False) -> Array:
    """The product of a CSR matrix, or its transpose, and a dense matrix."""
    return _primitives.csr_matmat_p.bind(*_buffers_of(mat, CSR), B, shape=mat.shape, transpose=bool(transpose))
