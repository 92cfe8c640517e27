"""Rules for reductions, sliding windows, running totals and sorting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax
from cotan._backends.xla import syntax
from cotan._backends.xla.rules.elementwise import compare, widened
from cotan._backends.xla.writer import RULES, Value, Writer, rule
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.typing import DType, Shape
from cotan.lax import _cumulative
from cotan.lax._formula import Term
from cotan.lax._geometry import padded
from cotan.lax._pooling import Windows
from cotan.lax._typed import cast, counting

COMBINES: dict[str, Callable[..., Any]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "logsumexp": _cumulative.CumLogSumExp.combine,
}


def _identity(how: str, dtype: DType) -> Any:
    if how in ("max", "min", "logsumexp"):
        extreme = dtypes.extreme(dtype, how == "min")
        return complex(extreme, extreme) if dtypes.kind(dtype) == "c" else extreme
    return {"prod": 1, "and": -1}.get(how, 0)


def combiner(w: Writer, how: str, dtype: DType) -> str:
    """The region that combines two scalars."""
    return w.region(lambda x, y: [COMBINES[how](x, y)], [ShapedArray((), dtype)] * 2)


def _combined(w: Writer, operation: str, how: str, out: ShapedArray, x: Value, **attributes: Any) -> Any:
    """A `reduce` or a `reduce_window`. Sums and products of narrow floats are rounded only at the end."""
    x = widened(x) if how in ("max", "min") else cast(x, dtypes.wider(x.dtype) or x.dtype)
    start = w.filled(ShapedArray((), x.dtype), _identity(how, x.dtype))
    regions = [combiner(w, how, x.dtype)]
    return cast(w.op(operation, x, start, out=out.update(dtype=x.dtype), regions=regions, **attributes), out.dtype)


def _reduction(how: str, w: Writer, out: ShapedArray, x: Value, *, axes: Shape, **params: Any) -> Any:
    if not x.size:
        return w.filled(out, _identity(how, out.dtype).real)
    return _combined(w, "reduce", how, out, x, dimensions=sorted(axes))


def _sliding(windows: Windows) -> dict[str, Any]:
    return {
        "window_dimensions": windows.window_dimensions,
        "window_strides": windows.window_strides,
        "padding": syntax.table(windows.padding, 2),
        "base_dilations": windows.base_dilation,
        "window_dilations": windows.window_dilation,
    }


def _pooling(how: str, w: Writer, out: ShapedArray, x: Value, **params: Any) -> Any:
    return _combined(w, "reduce_window", how, out, x, **_sliding(Windows.of(params))) if x.size and x.ndim else None


def _running(how: str, w: Writer, out: ShapedArray, x: Value, *, axis: int, reverse: bool) -> Any:
    """Windows as long as the axis, which XLA knows to be a scan."""
    sizes, padding, ones = [1] * x.ndim, [(0, 0)] * x.ndim, (1,) * x.ndim
    sizes[axis], padding[axis] = x.shape[axis], (0, x.shape[axis] - 1) if reverse else (x.shape[axis] - 1, 0)
    return _combined(
        w, "reduce_window", how, out, x, **_sliding(Windows(tuple(sizes), ones, tuple(padding), ones, ones))
    )


for _how in COMBINES:
    RULES[f"reduce_{_how}"] = functools.partial(_reduction, _how)
    RULES[f"reduce_window_{_how}"] = functools.partial(_pooling, _how)
    RULES[f"cum{_how}"] = functools.partial(_running, _how)


def _region_of(w: Writer, jaxpr: ClosedJaxpr) -> str:
    return w.region(lambda *args: w.walk(jaxpr, args), jaxpr.in_avals)


@rule("reduce")
def _reduce(w: Writer, out: list[ShapedArray], *args: Value, jaxpr: ClosedJaxpr, dimensions: Shape, **rest: Any) -> Any:
    if jaxpr.effects:
        return None
    return w.op("reduce", *args, out=out, regions=[_region_of(w, jaxpr)], dimensions=sorted(dimensions))


@rule("reduce_window")
def _reduce_window(w: Writer, out: list[ShapedArray], *args: Value, jaxpr: Any, consts: Any, **params: Any) -> Any:
    if jaxpr.effects or not args[0].size or not args[0].ndim:
        return None
    regions = [_region_of(w, ClosedJaxpr(jaxpr, consts))]
    return w.op("reduce_window", *args, out=out, regions=regions, **_sliding(Windows.of(params)))


@rule("select_and_scatter_add")
def _select_and_scatter_add(w: Writer, out: ShapedArray, source: Value, x: Value, **params: Any) -> Any:
    windows, select = Windows.of(params), params["select_prim"]
    if max(windows.base_dilation + windows.window_dilation, default=2) > 1 or not source.size or x.aval.kind == "c":
        return None
    # Padding takes part in the choice, as the least or the greatest number.
    x = widened(windows.pad(x, dtypes.extreme(x.dtype, select is not lax.ge_p)))
    source = cast(source, dtypes.wider(source.dtype) or source.dtype)
    if source.dtype != x.dtype:
        if dtypes.wider(x.dtype) != source.dtype:
            return None
        x = cast(x, source.dtype)
    keeps = w.region(lambda a, b: [lax.bitwise_or(select.bind(a, b), lax.ne(a, a))], [ShapedArray((), x.dtype)] * 2)
    result = w.op(
        "select_and_scatter",
        x,
        source,
        w.filled(ShapedArray((), x.dtype), 0),
        out=x.aval,
        regions=[keeps, combiner(w, "sum", x.dtype)],
        window_dimensions=windows.window_dimensions,
        window_strides=windows.window_strides,
    )
    return cast(padded(result, 0, [(-low, -high, 0) for low, high in windows.padding]), out.dtype)


def _sorted(w: Writer, arrays: Sequence[Value], axis: int, precedes: Callable[..., Any]) -> list[Value]:
    """Sort by `precedes(lefts, rights)`, which is given an element of each array from two places."""
    scalars = [x.aval.update(shape=()) for x in arrays for _ in range(2)]
    regions = [w.region(lambda *pairs: [precedes(pairs[::2], pairs[1::2])], scalars)]
    return w.op("sort", *arrays, out=[x.aval for x in arrays], regions=regions, dimension=axis, is_stable=True)


@rule("sort")
def _sort(w: Writer, out: list[ShapedArray], *arrays: Value, dimension: int, num_keys: int, **params: Any) -> Any:
    def keys(elements: Sequence[Value]) -> list[Term]:
        terms = map(Term, elements[:num_keys])
        return [part for x in terms for part in ((x.real, x.imag) if x.kind == "c" else (x,))]

    def less(a: Term, b: Term) -> Term:
        return (a < b) | ((a == a) & (b != b)) if a.kind == "f" else a < b

    def precedes(lefts: Sequence[Value], rights: Sequence[Value]) -> Any:
        *earlier, last = zip(keys(lefts), keys(rights))
        result = less(*last)
        for a, b in reversed(earlier):
            result = less(a, b) | (~less(b, a) & result)
        return result.value

    results = _sorted(w, list(map(widened, arrays)), dimension, precedes)
    return [cast(x, aval.dtype) for x, aval in zip(results, out)]


@rule("top_k")
def _top_k(w: Writer, out: list[ShapedArray], x: Value, *, k: int, axis: int) -> Any:
    """The first of a sort with positions, which XLA knows not to carry out in full."""
    arrays = [widened(x), counting(x.shape, axis, dtypes.int32)]
    results = _sorted(w, arrays, axis, lambda lefts, rights: compare(w, "GT", lefts[0], rights[0], total=True))
    return [cast(lax.slice_in_dim(y, 0, k, axis=axis), aval.dtype) for y, aval in zip(results, out)]
