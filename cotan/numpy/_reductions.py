"""Sums, products, extremes and moments along axes."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.dtypes import accumulator
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error, state
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.lax._axis_names import Part, Resolved, resolve, size_of
from cotan.lax._traced_once import traced_once
from cotan.numpy import _arithmetic
from cotan.numpy._logic import truth
from cotan.numpy._promotion import as_array, broadcast_together, convert, reject_out, user_dtype

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "max", "mean", "min", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip

Axis: TypeAlias = int | Sequence[int] | None
Axes: TypeAlias = tuple[int, ...]

_FUSED = 1 << 20  # elements
_IN_PARTS = ("sum", "prod", "max", "min", "all", "any", "mean", "var", "std")  # each device can reduce its own part
_WIDE_FLOATS = frozenset({dtypes.float32, dtypes.float64})


def reduced_axes(name: str, axis: Axis, ndim: int) -> Axes:
    """An `axis` argument as distinct non-negative axes, in the order given."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (canonicalize_axis(axis, ndim),)
    given: Any = concrete_or_error(None, axis, f"The axis argument of {name} must be known while tracing.")
    several = isinstance(given, (tuple, list, range)) or getattr(given, "ndim", 0) > 0
    axes = tuple(canonicalize_axis(each, ndim) for each in (given if several else [given]))
    if len(set(axes)) != len(axes):
        raise ValueError(with_user_line(f"duplicate value in 'axis' of {name}: {axis}"))
    return axes


class _AfterNames(tuple):
    """Axes of an array whose axis 0 stands for named axes, or for each device's part of them along `devices`."""

    devices = Resolved()


def _reduce(reduce: Callable[..., Array], x: Array, axes: Axes) -> Array:
    result = reduce(x, axes)
    if type(axes) is not _AfterNames or not axes.devices:
        return result
    if reduce is lax.reduce_sum:
        return lax.psum(result, axes.devices)
    return reduce(lax.all_gather(result, axes.devices), (0,))


def _has_names(axis: Any) -> bool:
    return type(axis) is str or (type(axis) is tuple and str in map(type, axis))


def keep_axes(x: Array, axes: Axes, keepdims: Any = True) -> Array:
    """Put back reduced axes, with size 1."""
    if type(axes) is _AfterNames:
        axes = tuple(axis - 1 for axis in axes[1:])
    return lax.expand_dims(x, axes) if keepdims and axes else x


def _cast(x: Array, dtype: DType) -> Array:
    if x.aval.kind == "c" and dtypes.kind(dtype) not in "cb":
        return lax.convert_element_type(x, dtype)  # which warns
    return convert(x, dtype)


def operands(name: str, a: ArrayLike, axis: Axis, out: None, where: ArrayLike) -> tuple[Array, Axes, Any]:
    """Check what every reduction takes. A mask comes back with the shape of the array."""
    if out is not None:
        reject_out(name, out)
    if state.axes and _has_names(axis):
        given: Any = (axis,) if isinstance(axis, str) else axis
        a, axes, where = operands(name, a, tuple(x for x in given if type(x) is not str), None, where)
        names, after = resolve([x for x in given if type(x) is str]), _AfterNames((0, *[x + 1 for x in axes]))
        if name in _IN_PARTS:
            after.devices = Resolved(axis for x in names if type(x) is Part for axis in x.mesh_axes)
        gathered = Resolved(x for x in names if x not in after.devices)
        a, where = lax.all_gather((a, where), gathered, to="invarying")
        return a, after, where
    a = as_array(name, a)
    axes = reduced_axes(name, axis, a.aval.ndim)
    if where is not None:
        where = as_array(name, where)
        if where.dtype != dtypes.bool_:
            raise ValueError(with_user_line(f"jnp.{name}: where must be None or a boolean array; got {where.dtype}."))
        a, where = broadcast_together(name, a, where)
    return a, axes, where


def masked(x: Array, where: Any, fill: Any) -> Array:
    return x if where is None else lax.select_n_p.bind(where, convert(fill, x.dtype), x)


