"""Which kernels, loops and branches share a launch.

Threads can wait for one another only within a block. So kernels share a launch if they can be cut into rows such that
no row needs another's results: each block then takes some rows through all of them. With one row, that is any work
that is too small to be worth a second launch.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cotan._backends.cuda import work as kernels
from cotan._backends.cuda.splitting import in_two_rounds, through_tiles
from cotan._backends.cuda.work import ENOUGH_BLOCKS, LAUNCH_CYCLES, PROCESSORS, Work
from cotan._compiler import elements, steps
from cotan._compiler import index as ix
from cotan._compiler.graph import Block
from cotan._compiler.steps import Buffer, Step

_MOST_BUFFERS = 400  # each is an argument, which the host copies at every launch
_MOST_CODE = 6000  # instructions; `ptxas` takes more than linear time on one kernel
_REPEATED_POINTS = 64  # up to which every block may do a kernel's work for itself
_SWEPT_BYTES = 16 << 10
_CACHED_BYTES = 64 << 10
_SMALL_HOSTS = 4  # launches that a small kernel tries to join
_UNKNOWN_LENGTH = 100


class Share(NamedTuple):
    """How rows divide a buffer: each stretch of `period` elements is `rows` equal parts, one for each."""

    period: int
    rows: int

    def meet(self, other: "Share") -> "Share":
        return Share(self.period, math.gcd(self.rows, other.rows)) if self.period == other.period else _UNSHARED


_UNSHARED = Share(0, 1)


def _leading(work: Work, role: Sequence[int]) -> int:
    """How many of a kernel's first axes are also the first of those in a role."""
    return next((n for n, axis in enumerate(role) if axis != n or axis in work.nest.reused), len(role))


def _share(work: Work, axes: int, position: ix.Index) -> Share:
    """The finest division, by a kernel's first `axes`, that an access keeps to."""
    extents = work.kernel.extents
    period = ix.axis_stride(position, 0) * extents[0] if axes else 0
    if period <= 0:
        return _UNSHARED
    rows, terms = 1, [term for term in position.terms if term[1] % period]
    for axis in range(axes):
        terms = [term for term in terms if term[0].kind != ix.AXIS or term[0].source != axis]
        low, high = ix.bounds(ix.Index(tuple(terms), position.offset % period))
        stride = ix.axis_stride(position, axis)
        if stride * rows * extents[axis] != period or low < 0 or high >= stride:
            break
        rows *= extents[axis]
    return Share(period, rows)


class Loop(steps.Loop):
    """Its body ends with the copies in `swapping`. If the host runs the loop, those may become its `swaps` instead."""

    def __init__(
        self, body: list[Step], counter: Buffer, length: Any, test: Any, swapping: list[Work], independent: bool
    ) -> None:
        super().__init__([*body, *swapping], counter, length, test, 1, [])
        self.inner, self.swapping, self.independent = counter.block, swapping, independent


class Branch(steps.Branch):
    def __init__(self, index: Buffer, branches: list[list[Step]], inner: Sequence[Block]) -> None:
        super().__init__(index, branches, inner[0].depth - 1)
        self.inner = inner


def works_in(items: Sequence[Step]) -> Iterator[Work]:
    return (step for step in steps.all_steps(items) if isinstance(step, Work))


def deciders(items: Sequence[Step]) -> list[Buffer]:
    """The tests of loops and the indices of branches, which every thread reads."""
    found = [getattr(step, "test", None) or getattr(step, "index", None) for step in steps.all_steps(items)]
    return [buffer for buffer in found if buffer is not None]


