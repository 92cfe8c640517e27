"""`dot_general` on quantised operands, and its straight-through gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cotan
from cotan import Array, lax
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit.quant._config import DotGeneral, DotGeneralRaw
from cotan.toolkit.quant._tensors import NO_CONTEXT, Context, IntNumerics, QTensor, Tensor, quantize_with_mask

Operand = Array | QTensor
Axes = tuple[int, ...]
_MOST_INT32_TERMS = 2**31 // 127**2  # a longer sum of int8 products could overflow


class _Numbers(NamedTuple):
    """Dimension numbers. Each field has the left operand's axes, then the right one's."""

    summed: Any
    batch: Any

    def free(self, side: int, ndim: int) -> Axes:
        return tuple(axis for axis in range(ndim) if axis not in self.summed[side] + self.batch[side])


def _values(x: Operand) -> Array:
    return x.value if isinstance(x, QTensor) else x


def _floats(x: Operand) -> Array:
    return x.scale if isinstance(x, QTensor) else x


def _scale_of_result(scale: Array, numbers: _Numbers, side: int, ndim: int) -> Array:
    """One operand's scale, with its axes where the result has them."""
    batch, free = numbers.batch[side], numbers.free(side, scale.ndim)
    if any(scale.shape[axis] != 1 for axis in numbers.summed[side]):
        raise ValueError(
            with_user_line(
                f"The product sums over axes {numbers.summed[side]} of a QTensor whose scale, of shape {scale.shape}, "
                "varies along them. Give those axes to quantize."
            )
        )
    own, others = [scale.shape[axis] for axis in free], [1] * (ndim - len(batch) - len(free))
    shape = [scale.shape[axis] for axis in batch] + (others + own if side else own + others)
    return scale.transpose(batch + free + numbers.summed[side]).reshape(shape)


def _prepared(x: Operand, axes: Axes, cfg: Tensor, context: Context) -> tuple[Operand, Array | None]:
    if isinstance(x, QTensor) or not cfg.is_quantized:
        return x, None
    return quantize_with_mask(x, axes, cfg, context)


def _multiply(lhs: Operand, rhs: Operand, numbers: _Numbers, precision: Any, accumulator: Any) -> Array:
    """The product of the values, times the scales of the operands that have them."""
    left, right = _values(lhs), _values(rhs)
    is_float = accumulator is not None and jnp.issubdtype(accumulator, jnp.floating)
    fits = math.prod(left.shape[axis] for axis in numbers.summed[0]) <= _MOST_INT32_TERMS
    dtype = jnp.result_type(_floats(lhs).dtype, _floats(rhs).dtype)
    if left.dtype == right.dtype == jnp.int8 and fits and not is_float:
        result = lax.dot_general(left, right, numbers, preferred_element_type=jnp.int32)
    else:
        result = lax.dot_general(
            left.astype(dtype), right.astype(dtype), numbers, precision, accumulator if is_float else None
        )
    for side, operand in enumerate((lhs, rhs)):
        if isinstance(operand, QTensor):
            result = result.astype(dtype) * _scale_of_result(operand.scale, numbers, side, result.ndim)
    return result


def _product(
    cfg: DotGeneralRaw, numbers: _Numbers, precision: Any, lhs: Operand, rhs: Operand, context: Context
) -> tuple[Array, tuple[Operand, ...], tuple[Array | None, ...]]:
    """The result, the operands as they were multiplied, and where their gradients pass."""
    operands, masks = zip(*map(_prepared, (lhs, rhs), numbers.summed, (cfg.lhs, cfg.rhs), context.split(2)))
    return _multiply(operands[0], operands[1], numbers, precision, cfg.dg_accumulator_dtype), operands, masks


def _sliced(lhs: Array, rhs: Operand, numbers: _Numbers, count: int) -> tuple[Array, Operand, _Numbers]:
    """The same product with the first summed axis cut into `count` slices, which become the first batch axis."""
    cuts = [axes[0] for axes in numbers.summed]
    if lhs.shape[cuts[0]] % count:
        raise ValueError(
            with_user_line(
                f"LocalQ({count}) cannot cut a contracted axis of size {lhs.shape[cuts[0]]} into equal slices."
            )
        )

    def cut(x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])

    summed = tuple(tuple(axis + (axis >= at) for axis in axes) for at, axes in zip(cuts, numbers.summed))
    batch = tuple((at, *(axis + (axis > at) for axis in axes)) for at, axes in zip(cuts, numbers.batch))
    values = cut(_values(rhs), cuts[1])
    right = QTensor(values, rhs.scale[..., None]) if isinstance(rhs, QTensor) else values
    return cut(lhs, cuts[0]), right, _Numbers(summed, batch)


