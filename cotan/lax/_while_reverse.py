"""Reverse mode through a loop whose number of steps is unknown, in a fixed amount of memory.

Partial evaluation counts the steps and saves nothing else. The transposed loop then recomputes the states that it
needs from a stack of checkpoints, spaced by the binomial rule (Griewank, 1992): with `c` slots and no step run more
than `r` times, it can reverse (c + r)! / (c! r!) steps. 256 slots reverse 33,000 steps for three more forward passes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core import dtypes, hooks
from cotan._core.array import scalar, scalar_like, typeof
from cotan._core.avals import ShapedArray, unmapped_aval
from cotan._core.jaxpr import ClosedJaxpr, Var, memoised
from cotan._core.lists import merge, negated, partition, select, split_list
from cotan._core.sizes import typical
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan.interpreters import ad
from cotan.interpreters import partial_eval as pe
from cotan.lax import _lanes as lanes
from cotan.lax._arithmetic import add, sub
from cotan.lax._arithmetic import max as maximum
from cotan.lax._arithmetic import min as minimum
from cotan.lax._bodies import rewired, without_effects
from cotan.lax._call import dependent_outputs, jit_p
from cotan.lax._cond import cond as branch
from cotan.lax._convert import convert
from cotan.lax._dynamic import dynamic_index_in_dim, dynamic_update_index_in_dim
from cotan.lax._formula import Term
from cotan.lax._logic import lt
from cotan.lax._loop_rules import pruned, split_body, transpose_loop_body, unknown_carries
from cotan.lax._while import loop_params, while_loop, while_p

_COUNT = ShapedArray((), dtypes.int64)
_SLOT = ShapedArray((), dtypes.int32)
_REAL = ShapedArray((), dtypes.float64)
FEWEST_SLOTS, MOST_SLOTS = 16, 256
_CHECKPOINT_BYTES = 1 << 19  # between those limits, as many slots as fit in this


def _plus(x: Any, amount: int) -> Any:
    return add(x, scalar_like(x, amount))


def _counting(body: ClosedJaxpr, counter: ShapedArray) -> ClosedJaxpr:
    """The body with a last carry that counts its steps."""
    increment = trace_closed(lambda count: [_plus(count, 1)], [counter])
    changes = {name: getattr(body, name) + getattr(increment, name) for name in ("invars", "outvars", "eqns")}
    return body.replace(jaxpr=body.jaxpr.replace(**changes))


@memoised
def _known_loop(
    body: ClosedJaxpr, cond: ClosedJaxpr, cond_unknowns: Sequence[bool], body_unknowns: Sequence[bool]
) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The condition and body of the known part of a loop, which also counts the steps of each lane."""
    counter = ShapedArray(cond.out_avals[0].shape, _COUNT.dtype)
    carry = list(body_unknowns[len(body_unknowns) - len(body.outvars) :])
    known_body = pe.partial_eval_jaxpr_nounits(body, body_unknowns, carry)[0]
    known_body = pruned(rewired(known_body, outvars=known_body.outvars[: carry.count(False)]))
    known_cond = pe.partial_eval_jaxpr_nounits(cond, cond_unknowns, False)[0]
    known_cond = pruned(rewired(known_cond, [*known_cond.invars, Var(counter)], known_cond.outvars[:1]))
    return known_cond, _counting(known_body, counter)


@memoised
def _replay(body: ClosedJaxpr, unknowns: Sequence[bool], counter: ShapedArray) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    """The condition and body that repeat a counted number of steps, without repeating the known part's effects."""
    carry = list(unknowns[len(unknowns) - len(body.outvars) :])
    if body.effects:
        known, unknown, _, _ = pe.partial_eval_jaxpr_nounits(body, unknowns, carry)
        silent = without_effects(known)
        if silent.effects:
            raise ValueError(
                with_user_line(
                    "Reverse-mode differentiation of a while_loop runs its steps again, but this one uses the result "
                    "of an io_callback, which must run only once. Use scan, or pure_callback."
                )
            )

        def step(*args: Any) -> list[Any]:
            known_args, unknown_args = partition(unknowns, args)
            outputs, residuals = split_list(silent(*known_args), carry.count(False))
            return merge(carry, outputs, unknown(*residuals, *unknown_args))

        body = trace_closed(step, body.in_avals)
    cond = trace_closed(lambda steps, *state: [lt(state[-1], steps)], [counter, *body.out_avals, counter])
    return cond, _counting(body, counter)


def _unknowns(cond: ClosedJaxpr, body: ClosedJaxpr, flags: Sequence[bool]) -> tuple[list[bool], list[bool], list[bool]]:
    cond_flags, body_flags = split_list(flags, len(cond.invars) - len(body.outvars))
    num_consts = len(body_flags) - len(body.outvars)
    return cond_flags, body_flags[:num_consts], unknown_carries(body, body_flags, num_consts, len(body.outvars))


