"""`Program`: a closed jaxpr, with names for its axes, parameters and outputs."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core import config
from cotan._core.jaxpr import ClosedJaxpr, Jaxpr, jaxprs_in_params
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan.lax._call import jit_p
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._operations import Kind, Operation
from cotan.program._primitives import label_p
from cotan.program._types import WIDE, Spec


def precision(types: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """A context in which these dtypes, or those of these abstract values, are not narrowed to 32 bits."""
    if config.settings.jax_enable_x64 or not any(getattr(x, "dtype", x) in WIDE for x in types):
        return contextlib.nullcontext()
    return config.enable_x64(True)


def _dtypes_in(jaxpr: Jaxpr) -> frozenset[Any]:
    if _dtypes_in not in jaxpr.memo:
        atoms = [*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars]
        atoms += [atom for eqn in jaxpr.eqns for atom in (*eqn.invars, *eqn.outvars)]
        inner = [_dtypes_in(body) for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params)]
        jaxpr.memo[_dtypes_in] = frozenset(getattr(atom.aval, "dtype", None) for atom in atoms).union(*inner)
    return jaxpr.memo[_dtypes_in]


def precision_of(program: "Program") -> contextlib.AbstractContextManager[Any]:
    """A context for tracing or compiling a program, which turns on 64-bit types if it has any."""
    return precision(_dtypes_in(program.jaxpr.jaxpr))


def _chained(module: str, name: str) -> Callable[..., Any]:
    def method(self: "Program", *args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"cotan.program.{module}"), name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`cotan.program.{name}` of this program."
    return method


class Program:
    """An immutable typed graph. Make one with `Builder`, `define`, `from_function` or `loads`.

    `jaxpr` is the closed jaxpr, `operations` lists its steps by id, and `outputs` holds the ids of the results.
    """

    name: str
    jaxpr: ClosedJaxpr
    operations: tuple[Operation, ...]
    parameters: tuple[Operation, ...]
    outputs: tuple[int, ...]

    def __init__(self, name: str, jaxpr: ClosedJaxpr, operations: Sequence[Operation], outputs: Sequence[int]) -> None:
        parameters = tuple(op for op in operations if op.kind is Kind.parameter)
        vars(self).update(
            name=name, jaxpr=jaxpr, operations=tuple(operations), parameters=parameters, outputs=tuple(outputs)
        )
        jaxpr.jaxpr.memo[Program] = self  # so that the body of a loop keeps its names

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Program is immutable, so its {name} cannot be set. Use `rewrite` to make another.")

    @property
    def input_specs(self) -> tuple[Spec, ...]:
        return tuple(op.result for op in self.parameters)

    @property
    def output_specs(self) -> tuple[Spec, ...]:
        return tuple(self.operations[id].result for id in self.outputs)

    @property
    def output_names(self) -> tuple[str | None, ...]:
        """The name of each output, or None for one that has none."""
        makers = [self.operations[id] for id in self.outputs]
        return tuple(op.params["name"] if op.primitive is label_p else None for op in makers)

    def type_of(self, id: int) -> Any:
        """The `Spec` of an operation's result, or a tuple of them if it has several."""
        if not 0 <= id < len(self.operations):
            raise IndexError(f"{self.name} has operations 0 to {len(self.operations) - 1}, but none with id {id}.")
        return self.operations[id].result

    def parameter_index(self, which: int | str) -> int:
        """The position of a parameter that is given by position or by name."""
        return self._position(which, [op.name for op in self.parameters], "parameter")

    def output_index(self, which: int | str) -> int:
        """The position of an output that is given by position or by name."""
        return self._position(which, self.output_names, "output")

    def _position(self, which: Any, names: Sequence[str | None], noun: str) -> int:
        if isinstance(which, str) and which in names:
            return names.index(which)
        if isinstance(which, (int, np.integer)) and -len(names) <= which < len(names):
            return int(which) % len(names)
        message = f"{self.name} has no {noun} {which!r}. It has {len(names)}: {list(names)}."
        raise ProgramError(ErrorKind.InvalidOperation, message)

    def __call__(self, /, *args: Any, **named: Any) -> tuple[Any, ...]:
        """The outputs for these arrays. The program is compiled once, and works under Cotan's transformations."""
        rest = [op.name for op in self.parameters[len(args) :]]
        if len(args) > len(self.parameters) or sorted(named) != sorted(rest):
            message = f"{self.name} takes {[op.name for op in self.parameters]}, got {len(args)} and {list(named)}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
        with precision_of(self):
            arrays = list(map(Operation._checked, self.parameters, [*args, *(named[name] for name in rest)]))
            if not any(is_symbolic(*spec.shape) for spec in self.input_specs):
                return tuple(jit_p.bind(*arrays, jaxpr=self.jaxpr, name=self.name))
            from cotan.lax._sized_call import call_for_shapes

            return tuple(call_for_shapes(self.jaxpr, arrays, self.name, [op.name for op in self.parameters]))

    def verify(self) -> None:
        """Derive every type again, and raise `ProgramError` unless each is the one that the program records."""
        from cotan.program._builder import Builder  # builders make programs

        builder = Builder(self.name)
        for position, op in enumerate(self.operations):
            if op.id != position or not all(0 <= id < position for id in op.operands):
                raise ProgramError(ErrorKind.InvalidOperation, f"{op} is out of order, or uses a later operation.")
            if (derived := builder.copy(op, [builder._value(id) for id in op.operands]).spec) != op.result:
                raise ProgramError(ErrorKind.ShapeMismatch, f"The type of {op} should be {derived}.")
        if not all(0 <= id < len(self.operations) for id in self.outputs):
            raise ProgramError(ErrorKind.InvalidOperation, f"The outputs {self.outputs} are not all operations.")

    @functools.cached_property
    def _fingerprint(self) -> str:
        from cotan.program._wire import fingerprint

        return fingerprint(self)

    def fingerprint(self) -> str:
        """A hash of the format's tag and the program's name, types, operations and constants.

        Compare programs by this: `==` only tells whether two are the same object.
        """
        return self._fingerprint

    interpret, rewrite = _chained("_interpret", "interpret"), _chained("_rewriting", "rewrite")
    unroll, pick = _chained("_unroll", "unroll"), _chained("_rewriting", "pick")
    jvp, linearize = _chained("_derivatives", "jvp"), _chained("_derivatives", "linearize")
    grad, value_and_grad = _chained("_derivatives", "grad"), _chained("_derivatives", "value_and_grad")
    vmap, dumps = _chained("_batching", "vmap"), _chained("_wire", "dumps")

    def __reduce__(self) -> tuple[Any, ...]:
        from cotan.program._wire import loads

        return loads, (self.dumps(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self

    def __repr__(self) -> str:
        results = ", ".join(f"%{id}" for id in self.outputs)
        return "\n  ".join([f"program {self.name!r}", *map(repr, self.operations), f"return {results}"])


def check_program(x: Any) -> None:
    if not isinstance(x, Program):
        way_out = "`from_function` makes one from a function, and `loads` from bytes."
        raise TypeError(with_user_line(f"Expected a Program, but got {x!r:.100}. {way_out}"))
