"""The algorithms that sorting expands to. They work on the rows of matrices, through unsigned integer keys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import ArrayImpl, scalar, scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sizes import at_most, typical
from cotan.lax import _creation, _reductions, _shapes, _slicing
from cotan.lax import _formula as F
from cotan.lax._addressing import PROMISE_IN_BOUNDS, ScatterDimensionNumbers
from cotan.lax._cumulative import cumsum
from cotan.lax._dynamic import read_element, write_element
from cotan.lax._formula import Term
from cotan.lax._gather import take_along
from cotan.lax._scan import scan
from cotan.lax._scatter import scatter, scatter_add
from cotan.lax._typed import counting, index_dtype, over_rows
from cotan.lax._while import while_loop

_COUNTED = 192  # the longest row in which comparing all pairs, in vectors, beats a radix sort
_MOST_DIGIT_BITS = 11  # more buckets than this gives would not stay in the first-level cache
_ROUNDS = 8  # the largest k for which top_k searches the row k times
_KEPT = 256  # the largest k for which top_k keeps a sorted list while it reads the row


def _standard(x: Term) -> Term:
    """`x` in a type that has the same order and whose bits can be read."""
    return x.astype(dtypes.float32 if x.kind == "f" else dtypes.int8) if dtypes.is_small(x.dtype) else x


def ordered_key(array: Any, total: bool = False) -> Term:
    """Unsigned integers in the order of some real numbers.

    Zeros are equal, and so are NaNs, which come last. If `total`, then -NaN < -inf < -0 < 0 < inf < NaN instead.
    """
    x = _standard(Term(array))
    if x.kind in "bu":
        return x.astype(dtypes.uint8) if x.kind == "b" else x
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    bits, sign = x.view(unsigned), 1 << (8 * unsigned.itemsize - 1)
    if x.kind == "i":
        return bits ^ sign
    if total:
        return F.where(bits >= sign, ~bits, bits | sign)
    magnitude, infinity = bits & (sign - 1), int(np.array(np.inf, x.dtype).view(unsigned))
    return F.where(magnitude > infinity, 2 * sign - 1, F.where(bits >= sign, sign - magnitude, bits | sign))


def ordered_keys(arrays: Sequence[Any]) -> list[Term]:
    """The key of each array, or two for a complex one."""
    parts = [part for x in map(Term, arrays) for part in ((x.real, x.imag) if x.kind == "c" else (x,))]
    return [ordered_key(part.value) for part in parts]


def comes_before(left: Sequence[Term], right: Sequence[Term], if_equal: bool = False) -> Term:
    """Compare two lists of keys as words are compared."""
    before = left[-1] <= right[-1] if if_equal else left[-1] < right[-1]
    for a, b in zip(left[-2::-1], right[-2::-1]):
        before = (a < b) | ((a == b) & before)
    return before


def _by_counting(keys: Sequence[Term], arrays: Sequence[Any]) -> list[Any]:
    """Put each element at its rank: the number of elements that come before it."""
    count, length = typeof(arrays[0]).shape
    grid = count, length, length
    other, own = ([Term(_shapes.broadcast_in_dim(key.value, grid, (0, axis))) for key in keys] for axis in (1, 2))
    before = comes_before([*other, Term(counting(grid, 1))], [*own, Term(counting(grid, 2))])
    ranks = _shapes.reshape(_reductions.reduce_sum(before.astype(dtypes.int32).value, (1,)), (count, length, 1))
    numbers = ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
    place = functools.partial(scatter, dimension_numbers=numbers, unique_indices=True, mode=PROMISE_IN_BOUNDS)
    return [place(_creation.zeros(typeof(x)), ranks, x) for x in arrays]


def _radix_sort(arrays: Sequence[Any], key_of: Callable[[Any], Term], width: int, lowest: int = 0) -> list[Any]:
    """Sort vectors stably by `width` bits of `key_of(arrays[0])`, from bit `lowest` up, one digit at a time."""
    length = typeof(arrays[0]).shape[0]
    bits = min(range(1, _MOST_DIGIT_BITS + 1), key=lambda bits: -(-width // bits) * (2 * typical(length) + (1 << bits)))
    position_type = index_dtype(length)

    def one_pass(arrays: Sequence[Any], number: Any) -> tuple[list[Any], None]:
        def digit_of(x: Any) -> Any:
            key = key_of(x)
            shift = (Term(number) * bits + lowest).astype(key.dtype)
            return ((key >> shift).astype(dtypes.int32) & ((1 << bits) - 1)).value

        def place(state: Any, items: Sequence[Any]) -> tuple[Any, None]:
            ends, outputs = state
            digit = digit_of(items[0])
            position = (Term(read_element(ends, digit)) - 1).value
            outputs = [write_element(out, position, item) for out, item in zip(outputs, items)]
            return (write_element(ends, digit, position), outputs), None

        counts = scatter_add(
            _creation.zeros(ShapedArray((1 << bits,), position_type)),
            _shapes.reshape(digit_of(arrays[0]), (length, 1)),
            _creation.filled((length,), 1, position_type),
            ScatterDimensionNumbers((), (0,), (0,)),
            mode=PROMISE_IN_BOUNDS,
        )
        # Each bucket fills from its end, so the elements are taken last first.
        empty = [_creation.zeros(typeof(x)) for x in arrays]
        return scan(place, (cumsum(counts), empty), arrays, reverse=True)[0][1], None

    return scan(one_pass, list(arrays), counting((-(-width // bits),)))[0]


def _order_of_row(*keys: Any) -> Any:
    """The positions that sort a vector by several keys."""
    length = typeof(keys[0]).shape[0]
    order, moved = counting((length,)), False
    for key in reversed(keys):
        key, moved = take_along(key, order, 0) if moved else key, True
        width = 8 * typeof(key).dtype.itemsize
        if width == 64 or typeof(order).dtype != dtypes.int32:
            order = _radix_sort([key, order], Term, width)[1]
            continue
        # With the position in the same word as the key, a pass writes to half as many places.
        words = (Term(key).astype(dtypes.uint64) << 32) | Term(order).astype(dtypes.uint64)
        order = Term(_radix_sort([words.value], Term, width, 32)[0]).astype(dtypes.int32).value
    return order


def sorted_rows(arrays: Sequence[Any], num_keys: int) -> list[Any]:
    """Sort the rows of matrices together, stably, by the first `num_keys` of them."""
    keys = ordered_keys(arrays[:num_keys])
    if at_most(typeof(arrays[0]).shape[1], _COUNTED):
        return _by_counting(keys, arrays)
    if len(arrays) == len(keys) == 1:
        return over_rows(lambda row: _radix_sort([row], ordered_key, 8 * keys[0].dtype.itemsize), arrays[0])
    order = over_rows(_order_of_row, *[key.value for key in keys])
    return [take_along(x, order, 1, unique=True) for x in arrays]


def _index(value: int) -> ArrayImpl:
    return scalar(value, ShapedArray((), dtypes.int32))


def _best_by_rounds(row: Any, k: int) -> Any:
    """Each round finds the best of the elements that rank below the last round's."""
    keys, positions = ordered_key(row, total=True), Term(counting(typeof(row).shape))

    def next_best(last: Any, _: None) -> tuple[Any, Any]:
        last_key, last_position = map(Term, last)
        left = (keys < last_key) | ((keys == last_key) & (positions > last_position))
        best = _reductions.reduce_max(F.where(left, keys, 0).value, (0,))
        found = F.where(left & (keys == Term(best)), positions, typeof(row).size)
        position = _reductions.reduce_min(found.value, (0,))
        return (best, position), position

    highest = scalar(dtypes.extreme(keys.dtype, True), ShapedArray((), keys.dtype))
    return scan(next_best, (highest, _index(-1)), length=k)[1]


