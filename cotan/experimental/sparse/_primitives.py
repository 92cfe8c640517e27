"""The sparse primitives. Each is one expansion into gathers, scatters and sorts, from which its rules follow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array, to_array, typeof
from cotan._core.staging import trace_closed
from cotan._core.typing import Shape
from cotan.experimental.sparse import _entries, _layout, _ordering, _products
from cotan.experimental.sparse._base import SparseInfo, refuse
from cotan.experimental.sparse._entries import Entries, unpack
from cotan.interpreters import ad
from cotan.lax._builtin import Builtin, aval_of
from cotan.lax._traced_once import traced_once

_COMPILED_FROM = 1 << 14  # elements in an operand, from which one compiled pass beats many eager ones
_MATRIX_PRODUCT = ((1,), (0,)), ((), ())
_TRANSPOSED_PRODUCT = ((0,), (0,)), ((), ())


class Sparse(Builtin):
    """A primitive that `function` computes. If it has one result, it is linear in each operand at `factors`."""

    def __init__(self, name: str, function: Callable[..., Any], factors: Sequence[int] | None = None) -> None:
        self.function, self.factors, self.multiple_results = function, factors or (), factors is None
        self._compiled = traced_once(function, compile_from=0)
        super().__init__(name)

    def expand(self, *args: Any, **params: Any) -> Any:
        results = self.function(*map(to_array, args), **params)
        return list(results) if self.multiple_results else results

    def evaluate(self, *args: Array, **params: Any) -> Any:
        if all(x.size < _COMPILED_FROM for x in args):
            return self.expand(*args, **params)
        results = self._compiled(*args, **params)
        return list(results) if self.multiple_results else results

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if not self.factors:
            return self._expanded_jvp(primals, tangents, **params)
        # Binding again saves only the operands for the backward pass, and none of what was gathered from them.
        out = self.bind(*primals, **params)
        moving = [i for i in self.factors if type(tangents[i]) is not ad.Zero and typeof(out).kind in "fc"]
        terms = [self.bind(*primals[:i], tangents[i], *primals[i + 1 :], **params) for i in moving]
        return out, functools.reduce(lax.add, terms) if terms else ad.Zero.from_primal_value(out)

    def transpose(self, cotangent: Any, *args: Any, **params: Any) -> list[Any]:
        jaxpr = trace_closed(self._flat_expansion(params), list(map(aval_of, args)))
        results = ad.backward_pass(jaxpr.jaxpr, jaxpr.consts, args, cotangent if self.multiple_results else [cotangent])
        return [result if ad.is_undefined_primal(x) else None for x, result in zip(args, results)]


def _bcoo_todense(data: Array, indices: Array, *, spinfo: SparseInfo) -> Array:
    return unpack(data, indices, spinfo.shape).todense()


def _bcoo_fromdense(mat: Array, **layout: Any) -> tuple[Array, Array]:
    return _entries.from_dense(mat, **layout).packed()


def _bcoo_extract(indices: Array, arr: Array, *, assume_unique: bool) -> Array:
    entries = _entries.pattern(indices, arr.shape)
    return (entries if assume_unique else entries.only(_ordering.first_occurrences(entries))).read(arr)


def _bcoo_transpose(data: Array, indices: Array, *, permutation: Shape, spinfo: SparseInfo) -> tuple[Array, Array]:
    return _layout.transposed(unpack(data, indices, spinfo.shape), permutation).packed()


def _bcoo_sort_indices(data: Array, indices: Array, *, spinfo: SparseInfo) -> tuple[Array, Array]:
    return _ordering.in_order(unpack(data, indices, spinfo.shape))[0].packed()


def _bcoo_sum_duplicates(data: Array, indices: Array, *, spinfo: SparseInfo, nse: int) -> tuple[Array, Array]:
    return _ordering.summed(unpack(data, indices, spinfo.shape), nse).packed()


def _dot_general(entries: Callable[..., Entries]) -> Callable[..., Array]:
    def sparse_dot_general(*args: Array, dimension_numbers: Any, preferred_element_type: Any, lhs_spinfo: Any) -> Array:
        lhs = entries(*args[:-1], lhs_spinfo.shape)
        return _products.times_dense(lhs, args[-1], dimension_numbers, preferred_element_type)

    return sparse_dot_general


def _bcoo_spdot_general(
    *args: Array, lhs_spinfo: SparseInfo, rhs_spinfo: SparseInfo, dimension_numbers: Any, preferred_element_type: Any
) -> tuple[Array, Array]:
    lhs, rhs = unpack(args[0], args[1], lhs_spinfo.shape), unpack(args[2], args[3], rhs_spinfo.shape)
    return _products.times_sparse(lhs, rhs, dimension_numbers, preferred_element_type).packed()


def _bcoo_dot_general_sampled(lhs: Array, rhs: Array, indices: Array, *, dimension_numbers: Any) -> Array:
    return _products.sampled(lhs, rhs, indices, dimension_numbers)


def check_compressed(data: Any, indices: Any, indptr: Any, shape: Shape) -> None:
    """Refuse buffers that are not those of a BCSR array of this shape. `data` may be None."""
    n_batch = indices.ndim - 1
    if any(x.dtype.kind not in "iu" for x in (indices, indptr)):
        refuse(TypeError, f"indices and indptr must be integers, got {indices.dtype} and {indptr.dtype}.")
    if not 0 <= n_batch <= len(shape) - 2 or indptr.shape[n_batch:] != (shape[n_batch] + 1,):
        refuse(
            ValueError,
            f"indices of shape {indices.shape} and indptr of shape {indptr.shape} do not fit an array of shape "
            f"{shape}. Their shapes must be (*batch, nse) and (*batch, compressed size + 1).",
        )
    _entries.check_batch("indices", indices, shape, n_batch)
    _entries.check_batch("indptr", indptr, shape, n_batch)
    if data is not None:
        _entries.check_data(data, shape, n_batch, 2, indices.shape[-1])


def decompress(data: Array | None, indices: Array, indptr: Array, shape: Shape) -> Entries:
    """The entries of a BCSR array. An entry's row is the number of rows that end at or before it."""
    check_compressed(data, indices, indptr, shape)
    n_batch, nse = indices.ndim - 1, indices.shape[-1]
    batch, dtype = shape[:n_batch], _entries.fitting(jnp.dtype("int32"), max(nse, shape[n_batch]))
    ends = jnp.broadcast_to(indptr[..., 1:], (*batch, shape[n_batch])).astype(dtype)
    rows = lax.cumsum(_entries.accumulate(jnp.ones_like(ends), [ends], ends < nse, (nse,), n_batch), n_batch)
    data = jnp.zeros((), bool) if data is None else data
    return _entries.from_columns(data, [rows, indices], (*batch, nse), shape, indices.dtype)


