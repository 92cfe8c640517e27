"""Binary search, as a primitive so that an eager call is one step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core.array import ArrayImpl, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sizes import at_most, is_symbolic
from cotan.lax import _creation, _reductions, _shapes
from cotan.lax import _formula as F
from cotan.lax._addressing import GatherDimensionNumbers
from cotan.lax._algorithms.sorting import comes_before, ordered_keys
from cotan.lax._builtin import Builtin
from cotan.lax._formula import Term
from cotan.lax._gather import gather
from cotan.lax._scan import scan
from cotan.lax._sort import comparable
from cotan.lax._typed import counting, index_dtype

_COMPARED = 16  # the longest table in which every entry is compared


def _step_sizes(length: int, dtype: np.dtype) -> Any:
    """Half of what is left of the table, again and again, and last 1. A symbolic length may get steps of 0."""
    if is_symbolic(length):
        numbers = Term(counting((32,)))
        left = (Term(_creation.filled((32,), length - 1, dtype)) >> numbers) + 1
        return F.where(numbers == 31, 1, left >> 1).value
    sizes = []
    while length > 1:
        sizes.append(length // 2)
        length -= sizes[-1]
    return ArrayImpl(ShapedArray((len(sizes) + 1,), dtype), np.array([*sizes, 1], dtype))


class SearchSorted(Builtin):
    """How many entries of a sorted vector come before each query. Equal ones count if `right`."""

    differentiable = False

    def abstract(self, table: ShapedArray, queries: ShapedArray, *, right: bool) -> ShapedArray:
        if table.ndim != 1 or table.dtype != queries.dtype or table.kind not in "biufc":
            raise TypeError(f"searchsorted needs a vector of numbers and queries of its dtype, got {table}, {queries}.")
        return ShapedArray(queries.shape, index_dtype(table.size), vma=table.vma | queries.vma)

    def reference(self, table: np.ndarray, queries: np.ndarray, *, right: bool) -> np.ndarray:
        return np.searchsorted(comparable(table), comparable(queries), "right" if right else "left")

    def expand(self, table: Any, queries: Any, *, right: bool) -> Any:
        length, out = typeof(table).size, self.abstract(typeof(table), typeof(queries), right=right)

        def precede(entries: Any, queries: Any) -> Term:
            return comes_before(ordered_keys([entries]), ordered_keys([queries]), right)

        if not length or not out.size:
            return _creation.zeros(out)
        if at_most(length, _COMPARED):
            entries = _shapes.broadcast_in_dim(table, (length, *out.shape), (0,))
            passed = precede(entries, _shapes.broadcast(queries, (length,)))
            return _reductions.reduce_sum(passed.astype(out.dtype).value, (0,))

        # Every query takes steps of the same sizes, so there is no branch and they all go in vectors.
        def step(passed: Any, size: Any) -> tuple[Any, None]:
            further = Term(passed) + Term(size)
            last = _shapes.reshape((further - 1).value, (*out.shape, 1))
            entries = gather(table, last, GatherDimensionNumbers((), (0,), (0,)), (1,))
            return F.where(precede(entries, queries), further, Term(passed)).value, None

        return scan(step, _creation.zeros(out), _step_sizes(length, out.dtype))[0]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], *, right: bool) -> tuple[Any, Any]:
        return (
            (self.bind(*args, right=right), dims[1])
            if dims[0] is None
            else self._expanded_batch(args, dims, right=right)
        )


searchsorted_p = SearchSorted("searchsorted")
