"""What the matrix primitives share: batch axes, half precision, empty and non-finite input, and choosing a method."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core import dtypes
from cotan._core.array import Array, ArrayImpl, to_array
from cotan._core.avals import ShapedArray
from cotan._core.sizes import is_symbolic, typical
from cotan._core.trace import eval_trace, state
from cotan._core.typing import DType, Shape
from cotan.interpreters import batching
from cotan.lax._builtin import Builtin
from cotan.lax.linalg._lapack import check_size
from cotan.lax.linalg._matrix import cast, is_complex, nan_of, where

Results = list[tuple[Shape, DType]]

_UNROLLED = 8  # the largest matrix that is always factored inline
_UNROLLED_IN_BATCH = 12  # the same, where a batch fills the vector lanes
_FULL_BATCH = 256


def is_small(size: int, batch: Shape) -> bool:
    """Whether inline arithmetic beats a call to LAPACK for each matrix."""
    if is_symbolic(size):
        return False
    return size <= _UNROLLED or (size <= _UNROLLED_IN_BATCH and typical(math.prod(batch)) >= _FULL_BATCH)


def square_size(name: str, shape: Shape) -> int:
    if shape[0] != shape[1]:
        raise ValueError(f"The input to {name} must be a square matrix, of shape [..., n, n], but got {shape}.")
    return shape[0]


def batch_in_front(primitive: Builtin, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    """The batching rule of a primitive that takes batch axes itself."""
    size = batching.batch_size(args, dims)
    out = primitive.bind(*[batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims)], **params)
    return out, [0] * len(out) if primitive.multiple_results else 0


def batch_as_columns(solve: Callable[[Array], Array], b: Array, dim: int, left_side: bool = True) -> tuple[Array, int]:
    """Solve one system for a batch of right-hand sides, by making them more columns (or rows) of one."""
    axis = b.ndim - (2 if left_side else 3)
    b = batching.moveaxis(b, dim, axis)
    merged = (*b.shape[:axis], b.shape[axis] * b.shape[axis + 1], *b.shape[axis + 2 :])
    return lax.reshape(solve(lax.reshape(b, merged)), b.shape), axis


def _is_half(dtype: DType) -> bool:
    return dtype.itemsize < 4 and dtypes.is_inexact(dtype)


def all_finite(x: Array) -> Array:
    finite = (
        lax.bitwise_and(lax.is_finite(lax.real(x)), lax.is_finite(lax.imag(x))) if is_complex(x) else lax.is_finite(x)
    )
    return lax.reduce_and(finite, tuple(range(x.ndim)))


def nan_unless(ok: Array, results: Sequence[Array]) -> list[Array]:
    """The results of a routine, or NaN in those that can hold it if the routine failed."""
    return [where(ok, x, nan_of(x)) if x.aval.kind in "fc" else x for x in results]


def succeeded(info: Array) -> Array:
    return lax.eq(info, np.int32(0))


class MatrixPrimitive(Builtin):
    """A primitive on matrices and vectors that have the same leading batch axes.

    A subclass describes one problem, and each of these methods gives a list with an entry for each result:

    - `results(*avals)`: shapes and dtypes, after checking the operands'.
    - `single(*args)`: the computation on primitives, usually a call to LAPACK. No operand is empty.
    - `direct(*numpy_arrays)`, optionally: the same through SciPy, which is quicker for one eager call.
    - `inline(*args)`, optionally: unrolled arithmetic for small matrices. The batch, if any, is the last axis.
    - `when_empty(avals, *args)`, if the results for an empty operand are not zeros.
    """

    ranks: tuple[int, ...] = (2,)  # of the operands, without batch axes
    indices: tuple[int, ...] = ()  # the operands that hold integers
    composed = False  # whether `single` is written on other matrix primitives, and so takes any batch or size
    iterative = False  # whether LAPACK must be kept from NaN and infinity, on which it may never stop

    results: Any
    single: Any
    direct: Any = None
    inline: Any = None
    batch = batch_in_front

    def _batch_shape(self, first: Any) -> Shape:
        return first.shape[: first.ndim - self.ranks[0]]

    def abstract(self, *avals: ShapedArray, **params: Any) -> Any:
        self._check_operands(avals)
        batch = self._batch_shape(avals[0])
        cores = [aval.update(shape=aval.shape[len(batch) :]) for aval in avals]
        results = self.results(*cores, **params)
        for count in [core.size for core in cores] + [math.prod(shape) for shape, _ in results]:
            check_size(self.name, count)
        weak = all(aval.weak_type for aval in avals)
        return self._unflat([avals[0].update((*batch, *shape), dtype, weak) for shape, dtype in results])

    def _check_operands(self, avals: Sequence[ShapedArray]) -> None:
        for position, (aval, rank) in enumerate(zip(avals, self.ranks, strict=True)):
            if aval.ndim < rank:
                raise TypeError(
                    f"Input {position} to {self.name} needs {rank} or more axes, but has shape {aval.shape}."
                )
            kinds, wanted = ("iu", "integers") if position in self.indices else ("fc", "floats or complex numbers")
            if aval.kind not in kinds:
                raise TypeError(f"Input {position} to {self.name} must hold {wanted}, but has dtype {aval.dtype}.")
        self.check_dtypes([aval for position, aval in enumerate(avals) if position not in self.indices])
        batches = [aval.shape[: aval.ndim - rank] for aval, rank in zip(avals, self.ranks)]
        if len(set(batches)) > 1:
            error = ValueError if len(set(map(len, batches))) == 1 else TypeError
            raise error(f"The inputs to {self.name} must have the same batch axes, but have {batches}. Broadcast them.")

    def _result_types(self, args: Sequence[Any], params: dict[str, Any]) -> list[ShapedArray]:
        out = self.infer([ShapedArray(x.shape, x.dtype) for x in args], params)[0]
        return out if self.multiple_results else [out]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.derivative(*map(to_array, primals), *tangents, **params)

    def derivative(self, *args: Any, **params: Any) -> tuple[Any, Any]:
        """The JVP rule, given the operands as arrays and then their tangents."""
        raise NotImplementedError(f"{self.name} has no derivative. Put stop_gradient on its input, or use custom_jvp.")

    def when_empty(self, avals: Sequence[ShapedArray], *args: Array, **params: Any) -> list[Array]:
        return [lax.full(aval.shape, 0, aval.dtype) for aval in avals]

    def reference(self, *values: np.ndarray, **params: Any) -> Any:
        batch = self._batch_shape(values[0])
        # A few operations on a whole batch are quicker than a loop over it.
        at_once = batch and (self.composed or (math.prod(batch) >= _FULL_BATCH and self._is_inline(values[0])))
        if at_once or not all(value.size for value in values):
            return self._unflat(_on_numpy(self._expand, values, params))
        if _is_half(values[0].dtype):
            values = tuple(value.astype(np.float32) if _is_half(value.dtype) else value for value in values)
        if not batch:
            return self._unflat(self._single_on_numpy(values, params))
        flat = [value.reshape(-1, *value.shape[len(batch) :]) for value in values]
        columns = zip(*[self._single_on_numpy(one, params) for one in zip(*flat)])
        return self._unflat([np.array(column).reshape(batch + column[0].shape) for column in columns])

    def _single_on_numpy(self, values: Sequence[np.ndarray], params: dict[str, Any]) -> Sequence[np.ndarray]:
        if self.direct is not None and (not self.iterative or np.isfinite(values[0]).all()):
            # `direct` gives None when it fails, and leaves the NaNs to the general path.
            if (results := self.direct(*values, **params)) is not None:
                return results
        return _on_numpy(self._guarded, values, params)

    def _guarded(self, *args: Array, **params: Any) -> list[Array]:
        if not self.iterative:
            return self.single(*args, **params)
        x = self.used_part(args[0], **params)
        finite = all_finite(x)
        return nan_unless(finite, self.single(where(finite, x, 0), *args[1:], **params))

    def used_part(self, x: Array, **params: Any) -> Array:
        """The first operand, with zeros where it is not read."""
        return x

    def expand(self, *args: Any, **params: Any) -> Any:
        return self._unflat(self._expand(*map(to_array, args), **params))

    def _expand(self, *args: Array, **params: Any) -> list[Array]:
        avals = self._result_types(args, params)
        if self.composed:
            return self.single(*args, **params)
        if not all(x.size for x in args):
            return self.when_empty(avals, *args, **params)
        batch = self._batch_shape(args[0])
        count = math.prod(batch)
        lead = () if count == 1 else (count,)
        operands = [cast(x, np.float32) if _is_half(x.dtype) else x for x in args]
        operands = [lax.reshape(x, lead + x.shape[len(batch) :]) for x in operands]
        if self._is_inline(args[0]):
            results = self._inline_batch(operands, params) if lead else self.inline(*operands, **params)
        elif lead:
            results = lax.scan(lambda _, one: (None, self._guarded(*one, **params)), None, operands)[1]
        else:
            results = self._guarded(*operands, **params)
        return [cast(lax.reshape(x, aval.shape), aval.dtype) for x, aval in zip(results, avals, strict=True)]

    def _is_inline(self, first: Any) -> bool:
        core = first.shape[-self.ranks[0] :]
        return self.inline is not None and not is_symbolic(*core) and is_small(max(core), self._batch_shape(first))

    def _inline_batch(self, operands: Sequence[Array], params: dict[str, Any]) -> list[Array]:
        # With the batch last, each step of the arithmetic is a contiguous vector operation.
        results = self.inline(*[batching.moveaxis(x, 0, -1) for x in operands], **params)
        return [batching.moveaxis(x, -1, 0) for x in results]


def _on_numpy(function: Callable[..., list[Array]], values: Sequence[np.ndarray], params: dict[str, Any]) -> list[Any]:
    """Run a function of primitives now, whatever is being traced."""
    previous, state.trace = state.trace, eval_trace
    try:
        arrays = [ArrayImpl(ShapedArray(x.shape, x.dtype), np.asarray(x, order="C")) for x in values]
        return [x._numpy() for x in function(*arrays, **params)]
    finally:
        state.trace = previous
