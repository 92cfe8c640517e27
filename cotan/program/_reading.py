"""The program in whatever the user gives to `build` or `show`."""

import os
from pathlib import Path
from typing import Any

from cotan._core.source import with_user_line
from cotan.program._program import Program
from cotan.program._wire import loads


def as_program(x: Any) -> Program:
    if hasattr(x, "serialize"):  # `cotan.export` is a higher layer
        x = x.serialize()
    if isinstance(x, (str, os.PathLike)):
        x = Path(x).read_bytes()
    if isinstance(x, (bytes, bytearray, memoryview)):
        x = loads(x)
    if not isinstance(x, Program):
        raise TypeError(
            with_user_line(f"Expected a Program, an Exported, or the bytes or path of one, not {x!r:.100}.")
        )
    return x
