"""`jit`, and the other ways to trace a function by the types of its arguments."""

import collections
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from cotan._backends import dispatch, eager
from cotan._backends.cpu.executable import forget_programs
from cotan._core import events, hooks
from cotan._core.array import typeof
from cotan._core.avals import ShapeDtypeStruct
from cotan._core.caches import remember
from cotan._core.config import settings
from cotan._core.contexts import no_tracing
from cotan._core.device_array import DeviceArray
from cotan._core.devices import accelerators_in_use, local_devices
from cotan._core.jaxpr import ClosedJaxpr
from cotan._core.sharding import SingleDeviceSharding
from cotan._core.source import with_user_line
from cotan._core.staging import DebugInfo, describe_function, function_name, hoist_tracers, trace_to_jaxpr
from cotan._core.trace import Tracer, eval_trace, named_axis, state
from cotan._core.tree import PyTreeDef, leaf_paths, tree_flatten
from cotan._transforms import jit_arguments as arguments
from cotan._transforms import remat
from cotan._transforms.boundary import api_boundary, check_callable, hide_own_frames
from cotan._transforms.jit_misses import explain_miss, warn_if_many
from cotan._transforms.jit_shortcut import MISS, make_shortcut, never, plain_shapes
from cotan.lax._bodies import clear_traces
from cotan.lax._call import jit_p
from cotan.lax._refs import takes_refs

MAX_TRACES = 2048  # for one function; past this the oldest is forgotten


class Signature(NamedTuple):
    """Everything about a call that tracing can depend on."""

    tree: PyTreeDef
    avals: tuple[Any, ...]
    statics: arguments.Statics
    options: tuple[Any, ...]
    axes: tuple[Any, ...]


class Staged(NamedTuple):
    """A traced function. `captured` holds what it closed over and cannot be a constant; those inputs come first."""

    jaxpr: ClosedJaxpr
    captured: list[Any]
    out_tree: PyTreeDef


# Traces belong to the function, so that `jit(f)(x)` in a loop traces once.
_traces: "weakref.WeakKeyDictionary[Any, dict[Signature, Staged]]" = weakref.WeakKeyDictionary()
_jitted: "weakref.WeakKeyDictionary[PjitFunction, None]" = weakref.WeakKeyDictionary()


def _traces_of(function: Callable[..., Any]) -> dict[Signature, Staged]:
    # Another callable may equal, and so stand for, one that behaves differently.
    return _traces.setdefault(function, {}) if type(function) is types.FunctionType else {}


def _trace(function: Callable[..., Any], signature: Signature, traced_for: str) -> tuple[ClosedJaxpr, PyTreeDef]:
    out_trees = []

    def flat(*leaves: Any) -> list[Any]:
        args, kwargs = arguments.rebuild(signature.tree, leaves, signature.statics)
        outputs, out_tree = tree_flatten(function(*args, **kwargs))
        out_trees.append(out_tree)
        for position, x in enumerate(outputs):
            try:
                typeof(x)
            except TypeError:
                raise TypeError(
                    with_user_line(
                        f"function {describe_function(function)} traced for {traced_for} returned a value of type "
                        f"{type(x)} at result{leaf_paths(out_tree)[position]}, which is not a valid JAX type. "
                        "Return only arrays, numbers and containers of them."
                    )
                ) from None
        return outputs

    debug = DebugInfo(traced_for, function, functools.partial(arguments.leaf_names, function, signature.tree))
    try:
        return ClosedJaxpr(*trace_to_jaxpr(flat, signature.avals, debug)), out_trees[0]
    finally:
        debug.arg_names = None  # the jaxpr must not keep its function alive


def _abstract_signature(
    function: Callable[..., Any], static: arguments.Selection, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Signature:
    """For a call that is only traced, where anything with a shape and a dtype stands for an array."""
    dynamic, statics = arguments.split_static(static, args, kwargs)
    _, tree, avals = arguments.flatten_arguments(function, dynamic, arguments.described_type)
    return Signature(tree, avals, statics, settings.key, state.axes)


def _signature(
    function: Callable[..., Any], static: arguments.Selection, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], Signature]:
    dynamic, statics = arguments.split_static(static, args, kwargs)
    leaves, tree, avals = arguments.flatten_arguments(function, dynamic)
    return leaves, Signature(tree, avals, statics, settings.key, state.axes)


