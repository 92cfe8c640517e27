"""Abstract values: what tracing knows about an array."""

import math
import operator
import threading
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.source import with_user_line
from cotan._core.typing import DType, DTypeLike, Shape

_NO_AXES: frozenset[Hashable] = frozenset()
_interned: dict[tuple[Any, ...], "weakref.ref[ShapedArray]"] = {}
_intern_lock = threading.RLock()


class DynamicSize:
    """The base of sizes that are not known while tracing."""

    __slots__ = ()


class SymbolicSize(DynamicSize):
    """What shape rules need to know of `SymbolicDim`, which is imported only when one is made."""

    __slots__ = ()

    def extreme(self, operation: str, other: Any) -> Any:
        """The "max" or the "min" of this size and another."""
        raise NotImplementedError


class AbstractValue:
    """The type of a value in a traced program."""

    __slots__ = ()

    def to_tangent_aval(self) -> "AbstractValue":
        raise TypeError(f"A value of type {self} has no tangent.")

    def str_short(self, short_dtypes: bool = False) -> str:
        return str(self)


class ShapedArray(AbstractValue):
    """An array's shape, dtype and weakness, with its sharding and the mesh axes that it varies over.

    Instances are interned, so `is` compares them and hashing is free.
    """

    __slots__ = ("shape", "dtype", "weak_type", "vma", "ndim", "size", "kind", "storage", "_sharding", "__weakref__")
    shape: Shape
    dtype: DType
    weak_type: bool
    vma: frozenset[Hashable]
    ndim: int
    size: int
    kind: str  # see `dtypes.kind`
    storage: np.dtype  # the NumPy dtype that holds the elements
    _sharding: Any

    def __new__(
        cls,
        shape: Iterable[int],
        dtype: DTypeLike,
        weak_type: bool = False,
        *,
        sharding: Any = None,
        vma: frozenset[Hashable] = _NO_AXES,
    ) -> "ShapedArray":
        if sharding is not None and getattr(getattr(sharding, "mesh", None), "empty", True):
            sharding = None
        if type(shape) is tuple:
            try:
                if (found := _interned[shape, dtype, weak_type, sharding, vma]()) is not None:
                    return found
            except (KeyError, TypeError):
                pass
        if not isinstance(dtype, (np.dtype, dtypes.ExtendedDType)):
            dtype = np.dtype(dtype)
        return _intern((canonicalize_shape(shape), dtype, bool(weak_type), sharding, vma))

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, ((self.shape, self.dtype, self.weak_type, self._sharding, self.vma),)

    @property
    def sharding(self) -> Any:
        if self._sharding is not None:
            return self._sharding
        from cotan._core.sharding import unsharded

        return unsharded(self.ndim)

    @property
    def manual_axis_type(self) -> Any:
        from cotan._core.mesh import ManualAxisType

        return ManualAxisType(varying=self.vma)

    mat = manual_axis_type

    @property
    def nbytes(self) -> int:
        return self.size * self.storage.itemsize

    def update(
        self, shape: Iterable[int] | None = None, dtype: DTypeLike = None, weak_type: bool | None = None, **rest: Any
    ) -> "ShapedArray":
        """This type with the given fields replaced. A new shape drops the sharding, unless one is given."""
        return ShapedArray(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            self.weak_type if weak_type is None else weak_type,
            sharding=rest.get("sharding", self._sharding if shape is None else None),
            vma=rest.get("vma", self.vma),
        )

    def strip_weak_type(self) -> "ShapedArray":
        return self.update(weak_type=False) if self.weak_type else self

    def to_tangent_aval(self) -> "ShapedArray":
        if self.kind in "fc":
            return self
        return self.update(dtype=dtypes.tangent_dtype(self.dtype), weak_type=False)

    def str_short(self, short_dtypes: bool = False) -> str:
        name = "float0" if self.kind == "0" else self.dtype.name
        if short_dtypes and self.kind in "iufc":
            name = name.replace("float", "f").replace("uint", "u").replace("int", "i").replace("complex", "c")
        if self._sharding is not None or self.vma:
            from cotan._core.sharding import placed_shape

            return name + placed_shape(self)
        return f"{name}[{','.join(map(str, self.shape))}]"

    def __str__(self) -> str:
        return ("~" if self.weak_type else "") + self.str_short()

    def __repr__(self) -> str:
        return f"ShapedArray({self.str_short()}{', weak_type=True' if self.weak_type else ''})"


