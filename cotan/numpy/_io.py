"""Arrays as text and as files, in NumPy's formats and with NumPy's options."""

from typing import Any

import numpy as np
from numpy import array_repr, array_str, get_printoptions, printoptions, save, savez, set_printoptions

from cotan import numpy as jnp
from cotan._core import dtypes

__all__ = ["array_repr", "array_str", "get_printoptions", "load", "printoptions", "save", "savez", "set_printoptions"]


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """`numpy.load`, but a single array of numbers comes back as an `Array`."""
    loaded = np.load(file, *args, **kwargs)
    if not isinstance(loaded, np.ndarray):
        return loaded
    if loaded.dtype == "V2":  # All that the file format records of bfloat16 is its size.
        loaded = loaded.view("bfloat16")
    return jnp.asarray(loaded) if dtypes.kind(loaded.dtype.newbyteorder("=")) != "x" else loaded
