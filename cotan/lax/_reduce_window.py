"""`reduce_window`, and the primitives that apply a user's function over sliding windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import ArrayImpl, typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import eval_jaxpr
from cotan._core.source import with_user_line
from cotan._core.staging import DebugInfo, trace_to_jaxpr
from cotan._core.trace import concrete_numpy
from cotan._core.tree import tree_flatten
from cotan._core.typing import Shape
from cotan.lax import _arithmetic, _creation, _pooling, _reductions, _shapes
from cotan.lax import _formula as F
from cotan.lax._addressing import GatherDimensionNumbers, ScatterDimensionNumbers
from cotan.lax._builtin import Builtin
from cotan.lax._formula import Term
from cotan.lax._gather import gather
from cotan.lax._geometry import explicit_padding, padtype_to_pads
from cotan.lax._pooling import Windows
from cotan.lax._scatter import one_by_one, scatter_parameters
from cotan.lax._shapes import dilated, int_tuple, size_tuple
from cotan.lax._typed import counting, positions_like

__all__ = ["reduce_window", "reduce_window_p", "reduce_window_shape_tuple", "select_and_scatter_p"]


def _reduced(arrays: Sequence[Any], fills: Sequence[Any], combine: Callable[..., Any], windows: Windows) -> list[Any]:
    """Reduce the windows with `combine(*left, *right)`. They are gathered, so that the result can be transformed."""
    counts = windows.counts(typeof(arrays[0]).shape)
    if not all(counts):
        return [_creation.zeros(typeof(x).update(shape=counts)) for x in arrays]

    def gathered(x: Any, fill: Any) -> Any:
        x = windows.pad(x, fill)
        for axis in reversed(range(len(counts))):
            shape, grid = typeof(x).shape, (counts[axis], windows.window_dimensions[axis], 1)
            if grid[1] == 1 and grid[0] == shape[axis]:
                x = _shapes.expand_dims(x, (axis + 1,))
                continue
            starts = Term(counting(grid, 0)) * windows.window_strides[axis]
            positions = starts + Term(counting(grid, 1)) * windows.window_dilation[axis]
            numbers = GatherDimensionNumbers((*range(axis), *range(axis + 2, len(shape) + 1)), (axis,), (axis,))
            x = gather(x, positions.value, numbers, _shapes.replaced(shape, axis, 1))
        return x

    views, within = list(map(gathered, arrays, fills)), range(1, 2 * len(counts), 2)
    return _reductions.reduce(views, list(fills), lambda left, right: list(combine(*left, *right)), within)


class ReduceWindow(Builtin):
    """Reduce the windows of several arrays together. The arguments are the arrays, then their initial values."""

    multiple_results = True
    cache_types = False

    def expand(self, *args: Any, jaxpr: Any, consts: Sequence[Any], **params: Any) -> list[Any]:
        count = len(args) // 2
        return _reduced(args[:count], args[count:], functools.partial(eval_jaxpr, jaxpr, consts), Windows.of(params))


class SelectAndScatter(Builtin):
    """Choose an element of each window with `select`, and `scatter` the window's `source` element into its place."""

    cache_types = False

    def expand(self, operand: Any, source: Any, initial: Any, **params: Any) -> Any:
        aval = typeof(operand)
        select, combine = (
            functools.partial(eval_jaxpr, params[f"{name}_jaxpr"], params[f"{name}_consts"])
            for name in ("select", "scatter")
        )

        def choose(a: Any, i: Any, b: Any, j: Any) -> list[Any]:
            first = (Term(j) == aval.size) | ((Term(i) != aval.size) & Term(select(a, b)[0]))
            return [F.where(first, Term(x), Term(y)).value for x, y in ((a, b), (i, j))]

        positions = positions_like(operand)
        nowhere = _creation.filled((), aval.size, typeof(positions).dtype)
        winners = _reduced([operand, positions], [initial, nowhere], choose, Windows.of(params))[1]
        if typeof(source).shape != typeof(winners).shape:
            raise TypeError(f"{self.name} needs a source of shape {typeof(winners).shape}, got {typeof(source).shape}.")
        options = scatter_parameters(ScatterDimensionNumbers((), (0,), (0,)), False, False, None)
        flat, targets = _shapes.broadcast(initial, (aval.size,)), _shapes.expand_dims(winners, (-1,))
        return _shapes.reshape(one_by_one(lambda x, y: combine(x, y)[0], flat, targets, source, options), aval.shape)