def compress(ordered: Entries) -> tuple[Array, Array, Array]:
    """The BCSR buffers of sorted entries with two sparse axes."""
    rows, n_batch = ordered.columns[0], ordered.n_batch
    ones = jnp.ones(rows.shape, _entries.fitting(ordered.index_dtype, ordered.nse))
    counts = _entries.accumulate(ones, [rows + 1], ordered.valid, (ordered.shape[n_batch] + 1,), n_batch)
    data, indices = ordered._replace(columns=ordered.columns[1:], shape=ordered.shape[1:]).packed()
    return data, indices[..., 0], lax.cumsum(counts, n_batch)


def _bcsr_todense(data: Array, indices: Array, indptr: Array, *, spinfo: SparseInfo) -> Array:
    return decompress(data, indices, indptr, spinfo.shape).todense()


def _bcsr_fromdense(mat: Array, *, n_batch: int, n_dense: int, **options: Any) -> tuple[Array, Array, Array]:
    if mat.ndim - n_batch - n_dense != 2:
        refuse(ValueError, f"BCSR needs 2 sparse axes; got shape {mat.shape}, n_batch={n_batch}, n_dense={n_dense}.")
    return compress(_entries.from_dense(mat, n_batch=n_batch, n_dense=n_dense, **options))


def _bcsr_extract(indices: Array, indptr: Array, mat: Array) -> Array:
    return decompress(None, indices, indptr, mat.shape).read(mat)


def check_coordinates(data: Any, row: Any, col: Any, shape: Shape) -> None:
    """Refuse buffers that are not those of a COO matrix of this shape."""
    if any(x.dtype.kind not in "iu" for x in (row, col)):
        refuse(TypeError, f"row and col must be integers, got {row.dtype} and {col.dtype}.")
    if len(shape) != 2 or data.ndim != 1 or not data.shape == row.shape == col.shape:
        refuse(
            ValueError,
            f"COO needs ndim=2 and three vectors of one length; got shape={shape} and buffers of shapes "
            f"{data.shape}, {row.shape} and {col.shape}.",
        )


