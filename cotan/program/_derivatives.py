"""Derivatives of programs, in stages: `linearize` pushes tangents forward, and `pullback` transposes what it made."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cotan._core.lists import merge, select, split_list
from cotan._core.source import with_user_line
from cotan.interpreters import ad
from cotan.interpreters import partial_eval as pe
from cotan.program._builder import Builder, define
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._operations import Kind
from cotan.program._primitives import label_p
from cotan.program._program import Program, check_program
from cotan.program._rules import Rules, with_rules, without_rules
from cotan.program._transforming import Hooks, Port, hooked, outputs_of, parameters_of, staged
from cotan.program._types import Spec

Which = int | str | Sequence[int | str] | None


@dataclasses.dataclass(frozen=True)
class Linearization:
    """A `program` from (primals, tangents) to (outputs, their tangents), which is linear in the tangents.

    `differentiated_parameters` has the position of each tangent's parameter, and `wrt` the same in the caller's order.
    """

    program: Program
    differentiated_parameters: tuple[int, ...]
    wrt: tuple[int, ...]
    primal_input_count: int
    tangent_input_count: int
    primal_output_count: int
    tangent_output_count: int

    def pullback(self, keep_primal_outputs: bool = False, **options: Any) -> "Pullback":
        """`cotan.program.pullback` of this linearization."""
        return pullback(self, keep_primal_outputs, **options)


@dataclasses.dataclass(frozen=True)
class Pullback:
    """A `program` from (primals, a cotangent for each output) to (any kept outputs, the cotangents of `wrt`)."""

    program: Program
    wrt: tuple[int, ...]
    primal_input_count: int
    cotangent_input_count: int
    primal_output_count: int


def _positions(program: Program, wrt: Which) -> tuple[int, ...]:
    check_program(program)
    floats = [position for position, spec in enumerate(program.input_specs) if spec.aval.kind == "f"]
    listed: Any = floats if wrt is None else wrt if isinstance(wrt, (list, tuple, range)) else [wrt]
    positions = tuple(map(program.parameter_index, listed))
    for position in set(positions).difference(floats):
        op = program.parameters[position]
        message = f"The parameter {op.name!r} has type {op.result}, but only floats can be differentiated."
        raise ProgramError(ErrorKind.NonDifferentiableParameter, message)
    if len(set(positions)) != len(positions):
        raise ProgramError(ErrorKind.InvalidOperation, f"wrt must list each parameter once, got {wrt}.")
    return positions


def _tangent_port(port: Port) -> Port:
    name, spec = port
    return name and f"d_{name}", Spec.of(spec.aval.to_tangent_aval(), spec.names)


def _forward(program: Program, wrt: Sequence[int], hooks: Hooks, jvp_rules: Rules, vjp_rules: Rules) -> Program:
    inputs, outputs = parameters_of(program), outputs_of(program)
    active = [position in wrt for position in range(len(inputs))]
    source = with_rules(program, jvp_rules, vjp_rules)

    def pushed(*args: Any) -> list[Any]:
        primals, given = split_list(args, len(inputs))
        zeros = [ad.Zero.from_primal_value(x) for x, flag in zip(primals, active) if not flag]
        results, tangents = ad.jvp_flat(source.jaxpr, primals, merge(active, zeros, given))
        return [*results, *map(ad.instantiate_zeros, tangents)]

    tangents_in = [(f"d_{name}", spec) for name, spec in select(active, inputs)]
    derived = staged(program, "jvp", pushed, inputs + tangents_in, outputs + list(map(_tangent_port, outputs)))
    return hooked(derived if source is program else without_rules(derived), hooks, "jvp")


def jvp(p: Program, wrt: Which = None, *, hooks: Hooks = None, jvp_rules: Rules = None) -> Program:
    """A program from (all primals, the tangents of `wrt` in parameter order) to (the outputs, their tangents).

    `wrt` has the positions or names of float parameters, and by default all of them. `jvp_rules` maps an operation's
    name, kind or target to `rule(ctx)`, which gets `Dual`s in `ctx.args` and returns a `Dual`, or just its tangent.
    """
    return _forward(p, _positions(p, wrt), hooks, jvp_rules, None)


def linearize(
    p: Program, wrt: Which = None, *, hooks: Hooks = None, jvp_rules: Rules = None, vjp_rules: Rules = None
) -> Linearization:
    """`jvp`, with what `pullback` needs to know. Where `vjp_rules` applies, the tangents can only be pulled back."""
    positions = _positions(p, wrt)
    derived = hooked(_forward(p, positions, hooks, jvp_rules, vjp_rules), hooks, "linearize")
    counts = len(p.parameters), len(positions), len(p.outputs), len(p.outputs)
    return Linearization(derived, tuple(sorted(positions)), positions, *counts)


def _backward(lin: Linearization, source: Program, keep: bool, hooks: Hooks) -> Pullback:
    inputs, tangents_in = split_list(parameters_of(lin.program), lin.primal_input_count)
    outputs, tangents_out = split_list(outputs_of(lin.program), lin.primal_output_count)
    order = [lin.differentiated_parameters.index(position) for position in lin.wrt]

    def pulled(*args: Any) -> list[Any]:
        primals, cotangents = split_list(args, len(inputs))
        avals = [spec.aval for _, spec in tangents_in]
        partial = [*map(pe.PartialVal.known, primals), *map(pe.PartialVal.unknown, avals)]
        linear, results, residuals = pe.trace_to_jaxpr_nounits(source.jaxpr, partial)
        kept, flowing = split_list(results, len(outputs))
        if not all(x.is_known() for x in kept):
            raise ProgramError(ErrorKind.InvalidOperation, "A rule or a hook has made an output depend on a tangent.")
        incoming = select([not x.is_known() for x in flowing], cotangents)
        found = ad.backward_pass(linear, residuals, list(map(ad.UndefinedPrimal, avals)), incoming)
        return [x.get_known() for x in kept if keep] + [ad.instantiate_zeros(found[position]) for position in order]

    cotangents_in = [(name or f"d_output{number}", spec) for number, (name, spec) in enumerate(tangents_out)]
    results = outputs * keep + [(None, tangents_in[position][1]) for position in order]
    derived = staged(lin.program, "pullback", pulled, inputs + cotangents_in, results)
    derived = hooked(derived if source is lin.program else without_rules(derived), hooks, "pullback")
    return Pullback(derived, lin.wrt, len(inputs), len(outputs), len(outputs) * keep)


def pullback(
    lin: Linearization, keep_primal_outputs: bool = False, *, hooks: Hooks = None, vjp_rules: Rules = None
) -> Pullback:
    """The transpose of a linearization, which computes only those primal values that it needs.

    `vjp_rules` has a `rule(ctx, cotangent)` for operations on tangents, which returns a cotangent for each operand.
    """
    if not isinstance(lin, Linearization):
        raise TypeError(with_user_line(f"pullback takes the result of `linearize`, not a {type(lin).__name__}."))
    return _backward(lin, with_rules(lin.program, None, vjp_rules), bool(keep_primal_outputs), hooks)


def _only_output(program: Program) -> Spec:
    check_program(program)
    specs = program.output_specs
    if len(specs) != 1:
        kind = ErrorKind.InvalidOperation
    elif specs[0].shape:
        kind = ErrorKind.RankMismatch
    elif specs[0].aval.kind != "f":
        kind = ErrorKind.DTypeMismatch
    else:
        return specs[0]
    message = f"A gradient needs exactly one output, a float scalar, but {program.name} has {list(specs)}."
    raise ProgramError(kind, f"{message} Use `pick`, or `pullback`.")


def _gradient(program: Program, wrt: Which, keep: bool, hooks: Hooks, jvp_rules: Rules, vjp_rules: Rules) -> Program:
    value = _only_output(program)
    lin = linearize(program, wrt, hooks=hooks, jvp_rules=jvp_rules, vjp_rules=vjp_rules)
    # The rules have been applied, but a forward one may have passed tangents to a custom call.
    back = _backward(lin, with_rules(lin.program, None, vjp_rules, Kind.custom_call), keep, hooks).program
    seed = hooked(define("seed", [], lambda b, _: b.constant(1, value)), hooks, "seed")
    builder = Builder(f"{'value_and_grad' if keep else 'grad'}({program.name})")
    args = [builder.copy(op, []) for op in program.parameters]
    results = zip(builder.call(back, *args, *builder.call(seed)), back.output_names)
    return builder.finish([x if name is None else builder._apply(label_p, [x], {"name": name}) for x, name in results])


def grad(
    p: Program, wrt: Which = None, *, hooks: Hooks = None, jvp_rules: Rules = None, vjp_rules: Rules = None
) -> Program:
    """A program with the same parameters, which gives the gradients of the one scalar output, in the order of `wrt`.

    `vjp_rules` maps an operation's name, kind or target to `rule(ctx, cotangent)`, which gets the operands in
    `ctx.args` and returns a cotangent, or None, for each. It takes precedence over `jvp_rules`.
    """
    return _gradient(p, wrt, False, hooks, jvp_rules, vjp_rules)


def value_and_grad(
    p: Program, wrt: Which = None, *, hooks: Hooks = None, jvp_rules: Rules = None, vjp_rules: Rules = None
) -> Program:
    """Like `grad`, but the value comes first."""
    return _gradient(p, wrt, True, hooks, jvp_rules, vjp_rules)
