"""Optimisers and learning-rate schedules, with Optax's interface.

Each rule gives a direction `u`, and the update is `-learning_rate * (u + weight_decay * p)`. Statistics are kept in at
least float32. `weight_decay_mask` is a tree of booleans, or a function of the parameters that gives one.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cotan import Array, tree
from cotan import numpy as jnp
from cotan.toolkit.utils import named_tree_map

__all__ = [
    "GradientTransformation",
    "accumulate",
    "adafactor",
    "adamw",
    "apply_updates",
    "cosine_schedule",
    "get_adafactor_with_cosine_scheduler",
    "get_adafactor_with_linear_scheduler",
    "get_adafactor_with_warm_up_cosine_scheduler",
    "get_adafactor_with_warmup_linear_scheduler",
    "get_adamw_with_cosine_scheduler",
    "get_adamw_with_linear_scheduler",
    "get_adamw_with_warm_up_cosine_scheduler",
    "get_adamw_with_warmup_linear_scheduler",
    "get_lion_with_cosine_scheduler",
    "get_lion_with_linear_scheduler",
    "get_lion_with_warm_up_cosine_scheduler",
    "get_lion_with_warmup_linear_scheduler",
    "get_rmsprop_with_cosine_scheduler",
    "get_rmsprop_with_linear_scheduler",
    "get_rmsprop_with_warm_up_cosine_scheduler",
    "get_rmsprop_with_warmup_linear_scheduler",
    "get_weight_decay_mask",
    "linear_schedule",
    "lion",
    "rmsprop",
    "with_warmup",
]

Schedule = Callable[[Any], Array]
Moments = dict[str, Array]
_WARMUP_START = 5e-8


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(grads, state, params)` gives the updates and the next state."""

    init: Callable[..., Any]
    update: Callable[..., Any]


class OptimizerState(NamedTuple):
    """The number of updates so far, and for each statistic a tree like the parameters."""

    count: Array  # type: ignore[assignment]
    moments: dict[str, Any]


class AccumulationState(NamedTuple):
    """How many gradients have come since the last update, and their mean."""

    mini_step: Array
    mean: Any
    inner_state: Any


def apply_updates(params: Any, updates: Any) -> Any:
    """The parameters plus the updates, in the parameters' dtypes."""
    return tree.map(lambda p, u: jnp.asarray(p + u, jnp.result_type(p)), params, updates)


def get_weight_decay_mask(exclusion_regexes: Iterable[str] | str) -> Callable[[Any], Any]:
    """A `weight_decay_mask` that spares each parameter in whose `/`-joined path one of the patterns is found."""
    patterns = [
        re.compile(x) for x in ([exclusion_regexes] if isinstance(exclusion_regexes, str) else exclusion_regexes)
    ]
    return functools.partial(named_tree_map, lambda name, _: not any(pattern.search(name) for pattern in patterns))


def _decay(start: float, end: float, steps: int, remaining: Callable[[Array], Array]) -> Schedule:
    if steps < 1:
        raise ValueError(f"A schedule needs at least one step, got {steps}.")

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


def with_warmup(schedule: Schedule, warmup_steps: int) -> Schedule:
    """A rate that rises in a straight line from 5e-8 to the start of `schedule`, and then follows it."""
    if warmup_steps == 0:
        return schedule
    rise = linear_schedule(_WARMUP_START, float(schedule(0)), warmup_steps)

    def warmed(step: Any) -> Array:
        step = jnp.asarray(step, float)
        return jnp.where(step < warmup_steps, rise(step), schedule(step - warmup_steps))

    return warmed


def _wide(x: Any) -> Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


def _zeros(p: Any) -> Array:
    return jnp.zeros_like(_wide(p))


def _square(x: Array) -> Array:
    return (x * x.conj()).real


def _average(old: Array, new: Array, decay: Any) -> Array:
    return decay * old + (1 - decay) * new


def accumulate(inner: GradientTransformation, steps: int) -> GradientTransformation:
    """`inner` applied to the mean of every `steps` gradients. The calls in between give updates of zero."""
    if steps < 1:
        raise ValueError(f"gradient_accumulation_steps must be at least 1, got {steps}.")
    if steps == 1:
        return inner

    def init(params: Any) -> AccumulationState:
        return AccumulationState(jnp.zeros((), jnp.int32), tree.map(_zeros, params), inner.init(params))

    def update(grads: Any, state: AccumulationState, params: Any = None, **extra: Any) -> tuple[Any, AccumulationState]:
        seen = state.mini_step + 1
        is_due = seen == steps
        mean = tree.map(lambda old, g: old + (_wide(g) - old) / seen.astype(old.dtype), state.mean, grads)
        updates, advanced = inner.update(mean, state.inner_state, params, **extra)
        return tree.map(
            lambda u, g: jnp.where(is_due, u, 0).astype(jnp.result_type(g)), updates, grads
        ), AccumulationState(
            seen % steps,
            tree.map(lambda x: jnp.where(is_due, 0, x), mean),
            tree.map(functools.partial(jnp.where, is_due), advanced, state.inner_state),
        )

    return GradientTransformation(init, update)


