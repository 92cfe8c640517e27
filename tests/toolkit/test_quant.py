"""Quantised products against NumPy's integers."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from aliased import run_aliased
from meshes import numbers

import cotan
from cotan import lax
from cotan import numpy as jnp
from cotan.toolkit import quant
from cotan.toolkit.quant import Context, DotGeneral, DotGeneralRaw, IntNumerics, LocalQ, Tensor

MATMUL = ((1,), (0,)), ((), ())
A, W, G = numbers(6, 16), numbers(16, 8, seed=1), numbers(6, 8, seed=2)
INT8 = Tensor(IntNumerics(8))
CONTEXT = Context(cotan.random.key(0))
# Subscripts, shapes, and the same product as dimension numbers.
PRODUCTS = [
    ("ik,kj->ij", (6, 16), (16, 8), MATMUL),
    ("k,k->", (9,), (9,), (((0,), (0,)), ((), ()))),
    ("i,j->ij", (4,), (6,), (((), ()), ((), ()))),
    ("kibl,ljbkm->bijm", (3, 4, 2, 5), (5, 6, 2, 3, 2), (((3, 0), (0, 3)), ((2,), (2,)))),
    ("cikb,bjkc->bcij", (3, 4, 5, 2), (2, 6, 5, 3), (((2,), (2,)), ((3, 0), (0, 3)))),
]


def rounded(x, axes, bits=8, zero=True, keep_max=False, po2=False, bound=None):
    """The grid's values, and the scale."""
    edge = 2.0 ** (bits - 1) - 0.5 * zero
    bound = np.abs(x).max(axes, keepdims=True) if bound is None else np.float32(bound)
    scale = np.float32(edge - 0.5 * keep_max) / np.where(bound == 0, np.float32(1), bound)
    scale = 2 ** np.floor(np.log2(scale)) if po2 else scale
    clipped = np.clip(x * scale, 0.5 - edge, edge - 0.5)
    return np.rint(clipped) if zero else np.floor(clipped) + 0.5, scale


def faked(x, axes, **options):
    q, scale = rounded(x, axes, **options)
    return q.astype(np.float64) / scale


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


def forward(tensor, **options):
    return quant.make_dot_general(DotGeneral(DotGeneralRaw(tensor, tensor, **options)))


def gradients(cfg, a=A, w=W, g=G, dims=MATMUL, context=CONTEXT):
    return cotan.vjp(lambda a, w: quant.make_dot_general(cfg)(a, w, dims, context=context), a, w)[1](g)


@pytest.mark.parametrize(
    ("tensor", "options"),
    [
        *[(Tensor(IntNumerics(bits)), {"bits": bits, "zero": bits > 1}) for bits in (1, 2, 4, 8, 12, 22)],
        (Tensor(IntNumerics(4, preserve_zero=False)), {"bits": 4, "zero": False}),
        (Tensor(IntNumerics(8, preserve_max_val=True)), {"keep_max": True}),
        (Tensor(IntNumerics(8), po2_scale=True), {"po2": True}),
        (Tensor(IntNumerics(8), quant.ConstantCalibration(1.5)), {"bound": 1.5}),
    ],
)
def test_numerics(tensor, options):
    a = A * np.float32([[0], [1], [1], [10], [0.01], [1]])
    np.testing.assert_array_equal(quant.quantize(a, [1], tensor).value, rounded(a, 1, **options)[0])
    expected = faked(a, 1, **options) @ faked(W, 0, **options)
    close(forward(tensor)(a, W, MATMUL), expected)
    close(cotan.jit(forward(tensor), static_argnums=2)(a, W, MATMUL), expected)
    close(quant.make_fake_quant(tensor, [1])(a), faked(a, 1, **options))


def test_ties_go_to_even():
    tensor = Tensor(IntNumerics(8), quant.ConstantCalibration(127.5))
    assert quant.quantize(jnp.array([0.5, 1.5, 2.5, -2.5, 300]), [0], tensor).value.tolist() == [0, 2, 2, -2, 127]


@pytest.mark.parametrize(("subscripts", "left", "right", "dims"), PRODUCTS)
@pytest.mark.parametrize("use_fwd_quant", [False, True])
def test_every_layout_forward_and_backward(subscripts, left, right, dims, use_fwd_quant):
    (l, r), out = subscripts.partition("->")[0].split(","), subscripts.partition("->")[2]
    a, w = numbers(*left), numbers(*right, seed=1)
    backward = DotGeneralRaw(rhs=Tensor(use_fwd_quant=use_fwd_quant))
    cfg = DotGeneral(DotGeneralRaw(INT8, INT8), backward, backward)
    fake_a, fake_w = faked(a, dims[0][0]), faked(w, dims[0][1])
    result = quant.make_dot_general(cfg)(a, w, dims)
    close(result, np.einsum(subscripts, fake_a, fake_w))
    g = numbers(*result.shape, seed=2)
    da, dw = gradients(cfg, a, w, g, dims)
    close(da, np.einsum(f"{out},{r}->{l}", g, fake_w if use_fwd_quant else w))
    close(dw, np.einsum(f"{out},{l}->{r}", g, fake_a if use_fwd_quant else a))


