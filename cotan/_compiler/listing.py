"""Graphs and plans as text. A graph's text is also the key of its code, so it holds all that the code depends on."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cotan._compiler import elements, steps
from cotan._compiler import index as ix
from cotan._compiler.graph import Block, Graph, Node
from cotan._compiler.kernel import Kernel, Op
from cotan._compiler.lower import INLINED_DATA
from cotan._compiler.steps import Buffer, Plan, Step


def report(stage: str, text: str) -> None:
    print(f"--- {stage} ---\n{text}", file=sys.stderr)


def graph_text(nodes: list[Node], graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate(nodes)}
    blocks: dict[Block, int] = {graph.main: 0}

    def listed(items: Sequence[Any]) -> str:
        return " ".join([names.get(node, "_") for node in items])

    def block_text(block: Block) -> str:
        number, given = blocks.setdefault(block, len(blocks)), listed([block.counter, *block.params])
        return f"block {number}: {given} -> {listed(block.results)}; effects {listed(block.effects)}"

    lines = []
    for node in nodes:
        attr = node.attr
        if node.op == "data":
            attr = attr.tobytes().hex() if node.size <= INLINED_DATA else None
        elif node.op == "host":
            attr = attr[1:]
        elif node.op in ("loop", "cond"):
            attr = *attr[1:], *map(block_text, attr.blocks)
        place = blocks.setdefault(node.block, len(blocks))
        lines.append(
            f"{place}| {names[node]}: {node.dtype}{list(node.shape)} = {node.op} "
            f"{listed(node.args)} {'' if attr is None else attr}"
        )
    inputs = " ".join([f"{x.dtype}{list(x.shape)}" for x in graph.main.params])
    conditions = [f"valid if {least} <= {most}" for least, most in graph.conditions]
    return "\n".join([f"inputs {inputs}", *conditions, *lines, block_text(graph.main)])


def _op_text(op: Op, buffers: Sequence[str]) -> str:
    args = " ".join(f"v{n}" for n in op.args)
    if op.name == "load":
        return f"{buffers[op.attr[0]]}[{ix.show(op.attr[1])}]" + (f" if {args}" if args else "")
    if op.name == "const":
        return str(elements.from_bits(op.attr, op.dtype))
    if op.name == "within":
        return f"{ix.show(op.attr[0])} in range({op.attr[1]})"
    return ix.show(op.attr) if op.name == "index" else f"{op.name} {args} {'' if op.attr is None else op.attr}".rstrip()


def kernel_lines(kernel: Kernel, buffers: Sequence[str]) -> Iterator[str]:
    for number, op in enumerate(kernel.ops):
        yield f"  v{number} = {_op_text(op, buffers)}"
    for write in kernel.writes:
        guard = "" if write.guard is None else f" if v{write.guard}"
        yield f"  {buffers[write.slot]}[{ix.show(write.position)}] {write.combine or ''}= v{write.value}{guard}"


def _call_lines(call: steps.Call, name: Callable[[Buffer], str]) -> Iterator[str]:
    kernel, schedule, buffers = call.kernel, call.schedule, list(map(name, call.buffers))
    loops = [f"i{n}<{kernel.extents[n]}" + f" by {schedule.lanes}" * (n == schedule.vector) for n in schedule.order]
    yield f"kernel {', '.join(loops)} ({call.cycles:.0f} cycles)" if loops else "inline"
    yield from kernel_lines(kernel, buffers)


def _step_lines(step: Step, name: Callable[[Buffer], str]) -> Iterator[str]:
    inner: Sequence[Sequence[Step]] = step.blocks()
    if isinstance(step, steps.Call):
        yield from _call_lines(step, name)
    elif isinstance(step, steps.Tiles):
        inner = [step.calls]
        yield f"tiles of {step.tile} in {step.units} rows, {step.tasks} tasks"
    elif isinstance(step, steps.Multiply):
        yield f"product {' '.join(map(name, step.buffers))} {step.product} {step.tiles}"
    elif isinstance(step, steps.Loop):
        yield f"loop {step.length if step.test is None else 'while ' + name(step.test)}, {step.tasks} tasks"
    elif isinstance(step, steps.Branch):
        yield f"branch on {name(step.index)}"
    else:
        yield (
            f"call {step.target} {' '.join(map(name, step.buffers))}" if isinstance(step, steps.External) else "barrier"
        )
    for number, block in enumerate(inner):
        if number:
            yield "else"
        yield from ("  " + line for nested in block for line in _step_lines(nested, name))


def plan_text(plan: Plan) -> str:
    names: dict[Buffer, str] = {}

    def name(buffer: Buffer) -> str:
        given = buffer.place in ("input", "constant", "output")
        return names.setdefault(buffer, f"{buffer.place}{buffer.offset if given else len(names)}")

    lines = [line for step in plan.steps for line in _step_lines(step, name)]
    return "\n".join([*lines, f"arena {plan.arena} bytes, and {plan.thread_scratch} for each thread"])
