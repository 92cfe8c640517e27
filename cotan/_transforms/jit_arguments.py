"""How a jitted function's arguments divide into static ones and flat arrays."""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cotan._core.array import typeof
from cotan._core.avals import ShapeDtypeStruct
from cotan._core.source import with_user_line
from cotan._core.staging import function_name
from cotan._core.tree import PyTreeDef, keystr, tree_flatten, tree_flatten_with_path

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# (position or name, class, value) for each static argument. The class tells 1 from 1.0 and True.
Statics = tuple[tuple[Any, Any, Any], ...]


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


class Selection:
    """Some of a function's arguments, chosen by position, by name or both."""

    def __init__(self, function: Callable[..., Any], kind: str, numbers: Any, names: Any) -> None:
        self.kind = kind
        self.numbers = tuple(map(operator.index, numbers if isinstance(numbers, Iterable) else _some(numbers)))
        self.names = (names,) if isinstance(names, str) else tuple(names or ())
        if not all(isinstance(name, str) for name in self.names):
            raise TypeError(f"{kind}_argnames must be strings, got {names!r}.")
        if self and (signature := _signature(function)) is not None:
            self._complete(signature, numbers is None, names is None)

    def _complete(self, signature: inspect.Signature, find_numbers: bool, find_names: bool) -> None:
        parameters = signature.parameters.values()
        kinds = {p.kind for p in parameters}
        positional = [p for p in parameters if p.kind in _POSITIONAL]
        count = len(positional)
        if inspect.Parameter.VAR_POSITIONAL not in kinds and any(not -count <= n < count for n in self.numbers):
            raise ValueError(
                f"Jitted function has {self.kind}_argnums={self.numbers}, "
                f"but only accepts {count} positional arguments."
            )
        named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := set(self.names) - named):
            raise ValueError(
                f"Jitted function has invalid argnames {unknown} in {self.kind}_argnames. "
                "Function does not take these args by name."
            )
        either = [(n, p.name) for n, p in enumerate(positional) if p.name in named]
        if find_numbers:
            self.numbers = tuple(n for n, name in either if name in self.names)
        if find_names:
            self.names = tuple(name for n, name in either if n in self.numbers)

    def __bool__(self) -> bool:
        return bool(self.numbers or self.names)

    def places(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The positions and names, among those of one call, that are selected."""
        positions = {n % len(args) for n in self.numbers if -len(args) <= n < len(args)}
        return [*sorted(positions), *sorted(name for name in self.names if name in kwargs)]


def _some(value: Any) -> tuple[Any, ...]:
    return () if value is None else (value,)


def classes_of(value: Any) -> Any:
    """What tells apart static values that are equal, such as 1, 1.0 and True, or 0.0 and -0.0."""
    if type(value) is tuple:
        return tuple(map(classes_of, value))
    return (type(value), repr(value)) if isinstance(value, (float, complex, np.inexact)) else type(value)


def split_static(static: Selection, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Statics]:
    """`(args, kwargs)` with None in place of each static argument, and the static arguments."""
    if not static:
        return (args, kwargs), ()
    dynamic_args, dynamic_kwargs, statics = list(args), dict(kwargs), []
    for place in static.places(args, kwargs):
        holder: Any = dynamic_args if type(place) is int else dynamic_kwargs
        value, holder[place] = holder[place], None
        try:
            hash(value)
        except TypeError as error:
            raise ValueError(
                with_user_line(
                    f"Non-hashable static arguments are not supported. The static argument {place!r} has type "
                    f"{type(value)}: {error}. Pass a tuple or another hashable value, or do not make it static."
                )
            ) from None
        statics.append((place, classes_of(value), value))
    return (tuple(dynamic_args), dynamic_kwargs), tuple(statics)


def rebuild(tree: PyTreeDef, leaves: Sequence[Any], statics: Statics) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of a call, from its flat and its static ones."""
    args, kwargs = tree.unflatten(leaves)
    args = list(args)
    for place, _, value in statics:
        (args if type(place) is int else kwargs)[place] = value
    return args, kwargs


def selected_leaves(selection: Selection, tree: PyTreeDef) -> tuple[int, ...]:
    """The positions of the leaves that belong to the selected arguments."""
    if not selection:
        return ()
    positional, named = tree.children()
    names = named.nodes[0][1]  # type: ignore[index]
    parts = [*enumerate(positional.children()), *zip(names, named.children())]
    places = selection.places(positional.children(), dict.fromkeys(names))
    flags = [place in places for place, part in parts for _ in range(part.num_leaves)]
    return tuple(position for position, flag in enumerate(flags) if flag)


def argument_name(function: Callable[..., Any], place: int | str) -> str:
    """What the function calls the argument at a position."""
    if isinstance(place, str):
        return place
    signature = _signature(function)
    names = [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL] if signature else []
    return names[place] if place < len(names) else f"args[{place - len(names)}]"


def leaf_names(function: Callable[..., Any], tree: PyTreeDef) -> list[str]:
    """A name such as `params['w']` for each flat argument."""
    paths = [path for path, _ in tree_flatten_with_path(tree.unflatten(range(tree.num_leaves)))[0]]
    return [argument_name(function, path[1].key if path[0].idx else path[1].idx) + keystr(path[2:]) for path in paths]


def described_type(x: Any) -> Any:
    """The type of an array, or of any object that describes one with `shape` and `dtype`."""
    try:
        return typeof(x)
    except TypeError:
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise
        return typeof(ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False)))


def flatten_arguments(
    function: Callable[..., Any], dynamic: Any, type_of: Callable[[Any], Any] = typeof
) -> tuple[list[Any], PyTreeDef, tuple[Any, ...]]:
    """The leaves of `(args, kwargs)`, their structure and their types."""
    leaves, tree = tree_flatten(dynamic)
    avals = []
    for leaf in leaves:
        try:
            avals.append(type_of(leaf))
        except TypeError:
            raise TypeError(
                with_user_line(
                    f"Error interpreting argument to {function_name(function)} as an abstract array. The problematic "
                    f"value is of type {type(leaf)} and was passed to the function at path "
                    f"{leaf_names(function, tree)[len(avals)]}; it is not a valid JAX type.\n"
                    "Pass an array or a number, mark the argument with static_argnums or static_argnames, "
                    "or register its class as a pytree (tree_util.register_dataclass)."
                )
            ) from None
    return leaves, tree, tuple(avals)
