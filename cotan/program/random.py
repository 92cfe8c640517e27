"""Random values in programs. Keys are values of a key dtype, and the streams are those of `cotan.random`."""

from collections.abc import Callable
from typing import Any

from cotan import random as _random
from cotan._core import dtypes
from cotan._core.typing import DTypeLike
from cotan._transforms.vmap import vmap
from cotan.program._builder import Builder
from cotan.program._errors import ErrorKind, ProgramError
from cotan.program._program import precision
from cotan.program._types import Dim, Spec, as_dims
from cotan.program._value import Value, innermost

__all__ = ["counter_uniform", "key_spec", "seed", "split", "uniform"]


def key_spec(*dims: Dim) -> Spec:
    """The type of keys of the default generator, for a parameter."""
    return Spec(_random.key_dtype(), dims)


def _for_each(function: Callable[..., Any], values: list[Value], *new: Dim) -> Value:
    """A function of scalars, applied at each position of values that have the same axes. It may add axes."""
    dims = Spec(dtypes.bool_, [*values[0].dims, *new]).dims
    for _ in values[0].dims:
        function = vmap(function)
    result = innermost(values).call(function, *values)
    return result if result.dims == dims else result.reshape(dims)


def _check(x: Value, kinds: str, what: str) -> None:
    if not isinstance(x, Value) or x.spec.aval.kind not in kinds:
        raise ProgramError(ErrorKind.DTypeMismatch, f"Expected a value that holds {what}, but got {x!r:.100}.")


def seed(source: Builder | Value, number: int | None = None) -> Value:
    """A key for each integer of a value, as `seed(value)`, or one for a fixed number, as `seed(builder, 7)`."""
    if isinstance(source, Builder):
        return source.call(lambda: _random.key(number))
    _check(source, "iu", "integer seeds")
    return _for_each(_random.key, [source])


def split(key: Value, dim: Dim) -> Value:
    """New keys from each key, along a new last axis."""
    _check(key, "x", "keys")
    return _for_each(lambda one: _random.split(one, dim.extent), [key], dim)


def uniform(
    key: Value, dims: Any = (), dtype: DTypeLike = dtypes.float32, minval: float = 0, maxval: float = 1
) -> Value:
    """Floats in [minval, maxval), with the axes of `key` and then `dims`. A `Spec` gives both `dims` and `dtype`."""
    _check(key, "x", "keys")
    drawn = dims if isinstance(dims, Spec) else Spec(dtype, as_dims(dims))
    with precision([drawn.dtype]):
        return _for_each(lambda one: _random.uniform(one, drawn.shape, drawn.dtype, minval, maxval), [key], *drawn.dims)


def counter_uniform(key: Value, counter: Value, dims: Any = (), dtype: DTypeLike = dtypes.float32) -> Value:
    """`uniform` of the key with each integer of `counter` folded in, so that a loop need carry no key."""
    _check(key, "x", "keys")
    _check(counter, "iu", "integer counters")
    axes = [*key.dims, *(dim for dim in counter.dims if dim.name not in key.names)]
    return uniform(_for_each(_random.fold_in, [key.broadcast_to(axes), counter.broadcast_to(axes)]), dims, dtype)
