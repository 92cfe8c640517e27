"""Reductions over sliding windows (pooling), and their derivatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._core import dtypes
from cotan._core.array import scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.typing import Shape
from cotan.interpreters import ad, batching
from cotan.lax import _creation, _logic, _reductions, _shapes
from cotan.lax import _formula as F
from cotan.lax._builtin import Builtin
from cotan.lax._formula import Term
from cotan.lax._geometry import Padding, backward_padding, numpy_windows, padded, window_counts
from cotan.lax._opaque import strided_view_p
from cotan.lax._shapes import dilated
from cotan.lax._slicing import slice as strided_slice
from cotan.lax._typed import cast, counting, index_dtype, run_on_numpy, zero_unless

__all__ = [
    "reduce_window_max_p",
    "reduce_window_min_p",
    "reduce_window_sum_p",
    "select_and_gather_add_p",
    "select_and_scatter_add_p",
]


class Windows(NamedTuple):
    """Where the windows lie. The fields are parameters of every primitive that slides one."""

    window_dimensions: Shape
    window_strides: Shape
    padding: Padding
    base_dilation: Shape
    window_dilation: Shape

    @staticmethod
    def of(params: dict[str, Any]) -> "Windows":
        ones = (1,) * len(params["window_dimensions"])
        return Windows(*[params.get(field, ones) for field in Windows._fields])

    def counts(self, shape: Shape) -> Shape:
        """How many windows an operand of this shape has along each axis, after checking that they can lie in it."""
        for field, values in self._asdict().items():
            if len(values) != len(shape):
                raise TypeError(f"reduce_window needs {field} for each axis of the shape {shape}, got {values}.")
            if field != "padding" and any(value < 1 for value in values):
                raise TypeError(f"The {field} of reduce_window must be positive, got {values}.")
        return window_counts(shape, *self)

    def with_axis(self, axis: int) -> dict[str, Any]:
        """The parameters for an operand with one more axis, along which nothing slides."""
        neutral = 1, 1, (0, 0), 1, 1
        return {field: _shapes.inserted(values, axis, one) for field, values, one in zip(self._fields, self, neutral)}

    def pad(self, x: Any, fill: Any) -> Any:
        return padded(x, fill, [(*pads, spacing - 1) for pads, spacing in zip(self.padding, self.base_dilation)])

    def view(self, x: Any, fill: Any) -> tuple[Any, Shape]:
        """The windows of `x`, and the leading axes, which run within one."""
        counts = self.counts(typeof(x).shape)
        wide = [axis for axis, size in enumerate(self.window_dimensions) if size != 1]
        view = strided_view_p.bind(
            self.pad(x, fill),
            shape=(*[self.window_dimensions[axis] for axis in wide], *counts),
            starts=(0,) * len(counts),
            steps=(*[(axis, self.window_dilation[axis]) for axis in wide], *enumerate(self.window_strides)),
        )
        return view, tuple(range(len(wide)))


def _summed(x: Any, axes: Shape) -> Any:
    """A sum that does not round to half precision on the way."""
    dtype = typeof(x).dtype
    return cast(_reductions.reduce_sum(cast(x, dtypes.accumulator(dtype)), axes), dtype)


class _Pooling(Builtin):
    ufunc: Any
    kinds = "biufc"
    reduce: Callable[[Any, Shape], Any]

    def identity(self, dtype: Any) -> Any:
        raise NotImplementedError

    def abstract(self, x: ShapedArray, **params: Any) -> ShapedArray:
        self.check_kind(x, self.kinds)
        return x.update(shape=Windows.of(params).counts(x.shape))

    def reference(self, x: np.ndarray, **params: Any) -> np.ndarray:
        windows = Windows.of(params)
        counts = windows.counts(x.shape)
        if not all(counts):
            return np.zeros(counts, x.dtype)
        view = numpy_windows(x, self.identity(x.dtype), *windows)
        wide = dtypes.float64 if self.ufunc is np.add and dtypes.kind(x.dtype) == "f" else x.dtype
        return self.ufunc.reduce(view, tuple(range(x.ndim, 2 * x.ndim)), wide)

    def expand(self, x: Any, **params: Any) -> Any:
        out = self.abstract(typeof(x), **params)
        return self.reduce(*Windows.of(params).view(x, self.identity(out.dtype))) if out.size else _creation.zeros(out)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, int]:
        return self.bind(args[0], **Windows.of(params).with_axis(dims[0])), dims[0]


class SumPooling(_Pooling):
    """The sum of each window."""

    ufunc, reduce, kinds, linear = np.add, staticmethod(_summed), "iufc", True

    def identity(self, dtype: Any) -> Any:
        return 0

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        window, strides, padding, spacing, spread = Windows.of(params)
        shape, counts = x.aval.shape, typeof(cotangent).shape
        if not (all(shape) and all(counts)):
            return [None]
        if window == strides and set(spacing + spread) == {1}:  # The windows tile the operand.
            tiles = [size for pair in zip(counts, window) for size in pair]
            repeated = _shapes.broadcast_in_dim(cotangent, tiles, range(0, len(tiles), 2))
            return [_unpadded(repeated, shape, Windows.of(params))]
        extents = map(dilated, shape, spacing), map(dilated, window, spread), map(dilated, counts, strides)
        padding = tuple(map(backward_padding, *extents, [low for low, _ in padding]))
        return [self.bind(cotangent, **Windows(window, spacing, padding, strides, spread)._asdict())]


def _unpadded(tiles: Any, shape: Shape, windows: Windows) -> Any:
    """Undo `windows.pad`, for an array that has each padded axis as two: (tile, place in the tile)."""
    sizes = typeof(tiles).shape
    covered = [count * width for count, width in zip(sizes[::2], sizes[1::2])]
    extents = list(map(dilated, shape, windows.base_dilation))
    config = [(-low, extent + low - size, 0) for (low, _), extent, size in zip(windows.padding, extents, covered)]
    x = padded(_shapes.reshape(tiles, covered), 0, config)
    return x if tuple(extents) == shape else strided_slice(x, (0,) * len(shape), extents, windows.base_dilation)


class ExtremePooling(_Pooling):
    """The largest or the smallest element of each window."""

    def __init__(self, name: str, largest: bool) -> None:
        super().__init__(name)
        self.largest, self.ufunc = largest, np.maximum if largest else np.minimum
        self.reduce = _reductions.reduce_max if largest else _reductions.reduce_min

    def identity(self, dtype: Any) -> Any:
        return dtypes.extreme(dtype, not self.largest)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        select = _logic.ge_p if self.largest else _logic.le_p
        return self.bind(*primals, **params), select_and_gather_add_p.bind(
            *tangents, *primals, select_prim=select, **params
        )


reduce_window_sum_p = SumPooling("reduce_window_sum")
reduce_window_max_p = ExtremePooling("reduce_window_max", True)
reduce_window_min_p = ExtremePooling("reduce_window_min", False)


def _numbering(shape: Shape, axes: Sequence[Sequence[tuple[int, int]]], radices: Shape) -> Term:
    """A number for each place in a window. Along each axis the place is a sum of (axis of `shape`) * (step)."""
    dtype = index_dtype(math.prod(radices))
    number = Term(_creation.zeros(ShapedArray((), dtype)))
    for i, parts in enumerate(axes):
        for axis, step in parts:
            if shape[axis] > 1:
                number = number + Term(counting(shape, axis, dtype)) * (step * math.prod(radices[i + 1 :]))
    return number


class _Selection(Builtin):
    """Linear maps that depend on which element of each window of `operand` is first among its extreme ones."""

    def winners(self, operand: Any, windows: Windows, select_prim: Any) -> tuple[Term, Term, Shape]:
        """The number of each window's winner, the numbers of all places in the windows, and the radices they use."""
        pooling = reduce_window_max_p if select_prim is _logic.ge_p else reduce_window_min_p
        view, axes = windows.view(operand, pooling.identity(typeof(operand).dtype))
        extents = map(dilated, windows.window_dimensions, windows.window_dilation)
        radices = tuple(-(-extent // stride) * stride for extent, stride in zip(extents, windows.window_strides))
        within = iter(axes)
        parts = [[(next(within), step)] if size > 1 else [] for size, step in zip(windows[0], windows.window_dilation)]
        places, values = _numbering(typeof(view).shape, parts, radices), Term(view)
        best = Term(_shapes.broadcast_to_rank(pooling.reduce(view, axes), typeof(view).ndim))
        candidates = F.where((values == best) | (values != values), places, math.prod(radices))
        return Term(_reductions.reduce_min(candidates.value, axes)), places, radices

    def reference(self, *values: np.ndarray, **params: Any) -> np.ndarray:
        return run_on_numpy(self.expand, *values, **params)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        if type(tangents[0]) is ad.Zero:
            return out, ad.Zero.from_primal_value(out)
        return out, self.bind(tangents[0], primals[1], **params)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, int]:
        size = batching.batch_size(args, dims)
        arrays = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims)]
        return self.bind(*arrays, **params | Windows.of(params).with_axis(0)), 0


