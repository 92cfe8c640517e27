"""Element types, weak types and promotion."""

import functools
from typing import Any

import numpy as np

from cotan._core import narrow_types
from cotan._core.config import settings
from cotan._core.errors import TypePromotionError
from cotan._core.source import with_user_line
from cotan._core.typing import DType, DTypeLike

bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype(np.complex64), np.dtype(np.complex128)
float0 = np.dtype([("float0", np.void, 0)])  # the tangent of an integer: it holds nothing

# The one-letter kinds of NumPy's own types. For any dtype, ask `kind`.
NUMPY_KINDS: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys((int8, int16, int32, int64), "i"),
    **dict.fromkeys((uint8, uint16, uint32, uint64), "u"),
    **dict.fromkeys((float16, float32, float64), "f"),
    complex64: "c",
    complex128: "c",
    float0: "0",
}
_NARROWED = {int64: int32, uint64: uint32, float64: float32, complex128: complex64}
PYTHON_SCALARS: dict[type, np.dtype] = {bool: bool_, int: int64, float: float64, complex: complex128}

finfo = narrow_types.finfo
iinfo = narrow_types.iinfo


class extended(np.generic):
    """The scalar type of every dtype that NumPy does not have."""


class prng_key(extended):
    """The scalar type of random keys."""


class ExtendedDType:
    """A dtype whose elements are opaque. Each is stored as one element of the NumPy dtype `storage`."""

    name: str
    storage: np.dtype
    type: Any = extended

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    def __repr__(self) -> str:
        return self.name


@functools.lru_cache(maxsize=256)
def kind(dtype: DType) -> str:
    """One of b, i, u, f and c; 0 for float0; x for an extended dtype, or one that arrays cannot have."""
    if (name := narrow_types.name_of(dtype)) is not None and dtype.isnative:
        return narrow_types.KINDS.get(name, "x")
    return NUMPY_KINDS.get(dtype, "x")


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in "fc"


def is_integer(dtype: DType) -> bool:
    return kind(dtype) in "iu"


def is_bfloat16(dtype: DType) -> bool:
    """Use this, not a comparison: making the dtype, as `np.dtype("bfloat16")` does, imports `ml_dtypes`."""
    return dtype not in NUMPY_KINDS and narrow_types.name_of(dtype) == "bfloat16"


def is_small(dtype: DType) -> bool:
    """Whether this is a float of at most 8 bits, or an integer of fewer."""
    return dtype not in NUMPY_KINDS and kind(dtype) != "x" and dtype.itemsize == 1


@functools.lru_cache(maxsize=256)
def wider(dtype: DType) -> DType | None:
    """The type in which arithmetic on a narrow type, float16 included, is done. None for any other type."""
    if dtype in NUMPY_KINDS and dtype != float16:
        return None
    return {"i": int8, "u": uint8, "f": float32}.get(kind(dtype))


def canonicalize_dtype(dtype: DTypeLike, allow_extended_dtype: bool = False) -> DType:
    """The dtype that arrays really get: 64-bit types narrow to 32 bits unless `jax_enable_x64` is set."""
    if isinstance(dtype, ExtendedDType):
        if not allow_extended_dtype:
            raise ValueError(f"canonicalize_dtype was given the extended dtype {dtype}; pass allow_extended_dtype.")
        return dtype
    dtype = np.dtype(dtype)
    return dtype if settings.jax_enable_x64 else _NARROWED.get(dtype, dtype)


def checked(dtype: DTypeLike) -> DType:
    """The canonical form of a dtype that a user gave, which must be one that arrays can have."""
    dtype = canonicalize_dtype(dtype, True)
    if kind(dtype) != "x" or isinstance(dtype, ExtendedDType):
        return dtype
    if not dtype.isnative:
        return checked(dtype.newbyteorder("="))
    raise TypeError(with_user_line(f"Arrays hold numbers and booleans only, but got dtype {dtype}."))


def default_int() -> np.dtype:
    return int64 if settings.jax_enable_x64 else int32


def default_uint() -> np.dtype:
    return uint64 if settings.jax_enable_x64 else uint32


def default_float() -> np.dtype:
    return float64 if settings.jax_enable_x64 else float32


def default_complex() -> np.dtype:
    return complex128 if settings.jax_enable_x64 else complex64


def to_inexact(dtype: DType) -> DType:
    """The float type that an integer or boolean type becomes in a function such as `sin`."""
    if is_inexact(dtype):
        return dtype
    return float64 if dtype in (int64, uint64) else float32


