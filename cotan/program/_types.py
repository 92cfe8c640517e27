"""Types with named axes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray, canonicalize_shape
from cotan._core.source import with_user_line
from cotan._core.typing import DType, DTypeLike, Shape
from cotan.program._errors import ErrorKind, ProgramError

MAX_RANK = 64
MAX_BYTES = 1 << 56  # beyond any address space, and far enough below 2**63 that offsets cannot wrap
_LONGEST_SIZE = 4000
WIDE = (dtypes.float64, dtypes.int64, dtypes.uint64, dtypes.complex128)
Names = tuple[str, ...]


def is_reserved(name: str) -> bool:
    """Whether an axis name is one that Cotan made up."""
    return name.startswith("#")


def check_name(name: Any) -> None:
    """Refuse what a user may not call an axis."""
    if not isinstance(name, str) or not name:
        raise ProgramError(ErrorKind.AxisNameEmpty, f"An axis needs a name that is a non-empty string, got {name!r}.")
    if is_reserved(name):
        raise ProgramError(ErrorKind.AxisNameReserved, f"Axis names that start with # are reserved, got {name!r}.")


@dataclasses.dataclass(frozen=True, slots=True)
class Dim:
    """An axis: its name, and its extent, which is a non-negative integer or a symbolic dimension."""

    name: str
    extent: Any

    def __post_init__(self) -> None:
        check_name(self.name)
        try:
            object.__setattr__(self, "extent", canonicalize_shape((self.extent,))[0])
        except TypeError:
            message = f"The extent of axis {self.name!r} must be a non-negative integer, got {self.extent!r}."
            raise ProgramError(ErrorKind.InvalidDimension, message) from None


def any_dim(name: str, extent: Any) -> Dim:
    """A `Dim` whose name may be reserved."""
    dim = object.__new__(Dim)
    object.__setattr__(dim, "name", name)
    object.__setattr__(dim, "extent", extent)
    return dim


def as_dims(dims: Any) -> list[Dim]:
    """Axes given as `Dim`s, as (name, extent) pairs, or as a mapping from names to extents."""
    dims = [dims] if isinstance(dims, Dim) else dims.items() if hasattr(dims, "items") else dims
    return [dim if isinstance(dim, Dim) else Dim(*dim) for dim in dims]


def _element_type(dtype: DTypeLike) -> DType:
    if isinstance(dtype, dtypes.ExtendedDType):
        return dtype
    try:
        # Python's own types mean what they do elsewhere; a width that is spelled out is kept.
        found = dtypes.checked(dtype) if dtype is int or dtype is float or dtype is complex else np.dtype(dtype)
    except TypeError:
        found = None
    if dtype is None or found is None or dtypes.kind(found) == "x":
        raise ProgramError(ErrorKind.DTypeMismatch, f"Arrays hold numbers, booleans or keys, but got dtype {dtype!r}.")
    return found


def check_size(shape: Shape, itemsize: int = 1) -> None:
    """Refuse a shape that no machine could hold. An extent of zero excuses none of the others."""
    if len(shape) > MAX_RANK:
        raise ProgramError(ErrorKind.RankMismatch, f"A value can have {MAX_RANK} axes at most, not {len(shape)}.")
    # Each operation could double such an expression, and with it the cost of the next.
    if any(type(n) is not int and len(str(n)) > _LONGEST_SIZE for n in shape):
        raise ProgramError(ErrorKind.SizeOverflow, f"A symbolic size can be {_LONGEST_SIZE} characters long at most.")
    if math.prod(n for n in shape if type(n) is int and n) * max(itemsize, 1) >= MAX_BYTES:
        raise ProgramError(ErrorKind.SizeOverflow, f"A value of shape {shape} would take 2**56 bytes or more.")


def largest_byte(aval: ShapedArray) -> int:
    """Booleans and the narrowest numbers leave the top of their byte clear, and bounds checks rely on that."""
    if aval.kind == "b":
        return 1
    return (1 << dtypes.itemsize_bits(aval.dtype)) - 1 if dtypes.is_small(aval.dtype) else 255


class Spec:
    """A dtype and ordered, named axes. Two are equal if their dtypes, names, extents and order are."""

    __slots__ = ("_aval", "_names")
    _aval: ShapedArray
    _names: Names

    def __init__(self, dtype: DTypeLike, dims: Iterable[Dim] = (), *, weak_type: bool = False) -> None:
        dims = as_dims(dims)
        aval = ShapedArray(tuple(dim.extent for dim in dims), _element_type(dtype), weak_type)
        self._fill(aval, tuple(dim.name for dim in dims))

    @classmethod
    def of(cls, aval: ShapedArray, names: Sequence[str] | None = None) -> "Spec":
        """The spec of an abstract value. Without `names` its axes are called `#0`, `#1` and so on."""
        made = object.__new__(cls)
        made._fill(aval, tuple(f"#{axis}" for axis in range(aval.ndim)) if names is None else tuple(names))
        return made

    def _fill(self, aval: ShapedArray, names: Names) -> None:
        if len(names) != aval.ndim:
            raise ProgramError(ErrorKind.RankMismatch, f"A value of type {aval} cannot have the axes {names}.")
        if not all(names):
            raise ProgramError(ErrorKind.AxisNameEmpty, f"Every axis needs a name, got {names}.")
        if len(set(names)) != len(names):
            raise ProgramError(ErrorKind.DuplicateAxis, f"Axis names must differ, got {names}. Rename one first.")
        check_size(aval.shape, aval.storage.itemsize)
        self._aval, self._names = aval, names

    @property
    def aval(self) -> ShapedArray:
        """The same type without names."""
        return self._aval

    @property
    def names(self) -> Names:
        return self._names

    @property
    def dtype(self) -> DType:
        return self._aval.dtype

    @property
    def shape(self) -> Shape:
        return self._aval.shape

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(map(any_dim, self._names, self._aval.shape))

    def axis(self, name: str) -> int:
        """The position of the axis of this name."""
        if name not in self._names:
            raise ProgramError(ErrorKind.AxisNotFound, f"{self} has no axis {name!r}; its axes are {self._names}.")
        return self._names.index(name)

    def extent(self, name: str) -> Any:
        """The extent of the axis of this name."""
        return self.shape[self.axis(name)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        # A symbolic extent is compared as text, since each loaded program has a scope of its own.
        return self.dtype, self._names, tuple(n if type(n) is int else str(n) for n in self.shape)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={extent}" for name, extent in zip(self._names, self.shape))
        return f"{'float0' if self._aval.kind == '0' else self.dtype.name}[{axes}]"


def spec(dtype: DTypeLike, /, **extents: Any) -> Spec:
    """A `Spec` whose axes are given as keywords, as in `spec(f32, row=2, col=3)`."""
    return Spec(dtype, as_dims(extents))


def as_spec(x: Any) -> Spec:
    """A spec itself, or one with made-up names for a number or anything that has a shape and a dtype."""
    if isinstance(x, Spec):
        return x
    aval = typeof(x) if isinstance(x, (int, float, complex)) else getattr(x, "aval", x)
    if isinstance(aval, ShapedArray):
        return Spec.of(aval)
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise TypeError(with_user_line(f"Expected a Spec, or something with a shape and a dtype, but got {x!r:.100}."))
    return Spec.of(ShapedArray(x.shape, dtypes.checked(x.dtype), getattr(x, "weak_type", False)))
