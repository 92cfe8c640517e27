"""Iterative solvers for `A @ x = b`.

`A` and the preconditioner `M`, which approximates its inverse, are matrices or linear functions; `b` is any pytree. A
solver stops when `norm(b - A @ x) <= max(tol * norm(b), atol)`, or after `maxiter` steps (by default ten for each
unknown). Derivatives come from a second solve, and are accurate only if both converge.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cotan import lax
from cotan import numpy as jnp
from cotan._core import dtypes
from cotan._core.array import Array
from cotan._core.source import with_user_line
from cotan._core.tree import tree_flatten, tree_leaves, tree_map
from cotan._core.typing import PyTree
from cotan.flatten_util import ravel_pytree
from cotan.lax.linalg._matrix import cast, conj, real, where
from cotan.scipy._arguments import check_option

__all__ = ["bicgstab", "cg", "gmres"]


class _System(NamedTuple):
    """A problem on flat vectors."""

    apply: Callable[[Array], Array]
    precondition: Callable[[Array], Array]
    b: Array
    target: Array  # the norm of a residual that is small enough
    maxiter: Any


def _as_function(name: str, operand: Any) -> Callable[[PyTree], PyTree]:
    if callable(operand):
        return operand
    if not hasattr(operand, "__matmul__"):
        raise TypeError(with_user_line(f"{name} must be a function or a matrix, got {type(operand)}."))
    shape = getattr(operand, "shape", (0, 0))
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(with_user_line(f"{name} must be a square matrix, got shape {shape}."))
    return functools.partial(operator.matmul, jnp.asarray(operand) if isinstance(operand, np.ndarray) else operand)


def _solve(
    method: Callable[[_System, Array], Array],
    A: Any,
    b: PyTree,
    x0: PyTree,
    M: Any,
    *,
    tol: Any,
    atol: Any,
    maxiter: Any,
) -> PyTree:
    b = tree_map(jnp.asarray, b)
    x0 = tree_map(jnp.zeros_like, b) if x0 is None else x0
    (leaves, tree), (guesses, guess_tree) = tree_flatten(b), tree_flatten(x0)
    if tree != guess_tree or list(map(jnp.shape, leaves)) != list(map(jnp.shape, guesses)):
        found = tree_map(jnp.shape, x0), tree_map(jnp.shape, b)
        raise ValueError(
            with_user_line(f"x0 and b must have matching tree structure and shapes, got {found[0]} and {found[1]}.")
        )
    A, M = _as_function("A", A), None if M is None else _as_function("M", M)

    def solve(matvec: Callable[[PyTree], PyTree], b: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(b)

        def on_vectors(function: Any) -> Callable[[Array], Array]:
            return lambda x: x if function is None else ravel_pytree(function(unravel(x)))[0]

        target = jnp.maximum(tol * jnp.linalg.norm(flat), atol)
        system = _System(
            on_vectors(matvec), on_vectors(M), flat, target, 10 * flat.size if maxiter is None else maxiter
        )
        return unravel(method(system, cast(ravel_pytree(x0)[0], flat.dtype)))

    symmetric = method is _conjugate_gradients and not any(map(jnp.iscomplexobj, leaves))
    return lax.custom_linear_solve(A, b, solve, solve, symmetric=symmetric)


def _unfinished(system: _System, residual: Array, count: Array) -> Array:
    return (jnp.linalg.norm(residual) > system.target) & (count < system.maxiter)


def _iterate(system: _System, step: Callable[[Any], Any], start: tuple[Any, ...]) -> Array:
    """The last `x` of a loop whose state begins with the count of steps, the residual and `x`."""
    _, _, x, *_ = lax.while_loop(lambda state: _unfinished(system, state[1], state[0]), step, start)
    return x


def _conjugate_gradients(system: _System, x: Array) -> Array:
    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, residual, x, direction, size = state
        mapped = system.apply(direction)
        length = cast(size / real(jnp.vdot(direction, mapped)), x.dtype)
        x, residual = x + length * direction, residual - length * mapped
        search = system.precondition(residual)
        new_size = real(jnp.vdot(residual, search))
        return count + 1, residual, x, search + cast(new_size / size, x.dtype) * direction, new_size

    residual = system.b - system.apply(x)
    search = system.precondition(residual)
    start = 0, residual, x, search, real(jnp.vdot(residual, search))
    return _iterate(system, step, start)


def _stabilised_biconjugate_gradients(system: _System, x: Array) -> Array:
    shadow = system.b - system.apply(x)

    def ratio(top: Array, bottom: Array) -> Array:
        return where(bottom == 0, 0, top / bottom)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, residual, x, direction, overlap, _ = state
        search = system.precondition(direction)
        mapped = system.apply(search)
        length = ratio(overlap, jnp.vdot(shadow, mapped))
        x, residual = x + length * search, residual - length * mapped
        # A step of steepest descent smooths the convergence, unless the first half has already got there.
        correction = system.precondition(residual)
        change = system.apply(correction)
        weight = where(
            _unfinished(system, residual, count), ratio(jnp.vdot(change, residual), jnp.vdot(change, change)), 0
        )
        x, residual = x + weight * correction, residual - weight * change
        new_overlap = jnp.vdot(shadow, residual)
        direction = residual + ratio(new_overlap, overlap) * ratio(length, weight) * (direction - weight * mapped)
        return count + 1, residual, x, direction, new_overlap, (weight != 0) & (length != 0) & (new_overlap != 0)

    start = 0, shadow, x, shadow, jnp.vdot(shadow, shadow), True
    return lax.while_loop(lambda state: state[-1] & _unfinished(system, state[1], state[0]), step, start)[2]


def _normalized(x: Array) -> tuple[Array, Array]:
    length = cast(jnp.linalg.norm(x), x.dtype)
    return x / where(length == 0, 1, length), length


def _krylov_correction(system: _System, residual: Array, size: int, reduction: Any) -> Array:
    """The best correction in a Krylov space, which grows to `size` or until the residual has shrunk by `reduction`."""
    dtype = residual.dtype
    eps = float(dtypes.finfo(dtype).eps)
    first, length = _normalized(system.precondition(residual))

    def extend(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, basis, rotations, triangle = state
        vector, column = system.precondition(system.apply(basis[k])), jnp.zeros(size + 1, dtype)
        for _ in range(2):  # Gram-Schmidt twice is as good as exact.
            overlaps = conj(basis @ conj(vector))
            vector, column = vector - overlaps @ basis, column + overlaps
        vector, height = _normalized(vector)
        # The rotations so far, and a new one, keep the Hessenberg matrix triangular.
        column = rotations @ column
        (cos, sin), pivot = _normalized(jnp.stack([column[k], height]))
        upper, lower = rotations[k], rotations[k + 1]
        rotations = rotations.at[k].set(conj(cos) * upper + sin * lower).at[k + 1].set(cos * lower - sin * upper)
        column = column.at[k].set(where(pivot == 0, 1, pivot))
        return k + 1, basis.at[k + 1].set(vector), rotations, triangle.at[:, k].set(column[:size])

    def growing(state: tuple[Any, ...]) -> Array:
        k, _, rotations, _ = state
        return (k < size) & (lax.abs(rotations[k, 0]) > jnp.maximum(reduction, eps))

    start = (
        0,
        jnp.zeros((size + 1, first.size), dtype).at[0].set(first),
        jnp.eye(size + 1, dtype=dtype),
        jnp.eye(size, dtype=dtype),
    )
    k, basis, rotations, triangle = lax.while_loop(growing, extend, start)
    projected = where(jnp.arange(size) < k, length * rotations[:size, 0], 0)
    return lax.linalg.triangular_solve(triangle, projected, left_side=True) @ basis[:size]


def _restarted_minimal_residuals(system: _System, x: Array, restart: int, stop_early: bool) -> Array:
    def cycle(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, residual, x = state
        reduction = system.target / jnp.linalg.norm(residual) if stop_early else 0
        x += _krylov_correction(system, residual, min(restart, x.size), reduction)
        return count + 1, system.b - system.apply(x), x

    return _iterate(system, cycle, (0, system.b - system.apply(x), x))


def cg(
    A: Any,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[PyTree, None]:
    """`(x, None)`, by conjugate gradients. `A` must be Hermitian and positive definite."""
    return _solve(_conjugate_gradients, A, b, x0, M, tol=tol, atol=atol, maxiter=maxiter), None


def bicgstab(
    A: Any,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[PyTree, None]:
    """`(x, None)`, by the stabilised biconjugate gradient method, for any `A`."""
    return _solve(_stabilised_biconjugate_gradients, A, b, x0, M, tol=tol, atol=atol, maxiter=maxiter), None


def gmres(
    A: Any,
    b: PyTree,
    x0: PyTree = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    restart: int = 20,
    maxiter: int | None = None,
    M: Any = None,
    solve_method: str = "batched",
) -> tuple[PyTree, Array]:
    """`x` by generalised minimal residuals, for any `A`, and a flag that is -1 if it holds NaN and otherwise 0.

    Each of the `maxiter` steps builds a space of `restart` vectors; an `"incremental"` one stops on reaching `tol`.
    """
    check_option("solve_method", solve_method, "batched", "incremental")
    if operator.index(restart) < 1:
        raise ValueError(with_user_line(f"restart must be a positive integer, got {restart}."))
    method = functools.partial(_restarted_minimal_residuals, restart=restart, stop_early=solve_method == "incremental")
    x = _solve(method, A, b, x0, M, tol=tol, atol=atol, maxiter=maxiter)
    return x, jnp.where(jnp.stack([jnp.isnan(leaf).any() for leaf in tree_leaves(x)]).any(), -1, 0)