reduce_window_p = ReduceWindow("reduce_window")
select_and_scatter_p = SelectAndScatter("select_and_scatter")


def _own_primitive(computation: Any, aval: ShapedArray, initial: Any) -> Builtin | None:
    """The primitive for a sum, a maximum or a minimum that starts from its identity."""
    value = concrete_numpy(initial)
    if value is None or value.ndim or aval.kind not in "biufc":
        return None
    if computation is _arithmetic.add:
        return _pooling.reduce_window_sum_p if value == 0 else None
    if computation is _arithmetic.max and value.item() in (-np.inf, dtypes.extreme(aval.dtype, False)):
        return _pooling.reduce_window_max_p
    if computation is _arithmetic.min and value.item() in (np.inf, dtypes.extreme(aval.dtype, True)):
        return _pooling.reduce_window_min_p
    return None


def _windows_of(window: Any, strides: Any, padding: Any, base_dilation: Any, window_dilation: Any) -> Windows:
    size = size_tuple(window)
    steps, spacing, spread = (
        (1,) * len(size) if x is None else int_tuple(x) for x in (strides, base_dilation, window_dilation)
    )
    return Windows(size, steps, explicit_padding("reduce_window", padding), spacing, spread)


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[..., Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """Reduce each sliding window of an array, or of a pytree of equally shaped arrays, with `computation(a, b)`.

    `init_value` should be the identity of the computation; it also fills the padding. With `lax.add`, `lax.max` or
    `lax.min` this is pooling.
    """
    (arrays, tree), (initial, initial_tree) = tree_flatten(operand), tree_flatten(init_value)
    if tree != initial_tree or not arrays:
        raise ValueError(
            with_user_line(f"reduce_window needs arrays, and init_values like them: {tree}, {initial_tree}.")
        )
    avals = [typeof(x) for x in arrays]
    windows = _windows_of(
        window_dimensions, window_strides, () if isinstance(padding, str) else padding, base_dilation, window_dilation
    )
    if isinstance(padding, str):
        extents = list(map(dilated, windows.window_dimensions, windows.window_dilation))
        windows = windows._replace(
            padding=tuple(padtype_to_pads(avals[0].shape, extents, windows.window_strides, padding))
        )
    if len(arrays) == 1 and (pooling := _own_primitive(computation, avals[0], initial[0])) is not None:
        return tree.unflatten([pooling.bind(arrays[0], **windows._asdict())])
    starts = [typeof(x) for x in initial]
    if any(x.shape != avals[0].shape or start.shape or x.dtype != start.dtype for x, start in zip(avals, starts)):
        raise TypeError(
            with_user_line(
                f"reduce_window needs operands of one shape and scalar init_values of their dtypes: {avals}, {starts}."
            )
        )

    def flat(*scalars: Any) -> list[Any]:
        outputs, found = tree_flatten(
            computation(tree.unflatten(scalars[: len(arrays)]), tree.unflatten(scalars[len(arrays) :]))
        )
        if found != tree:
            raise ValueError(with_user_line(f"The computation of reduce_window must return {tree}, got {found}."))
        return outputs

    jaxpr, consts = trace_to_jaxpr(flat, starts * 2, DebugInfo("reduce_window", computation))
    # A parameter must not hold tracers, so a computation that closes over some is written out in place.
    apply = reduce_window_p.bind if all(type(x) is ArrayImpl for x in consts) else reduce_window_p.expand
    return tree.unflatten(apply(*arrays, *initial, jaxpr=jaxpr, consts=tuple(consts), **windows._asdict()))


def reduce_window_shape_tuple(
    operand_shape: Sequence[int],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Shape:
    """The shape of the result of `reduce_window`."""
    windows = _windows_of(window_dimensions, window_strides, padding, base_dilation, window_dilation)
    return windows.counts(tuple(operand_shape))
