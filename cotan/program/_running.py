"""Running a program on the CPU, with results in new arrays or in the caller's memory."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cotan._backends import dispatch
from cotan._backends.cpu.executable import Executable
from cotan._compiler.sizes import NeedsConstant
from cotan._core import config, events
from cotan._core.array import ArrayImpl
from cotan._core.devices import host
from cotan._core.errors import InconclusiveDimensionOperation
from cotan._core.sizes import is_symbolic
from cotan._core.source import with_user_line
from cotan._core.trace import Tracer, eval_trace, set_current_trace
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._program import Program, check_program, precision_of
from cotan.program._types import Spec, largest_byte


@contextlib.contextmanager
def compiling(program: Program) -> Iterator[None]:
    check_program(program)
    with precision_of(program), set_current_trace(eval_trace), host, dispatch.without_collection():
        try:
            with config.debug_nans(False), config.debug_infs(False):
                yield
        except (NeedsConstant, InconclusiveDimensionOperation) as error:
            message = f"One piece of code cannot serve every size, so make the sizes constant. The cause: {error}"
            raise ValueError(with_user_line(message)) from None


def check_arguments(program: Program, inputs: Sequence[Any], outputs: Sequence[Any] | None = None) -> None:
    for noun, given, wanted in ("inputs", inputs, program.parameters), ("outputs", outputs, program.outputs):
        if given is not None and len(given) != len(wanted):
            message = f"{program.name} has {len(wanted)} {noun}, but got {len(given)}."
            raise ProgramError(ErrorKind.InvalidOperation, message)
    if any(isinstance(x, Tracer) for x in inputs):
        raise TypeError(with_user_line("Compiled code cannot be transformed. Call the Program itself."))


def check_elements(inputs: Sequence[np.ndarray], avals: Sequence[Any]) -> None:
    """Raise a ValueError if raw memory holds bits that its type does not have, which could index out of bounds."""
    for number, (x, aval) in enumerate(zip(inputs, avals)):
        if (largest := largest_byte(aval)) < 255 and x.reshape(-1).view(np.uint8).max(initial=0) > largest:
            raise ValueError(with_user_line(f"The input {number} has type {aval}, so no byte may exceed {largest}."))


def check_outputs_apart(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Raise a ValueError if an output overlaps any other of these contiguous arrays."""
    labelled = [("input", *item) for item in enumerate(inputs)] + [("output", *item) for item in enumerate(outputs)]
    furthest = dict.fromkeys(("input", "output"), (0, 0))  # the greatest end so far of each kind, and whose it is
    for start, nbytes, kind, number in sorted(
        (x.ctypes.data, x.nbytes, kind, n) for kind, n, x in labelled if x.nbytes
    ):
        for other, (end, whose) in furthest.items():
            if start < end and "output" in (kind, other):
                raise ValueError(
                    with_user_line(f"The {kind} {number} overlaps {other} {whose}. Give each output its own memory.")
                )
        furthest[kind] = max(furthest[kind], (start + nbytes, number))


def _check_output(number: int, x: Any, aval: Any) -> None:
    if not isinstance(x, np.ndarray) or not (x.flags.c_contiguous and x.flags.writeable and x.flags.aligned):
        raise ValueError(
            with_user_line(f"Output {number} must be a NumPy array that is writable, aligned and in C order.")
        )
    if x.shape != aval.shape or x.dtype != aval.storage:
        kind = ErrorKind.ShapeMismatch if x.dtype == aval.storage else ErrorKind.DTypeMismatch
        raise ProgramError(kind, f"Output {number} has type {aval}, but got an array of {x.dtype}{list(x.shape)}.")


class CpuExecutor:
    """A program that is compiled once, for many calls, and for all values of its symbolic sizes."""

    def __init__(self, p: Program) -> None:
        with compiling(p):
            is_sized = not any(is_symbolic(*spec.shape) for spec in p.input_specs)
            self.program = p
            self._code = dispatch.executable_for(p.jaxpr, name=p.name) if is_sized else None

    @classmethod
    def _of(cls, program: Program, code: Executable) -> "CpuExecutor":
        executor = object.__new__(cls)
        executor.program, executor._code = program, code
        return executor

    def _code_for(self, shapes: Iterable[Any] = ()) -> Executable:
        """Its own code. Failing that, and for the profiler, what `jit` would run. Only symbolic sizes need `shapes`."""
        program, code = self.program, self._code if events.recorder is None else None
        if code is not None and not code.variables:
            return code
        jaxpr = program.jaxpr
        if any(is_symbolic(*spec.shape) for spec in program.input_specs):
            from cotan.lax._sized_call import for_shapes

            jaxpr = for_shapes(jaxpr, list(shapes), program.name, [op.name for op in program.parameters])
            if code is not None and (code := code.for_sizes(dict(jaxpr.eqns[0].params["sizes"]))) is not None:
                return code
        with compiling(program):
            return dispatch.executable_for(jaxpr, name=program.name)

    def launch(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray] | None = None) -> tuple[Any, ...]:
        """Run the program and give its results. With `outputs`, they are written to those NumPy arrays."""
        program, inputs = self.program, list(inputs)
        outputs = None if outputs is None else list(outputs)
        check_arguments(program, inputs, outputs)
        code, arrays = self._code_for(map(np.shape, inputs)), []
        with precision_of(program):
            for parameter, x, aval in zip(program.parameters, inputs, code.in_avals):
                is_ready = type(x) is np.ndarray and x.flags.c_contiguous and x.flags.aligned
                is_ready = is_ready and x.shape == aval.shape and aval.kind != "x" and x.dtype == aval.dtype
                if not is_ready and aval is not parameter.result.aval:
                    parameter = dataclasses.replace(parameter, result=Spec.of(aval, parameter.result.names))
                arrays.append(x if is_ready else parameter._checked(x)._numpy())
        check_elements(arrays, code.in_avals)
        if outputs is None:
            return tuple(map(ArrayImpl, code.out_avals, code(arrays)))
        for number, (x, aval) in enumerate(zip(outputs, code.out_avals)):
            _check_output(number, x, aval)
        check_outputs_apart(arrays, outputs)
        code.run(arrays, outputs)
        return tuple(outputs)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        """`launch(inputs)`."""
        return self.launch(inputs)


def run_cpu(p: Program, *inputs: Any) -> tuple[Any, ...]:
    """Compile a program and run it once. Gives a tuple of its outputs."""
    return CpuExecutor(p).launch(inputs)
