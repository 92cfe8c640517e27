"""`numpy.linalg` against JAX, NumPy and finite differences."""

import numpy as np
import pytest
from matrices import normal, positive, slow, well_conditioned
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import numpy as jnp
from cotan.test_util import check_grads

MATRIX_ORDERS = None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf
OF_SQUARE = {
    "solve": lambda L, a: [L.solve(a, a[..., :2]), L.solve(a, a.reshape(-1)[: a.shape[-1]])],
    "inv": lambda L, a: L.inv(a),
    "det": lambda L, a: [L.det(a), L.slogdet(a)],
    "cholesky": lambda L, a: L.cholesky(a @ a.swapaxes(-1, -2).conj(), upper=True),
    "eigh": lambda L, a: [L.eigh(a, "U", symmetrize_input=False), L.eigvalsh(a)],
    "eig": lambda L, a: [L.eig(a), L.eigvals(a)],
    "hermitian": lambda L, a: [L.svd(a, hermitian=True), L.pinv(a + a.swapaxes(-1, -2).conj(), hermitian=True)],
    "matrix_power": lambda L, a: [L.matrix_power(a, n) for n in (-2, 0, 1, 5)],
    "cond": lambda L, a: [L.cond(a, p) for p in (None, -2, 1, "fro")],
}
OF_ANY = {
    "qr": lambda L, a: [L.qr(a, mode) for mode in ("reduced", "complete", "r", "raw")],
    "svd": lambda L, a: [
        L.svd(a),
        L.svdvals(a),
        L.pinv(a),
        L.pinv(a, 0.6),
        L.matrix_rank(a),
        L.matrix_rank(a, tol=1.5),
    ],
    "matrix norms": lambda L, a: (
        [L.norm(a, order, (-1, 0), keepdims=True) for order in MATRIX_ORDERS] + [L.matrix_norm(a)]
    ),
    "vector norms": lambda L, a: (
        [L.norm(a, p, 0) for p in (None, 0, 1, -1, 3, np.inf, -np.inf)]
        + [L.norm(a), L.vector_norm(a, ord=1, keepdims=True)]
    ),
    "views": lambda L, a: [L.diagonal(a, offset=1), L.trace(a), L.vecdot(a, a), L.matmul(a, L.matrix_transpose(a))],
}
A, V = well_conditioned(3, 3), normal(3)


def compare(function, *args, tol=None):
    check(lambda library, *args: function(library.numpy.linalg, *args), *args, tol=tol)


@pytest.mark.parametrize("name", OF_SQUARE)
@pytest.mark.parametrize("shape, dtype", [((2, 2), "f8"), slow((2, 3, 3), "c16"), ((2, 10, 10), "f8")])
def test_square(name, shape, dtype):
    with x64():
        compare(OF_SQUARE[name], well_conditioned(*shape, dtype=dtype), tol=1e-9)


@pytest.mark.parametrize("name", OF_ANY)
@pytest.mark.parametrize("shape, dtype", [((5, 3), "f4"), slow((2, 3, 4), "c8")])
def test_any_shape(name, shape, dtype):
    compare(OF_ANY[name], well_conditioned(*shape, dtype=dtype), tol=1e-4)


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda L, a, b: L.solve(a, b), (A, normal(2, 4, 3, 2))),
        (lambda L, a, b: L.solve(a, b), (well_conditioned(2, 1, 3, 3), normal(4, 3, 2))),
        (lambda L, a: [L.inv(a), L.det(a), L.norm(a), L.matrix_power(a, 3)], (np.int32([[1, 2], [3, 5]]),)),
        (lambda L, a: [L.inv(a), L.det(a), L.slogdet(a), L.pinv(a), L.norm(a), L.eigh(a)], (normal(0, 0),)),
        (lambda L, a: [L.det(a), L.slogdet(a), L.matrix_rank(a), L.pinv(a)], (np.ones((4, 4), "f4"),)),
        (lambda L, a: [L.det(a), L.slogdet(a, method="qr")], (well_conditioned(3, 5, 5),)),
        (
            lambda L, a, b: [L.lstsq(a, b), L.lstsq(a, b[:, 0], 0.6), L.lstsq(a.T, b[:3])],
            (well_conditioned(5, 3), normal(5, 2)),
        ),
        (lambda L, a, v: [L.multi_dot([v, a, a[:, :2], a[:2], v]), L.multi_dot([a, a]), L.tensordot(a, a)], (A, V)),
        (lambda L, a, v: [L.cross(a, v), L.outer(v, v), L.matrix_rank(v)], (A, V)),
        (
            lambda L, a: [L.tensorinv(a), L.tensorsolve(a.transpose(2, 0, 1), a[..., 0], (0,))],
            (positive(6, 6).reshape(2, 3, 6),),
        ),
    ],
)
def test_cases(function, args):
    compare(function, *args, tol=1e-4)


