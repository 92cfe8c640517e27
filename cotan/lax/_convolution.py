"""The convolution primitive. `_conv_functions.py` has what users call."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._core.array import typeof
from cotan._core.avals import ShapedArray
from cotan._core.typing import Shape
from cotan.interpreters import ad, batching
from cotan.lax import _creation, _shapes, _slicing
from cotan.lax._builtin import aval_of
from cotan.lax._dot import Bilinear, accumulation_dtype, arrange, contract, product_dtype
from cotan.lax._geometry import Padding, backward_padding, numpy_windows, padded, window_counts
from cotan.lax._opaque import strided_view_p
from cotan.lax._shapes import dilated
from cotan.lax._typed import cast

__all__ = ["ConvDimensionNumbers", "conv_general_dilated_p"]

_UNFOLDED_ELEMENTS = 1 << 22  # how much of its input the reference unfolds at a time


class ConvDimensionNumbers(NamedTuple):
    """The axes of the input and the output as (batch, feature, *spatial), and of the kernel as (out, in, *spatial)."""

    lhs_spec: Sequence[int]
    rhs_spec: Sequence[int]
    out_spec: Sequence[int]


class _Sizes(NamedTuple):
    """A convolution's sizes. Those of the batch and the features are for one group."""

    groups: int
    batch: int
    inputs: int
    outputs: int
    image: Shape
    kernel: Shape
    result: Shape


