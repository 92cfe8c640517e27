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


class _Tripwire(str):
    """A key of `np.sctypeDict` that imports `ml_dtypes`, which adds the real key, when NumPy looks `name` up there.

    That makes `np.dtype("bfloat16")` work once Cotan is imported. An entry under the name itself would not do, because
    libraries go through the table and make a dtype of each value. To them this is one more alias of `np.void`.
    """

    name: str

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Tripwire and other == self.name:
            import ml_dtypes  # noqa: F401
        return self is other


for _name in NAMES:
    if _name not in np.sctypeDict:
        _key = _Tripwire("void")
        _key.name = _name
        np.sctypeDict[_key] = np.void


class finfo(np.finfo):
    """The limits and the precision of a floating type, bfloat16 and the 8-bit floats included."""

    def __new__(cls, dtype: Any) -> Any:
        if not _is_added(dtype):
            return np.finfo(dtype)
        import ml_dtypes

        return ml_dtypes.finfo(dtype)


class iinfo(np.iinfo):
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
