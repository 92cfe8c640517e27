"""Sparse arrays against dense NumPy, SciPy and JAX."""

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse as theirs

import cotan
from cotan import lax
from cotan import numpy as jnp
from cotan.experimental import sparse
from cotan.experimental.sparse import BCOO, BCSR, CSC, CSR, linalg
from cotan.test_util import check_grads

RNG = np.random.default_rng(0)
CUBE, OTHER = (RNG.normal(size=(2, 3, 4, 5)) * (RNG.random((2, 3, 4, 5)) < 0.4)).astype("f")
MATRIX = CUBE[0]
PICKS = np.array([2, 0, 2])


def close(ours, expected, tol=1e-4):
    ours = sparse.todense(ours)
    assert ours.shape == expected.shape
    np.testing.assert_allclose(ours, expected, rtol=tol, atol=tol)


def untidy(dense, **layout):
    """A BCOO array with duplicates and padding."""
    half = BCOO.fromdense(dense / 2, nse=BCOO.fromdense(dense, **layout).nse + 1, **layout)
    return BCOO([np.concatenate([x, x], half.n_batch) for x in (half.data, half.indices)], shape=dense.shape)


FUNCTIONS = {
    "nonlinear": lambda x, y: jnp.sin(x) ** 2 - abs(y),
    "scale": lambda x, y: 2 * x * OTHER[0] / (1 + OTHER**2) + OTHER,
    "multiply": lambda x, y: x * y,
    "mask": lambda x, y: x * jnp.asarray(OTHER > 0) + jnp.where(OTHER[0] < 0, y, 0),
    "outer": lambda x, y: x[:, :1] * y[:1],
    "transpose": lambda x, y: x.transpose(2, 0, 1),
    "reshape": lambda x, y: x.reshape(6, 1, 10).reshape(2, 30),
    "sum": lambda x, y: x.sum((0, 2)) * y.sum(),
    "slice": lambda x, y: x[1:, ::-2, None, 1:4],
    "dynamic": lambda x, y: lax.dynamic_slice(x, (1, -2, 9), (2, 2, 2)),
    "gather": lambda x, y: x[:, PICKS, PICKS],
    "join": lambda x, y: jnp.stack([jnp.concatenate([x, y], 2), jnp.tile(x, 2)]),
    "broadcast": lambda x, y: jnp.broadcast_to(x[:, :1], (2, 3, 4, 5)),
    "dot": lambda x, y: jnp.einsum("abc,abd->acd", x, OTHER) + OTHER[0].T @ y,
    "sparse dot": lambda x, y: jnp.einsum("abc,adc->abd", x, y),
    "convolve": lambda x, y: lax.conv(x, OTHER[:2, :, :2], (2,), "SAME"),
    "scan": lambda x, y: lax.scan(lambda c, row: (c + row @ MATRIX[0], 2 * row), jnp.zeros(4), x)[1],
    "while": lambda x, y: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * 2), (0, x))[1],
    "cond": lambda x, y: lax.cond(y.sum() > 0, lambda: x * 2, cotan.jit(lambda: -x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("n_batch", "n_dense"), [(0, 0), (1, 1), (2, 0), (1, 2)])
def test_sparsify_agrees_with_dense_arrays(name, n_batch, n_dense):
    args = [untidy(x, n_batch=n_batch, n_dense=n_dense) for x in (CUBE, OTHER)]
    function, expected = sparse.sparsify(FUNCTIONS[name]), FUNCTIONS[name](jnp.asarray(CUBE), jnp.asarray(OTHER))
    close(function(*args), expected)
    if n_batch + n_dense == 0:
        close(cotan.jit(function)(*args), expected)


@pytest.mark.parametrize("name", ["nonlinear", "multiply", "gather", "dot", "sparse dot", "convolve"])
def test_gradients_agree_with_dense_arrays_at_the_entries(name):
    def loss(convert, x):
        return sparse.todense(sparse.sparsify(FUNCTIONS[name])(convert(x), convert(OTHER)) ** 2).sum()

    expected = cotan.grad(loss, 1)(jnp.asarray, CUBE) * (CUBE != 0)
    close(cotan.grad(loss, 1)(lambda x: BCOO.fromdense(x, nse=40), CUBE), expected, 1e-3)


@pytest.mark.parametrize("dense", [CUBE != 0, (4 * CUBE).astype("int8"), CUBE * 1j, CUBE * 0, CUBE[:, :, :0]])
def test_other_dtypes_and_empty_arrays(dense):
    for function in (lambda x: x[0] @ x[1].T, lambda x: x[0] @ dense[1].T, lambda x: x.sum(0), lambda x: x.ravel()):
        close(sparse.sparsify(function)(BCOO.fromdense(dense, index_dtype="uint8")), function(jnp.asarray(dense)))


@pytest.mark.parametrize("name", ["BCOO", "BCSR", "COO", "CSR", "CSC"])
def test_formats_match_jax_and_transform(name):
    kind = getattr(sparse, name)
    mat, reference = kind.fromdense(MATRIX, nse=15), getattr(theirs, name).fromdense(MATRIX, nse=15)
    assert repr(mat) == repr(reference)
    for ours, expected in zip(cotan.tree.leaves(mat), jax.tree.leaves(reference), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
    close(mat.T, MATRIX.T)
    close(cotan.jit(lambda x: kind.fromdense(x, nse=15) @ OTHER[0].T)(MATRIX), MATRIX @ OTHER[0].T)
    close(cotan.vmap(lambda v: mat @ v)(OTHER[0]), OTHER[0] @ MATRIX.T)
    close(cotan.vmap(lambda x: kind.fromdense(x, nse=20).todense())(CUBE), CUBE)
    close(cotan.linear_transpose(lambda v: mat @ v, MATRIX[0])(MATRIX[:, 0])[0], MATRIX.T @ MATRIX[:, 0])
    close(sparse.grad(lambda m: (m @ OTHER[0, 0]).sum())(kind.fromdense(MATRIX)), (MATRIX != 0) * OTHER[0, 0])
    check_grads(lambda data, v: mat._replace(data=data) @ v, (mat.data, OTHER[0, 0]), 2, eps=1e-2)


@pytest.mark.parametrize("kind", [BCOO, BCSR])
def test_batches_jacobians_and_large_products(kind):
    close(cotan.vmap(lambda m: 2 * m)(kind.fromdense(CUBE, n_batch=1)), 2 * CUBE)
    expected = np.einsum("ij,jk,k->ijk", np.eye(4), MATRIX != 0, OTHER[0, 0])
    for jacobian in (sparse.jacfwd, sparse.jacrev):
        close(jacobian(lambda m: m @ OTHER[0, 0])(kind.fromdense(MATRIX)), expected)
    large = scipy.sparse.random_array((10**6, 10**6), density=2e-8, dtype="f", rng=0)
    v = RNG.normal(size=10**6).astype("f")
    close(kind.from_scipy_sparse(large) @ v, large @ v)


def test_a_sparse_mask():
    close(untidy(CUBE).astype(bool) * jnp.asarray(OTHER), (CUBE != 0) * OTHER)
    close(BCOO.fromdense(CUBE > 0) * BCOO.fromdense(OTHER), (CUBE > 0) * OTHER)
    close(BCOO.fromdense(CUBE > 0) * 2.5, (CUBE > 0) * 2.5)
    with pytest.raises(NotImplementedError, match="todense"):
        sparse.sparsify(lambda x: jnp.where(OTHER > 0, x, 1))(BCOO.fromdense(CUBE))


def test_storage_operations():
    mat = untidy(CUBE)
    np.testing.assert_array_equal(mat.sum_duplicates().indices, np.argwhere(CUBE))
    close(mat.sort_indices(), CUBE)
    close(sparse.bcoo_extract(mat, OTHER), OTHER * (CUBE != 0))
    close(mat.update_layout(n_batch=1, n_dense=1, on_inefficient=None), CUBE)
    close(BCSR.from_bcoo(untidy(CUBE, n_batch=1)).sum_duplicates(), CUBE)
    where = np.argwhere(MATRIX[:, :4])
    found = sparse.bcoo_dot_general_sampled(MATRIX, OTHER[0].T, where, dimension_numbers=(([1], [0]), ([], [])))
    close(found, (MATRIX @ OTHER[0].T)[tuple(where.T)])
    padded = BCOO(([1.0, np.nan], [[-1, 0], [0, 2]]), shape=(2, 2))
    close(padded @ np.ones(2), np.array([0, 1]))


def test_creation():
    for name in ("bcoo", "bcsr", "coo", "csr", "csc"):
        close(sparse.eye(3, 4, -1, sparse_format=name), np.eye(3, 4, -1))
        close(sparse.empty((3, 4), sparse_format=name), np.zeros((3, 4)))
    ours, expected = (
        module.random_bcoo(library.random.key(0), (2, 3, 4), n_batch=1, dtype="float32")
        for library, module in ((cotan, sparse), (jax, theirs))
    )
    close(ours, expected.todense())


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (NotImplementedError, lambda m: m + 1),
        (NotImplementedError, sparse.sparsify(jnp.cos)),
        (sparse.SparseEfficiencyError, lambda m: m.update_layout(n_batch=1)),
        (ValueError, cotan.vmap(lambda m: m)),
        (ValueError, lambda m: BCOO((m.data[1:], m.indices), shape=m.shape)),
        (TypeError, lambda m: m @ np.ones(3)),
        (TypeError, lambda m: sparse.csr_todense(CSC.fromdense(MATRIX))),
        (cotan.errors.ConcretizationTypeError, cotan.jit(lambda m: m.sum_duplicates())),
    ],
)
def test_bad_input_is_refused(error, call):
    with pytest.raises(error):
        call(BCOO.fromdense(MATRIX))


