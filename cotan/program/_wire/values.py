"""Types, arrays and tagged plain data on the wire."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import ArrayImpl
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr
from cotan._core.sharding import NamedSharding
from cotan._core.sizes import is_symbolic
from cotan._core.typing import DType, Shape
from cotan.program._errors import ErrorKind, ProgramError, WireError, WireKind
from cotan.program._types import MAX_RANK, Names, Spec, check_size, largest_byte
from cotan.program._wire import records
from cotan.program._wire.stream import MAX_VALUE_DEPTH, Sink, Source, invalid, not_storable

# A dtype's code is its position here.
DTYPES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 float0
    int2 int4 uint2 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu key:threefry2x32 key:rbg key:unsafe_rbg
""".split()
_WEAK, _PLACED = 1 << 16, 1 << 17
_SYMBOLIC = -1 << 63  # in place of an extent


class Tag(enum.IntEnum):
    NONE = 0
    FALSE = 1
    TRUE = 2
    INTEGER = 3
    FLOAT = 4
    COMPLEX = 5
    STRING = 6
    BYTES = 7
    TUPLE = 8
    LIST = 9
    DICT = 10
    DTYPE = 11
    TYPE = 12
    ARRAY = 13
    SIZE = 14
    RECORD = 15
    GRAPH = 16
    OPEN_GRAPH = 17
    UNSIGNED = 18


_TAGS = tuple(Tag)


@functools.cache
def _dtype_named(name: str) -> DType:
    if name.startswith("key:"):
        return records.generator(name[4:]).dtype
    return dtypes.float0 if name == "float0" else np.dtype(name)


@functools.lru_cache(maxsize=64)
def _dtype_code(dtype: DType) -> int:
    generator = getattr(dtype, "generator", None)
    name = "float0" if dtype == dtypes.float0 else f"key:{generator.name}" if generator else dtype.name
    if name not in DTYPES or _dtype_named(name) != dtype:
        not_storable(f"The dtype {dtype}, which is not one of Cotan's own,")
    return DTYPES.index(name)


def _check_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise WireError(WireKind.TooLarge, f"Stored data can nest {MAX_VALUE_DEPTH} deep at most.")


class ValueSink(Sink):
    def __init__(self, constraints: set[tuple[str, ...]]) -> None:
        super().__init__()
        self.constraints = constraints  # those of each symbolic size in the file so far

    def graph(self, jaxpr: ClosedJaxpr | Jaxpr) -> None:
        raise NotImplementedError

    def dtype(self, dtype: DType) -> None:
        self.u32(_dtype_code(dtype))

    def extent(self, size: Any) -> None:
        self.i64(size if type(size) is int else _SYMBOLIC)
        if type(size) is not int:
            self.symbolic(size)

    def symbolic(self, size: Any) -> None:
        if not is_symbolic(size):
            not_storable(f"The size {size}, which is known only when the program runs,")
        self.string(str(size))
        texts = tuple(constraint.text for constraint in size.scope.constraints)
        if self.constraints - {texts}:
            not_storable(f"The size {size}, whose constraints are not those of the program's other sizes,")
        self.constraints.add(texts)
        self.list(texts, self.string)

    def dims(self, names: Names, shape: Shape) -> None:
        self.u32(len(names))
        for name, size in zip(names, shape):
            self.string(name)
            self.extent(size)

    def spec(self, spec: Spec) -> None:
        aval = spec.aval
        placed = aval._sharding is not None or bool(aval.vma)
        self.u32(_dtype_code(aval.dtype) | _WEAK * aval.weak_type | _PLACED * placed)
        self.dims(spec.names, spec.shape)
        if placed:
            self.value(aval._sharding)
            self.value(tuple(sorted(aval.vma, key=str)))

    def array(self, spec: Spec, array: ArrayImpl) -> None:
        self.spec(spec)
        if spec.aval.nbytes:
            raw, largest = np.ascontiguousarray(array._numpy()).reshape(-1).view(np.uint8), largest_byte(spec.aval)
            self.chunks.append((raw if largest == 255 else np.minimum(raw, 1) if largest == 1 else raw & largest).data)

    def value(self, x: Any, depth: int = 0) -> None:
        _check_depth(depth)

        def item(part: Any) -> None:
            self.value(part, depth + 1)

        if (record := records.as_record(x)) is not None:
            self.u32(Tag.RECORD)
            self.string(record[0])
            self.list(record[1], item)
        elif isinstance(x, (tuple, list, dict)):
            self.u32(Tag.DICT if isinstance(x, dict) else Tag.LIST if isinstance(x, list) else Tag.TUPLE)
            self.list([part for pair in x.items() for part in pair] if isinstance(x, dict) else x, item)
        else:
            self._leaf(x.item() if isinstance(x, np.generic) else x)

    def _leaf(self, x: Any) -> None:
        if x is None or isinstance(x, bool):
            self.u32(Tag.NONE if x is None else Tag.TRUE if x else Tag.FALSE)
        elif isinstance(x, int):
            unsigned = 1 << 63 <= x < 1 << 64
            self.u32(Tag.UNSIGNED if unsigned else Tag.INTEGER)
            self.i64(x - (unsigned << 64))
        elif isinstance(x, complex):
            self.u32(Tag.COMPLEX)
            self.f64(x.real)
            self.f64(x.imag)
        else:
            writers: Sequence[tuple[Any, Tag, Any]] = (
                (float, Tag.FLOAT, self.f64),
                (str, Tag.STRING, self.string),
                (bytes, Tag.BYTES, self.blob),
                ((np.dtype, dtypes.ExtendedDType), Tag.DTYPE, self.dtype),
                (ShapedArray, Tag.TYPE, lambda aval: self.spec(Spec.of(aval))),
                (ArrayImpl, Tag.ARRAY, lambda array: self.array(Spec.of(array.aval), array)),
                (ClosedJaxpr, Tag.GRAPH, self.graph),
                (Jaxpr, Tag.OPEN_GRAPH, self.graph),
                (object if is_symbolic(x) else (), Tag.SIZE, self.symbolic),
            )
            for kind, tag, write in writers:
                if isinstance(x, kind):
                    self.u32(tag)
                    return write(x)
            not_storable(f"The {type(x).__name__} {x!r:.100}, which is not plain data,")


