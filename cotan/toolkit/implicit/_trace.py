"""The trace in which an implicit array stands where a function expects a plain one.

Handlers and `materialize` run under the trace too. The implicit arrays among an implicit array's fields are tracers
there, so that one kind can be built on another.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import cotan
from cotan._core import errors
from cotan._core.array import to_array
from cotan._core.source import with_user_line
from cotan.core import Trace, Tracer
from cotan.extend.core import Primitive, find_top_trace, set_current_trace
from cotan.toolkit.implicit._array import ImplicitArray, checked_materialize, is_implicit, map_arrays
from cotan.toolkit.implicit._handlers import candidates

# By the name of a primitive: `rule(primitive, *operands, **params)`, which runs outside the trace on any kind of array.
RULES: dict[str, Callable[..., Any]] = {}


class ImplicitTracer(Tracer):
    __slots__ = ("value",)

    def __init__(self, trace: "ImplicitTrace", value: ImplicitArray) -> None:
        self._trace, self.aval, self.value = trace, value._type(), value._map_fields(trace.wrap)


class ImplicitTrace(Trace):
    def __init__(self, parent: Trace) -> None:
        self.parent_trace, self.staging = parent, parent.staging

    def owns(self, x: Any) -> bool:
        return type(x) is ImplicitTracer and x._trace is self

    def wrap(self, x: Any) -> Any:
        return ImplicitTracer(self, x) if is_implicit(x) else x

    def unwrap(self, x: Any) -> Any:
        if type(x) is ImplicitTracer and x._trace.ended:
            raise errors.leaked_tracer(x)
        x = x.value if self.owns(x) else x
        return x._map_fields(self.unwrap) if is_implicit(x) else x

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        args = list(map(self.wrap, args))
        if not any(map(self.owns, args)):
            return primitive.bind_with_trace(self.parent_trace, args, params)
        expected = primitive.infer(list(map(cotan.typeof, args)), params)[0]
        with set_current_trace(self):
            result = self._handled(primitive, args, params, expected)
            if result is NotImplemented and primitive.name in RULES:
                with set_current_trace(self.parent_trace):
                    result = RULES[primitive.name](primitive, *map(self.unwrap, args), **params)
            if result is NotImplemented:
                return primitive.bind(*self._one_fewer(primitive, args), **params)
        return list(map(self.wrap, result)) if primitive.multiple_results else self.wrap(result)

    def _handled(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any], expected: Any) -> Any:
        operands = [x.value if self.owns(x) else to_array(x) for x in args]
        for handler, ordered in candidates(primitive.name, operands):
            if (result := handler(primitive, *ordered, **params)) is not NotImplemented:
                pairs = zip(result, expected, strict=True) if primitive.multiple_results else [(result, expected)]
                for x, aval in pairs:
                    if (found := cotan.typeof(self.wrap(x))).shape != aval.shape:
                        raise TypeError(
                            with_user_line(
                                f"The handler {handler.__name__} gave {found.str_short()} where {primitive.name} "
                                f"gives {aval.str_short()}. It must give that shape, or return NotImplemented."
                            )
                        )
                return result
        return NotImplemented

    def _one_fewer(self, primitive: Primitive, args: list[Any]) -> list[Any]:
        """The operands with one materialised, after which a handler may fit the others."""
        chosen = min(filter(self.owns, args), key=lambda x: x.value.warn_on_materialize)
        warn_materialized(chosen.value, f"No handler applies {primitive.name} to")
        dense = checked_materialize(chosen.value)
        return [dense if x is chosen else x for x in args]


def warn_materialized(array: ImplicitArray, reason: str) -> None:
    if array.warn_on_materialize:
        what = f"a {type(array).__name__} of type {array._type().str_short()}"
        warnings.warn(with_user_line(f"{reason} {what}, so it is materialized."), stacklevel=2)


def as_array(x: Any) -> Any:
    """Inside a handler: an operand in the form that `cotan.numpy` takes."""
    trace: Any = find_top_trace()
    return trace.wrap(x)


def use_implicit_args(f: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of plain arrays take implicit ones, anywhere in its arguments. It may return them too.

    An operation that has no handler for its operands warns, and materialises them.
    """

    @functools.wraps(f, updated=())
    def with_implicit_args(*args: Any, **kwargs: Any) -> Any:
        trace = ImplicitTrace(find_top_trace())

        def wrapped(argument: Any) -> Any:
            # Other arguments stay the very objects that they were, since the function may change them.
            holds_one = any(map(is_implicit, cotan.tree.leaves(argument, is_leaf=is_implicit)))
            return map_arrays(trace.wrap, argument) if holds_one else argument

        args, kwargs = tuple(map(wrapped, args)), {name: wrapped(x) for name, x in kwargs.items()}
        try:
            with set_current_trace(trace):
                return map_arrays(trace.unwrap, f(*args, **kwargs))
        finally:
            trace.ended = True

    return with_implicit_args
