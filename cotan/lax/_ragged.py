"""Bounded integers, and the operations on ragged arrays that need more than their types."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan import lax  # for the modules that import this one
from cotan._core import dtypes
from cotan._core.array import scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sizes import RaggedSize, bint
from cotan._core.source import with_user_line
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import concrete_numpy
from cotan._core.typing import DType, Shape
from cotan.lax._builtin import Builtin


def convert_bounded(x: Any, new_dtype: DType) -> Any:
    """Convert to or from a `bint`. A value out of range is an error if it is known, and is clamped if it is traced."""
    if isinstance(typeof(x).dtype, bint):
        if typeof(x).dtype == new_dtype:
            return x
        return lax._convert.convert(lax.bitcast_convert_type_p.bind(x, new_dtype=bint.storage), new_dtype)
    if typeof(x).kind not in "iu":
        raise TypeError(with_user_line(f"Only integers can be converted to {new_dtype}, but got {typeof(x).dtype}."))
    known = concrete_numpy(x)
    if known is not None and known.size and not 0 <= known.min() <= known.max() <= new_dtype.bound:
        raise ValueError(
            with_user_line(f"Values from {known.min()} to {known.max()} do not fit in {new_dtype}. Raise the bound.")
        )
    highest = min(new_dtype.bound, dtypes.iinfo(typeof(x).dtype).max)
    clamped = lax._convert.convert(lax.clamp_p.bind(scalar_like(x, 0), x, scalar_like(x, highest)), bint.storage)
    return lax.bitcast_convert_type_p.bind(clamped, new_dtype=new_dtype)


def fill_beyond(x: Any, axis: int, length: Any, identity: Callable[[DType], Any]) -> Any:
    """`x` with `identity(dtype)` from position `length` on along `axis`. `length` is a scalar or shaped like `x`."""
    aval = typeof(x)
    inside = lax.lt(lax.broadcasted_iota(bint.storage, aval.shape, axis), lax._convert.convert(length, bint.storage))
    return lax.select_n_p.bind(inside, lax._convert.convert(identity(aval.dtype), aval.dtype, aval.weak_type), x)


class Relabel(Builtin):
    """A ragged array seen as its padded data, or the other way round. It changes nothing but the type."""

    linear = True

    def abstract(self, x: ShapedArray, *, shape: Shape) -> ShapedArray:
        return x.update(shape=shape)

    def transpose(self, cotangent: Any, x: Any, *, shape: Shape) -> list[Any]:
        return [self.bind(cotangent, shape=x.aval.shape)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, shape: Shape) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        return self.bind(x, shape=(*shape[:dim], x.shape[dim], *shape[dim:])), dim


relabel_p = Relabel("relabel")


def bounds(shape: Sequence[Any]) -> Shape:
    return tuple(size.bound if type(size) is RaggedSize else size for size in shape)


def _cannot_cut(shape: Shape) -> TypeError:
    return TypeError(
        with_user_line(f"A ragged axis of shape {shape} can only be taken whole, with `:`. Mask it with jnp.where.")
    )


def slice_ragged(x: Any, starts: Sequence[Any], limits: Sequence[Any], strides: Sequence[int] | None) -> Any:
    """`lax.slice` of an array that has ragged axes."""
    shape, steps = x.shape, strides or (1,) * x.ndim
    for size, *span in zip(shape, starts, limits, steps):
        if type(size) is RaggedSize and span != [0, size, 1]:
            raise _cannot_cut(shape)
    part = lax.slice(relabel_p.bind(x, shape=bounds(shape)), starts, bounds(limits), strides)
    return relabel_p.bind(part, shape=tuple(old if type(old) is RaggedSize else n for old, n in zip(shape, part.shape)))


def index_ragged(x: Any, index: Any, get: Callable[[Any], Any]) -> Any:
    """`x[index]` for an array that has ragged axes, where `get` applies the index to an ordinary array."""
    entries = [entry for entry in (index if type(index) is tuple else (index,)) if entry is not None]
    gap = next((position for position, entry in enumerate(entries) if entry is ...), len(entries))
    entries[gap : gap + 1] = [slice(None)] * (x.ndim - len(entries) + (gap < len(entries)))
    for size, entry in zip(x.shape, entries):
        is_mask = getattr(entry, "dtype", type(entry)) in (dtypes.bool_, bool)
        if is_mask or (type(size) is RaggedSize and not (type(entry) is slice and entry == slice(None))):
            raise _cannot_cut(x.shape)
    part = get(relabel_p.bind(x, shape=bounds(x.shape)))
    # The axes of the result that grow with the ragged ones are ragged.
    longer = x.aval.update(shape=[size.bound + 1 if type(size) is RaggedSize else size for size in x.shape])
    grown = trace_to_jaxpr(lambda y: [get(y)], [longer])[0].outvars[0].aval.shape
    ragged = (size for size in x.shape if type(size) is RaggedSize)
    return relabel_p.bind(part, shape=tuple(n if n == other else next(ragged) for n, other in zip(part.shape, grown)))
