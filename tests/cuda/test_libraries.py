"""The work that NVIDIA's libraries do, against the same program on the CPU."""

import functools

import numpy as np
import pytest
import simulated_gpu
from numpy.testing import assert_allclose
from simulated_gpu import IS_REAL, only_simulated

import cotan as jax
import cotan.numpy as jnp
from cotan import lax
from cotan.lax._attention import fused_attention
from cotan.sharding import PartitionSpec as P

linalg = jnp.linalg


def normal(*shape, dtype="float32"):
    rng = np.random.default_rng(sum(shape))
    value = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    return (3 * value if "int" in dtype else value).astype(jnp.dtype(dtype))


def check(function, *args, uses=(), tolerance=1e-4, on_cpu=None):
    """Three calls, of which the later replay a graph. `uses` has parts of the names of functions that must run."""
    with jax.enable_x64(any(x.dtype in ("float64", "complex128") for x in args)):
        expected = jax.tree.leaves((on_cpu or function)(*map(jnp.asarray, args)))
        with simulated_gpu.gpus() as [gpu]:
            jitted = jax.jit(function)
            for found in [jitted(*args) for _ in range(3)]:
                for ours, theirs in zip(jax.tree.leaves(found), expected, strict=True):
                    assert (ours.device, ours.dtype, ours.shape) == (gpu, theirs.dtype, theirs.shape)
                    ours, theirs = (np.asarray(x).astype(complex) for x in (ours, theirs))
                    assert_allclose(ours, theirs, 0, tolerance * np.nan_to_num(abs(theirs)).max(initial=0))
            for name in () if IS_REAL else [uses] if isinstance(uses, str) else uses:
                assert any(name in called for called in simulated_gpu.driver.machine.calls), name


@pytest.mark.parametrize(
    ("dtype", "options", "compute", "tolerance"),
    [
        ("float32", {}, "32F_FAST_TF32", 3e-3),
        ("float32", {"precision": "highest"}, "COMPUTE_32F", 1e-6),
        ("float64", {}, "COMPUTE_64F", 1e-13),
        ("bfloat16", {}, "COMPUTE_32F", 1e-2),
        ("bfloat16", {"preferred_element_type": np.float32}, "COMPUTE_32F", 1e-5),
        ("float16", {}, "COMPUTE_32F", 2e-3),
        ("int8", {"preferred_element_type": np.int32}, "COMPUTE_32I", 0),
        ("complex64", {"precision": "highest"}, "COMPUTE_32F", 1e-5),
    ],
)
def test_products_follow_their_types_and_precision(dtype, options, compute, tolerance):
    a, b = normal(96, 64, dtype=dtype), normal(64, 80, dtype=dtype)
    check(functools.partial(jnp.matmul, **options), a, b, uses=compute, tolerance=tolerance)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a.mT @ b,
        lambda a, b: a[:, 1:, 3:] @ b[:, :50, 3:].mT,
        lambda a, b: a[1] @ b + a,
        lambda a, b: jnp.einsum("bij,bkj->kbi", a, b),
    ],
)
def test_products_of_views(product):
    with jax.default_matmul_precision("highest"):
        check(product, normal(3, 72, 72), normal(3, 72, 72)[::-1], uses="cublasLtMatmul")


def test_a_batch_of_more_products_than_cublas_takes():
    a = np.resize(normal(7, 17, 17), (2**16, 17, 17))
    with simulated_gpu.gpus():
        found = jnp.matmul(a, a.mT, precision="highest")
        assert_allclose(np.asarray(found)[::4369], a[::4369] @ a[::4369].mT, atol=1e-4)


CONVOLUTIONS = [
    ((2, 4, 9, 8), (6, 4, 3, 3), (1, 1), "SAME", {}),
    ((2, 4, 8, 9), (6, 4, 3, 2), (2, 3), "SAME", {}),
    ((2, 4, 11), (6, 2, 3), (2,), [(3, -1)], {"feature_group_count": 2, "rhs_dilation": (2,)}),
    ((2, 4, 5, 4), (6, 2, 3, 3), (1, 1), [(4, 0), (-1, 2)], {"feature_group_count": 2, "lhs_dilation": (2, 3)}),
    ((4, 2, 7), (6, 2, 2), (1,), "VALID", {"batch_group_count": 2}),
    ((1, 5, 4, 6, 2), (2, 2, 2, 2, 3), (1, 2, 1), "SAME", {"dimension_numbers": ("NDHWC", "DHWIO", "NDHWC")}),
]


def with_gradients(function):
    def run(*args):
        out, backward = jax.vjp(function, *args)
        return out, backward(out)

    return run


