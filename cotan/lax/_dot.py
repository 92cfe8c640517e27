"""Contractions: `dot_general` and its special cases."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DType, DTypeLike, Shape
from cotan.interpreters import ad
from cotan.lax import _arithmetic, _convert, _shapes
from cotan.lax._builtin import Builtin, aval_of
from cotan.lax._precision import PrecisionLike, canonicalize_precision, rounded_types
from cotan.lax._typed import cast

__all__ = ["DotDimensionNumbers", "batch_matmul", "dot", "dot_general", "dot_general_p"]

DotDimensionNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]
_WIDENINGS = {"b": "biufc", "u": "iufc", "i": "iufc", "f": "fc", "c": "c"}  # the kinds that can hold each kind
_BLAS_TYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)


def free_axes(ndim: int, *taken: Sequence[int]) -> tuple[int, ...]:
    """The axes that are in none of the given lists."""
    used = set().union(*taken)
    return tuple(axis for axis in range(ndim) if axis not in used)


def product_dtype(name: str, lhs: DType, rhs: DType, preferred: DType | None) -> DType:
    """The type of a sum of products, after checking that `preferred` can hold it."""
    kinds = dtypes.kind(lhs), dtypes.kind(rhs)
    if not set(kinds) <= set("biufc"):
        raise TypeError(f"{name} takes numbers, but got dtypes {lhs} and {rhs}.")
    natural = lhs if lhs == rhs else max(lhs, rhs, key=_capacity)
    if preferred is None or preferred == natural:
        return natural
    given, wanted = dtypes.kind(natural), dtypes.kind(preferred)
    if wanted not in _WIDENINGS[given]:
        raise TypeError(f"{name}: operands of dtype {natural} cannot give the `preferred_element_type` {preferred}.")
    if wanted in "iu" and preferred.itemsize < natural.itemsize:
        raise TypeError(f"{name}: `preferred_element_type` {preferred} must not be narrower than the input {natural}.")
    return preferred


def _capacity(dtype: DType) -> tuple[int, ...]:
    kind = dtypes.kind(dtype)
    exponent = dtypes.finfo(dtype).nexp if kind in "fc" else 0
    return "buifc".index(kind), dtypes.itemsize_bits(dtype), exponent


@functools.lru_cache(maxsize=256)
def accumulation_dtype(lhs: DType, rhs: DType, out: DType) -> DType:
    """A type that NumPy can multiply matrices in without losing anything that the result would keep."""
    if not dtypes.is_inexact(out):
        return dtypes.int32 if dtypes.is_small(out) else out
    return np.result_type(dtypes.float32, *[dtype for dtype in (lhs, rhs, out) if dtype in _BLAS_TYPES])


@functools.lru_cache(maxsize=1024)
def _as_matmul(lhs: Shape, rhs: Shape, dimension_numbers: Any) -> Callable[[np.ndarray, np.ndarray], Any]:
    """A function that contracts arrays of these shapes with one call of `np.matmul`."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    if len(lhs) in (1, 2) and len(rhs) in (1, 2) and dimension_numbers == (((len(lhs) - 1,), (0,)), ((), ())):
        return np.matmul
    lhs_free, rhs_free = free_axes(len(lhs), lhs_contracted, lhs_batch), free_axes(len(rhs), rhs_contracted, rhs_batch)
    batch, rows, columns = [lhs[i] for i in lhs_batch], [lhs[i] for i in lhs_free], [rhs[i] for i in rhs_free]
    depth = math.prod(lhs[i] for i in lhs_contracted)
    lhs_order, lhs_shape = lhs_batch + lhs_free + lhs_contracted, (*batch, math.prod(rows), depth)
    rhs_order, rhs_shape = rhs_batch + rhs_contracted + rhs_free, (*batch, depth, math.prod(columns))
    shape = (*batch, *rows, *columns)
    multiply: Any = np.multiply if depth == 1 else np.matmul

    def contract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return multiply(a.transpose(lhs_order).reshape(lhs_shape), b.transpose(rhs_order).reshape(rhs_shape)).reshape(
            shape
        )

    return contract


