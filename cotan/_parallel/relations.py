"""How the axes of each primitive's operands and results relate: the one description behind all of partitioning.

Every axis gets a label, as in `einsum`. Axes with one label can be cut into the same number of blocks, each device
applying the primitive to its own. An axis labelled None must be whole. A label that no result has is reduced over.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from cotan._core.primitive import Primitive
from cotan._core.typing import Params, Shape
from cotan.lax._addressing import CLIP, window_axes
from cotan.lax._builtin import Builtin
from cotan.lax._geometry import dilated

Labels = Sequence[Hashable]


class Relation(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduction: str | None = None  # how the devices' partial results combine
    # (local operand shapes, local result shape) -> the parameters that differ on one device
    local_params: Callable[[Sequence[Shape], Shape], Params] | None = None
    keeps_splitting: bool = False  # an axis that has to be whole for the work is then cut up again as it was

    def by_position(self) -> "Relation":
        """The labels by which results inherit the operands' splitting, if `keeps_splitting`."""
        return Relation([range(len(x)) for x in self.operands], [range(len(x)) for x in self.results])


Rule = Callable[..., Relation]  # (operand shapes, result shapes, **params)
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _find(primitive: Primitive) -> Rule | None:
    if not isinstance(primitive, Builtin):
        return None
    if primitive.elementwise:
        return _elementwise
    return _RULES.get(primitive.name) or (_matrices(primitive) if hasattr(primitive, "ranks") else None)


def has_relation(primitive: Primitive) -> bool:
    return _find(primitive) is not None


def relation(primitive: Primitive, operands: Sequence[Shape], results: Sequence[Shape], params: Params) -> Relation:
    """The relation for one use of a primitive. Without a rule, every axis must be whole."""
    if (rule := _find(primitive)) is not None:
        return rule(operands, results, **params)
    return Relation([[None] * len(shape) for shape in operands], [[None] * len(shape) for shape in results])


def _except(shape: Shape, fixed: Iterable[int] = ()) -> list[int | None]:
    fixed = set(fixed)
    return [None if axis in fixed else axis for axis in range(len(shape))]


def _along(operands: Sequence[Shape], results: Sequence[Shape], fixed: Iterable[int]) -> Relation:
    """For arrays of one rank, and scalars, when the primitive works along the `fixed` axes alone."""
    fixed = list(fixed)
    return Relation([_except(shape, fixed) for shape in operands], [_except(shape, fixed) for shape in results])