@pytest.mark.parametrize(("lhs", "rhs", "strides", "padding", "options"), CONVOLUTIONS)
def test_convolutions_and_their_gradients(lhs, rhs, strides, padding, options):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, precision="highest", **options)

    uses = ["conv_", "without TENSOR_CORE", *["conv_fprop", "conv_dgrad", "conv_wgrad"] * (strides == (2, 3))]
    check(with_gradients(convolve), normal(*lhs), normal(*rhs), uses=uses)


@pytest.mark.parametrize("seed", [*range(6), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100)]])
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups, by_batch = int(rng.integers(1, 3)), int(rng.integers(1, 3)), rng.random() < 0.3
    image, kernel, strides, spacing, spread = (rng.integers(1, top, rank).tolist() for top in (8, 4, 3, 3, 3))
    options = {"batch_group_count" if by_batch else "feature_group_count": groups, "precision": "highest"}
    padding = [(low, max(high, -low)) for low, high in rng.integers(-1, 5, (rank, 2)).tolist()]

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, spacing, spread, **options)

    check(with_gradients(convolve), normal(4, 3 if by_batch else 3 * groups, *image), normal(2 * groups, 3, *kernel))


@only_simulated
def test_a_convolution_that_cudnn_refuses_is_generated():
    x, w = normal(1, 2, 6), normal(3, 2, 2)
    expected = lax.conv(x, w, (1,), "VALID")
    with simulated_gpu.gpus():
        simulated_gpu.driver.machine.refused["conv_fprop"] = True
        assert_allclose(lax.conv(x, w, (1,), "VALID"), expected, atol=1e-5)
        assert not simulated_gpu.driver.machine.calls["conv_fprop"]