class SelectAndGatherAdd(_Selection):
    """For each window, the element of `tangents` at the winner."""

    def abstract(self, tangents: ShapedArray, operand: ShapedArray, **params: Any) -> ShapedArray:
        if tangents.shape != operand.shape:
            raise TypeError(f"{self.name} needs arguments of one shape, got {tangents.shape} and {operand.shape}.")
        return tangents.update(shape=Windows.of(params).counts(operand.shape))

    def expand(self, tangents: Any, operand: Any, **params: Any) -> Any:
        windows, out = Windows.of(params), self.abstract(typeof(tangents), typeof(operand), **params)
        if not out.size:
            return _creation.zeros(out)
        winners, places, _ = self.winners(operand, windows, params["select_prim"])
        view, axes = windows.view(tangents, 0)
        chosen = places == Term(_shapes.broadcast_to_rank(winners.value, typeof(view).ndim))
        return _summed(zero_unless(chosen.value, view), axes)

    def transpose(self, cotangent: Any, tangents: Any, operand: Any, **params: Any) -> list[Any]:
        return [select_and_scatter_add_p.bind(cotangent, operand, **params), None]


class SelectAndScatterAdd(_Selection):
    """Add each window's element of `source` at the winner."""

    def abstract(self, source: ShapedArray, operand: ShapedArray, **params: Any) -> ShapedArray:
        if source.shape != (counts := Windows.of(params).counts(operand.shape)):
            raise TypeError(f"{self.name} needs a source of shape {counts}, one per window; got {source.shape}.")
        return source.update(shape=operand.shape)

    def expand(self, source: Any, operand: Any, **params: Any) -> Any:
        """Nothing is scattered: each element asks the few windows that cover it whether it has won there."""
        windows, out = Windows.of(params), self.abstract(typeof(source), typeof(operand), **params)
        if not (out.size and typeof(source).size):
            return _creation.zeros(out)
        winners, _, radices = self.winners(operand, windows, params["select_prim"])
        # Cut an axis into tiles of one stride. Place p of tile q is place p + j * stride of window q - j.
        strides, ndim = windows.window_strides, out.ndim
        covering = [radix // stride for radix, stride in zip(radices, strides)]
        tiles = [
            size
            for count, n, stride in zip(typeof(source).shape, covering, strides)
            for size in (count + n - 1, stride)
        ]
        shape = (*covering, *tiles)
        steps = (*[(axis, -1) for axis in range(ndim)], *[step for axis in range(ndim) for step in ((axis, 1), None)])

        def seen_from_elements(x: Any) -> Any:
            x = padded(x, scalar_like(x, 0), [(n - 1, n - 1, 0) for n in covering])
            return strided_view_p.bind(x, shape=shape, starts=tuple(n - 1 for n in covering), steps=steps)

        places = _numbering(shape, [[(i, strides[i]), (ndim + 2 * i + 1, 1)] for i in range(ndim)], radices)
        won = places == Term(seen_from_elements(winners.value))
        total = _summed(zero_unless(won.value, seen_from_elements(source)), tuple(range(ndim)))
        return _unpadded(total, out.shape, windows)

    def transpose(self, cotangent: Any, source: Any, operand: Any, **params: Any) -> list[Any]:
        return [select_and_gather_add_p.bind(cotangent, operand, **params), None]


select_and_gather_add_p = SelectAndGatherAdd("select_and_gather_add")
select_and_scatter_add_p = SelectAndScatterAdd("select_and_scatter_add")
