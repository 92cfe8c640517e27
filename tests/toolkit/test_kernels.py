"""The kernels and their gradients, against the dense formulas on JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close

import cotan
from cotan.interpreters import mlir
from cotan.nn import _strip_attention
from cotan.nn._tiled_attention import attention_backward_p, attention_p, attention_tangent_p
from cotan.test_util import check_grads
from cotan.toolkit import kernels
from cotan.toolkit.kernels import BlockSizes, CausalMask, FullMask, LocalMask, MultiHeadMask, NumpyMask, SegmentIds

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype("f")


def dense(q, k, v, seen=True, bias=0, scale=1, cap=None):
    """On (..., heads, length, width)."""
    k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = scale * q @ k.mT + bias
    scores = scores if cap is None else cap * jnp.tanh(scores / cap)
    return jax.nn.softmax(jnp.where(seen, scores, -0.7 * np.finfo("f").max)) @ v


def swapped(function):
    return lambda q, k, v, *rest: function(*(x.swapaxes(1, 2) for x in (q, k, v)), *rest).swapaxes(1, 2)


@pytest.fixture(params=["tiles", "strips"])
def passes(request, monkeypatch):
    """Compile attention as the CPU does, and as accelerators do."""
    if request.param == "strips":
        monkeypatch.setattr(_strip_attention, "_SCORES_AT_ONCE", 6000)
        monkeypatch.setattr(_strip_attention, "_FEWEST_ROWS", 8)
        for primitive in attention_p, attention_tangent_p, attention_backward_p:
            monkeypatch.setitem(mlir.lowerings, primitive, primitive.expand_on_accelerator)


def agree(ours, theirs, *args, tol=3e-4):
    def results(lib, function):
        def loss(*args):
            out = function(*args)
            return lib.numpy.sin(out).sum(), out

        return lib.tree.leaves(lib.jit(lib.grad(loss, range(len(args)), has_aux=True))(*args))

    for found, expected in zip(results(cotan, ours), results(jax, theirs), strict=True):
        assert_close(found, expected, tol)


def operands(queries, keys, batch=(2,)):
    return normal(*batch, 4, queries, 8), normal(*batch, 2, keys, 8), normal(*batch, 2, keys, 5)


@pytest.mark.parametrize(
    ("queries", "keys", "chunks", "bias_shape"),
    [
        (9, 9, (1024, 1024), (2, 4, 9, 9)),
        (37, 45, (16, 5), (1, 4, 37, 45)),
        (45, 37, (5, 16), (2, 1, 1, 37)),
        (260, 131, (1024, 1024), (260, 1)),
    ],
)
def test_efficient_attention_with_unequal_chunks_and_uneven_lengths(queries, keys, chunks, bias_shape, passes):
    ours = functools.partial(kernels.efficient_attention, query_chunk_size=chunks[0], key_chunk_size=chunks[1])
    theirs = lambda q, k, v, bias: dense(q, k, v, np.tri(queries, keys, dtype=bool), bias, 8**-0.5)
    agree(swapped(ours), theirs, *operands(queries, keys), normal(*bias_shape))


@pytest.mark.parametrize("length", [11, 150])
def test_mha_with_segments(length):
    ids = np.sort(rng.integers(0, 4, (2, length)))
    seen = (ids[:, None, :, None] == ids[:, None, None]) & np.tri(length, dtype=bool)
    ours = swapped(lambda q, k, v: kernels.mha(q, k, v, ids, 0.5, True))
    agree(ours, lambda q, k, v: dense(q, k, v, seen, scale=0.5), *operands(length, length))


@pytest.mark.parametrize("sizes", [None, BlockSizes(8, 16)])
def test_flash_attention_adds_before_scaling(sizes, passes):
    ids = SegmentIds(rng.integers(0, 4, (2, 30)), np.sort(rng.integers(0, 3, (2, 41))))  # segment 3 sees nothing
    seen = ids.q[:, None, :, None] == ids.kv[:, None, None]
    ours = lambda q, k, v, ab: kernels.flash_attention(q, k, v, ab, ids, sm_scale=0.3, block_sizes=sizes)
    agree(ours, lambda q, k, v, ab: dense(q, k, v, seen, 0.3 * ab, 0.3), *operands(30, 41), normal(2, 4, 30, 41))


def test_dropout_comes_after_the_softmax_and_is_the_same_in_every_pass(passes):
    q, k, _ = operands(40, 40)
    options = {"causal": False, "dropout_rate": 0.25, "dropout_rng": cotan.random.key(1)}
    whole = swapped(functools.partial(kernels.efficient_attention, **options))
    tiled = swapped(functools.partial(kernels.efficient_attention, query_chunk_size=16, key_chunk_size=7, **options))
    identity = np.broadcast_to(np.eye(40, dtype="f"), (2, 2, 40, 40))
    plain, dropped = np.asarray(dense(q, k, identity, scale=8**-0.5)), np.asarray(whole(q, k, identity))
    kept = dropped != 0
    assert abs(kept.mean() - 0.75) < 0.02 and (kept[0, 0] != kept[0, 1]).any() and (kept[0] != kept[1]).any()
    np.testing.assert_allclose(dropped, plain * kept / 0.75, rtol=1e-4)
    theirs = lambda q, k, v: (dense(q, k, identity, scale=8**-0.5) * kept / 0.75) @ jnp.repeat(v, 2, 1)
    args = q, k, normal(2, 2, 40, 3)
    agree(tiled, theirs, *args)
    assert_close(cotan.jit(lambda *xs: cotan.jvp(tiled, xs, xs))(*args)[1], jax.jvp(theirs, args, args)[1], 3e-4)
    np.testing.assert_allclose(
        swapped(functools.partial(kernels.efficient_attention, deterministic=True, **options))(q, k, identity),
        plain,
        rtol=1e-4,
    )


SHAPE = (43, 50)
I, J = np.indices(SHAPE)
RANDOM = (rng.random(SHAPE) < 0.5) & (I != 3) & (J // 16 != 1)
MASKS = {
    "full": (FullMask(SHAPE), I >= 0),
    "causal": (CausalMask(SHAPE, offset=7), J <= I + 7),
    "late causal": (CausalMask(SHAPE, offset=-20), J <= I - 20),
    "local": (LocalMask(SHAPE, (5, 2), 3), (-5 <= J - I - 3) & (J - I - 3 <= 2)),
    "open local": (LocalMask(SHAPE, (4, None)), J - I >= -4),
    "numpy": (NumpyMask(RANDOM), RANDOM),
    "algebra": (
        (CausalMask(SHAPE) & NumpyMask(RANDOM)) | LocalMask(SHAPE, (0, 20), 10),
        ((J <= I) & RANDOM) | ((10 <= J - I) & (J - I <= 30)),
    ),
    "two bands": (LocalMask(SHAPE, (1, 1)) | LocalMask(SHAPE, (0, 0), 4), (abs(J - I) <= 1) | (J - I == 4)),
    "heads": (
        MultiHeadMask([CausalMask(SHAPE), FullMask(SHAPE), NumpyMask(RANDOM), CausalMask(SHAPE)])
        & CausalMask(SHAPE, 9),
        np.stack([J <= I, I >= 0, RANDOM, J <= I]) & (J <= I + 9),
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_slice_and_cut_into_blocks(name):
    mask, expected = MASKS[name]
    assert mask.shape == expected.shape
    for index in (), (slice(2, 30), slice(None, None, -3)), (1, slice(5, 5)), (-1, 2):
        np.testing.assert_array_equal(mask[index], expected[index], strict=True)

    info, expected = kernels.process_mask(mask, (8, 16)), expected.reshape(-1, *SHAPE)
    assert info.block_mask.shape == (len(expected), 6, 4) and info.q_sequence.tolist() == list(range(43))
    places = list(np.ndindex(info.block_mask.shape))
    for n, (h, i, j) in enumerate(places):
        block = expected[h, 8 * i : 8 * i + 8, 16 * j : 16 * j + 16]
        assert info.block_mask[h, i, j] == int(block.any()) + block.all()
        assert info.data_next[h, i, j] == next(p for p in places[n:] + places if info.block_mask[p])[2]
        if info.block_mask[h, i, j] == 1:
            pattern = info.partial_mask_blocks[info.mask_next[h, i, j]]
            np.testing.assert_array_equal(pattern[: len(block), : block.shape[1]], block)
    assert len(np.unique(info.partial_mask_blocks, axis=0)) == len(info.partial_mask_blocks)


def test_a_huge_mask_is_never_evaluated_whole():
    shape = (1 << 17, 1 << 17)
    info = kernels.process_mask(CausalMask(shape) & LocalMask(shape, (256, 256)), (256, 256))
    assert np.count_nonzero(info.block_mask) == 2 * 512 - 1 and len(info.partial_mask_blocks) == 2


@pytest.mark.parametrize("name", MASKS)
def test_splash_attention(name, passes):
    mask, seen = MASKS[name]
    ours = kernels.make_splash_mha(mask, BlockSizes(8, 16), attn_logits_soft_cap=3.0)
    agree(ours, lambda q, k, v: dense(q, k, v, seen, cap=3.0), *operands(*SHAPE, ()))


@pytest.mark.parametrize("name", ["causal", "heads"])
def test_splash_with_one_key_head_segments_and_a_batch(name, passes):
    mask, seen = MASKS[name]
    ids = SegmentIds(np.sort(rng.integers(0, 2, (2, 43))), np.sort(rng.integers(0, 2, (2, 50))))
    seen = seen & (ids.q[:, None, :, None] == ids.kv[:, None, None])
    ours = cotan.vmap(kernels.make_splash_mqa(mask, attn_logits_soft_cap=2.0))
    theirs = lambda q, k, v: dense(q, k[:, None], v[:, None], seen, cap=2.0)
    agree(lambda *args: ours(*args, ids), theirs, normal(2, 4, 43, 8), normal(2, 50, 8), normal(2, 50, 8))


def test_splash_has_second_derivatives():
    with cotan.enable_x64():
        attention = kernels.make_splash_mha(MASKS["algebra"][1], (16, 16), 2.0)
        check_grads(attention, [x.astype("d") for x in operands(*SHAPE, ())], order=2)


def test_hidden_blocks_are_not_read():
    q, k, v = operands(64, 64, ())
    v[:, 48:] = np.nan
    for mask in LocalMask((64, 64), (8, 0)), NumpyMask(np.tri(64, dtype=bool)):
        assert np.isfinite(kernels.make_splash_mha(mask, (16, 16))(q, k, v)[:, :48]).all()


@pytest.mark.parametrize("name", ["efficient", "mha", "splash"])
def test_long_gradients_plan_no_matrix_of_scores(name):
    n = 8192
    x, row = (cotan.ShapeDtypeStruct(shape, "f") for shape in ((1, n, 1, 16), (n,)))
    splash = kernels.make_splash_mha(CausalMask((n, n)) & LocalMask((n, n), (300, 0)))
    attention = {
        "efficient": lambda x, row: kernels.efficient_attention(
            x, x, x, row, dropout_rate=0.1, dropout_rng=cotan.random.key(0)
        ),
        "mha": lambda x, row: kernels.mha(x, x, x, row[None].astype(int)),
        "splash": lambda x, row: splash(*[x[:, :, 0]] * 3),
    }[name]
    compiled = cotan.jit(cotan.grad(lambda *args: attention(*args).sum(), (0, 1))).lower(x, row).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < n * n // 8


@pytest.mark.parametrize("eps", [1e-5, 0.5])
def test_norms_and_their_gradients_use_eps(eps):
    args = normal(3, 5, 37) + 2, normal(37), normal(37)
    layer = lambda x, w, b: (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps) * w + b
    agree(functools.partial(kernels.layer_norm, eps=eps), layer, *args)
    rms = lambda x, w, b: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps) * w + b
    agree(functools.partial(kernels.rms_norm, eps=eps), rms, *args)


def test_softmax_and_narrow_floats():
    agree(kernels.softmax, jax.nn.softmax, 50 * normal(4, 37))
    x = (300 * normal(4, 600)).astype("float16")  # whose squares overflow
    assert_close(kernels.rms_norm(x), (x / np.sqrt(np.square(x, dtype="d").mean(-1, keepdims=True))).astype("float16"))
    q, k, v = (a.astype("bfloat16") for a in operands(130, 130))
    assert_close(kernels.flash_attention(q, k, v), dense(*(a.astype("f") for a in (q, k, v))).astype("bfloat16"))


Q = normal(2, 6, 2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.mha(Q, Q, Q[:, :5]), "v must have k's"),
        (lambda: kernels.mha(Q[0], Q[0], Q[0]), "each needs 4 axes"),
        (lambda: kernels.mha(Q, Q, Q, np.zeros((2, 5), int)), r"segment_ids shape should be \(2, 6\)"),
        (lambda: kernels.efficient_attention(Q, Q, Q, dropout_rate=0.5), "Dropout needs a key"),
        (lambda: kernels.efficient_attention(Q, Q, Q, key_chunk_size=0), "must be positive"),
        (lambda: kernels.make_splash_mha(FullMask((3, 3)))(*[Q[0]] * 3), r"mask has shape \(1, 3, 3\)"),
        (lambda: FullMask((3, 3)) & FullMask((3, 4)), "cannot be combined"),
        (lambda: NumpyMask(np.ones((3, 3))), "matrix of booleans"),
        (lambda: kernels.layer_norm(Q, np.ones(3)), r"weight has shape \(3,\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_splash_function_can_be_an_argument_of_jit():
    attention, q = kernels.make_splash_mqa(kernels.CausalMask((3, 3))), np.eye(3, dtype=np.float32)
    found = cotan.jit(lambda f, q: f(q[None], q, q))(attention, q)
    np.testing.assert_allclose(found, attention(q[None], q, q), rtol=1e-6)


def test_a_mask_is_not_taken_for_a_bias():
    q = np.ones((1, 3, 1, 2), np.float32)
    with pytest.raises(TypeError, match="booleans would hide nothing"):
        kernels.efficient_attention(q, q, q, np.eye(3, dtype=bool))
