"""`Builder`: makes a program one checked operation at a time."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes, hooks
from cotan._core.array import ArrayImpl, to_array
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from cotan._core.primitive import Primitive, quietly
from cotan._core.sharding import ambiguity_allowed
from cotan._core.source import Source, user_source, without_user_line
from cotan._core.trace import Tracer
from cotan.lax._refs import is_ref
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._naming import result_names
from cotan.program._operations import Kind, Operation, kind_of
from cotan.program._primitives import custom_call_p, label_p
from cotan.program._program import Program
from cotan.program._types import Spec, as_spec, check_size
from cotan.program._value import Value

Body = Callable[["Builder", list[Value]], Any] | Program


class Builder:
    """A program under construction. Each operation is checked as it is added."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A program's name must be a string, got {name!r:.100}.")
        self.name = name
        self._parent: Builder | None = None  # for a loop's body, the builder around it
        self._depth = 0
        self.operations: list[Operation] = []
        self._atoms: list[Any] = []  # for each operation, its variable or literal, or a list of variables
        self._parameters: set[str] = set()
        self._captured: dict[tuple[Builder, int], Value] = {}  # the parameter that stands for each outer value

    def _add(self, atom: Any, result: Any, kind: Kind, name: str, **fields: Any) -> Value:
        self.operations.append(Operation(len(self.operations), result, kind, name, **fields))
        self._atoms.append(atom)
        return Value(self, len(self.operations) - 1, result)

    def _value(self, id: int) -> Value:
        """The result of the operation with this id."""
        return Value(self, id, self.operations[id].result)

    def _own(self, x: Any) -> Value:
        if not isinstance(x, Value):
            return self.constant(x)
        if x.builder is self:
            return x
        if self._parent is None:
            message = f"{x} belongs to the builder {x.builder.name!r}, and cannot be used in {self.name!r}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        outer = self._parent._own(x)
        if (outer.builder, outer.id) not in self._captured:
            self._captured[outer.builder, outer.id] = self.input(self._free_name("outer"), outer.spec)
        return Value(self, self._captured[outer.builder, outer.id].id, x.spec)

    def _free_name(self, stem: str) -> str:
        """`stem`, with a number if a parameter has that name already."""
        numbered = (f"{stem}{number}" for number in itertools.count(len(self._parameters)))
        return next(name for name in itertools.chain([stem], numbered) if name not in self._parameters)

    def input(self, name: str, spec: Spec) -> Value:
        """Add a parameter."""
        if not isinstance(name, str) or name in self._parameters:
            message = f"Each parameter needs a name of its own, as a string, but got {name!r:.100}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        spec = as_spec(spec)
        self._parameters.add(name)
        return self._add(Var(spec.aval), spec, Kind.parameter, name)

    def constant(self, data: Any, spec: Spec | Sequence[str] | None = None) -> Value:
        """Add a copy of `data`. `spec` is its type, or just the names of its axes."""
        if isinstance(data, (Tracer, Value)) or is_ref(data):
            message = f"A constant needs concrete elements, but got a {type(data).__name__}. Make it a parameter."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        if isinstance(spec, Spec):
            array = _converted(data, spec)
        else:
            array = to_array(np.asarray(data) if isinstance(data, (list, tuple)) else data)
            # An array of our own survives the deletion or donation of the caller's.
            array = ArrayImpl(array.aval.update(sharding=None), np.asarray(array._numpy()))
            spec = Spec.of(array.aval, [spec] if isinstance(spec, str) else spec)
        is_literal = not spec.shape and spec.aval.kind in "biufc"
        atom = Literal(array, array.aval) if is_literal else Var(array.aval)
        return self._add(atom, spec, Kind.constant, "constant", value=array)

    def full(self, spec: Spec, fill: Any) -> Value:
        """A value whose elements are all `fill`."""
        return self.constant(fill, Spec(spec.dtype)).broadcast_to(spec)

    def iota(self, spec: Spec, axis: str) -> Value:
        """A value whose elements are their positions along the named axis."""
        params = {"dtype": spec.dtype, "shape": spec.shape, "dimension": spec.axis(axis), "sharding": None}
        return self._apply(lax.iota_p, [], params, spec.names)

    def _apply(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        params: Mapping[str, Any],
        names: Sequence[Any] | None = None,
        source: Source | None = None,
    ) -> Value:
        """Add exactly one primitive. `names` has the result's axis names, or a list of them for each of several."""
        operands, params = [self._own(x) for x in args], dict(params)
        if not all(isinstance(x.spec, Spec) for x in operands):
            message = f"An operand of {primitive.name} holds several results. Pick one with `projection`."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        atoms = [self._atoms[x.id] for x in operands]
        avals, effects = _infer(primitive, [atom.aval for atom in atoms], params)
        if names is None:
            names = [result_names(primitive, [x.spec for x in operands], params, aval.shape) for aval in avals]
        elif not primitive.multiple_results:
            names = [names]
        if len(names) != len(avals):
            message = f"{primitive.name} has {len(avals)} results, but got names for {len(names)}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        results, outvars = tuple(map(Spec.of, avals, names)), [Var(aval) for aval in avals]
        eqn = JaxprEqn(atoms, outvars, primitive, params, effects, source or user_source())
        atom, result = (outvars, results) if primitive.multiple_results else (outvars[0], results[0])
        name = params["target"] if primitive is custom_call_p else primitive.name
        ids = tuple(x.id for x in operands)
        return self._add(atom, result, kind_of(primitive, params), name, operands=ids, eqn=eqn)

    def projection(self, results: Value | Sequence[Value], index: int) -> Value:
        """One of the results of an operation that has several."""
        choices = results.spec if isinstance(results, Value) else results
        if isinstance(choices, Spec) or not 0 <= index < len(choices):
            raise ProgramError(ErrorKind.InvalidOperation, f"{results} has no result number {index}.")
        if not isinstance(results, Value):
            return results[index]
        if results.builder is not self:
            return results.builder.projection(results, index)
        atom = self._atoms[results.id][index]
        return self._add(atom, choices[index], Kind.projection, "projection", operands=(results.id,), index=index)

    def _unpacked(self, result: Value) -> Any:
        """A value itself, or a tuple of its projections if it holds several results."""
        if isinstance(result.spec, Spec):
            return result
        return tuple(self.projection(result, index) for index in range(len(result.spec)))

    def copy(self, op: Operation, args: Sequence[Any]) -> Value:
        """Add another program's operation, on new operands."""
        if op.eqn is not None:
            names = op.result.names if isinstance(op.result, Spec) else [result.names for result in op.result]
            return self._apply(op.eqn.primitive, args, op.eqn.params, names, op.eqn.source_info)
        if op.index is not None:
            return self.projection(args[0], op.index)
        return self.input(op.name, op.result) if op.kind is Kind.parameter else self.constant(op.value, op.result)

    def bind(self, primitive: Primitive, *args: Any, **params: Any) -> Any:
        """Add any Cotan primitive, which sees its operands' axes by position. Several results come as a tuple."""
        if not isinstance(primitive, Primitive):
            message = f"bind takes a primitive, such as lax.sin_p, but got {primitive!r:.100}. `call` takes a function."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        return self._unpacked(self._apply(primitive, args, params))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Add the operations of an ordinary Cotan function, or of a program, which sees axes by position."""
        from cotan.program._tracing import call_in  # tracing is built on builders

        return call_in(self, function, [self._own(x) for x in args])

    def custom_call(self, target: str, version: int, operands: Sequence[Value], result: Spec) -> Value:
        """An operation that is known only by its name and type, until a rewrite or a rule gives it a meaning."""
        if not isinstance(target, str) or not 0 <= operator.index(version) < 1 << 32:
            message = f"A custom call needs a string and a 32-bit version, got {target!r:.100} and {version}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        params = {"target": target, "version": operator.index(version), "result": result.aval}
        return self._apply(custom_call_p, operands, params, result.names)

    def _body(self, name: str, body: Body, carries: Sequence[Value]) -> tuple[Program, list[Value]]:
        """A loop's body or condition as a program, and the outer values that it takes before the carries."""
        inner = Builder(name)
        inner._parent, inner._depth = self, self._depth + 1
        args = [inner.input(f"carry{i}", Spec.of(x.spec.aval, x.names)) for i, x in enumerate(carries)]
        program = inner.finish(_results(body, inner, args))
        if not inner._captured:
            return program, []
        ordered = Builder(name)
        outer = [ordered.copy(op, []) for op in program.parameters[len(args) :]]
        own = [ordered.copy(op, []) for op in program.parameters[: len(args)]]
        return ordered.finish(ordered.call(program, *own, *outer)), [self._value(id) for _, id in inner._captured]

    def _step(self, name: str, body: Body, carries: Sequence[Value]) -> tuple[Program, list[Value]]:
        def matching(inner: Builder, args: list[Value]) -> list[Value]:
            outputs = _results(body, inner, args)
            if len(outputs) != len(args):
                message = f"The body of {name} takes {len(args)} carries but returns {len(outputs)}."
                raise ProgramError(ErrorKind.InvalidOperation, message)
            by_name = not isinstance(body, Program)
            return [conformed(inner._own(x), arg.spec, f"A carry of {name}", by_name) for x, arg in zip(outputs, args)]

        return self._body(name, matching, carries)

    def _carries(self, init: Any) -> list[Value]:
        values = [self._own(x) for x in _listed(init)]
        return [x.astype(x.dtype) if x.spec.aval.weak_type else x for x in values]

    def scan(self, length: int, init: Any, body: Body) -> tuple[Value, ...]:
        """The carries after `length` steps of `body(builder, carries)`, which may also be a program."""
        if operator.index(length) < 0:
            raise ProgramError(ErrorKind.InvalidDimension, f"A scan cannot take {length} steps.")
        carries = self._carries(init)
        step, outer = self._step("scan", body, carries)
        params = scan_params(step.jaxpr, operator.index(length), len(outer))
        return self._unpacked(self._apply(lax.scan_p, outer + carries, params, [x.names for x in carries]))

    def while_loop(self, cond: Body, body: Body, init: Any) -> tuple[Value, ...]:
        """The carries after repeating `body` for as long as `cond`, which gives one boolean, holds."""
        carries = self._carries(init)
        test, tested = self._body("cond", cond, carries)
        if test.output_specs != (Spec(dtypes.bool_),):
            message = f"The condition of while_loop must give one boolean scalar, but gives {test.output_specs}."
            raise ProgramError(ErrorKind.DTypeMismatch, message)
        step, used = self._step("while_loop", body, carries)
        params = {"cond_jaxpr": test.jaxpr, "body_jaxpr": step.jaxpr, "cond_nconsts": len(tested)}
        params["body_nconsts"] = len(used)
        return self._unpacked(self._apply(lax.while_p, tested + used + carries, params, [x.names for x in carries]))

    def finish(self, outputs: Value | Iterable[Value] | Mapping[str, Value]) -> Program:
        """The program that has these outputs. A mapping gives them names."""
        if isinstance(outputs, Mapping):
            outputs = [self._apply(label_p, [x], {"name": str(name)}) for name, x in outputs.items()]
        values = [self._own(x) for x in _listed(outputs)]
        if not all(isinstance(x.spec, Spec) for x in values):
            raise ProgramError(ErrorKind.InvalidOperation, "An output holds several results. Use `projection`.")
        # A rewrite's handlers can see a value under other names than its operation's.
        ids = [x.id if x.names == self._value(x.id).names else x.reshape(x.spec).id for x in values]
        steps = list(zip(self.operations, self._atoms))
        consts = {atom: op.value for op, atom in steps if op.kind is Kind.constant and type(atom) is Var}
        invars = [atom for op, atom in steps if op.kind is Kind.parameter]
        eqns = [op.eqn for op in self.operations if op.eqn is not None]
        jaxpr = ClosedJaxpr(Jaxpr(consts, invars, [self._atoms[id] for id in ids], eqns), consts.values())
        return Program(self.name, jaxpr, self.operations, ids)


