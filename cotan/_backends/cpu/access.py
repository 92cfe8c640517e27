"""Index expressions, loads and stores inside a kernel, for one element or for a vector along one axis."""

from collections.abc import Sequence
from typing import Any

from cotan._backends.cpu.ir import MEMORY_TYPES, constant_vector, vector_of
from cotan._backends.cpu.operations import Operations, Value
from cotan._compiler import elements, sizes
from cotan._compiler import index as ix
from cotan._compiler.kernel import Kernel, stride_along
from cotan._compiler.schedule import SHUFFLED, Schedule

_BYTES = {MEMORY_TYPES[dtype]: size for dtype, size in elements.BYTES.items()}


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
                    term = f.once(
                        f"{'udiv' if atom.kind == ix.QUOTIENT else 'urem'} i64 {term}, {f.integer(atom.scale)}"
                    )
            total = f.add(total, f.mul(term, factor))
        return f.add(total, position.offset)

    def _repeated(self, size: int, scalar: str) -> str:
        text = self.f.integer(size)
        if text[0] == "%" and scalar != "i64":
            text = self.f.once(f"trunc i64 {text} to {scalar}")
        return self.f.splat(text, scalar, self.lanes)

    def index(self, position: ix.Index, dtype: str) -> Value:
        """An index as a value: a vector if it differs between lanes."""
        f, scalar, kind = self.f, MEMORY_TYPES[dtype], vector_of(MEMORY_TYPES[dtype], self.lanes)
        uneven = [term for term in position.terms if self.stride(ix.Index((term,), 0)) is None]
        even = ix.Index(tuple(term for term in position.terms if term not in uneven), position.offset)
        total, stride = self.first_lane(even), self.stride(even) or 0
        total = total if scalar == "i64" else f.once(f"trunc i64 {total} to {scalar}")
        if not uneven and not stride:
            return Value(total, dtype)
        if sizes.are_known(stride):
            ramp = constant_vector(scalar, [n * stride for n in range(self.lanes)])
        else:
            ramp = f.once(f"mul {kind} {constant_vector(scalar, range(self.lanes))}, {self._repeated(stride, scalar)}")
        total = f.once(f"add {kind} {f.splat(total, scalar, self.lanes)}, {ramp}")
        for atom, factor in uneven:
            if atom.kind == ix.VALUE:
                term = self.operations.spread(self.values[atom.source], self.lanes)
                term = term if scalar == "i64" else f.once(f"trunc <{self.lanes} x i64> {term} to {kind}")
            else:
                term = self.index(atom.source, self.index_type(atom.source) if scalar == "i32" else dtype)
                element, term = MEMORY_TYPES[term.dtype], term.text
                wide = vector_of(element, self.lanes)
                if atom.kind != ix.ASSUMED:
                    divisor = self._repeated(atom.scale, element)
                    term = f.once(f"{'udiv' if atom.kind == ix.QUOTIENT else 'urem'} {wide} {term}, {divisor}")
                term = term if wide == kind else f.once(f"trunc {wide} {term} to {kind}")
            total = f.once(f"add {kind} {total}, {f.once(f'mul {kind} {term}, {self._repeated(factor, scalar)}')}")
        return Value(total, dtype, self.lanes)

    def index_type(self, position: ix.Index) -> str:
        """Vectors of indices are 32 bits wide where that is plenty."""
        ends, factors = ix.bounds(position), [factor for _, factor in position.terms]
        if not sizes.are_known(*ends, *factors):
            return "i64"
        small = max(map(abs, ends)) + self.lanes * max(map(abs, factors), default=0)
        return "i32" if small < 2**30 and self.stride(position) != 0 else "i64"

    def within(self, position: ix.Index, size: int) -> Value:
        x = self.index(position, self.index_type(position) if sizes.are_known(size) and size < 2**30 else "i64")
        unsigned = "u" + x.dtype[1:]
        return self.operations.apply("lt", "bool", [x._replace(dtype=unsigned), Value(self.f.integer(size), unsigned)])

    def _no_lanes(self) -> str:
        """An empty mask that LLVM cannot see through. It may read a whole vector if it knows which lanes are out."""
        return self.f.first_lanes(0, self.lanes)

    def active(self, guard: Value | None) -> str | None:
        """The mask of the lanes that exist and whose guard holds."""
        if guard is None:
            return self.mask
        f, kind = self.f, f"<{self.lanes} x i1>"
        lanes = f.once(f"or {kind} {self.operations.spread(guard, self.lanes)}, {self._no_lanes()}")
        return lanes if self.mask is None else f.once(f"and {kind} {lanes}, {self.mask}")

    def _can_mask(self, scalar: str) -> bool:
        """Whether the processor has masked loads and stores for this type. LLVM's substitute is slow to compile."""
        target = self.operations.target
        return target.has("avx512bw") or (target.has("avx") and scalar not in ("i8", "i16"))

    def _piece_mask(self, mask: str, first: int, times: int, kept: int) -> str:
        """The mask for one vector's worth of a span that has `times` elements for each lane, `kept` of them wanted."""
        picks = [n // times if n % times < kept else self.lanes for n in range(first, first + self.lanes)]
        return mask if times == 1 else self.f.shuffle(f"<{self.lanes} x i1>", mask, self._no_lanes(), picks)

    def _picked(self, parts: Sequence[str], scalar: str, picks: Sequence[int]) -> str:
        """Some elements of several vectors laid end to end."""
        width = self.lanes
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], "poison"])
            parts = [self.f.shuffle(vector_of(scalar, width), *pair, range(2 * width)) for pair in pairs]
            width *= 2
        return self.f.shuffle(vector_of(scalar, width), parts[0], "poison", picks)

    def _copy_lanes(self, source: str, target: str, scalar: str, count: int, stride: int, bits: str) -> None:
        size = _BYTES[scalar]
        name = self.operations.helper(f"lanes_{count * size}_{stride * size}")
        self.f.do(f"call void @{name}(ptr {source}, ptr {target}, i64 {bits})")

    def _mask_bits(self, mask: str) -> tuple[str, str]:
        """A mask as an integer, and whether any lane is missing from it."""
        f, lanes = self.f, self.lanes
        bits = f.once(f"bitcast <{lanes} x i1> {mask} to i{lanes}")
        return bits if lanes == 64 else f.once(f"zext i{lanes} {bits} to i64"), f.once(f"icmp ne i{lanes} {bits}, -1")

    def _load_strided(self, scalar: str, start: str, stride: int, mask: str | None) -> str:
        f, lanes = self.f, self.lanes
        span = (lanes - 1) * stride + 1
        if mask is not None and not self._can_mask(scalar):
            (bits, is_partial), mask = self._mask_bits(mask), None
            with f.when(is_partial, [("ptr", start)]) as source:
                source[0] = f.alloca(scalar, span)
                f.store("zeroinitializer", scalar, span, source[0])
                self._copy_lanes(start, source[0], scalar, 1, stride, bits)
            start = source[0]
        elif mask is not None and self.operations.target.has("avx512f"):
            # LLVM merges a load into an instruction with the same mask, and may later split it out again with none.
            mask = f.once(f"xor <{lanes} x i1> {mask}, {self._no_lanes()}")
        # The last vector is moved back, so that it ends at the last element that is wanted.
        firsts = [min(first, span - lanes) for first in range(0, span, lanes)]
        parts = [
            f.load(scalar, lanes, f.offset(start, n, scalar), mask and self._piece_mask(mask, n, stride, 1))
            for n in firsts
        ]
        picks = [n + n // lanes * lanes - firsts[n // lanes] for n in range(0, span, stride)]
        return parts[0] if stride == 1 else self._picked(parts, scalar, picks)

    def _store_groups(self, parts: Sequence[str], scalar: str, start: str, stride: int, mask: str | None) -> None:
        """Store, `stride` apart, a group of elements for each lane: one from each of the parts."""
        f, lanes, count, target = self.f, self.lanes, len(parts), start
        if by_lanes := mask is not None and not self._can_mask(scalar):
            (bits, is_partial), spare, mask = self._mask_bits(mask), f.alloca(scalar, lanes * stride), None
            target = f(f"select i1 {is_partial}, ptr {spare}, ptr {start}")
        elif count < stride:
            mask = mask or "splat (i1 1)"
        for first in range(0, lanes * stride, lanes):
            picks = [n % stride % count * lanes + n // stride for n in range(first, first + lanes)]
            x = parts[0] if stride == 1 else self._picked(parts, scalar, picks)
            f.store(
                x, scalar, lanes, f.offset(target, first, scalar), mask and self._piece_mask(mask, first, stride, count)
            )
        if by_lanes:
            with f.when(is_partial):
                self._copy_lanes(spare, start, scalar, count, stride, bits)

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
                offset = f.once(f"call i64 @llvm.umin.i64(i64 {offset}, i64 {f.integer(size - 1)})")
            x = f.load(scalar, 1, f.offset(pointer, offset, scalar))
        elif stride is None or not -1 <= stride <= SHUFFLED:
            kind = vector_of(scalar, lanes)
            places = self._scattered(slot, position, self.active(guard))
            x = f(f"call {kind} @llvm.masked.gather({places}, {kind} zeroinitializer)")
        else:
            mask, start = self.active(guard), f.offset(pointer, self.first_lane(position), scalar)
            if stride == -1:
                start, mask = f.offset(start, 1 - lanes, scalar), mask and self._reversed(mask, "i1")
            x = self._load_strided(scalar, start, abs(stride), mask)
            x = self._reversed(x, scalar) if stride == -1 else x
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
        elif stride is None or not -1 <= stride <= (SHUFFLED if self.operations.target.has("avx512bw") else 1):
            places = self._scattered(slot, position, self.active(guard))
            f.do(f"call void @llvm.masked.scatter({vector_of(scalar, lanes)} {x}, {places})")
        else:
            mask, start = self.active(guard), f.offset(pointer, self.first_lane(position), scalar)
            if stride == -1:
                start, mask = f.offset(start, 1 - lanes, scalar), mask and self._reversed(mask, "i1")
                x = self._reversed(x, scalar)
            self._store_groups([x], scalar, start, abs(stride), mask)

    def store_interleaved(self, slot: int, position: ix.Index, values: Sequence[Value]) -> None:
        """Store each lane of the values in turn, from `position` on."""
        scalar, parts = MEMORY_TYPES[values[0].dtype], [self.as_stored(value, self.lanes) for value in values]
        start = self.f.offset(self.pointers[slot], self.first_lane(position), scalar)
        self._store_groups(parts, scalar, start, len(parts), self.mask)
