"""Matrix products on quantised operands, in the forward pass and in both halves of the backward pass.

`QDense`, `QDotGeneral` and `QEinsum` come from `quant.flax`, and import Flax when they are first used.
"""

from cotan._core.lazy import lazy_attributes as _lazy_attributes
from cotan.toolkit.quant._config import DotGeneral, DotGeneralRaw, LocalQ, QuantMode, config_v4, fully_quantized
from cotan.toolkit.quant._products import make_dot_general, q_matmul_int8
from cotan.toolkit.quant._tensors import (
    AbsMaxCalibration,
    ConstantCalibration,
    Context,
    IntNumerics,
    NoNumerics,
    QNumerics,
    QTensor,
    Tensor,
    make_fake_quant,
    quantize,
)

__all__ = [
    "AbsMaxCalibration",
    "ConstantCalibration",
    "Context",
    "DotGeneral",
    "DotGeneralRaw",
    "IntNumerics",
    "LocalQ",
    "NoNumerics",
    "QNumerics",
    "QTensor",
    "QuantMode",
    "Tensor",
    "config_v4",
    "fully_quantized",
    "make_dot_general",
    "make_fake_quant",
    "q_matmul_int8",
    "quantize",
]

_LAYERS = dict.fromkeys(("QDense", "QDotGeneral", "QEinsum"), f"{__name__}.flax")
__getattr__ = _lazy_attributes(__name__, ("flax",), _LAYERS)