def to_complex(dtype: DType) -> DType:
    return complex128 if to_inexact(dtype) in (float64, complex128) else complex64


def to_real(dtype: DType) -> DType:
    """The type of a complex type's parts; any other type is its own."""
    return float32 if dtype == complex64 else float64 if dtype == complex128 else dtype


def tangent_dtype(dtype: DType) -> DType:
    if isinstance(dtype, ExtendedDType):
        return getattr(dtype, "tangent_dtype", float0)
    return dtype if is_inexact(dtype) else float0


def itemsize_bits(dtype: DTypeLike) -> int:
    """How many bits of an element carry its value."""
    dtype = dtype if isinstance(dtype, ExtendedDType) else np.dtype(dtype)
    if kind(dtype) == "f":
        return finfo(dtype).bits
    return iinfo(dtype).bits if is_integer(dtype) else 8 * dtype.itemsize


def extreme(dtype: DType, largest: bool) -> Any:
    """The largest or smallest value of a type: what `min` or `max` starts from."""
    if dtype == bool_:
        return largest
    if is_integer(dtype):
        return iinfo(dtype).max if largest else iinfo(dtype).min
    if supports_inf(dtype):
        return np.inf if largest else -np.inf
    return float(finfo(dtype).max if largest else finfo(dtype).min)


def supports_inf(dtype: DTypeLike) -> bool:
    dtype = np.dtype(dtype)
    return is_inexact(dtype) and "fn" not in dtype.name


_ABSTRACT_KINDS: dict[Any, str] = {
    np.generic: "biufc0x",
    np.number: "iufc",
    np.integer: "iu",
    np.signedinteger: "i",
    np.unsignedinteger: "u",
    np.inexact: "fc",
    np.floating: "f",
    np.complexfloating: "c",
}


def issubdtype(a: DTypeLike, b: DTypeLike) -> bool:
    """NumPy's `issubdtype`, aware of bfloat16, the 8-bit floats, 4-bit integers and keys."""
    if isinstance(b, ExtendedDType):
        return isinstance(a, ExtendedDType) and a == b
    if isinstance(a, ExtendedDType):
        return isinstance(b, type) and issubclass(a.type, b)
    if isinstance(a, type) and issubclass(a, extended):
        return isinstance(b, type) and issubclass(a, b)
    if isinstance(b, type) and issubclass(b, extended):
        return False
    if isinstance(b, type) and b in _ABSTRACT_KINDS and not (isinstance(a, type) and a in _ABSTRACT_KINDS):
        if (known := kind(np.dtype(a))) != "x":
            return known in _ABSTRACT_KINDS[b]
    return bool(np.issubdtype(a, b))


# Promotion finds the least upper bound in this lattice. The strings stand for Python's weakly typed scalars.
# The types from `ml_dtypes` are added by `_above`.
_WEAK_NODES = {"i": "int", "u": "int", "f": "float", "c": "complex"}
_WEAK_DTYPES = {"int": int64, "float": float64, "complex": complex128}
_STANDARD: dict[Any, tuple[Any, ...]] = {
    bool_: ("int",),
    "int": (uint8, int8),
    uint8: (uint16, int16),
    uint16: (uint32, int32),
    uint32: (uint64, int64),
    uint64: ("float",),
    int8: (int16,),
    int16: (int32,),
    int32: (int64,),
    int64: ("float",),
    "float": ("complex", float16),
    float16: (float32,),
    float32: (float64, complex64),
    float64: (complex128,),
    "complex": (complex64,),
    complex64: (complex128,),
}
_STRICT: dict[Any, tuple[Any, ...]] = {
    "int": ("float", *(dtype for dtype, letter in NUMPY_KINDS.items() if letter in "iu")),
    "float": ("complex", *(dtype for dtype, letter in NUMPY_KINDS.items() if letter == "f")),
    "complex": (complex64, complex128),
}


def _above(node: Any, strict: bool, narrow: frozenset[DType]) -> tuple[Any, ...]:
    """The nodes just above one, in the lattice that also holds the `narrow` types."""
    above = (_STRICT if strict else _STANDARD).get(node, ())
    if isinstance(node, str):
        return *above, *(dtype for dtype in narrow if _WEAK_NODES[kind(dtype)] == node)
    return (float32,) if is_bfloat16(node) and not strict else above


@functools.cache
def _upper_bounds(node: Any, strict: bool, narrow: frozenset[DType]) -> frozenset[Any]:
    return frozenset({node}).union(*(_upper_bounds(other, strict, narrow) for other in _above(node, strict, narrow)))


