"""`lax.linalg` against JAX, finite differences and loops. Sizes lie on both sides of the limit for inline code."""

import itertools

import numpy as np
import pytest
from matrices import adjoint, normal, positive, slow, well_conditioned
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import numpy as jnp
from cotan.lax import linalg
from cotan.test_util import check_grads

SQUARE = {
    "cholesky": (lambda L, a: L.cholesky(a), positive),
    "cholesky of a triangle": (
        lambda L, a: L.cholesky(a * np.tri(a.shape[-1], dtype=a.dtype), symmetrize_input=False),
        positive,
    ),
    "eigh": (lambda L, a: L.eigh(a), positive),
    "eigh of a triangle": (lambda L, a: L.eigh(a, lower=False, symmetrize_input=False), well_conditioned),
    "eig": (lambda L, a: L.eig(a), well_conditioned),
    "eigenvalues": (lambda L, a: L.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False), normal),
    "schur": (lambda L, a: L.schur(a), normal),
    "schur form": (lambda L, a: L.schur(a, compute_schur_vectors=False), normal),
    "hessenberg": (lambda L, a: L.hessenberg(a), normal),
    "tridiagonal": (lambda L, a: L.tridiagonal(a), normal),
    "upper tridiagonal": (lambda L, a: L.tridiagonal(a, lower=False), normal),
}
RECTANGULAR = {
    "lu": lambda L, a: L.lu(a),
    "qr": lambda L, a: L.qr(a),
    "thin qr": lambda L, a: L.qr(a, full_matrices=False),
    "pivoted qr": lambda L, a: L.qr(a, pivoting=True),
    "svd": lambda L, a: L.svd(a),
    "thin svd": lambda L, a: L.svd(a, full_matrices=False),
    "svd by qr": lambda L, a: L.svd(a, algorithm=L.SvdAlgorithm.QR),
    "singular values": lambda L, a: L.svd(a, compute_uv=False),
}
WIDE = np.float64, np.complex128


def compare(function, *args, tol=1e-9):
    with x64():
        check(lambda library, *args: function(library.lax.linalg, *args), *args, tol=tol)


@pytest.mark.parametrize("name", SQUARE)
@pytest.mark.parametrize(
    "shape, dtype",
    [slow((1, 1), "f8"), slow((4, 4), "c16"), ((2, 3, 3), "f8"), slow((11, 11), "f8"), ((2, 10, 10), "c16")],
)
def test_square(name, shape, dtype):
    function, make = SQUARE[name]
    compare(function, make(*shape, dtype=dtype))


@pytest.mark.parametrize("name", RECTANGULAR)
@pytest.mark.parametrize(
    "shape, dtype",
    [
        slow((1, 1), "f8"),
        slow((5, 3), "c16"),
        ((2, 1, 3, 5), "f8"),
        slow((12, 9), "f8"),
        ((2, 9, 12), "c16"),
        ((0, 3), "f8"),
        ((3, 0), "f8"),
    ],
)
def test_rectangular(name, shape, dtype):
    if (name, shape) == ("pivoted qr", (0, 3)):  # JAX's order of the columns is not a permutation here.
        assert linalg.qr(normal(*shape), pivoting=True)[2].tolist() == [0, 1, 2]
    else:
        compare(RECTANGULAR[name], normal(*shape, dtype=dtype))


@pytest.mark.parametrize("shape", [(4, 4), (260, 9, 9), (300, 3, 3), (150, 150), (0, 2, 2), (0, 0)])
def test_single_precision(shape):
    def residuals(a, p):
        (factors, _, order), root, (q, r), (u, s, vh), (v, w) = (
            linalg.lu(a),
            linalg.cholesky(p),
            linalg.qr(a),
            linalg.svd(a),
            linalg.eigh(p),
        )
        lu = (jnp.tril(factors, -1) + jnp.eye(shape[-1])) @ jnp.triu(factors) - jnp.take_along_axis(
            a, order[..., None], -2
        )
        return lu, root @ root.mT - p, q @ r - a, (u * s[..., None, :]) @ vh - a, (v * w[..., None, :]) @ v.mT - p

    for run in residuals, cotan.jit(residuals):
        for residual in run(well_conditioned(*shape), positive(*shape)):
            assert_close(residual, np.zeros(shape, np.float32), 5e-5)


