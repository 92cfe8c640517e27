"""Writing LLVM functions as text, which is many times faster than building objects for them."""

import contextlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cotan._backends.cpu import size_code
from cotan._compiler import elements
from cotan._compiler.sizes import Size

TYPES = {name: f"i{8 * size}" for name, size in elements.BYTES.items()} | {"f32": "float", "f64": "double"}
MEMORY_TYPES = dict(TYPES)
TYPES["bool"] = "i1"
_LONGEST_BLOCK = 400  # instructions
COLD = "; is cold"  # marks a module whose speed matters less than the time to compile it
VARIABLES = "; has variables"  # marks a function whose stack variables should become registers


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def literal(bits: int, dtype: str) -> str:
    if dtype == "f32" and (bits & 0x7FFFFFFF) > 0x7F800000:
        return f"0x{(bits >> 31) << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29:016X}"  # a NaN keeps its payload
    if dtype == "f32":
        bits = int.from_bytes(struct.pack("<d", elements.from_bits(bits, dtype)), "little")
    return f"0x{bits:016X}" if dtype[0] == "f" else str(bits)


def constant_vector(scalar: str, values: Iterable[int | str]) -> str:
    return "<" + ", ".join(f"{scalar} {value}" for value in values) + ">"


class Counter:
    """A loop's variable, and the values that it carries. Set `carried` to their next values in the body."""

    def __init__(self, value: str, carried: list[str]) -> None:
        self.value, self.carried = value, carried