class Bilinear(Builtin):
    """A sum of products of two arrays, with a `preferred_element_type`."""

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (lhs, rhs), (lhs_dot, rhs_dot) = primals, tangents
        out = self.bind(lhs, rhs, **params)
        zero = ad.Zero.from_primal_value(out)
        from_lhs = zero if type(lhs_dot) is ad.Zero else self.bind(lhs_dot, rhs, **params)
        from_rhs = zero if type(rhs_dot) is ad.Zero else self.bind(lhs, rhs_dot, **params)
        return out, ad.add_tangents(from_lhs, from_rhs)

    def expand_complex(self, lhs: Any, rhs: Any, *, preferred_element_type: DType | None, **params: Any) -> Any:
        out = product_dtype(self.name, typeof(lhs).dtype, typeof(rhs).dtype, preferred_element_type)
        part = dtypes.to_real(out)
        product = functools.partial(self.bind, preferred_element_type=part, **params)
        (a, b), (c, d) = _parts(lhs, part), _parts(rhs, part)
        if b is None and d is None:
            return cast(product(a, c), out)
        if b is None or d is None:
            return _convert.complex(product(a, c), product(a, d) if b is None else product(b, c))
        real = _arithmetic.sub(product(a, c), product(b, d))
        return _convert.complex(real, _arithmetic.add(product(a, d), product(b, c)))


def _parts(x: Any, dtype: DType) -> tuple[Any, Any]:
    if typeof(x).kind != "c":
        return cast(x, dtype), None
    return cast(_convert.real(x), dtype), cast(_convert.imag(x), dtype)


class DotGeneral(Bilinear):
    """Sums of products over paired axes. The result has the batch axes, then the left's free axes, then the right's."""

    def abstract(
        self, lhs: ShapedArray, rhs: ShapedArray, *, dimension_numbers: Any, preferred_element_type: Any, **params: Any
    ) -> ShapedArray:
        contracted, batch = dimension_numbers
        sides = ("lhs", lhs, contracted[0], batch[0]), ("rhs", rhs, contracted[1], batch[1])
        shape = []
        for name, aval, summed, shared in sides:
            axes = (*summed, *shared)
            if len(set(axes)) != len(axes) or not all(0 <= axis < aval.ndim for axis in axes):
                raise TypeError(
                    f"dot_general requires distinct {name} dimensions in range({aval.ndim}), "
                    f"got contracting {summed} and batch {shared} for shape {aval.shape}."
                )
            shape += [aval.shape[axis] for axis in free_axes(aval.ndim, axes)]
        for role, (lhs_axes, rhs_axes) in ("contracting", contracted), ("batch", batch):
            left, right = tuple(lhs.shape[axis] for axis in lhs_axes), tuple(rhs.shape[axis] for axis in rhs_axes)
            if left != right:
                raise TypeError(
                    f"dot_general requires {role} dimensions to have the same shape, got {left} and {right}. "
                    f"The operands have shapes {lhs.shape} and {rhs.shape}."
                )
        dtype = product_dtype(self.name, lhs.dtype, rhs.dtype, preferred_element_type)
        return ShapedArray((*left, *shape), dtype, lhs.weak_type and rhs.weak_type, vma=lhs.vma | rhs.vma)

    def reference(
        self, lhs: np.ndarray, rhs: np.ndarray, *, dimension_numbers: Any, preferred_element_type: Any, **params: Any
    ) -> Any:
        dtype = lhs.dtype
        if not (dtype is rhs.dtype is preferred_element_type and dtype in _BLAS_TYPES):
            out = product_dtype(self.name, dtype, rhs.dtype, preferred_element_type)
            wide = accumulation_dtype(dtype, rhs.dtype, out)
            lhs, rhs = lhs.astype(wide, copy=False), rhs.astype(wide, copy=False)
        return _as_matmul(lhs.shape, rhs.shape, dimension_numbers)(lhs, rhs)

    def transpose(
        self, cotangent: Any, lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any, **params: Any
    ) -> Any:
        contracted, batch = dimension_numbers
        side = 0 if ad.is_undefined_primal(lhs) else 1
        aval, other = (lhs.aval, rhs) if side == 0 else (rhs.aval, lhs)
        free = [free_axes(aval_of(x).ndim, contracted[i], batch[i]) for i, x in enumerate((lhs, rhs))]
        shared = tuple(range(len(batch[0])))
        first = len(shared) + (len(free[0]) if side == 0 else 0)
        summed = tuple(range(first, first + len(free[1 - side])))
        # The axes that were summed come back in the order that the other operand has them in.
        restored = tuple(mine for _, mine in sorted(zip(contracted[1 - side], contracted[side])))
        # Either factor can go on the left. The better order leaves the innermost axis innermost.
        if restored and restored[-1] == aval.ndim - 1:
            numbers = (summed, free[1 - side]), (shared, batch[1 - side])
            factors, axes = (cotangent, other), batch[side] + free[side] + restored
        else:
            numbers = (free[1 - side], summed), (batch[1 - side], shared)
            factors, axes = (other, cotangent), batch[side] + restored + free[side]
        result = cast(contract(*factors, numbers, precision, typeof(cotangent).dtype), aval.dtype)
        result = arrange(result, axes)
        return (result, None) if side == 0 else (None, result)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, dimension_numbers: Any, **params: Any) -> Any:
        contracted, batch = (
            tuple(tuple(axis + (dim is not None and axis >= dim) for axis in axes) for axes, dim in zip(pair, dims))
            for pair in dimension_numbers
        )
        if dims[0] is not None and dims[1] is not None:
            batch, dim = ((dims[0], *batch[0]), (dims[1], *batch[1])), 0
        else:
            free = [free_axes(typeof(x).ndim, contracted[i], batch[i]) for i, x in enumerate(args)]
            dim = len(batch[0]) + (free[0].index(dims[0]) if dims[1] is None else len(free[0]) + free[1].index(dims[1]))
        return self.bind(*args, dimension_numbers=(contracted, batch), **params), dim


