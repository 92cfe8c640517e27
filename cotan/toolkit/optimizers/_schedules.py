"""Learning rates as functions of the number of updates so far."""

import math
from collections.abc import Callable
from typing import Any

from cotan import Array
from cotan import numpy as jnp
from cotan._core.source import with_user_line

Schedule = Callable[[Any], Array]
_WARMUP_START = 5e-8


def _decay(start: float, end: float, steps: int, remaining: Callable[[Array], Array]) -> Schedule:
    if steps < 1:
        raise ValueError(with_user_line(f"A schedule needs at least one step, got {steps}."))

    def schedule(step: Any) -> Array:
        share = remaining(jnp.clip(jnp.asarray(step, float), 0, steps) / steps)
        return start * share + end * (1 - share)

    return schedule


def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """A rate that goes from `start` to `end` in a straight line, and stays there."""
    return _decay(start, end, steps, lambda done: 1 - done)


def cosine_schedule(start: float, end: float, steps: int) -> Schedule:
    """A rate that goes from `start` to `end` along half a cosine, and stays there."""
    return _decay(start, end, steps, lambda done: (1 + jnp.cos(math.pi * done)) / 2)


def with_warmup(decay: Callable[..., Schedule], peak: float, end: float, steps: int, warmup_steps: int) -> Schedule:
    """A rate that rises in a straight line from 5e-8 to `peak`, and then decays over the rest of the steps."""
    if not 0 <= warmup_steps < steps:
        raise ValueError(
            with_user_line(f"warmup_steps={warmup_steps} leaves none of {steps} steps to decay in. Pass a smaller one.")
        )
    rise, fall = linear_schedule(_WARMUP_START, peak, max(warmup_steps, 1)), decay(peak, end, steps - warmup_steps)

    def schedule(step: Any) -> Array:
        step = jnp.asarray(step, float)
        return jnp.where(step < warmup_steps, rise(step), fall(step - warmup_steps))

    return schedule