@_rule("threefry2x32 random_fold_in relabel sharding_constraint inspect_sharding")
@_rule("psum psum_invariant pmax pmin ppermute pvary assume_invariant axis_index")
def _elementwise(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    full = (results or operands)[0]
    labels = [[axis if size == full[axis] else None for axis, size in enumerate(shape)] for shape in operands]
    return Relation(labels, [_except(shape) for shape in results])


@_rule("optimization_barrier")
def _pairs(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    labels = [[(number, axis) for axis in range(len(shape))] for number, shape in enumerate(operands)]
    return Relation(labels, labels)


def _leading(operands: Sequence[Shape], results: Sequence[Shape], count: int) -> Relation:
    return _along(operands, results, range(count, max(map(len, (*operands, *results)))))


@_rule("bitcast_convert_type random_wrap random_unwrap random_seed")
def _trailing_words(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    return _leading(operands, results, min(len(operands[0]), len(results[0])))


def _matrices(primitive: Any) -> Rule:
    return lambda operands, results, **params: _leading(operands, results, len(operands[0]) - primitive.ranks[0])


@_rule("tiled_attention tiled_attention_tangent tiled_attention_backward")
def _heads(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    heads = results[0][:-2]

    def labels(shape: Shape) -> Labels:
        own = enumerate(shape[:-2], len(heads) + 2 - len(shape))
        return [axis if size == heads[axis] else None for axis, size in own] + [None] * len(shape[-2:])

    return Relation(list(map(labels, operands)), list(map(labels, results)))


def _working_along(names: str, fixed: Callable[..., Iterable[int]], keeps_splitting: bool = True) -> None:
    def rule(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
        return _along(operands, results, fixed(**params))._replace(keeps_splitting=keeps_splitting)

    _rule(names)(rule)


@_rule("reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add select_and_scatter_add")
def _windowed(operands: Sequence[Shape], results: Sequence[Shape], *, padding: Any, **params: Any) -> Relation:
    """An axis can be cut if its windows tile it, as in pooling."""
    spacing, spread = (params.get(name) or [1] * len(padding) for name in ("base_dilation", "window_dilation"))

    def tiles(axis: int) -> bool:
        stride, window = params["window_strides"][axis], dilated(params["window_dimensions"][axis], spread[axis])
        return not any(padding[axis]) and spacing[axis] == 1 and window <= stride and not operands[-1][axis] % stride

    return _along(operands, results, itertools.filterfalse(tiles, range(len(padding))))._replace(keeps_splitting=True)


_working_along("rev", lambda dimensions: dimensions)
_working_along("concatenate sort", lambda dimension, **_: [dimension])
_working_along("tile", lambda reps: [axis for axis, count in enumerate(reps) if count != 1])
_working_along("top_k", lambda axis, **_: [axis], keeps_splitting=False)
_working_along("split cumsum cumprod cummax cummin cumlogsumexp", lambda axis, **_: [axis])
_working_along("pad", lambda padding_config: [axis for axis, amounts in enumerate(padding_config) if any(amounts)])
_working_along("all_to_all", lambda split_axis, concat_axis, **_: [split_axis, concat_axis], keeps_splitting=False)


@_rule("fft")
def _fft(operands: Sequence[Shape], results: Sequence[Shape], *, fft_lengths: Shape, **params: Any) -> Relation:
    return _leading(operands, results, len(results[0]) - len(fft_lengths))


def _without(shape: Shape, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def _dropping(operands: Sequence[Shape], results: Sequence[Shape], axes: Sequence[int]) -> Relation:
    return Relation([_except(operands[0], axes)], [_without(operands[0], axes)] * len(results))


def _adding(operands: Sequence[Shape], results: Sequence[Shape], axis: int) -> Relation:
    return Relation([_without(results[0], [axis])] * len(operands), [_except(results[0], [axis])])


_rule("squeeze")(lambda operands, results, dimensions: _dropping(operands, results, dimensions))
_rule("argmax argmin")(lambda operands, results, axes, **_: _dropping(operands, results, axes))
_rule("unstack")(lambda operands, results, axis: _dropping(operands, results, [axis]))
_rule("stack")(_adding)


@_rule("all_gather")
def _all_gather(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    axis = params["all_gather_dimension"]
    return _along(operands, results, [axis]) if params["tiled"] else _adding(operands, results, axis)


@_rule("reduce_scatter")
def _reduce_scatter(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    return (_along if params["tiled"] else _dropping)(operands, results, [params["scatter_dimension"]])


def _reducing(name: str) -> Rule:
    return lambda operands, results, axes, **_: Relation([_except(operands[0])], [_without(operands[0], axes)], name)


_RULES.update({f"reduce_{name}": _reducing(name) for name in ("sum", "prod", "max", "min", "and", "or", "xor")})


@_rule("transpose")
def _transpose(operands: Sequence[Shape], results: Sequence[Shape], *, permutation: Shape) -> Relation:
    return Relation([_except(operands[0])], [permutation])


@_rule("iota")
def _iota(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    return Relation([], [_except(results[0])])


@_rule("broadcast_in_dim")
def _broadcast(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    kept = [axis if size == results[0][axis] else None for axis, size in zip(params["broadcast_dimensions"], *operands)]
    return Relation([kept], [_except(results[0])], None, lambda _, shape: {"shape": shape})


@_rule("reshape")
def _reshape(operands: Sequence[Shape], results: Sequence[Shape], *, dimensions: Any, **params: Any) -> Relation:
    # Two axes with equally many elements before them are cut at the same places of the flat array.
    def preceding(shape: Shape, order: Sequence[int]) -> dict[int, int]:
        counts = itertools.accumulate([shape[axis] for axis in order], int.__mul__, initial=1)
        return {axis: count for axis, count in zip(order, counts) if shape[axis] > 1 and 0 not in shape}

    (old,), (new,) = operands, results
    before, after = preceding(old, dimensions or range(len(old))), preceding(new, range(len(new)))
    shared = set(before.values()) & set(after.values())
    old_labels, new_labels = (
        [found[axis] if found.get(axis) in shared else None for axis in range(len(shape))]
        for found, shape in ((before, old), (after, new))
    )
    return Relation([old_labels], [new_labels], None, lambda _, shape: {"new_sizes": shape})


def _resized_axes(first: Shape, second: Shape) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(first, second)) if a != b]


@_rule("slice")
def _slice(operands: Sequence[Shape], results: Sequence[Shape], *, limit_indices: Shape, **params: Any) -> Relation:
    cut = _resized_axes(operands[0], results[0])

    def local(_: Any, shape: Shape) -> Params:
        return {"limit_indices": tuple(limit_indices[axis] if axis in cut else n for axis, n in enumerate(shape))}

    return _along(operands, results, cut)._replace(local_params=local)


@_rule("dynamic_slice")
def _dynamic_slice(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    found = _along(operands, results, _resized_axes(operands[0], results[0]))
    return found._replace(local_params=lambda _, shape: {"slice_sizes": shape})


@_rule("dynamic_update_slice")
def _dynamic_update(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    return _along(operands, results, _resized_axes(operands[0], operands[1]))._replace(keeps_splitting=True)


@_rule("dot_general")
def _dot(operands: Sequence[Shape], results: Sequence[Shape], *, dimension_numbers: Any, **params: Any) -> Relation:
    contracted, batch = dimension_numbers
    sides: list[list[Any]] = [[(side, axis) for axis in range(len(shape))] for side, shape in enumerate(operands)]
    for kind, axes in (("sum", contracted), ("batch", batch)):
        for number, (left, right) in enumerate(zip(*axes)):
            sides[0][left] = sides[1][right] = kind, number
    free = [label for side in sides for label in side if label[0] in (0, 1)]
    return Relation(sides, [[sides[0][axis] for axis in batch[0]] + free], "sum")


@_rule("conv_general_dilated")
def _convolution(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    batch = "batch" if params["batch_group_count"] == 1 else None
    inner, outer = ("in", "out") if plain else (None, None)
    lhs, rhs, out = (
        [dict(zip(spec, names)).get(axis) for axis in range(len(spec))]
        for spec, names in zip(params["dimension_numbers"], ((batch, inner), (outer, inner), (batch, outer)))
    )
    # The image can be cut along with the result or, in a kernel's gradient, with the kernel. See `halo.py`.
    for n, (axis, tap, place) in enumerate(zip(*[spec[2:] for spec in params["dimension_numbers"]])):
        extent = operands[0][axis] * params["lhs_dilation"][n]
        if not extent or not results[0][place] or not operands[1][tap]:
            continue
        if extent == results[0][place] * params["window_strides"][n]:
            lhs[axis] = out[place] = f"image {n}"
        elif extent == operands[1][tap] * params["rhs_dilation"][n]:
            lhs[axis] = rhs[tap] = f"image {n}"
    return Relation([lhs, rhs], [out], "sum")


def _indexing(
    operand: Shape, indices: Shape, windows: Shape, numbers: Any, listed: bool, served: bool
) -> list[list[Any]]:
    """Labels for the three arrays of a gather or scatter.

    `listed` says whether the list of indices may be cut, and `served` whether an indexed axis may; see `lookup.py`.
    """
    window_dims, collapsed, indexed, operand_batch, index_batch = numbers
    of_indices: list[Any] = [("list", axis) if listed or axis in index_batch else None for axis in range(len(indices))]
    of_indices[-1] = None
    of_operand: list[Any] = [None] * len(operand)
    for axis, partner in zip(operand_batch, index_batch):
        of_operand[axis] = of_indices[partner]
    if served and math.prod(windows) <= math.prod(operand):  # otherwise it is cheaper to move the operand
        for axis in set(indexed).intersection(collapsed):
            of_operand[axis] = "indexed", axis
    of_windows: list[Any] = [None] * len(windows)
    for axis, position in zip(window_axes(len(operand), numbers), window_dims):
        if windows[position] == operand[axis] and axis not in indexed:
            of_operand[axis] = of_windows[position] = "window", axis
    for position, label in zip(_without(windows, window_dims), of_indices):
        of_windows[position] = label
    return [of_operand, of_indices, of_windows]


@_rule("gather")
def _gather(operands: Sequence[Shape], results: Sequence[Shape], *, slice_sizes: Shape, **params: Any) -> Relation:
    operand, indices, windows = _indexing(operands[0], operands[1], results[0], params["dimension_numbers"], True, True)

    def local(shapes: Sequence[Shape], _: Shape) -> Params:
        return {"slice_sizes": tuple(map(min, slice_sizes, shapes[0]))}

    return Relation([operand, indices], [windows], "sum", local)


def _scattering(adds: bool) -> Rule:
    def rule(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
        served = params["mode"] is not CLIP  # a device drops the updates that are not for its block
        labels = _indexing(operands[0], operands[1], operands[2], params["dimension_numbers"], adds, served)
        return Relation(labels, [labels[0]], "sum" if adds else None)

    return rule


_rule("scatter-add scatter-sub")(_scattering(True))
_rule("scatter scatter-mul scatter-min scatter-max")(_scattering(False))


@_rule("searchsorted")
def _search(operands: Sequence[Shape], results: Sequence[Shape], **params: Any) -> Relation:
    return Relation([[None], _except(operands[1])], [_except(results[0])])
