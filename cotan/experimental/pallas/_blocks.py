"""A `BlockSpec` applied to an array: where each step's block lies."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import ArrayImpl, is_array_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.source import with_user_line
from cotan._core.staging import trace_closed
from cotan._core.typing import Shape
from cotan.experimental.pallas._specs import Blocked, BlockSpec, BoundedSlice, Element, Indirect, NoBlockSpec, Squeezed

INDEX = ShapedArray((), dtypes.int32)


class Blocking(NamedTuple):
    """Blocks of shape `sizes`, in the array after it has been padded so that none of them is ragged."""

    aval: ShapedArray
    sizes: Shape
    squeezed: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    starts: ClosedJaxpr  # from the program ids to a block's first element, which is always such that it fits

    @property
    def padded_shape(self) -> Shape:
        return tuple(size + sum(extra) for size, extra in zip(self.aval.shape, self.padding))

    @property
    def block_aval(self) -> ShapedArray:
        return self.aval.update(shape=tuple(n for axis, n in enumerate(self.sizes) if axis not in self.squeezed))


def _refuse(name: str, problem: str) -> Any:
    raise ValueError(with_user_line(f"The BlockSpec for {name} {problem}"))


def _axis(name: str, dim: Any, length: int) -> tuple[int, tuple[int, int], int]:
    """Along one axis: the block's size, the array's padding, and the elements in one unit of the index map."""
    if dim is None or isinstance(dim, Squeezed):
        dim = 1
    if isinstance(dim, (BoundedSlice, Indirect)):
        _refuse(name, f"has {dim}, which pallas_call does not support. Use an integer, None or Element.")
    size = operator.index(dim.block_size if isinstance(dim, (Blocked, Element)) else dim)
    low, high = dim.padding if isinstance(dim, Element) else (0, 0)
    if size < min(length, 1) or min(low, high) < 0:
        _refuse(name, f"has {dim}, but sizes must be positive and padding must not be negative.")
    if isinstance(dim, Element):  # its block may start at any element
        return size, (low, high + size - min(low + length + high, 1)), 1
    return size, (0, -length % size if length else size), size


def blocking(name: str, spec: Any, aval: ShapedArray, rank: int) -> Blocking:
    """Check a spec against its array, and trace its index map for a grid with `rank` axes."""
    spec = BlockSpec() if isinstance(spec, NoBlockSpec) else spec
    if not isinstance(spec, BlockSpec):
        _refuse(name, f"is {spec!r:.100}, which is not a BlockSpec. `BlockSpec()` stands for the whole array.")
    if callable(spec.block_shape):
        _refuse(name, "has a function for its shape. The order is `BlockSpec(block_shape, index_map)`.")
    dims = aval.shape if spec.block_shape is None else tuple(spec.block_shape)
    if len(dims) != aval.ndim:
        _refuse(name, f"has the block shape {dims}, which needs as many axes as the array's shape {aval.shape}.")
    axes = list(map(functools.partial(_axis, name), dims, aval.shape))

    def starts(*ids: Any) -> Sequence[Any]:
        indices = (0,) * len(dims) if spec.index_map is None else spec.index_map(*ids)
        indices = indices if isinstance(indices, (tuple, list)) else (indices,)
        if len(indices) != len(dims):
            _refuse(name, f"has an index map that must return {len(dims)} values, but returns {len(indices)}.")
        return list(map(functools.partial(_start, name), indices, aval.shape, axes))

    jaxpr = trace_closed(starts, [INDEX] * rank)
    if not all(isinstance(x, ArrayImpl) for x in jaxpr.consts):
        _refuse(name, "has an index map that uses a traced value. Pass that to the kernel, and index a Ref with it.")
    squeezed = tuple(axis for axis, dim in enumerate(dims) if dim is None or isinstance(dim, Squeezed))
    return Blocking(aval, tuple(axis[0] for axis in axes), squeezed, tuple(axis[1] for axis in axes), jaxpr)


def _start(name: str, index: Any, length: int, axis: tuple[int, tuple[int, int], int]) -> Any:
    """Where a block starts. A negative index counts from the end, and one out of range gives the nearest block."""
    if not is_array_like(index) or typeof(index).shape or typeof(index).kind not in "iu":
        found = typeof(index).str_short() if is_array_like(index) else repr(index)
        _refuse(name, f"has an index map that must return integer scalars, but returns {found}.")
    size, padding, unit = axis
    last = (length + sum(padding) - size) // max(unit, 1)
    index = jnp.asarray(index).astype(dtypes.int32)
    index = lax.select(index < 0, index + (last + 1), index)
    return jnp.clip(index, 0, last) * unit
