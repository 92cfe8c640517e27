"""Contractions over groups: ragged ones, as in a mixture of experts, and ones with a scale for each block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan._core import dtypes
from cotan._core.array import Array, scalar_like, typeof
from cotan._core.sharding import with_out_sharding
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.interpreters import batching
from cotan.lax import _arithmetic, _reductions, _shapes, _slicing
from cotan.lax import _formula as F
from cotan.lax._cumulative import cumsum
from cotan.lax._dot import DotDimensionNumbers, dot_general, dot_general_p, free_axes
from cotan.lax._formula import Term
from cotan.lax._gather import take_rows
from cotan.lax._precision import PrecisionLike
from cotan.lax._search import searchsorted_p
from cotan.lax._shapes import int_tuple
from cotan.lax._typed import cast, counting, zero_unless

__all__ = ["RaggedDotDimensionNumbers", "ragged_dot", "ragged_dot_general", "scaled_dot"]

_ROWS_BY_EXPERT = (((1,), (1,)), ((), ()))


class RaggedDotDimensionNumbers(NamedTuple):
    """`dot_general`'s numbers, the one axis of the left operand that is cut into groups, and the right's group axis."""

    dot_dimension_numbers: DotDimensionNumbers
    lhs_ragged_dimensions: Sequence[int]
    rhs_group_dimensions: Sequence[int]


def _in_tiles(lhs: Any, rhs: Any, sizes: Any, precision: Any, dtype: Any) -> Any:
    """Rows times their group's matrix. Each group fills whole tiles, so this costs two products, not one per group."""
    count, groups = typeof(lhs).shape[0], typeof(rhs).shape[0]
    height = -(-count // groups)
    tiles = (count + groups * (height - 1)) // height
    ends = F.minimum(Term(cumsum(sizes)), count)
    lengths = ends - Term(_slicing.pad(ends.value, scalar_like(sizes, 0), [(1, -1, 0)]))
    needed = (lengths + (height - 1)) / height
    tile_ends = Term(cumsum(needed.value))
    shifts = ((tile_ends - needed) * height - (ends - lengths)).value  # from a group's rows to their slots
    owner = Term(searchsorted_p.bind(tile_ends.value, counting((tiles,)), right=True))
    slots = Term(_shapes.reshape(counting((tiles * height,)), (tiles, height)))
    shift, end = (Term(_shapes.reshape(take_rows(x, owner.value), (tiles, 1))) for x in (shifts, ends.value))
    tiled = take_rows(lhs, F.where(slots - shift < end, slots - shift, count).value, mode="fill", fill_value=0)
    matrices = take_rows(rhs, owner.value, mode="clip")
    products = dot_general(tiled, matrices, (((2,), (1,)), ((0,), (0,))), precision, dtype)
    rows = Term(counting((count,)))
    group = Term(searchsorted_p.bind(ends.value, rows.value, right=True))
    wanted = F.where(group < groups, rows + Term(take_rows(shifts, group.value)), tiles * height)
    return take_rows(_shapes.collapse(products, 0, 2), wanted.value, mode="fill", fill_value=0)


def _membership(sizes: Any, shape: tuple[int, ...], outer: Sequence[int], ragged: int) -> Any:
    """Whether each element of an array of this shape is in each group. The groups make a new first axis."""
    given, prefix = typeof(sizes).shape, tuple(shape[axis] for axis in outer)
    if len(given) != 1 and given[:-1] != prefix:
        raise TypeError(
            with_user_line(f"group_sizes must have the shape (groups,) or (*{prefix}, groups); got {given}.")
        )
    full, last = (given[-1], *shape), len(given) - 1
    axes = [*[axis + 1 for axis in outer[:last]], 0]
    order = sorted(range(len(axes)), key=axes.__getitem__)
    ends, lengths = (
        Term(_shapes.broadcast_in_dim(_shapes.transpose(x, order), full, sorted(axes)))
        for x in (cumsum(sizes, last), sizes)
    )
    positions = Term(counting(full, ragged + 1, dtypes.int32))
    return ((ends - lengths <= positions) & (positions < ends)).value


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: RaggedDotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`dot_general` with one axis of `lhs` cut into consecutive groups, whose sizes may be traced.

    If that axis is free, each group is multiplied by its own slice of `rhs`. If it is contracted, each group gives its
    own slice of the result, along a new first axis. What lies after the last group counts as zero.
    """
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding,
            ragged_dot_general,
            lhs,
            rhs,
            group_sizes,
            ragged_dot_dimension_numbers,
            precision,
            preferred_element_type,
            group_offset,
        )
    if group_offset is not None:
        raise NotImplementedError(with_user_line("group_offset is not supported. Slice `rhs` and `group_sizes`."))
    dot_numbers, ragged_axes, group_axes = ragged_dot_dimension_numbers
    contracted, batch = numbers = tuple(tuple(map(int_tuple, pair)) for pair in dot_numbers)
    left, right, given = typeof(lhs), typeof(rhs), typeof(group_sizes)
    dot_general_p.infer([left, right], {"dimension_numbers": numbers, "preferred_element_type": None})
    if given.kind not in "iu" or not given.ndim or len(ragged_axes) != 1 or not 0 <= ragged_axes[0] < left.ndim:
        raise TypeError(
            with_user_line(f"ragged_dot needs integer group_sizes and one ragged axis: {given}, {ragged_axes}.")
        )
    (ragged,), sizes = ragged_axes, cast(group_sizes, dtypes.int32)
    free = free_axes(left.ndim, contracted[0], batch[0])
    right_free = free_axes(right.ndim, contracted[1], batch[1])
    expected = [given.shape[-1]] if ragged in free else []
    if not set(group_axes) <= set(right_free) or [right.shape[axis] for axis in group_axes] != expected:
        raise TypeError(
            with_user_line(f"The group axes {group_axes} of rhs {right.shape} must be free ones, of sizes {expected}.")
        )
    if ragged in batch[0]:
        return dot_general(lhs, rhs, numbers, precision, preferred_element_type)  # type: ignore[arg-type]
    plain = (left.ndim, right.ndim, given.ndim, numbers, tuple(group_axes)) == (2, 3, 1, _ROWS_BY_EXPERT, (0,))
    if plain and left.size and right.size:
        return _in_tiles(lhs, rhs, sizes, precision, preferred_element_type)
    kin = free if ragged in free else contracted[0]
    inside = _membership(sizes, left.shape, batch[0] + kin[: kin.index(ragged)], ragged)
    grouped = zero_unless(inside, _shapes.broadcast(lhs, given.shape[-1:]))
    summed, shared = ([axis + 1 for axis in pair[0]] for pair in numbers)
    if ragged in free:
        out = dot_general(
            grouped,
            rhs,
            ((summed, contracted[1]), ([0, *shared], [*group_axes, *batch[1]])),
            precision,
            preferred_element_type,
        )
        return _reductions.reduce_sum(out, (0,))
    out = dot_general(grouped, rhs, ((summed, contracted[1]), (shared, batch[1])), precision, preferred_element_type)
    return batching.moveaxis(out, len(shared), 0)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Multiply consecutive groups of rows of `lhs`, whose sizes may be traced, each by its own matrix of `rhs`."""
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding, ragged_dot, lhs, rhs, group_sizes, precision, preferred_element_type, group_offset
        )
    numbers = RaggedDotDimensionNumbers(_ROWS_BY_EXPERT, (0,), (0,))
    return ragged_dot_general(lhs, rhs, group_sizes, numbers, precision, preferred_element_type, group_offset)


