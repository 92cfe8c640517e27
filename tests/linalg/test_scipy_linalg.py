"""`scipy.linalg` against JAX and SciPy."""

import numpy as np
import pytest
import scipy.linalg
from matrices import adjoint, normal, positive, slow, well_conditioned
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import numpy as jnp
from cotan.scipy import linalg
from cotan.test_util import check_grads

CASES = {
    "cholesky": lambda L, a, p: (
        [L.cho_solve(L.cho_factor(p, lower), a[:, :2]) for lower in (False, True)] + [L.cholesky(p)]
    ),
    "lu": lambda L, a, p: [L.lu(a), L.lu(a[:3], permute_l=True), L.lu(a[:, :3]), L.det(a), L.inv(a)],
    "lu_solve": lambda L, a, p: [L.lu_solve(L.lu_factor(a), p[0], trans) for trans in range(3)],
    "solve": lambda L, a, p: [L.solve(a, p), L.solve(p, a, assume_a="pos"), L.solve(p, a[0], True, assume_a="her")],
    "solve_triangular": lambda L, a, p: [L.solve_triangular(p, a[0], trans, trans == 1) for trans in ("N", 1, "C")],
    "qr": lambda L, a, p: [L.qr(a[:, :3], mode=mode, pivoting=mode == "r") for mode in ("full", "r", "economic")],
    "qr_multiply": lambda L, a, p: [
        L.qr_multiply(a[:, :3], p, conjugate=True),
        L.qr_multiply(a[:, :3], p[0, :3], "left", True),
    ],
    "spectra": lambda L, a, p: [L.svd(a), L.eigh(p), L.eigh(p, eigvals_only=True)],
    "eigh_tridiagonal": lambda L, a, p: L.eigh_tridiagonal(
        p.diagonal(), a[0, 1:], eigvals_only=True, select="i", select_range=(1, 2)
    ),
    "schur": lambda L, a, p: [L.schur(a), L.schur(a, "complex"), L.rsf2csf(*L.schur(a)), L.hessenberg(a, calc_q=True)],
    "polar": lambda L, a, p: [L.polar(a), L.polar(a[:2], "left"), L.polar(a[:2], method="svd")],
    "expm": lambda L, a, p: [L.expm(a * 4), L.expm(a * 1e-3), L.expm(a * 1e7), L.expm_frechet(a, p)],
    "functions": lambda L, a, p: [L.sqrtm(p + a / 2), L.funm(a, lambda x: x**3, disp=False)],
    "sylvester": lambda L, a, p: [L.solve_sylvester(a, 5 * p[:2, :2], a[:, :2], method=m) for m in ("schur", "eigen")],
}
V = np.float32([2, 3, 5, 7, 11, 13])
MATRICES = [
    *[(name, (n,)) for name in ("hilbert", "invhilbert", "pascal", "invpascal", "helmert", "dft") for n in (1, 5)],
    *[(name, (4, kind)) for name in ("pascal", "invpascal") for kind in ("lower", "upper")],
    *[
        (name, (V[:n],))
        for name in ("companion", "fiedler_companion", "circulant", "fiedler", "hankel")
        for n in (2, 3, 5, 6)
    ],
    *[("convolution_matrix", (V[:4], n, mode)) for n in (2, 7) for mode in ("full", "same", "valid")],
    ("hadamard", (8,)),
    ("helmert", (3, True)),
    ("dft", (4, "sqrtn")),
    ("toeplitz", (V + 1j,)),
    ("toeplitz", (V, V[1:3])),
    ("hankel", (V[:2], V)),
    ("leslie", (V, V[1:])),
    ("block_diag", (V, normal(2, 3), V[0])),
    ("block_diag", ()),
]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("n, dtype", [(4, "f8"), slow(4, "c16"), slow(10, "f8")])
def test_against_jax(name, n, dtype):
    with x64():
        args = well_conditioned(n, n, dtype=dtype), positive(n, n, dtype=dtype)
        check(lambda library, *args: CASES[name](library.scipy.linalg, *args), *args, tol=1e-8)


@pytest.mark.parametrize("name, args", MATRICES)
def test_special_matrices(name, args):
    ours = getattr(linalg, name)(*args)
    assert_close(ours, getattr(scipy.linalg, name)(*args).astype(ours.dtype))


