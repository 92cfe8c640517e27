"""How libraries ask for their own frames to be left out of tracebacks."""

from collections.abc import Iterator
from types import FrameType

from cotan._core import source
from cotan._transforms.boundary import UnfilteredStackTrace, api_boundary

__all__ = ["UnfilteredStackTrace", "api_boundary", "include_frame", "register_exclusion"]

register_exclusion = source.exclude


def include_frame(frame: FrameType) -> bool:
    """Whether a frame runs the user's code."""
    return source.is_user_file(frame.f_code.co_filename)


class _ExcludedPaths:
    """A list to those who edit it in place. The answers that depend on it are forgotten at each change."""

    append = staticmethod(source.exclude)
    remove = staticmethod(source.include)

    def __iter__(self) -> Iterator[str]:
        return iter(source.excluded_paths)

    def __len__(self) -> int:
        return len(source.excluded_paths)


_exclude_paths = _ExcludedPaths()
