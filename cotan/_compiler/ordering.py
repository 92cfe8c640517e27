"""The order of a block's stored nodes: as written, except that a value is read before it is overwritten."""

from collections.abc import Iterator

from cotan._compiler.fusion import Fusion
from cotan._compiler.graph import IN_MEMORY, Block, Node, base

_LOOKAHEAD = 256  # nodes that may be moved ahead of one


class Ordering:
    """Yields the nodes to compute. An owned copy of something in memory is left to the node that takes it."""

    def __init__(self, block: Block, fusion: Fusion) -> None:
        self.block, self.fusion = block, fusion
        self.done: set[Node] = set()
        self.tasks = [node for node in fusion.tasks.get(block, ()) if not self.is_deferred(node)]
        self.readers: dict[Node, list[Node]] = {}
        self._needs: dict[Node, list[Node]] = {}
        for node in self.tasks:
            sources = {self.source(leaf) for leaf in fusion.reads[node]}
            for source in sources:
                self.readers.setdefault(source, []).append(node)
            producers = [x.args[0] if x.op == "result" else x for x in sources]
            self._needs[node] = [x for x in producers if x.block is block and x.op not in IN_MEMORY]
        for earlier, later in zip(block.effects, block.effects[1:]):
            self._needs[later].append(earlier)
        self.replaces = {base(result): param for result, param in zip(block.results, block.params) if block.parent}

    def is_deferred(self, node: Node) -> bool:
        if node.op != "copy" or node.attr != "owned":
            return False
        return base(node.args[0]).op in IN_MEMORY or base(node.args[0]) in self.fusion.stored

    def source(self, node: Node) -> Node:
        return base(node.args[0]) if self.is_deferred(node) else node

    def _prerequisites(self, node: Node, avoiding: Node) -> list[Node]:
        """`node` and what it still waits for, in order; nothing if that includes `avoiding`."""
        found, pending = {node}, [node]
        while pending:
            current = pending.pop()
            if current is avoiding or len(found) > _LOOKAHEAD:
                return []
            fresh = set(self._needs[current]) - found - self.done
            found |= fresh
            pending.extend(fresh)
        return sorted(found, key=lambda x: x.id)

    def __iter__(self) -> Iterator[Node]:
        for node in self.tasks:
            if node in self.done:
                continue
            overwritten = [self.source(arg) for arg in node.args if self.is_deferred(arg)]
            if node in self.replaces:
                overwritten.append(self.replaces[node])
            for reader in (reader for value in overwritten for reader in self.readers.get(value, ())):
                for earlier in self._prerequisites(reader, node) if reader not in self.done else ():
                    self.done.add(earlier)
                    yield earlier
            self.done.add(node)
            yield node