class PjitFunction:
    """A jitted function."""

    def __init__(
        self, fun: Callable[..., Any], static: arguments.Selection, donated: arguments.Selection, inline: bool
    ) -> None:
        functools.update_wrapper(self, fun, updated=("__dict__",) if type(fun) is types.FunctionType else ())
        self._fun, self._static, self._donated, self._inline = fun, static, donated, inline
        self._name = function_name(fun)
        self._place: Any = None  # the sharding of the one device that it must run on
        self._traces = _traces_of(fun)
        self._shortcut: Callable[[Any, Any], Any] = never
        self._earlier: dict[Any, Callable[[Any, Any], Any]] = {}  # shortcuts, by the shapes of the plain arguments
        _jitted[self] = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self._shortcut(args, kwargs)
            return self._other_call(args, kwargs) if result is MISS else result
        except Exception as error:
            hide_own_frames(error)
            raise

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._fun)  # without this, `inspect` takes an object that has `__get__` for a builtin

    def __reduce__(self) -> tuple[Any, ...]:
        return PjitFunction, (self._fun, self._static, self._donated, self._inline), {"_place": self._place}

    def __repr__(self) -> str:
        return f"<PjitFunction of {self._fun!r}>"

    def _stage(self, signature: Signature) -> Staged:
        staged = self._traces.get(signature)
        if staged is None:
            if no_tracing.value:
                raise RuntimeError(with_user_line(f"{self._name} has to be traced, but no_tracing is set."))
            explain_miss(self._fun, signature, self._traces)
            closed, out_tree = _trace(self._fun, signature, "jit")
            staged = Staged(*hoist_tracers(closed.jaxpr, closed.consts), out_tree)
            if not any(isinstance(x, Tracer) for x in staged.captured):
                remember(self._traces, signature, staged, MAX_TRACES)
                warn_if_many(self._fun, signature, self._traces)
        return staged

    def _bind(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
        return jaxpr(*args) if self._inline and state.trace.staging else jit_p.bind(*args, jaxpr=jaxpr, name=self._name)

    def _other_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that is unlike the last. If only the sizes vary, an earlier shortcut fits it."""
        if self._earlier and state.trace is eval_trace:
            shortcut = self._earlier.get(plain_shapes(args, kwargs), never)
            if shortcut is not self._shortcut and (result := shortcut(args, kwargs)) is not MISS:
                self._shortcut = shortcut
                return result
        return self._general_call(args, kwargs)

    def _general_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if settings.jax_disable_jit:
            return self._fun(*args, **kwargs)
        leaves, signature = _signature(self._fun, self._static, args, kwargs)
        jaxpr, captured, out_tree = self._stage(signature)
        leaves = [*captured, *leaves]
        if state.trace is not eval_trace or takes_refs(jaxpr) or any(type(x) is not DeviceArray for x in captured):
            return out_tree.unflatten(self._bind(jaxpr, leaves))
        donated = tuple(len(captured) + position for position in self._donated_leaves(signature, jaxpr))
        if hooks.meshes_exist and (outputs := hooks.execute_on_mesh(jaxpr, leaves, donated)) is not None:
            return out_tree.unflatten(outputs)
        if self._place is not None and accelerators_in_use():
            from cotan._backends import routing

            return out_tree.unflatten(routing.execute(jaxpr, leaves, donated, self._name, self._place))
        outputs = dispatch.execute(jaxpr, leaves, donated, self._name)
        # Making a shortcut takes as long as many calls, so a signature gets one only when it comes again.
        key = (make_shortcut, donated, id(settings.key))
        if key not in jaxpr.memo or captured or events.recorder or settings.cotan_interpret:
            jaxpr.memo[key] = None
        else:
            shortcut = jaxpr.memo[key] or make_shortcut(jaxpr, signature.tree, signature.statics, out_tree, donated)
            self._shortcut = jaxpr.memo[key] = remember(self._earlier, plain_shapes(args, kwargs), shortcut, MAX_TRACES)
        return out_tree.unflatten(outputs)

    def _donated_leaves(self, signature: Signature, jaxpr: ClosedJaxpr) -> tuple[int, ...]:
        """Those that are as large as some result. The others could not be reused, and stay alive."""
        if not self._donated:
            return ()
        wanted, usable = collections.Counter((aval.size, aval.dtype) for aval in jaxpr.out_avals), []
        for position in arguments.selected_leaves(self._donated, signature.tree):
            kind = signature.avals[position].size, signature.avals[position].dtype
            wanted[kind] -= 1
            if wanted[kind] >= 0:
                usable.append(position)
        return tuple(usable)

    @api_boundary
    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function traced for the types of these arguments, which may be `ShapeDtypeStruct`s."""
        from cotan._transforms.ahead_of_time import Traced, placement_of

        signature = _abstract_signature(self._fun, self._static, args, kwargs)
        staged = self._stage(signature)
        parts = self._fun, signature, staged, self._donated_leaves(signature, staged.jaxpr)
        leaves = tree_flatten(arguments.split_static(self._static, args, kwargs)[0])[0]
        if hooks.meshes_exist:
            from cotan._transforms.mesh_stages import traced_on_mesh

            if (on_mesh := traced_on_mesh(parts, leaves)) is not None:
                return on_mesh
        return Traced(parts, placement_of(leaves))

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """`trace(...).lower()`."""
        return self.trace(*args, **kwargs).lower()

    @api_boundary
    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the results, without computing them."""
        jaxpr, _, out_tree = self._stage(_abstract_signature(self._fun, self._static, args, kwargs))
        return _shapes(jaxpr, out_tree)

    def clear_cache(self) -> None:
        """Forget this function's traces and compiled code."""
        self._traces.clear()
        self._forget_shortcuts()

    def _forget_shortcuts(self) -> None:
        self._shortcut, self._earlier = never, {}

    def _cache_size(self) -> int:
        return len(self._traces)


def _shapes(jaxpr: ClosedJaxpr, tree: PyTreeDef) -> Any:
    if hooks.meshes_exist:
        from cotan._transforms.resharding import described_results

        return tree.unflatten(described_results(jaxpr))
    return tree.unflatten(ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.out_avals)


def jit(
    fun: Any = ...,
    /,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: Any = None,
    backend: str | None = None,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Any:
    """Compile `fun` to native code, once for each combination of argument types and static arguments.

    Static arguments are hashable Python values that the function may branch on. A donated array is deleted by the call,
    which may then write results into its memory. `in_shardings` and `out_shardings` say how the positional arguments
    and the results lie on a mesh. Without `fun`, this gives a decorator.

    With `compiler_options={"symbolic_shapes": (None, "b, _")}`, one compilation serves every size of the named axes.
    That and the option "symbolic_constraints" are as for `export.symbolic_args_specs`. XLA's options are ignored.
    """
    if backend is not None:
        if device is not None:
            raise ValueError(f"jit takes a device or a backend, not both; got {device} and {backend!r}.")
        device = local_devices(backend=backend)[0]

    def decorate(function: Callable[..., Any]) -> PjitFunction:
        check_callable(function)
        static = arguments.Selection(function, "static", static_argnums, static_argnames)
        donated = arguments.Selection(function, "donate", donate_argnums, donate_argnames)
        if both := {*static.numbers, *static.names} & {*donated.numbers, *donated.names}:
            raise ValueError(f"An argument cannot be both static and donated, but these are: {sorted(both, key=str)}.")
        if in_shardings is not None or out_shardings is not None:
            from cotan._transforms.resharding import constrained

            function = constrained(function, static, in_shardings, out_shardings)
        if all(str(name).startswith("xla_") for name in compiler_options or ()):
            jitted = PjitFunction(function, static, donated, inline)
        else:
            from cotan._transforms.symbolic_jit import with_options

            jitted = with_options(compiler_options or {}, function, static, donated, inline)
        places = {x._device for x in tree_flatten((in_shardings, out_shardings))[0] if type(x) is SingleDeviceSharding}
        if device is not None or len(places) == 1:
            jitted._place = SingleDeviceSharding(device or places.pop())
        return jitted

    return decorate if fun is ... else decorate(fun)


def make_jaxpr(
    fun: Callable[..., Any],
    static_argnums: int | Iterable[int] = (),
    axis_env: Sequence[tuple[Hashable, int]] | None = None,
    return_shape: bool = False,
) -> Callable[..., Any]:
    """A function that gives the program `fun` traces to, and with `return_shape` the types of its results too."""
    check_callable(fun)
    static = arguments.Selection(fun, "static", static_argnums, None)

    @functools.wraps(fun, updated=())
    @api_boundary
    def make(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as axes:
            for name, size in axis_env or ():
                axes.enter_context(named_axis(name, size))
            jaxpr, out_tree = _trace(fun, _abstract_signature(fun, static, args, kwargs), "make_jaxpr")
        return (jaxpr, _shapes(jaxpr, out_tree)) if return_shape else jaxpr

    make.__name__ = f"make_jaxpr({function_name(fun)})"
    return make


def eval_shape(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The shapes and dtypes of `fun`'s results, without computing them. Arguments may be `ShapeDtypeStruct`s."""
    return (fun if isinstance(fun, PjitFunction) else jit(fun)).eval_shape(*args, **kwargs)


def _live_keys(table: "weakref.WeakKeyDictionary[Any, Any]") -> list[Any]:
    """Unlike iteration, this does not fail when another thread adds a key."""
    return [key for reference in table.keyrefs() if (key := reference()) is not None]


def forget_shortcuts() -> None:
    """Send the next call of every jitted function the general way."""
    for function in _live_keys(_jitted):
        function._forget_shortcuts()


def clear_caches() -> None:
    """Forget every jitted function's traces and compiled code. The cache on disk stays."""
    for function in _live_keys(_jitted):
        function.clear_cache()
    for traced in _live_keys(_traces):
        _traces[traced].clear()
    clear_traces()
    remat.traces.clear()
    eager.forget()
    forget_programs()
