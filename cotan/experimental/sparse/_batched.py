"""What BCOO and BCSR share: batch and dense axes, `vmap`, and the operators of an array."""

import abc
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.trace import concrete_or_error
from cotan._core.typing import DType
from cotan.experimental.sparse._base import JAXSparse, SparseInfo, refuse
from cotan.experimental.sparse._entries import Entries, occupied
from cotan.interpreters import batching
from cotan.tree_util import register_pytree_node_class

_NEEDS_NSE = "The number of stored entries sets a shape, so under a transformation such as jit, pass a fixed `nse`."


def static_nse(nse: Any) -> int:
    nse = concrete_or_error(operator.index, nse, _NEEDS_NSE)
    if nse < 0:
        refuse(ValueError, f"nse cannot be negative, got {nse}.")
    return nse


def checked_index_dtype(dtype: Any) -> DType:
    dtype = dtypes.checked(dtype)
    if dtype.kind not in "iu":
        refuse(TypeError, f"Sparse indices must be integers, got index_dtype={dtype}.")
    return dtype


def _needed(mat: Array, n_batch: int = 0, n_dense: int = 0) -> Any:
    return occupied(mat, n_batch, n_dense).sum(-1).max(initial=0)


def fromdense_params(mat: Array, nse: int | None, index_dtype: Any, **layout: int) -> dict[str, Any]:
    """The parameters of a `fromdense` primitive. By default `nse` is what the fullest batch needs."""
    nse = static_nse(_needed(mat, **layout) if nse is None else nse)
    return {"nse": nse, **layout, "index_dtype": checked_index_dtype(index_dtype)}


def product_params(dimension_numbers: Any, preferred_element_type: Any) -> dict[str, Any]:
    numbers = tuple(tuple(tuple(map(operator.index, axes)) for axes in pair) for pair in dimension_numbers)
    dtype = None if preferred_element_type is None else dtypes.checked(preferred_element_type)
    return {"dimension_numbers": numbers, "preferred_element_type": dtype}


def _through_sparsify(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        from cotan.experimental.sparse._sparsify import sparsify  # which is written on these classes

        return sparsify(function)(*(args[::-1] if reflected else args), **kwargs)

    return method


def _operators(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _through_sparsify(function), _through_sparsify(function, reflected=True)


class Batched(JAXSparse):
    """A sparse array whose leading axes may be batch axes, and whose last axes may be stored densely."""

    _static = SparseInfo._fields

    indices: Array
    indices_sorted: bool
    unique_indices: bool

    @property
    @abc.abstractmethod
    def n_batch(self) -> int:
        """The number of leading axes that have a set of entries for each position."""

    @property
    @abc.abstractmethod
    def n_sparse(self) -> int:
        """The number of axes along which only some positions are stored."""

    @property
    def n_dense(self) -> int:
        """The number of last axes that each entry holds in full."""
        return self.ndim - self.n_batch - self.n_sparse

    @property
    def _info(self) -> SparseInfo:
        return SparseInfo(self.shape, self.indices_sorted, self.unique_indices)

    @abc.abstractmethod
    def _entries(self) -> Entries: ...

    @abc.abstractmethod
    def sum_duplicates(self, nse: int | None = None, remove_zeros: bool = True) -> Self:
        """The same array with one entry at each position, in order. Under `jit`, give the `nse` of the result."""

    def _layout_text(self) -> str:
        counts = {"n_batch": self.n_batch, "n_dense": self.n_dense}
        return f"nse={self.nse}" + "".join(f", {name}={count}" for name, count in counts.items() if count)

    def _map_buffers(self, function: Callable[[Any], Any], shape: Sequence[int]) -> Self:
        return self._replace(shape=tuple(shape), **{name: function(getattr(self, name)) for name in self._buffers})

    def _spread(self) -> Self:
        """The same array with no buffer shared between batches."""
        batch = self.shape[: self.n_batch]
        return self._map_buffers(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[len(batch) :])), self.shape)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """The array with its axes permuted; by default, reversed."""
        return _through_sparsify(jnp.transpose)(self, axes)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        """The array with another dtype."""
        return _through_sparsify(lambda x: x.astype(*args, **kwargs))(self)

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        """The same elements in another shape."""
        return _through_sparsify(lambda x: x.reshape(*args, **kwargs))(self)

    def sum(self, *args: Any, **kwargs: Any) -> Any:
        """The sum over some axes, which is sparse unless it is over all of them."""
        return _through_sparsify(lambda x: x.sum(*args, **kwargs))(self)

    __getitem__ = _through_sparsify(operator.getitem)
    __neg__ = _through_sparsify(jnp.negative)
    __pos__ = _through_sparsify(jnp.positive)
    __abs__ = _through_sparsify(jnp.absolute)
    __add__, __radd__ = _operators(jnp.add)
    __sub__, __rsub__ = _operators(jnp.subtract)
    __mul__, __rmul__ = _operators(jnp.multiply)
    __truediv__, __rtruediv__ = _operators(jnp.divide)
    __pow__, __rpow__ = _operators(operator.pow)
    __matmul__, __rmatmul__ = _operators(jnp.matmul)
    __lt__, __gt__ = _operators(jnp.less)
    __le__, __ge__ = _operators(jnp.less_equal)
    __eq__ = _through_sparsify(operator.eq)
    __ne__ = _through_sparsify(operator.ne)


def _one_example(convert: Callable[..., Any], _: Any, mat: Batched, axis: int | None) -> Batched:
    if axis is None:
        return mat
    position = axis + mat.ndim if axis < 0 else axis
    if not 0 <= position < mat.n_batch:
        refuse(ValueError, f"Cannot map in_axis={axis} of {mat}: only a batch axis can be mapped. Raise its n_batch.")
    return mat._spread()._map_buffers(lambda x: convert(x, position), np.delete(mat.shape, position).tolist())


def _all_examples(convert: Callable[..., Any], size: int, mat: Batched, axis: int | None) -> Batched:
    if axis is None:
        return mat._map_buffers(lambda x: convert(size, x, None), mat.shape)
    position = axis + mat.ndim + 1 if axis < 0 else axis
    if not 0 <= position <= mat.n_batch:
        refuse(ValueError, f"Cannot add out_axis={axis} to {mat}: a batch axis must come before the sparse axes.")
    return mat._map_buffers(lambda x: convert(size, x, position), (*mat.shape[:position], size, *mat.shape[position:]))


def register(cls: type[Batched]) -> None:
    """Make a format a pytree, and let `vmap` map over its batch axes."""
    register_pytree_node_class(cls)
    batching.register_vmappable(cls, int, int, _one_example, _all_examples, None)
