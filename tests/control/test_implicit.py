"""`custom_linear_solve` and `custom_root`, with solvers that cannot be differentiated."""

import functools

import numpy as np
import pytest
from oracle import check, check_error

import cotan
from cotan.test_util import check_grads

A = np.float32([[4, 1, 0], [-1, 5, 2], [0.5, 1, 3]])
B = np.float32([1, 2, 3])


def linear(lib, a, b, symmetric=False):
    a = a + a.T if symmetric else a

    def richardson(matvec, b):
        x = lib.lax.fori_loop(0, 60, lambda _, x: x + (b["x"] - matvec({"x": x})["x"]) / 8, b["x"])
        return {"x": lib.lax.stop_gradient(x)}, 60

    transpose_solve = None if symmetric else richardson
    return lib.lax.custom_linear_solve(
        lambda v: {"x": a @ v["x"]}, {"x": b}, richardson, transpose_solve, symmetric, True
    )


def root(lib, a, b):
    f = lambda x: x**3 + a[0, 0] * x - b

    def newton(f, x):
        return lib.lax.stop_gradient(lib.lax.fori_loop(0, 12, lambda _, x: x - f(x) / (3 * x * x + a[0, 0]), x)), 12.0

    return lib.lax.custom_root(f, b, newton, lambda g, y: y / g(lib.lax.full_like(y, 1)), has_aux=True)


solvers = pytest.mark.parametrize("solver", [linear, functools.partial(linear, symmetric=True), root])


@solvers
def test_derivatives(solver):
    with cotan.enable_x64():
        f = cotan.jit(lambda a, b: solver(cotan, a, b)[0])
        check_grads(f, (np.float64(A), np.float64(B)), order=2)


@solvers
def test_values_batches_and_gradients_of_batches(solver):
    def f(lib, a, b):
        a, b = lib.device_put((a, b))
        each = lib.vmap(functools.partial(solver, lib), (0, None))
        loss = lambda a, b: lib.tree.leaves(each(lib.lax.stack([a, a + 0.5]), b))[0].sum()
        return solver(lib, a, b)[0], lib.value_and_grad(loss, (0, 1))(a, b)

    check(f, A, B, tol=1e-4)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lib: lib.lax.custom_linear_solve(lambda x: x, B, lambda f, b: [b]),
        lambda lib: lib.lax.custom_linear_solve(lambda x: x, B, lambda f, b: b[:2]),
        lambda lib: lib.grad(lambda b: lib.lax.custom_linear_solve(lambda x: x, b, lambda f, b: b))(1.0),
        lambda lib: lib.lax.custom_root(lambda x: (x, x), 0.0, lambda f, x: x, lambda g, y: y),
        lambda lib: lib.lax.custom_root(lambda x: x, 0.0, lambda f, x: x, lambda g, y: (y, y)),
    ],
)
def test_mistakes(mistake):
    check_error(mistake)