@pytest.mark.parametrize("slices", [1, 2])
def test_quantised_gradients(slices):
    backward = DotGeneralRaw(Tensor(IntNumerics(4)), INT8, local_aqt=LocalQ(slices) if slices > 1 else None)
    da, dw = cotan.jit(gradients, static_argnums=0)(DotGeneral(dlhs=backward, drhs=backward))
    close(da, sum(faked(g, 1, bits=4) @ faked(w, 1).T for g, w in zip(*[np.split(x, slices, 1) for x in (G, W)])))
    close(dw, sum(faked(a, 0).T @ faked(g, 0, bits=4) for g, a in zip(*[np.split(x, slices) for x in (G, A)])))


def test_the_forward_integers_are_reused_with_their_scale_in_the_cotangent():
    cfg = quant.fully_quantized(use_fwd_quant=True, use_stochastic_rounding=False)
    q, scale = rounded(W, 0)
    close(gradients(cfg)[0], faked(G * (1 / scale), 1) @ q.T)
    local = replace(cfg, dlhs=replace(cfg.dlhs, local_aqt=LocalQ(2)))
    close(gradients(local)[0], np.hstack([faked(g, 1) for g in np.split(G * (1 / scale), 2, 1)]) @ q.T)


def test_the_gradient_stops_outside_the_clip_only_when_asked():
    for clip in (False, True):
        tensor = Tensor(IntNumerics(8, clip_gradient=clip), quant.ConstantCalibration(1.0))
        passes = (np.abs(A) * 127.5 <= 127) | (not clip)
        close(gradients(DotGeneral(DotGeneralRaw(tensor)))[0], G @ W.T * passes)
        close(cotan.grad(lambda x: quant.make_fake_quant(tensor)(x).sum())(A), passes)
    largest_kept = Tensor(IntNumerics(8, preserve_max_val=True, clip_gradient=True))
    assert cotan.grad(lambda x: quant.make_fake_quant(largest_kept, [1])(x).sum())(numbers(500, 3)).all()


def test_stochastic_rounding_is_unbiased_and_independent_for_each_operand():
    noisy = Tensor(IntNumerics(4, stochastic_rounding=True), quant.ConstantCalibration(7.5))
    x = jnp.full((1, 40_000), 2.3)
    values = np.asarray(quant.quantize(x, [1], noisy, CONTEXT).value)
    assert set(values.ravel()) == {2, 3} and abs(values.mean() - 2.3) < 0.01
    # With shared noise the mean square would be 2.3² + 0.21.
    square = forward(noisy)(x, x, (((1,), (1,)), ((), ())), context=CONTEXT) / x.size
    assert abs(square.item() - 2.3**2) < 0.04


def test_the_presets():
    def noise(cfg):
        return [
            getattr(x.numerics, "stochastic_rounding", None) for raw in vars(cfg).values() for x in (raw.lhs, raw.rhs)
        ]

    assert noise(quant.fully_quantized()) == [False, False, True, True, True, True]
    assert noise(quant.config_v4()) == [False, False, True, False, None, None]
    keys = cotan.random.split(cotan.random.key(1), 300)
    da, dw = cotan.vmap(lambda key: gradients(quant.fully_quantized(), context=Context(key)))(keys)
    assert da.std(0).min() > 0
    np.testing.assert_allclose(da.mean(0), G @ W.T, rtol=0.01, atol=0.03)
    np.testing.assert_allclose(dw.mean(0), A.T @ G, rtol=0.01, atol=0.03)
    close(gradients(quant.config_v4())[1], A.T @ G)


def test_no_bits_means_floats_and_never_an_integer_accumulator():
    for cfg in (None, quant.fully_quantized(None, None), quant.config_v4(None, None)):
        close(quant.make_dot_general(cfg)(A, W, MATMUL, context=CONTEXT), A @ W)
        close(gradients(cfg)[0], G @ W.T)
    with pytest.raises(ValueError, match="int32 accumulator"):
        DotGeneralRaw(INT8, Tensor(), jnp.int32)


