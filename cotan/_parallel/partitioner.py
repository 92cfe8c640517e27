"""The third pass: the program that each device runs, with the collectives between its operations."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan._core import dtypes, hooks
from cotan._core.array import ArrayImpl, to_array, typeof
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal, consts_to_inputs
from cotan._core.lists import split_list
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import state
from cotan._parallel.exchange import Member, exchanges
from cotan._parallel.flatten import plain
from cotan._parallel.grid import Axes, Layout, used_axes, whole
from cotan._parallel.halo import local_convolution
from cotan._parallel.lookup import indexes_split_axis, local_indexing
from cotan._parallel.propagation import Propagation, relation_of
from cotan._parallel.relations import Relation, has_relation
from cotan.lax._collectives import Collective
from cotan.lax._lanes import select_lanes

# These are computed where they are used, in the layout that is wanted there, which is cheaper than moving them.
_ON_DEMAND = ("broadcast_in_dim", "iota")


class Block(NamedTuple):
    """One device's part of an array."""

    value: Any
    layout: Layout


def _constant(x: Any) -> ArrayImpl:
    array = to_array(x)
    return ArrayImpl(plain(array.aval), array._numpy())


def _bind(eqn: JaxprEqn, args: Sequence[Any], changes: dict[str, Any] | None = None) -> list[Any]:
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | (changes or {})))
    return result if eqn.primitive.multiple_results else [result]