def _listed(values: Any) -> list[Any]:
    """Several values, or one, which may be an array or a number."""
    if values is None:
        raise ProgramError(ErrorKind.InvalidOperation, "Expected values, but got None. Does a body lack its `return`?")
    return list(values) if isinstance(values, Iterable) and not hasattr(values, "shape") else [values]


def _results(body: Body, builder: Builder, args: list[Value]) -> list[Any]:
    return _listed(builder.call(body, *args) if isinstance(body, Program) else body(builder, args))


def scan_params(body: ClosedJaxpr, length: int, num_consts: int = 0) -> dict[str, Any]:
    """The parameters of a scan that neither reads nor stacks slices."""
    counts = {"num_consts": num_consts, "num_carry": len(body.invars) - num_consts}
    return {"jaxpr": body, "length": length, "reverse": False, "unroll": 1, **counts}


def conformed(x: Value, wanted: Spec, what: str, by_name: bool = True) -> Value:
    """`x` with the type `wanted`: its axes are put in order if they have those names, and otherwise renamed."""
    if x.dtype != wanted.dtype:
        raise ProgramError(ErrorKind.DTypeMismatch, f"{what} must have type {wanted}, but has {x.spec}.")
    if by_name and set(x.names) == set(wanted.names):
        x = x.transpose(wanted.names)
    if x.shape != wanted.shape:
        kind = ErrorKind.ShapeMismatch if len(x.shape) == len(wanted.shape) else ErrorKind.RankMismatch
        raise ProgramError(kind, f"{what} must have type {wanted}, but has {x.spec}.")
    return Value(x.builder, x.id, Spec.of(x.spec.aval, wanted.names))


