"""How MLIR spells types, constants, attributes and strings."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.avals import ShapedArray
from cotan._core.errors import JaxRuntimeError
from cotan._core.source import with_user_line

_NAMED = {"bool": "i1", "bfloat16": "bf16", "complex64": "complex<f32>", "complex128": "complex<f64>"}
_MOST_ELEMENTS = 2**52  # XLA ends the process if a count of bits overflows


def held_as(aval: ShapedArray) -> np.dtype:
    """The dtype of the tensor that stands for an array. One of float0 holds booleans that mean nothing."""
    return dtypes.bool_ if aval.kind == "0" else aval.storage


def element_type(dtype: np.dtype) -> str:
    if dtype.name in _NAMED:
        return _NAMED[dtype.name]
    family, _, layout = dtype.name.partition("_")
    return family.replace("float", "f").replace("uint", "ui").replace("int", "i") + layout.upper()


def tensor_type(aval: ShapedArray) -> str:
    if not all(type(size) is int for size in aval.shape):
        raise NotImplementedError(
            with_user_line(f"StableHLO is written for fixed sizes, but an array has type {aval}. Use concrete shapes.")
        )
    if math.prod(size or 1 for size in aval.shape) > _MOST_ELEMENTS:
        raise JaxRuntimeError(with_user_line(f"RESOURCE_EXHAUSTED: no device can hold an array of type {aval}."))
    return f"tensor<{''.join(f'{size}x' for size in aval.shape)}{element_type(held_as(aval))}>"


def _scalar(value: np.ndarray) -> str:
    kind = dtypes.kind(value.dtype)
    if kind == "c":
        return f"({_scalar(value.real)}, {_scalar(value.imag)})"
    if kind == "b":
        return attribute(bool(value))
    if kind != "f":
        return str(int(value))
    if np.isfinite(float(value)):
        return np.format_float_scientific(np.float32(value) if value.dtype == np.float32 else float(value), trim="0")
    return f"0x{int(value.view(f'u{value.itemsize}')):X}"


def elements(value: np.ndarray) -> str:
    """The contents of a constant. A scalar fills any shape."""
    if value.size == 1:
        return f"dense<{_scalar(value.reshape(()))}>"
    if value.dtype == dtypes.bool_:  # how booleans are packed in raw data differs between versions of MLIR
        return f"dense<{str(value.tolist()).lower()}>"
    return f'dense<"0x{value.tobytes().hex().upper()}">'


def listed(items: Any) -> str:
    return f"[{', '.join(map(str, items))}]"


def table(rows: Sequence[Sequence[int]], width: int) -> str:
    """A matrix of integers, as an attribute."""
    return f"dense<{listed(map(listed, rows)) if rows else ''}> : tensor<{len(rows)}x{width}xi64>"


def record(name: str, **fields: Any) -> str:
    """One of StableHLO's attributes that list axes."""
    parts = [f"{key} = {x if type(x) is int else listed(x)}" for key, x in fields.items() if type(x) is int or x]
    return f"#stablehlo.{name}<{', '.join(parts)}>"


def choice(name: str, value: str) -> str:
    return f"#stablehlo<{name} {value}>"


def attribute(value: Any) -> str:
    """A boolean, an integer or a sequence of integers. A string is taken to be written already."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, np.integer)):
        return f"{value} : i64"
    return f"array<i64: {', '.join(map(str, value))}>" if len(value) else "array<i64>"


def string(text: str) -> str:
    """A literal for any text, such as a name that the user chose."""
    raw = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\{x:02X}" for x in raw) + '"'


def symbol(name: str) -> str:
    """A name that MLIR takes without quotes, and that XLA can use in the names of files."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:200]