dot_general_p = DotGeneral("dot_general")


def arrange(x: Any, labels: Sequence[Any]) -> Any:
    """Transpose `x`, whose axes have the given labels, so that the labels are in increasing order."""
    order = sorted(range(len(labels)), key=labels.__getitem__)
    return x if order == list(range(len(labels))) else _shapes.transpose(x, order)


def contract(lhs: Any, rhs: Any, dimension_numbers: Any, precision: Any = None, dtype: DType | None = None) -> Any:
    """`dot_general` for canonical arguments. Operands of different types are brought to one that holds both."""
    lhs_type, rhs_type = typeof(lhs).dtype, typeof(rhs).dtype
    if lhs_type != rhs_type:
        dtype = product_dtype("dot_general", lhs_type, rhs_type, dtype)
        common = accumulation_dtype(lhs_type, rhs_type, dtype)
        lhs, rhs = cast(lhs, common), cast(rhs, common)
    return dot_general_p.bind(
        lhs,
        rhs,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=dtype,
        out_sharding=None,
    )


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Sum products over pairs of axes, given as `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, dot_general, lhs, rhs, dimension_numbers, precision, preferred_element_type
        )
    (a, b), (c, d) = dimension_numbers
    index = operator.index
    numbers = (tuple(map(index, a)), tuple(map(index, b))), (tuple(map(index, c)), tuple(map(index, d)))
    dtype = None if preferred_element_type is None else dtypes.checked(preferred_element_type)
    if dtype is not None and any(dtypes.kind(dtype) not in _WIDENINGS.get(typeof(x).kind, "") for x in (lhs, rhs)):
        return cast(dot_general(lhs, rhs, numbers, precision), dtype)
    canonical = canonicalize_precision(precision)
    if canonical is not None and type(canonical) is not tuple:
        given = typeof(lhs).dtype, typeof(rhs).dtype
        dtype = product_dtype("dot_general", *given, dtype)
        lhs, rhs = map(cast, (lhs, rhs), rounded_types(canonical, *given))
    return contract(lhs, rhs, numbers, canonical, dtype)


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """The product of two vectors or matrices, or `dot_general` if `dimension_numbers` is given."""
    if dimension_numbers is None:
        left, right = typeof(lhs).shape, typeof(rhs).shape
        if len(left) not in (1, 2) or len(right) not in (1, 2) or left[-1] != right[0]:
            raise ValueError(
                with_user_line(f"Incompatible shapes for dot: got {left} and {right}. Give dimension_numbers.")
            )
        dimension_numbers = ((len(left) - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: PrecisionLike = None) -> Array:
    """Multiply two stacks of matrices that have the same leading axes."""
    ranks = typeof(lhs).ndim, typeof(rhs).ndim
    if min(ranks) < 2 or ranks[0] != ranks[1]:
        raise ValueError(with_user_line(f"batch_matmul needs arguments of equal rank, at least 2; got ranks {ranks}."))
    batch = range(ranks[0] - 2)
    return dot_general(lhs, rhs, (((ranks[0] - 1,), (ranks[0] - 2,)), (batch, batch)), precision)
