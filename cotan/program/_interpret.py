"""Running a program over any domain of values, and rewriting it, which is running it over a builder's values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from cotan import lax
from cotan._core.jaxpr import ClosedJaxpr
from cotan.lax._custom_call import CustomCall, ForwardRule
from cotan.program._builder import Builder, conformed
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._operations import Kind, Operation
from cotan.program._program import Program
from cotan.program._tracing import body_program, body_scope
from cotan.program._types import Spec
from cotan.program._value import Value

Handler = Callable[..., Any]
Layer = Handler | Mapping[Any, Handler]
_VIEWS = (lax.broadcast_in_dim_p, lax.reshape_p, lax.transpose_p, lax.squeeze_p)


class Semantics(Protocol):
    """What a program's operations mean in some domain of values."""

    def bind(self, op: Operation, args: list[Any]) -> Any:
        """The value of an operation, given those of its operands."""

    def finish(self, outputs: list[Any]) -> Any:
        """The result of the whole, given the values of the outputs."""


class Evaluate:
    """The semantics in which values are arrays, with these arrays for the parameters."""

    def __init__(self, *inputs: Any) -> None:
        self._inputs = list(reversed(inputs))

    def bind(self, op: Operation, args: list[Any]) -> Any:
        return (
            op.evaluate(*args) if op.kind is not Kind.parameter or not self._inputs else op.checked(self._inputs.pop())
        )

    def finish(self, outputs: list[Any]) -> tuple[Any, ...]:
        if self._inputs:
            raise ProgramError(ErrorKind.InvalidOperation, f"{len(self._inputs)} of the inputs have no parameter.")
        return tuple(outputs)


def handler_for(layer: Layer, op: Operation) -> Handler | None:
    """A layer's handler for an operation. A mapping is searched by (target, version), then name, then kind."""
    if not isinstance(layer, Mapping):
        return layer
    keys: list[Any] = [op.kind] if op.kind is Kind.parameter else [op.name, op.kind]
    if op.kind is Kind.custom_call:
        keys.insert(0, (op.name, op.params["version"]))
    return next((layer[key] for key in keys if key in layer), None)


def _view_source(operations: Sequence[Operation], id: int) -> list[Operation]:
    """An operation, what it is a view of, and so on."""
    chain = [operations[id]]
    while chain[-1].primitive in _VIEWS:
        chain.append(operations[chain[-1].operands[0]])
    return chain


class Context:
    """What a handler sees: the operation `op`, its operands' values `args`, and in a rewrite the new `builder`."""

    def __init__(
        self, op: Operation, args: list[Any], rest: Callable[[list[Any]], Any], builder: Any, known: tuple[Any, Any]
    ) -> None:
        self.op, self.args, self.builder = op, args, builder
        self._rest, self._known = rest, known  # `known` has a list of operations, and the operands' ids in it

    def default(self, *args: Any) -> Any:
        """What the next layer makes of the operation, on other operands if some are given."""
        return self._rest(list(args) or self.args)

    def _chain(self, position: int) -> list[Operation]:
        operations, ids = self._known
        chain = [] if ids[position] is None else _view_source(operations, ids[position])
        return chain if chain and chain[-1].kind is Kind.constant and chain[-1].result.aval.kind in "biufc" else []

    def constant(self, position: int) -> np.ndarray | None:
        """The elements of an operand that is a constant, or a broadcast or reshaped one, and otherwise None."""
        if not (chain := self._chain(position)):
            return None
        elements = np.asarray(chain.pop().value)
        for view in reversed(chain):
            elements = view.primitive.reference(elements, **view.params)
        return elements

    def is_zero(self, position: int) -> bool:
        """Whether an operand is known to hold nothing but zeros."""
        return bool(chain := self._chain(position)) and not np.asarray(chain[-1].value).any()


def as_layers(layers: Any) -> list[Layer]:
    found = [] if layers is None else list(layers) if isinstance(layers, (list, tuple)) else [layers]
    if not all(callable(layer) or isinstance(layer, Mapping) for layer in found):
        raise TypeError(f"A layer is a function of a Context, or a mapping to such functions, but got {layers!r:.200}.")
    return found


class _Stack:
    """Layers on top of some semantics."""

    def __init__(self, program: Program, layers: Sequence[Layer], base: Any) -> None:
        self.program, self.layers, self.base = program, layers, base

    def context(self, op: Operation, args: list[Any], rest: Callable[[list[Any]], Any]) -> Context:
        return Context(op, args, rest, None, (self.program.operations, op.operands))

    def accept(self, op: Operation, result: Any) -> Any:
        return result

    def bind(self, op: Operation, args: list[Any], level: int = 0) -> Any:
        if level == len(self.layers):
            return self.base(op, args)
        deferred = []

        def rest(given: list[Any]) -> Any:
            deferred.append(self.bind(op, given, level + 1))
            return deferred[-1]

        handler = handler_for(self.layers[level], op)
        result = None if handler is None else handler(self.context(op, args, rest))
        if result is None:
            return deferred[-1] if deferred else rest(args)
        return self.accept(op, result)

    def outputs(self) -> list[Any]:
        values: list[Any] = []
        with self.program.precision():
            for op in self.program.operations:
                values.append(self.bind(op, [values[id] for id in op.operands]))
        return [values[id] for id in self.program.outputs]


def interpret(program: Program, semantics: Semantics | Sequence[Any]) -> Any:
    """Call `semantics.bind(op, args)` for each operation in order, and return `semantics.finish(outputs)`.

    In a list, layers come before the semantics. A layer is a function of a `Context`, or a mapping from names and kinds
    to such functions. It defers to the next by calling `ctx.default()` or by returning None.
    """
    *layers, base = semantics if isinstance(semantics, Sequence) else [semantics]
    return base.finish(_Stack(program, as_layers(layers), base.bind).outputs())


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


class _Rewriter(_Stack):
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
            op = op.with_params(params)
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


def rewrite(program: Program, rules: Layer | Sequence[Layer], *, nested: bool = True) -> Program:
    """A program in which handlers have replaced operations. Each returns a value of the same type, or None to copy.

    `rules` is a function of a `Context`, a mapping from names and kinds to such functions, or a list of those layers.
    A parameter that is replaced leaves the signature. With `nested`, handlers also see inside loops and calls.
    """
    rewriter = _Rewriter(program, as_layers(rules), {} if nested else None, False)
    return rewriter.builder.finish(rewriter.outputs())


def rewrite_steps(program: Program, rules: Any) -> Program:
    """`rewrite`, by handlers that do not see the parameters."""
    if not (layers := as_layers(rules)):
        return program
    rewriter = _Rewriter(program, layers, {}, True)
    return rewriter.builder.finish(rewriter.outputs())


def pick(program: Program, *outputs: int | str) -> Program:
    """The program with only these outputs, given by position or name, and only the operations that they need."""
    chosen = [program.outputs[program.output_index(which)] for which in outputs]
    needed = set(chosen)
    for op in reversed(program.operations):
        if op.id in needed or op.kind is Kind.parameter or (op.eqn is not None and op.eqn.effects):
            needed.update((op.id, *op.operands))
    builder, values = Builder(program.name), dict[int, Value]()
    for op in program.operations:
        if op.id in needed:
            values[op.id] = builder.copy(op, [values[id] for id in op.operands])
    return builder.finish([values[id] for id in chosen])
