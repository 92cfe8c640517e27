"""Gradient descent and its variants.

An optimizer is three functions: `init(params)` gives a state, `update(step, grads, state)` gives the next one, and
`get_params(state)` reads the parameters. A step size is a number, or a schedule: a function of the step, from 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from cotan import numpy as jnp
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.tree import register_pytree_node, tree_flatten, tree_leaves, tree_map
from cotan._core.typing import ArrayLike, PyTree

__all__ = [
    "JoinPoint",
    "Optimizer",
    "OptimizerState",
    "adagrad",
    "adam",
    "adamax",
    "clip_grads",
    "constant",
    "exponential_decay",
    "inverse_time_decay",
    "l2_norm",
    "make_schedule",
    "momentum",
    "nesterov",
    "optimizer",
    "pack_optimizer_state",
    "piecewise_constant",
    "polynomial_decay",
    "rmsprop",
    "rmsprop_momentum",
    "sgd",
    "sm3",
    "unpack_optimizer_state",
]

Schedule: TypeAlias = Callable[[Any], Any]
_Rules: TypeAlias = tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]


class Optimizer(NamedTuple):
    """The three functions of an optimizer."""

    init_fn: Callable[[PyTree], "OptimizerState"]
    update_fn: Callable[[Any, PyTree, "OptimizerState"], "OptimizerState"]
    params_fn: Callable[["OptimizerState"], PyTree]


class OptimizerState(NamedTuple):
    """The leaves of each parameter's state, the parameters' structure, and the structure of each state."""

    packed_state: Any
    tree_def: Any
    subtree_defs: Any


register_pytree_node(OptimizerState, lambda x: (x[:1], x[1:]), lambda trees, leaves: OptimizerState(*leaves, *trees))


class JoinPoint:
    """One parameter's state, wrapped so that it is a leaf of the parameters' tree."""

    def __init__(self, subtree: PyTree) -> None:
        self.subtree = subtree


def _packed(treedef: Any, states: list[PyTree]) -> OptimizerState:
    flat = [tree_flatten(state) for state in states]
    return OptimizerState(tuple(leaves for leaves, _ in flat), treedef, tuple(structure for _, structure in flat))


def _each_state(state: OptimizerState) -> list[PyTree]:
    return [structure.unflatten(leaves) for structure, leaves in zip(state.subtree_defs, state.packed_state)]


def unpack_optimizer_state(opt_state: OptimizerState) -> PyTree:
    """A state as a tree like the parameters, with a `JoinPoint` for each: a form that is easy to save."""
    return opt_state.tree_def.unflatten(map(JoinPoint, _each_state(opt_state)))


def pack_optimizer_state(marked_pytree: PyTree) -> OptimizerState:
    """The inverse of `unpack_optimizer_state`."""
    marks, treedef = tree_flatten(marked_pytree)
    return _packed(treedef, [mark.subtree for mark in marks])


def optimizer(opt_maker: Callable[..., _Rules]) -> Callable[..., Optimizer]:
    """Decorate a function that gives the three functions for one array, so that they work on a pytree of arrays."""

    @functools.wraps(opt_maker)
    def make(*args: Any, **kwargs: Any) -> Optimizer:
        start, advance, read = opt_maker(*args, **kwargs)

        def init(params: PyTree) -> OptimizerState:
            leaves, treedef = tree_flatten(params)
            return _packed(treedef, [start(leaf) for leaf in leaves])

        def update(step: Any, grads: PyTree, state: OptimizerState) -> OptimizerState:
            leaves, treedef = tree_flatten(grads)
            if treedef != state.tree_def:
                raise TypeError(
                    with_user_line(f"The gradients are a {treedef}, but the parameters a {state.tree_def}.")
                )
            new = _packed(treedef, [advance(step, grad, old) for grad, old in zip(leaves, _each_state(state))])
            if new.subtree_defs != state.subtree_defs:
                raise TypeError(
                    f"An update changed the states' structures from {state.subtree_defs} to {new.subtree_defs}."
                )
            return new

        return Optimizer(init, update, lambda state: state.tree_def.unflatten(map(read, _each_state(state))))

    return make


def _descent(step_size: Any, slots: int, direction: Callable[..., tuple[Any, ...]]) -> _Rules:
    """The rules for a state (x, *slots), where `direction(step, grad, *slots)` gives the way down and new slots."""
    schedule = make_schedule(step_size)

    def advance(step: Any, grad: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        down, *kept = direction(step, grad, *state[1:])
        return state[0] - schedule(step) * down, *kept

    return lambda x: (x, *[jnp.zeros_like(x) for _ in range(slots)]), advance, lambda state: state[0]


def _average(old: Array, new: Array, memory: float) -> Array:
    return memory * old + (1 - memory) * new


def _normalised(grad: Array, squares: Array) -> Array:
    return grad * jnp.where(squares > 0, 1 / jnp.sqrt(squares), 0)


@optimizer
def sgd(step_size: Any) -> _Rules:
    """Plain gradient descent."""
    schedule = make_schedule(step_size)
    return lambda x: x, lambda step, grad, x: x - schedule(step) * grad, lambda x: x


@optimizer
def momentum(step_size: Any, mass: float) -> _Rules:
    """Descent along a velocity, which keeps the fraction `mass` of itself and gains the gradient."""

    def direction(step: Any, grad: Array, velocity: Array) -> tuple[Array, ...]:
        velocity = mass * velocity + grad
        return velocity, velocity

    return _descent(step_size, 1, direction)


@optimizer
def nesterov(step_size: Any, mass: float) -> _Rules:
    """Momentum that looks one step ahead."""

    def direction(step: Any, grad: Array, velocity: Array) -> tuple[Array, ...]:
        velocity = mass * velocity + grad
        return mass * velocity + grad, velocity

    return _descent(step_size, 1, direction)


@optimizer
def adagrad(step_size: Any, momentum: float = 0.9) -> _Rules:
    """Gradients over the root of their summed squares (Duchi et al., 2011), with momentum."""

    def direction(step: Any, grad: Array, squares: Array, mean: Array) -> tuple[Array, ...]:
        squares = squares + jnp.square(grad)
        mean = _average(mean, _normalised(grad, squares), momentum)
        return mean, squares, mean

    return _descent(step_size, 2, direction)


@optimizer
def rmsprop(step_size: Any, gamma: float = 0.9, eps: float = 1e-8) -> _Rules:
    """Gradients over the root of a running mean of their squares."""

    def direction(step: Any, grad: Array, squares: Array) -> tuple[Array, ...]:
        squares = _average(squares, jnp.square(grad), gamma)
        return grad / jnp.sqrt(squares + eps), squares

    return _descent(step_size, 1, direction)


@optimizer
def rmsprop_momentum(step_size: Any, gamma: float = 0.9, eps: float = 1e-8, momentum: float = 0.9) -> _Rules:
    """`rmsprop` whose steps add up to a velocity."""
    schedule = make_schedule(step_size)

    def direction(step: Any, grad: Array, squares: Array, velocity: Array) -> tuple[Array, ...]:
        squares = _average(squares, jnp.square(grad), gamma)
        velocity = momentum * velocity + schedule(step) * grad / jnp.sqrt(squares + eps)
        return velocity, squares, velocity

    return _descent(1, 2, direction)


@optimizer
def adam(step_size: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> _Rules:
    """Running means of the gradient and its square, corrected for starting at 0 (Kingma and Ba, 2015)."""

    def unbiased(mean: Array, memory: float, step: Any) -> Array:
        return mean / (1 - jnp.asarray(memory, mean.dtype) ** (step + 1))

    def direction(step: Any, grad: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        mean, squares = _average(mean, grad, b1), _average(squares, jnp.square(grad), b2)
        return unbiased(mean, b1, step) / (jnp.sqrt(unbiased(squares, b2, step)) + eps), mean, squares

    return _descent(step_size, 2, direction)


@optimizer
def adamax(step_size: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> _Rules:
    """`adam` with a decaying maximum of the gradient's size in place of its root mean square."""

    def direction(step: Any, grad: Array, mean: Array, peak: Array) -> tuple[Array, ...]:
        mean, peak = _average(mean, grad, b1), jnp.maximum(b2 * peak, jnp.abs(grad))
        return mean / (1 - jnp.asarray(b1, mean.dtype) ** (step + 1)) / (peak + eps), mean, peak

    return _descent(step_size, 2, direction)


