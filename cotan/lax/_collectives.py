"""The primitives that work across a named axis: the examples of a `vmap`, or the devices of a `shard_map`.

Each primitive says what it does to all the examples stacked along axis 0, and its batching rule follows from that.
"""

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.avals import ShapedArray, canonicalize_axis
from cotan._core.config import settings
from cotan._core.source import with_user_line
from cotan.interpreters import batching
from cotan.lax._axis_names import Names, Resolved, listed, resolve, size_of, unbound
from cotan.lax._builtin import Builtin

__all__ = ["all_gather_p", "all_to_all_p", "axis_index", "axis_index_p", "pmax_p", "pmin_p", "ppermute_p", "psum_p"]

Groups = tuple[tuple[int, ...], ...] | None


def checked_groups(axis_index_groups: Any, names: Names) -> tuple[Groups, int]:
    """The checked groups, and how many examples work together."""
    size = size_of(names)
    if axis_index_groups is None:
        return None, size
    groups = tuple(tuple(map(operator.index, group)) for group in axis_index_groups)
    if len(names) != 1 or sorted(sum(groups, ())) != list(range(size)) or len(set(map(len, groups))) > 1:
        raise ValueError(
            with_user_line(f"axis_index_groups must split the {size} indices of one axis into equal groups: {groups}.")
        )
    return groups, len(groups[0])


def _rows(x: Any, rows: Sequence[int]) -> Array:
    shape = typeof(x).shape
    numbers = lax.GatherDimensionNumbers(tuple(range(1, len(shape))), (0,), (0,))
    return lax.gather(x, np.array(rows, np.int32).reshape(-1, 1), numbers, (1, *shape[1:]), mode="clip")


def regroup(x: Any, axis: int, count: int, sizes: Sequence[int]) -> Array:
    """Reshape `count` axes, from `axis` on, to `sizes`."""
    shape = typeof(x).shape
    return lax.reshape(x, (*shape[:axis], *sizes, *shape[axis + count :]))


def join_axes(x: Any, axis: int) -> Array:
    return regroup(x, axis, 2, [math.prod(typeof(x).shape[axis : axis + 2])])


