"""Running sums, products and extremes. Sums and products of floats keep their totals in double precision."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sizes import is_symbolic
from cotan._core.typing import ArrayLike, DType
from cotan.interpreters import ad
from cotan.lax import _arithmetic, _creation, _reductions, _shapes, _slicing
from cotan.lax import _formula as F
from cotan.lax._builtin import Builtin
from cotan.lax._elementwise import widen
from cotan.lax._geometry import padded
from cotan.lax._scan import scan
from cotan.lax._typed import cast, over_rows

__all__ = [
    "cumlogsumexp",
    "cumlogsumexp_p",
    "cummax",
    "cummax_p",
    "cummin",
    "cummin_p",
    "cumprod",
    "cumprod_p",
    "cumsum",
    "cumsum_p",
]

_UNROLLED = 4  # the longest axis that gets no loop
_CHUNK = 1 << 14  # the least work that is worth a thread
_ENOUGH_ROWS = 16  # from this many rows on, threads take whole rows
_LANES = 32


class Cumulative(Builtin):
    """Each element combined with all that come before it along `axis`, or after it if `reverse`."""

    kinds = "iufc"
    ufunc: Any
    combine: Callable[[Any, Any], Any]
    reduce: Any = None  # the matching reduction, if regrouping the elements cannot overflow

    def identity(self, dtype: DType) -> Any:
        raise NotImplementedError

    def running_dtype(self, dtype: DType) -> DType:
        return {"f": dtypes.float64, "c": dtypes.complex128}.get(dtypes.kind(dtype), dtype)

    def abstract(self, x: ShapedArray, *, axis: int, reverse: bool) -> ShapedArray:
        self.check_kind(x, self.kinds)
        if not 0 <= axis < x.ndim:
            raise ValueError(f"{self.name}: axis {axis} is not in range({x.ndim}) for an array of shape {x.shape}.")
        return x

    def reference(self, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        x = widen(x)
        dtype = self.running_dtype(x.dtype)
        out = self.ufunc.accumulate(np.flip(x, axis) if reverse else x, axis, dtype)
        return np.flip(out, axis) if reverse else out

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, axis: int, reverse: bool) -> tuple[Any, int]:
        return self.bind(args[0], axis=axis + (dims[0] <= axis), reverse=reverse), dims[0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        """The derivative of the loop. It divides by nothing, so it holds at zeros too."""
        (out,), (tangent,) = ad.jvp_flat(lambda x: [self.expand(x, **params, in_chunks=False)], primals, tangents)
        return out, tangent

    def expand(self, x: Any, *, axis: int, reverse: bool, in_chunks: bool = True) -> Any:
        shape, size = typeof(x).shape, typeof(x).size
        if not size or shape[axis] == 1:
            return x
        if type(shape[axis]) is int and shape[axis] <= _UNROLLED:
            return self._unrolled(x, axis, reverse)
        inner = math.prod(shape[axis + 1 :])
        rows = _shapes.reshape(x, (math.prod(shape[:axis]), shape[axis], *[inner] * (inner != 1)))
        return _shapes.reshape(self._along_rows(rows, reverse, in_chunks), shape)

    def _unrolled(self, x: Any, axis: int, reverse: bool) -> Any:
        aval = typeof(x)
        wide, order = cast(x, self.running_dtype(aval.dtype)), -1 if reverse else 1
        totals: list[Any] = []
        for position in range(aval.shape[axis])[::order]:
            item = _slicing.index_in_dim(wide, position, axis)
            totals.append(self.combine(totals[-1], item) if totals else item)
        return cast(_slicing.concatenate(totals[::order], axis), aval.dtype)

    def _loop(self, row: Any, start: Any = None, *, reverse: bool) -> Any:
        """Accumulate along the first axis."""
        aval = typeof(row)
        wide = self.running_dtype(aval.dtype)

        def step(total: Any, item: Any) -> tuple[Any, Any]:
            total = self.combine(total, cast(item, wide))
            return total, cast(total, aval.dtype)

        start = _creation.filled(aval.shape[1:], self.identity(wide), wide) if start is None else start
        return scan(step, start, row, reverse=reverse)[1]

    def _along_rows(self, rows: Any, reverse: bool, in_chunks: bool) -> Any:
        """Accumulate along the second axis."""
        aval, loop = typeof(rows), functools.partial(self._loop, reverse=reverse)
        count, length, *inner = aval.shape
        most = 0 if is_symbolic(aval.size) else min(length * math.prod(inner) // _CHUNK, length // 8, 64)
        if not in_chunks or self.reduce is None or most < 4 or count >= _ENOUGH_ROWS or aval.kind == "c":
            return over_rows(loop, rows)
        # A few long rows are cut up for the threads. A first pass, which vectorises, finds where each chunk starts.
        number = next((n for n in range(most, most // 4, -1) if length % n == 0), most)
        chunks = self._chunks(rows, number)
        totals = self.reduce(cast(chunks, self.running_dtype(aval.dtype)), (2,))
        starts = self._shifted(over_rows(loop, totals), reverse)
        out = over_rows(loop, _shapes.collapse(chunks, 0, 2), _shapes.collapse(starts, 0, 2))
        return _rejoined(out, aval)

    def _chunks(self, rows: Any, number: int) -> Any:
        """The second axis as two, of which the first has size `number`."""
        count, length, *inner = typeof(rows).shape
        config = [(0, 0, 0), (0, -length % number, 0), *[(0, 0, 0)] * len(inner)]
        filled = padded(rows, self.identity(typeof(rows).dtype), config)
        return _shapes.reshape(filled, (count, number, -(-length // number), *inner))

    def _shifted(self, totals: Any, reverse: bool) -> Any:
        """Running totals along the second axis, without each position's own element."""
        config = [(0, 0, 0)] * typeof(totals).ndim
        config[1] = (-1, 1, 0) if reverse else (1, -1, 0)
        return padded(totals, self.identity(typeof(totals).dtype), config)


