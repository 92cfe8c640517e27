"""From a graph to steps: sibling nodes share a kernel, updates happen in place, and results land where they belong."""

import math
from collections.abc import Sequence

from cotan._compiler import index as ix
from cotan._compiler import lower, sizes, steps
from cotan._compiler.fusion import OPAQUE, SMALL, Fusion
from cotan._compiler.graph import Block, Graph, Node, base, has_array_starts
from cotan._compiler.memory import plan_memory
from cotan._compiler.ordering import Ordering
from cotan._compiler.product_tiles import tile_product
from cotan._compiler.schedule import MAX_TASKS, TASK_CYCLES, Machine, finer_cut
from cotan._compiler.steps import Buffer, Plan, Step
from cotan._compiler.tiling import copy_step, scheduled, tile_steps

_MAX_ROOTS, _MAX_COST = 40, 800  # of one kernel
_SWAPPED = 256  # elements from which a loop's carry trades memory with its next value, rather than being copied


class _Task:
    """Nodes that will become one step. `reads` says of each buffer whether it is read only at the current position."""

    def __init__(self, node: Node, reads: dict[Buffer, bool], writes: set[Buffer], cost: int, kind: str) -> None:
        self.nodes, self.reads, self.writes, self.cost, self.kind = [node], reads, writes, cost, kind
        self.size = math.prod(lower.domain_of(node))
        # The buffers that it fills in order, with values that other nodes of the kernel can take directly.
        plain = kind != "opaque" and node.op != "update" and lower.domain_of(node) is node.shape
        self.plain = set(writes) if plain else set()
        self.cuts = set(ix.row_major(lower.domain_of(node)))

    def absorb(self, other: "_Task") -> bool:
        if not self.kind == other.kind == "loops" or self.size != other.size:
            return False
        if len(self.nodes) >= _MAX_ROOTS or self.cost + other.cost > _MAX_COST:
            return False
        cuts = sorted(self.cuts | other.cuts)
        if any(coarse % fine for fine, coarse in zip(cuts, cuts[1:])) or not other.writes.isdisjoint(self.reads):
            return False
        node = other.nodes[0]
        appends = node.op == "update" and node.attr.piece and all(x.op != "update" or x.attr.piece for x in self.nodes)
        if not appends and not other.writes.isdisjoint(self.writes):
            return False
        if any(buffer in self.writes and not (same and buffer in self.plain) for buffer, same in other.reads.items()):
            return False
        for buffer, same in other.reads.items():
            if buffer not in self.writes:
                self.reads[buffer] = same and self.reads.get(buffer, True)
        self.nodes, self.cost, self.cuts = self.nodes + other.nodes, self.cost + other.cost, set(cuts)
        self.writes, self.plain = self.writes | other.writes, self.plain | other.plain
        return True