def test_dtypes_and_preferred_element_type():
    product, (a, w) = forward(INT8), (jnp.asarray(x, jnp.bfloat16) for x in (A, W))
    assert product(a, w, MATMUL).dtype == jnp.bfloat16
    assert product(A, W, MATMUL, preferred_element_type=jnp.float16).dtype == jnp.float16
    wide = product(a, w, MATMUL, preferred_element_type=jnp.float32)
    close(wide, faked(np.float32(a), 1) @ faked(np.float32(w), 0))
    assert [x.dtype for x in gradients(quant.config_v4(), a, W)] == [jnp.bfloat16, jnp.float32]
    close(forward(INT8, dg_accumulator_dtype=jnp.float32)(A, W, MATMUL), product(A, W, MATMUL))


def test_the_product_is_of_bytes_into_int32():
    (line,) = [x for x in str(cotan.make_jaxpr(quant.q_matmul_int8)(A, W)).splitlines() if "= dot_general" in x]
    assert "i32[6,8]" in line
    close(quant.q_matmul_int8(A[None], W)[0], faked(A, 1, keep_max=True) @ faked(W, 0, keep_max=True))


def test_extremes():
    ones = jnp.ones((1, 140_000))  # its sum of 127² would pass 2³¹
    np.testing.assert_allclose(quant.q_matmul_int8(ones, ones.T), 140_000, rtol=1e-3)
    assert np.isfinite(quant.q_matmul_int8(A * 1e-42, W)).all()
    np.testing.assert_allclose(quant.q_matmul_int8(A * 1e-25, W * 1e25), quant.q_matmul_int8(A, W), atol=0.1)
    assert np.isnan(quant.q_matmul_int8(jnp.asarray(A).at[0, 0].set(np.nan), W)).all(1).tolist() == [1] + [0] * 5
    assert quant.q_matmul_int8(A[:, :0], W[:0]).tolist() == np.zeros((6, 8)).tolist()


def test_a_stored_operand_gives_the_same_product_and_the_other_gradient():
    product, stored = forward(INT8), quant.quantize(W, [0])
    np.testing.assert_array_equal(product(A, stored, MATMUL), product(A, W, MATMUL))
    close(cotan.grad(lambda a: (product(a, stored, MATMUL) * G).sum())(A), G @ faked(W, 0).T)
    close(quant.make_dot_general(None)(A, stored, MATMUL), A @ faked(W, 0))


def test_a_format_of_the_users_own():
    class Signs(quant.QNumerics):
        def scaled_bound(self):
            return 1.0

        def round(self, scaled, context):
            return lax.sign(scaled) * context.train_step

    found = forward(Tensor(Signs(), quant.ConstantCalibration(1)))(A, W, MATMUL, context=Context(train_step=3))
    close(found, 9 * np.sign(A) @ np.sign(W))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: IntNumerics(23), ValueError, "from 1 to 22"),
        (lambda: IntNumerics(1, preserve_zero=True), ValueError, "only zero"),
        (lambda: quant.ConstantCalibration(0), ValueError, "positive"),
        (lambda: DotGeneral(DotGeneralRaw(local_aqt=LocalQ(2))), ValueError, "backward"),
        (lambda: gradients(DotGeneral(dlhs=DotGeneralRaw(INT8, local_aqt=LocalQ(3)))), ValueError, "size 8"),
        (lambda: gradients(quant.config_v4(), context=Context()), ValueError, "needs a key"),
        (lambda: forward(INT8)(A, quant.quantize(W, [1]), MATMUL), ValueError, "varies along"),
        (lambda: forward(INT8)(A.astype(int), W, MATMUL), TypeError, "real floats"),
        (lambda: forward(INT8)(A, A, MATMUL), TypeError, "contracting"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_flax_layers():
    run_aliased(Path(__file__).parent / "flax_layers.py")


def test_flax_is_imported_only_for_the_layers_which_refuse_jax():
    source = """
import sys
from cotan.toolkit import checkpoints, data, losses, monitor, optimizers, partitioning, quant, utils
assert not {"flax", "jax", "optax", "torch"} & set(sys.modules)
layer = quant.QDense(2)
import jax
layer.init(jax.random.key(0), jax.numpy.ones((1, 2)))
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "RuntimeError: Flax is running on JAX" in done.stderr


def test_fake_quantisation_clips_an_infinity():
    fake = quant.make_fake_quant(
        quant.Tensor(quant.IntNumerics(8, preserve_max_val=True), quant.ConstantCalibration(2))
    )
    np.testing.assert_allclose(fake(np.float32([np.inf, -np.inf, 9])), [2, -2, 2], rtol=1e-6)
