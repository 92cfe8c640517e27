"""From a graph to a device plan. The shared planner makes the kernels, which are then grouped into launches."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cotan._backends.cuda import plan
from cotan._backends.cuda.fusion import Fusion
from cotan._backends.cuda.grouping import Branch, Group, Loop, grouped
from cotan._backends.cuda.launching import BlockProgram, block_program
from cotan._backends.cuda.merging import MergePass
from cotan._backends.cuda.rewriting import with_plain_updates
from cotan._backends.cuda.work import Work, by_reduction, copying
from cotan._compiler import index as ix
from cotan._compiler import lower, planning, steps
from cotan._compiler.graph import Block, Graph, Node, has_array_starts
from cotan._compiler.memory import plan_memory
from cotan._compiler.schedule import Machine
from cotan._compiler.steps import Buffer, Step

# What the shared passes are told. It makes a batched `while` run as blocks of 32 or 64 lanes.
MACHINE = Machine(vector_bytes=64, registers=32, threads=1)


def may_clash(update: Node) -> bool:
    """Whether two of an update's elements might go to one place."""
    repeats = any(size > 1 and not stride for size, stride in zip(update.args[1].shape, update.attr.layout.strides))
    return repeats or has_array_starts(update)


def _cuts(node: Node) -> Sequence[int]:
    """The weights at which a reduction's domain changes between summed and kept axes."""
    if node.op != "reduce" or lower.is_short_reduction(node):
        return ()
    shape, kept = node.args[0].shape, iter(ix.row_major(node.shape))
    strides = [0 if axis in node.attr[1] else next(kept) for axis in range(len(shape))]
    return ix.row_major(ix.merge_axes(shape, strides)[0])


class _Outside(Step):
    """A product, a library's routine or a callback."""

    def __init__(self, node: Node, buffers: list[Buffer], writes: Sequence[Buffer]) -> None:
        self.node, self.buffers, self.reads, self.writes = node, buffers, set(buffers), set(writes)


class _BlockPlanner(planning.BlockPlanner):
    planner: "_Planner"

    def _kind(self, node: Node) -> str:
        kind = super()._kind(node)
        if kind == "unrolled" and self.planner.any_size and not self.block.repeats and node.size > 1:
            kind = "loops"
        return "scatter" if kind == "loops" and node.op == "update" and may_clash(node) else kind

    def steps(self, homes: list[Buffer]) -> list[Step]:
        for node in self.ordering:
            self._add(node)
        copies: list[Any] = self.deliver(homes)
        found = [step for position, task in enumerate(self.tasks) if task.nodes for step in self._steps(position)]
        return found + [Work(copy.kernel, copy.buffers) for copy in copies]

    def _steps(self, position: int) -> Sequence[Step]:
        task, stored = self.tasks[position], self.fusion.stored

        def resolved(x: Node) -> Buffer:
            return self.buffer(x).resolved()

        if task.kind == "opaque":
            return [self.planner.opaque_step(task.nodes[0], list(map(resolved, task.nodes[0].args)))]
        if not task.size:
            return []
        if task.kind == "unrolled":
            return [Work(*lower.lower_unrolled(task.nodes[0], stored, resolved))]
        later = {x for x in task.writes if max(self.last_read.get(x, -1), self.last_write[x]) > position}
        roots = [(x, self.buffer(x) in later) for x in task.nodes]
        kernel, buffers = lower.lower_loops(roots, stored, resolved, [cut for x in task.nodes for cut in _cuts(x)])
        if not kernel.writes:
            return []
        return by_reduction(kernel if task.kind == "scatter" else with_plain_updates(kernel), buffers)


