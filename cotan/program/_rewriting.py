"""Rewriting a program, which is interpreting it over the values of a new builder."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core.jaxpr import ClosedJaxpr
from cotan.lax._custom_call import CustomCall, ForwardRule
from cotan.program._builder import Builder, conformed
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._interpret import Context, Layer, Stack, as_layers, checked_layers
from cotan.program._operations import Kind, Operation
from cotan.program._program import Program, check_program
from cotan.program._tracing import body_program, body_scope
from cotan.program._types import Spec
from cotan.program._value import Value


def under_result_names(op: Operation, args: Sequence[Any]) -> list[Any]:
    """The operands of an elementwise operation under its result's axis names, so that matching by name is right."""
    if not getattr(op.primitive, "elementwise", False):
        return list(args)
    names, shape = op.result.names, op.result.shape
    return [
        Value(x.builder, x.id, Spec.of(x.spec.aval, names)) if isinstance(x, Value) and x.shape == shape else x
        for x in args
    ]


def replacement(builder: Builder, x: Any, wanted: Any, what: str) -> Any:
    """What a handler returned, as a value of the type `wanted`, or a tuple of values for a tuple of types."""
    if isinstance(wanted, Spec):
        if not isinstance(x, Value):
            return builder.full(wanted, x) if np.ndim(x) == 0 else builder.constant(x, wanted)
        if isinstance(x.spec, Spec):
            return conformed(builder._own(x), wanted, what)
    elif isinstance(x, Value) and x.spec == wanted:
        return x
    elif len(parts := x if isinstance(x, (list, tuple)) else [x]) == len(wanted):
        return tuple(replacement(builder, part, spec, what) for part, spec in zip(parts, wanted))
    raise ProgramError(ErrorKind.InvalidOperation, f"{what} must have type {wanted}, but is {x!r:.200}.")


class _Rewriter(Stack):
    def __init__(self, program: Program, layers: Sequence[Layer], bodies: dict[Any, Any] | None, fixed: bool) -> None:
        super().__init__(program, layers, self.copy)
        self.builder, self.changed = Builder(program.name), False
        self.copied: Value | None = None  # the latest plain copy, which a handler may hand back and change nothing
        self.bodies, self.fixed = bodies, fixed  # the rewritten bodies, and whether parameters are out of reach

    def context(self, op: Operation, args: list[Any], rest: Callable[[list[Any]], Any]) -> Context:
        def deferring(given: list[Any]) -> Any:
            self.changed |= [getattr(x, "id", None) for x in given] != ids
            return rest(given)

        ids = [getattr(x, "id", None) for x in args]
        return Context(op, under_result_names(op, args), deferring, self.builder, (self.builder.operations, ids))

    def bind(self, op: Operation, args: list[Any], level: int = 0) -> Any:
        return super().bind(op, args, len(self.layers) if self.fixed and op.kind is Kind.parameter else level)

    def accept(self, op: Operation, result: Any) -> Any:
        self.changed |= result is not self.copied
        return replacement(self.builder, result, op.result, f"The replacement of {op}")

    def copy(self, op: Operation, args: list[Any]) -> Value:
        params = {} if self.bodies is None else self.rewritten_params(op)
        if params:
            self.changed = True
            op = dataclasses.replace(op, eqn=op.eqn.replace(params={**op.params, **params}))
        self.copied = self.builder.copy(op, args)
        return self.copied

    def rewritten_params(self, op: Operation) -> dict[str, Any]:
        """Those of an operation's parameters whose bodies the layers change."""
        changes: dict[str, Any] = {}
        for key, value in op.params.items():
            old = value if type(value) is tuple else (value,)
            if any(isinstance(x, ClosedJaxpr) for x in old):
                with body_scope(op.primitive, op.params):
                    new = tuple(self.rewritten(x) if isinstance(x, ClosedJaxpr) else x for x in old)
                if new != old:
                    changes[key] = new if type(value) is tuple else new[0]
        if changes and isinstance(op.primitive, CustomCall):
            changes["rule"] = _rule_for_new_body(op.primitive, {**op.params, **changes})
        return changes

    def rewritten(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        assert self.bodies is not None
        if jaxpr not in self.bodies:
            inner = _Rewriter(body_program(jaxpr), self.layers, self.bodies, True)
            outputs = inner.outputs()
            self.bodies[jaxpr] = inner.builder.finish(outputs).jaxpr if inner.changed else jaxpr
        return self.bodies[jaxpr]


def _rule_for_new_body(primitive: CustomCall, params: dict[str, Any]) -> ForwardRule:
    """A rule computes the outputs as well as their tangents, and the outputs must now come from the new body."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return primitive.bind(*primals, **params | {"rule": rule}), params["rule"].differentiate(primals, tangents)[1]

    rule = ForwardRule(jvp, params["rule"].name)
    return rule


def rewrite(p: Program, rules: Layer | Sequence[Layer], *, nested: bool = True) -> Program:
    """A program in which handlers have replaced operations. Each returns a value of the same type, or None to copy.

    `rules` is a function of a `Context`, a mapping from names and kinds to such functions, or a list of those layers.
    A parameter that is replaced leaves the signature. With `nested`, handlers also see inside loops and calls.
    """
    rewriter = _Rewriter(p, checked_layers(rules, p), {} if nested else None, False)
    return rewriter.builder.finish(rewriter.outputs())


def rewrite_steps(program: Program, rules: Any) -> Program:
    """`rewrite`, by handlers that do not see the parameters."""
    if not (layers := as_layers(rules)):
        return program
    rewriter = _Rewriter(program, layers, {}, True)
    return rewriter.builder.finish(rewriter.outputs())


def pick(p: Program, *outputs: int | str) -> Program:
    """The program with only these outputs, given by position or name, and only the operations that they need."""
    check_program(p)
    chosen = [p.outputs[p.output_index(which)] for which in outputs]
    needed = set(chosen)
    for op in reversed(p.operations):
        if op.id in needed or op.kind is Kind.parameter or (op.eqn is not None and op.eqn.effects):
            needed.update((op.id, *op.operands))
    builder, values = Builder(p.name), dict[int, Value]()
    for op in p.operations:
        if op.id in needed:
            values[op.id] = builder.copy(op, [values[id] for id in op.operands])
    return builder.finish([values[id] for id in chosen])
