"""Iterative solvers and minimisation, against direct solutions and JAX."""

import functools

import numpy as np
import pytest
from matrices import normal, positive
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import numpy as jnp
from cotan.scipy.optimize import minimize
from cotan.scipy.sparse import linalg
from cotan.test_util import check_grads

SOLVERS = {
    "cg": linalg.cg,
    "bicgstab": linalg.bicgstab,
    "gmres": functools.partial(linalg.gmres, restart=4),
    "incremental": functools.partial(linalg.gmres, solve_method="incremental"),
}


def system(name, dtype):
    a = positive(8, 8, dtype=dtype)
    return a if name == "cg" else a + normal(8, 8, dtype=dtype) / 4, normal(8, dtype=dtype)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_solutions(name, dtype):
    a, b = system(name, dtype)
    solve = cotan.jit(lambda a, b: SOLVERS[name](a, b, M=lambda x: x / jnp.diag(a).real)[0])
    assert_close(solve(a, b), np.linalg.solve(a, b), 1e-4)
    assert_close(solve(a, 0 * b), 0 * b)
    assert_close(solve(np.eye(8, dtype=dtype), b), b)


@pytest.mark.parametrize("name, options", [("cg", {}), ("bicgstab", {}), ("gmres", {"restart": 2})])
def test_unfinished_iterates_match(name, options):
    a, b = system(name, "f4")
    check(
        lambda library, a, b: getattr(library.scipy.sparse.linalg, name)(a, b, b, maxiter=2, **options), a, b, tol=1e-4
    )


@pytest.mark.parametrize("name", SOLVERS)
def test_pytrees_batches_and_derivatives(name):
    def solve(shift, b):
        apply = lambda x: {"u": (3 + shift) * x["u"] + x["v"], "v": x["u"].sum() + 4 * x["v"]}
        return SOLVERS[name](apply, {"u": b, "v": b[0]}, tol=1e-12)[0]["u"]

    with x64():
        bs = jnp.asarray(normal(2, 3, dtype="f8"))
        check_grads(solve, (0.5, bs[0]), 1)
        assert_close(cotan.vmap(solve, (None, 0))(0.5, bs), np.stack([solve(0.5, b) for b in bs]), 1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda L, a: L.cg(a[:2], a[0]),
        lambda L, a: L.cg(a, a[0], a),
        lambda L, a: L.cg([1], a),
        lambda L, a: L.gmres(a, a[0], solve_method="x"),
    ],
)
def test_solver_errors(function):
    check_error(lambda library, a: function(library.scipy.sparse.linalg, a), normal(3, 3))


def rosenbrock(x, scale=100.0):
    return jnp.sum(scale * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("method", ["BFGS", "l-bfgs-experimental-do-not-rely-on-this"])
def test_minimize(method):
    with x64():
        result = cotan.vmap(lambda x: minimize(rosenbrock, x, (100.0,), method=method, tol=1e-8))(
            normal(3, 2, dtype="f8")
        )
        assert result.success.all() and (result.nfev < 100).all()
        assert_close(result.x, np.ones((3, 2)), 1e-6)


def test_minimize_in_single_precision_with_a_large_value():
    a = positive(6, 6)
    result = minimize(lambda x: 1000 + (x - 1) @ a @ (x - 1), np.zeros(6), method="BFGS")
    assert result.success
    assert_close(result.x, np.ones(6, "f4"))


@pytest.mark.parametrize(
    "function, options, status",
    [
        (rosenbrock, {"maxiter": 2}, 1),
        (jnp.sum, {}, 5),
        (lambda x: x.sum() * np.nan, {}, 3),
        (lambda x: (x - jnp.log(x)).sum(), {}, 0),
    ],
)
def test_minimize_says_why_it_stopped(function, options, status):
    result = minimize(function, np.full(2, 30.0), method="BFGS", options=options)
    assert result.status == status and result.success == (status == 0)
