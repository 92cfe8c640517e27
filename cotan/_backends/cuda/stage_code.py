"""One scheduled kernel as code for the threads of a block."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cotan._backends.cpu.ir import TYPES
from cotan._backends.cpu.operations import Value
from cotan._backends.cuda.access import Address, Integer, Memory, runs
from cotan._backends.cuda.launching import Place, Stage
from cotan._backends.cuda.operations import Operations
from cotan._backends.cuda.work import WARP
from cotan._compiler import elements
from cotan._compiler import index as ix
from cotan._compiler.kernel import Write

_EXCHANGE_BYTES = 8 << 10


class Threads:
    """What the stages of one launch share. `exchange` is the shared memory that its warps need to combine totals."""

    def __init__(self, memory: Memory, operations: Operations, count: int, number: Integer, tiles: int) -> None:
        self.memory, self.operations, self.count, self.number, self.tiles = memory, operations, count, number, tiles
        self.exchange = 0

    def wait(self) -> None:
        if self.count > 1:
            self.memory.f.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")


class _Point(NamedTuple):
    axes: dict[int, Integer]
    values: dict[int, Value]
    exists: str | None


class _Stage:
    def __init__(self, threads: Threads, stage: Stage) -> None:
        self.threads, self.memory, self.operations = threads, threads.memory, threads.operations
        self.integers, self.f = self.memory.integers, self.memory.f
        self.schedule, self.kernel = stage.schedule, stage.schedule.kernel
        self.places: Sequence[Any] = stage.places
        loads = {n: (op.attr[0], op.attr[1], op.args) for n, op in enumerate(self.kernel.ops) if op.name == "load"}
        self.loads = runs(loads, self.places)
        self.totals: dict[tuple[int, ix.Index], Value] = {}

    def _address(self, slot: int, position: ix.Index, point: _Point) -> Address:
        varying = self.integers.index(position._replace(offset=0), point.axes, point.values)
        return self.memory.address(self.places[slot], varying, self.integers.size(position.offset))

    def _value(self, number: int, point: _Point) -> Value:
        integers, (name, dtype, args, attr) = self.integers, self.kernel.ops[number]
        if name == "index":
            position = integers.index(attr, point.axes, point.values)
            return Value(str(integers.converted(position, integers.kind, TYPES[dtype])), dtype)
        if name == "within":
            return Value(
                integers.below(integers.index(attr[0], point.axes, point.values), integers.size(attr[1])), dtype
            )
        values = [point.values[n] for n in args]
        if name == "clamp" and integers.any_size and attr > 1:
            wide = self.operations.apply(name, dtype, values, 2**63 - 1)
            limit = integers.converted(integers.size(attr), integers.kind, "i64")
            return self.operations.apply("min", dtype, [wide, Value(str(limit), dtype)])
        return self.operations.apply(name, dtype, values, attr)

    def _compute(self, numbers: Sequence[int], points: Sequence[_Point]) -> None:
        """Each operation for all the points before the next, so that loads are issued well before they are needed."""
        for number in numbers:
            op = self.kernel.ops[number]
            for point in points if op.name != "load" or number in self.loads else ():
                if op.name != "load":
                    point.values[number] = self._value(number, point)
                    continue
                members, position = self.loads[number]
                guard = self.integers.both(point.exists, point.values[op.args[0]].text if op.args else None)
                loaded = self.memory.load(self._address(op.attr[0], position, point), len(members), guard)
                point.values.update(zip(members, loaded))

    @contextlib.contextmanager
    def _when(self, condition: str | None) -> Iterator[None]:
        with contextlib.nullcontext() if condition is None else self.f.when(condition):
            yield

    def _write(self, writes: Sequence[Write], values: Sequence[Value], point: _Point) -> None:
        plain = {
            n: (write.slot, write.position, write.guard) for n, write in enumerate(writes) if write.combine is None
        }
        stores = runs(plain, self.places)
        for number, write in enumerate(writes):
            if write.combine is None and number not in stores:
                continue
            members, position = stores.get(number) or ((number,), write.position)
            with self._when(None if write.guard is None else point.values[write.guard].text):
                address, stored = self._address(write.slot, position, point), [values[n] for n in members]
                if write.combine is not None and self.kernel.extents and not write.reduces:
                    self.operations.atomically(write.combine, address.pointer, stored[0])
                    continue
                if write.combine is not None:
                    stored = [self.operations.apply(write.combine, stored[0].dtype, self.memory.load(address) + stored)]
                self.memory.store(address, stored)

    def _write_points(self, writes: Sequence[Write], points: Sequence[_Point]) -> None:
        for point in points if writes else ():
            with self._when(point.exists):
                self._write(writes, [point.values[write.value] for write in writes], point)

    def _accumulate(self, write: Write, point: _Point) -> None:
        apply, op, total = self.operations.apply, self.kernel.ops[write.value], self.totals[write[:2]]
        if write.combine == "add" and op.name == "mul" and op.dtype[0] == "f":
            new = apply("fma", op.dtype, [*(point.values[n] for n in op.args), total])
        else:
            new = apply(write.combine or "", op.dtype, [total, point.values[write.value]])
        counts = self.integers.both(point.exists, None if write.guard is None else point.values[write.guard].text)
        self.totals[write[:2]] = (
            new if counts is None else apply("select", op.dtype, [Value(counts, "bool"), new, total])
        )

    @contextlib.contextmanager
    def _walk(self, axes: tuple[int, ...], first: Integer, step: int, batch: int, outer: _Point) -> Iterator[Any]:
        """A loop over this tile's points of some axes, from `first` on by `step`. It gives `batch` at a time."""
        integers, schedule = self.integers, self.schedule
        total, extents = schedule.count(axes), [self.kernel.extents[axis] for axis in axes]
        is_cut = schedule.chunk > 0 and (axes is schedule.summed) == schedule.sweeps
        count = schedule.chunk if is_cut else total
        is_fixed = not integers.any_size or (is_cut and count == step * batch) or step * total == 1 or not axes
        start: Integer = 0
        limit = count if is_fixed else integers.size(count)
        ragged = is_cut and (integers.any_size or count * self.threads.tiles != total)
        if is_cut:
            start = integers.mul(self.memory.tile, limit)
        if ragged:
            limit = integers.least(limit, integers.add(integers.size(total), integers.mul(start, -1)))
        trips = -(-count // step)
        if is_fixed:
            batch = (
                trips if trips <= batch else next((n for n in (batch, batch - 1) if n > 1 and trips % n == 0), batch)
            )

        def point(base: Integer, offset: int, inside: bool) -> _Point:
            position = integers.add(integers.add(base, first), offset)
            exists = None if inside and is_fixed and not ragged else integers.below(position, limit)
            coordinates = dict(zip(axes, integers.unravel(integers.add(start, position), extents)))
            return _Point(outer.axes | coordinates, dict(outer.values), integers.both(outer.exists, exists))

        if is_fixed and trips == batch:
            yield [point(0, n * step, (n + 1) * step <= count) for n in range(batch)]
            return
        carried = [(TYPES[x.dtype], x.text) for x in self.totals.values()]
        end = integers.converted(count if is_fixed else integers.size(count), integers.kind, "i64")
        with self.f.loop(0, end, step * batch, carried) as counter:
            self.totals = {key: x._replace(text=text) for (key, x), text in zip(self.totals.items(), counter.carried)}
            base = integers.converted(counter.value, "i64", integers.kind)
            yield [point(base, n * step, count % (step * batch) == 0) for n in range(batch)]
            counter.carried = [x.text for x in self.totals.values()]

    def _gather_totals(self, combines: dict[Any, str], member: Integer) -> None:
        """Combine the totals of each team, in an order that never varies. Its first member has the results."""
        threads, integers, team = self.threads, self.integers, self.schedule.team
        gap = threads.count // team if self.schedule.across else 1
        distances = [gap << n for n in range(team.bit_length() - 1)]

        def combine(key: Any, other: Value) -> None:
            self.totals[key] = self.operations.apply(combines[key], other.dtype, [self.totals[key], other])

        for distance in (n for n in reversed(distances) if n < WARP):
            for key, total in list(self.totals.items()):
                combine(key, self.operations.exchanged(total, distance))
        if gap * team <= WARP or team == 1:
            return
        # Warps meet in shared memory. A warp has one sum there, or if its threads run across sums, one for each.
        each, spacing = min(gap, WARP), max(gap, WARP)
        lane, warp = integers.remainder(threads.number, WARP), integers.quotient(threads.number, WARP)
        own, slots = (
            integers.add(integers.mul(warp, each), integers.remainder(lane, each)),
            threads.count // WARP * each,
        )
        keys, together = list(self.totals), _EXCHANGE_BYTES // (8 * slots)
        for first in range(0, len(keys), together):
            places, size = {}, 0
            for key in keys[first : first + together]:
                places[key] = Place("shared", size, self.totals[key].dtype, slots)
                size += slots * elements.BYTES[places[key].dtype]
                size += -size % 8
            threads.exchange = max(threads.exchange, size)
            threads.wait()
            with self._when(integers.below(lane, each) if each < WARP else None):
                for key, place in places.items():
                    self.memory.store(self.memory.address(place, own, 0, "@exchange"), [self.totals[key]])
            threads.wait()
            with self.f.when(
                integers.below(member, 1), [(TYPES[x.dtype], x.text) for x in self.totals.values()]
            ) as out:
                for other in range(spacing, gap * team, spacing):
                    for key, place in places.items():
                        address = self.memory.address(place, own, other // WARP * each, "@exchange")
                        combine(key, self.memory.load(address)[0])
                out[:] = [x.text for x in self.totals.values()]
            self.totals = {key: x._replace(text=text) for (key, x), text in zip(self.totals.items(), out)}

    def _reduce(self, point: _Point, member: Integer) -> None:
        kernel, schedule, integers = self.kernel, self.schedule, self.integers
        summing, bits = [write for write in kernel.writes if write.reduces], sum(1 << n for n in schedule.summed)
        inner = [bool(mask & bits) for mask in kernel.dependencies()]
        self._compute([n for n, flag in enumerate(inner) if not flag], [point])
        combines = {write[:2]: write.combine or "" for write in summing}
        for key, combine in combines.items():
            dtype = kernel.slots[key[0]][0]
            self.totals[key] = self.operations.apply("const", dtype, (), elements.identity(combine, dtype))
        with self._walk(schedule.summed, member, schedule.team, schedule.batch, point) as points:
            self._compute([n for n, flag in enumerate(inner) if flag], points)
            self._write_points([write for write in kernel.writes if not write.reduces], points)
            for term in points:
                for write in summing:
                    self._accumulate(write, term)
        self._gather_totals(combines, member)
        # A guard that no summed axis affects says whether the result exists at all.
        guards = {write[:2]: None if write.guard is None or inner[write.guard] else write.guard for write in summing}
        results = [Write(*key, 0, combines[key] if schedule.sweeps else None, guards[key], True) for key in combines]
        with self._when(integers.both(point.exists, integers.below(member, 1) if schedule.team > 1 else None)):
            self._write(results, list(self.totals.values()), point)
        self.totals = {}

    def emit(self) -> None:
        schedule, integers, number = self.schedule, self.integers, self.threads.number
        teams, nowhere = self.threads.count // schedule.team, _Point({}, {}, None)
        if schedule.summed:
            modulus = teams if schedule.across else schedule.team
            low, high = integers.remainder(number, modulus), integers.quotient(number, modulus)
            team, member = (low, high) if schedule.across else (high, low)
            with self._walk(schedule.kept, team if teams > 1 else 0, teams, 1, nowhere) as (point,):
                self._reduce(point, member if schedule.team > 1 else 0)
            return
        with self._walk(schedule.kept, number, teams, schedule.batch, nowhere) as points:
            # With one point, threads that have none skip the work too.
            with self._when(points[0].exists if len(points) == 1 else None):
                points = [points[0]._replace(exists=None)] if len(points) == 1 else points
                self._compute(range(len(self.kernel.ops)), points)
                self._write_points(self.kernel.writes, points)


def emit_stage(threads: Threads, stage: Stage) -> None:
    _Stage(threads, stage).emit()
