"""The update rules. Each gives a direction `u` for one leaf, and the update is `-rate * (u + weight_decay * p)`."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cotan import Array, tree
from cotan import numpy as jnp
from cotan._core.source import with_user_line
from cotan.toolkit._arrays import squared, widened
from cotan.toolkit.utils import named_tree_map

Moments = dict[str, Array]


class GradientTransformation(NamedTuple):
    """`init(params)` gives a state, and `update(g, state, params)` gives the updates and the next state."""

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
    texts = [exclusion_regexes] if isinstance(exclusion_regexes, str) else exclusion_regexes
    patterns = list(map(re.compile, texts))
    return functools.partial(named_tree_map, lambda name, _: not any(pattern.search(name) for pattern in patterns))


def _zeros(p: Any) -> Array:
    return jnp.zeros_like(widened(p))


def _average(old: Array, new: Array, decay: Any) -> Array:
    return decay * old + (1 - decay) * new


def accumulate(inner: GradientTransformation, steps: int) -> GradientTransformation:
    """`inner` applied to the mean of every `steps` gradients. The calls in between give updates of zero."""
    if steps < 1:
        raise ValueError(with_user_line(f"gradient_accumulation_steps must be at least 1, got {steps}."))
    if steps == 1:
        return inner

    def init(params: Any) -> AccumulationState:
        return AccumulationState(jnp.zeros((), jnp.int32), tree.map(_zeros, params), inner.init(params))

    def update(g: Any, state: AccumulationState, params: Any = None, **extra: Any) -> tuple[Any, AccumulationState]:
        seen = state.mini_step + 1
        is_due = seen == steps
        mean = tree.map(lambda old, new: old + (widened(new) - old) / seen.astype(old.dtype), state.mean, g)
        updates, advanced = inner.update(mean, state.inner_state, params, **extra)
        updates = tree.map(lambda u, leaf: jnp.where(is_due, u, 0).astype(jnp.result_type(leaf)), updates, g)
        mean = tree.map(lambda x: jnp.where(is_due, 0, x), mean)
        inner_state = tree.map(functools.partial(jnp.where, is_due), advanced, state.inner_state)
        return updates, AccumulationState(seen % steps, mean, inner_state)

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

    def update(g: Any, state: OptimizerState, params: Any = None, **extra: Any) -> tuple[Any, OptimizerState]:
        if params is None and (needs_params or weight_decay):
            raise ValueError(with_user_line("This optimiser reads the parameters. Call update(g, state, params)."))
        leaves, structure = tree.flatten(g)
        params = g if params is None else params
        decayed = tree.broadcast(True if mask is None else mask(params) if callable(mask) else mask, params)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        count = state.count + (state.count < np.iinfo(np.int32).max).astype(jnp.int32)
        updates, moments = [], []
        columns = map(structure.flatten_up_to, (params, decayed, *(state.moments[name] for name in starts)))
        for leaf, p, decays, *old in zip(leaves, *columns):
            wide = widened(leaf)
            u, new = direction(wide, dict(zip(starts, old)), p, count.astype(wide.real.dtype))
            if weight_decay:
                u = u + jnp.where(decays, weight_decay, 0) * widened(p)
            updates.append((-jnp.asarray(rate, u.dtype) * u).astype(jnp.result_type(leaf)))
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
    """Adam with decoupled weight decay."""

    def direction(g: Array, old: Moments, p: Any, t: Array) -> tuple[Array, Moments]:
        mu, nu = _average(old["mu"], g, b1), _average(old["nu"], squared(g), b2)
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
        nu = _average(old["nu"], squared(g), decay)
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
        return jnp.sqrt(jnp.mean(squared(x)))

    def direction(g: Array, old: Moments, p: Any, t: Array) -> tuple[Array, Moments]:
        (first, second), decay, squares = averaged_axes(g), 1 - t**-decay_rate, squared(g) + eps
        rows, columns = _average(old["rows"], squares.mean(first, keepdims=True), decay), old["columns"]
        if second is None:
            u = g / jnp.sqrt(rows)
        else:
            columns = _average(columns, squares.mean(second, keepdims=True), decay)
            u = g / jnp.sqrt(rows / rows.mean(second, keepdims=True)) / jnp.sqrt(columns)
        u = u / jnp.maximum(1, rms(u) / clipping_threshold) * jnp.maximum(rms(widened(p)), 1e-3)
        return u, {"rows": rows, "columns": columns}

    starts = {"rows": functools.partial(start, 0), "columns": functools.partial(start, 1)}
    return _optimizer(starts, direction, learning_rate, weight_decay, weight_decay_mask, needs_params=True)