class _Planner(planning.Planner):
    fusion_type, any_size = Fusion, False

    def opaque_step(self, node: Node, args: list[Buffer]) -> Step:
        outputs = [buffer.resolved() for buffer in self.outputs_of[node]]
        if node.op == "dot":
            out = self.buffers[node].resolved()
            return _Outside(node, [out, *args[:2]], [out])
        if node.op == "foreign" and isinstance(node.attr[0], MergePass):
            return node.attr[0].work(args)
        if node.op in ("host", "foreign"):
            return _Outside(node, args + outputs * (node.op == "host"), outputs)
        if node.op == "barrier":
            return steps.Barrier(args)
        for buffer in outputs:
            buffer.carried = True
        if node.op == "cond":
            branches = [self._nested(block, outputs).steps(list(outputs)) for block in node.attr.blocks]
            return Branch(args[0], branches, node.attr.blocks)
        (block,), length = node.attr.blocks, node.attr.length
        counter = self.buffers[block.counter] = Buffer("i64", 1, block)
        planner = self._nested(block, outputs)
        body = planner.steps(list(outputs))
        swaps = [copying(*swap.buffers) for swap in planner.swaps]
        return Loop(body, counter, length, outputs[0] if length is None else None, swaps, node.attr.independent)

    def _nested(self, block: Block, carries: list[Buffer]) -> _BlockPlanner:
        self.buffers.update(zip(block.params, carries, strict=True))
        return _BlockPlanner(self, block)


def _launches(program: Sequence[Step]) -> list[Step]:
    """The steps at every depth, with the copies that end loops whose carries trade places."""
    return [x for step in steps.all_steps(program) for x in (step, *getattr(step, "swaps", ()))]


class Launches:
    """A program's steps, the block program of each group among them, and its memory."""

    def __init__(self, nodes: list[Node], graph: Graph, donated: Sequence[int], any_size: bool) -> None:
        planner = _Planner(nodes, graph, MACHINE, donated)
        planner.any_size, self.callbacks = any_size, planner.callbacks
        self.outputs = [Buffer(x.dtype, x.size, graph.main, "output", n) for n, x in enumerate(graph.main.results)]
        self.steps = grouped(_BlockPlanner(planner, graph.main).steps(self.outputs), graph.main)
        users: Counter[Any] = Counter()
        for step in _launches(self.steps):
            users.update([getattr(step, "test", None) or getattr(step, "index", None)])
            users.update(() if step.blocks() else step.reads | step.writes)
        self.programs: dict[Step, BlockProgram] = {}
        for step in _launches(self.steps):
            if isinstance(step, Group):
                local = {x for x in step.writes if users[x] == 1 and not x.place and x.block.depth >= step.block.depth}
                self.programs[step] = block_program(step, local)
        self.arena = plan_memory(self.steps, lambda nbytes: nbytes + -nbytes % plan.ALIGNMENT)[0]

    def device_steps(self, launch: Callable[[BlockProgram, tuple[plan.Memory, ...]], plan.Launch]) -> tuple[Any, ...]:
        def block(items: Sequence[Any], traded: Mapping[Buffer, Buffer]) -> tuple[plan.Step, ...]:
            return tuple(made for item in items for made in convert(item, traded))

        def convert(step: Any, traded: Mapping[Buffer, Buffer]) -> Sequence[plan.Step]:
            def memory(buffer: Buffer) -> plan.Memory:
                buffer = traded.get(buffer, buffer)
                return plan.Memory(buffer.place, buffer.offset, buffer.nbytes)

            if isinstance(step, Group):
                return [launch(self.programs[step], tuple(map(memory, step.buffers)))]
            if isinstance(step, _Outside):
                return [self._external(step.node, tuple(map(memory, step.buffers)))]
            if isinstance(step, Branch):
                return [plan.Branch(memory(step.index), tuple(block(items, traded) for items in step.branches))]
            if not isinstance(step, Loop):
                return []
            body = block(step.body, traded)
            if not step.swaps:
                return [plan.Loop(body, step.length, None if step.test is None else memory(step.test))]
            # Carries trade memory with their next values, so a pass of the plan's loop is two steps: there and back.
            pairs = [pair for swap in step.swaps for pair in (swap.buffers, swap.buffers[::-1])]
            back = block(step.body, {**traded, **{a: traded.get(b, b) for a, b in pairs}})
            passes, odd = divmod(step.length or 0, 2)
            return [plan.Loop(body + back, passes, None), *(body + block(step.swaps, traded)) * odd]

        return block(self.steps, {})

    def _external(self, node: Node, memory: tuple[plan.Memory, ...]) -> plan.Step:
        if node.op == "host":
            return plan.Callback(self.callbacks[node], memory[: len(node.args)], memory[len(node.args) :])
        if node.op == "foreign":
            return plan.LibraryCall(node.attr[0], memory, node.attr[1])
        out, left, right = (matrices._replace(memory=given) for matrices, given in zip(node.attr, memory))
        return node.attr._replace(out=out, left=left, right=right)
