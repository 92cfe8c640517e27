"""`scan`: a loop of a known number of steps, which reads slices of some arrays and stacks its results."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._core import hooks
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import mapped_aval, unmapped_aval
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, memoised
from cotan._core.lists import merge, partition, select, split_list
from cotan._core.source import with_user_line
from cotan._core.staging import function_name, trace_closed
from cotan._core.trace import concrete_or_error
from cotan._core.tree import PyTreeDef, leaf_paths, tree_map, treedef_tuple
from cotan._core.typing import PyTree
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.lax import _bodies as bodies
from cotan.lax._bodies import negated, rewired, settle
from cotan.lax._builtin import Builtin
from cotan.lax._call import dependent_outputs
from cotan.lax._slicing import index_in_dim, stack
from cotan.lax._state import discharged, is_ref, ref_inputs, takes_refs, through_values

__all__ = ["scan", "scan_p"]


def _interleaved(primals: Sequence[Any], tangents: Sequence[Any], nonzeros: Sequence[bool], *sizes: int) -> list[Any]:
    """Put each group of tangents after its group of primals. `sizes` are those of all groups but the last."""
    counts = [sum(group) for group in split_list(nonzeros, *sizes)[:-1]]
    pairs = zip(split_list(primals, *sizes), split_list(tangents, *counts))
    return [x for group, group_tangents in pairs for x in group + group_tangents]


@memoised
def jvp_loop_body(
    jaxpr: ClosedJaxpr, nonzeros: Sequence[bool], num_consts: int, num_carry: int
) -> tuple[ClosedJaxpr, list[bool], list[bool]]:
    """The derivative of a body, with each group of tangents after its primals; and which go in and which come out."""
    consts, carry, xs = split_list(nonzeros, num_consts, num_carry)

    def derive(carry: list[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        return ad.jvp_jaxpr(jaxpr, consts + carry + xs, carry + [False] * (len(jaxpr.outvars) - num_carry))

    carry = settle(carry, lambda flags: derive(flags)[1])
    derived, nonzeros_out = derive(carry)
    nonzeros = consts + carry + xs
    invars = _interleaved(*split_list(derived.invars, len(nonzeros)), nonzeros, num_consts, num_carry)  # type: ignore[call-arg]
    outvars = _interleaved(*split_list(derived.outvars, len(nonzeros_out)), nonzeros_out, num_carry)  # type: ignore[call-arg]
    return rewired(derived, invars, outvars), nonzeros, nonzeros_out


def jvp_loop(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    jaxpr: ClosedJaxpr,
    num_consts: int,
    num_carry: int,
    bind: Callable[[list[Any], ClosedJaxpr, int, int], list[Any]],
) -> tuple[list[Any], list[Any]]:
    """The JVP rule of a loop, which `bind(args, body, num_consts, num_carry)` runs."""
    given = [type(t) is not ad.Zero for t in tangents]
    derived, nonzeros, nonzeros_out = jvp_loop_body(jaxpr, given, num_consts, num_carry)
    tangents = [ad.instantiate_zeros(t) for t in select(nonzeros, tangents)]
    extra_consts, extra_carry = sum(nonzeros[:num_consts]), sum(nonzeros_out[:num_carry])
    args = _interleaved(primals, tangents, nonzeros, num_consts, num_carry)
    results = bind(args, derived, num_consts + extra_consts, num_carry + extra_carry)
    carry, carry_tangents, ys, y_tangents = split_list(results, num_carry, extra_carry, len(nonzeros_out) - num_carry)
    zeros = map(ad.Zero.from_primal_value, select(negated(nonzeros_out), carry + ys))
    return carry + ys, merge(nonzeros_out, zeros, carry_tangents + y_tangents)


def unknown_carries(jaxpr: ClosedJaxpr, unknowns: Sequence[bool], num_consts: int, num_carry: int) -> list[bool]:
    """The carries that an unknown input reaches, in any number of steps."""
    consts, carry, xs = split_list(unknowns, num_consts, num_carry)
    ys = [False] * (len(jaxpr.outvars) - num_carry)
    # Following the equations finds the answer at once in most loops, and `settle` then only has to confirm it.
    carry = settle(carry, lambda flags: dependent_outputs(jaxpr, consts + flags + xs, False))
    return settle(carry, lambda flags: pe.partial_eval_jaxpr_nounits(jaxpr, consts + flags + xs, flags + ys)[2])


class SplitBody(NamedTuple):
    """A scan's body in three parts: what can be computed before the loop, the known loop, and the unknown loop."""

    hoisted: ClosedJaxpr  # from the known constants to the residuals that are the same at every step
    known: ClosedJaxpr
    unknown: ClosedJaxpr  # takes those residuals before its constants, and the stacked ones before its xs
    unknowns_in: list[bool]
    unknowns_out: list[bool]
    stacked: list[int]  # where each other residual is, among the known loop's xs and then its ys


