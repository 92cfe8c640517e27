"""An adaptive solver for ordinary differential equations, differentiated by solving the adjoint equation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cotan import lax
from cotan import numpy as jnp
from cotan._core.array import is_array_like
from cotan._core.source import with_user_line
from cotan._core.tree import tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan._transforms.autodiff import vjp
from cotan._transforms.custom import closure_convert
from cotan._transforms.jit import jit
from cotan._transforms.vmap import vmap
from cotan.flatten_util import ravel_pytree
from cotan.lax._custom_derivatives import custom_vjp

__all__ = ["odeint"]

# The 5(4) pair of Dormand and Prince (1980). The last row gives the new state, whose slope starts the next step.
_ROWS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# The highest term of the interpolant, which is of fourth order (Shampine, 1986).
_DENSE = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)

Slope = Callable[[Any, Any], Any]


class _Limits(NamedTuple):
    rtol: float
    atol: float
    mxstep: float
    hmax: float


class _Progress(NamedTuple):
    """The state after the last accepted step, which went from `previous` to `t`."""

    t: Any
    y: Any
    slope: Any
    dt: Any  # the size of the step to try next
    previous: Any
    interpolant: tuple[Any, ...]


def _combine(weights: Sequence[float], slopes: Sequence[Any]) -> Any:
    return functools.reduce(jnp.add, [weight * slope for weight, slope in zip(weights, slopes) if weight])


def _size(x: Any, scale: Any, like: Any) -> Any:
    return jnp.sqrt(jnp.sum(jnp.abs(x / scale) ** 2) / max(x.size, 1)).astype(like.dtype)


def _first_step(f: Slope, t: Any, y: Any, slope: Any, limits: _Limits) -> Any:
    """A step whose error is about the tolerance, judged by the first two derivatives."""
    scale = limits.atol + limits.rtol * jnp.abs(y)
    size, speed = _size(y, scale, t), _size(slope, scale, t)
    probe = jnp.where(jnp.minimum(size, speed) < 1e-5, 1e-6, 0.01 * size / speed)
    bend = _size(f(y + probe.astype(y.dtype) * slope, t + probe) - slope, scale, t) / probe
    fastest = jnp.maximum(speed, bend)
    dt = jnp.where(fastest <= 1e-15, jnp.maximum(1e-6, probe * 1e-3), (0.01 / fastest) ** 0.2)
    return jnp.minimum(jnp.minimum(100 * probe, dt), limits.hmax)


def _attempt(f: Slope, old: _Progress, limits: _Limits) -> _Progress:
    """Try a step, keep it if its error is small enough, and choose the next size."""
    # The step is what the clock can really advance by, so that rounding in `t` does not build up as an error in `y`.
    t = jnp.maximum(old.t + old.dt, jnp.nextafter(old.t, jnp.inf))
    dt = t - old.t
    h, slopes = dt.astype(old.y.dtype), [old.slope]
    for row in _ROWS:
        y = old.y + h * _combine(row, slopes)
        slopes.append(f(y, old.t + math.fsum(row) * dt))
    scale = limits.atol + limits.rtol * jnp.maximum(jnp.abs(old.y), jnp.abs(y))
    error = _size(h * _combine(_ERROR, slopes), scale, t)
    factor = jnp.where(jnp.isnan(error), 0.2, jnp.clip(0.9 * error**-0.2, 0.2, 10))
    change = y - old.y
    start = h * old.slope - change
    interpolant = old.y, change, start, change - h * slopes[-1] - start, h * _combine(_DENSE, slopes)
    new = _Progress(t, y, slopes[-1], dt, old.t, interpolant)
    # A step that cannot shrink is taken as it is, unless it gave NaN: then a size of zero ends the solution.
    smallest = dt > 2 * old.dt
    kept = tree_map(functools.partial(jnp.where, (error <= 1) | (smallest & ~jnp.isnan(error))), new, old)
    return kept._replace(dt=jnp.where(smallest & jnp.isnan(error), 0, jnp.minimum(old.dt * factor, limits.hmax)))


def _integrate(f: Slope, y0: Any, ts: Any, limits: _Limits) -> Any:
    def reach(progress: _Progress, target: Any) -> tuple[_Progress, Any]:
        def unfinished(loop: tuple[Any, _Progress]) -> Any:
            return (loop[1].t < target) & (loop[1].dt > 0) & (loop[0] < limits.mxstep)

        _, progress = lax.while_loop(
            unfinished, lambda loop: (loop[0] + 1, _attempt(f, loop[1], limits)), (0, progress)
        )
        span = progress.t - progress.previous
        s = ((target - progress.previous) / jnp.where(span > 0, span, 1)).astype(y0.dtype)
        a, b, c, d, e = progress.interpolant
        y = a + s * (b + (1 - s) * (c + s * (d + (1 - s) * e)))
        return progress, jnp.where((progress.previous <= target) & (target <= progress.t), y, jnp.nan)

    slope = f(y0, ts[0])
    start = _Progress(
        ts[0], y0, slope, _first_step(f, ts[0], y0, slope, limits), ts[0], (y0, *[jnp.zeros_like(y0)] * 4)
    )
    return jnp.concatenate([y0[None], lax.scan(reach, start, ts[1:])[1]])


@functools.partial(custom_vjp, nondiff_argnums=(0, 1))
def _solve(func: Callable[..., Any], limits: _Limits, y0: PyTree, ts: Any, args: tuple[Any, ...]) -> PyTree:
    flat, unravel = ravel_pytree(y0)
    slope = jit(lambda y, t: ravel_pytree(func(unravel(y), t, *args))[0].astype(flat.dtype))
    return vmap(unravel)(_integrate(slope, flat, ts, limits))


def _solve_forward(func: Callable[..., Any], limits: _Limits, y0: PyTree, ts: Any, args: Any) -> tuple[PyTree, Any]:
    ys = _solve(func, limits, y0, ts, args)
    return ys, (ys, ts, args)


def _inexact(tree: PyTree) -> PyTree:
    """The tree with None for the leaves that have no derivative."""
    return tree_map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def _solve_backward(func: Callable[..., Any], limits: _Limits, residuals: Any, cotangents: PyTree) -> Any:
    ys, ts, args = residuals

    def at(tree: PyTree, i: Any) -> PyTree:
        return tree_map(lambda x: x[i], tree)

    def along_solution(i: Any, cotangent: PyTree) -> Any:
        """The derivative that a cotangent of the solution gives the time at which it is taken."""
        slope = ravel_pytree(func(at(ys, i), ts[i], *args))[0]
        return jnp.sum(slope * ravel_pytree(cotangent)[0]).real.astype(ts.dtype)

    def adjoint(state: PyTree, minus_t: Any, *args: Any) -> PyTree:
        slope, pull_back = vjp(lambda y, args: ravel_pytree(func(y, -minus_t, *args))[0], state[0], args)
        y_slope, arg_slopes = pull_back(ravel_pytree(state[1])[0].astype(slope.dtype))
        return -slope, y_slope, _inexact(arg_slopes)

    def back_one_interval(totals: PyTree, i: Any) -> tuple[PyTree, Any]:
        # Starting again from the stored state keeps the backward solution from drifting.
        state = at(ys, i), tree_map(jnp.add, totals[0], at(cotangents, i)), totals[1]
        solved = _solve(adjoint, limits, state, -jnp.stack([ts[i], ts[i - 1]]), args)
        return at(solved[1:], 1), along_solution(i, at(cotangents, i))

    zeros = tree_map(jnp.zeros_like, (at(ys, 0), _inexact(args)))
    (y_total, arg_totals), later_times = lax.scan(back_one_interval, zeros, jnp.arange(1, len(ts)), reverse=True)
    times = jnp.concatenate([-along_solution(0, y_total)[None], later_times])
    return tree_map(jnp.add, y_total, at(cotangents, 0)), times, arg_totals


_solve.defvjp(_solve_forward, _solve_backward)
_compiled = jit(_solve, static_argnums=(0, 1))


def odeint(
    func: Callable[..., Any],
    y0: PyTree,
    t: Any,
    *args: Any,
    rtol: float = 1.4e-8,
    atol: float = 1.4e-8,
    mxstep: float = math.inf,
    hmax: float = math.inf,
) -> PyTree:
    """Solve `dy/dt = func(y, t, *args)` from `y0` at `t[0]`, and give `y` at each of the increasing times `t`.

    Steps keep the local error within `atol + rtol * |y|` and are at most `hmax` long. The result is NaN at a time
    that `mxstep` steps from the one before do not reach. Reverse mode works for `y0`, `t`, `args` and closures.
    """
    for x in tree_leaves(args):
        if not is_array_like(x):
            raise TypeError(
                with_user_line(f"The contents of odeint *args must be arrays or scalars, but got {x!r:.200}.")
            )
    t = jnp.asarray(t)
    if t.ndim != 1 or not t.size or not jnp.issubdtype(t.dtype, jnp.floating):
        raise TypeError(with_user_line(f"t must be an array of floats with one axis, but got {t.aval.str_short()}."))
    y0 = tree_map(lambda x: jnp.asarray(x, jnp.result_type(x, 1.0)), y0)
    converted, closed_over = closure_convert(func, y0, t[0], *args)
    return _compiled(converted, _Limits(rtol, atol, mxstep, hmax), y0, t, (*args, *closed_over))
