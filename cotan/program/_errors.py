"""The errors of building, transforming and reading programs. Each has a `kind`, which equals its name as a string."""

import enum
from typing import Any

from cotan._core.source import add_user_line


class ErrorKind(enum.StrEnum):
    """Why a program is ill-typed, or cannot be transformed."""

    AxisNotFound = "AxisNotFound"
    DuplicateAxis = "DuplicateAxis"
    AxisExtentMismatch = "AxisExtentMismatch"
    AxisNameEmpty = "AxisNameEmpty"
    AxisNameReserved = "AxisNameReserved"
    InvalidDimension = "InvalidDimension"
    ShapeMismatch = "ShapeMismatch"
    DTypeMismatch = "DTypeMismatch"
    RankMismatch = "RankMismatch"
    SizeOverflow = "SizeOverflow"
    InvalidOperation = "InvalidOperation"
    NonDifferentiableParameter = "NonDifferentiableParameter"
    MissingRule = "MissingRule"


class WireKind(enum.StrEnum):
    """Why bytes are not a program, or a program cannot become bytes."""

    BadMagic = "BadMagic"
    UnsupportedVersion = "UnsupportedVersion"
    UnknownTag = "UnknownTag"
    InvalidReference = "InvalidReference"
    TooManyOperands = "TooManyOperands"
    ScanTooDeep = "ScanTooDeep"
    InvalidArtifact = "InvalidArtifact"
    TooLarge = "TooLarge"
    NotStorable = "NotStorable"


class _KindedError(Exception):
    def __init__(self, kind: Any, message: str) -> None:
        super().__init__(message)
        add_user_line(self)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.args[0])


class ProgramError(_KindedError, TypeError):
    """A type error in a program. `kind` is an `ErrorKind`."""

    kind: ErrorKind


class WireError(_KindedError, ValueError):
    """An error in reading or writing the wire format. `kind` is a `WireKind`."""

    kind: WireKind
