"""Tokens and other operations that steer compilation and compute nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from cotan._core import dtypes, hooks
from cotan._core.array import to_array
from cotan._core.avals import ShapedArray
from cotan._core.devices import current_device
from cotan._core.primitive import Effect
from cotan._core.source import with_user_line
from cotan._core.tree import tree_leaves
from cotan._core.typing import ArrayLike, PyTree
from cotan.lax._bodies import require_callable
from cotan.lax._builtin import Builtin

__all__ = [
    "after_all",
    "after_all_p",
    "create_token",
    "create_token_p",
    "dce_sink",
    "dce_sink_p",
    "platform_dependent",
    "stage",
    "stage_p",
]


class Token(Builtin):
    """An empty array. Effects keep the program's order by themselves, so a token has nothing to carry."""

    def expand(self, *tokens: Any) -> Any:
        return hooks.zeros(ShapedArray((0,), dtypes.bool_))


class Stage(Builtin):
    """The identity."""

    linear = True

    def expand(self, x: Any) -> Any:
        return x

    def transpose(self, cotangent: Any, x: Any) -> list[Any]:
        return [cotangent]


class KeepEffect(Effect):
    """The equation counts as used."""


class Sink(Builtin):
    """Uses its input, so that passes over the jaxpr keep whatever computes it."""

    multiple_results = True
    _effects: frozenset[Any] = frozenset({KeepEffect()})

    def abstract(self, x: Any, **params: Any) -> list[Any]:
        return []

    def effects(self, x: Any, **params: Any) -> frozenset[Any]:
        return self._effects

    def expand(self, x: Any, **params: Any) -> list[Any]:
        return []

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return self.bind(*primals, **params), []

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        return self.bind(*args, **params), []


create_token_p, after_all_p = Token("create_token"), Token("after_all")
stage_p, dce_sink_p = Stage("stage"), Sink("dce_sink")


def create_token(_: Any = None) -> Any:
    """A token: a value that holds nothing, for code that orders its effects by passing one along."""
    return create_token_p.bind()


def after_all(*operands: Any) -> Any:
    """One token in place of several."""
    return after_all_p.bind(*operands)


def stage(x: ArrayLike, /) -> Any:
    """`x` as a value of the current trace: a tracer under `jit`, and otherwise an array."""
    return stage_p.bind(to_array(x))


def dce_sink(val: PyTree, *, prevent_mlir_dce: bool = False) -> None:
    """Keep the equations that compute `val` in the jaxpr, although nothing uses it. The compiler may drop them."""
    for leaf in tree_leaves(val):
        dce_sink_p.bind(leaf, prevent_mlir_dce=prevent_mlir_dce)


def platform_dependent(
    *args: Any, default: Callable[..., Any] | None = None, **per_platform: Callable[..., Any]
) -> Any:
    """Call the function named for the default device's platform while tracing, such as `cpu=f`, or else `default`."""
    require_callable("platform_dependent", **per_platform)
    platform = current_device()._backend.removeprefix("xla_")
    function = per_platform.get(platform, default)
    if function is None:
        raise NotImplementedError(
            with_user_line(f"platform_dependent has functions for {list(per_platform)}. Add `{platform}` or `default`.")
        )
    return function(*args)
