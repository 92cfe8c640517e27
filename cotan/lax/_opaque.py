"""Primitives that the compiler runs without looking inside: calls into Python, and calls into native libraries."""

import ctypes
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cotan._core.avals import ShapedArray
from cotan._core.capsules import capsule_contents
from cotan.lax._builtin import Builtin


class HostCall(Builtin):
    """Call `function(*numpy_arrays)`, which returns one NumPy array for each of `result_avals`.

    This is what callbacks and run-time errors expand to; it has no derivative and no batching rule. An exception stops
    the program and reaches its caller unchanged. Without `call_effects` the call may be dropped or shared.
    """

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, result_avals: Sequence[Any], **params: Any) -> list[Any]:
        return list(result_avals)

    def effects(self, *avals: Any, call_effects: frozenset[Any], **params: Any) -> frozenset[Any]:
        return call_effects

    def reference(self, *values: np.ndarray, function: Callable[..., Sequence[Any]], **params: Any) -> Sequence[Any]:
        return function(*values)


host_call_p = HostCall("host_call")


class Foreign(NamedTuple):
    """A C function that a Cython module exports, such as `Foreign("scipy.linalg.cython_lapack", "dgetrf")`."""

    module: str
    name: str

    def address(self) -> int:
        capsule = importlib.import_module(self.module).__pyx_capi__[self.name]
        return capsule_contents(capsule)[1]


class ForeignCall(Builtin):
    """Call a C function with a pointer to each operand, in order, as Fortran takes them.

    The function may write to the operands whose positions are in `written`; it gets copies of those, and they are the
    results. Arrays are in row-major order.
    """

    multiple_results = True

    def abstract(self, *avals: ShapedArray, function: Foreign, written: tuple[int, ...]) -> list[ShapedArray]:
        return [avals[position].strip_weak_type() for position in written]

    def reference(self, *values: np.ndarray, function: Foreign, written: tuple[int, ...]) -> list[np.ndarray]:
        arrays = [value.copy() if position in written else value for position, value in enumerate(values)]
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(function.address())
        call(*[array.ctypes.data for array in arrays])
        return [arrays[position] for position in written]


foreign_call_p = ForeignCall("foreign_call")


class StridedView(Builtin):
    """A view in which `out[i] = x[starts + sum(i[k] * steps[k])]`, such as the sliding windows of an array.

    `steps[k]` is `(operand axis, stride)`, or None for an axis that repeats. Only expansions use it, so it has no
    derivative and no batching rule.
    """

    def abstract(self, x: ShapedArray, *, shape: tuple[int, ...], starts: tuple[int, ...], steps: tuple) -> ShapedArray:
        lowest, highest = list(starts), list(starts)
        for size, step in zip(shape, steps, strict=True):
            if step is not None:
                (highest if step[1] > 0 else lowest)[step[0]] += step[1] * (size - 1)
        inside = not all(shape) or all(
            0 <= low and high < size for low, high, size in zip(lowest, highest, x.shape, strict=True)
        )
        if not inside:
            raise ValueError(f"A view of shape {shape} from {starts} by {steps} leaves an array of shape {x.shape}.")
        return x.update(shape=shape)

    def reference(self, x: np.ndarray, *, shape: tuple[int, ...], starts: tuple[int, ...], steps: tuple) -> np.ndarray:
        if not all(shape):
            return np.zeros(shape, x.dtype)
        strides = [0 if step is None else x.strides[step[0]] * step[1] for step in steps]
        return np.ndarray(shape, x.dtype, x.reshape(-1).view(np.uint8), int(np.dot(starts, x.strides)), strides)


strided_view_p = StridedView("strided_view")