def partial_eval(trace: pe.JaxprTrace, args: Sequence[Any], cond: ClosedJaxpr, body: ClosedJaxpr) -> list[Any]:
    cond_flags, body_flags, carry_flags = _unknowns(cond, body, [trace.owns(x) for x in args])
    if pe.partial_eval_jaxpr_nounits(cond, cond_flags + carry_flags, False)[2][0]:
        return trace.stage(while_p, args, loop_params(cond, body))
    known_cond, known_body = _known_loop(body, cond, cond_flags + carry_flags, body_flags + carry_flags)
    zero = hooks.zeros(known_body.out_avals[-1])
    known_args = select(negated(cond_flags + body_flags + carry_flags), args)
    *outputs, steps = while_p.bind(*known_args, zero, **loop_params(known_cond, known_body))
    # The count, not the condition, ends the replay: rounding must not change its number of steps.
    replay = _replay(body, body_flags + carry_flags, typeof(zero))
    staged = trace.stage(while_p, [steps, *args[len(cond_flags) :], zero], loop_params(*replay))
    return merge(carry_flags, outputs, select(carry_flags, staged[:-1]))


def _stride(steps: Any, slots: Any) -> Any:
    """How far ahead to put the next checkpoint, to reverse `steps` (two or more) with `slots` slots free."""
    m, c = Term(convert(steps, _REAL.dtype)), Term(convert(slots, _REAL.dtype))

    def repeat_once_more(state: tuple[Any, ...]) -> tuple[Any, ...]:
        repeats, _, before, reach = state
        r = Term(repeats) + 1
        return r.value, before, reach, (Term(reach) * (c + r) / r).value

    # How many steps can be reversed with r - 2, r - 1 and r repeats, for the least r that is enough.
    start = tuple(scalar(value, _REAL) for value in (0, 0, 0, 1))
    _, two_fewer, one_fewer, reach = while_loop(lambda state: lt(state[3], m.value), repeat_once_more, start)
    # The steps after the checkpoint have one slot fewer, with which `reach - one_fewer` can be reversed.
    stride = convert(maximum((m - Term(reach) + Term(one_fewer)).value, two_fewer), _COUNT.dtype)
    longest = _plus(steps, -1)
    stride = minimum(maximum(stride, scalar(1, _COUNT)), longest)
    return lanes.select_lanes(lt(slots, scalar(2, _SLOT)), longest, stride)


