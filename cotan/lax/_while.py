"""`while_loop`: a loop whose number of steps is found as it runs."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core import dtypes
from cotan._core.array import typeof
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, memoised
from cotan._core.lists import either, merge, partition, select, split_list
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.trace import concrete_value, state
from cotan._core.tree import LEAF, PyTreeDef, treedef_tuple
from cotan._core.typing import PyTree
from cotan.interpreters import batching
from cotan.interpreters import partial_eval as pe
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax import _bodies as bodies
from cotan.lax import _lanes as lanes
from cotan.lax._bodies import rewired, settle
from cotan.lax._builtin import Builtin
from cotan.lax._loop_rules import jvp_loop
from cotan.lax._reductions import reduce_or
from cotan.lax._refs import discharge, discharged, ref_inputs, takes_refs, through_values

__all__ = ["while_loop", "while_p"]

_SLICE, _FEWEST_SLICED = 64, 512  # lanes


@memoised
def _ignoring(cond: ClosedJaxpr, extra: Sequence[Any]) -> ClosedJaxpr:
    """A condition that takes further carries of these types."""
    return rewired(cond, cond.invars + [Var(aval) for aval in extra])


@memoised
def _dce_loop(
    body: ClosedJaxpr, cond: ClosedJaxpr, used_outputs: Sequence[bool]
) -> tuple[ClosedJaxpr, ClosedJaxpr, list[bool], list[bool], list[bool]]:
    """The smaller condition and body, the constants that each still takes, and the carries that remain."""
    cond_nconsts, body_nconsts = (len(jaxpr.invars) - len(used_outputs) for jaxpr in (cond, body))

    def prune(carry: list[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        return pe.dce_closed_jaxpr(body, carry, [False] * body_nconsts + carry)

    tested = pe.dce_closed_jaxpr(cond, [True])[1][cond_nconsts:]
    carry = settle(either(used_outputs, tested), lambda flags: prune(flags)[1][body_nconsts:])
    body, body_used = prune(carry)
    cond, cond_used = pe.dce_closed_jaxpr(cond, [True], [False] * cond_nconsts + carry)
    return cond, body, cond_used[:cond_nconsts], body_used[:body_nconsts], carry


def _bind_lanes(cond: ClosedJaxpr, body: ClosedJaxpr, args: list[Any], batched: list[bool]) -> list[Any]:
    """Run a loop whose lanes, first in each batched argument, stop at different times."""
    params = loop_params(cond, body)
    if cond.effects or not any(aval.kind in "fc" for aval in body.out_avals):
        return while_p.bind(*args, **params)
    # A lane that takes no step at all may hold values whose derivative is NaN.
    carry = args[len(args) - len(body.outvars) :]
    (starts,) = cond(*args[: params["cond_nconsts"]], *carry)
    active = starts if typeof(starts).ndim == 1 else reduce_or(starts, tuple(range(1, typeof(starts).ndim)))
    results = while_p.bind(*lanes.mark_active(active, args, batched), **params)
    return [lanes.select_lanes(active, *pair) for pair in zip(results, carry)]


def _worth_slicing(size: Any, lane_avals: Sequence[Any]) -> bool:
    """Whether to run a loop a slice of lanes at a time, so that few wait for the slowest and threads share them.

    `lane_avals` are the types of what each lane has of its own. If all are scalars, the compiler slices the loop.
    """
    sizes = [aval.size for aval in lane_avals]
    if not state.trace.staging or not all(type(n) is int for n in (size, *sizes)):  # as in a ragged vmap
        return False
    return size >= _FEWEST_SLICED and any(n > 1 for n in sizes)


class While(Builtin):
    """The inputs are the condition's constants, the body's constants and the carry.

    After batching, the condition gives an array whose shape leads that of every carry. The loop goes on while any of
    it is true, and the lanes where it is false keep their carry.
    """

    multiple_results = True
    cache_types = False

    def abstract(
        self, *avals: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, cond_nconsts: int, body_nconsts: int
    ) -> list[Any]:
        cond_consts, body_consts, carry = split_list(avals, cond_nconsts, body_nconsts)
        bodies.check_types("while", cond_consts + carry, cond_jaxpr.in_avals)
        bodies.check_types("while", body_consts + carry, body_jaxpr.in_avals)
        bodies.check_types("while", body_jaxpr.out_avals, carry)
        (pred,) = cond_jaxpr.out_avals
        if pred.dtype != dtypes.bool_ or any(aval.shape[: pred.ndim] != pred.shape for aval in carry):
            raise TypeError(f"while: a condition of type {pred} cannot control a carry of types {carry}.")
        return body_jaxpr.out_avals

    def effects(self, *avals: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return cond_jaxpr.effects | body_jaxpr.effects

    def evaluate(self, *args: Any, **params: Any) -> list[Any]:
        cond, body = params["cond_jaxpr"], params["body_jaxpr"]
        if not bodies.interpreting():
            return bodies.run_compiled(self, body, args, params)
        avals = self.abstract(*[x.aval for x in args], **params)
        cond_consts, body_consts, carry = split_list(args, params["cond_nconsts"], params["body_nconsts"])
        while (active := cond(*cond_consts, *carry)[0])._numpy().any():
            stepped = body(*body_consts, *carry)
            carry = [lanes.select_lanes(active, *pair) for pair in zip(stepped, carry)] if active.ndim else stepped
        return bodies.with_types(carry, avals)

    def jvp(
        self, primals: Any, tangents: Any, *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
    ) -> Any:
        num_carry = len(body_jaxpr.outvars)

        def bind(args: list[Any], body: ClosedJaxpr, num_consts: int, _: int) -> list[Any]:
            cond = _ignoring(cond_jaxpr, body.in_avals[num_consts + num_carry :])
            return bind_while(cond, body, primals[:cond_nconsts], args[:num_consts], args[num_consts:])

        return jvp_loop(primals[cond_nconsts:], tangents[cond_nconsts:], body_jaxpr, body_nconsts, num_carry, bind)

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        cond, body, sizes = params["cond_jaxpr"], params["body_jaxpr"], (params["cond_nconsts"], params["body_nconsts"])
        cond_dims, body_dims, carry_dims = split_list(dims, *sizes)
        lane_axes = cond.out_avals[0].ndim  # an earlier vmap's lanes stay in front, unless this one adds to them

        def axes_for(batched: list[bool]) -> list[Any]:
            return [max(dim or 0, lane_axes) if flag else None for dim, flag in zip(carry_dims, batched)]

        def spread(batched: list[bool]) -> list[bool]:
            axes = axes_for(batched)
            if batching.batch_jaxpr2(cond, axis_data, cond_dims + axes)[1] != [None]:
                return [True] * len(batched)
            return [dim is not None for dim in batching.batch_jaxpr_to(body, axis_data, body_dims + axes, axes)[1]]

        axes = axes_for(settle([dim is not None for dim in carry_dims], spread))
        diverges = batching.batch_jaxpr2(cond, axis_data, cond_dims + axes)[1] != [None]
        together = lanes.uses_axis(cond, axis_data.name) or lanes.uses_axis(body, axis_data.name)
        if diverges and (cond.effects or body.effects) and not together:
            return lanes.lane_by_lane(self, axis_data.size, args, dims, params)
        const_avals = cond.in_avals[: sizes[0]] + body.in_avals[: sizes[1]]
        own = [aval for aval, dim in zip(const_avals, dims) if dim is not None]
        if diverges and not together and not lane_axes and _worth_slicing(axis_data.size, own + body.out_avals):
            narrow = axis_data._replace(size=_SLICE)
            front = [None if dim is None else 0 for dim in dims]

            def run_slice(*parts: Any) -> list[Any]:
                return self.batch_axis(narrow, parts, front, **params)[0]

            return lanes.map_slices(run_slice, axis_data.size, _SLICE, args, dims), [0] * len(axes)
        targets = cond_dims + body_dims + axes
        if diverges:
            targets = [None if dim is None else 0 for dim in cond_dims + body_dims] + [0] * len(axes)
        args = [
            x if to is None else batching.move_batch_axis(x, axis_data.size, dim, to)
            for x, dim, to in zip(args, dims, targets)
        ]
        cond_dims, body_dims, axes = split_list(targets, *sizes)
        cond = batching.batch_jaxpr_to(cond, axis_data, cond_dims + axes, [0 if diverges else None])[0]
        body = batching.batch_jaxpr_to(body, axis_data, body_dims + axes, axes)[0]
        if diverges and not together:
            return _bind_lanes(cond, body, args, [dim is not None for dim in targets]), axes
        return self.bind(*args, **loop_params(cond, body)), axes

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, **params: Any) -> list[Any]:
        from cotan.lax import _while_reverse  # which is written on this module

        return _while_reverse.partial_eval(trace, args, params["cond_jaxpr"], params["body_jaxpr"])

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        from cotan.lax import _while_reverse

        return _while_reverse.transpose(cotangents, args, params["cond_jaxpr"], params["body_jaxpr"])

    def dce(self, used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        old = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        cond, body, cond_consts, body_consts, carry = _dce_loop(old[1], old[0], used_outputs)
        used = cond_consts + body_consts + carry
        if (cond, body) == old:
            return used, eqn
        params = loop_params(cond, body)
        return used, eqn.replace(invars=select(used, eqn.invars), outvars=select(carry, eqn.outvars), params=params)


while_p = While("while")


def loop_params(cond: ClosedJaxpr, body: ClosedJaxpr) -> dict[str, Any]:
    cond_nconsts, body_nconsts = (len(jaxpr.invars) - len(body.outvars) for jaxpr in (cond, body))
    return {"cond_jaxpr": cond, "body_jaxpr": body, "cond_nconsts": cond_nconsts, "body_nconsts": body_nconsts}


def bind_while(
    cond: ClosedJaxpr, body: ClosedJaxpr, cond_consts: Sequence[Any], body_consts: Sequence[Any], carry: Sequence[Any]
) -> list[Any]:
    return while_p.bind(*cond_consts, *body_consts, *carry, **loop_params(cond, body))


@memoised
def _with_lifted(cond: ClosedJaxpr, constant: Sequence[bool]) -> ClosedJaxpr:
    consts, carry = split_list(cond.invars, len(cond.invars) - len(constant))
    carry, lifted = partition(constant, carry)
    return rewired(cond, consts + lifted + carry) if lifted else cond


def _run_with_refs(cond: bodies.Body, body: bodies.Body, carry: Sequence[Any]) -> list[Any]:
    consts, (test, step) = bodies.share_constants([cond, body])
    if any(discharge(test)[1]):
        raise ValueError(with_user_line("while_loop: cond_fun must not write to a Ref. Move the write to body_fun."))

    def run(values: list[Any], changed: list[bool]) -> list[Any]:
        moved = merge(ref_inputs(step), [False] * len(values), changed)[: len(consts)]
        fixed, carried = partition(moved, values[: len(consts)])
        pure_step = bodies.carrying(discharged(step, changed), moved, len(carry), 0)
        pure_test = _testing_carried(discharged(test, [False] * len(changed)), moved)
        return run_while(
            cond._replace(jaxpr=pure_test, consts=fixed),
            body._replace(jaxpr=pure_step, consts=fixed),
            [*carry, *carried],
        )

    return through_values([*consts, *carry], [test, step], run)


@memoised
def _testing_carried(cond: ClosedJaxpr, moved: Sequence[bool]) -> ClosedJaxpr:
    consts, carried = partition(moved, cond.invars[: len(moved)])
    return rewired(cond, consts + cond.invars[len(moved) :] + carried)


def run_while(cond: bodies.Body, body: bodies.Body, carry: Sequence[Any]) -> list[Any]:
    """Run a traced condition and body as a loop, and give the last carry."""
    if takes_refs(cond.jaxpr) or takes_refs(body.jaxpr):
        return _run_with_refs(cond, body, carry)
    jaxpr, constant = bodies.lift_constant_carries(body.jaxpr, len(body.consts), len(carry))
    carry, lifted = partition(constant, carry)
    results = bind_while(_with_lifted(cond.jaxpr, constant), jaxpr, cond.consts + lifted, body.consts + lifted, carry)
    return merge(constant, results, lifted)


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: PyTree) -> Any:
    """Run `value = body_fun(value)` for as long as `cond_fun(value)` is true, and give the last value.

    Both functions are traced once, so the value keeps its structure, shapes and dtypes. The loop can be
    differentiated in both modes; reverse mode recomputes steps from a fixed number of checkpoints.
    """
    bodies.require_callable("while_loop", cond_fun=cond_fun, body_fun=body_fun)
    carry, carry_tree = flatten_arrays(init_val)
    if settings.jax_disable_jit:
        value = carry_tree.unflatten(carry)
        while (going := concrete_value(cond_fun(value))) is not None:
            if not going:
                return value
            value = body_fun(value)
        carry, carry_tree = flatten_arrays(value)  # the condition is traced, as under vmap
    in_tree = treedef_tuple([carry_tree])

    def trace(avals: list[Any]) -> tuple[bodies.Body, PyTreeDef]:
        body = bodies.trace_body("while_loop", body_fun, in_tree, avals)
        return body, body.out_tree

    body, carry = bodies.trace_loop_body("while_loop", body_fun, carry, carry_tree, trace)
    cond = bodies.trace_body("while_loop", cond_fun, in_tree, [x.aval for x in carry])
    results = cond.jaxpr.out_avals
    if cond.out_tree != LEAF or results[0].shape or results[0].dtype != dtypes.bool_:
        found = results[0].str_short() if cond.out_tree == LEAF else cond.out_tree
        raise TypeError(
            with_user_line(
                f"while_loop: cond_fun must return a boolean scalar, but {function_name(cond_fun)} returned {found}. "
                "Compare it with something, or reduce it with any() or all()."
            )
        )
    return carry_tree.unflatten(run_while(cond, body, carry))
