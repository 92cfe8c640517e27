"""Sorting, and finding the largest elements."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.avals import ShapedArray, canonicalize_axis
from cotan._core.sizes import as_size, fits_int32
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike
from cotan.interpreters import ad, batching
from cotan.lax import _arithmetic, _creation, _shapes
from cotan.lax._algorithms import sorting
from cotan.lax._builtin import Builtin
from cotan.lax._gather import take_along
from cotan.lax._typed import counting

__all__ = ["approx_max_k", "approx_min_k", "approx_top_k_p", "sort", "sort_key_val", "sort_p", "top_k", "top_k_p"]


def on_rows(function: Callable[..., Sequence[Any]], arrays: Sequence[Any], axis: int) -> list[Any]:
    """Apply a function of matrices, whose rows run along `axis`."""
    aval = typeof(arrays[0])
    length, others = aval.shape[axis], _shapes.without(aval.shape, (axis,))
    results = function(*[_shapes.reshape(batching.moveaxis(x, axis, -1), (math.prod(others), length)) for x in arrays])
    return [batching.moveaxis(_shapes.reshape(x, (*others, typeof(x).shape[1])), -1, axis) for x in results]


def comparable(x: np.ndarray) -> np.ndarray:
    """`x` in one of NumPy's own dtypes."""
    return x if x.dtype.isbuiltin == 1 else x.astype(np.float32)


class Sort(Builtin):
    """Sort arrays together by the first `num_keys`. It is always stable, zeros are equal, and NaNs come last."""

    multiple_results = True

    def abstract(self, *avals: ShapedArray, dimension: int, is_stable: bool, num_keys: int) -> list[ShapedArray]:
        if any(aval.shape != avals[0].shape for aval in avals):
            raise TypeError(f"Arguments to sort must have equal shapes, got {[aval.shape for aval in avals]}.")
        if not 1 <= num_keys <= len(avals):
            raise ValueError(f"num_keys={num_keys} must be between 1 and len(operand)={len(avals)}.")
        if not 0 <= dimension < avals[0].ndim:
            raise ValueError(f"sort: dimension {dimension} is not an axis of shape {avals[0].shape}.")
        if any(aval.kind not in "biufc" for aval in avals[:num_keys]):
            raise TypeError(f"The keys of a sort must be numbers, got {avals[:num_keys]}.")
        return list(avals)

    def reference(self, *arrays: np.ndarray, dimension: int, is_stable: bool, num_keys: int) -> list[np.ndarray]:
        x = arrays[0]
        # NumPy's unstable sort is far quicker, and only NaNs and the two zeros could tell the difference.
        if len(arrays) == 1 and (x.dtype.kind in "iu" or (x.dtype.kind == "f" and (np.abs(x) > 0).all())):
            return [np.sort(x, dimension)]
        keys = [part for x in arrays[:num_keys] for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
        order = np.lexsort([comparable(key) for key in reversed(keys)], dimension)
        return [x[order] if x.ndim == 1 else np.take_along_axis(x, order, dimension) for x in arrays]

    def expand(self, *arrays: Any, dimension: int, is_stable: bool, num_keys: int) -> list[Any]:
        aval = typeof(arrays[0])
        if not aval.size or aval.shape[dimension] == 1:
            return list(arrays)
        return on_rows(lambda *rows: sorting.sorted_rows(rows, num_keys), arrays, dimension)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, dimension: int, **params: Any) -> Any:
        *outputs, order = self.bind(
            *primals, counting(typeof(primals[0]).shape, dimension), dimension=dimension, **params
        )
        return outputs, [t if type(t) is ad.Zero else take_along(t, order, dimension, unique=True) for t in tangents]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, dimension: int, **params: Any) -> Any:
        arrays, to = batching.on_one_axis(args, dims)
        return self.bind(*arrays, dimension=dimension + (to <= dimension), **params), [to] * len(args)


