"""The second pass: a layout for every variable, spread forwards and backwards from those that the user gave."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal
from cotan._core.lists import split_list
from cotan._core.sharding import UNCONSTRAINED, NamedSharding, padded
from cotan._parallel.grid import Axes, Grid, Layout, used_axes, whole
from cotan._parallel.relations import Labels, Relation, relation


def relation_of(eqn: JaxprEqn) -> Relation:
    shapes = ([atom.aval.shape for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    return relation(eqn.primitive, next(shapes), next(shapes), eqn.params)


class _Link(NamedTuple):
    """Variables with labelled axes. `manual` holds grid axes that a `shard_map` takes over across the link."""

    sources: Sequence[tuple[Any, Labels]]
    targets: Sequence[tuple[Any, Labels]]
    manual: frozenset[int] = frozenset()
    backwards: bool = True


class Propagation:
    """After `run`, `layout(atom)` says how each variable of a flat program should lie."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._layouts: dict[Any, list[Axes]] = {}
        self._fixed: dict[Any, set[int]] = {}  # the axes of a variable whose splitting is settled
        self._links: list[_Link] = []

    def layout(self, atom: Any) -> Layout:
        found = self._layouts.get(atom)
        return whole(atom.aval.ndim) if found is None else tuple(found)

    def fix(self, var: Any, sharding: NamedSharding, manual: frozenset[int] = frozenset()) -> None:
        entries = padded(sharding.spec, var.aval.ndim)
        layout = self.grid.layout(sharding.mesh, sharding.spec, var.aval.ndim)
        self._layouts[var] = [tuple(axis for axis in axes if axis not in manual) for axes in layout]
        self._fixed[var] = {axis for axis, entry in enumerate(entries) if entry is not UNCONSTRAINED}

    def _same(self, sources: Sequence[Any], targets: Sequence[Any], manual: frozenset[int] = frozenset()) -> None:
        """Link arrays that have the same trailing axes. Any axis before those is a loop's."""
        rank = min(atom.aval.ndim for atom in (*sources, *targets))
        first, second = (
            [(x, [None] * (x.aval.ndim - rank) + list(range(rank))) for x in atoms] for atoms in (sources, targets)
        )
        self._links.append(_Link(first, second, manual))

    def _visit(self, jaxpr: ClosedJaxpr, manual: frozenset[int]) -> None:
        for eqn in jaxpr.eqns:
            for var in eqn.outvars:
                if (typed := var.aval._sharding) is not None and typed.mesh.size == self.grid.size:
                    self.fix(var, typed, manual)
                    self._fixed[var] = set()
            if (visit := getattr(self, f"_visit_{eqn.primitive.name}", None)) is not None:
                visit(eqn, manual, **eqn.params)
                continue
            found = relation_of(eqn)
            self._links.append(_Link(list(zip(eqn.invars, found.operands)), list(zip(eqn.outvars, found.results))))
            if found.keeps_splitting:
                loose = found.by_position()
                sides = list(zip(eqn.invars, loose.operands)), list(zip(eqn.outvars, loose.results))
                self._links.append(_Link(*sides, backwards=False))
            if eqn.primitive.name == "sharding_constraint":
                self.fix(eqn.outvars[0], eqn.params["sharding"], manual)

    def _visit_call(self, body: ClosedJaxpr, args: Sequence[Any], manual: frozenset[int]) -> None:
        for arg, var in zip(args, body.invars, strict=True):
            self._same([arg], [var], manual)
        self._visit(body, manual)

    def _visit_scan(self, eqn: JaxprEqn, manual: frozenset[int], *, jaxpr: ClosedJaxpr, **params: Any) -> None:
        self._visit_call(jaxpr, eqn.invars, manual)
        carry = split_list(jaxpr.invars, params["num_consts"], params["num_carry"])[1]
        for inner, outer, var in itertools.zip_longest(jaxpr.outvars, eqn.outvars, carry):
            self._same([inner], [outer]) if var is None else self._same([var, inner], [outer, var])

    def _visit_while(self, eqn: JaxprEqn, manual: frozenset[int], **params: Any) -> None:
        test, body = params["cond_jaxpr"], params["body_jaxpr"]
        test_consts, body_consts, _ = split_list(eqn.invars, params["cond_nconsts"], params["body_nconsts"])
        carry = body.invars[len(body_consts) :]
        for var in carry:  # The lanes of a batched loop must be those of its condition, which is whole.
            self._fixed[var] = set(range(test.out_avals[0].ndim))
        self._visit_call(body, eqn.invars[len(test_consts) :], manual)
        self._visit_call(test, test_consts + carry, manual)
        for inner, outer, var in zip(body.outvars, eqn.outvars, carry):
            self._same([var, inner], [outer, var])

    def _visit_cond(self, eqn: JaxprEqn, manual: frozenset[int], *, branches: Any, **params: Any) -> None:
        for branch in branches:
            self._visit_call(branch, eqn.invars[1:], manual)
        for outer, *inner in zip(eqn.outvars, *[branch.outvars for branch in branches]):
            self._same(inner, [outer])

    def _visit_shard_map(self, eqn: JaxprEqn, manual: frozenset[int], *, jaxpr: ClosedJaxpr, **params: Any) -> None:
        mesh = params["mesh"]
        inside = manual | set(self.grid.axes(mesh, params["manual_axes"]))
        for arg, spec in zip(eqn.invars, params["in_specs"]):
            wish = object()  # stands for the argument as the body wants it
            self._layouts[wish] = list(self.grid.layout(mesh, spec, arg.aval.ndim))
            self._fixed[wish] = set(range(arg.aval.ndim))
            self._links.append(_Link([(arg, range(arg.aval.ndim))], [(wish, range(arg.aval.ndim))]))
        self._visit_call(jaxpr, eqn.invars, inside)
        for inner, outer, spec in zip(jaxpr.outvars, eqn.outvars, params["out_specs"]):
            self.fix(outer, NamedSharding(mesh, spec))
            if len(inside) < len(self.grid.sizes):
                self._fixed[outer] = {axis for axis, axes in enumerate(self._layouts[outer]) if axes}
                self._same([inner], [outer], inside)

    def _spread(self, link: _Link, receivers: Sequence[tuple[Any, Labels]]) -> bool:
        """Split the receivers' axes further, as axes with the same labels are split. Earlier axes have priority."""
        offers: dict[Hashable, list[Axes]] = {}
        for atom, labels in (*link.targets, *link.sources):
            for label, axes in zip(labels, self._layouts.get(atom, ())):
                if label is not None and (free := tuple(axis for axis in axes if axis not in link.manual)):
                    offers.setdefault(label, []).append(free)
        changed = False
        for atom, labels in receivers if offers else ():
            if type(atom) is Literal:
                continue
            layout, fixed = self._layouts.setdefault(atom, list(whole(len(labels)))), self._fixed.get(atom, ())
            for axis, label in enumerate(labels):
                for axes in () if axis in fixed else offers.get(label, ()):
                    current = layout[axis]
                    if len(axes) <= len(current) or axes[: len(current)] != current:
                        continue
                    taken = used_axes(layout) - set(current)
                    axes = tuple(itertools.takewhile(lambda x, taken=taken: x not in taken, axes))  # type: ignore[misc]
                    while atom.aval.shape[axis] % self.grid.count(axes):
                        axes = axes[:-1]
                    if len(axes) > len(current):
                        layout[axis], changed = axes, True
        return changed

    def run(self, jaxpr: ClosedJaxpr) -> None:
        self._visit(jaxpr, frozenset())
        # Splitting only ever increases, so this ends. Going forwards first keeps a batch split as it came in.
        changed = True
        while changed:
            forwards = [self._spread(link, link.targets) for link in self._links]
            backwards = [self._spread(link, link.sources) for link in reversed(self._links) if link.backwards]
            changed = any(forwards) or any(backwards)