class Group(Step):
    """One launch: `items` in order, on each of `rows` rows. `slowest` is the cycles of its longest stretch of work."""

    def __init__(self, items: Sequence[Step], block: Block) -> None:
        self.items, self.block = list(items), block
        self.rows, self.slowest, self.code = 0, 0.0, 0
        self.reads, self.writes = set(), set()
        self.is_serial = True  # whether it is work for one thread
        self.shares: dict[Buffer, Share] = {}
        self.whole: set[Work] = set()  # each block does all of these, on its own copies of what they write
        self.copies: dict[Buffer, Buffer | None] = {}  # those buffers, with where any first value is
        self.partials: dict[Buffer, tuple[Buffer, str]] = {}  # for sums across rows: each block's part, and its kind
        self.counter: Buffer | None = None  # if the rows are the steps of a loop
        self.buffers: list[Buffer] = []  # those that are in global memory, once that is decided

    def _note(self, buffer: Buffer, share: Share) -> None:
        self.shares[buffer] = self.shares.get(buffer, share).meet(share)

    def measure(self, sweeping: bool = False) -> "Group":
        """Find how finely the items can be cut. If `sweeping`, a reduction is cut along its summed axes."""
        for work in works_in(self.items):
            axes = 0 if work in self.whole else _leading(work, work.nest.summed if sweeping else work.nest.kept)
            for slot, position in work.kernel.accesses():
                self._note(work.buffers[slot], _share(work, axes, position))
            if work not in self.whole:
                self.rows = math.gcd(self.rows, work.count(range(axes)))
            self.is_serial &= work.points == 1
            self.reads |= work.reads
            self.writes |= work.writes
            self.slowest, self.code = max(self.slowest, work.cycles), self.code + work.nest.cost + 10
        for buffer in deciders(self.items):
            self._note(buffer, _UNSHARED)
            self.reads.add(buffer)
        # One kernel by itself is right in any order.
        for buffer in self.writes.difference(self.copies) if not isinstance(self.items[0], Work) else ():
            self.rows = math.gcd(self.rows, self.shares[buffer].rows)
        self.rows = self.rows or 1
        return self

    def absorb(self, other: "Group", always: bool = False) -> bool:
        if self.counter or other.counter:
            return False
        if self.is_serial != other.is_serial and (self if self.is_serial else other).slowest > LAUNCH_CYCLES / 64:
            return False  # one thread by itself keeps a long loop's values in its registers
        common = self.shares.keys() & other.shares.keys()
        apart = [x for group in (self, other) for pair in group.copies.items() for x in pair]
        if not common.isdisjoint([*apart, *self.partials, *(x for x, _ in self.partials.values())]):
            return False
        rows = math.gcd(self.rows, other.rows)
        for buffer in common & (self.writes | other.writes):
            rows = math.gcd(rows, self.shares[buffer].meet(other.shares[buffer]).rows)
        slowest, code = max(self.slowest, other.slowest), self.code + other.code
        # Small kernels that share one block save only their launches, which is soon outweighed by the time to assemble.
        most_code = _MOST_CODE // (4 if rows > 1 else 1 if self.is_serial and other.is_serial else 12)
        if len(self.shares) + len(other.shares) > _MOST_BUFFERS or code > most_code:
            return False
        if rows < ENOUGH_BLOCKS and (self.partials or other.partials):
            return False
        if not always and not all(_keeps_pace(group, rows) for group in (self, other)):
            return False
        for buffer, share in other.shares.items():
            self._note(buffer, share)
        self.items, self.rows, self.slowest, self.code = self.items + other.items, rows, slowest, code
        self.reads, self.writes, self.whole = (
            self.reads | other.reads,
            self.writes | other.writes,
            self.whole | other.whole,
        )
        self.is_serial &= other.is_serial
        self.copies, self.partials = self.copies | other.copies, self.partials | other.partials
        return True


def _time(cycles: float, rows: int) -> float:
    return cycles / min(rows, 2 * PROCESSORS)


def _keeps_pace(group: Group, rows: int) -> bool:
    """Whether a group, cut into so many rows, loses less than a launch would cost."""
    alone = group.rows if len(group.items) > 1 or group.items[0].blocks() else 2 * PROCESSORS
    return _time(group.slowest, rows) <= 1.5 * _time(group.slowest, alone) + LAUNCH_CYCLES


