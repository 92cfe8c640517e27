"""Convolutions along a split axis: each device borrows the edges of its neighbours' blocks, and no more."""

from collections.abc import Sequence
from typing import Any

from cotan import lax
from cotan._core.array import typeof
from cotan._core.typing import Params, Shape
from cotan._parallel.exchange import Member
from cotan._parallel.grid import Axes, Layout
from cotan.lax._geometry import dilated


def _with_edges(member: Member, x: Any, axes: Axes, axis: int, before: int, after: int) -> Any:
    """A block, with some elements from either side of it. Beyond the array's ends they are zeros."""
    size, count = typeof(x).shape[axis], member.grid.count(axes)

    def fetched(distance: int, start: int, stop: int) -> Any:
        pairs = [(n + distance, n) for n in range(count) if 0 <= n + distance < count]
        return member.permute(lax.slice_in_dim(x, start, stop, axis=axis), axes, pairs)

    left = [fetched(-hop, max(size - wanted, 0), size) for hop, wanted in enumerate(range(before, 0, -size), 1)]
    right = [fetched(hop, 0, min(wanted, size)) for hop, wanted in enumerate(range(after, 0, -size), 1)]
    return lax.concatenate([*reversed(left), x, *right], axis)


def local_convolution(
    member: Member, args: Sequence[Any], layout: Layout, result: Shape, params: Params
) -> tuple[list[Any], Params]:
    """One device's operands and changed parameters, given its blocks, the image's layout and its result's shape."""
    (image, kernel), padding = args, list(params["padding"])
    for n, (axis, kernel_axis, result_axis) in enumerate(zip(*[spec[2:] for spec in params["dimension_numbers"]])):
        if not layout[axis]:
            continue
        size, spacing, low = typeof(image).shape[axis], params["lhs_dilation"][n], padding[n][0]
        window = dilated(typeof(kernel).shape[kernel_axis], params["rhs_dilation"][n])
        # Counted from the start of its dilated block, every device reads `span` positions from `-low` on.
        span = (result[result_axis] - 1) * params["window_strides"][n] + window
        before, after = max(low // spacing, 0), max((span - low - 1) // spacing - (size - 1), 0)
        image = _with_edges(member, image, layout[axis], axis, before, after)
        low -= before * spacing
        padding[n] = low, span - low - dilated(before + size + after, spacing)
    return [image, kernel], {"padding": tuple(padding)}
