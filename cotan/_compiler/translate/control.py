"""Rules for calls, loops, branches, and the operations that the compiler does not look inside."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from cotan._compiler import index as ix
from cotan._compiler import sizes
from cotan._compiler.fusion import SMALL
from cotan._compiler.graph import IN_MEMORY, Block, Control, Graph, Layout, Node, Update
from cotan._compiler.translate.walker import Parts, Walker, rule, shape_of
from cotan._core import dtypes
from cotan._core.jaxpr import JaxprEqn, Literal
from cotan._core.lists import split_list
from cotan._core.typing import Shape
from cotan.lax._arithmetic import add_p

_NOT_LANE_WISE = IN_MEMORY | {"view", "iota", "pad", "update", "reduce", "dot", "copy"}


def _flat(values: Iterable[Parts]) -> list[Node]:
    return [part for parts in values for part in parts]


def _grouped(nodes: Iterable[Node], like: Iterable[Parts]) -> list[Parts]:
    remaining = iter(nodes)
    return [tuple(itertools.islice(remaining, len(parts))) for parts in like]


def _block(graph: Graph, initial: Sequence[Node], body: Callable[[Block], Sequence[Node]], is_loop: bool) -> Block:
    block = graph.enter(is_loop)
    block.counter = graph.fresh("param", (), (), "i64") if is_loop else None
    block.params = [graph.fresh("param", (), x.shape, x.dtype, n) for n, x in enumerate(initial)]
    graph.leave(body(block))
    return block


def _run(graph: Graph, control: Control, initial: Sequence[Node], *index: Node) -> list[Node]:
    """The final carries of a loop or, given an index, of a branch."""
    node = graph.fresh("cond" if index else "loop", (*index, *map(graph.owned, initial)), (), "bool", control)
    for block in control.blocks:
        block.owner = node
    if any(block.effects for block in control.blocks):
        graph.block.effects.append(node)
    return [graph.fresh("result", (node,), x.shape, x.dtype, n) for n, x in enumerate(initial)]


def _empty(w: Walker, aval: Any, *leading: int) -> Parts:
    return tuple(w.graph.fresh("empty", (), (*leading, *shape_of(aval)), part.dtype) for part in w.zeros(aval))


@rule("jit", "custom_jvp_call", "custom_vjp_call")
def _call(w: Walker, eqn: JaxprEqn, *args: Parts) -> list[Parts]:
    return w.walk(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)


def _counters(jaxpr: Any, skipped: int, initial: Sequence[Parts]) -> Iterator[tuple[int, int]]:
    """The carries that are integers to which each step adds a constant, and that constant."""
    sums = {eqn.outvars[0]: eqn.invars for eqn in jaxpr.eqns if eqn.primitive is add_p}
    for number, (before, after) in enumerate(zip(jaxpr.invars[skipped : skipped + len(initial)], jaxpr.outvars)):
        if after in sums and not before.aval.shape and before.aval.dtype in (dtypes.int32, dtypes.int64):
            if sums[after][0] is before and type(step := sums[after][1]) is Literal:
                yield number, int(step.val)


@rule("scan")
def _scan(w: Walker, eqn: JaxprEqn, *args: Parts) -> list[Parts]:
    graph, jaxpr, length = w.graph, eqn.params["jaxpr"], sizes.of(eqn.params["length"])
    consts, initial, xs = split_list(args, eqn.params["num_consts"], eqn.params["num_carry"])
    if length == 0:
        return initial + [w.zeros(var.aval) for var in eqn.outvars[len(initial) :]]
    graph.require(1, length)
    state = initial + [_empty(w, aval, length) for aval in jaxpr.out_avals[len(initial) :]]

    def row(x: Node) -> Layout:
        return Layout(ix.row_major(x.shape)[1:], 0, ((x.size // length, length - 1),))

    def step(carries: Sequence[Node], at: Node) -> list[Node]:
        carried, stacks = split_list(_grouped(carries, state), len(initial))
        slices = [tuple(graph.view(part, part.shape[1:], row(part), [at]) for part in x) for x in xs]
        carried, ys = split_list(w.walk(jaxpr, consts + carried + slices), len(initial))
        pairs = zip(_flat(stacks), _flat(ys))
        return _flat(carried) + [graph.update(stack, y, Update(row(stack)), [at]) for stack, y in pairs]

    def body(block: Any) -> list[Node]:
        block.counter.span = (0, graph.const(length - 1, "i64").span[1])
        carries = _grouped(block.params, state)
        for number, stride in _counters(jaxpr, len(consts), initial):
            (first,) = initial[number]
            moved = graph.apply("mul", graph.convert(block.counter, first.dtype), graph.const(stride, first.dtype))
            carries[number] = (graph.apply("add", moved, first),)
        backwards = graph.apply("sub", graph.const(length - 1, "i64"), block.counter)
        return step(_flat(carries), backwards if eqn.params["reverse"] else block.counter)

    if length == 1:
        return _grouped(step(_flat(state), graph.const(0, "i64")), state)
    control = Control((_block(graph, _flat(state), body, True),), length, not initial and not jaxpr.effects)
    return _grouped(_run(graph, control, _flat(state)), state)


def _repeat_while(graph: Graph, initial: Sequence[Node], test: Callable[..., Node], step: Callable[..., Any]) -> Any:
    """A while loop. Its test is carried, so that it is one block; lanes whose test has failed keep their values."""

    def with_tests(carries: Sequence[Node]) -> list[Node]:
        active = test(carries)
        # Booleans are stored as bytes, which would have to be packed and unpacked at every step.
        return [graph.reduce(active, range(len(active.shape)), "or"), graph.convert(active, "i32"), *carries]

    def body(block: Block) -> list[Node]:
        _, active, *old = block.params
        new = step(old)
        if active.shape:
            new = [
                graph.apply("select", graph.broadcast(graph.convert(active, "bool"), x.shape), x, y)
                for x, y in zip(new, old)
            ]
        return with_tests(new)

    state = with_tests(initial)
    return _run(graph, Control((_block(graph, state, body, True),)), state)[2:]


def _lane_wise(graph: Graph, initial: Sequence[Node], function: Callable[..., Any]) -> Callable[..., Any] | None:
    """`function` for a slice of the lanes, if it treats each element of its arguments by itself."""
    shape, first = initial[0].shape, len(graph.nodes)
    block = _block(graph, initial, lambda block: function(block.params), True)
    inside = [node for node in graph.nodes[first:] if node.block is block and node.op != "param"]
    if block.effects or any(node.op in _NOT_LANE_WISE or node.shape != shape for node in inside):
        return None

    def on_slice(carries: Sequence[Node], take: Callable[[Node], Node]) -> list[Node]:
        copies = dict(zip(block.params, carries))
        for node in inside:
            args = [copies.get(x) or take(x) for x in node.args]
            copies[node] = graph.apply(node.op, *args, dtype=node.dtype, attr=node.attr)
        return [copies.get(x) or take(x) for x in block.results]

    return on_slice


def _repeat_in_slices(
    graph: Graph, width: int, initial: Sequence[Node], test: Callable[..., Any], step: Callable[..., Any]
) -> Any:
    """A batched while loop as one loop for each slice of the lanes, so that few lanes wait for the slowest."""
    layout = Layout((1,), 0, ((1, initial[0].size - width),))

    def body(block: Any) -> list[Node]:
        start = [graph.apply("mul", block.counter, graph.const(width, "i64"))]

        def take(x: Node) -> Node:
            return graph.view(x, (width,), layout, start) if x.shape else x

        first = [take(x) for x in initial]
        finals = _repeat_while(graph, first, lambda xs: test(xs, take)[0], lambda xs: step(xs, take))
        return [graph.update(whole, x, Update(layout), start) for whole, x in zip(block.params, finals)]

    wholes = [graph.fresh("empty", (), x.shape, x.dtype) for x in initial]
    return _run(graph, Control((_block(graph, wholes, body, True),), -(-initial[0].size // width), True), wholes)


@rule("while")
def _while(w: Walker, eqn: JaxprEqn, *args: Parts) -> list[Parts]:
    graph, params = w.graph, eqn.params
    test_consts, step_consts, state = split_list(args, params["cond_nconsts"], params["body_nconsts"])
    initial, lanes = _flat(state), params["cond_jaxpr"].out_avals[0]

    def test(carries: Sequence[Node]) -> Node:
        return w.walk(params["cond_jaxpr"], test_consts + _grouped(carries, state))[0][0]

    def step(carries: Sequence[Node]) -> list[Node]:
        return _flat(w.walk(params["body_jaxpr"], step_consts + _grouped(carries, state)))

    width = w.machine.vector_bytes // (1 if len(initial) < 3 else 2)  # lanes whose state fits in registers
    is_wide = type(lanes.size) is int and lanes.size >= 4 * width
    if is_wide and not eqn.effects and all(x.shape == lanes.shape for x in initial):
        sliced_test = _lane_wise(graph, initial, lambda carries: [test(carries)])
        if sliced_test is not None and (sliced_step := _lane_wise(graph, initial, step)) is not None:
            return _grouped(_repeat_in_slices(graph, width, initial, sliced_test, sliced_step), state)
    return _grouped(_repeat_while(graph, initial, test, step), state)


def choose(graph: Graph, index: Node, shape: Shape, dtype: str, ways: Sequence[Callable[[], Node]]) -> Node:
    """An array that is computed in one of several ways."""
    initial = [graph.fresh("empty", (), shape, dtype)]
    blocks = tuple(_block(graph, initial, lambda _, way=way: [way()], False) for way in ways)  # type: ignore[misc]
    return _run(graph, Control(blocks), initial, index)[0]


@rule("cond")
def _cond(w: Walker, eqn: JaxprEqn, index: Parts, *operands: Parts) -> list[Parts]:
    graph, branches = w.graph, eqn.params["branches"]
    choice = graph.apply("clamp", index[0], dtype="i64", attr=len(branches) - 1)
    if index[0].op == "const" and index[0].attr < len(branches):
        return w.walk(branches[index[0].attr], operands)
    # An operand that some branch returns as it is becomes the result's memory, so the others can update it in place.
    passed: dict[int, int] = {}
    for branch in branches:
        positions = {var: position for position, var in enumerate(branch.invars) if sizes.of(var.aval.size) > SMALL}
        for n, atom in enumerate(branch.outvars):
            if atom in positions and n not in passed and positions[atom] not in passed.values():
                passed[n] = positions[atom]
    state = [operands[passed[n]] if n in passed else _empty(w, var.aval) for n, var in enumerate(eqn.outvars)]

    def block_for(branch: Any) -> Block:
        def body(block: Block) -> list[Node]:
            args, params = list(operands), _grouped(block.params, state)
            for n, position in passed.items():
                args[position] = params[n]
            return _flat(w.walk(branch, args))

        return _block(graph, _flat(state), body, False)

    return _grouped(_run(graph, Control(tuple(map(block_for, branches))), _flat(state), choice), state)


@rule("optimization_barrier")
def _barrier(w: Walker, eqn: JaxprEqn, *args: Parts) -> list[Parts]:
    graph = w.graph
    held = list(dict.fromkeys(x for x in _flat(args) if x.op != "const"))
    node = graph.fresh("barrier", map(graph.in_memory, held), (), "bool")
    results = {x: graph.fresh("result", (node,), x.shape, x.dtype, n) for n, x in enumerate(held)}
    return [tuple(results.get(part, part) for part in parts) for parts in args]


def _results(w: Walker, eqn: JaxprEqn, node: Node) -> list[Parts]:
    return [w.unpacked(w.stored("result", var.aval, n, (node,)), var.aval) for n, var in enumerate(eqn.outvars)]


@rule("host_call")
def _host_call(w: Walker, eqn: JaxprEqn, *args: Parts) -> list[Parts]:
    graph = w.graph
    signature = [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars]
    if any(type(aval.size) is not int for avals in signature for aval in avals):
        raise sizes.NeedsConstant("a callback is given arrays of symbolic size")
    node = graph.fresh(
        "host", [graph.in_memory(w.packed(x)) for x in args], (), "bool", (eqn.params["function"], *signature)
    )
    if eqn.effects:
        graph.block.effects.append(node)
    return _results(w, eqn, node)


@rule("foreign_call")
def _foreign_call(w: Walker, eqn: JaxprEqn, *args: Parts) -> list[Parts]:
    graph, written = w.graph, eqn.params["written"]
    operands = [(graph.owned if n in written else graph.in_memory)(w.packed(x)) for n, x in enumerate(args)]
    node = graph.fresh("foreign", operands, (), "bool", (eqn.params["function"], written))
    if eqn.effects:
        graph.block.effects.append(node)
    return _results(w, eqn, node)
