"""Wrapped functions: a function under a stack of transformations, each of which may report a value on the side."""

import functools
import weakref
from collections.abc import Callable, Generator
from typing import Any

from cotan._core.config import settings

_EMPTY: Any = object()


class StoreException(Exception):
    """A side value was read before the function had run, or was given twice."""


class Store:
    """A place for one side value. With `repeatable`, an equal value may be stored again."""

    def __init__(self, repeatable: bool = False) -> None:
        self._value, self._repeatable = _EMPTY, repeatable

    def store(self, val: Any) -> None:
        if self and not (self._repeatable and self._value == val):
            raise StoreException("Store occupied: a wrapped function with a side value can be called only once.")
        self._value = val

    def reset(self) -> None:
        self._value = _EMPTY

    @property
    def val(self) -> Any:
        if not self:
            raise StoreException("Store empty: the wrapped function has not been called yet.")
        return self._value

    def __bool__(self) -> bool:
        return self._value is not _EMPTY


class WrappedFun:
    """The function `f` under `transforms`, outermost first. Make one with `wrap_init`."""

    def __init__(
        self,
        f: Callable[..., Any],
        f_transformed: Callable[..., Any],
        transforms: tuple[Any, ...],
        stores: tuple[Store | None, ...],
        params: tuple[Any, ...],
        in_type: Any = None,
        debug_info: Any = None,
    ) -> None:
        self.f, self.f_transformed, self.transforms, self.stores = f, f_transformed, transforms, stores
        self.params, self.in_type, self.debug_info = params, in_type, debug_info

    @property
    def __name__(self) -> str:
        return getattr(self.f, "__name__", "<unnamed wrapped function>")

    def wrap(self, gen: Callable[..., Any], static: tuple[Any, ...], store: Store | None) -> "WrappedFun":
        """This function under one more transformation."""
        outer = functools.partial(gen, self.f_transformed, *(() if store is None else (store,)), *static)
        transforms, stores = ((gen, static), *self.transforms), (store, *self.stores)
        return WrappedFun(self.f, outer, transforms, stores, self.params, None, self.debug_info)

    def populate_stores(self, stores: tuple[Store | None, ...]) -> None:
        """Take over the side values of an equal function that has run."""
        for own, other in zip(self.stores, stores):
            if own is not None and other:
                own.store(other.val)

    def call_wrapped(self, *args: Any, **kwargs: Any) -> Any:
        """Call the transformed function."""
        return self.f_transformed(*args, **kwargs)

    __call__ = call_wrapped

    def __eq__(self, other: object) -> bool:
        same = type(other) is WrappedFun and self.f == other.f
        return same and (self.transforms, self.params) == (other.transforms, other.params)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.f, self.transforms, self.params))


def wrap_init(f: Callable[..., Any], params: dict[str, Any] | None = None, *, debug_info: Any = None) -> WrappedFun:
    """Wrap a function, which will get `params` as keyword arguments."""
    fixed = tuple(sorted((params or {}).items()))
    return WrappedFun(f, functools.partial(f, **dict(fixed)), (), (), fixed, None, debug_info)


def _wrapped(fun: Any) -> WrappedFun:
    return fun if isinstance(fun, WrappedFun) else wrap_init(getattr(fun, "call_wrapped", fun))


def transformation2(gen: Callable[..., Any], fun: Any = None, *static: Any) -> Any:
    """Decorate `gen(function, *static, *args)`, so that `gen(wrapped, *static)` gives a wrapped function of `args`."""
    if fun is None:
        return functools.wraps(gen)(functools.partial(transformation2, gen))
    return _wrapped(fun).wrap(gen, static, None)


def transformation_with_aux2(
    gen: Callable[..., Any], fun: Any = None, *static: Any, use_eq_store: bool = False, unk_names: bool = False
) -> Any:
    """`transformation2` for `gen(function, store, *static, *args)`. It also gives a function that reads the store."""
    if fun is None:
        return functools.wraps(gen)(functools.partial(transformation_with_aux2, gen, use_eq_store=use_eq_store))
    store = Store(use_eq_store)
    return _wrapped(fun).wrap(gen, static, store), lambda: store.val


def _drive(function: Callable[..., Any], gen: Callable[..., Generator], *args: Any, **kwargs: Any) -> Any:
    steps = gen(*args, **kwargs)
    try:
        args, kwargs = next(steps)
        return steps.send(function(*args, **kwargs))
    finally:
        steps.close()


def _drive_with_aux(function: Callable[..., Any], store: Store, *args: Any, **kwargs: Any) -> Any:
    result, aux = _drive(function, *args, **kwargs)
    store.store(aux)
    return result


def transformation(gen: Callable[..., Generator], fun: Any = None, *static: Any) -> Any:
    """`transformation2` for a generator that yields `(args, kwargs)`, is sent the result, and yields its own."""
    if fun is None:
        return functools.wraps(gen)(functools.partial(transformation, gen))
    return transformation2(_drive, fun, gen, *static)


def transformation_with_aux(gen: Callable[..., Generator], fun: Any = None, *static: Any) -> Any:
    """`transformation` for a generator whose second yield is `(result, side value)`."""
    if fun is None:
        return functools.wraps(gen)(functools.partial(transformation_with_aux, gen))
    return transformation_with_aux2(_drive_with_aux, fun, gen, *static)


def merge_linear_aux(aux1: Callable[[], Any], aux2: Callable[[], Any]) -> tuple[bool, Any]:
    """Of two side values, exactly one of which has been stored: whether it is the first, and that value."""
    found = []
    for is_first, aux in ((True, aux1), (False, aux2)):
        try:
            found.append((is_first, aux()))
        except StoreException:
            continue
    if len(found) != 1:
        raise StoreException("both stores occupied" if found else "neither store occupied")
    return found[0]


def cache(call: Callable[..., Any], *, explain: Callable[..., None] | None = None) -> Callable[..., Any]:
    """Remember `call(wrapped_function, *hashable_args)`, and the side values, for as long as the function lives."""
    tables: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(call)
    def remembering(fun: WrappedFun, *args: Any) -> Any:
        table, key = tables.setdefault(fun.f, {}), (fun.transforms, fun.params, args, settings.key)
        if key in table:
            fun.populate_stores(table[key][1])
        else:
            table[key] = call(fun, *args), fun.stores
        return table[key][0]

    remembering.cache_clear = tables.clear  # type: ignore[attr-defined]
    return remembering
