"""`Primitive`: an operation that transformations know by its rules."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cotan._core import errors, hooks
from cotan._core.array import ArrayImpl, to_array
from cotan._core.config import settings
from cotan._core.devices import accelerators_in_use
from cotan._core.source import add_user_line
from cotan._core.trace import Trace, Tracer, eval_trace, state
from cotan._core.typing import Params

no_effects: frozenset[Any] = frozenset()
LARGE = 1 << 12  # elements from which an eager operation is offered to the compiler
_CACHED_TYPES = 1024

# NumPy keeps its warning settings in a context variable. Entering a copy of this context is far cheaper than errstate.
with np.errstate(all="ignore"):
    _quiet = contextvars.copy_context()


def quietly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy function with floating-point warnings off."""
    return _quiet.copy().run(function, *args, **kwargs)


class Effect:
    """Something that an equation does besides computing its outputs. Such equations are kept, and kept in order."""


class Primitive:
    """A named operation. Give it rules with the `def_` methods and the tables in `cotan.interpreters`."""

    multiple_results = False
    call_primitive = False
    # Cotan's own primitives set these; see `lax/_builtin.py`.
    reference: Any = None  # (*numpy_arrays, **params) -> numpy arrays
    cache_types = False  # whether the shape rule depends on nothing but its arguments
    compiles_eagerly = False  # whether an accelerator compiles it although it has no reference rule

    def __init__(self, name: str) -> None:
        self.name = name
        self._types: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return self.name

    def bind(self, *args: Any, **params: Any) -> Any:
        """Apply the primitive under the current transformations."""
        trace = state.trace
        if trace is eval_trace:
            return self.run(args, params)
        return trace.process_primitive(self, args, params)

    def bind_with_trace(self, trace: Trace, args: Sequence[Any], params: Params) -> Any:
        """Apply the primitive under `trace`."""
        previous = state.trace
        state.trace = trace
        try:
            return self.bind(*args, **params)
        finally:
            state.trace = previous

    def get_bind_params(self, params: Params) -> Params:
        """What to pass to `bind` to repeat an equation that has these parameters."""
        return params

    def def_impl(self, impl: Callable[..., Any]) -> Callable[..., Any]:
        """Say how to compute the primitive on concrete arrays."""
        self.impl = impl  # type: ignore[method-assign]
        self.reference = None
        return impl

    def def_abstract_eval(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Say what types come out, given the types that go in."""
        self.def_effectful_abstract_eval(lambda *avals, **params: (rule(*avals, **params), no_effects))
        return rule

    def def_effectful_abstract_eval(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Like `def_abstract_eval`, for a rule that returns the types and a set of effects."""
        self.abstract_eval = rule  # type: ignore[method-assign]
        self._types.clear()
        return rule

    def impl(self, *args: Any, **params: Any) -> Any:
        if self.reference is None:
            raise NotImplementedError(f"Evaluation rule for '{self.name}' not implemented. Add one with def_impl.")
        return self.run(args, params)

    def abstract_eval(self, *avals: Any, **params: Any) -> tuple[Any, frozenset[Any]]:
        raise NotImplementedError(
            f"Abstract evaluation for '{self.name}' not implemented. Add a rule with def_abstract_eval."
        )

    def infer(self, avals: Sequence[Any], params: Params) -> tuple[Any, frozenset[Any]]:
        """`abstract_eval`, remembered where that is safe, with the user's line added to its errors."""
        key: Any = None
        if self.cache_types:
            key = (*avals, *params.items()) if params else tuple(avals)
            try:
                return self._types[key]
            except KeyError:
                pass
            except TypeError:
                key = None
        try:
            result = self.abstract_eval(*avals, **params)
        except (TypeError, ValueError, IndexError) as error:
            add_user_line(error)
            raise
        if hooks.meshes_exist and (placed := hooks.place_types(self, avals, params, result)) is not None:
            return placed
        if key is not None:
            if len(self._types) >= _CACHED_TYPES:
                self._types.clear()
            self._types[key] = result
        return result

    def run(self, args: Sequence[Any], params: Params) -> Any:
        """Compute the primitive now."""
        if hooks.accelerators and accelerators_in_use():
            if (result := hooks.run_on_device(self, args, params)) is not NotImplemented:
                return result
        reference = self.reference
        if reference is None:
            return self.impl(*map(concrete, args), **params)
        values, avals = [], []
        for x in args:
            if type(x) is not ArrayImpl:
                x = concrete(x)
                if type(x) is not ArrayImpl and isinstance(x, ArrayImpl):
                    return hooks.run_on_mesh(self, args, params)
            value = x._value
            values.append(x._numpy() if value is None else value)
            avals.append(x.aval)
        out = self.infer(avals, params)[0]
        first = (out[0] if out else None) if self.multiple_results else out
        result = None
        if first is not None and (first.size >= LARGE or (avals and avals[0].size >= LARGE)):
            result = hooks.accelerate(self, values, avals, params, out)
        if result is None:
            result = _quiet.copy().run(reference, *values, **params)
        if self.multiple_results:
            result = [_wrap(self, value, aval) for value, aval in zip(result, out, strict=True)]
        else:
            result = _wrap(self, result, out)
        if settings.jax_debug_nans or settings.jax_debug_infs:
            hooks.check_values(self, values, result)
        return result


def _wrap(primitive: Primitive, value: Any, aval: Any) -> ArrayImpl:
    value = np.asarray(value, None, "C")
    if value.dtype is not aval.storage and value.dtype != aval.storage:
        value = quietly(value.astype, aval.storage)
    # Compiled code trusts an array's type, so a rule that breaks it must not get further.
    if value.shape != aval.shape:
        raise errors.JaxRuntimeError(f"{primitive.name} computed shape {value.shape} for a result of type {aval}.")
    return ArrayImpl(aval, value)


def concrete(x: Any) -> Any:
    if isinstance(x, Tracer):
        raise errors.leaked_tracer(x)
    return to_array(x)
