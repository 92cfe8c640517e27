"""Calls to LAPACK and BLAS: through SciPy's wrappers on NumPy arrays, and as equations that compile to native calls."""

import contextvars
import functools
import importlib
import math
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan._core.array import Array, ArrayImpl, scalar
from cotan._core.avals import ShapedArray
from cotan._core.errors import InconclusiveDimensionOperation
from cotan._core.sizes import at_most, is_symbolic, max_dim
from cotan._core.typing import DType, Shape
from cotan.lax._opaque import Foreign, foreign_call_p

INT = np.dtype(np.int32)
_LARGEST_INT = 2**31 - 1
_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}
# While a program is compiled for a GPU: a function that takes the place of `lapack` and `blas`.
stand_in: contextvars.ContextVar[Any] = contextvars.ContextVar("stand_in", default=None)


class Updated(NamedTuple):
    """An argument that the routine overwrites. The new value is a result."""

    value: Array


class Output(NamedTuple):
    """An array that the routine fills. It is a result."""

    shape: Shape
    dtype: DType


class Scratch(NamedTuple):
    """An array for the routine's own use."""

    size: int
    dtype: DType


class Workspace(NamedTuple):
    """Two arguments: a scratch array of the size that the routine asks for, and that size."""

    dtype: DType


def full_name(routine: str, dtype: np.dtype) -> str:
    return _PREFIXES[dtype.name] + (_COMPLEX_NAMES.get(routine, routine) if dtype.kind == "c" else routine)


@functools.cache
def wrapper(routine: str, dtype: np.dtype, library: str = "lapack") -> Any:
    """SciPy's Python wrapper of a routine, named as for real numbers and without its type letter."""
    return getattr(importlib.import_module(f"scipy.linalg.{library}"), full_name(routine, dtype))


def check_size(name: str, count: int) -> None:
    """Refuse a problem whose arrays LAPACK's 32-bit integers cannot index."""
    if at_most(_LARGEST_INT + 1, count):
        raise ValueError(
            f"{name} would need an array of {count} elements, and LAPACK can index at most {_LARGEST_INT}. "
            "Split the matrix into blocks, or use an iterative method."
        )


def _number(value: int | str) -> np.ndarray:
    return np.array(ord(value), np.uint8) if isinstance(value, str) else np.array(value, INT)


@functools.lru_cache(maxsize=256)
def _workspace_sizes(function: Foreign, args: tuple[Any, ...]) -> tuple[int, ...]:
    """Ask a routine how much room it wants. Given -1 as a size it reads no array, so `args` has None for those."""
    values: list[np.ndarray] = []
    positions = []
    for arg in args:
        if isinstance(arg, Workspace):
            positions.append(len(values))
            values += [np.zeros(1, arg.dtype), _number(-1)]
        else:
            values.append(np.zeros(4, np.complex128) if arg is None else _number(arg))
    answers = foreign_call_p.reference(*values, function=function, written=tuple(positions))
    # The answer comes as a float, which in single precision may have been rounded down.
    return tuple(math.ceil(float(answer[0].real) * (1 + 2**-22)) + 1 for answer in answers)


def _call(function: Foreign, args: tuple[Any, ...]) -> list[Array]:
    sizes = iter(())
    if any(isinstance(arg, Workspace) for arg in args):
        if is_symbolic(*args):
            raise InconclusiveDimensionOperation(f"LAPACK's {function.name} needs matrices of a fixed size.")
        numbers = tuple(arg if isinstance(arg, (int, str, Workspace)) else None for arg in args)
        sizes = iter(_workspace_sizes(function, numbers))
    flat: list[Any] = []
    for arg in args:
        if isinstance(arg, Workspace):
            size = next(sizes)
            check_size(function.name, size)
            flat += [Scratch(size, arg.dtype), size]
        else:
            flat.append(arg)
    written = tuple(position for position, arg in enumerate(flat) if isinstance(arg, (Updated, Output, Scratch)))
    results = foreign_call_p.bind(*map(operand, flat), function=function, written=written)
    return [result for position, result in zip(written, results) if not isinstance(flat[position], Scratch)]


def operand(arg: Any) -> Array:
    if isinstance(arg, (int, str)):
        value = _number(arg)
        return ArrayImpl(ShapedArray((), value.dtype), value)
    if is_symbolic(arg):
        return scalar(arg, ShapedArray((), INT))
    if isinstance(arg, Scratch):
        return lax.full((max_dim(arg.size, 1),), 0, arg.dtype)
    if isinstance(arg, Output):
        return lax.full(arg.shape, 0, arg.dtype)
    return arg.value if isinstance(arg, Updated) else arg


def lapack(routine: str, dtype: np.dtype, *args: Any) -> list[Array]:
    """Call a routine with Fortran's arguments but the last, `info`. Gives the results in order, and then `info`.

    Fortran reads a row-major matrix as its transpose. No size may be zero.
    """
    if (other := stand_in.get()) is not None:
        return other(routine, dtype, *args)
    return _call(Foreign("scipy.linalg.cython_lapack", full_name(routine, dtype)), (*args, Output((), INT)))


def blas(routine: str, dtype: np.dtype, *args: Any) -> list[Array]:
    """Call a BLAS routine, in the manner of `lapack`."""
    if (other := stand_in.get()) is not None:
        return other(routine, dtype, *args)
    return _call(Foreign("scipy.linalg.cython_blas", full_name(routine, dtype)), args)
