"""Rules for the primitives that move data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.xla import syntax
from cotan._backends.xla.rules.elementwise import widened
from cotan._backends.xla.writer import RULES, Value, Writer, rule
from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import eval_jaxpr
from cotan._core.primitive import quietly
from cotan._core.typing import Shape
from cotan.lax import _addressing
from cotan.lax import _formula as F
from cotan.lax._formula import Term, where
from cotan.lax._typed import cast, counting, index_dtype


@rule("iota")
def _iota(w: Writer, out: ShapedArray, *, dimension: int, **params: Any) -> Any:
    counter = out.update(dtype=index_dtype(out.shape[dimension]))
    return cast(w.op("iota", out=counter, iota_dimension=dimension), out.dtype)


@rule("broadcast_in_dim")
def _broadcast(w: Writer, out: ShapedArray, x: Value, *, broadcast_dimensions: Shape, **params: Any) -> Any:
    return w.broadcast(x, out.shape, broadcast_dimensions)


@rule("reshape")
def _reshape(w: Writer, out: ShapedArray, x: Value, *, dimensions: Shape | None = None, **params: Any) -> Any:
    return w.op("reshape", x if dimensions is None else lax.transpose(x, dimensions), out=out)


@rule("squeeze")
def _squeeze(w: Writer, out: ShapedArray, x: Value, **params: Any) -> Any:
    return w.op("reshape", x, out=out)


@rule("transpose")
def _transpose(w: Writer, out: ShapedArray, x: Value, *, permutation: Shape) -> Any:
    return w.op("transpose", x, out=out, permutation=permutation)


@rule("rev")
def _reverse(w: Writer, out: ShapedArray, x: Value, *, dimensions: Shape) -> Any:
    return w.op("reverse", x, out=out, dimensions=dimensions)


@rule("slice")
def _slice(w: Writer, out: ShapedArray, x: Value, *, strides: Shape | None, **bounds: Any) -> Any:
    return w.op("slice", x, out=out, strides=strides or (1,) * x.ndim, **bounds)


@rule("pad")
def _pad(w: Writer, out: ShapedArray, x: Value, fill: Value, *, padding_config: Sequence[Shape]) -> Any:
    low, high, interior = ([config[n] for config in padding_config] for n in range(3))
    return w.op("pad", x, fill, out=out, edge_padding_low=low, edge_padding_high=high, interior_padding=interior)


@rule("concatenate")
def _concatenate(w: Writer, out: ShapedArray, *pieces: Value, dimension: int) -> Any:
    return w.op("concatenate", *pieces, out=out, dimension=dimension)


@rule("strided_view")
def _strided_view(w: Writer, out: ShapedArray, x: Value, *, shape: Shape, starts: Shape, steps: Any) -> Any:
    dtype, strides = index_dtype(x.size), [int(np.prod(x.shape[axis + 1 :])) for axis in range(x.ndim)]
    offsets = Term(w.filled(ShapedArray(shape, dtype), int(np.dot(starts, strides))))
    for axis, step in enumerate(steps):
        if step is not None:
            offsets += Term(counting(shape, axis, dtype)) * (strides[step[0]] * step[1])
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(lax.reshape(x, (x.size,)), lax.expand_dims(offsets.value, (-1,)), numbers, (1,), mode="clip")


def _as_indices(x: Value, operand: Value) -> Any:
    """Indices in the signed type that suits the operand. Those that it cannot hold are still out of bounds."""
    dtype, index = index_dtype(max(operand.shape, default=0) + 1), Term(widened(x))
    if dtypes.iinfo(index.dtype).max > dtypes.iinfo(dtype).max:
        index = F.minimum(F.maximum(index, -1) if index.kind == "i" else index, int(dtypes.iinfo(dtype).max))
    return cast(index.value, dtype)


@rule("dynamic_slice")
def _dynamic_slice(w: Writer, out: ShapedArray, x: Value, *starts: Value, slice_sizes: Shape) -> Any:
    return w.op("dynamic_slice", x, *[_as_indices(start, x) for start in starts], out=out, slice_sizes=slice_sizes)


@rule("dynamic_update_slice")
def _dynamic_update_slice(w: Writer, out: ShapedArray, x: Value, update: Value, *starts: Value) -> Any:
    return w.op("dynamic_update_slice", x, update, *[_as_indices(start, x) for start in starts], out=out)


def _last_starts(w: Writer, x: Value, indices: Value, numbers: Any, sizes: Sequence[int]) -> Term:
    """For each of the indices, the largest at which a window is wholly inside `x`."""
    limits = [x.shape[axis] - sizes[axis] for axis in numbers[2]]
    pieces = [w.filled(ShapedArray((1,), indices.dtype), limit) for limit in limits]
    return Term(w.broadcast(lax.concatenate(pieces, 0), indices.shape, (indices.ndim - 1,)))


def _dimension_numbers(name: str, numbers: Any, indices: Value) -> str:
    fields = numbers._asdict()
    if name == "scatter":
        fields["input_batching_dims"] = fields.pop("operand_batching_dims")
    return syntax.record(name, **fields, index_vector_dim=indices.ndim - 1)


@rule("gather")
def _gather(w: Writer, out: ShapedArray, x: Value, indices: Value, **params: Any) -> Any:
    numbers, sizes = lax.GatherDimensionNumbers(*params["dimension_numbers"]), params["slice_sizes"]
    indices = _as_indices(indices, x)
    described = _dimension_numbers("gather", numbers, indices)
    result = w.op("gather", x, indices, out=out, dimension_numbers=described, slice_sizes=sizes)
    if params["mode"] is not _addressing.FILL_OR_DROP or not numbers.start_index_map:
        return result
    inside = (Term(indices) >= 0) & (Term(indices) <= _last_starts(w, x, indices, numbers, sizes))
    listing = [axis for axis in range(out.ndim) if axis not in numbers.offset_dims]
    whole = w.broadcast(lax.reduce_and(inside.value, (indices.ndim - 1,)), out.shape, listing)
    return w.op("select", whole, result, quietly(w.filled, out, params["fill_value"]), out=out)


def _scatter(
    combine: Callable[..., Any] | None, w: Writer, out: ShapedArray, x: Value, indices: Value, new: Value, **params: Any
) -> Any:
    if not new.size:
        return x
    numbers, jaxpr = lax.ScatterDimensionNumbers(*params["dimension_numbers"]), params["update_jaxpr"]
    indices, clips = _as_indices(indices, x), params["mode"] is _addressing.CLIP
    sizes = [1] * x.ndim
    for axis, position in zip(_addressing.window_axes(x.ndim, numbers), numbers.update_window_dims):
        sizes[axis] = new.shape[position]
    # StableHLO drops single elements that are out of bounds, so a window that is partly out is moved wholly out.
    moves = clips or any(sizes[axis] > 1 for axis in numbers.scatter_dims_to_operand_dims)
    if moves and indices.size:
        starts, last = Term(indices), _last_starts(w, x, indices, numbers, sizes)
        inside = F.minimum(F.maximum(starts, 0), last)
        indices = (inside if clips else where(inside == starts, starts, max(x.shape))).value
    if combine is not None:  # narrow floats are combined in float32, and rounded once
        x, new = (cast(y, dtypes.wider(y.dtype) or y.dtype) for y in (x, new))

    def update(old: Value, given: Value) -> Sequence[Any]:
        if combine is None:
            return [given] if jaxpr is None else eval_jaxpr(jaxpr, [], old, given)
        if out.kind == "b":
            return [(lax.max if combine in (lax.add, lax.max) else lax.min)(old, given)]
        return [combine(old, given)]

    result = w.op(
        "scatter",
        x,
        indices,
        new,
        out=x.aval,
        regions=[w.region(update, [x.aval.update(shape=())] * 2)],
        scatter_dimension_numbers=_dimension_numbers("scatter", numbers, indices),
        indices_are_sorted=params["indices_are_sorted"] and not moves,
        unique_indices=params["unique_indices"] and not moves,
    )
    return cast(result, out.dtype)


RULES["scatter"] = functools.partial(_scatter, None)
for _combine in lax.add, lax.sub, lax.mul, lax.min, lax.max:
    RULES[f"scatter-{_combine.__name__}"] = functools.partial(_scatter, _combine)
