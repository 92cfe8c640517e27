"""Index expressions, loads and stores inside a kernel, for one element or for a vector along one axis."""

from collections.abc import Sequence
from typing import Any

from cotan._backends.cpu.ir import MEMORY_TYPES, constant_vector, vector_of
from cotan._backends.cpu.operations import Operations, Value
from cotan._compiler import index as ix
from cotan._compiler.kernel import Kernel, stride_along
from cotan._compiler.schedule import SHUFFLED, Schedule


class Access:
    """`pointers` has, for each slot, a pointer, or a dictionary of values by position if it is kept in registers."""

    def __init__(self, operations: Operations, kernel: Kernel, schedule: Schedule, pointers: Sequence[Any]) -> None:
        self.operations, self.f, self.kernel, self.pointers = operations, operations.f, kernel, pointers
        self.vector, self.lanes, self.masks = schedule.vector, schedule.lanes, kernel.dependencies()
        self.axes: dict[int, str] = {}  # for the vector axis, the position of the first lane
        self.values: dict[int, Value] = {}
        self.mask: str | None = None  # the lanes that exist, unless all do

    def stride(self, position: ix.Index) -> int | None:
        return 0 if self.vector is None else stride_along(position, self.vector, self.masks)

    def first_lane(self, position: ix.Index) -> str:
        """The value of an index whose stride is constant, in the first lane."""
        f, total = self.f, "0"
        for atom, factor in position.terms:
            if atom.kind == ix.AXIS:
                term = self.axes[atom.source]
            elif atom.kind == ix.VALUE:
                term = self.values[atom.source].text
            else:
                term = self.first_lane(atom.source)
                if atom.kind != ix.ASSUMED:
                    term = f.once(f"{'udiv' if atom.kind == ix.QUOTIENT else 'urem'} i64 {term}, {atom.scale}")
            total = f.add(total, f.mul(term, factor))
        return f.add(total, position.offset)

    def index(self, position: ix.Index, dtype: str) -> Value:
        """An index as a value: a vector if it differs between lanes."""
        f, scalar, kind = self.f, MEMORY_TYPES[dtype], vector_of(MEMORY_TYPES[dtype], self.lanes)
        uneven = [term for term in position.terms if self.stride(ix.Index((term,), 0)) is None]
        even = ix.Index(tuple(term for term in position.terms if term not in uneven), position.offset)
        total, stride = self.first_lane(even), self.stride(even) or 0
        total = total if scalar == "i64" else f.once(f"trunc i64 {total} to {scalar}")
        if not uneven and not stride:
            return Value(total, dtype)
        ramp = constant_vector(scalar, [n * stride for n in range(self.lanes)])
        total = f.once(f"add {kind} {f.splat(total, scalar, self.lanes)}, {ramp}")
        for atom, factor in uneven:
            if atom.kind == ix.VALUE:
                term = self.operations.spread(self.values[atom.source], self.lanes)
                term = term if scalar == "i64" else f.once(f"trunc <{self.lanes} x i64> {term} to {kind}")
            else:
                term = self.index(atom.source, self.index_type(atom.source) if scalar == "i32" else dtype)
                wide, term = vector_of(MEMORY_TYPES[term.dtype], self.lanes), term.text
                if atom.kind != ix.ASSUMED:
                    divisor = f"splat ({wide.split()[-1][:-1]} {atom.scale})"
                    term = f.once(f"{'udiv' if atom.kind == ix.QUOTIENT else 'urem'} {wide} {term}, {divisor}")
                term = term if wide == kind else f.once(f"trunc {wide} {term} to {kind}")
            total = f.once(f"add {kind} {total}, {f.once(f'mul {kind} {term}, splat ({scalar} {factor})')}")
        return Value(total, dtype, self.lanes)

    def index_type(self, position: ix.Index) -> str:
        """Vectors of indices are 32 bits wide where that is plenty."""
        small = max(map(abs, ix.bounds(position))) + self.lanes * max([abs(n) for _, n in position.terms], default=0)
        return "i32" if small < 2**30 and self.stride(position) != 0 else "i64"

    def within(self, position: ix.Index, size: int) -> Value:
        x = self.index(position, self.index_type(position) if size < 2**30 else "i64")
        unsigned = "u" + x.dtype[1:]
        return self.operations.apply("lt", "bool", [x._replace(dtype=unsigned), Value(str(size), unsigned)])

    def active(self, guard: Value | None) -> str | None:
        """The mask of the lanes that exist and whose guard holds."""
        if guard is None:
            return self.mask
        lanes = self.operations.spread(guard, self.lanes)
        return lanes if self.mask is None else self.f.once(f"and <{self.lanes} x i1> {lanes}, {self.mask}")

    def _spread_mask(self, mask: str | None, stride: int, gaps: bool) -> str:
        """The mask for all the memory that a strided vector spans. With `gaps`, what lies between may be included."""
        lanes, span = self.lanes, range(self.lanes * stride)
        if mask is None:
            return constant_vector("i1", [int(n <= (lanes - 1) * stride if gaps else n % stride == 0) for n in span])
        return self.f.shuffle(
            f"<{lanes} x i1>", mask, "zeroinitializer", [lanes if n % stride else n // stride for n in span]
        )

    def _reversed(self, x: str, scalar: str) -> str:
        return self.f.shuffle(f"<{self.lanes} x {scalar}>", x, "poison", range(self.lanes - 1, -1, -1))

    def _scattered(self, slot: int, position: ix.Index, mask: str | None) -> str:
        """The pointers and the mask of a gather or a scatter, as its arguments."""
        offsets, scalar = self.index(position, self.index_type(position)), MEMORY_TYPES[self.kernel.slots[slot][0]]
        pointers = self.f(
            f"getelementptr {scalar}, ptr {self.pointers[slot]}, <{self.lanes} x {offsets.dtype}> {offsets.text}"
        )
        return f"<{self.lanes} x ptr> align 1 {pointers}, <{self.lanes} x i1> {mask or 'splat (i1 1)'}"

    def load(self, slot: int, position: ix.Index, guard: Value | None) -> Value:
        f, (dtype, size), pointer = self.f, self.kernel.slots[slot], self.pointers[slot]
        if isinstance(pointer, dict):
            return pointer.get(position.offset) or self.operations.apply("const", dtype, (), 0)
        scalar, stride, lanes = MEMORY_TYPES[dtype], self.stride(position), self.lanes
        if stride == 0:
            offset, lanes = self.first_lane(position), 1
            if guard is not None:
                offset = f.once(f"call i64 @llvm.umin.i64(i64 {offset}, i64 {size - 1})")
            x = f.load(scalar, 1, f.offset(pointer, offset, scalar))
        elif stride is None or not -1 <= stride <= SHUFFLED:
            kind = vector_of(scalar, lanes)
            places = self._scattered(slot, position, self.active(guard))
            x = f(f"call {kind} @llvm.masked.gather({places}, {kind} zeroinitializer)")
        else:
            mask, start = self.active(guard), f.offset(pointer, self.first_lane(position), scalar)
            if stride == 1:
                x = f.load(scalar, lanes, start, mask)
            elif stride == -1:
                x = f.load(scalar, lanes, f.offset(start, 1 - lanes, scalar), mask and self._reversed(mask, "i1"))
                x = self._reversed(x, scalar)
            else:
                x = f.load(scalar, lanes * stride, start, self._spread_mask(mask, stride, True))
                x = f.shuffle(vector_of(scalar, lanes * stride), x, "poison", range(0, lanes * stride, stride))
        return Value(
            f(f"icmp ne {vector_of(scalar, lanes)} {x}, zeroinitializer") if dtype == "bool" else x, dtype, lanes
        )

    def as_stored(self, value: Value, lanes: int) -> str:
        x = self.operations.spread(value, lanes)
        return self.f(f"zext {vector_of('i1', lanes)} {x} to {vector_of('i8', lanes)}") if value.dtype == "bool" else x

    def store(self, slot: int, position: ix.Index, value: Value, guard: Value | None) -> None:
        f, pointer = self.f, self.pointers[slot]
        if isinstance(pointer, dict):
            pointer[position.offset] = value
            return
        scalar, stride, lanes = MEMORY_TYPES[value.dtype], self.stride(position), self.lanes
        x = self.as_stored(value, lanes if stride else 1)
        if guard is not None and guard.lanes == 1:
            with f.when(guard.text):
                self.store(slot, position, value, None)
        elif stride == 0:
            f.store(x, scalar, 1, f.offset(pointer, self.first_lane(position), scalar))
        elif stride is None or not -1 <= stride <= (SHUFFLED if self.operations.target.has_masks else 1):
            places = self._scattered(slot, position, self.active(guard))
            f.do(f"call void @llvm.masked.scatter({vector_of(scalar, lanes)} {x}, {places})")
        else:
            mask, start = self.active(guard), f.offset(pointer, self.first_lane(position), scalar)
            if stride == 1:
                f.store(x, scalar, lanes, start, mask)
            elif stride == -1:
                f.store(
                    self._reversed(x, scalar),
                    scalar,
                    lanes,
                    f.offset(start, 1 - lanes, scalar),
                    mask and self._reversed(mask, "i1"),
                )
            else:
                x = f.shuffle(vector_of(scalar, lanes), x, "poison", [n // stride for n in range(lanes * stride)])
                f.store(x, scalar, lanes * stride, start, self._spread_mask(mask, stride, False))

    def store_interleaved(self, slot: int, position: ix.Index, values: Sequence[Value]) -> None:
        """Store each lane of the values in turn, from `position` on."""
        f, lanes, count, scalar = self.f, self.lanes, len(values), MEMORY_TYPES[values[0].dtype]
        parts, width = [self.as_stored(value, lanes) for value in values], lanes
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], "poison"])
            parts, width = [f.shuffle(vector_of(scalar, width), *pair, range(2 * width)) for pair in pairs], 2 * width
        order = [n % count * lanes + n // count for n in range(lanes * count)]
        mask = self.mask and f.shuffle(f"<{lanes} x i1>", self.mask, "poison", [n % lanes for n in order])
        start = f.offset(self.pointers[slot], self.first_lane(position), scalar)
        f.store(f.shuffle(vector_of(scalar, width), parts[0], "poison", order), scalar, lanes * count, start, mask)