def _sizes(lhs: Shape, rhs: Shape, params: dict[str, Any]) -> _Sizes:
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    image, kernel = tuple(lhs[axis] for axis in lhs_spec[2:]), tuple(rhs[axis] for axis in rhs_spec[2:])
    groups = params["feature_group_count"] * params["batch_group_count"]
    result = window_counts(image, kernel, *_sliding(params))
    batch = lhs[lhs_spec[0]] // params["batch_group_count"]
    return _Sizes(groups, batch, rhs[rhs_spec[1]], rhs[rhs_spec[0]] // groups, image, kernel, result)


def _sliding(params: dict[str, Any]) -> tuple[Shape, Padding, Shape, Shape]:
    return params["window_strides"], params["padding"], params["lhs_dilation"], params["rhs_dilation"]


def _out_shape(sizes: _Sizes, out_spec: Sequence[int]) -> Shape:
    shape = sizes.batch, sizes.groups * sizes.outputs, *sizes.result
    return tuple(shape[out_spec.index(axis)] for axis in range(len(shape)))


def _swapped(spec: Sequence[int]) -> tuple[int, ...]:
    return spec[1], spec[0], *spec[2:]


def _folded(x: Any, source: int, axis: int, groups: int = 1) -> Any:
    """Merge axis `source` into `axis` (counted without it), whose order becomes (group, source, rest)."""
    count, shape = typeof(x).shape[source], _shapes.without(typeof(x).shape, (source,))
    x = batching.moveaxis(x, source, axis)
    if groups != 1:
        x = _shapes.reshape(x, (*shape[:axis], count, groups, shape[axis] // groups, *shape[axis + 1 :]))
        x = batching.moveaxis(x, axis, axis + 1)
    return _shapes.reshape(x, _shapes.replaced(shape, axis, count * shape[axis]))


def _unfolded(x: Any, axis: int, count: int, groups: int = 1) -> Any:
    """The inverse of `_folded`, with the axis of size `count` put just before `axis`."""
    shape = typeof(x).shape
    before, rest, after = shape[:axis], shape[axis] // count, shape[axis + 1 :]
    if groups != 1:
        x = batching.moveaxis(_shapes.reshape(x, (*before, groups, count, rest // groups, *after)), axis, axis + 1)
    return _shapes.reshape(x, (*before, count, rest, *after))


class _Taps(NamedTuple):
    """The kernel elements that some phases of one axis use. Phase `p` starts at `kernel_start - p`."""

    phases: int
    taps: int
    image_start: int
    image_step: int
    kernel_start: int
    kernel_step: int


class _Axis(NamedTuple):
    """One spatial axis. Its outputs are numbered (position, phase), and the first `skipped` are not wanted."""

    padding: tuple[int, int, int]
    positions: int
    stride: int
    skipped: int
    parts: list[_Taps]


def _plan_axis(
    size: int, kernel: int, result: int, stride: int, pads: tuple[int, int], spacing: int, spread: int
) -> _Axis:
    if spacing == 1 or stride != 1 or spread != 1:
        return _Axis((*pads, spacing - 1), result, stride, 0, [_Taps(1, kernel, 0, spread, 0, 1)])
    # Most of a dilated input is zeros. Each output meets real input at every `spacing`-th tap only, and which taps
    # those are depends on its phase. So the phases act as further output features of a small, dense convolution.
    first, skipped = divmod(kernel - 1 - pads[0], spacing)
    positions, most = -(-(skipped + result) // spacing), -(-kernel // spacing)
    longer = kernel - (most - 1) * spacing  # the phases that have `most` taps; the others have one fewer
    parts = [
        _Taps(phases, taps, most - taps, 1, kernel - 1 - phase - (taps - 1) * spacing, spacing)
        for phase, phases, taps in ((0, longer, most), (longer, spacing - longer, most - 1))
        if phases
    ]
    return _Axis((most - 1 - first, positions + first - size, 0), positions, 1, skipped, parts)


def _view(x: Any, starts: dict[int, int], axes: dict[Any, tuple[int, int, int]]) -> tuple[Any, list[Any]]:
    """A view with labelled axes, each given as (size, axis of `x`, step), in the order in which they lie in `x`."""
    labels = sorted((label for label in axes if axes[label][0] != 1), key=lambda label: axes[label][1])
    view = strided_view_p.bind(
        x,
        shape=tuple(axes[label][0] for label in labels),
        starts=tuple(starts.get(axis, 0) for axis in range(typeof(x).ndim)),
        steps=tuple(axes[label][1:] for label in labels),
    )
    return view, labels


def _product(
    lhs: Any, rhs: Any, sizes: _Sizes, plans: list[_Axis], parts: Sequence[_Taps], params: dict[str, Any]
) -> Any:
    """The outputs of one part of each axis. Each output axis appears as two: (group, feature) or (position, phase)."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    # An axis of the result is labelled with its place there. Summed axes have negative labels.
    batch, group, feature, summed = 2 * out_spec[0], 2 * out_spec[1], 2 * out_spec[1] + 1, -1
    by_batch = params["batch_group_count"] != 1
    image = {
        group: (sizes.groups, lhs_spec[0], sizes.batch) if by_batch else (sizes.groups, lhs_spec[1], sizes.inputs),
        batch: (sizes.batch, lhs_spec[0], 1),
        summed: (sizes.inputs, lhs_spec[1], 1),
    }
    kernel = {
        group: (sizes.groups, rhs_spec[0], sizes.outputs),
        feature: (sizes.outputs, rhs_spec[0], 1),
        summed: (sizes.inputs, rhs_spec[1], 1),
    }
    for i, (plan, part) in enumerate(zip(plans, parts), 2):
        image[2 * out_spec[i]] = plan.positions, lhs_spec[i], plan.stride
        image[-i] = part.taps, lhs_spec[i], part.image_step
        kernel[2 * out_spec[i] + 1] = part.phases, rhs_spec[i], -1
        kernel[-i] = part.taps, rhs_spec[i], part.kernel_step
    shape = tuple((image | kernel).get(label, (1,))[0] for label in range(2 * len(out_spec)))
    dtype = params["preferred_element_type"] or typeof(lhs).dtype
    if not all(part.taps for part in parts):
        return _creation.zeros(ShapedArray(shape, dtype))
    windows = _view(lhs, {axis: part.image_start for axis, part in zip(lhs_spec[2:], parts)}, image)
    weights = _view(rhs, {axis: part.kernel_start for axis, part in zip(rhs_spec[2:], parts)}, kernel)
    (a, left), (b, right) = (windows, weights) if out_spec[1] == len(out_spec) - 1 else (weights, windows)
    contracted, shared = [label for label in windows[1] if label < 0], [group] * (sizes.groups != 1)
    numbers = tuple(tuple(tuple(map(side.index, labels)) for side in (left, right)) for labels in (contracted, shared))
    free = [label for label in left + right if label >= 0 and label != group]
    return _shapes.reshape(arrange(contract(a, b, numbers, params["precision"], dtype), shared + free), shape)


class Convolution(Bilinear):
    """Slide a kernel over an input, without flipping it. Both may be dilated, and split into groups."""

    def abstract(self, lhs: ShapedArray, rhs: ShapedArray, **params: Any) -> ShapedArray:
        self.check_dtypes((lhs, rhs))
        numbers = params["dimension_numbers"]
        if not 2 <= lhs.ndim == rhs.ndim or any(sorted(spec) != list(range(lhs.ndim)) for spec in numbers):
            raise ValueError(f"{self.name}: {numbers} does not fit operands of shapes {lhs.shape} and {rhs.shape}.")
        for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"):
            if len(params[name]) != lhs.ndim - 2:
                raise ValueError(f"{self.name} has {lhs.ndim - 2} spatial axes, but its {name} is {params[name]}.")
            if name != "padding" and min(params[name], default=1) < 1:
                raise ValueError(f"The {name} of {self.name} must be positive, got {params[name]}.")
        self._check_groups(lhs.shape, rhs.shape, **params)
        sizes = _sizes(lhs.shape, rhs.shape, params)
        extents = map(dilated, sizes.image, params["lhs_dilation"])
        if any(extent + sum(pads) < 0 for extent, pads in zip(extents, params["padding"])):
            raise ValueError(f"The negative padding {params['padding']} crops more than the {sizes.image} there is.")
        dtype = product_dtype(self.name, lhs.dtype, rhs.dtype, params["preferred_element_type"])
        return ShapedArray(_out_shape(sizes, numbers[2]), dtype, lhs.weak_type and rhs.weak_type, vma=lhs.vma | rhs.vma)

    def _check_groups(
        self,
        lhs: Shape,
        rhs: Shape,
        *,
        dimension_numbers: Any,
        feature_group_count: int,
        batch_group_count: int,
        **params: Any,
    ) -> None:
        counts = feature_group_count, batch_group_count
        if 1 not in counts or math.prod(counts) < 1:
            raise ValueError(
                f"feature_group_count and batch_group_count must be positive, and at most one above 1; got {counts}."
            )
        batch, features = (lhs[axis] for axis in dimension_numbers[0][:2])
        outputs, inputs = (rhs[axis] for axis in dimension_numbers[1][:2])
        if features != inputs * feature_group_count:
            raise ValueError(
                f"{self.name}: the input {lhs} has {features} features, but the kernel {rhs} takes {inputs} "
                f"in each of {feature_group_count} groups. Check the dimension_numbers."
            )
        if outputs % math.prod(counts) or batch % batch_group_count:
            raise ValueError(
                f"{self.name} cannot split {outputs} output features into {math.prod(counts)} groups "
                f"and a batch of {batch} into {batch_group_count}."
            )

    def reference(self, lhs: np.ndarray, rhs: np.ndarray, **params: Any) -> np.ndarray:
        lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
        groups, batch, inputs, outputs, image, kernel, result = sizes = _sizes(lhs.shape, rhs.shape, params)
        dtype = accumulation_dtype(lhs.dtype, rhs.dtype, params["preferred_element_type"] or lhs.dtype)
        if not (lhs.size and rhs.size and all(result)):
            return np.zeros(_out_shape(sizes, out_spec), dtype)
        x = lhs.astype(dtype, copy=False).transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
        if params["batch_group_count"] > 1:
            x = x.reshape(groups, batch, *image, inputs)
        else:
            x = np.moveaxis(x.reshape(batch, *image, groups, inputs), -2, 0)
        strides, padding, spacing, spread = _sliding(params)
        sliding = [
            (one, one, *values, one) for one, values in zip((1, (0, 0), 1, 1), (strides, padding, spacing, spread))
        ]
        windows = numpy_windows(x, 0, (1, 1, *kernel, inputs), *sliding)  # type: ignore[arg-type]
        depth = math.prod(kernel) * inputs
        weights = rhs.astype(dtype, copy=False).transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
        weights = weights.reshape(depth, groups, outputs).transpose(1, 0, 2)
        out = np.empty((groups, batch, *result, outputs), dtype)
        step = max(_UNFOLDED_ELEMENTS * out.shape[2] // windows.size, 1) if result else outputs
        for start in range(0, out.shape[2], step):
            piece = out[:, :, start : start + step]
            piece[...] = (windows[:, :, start : start + step].reshape(groups, -1, depth) @ weights).reshape(piece.shape)
        out = np.moveaxis(out, (0, -1), (1, 2)).reshape(batch, groups * outputs, *result)
        return out.transpose(_shapes.inverse_permutation(out_spec))

    def expand(self, lhs: Any, rhs: Any, **params: Any) -> Any:
        """Contractions of views, so that no window is ever copied out."""
        lhs_spec, _, out_spec = params["dimension_numbers"]
        aval, kernel = typeof(lhs), typeof(rhs)
        out = self.abstract(aval, kernel, **params)
        if not (aval.size and kernel.size and out.size):
            return _creation.zeros(out)
        sizes = _sizes(aval.shape, kernel.shape, params)
        plans = list(map(_plan_axis, sizes.image, sizes.kernel, sizes.result, *_sliding(params)))
        pads = {axis: plan.padding for axis, plan in zip(lhs_spec[2:], plans)}
        lhs = padded(lhs, 0, [pads.get(axis, (0, 0, 0)) for axis in range(aval.ndim)])
        pieces = [
            _product(lhs, rhs, sizes, plans, parts, params) for parts in itertools.product(*[p.parts for p in plans])
        ]
        for axis, plan in zip(out_spec[:1:-1], plans[::-1]):
            if len(plan.parts) == 2:
                pieces = [_slicing.concatenate(pair, 2 * axis + 1) for pair in zip(pieces[::2], pieces[1::2])]
        shape = typeof(pieces[0]).shape
        result = _shapes.reshape(pieces[0], [outer * inner for outer, inner in zip(shape[::2], shape[1::2])])
        skipped = {axis: plan.skipped for axis, plan in zip(out_spec[2:], plans)}
        starts = [skipped.get(axis, 0) for axis in range(out.ndim)]
        if typeof(result).shape == out.shape:
            return result
        return _slicing.slice(result, starts, [start + size for start, size in zip(starts, out.shape)])

    def transpose(self, cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> tuple[Any, Any]:
        in_lhs = ad.is_undefined_primal(lhs)
        aval, other = (lhs.aval, rhs) if in_lhs else (rhs.aval, lhs)
        if not (aval.size and typeof(other).size and typeof(cotangent).size):
            return None, None
        sizes = _sizes(aval_of(lhs).shape, aval_of(rhs).shape, params)
        strides, padding, spacing, spread = _sliding(params)
        extents = (
            map(dilated, sizes.image, spacing),
            map(dilated, sizes.kernel, spread),
            map(dilated, sizes.result, strides),
        )
        geometry = list(zip(*extents, [low for low, _ in padding]))
        other = cast(other, typeof(cotangent).dtype)
        rule = self._input_cotangent if in_lhs else self._kernel_cotangent
        result = cast(rule(cotangent, other, geometry, params | {"preferred_element_type": None}), aval.dtype)
        return (result, None) if in_lhs else (None, result)

    def _input_cotangent(self, cotangent: Any, rhs: Any, geometry: list[Any], params: dict[str, Any]) -> Any:
        lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
        groups = params["feature_group_count"] * params["batch_group_count"]
        if groups != 1:
            rhs = _folded(_unfolded(rhs, rhs_spec[0], groups), rhs_spec[0], rhs_spec[1])
        changes = {
            "window_strides": params["lhs_dilation"],
            "lhs_dilation": params["window_strides"],
            "padding": tuple(itertools.starmap(backward_padding, geometry)),
            "dimension_numbers": ConvDimensionNumbers(out_spec, _swapped(rhs_spec), lhs_spec),
            "feature_group_count": groups,
            "batch_group_count": 1,
        }
        out = self.bind(cotangent, _shapes.rev(rhs, rhs_spec[2:]), **params | changes)
        if params["batch_group_count"] != 1:
            out = _folded(_unfolded(out, lhs_spec[1], groups), lhs_spec[1], lhs_spec[0])
        return out

    def _kernel_cotangent(self, cotangent: Any, lhs: Any, geometry: list[Any], params: dict[str, Any]) -> Any:
        """The cotangent is the kernel of a convolution in which the batch and the features have changed places."""
        lhs_spec, rhs_spec, out_spec = map(_swapped, params["dimension_numbers"])
        changes = {
            "window_strides": params["rhs_dilation"],
            "rhs_dilation": params["window_strides"],
            "padding": tuple((low, result + kernel - 1 - image - low) for image, kernel, result, low in geometry),
            "dimension_numbers": ConvDimensionNumbers(lhs_spec, out_spec, rhs_spec),
            "feature_group_count": params["batch_group_count"],
            "batch_group_count": params["feature_group_count"],
        }
        return self.bind(lhs, cotangent, **params | changes)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, int]:
        (lhs, rhs), (lhs_dim, rhs_dim), size = args, dims, batching.batch_size(args, dims)
        lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
        batch_groups = params["batch_group_count"]
        if not size:
            examples = [typeof(x).update(shape=_shapes.without(typeof(x).shape, (dim,))) for x, dim in zip(args, dims)]
            out = self.abstract(*examples, **params)
            return _creation.zeros(out.update(shape=(0, *out.shape))), 0
        if rhs_dim is None:
            out = self.bind(_folded(lhs, lhs_dim, lhs_spec[0], batch_groups), rhs, **params)
            return _unfolded(out, out_spec[0], size), out_spec[0]
        if lhs_dim is None:
            groups = batch_groups * params["feature_group_count"]
            out = self.bind(lhs, _folded(rhs, rhs_dim, rhs_spec[0], groups), **params)
            return _unfolded(out, out_spec[1], size, groups), out_spec[1]
        count, axis = ("batch_group_count", lhs_spec[0]) if batch_groups != 1 else ("feature_group_count", lhs_spec[1])
        params[count] *= size
        out = self.bind(_folded(lhs, lhs_dim, axis), _folded(rhs, rhs_dim, rhs_spec[0]), **params)
        return _unfolded(out, out_spec[1], size), out_spec[1]


conv_general_dilated_p = Convolution("conv_general_dilated")