@optimizer
def sm3(step_size: Any, momentum: float = 0.9) -> _Rules:
    """`adagrad` that keeps, for each axis, only the largest sum of squares in every slice (Anil et al., 2019)."""

    def direction(step: Any, grad: Array, mean: Array, bounds: list[Array]) -> tuple[Any, ...]:
        axes = range(len(bounds))
        others = [tuple(other for other in axes if other != axis) for axis in axes]
        least = functools.reduce(jnp.minimum, map(jnp.expand_dims, bounds, others))
        squares = least + jnp.square(grad)
        mean = _average(mean, _normalised(grad, squares.reshape(mean.shape)), momentum)
        return mean, mean, [jnp.max(squares, rest) for rest in others]

    def start(x: ArrayLike) -> tuple[Any, ...]:
        return x, jnp.zeros_like(x), [jnp.zeros(size, jnp.result_type(x)) for size in jnp.shape(x) or (1,)]

    return start, *_descent(step_size, 2, direction)[1:]


def constant(step_size: Any) -> Schedule:
    """The schedule that never changes."""
    return lambda step: step_size


def exponential_decay(step_size: Any, decay_steps: Any, decay_rate: Any) -> Schedule:
    """The schedule that is multiplied by `decay_rate` over every `decay_steps`."""
    return lambda step: step_size * decay_rate ** (step / decay_steps)


