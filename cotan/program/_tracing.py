"""Programs from jaxprs, and so from ordinary functions."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import ArrayImpl
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from cotan._core.primitive import Primitive
from cotan._core.staging import DebugInfo, function_name, trace_closed
from cotan._core.tree import tree_flatten
from cotan.lax._call import jit_p
from cotan.program._builder import Builder, conformed
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._operations import Kind
from cotan.program._primitives import attachment_p, label_p
from cotan.program._program import Program, precision
from cotan.program._types import Spec, as_spec
from cotan.program._value import Value


class _Importer:
    """Adds the equations of jaxprs to a builder. With `flatten`, calls are inlined and broadcasts spelled out."""

    def __init__(self, builder: Builder, flatten: bool) -> None:
        self.builder, self.flatten = builder, flatten
        self.constants: dict[Any, tuple[Any, Value]] = {}

    def constant(self, array: Any, key: Any) -> Value:
        if key not in self.constants:
            self.constants[key] = array, self.builder.constant(array)  # the array is held so that its id stays its own
        return self.constants[key][1]

    def run(self, jaxpr: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.jaxpr.constvars, [self.constant(x, id(x)) for x in jaxpr.consts]))
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Value:
            if type(atom) is not Literal:
                return values[atom]
            array = ArrayImpl(atom.aval, np.asarray(atom.val, atom.aval.storage))
            return self.constant(array, (array.aval, array._numpy().tobytes()))

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, [read(atom) for atom in eqn.invars])))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, eqn: JaxprEqn, args: list[Value]) -> Sequence[Value]:
        primitive = eqn.primitive
        if self.flatten:
            if primitive in (label_p, attachment_p):
                return args
            if primitive is jit_p and eqn.params.keys() <= {"jaxpr", "name"}:
                return self.run(eqn.params["jaxpr"], args)
            if getattr(primitive, "elementwise", False):
                args = [self.spread(x, eqn) for x in args]
        result = self.builder._apply(primitive, args, eqn.params, source=eqn.source_info)
        return self.builder._unpacked(result) if primitive.multiple_results else [result]

    def spread(self, x: Value, eqn: JaxprEqn) -> Value:
        """An operand without the axes of size 1 that `lax` would stretch, since an axis name has one extent."""
        shape = eqn.outvars[0].aval.shape
        if x.shape in ((), shape):
            return x
        params = {"shape": shape, "broadcast_dimensions": tuple(range(len(shape))), "sharding": None}
        return self.builder._apply(lax.broadcast_in_dim_p, [x], params, source=eqn.source_info)


def add_jaxpr(builder: Builder, jaxpr: ClosedJaxpr, args: Sequence[Value], flatten: bool = True) -> list[Value]:
    """Add a jaxpr's equations to a builder, and give its outputs."""
    return _Importer(builder, flatten).run(jaxpr, args)


def from_jaxpr(
    jaxpr: ClosedJaxpr,
    name: str = "program",
    parameters: Sequence[str] | None = None,
    specs: Sequence[Spec] | None = None,
) -> Program:
    """A closed jaxpr as a program, equation for equation. `parameters` names its inputs, and `specs` their axes."""
    builder = Builder(name)
    parameters = [f"arg{position}" for position in range(len(jaxpr.invars))] if parameters is None else parameters
    axes = [None] * len(jaxpr.invars) if specs is None else [spec.names for spec in specs]
    inputs = zip(parameters, jaxpr.in_avals, axes, strict=True)
    args = [builder.input(parameter, Spec.of(_array_type(aval), names)) for parameter, aval, names in inputs]
    return builder.finish(add_jaxpr(builder, jaxpr, args, flatten=False))


def _array_type(aval: Any) -> Any:
    if not hasattr(aval, "storage") or hasattr(aval, "inner_aval"):
        raise ProgramError(ErrorKind.InvalidOperation, f"A program takes only arrays, but this one takes {aval}.")
    return aval


def body_program(jaxpr: ClosedJaxpr | Jaxpr) -> Program:
    """The program of a jaxpr that is a parameter of an operation. It has its own names, if a builder made it."""
    closed = ClosedJaxpr(jaxpr, []) if isinstance(jaxpr, Jaxpr) else jaxpr
    known = closed.jaxpr.memo.get(Program)
    if known is not None and list(map(id, known.jaxpr.consts)) == list(map(id, closed.consts)):
        return known
    if Program not in closed.memo:
        closed.memo[Program] = from_jaxpr(closed, "body", [str(position) for position in range(len(closed.invars))])
    return closed.memo[Program]


def body_scope(primitive: Primitive, params: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """The context in which the jaxprs among an operation's parameters get their types."""
    if primitive.name != "shard_map":
        return contextlib.nullcontext()
    from cotan._parallel.manual import per_device

    return per_device(**params)


def _traced(function: Callable[..., Any], specs: Sequence[Spec]) -> tuple[ClosedJaxpr, Any]:
    trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = tree_flatten(function(*args))
        trees.append(tree)
        return leaves

    avals = [spec.aval for spec in specs]
    with precision(avals):
        return trace_closed(flat, avals, DebugInfo("a program", function)), trees[0]


def call_in(builder: Builder, function: Callable[..., Any], args: Sequence[Value]) -> Any:
    """Add the operations of a function or a program to a builder."""
    if not isinstance(function, Program):
        jaxpr, tree = _traced(function, [x.spec for x in args])
        return tree.unflatten(add_jaxpr(builder, jaxpr, args))
    if len(args) != len(function.parameters):
        message = f"{function.name} has {len(function.parameters)} parameters, but got {len(args)} values."
        raise ProgramError(ErrorKind.InvalidOperation, message)
    given, values = iter(args), list[Any]()
    for op in function.operations:
        operands = [values[id] for id in op.operands]
        if op.kind is Kind.parameter:
            values.append(conformed(next(given), op.result, f"The argument {op.name!r} of {function.name}", False))
        else:
            values.append(operands[0] if op.primitive is label_p else builder.copy(op, operands))
    return tuple(values[id] for id in function.outputs)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [f"arg{position}" for position in range(count)]
    names = [x.name for x in declared if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [names[position] if position < len(names) else f"arg{position}" for position in range(count)]


def from_function(f: Callable[..., Any], *specs: Any, name: str | None = None) -> Program:
    """The program of an ordinary Cotan function, whose parameters get the names of the function's.

    Each spec is a `Spec`, an example such as an array or a number, or a pytree of those, with a parameter for each
    leaf. The outputs are the leaves of the result; those of a flat dictionary are named by its keys.
    """
    from cotan.tree_util import keystr, tree_flatten_with_path

    builder = Builder(function_name(f) if name is None else name)
    args = [
        builder.input(builder._free_name(stem + keystr(path)), as_spec(leaf))
        for stem, tree in zip(_parameter_names(f, len(specs)), specs)
        for path, leaf in tree_flatten_with_path(tree)[0]
    ]
    in_tree = tree_flatten(specs)[1]
    result = call_in(builder, lambda *leaves: f(*in_tree.unflatten(leaves)), args)
    is_flat_dict = isinstance(result, dict) and all(isinstance(x, Value) for x in result.values())
    return builder.finish(result if is_flat_dict else tree_flatten(result)[0])
