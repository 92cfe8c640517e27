"""How a caller says how precise a contraction has to be. On a CPU every `Precision` means full precision."""

import enum
from typing import Any, NamedTuple

import numpy as np

from cotan._core import dtypes
from cotan._core.config import settings
from cotan._core.source import with_user_line
from cotan._core.typing import DType, DTypeLike

__all__ = ["DotAlgorithm", "DotAlgorithmPreset", "Precision", "PrecisionLike"]

_ALIASES = {
    "DEFAULT": (None, "default", "fastest", "bfloat16"),
    "HIGH": ("high", "bfloat16_3x", "tensorfloat32"),
    "HIGHEST": ("highest", "float32"),
}


class Precision(enum.Enum):
    """The least precision that a product of float32 numbers may use on an accelerator."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2

    @classmethod
    def _missing_(cls, value: object) -> "Precision | None":
        return next((cls[name] for name, aliases in _ALIASES.items() if value in aliases), None)

    def __repr__(self) -> str:
        return f"Precision.{self.name}"

    def __str__(self) -> str:
        return self.name


class DotAlgorithm(NamedTuple):
    """The types that a contraction rounds its operands to and accumulates in."""

    lhs_precision_type: DTypeLike
    rhs_precision_type: DTypeLike
    accumulation_type: DTypeLike
    # Cotan computes each product whole, so the rest changes nothing.
    lhs_component_count: int = 1  # the parts that an operand may be split into
    rhs_component_count: int = 1
    num_primitive_operations: int = 1  # products of those parts
    allow_imprecise_accumulation: bool = False


def _named_type(name: str | None) -> np.dtype | None:
    return None if name is None else np.dtype(name)


class DotAlgorithmPreset(enum.Enum):
    """Common algorithms, named LHS_RHS_ACCUMULATOR. A suffix such as X3 splits each operand into several parts."""

    # Each value is: the type that operands are rounded to, that of the running sums, and what else sets it apart.
    DEFAULT = None, None, ""
    F64_F64_F64 = "float64", "float64", ""
    F32_F32_F32 = "float32", "float32", ""
    TF32_TF32_F32 = "float32", "float32", "short mantissa"
    TF32_TF32_F32_X3 = "float32", "float32", "short mantissa, 3 products"
    F16_F16_F32 = "float16", "float32", ""
    F16_F16_F16 = "float16", "float16", ""
    BF16_BF16_F32 = "bfloat16", "float32", ""
    BF16_BF16_BF16 = "bfloat16", "bfloat16", ""
    BF16_BF16_F32_X3 = "bfloat16", "float32", "3 products"
    BF16_BF16_F32_X6 = "bfloat16", "float32", "6 products"
    BF16_BF16_F32_X9 = "bfloat16", "float32", "9 products"
    ANY_F8_ANY_F8_F32 = None, "float32", "8 bits"
    ANY_F8_ANY_F8_F32_FAST_ACCUM = None, "float32", "8 bits, loose sums"
    ANY_F8_ANY_F8_ANY = None, None, "8 bits"
    ANY_F8_ANY_F8_ANY_FAST_ACCUM = None, None, "8 bits, loose sums"

    def __repr__(self) -> str:
        return f"DotAlgorithmPreset.{self.name}"

    def __str__(self) -> str:
        return self.name

    @property
    def supported_lhs_types(self) -> tuple[Any, ...] | None:
        """The types in which the left operand can be given, or None for any."""
        stored = _named_type(self.value[0])
        if "_X" in self.name:
            return (np.float32,)
        if stored is not None and dtypes.is_bfloat16(stored):
            return stored.type, np.float32
        return None if stored is None else (stored.type,)

    @property
    def supported_rhs_types(self) -> tuple[Any, ...] | None:
        """The types in which the right operand can be given, or None for any."""
        return self.supported_lhs_types

    @property
    def accumulation_type(self) -> Any:
        """The type of the running sums, or None if that is left open."""
        found = _named_type(self.value[1])
        return None if found is None else found.type

    def supported_output_types(self, lhs_dtype: DTypeLike, rhs_dtype: DTypeLike) -> tuple[Any, ...] | None:
        """The types in which the result can be produced, or None for any."""
        if self.accumulation_type is None:
            return None
        narrow = _named_type(self.value[0])
        if self.name.endswith("16_F32") and narrow == dtypes.promote_types(lhs_dtype, rhs_dtype):
            return np.float32, np.dtype(narrow).type
        return (self.accumulation_type,)


PrecisionLike = (
    None | str | Precision | tuple[str, str] | tuple[Precision, Precision] | DotAlgorithm | DotAlgorithmPreset
)


def canonicalize_precision(precision: Any) -> Any:
    """None, a pair of `Precision`s or an algorithm. `default_matmul_precision` stands in for None."""
    precision = settings.jax_default_matmul_precision if precision is None else precision
    if precision is None or isinstance(precision, (DotAlgorithm, DotAlgorithmPreset)):
        return precision
    if isinstance(precision, str) and precision in DotAlgorithmPreset.__members__:
        return DotAlgorithmPreset[precision]
    pair = precision if isinstance(precision, (tuple, list)) else (precision, precision)
    if len(pair) == 2 and all(isinstance(x, Precision) or any(x in names for names in _ALIASES.values()) for x in pair):
        return Precision(pair[0]), Precision(pair[1])
    raise ValueError(
        with_user_line(
            "Precision argument must be None, 'default', 'high', 'highest', a lax.Precision, a pair of those, "
            f"a lax.DotAlgorithmPreset or a lax.DotAlgorithm; got {precision!r}."
        )
    )


def rounded_types(algorithm: DotAlgorithm | DotAlgorithmPreset, lhs: DType, rhs: DType) -> tuple[DType, DType]:
    """The types that an algorithm rounds operands of the given types to."""
    if isinstance(algorithm, DotAlgorithm):
        if algorithm.num_primitive_operations > 1:
            return dtypes.float32, dtypes.float32
        return np.dtype(algorithm.lhs_precision_type), np.dtype(algorithm.rhs_precision_type)
    allowed = algorithm.supported_lhs_types
    if allowed is None:
        return lhs, rhs
    return lhs if lhs in allowed else np.dtype(allowed[0]), rhs if rhs in allowed else np.dtype(allowed[0])
