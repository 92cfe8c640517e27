"""Calls from a traced program back into Python."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import ArrayImpl, is_array_like, typeof
from cotan._core.avals import ShapedArray, unmapped_aval
from cotan._core.errors import JaxRuntimeError
from cotan._core.lists import merge, partition
from cotan._core.primitive import Effect, no_effects
from cotan._core.source import Source, user_source, with_user_line
from cotan._core.staging import function_name
from cotan._core.trace import eval_trace, set_current_trace
from cotan._core.tree import PyTreeDef, tree_flatten, tree_leaves
from cotan._core.typing import PyTree
from cotan.interpreters import batching
from cotan.interpreters._tracing import flatten_arrays
from cotan.lax._bodies import require_callable
from cotan.lax._builtin import Builtin
from cotan.lax._lanes import lane_by_lane
from cotan.lax._opaque import host_call_p

_VMAP_METHODS = ("sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized")


class DebugEffect(Effect):
    """The effect of `debug.callback` and `debug.print`."""


class OrderedDebugEffect(Effect):
    """The effect of a debugging callback with `ordered=True`. Cotan keeps all effects in order in any case."""


class IOEffect(Effect):
    """The effect of `io_callback`."""


_DEBUG = {False: DebugEffect(), True: OrderedDebugEffect()}
_IO = frozenset({IOEffect()})


class FlatCallback:
    """A user's function, with the structure of its arguments and the line that asked for the call."""

    def __init__(self, function: Callable[..., Any], name: str, in_tree: PyTreeDef) -> None:
        self.function, self.name, self.in_tree = function, name, in_tree
        self.source: Source | None = user_source()

    def __repr__(self) -> str:
        return self.name

    def run(self, avals: Sequence[Any], result_avals: Sequence[Any], *values: np.ndarray) -> list[np.ndarray]:
        # The values may lie in memory that the program is about to reuse.
        arrays = [ArrayImpl(aval, np.array(value, order="C")) for aval, value in zip(avals, values)]
        args, kwargs = self.in_tree.unflatten(arrays)
        try:
            with set_current_trace(eval_trace):
                results = tree_leaves(self.function(*args, **kwargs))
            return _checked_results(results, result_avals) if result_avals else []
        except Exception as error:
            place = "" if self.source is None else f"\nAt {self.source}."
            raise JaxRuntimeError(
                f"The callback {self.name} failed.{place}\n{type(error).__name__}: {error}"
            ) from error


def _checked_results(results: Sequence[Any], avals: Sequence[Any]) -> list[np.ndarray]:
    if len(results) != len(avals):
        raise RuntimeError(
            f"Mismatched number of outputs from callback. Expected: {len(avals)}, Actual: {len(results)}"
        )
    arrays = []
    for position, (result, aval) in enumerate(zip(results, avals)):
        value = result._numpy() if type(result) is ArrayImpl else np.asarray(result)
        dtype = result.dtype if type(result) is ArrayImpl else value.dtype
        if value.shape != aval.shape:
            raise RuntimeError(
                f"Incorrect output shape for return value #{position}: Expected: {aval.shape}, Actual: {value.shape}"
            )
        if aval.dtype not in (dtype, dtypes.canonicalize_dtype(dtype, True)):
            raise RuntimeError(
                f"Incorrect output dtype for return value #{position}: Expected: {aval.dtype}, Actual: {dtype}"
            )
        arrays.append(np.array(value, aval.storage, order="C"))
    return arrays


class Callback(Builtin):
    """Call `callback` on the inputs. Under `vmap` it is called for one example after another."""

    multiple_results = True
    cache_types = False

    def abstract(self, *avals: Any, result_avals: Sequence[Any] = (), **params: Any) -> list[Any]:
        return list(result_avals)

    def effects(self, *avals: Any, **params: Any) -> frozenset[Any]:
        return no_effects

    def expand(self, *args: Any, callback: FlatCallback, result_avals: Sequence[Any] = (), **params: Any) -> list[Any]:
        function = functools.partial(callback.run, [typeof(x) for x in args], result_avals)
        return host_call_p.bind(
            *args, function=function, result_avals=result_avals, call_effects=self.effects(**params)
        )

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        raise ValueError(
            with_user_line(
                f"{self.name}s do not support JVP: the derivative of a Python function is unknown. "
                "Give it one with custom_jvp or custom_vjp, or pass its arguments through stop_gradient."
            )
        )

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        return lane_by_lane(self, batching.batch_size(args, dims), args, dims, params)


