"""How one array is scaled and rounded."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cotan import Array, lax, random
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit._arrays import widened

MAX_BITS = 22  # float32 holds the halves between larger integers too coarsely to round them


class Context(NamedTuple):
    """What a quantised operation may depend on besides its operands. Stochastic rounding needs the key."""

    key: Array | None = None
    train_step: Any = None

    def split(self, count: int) -> list["Context"]:
        """Contexts whose keys are independent."""
        keys = [None] * count if self.key is None else random.split(self.key, count)
        return [Context(key, self.train_step) for key in keys]


NO_CONTEXT = Context()


class QNumerics(abc.ABC):
    """The base of number formats: a grid of values, and how a scaled array is rounded onto it."""

    @abc.abstractmethod
    def scaled_bound(self) -> float:
        """The value that the calibrated bound is scaled to."""

    @abc.abstractmethod
    def round(self, scaled: Array, context: Context) -> Array:
        """The values of the grid that stand for `scaled`."""

    def gradient_mask(self, scaled: Array) -> Array | None:
        """Where the gradient passes through the rounding, or None for everywhere."""
        return None

    @property
    def is_int8(self) -> bool:
        """Whether every value of the grid is an int8."""
        return False


@dataclass(frozen=True)
class NoNumerics(QNumerics):
    """Leaves an operand as it is: neither scaled nor rounded."""

    def scaled_bound(self) -> float:
        return 1.0

    def round(self, scaled: Array, context: Context) -> Array:
        return scaled


@dataclass(frozen=True)
class IntNumerics(QNumerics):
    """A symmetric grid of integers or, without `preserve_zero`, of the halves between them.

    The bound goes to the outer edge of the last bucket, or with `preserve_max_val` to its centre.
    """

    bits: int = 8
    preserve_zero: bool | None = None
    preserve_max_val: bool = False
    clip_gradient: bool = False
    stochastic_rounding: bool = False

    def __post_init__(self) -> None:
        if self.bits not in range(1, MAX_BITS + 1):
            raise ValueError(
                with_user_line(f"bits must be from 1 to {MAX_BITS}, got {self.bits!r}. NoNumerics() keeps floats.")
            )
        if self.preserve_zero is None:
            object.__setattr__(self, "preserve_zero", self.bits > 1)
        if self.preserve_zero and self.bits == 1:
            raise ValueError(
                with_user_line(
                    "One bit with preserve_zero could hold only zero. Use more bits, or preserve_zero=False."
                )
            )

    @property
    def largest(self) -> float:
        """The largest value of the grid."""
        return 2.0 ** (self.bits - 1) - (1.0 if self.preserve_zero else 0.5)

    @property
    def is_int8(self) -> bool:
        return bool(self.preserve_zero) and self.bits <= 8

    def scaled_bound(self) -> float:
        return self.largest if self.preserve_max_val else self.largest + 0.5

    def round(self, scaled: Array, context: Context) -> Array:
        if self.stochastic_rounding:
            if context.key is None:
                raise ValueError(
                    with_user_line(
                        "Stochastic rounding needs a key. Pass context=Context(key=cotan.random.key(seed)) or, "
                        "to a Flax model's `apply`, rngs={'params': key}."
                    )
                )
            scaled = scaled + random.uniform(context.key, scaled.shape, scaled.dtype, -0.5, 0.5)
        clipped = jnp.clip(scaled, -self.largest, self.largest)
        return jnp.round(clipped) if self.preserve_zero else jnp.floor(clipped) + 0.5

    def gradient_mask(self, scaled: Array) -> Array | None:
        # The allowance keeps a value inside that only the rounding of the scale has pushed out.
        limit = self.largest * (1 + float(jnp.finfo(scaled.dtype).eps))
        return jnp.abs(scaled) <= limit if self.clip_gradient else None


@dataclass(frozen=True)
class AbsMaxCalibration:
    """Bounds each slice by its largest magnitude, and one that is all zero by 1."""

    def get_bound(self, x: Array, axes: Sequence[int]) -> Array:
        """The bounds, with `axes` kept at size 1."""
        bound = jnp.max(jnp.abs(x), tuple(axes), keepdims=True, initial=0)
        return jnp.where(bound == 0, 1, bound)


@dataclass(frozen=True)
class ConstantCalibration:
    """Bounds every element by one number. Larger elements are clipped."""

    bound: float

    def __post_init__(self) -> None:
        if not 0 < self.bound < math.inf:
            raise ValueError(with_user_line(f"The bound must be positive and finite, got {self.bound!r}."))

    def get_bound(self, x: Array, axes: Sequence[int]) -> Array:
        """The bound, with as many axes as `x`."""
        return jnp.full((1,) * x.ndim, self.bound, x.dtype)


@dataclass(frozen=True)
class Tensor:
    """How one operand is quantised.

    `po2_scale` rounds the scale down to a power of two. `use_fwd_quant`, on the right operand of a backward product,
    takes the values of the forward pass, if that quantised them, in place of quantising the operand afresh.
    """

    numerics: QNumerics = NoNumerics()
    calibration: Any = AbsMaxCalibration()
    po2_scale: bool = False
    use_fwd_quant: bool = False

    @property
    def is_quantized(self) -> bool:
        """Whether the operand is changed at all."""
        return not isinstance(self.numerics, NoNumerics)


class QTensor(NamedTuple):
    """A quantised array, which stands for `value * scale`. Axes that share a scale have size 1 in `scale`."""

    value: Array
    scale: Array

    def dequantize(self) -> Array:
        """The floats that the array stands for."""
        return self.value.astype(self.scale.dtype) * self.scale


def quantize_with_mask(x: Any, axes: Sequence[int], cfg: Tensor, context: Context) -> tuple[QTensor, Array | None]:
    """The quantised array, and where its gradient passes."""
    x = lax.stop_gradient(jnp.asarray(x))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            with_user_line(f"Only real floats can be quantised, got {x.dtype}. Convert the operand with astype.")
        )
    x = widened(x)
    if not cfg.is_quantized:
        return QTensor(x, jnp.ones((1,) * x.ndim, x.dtype)), None
    # The cap keeps the scale of a tiny slice finite, and its inverse a normal number.
    scale = jnp.minimum(cfg.numerics.scaled_bound() / cfg.calibration.get_bound(x, axes), 1 / jnp.finfo(x.dtype).tiny)
    if cfg.po2_scale:
        fraction, _ = jnp.frexp(scale)
        scale = scale / (2 * fraction)
    scaled = x * scale
    value = cfg.numerics.round(scaled, context)
    if cfg.numerics.is_int8:
        value = value.astype(jnp.int8)
    return QTensor(value, 1 / scale), cfg.numerics.gradient_mask(scaled)


INT8 = Tensor(IntNumerics(8))


def quantize(x: Any, axes: Sequence[int], cfg: Tensor = INT8, context: Context = NO_CONTEXT) -> QTensor:
    """`x` with one scale for each slice across `axes`, which are the axes that a product will sum over."""
    return quantize_with_mask(x, axes, cfg, context)[0]


def make_fake_quant(cfg: Tensor, axes: Sequence[int] | None = None) -> Callable[..., Array]:
    """A function `(x, context)` that quantises and converts back to floats, with a straight-through gradient.

    Each slice across `axes` has a scale; by default the whole array has one.
    """

    def fake_quant(x: Any, context: Context = NO_CONTEXT) -> Array:
        x = jnp.asarray(x)
        if not cfg.is_quantized:
            return x
        quantized, mask = quantize_with_mask(x, range(x.ndim) if axes is None else axes, cfg, context)
        # An infinity is clipped like any other large number, but less itself it would be NaN.
        zero_with_gradient = jnp.where(~jnp.isinf(x) if mask is None else mask, x - lax.stop_gradient(x), 0)
        return quantized.dequantize().astype(x.dtype) + zero_with_gradient

    return fake_quant
