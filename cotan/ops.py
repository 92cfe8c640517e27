"""Reductions over the rows of an array that share a segment number."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import concrete_or_error
from cotan._core.typing import ArrayLike, DType
from cotan.numpy._indexing import update
from cotan.numpy._promotion import as_arrays

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]


def _segment_reduction(name: str, kind: str, identity: Callable[[DType], Any], doc: str) -> Callable[..., Array]:
    public_name = f"segment_{name}"

    def reduction(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        data, ids = as_arrays(public_name, data, segment_ids)
        advice = f"{public_name} needs a static num_segments, since that fixes the result's shape."
        if num_segments is None:
            num_segments = concrete_or_error(np.asarray, ids, advice).astype(np.int64).max(initial=-1) + 1
        count = num_segments if is_symbolic(num_segments) else concrete_or_error(int, num_segments, advice)
        if count < 0:
            raise ValueError(with_user_line(f"num_segments must be non-negative, got {count}."))
        shape, index = (count, *data.shape[ids.ndim :]), (ids,)
        if bucket_size is not None:
            buckets = jnp.arange(ids.size).reshape(ids.shape) // bucket_size
            shape, index = (-(-ids.size // bucket_size) or 1, *shape), (buckets, *index)
        start = jnp.full(shape, identity(data.dtype), data.dtype)
        out = update(kind, start, index, data, mode or "drop", False, indices_are_sorted, unique_indices)
        return out if bucket_size is None else getattr(jnp, name)(out, axis=0).astype(data.dtype)

    reduction.__name__ = reduction.__qualname__ = public_name
    reduction.__doc__ = (
        f"{doc}\n\nRows whose id is outside `range(num_segments)` are dropped, unless `mode` is 'clip'. "
        "`bucket_size` reduces that many rows at a time first, which rounds less."
    )
    return reduction


segment_sum = _segment_reduction("sum", "add", lambda _: 0, "For each id, the sum of the rows of `data` that have it.")
segment_prod = _segment_reduction(
    "prod", "multiply", lambda _: 1, "For each id, the product of the rows of `data` that have it."
)
segment_max = _segment_reduction(
    "max", "max", lambda dtype: dtypes.extreme(dtype, False), "For each id, the maximum of the rows that have it."
)
segment_min = _segment_reduction(
    "min", "min", lambda dtype: dtypes.extreme(dtype, True), "For each id, the minimum of the rows that have it."
)