def _is_self_contained(step: Step) -> bool:
    return all(isinstance(x, (Work, steps.Nested, steps.Barrier)) for x in steps.all_steps([step]))


def _same_for_all_rows(step: Step) -> set[Work]:
    """The small kernels of a loop that depend on no row, such as those that keep its time."""
    works = list(works_in([step]))
    found = {work for work in works if work.points <= _REPEATED_POINTS and work.cycles < LAUNCH_CYCLES}
    found = {work for work in found if all(x.size <= _REPEATED_POINTS for x in work.writes)}
    while True:
        by_rows = {buffer for work in works if work not in found for buffer in work.writes}
        spoiled = {work for work in found if not by_rows.isdisjoint(work.reads | work.writes)}
        if not spoiled:
            return found
        found -= spoiled


def _steps_as_rows(loop: Loop, block: Block) -> Group:
    group = Group(loop.body, block)
    group.whole, group.counter = set(works_in(loop.body)), loop.counter
    group.measure()
    group.copies = {x: None for x in group.shares if x in group.writes and x not in loop.writes}
    group.rows = loop.length or 1
    return group


def _resident(step: steps.Nested, block: Block) -> list[Step] | None:
    """A whole loop or branch as one launch, after any copies that it needs first, if that is the faster way."""
    if not _is_self_contained(step):
        return None
    if not step.writes:
        return []
    group, before = Group([step], block).measure(), []
    if len(group.shares) > _MOST_BUFFERS or group.code > 2 * _MOST_CODE:
        return None
    length = (step.length or _UNKNOWN_LENGTH) if isinstance(step, steps.Loop) else 1
    if isinstance(step, Loop) and step.independent:
        if _time(group.slowest, length) <= 1.5 * _time(group.slowest, 2 * PROCESSORS) + LAUNCH_CYCLES:
            return [_steps_as_rows(step, block)]
    if group.rows == 1 and group.slowest > LAUNCH_CYCLES / 8:
        wider = Group([step], block)
        wider.whole = _same_for_all_rows(step)
        written = [x for work in works_in([step]) if work in wider.whole for x in work.touched() if x in work.writes]
        wider.copies = {x: Buffer(x.dtype, x.size, block) if x in step.writes else None for x in written}
        if wider.measure().rows > 1:
            group, saved = wider, [(x, first) for x, first in wider.copies.items() if first is not None]
            # A block may start after another has written the last value, so the first is read from elsewhere.
            before = [kernels.copying(x, first) for x, first in saved]
            group.reads.update(first for _, first in saved)
            group.shares.update({first: _UNSHARED for _, first in saved})
    if _time(group.slowest, group.rows) > 1.5 * _time(group.slowest, 2 * PROCESSORS) + 2 * LAUNCH_CYCLES:
        return None
    group.slowest *= length
    return [*before, group]


_Position = tuple[int, int]
_START = (0, 0)


