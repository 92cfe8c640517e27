"""Evenly spaced numbers, and grids of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array, scalar, to_array
from cotan._core.avals import ShapedArray, canonicalize_axis, canonicalize_shape
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import dynamic_size, is_symbolic, max_dim
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, DType, DTypeLike
from cotan.lax._convert import convert
from cotan.lax._shapes import replaced
from cotan.numpy._conversion import placed
from cotan.numpy._creation import static_int
from cotan.numpy._promotion import as_arrays, broadcast_together, promote_dtypes_inexact, user_dtype

__all__ = ["arange", "fromfunction", "geomspace", "indices", "linspace", "logspace", "meshgrid", "mgrid", "ogrid"]


def _static_number(value: Any, what: str) -> Any:
    if type(value) in (int, float):
        return value
    value = np.asarray(concrete_or_error(None, value, f"It arose in the '{what}' argument of jnp.arange."))
    if value.ndim or dtypes.kind(value.dtype) not in "biuf":
        raise ValueError(with_user_line(f"The arguments of arange must be real scalars; got {what}={value}."))
    return value.item()


def _symbolic_range(start: Any, stop: Any, step: Any, dtype: DTypeLike) -> Array:
    if not all(is_symbolic(x) or isinstance(x, (int, np.integer)) for x in (start, stop, step)):
        message = f"With symbolic sizes, the arguments of arange must be integers; got {start}, {stop} and {step}."
        raise ValueError(with_user_line(message))
    dtype = dtypes.default_int() if dtype is None else user_dtype("arange", dtype)
    distance, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    counts = lax.iota(dtypes.default_int(), max_dim((distance + stride - 1) // stride, 0))
    return convert(counts * step + start, dtype)


def arange(
    start: ArrayLike,
    stop: ArrayLike | None = None,
    step: ArrayLike | None = None,
    dtype: DTypeLike = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """The numbers from `start` up to, but not including, `stop`. With one argument, from 0. All must be static."""
    if out_sharding is not None:
        return with_out_sharding(out_sharding, arange, start, stop, step, dtype, device=device)
    given = [x for x in (start, stop, step) if x is not None]
    start, stop = (0, start) if stop is None else (start, stop)
    if (
        step is None
        and dynamic_size(stop) is not None
        and not is_symbolic(start)
        and _static_number(start, "start") == 0
    ):
        return lax.iota(dtypes.default_int() if dtype is None else user_dtype("arange", dtype), stop)
    if is_symbolic(*given):
        return placed(_symbolic_range(start, stop, 1 if step is None else step, dtype), device)
    start, stop = _static_number(start, "start"), _static_number(stop, "stop")
    step = 1 if step is None else _static_number(step, "step")
    dtype = dtypes.result_type(*given) if dtype is None else user_dtype("arange", dtype)
    if start == 0 and step == 1:
        return placed(lax.iota(dtype, max(0, math.ceil(stop))), device)
    if step == 0:
        raise ZeroDivisionError(with_user_line("The step of arange must not be zero."))
    if not dtypes.is_integer(dtype) or not type(start) is type(stop) is type(step) is int:
        narrow = dtypes.kind(dtype) == "f" and dtype.itemsize < 4
        return placed(convert(np.arange(start, stop, step, dtype=None if narrow else dtype), dtype), device)
    counts = lax.iota(dtype, len(range(start, stop, step)))
    counts = counts if step == 1 else lax.mul(counts, convert(step, dtype))
    return placed(counts if start == 0 else lax.add(counts, convert(start, dtype)), device)


def _ends(name: str, start: ArrayLike, stop: ArrayLike, dtype: DTypeLike) -> tuple[Array, Array, DType]:
    """Both ends in the shape and type to compute with, and the result's dtype."""
    dtype = promote_dtypes_inexact(start, stop, name=name)[0].dtype if dtype is None else user_dtype(name, dtype)
    working = dtypes.to_inexact(dtype)
    working = dtypes.float32 if working.itemsize < 4 else working
    ends = [convert(x if isinstance(x, (int, float)) else as_arrays(name, x)[0], working) for x in (start, stop)]
    start, stop = broadcast_together(name, *ends)
    return start, stop, dtype


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, along a new `axis`. `retstep` also gives the spacing."""
    num = static_int(num, "'num' argument of jnp.linspace")
    if num < 0:
        raise ValueError(with_user_line(f"Number of samples, {num}, must be non-negative."))
    start, stop, dtype = _ends("linspace", start, stop, dtype)
    axis = canonicalize_axis(static_int(axis, "'axis' argument of jnp.linspace"), start.ndim + 1)
    intervals = num - 1 if endpoint else num
    first, last = lax.expand_dims(start, (axis,)), lax.expand_dims(stop, (axis,))
    inner, divisor = (
        max_dim(intervals, 0),
        scalar(max_dim(intervals, 1), ShapedArray((), dtypes.to_real(start.dtype), True)),
    )
    counts = lax.broadcasted_iota(dtypes.to_real(start.dtype), replaced((1,) * first.ndim, axis, inner), axis)
    if dtypes.is_inexact(dtype):
        # Weighing both ends cannot overflow, and keeps a symmetric range symmetric.
        fraction = convert(counts / divisor, start.dtype)
        points = first * (1 - fraction) + last * fraction
    else:
        # Dividing last keeps whole numbers whole, so that rounding down does not lose one.
        points = first + counts * (last - first) / divisor
    if endpoint and num:
        points = lax.concatenate([points, last], axis) if intervals else first
        if is_symbolic(num):
            points = jnp.where(to_array(num) == 1, first, points)
    points = placed(convert(lax.floor(points) if dtypes.is_integer(dtype) else points, dtype), device)
    if not retstep:
        return points
    step = jnp.where(to_array(intervals) > 0, (stop - start) / divisor, math.nan)
    return points, convert(step, dtypes.to_inexact(dtype))


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Array:
    """`base` raised to each of `linspace(start, stop, num)`."""
    start, stop, dtype = _ends("logspace", start, stop, dtype)
    return convert(jnp.power(base, linspace(start, stop, num, endpoint, axis=axis)), dtype)


def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, dtype: DTypeLike = None, axis: int = 0
) -> Array:
    """`num` numbers from `start` to `stop`, each a constant multiple of the one before."""
    start, stop, dtype = _ends("geomspace", start, stop, dtype)
    direction = jnp.sign(start)
    magnitudes = logspace(jnp.log10(start / direction), jnp.log10(stop / direction), num, endpoint)
    # The ends are known exactly, whatever the logarithms lose.
    points = (magnitudes * direction[None]).at[:1].set(start[None])
    if endpoint and points.shape[0]:
        points = points.at[-1].set(jnp.where(to_array(points.shape[0]) > 1, stop, start))
    return convert(jnp.moveaxis(points, 0, axis), dtype)


def _spread(vectors: Sequence[Array], axes: Sequence[int], sparse: bool) -> list[Array]:
    """Lay each vector along its own axis of a common grid."""
    sizes = dict(zip(axes, (x.size for x in vectors)))
    shape, ones = [sizes[axis] for axis in range(len(axes))], (1,) * len(axes)
    return [
        lax.broadcast_in_dim(x, replaced(ones, axis, x.size) if sparse else shape, (axis,))
        for x, axis in zip(vectors, axes)
    ]


def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> list[Array]:
    """Coordinate arrays for the grid that the vectors span. With "xy" indexing the first two axes swap."""
    vectors = as_arrays("meshgrid", *xi)
    if not copy:
        raise ValueError(with_user_line("meshgrid only supports copy=True: arrays have no writable views."))
    if indexing not in ("xy", "ij"):
        raise ValueError(with_user_line(f"Valid values for indexing are 'xy' and 'ij', got {indexing!r}."))
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(with_user_line(f"meshgrid takes vectors, got shapes {[x.shape for x in vectors]}."))
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    return _spread(vectors, axes, sparse)


def indices(dimensions: Sequence[int], dtype: DTypeLike = None, sparse: bool = False) -> Any:
    """For each axis of a shape, every element's index along it: stacked, or as a tuple that broadcasts."""
    shape = canonicalize_shape([static_int(size, "'dimensions' argument of jnp.indices") for size in dimensions])
    dtype = dtypes.default_int() if dtype is None else user_dtype("indices", dtype)
    grids = _spread([lax.iota(dtype, size) for size in shape], range(len(shape)), sparse)
    return tuple(grids) if sparse else lax.stack(grids) if grids else lax.iota(dtype, 0)


