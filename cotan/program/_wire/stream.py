"""The numbers, strings and lists of the wire format, and its limits."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from cotan.program._errors import WireError, WireKind

T = TypeVar("T")

MAGIC, VERSION = b"CTNP", 1
MAX_OPERANDS = 1 << 16
MAX_SCAN_DEPTH = 8
MAX_GRAPH_DEPTH = 48
MAX_VALUE_DEPTH = 100
MAX_OPERATIONS = 1 << 22  # with every use of a shared graph counted, since that is what the compiler sees

_U32, _I64, _F64 = struct.Struct("<I"), struct.Struct("<q"), struct.Struct("<d")


def invalid(problem: str) -> NoReturn:
    raise WireError(WireKind.InvalidArtifact, f"These bytes are not a valid program: {problem}.")


def not_storable(what: str) -> NoReturn:
    raise WireError(WireKind.NotStorable, f"{what} cannot be stored.")


class Size:
    """How many operations a graph stands for, and how deeply its graphs and its scans nest."""

    def __init__(self, operations: int) -> None:
        self.operations, self.depth, self.scans = operations, 1, 0

    def include(self, body: "Size", in_scan: bool) -> None:
        self.operations += body.operations
        self.depth, self.scans = max(self.depth, body.depth + 1), max(self.scans, body.scans + in_scan)

    def check(self) -> None:
        check_nesting(self.depth, self.scans)
        if self.operations > MAX_OPERATIONS:
            message = f"With its calls written out, a stored program has {MAX_OPERATIONS} operations at most. Use scan."
            raise WireError(WireKind.TooLarge, message)


def check_nesting(depth: int, scans: int) -> None:
    if scans > MAX_SCAN_DEPTH:
        message = f"A stored program can nest scans {MAX_SCAN_DEPTH} deep at most. Merge or unroll some of them."
        raise WireError(WireKind.ScanTooDeep, message)
    if depth > MAX_GRAPH_DEPTH:
        message = f"A stored program can nest calls, loops and branches {MAX_GRAPH_DEPTH} deep at most."
        raise WireError(WireKind.TooLarge, message)


def check_operands(count: int) -> None:
    if count > MAX_OPERANDS:
        message = f"A stored operation can have {MAX_OPERANDS} operands at most, but one has {count}."
        raise WireError(WireKind.TooManyOperands, message)


class Sink:
    """Collects the pieces of a file."""

    def __init__(self) -> None:
        self.chunks: list[Any] = []

    def u32(self, number: int) -> None:
        self.chunks.append(_U32.pack(number))

    def i64(self, number: int) -> None:
        if not -(1 << 63) <= number < 1 << 63:
            not_storable(f"The integer {number}, which has more than 64 bits,")
        self.chunks.append(_I64.pack(number))

    def f64(self, number: float) -> None:
        self.chunks.append(_F64.pack(number))

    def blob(self, data: bytes) -> None:
        self.u32(len(data))
        self.chunks.append(data)

    def string(self, text: str) -> None:
        self.blob(text.encode("utf-8", "surrogatepass"))

    def list(self, items: Sequence[T], write: Callable[[T], None]) -> None:
        self.u32(len(items))
        for item in items:
            write(item)


class Source:
    """Reads the pieces of a file. Nothing is allocated until the bytes that justify it are known to be there."""

    def __init__(self, data: memoryview) -> None:
        self.data, self.position = data, 0

    @property
    def remaining(self) -> int:
        return len(self.data) - self.position

    def take(self, count: int) -> memoryview:
        if count > self.remaining:
            invalid(f"it is cut short, with {self.remaining} bytes left at offset {self.position} but {count} needed")
        self.position += count
        return self.data[self.position - count : self.position]

    def u32(self) -> int:
        return _U32.unpack(self.take(4))[0]

    def i64(self) -> int:
        return _I64.unpack(self.take(8))[0]

    def f64(self) -> float:
        return _F64.unpack(self.take(8))[0]

    def blob(self) -> bytes:
        return bytes(self.take(self.u32()))

    def string(self) -> str:
        try:
            return self.blob().decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            invalid(f"the string before offset {self.position} is not UTF-8")

    def fitting(self, count: int) -> int:
        """A count of items, each of which takes four bytes or more."""
        if 4 * count > self.remaining:
            invalid(f"it is cut short, with {self.remaining} bytes left at offset {self.position} for {count} items")
        return count

    def list(self, read: Callable[[], T]) -> tuple[T, ...]:
        return tuple([read() for _ in range(self.fitting(self.u32()))])

    def choice(self, options: Sequence[T], what: str, code: int | None = None) -> T:
        """The option that a code, by default the next, stands for."""
        code = self.u32() if code is None else code
        if code >= len(options):
            self.unknown(what, code)
        return options[code]

    def unknown(self, what: str, tag: Any) -> NoReturn:
        message = (
            f"Unknown {what} {tag!r:.80} before offset {self.position}. The data is damaged, or from a newer Cotan."
        )
        raise WireError(WireKind.UnknownTag, message)