def test_spsolve_with_pivoting_and_derivatives():
    order = RNG.permutation(30)
    dense = (np.eye(30, k=1) * 2 - np.eye(30, k=-1) * 2.1)[order][:, order].astype("f")
    mat, b = CSR.fromdense(dense), RNG.normal(size=30).astype("f")
    for solve in (linalg.spsolve, cotan.jit(linalg.spsolve)):
        close(solve(mat.data, mat.indices, mat.indptr, b), np.linalg.solve(dense, b))

    def solve(data, b):
        return linalg.spsolve(data, mat.indices, mat.indptr, b)

    close(cotan.jit(cotan.jacrev(solve, 1))(mat.data, b), np.linalg.inv(dense))
    check_grads(solve, (mat.data, b), 1, eps=1e-3, atol=5e-2, rtol=5e-2)


def test_lobpcg_finds_the_largest_eigenvalues():
    dense = np.diag(np.arange(40, dtype="f")) + np.eye(40, k=1, dtype="f") + np.eye(40, k=-1, dtype="f")
    mat = BCOO.fromdense(dense)
    values, vectors, steps = linalg.lobpcg_standard(lambda x: mat @ x, RNG.normal(size=(40, 3)))
    close(values, np.linalg.eigvalsh(dense)[:-4:-1])
    close(mat @ vectors, vectors * values, 1e-2)
    assert steps < 100
