"""Ragged `vmap`: examples whose sizes differ.

The function is traced once, with symbolic sizes in its types. `ragged_padding` then runs that program on padded
arrays, and an ordinary `vmap` maps it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan import lax
from cotan._core.array import typeof
from cotan._core.avals import ShapedArray, canonicalize_axis, mapped_aval
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import merge, partition, split_list
from cotan._core.sizes import Length, RaggedSize, bint
from cotan._core.source import with_user_line
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import concrete_numpy, named_axis
from cotan._transforms import ragged_padding
from cotan.interpreters import batching
from cotan.interpreters.batching import Jumble, JumbleAxis
from cotan.lax._checks import raise_if


def _gives_a_size(x: Any, spec: Any) -> bool:
    """Whether each example of an argument is one bounded integer."""
    dtype = getattr(getattr(x, "aval", None), "dtype", None)
    return type(dtype) is bint and dtype.dynamic_size is None and x.ndim == (spec is not None)


def is_ragged(args: Sequence[Any], specs: Sequence[Any]) -> bool:
    """Whether a `vmap` of these flat arguments has sizes that are only known when it runs."""
    return any(type(x) is Jumble or _gives_a_size(x, spec) for x, spec in zip(args, specs))


class _Lengths(dict[Length, Any]):
    """The array of lengths behind each unknown. Axes can combine only if they get the same unknown."""

    def __init__(self, hopeful: bool) -> None:
        super().__init__()
        self.hopeful = hopeful  # whether to take traced lengths as equal, and check that when the program runs
        self.undecided = False

    def _same(self, a: Any, b: Any) -> bool:
        if a is b or typeof(a).shape != typeof(b).shape:
            return a is b
        first, second = concrete_numpy(a), concrete_numpy(b)
        if first is not None and second is not None:
            return np.array_equal(first, second)
        self.undecided = True
        if self.hopeful:
            advice = with_user_line("Axes combine only if they have the same length in every example.")
            a, b = (lax.convert_element_type(x, np.int32) for x in (a, b))
            raise_if(
                lax.ne(a, b),
                lambda x, y: TypeError(f"vmap got incompatible shapes: lengths {x} and {y}. {advice}"),
                a,
                b,
            )
        return self.hopeful

    def size_for(self, array: Any, bound: int) -> RaggedSize:
        for length, other in self.items():
            if length.bound == bound and self._same(array, other):
                return RaggedSize([length])
        length = Length(f"n{len(self) or ''}", bound)
        self[length] = array
        return RaggedSize([length])


def _example_type(arrays: _Lengths, x: Any, spec: Any) -> ShapedArray:
    if type(x) is Jumble:
        aval, dim = typeof(x.data), batching.jumble_dim(x, spec)
        ragged = dict(dim.ragged_axes) if type(dim) is batching.RaggedAxis else {}
        shape = [arrays.size_for(ragged[i], size) if i in ragged else size for i, size in enumerate(aval.shape)]
        return aval.update(shape=shape[1:])
    if type(spec) is JumbleAxis or batching.is_vmappable(x):
        raise TypeError(with_user_line(f"A ragged vmap cannot map a {type(x).__name__} along {spec!r}."))
    if _gives_a_size(x, spec):
        dtype = bint(x.dtype.bound)
        dtype.dynamic_size = arrays.size_for(x, dtype.bound)
        return ShapedArray((), dtype)
    return mapped_aval(0, canonicalize_axis(spec, typeof(x).ndim), typeof(x))


def _stacked(arrays: dict[Length, Any], size: int, x: Any, aval: ShapedArray, spec: Any) -> Any:
    if type(spec) is not JumbleAxis:
        return x

    def lengths(ragged: Any) -> Any:
        if len(ragged.lengths) > 1 or ragged.factor != 1:
            raise NotImplementedError(with_user_line(f"A Jumble cannot have an axis of size {ragged}."))
        array = arrays[ragged.lengths[0]]
        return array if typeof(array).ndim else batching.broadcast(array, size, 0)

    return batching.make_jumble(size, [n if type(n) is int else lengths(n) for n in aval.shape], aval.dtype, x)


def map_ragged(
    function: Callable[..., Sequence[Any]],
    axis_data: batching.AxisData,
    args: Sequence[Any],
    specs: Sequence[Any],
    destinations: Callable[[], Sequence[Any]],
    sum_match: bool,
) -> list[Any]:
    """`batching.map_elements`, for arguments that `is_ragged` accepts."""
    traced = [spec is not None or type(x) is Jumble or _gives_a_size(x, spec) for x, spec in zip(args, specs)]
    (shared, args), specs = partition(traced, args), partition(traced, specs)[1]

    def trace(arrays: _Lengths) -> ClosedJaxpr:
        avals = [_example_type(arrays, x, spec) for x, spec in zip(args, specs)]
        with named_axis(axis_data.name, axis_data.size):
            return ClosedJaxpr(*trace_to_jaxpr(lambda *inputs: function(*merge(traced, shared, inputs)), avals))

    try:
        jaxpr = trace(arrays := _Lengths(hopeful=False))
    except (TypeError, ValueError):
        if not arrays.undecided:
            raise
        # Under jit, two Jumbles of the same lengths have different tracers for them.
        jaxpr = trace(arrays := _Lengths(hopeful=True))
    out_specs = destinations()
    for aval, spec in zip(jaxpr.out_avals, out_specs):
        if ragged_padding.ragged_axes(aval) and type(spec) is not JumbleAxis:
            raise TypeError(
                with_user_line(f"vmap got a ragged output of type {aval}. Give it batching.jumble_axis in out_axes.")
            )

    def padded(*values: Any) -> list[Any]:
        given, inputs = split_list(values, len(arrays))
        lengths = dict(zip(arrays, given))
        outputs = ragged_padding.run_padded(jaxpr, lengths, inputs)
        # Clearing the padding also keeps its cotangents out.
        return [ragged_padding.masked(x, aval, lengths, lambda dtype: 0) for x, aval in zip(outputs, jaxpr.out_avals)]

    # The detour through bint checks lengths that a user gave as plain integers.
    counts = [
        lax.convert_element_type(lax.convert_element_type(array, bint(length.bound)), np.int32)
        for length, array in arrays.items()
    ]
    inputs = [*counts, *[x.data if type(x) is Jumble else x for x in args]]
    axes = [0 if x.ndim else None for x in counts] + [0 if type(spec) is JumbleAxis else spec for spec in specs]
    out_axes = [0 if type(spec) is JumbleAxis else spec for spec in out_specs]
    outputs = batching.map_elements(padded, axis_data, inputs, axes, lambda: out_axes, sum_match)
    return [_stacked(arrays, axis_data.size, *parts) for parts in zip(outputs, jaxpr.out_avals, out_specs)]
