"""Lowering rules. Cotan has no MLIR: a rule traces other primitives in place of its own when a program is compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan._core.array import typeof
from cotan._core.avals import same_type
from cotan._core.primitive import Primitive
from cotan._core.source import with_user_line

__all__ = ["LoweringRuleContext", "lower_fun", "lowerable_effects", "register_lowering"]

# (*args, **params) -> outputs, shaped as `bind` would give them.
lowerings: dict[Primitive, Callable[..., Any]] = {}


class _Module:
    """The program that is being compiled."""

    def add_keepalive(self, keepalive: Any) -> None:
        """A program holds on to its own callbacks, so there is nothing more to keep."""


class LoweringRuleContext(NamedTuple):
    """The first argument of a lowering rule: the equation that is being compiled."""

    primitive: Primitive
    avals_in: Sequence[Any]
    avals_out: Sequence[Any]
    module_context: _Module = _Module()

    def replace(self, **changes: Any) -> "LoweringRuleContext":
        return self._replace(**changes)


class _EveryEffect:
    """The effects that compiled code can have. It keeps every effect in order, so none needs to be added."""

    def add_type(self, effect_type: type) -> None:
        pass

    def contains(self, effect: Any) -> bool:
        return True


lowerable_effects = _EveryEffect()


def lower_fun(fun: Callable[..., Any], multiple_results: bool = True) -> Callable[..., Any]:
    """A lowering rule that compiles `fun(*args, **params)` in place of a primitive."""

    def rule(context: LoweringRuleContext, /, *args: Any, **params: Any) -> Sequence[Any]:
        result = fun(*args, **params)
        return result if isinstance(result, (tuple, list)) else [result]

    return rule


def register_lowering(
    prim: Primitive, rule: Callable[..., Any], platform: str | None = None, inline: bool = True, cacheable: bool = True
) -> None:
    """Say how to compile a primitive: `rule(context, *args, **params)` gives a list of outputs; see `lower_fun`.

    A rule for the CPU comes before one for every platform, and a rule for another platform is not used.
    """

    def lowering(*args: Any, **params: Any) -> Any:
        avals = [typeof(x) for x in args]
        declared = prim.infer(avals, params)[0]
        declared = list(declared) if prim.multiple_results else [declared]
        outputs = list(rule(LoweringRuleContext(prim, avals, declared), *args, **params))
        found = [typeof(x) for x in outputs]
        # Compiled code relies on the declared types.
        if len(found) != len(declared) or not all(map(same_type, found, declared)):
            raise TypeError(
                with_user_line(f"The lowering of {prim} gives {found}, but its abstract evaluation gives {declared}.")
            )
        return outputs if prim.multiple_results else outputs[0]

    lowering.platform = platform  # type: ignore[attr-defined]
    if platform == "cpu" or (platform is None and getattr(lowerings.get(prim), "platform", None) != "cpu"):
        lowerings[prim] = lowering