def _exactly(data: Any, spec: Spec) -> np.ndarray:
    """The data in the spec's dtype. Floats may be rounded to other floats, but an integer must keep its value."""
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        elements = quietly(np.array, data, spec.dtype, order="C")
        if spec.aval.kind not in "biu" or np.array_equal(elements, data):
            return elements
    raise ProgramError(ErrorKind.DTypeMismatch, f"A constant of type {spec} cannot hold {data!r:.100}.")


def _converted(data: Any, spec: Spec) -> ArrayImpl:
    if isinstance(data, ArrayImpl) and data.dtype == spec.dtype:
        elements = np.asarray(data._numpy())
    elif spec.aval.kind == "x":
        raise ProgramError(ErrorKind.DTypeMismatch, f"A constant of type {spec} must be made from keys of that dtype.")
    else:
        elements = _exactly(data, spec)
    if elements.shape != spec.shape and elements.shape != (spec.aval.size,):
        raise ProgramError(ErrorKind.ShapeMismatch, f"Data of shape {elements.shape} cannot have the type {spec}.")
    return ArrayImpl(spec.aval, elements if elements.shape == spec.shape else elements.reshape(spec.shape))


def _infer(primitive: Primitive, avals: list[ShapedArray], params: dict[str, Any]) -> tuple[list[Any], frozenset[Any]]:
    """The types and effects of a primitive's results. Whatever its rule objects to becomes a `ProgramError`."""
    try:
        # As in any replayed program, shardings that leave a result's own in doubt are Cotan's to settle.
        with ambiguity_allowed(True) if hooks.meshes_exist else contextlib.nullcontext():
            out, effects = primitive.infer(avals, params)
    except ProgramError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        text = without_user_line(error)
        clues = {"dtype": ErrorKind.DTypeMismatch, "rank": ErrorKind.RankMismatch, "shape": ErrorKind.ShapeMismatch}
        kind = next((kind for word, kind in clues.items() if word in text), ErrorKind.InvalidOperation)
        raise ProgramError(kind, f"{primitive.name} cannot be applied to {avals!s:.300}: {text}") from error
    results = list(out) if primitive.multiple_results else [out]
    for aval in results:
        if not isinstance(aval, ShapedArray):
            message = f"A program holds only arrays, but {primitive.name} gives {aval!s:.100}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        check_size(aval.shape)
    return results, effects


def define(name: str, specs: Mapping[str, Spec] | Sequence[Spec] | Spec, body: Callable[..., Any]) -> Program:
    """The program that `body(builder, args)` builds. A mapping of specs names the parameters."""
    builder = Builder(name)
    named = specs if isinstance(specs, Mapping) else {f"arg{number}": x for number, x in enumerate(_listed(specs))}
    return builder.finish(body(builder, [builder.input(*item) for item in named.items()]))