def start_value(name: str, initial: ArrayLike, dtype: DType) -> Array:
    if shape := as_array(name, initial).shape:
        raise ValueError(with_user_line(f"initial value of {name} must be a scalar. Got array of shape {shape}"))
    return convert(initial, dtype)


def _total_dtype(name: str, a: Array, dtype: DTypeLike, promote_integers: bool) -> DType:
    if dtype is not None:
        return user_dtype(name, dtype)
    kind = a.aval.kind
    if kind in "fc" or (kind != "b" and not promote_integers):
        return a.aval.dtype
    if not promote_integers:
        return dtypes.int32
    default = dtypes.default_uint() if kind == "u" else dtypes.default_int()
    return default if kind in "biu" and a.dtype.itemsize < default.itemsize else a.dtype


@functools.partial(traced_once, compile_from=0)
def _widened_sum(a: Array, *, axes: Axes, dtype: DType) -> Array:
    """Compiled even when it is called eagerly, so that no wide copy of the array is made."""
    return convert(lax.reduce_sum(convert(a, accumulator(dtype)), axes), dtype)


def _total(
    name: str, a: Array, axes: Axes, where: Any, dtype: DTypeLike, initial: ArrayLike, promote_integers: bool
) -> Array:
    """A sum or a product."""
    if dtype is None and where is None and initial is None and a.aval.dtype in _WIDE_FLOATS and not a.aval.weak_type:
        return _reduce(lax.reduce_sum if name == "sum" else lax.reduce_prod, a, axes)
    adding, dtype = name == "sum", _total_dtype(name, a, dtype, promote_integers)
    if adding and where is None and initial is None and a.dtype.itemsize < accumulator(dtype).itemsize:
        if not state.trace.staging and type(a.size) is int and a.size >= _FUSED and a.aval.kind != "c":
            return _widened_sum(a, axes=axes, dtype=dtype)
    x = masked(_cast(a, accumulator(dtype)), where, 0 if adding else 1)
    if x.aval.kind == "b":
        total = _reduce(lax.reduce_or if adding else lax.reduce_and, x, axes)
    else:
        total = _reduce(lax.reduce_sum if adding else lax.reduce_prod, x, axes)
    if initial is not None:
        total = (_arithmetic.add if adding else _arithmetic.multiply)(start_value(name, initial, x.dtype), total)
    return convert(total, dtype)


def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
    promote_integers: bool = True,
) -> Array:
    """The sum over `axis`. Small integers widen to the default size, and narrow floats are added in float32."""
    a, axes, where = operands("sum", a, axis, out, where)
    return keep_axes(_total("sum", a, axes, where, dtype, initial, promote_integers), axes, keepdims)


def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
    promote_integers: bool = True,
) -> Array:
    """The product over `axis`, with the dtype that `sum` would have."""
    a, axes, where = operands("prod", a, axis, out, where)
    return keep_axes(_total("prod", a, axes, where, dtype, initial, promote_integers), axes, keepdims)


def _extreme(name: str, a: ArrayLike, axis: Axis, out: None, keepdims: bool, initial: ArrayLike, where: Any) -> Array:
    a, axes, where = operands(name, a, axis, out, where)
    if initial is None:
        if where is not None:
            raise ValueError(with_user_line(f"{name} has no identity, so to use a where mask give it an 'initial'."))
        if not a.aval.size and not builtins.all(a.shape[axis] for axis in axes):
            raise ValueError(
                with_user_line(f"zero-size array to reduction operation {name} which has no identity. Pass 'initial'.")
            )
    reduce, pick = (lax.reduce_max, lax.max) if name == "max" else (lax.reduce_min, lax.min)
    x = convert(a, a.aval.dtype)
    result = _reduce(reduce, x if where is None else masked(x, where, dtypes.extreme(x.dtype, name == "min")), axes)
    if initial is not None:
        result = pick(start_value(name, initial, x.dtype), result)
    return keep_axes(result, axes, keepdims)