def _optimizer(
    starts: Mapping[str, Callable[[Any], Array]],
    direction: Callable[[Array, Moments, Any, Array], tuple[Array, Moments]],
    learning_rate: Any,
    weight_decay: float,
    mask: Any,
    needs_params: bool = False,
) -> GradientTransformation:
    """An optimiser from a rule for one leaf: `direction(gradient, moments, parameter, number of this update)`."""

    def init(params: Any) -> OptimizerState:
        return OptimizerState(
            jnp.zeros((), jnp.int32), {name: tree.map(start, params) for name, start in starts.items()}
        )

    def update(grads: Any, state: OptimizerState, params: Any = None, **extra: Any) -> tuple[Any, OptimizerState]:
        if params is None and (needs_params or weight_decay):
            raise ValueError("This optimiser reads the parameters. Call update(grads, state, params).")
        leaves, structure = tree.flatten(grads)
        params = grads if params is None else params
        decayed = tree.broadcast(True if mask is None else mask(params) if callable(mask) else mask, params)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        count = state.count + (state.count < np.iinfo(np.int32).max).astype(jnp.int32)
        updates, moments = [], []
        columns = map(structure.flatten_up_to, (params, decayed, *(state.moments[name] for name in starts)))
        for g, p, decays, *old in zip(leaves, *columns):
            wide = _wide(g)
            u, new = direction(wide, dict(zip(starts, old)), p, count.astype(wide.real.dtype))
            if weight_decay:
                u = u + jnp.where(decays, weight_decay, 0) * _wide(p)
            updates.append((-jnp.asarray(rate, u.dtype) * u).astype(jnp.result_type(g)))
            moments.append(new)
        trees = {name: structure.unflatten([new[name] for new in moments]) for name in starts}
        return structure.unflatten(updates), OptimizerState(count, trees)

    return GradientTransformation(init, update)