def _rejoined(chunks: Any, aval: ShapedArray) -> Any:
    count, length, *inner = aval.shape
    rows = _shapes.reshape(chunks, (count, typeof(chunks).size * length // aval.size, *inner))
    return _slicing.slice_in_dim(rows, 0, length, axis=1)


class CumSum(Cumulative):
    ufunc, combine, reduce = np.add, staticmethod(_arithmetic.add), staticmethod(_reductions.reduce_sum)
    linear = True
    jvp: Any = None

    def identity(self, dtype: DType) -> Any:
        return -0.0 if dtypes.is_inexact(dtype) else 0

    def transpose(self, cotangent: Any, x: Any, *, axis: int, reverse: bool) -> list[Any]:
        return [self.bind(cotangent, axis=axis, reverse=not reverse)]


class CumProd(Cumulative):
    ufunc, combine = np.multiply, staticmethod(_arithmetic.mul)

    def identity(self, dtype: DType) -> Any:
        return 1


class CumMax(Cumulative):
    ufunc, combine, reduce = np.maximum, staticmethod(_arithmetic.max), staticmethod(_reductions.reduce_max)
    falling = False

    def identity(self, dtype: DType) -> Any:
        value = dtypes.extreme(dtype, self.falling)
        return complex(value, value) if dtypes.kind(dtype) == "c" else value

    def running_dtype(self, dtype: DType) -> DType:
        return dtype


class CumMin(CumMax):
    ufunc: Any = np.minimum
    combine, reduce = staticmethod(_arithmetic.min), staticmethod(_reductions.reduce_min)
    falling = True


class CumLogSumExp(Cumulative):
    kinds = "f"
    ufunc = np.logaddexp

    @staticmethod
    def combine(x: Any, y: Any) -> Any:
        a, b = F.Term(x), F.Term(y)
        high, low = F.where(a >= b, a, b), F.where(a >= b, b, a)
        gap = F.where((low == high) & (abs(high) == math.inf), -math.inf, low - high)
        return (high + F.log1p(F.exp(gap))).value

    def identity(self, dtype: DType) -> Any:
        return dtypes.extreme(dtype, False)

    def _along_rows(self, rows: Any, reverse: bool, in_chunks: bool) -> Any:
        """A step is slow, so many rows, or chunks of a row, take it together in the lanes of a vector."""
        aval = typeof(rows)
        if is_symbolic(aval.size) or aval.size >= _LANES * aval.shape[1] or aval.shape[1] < _LANES * _LANES:
            order = (1, 0, *range(2, aval.ndim))
            return _shapes.transpose(self._loop(_shapes.transpose(rows, order), reverse=reverse), order)
        chunks = self._chunks(cast(rows, dtypes.float64), _LANES)
        within = self._along_rows(_shapes.collapse(chunks, 0, 2), reverse, in_chunks)
        within = _shapes.reshape(within, typeof(chunks).shape)
        totals = _slicing.index_in_dim(within, 0 if reverse else -1, 2, keepdims=False)
        starts = self._shifted(self._along_rows(totals, reverse, in_chunks), reverse)
        return cast(_rejoined(self.combine(_shapes.expand_dims(starts, (2,)), within), aval), aval.dtype)


cumsum_p = CumSum("cumsum")
cumprod_p = CumProd("cumprod")
cummax_p = CumMax("cummax")
cummin_p = CumMin("cummin")
cumlogsumexp_p = CumLogSumExp("cumlogsumexp")


def cumsum(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running sum along `axis`."""
    return cumsum_p.bind(operand, axis=operator.index(axis), reverse=bool(reverse))


def cumprod(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running product along `axis`."""
    return cumprod_p.bind(operand, axis=operator.index(axis), reverse=bool(reverse))


def cummax(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running maximum along `axis`."""
    return cummax_p.bind(operand, axis=operator.index(axis), reverse=bool(reverse))


def cummin(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """The running minimum along `axis`."""
    return cummin_p.bind(operand, axis=operator.index(axis), reverse=bool(reverse))


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """`log(cumsum(exp(operand)))`, without overflow."""
    return cumlogsumexp_p.bind(operand, axis=operator.index(axis), reverse=bool(reverse))
