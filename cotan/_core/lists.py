"""Splitting and merging flat argument lists, and the masks that say how."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def split_list(items: Sequence[T], *sizes: int) -> list[list[T]]:
    """Leading pieces of the given sizes, and then the rest."""
    pieces, start = [], 0
    for size in sizes:
        pieces.append(list(items[start : start + size]))
        start += size
    return [*pieces, list(items[start:])]


def select(mask: Iterable[bool], items: Iterable[T]) -> list[T]:
    """The items whose flag is set."""
    return [item for flag, item in zip(mask, items, strict=True) if flag]


def partition(mask: Iterable[bool], items: Iterable[T]) -> tuple[list[T], list[T]]:
    """The items whose flag is clear, and those whose flag is set."""
    parts: tuple[list[T], list[T]] = [], []
    for flag, item in zip(mask, items, strict=True):
        parts[bool(flag)].append(item)
    return parts


def merge(mask: Iterable[bool], clear: Iterable[T], flagged: Iterable[T]) -> list[T]:
    """The inverse of `partition`."""
    sources = iter(clear), iter(flagged)
    return [next(sources[bool(flag)]) for flag in mask]


def one_each(flags: bool | Sequence[bool], count: int) -> Sequence[bool]:
    """An argument that is one flag for all of `count` items, or a flag for each, in the second form."""
    return [flags] * count if isinstance(flags, bool) else flags


def either(*masks: Sequence[bool]) -> list[bool]:
    """The flags that are set in any of the masks."""
    return [any(flags) for flags in zip(*masks, strict=True)]


def negated(mask: Sequence[bool]) -> list[bool]:
    return [not flag for flag in mask]
