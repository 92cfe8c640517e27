"""Reductions along whole axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax  # for the modules that import this one
from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, to_array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.contexts import allow_f16_reductions
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import check_positions, fits_int32, is_symbolic
from cotan._core.source import with_user_line
from cotan._core.staging import DebugInfo, trace_to_jaxpr
from cotan._core.trace import concrete_numpy
from cotan._core.tree import tree_flatten
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.interpreters import ad, batching
from cotan.lax._builtin import Builtin
from cotan.lax._creation import filled, iota_p
from cotan.lax._elementwise import widen
from cotan.lax._ragged import bounds
from cotan.lax._shapes import Axes, broadcast_in_dim, broadcast_to, check_axes, int_tuple, reshape, skipping, without
from cotan.lax._slicing import index_in_dim, slice_in_dim

__all__ = [
    "argmax",
    "argmax_p",
    "argmin",
    "argmin_p",
    "reduce",
    "reduce_and",
    "reduce_and_p",
    "reduce_max",
    "reduce_max_p",
    "reduce_min",
    "reduce_min_p",
    "reduce_or",
    "reduce_or_p",
    "reduce_p",
    "reduce_prod",
    "reduce_prod_p",
    "reduce_sum",
    "reduce_sum_p",
    "reduce_xor",
    "reduce_xor_p",
]

_SHORT_SUM = 128  # terms that can be added one after another with no more error than NumPy's pairwise sum has
_WIDER = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}


def _restore_axes(reduced: Any, shape: tuple[int, ...], axes: Axes) -> Array:
    return broadcast_in_dim(reduced, shape, without(range(len(shape)), axes))


def _fold(combine: Callable[..., Sequence[Any]], operands: Sequence[Any], axes: Axes) -> Sequence[Any]:
    """Reduce non-empty axes by combining neighbours, level by level. `combine(*left, *right)` works elementwise."""
    shape = typeof(operands[0]).shape
    kept, count = without(range(len(shape)), axes), math.prod(shape[axis] for axis in axes)
    level: Sequence[Any] = [reshape(x, (count, *without(shape, axes)), (*sorted(axes), *kept)) for x in operands]
    if is_symbolic(count):  # The number of levels is not known, so the elements are taken one by one.
        first, rest = [index_in_dim(x, 0, keepdims=False) for x in level], [slice_in_dim(x, 1, None) for x in level]
        first = [lax._convert.convert(x, x.dtype) for x in first]
        return lax.scan(lambda total, row: (list(combine(*total, *row)), None), first, rest)[0]
    leftovers = []
    while count > 1:
        if count % 2:
            leftovers.append([index_in_dim(x, -1, keepdims=False) for x in level])
        count //= 2
        level = combine(*[slice_in_dim(x, start, 2 * count, 2) for start in (0, 1) for x in level])
    total: Sequence[Any] = [index_in_dim(x, 0, keepdims=False) for x in level]
    for leftover in reversed(leftovers):
        total = combine(*total, *leftover)
    return total


class Reduction(Builtin):
    """What the reductions by one NumPy ufunc share. `kinds` are the kinds of dtype that one accepts."""

    def __init__(self, name: str, ufunc: np.ufunc, kinds: str) -> None:
        super().__init__(name)
        self.ufunc, self.kinds = ufunc, kinds

    def abstract(self, x: ShapedArray, *, axes: Axes, **params: Any) -> ShapedArray:
        self.check_kind(x, self.kinds)
        check_axes(self.name, axes, x.ndim)
        return x.update(shape=without(x.shape, axes))

    def reference(self, x: np.ndarray, *, axes: Axes) -> np.ndarray:
        x = widen(x)
        return self.ufunc.reduce(x, axes, x.dtype)

    def batch(self, args: Any, dims: Any, *, axes: Axes, **params: Any) -> Any:
        axes = skipping(axes, dims[0])
        return self.bind(args[0], axes=axes, **params), dims[0] - sum(axis < dims[0] for axis in axes)

    def apply(self, operand: ArrayLike, axes: Sequence[int], **params: Any) -> Array:
        axes = int_tuple(axes)
        if not axes and typeof(operand).kind in self.kinds:
            return to_array(operand)
        return self.bind(operand, axes=axes, **params)


class ReduceSum(Reduction):
    linear = True

    def reference(self, x: np.ndarray, *, axes: Axes, out_sharding: Any = None) -> np.ndarray:
        x = widen(x)
        # NumPy adds pairwise only along the last axes. Elsewhere its error grows with the number of terms.
        if x.size > _SHORT_SUM and x.dtype.kind in "fc" and axes and min(axes) != x.ndim - len(axes):
            if math.prod(x.shape[axis] for axis in axes) > _SHORT_SUM:
                if x.dtype in _WIDER:
                    return np.add.reduce(x, axes, _WIDER[x.dtype])
                last = tuple(range(-len(axes), 0))
                return np.add.reduce(np.ascontiguousarray(np.moveaxis(x, axes, last)), last)
        return np.add.reduce(x, axes, x.dtype)

    def transpose(self, cotangent: Any, x: Any, *, axes: Axes, **params: Any) -> Any:
        return [_restore_axes(cotangent, x.aval.shape, axes)]


class ReduceProd(Reduction):
    def expand_complex(self, x: Any, *, axes: Axes) -> Array:
        aval = typeof(x)
        if not aval.size:
            return filled(without(aval.shape, axes), 1, aval.dtype, aval.weak_type)
        return _fold(lambda a, b: [lax.mul(a, b)], [x], axes)[0]

    def jvp(self, primals: Any, tangents: Any, *, axes: Axes) -> Any:
        # Differentiating the tree of products needs no division, so zeros are no special case.
        _, (tangent,) = ad.jvp_flat(lambda x: [self.expand_complex(x, axes=axes)], primals, tangents)
        return self.bind(*primals, axes=axes), tangent


class ReduceExtreme(Reduction):
    """A maximum or a minimum. NaN wins, and complex numbers compare by real part first."""

    def _identity(self, dtype: DType) -> Any:
        return dtypes.extreme(dtype, self.ufunc is np.minimum)

    def reference(self, x: np.ndarray, *, axes: Axes) -> np.ndarray:
        if not x.size:
            return np.full(without(x.shape, axes), self._identity(x.dtype), x.dtype)
        return self.ufunc.reduce(widen(x), axes)

    def expand_complex(self, x: Any, *, axes: Axes) -> Array:
        aval = typeof(x)
        if not aval.size:
            return filled(without(aval.shape, axes), self._identity(aval.dtype), aval.dtype, aval.weak_type)
        pick = lax.min if self.ufunc is np.minimum else lax.max
        return _fold(lambda a, b: [pick(a, b)], [x], axes)[0]

    def jvp(self, primals: Any, tangents: Any, *, axes: Axes) -> Any:
        (x,), (tangent,) = primals, tangents
        out, aval = self.bind(x, axes=axes), typeof(tangent)
        if not aval.size:
            return out, ad.Zero.from_primal_value(out)
        # Elements that tie share the derivative equally.
        chosen = lax._convert.convert(lax.eq(x, _restore_axes(out, aval.shape, axes)), aval.dtype, aval.weak_type)
        return out, lax.div(reduce_sum(lax.mul(tangent, chosen), axes), reduce_sum(chosen, axes))


class ArgExtreme(Builtin):
    """The index of the first largest or smallest element, or of the first NaN."""

    differentiable = False
    batch = Reduction.batch

    def __init__(self, name: str, extreme: Reduction) -> None:
        super().__init__(name)
        self.extreme = extreme

    def abstract(self, x: ShapedArray, *, axes: Axes, index_dtype: DType) -> ShapedArray:
        check_axes(self.name, axes, x.ndim)
        if x.kind not in "biufc" or not dtypes.is_integer(index_dtype):
            raise TypeError(f"{self.name} needs numbers and an integer index_dtype, got {x.dtype} and {index_dtype}.")
        (size,) = bounds([x.shape[axes[0]]])
        if not size > 0:
            raise ValueError(f"attempt to get {self.name} of an empty sequence: axis {axes[0]} of shape {x.shape}.")
        check_positions(self.name, size, index_dtype)
        return x.update(shape=without(x.shape, axes), dtype=index_dtype, weak_type=False)

    def reference(self, x: np.ndarray, *, axes: Axes, index_dtype: DType) -> np.ndarray:
        return getattr(widen(x), self.name)(axes[0])

    def expand(self, x: Any, *, axes: Axes, index_dtype: DType) -> Array:
        aval = typeof(x)
        found = lax.eq(x, _restore_axes(self.extreme.bind(x, axes=axes), aval.shape, axes))
        if aval.kind in "fc":
            found = lax.bitwise_or(found, lax.ne(x, x))
        size = aval.shape[axes[0]]
        counter = dtypes.int32 if fits_int32(size) else dtypes.int64
        positions = iota_p.bind(dtype=counter, shape=aval.shape, dimension=axes[0], sharding=None)
        return lax._convert.convert(
            reduce_min(lax.select(found, positions, filled(aval.shape, size, counter)), axes), index_dtype
        )


class Reduce(Builtin):
    """Several arrays reduced together by a jaxpr on scalars. It takes the arrays, then their initial values."""

    multiple_results = True
    cache_types = False

    def expand(self, *args: Any, jaxpr: ClosedJaxpr, dimensions: Axes, **params: Any) -> list[Any]:
        operands, initial = args[: len(args) // 2], args[len(args) // 2 :]
        shape = typeof(operands[0]).shape

        def combine(*arrays: Any) -> list[Any]:
            aval = typeof(arrays[0])
            flat = [reshape(x, (aval.size,)) for x in arrays]
            outputs, dims = batching.batch_flat(jaxpr, batching.AxisData(None, aval.size), flat, [0] * len(flat))
            return [reshape(batching.bdim_at_front(x, dim, aval.size), aval.shape) for x, dim in zip(outputs, dims)]

        results = [broadcast_to(x, without(shape, dimensions)) for x in initial]
        if all(shape):
            results = combine(*results, *_fold(combine, operands, dimensions))
        weak = [typeof(x).weak_type and typeof(start).weak_type for x, start in zip(operands, initial)]
        return [lax._convert.convert(x, typeof(x).dtype, flag) for x, flag in zip(results, weak)]


reduce_sum_p = ReduceSum("reduce_sum", np.add, "iufc")
reduce_prod_p = ReduceProd("reduce_prod", np.multiply, "iufc")
reduce_max_p = ReduceExtreme("reduce_max", np.maximum, "biufc")
reduce_min_p = ReduceExtreme("reduce_min", np.minimum, "biufc")
reduce_and_p = Reduction("reduce_and", np.bitwise_and, "biu")
reduce_or_p = Reduction("reduce_or", np.bitwise_or, "biu")
reduce_xor_p = Reduction("reduce_xor", np.bitwise_xor, "biu")
argmax_p = ArgExtreme("argmax", reduce_max_p)
argmin_p = ArgExtreme("argmin", reduce_min_p)
reduce_p = Reduce("reduce")


def reduce_sum(operand: ArrayLike, axes: Sequence[int], *, out_sharding: Any = None) -> Array:
    """The sum over `axes`, in the operand's dtype."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, reduce_sum, operand, axes)
    if not allow_f16_reductions.value:
        aval, axes = typeof(operand), int_tuple(axes)
        if aval.dtype.name in ("float16", "bfloat16") and math.prod(without(aval.shape, axes)) != aval.size:
            message = f"reduce_sum of {aval} is refused, as jax_allow_f16_reductions is off. Convert to float32."
            raise ValueError(with_user_line(message))
    return reduce_sum_p.apply(operand, axes, out_sharding=None)


