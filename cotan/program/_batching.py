"""`vmap` of a program."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from cotan._transforms.vmap import vmap as vmap_function
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._program import Program, check_program
from cotan.program._transforming import Hooks, Port, hooked, outputs_of, parameters_of, staged
from cotan.program._types import Dim, Spec, any_dim


def _free_name(program: Program) -> str:
    specs = [spec for op in program.operations for spec in ([op.result] if isinstance(op.result, Spec) else op.result)]
    taken = {name for spec in specs for name in spec.names}
    return next(name for number in itertools.count() if (name := f"#batch{number or ''}") not in taken)


def _with_axis(port: Port, axis: int | None, dim: Dim) -> Port:
    name, spec = port
    if axis is None:
        return port
    dims = list(spec.dims)
    if not -len(dims) - 1 <= operator.index(axis) <= len(dims):
        raise ProgramError(ErrorKind.RankMismatch, f"vmap cannot put the batch at axis {axis} of {spec}.")
    dims.insert(axis % (len(dims) + 1), dim)
    return name, Spec(spec.dtype, dims, weak_type=spec.aval.weak_type)


def _per_parameter(program: Program, in_axes: Any) -> list[int | None]:
    count = len(program.parameters)
    if isinstance(in_axes, Mapping):
        given = {program.parameter_index(which): axis for which, axis in in_axes.items()}
        return [given.get(position) for position in range(count)]
    axes = list(in_axes) if isinstance(in_axes, (list, tuple)) else [in_axes] * count
    if len(axes) != count:
        message = f"in_axes needs an entry for each of the {count} parameters of {program.name}, got {in_axes}."
        raise ProgramError(ErrorKind.InvalidOperation, message)
    return axes


def vmap(
    p: Program,
    axis_size: Any,
    in_axes: Any = 0,
    out_axis: int = 0,
    axis_name: str | None = None,
    *,
    hooks: Hooks = None,
) -> Program:
    """The program for a batch of examples, along a new axis that is called `#batch` unless `axis_name` says.

    `in_axes` has the axis's position in each parameter, or None for one that all examples share. It may also be one
    entry for all, or a mapping from the names of the parameters that are batched. Every output gets the axis.
    """
    check_program(p)
    dim = Dim("batch" if axis_name is None else axis_name, axis_size)
    dim = any_dim(_free_name(p), dim.extent) if axis_name is None else dim
    axes = _per_parameter(p, in_axes)
    inputs = [_with_axis(port, axis, dim) for port, axis in zip(parameters_of(p), axes)]
    outputs = [_with_axis(port, operator.index(out_axis), dim) for port in outputs_of(p)]
    batched = vmap_function(lambda *args: p.jaxpr(*args), tuple(axes), out_axis, axis_size=dim.extent)
    return hooked(staged(p, "vmap", batched, inputs, outputs), hooks, "batch")