class _Sequence:
    """The launches of one block, by positions that sort in their order. Small ones are slipped in between others."""

    def __init__(self, block: Block) -> None:
        self.block, self.placed = block, dict[_Position, Step]()
        self.last_read: dict[Buffer, _Position] = {}
        self.last_write: dict[Buffer, _Position] = {}
        self.small: list[_Position] = []

    def _earliest(self, group: Group) -> _Position:
        """The last launch that a group must not come before."""
        written = [self.last_write.get(x, _START) for x in group.shares]
        return max(written + [self.last_read.get(x, _START) for x in group.writes], default=_START)

    def _reads_alike(self, group: Group, buffer: Buffer) -> bool:
        """Whether each row of a group would find in the cache what the buffer's last reader has just read."""
        last = self.placed[self.last_read[buffer]]
        is_large = buffer.nbytes >= _CACHED_BYTES
        return is_large and isinstance(last, Group) and last.shares[buffer].meet(group.shares[buffer]).rows > 1

    def _join(self, group: Group) -> bool:
        """Move a group into the launch that it waits for, or a later one that reads the same data or is small."""
        earliest = self._earliest(group)
        siblings = [self.last_read[x] for x in group.reads if x in self.last_read and self._reads_alike(group, x)]
        small = self.small[bisect.bisect(self.small, earliest) :][:_SMALL_HOSTS]
        for position in sorted({n for n in (earliest, *siblings, *small) if n >= earliest}):
            if isinstance(host := self.placed.get(position), Group) and host.absorb(group):
                self._record(group, position)
                return True
        return False

    def _record(self, step: Step, position: _Position) -> None:
        self.last_read.update({x: max(position, self.last_read.get(x, _START)) for x in step.reads})
        self.last_write.update(dict.fromkeys(step.writes, position))

    def append(self, step: Step) -> None:
        if isinstance(step, Group) and self._join(step):
            return
        position = len(self.placed) + 1, 0
        if isinstance(step, Group) and step.slowest < LAUNCH_CYCLES:
            # Done as early as it can be, it will not come between two kernels that could share a launch.
            position = self._earliest(step)[0], len(self.placed) + 1
            bisect.insort(self.small, position)
        self.placed[position] = step
        self._record(step, position)

    def _sweep(self, work: Work) -> bool:
        """Sum over rows in the launch that has them at hand, as a normalisation's gradient does for its gain."""
        sums = {work.buffers[write.slot]: write.combine or "" for write in work.kernel.writes if write.reduces}
        if sum(x.nbytes for x in sums) > _SWEPT_BYTES or work.cycles < PROCESSORS * LAUNCH_CYCLES / 8:
            return False
        group = Group([work], self.block).measure(sweeping=True)
        group.partials = {x: (Buffer(x.dtype, ENOUGH_BLOCKS * x.size, self.block), how) for x, how in sums.items()}
        group.writes.update(partial for partial, _ in group.partials.values())
        group.shares.update({partial: _UNSHARED for partial, _ in group.partials.values()})
        if not self._join(group):
            return False
        for target, (partial, combine) in group.partials.items():
            self.add(kernels.combining(partial, target, combine))
        return True

    def _add_work(self, work: Work) -> None:
        if (pair := through_tiles(work, self.block)) is not None:
            reading, using = (Group([x], self.block).measure() for x in pair)
            for group in [reading] if reading.absorb(using, always=True) else [reading, using]:
                self.append(group)
        elif not work.nest.summed or (rounds := in_two_rounds(work, self.block)) is None:
            self.append(Group([work], self.block).measure())
        elif not self._sweep(work):
            self.append(Group(rounds[:1], self.block).measure())
            for last in rounds[1:]:
                self.add(last)

    def _add_loop(self, loop: Loop) -> None:
        """A loop that the host runs. It keeps its counter on the device, so that every pass is the same launches."""
        counter, body = loop.counter, loop.body
        if any(counter in step.reads for step in body):
            counter.block, counter.carried = self.block, True
            self.add(kernels.filling(counter, elements.to_bits(-1, "i64")))
            body = [kernels.counting(counter), *body]
            loop.writes.add(counter)
        if loop.length is not None:
            body = [step for step in body if step not in loop.swapping]
            swaps: list[Any] = [Group([copy], self.block).measure() for copy in loop.swapping]
            loop.swaps = swaps
        loop.body = grouped(body, loop.inner)
        self.append(loop)

    def add(self, step: Step) -> None:
        if isinstance(step, Work):
            self._add_work(step)
        elif not isinstance(step, steps.Nested):
            self.append(step)
        elif (launches := _resident(step, self.block)) is not None:
            for launch in launches:
                (self.add if isinstance(launch, Work) else self.append)(launch)
        elif isinstance(step, Loop):
            self._add_loop(step)
        elif isinstance(step, Branch):
            step.branches = list(map(grouped, step.branches, step.inner))
            self.append(step)


def grouped(items: Sequence[Step], block: Block) -> list[Step]:
    """The steps of a block, with all its kernels in groups."""
    sequence = _Sequence(block)
    for step in items:
        sequence.add(step)
    return [sequence.placed[position] for position in sorted(sequence.placed)]