def _gradient(
    cfg: DotGeneralRaw, forward: _Numbers, precision: Any, side: int, cotangent: Array, other: Operand, context: Context
) -> Array:
    """The gradient of the operand on `side`, from the result's cotangent and the other operand."""
    far, ndim = 1 - side, _values(other).ndim
    if isinstance(other, QTensor):
        # Its scale varies along the axes that are now summed, so the cotangent has to carry it.
        cotangent = cotangent.astype(other.scale.dtype) * _scale_of_result(other.scale, forward, far, cotangent.ndim)
        other = QTensor(other.value, jnp.ones((1,) * ndim, other.scale.dtype))
    batches, free = len(forward.batch[0]), forward.free(far, ndim)
    start = batches if far == 0 else cotangent.ndim - len(free)
    numbers = _Numbers((tuple(range(start, start + len(free))), free), (tuple(range(batches)), forward.batch[far]))
    if cfg.local_aqt is not None and free:
        cotangent, other, numbers = _sliced(cotangent, other, numbers, cfg.local_aqt.n)
        result = _product(cfg, numbers, precision, cotangent, other, context)[0].sum(0)
    else:
        result = _product(cfg, numbers, precision, cotangent, other, context)[0]
    # The result's last axes are the summed ones of the forward product, in the other operand's order.
    summed = tuple(own for _, own in sorted(zip(forward.summed[far], forward.summed[side])))
    return result.transpose(np.argsort(forward.batch[side] + forward.free(side, result.ndim) + summed).tolist())


def _forward(
    cfg: DotGeneral, numbers: _Numbers, precision: Any, dtype: Any, lhs: Operand, rhs: Operand, context: Context
) -> tuple[Array, Any]:
    now, *later = context.split(3)
    result, quantized, masks = _product(cfg.fwd, numbers, precision, lhs, rhs, now)
    others = quantized[1] if cfg.dlhs.rhs.use_fwd_quant else rhs, quantized[0] if cfg.drhs.rhs.use_fwd_quant else lhs
    # An empty array carries a dtype to the backward pass. An operand that came quantised has no gradient.
    like = [None if isinstance(x, QTensor) else jnp.zeros(0, x.dtype) for x in (lhs, rhs)]
    return result.astype(dtype), (others, masks, later, like)


def _backward(cfg: DotGeneral, numbers: _Numbers, precision: Any, dtype: Any, saved: Any, cotangent: Array) -> Any:
    gradients: list[Array | None] = [None, None]
    for side, (raw, other, mask, context, like) in enumerate(zip((cfg.dlhs, cfg.drhs), *saved)):
        if like is not None and jnp.issubdtype(like.dtype, jnp.inexact):
            gradient = _gradient(raw, numbers, precision, side, cotangent, other, context)
            gradients[side] = (gradient if mask is None else jnp.where(mask, gradient, 0)).astype(like.dtype)
    return *gradients, None


@functools.partial(cotan.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _quantized_product(
    cfg: DotGeneral, numbers: _Numbers, precision: Any, dtype: Any, lhs: Operand, rhs: Operand, context: Context
) -> Array:
    return _forward(cfg, numbers, precision, dtype, lhs, rhs, context)[0]


_quantized_product.defvjp(_forward, _backward)


def make_dot_general(cfg: DotGeneral | None) -> Callable[..., Array]:
    """A `lax.dot_general` that quantises as `cfg` says, or not at all for None. It also takes `context=Context(...)`.

    An operand may be a `QTensor`, which is used as it is and gets no gradient.
    """
    if cfg is not None and not isinstance(cfg, DotGeneral):
        raise TypeError(
            with_user_line(f"make_dot_general takes a DotGeneral, such as config_v4(), or None; got {cfg!r}.")
        )

    def dot_general(
        lhs: Any,
        rhs: Any,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
        context: Context = NO_CONTEXT,
    ) -> Array:
        if cfg is None and not isinstance(lhs, QTensor) and not isinstance(rhs, QTensor):
            return lax.dot_general(
                lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding
            )
        lhs, rhs = (QTensor(*map(jnp.asarray, x)) if isinstance(x, QTensor) else jnp.asarray(x) for x in (lhs, rhs))
        numbers = _Numbers(*(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers))
        dtype = preferred_element_type
        if dtype is None:
            dtype = jnp.result_type(*[x for x in (lhs, rhs) if not isinstance(x, QTensor)] or [lhs.scale, rhs.scale])
        result = _quantized_product(cfg or DotGeneral(), numbers, precision, jnp.dtype(dtype), lhs, rhs, context)
        return result if out_sharding is None else cotan.reshard(result, out_sharding)

    return dot_general


def q_matmul_int8(a: Any, w: Any) -> Array:
    """`a @ w` for a matrix `w`, in int8. Each row of `a` and each column of `w` has its largest magnitude at 127."""
    if np.ndim(a) < 1 or np.ndim(_values(w)) != 2:
        raise ValueError(
            with_user_line(
                f"q_matmul_int8 takes shapes (..., k) and (k, n), got {np.shape(a)} and {np.shape(_values(w))}."
            )
        )
    int8 = Tensor(IntNumerics(8, preserve_max_val=True))
    return make_dot_general(DotGeneral(DotGeneralRaw(int8, int8)))(a, w, (((np.ndim(a) - 1,), (0,)), ((), ())))
