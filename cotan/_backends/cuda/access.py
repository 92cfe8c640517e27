"""Index arithmetic, loads and stores inside a GPU kernel."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cotan._backends.cpu.ir import MEMORY_TYPES, Function, vector_of
from cotan._backends.cpu.operations import Value
from cotan._backends.cuda.launching import Place
from cotan._backends.cuda.schedule import VECTOR_BYTES
from cotan._compiler import elements
from cotan._compiler import index as ix

Integer = int | str  # a constant, or the name of a value
_MOST_SIZES = 1024  # so that the arguments fit in the 32 KB that a launch has for them
_POINTERS = {"global": "ptr addrspace(1)", "own": "ptr addrspace(1)", "shared": "ptr addrspace(3)", "private": "ptr"}


class Integers:
    """Arithmetic on positions, in `kind`. With `any_size`, the kernel's arguments give the numbers in `sizes`."""

    def __init__(self, f: Function, kind: str, any_size: bool) -> None:
        self.f, self.kind, self.any_size = f, kind, any_size
        self.sizes: dict[int, str] = {}

    def size(self, number: int) -> Integer:
        """A number that depends on the shapes of arrays."""
        if not self.any_size or abs(number) <= 1:
            return number
        if number not in self.sizes:
            if len(self.sizes) == _MOST_SIZES:
                return number
            name = f"%size{len(self.sizes)}"
            self.sizes[number] = name if self.kind == "i64" else self.f.at_start(f"trunc i64 {name} to i32")
        return self.sizes[number]

    def converted(self, x: Integer, source: str, target: str) -> Integer:
        if source == target or isinstance(x, int):
            return x
        return self.f.once(f"{'trunc' if source == 'i64' else 'sext'} {source} {x} to {target}")

    def add(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self.f.once(f"add {self.kind} {a}, {b}")

    def mul(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return 0 if 0 in (a, b) else a if b == 1 else b if a == 1 else self.f.once(f"mul {self.kind} {a}, {b}")

    def quotient(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        return a if b == 1 or a == 0 else self.f.once(f"udiv {self.kind} {a}, {b}")

    def remainder(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return a % b
        return 0 if b == 1 or a == 0 else self.f.once(f"urem {self.kind} {a}, {b}")

    def least(self, a: Integer, b: Integer) -> str:
        return self.f.once(f"call {self.kind} @llvm.smin({self.kind} {a}, {self.kind} {b})")

    def below(self, a: Integer, b: Integer) -> str:
        """Whether `a` is in `range(b)`."""
        return self.f.once(f"icmp ult {self.kind} {a}, {b}")

    def both(self, a: str | None, b: str | None) -> str | None:
        return self.f.once(f"and i1 {a}, {b}") if a and b else a or b

    def unravel(self, position: Integer, extents: Sequence[int]) -> list[Integer]:
        coordinates = []
        for extent in map(self.size, extents[:0:-1]):
            coordinates.append(self.remainder(position, extent))
            position = self.quotient(position, extent)
        return [position, *reversed(coordinates)] if extents else []

    def index(self, position: ix.Index, axes: Mapping[int, Integer], values: Mapping[int, Value]) -> Integer:
        total: Integer = 0
        for atom, factor in position.terms:
            if atom.kind == ix.AXIS:
                term = axes[atom.source]
            elif atom.kind == ix.VALUE:
                term = self.converted(values[atom.source].text, "i64", self.kind)
            else:
                term = self.index(atom.source, axes, values)
                if atom.kind != ix.ASSUMED:
                    term = (self.quotient if atom.kind == ix.QUOTIENT else self.remainder)(term, self.size(atom.scale))
            total = self.add(total, self.mul(term, self.size(factor)))
        return self.add(total, self.size(position.offset))


class Run(NamedTuple):
    """Accesses that are made as one, by their numbers, in the order of their positions from `position` on."""

    numbers: tuple[int, ...]
    position: ix.Index


def runs(accesses: Mapping[int, tuple[int, ix.Index, Any]], places: Sequence[Any]) -> dict[int, Run]:
    """For accesses, each a slot, a position and a guard: the aligned vectors that they make, by the first of each."""
    rows: dict[Any, dict[int, int]] = {}
    found: dict[int, Run] = {}
    for number, (slot, position, guard) in accesses.items():
        if rows.setdefault((slot, position.terms, guard), {}).setdefault(position.offset, number) != number:
            found[number] = Run((number,), position)
    for (slot, terms, _), numbers in rows.items():
        place = places[slot]
        widest = 1 if place.space == "private" else VECTOR_BYTES // elements.BYTES[place.dtype]
        widest = math.gcd(widest, place.part, place.size * (place.space == "own"), *(factor for _, factor in terms))
        for offset in sorted(numbers):
            width = math.gcd(widest, offset)
            while width and not all(offset + n in numbers for n in range(width)):
                width //= 2
            if width:
                members = tuple(numbers.pop(offset + n) for n in range(width))
                found[min(members)] = Run(members, ix.Index(terms, offset))
    return found


class Address(NamedTuple):
    pointer: str  # with its type
    place: Place


class Memory:
    """Loads and stores. `block` and `tile` say which part of an array is this block's."""

    def __init__(self, integers: Integers) -> None:
        self.integers, self.f = integers, integers.f
        self.block: Integer = 0
        self.tile: Integer = 0
        self._variable = functools.cache(lambda place: self.f.alloca(MEMORY_TYPES[place.dtype], place.size))

    def _moved(self, pointer: str, element: str, by: Integer) -> str:
        if by == 0:
            return pointer
        kind = pointer.rpartition(" ")[0]
        return f"{kind} {self.f.once(f'getelementptr {element}, {pointer}, {self.integers.kind} {by}')}"

    def address(self, place: Place, varying: Integer = 0, fixed: Integer = 0, symbol: str = "@shared") -> Address:
        """The element at the sum of two positions. The second is added last, since an instruction can hold it."""
        integers, element = self.integers, MEMORY_TYPES[place.dtype]
        if place.space == "shared":
            pointer = self._moved(f"{_POINTERS['shared']} {symbol}", "i8", integers.size(place.at))
            varying = integers.add(varying, integers.mul(self.tile, integers.size(-place.part)))
        elif place.space == "private":
            pointer = f"ptr {self._variable(place)}"
        else:
            pointer = f"{_POINTERS[place.space]} %argument{place.at}"
            if place.space == "own":
                varying = integers.add(varying, integers.mul(self.block, integers.size(place.size)))
        return Address(self._moved(self._moved(pointer, element, varying), element, fixed), place)

    def load(self, address: Address, count: int = 1, guard: str | None = None) -> list[Value]:
        f, dtype = self.f, address.place.dtype
        kind = vector_of(MEMORY_TYPES[dtype], count)
        instruction = f"load {kind}, {address.pointer}, align {count * elements.BYTES[dtype]}"
        instruction += ", !invariant.load !{}" * address.place.constant
        if guard is None:
            whole = f(instruction)
        else:
            with f.when(guard, [(kind, "zeroinitializer")]) as loaded:
                loaded[0] = f(instruction)
            whole = loaded[0]
        parts = [f(f"extractelement {kind} {whole}, i32 {n}") for n in range(count)] if count > 1 else [whole]
        return [Value(f(f"icmp ne i8 {x}, 0") if dtype == "bool" else x, dtype) for x in parts]

    def store(self, address: Address, values: Sequence[Value]) -> None:
        f, dtype = self.f, address.place.dtype
        element, whole = MEMORY_TYPES[dtype], "poison"
        kind = vector_of(element, len(values))
        for n, value in enumerate(values):
            x = f(f"zext i1 {value.text} to i8") if dtype == "bool" else value.text
            whole = x if len(values) == 1 else f(f"insertelement {kind} {whole}, {element} {x}, i32 {n}")
        f.do(f"store {kind} {whole}, {address.pointer}, align {len(values) * elements.BYTES[dtype]}")
