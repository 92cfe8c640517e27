"""Passes over a finished graph: dropping dead nodes and carries, and forming fused multiply-adds."""

from collections import Counter
from collections.abc import Iterator

from cotan._compiler.graph import Graph, Node, base


def _carry(owner: Node, number: int) -> Iterator[Node]:
    """Everything that belongs to one carry of a loop or a branch."""
    yield owner.args[number + (owner.op == "cond")]
    for block in owner.attr.blocks:
        yield block.params[number]
        yield block.results[number]


def _drop_unused(graph: Graph) -> list[Node]:
    """The nodes that an output or an effect depends on, in order. Loops and branches lose their other carries."""
    live: set[Node] = set()
    pending = [*graph.main.results, *graph.main.effects]
    while pending:
        node = pending.pop()
        if node in live:
            continue
        live.add(node)
        if node.op in ("loop", "cond"):
            if node.op == "cond":
                pending.append(node.args[0])
            elif node.attr.length is None:
                pending.extend(_carry(node, 0))
            for block in node.attr.blocks:
                pending.extend(block.effects)
            continue
        pending.extend(node.args)
        if node.op == "result" and node.args[0].op in ("loop", "cond"):
            pending.extend(_carry(node.args[0], node.attr))
        elif node.op == "param" and node.attr is not None:
            pending.extend(_carry(node.block.owner, node.attr))

    nodes = [node for node in graph.nodes if node in live]
    renumbered: dict[Node, list[int]] = {}
    for node in nodes:
        if node.op in ("loop", "cond"):
            kept = renumbered[node] = [n for n, param in enumerate(node.attr.blocks[0].params) if param in live]
            skipped = node.op == "cond"
            node.args = (*node.args[:skipped], *(node.args[n + skipped] for n in kept))
            for block in node.attr.blocks:
                block.params, block.results = [block.params[n] for n in kept], [block.results[n] for n in kept]
        elif node.op == "result" and node.args[0] in renumbered:
            node.attr = renumbered[node.args[0]].index(node.attr)
    return nodes


def _count_uses(nodes: list[Node], graph: Graph) -> Counter[Node]:
    uses = Counter(arg for node in nodes for arg in node.args)
    uses.update(graph.main.results)
    for node in nodes:
        if node.op in ("loop", "cond"):
            uses.update(result for block in node.attr.blocks for result in block.results)
    return uses


def _fuse_additions(nodes: list[Node], graph: Graph) -> list[Node]:
    """Fold a product that has no other use into the sum that takes it.

    Deciding this here, once, means that a value has the same bits in every kernel that recomputes it.
    """
    uses, absorbed, accumulating = _count_uses(nodes, graph), set(), []
    for node in nodes:
        if node.op not in ("add", "sub") or node.dtype[0] != "f":
            continue
        for position, term in enumerate(node.args):
            product, other = base(term), node.args[1 - position]
            if uses[term] > 1 or uses[product] > 1 or product.block is not node.block or term.size != node.size:
                continue
            if term.op == "mul":
                node.op = "fma" if node.op == "add" else ("fms", "fnma")[position]
                node.args = (*term.args, other)
            elif product.op == "dot" and node.op == "add" and other.op == "param" and other.size == node.size:
                # A loop that sums products adds each to its carry as the register tiles are stored.
                carry = Node("copy", (other,), node.shape, node.dtype, "owned", node.block)
                carry.id = node.id
                node.op, node.args, node.attr = "dot", (*product.args, carry), product.attr._replace(adds=True)
                accumulating.append(carry)
            else:
                continue
            absorbed |= {term, product}
            break
    return sorted([*accumulating, *(node for node in nodes if node not in absorbed)], key=lambda node: node.id)


def simplify(graph: Graph) -> list[Node]:
    """The nodes to compile, each after its arguments."""
    return _fuse_additions(_drop_unused(graph), graph)
