"""From a group to what one block does: its tile of the rows, where its arrays live, and where it needs barriers."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from cotan._backends.cuda import schedule
from cotan._backends.cuda import work as kernels
from cotan._backends.cuda.grouping import Group, deciders, works_in
from cotan._backends.cuda.schedule import VECTOR_BYTES, Schedule
from cotan._backends.cuda.work import ENOUGH_BLOCKS, PROCESSORS, THREADS, WARP, Work, power_above, power_below
from cotan._compiler import elements, steps
from cotan._compiler.memory import buffers_of
from cotan._compiler.steps import Buffer, Step

SHARED_BYTES = 40 << 10  # of the 48 KB that any launch may have; reductions use the rest
_STAGED_BYTES = 16 << 10
_PRIVATE_ELEMENTS = 64
_TILE_BYTES = 16 << 10  # of its largest array, which a block should be loading at once to keep memory busy
_MOST_BLOCKS = 1 << 20
_OWN_BYTES = 256 << 20


class Place(NamedTuple):
    """Where an array is.

    - "global": in argument number `at`, which is never written if `constant`. "own" has a copy there for each block.
    - "shared": from byte `at` on. If `part` is not 0, only that many elements are there: those of the current tile.
    - "private": in each thread's variable number `at`.
    """

    space: str
    at: int
    dtype: str
    size: int
    part: int = 0
    constant: bool = False


class Stage(NamedTuple):
    schedule: Schedule
    places: tuple[Place | None, ...]  # by slot


class Repeat(NamedTuple):
    body: tuple[Any, ...]
    counter: Place
    length: int | None
    test: Place | None


class Choose(NamedTuple):
    choice: Place
    branches: tuple[tuple[Any, ...], ...]


class Wait(NamedTuple):
    """A barrier for the whole block."""


class BlockProgram(NamedTuple):
    """Each of `blocks` blocks runs `first`, then `body` for every `blocks`th of the tiles, and then `last`.

    If `threads` is 1, a "block" is only a thread. `counter`, if there is one, is set to the number of the tile.
    """

    arguments: int
    threads: int
    blocks: int
    tiles: int
    shared: int
    first: tuple[Any, ...]
    body: tuple[Any, ...]
    last: tuple[Any, ...]
    counter: Place | None = None


def _nbytes(place: Place) -> int:
    return (place.part or place.size) * elements.BYTES[place.dtype]


def _overlap(a: Place, b: Place) -> bool:
    if a.space == b.space == "shared":
        return a.at < b.at + _nbytes(b) and b.at < a.at + _nbytes(a)
    return a == b


class _Hazards:
    """What threads have read and written since the last barrier. It is no hazard if thread 0 alone did both."""

    def __init__(self) -> None:
        self.accesses: dict[tuple[Place, bool], bool] = {}  # by place and whether written: whether by thread 0 alone

    def wait(self, program: list[Any]) -> None:
        if self.accesses:
            program.append(Wait())
        self.accesses = {}

    def add(self, program: list[Any], accesses: Sequence[tuple[Place, bool]], solo: bool) -> None:
        accesses = [access for access in accesses if access[0].space != "private" and not access[0].constant]
        for (earlier, wrote), alone in self.accesses.items():
            if not (solo and alone) and any((wrote or writes) and _overlap(x, earlier) for x, writes in accesses):
                self.wait(program)
                break
        self.accesses.update({key: solo and self.accesses.get(key, True) for key in accesses})


class _Launch:
    """`local` has the buffers that no other step uses. `arguments` gathers those that are in global memory."""

    def __init__(self, group: Group, local: Container[Buffer]) -> None:
        self.group, self.works = group, list(works_in(group.items))
        self.loops = [step for step in steps.all_steps(group.items) if isinstance(step, steps.Loop)]
        self.arguments: list[Buffer] = []
        self.places: dict[Buffer, Place] = {}
        self.shared = self.variables = 0
        self.counters = [x for x in (group.counter, *(loop.counter for loop in self.loops)) if x is not None]
        used = dict.fromkeys([*(x for work in self.works for x in work.touched()), *deciders(group.items)])
        self.used = [x for x in used if x not in self.counters]
        self.inside = [x for x in self.used if x in local and x not in group.partials and not group.copies.get(x)]
        self.lives: dict[Buffer, tuple[int, int]] = {}  # the first and the last item that needs each of those
        for number, item in enumerate(group.items):
            for buffer in (item.reads | item.writes | set(buffers_of(item))).intersection(self.inside):
                self.lives[buffer] = self.lives.get(buffer, (number,))[0], number
        self._choose_tiles()

    def _meet(self, a: Buffer, b: Buffer) -> bool:
        (start, end), (first, last) = (self.lives.get(x, (0, len(self.group.items))) for x in (a, b))
        return start <= last and first <= end

    def _tile(self, points: int, enough: int) -> int:
        """How many rows of `points` points a block takes: `enough` points, if that leaves every processor a block."""
        group, rows = self.group, self.group.rows
        if group.counter is not None:
            return 1
        spread = rows // ENOUGH_BLOCKS if group.partials else max(rows // PROCESSORS, 2 * WARP // points)
        tile, moments = min(power_below(min(enough // points, spread)), rows), range(len(group.items))
        held = max(sum(x.nbytes for x, (first, last) in self.lives.items() if first <= n <= last) for n in moments)
        while tile > 1 and held * tile > rows * SHARED_BYTES // 2:
            tile //= 2
        return tile

    def _choose_tiles(self) -> None:
        group, rows = self.group, self.group.rows
        points = max([work.points // (1 if work in group.whole else rows) for work in self.works], default=1)
        largest = max(self.used, key=lambda x: (x.size, x not in self.inside), default=None)
        # A loop's steps wait for each other, so it wants more blocks with less to do.
        enough = THREADS if self.loops or not largest else _TILE_BYTES // max(elements.BYTES[largest.dtype], 2)
        self.tile = self._tile(points, enough)
        self.tiles = -(-rows // self.tile)
        self.blocks = ENOUGH_BLOCKS if group.partials else min(self.tiles, _MOST_BLOCKS)
        points *= self.tile
        each = power_below(min(enough, points * self.blocks // ENOUGH_BLOCKS) // THREADS)
        heavy = any(len(work.kernel.ops) > 64 for work in self.works) or group.code > 1000
        most = THREADS if heavy or group.partials else 2 * THREADS
        self.threads = 1 if points == 1 else min(max(power_above(points // each), WARP), most)

    def _argument(self, buffer: Buffer, space: str = "global", size: int | None = None) -> Place:
        self.arguments.append(buffer)
        constant = space == "global" and buffer not in self.group.writes
        return Place(space, len(self.arguments) - 1, buffer.dtype, size or buffer.size, 0, constant)

    def _private(self, buffer: Buffer) -> Place:
        self.variables += 1
        return Place("private", self.variables, buffer.dtype, buffer.size)

    def _near(self, buffer: Buffer, whole: bool, most: int = SHARED_BYTES) -> Place | None:
        """A place in registers or shared memory for all of a buffer or for one tile's part, if there is room."""
        share, rows, part = self.group.shares[buffer], self.group.rows, 0
        if not whole and self.tiles > 1:
            if share.period != buffer.size or share.rows % rows:
                return None
            part = buffer.size // rows * self.tile
        if self.threads == 1:
            return self._private(buffer) if not part and buffer.size <= _PRIVATE_ELEMENTS else None
        place = Place("shared", 0, buffer.dtype, buffer.size, part)
        taken = [other for x, other in self.places.items() if other.space == "shared" and self._meet(x, buffer)]
        for other in sorted(taken):
            if _overlap(place, other):
                place = place._replace(at=other.at + _nbytes(other) + -_nbytes(other) % VECTOR_BYTES)
        if _nbytes(place) > most or place.at + _nbytes(place) > SHARED_BYTES:
            return None
        self.shared = max(self.shared, place.at + _nbytes(place))
        return place

    def _place_buffers(self) -> list[Buffer]:
        """Give every buffer a place. Returns those in global memory of which loops work on a nearer copy."""
        group, places = self.group, self.places
        places.update({counter: self._private(counter) for counter in self.counters})
        repeated = sorted([*group.partials, *group.copies], key=lambda x: x.nbytes)
        far = []
        for buffer in repeated:
            if (place := self._near(buffer, True)) is None:
                far.append(buffer)
            else:
                places[buffer] = place
        if far and not group.partials:
            self.blocks = max(1, min(self.blocks, 2 * ENOUGH_BLOCKS, _OWN_BYTES // sum(x.nbytes for x in far)))
        for buffer in far:
            copies = Buffer(buffer.dtype, self.blocks * buffer.size, group.block)
            places[buffer] = self._argument(copies, "own", buffer.size)

        carried = {x for loop in self.loops for x in loop.reads & loop.writes} if group.counter is None else ()
        staged = []
        for buffer in sorted((x for x in self.used if x not in places), key=lambda x: x.nbytes):
            place = self._near(buffer, False) if buffer in self.inside else None
            if buffer not in self.inside and buffer in carried and (place := self._near(buffer, False, _STAGED_BYTES)):
                staged.append(buffer)
            places[buffer] = place or self._argument(buffer)
        return staged

    def _add(self, program: list[Any], hazards: _Hazards, work: Work, how: Schedule, places: Sequence[Any]) -> None:
        accesses = [(places[op.attr[0]], False) for op in work.kernel.ops if op.name == "load"]
        accesses += [(places[write.slot], True) for write in work.kernel.writes]
        hazards.add(program, accesses, work.points == 1)
        program.append(Stage(how, tuple(places)))

    def _copy(self, program: list[Any], hazards: _Hazards, buffer: Buffer, source: Place, target: Place) -> None:
        work, whole = kernels.copying(buffer, buffer), not (source.part or target.part)
        how = schedule.in_rows(work, *((1, 1) if whole else (self.tile, self.group.rows)), self.threads)
        self._add(program, hazards, work, how, [target, source])

    def _block(self, items: Sequence[Step], hazards: _Hazards, program: list[Any]) -> list[Any]:
        group, places = self.group, self.places
        for item in items:
            if isinstance(item, Work):
                share = (1, 1) if item in group.whole else (self.tile, group.rows)
                how = schedule.in_rows(item, *share, self.threads, not item.writes.isdisjoint(group.partials))
                touched = item.touched()
                self._add(program, hazards, item, how, [places[x] if x in touched else None for x in item.buffers])
            elif isinstance(item, steps.Loop):
                test = None if item.test is None else places[item.test]
                body = self._nested(program, hazards, [item.body], test)[0]
                program.append(Repeat(body, places[item.counter], item.length, test))
            elif isinstance(item, steps.Branch):
                branches = self._nested(program, hazards, item.branches, places[item.index])
                program.append(Choose(places[item.index], tuple(branches)))
        return program

    def _nested(self, program: list[Any], hazards: _Hazards, blocks: Sequence[Any], decider: Place | None) -> list[Any]:
        """Blocks that start and end with nothing pending but every thread's reading of what decides between them."""
        reading = [(decider, False)] if decider else []
        hazards.wait(program)
        bodies = []
        for block in blocks:
            hazards.add([], reading, False)
            body = self._block(block, hazards, [])
            hazards.wait(body)
            bodies.append(tuple(body))
        hazards.add([], reading, False)
        return bodies

    def program(self) -> BlockProgram:
        group, staged, hazards = self.group, self._place_buffers(), _Hazards()
        first, body, last = list[Any](), list[Any](), list[Any]()
        homes = {x: self._argument(x) for x in [*staged, *(x for x, start in group.copies.items() if start)]}
        for buffer, (_, combine) in group.partials.items():
            fill = kernels.filling(buffer, elements.identity(combine, buffer.dtype))
            self._add(first, hazards, fill, schedule.in_rows(fill, 1, 1, self.threads), [self.places[buffer]])
        hazards.wait(first)
        for buffer, home in homes.items():
            start = group.copies.get(buffer)
            self._copy(body, hazards, buffer, home if start is None else self._argument(start), self.places[buffer])
        self._block(group.items, hazards, body)
        for buffer, home in homes.items():
            self._copy(body, hazards, buffer, self.places[buffer], home)
        if self.blocks < self.tiles:
            hazards.wait(body)
        for buffer, (partials, _) in group.partials.items():
            self._copy(last, hazards, buffer, self.places[buffer], self._argument(partials, "own", buffer.size))
        counter = None if group.counter is None else self.places[group.counter]
        sizes = len(self.arguments), self.threads, self.blocks, self.tiles, self.shared
        return BlockProgram(*sizes, tuple(first), tuple(body), tuple(last), counter)


def block_program(group: Group, local: Container[Buffer]) -> BlockProgram:
    """What each block of a group's launch does. This also sets the group's `buffers`, which are the arguments."""
    if len(group.items) > 1 or group.counter is not None or not isinstance(work := group.items[0], Work):
        launch = _Launch(group, local)
        program = launch.program()
        group.buffers = launch.arguments
        return program
    how, tiles, threads = schedule.alone(work)
    group.buffers = work.touched()
    places = {x: Place("global", n, x.dtype, x.size, 0, x not in work.writes) for n, x in enumerate(group.buffers)}
    stage = Stage(how, tuple(places.get(x) for x in work.buffers))
    return BlockProgram(len(places), threads, min(tiles, _MOST_BLOCKS), tiles, 0, (), (stage,), ())
