"""Minimisation by quasi-Newton methods, as in Nocedal and Wright's Numerical Optimization."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.tree import tree_map
from cotan._core.typing import ArrayLike, PyTree
from cotan._transforms.autodiff import value_and_grad
from cotan.numpy._promotion import convert, to_inexact_array

__all__ = ["OptimizeResults", "minimize"]

Objective = Callable[[Array], tuple[Array, Array]]
_CONVERGED, _OUT_OF_STEPS, _NO_PROGRESS, _UNBOUNDED = 0, 1, 3, 5
_RUNNING = -1
_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants in Wolfe's conditions
_NARROWINGS = 30
_LIMITED_MEMORY = "l-bfgs-experimental-do-not-rely-on-this"


class OptimizeResults(NamedTuple):
    """Where `minimize` stopped, with the value, gradient and estimated inverse Hessian there, and counts of its work.

    `status` is 0 for success, 1 if it ran out of steps, 3 if a line search found no acceptable point, and 5 if the
    function kept falling along a line.
    """

    x: Array
    success: Array
    status: Array
    fun: Array
    jac: Array
    hess_inv: Array | None
    nfev: Array
    njev: Array
    nit: Array


class _Point(NamedTuple):
    """A point on the line that is being searched."""

    step: Array
    value: Array
    slope: Array


def _choose(condition: Array, a: PyTree, b: PyTree) -> PyTree:
    return tree_map(lambda x, y: jnp.where(condition, x, y), a, b)


def _between(best: _Point, other: _Point) -> Array:
    """The minimum of the cubic through two points, kept away from both."""
    width = other.step - best.step
    near, far, rise = best.slope * width, other.slope * width, other.value - best.value
    square, cube = 3 * rise - 2 * near - far, near + far - 2 * rise
    fraction = -near / (square + jnp.sqrt(square * square - 3 * cube * near))
    return best.step + width * jnp.where(jnp.isfinite(fraction), jnp.clip(fraction, 0.05, 0.95), 0.5)


def _line_search(
    objective: Objective, x: Array, direction: Array, start: _Point, trial: Array, doublings: int
) -> tuple[Any, ...]:
    """A status, the evaluations made, and the step, value and gradient of a point that meets Wolfe's strong conditions.

    The step doubles until it passes a minimum, and then the bracket round that narrows.
    """
    rounding = 4 * float(dtypes.finfo(start.value.dtype).eps) * jnp.abs(start.value)

    def probe(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, count, _, step, best, other = state
        value, gradient = objective(x + step * direction)
        here = _Point(step, value, gradient @ direction)
        # Near a minimum the values differ by less than their rounding, and only the slopes can be trusted.
        lower = (value <= start.value + _DECREASE * step * start.slope + rounding) & (value <= best.value + rounding)
        passed = jnp.where(other.step > best.step, here.slope, -here.slope) >= 0
        best, other = _choose(lower, (here, _choose(passed, best, other)), (best, here))
        open_ended = jnp.isinf(other.step)
        status = jnp.where(open_ended & (count >= doublings), _UNBOUNDED, _RUNNING)
        status = jnp.where(count >= doublings + _NARROWINGS, _NO_PROGRESS, status)
        status = jnp.where(lower & (jnp.abs(here.slope) <= -_CURVATURE * start.slope), _CONVERGED, status)
        return (
            status,
            count + 1,
            (step, value, gradient),
            jnp.where(open_ended, 2 * step, _between(best, other)),
            best,
            other,
        )

    state = _RUNNING, 0, (trial, start.value, x), trial, start, start._replace(step=jnp.full_like(trial, math.inf))
    status, count, found, *_ = lax.while_loop(lambda state: state[0] == _RUNNING, probe, state)
    return status, count, *found


class _Dense(NamedTuple):
    """BFGS's estimate of the inverse Hessian."""

    matrix: Array

    def times(self, gradient: Array) -> Array:
        return self.matrix @ gradient

    def updated(self, move: Array, change: Array) -> "_Dense":
        scaled, mapped = move / (move @ change), self.matrix @ change
        stretch = 1 + change @ mapped / (move @ change)
        correction = jnp.outer(scaled, stretch * move - mapped) - jnp.outer(mapped, scaled)
        return _Dense(self.matrix + correction)