@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda a: jnp.linalg.solve(a, a[0]), (3, 3)),
        (jnp.linalg.inv, (2, 9, 9)),
        (jnp.linalg.det, (4, 4)),
        (jnp.linalg.slogdet, (2, 3, 3)),
        (jnp.linalg.eigvalsh, (3, 3)),
        (jnp.linalg.pinv, (4, 2)),
        (jnp.linalg.pinv, (2, 4)),
        (lambda a: jnp.linalg.lstsq(a[:, 1:], a[:, 0])[:2], (5, 3)),
    ],
)
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_derivatives(function, shape, dtype):
    with x64():
        check_grads(function, (jnp.asarray(well_conditioned(*shape, dtype=dtype)),), 2, eps=1e-6)


@pytest.mark.parametrize("column", [0, 2, 4])
def test_det_has_derivatives_where_it_is_zero(column):
    with x64():
        check_grads(jnp.linalg.det, (jnp.asarray(normal(5, 5, dtype="f8")).at[:, column].set(0),), 2, eps=1e-4)


def test_det_and_its_gradient_at_the_edges():
    assert_close(cotan.grad(jnp.linalg.det)(np.eye(4, k=1, dtype="f4")), -np.eye(4, k=-3, dtype="f4"))
    assert_close(cotan.grad(jnp.linalg.det)(np.zeros((4, 4), "f4")), np.zeros((4, 4), "f4"))
    assert_close(jnp.linalg.det(np.diag(np.float32([1e30, 1e30, -1e-30, 1e-30]))), np.float32(-1), 1e-4)


def test_lstsq_has_a_gradient_at_equal_singular_values():
    gradient = cotan.grad(lambda a: jnp.linalg.lstsq(a, V)[0].sum())(np.eye(3, dtype="f4"))
    assert_close(gradient, -np.outer(np.ones_like(V), V))


def test_as_numpy_does():
    a, tall = np.diag(np.float32([100, 10, 0.5])), well_conditioned(5, 3)
    assert jnp.linalg.matrix_rank(a, rtol=0.05) == np.linalg.matrix_rank(a, rtol=0.05) == 2
    assert jnp.linalg.cond(0 * a) == np.inf
    for m in tall, tall[:3]:
        assert_close(jnp.linalg.lstsq(m, m[:, 0] ** 2, numpy_resid=True)[1], np.linalg.lstsq(m, m[:, 0] ** 2)[1])
    z = normal(4, 4, dtype="c8")
    cotan.tree.map(assert_close, tuple(jnp.linalg.slogdet(z, method="qr")), tuple(np.linalg.slogdet(z)))


def test_small_systems_compile_to_plain_arithmetic():
    from cotan.lax.linalg import lu_p

    expansion = cotan.make_jaxpr(lu_p.expand)(normal(4, 4))
    assert not {"foreign_call", "gather", "dynamic_slice", "scan"} & {eqn.primitive.name for eqn in expansion.eqns}


@pytest.mark.parametrize(
    "function",
    [
        lambda L: L.solve(A[:2], V),
        lambda L: L.solve(A, A[:2]),
        lambda L: L.solve(V, V),
        lambda L: L.solve(A, [1.0, 2.0, 3.0]),
        lambda L: L.inv(A[:2]),
        lambda L: L.det(V),
        lambda L: L.slogdet(A, method="svd"),
        lambda L: L.qr(A, "thin"),
        lambda L: L.eigh(A, "X"),
        lambda L: L.norm(V, "fro"),
        lambda L: L.norm(A, 3),
        lambda L: L.norm(A[None], 1),
        lambda L: L.cond(V),
        lambda L: L.matrix_power(A[:2], 2),
        lambda L: L.matrix_power(A, 0.5),
        lambda L: L.lstsq(A, V[:2]),
        lambda L: L.multi_dot([A, V, A]),
        lambda L: L.cross(V[:2], V[:2]),
        lambda L: L.outer(A, V),
        lambda L: L.tensorinv(A[:2], 1),
        lambda L: L.pinv(A, 0.1, rcond=0.1),
    ],
)
def test_errors(function):
    check_error(lambda library: function(library.numpy.linalg))


def test_vector_norm_takes_an_array_of_axes():
    assert jnp.linalg.vector_norm(np.ones((2, 2), np.float32), axis=np.array([0, 1])) == 2
