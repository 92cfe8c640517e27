"""`cond` and `switch`: run one of several functions, chosen when the program runs."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from cotan._core import dtypes, hooks
from cotan._core.array import is_array_like, scalar_like, to_array, typeof
from cotan._core.avals import same_type
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, all_equations, jaxprs_in_params, memoised
from cotan._core.lists import either, merge, partition, select, split_list
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.trace import concrete_value
from cotan._core.tree import leaf_paths
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax import _bodies as bodies
from cotan.lax import _lanes as lanes
from cotan.lax._arithmetic import clamp
from cotan.lax._builtin import Builtin
from cotan.lax._call import forward_inputs
from cotan.lax._convert import convert_element_type
from cotan.lax._logic import eq, ne
from cotan.lax._refs import discharged, must_discharge, through_values

__all__ = ["cond", "cond_p", "switch"]

Branches = tuple[ClosedJaxpr, ...]
_CHEAP_EQUATIONS = 48
_COSTLY_PRIMITIVES = {"scan", "while", "dot_general", "conv_general_dilated", "sort", "pure_callback"}
_NO_OPERAND: Any = object()


@memoised
def _is_costly(branch: ClosedJaxpr) -> bool:
    """Whether a branch is worth a jump. A cheap one is better fused with the code around it."""
    largest = max((aval.size for aval in branch.in_avals + branch.out_avals), default=1)
    for count, eqn in enumerate(all_equations(branch.jaxpr)):
        if count >= _CHEAP_EQUATIONS or eqn.effects or eqn.primitive.name in _COSTLY_PRIMITIVES:
            return True
        whole = eqn.primitive.multiple_results and not any(jaxprs_in_params(eqn.params))  # a factorisation, say
        if (whole and largest > 1) or any(var.aval.size > 4 * largest for var in eqn.outvars):
            return True
    return False


@memoised
def _zeros_like_branch(branch: ClosedJaxpr) -> ClosedJaxpr:
    return trace_closed(lambda *args: [hooks.zeros(aval) for aval in branch.out_avals], branch.in_avals)


@memoised
def _split(
    first: ClosedJaxpr, branches: Branches, unknowns: Sequence[bool]
) -> tuple[Branches, Branches, list[bool], list[int]]:
    """The known and unknown branches, the unknown outputs, and the known inputs that the unknown branches need too.

    Other residuals go in slots that the branches share, and each branch fills with zeros those it does not use.
    """
    unknowns_out = either(*[pe.partial_eval_jaxpr_nounits(branch, unknowns, False)[2] for branch in branches])
    parts = [pe.partial_eval_jaxpr_nounits(branch, unknowns, unknowns_out)[:2] for branch in branches]
    count = unknowns_out.count(False)
    places = []  # for each residual of each branch: an input's position, or (type, rank among those of that type)
    for known, _ in parts:
        positions = {var: position for position, var in enumerate(known.invars)}
        seen: collections.Counter[Any] = collections.Counter()
        found: list[Any] = []
        for atom in known.outvars[count:]:
            found.append(positions[atom] if atom in positions else (atom.aval, seen[atom.aval]))
            seen[atom.aval] += atom not in positions
        places.append(found)
    wanted = dict.fromkeys(place for found in places for place in found)
    forwarded, slots = partition([type(place) is tuple for place in wanted], wanted)

    def known_branch(known: ClosedJaxpr, found: list[Any]) -> ClosedJaxpr:
        def padded(*args: Any) -> list[Any]:
            outputs, residuals = split_list(known(*args), count)
            filled = dict(zip(found, residuals))
            return outputs + [filled[slot] if slot in filled else hooks.zeros(slot[0]) for slot in slots]

        return trace_closed(padded, known.in_avals)

    def unknown_branch(unknown: ClosedJaxpr, found: list[Any]) -> ClosedJaxpr:
        def padded(*args: Any) -> list[Any]:
            given = dict(zip(forwarded + slots, args))
            return unknown(*[given[place] for place in found], *args[len(wanted) :])

        avals = [parts[0][0].invars[position].aval for position in forwarded] + [aval for aval, _ in slots]
        return trace_closed(padded, avals + unknown.in_avals[len(found) :])

    known_branches = tuple(known_branch(known, found) for (known, _), found in zip(parts, places))
    unknown_branches = tuple(unknown_branch(unknown, found) for (_, unknown), found in zip(parts, places))
    return known_branches, unknown_branches, unknowns_out, forwarded


def _agreeing(derive: Callable[[ClosedJaxpr, Any], Any], branches: Branches) -> tuple[Branches, list[bool]]:
    """Transform each branch with `derive(branch, forced) -> (jaxpr, flags)`, so that all give the same flags."""
    results = [derive(branch, False) for branch in branches]
    flags = either(*[found for _, found in results])
    agreed = [new if found == flags else derive(old, flags)[0] for old, (new, found) in zip(branches, results)]
    return tuple(agreed), flags


class Cond(Builtin):
    """Run `branches[index]` on the other inputs. An index that is out of range chooses the nearest branch."""

    multiple_results = True
    cache_types = False

    def bind(self, *args: Any, **params: Any) -> Any:
        branches = params["branches"]
        if not must_discharge(args, *branches):
            return super().bind(*args, **params)

        def run(values: list[Any], changed: list[bool]) -> list[Any]:
            return self.bind(args[0], *values, branches=tuple(discharged(branch, changed) for branch in branches))

        return through_values(args[1:], branches, run)

    def abstract(self, index: Any, *avals: Any, branches: Branches) -> list[Any]:
        if index.shape or index.dtype != dtypes.int32:
            raise TypeError(f"cond: the index must be an int32 scalar, but got {index}.")
        for branch in branches:
            bodies.check_types("cond", avals, branch.in_avals)
            bodies.check_types("cond", branch.out_avals, branches[0].out_avals)
        # Weak where the first branch is, as in JAX: a state that `cond` may keep has the same type at the next step.
        return list(branches[0].out_avals)

    def effects(self, *avals: Any, branches: Branches) -> frozenset[Any]:
        return frozenset().union(*[branch.effects for branch in branches])

    def evaluate(self, index: Any, *args: Any, branches: Branches) -> list[Any]:
        avals = self.abstract(index.aval, *[x.aval for x in args], branches=branches)
        branch = branches[min(max(int(index), 0), len(branches) - 1)]
        if bodies.interpreting() or not _is_costly(branch):
            return bodies.with_types(branch(*args), avals)
        return bodies.with_types(hooks.execute(branch, args), avals)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, branches: Branches) -> Any:
        nonzeros = ad.nonzero_flags(tangents[1:])
        derived, nonzeros_out = _agreeing(lambda branch, forced: ad.jvp_jaxpr(branch, nonzeros, forced), branches)
        results = self.bind(*primals, *select(nonzeros, tangents[1:]), branches=derived)
        outputs, given = split_list(results, len(nonzeros_out))
        return outputs, ad.with_zeros(outputs, nonzeros_out, given)

    def partial_eval(self, trace: pe.JaxprTrace, index: Any, *args: Any, branches: Branches) -> list[Any]:
        if trace.owns(index):
            return trace.stage(self, (index, *args), {"branches": branches})
        unknowns = [trace.owns(x) for x in args]
        known, unknown, unknowns_out, forwarded = _split(branches[0], branches, unknowns)
        known_args, unknown_args = partition(unknowns, args)
        outputs, residuals = split_list(self.bind(index, *known_args, branches=known), unknowns_out.count(False))
        rest = [index, *[known_args[position] for position in forwarded], *residuals, *unknown_args]
        return merge(unknowns_out, outputs, trace.stage(self, rest, {"branches": unknown}))

    def transpose(self, cotangents: Sequence[Any], index: Any, *args: Any, branches: Branches) -> list[Any]:
        linear = [ad.is_undefined_primal(x) for x in args]
        nonzeros = ad.nonzero_flags(cotangents)
        transposed, given = _agreeing(lambda old, forced: ad.transpose_jaxpr(old, linear, nonzeros, forced), branches)
        results = self.bind(index, *partition(linear, args)[0], *select(nonzeros, cotangents), branches=transposed)
        nothing = [None] * len(args)
        return [None, *merge(linear, nothing, merge(given, nothing, results))]

    def batch_axis(self, axis_data: batching.AxisData, args: Any, dims: Sequence[Any], *, branches: Branches) -> Any:
        if dims[0] is None:
            found = zip(*[batching.batch_jaxpr2(branch, axis_data, dims[1:])[1] for branch in branches])
            axes = [next((dim for dim in choices if dim is not None), None) for choices in found]
            batched = tuple(batching.batch_jaxpr_to(branch, axis_data, dims[1:], axes)[0] for branch in branches)
            return self.bind(*args, branches=batched), axes
        together = any(lanes.uses_axis(branch, axis_data.name) for branch in branches)
        if any(branch.effects for branch in branches) and not together:
            return lanes.lane_by_lane(self, axis_data.size, args, dims, {"branches": branches})
        index = clamp(scalar_like(args[0], 0), args[0], scalar_like(args[0], len(branches) - 1))
        operands = batching.batches_in_front(args[1:], dims[1:])
        outputs: list[Any] = []
        for number, branch in enumerate(branches):
            active = eq(index, scalar_like(index, number))
            results = self._run_lanes(branch, axis_data, active, operands, [dim is not None for dim in dims[1:]])
            outputs = [lanes.select_lanes(active, *pair) for pair in zip(results, outputs)] if number else results
        return outputs, [0] * len(outputs)

    def _run_lanes(
        self, branch: ClosedJaxpr, axis_data: batching.AxisData, active: Any, args: list[Any], batched: list[bool]
    ) -> list[Any]:
        """Run a branch on all lanes, for the sake of those that are `active`."""
        branch, used = pe.dce_closed_jaxpr(branch, [True] * len(branch.outvars))
        args, batched = select(used, args), select(used, batched)
        guarded = _is_costly(branch) or settings.jax_debug_nans or settings.jax_debug_infs
        if not guarded:
            # With a copy of its own for each lane, an operand's derivative can be cut lane by lane.
            copied = [not flag and typeof(x).kind in "fc" for x, flag in zip(args, batched)]
            args = [batching.broadcast(x, axis_data.size, 0) if flag else x for x, flag in zip(args, copied)]
            batched = either(batched, copied)
        axes = [0 if flag else None for flag in batched]
        wide, _ = batching.batch_jaxpr_to(branch, axis_data, axes, [0] * len(branch.outvars))
        if not guarded:
            return wide(*lanes.mark_active(active, args, batched))
        if not lanes.uses_axis(branch, axis_data.name):
            # Idle lanes repeat an active one, so a loop or a callback never meets values that it was not meant for.
            shared, own = partition(batched, args)
            args = merge(batched, shared, lanes.borrow_lane(active, *own))
        mesh = settings.cotan_abstract_mesh
        if mesh is not None and any(lanes.uses_axis(branch, name) for name in mesh.manual_axes):
            return wide(*args)  # another device may take the branch, and would wait for this one
        taken = convert_element_type(lanes.any_lane(active), dtypes.int32)
        return self.bind(taken, *args, branches=(_zeros_like_branch(wide), wide))

    def dce(self, used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        branches = eqn.params["branches"]
        smaller, used = _agreeing(lambda branch, forced: pe.dce_closed_jaxpr(branch, used_outputs, forced), branches)
        used = [True, *used]
        if smaller == branches:
            return used, eqn
        invars, outvars = select(used, eqn.invars), select(used_outputs, eqn.outvars)
        return used, eqn.replace(invars=invars, outvars=outvars, params={"branches": smaller})


cond_p = Cond("cond")


def _check_branches(caller: str, names: Sequence[str], traced: Sequence[bodies.Body]) -> None:
    first = traced[0]
    for name, body in zip(names[1:], traced[1:]):
        if body.out_tree != first.out_tree:
            raise TypeError(
                with_user_line(
                    f"{caller} branch outputs must have the same pytree structure, but {names[0]} returns "
                    f"{first.out_tree} and {name} returns {body.out_tree}.\n"
                    "Return the same containers, with the same keys, from every branch."
                )
            )
        for position, types in enumerate(zip(first.jaxpr.out_avals, body.jaxpr.out_avals)):
            if not same_type(*types):
                lines = [bodies.origin(side.jaxpr, position) for side in (first, body)]
                a, b = (aval.str_short() + (line and f" (from {line})") for aval, line in zip(types, lines))
                raise TypeError(
                    with_user_line(
                        f"{caller} branches must have equal output types, but result"
                        f"{leaf_paths(first.out_tree)[position]} is {a} in {names[0]} and {b} in {name}.\n"
                        "Either may run, so convert or reshape one of them to match the other."
                    )
                )


def _choose(caller: str, index: Any, functions: Sequence[Any], names: Sequence[str], operands: tuple[Any, ...]) -> Any:
    if settings.jax_disable_jit and (known := concrete_value(index)) is not None:
        return functions[int(known)](*operands)
    args, in_tree = flatten_arrays(operands)
    avals = [x.aval for x in args]
    # `cond` traces its true branch first, as a reader of its arguments expects.
    order = -1 if caller == "cond" else 1
    traced = [bodies.trace_body(caller, function, in_tree, avals) for function in functions[::order]][::order]
    _check_branches(caller, names[::order], traced[::order])
    consts, branches = bodies.share_constants(traced)
    inputs = [*consts, *args]
    outputs = cond_p.bind(index, *inputs, branches=branches)
    # What every branch hands back unchanged does not depend on the index, so `vmap` must not batch it.
    sources = zip(*[forward_inputs(branch, len(outputs), len(inputs))[1] for branch in branches])
    return traced[0].out_tree.unflatten(
        x if first is None or any(other != first for other in others) else inputs[first]
        for x, (first, *others) in zip(outputs, sources)
    )


def _operands(operands: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operand is not _NO_OPERAND and operands:
        raise TypeError(with_user_line("Pass the operands by position or as `operand`, but not both ways."))
    return operands if operand is _NO_OPERAND else (operand,)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    """`branches[index](*operands)`, for an index that may be traced. One out of range chooses the nearest branch."""
    branches, operands = tuple(branches), _operands(operands, operand)
    names = [f"branches[{number}]" for number in range(len(branches))]
    bodies.require_callable("switch", **dict(zip(names, branches)))
    if not is_array_like(index) or typeof(index).shape or typeof(index).kind not in "iu":
        found = typeof(index).str_short() if is_array_like(index) else repr(index)
        raise TypeError(with_user_line(f"switch: the branch index must be an integer scalar, but got {found:.200}."))
    if not branches:
        raise ValueError(with_user_line("Empty branch sequence: switch needs at least one function."))
    if len(branches) == 1:
        return branches[0](*operands)
    # Clamping comes first, because narrowing a large index would wrap it round.
    last = min(len(branches) - 1, dtypes.iinfo(typeof(index).dtype).max)
    index = clamp(scalar_like(index, 0), to_array(index), scalar_like(index, last))
    return _choose("switch", convert_element_type(index, dtypes.int32), branches, names, operands)


def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a scalar predicate that may be traced.

    Both functions are traced, and must return the same structure, shapes and dtypes. Only one of them runs.
    """
    if len(operands) == 2 and not callable(true_fun) and callable(false_fun) and callable(operands[1]):
        # The older form, `cond(pred, true_operand, true_fun, false_operand, false_fun)`.
        if_true, if_false = false_fun, operands[1]
        return cond(pred, lambda x, _: if_true(x), lambda _, y: if_false(y), true_fun, operands[0])
    bodies.require_callable("cond", true_fun=true_fun, false_fun=false_fun)
    if not is_array_like(pred) or typeof(pred).shape or typeof(pred).kind not in "biuf":
        found = typeof(pred).str_short() if is_array_like(pred) else repr(pred)
        raise TypeError(
            with_user_line(
                f"cond: Pred must be a scalar boolean or number, but got {found:.200}. "
                "Reduce it with any() or all(), or use jnp.where to choose element by element."
            )
        )
    if typeof(pred).kind != "b":
        pred = ne(pred, scalar_like(pred, 0))
    index = convert_element_type(pred, dtypes.int32)
    return _choose("cond", index, (false_fun, true_fun), ("false_fun", "true_fun"), _operands(operands, operand))