def _least_upper_bound(nodes: set[Any], strict: bool) -> Any:
    narrow = frozenset(node for node in nodes if narrow_types.name_of(node) and kind(node) != "x")
    common = frozenset.intersection(*(_upper_bounds(node, strict, narrow) for node in nodes))
    for candidate in common:
        if common <= _upper_bounds(candidate, strict, narrow):
            return candidate
    names = tuple(sorted(map(str, nodes)))
    reason = " when jax_numpy_dtype_promotion=strict" if strict else ""
    raise TypePromotionError(
        f"Input dtypes {names} have no available implicit dtype promotion path{reason}. "
        "Convert one of them with `.astype`."
    )


@functools.lru_cache(maxsize=4096)
def _join(types: tuple[tuple[DType, bool], ...], strict: bool, x64: bool) -> tuple[DType, bool]:
    if len({dtype for dtype, _ in types}) == 1:
        dtype, weak = types[0][0], all(weak for _, weak in types)
    elif any(kind(dtype) in "x0" for dtype, _ in types):
        raise TypePromotionError(f"The dtypes {tuple(str(dtype) for dtype, _ in types)} have no common type.")
    elif all(weak for _, weak in types) and not strict:
        dtype, weak = _least_upper_bound({dtype for dtype, _ in types}, strict), True
    else:
        nodes = {_WEAK_NODES.get(kind(dtype), dtype) if weak else dtype for dtype, weak in types}
        dtype, weak = _least_upper_bound(nodes, strict), False
    if isinstance(dtype, str):
        dtype, weak = _WEAK_DTYPES[dtype], True
    return (dtype if x64 else _NARROWED.get(dtype, dtype)), weak and dtype != bool_


def join(*types: tuple[DType, bool]) -> tuple[DType, bool]:
    """The canonical (dtype, weak) that the given (dtype, weak) pairs promote to."""
    return _join(types, settings.jax_numpy_dtype_promotion == "strict", settings.jax_enable_x64)


def promote_types(a: DTypeLike, b: DTypeLike) -> DType:
    """The type that a binary operation on the two types gives. Python's `int` and `float` count as weak."""
    nodes = {x.__name__ if any(x is weak for weak in (int, float, complex)) else np.dtype(x) for x in (a, b)}
    node = _least_upper_bound(nodes, settings.jax_numpy_dtype_promotion == "strict")
    if int64 not in nodes and node is int64:  # uint32 with a signed type
        return default_int()
    return _WEAK_DTYPES[node] if isinstance(node, str) else node


def dtype_and_weak(x: Any) -> tuple[DType, bool]:
    """The canonical dtype of a value or a dtype, and whether it is weak."""
    if type(x) in PYTHON_SCALARS:
        return canonicalize_dtype(PYTHON_SCALARS[type(x)]), type(x) is not bool
    if isinstance(x, type):
        return checked(x), x in (int, float, complex)
    if (dtype := getattr(x, "dtype", None)) is not None:
        return checked(dtype), getattr(x, "weak_type", False)
    if x is None:
        raise ValueError(f"Invalid argument to dtype: {x}.")
    for scalar in (int, float, complex):
        if isinstance(x, scalar):  # an IntEnum, for one
            return canonicalize_dtype(scalar), True
    try:
        return checked(x), False
    except TypeError:
        raise TypeError(with_user_line(f"Cannot determine the dtype of {x!r}.")) from None


def result_type(*args: Any, return_weak_type_flag: bool = False) -> Any:
    """The dtype that the given values and dtypes promote to."""
    if not args:
        raise ValueError("at least one array or dtype is required")
    dtype, weak = join(*(dtype_and_weak(float if x is None else x) for x in args))
    if weak:
        dtype = canonicalize_dtype(_WEAK_DTYPES[_WEAK_NODES[kind(dtype)]])
    return (dtype, weak) if return_weak_type_flag else dtype


def accumulator(dtype: DType) -> DType:
    """The type to add up in: a narrow float would soon stop growing."""
    return float32 if dtype.itemsize < 4 and kind(dtype) == "f" else dtype


def scalar_type_of(x: Any) -> type:
    """The Python scalar type that matches a value's dtype."""
    dtype = dtype_and_weak(x)[0]
    if kind(dtype) not in "biufc":
        raise TypeError(f"No Python scalar type matches dtype {dtype}.")
    return {"b": bool, "i": int, "u": int, "f": float, "c": complex}[kind(dtype)]
