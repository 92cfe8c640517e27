"""Differentiating the body of a loop: its JVP, its split into known and unknown parts, and its transpose."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, Literal, memoised
from cotan._core.lists import merge, partition, select, split_list
from cotan._core.staging import trace_closed
from cotan.interpreters import ad
from cotan.interpreters import partial_eval as pe
from cotan.lax._accumulation import Accumulator, Product
from cotan.lax._bodies import rewired, settle
from cotan.lax._call import dependent_outputs

_CHEAP = frozenset(
    "mul neg integer_pow square max min select_n convert_element_type broadcast_in_dim reshape squeeze transpose "
    "slice".split()
)
_MOST_REPEATED = 4  # equations, for one residual


def _interleaved(values: Sequence[Any], nonzeros: Sequence[bool], *sizes: int) -> list[Any]:
    """From primals and then tangents, each group of primals followed by its tangents. The last group has no size."""
    primals, tangents = split_list(values, len(nonzeros))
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
    invars = _interleaved(derived.invars, nonzeros, num_consts, num_carry)
    outvars = _interleaved(derived.outvars, nonzeros_out, num_carry)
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
    given = ad.nonzero_flags(tangents)
    derived, nonzeros, nonzeros_out = jvp_loop_body(jaxpr, given, num_consts, num_carry)
    tangents = [ad.instantiate_zeros(t) for t in select(nonzeros, tangents)]
    extra_consts, extra_carry = sum(nonzeros[:num_consts]), sum(nonzeros_out[:num_carry])
    args = _interleaved([*primals, *tangents], nonzeros, num_consts, num_carry)
    results = bind(args, derived, num_consts + extra_consts, num_carry + extra_carry)
    carry, carry_tangents, ys, y_tangents = split_list(results, num_carry, extra_carry, len(nonzeros_out) - num_carry)
    return carry + ys, ad.with_zeros(carry + ys, nonzeros_out, carry_tangents + y_tangents)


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
    known, unknown = _recomputing(known, unknown, len(outputs), known_consts + known_xs + outputs[len(known_carry) :])
    residuals = known.outvars[len(outputs) :]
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


def _recomputing(
    known: ClosedJaxpr, unknown: ClosedJaxpr, num_outputs: int, free: Sequence[Any]
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The same split, in which a residual that is a cheap function of others, or of `free` values, is computed again.

    Storing an element for each step and reading it back costs more than a few additions and multiplications.
    """
    residuals = known.outvars[num_outputs:]
    makers = {var: eqn for eqn in known.eqns if eqn.primitive.name in _CHEAP for var in eqn.outvars}
    # A sum may be fused with a product in one loop and not in the other, and then round differently.
    makers |= {
        eqn.outvars[0]: eqn
        for eqn in known.eqns
        if eqn.primitive.name in ("add", "sub")
        and Literal in map(type, eqn.invars)
        and makers.keys().isdisjoint(eqn.invars)
    }
    available = {*residuals, *free}

    def cost(atom: Any, budget: int) -> int:
        """How many equations it takes to make a value from available ones, or more than `budget`."""
        if atom not in makers:
            return budget + 1
        total = 1
        for x in makers[atom].invars:
            if type(x) is not Literal and x not in available and total <= budget:
                total += cost(x, budget - total)
        return total

    def is_broadcast(var: Any) -> bool:
        return var in makers and makers[var].primitive.name == "broadcast_in_dim"

    again = {
        var
        for var in residuals
        if var not in free and (cost(var, _MOST_REPEATED) <= _MOST_REPEATED or is_broadcast(var))
    }
    if not again:
        return known, unknown
    available.update(makers[var].invars[0] for var in again if is_broadcast(var))
    needed, eqns = set(residuals), []
    for eqn in reversed(known.eqns):
        if any(var in needed and (var in again or var not in available) for var in eqn.outvars):
            eqns.append(eqn)
            needed.update(x for x in eqn.invars if type(x) is not Literal)
    made = {var for eqn in eqns for var in eqn.outvars}
    defined = [*known.jaxpr.constvars, *known.invars, *[var for eqn in known.eqns for var in eqn.outvars]]
    stored = [var for var in defined if var in needed and var not in made]
    restore = ClosedJaxpr(Jaxpr([], stored, residuals, eqns[::-1]), [])

    def later(*args: Any) -> list[Any]:
        return unknown(*restore(*args[: len(stored)]), *args[len(stored) :])

    unknown = trace_closed(later, restore.in_avals + unknown.in_avals[len(residuals) :])
    return rewired(known, outvars=known.outvars[:num_outputs] + stored), unknown


def pruned(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return pe.dce_closed_jaxpr(jaxpr, [True] * len(jaxpr.outvars), True)[0]


class TransposedBody(NamedTuple):
    """The transpose of a body whose carries are all linear.

    It maps (other constants, running totals for linear constants, carry cotangents, other xs, cotangents of ys) to
    (totals, carry cotangents, cotangents of xs, the two factors of each product).
    """

    jaxpr: ClosedJaxpr
    taken: list[bool]  # for each output of the body, whether its cotangent is an input
    given: list[bool]  # for each input of the body, whether its cotangent is an output
    products: list[tuple[int, Product]]  # what is still to be added to which total after the loop


@memoised
def transpose_loop_body(
    jaxpr: ClosedJaxpr,
    linear: Sequence[bool],
    nonzeros: Sequence[bool],
    num_consts: int,
    num_carry: int,
    length: int | None,
) -> TransposedBody:
    linear_consts, _, linear_xs = map(sum, split_list(linear, num_consts, num_carry))
    carry, ys = split_list(nonzeros, num_carry)

    def derive(carry: list[bool]) -> tuple[ClosedJaxpr, list[bool]]:
        return ad.transpose_jaxpr(jaxpr, linear, carry + ys, [False] * linear_consts + carry + [False] * linear_xs)

    carry = settle(carry, lambda flags: derive(flags)[1][linear_consts:])
    transposed, given = derive(carry)
    totals = transposed.out_avals[: sum(given[:linear_consts])]
    fixed, sliced = num_consts - linear_consts, len(linear) - num_consts - num_carry - linear_xs
    products: list[tuple[int, Product]] = []

    def step(*args: Any) -> list[Any]:
        consts, sums, cotangents, xs, y_cotangents = split_list(args, fixed, len(totals), sum(carry), sliced)
        accumulator = Accumulator(length, xs + y_cotangents)
        factors: list[Any] = []
        results = accumulator.run(transposed, [accumulator.wrap(x) for x in consts + xs + cotangents + y_cotangents])
        for position, total in enumerate(sums):
            results[position], postponed = accumulator.wrap(total).plus(results[position]).without_products()
            products.extend((position, product) for product, _ in postponed)
            factors.extend(x for _, pair in postponed for x in pair)
        return [x.value() for x in results] + factors

    const_avals, x_avals, carry_avals, y_avals = split_list(transposed.in_avals, fixed, sliced, sum(carry))
    body = pruned(trace_closed(step, const_avals + totals + carry_avals + x_avals + y_avals))
    return TransposedBody(body, carry + ys, merge(linear, [False] * len(linear), given), products)
