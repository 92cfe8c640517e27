"""Context managers that change how a block of user code is traced or run."""

from contextlib import AbstractContextManager

from cotan._core import config


def disable_jit(disable: bool = True) -> AbstractContextManager[None]:
    """A context in which jitted functions and loops run as plain Python, so that values can be printed."""
    return config.disable_jit(disable)


def checking_leaks() -> AbstractContextManager[None]:
    """A context in which a tracer that outlives its transformation is an error."""
    return config.check_tracer_leaks(True)