class Partitioner:
    """Writes the per-device form of one jaxpr. `manual` has the grid axes of each mesh axis that is mapped by hand."""

    def __init__(self, plan: Propagation, member: Member, manual: dict[Hashable, Axes]) -> None:
        self.plan, self.member, self.grid, self.manual = plan, member, plan.grid, manual
        self._forms: dict[Any, dict[Layout, Any]] = {}  # of each variable, the first being the one it was made in
        self._deferred: dict[Any, JaxprEqn] = {}

    def _layout(self, atom: Any) -> Layout:
        return next(iter(self._forms[atom])) if atom in self._forms and atom not in self._deferred else self._plan(atom)

    def _plan(self, atom: Any) -> Layout:
        taken = used_axes(self.manual.values())
        return tuple(tuple(axis for axis in axes if axis not in taken) for axes in self.plan.layout(atom))

    def _read(self, atom: Any, layout: Layout) -> Any:
        if type(atom) is Literal:
            return _constant(atom.val)
        forms = self._forms.setdefault(atom, {})
        if layout not in forms:
            if atom in self._deferred:
                (block,) = self._compute(self._deferred[atom], [layout])
            else:
                block = Block(*reversed(next(iter(forms.items()))))
            forms[layout] = self.member.relayout(block.value, block.layout, layout)
        return forms[layout]

    def _block(self, atom: Any) -> Block:
        layout = self._layout(atom)
        return Block(self._read(atom, layout), layout)

    def run(self, jaxpr: ClosedJaxpr, args: Sequence[Block], layouts: Sequence[Layout]) -> list[Any]:
        """The outputs' blocks, in the given layouts."""
        consts = [Block(_constant(x), whole(typeof(x).ndim)) for x in jaxpr.consts]
        for var, block in zip([*jaxpr.jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True):
            self._forms[var] = {block.layout: block.value}
        outer_source = state.source
        try:
            for eqn in jaxpr.eqns:
                if eqn.primitive.name in _ON_DEMAND:
                    self._deferred[eqn.outvars[0]] = eqn
                    continue
                state.source = eqn.source_info or outer_source
                wanted = list(map(self._plan, eqn.outvars))
                write = getattr(self, f"_write_{eqn.primitive.name}", self._compute)
                for var, block in zip(eqn.outvars, write(eqn, wanted), strict=True):
                    self._forms[var] = {block.layout: block.value}
        finally:
            state.source = outer_source
        return list(map(self._read, jaxpr.outvars, layouts))

    def _choose(self, eqn: JaxprEqn, found: Relation, wanted: Sequence[Layout]) -> dict[Hashable, Axes]:
        """The grid axes over which to split each label."""
        sizes: dict[Hashable, list[int]] = {}
        for atom, labels in zip([*eqn.invars, *eqn.outvars], [*found.operands, *found.results]):
            for label, size in zip(labels, atom.aval.shape):
                sizes.setdefault(label, []).append(size)
        largest_first = sorted(zip(eqn.invars, found.operands), key=lambda pair: -pair[0].aval.size)
        held = [pair for atom, labels in largest_first for pair in zip(labels, self._layout(atom))]
        asked = [pair for labels, layout in zip(found.results, wanted) for pair in zip(labels, layout)]
        kept = {label for label, _ in asked}
        # First what needs no movement at all; then reductions, whose results are smaller than their operands.
        choices = [pair for pair in asked if pair in held] + [pair for pair in held if pair[0] not in kept]
        choices += asked if eqn.primitive.name in _ON_DEMAND else asked + held
        if any(var.aval.kind == "x" for var in eqn.outvars):  # keys cannot be added up
            choices = [pair for pair in choices if pair[0] in kept]
        chosen: dict[Hashable, Axes] = {}
        for label, axes in choices:
            if label is None or not axes or label in chosen or not used_axes(chosen.values()).isdisjoint(axes):
                continue
            if all(size % self.grid.count(axes) == 0 for size in sizes[label]):
                chosen[label] = axes
        return chosen

    def _compute(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        found = relation_of(eqn)
        chosen = self._choose(eqn, found, wanted)
        operands, results = (
            [tuple(chosen.get(label, ()) for label in labels) for labels in side]
            for side in (found.operands, found.results)
        )
        args = list(map(self._read, eqn.invars, operands))
        kept = set().union(*map(used_axes, results))
        partial = tuple(axis for axes in chosen.values() for axis in axes if axis not in kept)
        if partial and eqn.primitive.name.startswith("scatter"):  # the operand counts once in the sum
            args[0] = lax.select(self._is_first(partial), args[0], lax.full_like(args[0], 0))
        changes = None
        if found.local_params is not None:
            shape = self.grid.local_shape(eqn.outvars[0].aval.shape, results[0])
            changes = found.local_params([typeof(x).shape for x in args], shape)
        if eqn.primitive.name == "conv_general_dilated":
            shape = self.grid.local_shape(eqn.outvars[0].aval.shape, results[0])
            args, changes = local_convolution(self.member, args, operands[0], shape, eqn.params)
        if isinstance(eqn.primitive, Collective):
            values = [self._collective(eqn, *args)]
        elif eqn.primitive.name == "iota":
            values = [self._iota(eqn, results[0])]
        elif indexes_split_axis(eqn, operands):
            values = [local_indexing(self.member, eqn, args, operands[0], eqn.params | (changes or {}))]
        elif eqn.effects and not has_relation(eqn.primitive):
            values = self._once(eqn, args)
        else:
            values = _bind(eqn, args, changes)
        blocks = list(map(Block, values, results))
        return [self._reduced(blocks[0], partial, found.reduction, wanted[0])] if partial else blocks

    def _reduced(self, block: Block, partial: Axes, reduction: Any, wanted: Layout) -> Block:
        """Combine partial results. Where the result should be split, each device gets only its part of the sum."""
        value, layout = block.value, list(block.layout)
        for axis, axes in enumerate(wanted if reduction == "sum" and typeof(value).kind != "b" else ()):
            more = axes[len(layout[axis]) :]
            if axes[: len(layout[axis])] == layout[axis] and set(more) <= set(partial):
                value, layout[axis] = self.member.reduce_scatter(value, more, axis), axes
                partial = tuple(x for x in partial if x not in more)
        return Block(self.member.all_reduce(value, tuple(sorted(partial)), reduction), tuple(layout))

    def _is_first(self, axes: Axes) -> Any:
        return lax.eq(self.member.index(axes), np.int32(0))

    def _iota(self, eqn: JaxprEqn, layout: Layout) -> Any:
        aval, axis = eqn.outvars[0].aval, eqn.params["dimension"]
        shape = self.grid.local_shape(aval.shape, layout)
        if not layout[axis]:
            return _bind(eqn, [], {"shape": shape})[0]
        (line,) = _bind(eqn, [], {"shape": (aval.shape[axis],), "dimension": 0})
        return lax.broadcast_in_dim(self.member.own_block(line, layout[axis], 0), shape, (axis,))

    def _once(self, eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
        """An effect happens once for the whole array, or once for each instance of a `shard_map`'s body."""
        taken = used_axes(self.manual.values())
        replicas = tuple(axis for axis in range(len(self.grid.sizes)) if axis not in taken)
        if not replicas:
            return _bind(eqn, args)
        nothing = [hooks.zeros(plain(var.aval)) for var in eqn.outvars]
        results = lax.cond(self._is_first(replicas), lambda: _bind(eqn, args), lambda: nothing)
        stacks = [self.member.all_gather(lax.expand_dims(x, (0,)), replicas, 0) for x in results]
        return [lax.index_in_dim(stack, 0, keepdims=False) for stack in stacks]

    def _collective(self, eqn: JaxprEqn, x: Any = None) -> Any:
        """One that the user wrote."""
        primitive: Any = eqn.primitive
        name, params, member = primitive.name, eqn.params, self.member
        names = (params["axis_name"],) if name == "axis_index" else params[primitive.names_param]
        if any(each not in self.manual for each in names):
            return primitive.evaluate(**params)
        axes, groups = tuple(axis for each in names for axis in self.manual[each]), params.get("axis_index_groups")
        if name == "axis_index":
            return member.index(axes)
        if name == "all_gather":
            axis = params["all_gather_dimension"]
            return member.all_gather(x if params["tiled"] else lax.expand_dims(x, (axis,)), axes, axis, groups)
        if name == "reduce_scatter":
            x = member.reduce_scatter(x, axes, params["scatter_dimension"], groups)
            return x if params["tiled"] else lax.squeeze(x, (params["scatter_dimension"],))
        if name == "all_to_all":
            return member.all_to_all(x, axes, params["split_axis"], params["concat_axis"], groups)
        if name == "ppermute":
            return member.permute(x, axes, params["perm"])
        return member.all_reduce(x, axes, primitive.reduction.removeprefix("reduce_"), groups)

    def _write_sharding_constraint(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        return [Block(self._read(eqn.invars[0], wanted[0]), wanted[0])]

    def _write_pvary(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        return [self._block(eqn.invars[0])]

    _write_assume_invariant = _write_pvary

    def _write_inspect_sharding(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        eqn.params["callback"](self.grid.sharding(self._layout(eqn.invars[0])))
        return []

    def _body(self, jaxpr: ClosedJaxpr, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Callable[..., Any]:
        def body(*args: Any) -> list[Any]:
            return Partitioner(self.plan, self.member, self.manual).run(jaxpr, list(map(Block, args, inputs)), outputs)

        return body

    def _traced(self, jaxpr: ClosedJaxpr, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> tuple[Any, list[Any]]:
        """A body's per-device jaxpr, and the values that it takes before its own arguments."""
        shapes = [self.grid.local_shape(aval.shape, layout) for aval, layout in zip(jaxpr.in_avals, inputs)]
        avals = [plain(aval).update(shape=shape) for aval, shape in zip(jaxpr.in_avals, shapes, strict=True)]
        local, captured = trace_to_jaxpr(self._body(jaxpr, inputs, outputs), avals)
        return consts_to_inputs(local), captured

    def _write_scan(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        jaxpr, num_consts, num_carry = (eqn.params[name] for name in ("jaxpr", "num_consts", "num_carry"))
        consts, carry, xs = split_list(list(map(self._plan, jaxpr.invars)), num_consts, num_carry)
        ys = list(map(self._plan, jaxpr.outvars[num_carry:]))
        body, captured = self._traced(jaxpr, consts + carry + xs, carry + ys)
        args = map(self._read, eqn.invars, consts + carry + [((), *layout) for layout in xs])
        values = _bind(eqn, [*captured, *args], {"jaxpr": body, "num_consts": len(captured) + num_consts})
        return list(map(Block, values, carry + [((), *layout) for layout in ys]))

    def _write_while(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        test_consts = list(map(self._plan, test.invars[: eqn.params["cond_nconsts"]]))
        body_consts, carry = split_list(list(map(self._plan, body.invars)), eqn.params["body_nconsts"])
        test, for_test = self._traced(test, test_consts + carry, [whole(test.out_avals[0].ndim)])
        body, for_body = self._traced(body, body_consts + carry, carry)
        first, rest = split_list(list(map(self._read, eqn.invars, test_consts + body_consts + carry)), len(test_consts))
        counts = {"cond_nconsts": len(for_test + first), "body_nconsts": len(for_body) + len(body_consts)}
        args = for_test + first + for_body + rest
        met = used_axes(found.axes for part in (test, body) for found, _, _ in exchanges(part.jaxpr))
        if test.out_avals[0].ndim and (axes := tuple(sorted(met & used_axes(self.manual.values())))):
            values = self._in_step(test, body, split_list(args, *counts.values()), axes)
        else:
            values = _bind(eqn, args, {"cond_jaxpr": test, "body_jaxpr": body} | counts)
        return list(map(Block, values, carry))

    def _in_step(self, test: ClosedJaxpr, body: ClosedJaxpr, args: Sequence[list[Any]], axes: Axes) -> list[Any]:
        """A batched loop with collectives. It goes on while a lane of any device along `axes` does."""
        test_consts, body_consts, first = args

        def goes_on(state: Any) -> Any:
            return self.member.all_reduce(lax.reduce_or(state[0], range(state[0].ndim)), axes, "or")

        def step(state: Any) -> Any:
            active, carry = state
            carry = [select_lanes(active, *pair) for pair in zip(body(*body_consts, *carry), carry)]
            return test(*test_consts, *carry)[0], carry

        return lax.while_loop(goes_on, step, (test(*test_consts, *first)[0], first))[1]

    def _write_cond(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        index, *blocks = map(self._block, eqn.invars)
        branches = [self._body(branch, [x.layout for x in blocks], wanted) for branch in eqn.params["branches"]]
        values = lax.switch(lax.convert_element_type(index.value, dtypes.int32), branches, *[x.value for x in blocks])
        return list(map(Block, values, wanted))

    def _write_shard_map(self, eqn: JaxprEqn, wanted: Sequence[Layout]) -> list[Block]:
        jaxpr, mesh = eqn.params["jaxpr"], eqn.params["mesh"]
        named = {name: self.grid.axes(mesh, [name]) for name in eqn.params["manual_axes"]}
        inner = Partitioner(self.plan, self.member, self.manual | named)
        inputs, outputs = list(map(inner._plan, jaxpr.invars)), list(map(inner._plan, jaxpr.outvars))

        def outside(spec: Any, layout: Layout) -> Layout:
            return tuple(first + rest for first, rest in zip(self.grid.layout(mesh, spec, len(layout)), layout))

        args = map(self._read, eqn.invars, map(outside, eqn.params["in_specs"], inputs))
        values = inner.run(jaxpr, list(map(Block, args, inputs)), outputs)
        return list(map(Block, values, map(outside, eqn.params["out_specs"], outputs)))
