"""The memories that `device_put` can name."""

from cotan._core.placement import Space

__all__ = ["Space"]
