"""A plan: the steps that a back end turns into code, and the buffers that they work on."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cotan._compiler import elements
from cotan._compiler.kernel import Kernel, Product
from cotan._compiler.product_tiles import ProductTiles
from cotan._compiler.schedule import Schedule


class Buffer:
    """Memory for one array.

    `place` is "input", "constant" or "output", and `offset` its number among those. For a temporary, memory planning
    sets it to "registers", "stack", "arena", "thread" (a parallel loop's own arena) or "tile" (one tile's worth).
    """

    __slots__ = ("dtype", "size", "block", "place", "offset", "carried", "merged")

    def __init__(self, dtype: str, size: int, block: Any, place: str = "", offset: int = 0) -> None:
        self.dtype, self.size, self.block, self.place, self.offset = dtype, size, block, place, offset
        self.carried = False  # whether a loop or a branch writes to it
        self.merged: Buffer | None = None

    @property
    def nbytes(self) -> int:
        return self.size * elements.BYTES[self.dtype]

    def resolved(self) -> "Buffer":
        return self if self.merged is None else self.merged.resolved()


class Step:
    """`scratch` is the bytes of memory that each thread needs during the step, at `scratch_offset` if it is serial."""

    reads: set[Buffer]
    writes: set[Buffer]
    scratch = 0
    scratch_offset = 0
    cycles: float = 0
    parallel = False
    nodes: Sequence[Any] = ()  # those of the graph that it stores; a copy or a fill that planning added has none

    def blocks(self) -> Sequence[list["Step"]]:
        return ()


class Call(Step):
    """One kernel on its buffers. A kernel that needs no loop is inlined."""

    def __init__(self, kernel: Kernel, buffers: list[Buffer], schedule: Schedule, cycles: float) -> None:
        self.kernel, self.buffers, self.schedule, self.cycles = kernel, buffers, schedule, cycles
        self.reads = {buffers[op.attr[0]] for op in kernel.ops if op.name == "load"}
        self.writes = {buffers[write.slot] for write in kernel.writes}
        self.is_inline = kernel.extents in ((), (schedule.lanes,)) and not schedule.row_axes


class Tiles(Step):
    """Kernels that run one after another on each tile of their rows, with the tiles shared out among tasks.

    Every kernel's rows are `units` equal parts, and a tile is `tile` of those. A task after the first accumulates in
    its own part of `partials[buffer]` rather than in the buffer.
    """

    def __init__(self, calls: list[Call], units: int, tile: int, tasks: int, partials: dict[Buffer, Buffer]) -> None:
        self.calls, self.units, self.tile, self.tasks, self.partials = calls, units, tile, tasks, partials
        self.reads = set().union(*(call.reads for call in calls))
        self.writes = set(partials.values()).union(*(call.writes for call in calls))
        self.cycles, self.parallel = sum(call.cycles for call in calls), tasks > 1
        self.local: set[Buffer] = set()  # buffers of which a tile touches only its own rows, and writes them first


class Multiply(Step):
    """A tiled product. The buffers are the result, the two operands and, if they move, their offsets."""

    def __init__(self, product: Product, tiles: ProductTiles, buffers: list[Buffer]) -> None:
        self.product, self.tiles, self.buffers = product, tiles, buffers
        self.reads, self.writes = set(buffers[1:]), {buffers[0]}
        self.cycles, self.scratch, self.parallel = tiles.cycles, tiles.scratch, tiles.tasks > 1


class Nested(Step):
    """A loop or a branch."""

    def _gather_accesses(self, depth: int, *reads: Buffer | None) -> None:
        inner = [step for block in self.blocks() for step in block]
        self.reads = {x for step in inner for x in step.reads if x.block.depth <= depth}
        self.reads.update(x for x in reads if x is not None)
        self.writes = {x for step in inner for x in step.writes if x.block.depth <= depth}
        self.cycles = sum(step.cycles for step in inner) + 2


class Loop(Nested):
    """Runs `body` `length` times, or while `test` is true. `tasks` above 1 shares out independent steps.

    Each of `swaps` would copy a result to its carry at the end of a step. The two trade memory instead, and the copy is
    made only after the loop, if the last value is then in the wrong place.
    """

    def __init__(
        self, body: list[Step], counter: Buffer, length: int | None, test: Buffer | None, tasks: int, swaps: list[Call]
    ) -> None:
        self.swaps = swaps
        self.body, self.counter, self.length, self.test, self.tasks = body, counter, length, test, tasks
        self._gather_accesses(counter.block.depth - 1, test)
        self.writes.update(buffer for swap in swaps for buffer in swap.buffers)
        self.step_cycles, self.parallel = self.cycles, tasks > 1
        self.cycles *= 100 if length is None else float(length)

    def blocks(self) -> Sequence[list[Step]]:
        return (self.body,)


class Branch(Nested):
    def __init__(self, index: Buffer, branches: list[list[Step]], depth: int) -> None:
        self.index, self.branches = index, branches
        self._gather_accesses(depth, index)

    def blocks(self) -> Sequence[list[Step]]:
        return self.branches


class External(Step):
    """A call with a pointer to each buffer: to Python's callback number `target`, or to the C function `target`."""

    def __init__(self, target: Any, buffers: list[Buffer], writes: Sequence[Buffer]) -> None:
        self.target, self.buffers, self.reads, self.writes = target, buffers, set(buffers), set(writes)
        # A C function is taken to be a factorisation of its largest buffer.
        self.cycles = 2000 if isinstance(target, int) else 2000 + max(float(x.size) for x in buffers) ** 1.5 / 16


class Barrier(Step):
    """Does nothing, but no step that uses its buffers moves across it."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.reads = self.writes = set(buffers)


class Mark(Step):
    """Tells the profiler that its part `number` of the program has just ended."""

    def __init__(self, number: int) -> None:
        self.number, self.reads, self.writes = number, set(), set()


class Plan(NamedTuple):
    """`outputs` has each result's buffer, which is an input if that was donated and reused.

    If sizes are symbolic, the plan is valid where each of `conditions` is a pair in order.
    """

    steps: list[Step]
    outputs: list[Buffer]
    arena: int
    thread_scratch: int
    variables: Sequence[str] = ()
    conditions: Sequence[tuple[Any, Any]] = ()


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks():
            yield from all_steps(block)
