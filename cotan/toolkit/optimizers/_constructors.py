"""The functions that pair a rule with a schedule."""

import inspect
from collections.abc import Callable
from typing import Any

from cotan._core.source import with_user_line
from cotan.toolkit.optimizers._rules import GradientTransformation, accumulate
from cotan.toolkit.optimizers._schedules import Schedule, cosine_schedule, linear_schedule, with_warmup

Pair = tuple[GradientTransformation, Schedule]


def constructors(rule: Callable[..., GradientTransformation]) -> list[Callable[..., Pair]]:
    """A rule's four constructors of `(optimiser, schedule)`. Options that they do not name go to the rule."""
    defaults = {name: x.default for name, x in inspect.signature(rule).parameters.items() if x.default is not x.empty}
    listed = ", ".join(f"{name}={x}" for name, x in (defaults | {"gradient_accumulation_steps": 1}).items())

    def build(caller: Callable[..., Pair], schedule: Schedule, options: dict[str, Any]) -> Pair:
        every = options.pop("gradient_accumulation_steps", 1)
        if unknown := sorted(options.keys() - defaults.keys()):
            own = ", ".join(list(inspect.signature(caller).parameters)[:-1])
            raise TypeError(
                with_user_line(f"{caller.__name__} has no option {unknown[0]!r}. It takes {own}, {listed}.")
            )
        return accumulate(rule(schedule, **options), every), schedule

    def linear(steps: int, learning_rate_start: float = 5e-5, learning_rate_end: float = 1e-5, **options: Any) -> Pair:
        """The optimiser and its schedule: a straight line."""
        return build(linear, linear_schedule(learning_rate_start, learning_rate_end, steps), options)

    def cosine(steps: int, learning_rate: float = 5e-5, learning_rate_end: float = 0.0, **options: Any) -> Pair:
        """The optimiser and its schedule: half a cosine."""
        return build(cosine, cosine_schedule(learning_rate, learning_rate_end, steps), options)

    def warmup_linear(
        steps: int,
        learning_rate_start: float = 5e-5,
        learning_rate_end: float = 1e-5,
        warmup_steps: int = 500,
        **options: Any,
    ) -> Pair:
        """The optimiser and its schedule: a warm-up, then a straight line over the remaining steps."""
        schedule = with_warmup(linear_schedule, learning_rate_start, learning_rate_end, steps, warmup_steps)
        return build(warmup_linear, schedule, options)

    def warm_up_cosine(
        steps: int, learning_rate: float = 5e-5, learning_rate_end: float = 0.0, warmup_steps: int = 500, **options: Any
    ) -> Pair:
        """The optimiser and its schedule: a warm-up, then half a cosine over the remaining steps."""
        schedule = with_warmup(cosine_schedule, learning_rate, learning_rate_end, steps, warmup_steps)
        return build(warm_up_cosine, schedule, options)

    functions: list[Any] = [linear, cosine, warmup_linear, warm_up_cosine]
    for function in functions:
        function.__name__ = function.__qualname__ = f"get_{rule.__name__}_with_{function.__name__}_scheduler"
        function.__module__ = __package__  # where pickle looks for that name
        function.__doc__ = f"{function.__doc__}\n\n{rule.__doc__} The `options` are `{listed}`."
    return functions
