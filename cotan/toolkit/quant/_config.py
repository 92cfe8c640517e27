"""What is quantised in a product and in its two gradients."""

import enum
from dataclasses import dataclass
from typing import Any

from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit.quant._tensors import IntNumerics, NoNumerics, Tensor


class QuantMode(enum.Enum):
    """Whether a layer quantises an operand at each call, does so and stores it, or reads the stored one."""

    TRAIN = enum.auto()
    CONVERT = enum.auto()
    SERVE = enum.auto()


@dataclass(frozen=True)
class LocalQ:
    """Gives each of `n` slices of the first contracted axis scales of its own."""

    n: int

    def __post_init__(self) -> None:
        if self.n < 1:
            raise ValueError(with_user_line(f"LocalQ needs at least one slice, got {self.n}."))


@dataclass(frozen=True)
class DotGeneralRaw:
    """One product. By default two int8 operands are summed in int32, and any others in floats."""

    lhs: Tensor = Tensor()
    rhs: Tensor = Tensor()
    dg_accumulator_dtype: Any = None
    local_aqt: LocalQ | None = None

    def __post_init__(self) -> None:
        wanted = self.dg_accumulator_dtype
        if wanted is None or jnp.issubdtype(wanted, jnp.floating):
            return
        if jnp.dtype(wanted) != jnp.int32 or not (self.lhs.numerics.is_int8 and self.rhs.numerics.is_int8):
            raise ValueError(
                with_user_line(
                    f"A {jnp.dtype(wanted)} accumulator would lose part of this product. The only integer one is "
                    "int32, for two operands of 2 to 8 bits that preserve zero. Leave dg_accumulator_dtype as None."
                )
            )


@dataclass(frozen=True)
class DotGeneral:
    """The forward product, and those that give each operand's gradient. In those the cotangent is on the left."""

    fwd: DotGeneralRaw = DotGeneralRaw()
    dlhs: DotGeneralRaw = DotGeneralRaw()
    drhs: DotGeneralRaw = DotGeneralRaw()

    def __post_init__(self) -> None:
        if self.fwd.local_aqt is not None:
            raise ValueError(with_user_line("LocalQ applies only to the backward products. Put it in dlhs or drhs."))
        if any(cfg.use_fwd_quant for cfg in (self.fwd.lhs, self.fwd.rhs, self.dlhs.lhs, self.drhs.lhs)):
            raise ValueError(
                with_user_line("use_fwd_quant applies only to dlhs.rhs and drhs.rhs, which the forward pass has seen.")
            )


def _tensor(bits: int | None, noisy: bool = False, use_fwd_quant: bool = False) -> Tensor:
    numerics = NoNumerics() if bits is None else IntNumerics(bits, stochastic_rounding=noisy)
    return Tensor(numerics, use_fwd_quant=use_fwd_quant)


def fully_quantized(
    fwd_bits: int | None = 8,
    bwd_bits: int | None = 8,
    *,
    use_fwd_quant: bool = False,
    use_stochastic_rounding: bool = True,
) -> DotGeneral:
    """All three products quantised, with stochastic rounding of both backward operands. None means floats."""
    noisy = use_stochastic_rounding
    backward = DotGeneralRaw(_tensor(bwd_bits, noisy), _tensor(bwd_bits, noisy, use_fwd_quant))
    return DotGeneral(DotGeneralRaw(_tensor(fwd_bits), _tensor(fwd_bits)), backward, backward)


def config_v4(fwd_bits: int | None = 8, dlhs_bits: int | None = 8, drhs_bits: int | None = None) -> DotGeneral:
    """A width for each product, with stochastic rounding of the cotangents alone. None means floats."""
    dlhs, drhs = (DotGeneralRaw(_tensor(bits, noisy=True), _tensor(bits)) for bits in (dlhs_bits, drhs_bits))
    return DotGeneral(DotGeneralRaw(_tensor(fwd_bits), _tensor(fwd_bits)), dlhs, drhs)