def adamw(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.1,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """Adam with decoupled weight decay. The rate is a number or a schedule."""

    def direction(g: Array, old: Moments, p: Any, t: Array) -> tuple[Array, Moments]:
        mu, nu = _average(old["mu"], g, b1), _average(old["nu"], _square(g), b2)
        return mu / (1 - b1**t) / (jnp.sqrt(nu / (1 - b2**t)) + eps), {"mu": mu, "nu": nu}

    return _optimizer({"mu": _zeros, "nu": _zeros}, direction, learning_rate, weight_decay, weight_decay_mask)


def lion(
    learning_rate: Any, b1: float = 0.9, b2: float = 0.99, weight_decay: float = 0.0, weight_decay_mask: Any = None
) -> GradientTransformation:
    """Steps of one size, along the sign of a blend of the gradient and its running mean."""

    def direction(g: Array, old: Moments, p: Any, t: Array) -> tuple[Array, Moments]:
        return jnp.sign(_average(old["mu"], g, b1)), {"mu": _average(old["mu"], g, b2)}

    return _optimizer({"mu": _zeros}, direction, learning_rate, weight_decay, weight_decay_mask)


def rmsprop(
    learning_rate: Any,
    decay: float = 0.9,
    eps: float = 1e-8,
    momentum: float | None = None,
    weight_decay: float = 0.1,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """The gradient over its running root mean square. Momentum acts on that, before the rate does."""

    def direction(g: Array, old: Moments, p: Any, t: Array) -> tuple[Array, Moments]:
        nu = _average(old["nu"], _square(g), decay)
        u = g / jnp.sqrt(nu + eps)
        if momentum is not None:
            u = u + momentum * old["trace"]
        return u, {"nu": nu, "trace": u}

    starts = dict.fromkeys(["nu"] if momentum is None else ["nu", "trace"], _zeros)
    return _optimizer(starts, direction, learning_rate, weight_decay, weight_decay_mask)


def adafactor(
    learning_rate: Any,
    min_dim_size_to_factor: int = 128,
    decay_rate: float = 0.8,
    clipping_threshold: float = 1.0,
    eps: float = 1e-30,
    weight_decay: float = 0.1,
    weight_decay_mask: Any = None,
) -> GradientTransformation:
    """Steps relative to each parameter's size. Of a large matrix it keeps only row and column statistics."""

    def averaged_axes(x: Any) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """The axis that each of the two statistics averages over. A small leaf keeps the first whole, and no second."""
        order = np.argsort(np.shape(x), kind="stable").tolist()
        if len(order) < 2 or np.shape(x)[order[-2]] < min_dim_size_to_factor:
            return (), None
        return (order[-1],), (order[-2],)

    def start(which: int, p: Any) -> Array:
        return _zeros(p).sum(averaged_axes(p)[which], keepdims=True)

    def rms(x: Array) -> Array:
        return jnp.sqrt(jnp.mean(_square(x)))

    def direction(g: Array, old: Moments, p: Any, t: Array) -> tuple[Array, Moments]:
        (first, second), decay, squares = averaged_axes(g), 1 - t**-decay_rate, _square(g) + eps
        rows, columns = _average(old["rows"], squares.mean(first, keepdims=True), decay), old["columns"]
        if second is None:
            u = g / jnp.sqrt(rows)
        else:
            columns = _average(columns, squares.mean(second, keepdims=True), decay)
            u = g / jnp.sqrt(rows / rows.mean(second, keepdims=True)) / jnp.sqrt(columns)
        u = u / jnp.maximum(1, rms(u) / clipping_threshold) * jnp.maximum(rms(_wide(p)), 1e-3)
        return u, {"rows": rows, "columns": columns}

    starts = {"rows": functools.partial(start, 0), "columns": functools.partial(start, 1)}
    return _optimizer(starts, direction, learning_rate, weight_decay, weight_decay_mask, needs_params=True)


def _scheduled(rule: Callable[..., GradientTransformation]) -> list[Callable[..., Any]]:
    """A rule's four constructors of `(optimiser, schedule)`. Options that they do not name go to the rule."""

    def build(schedule: Schedule, gradient_accumulation_steps: int = 1, **options: Any) -> tuple[Any, Schedule]:
        return accumulate(rule(schedule, **options), gradient_accumulation_steps), schedule

    def after_warmup(steps: int, warmup_steps: int) -> int:
        if not 0 <= warmup_steps < steps:
            raise ValueError(
                f"warmup_steps={warmup_steps} leaves none of {steps} steps to decay in. Pass a smaller one."
            )
        return steps - warmup_steps

    def linear(steps: int, learning_rate_start: float = 5e-5, learning_rate_end: float = 1e-5, **options: Any) -> Any:
        """The optimiser and its schedule: a straight line."""
        return build(linear_schedule(learning_rate_start, learning_rate_end, steps), **options)

    def cosine(steps: int, learning_rate: float = 5e-5, learning_rate_end: float = 0.0, **options: Any) -> Any:
        """The optimiser and its schedule: half a cosine."""
        return build(cosine_schedule(learning_rate, learning_rate_end, steps), **options)

    def warmup_linear(
        steps: int,
        learning_rate_start: float = 5e-5,
        learning_rate_end: float = 1e-5,
        warmup_steps: int = 500,
        **options: Any,
    ) -> Any:
        """The optimiser and its schedule: a warm-up, then a straight line over the remaining steps."""
        decay = linear_schedule(learning_rate_start, learning_rate_end, after_warmup(steps, warmup_steps))
        return build(with_warmup(decay, warmup_steps), **options)

    def warm_up_cosine(
        steps: int, learning_rate: float = 5e-5, learning_rate_end: float = 0.0, warmup_steps: int = 500, **options: Any
    ) -> Any:
        """The optimiser and its schedule: a warm-up, then half a cosine over the remaining steps."""
        decay = cosine_schedule(learning_rate, learning_rate_end, after_warmup(steps, warmup_steps))
        return build(with_warmup(decay, warmup_steps), **options)

    constructors: list[Any] = [linear, cosine, warmup_linear, warm_up_cosine]
    for function in constructors:
        function.__name__ = function.__qualname__ = f"get_{rule.__name__}_with_{function.__name__}_scheduler"
    return constructors


(
    get_adamw_with_linear_scheduler,
    get_adamw_with_cosine_scheduler,
    get_adamw_with_warmup_linear_scheduler,
    get_adamw_with_warm_up_cosine_scheduler,
) = _scheduled(adamw)
(
    get_adafactor_with_linear_scheduler,
    get_adafactor_with_cosine_scheduler,
    get_adafactor_with_warmup_linear_scheduler,
    get_adafactor_with_warm_up_cosine_scheduler,
) = _scheduled(adafactor)
(
    get_lion_with_linear_scheduler,
    get_lion_with_cosine_scheduler,
    get_lion_with_warmup_linear_scheduler,
    get_lion_with_warm_up_cosine_scheduler,
) = _scheduled(lion)
(
    get_rmsprop_with_linear_scheduler,
    get_rmsprop_with_cosine_scheduler,
    get_rmsprop_with_warmup_linear_scheduler,
    get_rmsprop_with_warm_up_cosine_scheduler,
) = _scheduled(rmsprop)