def _coo_entries(data: Array, row: Array, col: Array, *, spinfo: Any) -> Entries:
    check_coordinates(data, row, col, spinfo.shape)
    return _entries.from_columns(data, [row, col], data.shape, spinfo.shape, row.dtype)


def _csr_entries(data: Array, indices: Array, indptr: Array, *, shape: Shape) -> Entries:
    return decompress(data, indices, indptr, shape)


def _matrix_entries(mat: Array, nse: int, index_dtype: Any) -> Entries:
    if mat.ndim != 2:
        refuse(ValueError, f"COO, CSR and CSC must have ndim=2; got shape={mat.shape}. Use BCOO for other ranks.")
    return _entries.from_dense(mat, nse, 0, 0, index_dtype)


def _coo_fromdense(mat: Array, *, nse: int, index_dtype: Any) -> tuple[Array, Array, Array]:
    entries = _matrix_entries(mat, nse, index_dtype)
    data, indices = entries.packed()
    indices = _entries.masked(indices, entries.valid)
    return data, indices[:, 0], indices[:, 1]


def _csr_fromdense(mat: Array, *, nse: int, index_dtype: Any) -> tuple[Array, Array, Array]:
    entries = _matrix_entries(mat, nse, index_dtype)
    data, indices, indptr = compress(entries)
    return data, _entries.masked(indices, entries.valid), indptr


def _matrix_todense(entries: Callable[..., Entries]) -> Callable[..., Array]:
    def sparse_todense(*buffers: Array, **params: Any) -> Array:
        return entries(*buffers, **params).todense()

    return sparse_todense


def _matrix_product(entries: Callable[..., Entries], rank: int) -> Callable[..., Array]:
    def sparse_matmul(*args: Array, transpose: bool, **params: Any) -> Array:
        if args[-1].ndim != rank:
            refuse(ValueError, f"This sparse product needs a dense operand of ndim={rank}, got shape {args[-1].shape}.")
        numbers = _TRANSPOSED_PRODUCT if transpose else _MATRIX_PRODUCT
        return _products.times_dense(entries(*args[:-1], **params), args[-1], numbers)

    return sparse_matmul


def _todense(*buffers: Array, tree: Any) -> Array:
    arr = tree.unflatten(buffers)
    return arr if isinstance(arr, Array) else arr.todense()


bcoo_todense_p = Sparse("bcoo_todense", _bcoo_todense, [0])
bcoo_fromdense_p = Sparse("bcoo_fromdense", _bcoo_fromdense)
bcoo_extract_p = Sparse("bcoo_extract", _bcoo_extract, [1])
bcoo_transpose_p = Sparse("bcoo_transpose", _bcoo_transpose)
bcoo_sort_indices_p = Sparse("bcoo_sort_indices", _bcoo_sort_indices)
bcoo_sum_duplicates_p = Sparse("bcoo_sum_duplicates", _bcoo_sum_duplicates)
bcoo_dot_general_p = Sparse("bcoo_dot_general", _dot_general(unpack), [0, 2])
bcoo_spdot_general_p = Sparse("bcoo_spdot_general", _bcoo_spdot_general)
bcoo_dot_general_sampled_p = Sparse("bcoo_dot_general_sampled", _bcoo_dot_general_sampled, [0, 1])
bcsr_todense_p = Sparse("bcsr_todense", _bcsr_todense, [0])
bcsr_fromdense_p = Sparse("bcsr_fromdense", _bcsr_fromdense)
bcsr_extract_p = Sparse("bcsr_extract", _bcsr_extract, [2])
bcsr_dot_general_p = Sparse("bcsr_dot_general", _dot_general(decompress), [0, 3])
coo_todense_p = Sparse("coo_todense", _matrix_todense(_coo_entries), [0])
coo_fromdense_p = Sparse("coo_fromdense", _coo_fromdense)
coo_matvec_p = Sparse("coo_matvec", _matrix_product(_coo_entries, 1), [0, 3])
coo_matmat_p = Sparse("coo_matmat", _matrix_product(_coo_entries, 2), [0, 3])
csr_todense_p = Sparse("csr_todense", _matrix_todense(_csr_entries), [0])
csr_fromdense_p = Sparse("csr_fromdense", _csr_fromdense)
csr_matvec_p = Sparse("csr_matvec", _matrix_product(_csr_entries, 1), [0, 3])
csr_matmat_p = Sparse("csr_matmat", _matrix_product(_csr_entries, 2), [0, 3])
todense_p = Sparse("todense", _todense, [0])
