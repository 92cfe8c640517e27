"""Which nodes are stored. Every other node is computed inside the kernels that use it."""

from typing import Any

from cotan._compiler.graph import IN_MEMORY, Block, Graph, Node, base, has_array_starts, is_reshape
from cotan._compiler.kernel import cost_of
from cotan._compiler.lower import is_short_reduction

OPAQUE = frozenset(("dot", "loop", "cond", "host", "foreign", "barrier"))  # they take whole buffers
SMALL = 16  # elements up to which an array may live in registers
_MAX_COST, MAX_DEPTH = 600, 40  # of one fused expression
_GATHER = 12  # cycles
LONG_WAIT = 60  # nodes
# How the kernels reach a node, when it is not by one path from one kernel.
SHARED, REPEATED = "shared", "repeated"
# The nodes in memory that something reads, each with whether it is read only at the position being computed.
Reads = dict[Node, bool]


def _is_free(node: Node) -> bool:
    return node.op in ("const", "iota") or (node.op == "view" and not has_array_starts(node))


def _must_store(node: Node) -> bool:
    return node.op in OPAQUE or node.op in ("update", "copy") or (node.op == "reduce" and not is_short_reduction(node))


def _keeps_position(node: Node, number: int) -> bool:
    """Whether a node reads its argument at the very position that it loops over."""
    arg = node.args[number]
    if node.op == "view":
        return is_reshape(node) if number == 0 else arg.size == node.size
    if node.op == "update":
        return number > 0 and arg.size == node.args[1].size
    if node.op == "reduce":
        return not is_short_reduction(node)
    return node.op != "pad" and node.op not in OPAQUE and arg.size == node.size


def _repeats(node: Node, number: int) -> bool:
    """Whether computing a node once would compute an element of its argument many times."""
    arg = node.args[number]
    if arg.block is not node.block:
        return True
    if node.op == "view" and number == 0:
        return node.size > arg.size or any(
            size > 1 and not stride for size, stride in zip(node.shape, node.attr.strides)
        )
    return arg.size == 1 and (node.args[1] if node.op == "update" else node).size > 1


