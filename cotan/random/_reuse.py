"""The check behind `debug_key_reuse`: one key object is drawn from, or split, at most once in each trace."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from cotan._core.config import settings
from cotan._core.contexts import debug_key_reuse
from cotan._core.errors import KeyReuseError
from cotan._core.source import user_source, with_user_line
from cotan._core.trace import state

F = TypeVar("F", bound=Callable[..., Any])

# Arrays cannot be hashed, so each used key has its id here for as long as it lives.
_uses: dict[int, "weakref.WeakKeyDictionary[Any, Any]"] = {}


def _record_use(key: Any) -> None:
    if id(key) not in _uses:
        _uses[id(key)] = weakref.WeakKeyDictionary()
        weakref.finalize(key, _uses.pop, id(key))
    # The branches of a `cond` have traces of their own, and each may use the key.
    places = _uses[id(key)]
    if state.trace in places:
        raise KeyReuseError(
            with_user_line(
                f"This key was already used at {places[state.trace]}, so the two results would be correlated. "
                "Make new keys with random.split, or use random.clone if that is what you want."
            )
        )
    places[state.trace] = user_source()


def consuming(function: F) -> F:
    """Mark a function as using up the key that is its first argument."""

    @functools.wraps(function)
    def checked(key: Any, *args: Any, **kwargs: Any) -> Any:
        if not settings.jax_debug_key_reuse:
            return function(key, *args, **kwargs)
        _record_use(key)
        with debug_key_reuse(False):
            return function(key, *args, **kwargs)

    return checked  # type: ignore[return-value]