def inverse_time_decay(step_size: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False) -> Schedule:
    """The schedule step_size / (1 + decay_rate * step / decay_steps). `staircase` rounds that quotient down."""

    def schedule(step: Any) -> Any:
        periods = step / decay_steps
        return step_size / (1 + decay_rate * (jnp.floor(periods) if staircase else periods))

    return schedule


def polynomial_decay(step_size: Any, decay_steps: Any, final_step_size: Any, power: Any = 1.0) -> Schedule:
    """The schedule that reaches `final_step_size` after `decay_steps`, as a power of the time left, and stays there."""

    def schedule(step: Any) -> Any:
        left = 1 - jnp.minimum(step, decay_steps) / decay_steps
        return final_step_size + (step_size - final_step_size) * left**power

    return schedule


def piecewise_constant(boundaries: Any, values: Any) -> Schedule:
    """The schedule that moves on to the next of `values` after each step in `boundaries`."""
    boundaries, values = jnp.asarray(boundaries), jnp.asarray(values)
    if boundaries.ndim != 1 or values.shape != (len(boundaries) + 1,):
        raise ValueError(with_user_line("piecewise_constant needs a sequence of boundaries, and one more of values."))
    return lambda step: values[jnp.sum(boundaries < step)]


def make_schedule(scalar_or_schedule: Any) -> Schedule:
    """A schedule from a number or a schedule."""
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if jnp.ndim(scalar_or_schedule):
        raise TypeError(with_user_line(f"A step size is a number or a function, got {type(scalar_or_schedule)}."))
    return constant(scalar_or_schedule)


def l2_norm(tree: PyTree) -> Array:
    """The length of all of a pytree's elements as one vector."""
    return jnp.sqrt(sum(jnp.vdot(leaf, leaf) for leaf in tree_leaves(tree)))


def clip_grads(grad_tree: PyTree, max_norm: Any) -> PyTree:
    """Gradients scaled down, all by one factor, so that their `l2_norm` is at most `max_norm`."""
    norm = l2_norm(grad_tree)
    return tree_map(lambda grad: jnp.where(norm < max_norm, grad, grad * (max_norm / norm)), grad_tree)