def cut_axis(x: Any, axis: int, pieces: int) -> Array:
    return regroup(x, axis, 1, [pieces, typeof(x).shape[axis] // pieces])


def _resized(aval: ShapedArray, axis: int, size: int) -> ShapedArray:
    return aval.update(shape=(*aval.shape[:axis], size, *aval.shape[axis + 1 :]))


class Collective(Builtin):
    """`on_stack(x, **params)` gives the result for stacked examples, and 0 if it is stacked too or None if shared."""

    names_param = "axis_name"
    axis_params: tuple[str, ...] = ()  # the parameters that are positions in one example
    on_stack: Any
    cache_types = False

    def varying(self, operand: frozenset[Hashable], **params: Any) -> frozenset[Hashable]:
        """The manual mesh axes that the result varies over, given those of the operand."""
        return operand | settings.cotan_checked_axes.intersection(listed(params[self.names_param]))

    def evaluate(self, *args: Any, **params: Any) -> NoReturn:
        unbound(params[self.names_param])

    expand = evaluate

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        (x,), (dim,) = args, dims
        if axis_data.name not in params[self.names_param]:
            if dim is None:
                return self.bind(x, **params), None
            shifted = {name: params[name] + 1 for name in self.axis_params}
            return self.bind(batching.moveaxis(x, dim, 0), **params | shifted), 0
        stack = batching.bdim_at_front(x, dim, axis_data.size)
        if (groups := params.get("axis_index_groups")) is None:
            result, out_dim = self.on_stack(stack, **params)
            return self.over_other_axes(result, axis_data.name, params), out_dim
        results = [self.on_stack(_rows(stack, group), **params) for group in groups]
        parts = [batching.bdim_at_front(result, out_dim, len(groups[0])) for result, out_dim in results]
        return _rows(lax.concatenate(parts, 0), np.argsort(sum(groups, ())).tolist()), 0

    def over_other_axes(self, x: Any, done: Hashable, params: dict[str, Any]) -> Any:
        return x


class AllReduce(Collective):
    """The only collectives whose primitive may have several axes. The others are bound an axis at a time."""

    names_param = "axes"

    def __init__(self, name: str, reduction: str) -> None:
        super().__init__(name)
        self.reduction = reduction

    def abstract(self, x: ShapedArray, **params: Any) -> ShapedArray:
        return x

    def on_stack(self, x: Any, **params: Any) -> tuple[Any, None]:
        return getattr(lax, self.reduction)(x, (0,)), None

    def over_other_axes(self, x: Any, done: Hashable, params: dict[str, Any]) -> Any:
        rest = tuple(name for name in params["axes"] if name != done)
        return self.bind(x, axes=rest, axis_index_groups=None) if rest else x

    def apply(self, x: Any, axis_name: Any, axis_index_groups: Any) -> Array:
        """Reduce one array. An integer among the names is an axis of the array."""
        names = tuple(name for name in resolve(axis_name) if not isinstance(name, int))
        positions = [canonicalize_axis(name, typeof(x).ndim) for name in listed(axis_name) if isinstance(name, int)]
        x = getattr(lax, self.reduction)(x, positions)
        return self.over(x, names, checked_groups(axis_index_groups, names)[0]) if names else x

    def over(self, x: Any, axes: Names, axis_index_groups: Groups) -> Array:
        return self.bind(x, axes=axes, axis_index_groups=axis_index_groups)


class AllSum(AllReduce):
    linear = True

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        return [self.bind(cotangent, **params)]

    def over(self, x: Any, axes: Names, axis_index_groups: Groups) -> Array:
        checked = tuple(name for name in axes if name in settings.cotan_checked_axes and axis_index_groups is None)
        if others := tuple(name for name in axes if name not in checked):
            x = self.bind(x, axes=others, axis_index_groups=axis_index_groups)
        return psum_invariant_p.bind(x, axes=checked, axis_index_groups=None) if checked else x


class _ToInvariant(AllReduce):
    def varying(self, operand: frozenset[Hashable], **params: Any) -> frozenset[Hashable]:
        if params["axis_index_groups"] is None:
            return operand.difference(params["axes"])
        return super().varying(operand, **params)


class InvariantSum(_ToInvariant):
    """`psum` where types track variation. The sum is one value and not a copy for each device, as is its cotangent."""

    linear = True

    def transpose(self, cotangent: Any, x: Any, *, axes: Names, **params: Any) -> list[Any]:
        return [pvary(cotangent, axes)]


class AllExtreme(_ToInvariant):
    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        chosen = lax.convert_element_type(lax.eq(primals[0], out), typeof(out).dtype)
        return out, lax.div(psum_p.over(lax.mul(tangents[0], chosen), **params), psum_p.over(chosen, **params))


psum_p = AllSum("psum", "reduce_sum")
pmax_p = AllExtreme("pmax", "reduce_max")
pmin_p = AllExtreme("pmin", "reduce_min")
psum_invariant_p = InvariantSum("psum_invariant", "reduce_sum")


class _Cast(Builtin):
    """The identity, with a change to the manual mesh axes that its operand is said to vary over."""

    linear = True
    varying: Any

    def abstract(self, x: ShapedArray, *, axes: Names) -> ShapedArray:
        return x.update(vma=self.varying(x.vma, axes=axes))

    def expand(self, x: Any, *, axes: Names) -> Any:
        return x

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, axes: Names) -> tuple[Any, Any]:
        return self.bind(*args, axes=axes), dims[0]


class Vary(_Cast):
    def varying(self, operand: frozenset[Hashable], *, axes: Names) -> frozenset[Hashable]:
        return operand.union(axes)

    def transpose(self, cotangent: Any, x: Any, *, axes: Names) -> list[Any]:
        return [cotangent]  # transposition itself sums it over the axes that `x` lacks


class AssumeInvariant(_Cast):
    def varying(self, operand: frozenset[Hashable], *, axes: Names) -> frozenset[Hashable]:
        return operand.difference(axes)

    def transpose(self, cotangent: Any, x: Any, *, axes: Names) -> list[Any]:
        return [on_first_only(cotangent, axes)]


pvary_p = Vary("pvary")
assume_invariant_p = AssumeInvariant("assume_invariant")


def pvary(x: Any, names: Any) -> Any:
    """`x`, typed as varying over at least these manual mesh axes."""
    missing = set(names) - typeof(x).vma if names else ()
    return pvary_p.bind(x, axes=tuple(sorted(missing, key=str))) if missing else x


def on_first_only(x: Any, names: Names) -> Any:
    """`x` on the first device along some axes, and zeros on the others."""
    return lax.select(lax.eq(axis_index(Resolved(names)), np.int32(0)), x, lax.full_like(x, 0)) if names else x


def _checked_axis(axis: int, ndim: int) -> int:
    if not 0 <= axis < ndim:
        raise ValueError(f"A collective's axis must be in range({ndim}), got {axis}.")
    return axis


class AllGather(Collective):
    linear = True
    axis_params = ("all_gather_dimension",)

    def abstract(self, x: Any, *, all_gather_dimension: int, axis_size: int, tiled: bool, **params: Any) -> ShapedArray:
        axis = _checked_axis(all_gather_dimension, x.ndim + (not tiled))
        if tiled:
            return _resized(x, axis, x.shape[axis] * axis_size)
        return x.update(shape=(*x.shape[:axis], axis_size, *x.shape[axis:]))

    def on_stack(self, x: Any, *, all_gather_dimension: int, tiled: bool, **params: Any) -> tuple[Any, None]:
        gathered = batching.moveaxis(x, 0, all_gather_dimension)
        return join_axes(gathered, all_gather_dimension) if tiled else gathered, None

    def transpose(self, cotangent: Any, x: Any, *, all_gather_dimension: int, **params: Any) -> list[Any]:
        return [reduce_scatter_p.bind(cotangent, scatter_dimension=all_gather_dimension, **params)]


class ReduceScatter(Collective):
    linear = True
    axis_params = ("scatter_dimension",)

    def abstract(self, x: Any, *, scatter_dimension: int, axis_size: int, tiled: bool, **params: Any) -> ShapedArray:
        axis = _checked_axis(scatter_dimension, x.ndim)
        if tiled:
            return _resized(x, axis, x.shape[axis] // axis_size)
        return x.update(shape=x.shape[:axis] + x.shape[axis + 1 :])

    def on_stack(
        self, x: Any, *, scatter_dimension: int, axis_size: int, tiled: bool, **params: Any
    ) -> tuple[Any, int]:
        total = lax.reduce_sum(x, (0,))
        return batching.moveaxis(
            cut_axis(total, scatter_dimension, axis_size) if tiled else total, scatter_dimension, 0
        ), 0

    def transpose(self, cotangent: Any, x: Any, *, scatter_dimension: int, **params: Any) -> list[Any]:
        return [all_gather_p.bind(cotangent, all_gather_dimension=scatter_dimension, **params)]


class AllToAll(Collective):
    """Always tiled: `split_axis` shrinks by `axis_size`, and `concat_axis` grows by it."""

    linear = True
    axis_params = ("split_axis", "concat_axis")

    def abstract(self, x: Any, *, split_axis: int, concat_axis: int, axis_size: int, **params: Any) -> ShapedArray:
        x = _resized(x, split_axis, x.shape[_checked_axis(split_axis, x.ndim)] // axis_size)
        return _resized(x, concat_axis, x.shape[_checked_axis(concat_axis, x.ndim)] * axis_size)

    def on_stack(self, x: Any, *, split_axis: int, concat_axis: int, axis_size: int, **params: Any) -> tuple[Any, int]:
        by_receiver = batching.moveaxis(cut_axis(x, split_axis + 1, axis_size), split_axis + 1, 0)
        return join_axes(batching.moveaxis(by_receiver, 1, concat_axis + 1), concat_axis + 1), 0

    def transpose(self, cotangent: Any, x: Any, *, split_axis: int, concat_axis: int, **params: Any) -> list[Any]:
        return [self.bind(cotangent, split_axis=concat_axis, concat_axis=split_axis, **params)]


class Permute(Collective):
    linear = True

    def abstract(self, x: ShapedArray, **params: Any) -> ShapedArray:
        return x

    def on_stack(self, x: Any, *, perm: Sequence[tuple[int, int]], **params: Any) -> tuple[Any, int]:
        shape = typeof(x).shape
        return _rows(with_zero_row(x) if len(perm) < shape[0] else x, senders_of(perm, shape[0])), 0

    def transpose(self, cotangent: Any, x: Any, *, perm: Sequence[tuple[int, int]], **params: Any) -> list[Any]:
        return [self.bind(cotangent, perm=tuple((receiver, sender) for sender, receiver in perm), **params)]


def senders_of(perm: Sequence[tuple[int, int]], size: int) -> list[int]:
    """Whom each example receives from; `size` stands for nobody."""
    senders = {receiver: sender for sender, receiver in perm}
    return [senders.get(receiver, size) for receiver in range(size)]


def with_zero_row(x: Any) -> Array:
    return lax.concatenate([x, lax.full_like(x, 0, shape=(1, *typeof(x).shape[1:]))], 0)


class AxisIndex(Collective):
    def abstract(self, *, axis_name: Hashable) -> ShapedArray:
        return ShapedArray((), dtypes.int32)

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if axis_data.name != params["axis_name"]:
            return self.bind(**params), None
        return batching.make_iota(axis_data.size), 0


all_gather_p = AllGather("all_gather")
reduce_scatter_p = ReduceScatter("reduce_scatter")
all_to_all_p = AllToAll("all_to_all")
ppermute_p = Permute("ppermute")
axis_index_p = AxisIndex("axis_index")


def axis_index(axis_name: Any) -> Array:
    """This example's position along a named axis. Over a tuple of axes, the last one counts fastest."""
    index: Any = None
    for name in resolve(axis_name):
        size, position = size_of((name,)), axis_index_p.bind(axis_name=name)
        index = position if index is None else lax.add(lax.mul(index, np.int32(size)), position)
    return lax.full((), 0, dtypes.int32) if index is None else index