def max(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The largest element over `axis`, or NaN if there is one."""
    return _extreme("max", a, axis, out, keepdims, initial, where)


def min(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The smallest element over `axis`, or NaN if there is one."""
    return _extreme("min", a, axis, out, keepdims, initial, where)


def ptp(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Array:
    """The largest element less the smallest."""
    a, axes, _ = operands("ptp", a, axis, out, None)
    return lax.sub(max(a, axes, keepdims=keepdims), min(a, axes, keepdims=keepdims))


def all(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: ArrayLike = None) -> Array:
    """Whether every element over `axis` is non-zero."""
    a, axes, where = operands("all", a, axis, out, where)
    return keep_axes(_reduce(lax.reduce_and, masked(truth(a), where, True), axes), axes, keepdims)


def any(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: ArrayLike = None) -> Array:
    """Whether some element over `axis` is non-zero."""
    a, axes, where = operands("any", a, axis, out, where)
    return keep_axes(_reduce(lax.reduce_or, masked(truth(a), where, False), axes), axes, keepdims)


def count_nonzero(a: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """How many elements over `axis` are non-zero."""
    return sum(truth(as_array("count_nonzero", a)), axis, keepdims=keepdims)


def _count(x: Array, axes: Axes, where: Any) -> Any:
    """How many elements each result is made of: a Python integer, unless there is a mask."""
    if where is None:
        count = math.prod([x.aval.shape[axis] for axis in axes])
        return count * size_of(axes.devices) if type(axes) is _AfterNames else count
    return convert(_reduce(lax.reduce_sum, convert(where, dtypes.default_int()), axes), x.dtype)


def _mean(x: Array, axes: Axes, where: Any) -> Array:
    return lax.div(_reduce(lax.reduce_sum, masked(x, where, 0), axes), convert(_count(x, axes, where), x.aval.dtype))


def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
) -> Array:
    """The mean over `axis`. Integers give floats, and narrow floats are added in float32."""
    a, axes, where = operands("mean", a, axis, out, where)
    dtype = dtypes.to_inexact(a.aval.dtype) if dtype is None else user_dtype("mean", dtype)
    working = accumulator(dtype)
    if not dtypes.is_inexact(dtype) and (dtype.itemsize < 4 or dtype == dtypes.bool_):
        a, working = _cast(a, dtype), dtypes.int32  # The count may not fit in the dtype itself.
    return keep_axes(convert(_mean(_cast(a, working), axes, where), dtype), axes, keepdims)


def variance(
    name: str, a: Array, axes: Axes, where: Any, dtype: DTypeLike, ddof: ArrayLike, center: ArrayLike
) -> Array:
    """The variance or, for a name that ends in "std", its root."""
    root = name.endswith("std")
    dtype = dtypes.to_real(dtypes.to_inexact(a.dtype)) if dtype is None else _moment_dtype(name, a, dtype, root)
    working = accumulator(dtypes.to_inexact(dtype))
    x = convert(a, dtypes.to_complex(working) if a.aval.kind == "c" else working)
    center = keep_axes(_mean(x, axes, where), axes) if center is None else convert(as_array(name, center), x.dtype)
    # Masking before squaring keeps a hidden NaN out of the derivative too.
    spread = masked(lax.sub(x, center) if center.ndim in (0, x.ndim) else x - center, where, 0)
    squares = lax.square(spread) if x.aval.kind != "c" else lax.square(lax.real(spread)) + lax.square(lax.imag(spread))
    total, count = _reduce(lax.reduce_sum, squares, axes), _count(squares, axes, where)
    if type(count) is int and isinstance(ddof, (int, float)):
        result = total / (count - ddof if count > ddof else math.nan)
    else:
        freedom = convert(count, total.dtype) - convert(ddof, total.dtype)
        result = masked(total / masked(freedom, freedom > 0, 1), freedom > 0, math.nan)
    return convert(lax.sqrt(result) if root else result, dtype)


def _moment_dtype(name: str, a: Array, dtype: DTypeLike, root: bool) -> DType:
    dtype = user_dtype(name, dtype)
    if root and not dtypes.is_inexact(dtype):
        raise ValueError(with_user_line(f"dtype argument to jnp.{name} must be inexact; got {dtype}"))
    if a.aval.kind == "c" and dtypes.kind(dtype) != "c":
        raise ValueError(with_user_line(f"{name} of complex values cannot work in the real dtype {dtype}. Omit dtype."))
    return dtype


def _correction(ddof: ArrayLike, correction: ArrayLike) -> ArrayLike:
    if correction is not None and not (isinstance(ddof, int) and ddof == 0):
        raise ValueError(with_user_line("ddof and correction can't be provided simultaneously."))
    return ddof if correction is None else correction


def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
    mean: ArrayLike = None,
    correction: int | float | None = None,
) -> Array:
    """The sum of squared distances from the mean, over the count less `ddof` (or `correction`, its other name)."""
    a, axes, where = operands("var", a, axis, out, where)
    return keep_axes(variance("var", a, axes, where, dtype, _correction(ddof, correction), mean), axes, keepdims)


def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
    mean: ArrayLike = None,
    correction: int | float | None = None,
) -> Array:
    """The standard deviation: the square root of `var`."""
    a, axes, where = operands("std", a, axis, out, where)
    return keep_axes(variance("std", a, axes, where, dtype, _correction(ddof, correction), mean), axes, keepdims)