@pytest.mark.parametrize("n, k, dtype", [(3, 2, "c16"), (10, 1, "f8"), slow(10, 1, "c16"), (10, 4, "f8")])
def test_triangular_solve(n, k, dtype):
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    options = [dict(zip(names, flags)) for flags in itertools.product([False, True], repeat=5)]

    def solves(L, a, b):
        return [L.triangular_solve(a, b if option["left_side"] else b.T, **option) for option in options]

    compare(solves, normal(n, n, dtype=dtype) + 3 * np.eye(n), normal(n, k, dtype=dtype))


@pytest.mark.parametrize("dtype", WIDE)
def test_other_primitives(dtype):
    a, c, taus = normal(2, 5, 3, dtype=dtype), normal(2, 5, 5, dtype=dtype), normal(2, 3, dtype=dtype)
    compare(lambda L, a, taus: [L.householder_product(a, taus[:, :k]) for k in (2, 3)], a, taus)
    for left, transpose in itertools.product([False, True], repeat=2):
        compare(lambda L, *args: L.ormqr(*args, left=left, transpose=transpose), a, taus, c)
    for perturb in False, True:
        compare(lambda L, *args: L.tridiagonal_solve(*args, perturb_singular=perturb), *normal(3, 2, 5, dtype=dtype), a)
    compare(lambda L, a: L.qdwh(a)[:2], a[0])


def test_real_primitives():
    r, w = np.linalg.cholesky(positive(5, 5, dtype="f8")).T, normal(5, dtype="f8")
    compare(lambda L, r, w: L.cholesky_update(r, w), r, w)
    compare(lambda L, r: L.symmetric_product(r[:, :2], r, alpha=2.0, beta=3.0, symmetrize_output=True), r)
    for size in 4, 12:
        pivots = np.random.default_rng(0).integers(np.arange(size), size + 1, (2, size), np.int32)
        compare(lambda L, pivots: L.lu_pivots_to_permutation(pivots, size + 1), pivots)


