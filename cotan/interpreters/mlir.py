"""Lowering rules. Cotan has no MLIR: a rule is a function to trace in place of the primitive when compiling."""

from collections.abc import Callable
from typing import Any

from cotan._core.primitive import Primitive

__all__ = ["lower_fun", "register_lowering"]

# (*args, **params) -> outputs, shaped as `bind` would give them.
lowerings: dict[Primitive, Callable[..., Any]] = {}


def lower_fun(fun: Callable[..., Any], multiple_results: bool = True) -> Callable[..., Any]:
    """A lowering rule that compiles `fun(*args, **params)` in place of a primitive."""
    return fun


def register_lowering(prim: Primitive, rule: Callable[..., Any], platform: str | None = None, **options: Any) -> None:
    """Say how to compile a primitive. A rule for a platform other than the CPU is not used."""
    if platform in (None, "cpu"):
        lowerings[prim] = rule
