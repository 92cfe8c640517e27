"""The trace that writes StableHLO: a primitive that is bound under it becomes lines of text.

So a rule is ordinary code on arrays, with `Writer.op` for StableHLO's own operations, and a primitive that has no rule
is simply replaced by a call to its expansion.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._backends.xla import syntax
from cotan._core.array import ArrayImpl, to_array, typeof
from cotan._core.avals import ShapedArray, same_type
from cotan._core.errors import leaked_tracer
from cotan._core.jaxpr import ClosedJaxpr, Literal
from cotan._core.primitive import Primitive
from cotan._core.source import with_user_line
from cotan._core.trace import Trace, Tracer, state
from cotan._core.typing import Params
from cotan.interpreters import mlir
from cotan.lax._builtin import Builtin

Rule = Callable[..., Any]
# By primitive name: (writer, output types, *operands, **params) -> outputs, or None to have the primitive expanded.
RULES: dict[str, Rule] = {}
_LARGE = 1024  # elements, from which a constant is written once for the whole program


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Value(Tracer):
    """A tensor of the program. `known` is its one value, if it is a scalar constant or repeats one."""

    __slots__ = ("name", "known")

    def __init__(self, writer: "Writer", aval: Any, name: str, known: np.ndarray | None = None) -> None:
        if aval._sharding is not None or aval.vma:
            aval = aval.update(sharding=None, vma=frozenset())
        self._trace, self.aval, self.name, self.known = writer, aval, name, known

    def retyped(self, aval: Any) -> "Value":
        """The same tensor, standing for another type that is held in the same way."""
        return Value(self._trace, aval, self.name, self.known)


class Writer(Trace):
    """With `hoists`, large constants become parameters, which `hoisted` lists. `located` adds the user's lines."""

    staging = True

    def __init__(self, hoists: bool, located: bool, calls_python: bool) -> None:
        self.hoists, self.located, self.calls_python = hoists, located, calls_python
        self.lines: list[str] = []  # of the block being written
        self.preamble: list[str] = []
        self.hoisted: list[tuple[Value, ArrayImpl]] = []
        self.callbacks: list[tuple[Callable[..., Any], list[Any], list[Any]]] = []
        self.order: Any = np.False_  # what each callback with an effect takes from the one before, to stay behind it
        self.expanding: list[Primitive] = []
        self._numbers = itertools.count()
        self._large: dict[int, tuple[ArrayImpl, Value]] = {}
        self._isolated = False

    def parameter(self, aval: Any) -> Value:
        return Value(self, aval, f"%arg{next(self._numbers)}")

    def op(self, operation: str, *operands: Any, out: Any, regions: Sequence[str] = (), **attributes: Any) -> Any:
        """Write one operation, whose results have the type or the list of types `out`."""
        inputs, name = list(map(self.value, operands)), f"%{next(self._numbers)}"
        avals = out if isinstance(out, list) else [out]
        text = f'"stablehlo.{operation}"({", ".join(x.name for x in inputs)})'
        if regions:
            text += f" ({', '.join(regions)})"
        if attributes:
            text += f" {{{', '.join(f'{key} = {syntax.attribute(x)}' for key, x in attributes.items())}}}"
        results = ", ".join(map(syntax.tensor_type, avals))
        text += f" : ({', '.join(syntax.tensor_type(x.aval) for x in inputs)}) -> "
        text += results if len(avals) == 1 else f"({results})"
        if self.located and state.source is not None:
            text += f" loc({syntax.string(state.source.file)}:{state.source.line}:0)"
        if len(avals) == 1:
            self.lines.append(f"{name} = {text}")
            values = [Value(self, avals[0], name)]
        else:
            self.lines.append(f"{name}:{len(avals)} = {text}" if avals else text)
            values = [Value(self, aval, f"{name}#{n}") for n, aval in enumerate(avals)]
        return values if isinstance(out, list) else values[0]

    def region(self, function: Callable[..., Sequence[Any]], avals: Sequence[Any], isolated: bool = True) -> str:
        """The text of a block that calls a function. One that is `isolated` refers to nothing outside itself."""
        outer = self.lines, self.order, self._isolated
        self.lines, self._isolated = [], self._isolated or isolated
        parameters = list(map(self.parameter, avals))
        self.op("return", *function(*parameters), out=[])
        label = f"^bb0({', '.join(map(declaration, parameters))}):\n" if parameters else ""
        text = f"{{\n{label}{indented(self.lines)}\n}}"
        self.lines, self.order, self._isolated = outer
        return text

    def _constant(self, value: np.ndarray, aval: Any, lines: list[str]) -> Value:
        name = f"%{next(self._numbers)}"
        lines.append(f"{name} = stablehlo.constant {syntax.elements(value)} : {syntax.tensor_type(aval)}")
        return Value(self, aval, name, value.reshape(()) if value.size == 1 else None)

    def filled(self, aval: Any, number: Any) -> Value:
        """An array that repeats one number."""
        element = self._constant(np.array(number).astype(syntax.held_as(aval)), aval.update(shape=()), self.lines)
        return self.broadcast(element, aval.shape)

    def broadcast(self, x: Any, shape: Sequence[int], axes: Sequence[int] | None = None) -> Value:
        """`x` repeated to a shape. Unless `axes` says where they go, its own axes come first."""
        x = self.value(x)
        if axes is None and x.shape == shape:
            return x
        axes = range(x.ndim) if axes is None else axes
        result = self.op("broadcast_in_dim", x, out=x.aval.update(shape=shape), broadcast_dimensions=axes)
        result.known = x.known
        return result

    def value(self, x: Any) -> Value:
        """The tensor for any array."""
        if type(x) is Value:
            return x
        if isinstance(x, Tracer):
            raise leaked_tracer(x)
        array = to_array(x)
        if not array.aval.nbytes:
            return self.filled(array.aval, 0)
        if array.size < _LARGE or self._isolated:
            return self._constant(array._numpy(), array.aval, self.lines)
        if id(array) not in self._large:
            if self.hoists:
                value = self.parameter(array.aval)
                self.hoisted.append((value, array))
            else:
                value = self._constant(array._numpy(), array.aval, self.preamble)
            self._large[id(array)] = array, value
        return self._large[id(array)][1]

    def walk(self, closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        """Write a jaxpr in place."""
        env = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        env.update((var, self.value(x).retyped(var.aval)) for var, x in zip(closed.invars, args, strict=True))
        outer = state.source
        try:
            for eqn in closed.eqns:
                state.source = eqn.source_info or outer
                inputs = [x.val if type(x) is Literal else env[x] for x in eqn.invars]
                avals = [var.aval for var in eqn.outvars]
                env.update(zip(eqn.outvars, self._apply(eqn.primitive, inputs, eqn.params, avals, eqn.effects)))
        finally:
            state.source = outer
        return [x.val if type(x) is Literal else env[x] for x in closed.outvars]

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        out, effects = primitive.infer([typeof(x) for x in args], params)
        if primitive.multiple_results:
            return self._apply(primitive, args, params, list(out), effects)
        return self._apply(primitive, args, params, [out], effects)[0]

    def _apply(self, primitive: Primitive, args: Any, params: Params, avals: list[Any], effects: Any) -> list[Value]:
        if not effects and not any(aval.nbytes for aval in avals):
            return [self.filled(aval, 0) for aval in avals]
        operands, result = list(map(self.value, args)), None
        if isinstance(primitive, Builtin) and primitive.name in RULES:
            result = RULES[primitive.name](self, avals if primitive.multiple_results else avals[0], *operands, **params)
        if result is None:
            result = self._expanded(primitive, operands, params, avals)
        outputs = list(map(self.value, result if primitive.multiple_results else [result]))
        found = [x.aval for x in outputs]
        if len(found) != len(avals) or not all(map(same_type, found, avals)):
            raise TypeError(f"The lowering of '{primitive}' gives {found}, but its shape rule {avals}.")
        return [x.retyped(aval) for x, aval in zip(outputs, avals)]

    def _expanded(self, primitive: Primitive, operands: list[Value], params: Params, avals: list[ShapedArray]) -> Any:
        expand = getattr(primitive, "expand_on_accelerator", None) or mlir.lowerings.get(primitive)
        if any(aval.kind == "c" for aval in (*avals, *[x.aval for x in operands])):
            expand = getattr(primitive, "expand_complex", None) or expand
        if expand is None:
            raise unsupported(
                f"The primitive '{primitive}' has no lowering to StableHLO for types {[x.aval for x in operands]}. "
                "Add one with mlir.register_lowering(primitive, mlir.lower_fun(function))."
            )
        self.expanding.append(primitive)
        result = expand(*operands, **params)
        self.expanding.pop()
        return result


def declaration(x: Value) -> str:
    return f"{x.name}: {syntax.tensor_type(x.aval)}"


def indented(lines: Sequence[str]) -> str:
    return "  " + "\n".join(lines).replace("\n", "\n  ")


def unsupported(message: str) -> NotImplementedError:
    """An error that points at the line of the equation being written."""
    return NotImplementedError(with_user_line(message) if state.source is None else f"{message}\nAt {state.source}.")
