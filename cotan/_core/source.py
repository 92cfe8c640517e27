"""The line of the user's code that is running, for equations and error messages."""

import os
import sys
import warnings
from types import CodeType, FrameType
from typing import NamedTuple

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Libraries add their own files. The demo is user code, although it ships in the package.
excluded_paths: list[str] = [PACKAGE_FOLDER, os.path.join(os.path.dirname(os.__file__), "contextlib.py")]
_USER_FILES_IN_PACKAGE = (PACKAGE_FOLDER + "demo",)


class _UserFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        self[filename] = found = filename.startswith(_USER_FILES_IN_PACKAGE) or not filename.startswith(
            tuple(excluded_paths)
        )
        return found


_is_user_file = _UserFiles()


class Source(NamedTuple):
    """A place in user code. The line is looked up only when someone asks for it."""

    code: CodeType
    instruction: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def function(self) -> str:
        return self.code.co_qualname

    @property
    def line(self) -> int:
        for start, end, line in self.code.co_lines():
            if start <= self.instruction < end and line is not None:
                return line
        return self.code.co_firstlineno

    # What interpreters written for JAX read from an equation's `source_info`.
    @property
    def traceback(self) -> "Source":
        return self

    @property
    def name_stack(self) -> tuple[()]:
        return ()

    def __str__(self) -> str:
        return f"{self.file}:{self.line} ({self.function})"


def exclude(path: str) -> None:
    """Treat the files under `path` as library code."""
    if path not in excluded_paths:
        excluded_paths.append(path)
    _is_user_file.clear()


def include(path: str) -> None:
    """Undo `exclude`."""
    excluded_paths.remove(path)
    _is_user_file.clear()


def is_user_file(filename: str) -> bool:
    return _is_user_file[filename]


def user_source() -> Source | None:
    """The innermost frame that is not Cotan's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_user_file[frame.f_code.co_filename]:
            return tuple.__new__(Source, (frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return None


def with_user_line(message: str) -> str:
    """`message`, followed by where in the user's code it arose."""
    # The `__init__` of a dataclass is generated, so it is in nobody's file. `user_source` is too hot to look for that.
    frame: FrameType | None = sys._getframe(1)
    while frame and (not _is_user_file[frame.f_code.co_filename] or frame.f_code.co_qualname.startswith("__create_fn")):
        frame = frame.f_back
    return message if frame is None else f"{message}\nAt {Source(frame.f_code, frame.f_lasti)}."


def without_user_line(error: Exception) -> str:
    """An error's message, less what `with_user_line` has added."""
    return str(error).partition("\nAt ")[0]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep inside Cotan the cause was found."""
    frame, level = sys._getframe(1), 2
    while frame.f_back is not None and not _is_user_file[frame.f_code.co_filename]:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def add_user_line(error: Exception) -> None:
    """Put the user's line into the message of an error that lacks it."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and "\nAt " not in error.args[0]:
        error.args = (with_user_line(error.args[0]),)