def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: DTypeLike = float, **kwargs: Any) -> Any:
    """An array whose element at each index is `function(*index)`, which is traced once and mapped."""
    from cotan import vmap

    shape = canonicalize_shape(shape)
    for axis in reversed(range(len(shape))):
        function = _mapped(vmap, function, replaced((None,) * len(shape), axis, 0))
    return function(*[arange(size, dtype=dtype) for size in shape], **kwargs)


def _mapped(vmap: Callable[..., Any], function: Callable[..., Any], in_axes: tuple[Any, ...]) -> Callable[..., Any]:
    return lambda *args, **kwargs: vmap(lambda *index: function(*index, **kwargs), in_axes)(*args)


def slice_values(span: slice) -> Array:
    """The numbers that a slice stands for in `mgrid` and `r_`. An imaginary step is a number of points."""
    start, step = 0 if span.start is None else span.start, 1 if span.step is None else span.step
    if np.iscomplexobj(step):
        return linspace(start, span.stop, int(abs(step)))
    return arange(start, span.stop, step)


class _Grid:
    """Index it with slices to get coordinate arrays: stacked for `mgrid`, and a list that broadcasts for `ogrid`."""

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return slice_values(key)
        vectors = [slice_values(span) for span in key]
        dtype = np.result_type(*[x.dtype for x in vectors], np.int8)
        grids = meshgrid(*[convert(x, dtypes.checked(dtype)) for x in vectors], indexing="ij", sparse=self._sparse)
        return grids if self._sparse else lax.stack(grids) if grids else to_array(np.arange(0))


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