def _invariant_svd(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return s, (u * np.arange(s.size)) @ vh, abs(u), abs(vh)


DIFFERENTIABLE = {
    "cholesky": (linalg.cholesky, positive, (3, 3)),
    "lu": (lambda a: linalg.lu(a)[0], well_conditioned, (3, 3)),
    "tall lu": (lambda a: linalg.lu(a)[0], well_conditioned, (4, 2)),
    "wide lu": (lambda a: linalg.lu(a)[0], well_conditioned, (2, 9, 10)),
    "tall qr": (linalg.qr, well_conditioned, (4, 2)),
    "wide qr": (lambda a: linalg.qr(a, pivoting=True)[:2], well_conditioned, (2, 4)),
    "eigh": (lambda a: [abs(x) for x in linalg.eigh(a)], positive, (3, 3)),
    "eig": (lambda a: linalg.eig(a, enable_eigvec_derivs=True), well_conditioned, (3, 3)),
    "tall svd": (_invariant_svd, well_conditioned, (4, 3)),
    "wide svd": (_invariant_svd, well_conditioned, (2, 4)),
    "singular values": (lambda a: linalg.svd(a, compute_uv=False), well_conditioned, (3, 4)),
    "left solve": (lambda a: linalg.triangular_solve(a, a * a, left_side=True, conjugate_a=True), positive, (3, 3)),
    "right solve": (
        lambda a: linalg.triangular_solve(a, a[:2], lower=True, transpose_a=True, unit_diagonal=True),
        positive,
        (3, 3),
    ),
    "tridiagonal solve": (lambda a: linalg.tridiagonal_solve(a[0], a[1] + 5, a[2], a[:, :2]), normal, (4, 4)),
    "householder product": (lambda a: linalg.householder_product(a, a[0, :2]), normal, (4, 3)),
    "ormqr": (lambda a: linalg.ormqr(a, a[0], a.T, left=False), normal, (3, 2)),
    "symmetric product": (lambda a: linalg.symmetric_product(a, a, beta=2.0), normal, (3, 3)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", WIDE)
def test_derivatives(name, dtype):
    function, make, shape = DIFFERENTIABLE[name]
    with x64():
        check_grads(function, (jnp.asarray(make(*shape, dtype=dtype)),), 2, eps=1e-6)


def test_derivative_of_cholesky_update():
    with x64():
        check_grads(lambda a: linalg.cholesky_update(jnp.triu(a), a[0]), (jnp.asarray(positive(3, 3, dtype="f8")),), 2)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_batching(name):
    function, make, shape = DIFFERENTIABLE[name]
    with x64():
        batch = jnp.asarray(make(2, *shape, dtype="f8"))
        mapped = cotan.vmap(function, in_axes=1)(jnp.moveaxis(batch, 0, 1))
        looped = cotan.tree.map(lambda *xs: np.stack(xs), *map(function, batch))
        cotan.tree.map(assert_close, mapped, looped)


@pytest.mark.parametrize("left_side", [False, True])
def test_one_matrix_with_a_batch_of_right_hand_sides(left_side):
    a, bs = positive(2, 3, 3), normal(2, 3, 3, 4)
    solve = lambda b: linalg.triangular_solve(a, b, left_side=left_side)
    assert_close(cotan.vmap(solve, 3)(bs), np.stack([solve(bs[..., k]) for k in range(4)]))


@pytest.mark.parametrize("n", [3, 40])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_only_the_matrix_that_is_not_finite_gives_nan(n, bad):
    a = positive(2, n, n)
    a[1, 1, 0] = bad
    values = lambda a: [
        linalg.eigh(a)[1],
        linalg.svd(a)[1],
        linalg.eig(a)[0],
        linalg.schur(a)[0],
        linalg.cholesky(a)[:, -1],
    ]
    for result in *values(a), *cotan.jit(values)(a):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()
    assert (np.sort(cotan.jit(linalg.lu)(a)[2]) == np.arange(n)).all()


@pytest.mark.parametrize("n", [3, 12])
def test_degenerate_matrices(n):
    indefinite, unread = (
        np.diag(np.r_[1.0, 0, np.ones(n - 2)]),
        positive(n, n, dtype="f8") + np.triu(np.full((n, n), np.nan), 1),
    )
    compare(lambda L, a: [L.cholesky(a), L.cholesky(-a), L.lu(a), L.lu(0 * a)], indefinite)
    compare(lambda L, a: [L.cholesky(a, symmetrize_input=False), L.eigh(a, symmetrize_input=False)], unread)
    compare(lambda L, a: L.triangular_solve(a, np.ones((2, n)), lower=True), unread)
    compare(lambda L, d: L.tridiagonal_solve(d, d, d, d[:, None] + 1), np.zeros(n))


def test_perturbing_a_singular_system_finds_its_null_vector():
    ones = np.ones(2, np.float32)
    x = linalg.tridiagonal_solve(ones, ones, ones, np.float32([[1], [0]]), perturb_singular=True)
    assert_close(x / x[0], np.float32([[1], [-1]]))


def test_half_precision_and_subsets():
    a = positive(4, 4)
    for run in linalg.cholesky, cotan.jit(linalg.cholesky):
        assert_close(run(a.astype(np.float16)), np.linalg.cholesky(a).astype(np.float16))
    assert_close(linalg.eigh(a, subset_by_index=(1, 3))[1], np.linalg.eigvalsh(a)[1:3])
    u, s, vh = linalg.svd(a, full_matrices=False, subset_by_index=(0, 2))
    assert_close(adjoint(u) @ a @ adjoint(vh), np.diag(np.linalg.svdvals(a)[:2]))


def test_a_matrix_beyond_lapack_is_refused():
    with pytest.raises(ValueError, match="LAPACK can index"):
        cotan.eval_shape(linalg.eigh, cotan.ShapeDtypeStruct((40_000, 40_000), np.float32))


@pytest.mark.parametrize(
    "function",
    [
        lambda L, a: L.cholesky(a[:2]),
        lambda L, a: L.cholesky(a[:2], symmetrize_input=False),
        lambda L, a: L.lu(a[0]),
        lambda L, a: L.lu(a.astype(np.int32)),
        lambda L, a: L.eig(a[:2]),
        lambda L, a: L.triangular_solve(a, a[:2], left_side=True),
        lambda L, a: L.triangular_solve(a, a[None]),
        lambda L, a: L.triangular_solve(a, a.astype(np.complex64)),
        lambda L, a: L.householder_product(a[:2], a[0]),
        lambda L, a: L.ormqr(a, a[0], a[:2]),
        lambda L, a: L.tridiagonal_solve(a[0], a[0], a[0, :2], a),
        lambda L, a: L.lu_pivots_to_permutation(np.arange(3, dtype=np.int32), 2),
        lambda L, a: L.schur(a, sort_eig_vals=True),
    ],
)
def test_errors(function):
    check_error(lambda library, a: function(library.lax.linalg, a), normal(3, 3))