def reverse_steps(
    steps: Any,
    state: list[Any],
    forward: Callable[[list[Any]], list[Any]],
    cotangents: list[Any],
    backward: Callable[[list[Any], list[Any]], list[Any]],
) -> list[Any]:
    """Apply `cotangents = backward(state, cotangents)` to the state before each forward step, last first."""
    size = sum(typeof(x).nbytes for x in state)
    slots = min(max(_CHECKPOINT_BYTES // max(typical(size), 1), FEWEST_SLOTS), MOST_SLOTS)
    # Under vmap every lane follows the longest one's schedule, so that the stack is indexed alike in all of them.
    longest = lanes.lane_max_p.bind(steps)
    first = [scalar(0, _COUNT), *state]  # a checkpoint is a position and the state there

    def load(stack: list[Any], top: Any) -> list[Any]:
        return [dynamic_index_in_dim(x, top, 0, False, allow_negative_indices=False) for x in stack]

    def store(stack: list[Any], top: Any, checkpoint: list[Any]) -> list[Any]:
        return [
            dynamic_update_index_in_dim(x, y, top, 0, allow_negative_indices=False) for x, y in zip(stack, checkpoint)
        ]

    def advance(checkpoint: list[Any]) -> list[Any]:
        position, *state = checkpoint
        return [_plus(position, 1), *branch(lt(position, steps), forward, lambda same: same, state)]

    def undo_last(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        end, top, stack, cotangents = loop
        last = _plus(end, -1)

        def push(saved: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            top, stack = saved
            start = load(stack, top)
            target = add(start[0], _stride(sub(end, start[0]), sub(scalar(slots - 1, _SLOT), top)))
            reached = while_loop(lambda checkpoint: lt(checkpoint[0], target), advance, start)
            return _plus(top, 1), store(stack, _plus(top, 1), reached)

        top, stack = while_loop(lambda saved: lt(load(saved[1][:1], saved[0])[0], last), push, (top, stack))
        cotangents = branch(lt(last, steps), backward, lambda _, same: same, load(stack[1:], top), cotangents)
        return last, _plus(top, -1), stack, cotangents

    bottom = scalar(0, _SLOT)
    stack = store([hooks.zeros(unmapped_aval(slots, 0, typeof(x))) for x in first], bottom, first)
    return while_loop(lambda loop: lt(first[0], loop[0]), undo_last, (longest, bottom, stack, cotangents))[-1]


def _count_steps(cond: ClosedJaxpr, body: ClosedJaxpr, args: Sequence[Any]) -> Any:
    """How many steps each lane of a loop takes. For a replay, all that remains of the loop is its counter."""

    def count(*args: Any) -> list[Any]:
        return while_p.bind(*args, hooks.zeros(body.out_avals[-1]), **loop_params(cond, body))[-1:]

    return pruned(trace_closed(count, [typeof(x) for x in args]))(*args)[0]


@memoised
def _transposed(
    body: ClosedJaxpr, cond: ClosedJaxpr, linear: Sequence[bool], nonzeros: Sequence[bool]
) -> tuple[ClosedJaxpr, list[bool]]:
    """A jaxpr from (the inputs that are not linear, nonzero cotangents of linear carries) to the flagged cotangents."""
    num_carry = len(body.outvars)
    cond_flags, body_flags, carry_flags = split_list(linear, len(cond.invars) - num_carry, len(body.invars) - num_carry)
    if any(dependent_outputs(cond, cond_flags + carry_flags, True)) or body.effects or cond.effects:
        raise ValueError(
            with_user_line(
                "A while_loop cannot be transposed if it has effects, or if its condition depends on a linear input."
            )
        )
    counted = _known_loop(body, cond, cond_flags + carry_flags, body_flags + carry_flags)
    split = split_body(body, body_flags + carry_flags, len(body_flags), num_carry)
    num_fixed, num_state = len(split.hoisted.outvars), carry_flags.count(False)
    flags = [False] * num_fixed + [True] * sum(body_flags + carry_flags) + [False] * len(split.stacked)
    step_back, taken, given, _ = transpose_loop_body(
        split.unknown, flags, nonzeros, num_fixed + sum(body_flags), len(nonzeros), None
    )
    step = pruned(rewired(split.known, outvars=split.known.outvars[:num_state]))
    total_avals = step_back.out_avals[: len(step_back.outvars) - sum(taken)]
    cotangent_avals = [aval.to_tangent_aval() for aval in select(carry_flags, body.out_avals)]

    def transposed(*args: Any) -> list[Any]:
        known, incoming = split_list(args, linear.count(False))
        _, consts, start = split_list(known, cond_flags.count(False), body_flags.count(False))
        fixed, steps = split.hoisted(*consts), _count_steps(*counted, known)
        incoming = merge(nonzeros, map(ad.Zero, select(negated(nonzeros), cotangent_avals)), incoming)
        cotangents = [*map(hooks.zeros, total_avals), *map(ad.instantiate_zeros, select(taken, incoming))]

        def forward(state: list[Any]) -> list[Any]:
            return step(*consts, *state)

        def backward(state: list[Any], cotangents: list[Any]) -> list[Any]:
            residuals = split.known(*consts, *state)[num_state:]
            return step_back(*fixed, *cotangents, *[residuals[position] for position in split.stacked])

        if not typeof(steps).shape:
            return reverse_steps(steps, start, forward, cotangents, backward)
        return _reverse_lanes(steps, start, forward, cotangents, backward, len(total_avals))

    avals = select(negated(linear), cond.in_avals[: len(cond_flags)] + body.in_avals) + select(
        nonzeros, cotangent_avals
    )
    given = given[num_fixed : len(given) - len(split.stacked)]
    return trace_closed(transposed, avals), [False] * len(cond_flags) + merge(
        body_flags + carry_flags, [False] * len(linear), given
    )


def _reverse_lanes(
    steps: Any, start: list[Any], forward: Any, cotangents: list[Any], backward: Any, num_totals: int
) -> list[Any]:
    """`reverse_steps` for a batched loop, where `steps` has a count for each lane.

    A lane that has finished takes its first step again, whose derivative is as finite as the true one, on a cotangent
    of zero. Its last state would not do: the loop may have stopped there just because the next step is NaN.
    """

    def unfinished(state: list[Any]) -> tuple[Any, list[Any]]:
        active = lt(state[0], steps)
        return active, [lanes.select_lanes(active, x, y) for x, y in zip(state[1:], start)]

    def lanes_forward(state: list[Any]) -> list[Any]:
        return [_plus(state[0], 1), *forward(unfinished(state)[1])]

    def lanes_backward(state: list[Any], cotangents: list[Any]) -> list[Any]:
        (active, state), (totals, carried) = unfinished(state), split_list(cotangents, num_totals)
        masked = [lanes.select_lanes(active, x, hooks.zeros(typeof(x))) for x in carried]
        totals, results = split_list(backward(state, totals + masked), num_totals)
        return totals + [lanes.select_lanes(active, x, y) for x, y in zip(results, carried)]

    longest = lanes.largest(steps)
    return reverse_steps(longest, [scalar(0, _COUNT), *start], lanes_forward, cotangents, lanes_backward)


def transpose(cotangents: Sequence[Any], args: Sequence[Any], cond: ClosedJaxpr, body: ClosedJaxpr) -> list[Any]:
    cond_flags, body_flags, carry_flags = _unknowns(cond, body, [ad.is_undefined_primal(x) for x in args])
    linear, cotangents = cond_flags + body_flags + carry_flags, select(carry_flags, cotangents)
    nonzeros = ad.nonzero_flags(cotangents)
    jaxpr, given = _transposed(body, cond, linear, nonzeros)
    results = jit_p.bind(
        *select(negated(linear), args), *select(nonzeros, cotangents), jaxpr=jaxpr, name="while_reverse"
    )
    return merge(given, [None] * len(args), results)
