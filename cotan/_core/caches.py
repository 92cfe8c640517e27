"""Dictionaries of a bounded size, which threads can share without a lock."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> V:
    """Store a value and give it back. Past `limit` entries, the oldest are forgotten."""
    cache[key] = value
    if len(cache) > limit:
        # `list` copies the keys in one step; an iterator would fail if another thread stored something.
        for oldest in list(cache)[:-limit]:
            cache.pop(oldest, None)
    return value