@pytest.mark.parametrize(
    ("dtype", "causal", "shared", "width", "uses"),
    [("bfloat16", True, 4, 16, "sdpa_backward"), ("float16", False, 2, 8, "sdpa"), ("float32", True, 1, 5, ())],
)
def test_fused_attention_and_its_gradients(dtype, causal, shared, width, uses):
    def plain(*args):
        q, k, v = (jnp.repeat(x.astype("float32"), 4 // x.shape[2], 2) for x in args)
        scores = jnp.where(np.tri(10, dtype=bool) | (not causal), 0.3 * jnp.einsum("bqhd,bkhd->bhqk", q, k), -np.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).astype(dtype)

    def fused(*args):
        return jax.vmap(lambda *args: fused_attention(*args, 0.3, causal))(*[x[None] for x in args])[0]

    key = normal(2, 10, shared, width, dtype=dtype)
    args = normal(2, 10, 4, width, dtype=dtype), key[::-1], key[:, ::-1]
    check(with_gradients(fused), *args, uses=uses, tolerance=3e-2, on_cpu=with_gradients(plain))


@pytest.mark.parametrize(
    ("transform", "dtype"),
    [
        (jnp.fft.fft, "complex64"),
        (jnp.fft.ifftn, "complex128"),
        (jnp.fft.rfft2, "float32"),
        (jnp.fft.irfft, "complex64"),
        (functools.partial(jnp.fft.irfftn, s=(3, 6, 9)), "complex128"),
        (jax.grad(lambda x: abs(jnp.fft.rfft(x, axis=1)).sum()), "float64"),
    ],
)
def test_fourier_transforms(transform, dtype):
    check(transform, normal(3, 6, 5, dtype=dtype), uses="cufftXtExec")


def positive(a):
    return a @ a.conj().mT + 9 * jnp.eye(a.shape[-2], dtype=a.dtype)


def svd(a, full=False):
    u, s, vh = linalg.svd(a, full_matrices=full)
    return s, (u[:, : len(s)] * s) @ vh[: len(s)], u.conj().T @ u, vh @ vh.conj().T


def eigh(a):
    w, v = linalg.eigh(positive(a))
    return w, (v * w) @ v.conj().T


def eig(a):
    w, v = linalg.eig(a[:, :10])
    return jnp.sort(abs(w)), a[:, :10] @ v - v * w + 1


def tridiagonal_solve(a, n):
    return lax.linalg.tridiagonal_solve(a[0, :n], a[1, :n] + 4, a[2, :n], a[3:6, :n].T)


FACTORISATIONS = {
    "potrf": lambda a: (linalg.cholesky(positive(a)), linalg.cholesky(-positive(a))),
    "getrf": lambda a: (lax.linalg.lu(a), linalg.det(positive(jnp.stack([a, 2 * a])) / 30)),
    "trsm": lambda a: linalg.solve(positive(a), a),
    "trsv": lambda a: linalg.solve(positive(a), a[:, 0]),
    "geqrf": lambda a: (linalg.qr(a), linalg.qr(a.T, "complete")),
    "mqr": lambda a: lax.linalg.ormqr(*(lambda h, taus: (h.T, taus))(*linalg.qr(a.T, "raw")), a.T),
    "evd": eigh,
    "trd": lambda a: lax.linalg.tridiagonal(positive(a))[1:],
    "gesvd": lambda a: (svd(a), svd(a.T), svd(a, True), linalg.svdvals(a), linalg.svdvals(a.T)),
    "geev": eig,
    "gtsv2": lambda a: (tridiagonal_solve(a, 10), tridiagonal_solve(a, 2)),
    "syevd": lambda a: jax.scipy.linalg.eigh_tridiagonal(a[0].real, a[1, 1:].real, eigvals_only=True),
}


@pytest.mark.parametrize("routine", FACTORISATIONS)
@pytest.mark.parametrize(
    "dtype", ["float32", *[pytest.param(x, marks=pytest.mark.slow) for x in ("float64", "complex64", "complex128")]]
)
def test_factorisations(routine, dtype):
    with jax.default_matmul_precision("highest"):
        check(FACTORISATIONS[routine], normal(10, 14, dtype=dtype), uses=routine, tolerance=2e-4)


def test_a_factorisation_that_the_libraries_lack_is_refused():
    with simulated_gpu.gpus(), pytest.raises(NotImplementedError, match="(?s)schur.*device_put"):
        jax.scipy.linalg.schur(normal(10, 10))


@only_simulated
def test_a_library_that_is_out_of_memory_says_so():
    with simulated_gpu.gpus(), pytest.raises(jax.errors.JaxRuntimeError, match="cufftCreate.*MEM_FRACTION"):
        simulated_gpu.driver.machine.refused["cufftCreate"] = 2
        jnp.fft.fft(normal(8, dtype="complex64"))


BLOCKS = np.arange(2 * 2 * 4, dtype="f4").reshape(2, 2, 4) - 3  # the block of device (i, j) is a row


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda x: lax.psum(x, "i"), lambda b: b.sum(0, keepdims=True)),
        (lambda x: lax.psum(x.astype("int16"), ("i", "j")), lambda b: b.sum((0, 1))),
        (lambda x: lax.psum(x * 1j, "j").imag, lambda b: b.sum(1, keepdims=True)),
        (lambda x: lax.pmax(jnp.sqrt(x), "j"), lambda b: np.where(b < 0, np.nan, abs(b) ** 0.5).max(1, keepdims=True)),
        (lambda x: lax.all_gather(x, "j")[0], lambda b: b[:, :1]),
        (lambda x: jnp.tile(lax.psum_scatter(x, "j", tiled=True), 2), lambda b: np.tile(b.sum(1).reshape(2, 2, 2), 2)),
        (
            lambda x: lax.all_to_all(x, "j", 0, 0, tiled=True),
            lambda b: b.reshape(2, 2, 2, 2).swapaxes(1, 2).reshape(2, 2, 4),
        ),
        (lambda x: lax.ppermute(x, "i", [(0, 1)]), lambda b: np.stack([0 * b[0], b[0]])),
        (
            lambda x: lax.while_loop(lambda x: lax.psum(x.sum(), ("i", "j")) < 200, lambda x: 2 * x, x),
            lambda b: 4 * b,
        ),
    ],
)
def test_collectives(collective, expected):
    with simulated_gpu.gpus(4) as gpus:
        mesh, spec = jax.sharding.Mesh(np.reshape(gpus, (2, 2)), ("i", "j")), P(("i", "j"))
        function = jax.jit(jax.shard_map(collective, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
        for _ in range(2):
            found = function(BLOCKS.ravel())
            assert_allclose(
                np.reshape(np.asarray(found), (2, 2, 4)), np.broadcast_to(expected(BLOCKS), (2, 2, 4)), 1e-6
            )
        assert [shard.data.device for shard in found.addressable_shards] == gpus


def test_a_data_parallel_step():
    gradient = jax.jit(jax.grad(lambda p, x: (jnp.tanh(x @ p[0] + p[1]) ** 2).mean()))
    params, x = (normal(6, 5), normal(5)), normal(8, 6)
    expected = jax.device_get(gradient(params, x))
    with simulated_gpu.gpus(2) as gpus, jax.default_matmul_precision("highest"):
        rows = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(gpus, "rows"), P("rows")))
        for ours, theirs in zip(gradient(jax.device_put(params), rows), expected):
            assert ours.devices() == set(gpus)
            assert_allclose(ours + 0, theirs, atol=1e-5)