@memoised
def split_body(jaxpr: ClosedJaxpr, unknowns: Sequence[bool], num_consts: int, num_carry: int) -> SplitBody:
    consts, _, xs = split_list(unknowns, num_consts, num_carry)
    carry = unknown_carries(jaxpr, unknowns, num_consts, num_carry)
    forced = carry + [False] * (len(jaxpr.outvars) - num_carry)
    known, unknown, unknowns_out, _ = pe.partial_eval_jaxpr_nounits(jaxpr, consts + carry + xs, forced)
    known_consts, known_carry, known_xs = split_list(known.invars, consts.count(False), carry.count(False))
    outputs, residuals = split_list(known.outvars, unknowns_out.count(False))

    per_step = [False] * len(known_consts) + [True] * len(known_carry + known_xs)
    varying = dependent_outputs(known, per_step, True)[len(outputs) :]
    invariant, stepwise = partition(varying, residuals)
    pure = known.jaxpr.replace(outvars=invariant, eqns=[eqn for eqn in known.eqns if not eqn.effects])
    hoisted = rewired(pruned(known.replace(jaxpr=pure)), known_consts)

    # A residual that is a slice of xs, or that is being stacked already, is not stacked again.
    slices = known_xs + outputs[len(known_carry) :]
    slices += [atom for atom in dict.fromkeys(stepwise) if atom not in slices]
    known = pruned(rewired(known, outvars=outputs[: len(known_carry)] + slices[len(known_xs) :]))

    residual_vars, loop_vars, x_vars = split_list(unknown.invars, len(residuals), sum(consts) + sum(carry))
    invariant_vars, stepwise_vars = partition(varying, residual_vars)
    unknown = rewired(unknown, invariant_vars + loop_vars + stepwise_vars + x_vars)
    return SplitBody(hoisted, known, unknown, consts + carry + xs, unknowns_out, [slices.index(x) for x in stepwise])


