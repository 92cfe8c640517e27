"""Conversions that several of the toolkit's modules make."""

from typing import Any

import numpy as np

from cotan import Array
from cotan import numpy as jnp
from cotan.experimental import multihost_utils


def widened(x: Any) -> Array:
    """`x` in float32, unless its own dtype is as precise. The result is never weakly typed, so it can be a carry."""
    x = jnp.asarray(x)
    return x.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4 else jnp.float32)


def squared(x: Array) -> Array:
    """The square of each magnitude, which is real."""
    return (x * x.conj()).real


def cast_dtype(dtype: Any, float_dtype: Any) -> Any:
    """What `dtype` becomes when floats, and only floats, are converted to `float_dtype`. None converts nothing."""
    return float_dtype if float_dtype is not None and jnp.issubdtype(dtype, jnp.floating) else dtype


def whole(x: Any) -> Any:
    """An array that this process can read all of. If other processes hold parts of it, they must call this too."""
    if isinstance(x, Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return x if isinstance(x, (Array, np.generic)) else np.asarray(x)
