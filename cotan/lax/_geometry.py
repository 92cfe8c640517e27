"""The arithmetic of sliding windows, which convolution and pooling share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cotan._core.array import scalar_like, typeof
from cotan._core.sizes import as_size, at_most, max_dim, min_dim
from cotan._core.source import with_user_line
from cotan._core.typing import Shape
from cotan.lax._shapes import dilated
from cotan.lax._slicing import pad, pad_p

__all__ = ["padtype_to_pads"]

Padding = tuple[tuple[int, int], ...]


def window_counts(
    shape: Shape, window: Shape, strides: Shape, padding: Padding, base_dilation: Shape, window_dilation: Shape
) -> Shape:
    """How many windows fit along each axis."""
    counts = []
    for size, width, stride, pads, spacing, spread in zip(
        shape, window, strides, padding, base_dilation, window_dilation
    ):
        extent = dilated(size, spacing) + sum(pads)
        counts.append(0 if at_most(extent, 0) else max_dim((extent - dilated(width, spread)) // stride + 1, 0))
    return tuple(counts)


def backward_padding(size: int, window: int, outputs: int, low: int) -> tuple[int, int]:
    """The padding that slides a window over the outputs to reach every input. All three extents are dilated."""
    return window - 1 - low, size - outputs + low


def padtype_to_pads(
    in_shape: Sequence[int], window_shape: Sequence[int], window_strides: Sequence[int], padding: str
) -> list[tuple[int, int]]:
    """The (low, high) padding of each axis that "VALID", "SAME" or "SAME_LOWER" stands for."""
    name = padding.upper()
    if name == "VALID":
        return [(0, 0)] * len(in_shape)
    if name not in ("SAME", "SAME_LOWER"):
        raise RuntimeError(with_user_line(f"Unknown padding {padding!r}: expected 'VALID', 'SAME' or 'SAME_LOWER'."))
    pads = []
    for size, window, stride in zip(in_shape, window_shape, window_strides):
        total = as_size(max_dim((size - 1) // max(stride, 1) * stride + window - size, 0))
        less, more = total // 2, total - total // 2
        pads.append((less, more) if name == "SAME" else (more, less))
    return pads


def explicit_padding(name: str, padding: Any) -> Padding:
    try:
        return tuple((as_size(low), as_size(high)) for low, high in padding)
    except (TypeError, ValueError):
        raise ValueError(
            with_user_line(
                f"The padding of {name} should be a string or a sequence of (low, high) pairs, got {padding}."
            )
        ) from None


def padded(x: Any, value: Any, config: Sequence[tuple[int, int, int]]) -> Any:
    """`pad`, with a Python number or a scalar as the value. It binds nothing if there is nothing to do."""
    if not any(map(any, config)):
        return x
    value = scalar_like(x, value) if isinstance(value, (bool, int, float, complex)) else value
    # Add before cropping, since a crop may reach into what the other end adds.
    if any(not at_most(-min_dim(low, high), size) for (low, high, _), size in zip(config, typeof(x).shape)):
        x = pad(x, value, [(max_dim(low, 0), max_dim(high, 0), between) for low, high, between in config])
        config = [(min_dim(low, 0), min_dim(high, 0), 0) for low, high, _ in config]
    return pad(x, value, config)


def numpy_windows(
    x: np.ndarray,
    fill: Any,
    window: Shape,
    strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> np.ndarray:
    """A view whose first axes list the windows of `x` and whose other axes run within one. None may be empty."""
    counts = window_counts(x.shape, window, strides, padding, base_dilation, window_dilation)
    config = tuple((low, high, spacing - 1) for (low, high), spacing in zip(padding, base_dilation))
    if any(map(any, config)):
        x = pad_p.reference(x, np.array(fill, x.dtype), padding_config=config)
    steps = [step * factor for factors in (strides, window_dilation) for step, factor in zip(x.strides, factors)]
    return as_strided(x, counts + window, steps, writeable=False)
