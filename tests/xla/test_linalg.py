"""Factorisations through StableHLO, against LAPACK. Vectors whose signs are free are checked by what they rebuild."""

import numpy as np
import pytest
from on_xla import check
from primitive_checks import sample

import cotan
import cotan.numpy as jnp
import cotan.scipy.linalg
from cotan.lax import linalg

TOLERANCES = {"float32": 2e-4, "complex128": 1e-9}
DTYPES = ["float32", pytest.param("complex128", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def wide_types():
    with cotan.enable_x64(True):
        yield


def adjoint(a):
    return a.conj().mT


def by_svd(a):
    u, s, vh = jnp.linalg.svd(a)
    k = s.shape[-1]
    return s, (u[..., :k] * s[..., None, :]) @ vh[..., :k, :], u @ adjoint(u), vh @ adjoint(vh)


def by_eigh(a):
    v, w = linalg.eigh(a, lower=False, symmetrize_input=False)
    return w, (v * w[..., None, :]) @ adjoint(v)


def solves(a):
    options = [{"lower": True, "left_side": True}, {"transpose_a": True, "conjugate_a": True}, {"unit_diagonal": True}]
    return [linalg.triangular_solve(a / 4 + 3 * jnp.eye(a.shape[-1], dtype=a.dtype), a, **x) for x in options]


SQUARE = {
    "cholesky": lambda a: jnp.linalg.cholesky(a @ adjoint(a) + jnp.eye(a.shape[-1], dtype=a.dtype)),
    "triangular_solve": solves,
    "eigh": by_eigh,
    "eigvalsh": jnp.linalg.eigvalsh,
    "solve": lambda a: (jnp.linalg.solve(a + 4 * jnp.eye(a.shape[-1], dtype=a.dtype), a), jnp.linalg.slogdet(a)),
    "tridiagonal_solve": lambda a: linalg.tridiagonal_solve(a[..., 0], a[..., 1], a[..., 2], a[..., 3:]),
    "ormqr": lambda a: linalg.ormqr(*linalg._qr.geqrf_p.bind(a[..., :3]), a, transpose=True),
    "eigh_tridiagonal": lambda a: cotan.scipy.linalg.eigh_tridiagonal(
        a[0, 0].real, a[0, 1, 1:].real, eigvals_only=True
    ),
}
RECTANGULAR = {"lu": linalg.lu, "qr": lambda a: tuple(map(abs, jnp.linalg.qr(a))), "svd": by_svd}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SQUARE)
def test_square_matrices(name, dtype):
    check(SQUARE[name], sample((2, 9, 9), dtype), tol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(2, 5, 8), *[pytest.param(x, marks=pytest.mark.slow) for x in [(7, 2), (1, 1), (0, 3), (2, 1, 4, 4)]]]
)
@pytest.mark.parametrize("name", RECTANGULAR)
def test_any_matrices(name, shape, dtype):
    check(RECTANGULAR[name], sample(shape, dtype), tol=TOLERANCES[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("function", [linalg.lu, by_svd, lambda a: by_eigh(a[:, :140])])
def test_matrices_wider_than_a_panel(function):
    check(function, sample((140, 150), "float64"), tol=1e-8)


@pytest.mark.slow
def test_singular_huge_and_broken_matrices():
    a = sample((4, 4))
    stack = np.stack([a[:, :1] * a[:1], 0 * a, -np.eye(4, dtype="float32"), np.where(a > 1, np.nan, a)])
    check(lambda a: (by_svd(a), by_eigh(a), jnp.linalg.cholesky(a[1:])), stack, tol=1e-4)
    check(lambda a: [jnp.linalg.svdvals(a * 1e30) / 1e30, jnp.linalg.eigvalsh(a * 1e-30) * 1e30], a, tol=1e-4)


@pytest.mark.slow
def test_gradients():
    def total(a):
        return jnp.linalg.slogdet(a)[1] + jnp.linalg.svdvals(a)[0] + jnp.linalg.cholesky(a @ a.T).sum()

    check(cotan.grad(total), sample((5, 5), "float64"), tol=1e-8)


@pytest.mark.parametrize("name", ["eig", "schur", "hessenberg", "tridiagonal"])
def test_what_needs_lapack_is_named(name):
    lowered = cotan.jit(lambda a: getattr(linalg, name)(a)).lower(sample((3, 3)))
    with pytest.raises(NotImplementedError, match=f"(?s)'{name}' has no lowering.*device_put.*test_linalg.py"):
        lowered.as_text("stablehlo")
