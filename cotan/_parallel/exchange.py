"""The collectives of a per-device program, and the changes of layout that are built from them."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, typeof
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from cotan._core.primitive import Effect
from cotan._parallel.grid import Axes, Grid, Layout
from cotan.interpreters.batching import moveaxis
from cotan.lax._builtin import Builtin
from cotan.lax._collectives import Groups, cut_axis, join_axes

COMMUNICATES = frozenset({Effect()})


class Collective(NamedTuple):
    """What a group of devices does. The group is a line of the grid along `axes`, or one of that line's `groups`.

    - "all-reduce" combines each operand over the group with the reduction `how`.
    - "all-gather" stacks the members' operands.
    - "reduce-scatter" gives member `i` the sum of everyone's `x[i]`, and "all-to-all" gives it the stack of those.
    - "collective-permute" sends along the (sender, receiver) pairs in `how`. Without a sender the result is zeros.
    """

    kind: str
    axes: Axes
    groups: Groups
    size: int
    how: Any = None


class Exchange(Builtin):
    """A collective. `transport.bind(collective, arrays, result_avals)` says how it is carried out."""

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, collective: Collective, transport: Any) -> list[Any]:
        if collective.kind == "all-gather":
            return [aval.update(shape=(collective.size, *aval.shape)) for aval in avals]
        return [aval.update(shape=aval.shape[1:]) if collective.kind == "reduce-scatter" else aval for aval in avals]

    def effects(self, *avals: Any, **params: Any) -> frozenset[Any]:
        return COMMUNICATES

    def expand(self, *args: Any, collective: Collective, transport: Any) -> list[Any]:
        avals = self.abstract(*map(typeof, args), collective=collective, transport=transport)
        return transport.bind(collective, args, avals)


exchange_p = Exchange("exchange")


class Member:
    """One device while its program is being traced: where it is in the grid, and the collectives it can join."""

    def __init__(self, grid: Grid, position: Array, transport: Any) -> None:
        self.grid, self._position, self._transport = grid, position, transport

    def index(self, axes: Axes) -> Any:
        """This device's place along some axes."""
        index: Any = np.int32(0)
        for axis in axes:
            size, stride = np.int32(self.grid.sizes[axis]), self.grid.count(range(axis + 1, len(self.grid.sizes)))
            index = lax.add(lax.mul(index, size), lax.rem(lax.div(self._position, np.int32(stride)), size))
        return index

    def _size(self, axes: Axes, groups: Groups) -> int:
        return self.grid.count(axes) if groups is None else len(groups[0])

    def _exchange(self, kind: str, x: Any, axes: Axes, groups: Groups, how: Any = None) -> Array:
        collective = Collective(kind, axes, groups, self._size(axes, groups), how)
        aval = typeof(x)
        # Narrow floats are added up in float32, as they are on one device.
        if how == "sum" and aval.kind == "f" and aval.dtype.itemsize < 4:
            wide = self._exchange(kind, lax.convert_element_type(x, dtypes.float32), axes, groups, how)
            return lax.convert_element_type(wide, aval.dtype)
        return exchange_p.bind(x, collective=collective, transport=self._transport)[0]

    def all_reduce(self, x: Any, axes: Axes, reduction: str, groups: Groups = None) -> Any:
        if reduction == "sum" and typeof(x).kind == "b":
            reduction = "or"
        return self._exchange("all-reduce", x, axes, groups, reduction) if axes else x

    def all_gather(self, x: Any, axes: Axes, axis: int, groups: Groups = None) -> Any:
        return join_axes(moveaxis(self._exchange("all-gather", x, axes, groups), 0, axis), axis) if axes else x

    def _by_receiver(self, x: Any, axes: Axes, axis: int, groups: Groups) -> Array:
        return moveaxis(cut_axis(x, axis, self._size(axes, groups)), axis, 0)

    def reduce_scatter(self, x: Any, axes: Axes, axis: int, groups: Groups = None) -> Any:
        if not axes:
            return x
        return self._exchange("reduce-scatter", self._by_receiver(x, axes, axis, groups), axes, groups, "sum")

    def all_to_all(self, x: Any, axes: Axes, split: int, concat: int, groups: Groups = None) -> Any:
        if not axes:
            return x
        received = self._exchange("all-to-all", self._by_receiver(x, axes, split, groups), axes, groups)
        return join_axes(moveaxis(received, 0, concat), concat)

    def permute(self, x: Any, axes: Axes, pairs: Sequence[tuple[int, int]]) -> Any:
        if not axes or not pairs:
            return x if pairs else lax.full_like(x, 0)
        return self._exchange("collective-permute", x, axes, None, tuple(pairs))

    def own_block(self, x: Any, axes: Axes, axis: int) -> Any:
        if not axes:
            return x
        return lax.dynamic_index_in_dim(cut_axis(x, axis, self.grid.count(axes)), self.index(axes), axis, False)

    def relayout(self, x: Any, source: Layout, target: Layout) -> Any:
        """This device's block in one layout, from its block in another."""
        current = list(source)
        for axis, wanted in enumerate(target):
            kept = current[axis]
            while kept != wanted[: len(kept)]:
                kept = kept[:-1]
            leaving = current[axis][len(kept) :]
            if not leaving:
                continue
            takers = [n for n, axes in enumerate(current) if target[n][: len(axes) + len(leaving)] == axes + leaving]
            if takers:
                x = self.all_to_all(x, leaving, takers[0], axis)
                current[takers[0]] += leaving
            else:
                x = self.all_gather(x, leaving, axis)
            current[axis] = kept
        for axis, wanted in enumerate(target):
            x = self.own_block(x, wanted[len(current[axis]) :], axis)
        return x


def combine_reductions(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Put off each all-reduce until its result is needed, and do those that are waiting by then in one exchange."""
    eqns: list[JaxprEqn] = []
    waiting: dict[Collective, list[JaxprEqn]] = collections.defaultdict(list)
    later: list[JaxprEqn] = []  # what depends on those
    pending: set[Any] = set()

    def flush() -> None:
        for same in waiting.values():
            invars, outvars = [eqn.invars[0] for eqn in same], [eqn.outvars[0] for eqn in same]
            eqns.append(same[0].replace(invars=invars, outvars=outvars))
        eqns.extend(later)
        for collection in (waiting, later, pending):
            collection.clear()

    for eqn in closed.eqns:
        is_reduction = eqn.primitive is exchange_p and eqn.params["collective"].kind == "all-reduce"
        depends = not pending.isdisjoint(eqn.invars)
        if eqn.effects and (depends or not is_reduction):
            flush()
        if is_reduction or (depends and not eqn.effects):
            (waiting[eqn.params["collective"]] if is_reduction else later).append(eqn)
            pending.update(eqn.outvars)
        else:
            eqns.append(eqn)
    flush()
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=eqns))


def exchanges(jaxpr: Jaxpr, times: int = 1) -> Iterator[tuple[Collective, list[Any], int]]:
    """Each collective of a per-device program, its operands' types, and how often it runs. A `while` counts once."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is exchange_p:
            yield eqn.params["collective"], [atom.aval for atom in eqn.invars], times
        elif COMMUNICATES <= eqn.effects:
            for inner in jaxprs_in_params(eqn.params):
                yield from exchanges(inner, times * eqn.params.get("length", 1))
