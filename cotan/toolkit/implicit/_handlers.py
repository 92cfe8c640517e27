"""The table of handlers, and the choice among them by the types of the operands."""

import inspect
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import cotan
from cotan.toolkit.implicit._array import ImplicitArray

F = TypeVar("F", bound=Callable[..., Any])
_COMMUTATIVE = frozenset({"add", "add_any", "and", "eq", "max", "min", "mul", "ne", "or", "xor"})

Classes = tuple[type, ...]


class _Handler(NamedTuple):
    function: Callable[..., Any]
    fixed: list[Classes]  # what each named operand may be
    rest: Classes | None  # and each of `*operands`
    precedence: int

    def rank(self, operands: Sequence[Any]) -> tuple[int, int] | None:
        """How well this fits, higher for classes further down a hierarchy; or None if it does not."""
        extra = len(operands) - len(self.fixed)
        if extra < 0 or (extra and self.rest is None):
            return None
        depth = 0
        for x, classes in zip(operands, self.fixed + [self.rest or ()] * extra):
            matches = [len(cls.__mro__) for cls in classes if isinstance(x, cls)]
            if not matches:
                return None
            depth += max(matches)
        return self.precedence, depth


_handlers: dict[str, list[_Handler]] = {}


def handler_count() -> int:
    """It changes when a handler is added, which makes earlier traces stale."""
    return sum(map(len, _handlers.values()))


def _classes(annotation: Any) -> Classes:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(cls for member in typing.get_args(annotation) for cls in _classes(member))
    if annotation in (Any, object, inspect.Parameter.empty):
        return (object,)
    return (annotation if isinstance(annotation, type) and issubclass(annotation, ImplicitArray) else cotan.Array,)


def primitive_handler(name: Any, precedence: int = 0) -> Callable[[F], F]:
    """Register `handler(primitive, *operands, **params)` for a primitive, its name, or a list of either.

    It is called when the operands fit their annotations, and may return `NotImplemented`. The highest `precedence`
    is tried first, then the most specific annotations, then the latest handler.
    """
    listed = name if isinstance(name, Iterable) and not isinstance(name, str) else [name]
    names = [x if isinstance(x, str) else x.name for x in listed]

    def register(function: F) -> F:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((_classes(p.annotation) for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        fixed = [_classes(p.annotation) for p in positional[1:] if p.default is p.empty]
        for key in names:
            _handlers.setdefault(key, []).insert(0, _Handler(function, fixed, rest, precedence))
        return function

    return register


def candidates(name: str, operands: Sequence[Any]) -> Iterator[tuple[Callable[..., Any], Sequence[Any]]]:
    """The handlers to try, best first, each with the operands in the order in which it takes them."""
    for ordered in [operands, operands[::-1]] if name in _COMMUTATIVE else [operands]:
        fitting = [(rank, h.function) for h in _handlers.get(name, ()) if (rank := h.rank(ordered)) is not None]
        for _, function in sorted(fitting, key=lambda pair: pair[0], reverse=True):
            yield function, ordered
