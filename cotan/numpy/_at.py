"""`x.at[index]`, whose methods stand in for assignment to part of an array."""

from collections.abc import Callable
from typing import Any

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.sharding import with_out_sharding
from cotan._core.typing import ArrayLike
from cotan.numpy import _indexing


def _method(name: str, apply: Callable[..., Array], doc: str) -> Callable[..., Array]:
    """One of the update methods, which share a signature. `apply` takes the arguments of `_indexing.update`."""

    def method(
        self: "IndexedArray",
        values: ArrayLike,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        out_sharding: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        hints = indices_are_sorted, unique_indices
        args = name, self.array, self.index, values, mode, wrap_negative_indices, *hints
        return apply(*args) if out_sharding is None else with_out_sharding(out_sharding, apply, *args)

    method.__name__, method.__qualname__, method.__doc__ = name, f"IndexedArray.{name}", doc
    return method


def _by_product(name: str, x: Array, *args: Any) -> Array:
    """Dividing, or raising to a power, several times over is doing it once with the product."""
    return getattr(jnp, name)(x, _indexing.update("multiply", jnp.ones_like(x), *args))


class IndexedArray:
    """An array and an index. Each method returns a new array; under `jit` that is done in place where it can be.

    Where an index names an element several times, every update is applied. `mode` says what an index that is out of
    bounds does: "clip" moves it to the nearest end; "drop" and "fill" skip the update, or read `fill_value`. By
    default reads clip and updates are dropped. `indices_are_sorted` and `unique_indices` are promises that allow
    faster code. Without `wrap_negative_indices`, negative indices are out of bounds.
    """

    __slots__ = ("array", "index")

    def __init__(self, array: Array, index: Any) -> None:
        self.array, self.index = array, index

    def __repr__(self) -> str:
        return f"{self.array!r}.at[{self.index!r}]"

    def get(
        self,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        fill_value: Any = None,
        out_sharding: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        """`x[index]`, with a say in what happens out of bounds."""
        hints = indices_are_sorted, unique_indices
        args = self.array, self.index, mode, fill_value, wrap_negative_indices, *hints
        return _indexing.get(*args) if out_sharding is None else with_out_sharding(out_sharding, _indexing.get, *args)

    set = _method("set", _indexing.update, "The array after `x[index] = values`.")
    add = _method("add", _indexing.update, "The array after `x[index] += values`.")
    subtract = _method("subtract", _indexing.update, "The array after `x[index] -= values`.")
    multiply = mul = _method("multiply", _indexing.update, "The array after `x[index] *= values`.")
    divide = _method("divide", _by_product, "The array after `x[index] /= values`.")
    power = _method("power", _by_product, "The array after `x[index] **= values`.")
    min = _method("min", _indexing.update, "The array after `x[index] = minimum(x[index], values)`.")
    max = _method("max", _indexing.update, "The array after `x[index] = maximum(x[index], values)`.")

    def apply(
        self,
        func: Callable[[Array], Array],
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        """The array after a scalar function is applied to each element, once for each time that it is named."""
        selection, rule = _indexing.select_for_update(self.array, self.index, mode, wrap_negative_indices)
        if not all(selection.shape) or not self.array.size:
            return self.array
        vectors, numbers = _indexing.scatter_addresses(selection)
        hints = {"indices_are_sorted": indices_are_sorted, "unique_indices": unique_indices}
        return lax.scatter_apply(self.array, vectors, func, numbers, update_shape=selection.core, mode=rule, **hints)


class At:
    """Index this as you would the array, then call a method: `x.at[i].set(y)` stands for `x[i] = y`."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> IndexedArray:
        return IndexedArray(self.array, index)

    def __repr__(self) -> str:
        return f"{self.array!r}.at"
