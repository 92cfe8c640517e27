"""Running a program over any domain of values, under layers that may step in at any operation."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from cotan import lax
from cotan._core.jaxpr import all_equations
from cotan._core.source import with_user_line
from cotan.interpreters import mlir
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._operations import Kind, Operation
from cotan.program._program import Program, check_program, precision_of
from cotan.program._wire.catalogue import NAMES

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
        if op.kind is not Kind.parameter:
            return op.evaluate(*args)
        if not self._inputs:
            raise ProgramError(ErrorKind.InvalidOperation, f"There is no input left for the parameter {op.name!r}.")
        return op._checked(self._inputs.pop())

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

    def constant(self, i: int) -> np.ndarray | None:
        """The elements of an operand that is a constant, or a broadcast or reshaped one, and otherwise None."""
        if not (chain := self._chain(i)):
            return None
        elements = np.asarray(chain.pop().value)
        for view in reversed(chain):
            elements = view.primitive.reference(elements, **view.params)
        return elements

    def is_zero(self, i: int) -> bool:
        """Whether an operand is known to hold nothing but zeros."""
        return bool(chain := self._chain(i)) and not np.asarray(chain[-1].value).any()


def as_layers(layers: Any) -> list[Layer]:
    found = [] if layers is None else list(layers) if isinstance(layers, (list, tuple)) else [layers]
    if not all(callable(layer) or isinstance(layer, Mapping) for layer in found):
        raise TypeError(f"A layer is a function of a Context, or a mapping to such functions, but got {layers!r:.200}.")
    return found


def checked_layers(layers: Any, program: Program) -> list[Layer]:
    """`as_layers`, refusing a key that is no kind, primitive or target, since its handler would never be called."""
    check_program(program)
    found = as_layers(layers)
    known = {*map(str, Kind), *NAMES, *(primitive.name for primitive in list(mlir.lowerings))}
    if others := [key for layer in found if isinstance(layer, Mapping) for key in layer if key not in known]:
        for eqn in all_equations(program.jaxpr.jaxpr):
            known.add(eqn.params["target"] if eqn.primitive.name == "custom_call" else eqn.primitive.name)
    for key in others:
        if key not in known and not (isinstance(key, tuple) and len(key) == 2):
            near = difflib.get_close_matches(str(key), sorted(known))
            raise ValueError(
                with_user_line(
                    f"The key {key!r:.100} is not the name of a kind, a primitive or a custom call in {program.name}. "
                    + (f"Did you mean {' or '.join(map(repr, near))}? " if near else "")
                    + "For a custom call that may be absent, use the key (target, version)."
                )
            )
    return found


class Stack:
    """Layers on top of some semantics."""

    def __init__(self, program: Program, layers: Sequence[Layer], base: Any) -> None:
        check_program(program)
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
        with precision_of(self.program):
            for op in self.program.operations:
                values.append(self.bind(op, [values[id] for id in op.operands]))
        return [values[id] for id in self.program.outputs]


def interpret(p: Program, semantics: Semantics | Sequence[Any]) -> Any:
    """Call `semantics.bind(op, args)` for each operation in order, and return `semantics.finish(outputs)`.

    In a list, layers come before the semantics. A layer is a function of a `Context`, or a mapping from names and kinds
    to such functions. It defers to the next by calling `ctx.default()` or by returning None.
    """
    stack: Sequence[Any] = semantics if isinstance(semantics, Sequence) and semantics else [semantics]
    *layers, base = stack
    if not (hasattr(base, "bind") and hasattr(base, "finish")):
        message = f"Semantics need `bind(op, args)` and `finish(outputs)`, which {base!r:.100} lacks."
        raise TypeError(with_user_line(f"{message} End a list of layers with some, such as Evaluate(*inputs)."))
    return base.finish(Stack(p, checked_layers(layers, p), base.bind).outputs())
