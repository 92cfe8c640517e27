"""The msgpack stream: for each leaf, the array `[path, bin]`, where the bin holds the leaf as Flax encodes it.

An array is nested three lengths deep, and the `msgpack` package would copy its bytes at each level. So the lengths are
written and read here, and the bytes go straight between the file and the array.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from cotan.toolkit.checkpoints._files import (
    CheckpointError,
    LeafPath,
    Stored,
    number_dtype,
    shown,
    stored,
    write_elements,
)

CHUNK_BYTES = 1 << 30
_CHUNKED = "__msgpack_chunked_array__"
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # extension types
_MAX_DEPTH = 100
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# The tags that a number follows: what the number means, and its `struct` code. Shorter ones come first.
_TAGS = {
    tag: (kind, code)
    for kind, first, codes in [
        ("bin", 0xC4, "BHI"),
        ("ext", 0xC7, "BHI"),
        ("float", 0xCA, "fd"),
        ("int", 0xCC, "BHIQbhiq"),
        ("str", 0xD9, "BHI"),
        ("array", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for tag, code in enumerate(codes, first)
}
# The tags that hold their number themselves.
_SHORT_TAGS = {
    **{number % 256: ("int", number) for number in range(-32, 128)},
    **{0x80 + count: ("map", count) for count in range(16)},
    **{0x90 + count: ("array", count) for count in range(16)},
    **{0xA0 + count: ("str", count) for count in range(32)},
    **{0xD4 + power: ("ext", 1 << power) for power in range(5)},
}
_SHORT_HEADS = {meaning: bytes([tag]) for tag, meaning in _SHORT_TAGS.items()}


def _head(kind: str, number: int) -> bytes:
    """The shortest encoding of an integer, or of a length."""
    if (kind, number) in _SHORT_HEADS:
        return _SHORT_HEADS[kind, number]
    for tag, (meaning, code) in _TAGS.items():
        bits = 8 * struct.calcsize(f">{code}")
        if meaning == kind and (0 <= number < 1 << bits if code.isupper() else -(1 << bits - 1) <= number < 0):
            return struct.pack(f">B{code}", tag, number)
    raise OverflowError


def _packed(x: Any) -> bytes:
    if x is None or isinstance(x, bool):
        return bytes(tag for tag, constant in _CONSTANTS.items() if constant is x)
    if isinstance(x, int):
        return _head("int", x)
    if isinstance(x, float):
        return struct.pack(">Bd", 0xCB, x)
    if isinstance(x, str):
        return _head("str", len(x.encode())) + x.encode()
    if isinstance(x, complex):
        parts = _packed((x.real, x.imag))
        return _head("ext", len(parts)) + bytes([_COMPLEX]) + parts
    if isinstance(x, dict):
        return _head("map", len(x)) + b"".join(_packed(key) + _packed(value) for key, value in x.items())
    return _head("array", len(x)) + b"".join(map(_packed, x))


def _array_head(extension: int, shape: tuple[int, ...], dtype: np.dtype, count: int) -> bytes:
    nbytes = count * dtype.itemsize
    inner = _head("array", 3) + _packed(shape) + _packed(dtype.name) + _head("bin", nbytes)
    return _head("ext", len(inner) + nbytes) + bytes([extension]) + inner


def _array_parts(x: Any, dtype: np.dtype) -> Iterator[Any]:
    """An array's encoding, as bytes and vectors of elements."""
    flat = x.reshape(-1)
    if x.size * dtype.itemsize <= CHUNK_BYTES:
        yield from (_array_head(_SCALAR if isinstance(x, np.generic) else _ARRAY, x.shape, dtype, x.size), flat)
        return
    step = CHUNK_BYTES // dtype.itemsize
    chunks = [flat[start : start + step] for start in range(0, x.size, step)]
    fields = _CHUNKED, True, "shape", {str(axis): size for axis, size in enumerate(x.shape)}, "chunks"
    yield _head("map", 3) + b"".join(map(_packed, fields)) + _head("map", len(chunks))
    for number, chunk in enumerate(chunks):
        yield from (_packed(str(number)) + _array_head(_ARRAY, chunk.shape, dtype, chunk.size), chunk)


def write_leaf(file: BinaryIO, path: LeafPath, x: Any, dtype: Any = None) -> None:
    """Append a Python value, or an array to be stored as `dtype`."""
    try:
        parts = [_packed(x)] if dtype is None else list(_array_parts(x, dtype))
        length = sum(len(part) * (1 if isinstance(part, bytes) else dtype.itemsize) for part in parts)
        file.write(_head("array", 2) + _packed(path) + _head("bin", length))
    except OverflowError:
        raise ValueError(
            f"Leaf {shown(path)} is too large for msgpack, which holds 4 GiB or 64 bits. Use format='safetensors'."
        ) from None
    for part in parts:
        if isinstance(part, bytes):
            file.write(part)
        else:
            write_elements(file, part, dtype)


