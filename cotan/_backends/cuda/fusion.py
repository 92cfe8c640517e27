"""Where a GPU, for which arithmetic is cheaper and memory dearer, stores other nodes than a CPU would."""

from collections import Counter
from typing import Any

from cotan._backends.cuda.launching import SHARED_BYTES
from cotan._compiler import fusion
from cotan._compiler.graph import Graph, Node, base

_CACHED_BYTES = 8 << 20
_RECOMPUTED = 80  # instructions that take no longer than storing and loading one element


class Fusion(fusion.Fusion):
    def __init__(self, nodes: list[Node], graph: Graph) -> None:
        self._uses = Counter(arg for node in nodes for arg in node.args)
        super().__init__(nodes, graph)

    def _is_quicker_again(self, node: Node) -> bool:
        """Whether a value would go out to main memory and back, and costs less to work out again from its inputs."""
        if node.nbytes < _CACHED_BYTES or node.op in ("pad", "view") or self.cost[node] > _RECOMPUTED:
            return False
        waits = self._last_use[node] > node.id + fusion.LONG_WAIT
        is_wide = node.nbytes // node.size * node.shape[-1] > SHARED_BYTES  # or else a block could keep its rows
        return (waits or is_wide) and sum(leaf.nbytes for leaf in self.reads[node]) <= 1.1 * node.nbytes

    def _is_worth_storing(self, node: Node, reach: Any) -> bool:
        if not super()._is_worth_storing(node, reach):
            return False
        if reach == fusion.SHARED and self._depth[node] < fusion.MAX_DEPTH and self._is_quicker_again(node):
            return False
        if node.op in ("from_bfloat16", "from_float16") and node.size > fusion.SMALL:
            (narrow,) = node.args
            if self._is_in_memory(base(narrow)):
                return False
            if narrow.op.startswith("to_") and self._uses[narrow] == 1:
                self._store(narrow)  # which is half the size
                self._measure(node)
                return False
        return True
