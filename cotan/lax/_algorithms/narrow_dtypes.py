"""Conversion between the dtypes of 8 bits or fewer and ordinary ones, in operations on their bits."""

import math
from typing import Any, NamedTuple

import numpy as np

from cotan._core import dtypes
from cotan._core.primitive import quietly
from cotan._core.typing import DType
from cotan.lax import _formula as F
from cotan.lax._formula import Term, where


class _Format(NamedTuple):
    """The layout of a small float. Codes are bit patterns without the sign."""

    digits: int  # of the stored mantissa
    bias: int
    sign: int  # the sign bit
    largest: int  # the code of the largest finite number
    overflow: int  # what a larger number becomes
    nan: int
    signed_zero: bool  # if not, that pattern is the only NaN


def _format(dtype: DType) -> _Format:
    info = dtypes.finfo(dtype)
    probes = np.array([float(info.max), math.inf, math.nan, -0.0], np.float32)
    largest, overflow, nan, minus_zero = map(int, quietly(probes.astype, dtype).view(np.uint8))
    return _Format(info.nmant, 1 - info.minexp, 1 << (info.bits - 1), largest, overflow, nan, minus_zero != 0)


def _is_exponent_only(dtype: DType) -> bool:
    return dtypes.finfo(dtype).nmant == 0


def _decode_float(bits: Term, dtype: DType) -> Term:
    if _is_exponent_only(dtype):
        return where(bits == 255, math.nan, where(bits == 0, 2.0**-127, (bits << 23).view(dtypes.float32)))
    form = _format(dtype)
    code = bits & (form.sign - 1)
    normal = ((code << (23 - form.digits)) + ((127 - form.bias) << 23)).view(dtypes.float32)
    size = where(code < 1 << form.digits, code.astype(dtypes.float32) * 2.0 ** (1 - form.bias - form.digits), normal)
    size = where(code > form.largest if form.signed_zero else bits == form.sign, math.nan, size)
    if dtypes.supports_inf(dtype):
        size = where(code == form.overflow, math.inf, size)
    return where((bits & form.sign) != 0, -size, size)


def _shift_to_nearest(bits: Term, count: int) -> Term:
    """`bits / 2^count`, rounded to nearest with ties to even."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _encode_float(x: Term, dtype: DType) -> Term:
    size, stored, bias = abs(x), x.info.nmant, x.info.maxexp - 1
    if _is_exponent_only(dtype):
        code = ((size.bits + (1 << (stored - 1))) >> stored) - (bias - 127)
        code = where(size < 2.0**-126, (size >= 1.5 * 2.0**-127).astype(code.dtype), F.minimum(code, 255))
        return where((x > 0) & (x < math.inf), code, 255)
    form = _format(dtype)
    normal = _shift_to_nearest(size.bits, stored - form.digits) - ((bias - form.bias) << form.digits)
    subnormal = F.rint(size * 2.0 ** (form.bias + form.digits - 1)).astype(normal.dtype)
    code = where(size < 2.0 ** (1 - form.bias), subnormal, normal)
    code = where(x != x, form.nan, where(code > form.largest, form.overflow, code))
    negative = x.bits < 0 if form.signed_zero else (x < 0) & (code != 0)
    return where(negative, code ^ form.sign if form.signed_zero else code | form.sign, code)


def decode(bits: Any, dtype: DType) -> Any:
    """The values of a small dtype's uint8 bit patterns, as float32, int8 or uint8."""
    kind, spare = dtypes.kind(dtype), 8 - dtypes.itemsize_bits(dtype)
    if kind == "f":
        return _decode_float(Term(bits).astype(dtypes.int32), dtype).value
    return ((Term(bits).view(dtypes.int8 if kind == "i" else dtypes.uint8) << spare) >> spare).value


def encode(values: Any, dtype: DType) -> Any:
    """The uint8 bit patterns of real values in a small dtype, by the rules of `convert_element_type`."""
    x = Term(values)
    if dtypes.kind(dtype) == "f":
        return _encode_float(x.astype(dtypes.float32), dtype).astype(dtypes.uint8).value
    if x.kind == "f":
        info = dtypes.iinfo(dtype)
        x = F.minimum(F.maximum(x.astype(dtypes.int8), int(info.min)), int(info.max))
    return (x.astype(dtypes.uint8) & ((1 << dtypes.itemsize_bits(dtype)) - 1)).value
