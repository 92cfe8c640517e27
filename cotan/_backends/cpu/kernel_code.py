"""A scheduled kernel as loops. Each operation is placed in the outermost loop that it can be."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cotan._backends.cpu.access import Access
from cotan._backends.cpu.ir import MEMORY_TYPES, TYPES, Counter, vector_of
from cotan._backends.cpu.operations import Operations, Value
from cotan._compiler import elements, sizes
from cotan._compiler.kernel import Kernel, Write
from cotan._compiler.schedule import LONGEST_CHAIN, Schedule, is_complete, is_transposed, register_depth


class _Nest:
    """`loops` lists the axes of each loop, and an operation or a write at level n is inside n loops."""

    def __init__(self, operations: Operations, kernel: Kernel, schedule: Schedule, pointers: Sequence[Any]) -> None:
        self.operations, self.f, self.kernel, self.schedule = operations, operations.f, kernel, schedule
        self.access = access = Access(operations, kernel, schedule, pointers)
        order, rows = schedule.order, schedule.row_axes
        self.loops = [order[:rows]] * (rows > 0) + [(axis,) for axis in order[rows:]]
        bits = [sum(1 << axis for axis in axes) for axes in self.loops]
        self.ops_at: list[list[int]] = [[] for _ in range(len(self.loops) + 1)]
        for number, mask in enumerate(access.masks):
            self.ops_at[max((n + 1 for n, own in enumerate(bits) if mask & own), default=0)].append(number)
        depths = [register_depth(write, order, rows, access.masks) for write in kernel.writes]
        self.write_levels = [depth and depth - max(rows - 1, 0) for depth in depths]
        self.vector_level = next((n + 1 for n, axes in enumerate(self.loops) if schedule.vector in axes), 0)
        self.totals: dict[int, Value] = {}  # by write, for those that are accumulating in registers
        self.tiles = {
            number: self.f.alloca(MEMORY_TYPES[kernel.slots[write.slot][0]], schedule.lanes**2, 64)
            for number, write in enumerate(kernel.writes)
            if order and is_transposed(write, schedule, access.masks)
        }
        self.present: str | int = schedule.lanes  # how many lanes exist
        self.tile_start = "0"

    def _compute(self, number: int) -> None:
        access, (name, dtype, inputs, attr) = self.access, self.kernel.ops[number]
        args = [access.values[n] for n in inputs]
        if name == "load":
            value = access.load(attr[0], attr[1], args[0] if args else None)
        elif name == "index":
            value = access.index(attr, dtype)
        elif name == "within":
            value = access.within(*attr)
        else:
            value = self.operations.apply(name, dtype, args, attr)
        access.values[number] = value

    def _total_type(self, write: Write, level: int) -> str:
        """A very long sum of float32 is kept in float64, or else rounding errors would build up."""
        dtype, inner = self.kernel.slots[write.slot][0], self.loops[max(level, self.schedule.row_axes > 0) :]
        terms = math.prod(self.kernel.extents[axis] for (axis,) in inner)
        is_short = sizes.at_most(terms, LONGEST_CHAIN * self.schedule.lanes)
        return "f64" if (dtype, write.combine) == ("f32", "add") and not is_short else dtype

    def _identity(self, write: Write, dtype: str) -> Value:
        lanes = self.schedule.lanes
        value = self.operations.apply("const", dtype, (), elements.identity(write.combine or "", dtype))
        return Value(self.operations.spread(value, lanes), dtype, lanes)

    def _only(self, mask: str | None, value: Value, otherwise: Value) -> Value:
        if mask is None:
            return value
        return self.operations.apply(
            "select", value.dtype, [Value(mask, "bool", self.schedule.lanes), value, otherwise]
        )

    def _combined(self, write: Write, total: Value) -> Value:
        op, values = self.kernel.ops[write.value], self.access.values
        if total.dtype != op.dtype:
            return self.operations.accumulate(
                "add", total, self.operations.apply("convert", total.dtype, [values[write.value]])
            )
        if write.reduces and write.combine == "add" and op.name == "mul" and op.dtype[0] == "f":
            return self.operations.apply("fma", op.dtype, [*(values[n] for n in op.args), total])
        return self.operations.accumulate(write.combine or "", total, values[write.value])

    def _narrow_factors(self, write: Write) -> list[Value]:
        """The two vectors of bytes whose products a write adds up across its lanes, if that is what it does."""
        ops, term = self.kernel.ops, self.kernel.ops[write.value]
        if (write.combine, term.name, term.dtype) != ("add", "mul", "i32") or self.access.stride(write.position) != 0:
            return []
        factors = [self.access.values[ops[n].args[0] if ops[n].name == "convert" else n] for n in term.args]
        return factors if all(x.dtype in ("i8", "u8") and x.lanes >= 16 for x in factors) else []

    def _write(self, number: int, total: Value | None = None) -> None:
        """Write the current value or, at the end of the loops that it has accumulated over, a total."""
        access, write, lanes = self.access, self.kernel.writes[number], self.schedule.lanes
        value = total or access.values[write.value]
        guard = None if write.guard is None else access.values[write.guard]
        if number in self.tiles:
            row = self.f.once(f"sub i64 {access.axes[self.schedule.order[-1]]}, {self.tile_start}")
            scalar = MEMORY_TYPES[value.dtype]
            self.f.store(
                access.as_stored(value, lanes),
                scalar,
                lanes,
                self.f.offset(self.tiles[number], self.f.mul(row, lanes), scalar),
            )
            return
        if write.combine is not None:
            if lanes > 1 and access.stride(write.position) == 0:
                value = Value(self.operations.spread(value, lanes), value.dtype, lanes)
                value = self._only(access.active(guard), value, self._identity(write, value.dtype))
                value = total = self.operations.across_lanes(write.combine, value)
                guard = None
            if not is_complete(write, self.schedule, access.masks):
                old = access.load(write.slot, write.position, None)
                value = (
                    self._combined(write, old)
                    if total is None
                    else self.operations.accumulate(write.combine, old, total)
                )
        access.store(write.slot, write.position, value, guard)

    def _write_interleaved(self) -> list[int]:
        """Store together the strided writes that fill each other's gaps, as a complex array's parts do. Gives which."""
        access, writes = self.access, self.kernel.writes
        groups: dict[Any, list[int]] = {}
        for number, write in enumerate(writes):
            if write.combine is None and write.guard is None and number not in self.tiles:
                groups.setdefault((write.slot, write.position.terms), []).append(number)
        done = []
        for (slot, _), numbers in groups.items():
            numbers.sort(key=lambda n: writes[n].position.offset)
            first = writes[numbers[0]].position
            offsets = [writes[n].position.offset - first.offset for n in numbers]
            if 1 < len(numbers) == access.stride(first) and offsets == list(range(len(numbers))):
                access.store_interleaved(slot, first, [access.values[writes[n].value] for n in numbers])
                done += numbers
        return done

    def emit(self, level: int = 0) -> None:
        for number in self.ops_at[level]:
            self._compute(number)
        writes = self.kernel.writes
        if level == len(self.loops):
            interleaved = self._write_interleaved()
            for number, write in enumerate(writes):
                if number in interleaved:
                    continue
                if number not in self.totals:
                    self._write(number)
                    continue
                total = self.totals[number]
                mask = self.access.mask if self.write_levels[number] < self.vector_level else None
                if self.access.mask is None and (factors := self._narrow_factors(write)):
                    self.totals[number] = self.operations.add_dot_products(total, *factors)
                else:
                    self.totals[number] = self._only(mask, self._combined(write, total), total)
            return
        starting = [number for number, at in enumerate(self.write_levels) if at == level]
        self.totals.update({n: self._identity(writes[n], self._total_type(writes[n], level)) for n in starting})
        self._run_loop(level)
        for number in starting:
            total, dtype = self.totals.pop(number), self.kernel.slots[writes[number].slot][0]
            self._write(number, total if total.dtype == dtype else self.operations.apply("convert", dtype, [total]))

    def _carried(self) -> list[tuple[str, str]]:
        return [(vector_of(TYPES[x.dtype], x.lanes), x.text) for x in self.totals.values()]

    def _resume(self, texts: Sequence[str]) -> None:
        self.totals = {number: x._replace(text=text) for (number, x), text in zip(self.totals.items(), texts)}

    @contextlib.contextmanager
    def _loop(self, start: str | int, end: str | int, step: int = 1) -> Iterator[Counter]:
        with self.f.loop(start, end, step, self._carried()) as counter:
            self._resume(counter.carried)
            yield counter
            counter.carried = [x.text for x in self.totals.values()]

    @contextlib.contextmanager
    def _when(self, condition: str) -> Iterator[None]:
        with self.f.when(condition, self._carried()) as texts:
            yield
            texts[:] = [x.text for x in self.totals.values()]
        self._resume(texts)

    def _run_loop(self, level: int) -> None:
        axes, extents = self.loops[level], self.kernel.extents
        ranged = level == 0 and self.schedule.row_axes > 0
        start, end = ("%begin", "%end") if ranged else (0, extents[axes[0]])
        if level + 1 == self.vector_level:
            self._run_vectors(level, start, end)
        elif self.tiles and level + 1 == len(self.loops):
            self._run_tiles(level, end)
        else:
            with self._loop(start, end) as counter:
                self.access.axes.update(zip(axes, self.f.unravel(counter.value, [extents[axis] for axis in axes])))
                self.emit(level + 1)

    def _vector_step(self, level: int, first: str, present: str | int) -> None:
        lanes = self.schedule.lanes
        self.access.axes[self.loops[level][0]], self.present = first, present
        self.access.mask = None if present == lanes else self.f.first_lanes(present, lanes)
        self.emit(level + 1)
        self.access.mask = None

    def _run_vectors(self, level: int, start: Any, end: Any) -> None:
        f, lanes = self.f, self.schedule.lanes
        known = isinstance(end, int)
        if known and end <= lanes:
            self._vector_step(level, "0", end)
        elif not self.schedule.ragged if isinstance(end, str) else end % lanes == 0:
            with self._loop(start, end, lanes) as counter:
                self._vector_step(level, counter.value, lanes)
        elif self.operations.target.has_masks and (
            len(self.kernel.ops) > 12 or any(op.name == "routine" for op in self.kernel.ops)
        ):
            # Masking every step costs little next to a long body, and saves compiling it twice.
            with self._loop(start, end, lanes) as counter:
                self._vector_step(level, counter.value, f.least(f.sub(end, counter.value), lanes))
        elif known:
            with self._loop(0, end - end % lanes, lanes) as counter:
                self._vector_step(level, counter.value, lanes)
            self._vector_step(level, str(end - end % lanes), end % lanes)
        else:
            rest = f(f"and i64 {f.sub(end, start)}, {lanes - 1}")
            last = f.sub(end, rest)
            with self._when(f(f"icmp slt i64 {start}, {last}")), self._loop(start, last, lanes) as counter:
                self._vector_step(level, counter.value, lanes)
            with self._when(f(f"icmp ne i64 {rest}, 0")):
                self._vector_step(level, last, rest)

    def _run_tiles(self, level: int, end: Any) -> None:
        """The innermost loop in square tiles, each of which is transposed as it is stored."""
        f, access, lanes, (axis,) = self.f, self.access, self.schedule.lanes, self.loops[level]
        with self._loop(0, end, lanes) as outer:
            self.tile_start = outer.value
            count = f.least(f.sub(end, outer.value), lanes)
            with self._loop(outer.value, f.add(outer.value, count)) as inner:
                access.axes[axis] = inner.value
                self.emit(level + 1)
            access.axes[axis] = outer.value
            for number, tile in self.tiles.items():
                slot, position = self.kernel.writes[number][:2]
                dtype = self.kernel.slots[slot][0]
                target = f.offset(access.pointers[slot], access.first_lane(position), MEMORY_TYPES[dtype])
                helper = self.operations.helper(f"transpose_{8 * elements.BYTES[dtype]}_{lanes}")
                f.do(
                    f"call void @{helper}(ptr {tile}, ptr {target}, i64 {f.integer(access.stride(position))}, "
                    f"i64 {self.present}, i64 {count})"
                )


def emit_kernel(operations: Operations, kernel: Kernel, schedule: Schedule, pointers: Sequence[Any]) -> None:
    """Add a kernel to a function. If the schedule has row axes, it runs the rows from `%begin` to `%end`."""
    _Nest(operations, kernel, schedule, pointers).emit()
