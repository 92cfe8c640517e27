"""Which operations, lines and named scopes of the user's program a step of a plan computes.

A node's `origin` is `(equation, its jaxpr, the origin of the equation that it is inside)`, or None.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cotan._compiler import steps
from cotan._compiler.graph import IN_MEMORY, Node
from cotan._compiler.steps import Plan, Step
from cotan._core.jaxpr import jaxprs_in_params

_NAMED_OPERATIONS = 4


class Place(NamedTuple):
    operation: str
    scope: str
    line: str  # "file:line (function)", or "" for a program that was loaded


class Description(NamedTuple):
    """`operations` are in the order of the program, and the line and scope that matter most come first."""

    operations: tuple[str, ...]
    scopes: tuple[str, ...]
    lines: tuple[str, ...]

    @property
    def name(self) -> str:
        shown = self.operations[-_NAMED_OPERATIONS:]
        return "..., " * (shown != self.operations) + ", ".join(shown)


def _has_lines_of_its_own(jaxpr: Any) -> bool:
    """A library's function is traced once, so all of its equations have the line of whoever called it first."""
    sources = (eqn.source_info for eqn in jaxpr.eqns)
    first = next(sources)
    return any(source != first for source in sources)


def _leaves(step: Step) -> Iterator[Step]:
    for inner in steps.all_steps([step]):
        yield from inner.calls if isinstance(inner, steps.Tiles) else () if inner.blocks() else (inner,)


class Origins:
    """Describes the steps of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._has_lines = functools.cache(_has_lines_of_its_own)
        computing = [leaf for step in plan.steps for leaf in _leaves(step) if leaf.nodes]
        self._stored = {node for step in steps.all_steps(plan.steps) for node in step.nodes}
        self._stored.update(node for leaf in computing for node in leaf.nodes)
        self._users = {buffer: leaf for leaf in reversed(computing) for buffer in leaf.reads}
        self._users |= {buffer: leaf for leaf in computing for buffer in leaf.writes}

    def _place(self, origin: Any) -> Place:
        chain = []
        while origin is not None:
            *link, origin = origin
            chain.append(link)
        scopes, source = [], None
        for eqn, jaxpr in reversed(chain):
            if eqn.source_info is not None:
                scopes.append(str(eqn.source_info.name_stack or ""))
                if source is None or self._has_lines(jaxpr):
                    source = eqn.source_info
            if next(jaxprs_in_params(eqn.params), None) is None:
                break  # the rest is this primitive's expansion
        return Place(eqn.primitive.name, "/".join(filter(None, scopes)), str(source or ""))

    def _computed(self, leaf: Step) -> set[Node]:
        """The nodes that a step stores, and those that are fused into them."""
        if not leaf.nodes:  # a copy or a fill, which is blamed on the step that it serves
            served = (self._users.get(buffer) for buffer in (*leaf.writes, *leaf.reads))
            return set(next((step.nodes for step in served if step is not None), ()))
        found, pending = set(leaf.nodes), list(leaf.nodes)
        while pending and isinstance(leaf, steps.Call):
            fused = {x for x in pending.pop().args if x not in self._stored and x.op not in IN_MEMORY} - found
            found |= fused
            pending.extend(fused)
        return found

    def describe(self, block: Sequence[Step]) -> Description:
        leaves = [leaf for step in block for leaf in _leaves(step)]
        nodes = sorted({node for leaf in leaves for node in self._computed(leaf)}, key=lambda node: node.id)
        # A constant is shared by all who need it, and a view is no work.
        working = [node for node in nodes if node.op not in ("const", "view")] or nodes
        places = [self._place(node.origin) for node in working if node.origin is not None]
        operations = dict.fromkeys(place.operation for place in places if any(leaf.nodes for leaf in leaves))
        scopes = Counter(place.scope for place in reversed(places) if place.scope)
        lines = Counter(place.line for place in reversed(places) if place.line)
        ranked = (tuple(text for text, _ in counts.most_common()) for counts in (scopes, lines))
        return Description(tuple(operations) or ("copy",), *ranked)
