"""The operations that a low-rank sum takes part in without being formed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cotan
from cotan import lax
from cotan import numpy as jnp
from cotan.extend.core import Primitive
from cotan.toolkit.implicit import primitive_handler
from cotan.toolkit.implicit._trace import as_array
from cotan.toolkit.lora._weight import LowRankSum

Labelled = tuple[Any, list[int]]  # an array, and a number that names each of its axes


def _with_update(base: Any, x: LowRankSum, rank: int, update: Any) -> Any:
    return (base + x._scale(rank) * update).astype(base.dtype)


def _contract(a: Labelled, b: Labelled, kept: Sequence[int], precision: Any) -> Labelled:
    labels = [label for label in kept if label in a[1] or label in b[1]]
    return jnp.einsum(*a, *b, labels, precision=precision), labels


def _product(primitive: Primitive, operands: list[Any], side: int, params: dict[str, Any]) -> Any:
    """A `dot_general` whose operand at `side` is a low-rank sum: the other one meets each factor in turn."""
    weight, other = operands[side], as_array(operands[1 - side])
    base = primitive.bind(*[other, lax.stop_gradient(weight.w)][:: 1 if side else -1], **params)

    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = params["dimension_numbers"]
    paired = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch)))
    lhs = list(range(operands[0].ndim))
    rhs = [paired.get(axis, len(lhs) + axis) for axis in range(operands[1].ndim)]
    result = [*lhs_batch, *(label for label in lhs + rhs if label not in paired.values())]
    own, others, rank = (lhs, rhs)[side], (lhs, rhs)[1 - side], len(lhs) + len(rhs)

    def labelled(factor: Any) -> Labelled:
        repeated = [axis for axis, size in enumerate(factor.shape[:-1]) if size == 1]
        return lax.squeeze(factor, repeated), [own[i] for i in range(len(own)) if i not in repeated] + [rank]

    # The factor that has more of the summed axes comes first, so that what lies between the two products is thin.
    factors = weight._factors()
    first, second = sorted(
        map(labelled, factors), key=lambda f: -math.prod(n for n, i in zip(f[0].shape, f[1]) if i in lhs_summed)
    )
    kept = list(dict.fromkeys(result + second[1]))
    other = other.astype(jnp.promote_types(other.dtype, base.dtype))
    thin = _contract((other, others), first, kept, params["precision"])
    update, labels = _contract(thin, second, result, params["precision"])
    update = lax.broadcast_in_dim(update, base.shape, [result.index(label) for label in labels])
    return _with_update(base, weight, factors[0].shape[-1], update)


@primitive_handler("dot_general")
def _on_the_right(primitive: Primitive, lhs: Any, rhs: LowRankSum, **params: Any) -> Any:
    return _product(primitive, [lhs, rhs], 1, params)


@primitive_handler("dot_general")
def _on_the_left(primitive: Primitive, lhs: LowRankSum, rhs: Any, **params: Any) -> Any:
    return _product(primitive, [lhs, rhs], 0, params)


def _split_at(x: LowRankSum, axis: int) -> tuple[Any, Any] | None:
    """If one factor has `axis` and nothing else: the other with the rank in that place, and this as (size, rank)."""
    factors = x._factors()
    for wide, narrow in factors, factors[::-1]:
        if wide.shape[axis] == 1 and math.prod(narrow.shape[:-1]) == narrow.shape[axis] == x.shape[axis]:
            rank = narrow.shape[-1]
            shape = (*x.shape[:axis], rank, *x.shape[axis + 1 :])
            return jnp.broadcast_to(jnp.swapaxes(wide, axis, -1)[..., 0], shape), narrow.reshape(-1, rank)
    return None


@primitive_handler("conv_general_dilated")
def _convolution(primitive: Primitive, image: Any, kernel: LowRankSum, **params: Any) -> Any:
    image_spec, (outputs, inputs, *_), result_spec = params["dimension_numbers"]
    groups = params["feature_group_count"] * params["batch_group_count"]
    by_output, by_input = _split_at(kernel, outputs), _split_at(kernel, inputs)
    if (split := by_output or by_input) is None:
        return NotImplemented
    (thin_kernel, mixer), image = split, as_array(image)
    base = primitive.bind(image, lax.stop_gradient(kernel.w), **params)
    rank, dtype = mixer.shape[-1], jnp.result_type(base, mixer)

    def convolve(image: Any, kernel: Any) -> Any:
        return primitive.bind(image.astype(dtype), kernel.astype(dtype), **params | {"preferred_element_type": None})

    def mix(x: Any, axis: int, count: int, matrices: Any) -> Any:
        """Multiply each of `count` groups of features by its matrix."""
        x = jnp.moveaxis(x, axis, -1)
        x = x.reshape(*x.shape[:-1], count, matrices.shape[1])
        x = jnp.einsum("...gi,gio->...go", x, matrices, precision=params["precision"])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count * matrices.shape[2]), -1, axis)

    if by_output:
        thin = convolve(image, jnp.tile(thin_kernel, [groups if i == outputs else 1 for i in range(kernel.ndim)]))
        update = mix(thin, result_spec[1], groups, mixer.reshape(groups, -1, rank).mT)
    else:
        count = params["feature_group_count"]
        update = convolve(mix(image, image_spec[1], count, lax.broadcast(mixer, (count,))), thin_kernel)
    return _with_update(base, kernel, rank, update)


@primitive_handler("gather")
def _gather(primitive: Primitive, x: LowRankSum, indices: cotan.Array, **params: Any) -> Any:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(x.ndim) if axis not in dropped]

    def gathered(factor: Any) -> Any:
        # A factor is indexed as `w` is, after a broadcast along the indexed axes unless it varies along none of them.
        indexed = {*numbers.start_index_map, *numbers.operand_batching_dims}
        if all(factor.shape[axis] == 1 for axis in indexed) and any(x.shape[axis] > 1 for axis in indexed):
            factor = lax.slice(factor, [0] * factor.ndim, [*map(min, sizes, factor.shape), factor.shape[-1]])
            shape = [1] * base.ndim
            for axis, place in zip(windows, numbers.offset_dims):
                shape[place] = factor.shape[axis]
            return factor.reshape(*shape, factor.shape[-1])
        shape = [x.shape[axis] if axis in indexed else size for axis, size in enumerate(factor.shape)]
        own = params | {"slice_sizes": tuple(map(min, sizes, shape))}
        if own["fill_value"] is not None:
            own["fill_value"] = 0
        return cotan.vmap(lambda part: primitive.bind(part, indices, **own), -1, -1)(jnp.broadcast_to(factor, shape))

    base = primitive.bind(lax.stop_gradient(x.w), indices, **params)
    left, right = map(gathered, x._factors())
    return _with_update(base, x, left.shape[-1], jnp.einsum("...r,...r->...", left, right))


def _viewed(primitive: Primitive, x: LowRankSum, params: dict[str, Any], view: Callable[[Any], Any], *more: Any) -> Any:
    left, right = map(view, x._factors())
    result = x._rebuilt(primitive.bind(x.w, *more, **params), left, right)
    # A few rows are cheaper added up than as factors.
    return result.materialize() if result.size < x.size and result.size <= max(left.size, right.size) else result


@primitive_handler(["add", "mul"])
def _as_bias_or_gain(primitive: Primitive, x: cotan.Array, small: LowRankSum, **params: Any) -> Any:
    # Flax's attention has biases with two axes. Forming one costs less than using it, so there is nothing to warn of.
    return primitive.bind(x, small.materialize(), **params) if small.size < x.size else NotImplemented


@primitive_handler("convert_element_type")
def _cast(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    if not jnp.issubdtype(params["new_dtype"], jnp.inexact):
        return NotImplemented
    return x._with(dtype=None)._map_fields(lambda part: primitive.bind(part, **params))


@primitive_handler("sharding_constraint")
def _constrain(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    return x._with(w=primitive.bind(x.w, **params))


@primitive_handler("transpose")
def _transpose(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    return _viewed(primitive, x, params, lambda factor: factor.transpose(*params["permutation"], x.ndim))


@primitive_handler(["squeeze", "rev"])
def _along_axes(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    return _viewed(primitive, x, params, lambda factor: primitive.bind(factor, **params))


@primitive_handler("broadcast_in_dim")
def _broadcast(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    added = [axis for axis in range(len(params["shape"])) if axis not in params["broadcast_dimensions"]]
    return _viewed(primitive, x, params, lambda factor: lax.expand_dims(factor, added))


@primitive_handler("slice")
def _slice(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    slices = list(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim))

    def view(factor: Any) -> Any:
        return factor[
            tuple(part if n == whole else slice(None) for part, n, whole in zip(slices, factor.shape, x.shape))
        ]

    return _viewed(primitive, x, params, view)


@primitive_handler("dynamic_slice")
def _dynamic_slice(primitive: Primitive, x: LowRankSum, *starts: cotan.Array, **params: Any) -> Any:
    def view(factor: Any) -> Any:
        sizes = (*map(min, params["slice_sizes"], factor.shape), factor.shape[-1])
        return primitive.bind(factor, *starts, jnp.zeros_like(starts[0]), slice_sizes=sizes)

    return _viewed(primitive, x, params, view, *starts) if starts else x


def _reshaped(own: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """The shape that a factor's axes take when `w` goes from `old` to `new`; None if kept and repeated axes merge."""
    if 0 in old:
        return None
    # The runs of axes along which the factor varies or does not, and how many elements of each are still to be placed.
    runs: list[list[Any]] = []
    for size, whole in zip(own, old):
        if runs and runs[-1][0] == (size > 1):
            runs[-1][1] *= whole
        elif whole > 1:
            runs.append([size > 1, whole])
    shape = []
    for size in new:
        if size > 1 and runs[0][1] % size:
            return None
        shape.append(size if size > 1 and runs[0][0] else 1)
        if size > 1:
            runs[0][1] //= size
            runs = runs[runs[0][1] == 1 :]
    return shape


@primitive_handler("reshape")
def _reshape(primitive: Primitive, x: LowRankSum, **params: Any) -> Any:
    factors = x._factors()
    shapes = [_reshaped(factor.shape, x.shape, params["new_sizes"]) for factor in factors]
    if params["dimensions"] is not None or None in shapes:
        return NotImplemented
    parts = [factor.reshape(*shape or (), factor.shape[-1]) for factor, shape in zip(factors, shapes)]
    return x._rebuilt(primitive.bind(x.w, **params), *parts)