class TopK(Builtin):
    """The `k` largest elements and their positions, in the order -NaN < -inf < -0 < 0 < inf < NaN."""

    multiple_results = True

    def abstract(self, x: ShapedArray, *, k: int, axis: int) -> list[ShapedArray]:
        if x.kind not in "biuf":
            raise ValueError(f"top_k needs real numbers, got dtype {x.dtype}.")
        if not 0 <= axis < x.ndim or not 0 <= k <= x.shape[axis] or not fits_int32(x.shape[axis]):
            raise ValueError(f"top_k cannot take k={k} elements along axis {axis} of an array of shape {x.shape}.")
        values = x.update(shape=_shapes.replaced(x.shape, axis, k))
        return [values, values.update(dtype=dtypes.int32, weak_type=False)]

    def reference(self, x: np.ndarray, *, k: int, axis: int) -> list[np.ndarray]:
        keys = comparable(x)
        if keys.dtype.kind == "f":
            bits = keys.view(f"i{keys.itemsize}")
            keys = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
        keys, first = ~keys, (slice(None),) * axis + (slice(k),)
        if keys.itemsize < 8 and k:
            # With its position in the same word no two keys are equal, so a partial sort is stable.
            positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
            words = (keys.astype(np.int64) << 31) | positions
            order = np.sort(np.partition(words, k - 1, axis)[first], axis) & (2**31 - 1)
        else:
            order = np.argsort(keys, axis, kind="stable")[first]
        return [np.take_along_axis(x, order, axis), order]

    def expand(self, x: Any, *, k: int, axis: int) -> list[Any]:
        if not k or not typeof(x).size:
            return [_creation.zeros(aval) for aval in self.abstract(typeof(x), k=k, axis=axis)]
        (order,) = on_rows(lambda rows: [sorting.best_in_rows(rows, k)], [x], axis)
        return [take_along(x, order, axis, unique=True), order]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, k: int, axis: int) -> Any:
        values, order = self.bind(*primals, k=k, axis=axis)
        return [values, order], [take_along(tangents[0], order, axis, unique=True), ad.Zero.from_primal_value(order)]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, k: int, axis: int) -> Any:
        return self.bind(*args, k=k, axis=axis + (dims[0] <= axis)), [dims[0]] * 2


class ApproxTopK(Builtin):
    """`top_k` of the largest or the smallest elements. It may be approximate, but here it is exact."""

    multiple_results = True

    def expand(self, x: Any, *, k: int, reduction_dimension: int, is_max_k: bool, **params: Any) -> list[Any]:
        if typeof(x).kind != "f":
            raise ValueError(with_user_line(f"approx_top_k needs floats, got dtype {typeof(x).dtype}. Use top_k."))
        values, order = top_k(x if is_max_k else _arithmetic.neg(x), k, axis=reduction_dimension)
        return [values if is_max_k else _arithmetic.neg(values), order]


sort_p = Sort("sort")
top_k_p = TopK("top_k")
approx_top_k_p = ApproxTopK("approx_top_k")


def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """Sort an array along an axis, or a sequence of arrays together by the first `num_keys` of them."""
    several = isinstance(operand, Sequence)
    arrays = operand if several else [operand]
    if not arrays:
        raise TypeError(with_user_line("Sort requires at least one operand."))
    axis = canonicalize_axis(dimension, typeof(arrays[0]).ndim)
    results = sort_p.bind(*arrays, dimension=axis, is_stable=bool(is_stable), num_keys=operator.index(num_keys))
    return tuple(results) if several else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """Sort `keys` along an axis, and move `values` in the same way."""
    return sort((keys, values), dimension, is_stable)


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements along an axis, largest first, and their positions. Of equal ones the first wins."""
    k = concrete_or_error(as_size, k, "The `k` of top_k sets a shape, so it must be known while tracing.")
    return top_k_p.bind(operand, k=k, axis=canonicalize_axis(axis, typeof(operand).ndim))


def _approximate(largest: bool, name: str, doc: str) -> Callable[..., tuple[Array, Array]]:
    def function(
        operand: ArrayLike,
        k: int,
        reduction_dimension: int = -1,
        recall_target: float = 0.95,
        reduction_input_size_override: int = -1,
        aggregate_to_topk: bool = True,
    ) -> tuple[Array, Array]:
        return approx_top_k_p.bind(
            operand,
            k=as_size(k),
            reduction_dimension=operator.index(reduction_dimension),
            recall_target=recall_target,
            is_max_k=largest,
            reduction_input_size_override=reduction_input_size_override,
            aggregate_to_topk=aggregate_to_topk,
        )

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{doc} The result is exact, whatever the recall target."
    return function


approx_max_k = _approximate(True, "approx_max_k", "The `k` largest elements along an axis, and their positions.")
approx_min_k = _approximate(False, "approx_min_k", "The `k` smallest elements along an axis, and their positions.")