def _intern(key: tuple[Any, ...]) -> ShapedArray:
    with _intern_lock:
        known = _interned.get(key)
        if known is not None and (aval := known()) is not None:
            return aval
        aval = object.__new__(ShapedArray)
        aval.shape, aval.dtype, aval.weak_type, aval._sharding, aval.vma = key
        aval.ndim, aval.size = len(aval.shape), math.prod(aval.shape)
        aval.kind = dtypes.kind(aval.dtype)
        aval.storage = aval.dtype.storage if hasattr(aval.dtype, "storage") else aval.dtype

        def forget(reference: Any, table: dict[Any, Any] = _interned, lock: Any = _intern_lock) -> None:
            with lock:
                if table.get(key) is reference:
                    del table[key]

        _interned[key] = weakref.ref(aval, forget)
        return aval


def canonicalize_shape(shape: Any) -> Shape:
    """A shape as a tuple of non-negative Python integers."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        from cotan._core.sizes import canonical_size, dynamic_size

        if isinstance(shape, (tuple, list)) and any(dynamic_size(size) is not None for size in shape):
            return tuple(canonicalize_shape((n,))[0] if dynamic_size(n) is None else canonical_size(n) for n in shape)
        raise TypeError(
            with_user_line(
                f"Shapes must be 1D sequences of concrete values of integer type, got {shape}.\n"
                "If a size is traced, compute it from `.shape` with NumPy, or make its argument static."
            )
        ) from None
    if sizes and min(sizes) < 0:
        raise TypeError(with_user_line(f"Shapes must have non-negative sizes, got {sizes}."))
    return sizes


def canonicalize_axis(axis: Any, ndim: int) -> int:
    """An axis in `range(ndim)`, counting a negative one from the end."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(with_user_line(f"axis {axis} is out of bounds for array of dimension {ndim}"))
    return axis % ndim


def same_type(a: Any, b: Any) -> bool:
    """Whether two types agree, weakness apart."""
    return a is b or (type(a) is type(b) and a.shape == b.shape and a.dtype == b.dtype)


def mapped_aval(size: int, axis: int | None, aval: Any) -> Any:
    """The type of one slice along `axis`."""
    if axis is None:
        return aval
    shape = aval.shape[:axis] + aval.shape[axis + 1 :]
    if (sharding := getattr(aval, "_sharding", None)) is None:
        return aval.update(shape=shape)
    spec = sharding.spec[:axis] + sharding.spec[axis + 1 :]
    return aval.update(shape=shape, sharding=sharding.update(spec=spec) if any(spec) else None)


def unmapped_aval(size: int, axis: int | None, aval: Any, explicit_mesh_axis: Any = None) -> Any:
    """The type of `size` values stacked along `axis`."""
    return aval if axis is None else aval.update(shape=(*aval.shape[:axis], size, *aval.shape[axis:]))


class ShapeDtypeStruct:
    """A shape and a dtype that stand for an array, in `eval_shape`, ahead-of-time compilation and callbacks."""

    __slots__ = ("shape", "dtype", "sharding", "weak_type", "vma")

    def __init__(
        self, shape: Iterable[int], dtype: DTypeLike, *, sharding: Any = None, weak_type: bool = False, vma: Any = None
    ) -> None:
        if dtype is None:
            raise ValueError("ShapeDtypeStruct: dtype must be specified.")
        self.shape = tuple(shape)
        self.dtype = dtype if isinstance(dtype, dtypes.ExtendedDType) else np.dtype(dtype)
        if sharding is not None:
            from cotan._core.sharding import PartitionSpec, as_named

            sharding = as_named(sharding, "ShapeDtypeStruct") if type(sharding) is PartitionSpec else sharding
        self.sharding, self.weak_type, self.vma = sharding, weak_type, vma

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def update(self, **changes: Any) -> "ShapeDtypeStruct":
        """A copy with the given fields replaced."""
        return ShapeDtypeStruct(**{name: getattr(self, name) for name in self.__slots__} | changes)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def _key(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.sharding, self.weak_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        sharding = "" if self.sharding is None else f", sharding={self.sharding}"
        weak = ", weak_type=True" if self.weak_type else ""
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype.name}{sharding}{weak})"
