"""Small tools for rules and expansions, which must keep their types exact: nothing here narrows 64 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import ArrayImpl, scalar_like, typeof
from cotan._core.avals import ShapedArray
from cotan._core.sizes import fits_int32
from cotan._core.tree import tree_map
from cotan._core.typing import DType, Shape
from cotan.lax._convert import convert
from cotan.lax._creation import iota_p
from cotan.lax._logic import select_n_p
from cotan.lax._shapes import reshape


def cast(x: Any, dtype: DType) -> Any:
    """`x` in the given dtype. If it has that already, it stays as weak as it is."""
    return x if typeof(x).dtype == dtype else convert(x, dtype)


def index_dtype(limit: int) -> DType:
    """The type in which to count up to `limit`."""
    return dtypes.int32 if fits_int32(limit) else dtypes.int64


def counting(shape: Shape, axis: int = 0, dtype: DType | None = None) -> Any:
    """Each element's index along `axis`."""
    return iota_p.bind(dtype=dtype or index_dtype(shape[axis]), shape=shape, dimension=axis, sharding=None)


def positions_like(x: Any) -> Any:
    """Each element's place in row-major order."""
    aval = typeof(x)
    return reshape(counting((aval.size,)), aval.shape)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`select` for operands that broadcast as those of `add` do."""
    return select_n_p.bind(condition, if_false, if_true)


def zero_unless(condition: Any, x: Any) -> Any:
    return where(condition, x, scalar_like(x, 0))


def over_rows(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function` of each slice along the first axis, stacked. Compiled, the slices are shared among the threads."""
    from cotan.lax._scan import scan  # control flow is built on the primitives that use these tools

    if typeof(arrays[0]).shape[0] != 1:
        return scan(lambda _, rows: (None, function(*rows)), None, arrays)[1]
    results = function(*[reshape(x, typeof(x).shape[1:]) for x in arrays])
    return tree_map(lambda x: reshape(x, (1, *typeof(x).shape)), results)


def run_on_numpy(function: Callable[..., Any], *values: np.ndarray, **params: Any) -> np.ndarray:
    """An expansion as a reference rule."""
    return function(*[ArrayImpl(ShapedArray(x.shape, x.dtype), x) for x in values], **params)._numpy()
