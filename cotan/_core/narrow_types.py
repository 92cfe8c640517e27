"""The types that `ml_dtypes` adds to NumPy, known by name: importing it takes longer than importing all of Cotan."""

from typing import Any

import numpy as np

# The ones that arrays can have, with their kinds.
KINDS = {
    **dict.fromkeys(("int2", "int4"), "i"),
    **dict.fromkeys(("uint2", "uint4"), "u"),
    **dict.fromkeys(("bfloat16", "float4_e2m1fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"), "f"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), "f"),
}
NAMES = (*KINDS, "int1", "uint1", "float6_e2m3fn", "float6_e3m2fn")


def name_of(dtype: Any) -> str | None:
    """The name of a dtype from `ml_dtypes`, and None for anything else."""
    return dtype.name if isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes" else None


class Deferred(type):
    """The class of stand-ins for the types of their names. NumPy reads `dtype` from one, which loads the real type."""

    def __getattr__(cls, attribute: str) -> np.dtype:
        if attribute != "dtype":
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {attribute!r}")
        import ml_dtypes

        cls.dtype = np.dtype(getattr(ml_dtypes, cls.__name__))
        return cls.dtype


# `np.dtype("bfloat16")` has to work once Cotan is imported. NumPy looks names up in this table, in which `ml_dtypes`
# replaces the stand-ins as it loads. They are kept here too, since NumPy is still using one at that moment.
_STAND_INS = [np.sctypeDict.setdefault(name, Deferred(name, (), {})) for name in NAMES]


class finfo(np.finfo):  # type: ignore[misc]
    """The limits and the precision of a floating type, bfloat16 and the 8-bit floats included."""

    def __new__(cls, dtype: Any) -> Any:
        if not _is_added(dtype):
            return np.finfo(dtype)
        import ml_dtypes

        return ml_dtypes.finfo(dtype)


class iinfo(np.iinfo):  # type: ignore[misc]
    """The limits of an integer type, the 2-bit and 4-bit ones included."""

    def __new__(cls, int_type: Any) -> Any:
        if not _is_added(int_type):
            return object.__new__(cls)
        import ml_dtypes

        return ml_dtypes.iinfo(int_type)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.dtype,)


def _is_added(dtype_like: Any) -> bool:
    try:
        return name_of(np.dtype(dtype_like)) is not None
    except TypeError:  # a Python number, which NumPy's `finfo` and `iinfo` take for its type
        return False
