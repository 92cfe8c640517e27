"""Scalar types, constants, and questions about dtypes."""

import builtins
from typing import Any

import numpy as np
from numpy import (
    can_cast,
    character,
    complexfloating,
    dtype,
    e,
    euler_gamma,
    flexible,
    floating,
    generic,
    inexact,
    inf,
    integer,
    iterable,
    nan,
    newaxis,
    number,
    object_,
    pi,
    signedinteger,
    unsignedinteger,
)
from numpy.exceptions import ComplexWarning

from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.dtypes import finfo, iinfo, promote_types
from cotan._core.source import with_user_line
from cotan._core.typing import DType, DTypeLike

__all__ = [
    "ComplexWarning", "bfloat16", "bool", "bool_", "can_cast", "cdouble", "character", "complex128", "complex64",
    "complex_", "complexfloating", "csingle", "double", "dtype", "e", "euler_gamma", "finfo", "flexible", "float16",
    "float32", "float4_e2m1fn", "float64", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3",
    "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "float_", "floating", "generic", "iinfo", "inexact", "inf", "int1", "int16", "int2", "int32", "int4", "int64",
    "int8", "int_", "integer", "iscomplexobj", "isdtype", "isrealobj", "isscalar", "issubdtype", "iterable", "nan",
    "ndarray", "newaxis", "number", "object_", "pi", "promote_types", "result_type", "signedinteger", "single", "uint",
    "uint1", "uint16", "uint2", "uint32", "uint4", "uint64", "uint8", "unsignedinteger",
]  # fmt: skip

ndarray = Array


class _ScalarType(type):
    """The class of `float32` and its like, which stand for NumPy's scalar types but make arrays when called."""

    dtype: np.dtype

    def __getattr__(cls, name: str) -> np.dtype:
        if name != "dtype":
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        cls.dtype = np.dtype(cls.__name__)  # on first use, since a narrow type imports `ml_dtypes`
        return cls.dtype

    def __call__(cls, x: Any) -> Array:
        return jnp.asarray(x, dtype=cls.dtype)

    def __eq__(cls, other: object) -> builtins.bool:
        return cls is other or cls.dtype.type == other

    def __ne__(cls, other: object) -> builtins.bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)

    def __instancecheck__(cls, instance: Any) -> builtins.bool:
        return isinstance(instance, cls.dtype.type)


def _scalar_type(name: str) -> Any:
    about = f"The scalar type {name}. Calling it makes an array of that dtype."
    return _ScalarType(name, (), {"__doc__": about, "__module__": "cotan.numpy"})


bool = bool_ = _scalar_type("bool")
int1 = _scalar_type("int1")
int2 = _scalar_type("int2")
int4 = _scalar_type("int4")
int8 = _scalar_type("int8")
int16 = _scalar_type("int16")
int32 = _scalar_type("int32")
int64 = int_ = _scalar_type("int64")
uint1 = _scalar_type("uint1")
uint2 = _scalar_type("uint2")
uint4 = _scalar_type("uint4")
uint8 = _scalar_type("uint8")
uint16 = _scalar_type("uint16")
uint32 = _scalar_type("uint32")
uint64 = uint = _scalar_type("uint64")
float4_e2m1fn = _scalar_type("float4_e2m1fn")
float6_e2m3fn = _scalar_type("float6_e2m3fn")
float6_e3m2fn = _scalar_type("float6_e3m2fn")
float8_e3m4 = _scalar_type("float8_e3m4")
float8_e4m3 = _scalar_type("float8_e4m3")
float8_e4m3b11fnuz = _scalar_type("float8_e4m3b11fnuz")
float8_e4m3fn = _scalar_type("float8_e4m3fn")
float8_e4m3fnuz = _scalar_type("float8_e4m3fnuz")
float8_e5m2 = _scalar_type("float8_e5m2")
float8_e5m2fnuz = _scalar_type("float8_e5m2fnuz")
float8_e8m0fnu = _scalar_type("float8_e8m0fnu")
bfloat16 = _scalar_type("bfloat16")
float16 = _scalar_type("float16")
float32 = single = _scalar_type("float32")
float64 = double = float_ = _scalar_type("float64")
complex64 = csingle = _scalar_type("complex64")
complex128 = cdouble = complex_ = _scalar_type("complex128")

_KIND_NAMES = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def issubdtype(arg1: DTypeLike, arg2: DTypeLike) -> builtins.bool:
    """Whether the first type is the second, or lies below it in NumPy's hierarchy of types."""
    return dtypes.issubdtype(arg1, arg2)


def result_type(*args: Any) -> DType:
    """The dtype that the given values and dtypes promote to."""
    return dtypes.result_type(*args)


def isdtype(dtype: DTypeLike, kind: Any) -> builtins.bool:
    """Whether a dtype is of a kind: a dtype, a name such as "integral", or a tuple of those."""
    dtype = np.dtype(dtype)
    found = False
    for option in kind if isinstance(kind, tuple) else (kind,):
        if isinstance(option, str) and option in _KIND_NAMES:
            found |= dtypes.kind(dtype) in _KIND_NAMES[option]
            continue
        try:
            found |= dtype == np.dtype(option)
        except TypeError:
            error = ValueError if isinstance(option, str) else TypeError
            message = f"Unrecognized kind={option!r}: expected a dtype or one of {list(_KIND_NAMES)}."
            raise error(with_user_line(message)) from None
    return found


def isscalar(element: Any) -> builtins.bool:
    """Whether a value is a Python or NumPy scalar, or an array with no axes."""
    if not isinstance(element, Array) and hasattr(element, "__jax_array__"):
        element = element.__jax_array__()
    return element.ndim == 0 if isinstance(element, (Array, np.ndarray)) else np.isscalar(element)


def iscomplexobj(x: Any) -> builtins.bool:
    """Whether a value has a complex dtype."""
    if x is None:
        return False
    return dtypes.kind(x.dtype if hasattr(x, "dtype") else jnp.asarray(x).dtype) == "c"


def isrealobj(x: Any) -> builtins.bool:
    """Whether a value has a dtype that is not complex."""
    return not iscomplexobj(x)