class _Reader:
    """Parses a file, stepping over the elements of arrays. `place` says how far it has come."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size, self.place = file, size, "before the first leaf"

    def end_of(self, length: int) -> int:
        if (end := self.file.tell() + length) > self.size:
            raise EOFError
        return end

    def take(self, length: int) -> bytes:
        self.end_of(length)
        return self.file.read(length)

    def head(self) -> tuple[str, Any]:
        tag = self.take(1)[0]
        if tag in _CONSTANTS:
            return "constant", _CONSTANTS[tag]
        if tag in _SHORT_TAGS:
            return _SHORT_TAGS[tag]
        kind, code = _TAGS[tag]
        return kind, struct.unpack(f">{code}", self.take(struct.calcsize(f">{code}")))[0]

    def expect(self, kind: str, number: int | None = None) -> int:
        found, length = self.head()
        if found != kind or number not in (None, length):
            raise ValueError(f"expected a msgpack {kind}, found a {found}")
        return length

    def check_end(self, end: int) -> None:
        if self.file.tell() != end:
            raise ValueError("its length is wrong")

    def extension(self, length: int, depth: int) -> Any:
        extension, end = self.take(1)[0], self.end_of(length)
        if extension == _COMPLEX:
            result: Any = complex(*self.value(depth))
        elif extension in (_ARRAY, _SCALAR):
            self.expect("array", 3)
            shape, dtype, nbytes = self.value(depth), number_dtype(self.value(depth)), self.expect("bin")
            result = stored(dtype, shape, ((self.file.tell(), nbytes),))._replace(is_scalar=extension == _SCALAR)
            self.file.seek(self.end_of(nbytes))
        else:
            raise ValueError(f"extension type {extension} is unknown")
        self.check_end(end)
        return result

    def value(self, depth: int = 0, path: LeafPath | None = None) -> Any:
        """The next value. Given a `path`, it follows the keys of maps, so that an error can name a leaf."""
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested over {_MAX_DEPTH} deep")
        kind, number = self.head()
        if kind in ("str", "bin"):
            return self.take(number).decode() if kind == "str" else self.take(number)
        if kind == "ext":
            return self.extension(number, depth + 1)
        if kind == "array":
            return [self.value(depth + 1) for _ in range(number)]
        if kind != "map":
            return number
        entries = {}
        for _ in range(number):
            key = str(self.value(depth + 1))
            inner = None if path is None or _CHUNKED in entries else (*path, key)
            if inner is not None:
                self.place = f"in or after leaf {shown(inner)}"
            entries[key] = self.value(depth + 1, inner)
        return _joined(entries) if _CHUNKED in entries else entries

    def records(self) -> Iterator[tuple[LeafPath, Any]]:
        while self.file.tell() < self.size:
            self.expect("array", 2)
            path = tuple(str(self.value()) for _ in range(self.expect("array")))
            self.place = f"in leaf {shown(path)}"
            end = self.end_of(self.expect("bin"))
            leaf = self.value()
            self.check_end(end)
            yield path, leaf
            self.place = f"after leaf {shown(path)}"


def _joined(entries: dict[str, Any]) -> Stored:
    shape, chunks = ([part[str(n)] for n in range(len(part))] for part in (entries["shape"], entries["chunks"]))
    (dtype,) = {chunk.dtype for chunk in chunks}
    return stored(dtype, shape, tuple(span for chunk in chunks for span in chunk.spans))


def _leaves(path: LeafPath, value: Any) -> Iterator[tuple[LeafPath, Any]]:
    if not isinstance(value, (dict, list)):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves((*path, str(key)), inner)


def index(file: BinaryIO, size: int) -> dict[LeafPath, Any]:
    """Every leaf of a stream, or of the one nested map that Flax writes, with arrays as `Stored`."""
    reader = _Reader(file, size)
    try:
        first = reader.head()
        file.seek(0)
        if first == ("array", 2):
            return dict(leaf for record in reader.records() for leaf in _leaves(*record))
        if first[0] == "map":
            leaves = dict(_leaves((), reader.value(path=())))
            reader.check_end(size)
            return leaves
    except EOFError:
        raise CheckpointError(f"it is truncated {reader.place}.") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if reader.place.startswith(("in", "after")):
            raise CheckpointError(f"it is damaged {reader.place}: {error}") from None
    raise CheckpointError("it is neither safetensors nor msgpack. Pickles are never read, since they can run code.")