def _best_by_insertion(row: Any, k: int) -> Any:
    """Keep the best so far in order. Most elements are no better than the last of those, and cost one comparison."""
    keys, length = ordered_key(row, total=True), typeof(row).size

    def insert(state: Any) -> tuple[list[Any], Any]:
        best, position = state[0], Term(state[1])
        key, slots = Term(read_element(keys.value, position.value)), Term(counting((k,)))
        ahead = (Term(best[0]) >= key) & (slots < position)
        place = Term(_reductions.reduce_sum(ahead.astype(dtypes.int32).value, (0,)))
        updated = []
        for kept, new in zip(best, (key, position)):
            moved = Term(_slicing.pad(kept, scalar_like(kept, 0), [(1, -1, 0)]))
            updated.append(F.where(slots < place, Term(kept), F.where(slots == place, new, moved)).value)
        worst = Term(_slicing.index_in_dim(updated[0], -1, keepdims=False))

        def stays_out(i: Any) -> Any:
            return ((Term(read_element(keys.value, i)) <= worst) & (Term(i) >= k) & (Term(i) < length)).value

        return updated, while_loop(stays_out, lambda i: (Term(i) + 1).value, (position + 1).value)

    empty = [_creation.zeros(ShapedArray((k,), dtype)) for dtype in (keys.dtype, dtypes.int32)]
    return while_loop(lambda state: (Term(state[1]) < length).value, insert, (empty, _index(0)))[0][1]


def best_in_rows(x: Any, k: int) -> Any:
    """The positions of the `k` largest elements of each row, largest first. Of equal ones the first wins."""
    shape = typeof(x).shape
    if at_most(k, _ROUNDS):
        return over_rows(lambda row: _best_by_rounds(row, k), x)
    if type(k) is int and k <= _KEPT and not at_most(shape[1], max(16 * k, _COUNTED)):
        return over_rows(lambda row: _best_by_insertion(row, k), x)
    order = sorted_rows([(~ordered_key(x, total=True)).value, counting(shape, 1)], 1)[1]
    return _slicing.slice_in_dim(order, 0, k, axis=1)