def reduce_prod(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The product over `axes`, in the operand's dtype."""
    return reduce_prod_p.apply(operand, axes)


def reduce_max(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The largest element over `axes`."""
    return reduce_max_p.apply(operand, axes)


def reduce_min(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The smallest element over `axes`."""
    return reduce_min_p.apply(operand, axes)


def reduce_and(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The bitwise AND over `axes`."""
    return reduce_and_p.apply(operand, axes)


def reduce_or(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The bitwise OR over `axes`."""
    return reduce_or_p.apply(operand, axes)


def reduce_xor(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """The bitwise XOR over `axes`."""
    return reduce_xor_p.apply(operand, axes)


def argmax(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """The index of the first largest element along `axis`. NaN counts as largest."""
    return argmax_p.bind(operand, axes=int_tuple((axis,)), index_dtype=dtypes.checked(index_dtype))


def argmin(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """The index of the first smallest element along `axis`. NaN counts as smallest."""
    return argmin_p.bind(operand, axes=int_tuple((axis,)), index_dtype=dtypes.checked(index_dtype))


def _own_reduction(computation: Any, aval: ShapedArray, initial: Any) -> Callable[..., Array] | None:
    """The dedicated reduction for a `lax` function that starts from its identity."""
    value = concrete_numpy(initial)
    if value is None or aval.kind not in "biuf":
        return None
    known = [
        (lax.add, reduce_sum, "iuf", 0),
        (lax.mul, reduce_prod, "iuf", 1),
        (lax.max, reduce_max, "biuf", dtypes.extreme(aval.dtype, False)),
        (lax.min, reduce_min, "biuf", dtypes.extreme(aval.dtype, True)),
        (lax.bitwise_and, reduce_and, "b", True),
        (lax.bitwise_or, reduce_or, "biu", 0),
        (lax.bitwise_xor, reduce_xor, "biu", 0),
    ]
    for function, reduction, kinds, identity in known:
        if computation is function and aval.kind in kinds and value.item() == identity:
            return reduction
    return None


def reduce(
    operands: Any,
    init_values: Any,
    computation: Callable[..., Any],
    dimensions: Sequence[int],
    out_sharding: Any = None,
) -> Any:
    """Reduce a pytree of equally shaped arrays over `dimensions` with an associative `computation(a, b)` on scalars."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, reduce, operands, init_values, computation, dimensions)
    (arrays, tree), (initial, initial_tree) = tree_flatten(operands), tree_flatten(init_values)
    if tree != initial_tree:
        raise ValueError(with_user_line(f"reduce needs init_values structured as {tree}, got {initial_tree}."))
    if not arrays:
        raise ValueError(with_user_line("reduce needs at least one array among its operands."))
    avals, starts, axes = [typeof(x) for x in arrays], [typeof(x) for x in initial], int_tuple(dimensions)
    if any(aval.shape != avals[0].shape for aval in avals) or any(start.shape for start in starts):
        raise ValueError(
            with_user_line(f"reduce needs operands of one shape and scalar init_values: {avals}, {starts}.")
        )
    check_axes("reduce", axes, avals[0].ndim)
    if len(arrays) == 1 and (reduction := _own_reduction(computation, avals[0], initial[0])) is not None:
        weak = avals[0].weak_type and starts[0].weak_type
        return tree.unflatten([lax._convert.convert(reduction(arrays[0], axes), avals[0].dtype, weak)])
    if any(aval.dtype != start.dtype for aval, start in zip(avals, starts)):
        raise TypeError(with_user_line(f"reduce needs init_values with the dtypes of {avals}, got {starts}."))

    def flat(*scalars: Any) -> list[Any]:
        left, right = tree.unflatten(scalars[: len(arrays)]), tree.unflatten(scalars[len(arrays) :])
        outputs, out_tree = tree_flatten(computation(left, right))
        if out_tree != tree:
            raise ValueError(with_user_line(f"reduce's computation must return {tree}, got {out_tree}."))
        if any(typeof(x).shape or typeof(x).dtype != start.dtype for x, start in zip(outputs, starts)):
            raise TypeError(with_user_line(f"reduce's computation must return {starts}, got {outputs}."))
        return outputs

    jaxpr, consts = trace_to_jaxpr(flat, starts * 2, DebugInfo("reduce", computation))
    # A parameter must not hold tracers, so a computation that closes over some is written out in place.
    apply = reduce_p.bind if all(type(x) is ArrayImpl for x in consts) else reduce_p.expand
    closed = ClosedJaxpr(jaxpr, consts)
    return tree.unflatten(apply(*arrays, *initial, computation=computation, jaxpr=closed, dimensions=axes))
