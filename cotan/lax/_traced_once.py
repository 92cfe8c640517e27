"""`traced_once`, which makes a library function of many primitives one call of a remembered jaxpr."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cotan._core.array import ArrayImpl, is_array_like, typeof
from cotan._core.caches import remember
from cotan._core.config import settings
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.lists import merge
from cotan._core.source import user_source
from cotan._core.staging import trace_to_jaxpr
from cotan._core.trace import state
from cotan._core.tree import tree_flatten
from cotan.lax._call import jit_p

F = TypeVar("F", bound=Callable[..., Any])
_CACHED_TRACES = 256


def traced_once(function: F, *, compile_from: int | None = None) -> F:
    """Make a function of many primitives cheap to trace: it is traced once for each set of types, and then called.

    Positional arguments are arrays, numbers or None, and keyword arguments are static and hashable. Eagerly the
    function just runs, unless it has `compile_from` elements or more to produce: then it is compiled.
    """
    traced: dict[Any, Any] = {}

    def trace(args: Sequence[Any], static: dict[str, Any]) -> tuple[ClosedJaxpr, Any]:
        present = [x is not None for x in args]
        trees = []

        def flat(*arrays: Any) -> list[Any]:
            leaves, tree = tree_flatten(function(*merge(present, [None] * len(args), arrays), **static))
            trees.append(tree)
            return leaves

        jaxpr, consts = trace_to_jaxpr(flat, [typeof(x) for x in args if x is not None])
        assert all(type(x) is ArrayImpl for x in consts), "the function closes over no tracer"
        return ClosedJaxpr(jaxpr, consts), trees[0]

    @functools.wraps(function)
    def call(*args: Any, **static: Any) -> Any:
        # Compiled as a whole, the function can mask a NaN before anything objects to it.
        debugging = settings.jax_debug_nans or settings.jax_debug_infs
        staging = state.trace.staging or debugging
        if (not staging and compile_from is None) or not all(x is None or is_array_like(x) for x in args):
            return function(*args, **static)
        # A trace that several lines shared would blame the first of them.
        line = (state.source or user_source()) if debugging or settings.cotan_check_bounds else None
        # 1, 1.0 and True are equal as keys, but not as arguments.
        options = [(name, type(value), value) for name, value in static.items()]
        key = (settings.key, state.axes, line, *[None if x is None else typeof(x) for x in args], *options)
        if (found := traced.get(key)) is None:
            found = remember(traced, key, trace(args, static), _CACHED_TRACES)
        jaxpr, tree = found
        if not staging and compile_from is not None and sum(x.aval.size for x in jaxpr.outvars) < compile_from:
            return function(*args, **static)
        name = function.__name__.lstrip("_")
        return tree.unflatten(jit_p.bind(*[x for x in args if x is not None], jaxpr=jaxpr, name=name))

    return call  # type: ignore[return-value]
