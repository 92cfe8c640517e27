"""Finding the index at which a slice, a gather or a scatter leaves its operand."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import scalar_like, typeof
from cotan._core.primitive import Primitive
from cotan._core.source import is_user_file, with_user_line
from cotan.lax._addressing import GatherScatterMode
from cotan.lax._checks import first_true, raise_if
from cotan.lax._dynamic import dynamic_slice_p, dynamic_update_slice_p, read_element
from cotan.lax._gather import gather_p
from cotan.lax._logic import bitwise_or, gt, lt
from cotan.lax._scatter import ScatterBase, window_sizes
from cotan.lax._shapes import reshape
from cotan.lax._slicing import index_in_dim

_INDEXING_FILES = {
    os.path.join(os.path.dirname(__file__), f"_{name}.py") for name in ("addressing", "dynamic", "gather", "scatter")
}


def _windows(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[tuple[int, Any, int]]:
    """For each indexed axis: the axis, where windows start along it, and their size."""
    if primitive is dynamic_slice_p:
        return list(zip(range(len(args)), args[1:], params["slice_sizes"]))
    if primitive is dynamic_update_slice_p:
        return list(zip(range(len(args)), args[2:], typeof(args[1]).shape))
    if primitive is gather_p:
        axes, sizes = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    elif isinstance(primitive, ScatterBase):
        numbers = params["dimension_numbers"]
        axes = numbers.scatter_dims_to_operand_dims
        sizes = window_sizes(typeof(args[0]).ndim, typeof(args[2]).shape, numbers)
    else:
        return []
    last = typeof(args[1]).ndim - 1
    return [(axis, index_in_dim(args[1], column, last, False), sizes[axis]) for column, axis in enumerate(axes)]


def stray_indices(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Iterator[tuple[int, Any, Any]]:
    """For each indexed axis: the axis, whether any window leaves it, and where the first one starts."""
    for axis, starts, size in _windows(primitive, args, params):
        aval = typeof(starts)
        if not aval.size:
            continue
        starts = reshape(starts, (aval.size,))
        last = min(typeof(args[0]).shape[axis] - size, dtypes.iinfo(aval.dtype).max)
        stray = bitwise_or(lt(starts, scalar_like(starts, 0)), gt(starts, scalar_like(starts, last)))
        first = first_true(stray)
        yield axis, read_element(stray, first), read_element(starts, first)


def check_direct_call(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> None:
    """For `cotan_check_bounds`: refuse a stray index if the user called `lax` directly and named no mode for it.

    Cotan's own functions rely on clamping, so their calls are not checked.
    """
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename in _INDEXING_FILES:
        frame = frame.f_back
    if not is_user_file(frame.f_code.co_filename):
        return
    if params.get("mode") in (GatherScatterMode.CLIP, GatherScatterMode.FILL_OR_DROP):
        return
    primitive.infer([typeof(x) for x in args], params)
    shape = typeof(args[0]).shape
    for axis, stray, index in stray_indices(primitive, args, params):
        rest = with_user_line(
            f"is out of bounds for axis {axis} with size {shape[axis]}: the window of {primitive.name} that starts "
            f"there does not fit in an array of shape {shape}. Clip the index if that is intended."
        )

        def error(index: np.ndarray, rest: str = rest) -> IndexError:
            return IndexError(f"index {index} {rest}")

        raise_if(stray, error, index)
