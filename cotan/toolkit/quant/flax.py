"""Flax Linen layers with quantised products. Flax must be running on Cotan: see `cotan.compat`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

import cotan
from cotan import Array, lax
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit.quant._config import DotGeneral, DotGeneralRaw, QuantMode, config_v4
from cotan.toolkit.quant._products import make_dot_general
from cotan.toolkit.quant._tensors import Context, QTensor, Tensor, quantize

__all__ = ["QDense", "QDotGeneral", "QEinsum"]


class _Quantized(linen.Module):
    """What the layers share. Stochastic rounding draws on the stream `prng_name`."""

    def _operand(self, name: str, x: Any, axes: Any, cfg: Tensor, mode: QuantMode, context: Context) -> Any:
        if mode is QuantMode.TRAIN or not cfg.is_quantized:
            return x
        if mode is QuantMode.CONVERT or self.is_initializing():
            self.put_variable("aqt", name, quantize(x, axes, cfg, context)._asdict())
        elif not self.has_variable("aqt", name):
            raise ValueError(
                with_user_line(
                    f"QuantMode.SERVE found no aqt/{'/'.join((*self.path, name))}. Apply the model once in "
                    "QuantMode.CONVERT with mutable=['aqt'], and pass that collection with the parameters."
                )
            )
        return QTensor(**self.get_variable("aqt", name))

    def _product(self, lhs: Any, rhs: Any, numbers: Any, *args: Any, swapped: bool = False, **kwargs: Any) -> Array:
        """`dot_general`. With `swapped`, the operand on the left is the one that the layer's options call `rhs`."""
        if jax.Array is not Array:
            raise RuntimeError(
                with_user_line(
                    "Flax is running on JAX, and these layers need it on Cotan. "
                    "Run `python -m cotan.compat script.py`, or call cotan.compat.install() before JAX is imported."
                )
            )
        cfg = self.cfg
        key: Any = self.make_rng(self.prng_name) if self.prng_name and self.has_rng(self.prng_name) else None
        *stored, context = Context(key).split(3)
        if cfg is not None:
            sides = [("qlhs", cfg.fwd.lhs, self.lhs_quant_mode), ("qrhs", cfg.fwd.rhs, self.rhs_quant_mode)]
            if swapped:
                sides.reverse()
                cfg = DotGeneral(
                    DotGeneralRaw(cfg.fwd.rhs, cfg.fwd.lhs, cfg.fwd.dg_accumulator_dtype), cfg.drhs, cfg.dlhs
                )
            lhs, rhs = (
                self._operand(name, x, axes, tensor, mode, own)
                for (name, tensor, mode), x, axes, own in zip(sides, (lhs, rhs), numbers[0], stored)
            )
        return make_dot_general(cfg)(lhs, rhs, numbers, *args, **kwargs, context=context)


class QDotGeneral(_Quantized):
    """A quantised `dot_general` as a layer, for `nn.Dense(dot_general_cls=partial(QDotGeneral, cfg))`."""

    cfg: DotGeneral | None = config_v4()
    prng_name: str | None = "params"
    lhs_quant_mode: QuantMode = QuantMode.TRAIN
    rhs_quant_mode: QuantMode = QuantMode.TRAIN

    def __call__(
        self,
        lhs: Any,
        rhs: Any,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        **kwargs: Any,
    ) -> Array:
        return self._product(lhs, rhs, dimension_numbers, precision, preferred_element_type, **kwargs)


def _swaps_operands(subscripts: str, lhs: Array, rhs: Array) -> bool:
    """Whether `einsum` hands these operands to `dot_general` in reverse. Tiny zeros and ones stand in for them."""
    seen = []

    def probe(left: Array, *args: Any, **kwargs: Any) -> Array:
        seen.append(bool(left.any()))
        return lax.dot_general(left, *args, **kwargs)

    with cotan.ensure_compile_time_eval():
        tiny = [jnp.full([1 if size == 1 else 2 for size in x.shape], float(side)) for side, x in enumerate((lhs, rhs))]
        jnp.einsum(subscripts, *tiny, _dot_general=probe)
    return any(seen)


class QEinsum(_Quantized):
    """A quantised `einsum` of two operands, called as `layer("bk,kn->bn", lhs, rhs)`."""

    cfg: DotGeneral | None = config_v4()
    prng_name: str | None = "params"
    lhs_quant_mode: QuantMode = QuantMode.TRAIN
    rhs_quant_mode: QuantMode = QuantMode.TRAIN

    def __call__(self, subscripts: str, lhs: Array, rhs: Array, **kwargs: Any) -> Array:
        product = functools.partial(self._product, swapped=_swaps_operands(subscripts, lhs, rhs))
        return jnp.einsum(subscripts, lhs, rhs, _dot_general=product, **kwargs)


class QDense(_Quantized):
    """`nn.Dense` with a quantised product. When it serves a quantised kernel, the float one can be left out."""

    features: int
    cfg: DotGeneral | None = config_v4()
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: Callable[..., Any] = linen.initializers.lecun_normal()
    bias_init: Callable[..., Any] = linen.initializers.zeros_init()
    prng_name: str | None = "params"
    lhs_quant_mode: QuantMode = QuantMode.TRAIN
    rhs_quant_mode: QuantMode = QuantMode.TRAIN

    @linen.compact
    def __call__(self, x: Array) -> Array:
        dtype = self.dtype or jnp.result_type(x, self.param_dtype)
        is_served = self.rhs_quant_mode is QuantMode.SERVE and self.cfg is not None and self.cfg.fwd.rhs.is_quantized
        kernel = None
        if self.is_initializing() or not is_served:
            shape = x.shape[-1], self.features
            kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype).astype(dtype)
        y = self._product(x.astype(dtype), kernel, (((x.ndim - 1,), (0,)), ((), ())), None, dtype)
        if self.use_bias:
            y = y + self.param("bias", self.bias_init, (self.features,), self.param_dtype).astype(dtype)
        return y
