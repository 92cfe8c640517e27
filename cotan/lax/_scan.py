"""`scan`: a loop of a known number of steps, which reads slices of some arrays and stacks its results."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import hooks
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import mapped_aval, unmapped_aval
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr, JaxprEqn, memoised
from cotan._core.lists import merge, negated, partition, select, split_list
from cotan._core.sizes import as_size, is_symbolic
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.trace import concrete_or_error, state
from cotan._core.tree import PyTreeDef, leaf_paths, tree_map, treedef_tuple
from cotan._core.typing import PyTree
from cotan.interpreters import ad, batching
from cotan.interpreters import partial_eval as pe
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax import _bodies as bodies
from cotan.lax._bodies import settle
from cotan.lax._builtin import Builtin
from cotan.lax._call import dependent_outputs, forward_inputs
from cotan.lax._loop_rules import SplitBody, jvp_loop, split_body, transpose_loop_body
from cotan.lax._refs import discharged, is_ref, must_discharge, ref_inputs, through_values
from cotan.lax._slicing import index_in_dim, stack

__all__ = ["scan", "scan_p"]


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


def _must_discharge(body: ClosedJaxpr, consts: Sequence[Any], carry: Sequence[Any], xs: Sequence[Any]) -> bool:
    # Batching transposes what is scanned over, which only a value allows.
    transposed = isinstance(state.trace, batching.BatchTrace) and any(map(is_ref, xs))
    return transposed or must_discharge([*consts, *carry, *xs], body)


class Scan(Builtin):
    """The body maps (constants, carry, a slice of each of xs) to (carry, a slice of each of ys)."""

    multiple_results = True
    cache_types = False

    def bind(self, *args: Any, **params: Any) -> Any:
        consts, carry, xs = split_list(args, params["num_consts"], params["num_carry"])
        if not _must_discharge(params["jaxpr"], consts, carry, xs):
            return super().bind(*args, **params)
        return bind_scan(params["jaxpr"], consts, carry, xs, params["length"], params["reverse"], params["unroll"])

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
        nonzeros = ad.nonzero_flags(cotangents)
        length = params["length"]
        body, taken, given, products = transpose_loop_body(
            params["jaxpr"], linear, nonzeros, num_consts, num_carry, length
        )
        consts, xs = split_list(select(negated(linear), args), linear[:num_consts].count(False))
        carry, ys = split_list([ad.instantiate_zeros(x) for x in select(taken, cotangents)], sum(taken[:num_carry]))
        carry = [hooks.zeros(aval) for aval in body.out_avals[: sum(given[:num_consts])]] + carry
        results = bind_scan(body, consts, carry, xs + ys, length, not params["reverse"], params["unroll"])
        results, factors = split_list(results, sum(given))
        for (position, product), lhs, rhs in zip(products, factors[::2], factors[1::2]):
            results[position] = hooks.add(results[position], product.over_steps(lhs, rhs))
        return merge(given, [None] * len(args), results)

    def batch_axis(self, axis_data: batching.AxisData, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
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
    if _must_discharge(body, consts, carry, xs):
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
    body, sources = forward_inputs(body, len(body.outvars) - len(carry), len(xs))
    sizes = {"num_consts": len(consts) + len(lifted), "num_carry": len(carry)}
    results = scan_p.bind(
        *consts, *lifted, *carry, *xs, jaxpr=body, length=length, reverse=reverse, unroll=unroll, **sizes
    )
    stacked = iter(results[len(carry) :])
    first_x = len(body.invars) - len(xs)
    return merge(constant, results, lifted) + [next(stacked) if at is None else xs[at - first_x] for at in sources]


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
        length = concrete_or_error(as_size, length, "The `length` of a scan must be known while tracing.")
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
    whole = 1 if is_symbolic(length) else max(length, 1)
    if isinstance(unroll, bool):
        return whole if unroll else 1
    unroll = concrete_or_error(operator.index, unroll, "`unroll` must be known while tracing.")
    if unroll < 0:
        raise ValueError(with_user_line(f"`unroll` must be a `bool` or a non-negative `int`, but got {unroll}."))
    return unroll or whole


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
    (carry, carry_tree), (slices, xs_tree) = flatten_arrays(init), flatten_arrays(xs)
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