class ValueSource(Source):
    def __init__(self, data: memoryview) -> None:
        super().__init__(data)
        self._scopes: dict[tuple[str, ...], Any] = {}

    def graph(self) -> ClosedJaxpr:
        raise NotImplementedError

    def dtype(self, code: int | None = None) -> DType:
        return _dtype_named(self.choice(DTYPES, "dtype", code))

    def extent(self) -> Any:
        size = self.i64()
        if _SYMBOLIC < size < 0:
            raise ProgramError(ErrorKind.InvalidDimension, f"An extent cannot be negative, got {size}.")
        return self.symbolic() if size == _SYMBOLIC else size

    def symbolic(self) -> Any:
        from cotan._core import symbolic

        text, constraints = self.string(), self.list(self.string)
        if constraints not in self._scopes:
            if self._scopes:  # a call checks one set of constraints, so no type may rely on another
                invalid("its symbolic sizes have different constraints")
            self._scopes[constraints] = symbolic.SymbolicScope(constraints) if constraints else None
        return symbolic.parse_dim(text, self._scopes[constraints])

    def dims(self) -> tuple[Names, Shape]:
        pairs = self.list(lambda: (self.string(), self.extent()))
        shape = tuple(size for _, size in pairs)
        check_size(shape[: MAX_RANK + 1])
        return tuple(name for name, _ in pairs), shape

    def spec(self, depth: int = 0) -> Spec:
        code = self.u32()
        dtype, (names, shape) = self.dtype(code & ~(_WEAK | _PLACED)), self.dims()
        sharding, vma = (self.value(depth + 1), self.value(depth + 1)) if code & _PLACED else (None, ())
        if type(vma) is not tuple or not all(map(records.is_axis_name, vma)):
            invalid("a type varies over something other than named mesh axes")
        if sharding is not None:
            if not isinstance(sharding, NamedSharding) or len(sharding.spec) != len(shape):
                invalid(f"the sharding of a type does not fit its shape {shape}")
            sharding.shard_shape(shape)
        return Spec.of(ShapedArray(shape, dtype, bool(code & _WEAK), sharding=sharding, vma=frozenset(vma)), names)

    def array(self, depth: int = 0) -> tuple[Spec, ArrayImpl]:
        spec = self.spec(depth)
        aval = spec.aval
        if is_symbolic(*aval.shape):
            invalid(f"a constant has the symbolic type {spec}")
        raw = np.frombuffer(self.take(aval.nbytes), np.uint8)
        if (largest := largest_byte(aval)) < 255 and raw.max(initial=0) > largest:
            invalid(f"a constant of type {spec} holds bits that its dtype does not have")
        elements = np.empty(aval.shape, aval.storage)
        if aval.nbytes:
            elements.reshape(-1).view(np.uint8)[:] = raw
        return spec, ArrayImpl(aval, elements)

    def value(self, depth: int = 0) -> Any:
        _check_depth(depth)
        match tag := self.choice(_TAGS, "tag"):
            case Tag.NONE | Tag.FALSE | Tag.TRUE:
                return (None, False, True)[tag]
            case Tag.UNSIGNED:
                return self.i64() % (1 << 64)
            case Tag.COMPLEX:
                return complex(self.f64(), self.f64())
            case Tag.TYPE:
                return self.spec(depth).aval
            case Tag.ARRAY:
                return self.array(depth)[1]
            case Tag.OPEN_GRAPH:
                return self._open_graph()
            case Tag.RECORD | Tag.TUPLE | Tag.LIST | Tag.DICT:
                return self._container(tag, depth + 1)
        readers = {Tag.INTEGER: self.i64, Tag.FLOAT: self.f64, Tag.STRING: self.string, Tag.BYTES: self.blob}
        return (readers | {Tag.DTYPE: self.dtype, Tag.SIZE: self.symbolic, Tag.GRAPH: self.graph})[tag]()

    def _container(self, tag: Tag, depth: int) -> Any:
        name = self.string() if tag is Tag.RECORD else None
        if name is not None and name not in records.MAKERS:
            self.unknown("record", name)
        items = self.list(lambda: self.value(depth))
        if name is not None:
            return records.MAKERS[name](*items)
        if tag is not Tag.DICT:
            return list(items) if tag is Tag.LIST else items
        # Other keys could be chosen so that their hashes collide.
        if not all(type(key) in (str, int) for key in items[::2]):
            invalid("a dictionary has a key that is neither a string nor an integer")
        return dict(zip(items[::2], items[1::2], strict=True))

    def _open_graph(self) -> Jaxpr:
        closed = self.graph()
        if closed.consts:
            invalid("an open graph holds constant arrays")
        return closed.jaxpr