class _Recent(NamedTuple):
    """The same estimate, from only the last few moves and the changes that they made to the gradient."""

    moves: Array
    changes: Array

    def times(self, gradient: Array) -> Array:
        curvatures = jnp.sum(self.moves * self.changes, 1)
        history = self.moves, self.changes, jnp.where(curvatures > 0, 1 / curvatures, 0)

        def take_out(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
            move, change, weight = pair
            share = weight * (move @ vector)
            return vector - share * change, share

        def put_back(vector: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
            move, change, weight, share = pair
            return vector + (share - weight * (change @ vector)) * move, None

        vector, shares = lax.scan(take_out, gradient, history, reverse=True)
        scale = jnp.where(curvatures[-1] > 0, curvatures[-1] / (self.changes[-1] @ self.changes[-1]), 1)
        return lax.scan(put_back, scale * vector, (*history, shares))[0]

    def updated(self, move: Array, change: Array) -> "_Recent":
        return _Recent(jnp.vstack([self.moves[1:], move]), jnp.vstack([self.changes[1:], change]))


def _descend(
    objective: Objective,
    x: Array,
    estimate: Any,
    *,
    maxiter: Any = None,
    norm: Any = math.inf,
    gtol: Any = 1e-5,
    line_search_maxiter: int = 10,
) -> OptimizeResults:
    maxiter = 200 * x.size if maxiter is None else maxiter

    def status_at(gradient: Array, steps: Any) -> Array:
        flat = jnp.linalg.norm(gradient, norm) < gtol
        return jnp.where(flat, _CONVERGED, jnp.where(steps >= maxiter, _OUT_OF_STEPS, _RUNNING))

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, steps, calls, x, value, gradient, estimate, last_fall = state
        direction = -estimate.times(gradient)
        start = _Point(jnp.zeros((), x.dtype), value, gradient @ direction)
        # First try the step that would repeat the last fall, if it is shorter than Newton's.
        trial = (-2.02 * last_fall / start.slope).astype(x.dtype)
        trial = jnp.where((trial > 0) & (trial < 1), trial, 1)
        outcome, count, step, new_value, new_gradient = _line_search(
            objective, x, direction, start, trial, line_search_maxiter
        )
        move, change = step * direction, new_gradient - gradient
        failed = outcome != _CONVERGED
        estimate = _choose(failed | ~(move @ change > 0), estimate, estimate.updated(move, change))
        reached = _choose(outcome == _NO_PROGRESS, (x, value, gradient), (x + move, new_value, new_gradient))
        status = jnp.where(failed, outcome, status_at(new_gradient, steps + 1))
        return status, steps + 1, calls + count, *reached, estimate, value - new_value

    value, gradient = objective(x)
    start = (
        status_at(gradient, 0),
        0,
        1,
        x,
        value,
        gradient,
        estimate,
        (jnp.linalg.norm(gradient) / 2).astype(value.dtype),
    )
    status, steps, calls, x, value, gradient, estimate, _ = lax.while_loop(
        lambda state: state[0] == _RUNNING, iterate, start
    )
    inverse = estimate.matrix if isinstance(estimate, _Dense) else None
    return OptimizeResults(x, status == _CONVERGED, status, value, gradient, inverse, calls, calls, steps)


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Minimise the scalar `fun(x, *args)` over a real vector, from `x0`, by the method `"BFGS"`.

    The options are `maxiter`, `line_search_maxiter`, and `gtol` (by default `tol`, or 1e-5), which bounds the `norm`
    of the final gradient.
    """
    if not isinstance(args, tuple):
        raise TypeError(with_user_line(f"args must be a tuple, got {args!r}."))
    if method.lower() not in ("bfgs", _LIMITED_MEMORY):
        raise ValueError(with_user_line(f"Method {method} not recognized. Use 'BFGS'."))
    x = to_inexact_array("minimize", x0)
    if x.ndim != 1 or x.aval.kind != "f":
        raise TypeError(with_user_line(f"minimize needs a real vector to start from, got {x.aval}. Flatten it."))
    settings: dict[str, Any] = ({} if tol is None else {"gtol": tol}) | dict(options or {})
    estimate: Any
    if method.lower() == "bfgs":
        estimate = _Dense(jnp.eye(x.size, dtype=x.dtype))
    else:
        estimate = _Recent(*jnp.zeros((2, settings.pop("maxcor", 10), x.size), x.dtype))
        settings["line_search_maxiter"] = settings.pop("maxls", 20)

    def objective(x: Array) -> tuple[Array, Array]:
        value, gradient = value_and_grad(fun)(x, *args)
        return convert(value, x.dtype), gradient

    return _descend(objective, convert(x, x.dtype), estimate, **settings)
