"""The methods and properties of `Array`. Most are the `cotan.numpy` function of the same name."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes, hooks
from cotan._core.array import Array, ArrayImpl
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import DTypeLike
from cotan.numpy import (
    _arithmetic,
    _axes,
    _conversion,
    _indexing,
    _joining,
    _products,
    _reductions,
    _rounding,
    _searching,
    _sorting,
    _take,
    _triangles,
)
from cotan.numpy._at import At
from cotan.numpy._promotion import as_array, user_dtype

__all__: list[str] = []

# The functions that are methods too, by the module that defines them.
_FUNCTIONS = {
    _arithmetic: "clip conj conjugate",
    _axes: "ravel squeeze swapaxes",
    _joining: "repeat",
    _reductions: "all any argmax argmin cumprod cumsum max mean min prod ptp sum",
    _rounding: "round",
    _searching: "nonzero searchsorted",
    _sorting: "argpartition sort",
    _take: "choose take",
    _triangles: "diagonal trace",
}


def _elements(x: Array, method: str) -> np.ndarray:
    return concrete_or_error(np.asarray, x, f"The problem arose with the `{method}` method.")


def _reinterpret(x: Array, dtype: Any) -> Array:
    """The same bytes as another real dtype, with the last axis growing or shrinking to hold them."""
    old, new = dtypes.itemsize_bits(x.dtype), dtypes.itemsize_bits(dtype)
    if old == new:
        return lax.bitcast_convert_type(x, dtype)
    if old > new:
        return lax.collapse(lax.bitcast_convert_type(x, dtype), -2)
    return lax.bitcast_convert_type(lax.reshape(x, (*x.shape[:-1], x.shape[-1] * old // new, new // old)), dtype)


def _spread_method(function: Callable[..., Array]) -> Callable[..., Array]:
    """`std` or `var` as a method, which takes no `mean`."""

    def method(
        self: Array,
        axis: Any = None,
        dtype: DTypeLike = None,
        out: None = None,
        ddof: int = 0,
        keepdims: bool = False,
        *,
        where: Any = None,
        correction: Any = None,
    ) -> Array:
        return function(self, axis, dtype, out, ddof, keepdims, where=where, correction=correction)

    method.__name__, method.__doc__ = function.__name__, f"`cotan.numpy.{function.__name__}` of this array."
    return method


class _Methods:
    """Each of these is copied to `Array`."""

    at = property(At, doc=At.__doc__)
    T = property(_axes.transpose, doc="The array with its axes in reverse order.")
    mT = property(_axes.matrix_transpose, doc="The array with its last two axes exchanged.")
    real = property(_arithmetic.real, doc="The real part.")
    imag = property(_arithmetic.imag, doc="The imaginary part.")
    itemsize = property(lambda self: self.dtype.itemsize, doc="The number of bytes in one element.")
    nbytes = property(lambda self: self.aval.nbytes, doc="The number of bytes in all the elements.")
    __getitem__ = _indexing.get
    flatten = _axes.ravel
    std = _spread_method(_reductions.std)
    var = _spread_method(_reductions.var)

    @property
    def flat(self: Any) -> Any:
        """Always refuses, since there are no writable views. Use `flatten()`."""
        raise NotImplementedError(with_user_line("Arrays have no `flat` property. Use `x.flatten()`."))

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        raise TypeError(
            with_user_line(
                "Arrays are immutable and do not support item assignment. "
                "Instead of `x[idx] = y`, write `x = x.at[idx].set(y)`."
            )
        )

    def __iter__(self: Any) -> Iterator[Array]:
        if not self.aval.shape:
            raise TypeError(with_user_line("iteration over a 0-d array"))
        if type(self) is not ArrayImpl or hooks.accelerators:
            return iter(lax.unstack(self))
        value, row = self._numpy(), self.aval.update(shape=self.aval.shape[1:])
        return (ArrayImpl(row, value[position, ...].copy()) for position in range(len(value)))

    def __reversed__(self: Any) -> Iterator[Array]:
        return iter(self[::-1])

    def __contains__(self: Any, value: Any) -> bool:
        wanted = as_array("Array.__contains__", value)
        if self.ndim != 1 or wanted.ndim:
            raise ValueError(with_user_line(f"`in` looks for a scalar in a vector, got {wanted.aval} in {self.aval}."))
        return bool((self == value).any())

    def astype(self: Any, dtype: DTypeLike, copy: bool = False, device: Any = None) -> Array:
        """The array converted to `dtype`."""
        return _conversion.astype(self, dtype, copy=copy, device=device)

    def reshape(self: Any, *args: Any, order: str = "C", out_sharding: Any = None) -> Array:
        """The same elements in a new shape, given as one sequence or as separate sizes."""
        return _axes.reshape(self, args[0] if len(args) == 1 else args, order, out_sharding=out_sharding)

    def transpose(self: Any, *args: Any) -> Array:
        """The array with its axes in a new order, given as one sequence or separately; by default reversed."""
        return _axes.transpose(self, args[0] if len(args) == 1 else args or None)

    def copy(self: Any) -> Array:
        """A new array with the same contents."""
        return _conversion.copy(self)

    def dot(self: Any, b: Any, *, precision: Any = None, preferred_element_type: DTypeLike = None) -> Array:
        """The dot product with `b`."""
        return _products.dot(self, b, precision=precision, preferred_element_type=preferred_element_type)

    def argsort(
        self: Any,
        axis: int | None = -1,
        *,
        kind: None = None,
        order: None = None,
        stable: bool = True,
        descending: bool = False,
    ) -> Array:
        """The indices that would sort the array along `axis`."""
        return _sorting.argsort(self, axis, kind=kind, order=order, stable=stable, descending=descending)

    def compress(
        self: Any, condition: Any, axis: int | None = None, *, out: None = None, size: Any = None, fill_value: Any = 0
    ) -> Array:
        """The slices along `axis` at which `condition` holds."""
        return _take.compress(condition, self, axis, size=size, fill_value=fill_value, out=out)

    def item(self: Any, *args: int) -> Any:
        """One element as a Python number: the only one, or the one at an index."""
        if type(self) is ArrayImpl and self.aval.kind != "x":
            return self._numpy().item(*args)
        return _elements(self, "item").item(*args)

    def tolist(self: Any) -> Any:
        """The elements as nested lists of Python numbers."""
        return _elements(self, "tolist").tolist()

    def tobytes(self: Any, order: Any = "C") -> bytes:
        """The elements' bytes."""
        return _elements(self, "tobytes").tobytes(order)

    def view(self: Any, dtype: DTypeLike = None, type: None = None) -> Array:
        """The same bytes read as another dtype. If its width differs, so does the length of the last axis."""
        if type is not None:
            raise NotImplementedError(with_user_line("The `type` argument of `view` is not supported."))
        dtype = self.dtype if dtype is None else user_dtype("view", dtype)
        if dtype == self.dtype:
            return self
        old, new = dtypes.itemsize_bits(self.dtype), dtypes.itemsize_bits(dtype)
        if old != new and (not self.ndim or self.shape[-1] * old % new):
            raise ValueError(with_user_line(f"The last axis of {self.aval} does not hold a whole number of {dtype}."))
        x = self if self.ndim else self[None]
        if x.aval.kind == "b":
            x = x.astype(np.uint8)
        elif x.aval.kind == "c":
            x = lax.collapse(lax.stack([lax.real(x), lax.imag(x)], -1), -2)
        x = _reinterpret(x, dtypes.uint8 if dtype == dtypes.bool_ else dtypes.to_real(dtype))
        x = lax.complex(x[..., ::2], x[..., 1::2]) if dtypes.kind(dtype) == "c" else x.astype(dtype)
        return x if self.ndim else x[0]

    def byteswap(self: Any) -> Array:
        """The array with the bytes of each number in reverse order."""
        if self.aval.kind == "c":
            return lax.complex(lax.real(self).byteswap(), lax.imag(self).byteswap())
        if self.dtype.itemsize == 1:
            return self
        return lax.bitcast_convert_type(lax.bitcast_convert_type(self, np.uint8)[..., ::-1], self.dtype)


def add_members(target: type, source: type) -> None:
    """Copy the methods and properties of one class to another."""
    for name, member in vars(source).items():
        if callable(member) or isinstance(member, property):
            setattr(target, name, member)


add_members(Array, _Methods)
for _module, _names in _FUNCTIONS.items():
    for _name in _names.split():
        setattr(Array, _name, getattr(_module, _name))