def _position(name: str, find: Callable[..., Array], a: ArrayLike, axis: Any, out: None, keepdims: Any) -> Array:
    a, axes, _ = operands(name, a, None if axis is None else operator.index(axis), out, None)
    x, along = (lax.reshape(a, (a.size,)), 0) if axis is None else (a, axes[0])
    return keep_axes(find(x, along, dtypes.default_int()), axes, keepdims)


def argmax(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The index of the first largest element along `axis`, or in the flattened array. NaN counts as largest."""
    return _position("argmax", lax.argmax, a, axis, out, keepdims)


def argmin(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
    """The index of the first smallest element along `axis`, or in the flattened array. NaN counts as smallest."""
    return _position("argmin", lax.argmin, a, axis, out, keepdims)


def _running(name: str, a: ArrayLike, axis: Any, dtype: DTypeLike, out: None, promote_integers: bool = False) -> Array:
    reject_out(name, out)
    a, adding = as_array(name, a), name.endswith("sum")
    if axis is None or a.ndim == 0:
        a = lax.reshape(a, (a.size,))
    axis = canonicalize_axis(0 if axis is None else axis, a.ndim)
    dtype = _total_dtype(name, a, dtype, promote_integers or a.aval.kind == "b")
    if dtype == dtypes.bool_:
        return truth((lax.cummax if adding else lax.cummin)(convert(truth(a), dtypes.int8), axis))
    return (lax.cumsum if adding else lax.cumprod)(_cast(a, dtype), axis)


def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Array:
    """The running sum along `axis`, or of the flattened array."""
    return _running("cumsum", a, axis, dtype, out)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: None = None) -> Array:
    """The running product along `axis`, or of the flattened array."""
    return _running("cumprod", a, axis, dtype, out)


def _cumulative(name: str, x: ArrayLike, axis: int | None, dtype: DTypeLike, first: int | None) -> Array:
    x = as_array(name, x)
    if x.ndim == 0 or (axis is None and x.ndim > 1):
        raise ValueError(with_user_line(f"{name} needs a 1-D array, or an explicit axis; got shape {x.shape}."))
    result = _running(name, x, axis, dtype, None, promote_integers=name == "cumulative_sum")
    if first is None:
        return result
    axis = canonicalize_axis(axis or 0, x.ndim)
    return lax.pad(result, convert(first, result.dtype), [(int(i == axis), 0, 0) for i in range(x.ndim)])


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """The array API's running sum, which widens small integers and can start with zero."""
    return _cumulative("cumulative_sum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    """The array API's running product, which can start with one."""
    return _cumulative("cumulative_prod", x, axis, dtype, 1 if include_initial else None)


amax, amin = max, min