def pruned(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return pe.dce_closed_jaxpr(jaxpr, [True] * len(jaxpr.outvars), True)[0]


@memoised
def transpose_loop_body(
    jaxpr: ClosedJaxpr, linear: Sequence[bool], nonzeros: Sequence[bool], num_consts: int, num_carry: int
) -> tuple[ClosedJaxpr, list[bool], list[bool]]:
    """The transpose of a body whose carries are all linear; which cotangents it takes, and which it gives.

    It maps (other constants, running totals for linear constants, carry cotangents, other xs, cotangents of ys) to
    (totals, carry cotangents, cotangents of xs). The flags that it gives have an entry for each input of `jaxpr`.
    """
    linear_consts, _, linear_xs = map(sum, split_list(linear, num_consts, num_carry))
    carry, ys = split_list(nonzeros, num_carry)

    def derive(carry: list[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        return ad.transpose_jaxpr(jaxpr, linear, carry + ys, [False] * linear_consts + carry + [False] * linear_xs)

    carry = settle(carry, lambda flags: derive(flags)[1][linear_consts:])
    transposed, given = derive(carry)
    totals = transposed.out_avals[: sum(given[:linear_consts])]
    fixed, sliced = num_consts - linear_consts, len(linear) - num_consts - num_carry - linear_xs

    def step(*args: Any) -> list[Any]:
        consts, sums, cotangents, xs, y_cotangents = split_list(args, fixed, len(totals), sum(carry), sliced)
        results = transposed(*consts, *xs, *cotangents, *y_cotangents)
        return [*map(hooks.add, sums, results), *results[len(sums) :]]

    const_avals, x_avals, carry_avals, y_avals = split_list(transposed.in_avals, fixed, sliced, sum(carry))
    body = trace_closed(step, const_avals + totals + carry_avals + x_avals + y_avals)
    return body, carry + ys, merge(linear, [False] * len(linear), given)


@memoised
def _dce_body(
    jaxpr: ClosedJaxpr, used_outputs: Sequence[bool], num_consts: int, num_carry: int
) -> tuple[ClosedJaxpr, list[bool], list[bool]]:
    carry, ys = split_list(used_outputs, num_carry)
    num_xs = len(jaxpr.invars) - num_consts - num_carry

    def prune(carry: list[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        return pe.dce_closed_jaxpr(jaxpr, carry + ys, [False] * num_consts + carry + [False] * num_xs)

    carry = settle(carry, lambda flags: prune(flags)[1][num_consts:])
    return *prune(carry), carry + ys


class Scan(Builtin):
    """The body maps (constants, carry, a slice of each of xs) to (carry, a slice of each of ys)."""

    multiple_results = True
    cache_types = False

    def abstract(
        self, *avals: Any, jaxpr: ClosedJaxpr, length: int, num_consts: int, num_carry: int, **params: Any
    ) -> list[Any]:
        consts, carry, xs = split_list(jaxpr.in_avals, num_consts, num_carry)
        carry_out, ys = split_list(jaxpr.out_avals, num_carry)
        bodies.check_types("scan", avals, consts + carry + [unmapped_aval(length, 0, x) for x in xs])
        bodies.check_types("scan", carry_out, carry)
        return carry_out + [unmapped_aval(length, 0, y) for y in ys]

    def effects(self, *avals: Any, jaxpr: ClosedJaxpr, **params: Any) -> frozenset[Any]:
        return jaxpr.effects

    def evaluate(self, *args: Any, **params: Any) -> list[Any]:
        jaxpr, length, num_carry = params["jaxpr"], params["length"], params["num_carry"]
        if length and not bodies.interpreting():
            return bodies.run_compiled(self, jaxpr, args, params)
        carry_avals, y_avals = split_list(self.abstract(*[x.aval for x in args], **params), num_carry)
        consts, carry, xs = split_list(args, params["num_consts"], num_carry)
        sources = [(aval, x._numpy()) for aval, x in zip(jaxpr.in_avals[len(consts) + num_carry :], xs)]
        ys = [np.empty(aval.shape, aval.storage) for aval in y_avals]
        for i in reversed(range(length)) if params["reverse"] else range(length):
            results = jaxpr(*consts, *carry, *[ArrayImpl(aval, x[i, ...]) for aval, x in sources])
            carry = results[:num_carry]
            for y, result in zip(ys, results[num_carry:]):
                y[i, ...] = result._numpy()
        return bodies.with_types(carry, carry_avals) + [ArrayImpl(aval, y) for aval, y in zip(y_avals, ys)]

    def jvp(
        self, primals: Any, tangents: Any, *, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **params: Any
    ) -> Any:
        def bind(args: list[Any], body: ClosedJaxpr, num_consts: int, num_carry: int) -> list[Any]:
            return self.bind(*args, jaxpr=body, num_consts=num_consts, num_carry=num_carry, **params)

        return jvp_loop(primals, tangents, jaxpr, num_consts, num_carry, bind)

    def _run_known(
        self, args: Sequence[Any], unknowns: Sequence[bool], params: dict[str, Any]
    ) -> tuple[SplitBody, list[Any], list[Any], dict[str, Any]]:
        """Run the known part. Gives the split, the known outputs, and the unknown loop's arguments and parameters."""
        sizes = params["num_consts"], params["num_carry"]
        split = split_body(params["jaxpr"], unknowns, *sizes)
        groups = map(partition, split_list(split.unknowns_in, *sizes), split_list(args, *sizes))
        (consts, other_consts), (carry, other_carry), (xs, other_xs) = groups
        results = []
        if split.known.outvars or split.known.effects:
            known_params = params | {"jaxpr": split.known, "num_consts": len(consts), "num_carry": len(carry)}
            results = self.bind(*consts, *carry, *xs, **known_params)
        slices = xs + results[len(carry) :]
        other_consts = split.hoisted(*consts) + other_consts
        rest = other_consts + other_carry + [slices[position] for position in split.stacked] + other_xs
        params = params | {"jaxpr": split.unknown, "num_consts": len(other_consts), "num_carry": len(other_carry)}
        return split, results[: split.unknowns_out.count(False)], rest, params

    def partial_eval(self, trace: pe.JaxprTrace, *args: Any, **params: Any) -> list[Any]:
        split, known_outputs, rest, params = self._run_known(args, [trace.owns(x) for x in args], params)
        return merge(split.unknowns_out, known_outputs, trace.stage(self, rest, params))

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        jaxpr, num_consts, num_carry = params["jaxpr"], params["num_consts"], params["num_carry"]
        linear = [ad.is_undefined_primal(x) for x in args]
        consts, carry, xs = split_list(linear, num_consts, num_carry)
        if all(settle(carry, lambda flags: dependent_outputs(jaxpr, consts + flags + xs, True))):
            return self._transpose_linear(cotangents, args, params)
        # Some carry, such as a counter, is not linear: run that part forwards first.
        split, _, rest, params = self._run_known(args, linear, params)
        results = self._transpose_linear(select(split.unknowns_out, cotangents), rest, params)
        return merge(linear, [None] * len(args), select(map(ad.is_undefined_primal, rest), results))

    def _transpose_linear(self, cotangents: Sequence[Any], args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        num_consts, num_carry = params["num_consts"], params["num_carry"]
        linear = [ad.is_undefined_primal(x) for x in args]
        linear[num_consts : num_consts + num_carry] = [True] * num_carry
        nonzeros = [type(x) is not ad.Zero for x in cotangents]
        body, taken, given = transpose_loop_body(params["jaxpr"], linear, nonzeros, num_consts, num_carry)
        consts, xs = split_list(select(negated(linear), args), linear[:num_consts].count(False))
        carry, ys = split_list([ad.instantiate_zeros(x) for x in select(taken, cotangents)], sum(taken[:num_carry]))
        carry = [hooks.zeros(aval) for aval in body.out_avals[: sum(given[:num_consts])]] + carry
        changes = {"jaxpr": body, "num_consts": len(consts), "num_carry": len(carry), "reverse": not params["reverse"]}
        return merge(given, [None] * len(args), self.bind(*consts, *carry, *xs, *ys, **params | changes))

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if axis_data.name is None and all(dim is None for dim in dims):
            return batching.bind_unbatched(self, args, params)
        jaxpr, sizes = params["jaxpr"], (params["num_consts"], params["num_carry"])
        (consts, carry, xs), (const_dims, carry_dims, x_dims) = split_list(args, *sizes), split_list(dims, *sizes)
        xs = [batching.moveaxis(x, 0, 1) if dim == 0 else x for x, dim in zip(xs, x_dims)]
        slice_dims = [None if dim is None else max(dim - 1, 0) for dim in x_dims]

        def derive(batched: list[bool]) -> tuple[ClosedJaxpr, list[Any]]:
            axes = [(dim or 0) if flag else None for dim, flag in zip(carry_dims, batched)]
            out_axes = axes + [None] * (len(jaxpr.outvars) - len(axes))
            return batching.batch_jaxpr_to(jaxpr, axis_data, const_dims + axes + slice_dims, out_axes)

        batched = settle(
            [dim is not None for dim in carry_dims], lambda flags: [d is not None for d in derive(flags)[1]]
        )
        body, dims_out = derive(batched)
        carry = [
            batching.broadcast(x, axis_data.size, 0) if flag and dim is None else x
            for x, dim, flag in zip(carry, carry_dims, batched)
        ]
        dims_out = dims_out[: len(carry)] + [None if dim is None else dim + 1 for dim in dims_out[len(carry) :]]
        return self.bind(*consts, *carry, *xs, **params | {"jaxpr": body}), dims_out

    def dce(self, used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
        jaxpr, sizes = eqn.params["jaxpr"], (eqn.params["num_consts"], eqn.params["num_carry"])
        body, used, kept = _dce_body(jaxpr, used_outputs, *sizes)
        if body is jaxpr:
            return used, eqn
        num_consts, num_carry, _ = map(sum, split_list(used, *sizes))
        params = eqn.params | {"jaxpr": body, "num_consts": num_consts, "num_carry": num_carry}
        return used, eqn.replace(invars=select(used, eqn.invars), outvars=select(kept, eqn.outvars), params=params)


scan_p = Scan("scan")


def bind_scan(
    body: ClosedJaxpr,
    consts: Sequence[Any],
    carry: Sequence[Any],
    xs: Sequence[Any],
    length: int,
    reverse: bool = False,
    unroll: int = 1,
) -> list[Any]:
    """Run a traced body as a scan, and give the last carry followed by the ys."""
    if takes_refs(body):
        num_ys = len(body.outvars) - len(carry)

        def run(values: list[Any], changed: list[bool]) -> list[Any]:
            # A reference that the body closes over is carried, and one that it scans over is stacked again.
            moved = merge(ref_inputs(body), [False] * len(values), changed)[: len(consts)]
            const_values, _, x_values = split_list(values, len(consts), len(carry))
            fixed, carried = partition(moved, const_values)
            pure = bodies.carrying(discharged(body, changed), moved, len(carry), num_ys)
            results = bind_scan(pure, fixed, [*carry, *carried], x_values, length, reverse, unroll)
            last, carried, ys, stacked = split_list(results, len(carry), len(carried), num_ys)
            return last + ys + carried + stacked

        return through_values([*consts, *carry, *xs], [body], run)
    body, constant = bodies.lift_constant_carries(body, len(consts), len(carry))
    carry, lifted = partition(constant, carry)
    sizes = {"num_consts": len(consts) + len(lifted), "num_carry": len(carry)}
    results = scan_p.bind(
        *consts, *lifted, *carry, *xs, jaxpr=body, length=length, reverse=reverse, unroll=unroll, **sizes
    )
    return merge(constant, results, lifted) + results[len(carry) :]


def scan_length(xs: Sequence[Any], xs_tree: PyTreeDef, length: Any) -> int:
    for position, x in enumerate(xs):
        if not x.aval.shape:
            raise ValueError(
                with_user_line(
                    f"scan got value with no leading axis to scan over: xs{leaf_paths(xs_tree)[position]} is "
                    f"{x.aval.str_short()}. Close over a value that is the same at every step."
                )
            )
    sizes = [x.aval.shape[0] for x in xs]
    if length is not None:
        length = concrete_or_error(operator.index, length, "The `length` of a scan must be known while tracing.")
        if length < 0:
            raise ValueError(with_user_line(f"scan: `length` must not be negative, but got {length}."))
    elif not sizes:
        raise ValueError(with_user_line("scan got no values to scan over and `length` not provided. Give one of them."))
    if len({*sizes, sizes[0] if length is None else length}) > 1:
        found = ", ".join(f"xs{path} has {size}" for path, size in zip(leaf_paths(xs_tree), sizes))
        problem = "values with different" if length is None else f"`length` argument of {length} which disagrees with"
        raise ValueError(with_user_line(f"scan got {problem} leading axis sizes: {found}. They must all be equal."))
    return sizes[0] if length is None else length


def unroll_factor(unroll: Any, length: int) -> int:
    """How many steps to lay out in a row: True and 0 mean all of them."""
    if isinstance(unroll, bool):
        return max(length, 1) if unroll else 1
    unroll = concrete_or_error(operator.index, unroll, "`unroll` must be known while tracing.")
    if unroll < 0:
        raise ValueError(with_user_line(f"`unroll` must be a `bool` or a non-negative `int`, but got {unroll}."))
    return unroll or max(length, 1)


def _step(f: Callable[..., Any], carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
    result = f(carry, x)
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            with_user_line(
                f"scan body output must be a pair, but {function_name(f)} returned {result!r:.200}. "
                "Return (carry, y), with None for y if there is nothing to stack."
            )
        )
    return result[0], result[1]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each slice `x` of `xs`, and give the last carry and the stacked `y`s.

    `f` is traced once, so the carry keeps its structure, shapes and dtypes. `length` gives the number of steps when
    there is no `xs`; `reverse` goes from the last slice to the first; `unroll` is a hint to the compiler.
    """
    bodies.require_callable("scan", f=f)
    (carry, carry_tree), (slices, xs_tree) = bodies.flatten_arrays(init), bodies.flatten_arrays(xs)
    length = scan_length(slices, xs_tree, length)
    unroll = unroll_factor(unroll, length)
    if settings.jax_disable_jit and length and not any(map(is_ref, slices)):
        init, steps = carry_tree.unflatten(carry), {}
        for i in reversed(range(length)) if reverse else range(length):
            init, steps[i] = _step(f, init, xs_tree.unflatten([index_in_dim(x, i, keepdims=False) for x in slices]))
        return init, tree_map(lambda *ys: stack([to_array(y) for y in ys]), *[steps[i] for i in range(length)])
    in_tree, x_avals = treedef_tuple([carry_tree, xs_tree]), [mapped_aval(length, 0, x.aval) for x in slices]

    def trace(carry_avals: list[Any]) -> tuple[bodies.Body, PyTreeDef]:
        body = bodies.trace_body("scan", f, in_tree, carry_avals + x_avals, _step)
        return body, body.out_tree.children()[0]

    body, carry = bodies.trace_loop_body("scan", f, carry, carry_tree, trace)
    return body.out_tree.unflatten(bind_scan(body.jaxpr, body.consts, carry, slices, length, bool(reverse), unroll))