def test_special_matrices_take_batches():
    def matrices(library, v):
        L = library.scipy.linalg
        return (
            L.toeplitz(v, v[0]),
            L.hankel(v),
            L.circulant(v),
            L.companion(v),
            L.fiedler_companion(v),
            L.leslie(v, v[0, 1:]),
        )

    check(matrices, np.arange(1, 9, dtype=np.int32).reshape(2, 4))


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_tridiagonal_eigenvectors(dtype):
    d, e = normal(6).astype(dtype), normal(5, dtype=dtype)
    w, v = cotan.jit(linalg.eigh_tridiagonal)(d, e)
    assert_close((v * w) @ adjoint(v), np.diag(d) + np.diag(e, 1) + np.diag(e.conj(), -1))


@pytest.mark.parametrize("holder", [list, np.array, cotan.numpy.array])
def test_tridiagonal_range_in_an_array(holder):
    d, e = normal(6), normal(5)

    def selected(ends):
        ends = holder(ends)
        return cotan.jit(lambda d, e: linalg.eigh_tridiagonal(d, e, select="i", select_range=ends))(d, e)

    values, vectors = scipy.linalg.eigh_tridiagonal(d, e, select="i", select_range=(1, 3))
    w, v = selected([1, 3])
    assert_close(w, values)
    assert_close(abs(v), abs(vectors))
    for ends in [1], [1, 2, 3], [3, 1], [-1, 2], [1, 6]:
        with pytest.raises(ValueError, match="two ascending positions below 6"):
            selected(ends)


@pytest.mark.parametrize("assume_a", ["sym", "her", "pos"])
def test_solve_reads_one_triangle(assume_a):
    a, b = np.triu(positive(4, 4, dtype="c8")), normal(4, dtype="c8")
    assert_close(linalg.solve(a, b, assume_a=assume_a), scipy.linalg.solve(a, b, assume_a=assume_a))


def test_expm_of_a_batch_with_different_norms():
    a = normal(3, 4, 4) * np.float32([0, 1, 5])[:, None, None]
    expected = scipy.linalg.expm(a.astype("f8")).astype("f4")
    for run in linalg.expm, cotan.jit(linalg.expm), cotan.vmap(linalg.expm):
        assert_close(run(a), expected, 1e-4)


def test_sqrtm_of_singular_matrices():
    assert_close(linalg.sqrtm(np.diag(np.float32([0, 0, 4]))), np.diag(np.complex64([0, 0, 2])))
    assert not np.isfinite(linalg.sqrtm(np.eye(2, k=1))).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda a: linalg.expm(3 * a),
        lambda a: linalg.solve(a @ a.T, a[0], assume_a="pos"),
        lambda a: linalg.lu_solve(linalg.lu_factor(a), a[0], 1),
        lambda a: [abs(x) for x in linalg.eigh_tridiagonal(a[0], a[1, 1:])],
        lambda a: linalg.polar(a),
    ],
)
def test_derivatives(function):
    with x64():
        check_grads(function, (jnp.asarray(well_conditioned(3, 3, dtype="f8")),), 2, eps=1e-6)


def test_a_batch_of_vectors_is_deprecated():
    with pytest.warns(FutureWarning, match="batched 1D"):
        assert linalg.solve_triangular(positive(2, 3, 3), normal(2, 3)).shape == (2, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda L, a: L.solve(a, a, assume_a="banded"),
        lambda L, a: L.solve_triangular(a, a, trans=5),
        lambda L, a: L.qr(a, mode="raw"),
        lambda L, a: L.eigh(a, a),
        lambda L, a: L.eigh_tridiagonal(a[0], a[0]),
        lambda L, a: L.expm(a[0]),
        lambda L, a: L.schur(a[:2]),
        lambda L, a: L.polar(a, "top"),
        lambda L, a: L.solve_sylvester(a, a, a[:2]),
        lambda L, a: L.block_diag(a[None]),
        lambda L, a: L.companion(a[0, :1]),
        lambda L, a: L.leslie(a[0], a[0]),
        lambda L, a: L.hadamard(3),
    ],
)
def test_errors(function):
    check_error(lambda library, a: function(library.scipy.linalg, a), normal(3, 3))