class Fusion:
    """`stored` holds the chosen nodes, `reads` what computing a node reads, and `cost` its cycles for each vector."""

    def __init__(self, nodes: list[Node], graph: Graph) -> None:
        self.stored: set[Node] = set()
        self.reads: dict[Node, Reads] = {}
        self.cost: dict[Node, int] = {}
        self.tasks: dict[Block, list[Node]] = {}  # the stored nodes of each block, in order
        self._last_use: dict[Node, int] = {}
        self._depth: dict[Node, int] = {}
        self._stored_late = False

        blocks = [graph.main, *(block for node in nodes if node.op in ("loop", "cond") for block in node.attr.blocks)]
        self._needed = {base(result) for block in blocks for result in block.results}
        self._needed.update(base(arg) for node in nodes if node.op in OPAQUE for arg in node.args)
        self._overwritten = {base(node.args[0]) for node in nodes if node.op == "copy" and node.attr == "owned"}
        reach = self._find_reach(nodes)
        computed = [node for node in nodes if node.op not in IN_MEMORY]
        for node in computed:
            self._decide(node, reach.get(node))
        # Whatever had counted on recomputing a node that an update then stored will read it instead.
        for node in computed if self._stored_late else ():
            self._measure(node)
        for tasks in self.tasks.values():
            tasks.sort(key=lambda node: node.id)

    def _find_reach(self, nodes: list[Node]) -> dict[Node, Any]:
        """From the outputs back: how kernels would reach each node, if every node with several paths were stored."""
        reach: dict[Node, Any] = {}
        for node in reversed(nodes):
            path = reach.get(node)
            if _must_store(node) or node in self._needed or (path in (SHARED, REPEATED) and not _is_free(node)):
                path = (node, None)
            last_use = self._last_use.get(node, node.id) if _is_free(node) else node.id
            for number, arg in enumerate(node.args):
                self._last_use[arg] = max(last_use, self._last_use.get(arg, 0))
                via = path
                if _repeats(node, number):
                    via = REPEATED
                elif type(path) is tuple and not _keeps_position(node, number):
                    via = (path[0], node)
                before = reach.setdefault(arg, via)
                if before != via and before != REPEATED:
                    reach[arg] = via if via == REPEATED else SHARED
        return reach

    def _is_in_memory(self, node: Node) -> bool:
        return node.op in IN_MEMORY or node in self.stored

    def _measure(self, node: Node) -> None:
        reads: Reads = {}
        cost = depth = 0
        for number, arg in enumerate(node.args):
            same = _keeps_position(node, number)
            if self._is_in_memory(arg):
                reads[arg] = same and reads.get(arg, True)
                continue
            for leaf, flag in self.reads[arg].items():
                reads[leaf] = same and flag and reads.get(leaf, True)
            if arg not in node.args[:number]:
                cost, depth = cost + self.cost[arg], max(depth, self._depth[arg])
        if node.op == "reduce" and is_short_reduction(node):
            cost = (cost + 1) * (node.args[0].size // node.size)
        elif node.op == "view":
            cost += _GATHER * has_array_starts(node)
        elif node.op != "copy":
            cost += cost_of(node.op, node.attr) + 2 * (node.op == "pad")
        if node.op in ("loop", "cond"):
            for block in node.attr.blocks:
                inner = [leaf for task in self.tasks.get(block, ()) for leaf in self.reads[task]]
                outer = [x for x in (*inner, *map(base, block.results)) if x.block.depth <= node.block.depth]
                reads.update(dict.fromkeys(outer, False))
        self.reads[node], self.cost[node], self._depth[node] = reads, cost, depth + 1

    def _store(self, node: Node) -> None:
        self.stored.add(node)
        self.tasks.setdefault(node.block, []).append(node)

    def _decide(self, node: Node, reach: Any) -> None:
        if node.op == "update":
            self._separate_from_target(node)
        self._measure(node)
        if _must_store(node) or node in self._needed or self._is_worth_storing(node, reach):
            self._store(node)

    def _separate_from_target(self, update: Node) -> None:
        """Store what an update computes from its own target, so that the target can then change in place."""
        target = base(update.args[0].args[0])
        for arg in update.args[1:]:
            arg = base(arg)
            if not self._is_in_memory(arg) and target in self.reads[arg]:
                self._store(arg)
                self._stored_late = True
        for arg in filter(is_reshape, update.args[1:]):
            self._measure(arg)

    def _is_worth_storing(self, node: Node, reach: Any) -> bool:
        cost, reads = self.cost[node], self.reads[node]
        if is_reshape(node) or node.op in ("const", "iota"):
            return False
        if node.op == "view" and node.args[0] in self._overwritten and 4 * node.size <= node.args[0].size:
            return True  # reading it later would force a copy of the whole source
        if cost > _MAX_COST or self._depth[node] > MAX_DEPTH:
            return True
        if _is_free(node) or reach not in (SHARED, REPEATED):
            return False
        if node.size <= SMALL or node.op == "pad":
            return True
        inputs = sum(leaf.nbytes for leaf in reads)
        if 8 * inputs <= node.nbytes:
            return cost > (3 if reach == REPEATED else 12)
        if reach == REPEATED:
            # Narrow numbers are quicker to read and widen each time than to read wide.
            return cost > 3 or 3 * inputs > 2 * node.nbytes or node.nbytes < 64 << 10
        # Recomputing must not keep more memory in use than storing would.
        middle = (node.id + self._last_use[node]) // 2
        keeps_nothing = 4 * sum(leaf.nbytes for leaf in reads if self._last_use.get(leaf, 0) <= middle) <= node.nbytes
        if cost <= 8:
            return inputs > (2.25 if keeps_nothing else 1.25) * node.nbytes
        # A large value that waits long for its last use, as a residual does, would go out to main memory and back.
        waits = node.nbytes >= 2 << 20 and self._last_use[node] > node.id + LONG_WAIT
        return not (waits and cost <= 48 and keeps_nothing and inputs <= 1.25 * node.nbytes)
