"""Convolutions as users call them: named layouts and paddings, transposed and unshared kernels, and patches."""

import math
from collections.abc import Sequence
from typing import Any

from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.sharding import with_out_sharding
from cotan._core.sizes import as_size
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike, Shape
from cotan.lax import _logic, _shapes
from cotan.lax._convolution import ConvDimensionNumbers, conv_general_dilated_p
from cotan.lax._dot import arrange, dot_general
from cotan.lax._geometry import explicit_padding, padtype_to_pads, window_counts
from cotan.lax._precision import PrecisionLike, canonicalize_precision
from cotan.lax._shapes import dilated, int_tuple
from cotan.lax._typed import cast, counting

__all__ = [
    "ConvGeneralDilatedDimensionNumbers",
    "conv",
    "conv_dimension_numbers",
    "conv_general_dilated",
    "conv_general_dilated_local",
    "conv_general_dilated_patches",
    "conv_general_permutations",
    "conv_general_shape_tuple",
    "conv_shape_tuple",
    "conv_transpose",
    "conv_transpose_shape_tuple",
    "conv_with_general_padding",
]

ConvGeneralDilatedDimensionNumbers = tuple[str, str, str] | ConvDimensionNumbers | None
PaddingLike = str | Sequence[tuple[int, int]]


def conv_general_permutations(dimension_numbers: Sequence[str]) -> tuple[Shape, ...]:
    """The fields of `ConvDimensionNumbers` for three layouts such as `("NHWC", "HWIO", "NHWC")`."""
    spatial = [letter for letter in dimension_numbers[1] if letter not in "OI"]
    orders = [[*roles, *spatial] for roles in ("NC", "OI", "NC")]
    for layout, order in zip(dimension_numbers, orders):
        if sorted(layout) != sorted(set(order)) or len(layout) != len(order):
            raise TypeError(
                with_user_line(
                    f"In the dimension_numbers {dimension_numbers}, '{layout}' must have each of the letters "
                    f"'{''.join(order)}' once: {order[0]}, {order[1]} and the kernel's spatial axes."
                )
            )
    return tuple(tuple(map(layout.index, order)) for layout, order in zip(dimension_numbers, orders))


def conv_dimension_numbers(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], dimension_numbers: Any
) -> ConvDimensionNumbers:
    """Three layout strings, or None for `("NC...", "OI...", "NC...")`, as `ConvDimensionNumbers`."""
    if isinstance(dimension_numbers, ConvDimensionNumbers):
        return ConvDimensionNumbers(*map(int_tuple, dimension_numbers))
    ndim = len(lhs_shape)
    if ndim != len(rhs_shape):
        raise TypeError(with_user_line(f"A convolution needs operands of equal rank, got {lhs_shape} and {rhs_shape}."))
    if dimension_numbers is None:
        return ConvDimensionNumbers(*[tuple(range(ndim))] * 3)
    layouts = dimension_numbers if isinstance(dimension_numbers, (tuple, list)) else ()
    if len(layouts) != 3 or not all(isinstance(layout, str) and len(layout) == ndim for layout in layouts):
        raise TypeError(
            with_user_line(f"dimension_numbers must be three strings of {ndim} letters each, got {dimension_numbers}.")
        )
    return ConvDimensionNumbers(*conv_general_permutations(layouts))


