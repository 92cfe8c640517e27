"""Rows for tables of calls, which are checked against JAX."""

import functools

import numpy as np
from oracle import check, check_error, lookup


class Call:
    """A function's path within a module, and its arguments. Positional NumPy arrays are traced; the rest is static."""

    def __init__(self, name, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs
        self.arrays = [x for x in args if isinstance(x, np.ndarray)]

    def __str__(self):
        return self.name

    def apply(self, module, library, *arrays):
        given = iter(arrays)
        args = [next(given) if isinstance(x, np.ndarray) else x for x in self.args]
        return lookup(library, f"{module}.{self.name}")(*args, **self.kwargs)

    def check(self, module="numpy", **options):
        check(functools.partial(self.apply, module), *self.arrays, **options)

    def check_error(self, module="numpy"):
        check_error(functools.partial(self.apply, module), *self.arrays)
