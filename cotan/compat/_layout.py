"""Descriptions of the order of an array's axes in memory. Cotan's arrays are always row-major."""

from typing import Any, NamedTuple

__all__ = ["Format", "Layout"]


class Layout(NamedTuple):
    """The axes from the slowest-changing to the fastest."""

    major_to_minor: tuple[int, ...]
    tiling: tuple[tuple[int, ...], ...] | None = None
    sub_byte_element_size_in_bits: int = 0


class Format:
    """A layout with a sharding. It is a leaf in a pytree."""

    def __init__(self, layout: Layout | None = None, sharding: Any = None) -> None:
        self.layout, self.sharding = layout, sharding

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and (self.layout, self.sharding) == (other.layout, other.sharding)

    def __hash__(self) -> int:
        return hash((self.layout, self.sharding))

    def __repr__(self) -> str:
        return f"Format(layout={self.layout}, sharding={self.sharding})"
