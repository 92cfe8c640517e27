"""Products and views, with the stricter arguments of the array API standard."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.avals import canonicalize_axis
from cotan._core.sizes import typical
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, DTypeLike
from cotan.numpy._promotion import as_array, as_arrays


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of length 3 along `axis`."""
    x1, x2 = as_arrays("cross", x1, x2)
    sizes = [x.shape[canonicalize_axis(axis, x.ndim)] for x in (x1, x2)]
    if sizes != [3, 3]:
        raise ValueError(with_user_line(f"cross needs vectors of length 3, got lengths {sizes[0]} and {sizes[1]}."))
    return jnp.cross(x1, x2, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The outer product of two one-dimensional arrays."""
    x1, x2 = as_arrays("outer", x1, x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(with_user_line(f"outer needs one-dimensional arrays, got shapes {x1.shape} and {x2.shape}."))
    return x1[:, None] * x2[None, :]


def matmul(
    x1: ArrayLike, x2: ArrayLike, /, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Array:
    """The matrix product, with leading axes broadcast."""
    return jnp.matmul(x1, x2, precision=precision, preferred_element_type=preferred_element_type)


def vecdot(
    x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Array:
    """The sum of `conj(x1) * x2` along `axis`."""
    return jnp.vecdot(x1, x2, axis=axis, precision=precision, preferred_element_type=preferred_element_type)


def tensordot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axes: Any = 2,
    precision: Any = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or two given lists of axes."""
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return jnp.tensordot(x1, x2, axes, **options)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Swap the last two axes."""
    return jnp.matrix_transpose(x)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix along the last two axes."""
    return jnp.diagonal(as_array("diagonal", x), offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike = None) -> Array:
    """The sum of a diagonal of each matrix along the last two axes."""
    return jnp.trace(as_array("trace", x), offset, -2, -1, dtype)


def multi_dot(arrays: Sequence[ArrayLike], *, precision: Any = None) -> Array:
    """The product of a chain of matrices, bracketed to do the least work. The first and last may be vectors."""
    chain = as_arrays("multi_dot", *arrays)
    shapes = [x.shape for x in chain]
    if len(chain) < 2 or any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise ValueError(
            with_user_line(f"multi_dot needs two or more matrices, with vectors only at the ends, got {shapes}.")
        )
    if any(left[-1] != right[0] for left, right in itertools.pairwise(shapes)):
        raise ValueError(with_user_line(f"multi_dot needs neighbours whose inner sizes agree, got shapes {shapes}."))
    sizes = [(1, *shapes[0])[-2], *[shape[0] for shape in shapes[1:]], (*shapes[-1], 1)[1]]
    sizes = list(map(typical, sizes))
    # For each run of the chain, the least cost of its product and where that splits it.
    best = {(start, start + 1): (0, start) for start in range(len(chain))}
    for length in range(2, len(chain) + 1):
        for start, stop in zip(range(len(chain)), range(length, len(chain) + 1)):
            best[start, stop] = min(
                (best[start, cut][0] + best[cut, stop][0] + sizes[start] * sizes[cut] * sizes[stop], cut)
                for cut in range(start + 1, stop)
            )
    times = functools.partial(jnp.matmul, precision=precision)

    def product(start: int, stop: int) -> Array:
        cut = best[start, stop][1]
        return chain[start] if stop == start + 1 else times(product(start, cut), product(cut, stop))

    return product(0, len(chain))