def _scaled(x: Any, scale: Any, contracted: Sequence[int], dtype: Any) -> Any:
    if scale is None:
        return cast(x, dtype)
    shape, blocks = typeof(x).shape, typeof(scale).shape
    fits = len(shape) == len(blocks) and all(
        count and size % count == 0 if axis in contracted else size == count
        for axis, (size, count) in enumerate(zip(shape, blocks))
    )
    if not fits:
        raise TypeError(
            with_user_line(
                f"A scale of shape {blocks} must divide the operand {shape} along its contracting axes {contracted}, "
                "and match it along the others."
            )
        )
    tiles = [n for size, count in zip(shape, blocks) for n in (count, size // max(count, 1))]
    spread = _shapes.reshape(_shapes.broadcast_in_dim(cast(scale, dtype), tiles, range(0, len(tiles), 2)), shape)
    return _arithmetic.mul(cast(x, dtype), spread)


def scaled_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    lhs_scale: ArrayLike | None = None,
    rhs_scale: ArrayLike | None = None,
    dimension_numbers: DotDimensionNumbers | None = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """The product of quantised matrices, each with a scale for every block along its contracting axis.

    The result is bfloat16 unless `preferred_element_type` says otherwise.
    """
    if dimension_numbers is None:
        ndim = typeof(lhs).ndim
        dimension_numbers = ((ndim - 1,), (ndim - 2,)), (range(ndim - 2), range(ndim - 2))
    dtype = dtypes.checked("bfloat16" if preferred_element_type is None else preferred_element_type)
    left, right = map(_scaled, (lhs, rhs), (lhs_scale, rhs_scale), dimension_numbers[0], (dtype, dtype))
    return dot_general(left, right, dimension_numbers, None, dtype)