class PureCallback(Callback):
    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        method, size = params["vmap_method"], batching.batch_size(args, dims)
        if method is None:
            raise NotImplementedError(
                with_user_line(
                    f"vmap is only supported for a pure_callback whose vmap_method is one of {_VMAP_METHODS}."
                )
            )
        if method.startswith("sequential"):
            return super().batch(args, dims, **params)
        repeats = size if method == "broadcast_all" else 1
        args = [
            x if dim is None and method == "legacy_vectorized" else batching.bdim_at_front(x, dim, repeats)
            for x, dim in zip(args, dims)
        ]
        avals = tuple(unmapped_aval(size, 0, aval) for aval in params["result_avals"])
        return self.bind(*args, **params | {"result_avals": avals}), [0] * len(avals)


class IOCallback(Callback):
    def effects(self, *avals: Any, **params: Any) -> frozenset[Any]:
        return _IO

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if params["ordered"]:
            raise ValueError(with_user_line("Cannot `vmap` ordered IO callback. Pass ordered=False, or use lax.map."))
        return super().batch(args, dims, **params)


class DebugCallback(Callback):
    def evaluate(self, *args: Any, callback: FlatCallback, **params: Any) -> list[Any]:
        callback.function(*args)  # outside a compiled program, an exception needs no wrapping
        return []

    def effects(self, *avals: Any, **params: Any) -> frozenset[Any]:
        return frozenset({params["effect"]})

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return self.bind(*primals, **params), []

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return [None] * len(args)


pure_callback_p = PureCallback("pure_callback")
io_callback_p = IOCallback("io_callback")
debug_callback_p = DebugCallback("debug_callback")


def _call(primitive: Callback, callback: Any, results: PyTree, arguments: PyTree, **params: Any) -> Any:
    require_callable(primitive.name, callback=callback)
    (args, in_tree), (leaves, out_tree) = flatten_arrays(arguments), tree_flatten(results)
    for leaf in leaves:
        if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
            raise TypeError(
                with_user_line(f"{primitive.name}: describe each result with a ShapeDtypeStruct, not {leaf!r:.200}.")
            )
        if dtypes.checked(leaf.dtype) != leaf.dtype:
            raise ValueError(
                with_user_line(f"result_shape_dtypes cannot specify 64-bit types when `jax_enable_x64` is off: {leaf}.")
            )
    avals = tuple(ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves)
    flat = FlatCallback(callback, function_name(callback), in_tree)
    return out_tree.unflatten(primitive.bind(*args, callback=flat, result_avals=avals, **params))


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: PyTree,
    *args: Any,
    sharding: Any = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Call a Python function that has no side effects, on concrete arrays, from traced code.

    It must return arrays that match `result_shape_dtypes`, and is skipped if they are not used. `vmap_method` says
    what `vmap` does: "sequential" loops; "expand_dims" and "broadcast_all" make one call, in which arguments that are
    not batched get a leading axis of size one or of the batch's size.
    """
    if vmap_method is not None and vmap_method not in _VMAP_METHODS:
        raise ValueError(with_user_line(f"vmap_method must be one of {_VMAP_METHODS} or None, got {vmap_method!r}."))
    return _call(
        pure_callback_p, callback, result_shape_dtypes, (args, kwargs), sharding=sharding, vmap_method=vmap_method
    )


def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: PyTree,
    *args: Any,
    sharding: Any = None,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """Call a Python function that has side effects from traced code: every time, and in the program's order."""
    return _call(io_callback_p, callback, result_shape_dtypes, (args, kwargs), sharding=sharding, ordered=ordered)


def debug_callback(
    callback: Any = None, *args: Any, ordered: bool = False, partitioned: bool = False, **kwargs: Any
) -> Any:
    """Call a Python function with the values of some arrays when the program runs, under any transformation.

    Arguments that are not arrays or numbers reach it unchanged. Calls always happen in the program's order. With
    only options, this gives a function that takes the rest.
    """
    if callback is None and not args and not kwargs:
        return functools.partial(debug_callback, ordered=ordered, partitioned=partitioned)
    require_callable("debug.callback", callback=callback)
    leaves, tree = tree_flatten((args, kwargs))
    traced = [is_array_like(x) for x in leaves]
    static, dynamic = partition(traced, leaves)

    def with_static(*arrays: Any) -> None:
        args, kwargs = tree.unflatten(merge(traced, static, arrays))
        callback(*args, **kwargs)

    arrays, in_tree = flatten_arrays((dynamic, {}))
    flat = FlatCallback(with_static, function_name(callback), in_tree)
    debug_callback_p.bind(*arrays, callback=flat, effect=_DEBUG[bool(ordered)], partitioned=partitioned)
    return None


def effects_barrier() -> None:
    """Wait for the side effects of earlier calls. A call with effects returns only after them, so this just flushes."""
    sys.stdout.flush()