def _picked(shape: Sequence[int], axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _dilation(given: Sequence[int] | None, count: int) -> Shape:
    return (1,) * count if given is None else int_tuple(given)


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: PaddingLike,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Slide the kernel `rhs` over `lhs`, in any number of dimensions and any layout, without flipping it.

    `lhs_dilation` spreads the input out, as in a transposed convolution, and `rhs_dilation` the kernel. The input's
    features or its batch can be split into groups, each of which goes to its own share of the output features.
    """
    if out_sharding is not None:
        return with_out_sharding(
            out_sharding,
            conv_general_dilated,
            lhs,
            rhs,
            window_strides,
            padding,
            lhs_dilation,
            rhs_dilation,
            dimension_numbers,
            feature_group_count,
            batch_group_count,
            precision,
            preferred_element_type,
        )
    image, kernel = typeof(lhs).shape, typeof(rhs).shape
    numbers = conv_dimension_numbers(image, kernel, dimension_numbers)
    strides = int_tuple(window_strides)
    spacing, spread = _dilation(lhs_dilation, len(image) - 2), _dilation(rhs_dilation, len(image) - 2)
    if isinstance(padding, str):
        if any(factor != 1 for factor in spacing):
            raise ValueError(
                with_user_line("With lhs_dilation, padding cannot be a string. Give pairs, or use conv_transpose.")
            )
        extents = list(map(dilated, _picked(kernel, numbers.rhs_spec[2:]), spread))
        padding = padtype_to_pads(_picked(image, numbers.lhs_spec[2:]), extents, strides, padding)
    return conv_general_dilated_p.bind(
        lhs,
        rhs,
        window_strides=strides,
        padding=explicit_padding("conv_general_dilated", padding),
        lhs_dilation=spacing,
        rhs_dilation=spread,
        dimension_numbers=numbers,
        feature_group_count=as_size(feature_group_count),
        batch_group_count=as_size(batch_group_count),
        precision=canonicalize_precision(precision),
        preferred_element_type=None if preferred_element_type is None else dtypes.checked(preferred_element_type),
        out_sharding=None,
    )


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """`conv_general_dilated` in the layout `("NC...", "OI...", "NC...")`, with no dilation."""
    return conv_with_general_padding(lhs, rhs, window_strides, padding, None, None, precision, preferred_element_type)


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: PaddingLike,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """`conv_general_dilated` in the layout `("NC...", "OI...", "NC...")`."""
    return conv_general_dilated(
        lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, None, 1, 1, precision, preferred_element_type
    )


def _undoing_padding(extent: int, stride: int, forward: Any) -> tuple[int, int]:
    """The padding of the transposed convolution that goes back from one with the padding `forward`."""
    if forward == "VALID":
        return extent - 1, max(extent, stride) - 1
    if forward == "SAME":
        low = extent - 1 - max(extent - stride, 0) // 2
        return low, extent + stride - 2 - low
    if isinstance(forward, str):
        raise ValueError(with_user_line(f"The padding of conv_transpose must be 'SAME', 'VALID' or pairs: {forward}."))
    return extent - 1 - forward[0], extent - 1 - forward[1]


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: PaddingLike,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    use_consistent_padding: bool = False,
) -> Array:
    """A convolution that enlarges its input by `strides`. The default layout is `("N...C", "...IO", "N...C")`.

    With `transpose_kernel` it is the gradient of a convolution by `rhs`. A named padding is that of the convolution
    being undone, and so are pairs if `use_consistent_padding` is set; otherwise pairs pad the enlarged input.
    """
    image, kernel = typeof(lhs).shape, typeof(rhs).shape
    count = len(image) - 2
    if dimension_numbers is None:
        channels_last = (0, count + 1, *range(1, count + 1))
        dimension_numbers = ConvDimensionNumbers(channels_last, (count + 1, count, *range(count)), channels_last)
    numbers = conv_dimension_numbers(image, kernel, dimension_numbers)
    outputs, inputs, *spatial = numbers.rhs_spec
    spread = _dilation(rhs_dilation, count)
    if isinstance(padding, str) or use_consistent_padding:
        forward = [padding] * count if isinstance(padding, str) else explicit_padding("conv_transpose", padding)
        padding = list(map(_undoing_padding, map(dilated, _picked(kernel, spatial), spread), strides, forward))
    if transpose_kernel:
        rhs, numbers = _shapes.rev(rhs, spatial), numbers._replace(rhs_spec=(inputs, outputs, *spatial))
    return conv_general_dilated(
        lhs, rhs, (1,) * count, padding, strides, spread, numbers, 1, 1, precision, preferred_element_type
    )


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: PaddingLike,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """The windows that a convolution would read. Each becomes the output's features, as (input feature, *window)."""
    aval, window = typeof(lhs), int_tuple(filter_shape)
    numbers = conv_dimension_numbers(aval.shape, (1, 1, *window), dimension_numbers)
    features, taps = aval.shape[numbers.lhs_spec[1]], math.prod(window)
    grid = features, taps, taps
    picks = cast(_logic.eq(counting(grid, 1), counting(grid, 2)), aval.dtype)
    kernel = arrange(_shapes.reshape(picks, (features * taps, 1, *window)), numbers.rhs_spec)
    return conv_general_dilated(
        lhs,
        kernel,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        numbers,
        features,
        1,
        precision,
        preferred_element_type,
    )


def conv_general_dilated_local(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: PaddingLike,
    filter_shape: Sequence[int],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
) -> Array:
    """A convolution with its own kernel at each output position.

    The spatial axes of `rhs` are the output's, and its input axis runs over (input feature, *window).
    """
    numbers = conv_dimension_numbers(typeof(lhs).shape, (1, 1, *filter_shape), dimension_numbers)
    patches = conv_general_dilated_patches(
        lhs, filter_shape, window_strides, padding, lhs_dilation, rhs_dilation, numbers
    )
    _, kernel, out = numbers
    product = dot_general(patches, rhs, (((out[1],), (kernel[1],)), (out[2:], kernel[2:])), precision)
    return arrange(product, (*out[2:], *out[:2]))


def conv_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    strides: Sequence[int],
    pads: PaddingLike,
    batch_group_count: int = 1,
) -> Shape:
    """The shape of a convolution's result in the layout `("NC...", "OI...", "NC...")`."""
    image, kernel = tuple(lhs_shape[2:]), tuple(rhs_shape[2:])
    pairs = tuple(padtype_to_pads(image, kernel, strides, pads) if isinstance(pads, str) else pads)
    if len(pairs) != len(image):
        raise TypeError(with_user_line(f"A convolution with {len(image)} spatial axes cannot have the padding {pads}."))
    ones = (1,) * len(image)
    return (
        lhs_shape[0] // batch_group_count,
        rhs_shape[0],
        *window_counts(image, kernel, tuple(strides), pairs, ones, ones),
    )


def conv_general_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: PaddingLike,
    dimension_numbers: Any,
) -> Shape:
    """The shape of a convolution's result in any layout."""
    image, kernel, out = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    shape = conv_shape_tuple(_picked(lhs_shape, image), _picked(rhs_shape, kernel), window_strides, padding)
    return _picked(shape, _shapes.inverse_permutation(out))


def conv_transpose_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: PaddingLike,
    dimension_numbers: Any,
) -> Shape:
    """The shape of the result of `conv_transpose`."""
    numbers = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    enlarged = list(lhs_shape)
    for axis, stride in zip(numbers.lhs_spec[2:], window_strides):
        enlarged[axis] = dilated(lhs_shape[axis], stride)
    if isinstance(padding, str):
        extents = _picked(rhs_shape, numbers.rhs_spec[2:])
        padding = [_undoing_padding(extent, stride, padding) for extent, stride in zip(extents, window_strides)]
    return conv_general_shape_tuple(enlarged, rhs_shape, (1,) * len(window_strides), padding, numbers)
