"""The toolkit's kernels and Pallas on a GPU, against the CPU, which other tests compare with JAX."""

import numpy as np
import pytest
import simulated_gpu
from pallas_programs import PROGRAMS, normal

import cotan as jax
from cotan.nn import _strip_attention
from cotan.toolkit import kernels


def check(function, *args, tolerance=2e-4):
    expected = jax.tree.leaves(jax.jit(function)(*args))
    with simulated_gpu.gpus() as [gpu]:
        for ours, theirs in zip(jax.tree.leaves(jax.jit(function)(*args)), expected, strict=True):
            assert (ours.device, ours.dtype) == (gpu, theirs.dtype)
            np.testing.assert_allclose(*(np.asarray(x).astype("f") for x in (ours, theirs)), tolerance, tolerance)


def with_gradients(function):
    def both(*args):
        out, pull_back = jax.vjp(function, *args)
        return out, pull_back(out)

    return both


@pytest.mark.parametrize("name", PROGRAMS)
def test_pallas(name):
    function, args = PROGRAMS[name][0](jax)
    check(function, *args)


def test_the_gradient_of_a_pallas_call():
    function, args = PROGRAMS["softmax"][0](jax)
    check(with_gradients(function), *args)


SHAPE, SIZES = (21, 21), kernels.BlockSizes(8, 8)
SEGMENTS = np.arange(21)[None] // 9
MASK = kernels.MultiHeadMask([kernels.CausalMask(SHAPE), kernels.FullMask(SHAPE)]) & kernels.LocalMask(SHAPE, (3, 2))
QKV = [normal(3, 1, 2, 21, 4)[n] for n in range(3)]
TURNED = [x.swapaxes(1, 2) for x in QKV]
ROWS = [normal(5, 37), normal(37), normal(37)[::-1]]


def efficient(*args):
    options = {"dropout_rate": 0.2, "dropout_rng": jax.random.key(0), "query_chunk_size": 8, "key_chunk_size": 4}
    return kernels.efficient_attention(*args, **options)


KERNELS = {
    "efficient": (efficient, [*TURNED, normal(1, 21)]),
    "short": (lambda *qkv: kernels.mha(*qkv, SEGMENTS), TURNED),
    "flash": (lambda *xs: kernels.flash_attention(*xs, SEGMENTS, 0.5, True, block_sizes=SIZES), [*QKV, normal(*SHAPE)]),
    "splash": (jax.vmap(kernels.make_splash_mha(MASK, SIZES, 2.0)), QKV),
    "layer_norm": (kernels.layer_norm, ROWS),
    "rms_norm": (kernels.rms_norm, ROWS),
    "softmax": (kernels.softmax, ROWS[:1]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_and_their_gradients(name, monkeypatch):
    monkeypatch.setattr(_strip_attention, "_SCORES_AT_ONCE", 500)  # so that there are several strips
    function, args = KERNELS[name]
    check(with_gradients(function), *args)


def test_long_attention_plans_no_matrix_of_scores():
    x = jax.ShapeDtypeStruct((1, 8192, 16, 64), "float32")
    gradient = jax.grad(lambda *qkv: kernels.efficient_attention(*qkv).sum(), (0, 1, 2))
    with simulated_gpu.gpus():
        assert jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 16 * 8192**2


@pytest.mark.parametrize("window", [None, 2])
def test_attention_asks_cudnn_for_what_it_can_do(window):
    def attention(*qkv):
        return jax.nn.dot_product_attention(*qkv, is_causal=True, local_window_size=window, implementation="cudnn")

    args = [normal(1, 10, 2, 8).astype("float16")] * 3
    check(with_gradients(attention), *args, tolerance=2e-2)
    with simulated_gpu.gpus():
        assert ("fused_attention" in str(jax.make_jaxpr(attention)(*args))) == (window is None)