class BlockPlanner:
    def __init__(self, planner: "Planner", block: Block) -> None:
        self.planner, self.block, self.buffers, self.fusion = planner, block, planner.buffers, planner.fusion
        self.ordering = Ordering(block, self.fusion)
        self.results = {base(result) for result in block.results}
        self.tasks: list[_Task] = []
        self.swaps: list[steps.Call] = []
        self.last_read: dict[Buffer, int] = {}
        self.last_write: dict[Buffer, int] = {}
        self.first_write: dict[Buffer, int] = {}
        self.held: set[Buffer] = set()  # by a barrier, which gives them a second name

    def buffer(self, node: Node) -> Buffer:
        node = base(node)
        if node not in self.buffers:
            self.buffers[node] = Buffer(node.dtype, node.size, node.block)
        return self.buffers[node]

    def _can_overwrite(self, source: Node, node: Node, number: int) -> bool:
        """Whether `node` may take over the memory of `source`, of which its argument `number` is a copy."""
        if source.block is not self.block or source in self.results or self.buffer(source) in self.held:
            return False
        if source.op == "data" or (source.op == "input" and source.attr not in self.planner.donated):
            return False
        if source in self.fusion.reads[node] or any(self.ordering.source(x) is source for x in node.args[number + 1 :]):
            return False
        return self.ordering.done.issuperset(self.ordering.readers[source])

    def _add(self, node: Node) -> None:
        for number, arg in enumerate(node.args):
            if self.ordering.is_deferred(arg):
                source = self.ordering.source(arg)
                if source.op == "empty" and source.block is not self.block:
                    continue
                if self._can_overwrite(source, node, number):
                    self.buffers[arg] = self.buffer(source)
                else:
                    self._place(arg, [self.buffer(arg)])
        owned = [self.buffer(arg) for arg in node.args if arg.op == "copy" and arg.attr == "owned"]
        if node.op in ("loop", "cond", "foreign"):
            written = outputs = owned
            if node.op == "foreign":
                outputs = [self.buffer(node.args[n]) for n in node.attr[1]]
        elif node.op == "barrier":
            written = outputs = [self.buffer(arg) for arg in node.args]
            self.held.update(outputs)
        elif node.op == "host":
            held = self.planner.result_nodes.get(node, {})
            words = [-(-aval.nbytes // 8) for aval in node.attr[2]]
            written = outputs = [
                self.buffer(held[n]) if n in held else Buffer("u64", size, self.block) for n, size in enumerate(words)
            ]
        else:
            self.buffers[node] = owned[0] if owned else self.buffer(node)
            written, outputs = [self.buffers[node]], []
        self.planner.outputs_of[node] = outputs
        for number, result in self.planner.result_nodes.get(node, {}).items():
            self.buffers[result] = outputs[number]
        self._place(node, written)

    def _kind(self, node: Node) -> str:
        if node.op in OPAQUE:
            return "opaque"
        size, cost = math.prod(lower.domain_of(node)), self.fusion.cost[node] + 1
        count = node.size if node.op == "reduce" else size
        is_small = sizes.are_known(size) and count <= SMALL and size <= SMALL * count
        if size == 1 or (is_small and size * cost <= (160 if self.block.repeats else 24)):
            return "unrolled"
        return "scatter" if node.op == "update" and has_array_starts(node) else "loops"

    def _place(self, node: Node, written: Sequence[Buffer]) -> None:
        """Make a task for a node, or add it to an earlier task that runs over the same positions."""
        reads: dict[Buffer, bool] = {}
        for leaf, same in self.fusion.reads[node].items():
            if not (leaf.op == "copy" and leaf.attr == "owned"):
                reads[self.buffer(leaf)] = same and reads.get(self.buffer(leaf), True)
        task = _Task(node, reads, set(written), self.fusion.cost[node], self._kind(node))
        replaced = [self.buffer(self.ordering.replaces[node])] if node in self.ordering.replaces else []
        after = [self.last_write.get(x, -1) for x in (*reads, *written)]
        earliest = max(after + [self.last_read.get(x, -1) for x in (*written, *replaced)], default=-1)
        siblings = [
            n
            for x, same in reads.items()
            if (n := self.last_read.get(x, -1)) >= 0 and self.tasks[n].reads.get(x) == same
        ]
        for position in sorted({n for n in (earliest, *siblings) if n >= max(earliest, 0)}):
            if position in after or position in siblings:
                self._gather_producers(task, position)
                if self.tasks[position].absorb(task):
                    break
        else:
            position = len(self.tasks)
            self.tasks.append(task)
        self._record(task, position)

    def _record(self, task: _Task, position: int) -> None:
        for buffer in task.reads:
            self.last_read[buffer] = max(position, self.last_read.get(buffer, -1))
        for buffer in task.writes:
            self.first_write.setdefault(buffer, position)
            self.last_write[buffer] = position

    def _gather_producers(self, task: _Task, position: int) -> None:
        """Move down to `position` the earlier tasks whose results nothing has read yet, and `task` is about to."""
        for earlier in sorted({self.last_write.get(x, position) for x, same in task.reads.items() if same}):
            producer = self.tasks[earlier]
            if earlier >= position or producer.size != task.size or producer.plain != producer.writes:
                continue
            unread = all(self.last_read.get(x, -1) <= earlier == self.last_write[x] for x in producer.writes)
            unchanged = all(self.last_write.get(x, -1) < earlier for x in producer.reads)
            if unread and unchanged and self.tasks[position].absorb(producer):
                producer.nodes, producer.kind = [], "moved"
                self.first_write.update(dict.fromkeys(producer.writes, position))
                self._record(producer, position)

    def _can_merge(self, result: Buffer, home: Buffer) -> bool:
        """Whether a result can be built in its destination, because what that held is no longer needed."""
        if result.place or result.block is not self.block or result.merged or result not in self.first_write:
            return False
        start, last_read = self.first_write[result], self.last_read.get(home, -1)
        if last_read > start or self.last_write.get(home, -1) >= start:
            return False
        task = self.tasks[start]
        return last_read < start or (result in task.plain and (task.kind == "unrolled" or task.reads[home]))

    def deliver(self, homes: list[Buffer]) -> list[Step]:
        """Merge results with their destinations where possible, and give the copies that the rest need."""
        results = [self.buffer(result) for result in self.block.results]
        self.last_read.update(dict.fromkeys(results, len(self.tasks)))
        spare = [self.buffer(x) for x in self.block.params if x.op == "input" and x.attr in self.planner.donated]
        moves = []
        for number, result in enumerate(results):
            fitting = [x for x in spare if (x.dtype, x.size) == (result.dtype, result.size)]
            if (donated := next((x for x in fitting if x is result or self._can_merge(result, x)), None)) is not None:
                spare.remove(donated)
                homes[number] = donated
            if result is homes[number] or not result.size:
                continue
            if self._can_merge(result, homes[number]):
                result.merged = homes[number]
            elif base(self.block.results[number]).op != "empty":
                moves.append((result, homes[number]))
        for source, home in list(moves) if self.block.is_loop and not self.block.owner.attr.independent else ():
            is_own = source.block is self.block and not source.merged and results.count(source) == 1
            if is_own and source.size > _SWAPPED and home not in results:
                moves.remove((source, home))
                source.block, source.carried = self.block.parent, True
                swap = copy_step(source, home, self.planner.machine)
                swap.schedule = swap.schedule._replace(row_axes=0)
                self.swaps.append(swap)
        changing = {home for _, home in moves}
        saved = {x: Buffer(x.dtype, x.size, self.block) for x, _ in moves if x in changing}
        moves = [*saved.items(), *((saved.get(source, source), home) for source, home in moves)]
        return [copy_step(source.resolved(), home.resolved(), self.planner.machine) for source, home in moves]

    def steps(self, homes: list[Buffer]) -> list[Step]:
        for node in self.ordering:
            self._add(node)
        copies = self.deliver(homes)
        computed = []
        for position, task in enumerate(self.tasks):
            if task.nodes:
                computed.append(self._step(position))
                computed[-1].nodes = task.nodes
        return tile_steps([*computed, *copies], self.block, self.planner.machine)

    def _step(self, position: int) -> Step:
        task, machine, stored = self.tasks[position], self.planner.machine, self.fusion.stored
        node = task.nodes[0]

        def resolved(x: Node) -> Buffer:
            return self.buffer(x).resolved()

        if task.kind == "opaque":
            return self.planner.opaque_step(node, [resolved(arg) for arg in node.args])
        if task.kind == "unrolled":
            return scheduled(*lower.lower_unrolled(node, stored, resolved), machine)
        later = {x for x in task.writes if max(self.last_read.get(x, -1), self.last_write[x]) > position}
        roots = [(x, self.buffer(x) in later) for x in task.nodes]
        call = scheduled(*lower.lower_loops(roots, stored, resolved, ()), machine, self.block.repeats)
        if (cut := finer_cut(call.kernel, call.schedule, call.cycles)) is not None:
            call = scheduled(
                *lower.lower_loops(roots, stored, resolved, (cut, *ix.row_major(call.kernel.extents))), machine
            )
        return call


class Planner:
    fusion_type = Fusion

    def __init__(self, nodes: list[Node], graph: Graph, machine: Machine, donated: Sequence[int]) -> None:
        self.machine, self.donated, self.fusion = machine, donated, self.fusion_type(nodes, graph)
        self.buffers = {x: Buffer(x.dtype, x.size, graph.main, "input", x.attr) for x in graph.main.params}
        constants = [node for node in nodes if node.op == "data"]
        self.buffers |= {x: Buffer(x.dtype, x.size, graph.main, "constant", n) for n, x in enumerate(constants)}
        self.callbacks = {node: n for n, node in enumerate(node for node in nodes if node.op == "host")}
        self.outputs_of: dict[Node, list[Buffer]] = {}
        self.result_nodes: dict[Node, dict[int, Node]] = {}
        for node in nodes:
            if node.op == "result":
                self.result_nodes.setdefault(node.args[0], {})[node.attr] = node

    def opaque_step(self, node: Node, args: list[Buffer]) -> Step:
        outputs = [buffer.resolved() for buffer in self.outputs_of[node]]
        if node.op == "dot":
            buffers = [self.buffers[node].resolved(), *args[: len(args) - node.attr.adds]]
            return steps.Multiply(node.attr, tile_product(node.attr, self.machine), buffers)
        if node.op == "barrier":
            return steps.Barrier(args)
        if node.op == "host":
            return steps.External(self.callbacks[node], args + outputs, outputs)
        if node.op == "foreign":
            return steps.External(node.attr[0], args, outputs)
        for buffer in outputs:
            buffer.carried = True
        if node.op == "cond":
            return steps.Branch(
                args[0],
                [self._nested(block, outputs).steps(list(outputs)) for block in node.attr.blocks],
                node.block.depth,
            )
        (block,), length = node.attr.blocks, node.attr.length
        counter = self.buffers[block.counter] = Buffer("i64", 1, block, "registers")
        planner = self._nested(block, outputs)
        body = planner.steps(list(outputs))
        tasks = _loop_tasks(body, length) if node.attr.independent else 1
        return steps.Loop(body, counter, length, outputs[0] if length is None else None, tasks, planner.swaps)

    def _nested(self, block: Block, carries: list[Buffer]) -> BlockPlanner:
        self.buffers.update(zip(block.params, carries, strict=True))
        return BlockPlanner(self, block)


def _loop_tasks(body: list[Step], length: int) -> int:
    """Among how many tasks to share the independent steps of a loop. A few large steps are each shared out instead."""
    inside = list(steps.all_steps(body))
    if any(isinstance(step, steps.External) and isinstance(step.target, int) for step in inside):
        return 1  # Python is called only from the caller's thread
    cycles = sum(step.cycles for step in body)
    if length < 8 and 2 * sum(step.cycles for step in body if step.parallel) > cycles:
        return 1
    wanted = sizes.scaled(float(length) * cycles / TASK_CYCLES, length)
    return sizes.larger(1, sizes.smaller(length, sizes.smaller(wanted, MAX_TASKS)))


def make_plan(nodes: list[Node], graph: Graph, machine: Machine, donated: Sequence[int] = ()) -> Plan:
    """The plan for a graph's live nodes. The memory of the donated inputs may be used for anything."""
    homes = [Buffer(x.dtype, x.size, graph.main, "output", n) for n, x in enumerate(graph.main.results)]
    program = BlockPlanner(Planner(nodes, graph, machine, donated), graph.main).steps(homes)
    return Plan(program, homes, *plan_memory(program), graph.variables, list(graph.conditions))