class Function:
    """The body of one function. Calling it adds an instruction and gives the name of the result.

    If the program has symbolic sizes, `%sizes` points to the value of each of `variables`.
    """

    def __init__(self, variables: Sequence[str] = ()) -> None:
        self.variables = variables
        self._sizes: dict[Any, str] = {}
        self.lines: list[str] = []
        self.allocas: list[str] = []
        self.block = "entry"
        self.cache: dict[object, str] = {}  # of values that dominate the current position
        self.is_hot = True  # if not, LLVM spends no time on making it fast
        self._count = self._block_start = 0

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def __call__(self, instruction: str) -> str:
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def once(self, instruction: str) -> str:
        """An instruction that has no effect and reads no memory, shared with an earlier equal one."""
        name = self.cache.get(instruction)
        if name is None:
            name = self.cache[instruction] = self(instruction)
        return name

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def at_start(self, instruction: str) -> str:
        """An instruction that goes before the body, where every block can use it."""
        if instruction not in self._sizes:
            self._sizes[instruction] = "%" + self.name()
            self.allocas.append(f"{self._sizes[instruction]} = {instruction}")
        return self._sizes[instruction]

    def integer(self, x: Any) -> str:
        """A number, a name or a symbolic size as an operand."""
        if type(x) is not Size:
            return str(x)
        if x not in self._sizes:
            self._sizes[x] = size_code.value(self.at_start, x, self.variables)
        return self._sizes[x]

    def alloca(self, element: str, count: int = 1, align: int = 8) -> str:
        name = "%" + self.name()
        self.allocas.append(f"{name} = alloca [{count} x {element}], align {align}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block, self._block_start = label, len(self.lines)

    def keep_block_short(self) -> None:
        """Start a new block if this one is long, since LLVM takes more than linear time on each."""
        if len(self.lines) - self._block_start > _LONGEST_BLOCK:
            label = self.name()
            # LLVM would join the blocks again across a plain branch.
            self.do(f'callbr void asm "", ""() to label %{label} []' if self.is_hot else f"br label %{label}")
            self.start(label)

    def offset(self, pointer: str, index: str | int, element: str = "i8") -> str:
        return (
            pointer
            if index in (0, "0")
            else self.once(f"getelementptr {element}, ptr {pointer}, i64 {self.integer(index)}")
        )

    def add(self, a: str | int, b: str | int) -> str:
        a, b = self.integer(a), self.integer(b)
        return a if b == "0" else b if a == "0" else self.once(f"add i64 {a}, {b}")

    def sub(self, a: str | int, b: str | int) -> str:
        return self.once(f"sub i64 {self.integer(a)}, {self.integer(b)}")

    def mul(self, a: str | int, b: str | int) -> str:
        a, b = self.integer(a), self.integer(b)
        return "0" if "0" in (a, b) else a if b == "1" else self.once(f"mul i64 {a}, {b}")

    def least(self, a: str | int, b: str | int) -> str:
        return self.once(f"call i64 @llvm.smin.i64(i64 {self.integer(a)}, i64 {self.integer(b)})")

    def unravel(self, position: str, shape: Sequence[int]) -> list[str]:
        coordinates = []
        for size in map(self.integer, shape[:0:-1]):
            coordinates.append("0" if size == "1" else self.once(f"urem i64 {position}, {size}"))
            position = position if size == "1" else self.once(f"udiv i64 {position}, {size}")
        return [position, *reversed(coordinates)] if shape else []

    def splat(self, value: str, scalar: str, lanes: int) -> str:
        if lanes == 1:
            return value
        if value[0] != "%":
            return f"splat ({scalar} {value})"
        first = self.once(f"insertelement <{lanes} x {scalar}> poison, {scalar} {value}, i32 0")
        return self.once(
            f"shufflevector <{lanes} x {scalar}> {first}, <{lanes} x {scalar}> poison, <{lanes} x i32> zeroinitializer"
        )

    def shuffle(self, kind: str, first: str, second: str, picks: Sequence[int]) -> str:
        return self(
            f"shufflevector {kind} {first}, {kind} {second}, <{len(picks)} x i32> {constant_vector('i32', picks)}"
        )

    def first_lanes(self, count: str | int, lanes: int) -> str:
        """A mask of the first `count` lanes, where `count` is at most `lanes`.

        LLVM can turn a load whose mask it knows into one of the whole vector, so it is never shown a constant count.
        """
        if isinstance(count, int):
            count = self.at_start(f'call i64 asm "", "=r,0"(i64 {count}) memory(none)')
        limit = self.splat(self.once(f"trunc i64 {count} to i32"), "i32", lanes)
        return self.once(f"icmp slt <{lanes} x i32> {constant_vector('i32', range(lanes))}, {limit}")

    def load(self, scalar: str, lanes: int, pointer: str, mask: str | None = None) -> str:
        kind = vector_of(scalar, lanes)
        if mask is None:
            return self(f"load {kind}, ptr {pointer}, align 1")
        return self(
            f"call {kind} @llvm.masked.load(ptr align 1 {pointer}, <{lanes} x i1> {mask}, {kind} zeroinitializer)"
        )

    def store(self, value: str, scalar: str, lanes: int, pointer: str, mask: str | None = None) -> None:
        kind = vector_of(scalar, lanes)
        if mask is None:
            self.do(f"store {kind} {value}, ptr {pointer}, align 1")
        else:
            self.do(f"call void @llvm.masked.store({kind} {value}, ptr align 1 {pointer}, <{lanes} x i1> {mask})")

    def prefetch(self, pointer: str) -> None:
        self.do(f"call void @llvm.prefetch(ptr {pointer}, i32 0, i32 3, i32 1)")

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Code that what follows it may not rely on."""
        outer = self.cache
        self.cache = dict(outer)
        yield
        self.cache = outer

    @contextlib.contextmanager
    def loop(
        self, start: str | int, end: str | int, step: int = 1, carried: Sequence[tuple[str, str]] = ()
    ) -> Iterator[Counter]:
        """A loop that runs at least once. `carried` has a type and a first value for each thing that it carries."""
        before, head, after = self.block, self.name(), self.name()
        self.do(f"br label %{head}")
        self.start(head)
        phis = [(kind, first, "%" + self.name()) for kind, first in [("i64", self.integer(start)), *carried]]
        position = len(self.lines)
        self.lines += [""] * len(phis)
        counter = Counter(phis[0][2], [name for _, _, name in phis[1:]])
        with self.scope():
            yield counter
        following = self(f"add nsw i64 {counter.value}, {step}")
        self.do(f"br i1 {self(f'icmp slt i64 {following}, {self.integer(end)}')}, label %{head}, label %{after}")
        for n, ((kind, first, name), last) in enumerate(zip(phis, [following, *counter.carried], strict=True)):
            self.lines[position + n] = f"{name} = phi {kind} [{first}, %{before}], [{last}, %{self.block}]"
        self.start(after)

    @contextlib.contextmanager
    def when(self, condition: str, carried: Sequence[tuple[str, str]] = (), rare: bool = False) -> Iterator[list[str]]:
        """Code that runs if `condition` holds. The list has the carried values, to be changed inside and read after."""
        before, inside, after = self.block, self.name(), self.name()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.do(f"br i1 {condition}, label %{inside}, label %{after}{weights}")
        self.start(inside)
        values = [value for _, value in carried]
        with self.scope():
            yield values
        last = self.block
        self.do(f"br label %{after}")
        self.start(after)
        values[:] = [
            self(f"phi {kind} [{old}, %{before}], [{new}, %{last}]") for (kind, old), new in zip(carried, values)
        ]

    def body(self, end: str = "ret void") -> str:
        return "\n".join(["entry:", *self.allocas, *self.lines, end])


def define(name: str, parameters: str, body: str, is_hot: bool = True, result: str = "void") -> str:
    if not is_hot:  # LLVM's quick selector would merge a number's load into a blend, which reads a whole vector
        body = body.replace("= load float,", "= load volatile float,").replace(
            "= load double,", "= load volatile double,"
        )
    return f"define {result} @{name}({parameters}) nounwind{'' if is_hot else ' noinline optnone'} {{\n{body}\n}}\n"
