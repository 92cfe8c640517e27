"""Errors that depend on values, raised from eager and from compiled code alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import scalar_like, to_array, typeof
from cotan._core.primitive import Effect
from cotan._core.staging import trace_closed
from cotan._core.trace import concrete_numpy
from cotan.interpreters import batching
from cotan.lax import _lanes as lanes
from cotan.lax._builtin import Builtin
from cotan.lax._cond import cond_p
from cotan.lax._convert import convert, imag, real
from cotan.lax._creation import full_like, iota
from cotan.lax._dynamic import dynamic_index_in_dim
from cotan.lax._logic import bitwise_and, bitwise_not, bitwise_or, eq, is_finite, ne
from cotan.lax._opaque import host_call_p
from cotan.lax._reductions import reduce_min, reduce_or


class ErrorEffect(Effect):
    """The equation may raise an exception."""


RAISES = frozenset({ErrorEffect()})


def first_true(flags: Any) -> Any:
    """The position of the first true element of a vector that is not empty, or the last position if none is."""
    positions = iota(dtypes.int32, typeof(flags).size)
    return reduce_min(lanes.select_lanes(flags, positions, full_like(positions, typeof(flags).size - 1)), (0,))


def any_nan(x: Any) -> Any:
    return lanes.any_lane(ne(x, x))


def any_inf(x: Any) -> Any:
    parts = [real(x), imag(x)] if typeof(x).kind == "c" else [x]
    found = [lanes.any_lane(bitwise_and(eq(part, part), bitwise_not(is_finite(part)))) for part in parts]
    return functools.reduce(bitwise_or, found)


class Assertion(Builtin):
    """A primitive with no outputs that objects when any element of its first input is not zero.

    The other inputs describe the fault. Under `vmap` they are those of the first example that has one.
    """

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, **params: Any) -> list[Any]:
        return []

    def effects(self, *avals: Any, **params: Any) -> frozenset[Any]:
        return RAISES

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return self.bind(*primals, **params), []

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return [None] * len(args)

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        size = batching.batch_size(args, dims)
        if not size:
            return [], []
        failed = batching.bdim_at_front(args[0], dims[0], size)
        failed = failed if typeof(failed).kind == "b" else ne(failed, scalar_like(failed, 0))
        ndim = typeof(failed).ndim
        lane = first_true(reduce_or(failed, tuple(range(1, ndim))) if ndim > 1 else failed)
        picked = [x if dim is None else dynamic_index_in_dim(x, lane, dim, False) for x, dim in zip(args, dims)]
        return self.bind(*picked, **params), []


def _raise(make_error: Callable[..., BaseException], *values: np.ndarray) -> list[Any]:
    raise make_error(*map(np.array, values))  # copies, since the exception outlives the program's memory


class RaiseIf(Assertion):
    def evaluate(self, predicate: Any, *values: Any, make_error: Callable[..., BaseException]) -> list[Any]:
        return _raise(make_error, *[x._numpy() for x in values]) if predicate._numpy().any() else []

    def expand(self, predicate: Any, *values: Any, make_error: Callable[..., BaseException]) -> list[Any]:
        function, avals = functools.partial(_raise, make_error), [typeof(x) for x in values]
        fail = trace_closed(
            lambda *xs: host_call_p.bind(*xs, function=function, result_avals=(), call_effects=RAISES), avals
        )
        index = convert(lanes.any_lane(predicate), dtypes.int32)
        return cond_p.bind(index, *values, branches=(trace_closed(lambda *xs: [], avals), fail))


raise_if_p = RaiseIf("raise_if")


def raise_if(predicate: Any, make_error: Callable[..., BaseException], *values: Any) -> None:
    """Raise `make_error(*values as NumPy arrays)` when the program runs, if any of `predicate` is true.

    `make_error` may be called long after tracing and on another stack, so it must already know the user's line.
    """
    known = concrete_numpy(predicate)
    if known is None or known.any():
        raise_if_p.bind(to_array(predicate), *values, make_error=make_error)
