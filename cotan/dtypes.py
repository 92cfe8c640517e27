"""Element types, and how they combine."""

from typing import TYPE_CHECKING

from cotan._core.dtypes import (
    canonicalize_dtype,
    extended,
    finfo,
    float0,
    iinfo,
    issubdtype,
    itemsize_bits,
    prng_key,
    result_type,
    scalar_type_of,
)
from cotan._core.errors import TypePromotionError
from cotan._core.lazy import lazy_attributes

if TYPE_CHECKING:
    from ml_dtypes import bfloat16

__getattr__ = lazy_attributes(__name__, (), {"bfloat16": "ml_dtypes"})

__all__ = [
    "TypePromotionError",
    "bfloat16",
    "canonicalize_dtype",
    "extended",
    "finfo",
    "float0",
    "iinfo",
    "issubdtype",
    "itemsize_bits",
    "prng_key",
    "result_type",
    "scalar_type_of",
]
