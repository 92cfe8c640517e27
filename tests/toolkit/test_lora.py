"""LoRA, against the materialised model. A warning would mean that the sum was formed."""

from pathlib import Path

import numpy as np
import pytest
from aliased import run_aliased

import cotan as jax
import cotan.numpy as jnp
from cotan import lax
from cotan._core.jaxpr import all_equations
from cotan.toolkit.implicit import use_implicit_args
from cotan.toolkit.lora import LoraWeight, XRapTure, XRapTureConfig, merge_parameters

pytestmark = pytest.mark.filterwarnings("error")
rng = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(rng.normal(size=shape), "f")


def weight(*shape, rank=2):
    return LoraWeight(normal(*shape), normal(rank, shape[-1]), normal(*shape[:-1], rank), 3.0)


def close(a, b, tol=2e-4):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    np.testing.assert_allclose(a.astype("f"), b.astype("f"), rtol=tol, atol=tol * max(1, float(jnp.abs(b).max())))


X, SQUARE, IMAGE, ROWS = normal(3, 6), normal(3, 8), normal(2, 7, 7, 4), jnp.array([[0, 5], [5, 2]])


def conv(image, kernel, spec="HWIO", **options):
    return lax.conv_general_dilated(image, kernel, (2, 1), "SAME", dimension_numbers=("NHWC", spec, "NHWC"), **options)


@jax.custom_jvp
def doubled_slope(x, w):
    return x @ w


doubled_slope.defjvp(lambda p, t: (p[0] @ p[1], 2 * (t[0] @ p[1] + (t[1].T @ p[0].T).T)))


@jax.custom_vjp
def tripled_slope(x, w):
    return x @ w


tripled_slope.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (3 * g @ saved[1].T, 3 * saved[0].T @ g))

CASES = {
    "right": ((6, 8), lambda w: X @ w),
    "left": ((6, 8), lambda w: w @ SQUARE.T),
    "both": ((6, 8), lambda w: w @ w.T),
    "vector": ((6, 8), lambda w: X[0] @ w @ SQUARE[0]),
    "transposed": ((8, 6), lambda w: X @ w.T),
    "all summed": ((3, 6), lambda w: jnp.einsum("ij,ij->", X, w)),
    "batched": ((3, 6, 8), lambda w: jnp.einsum("bi,bio->bo", X, w)),
    "heads": ((6, 2, 4), lambda w: jnp.einsum("bi,ihd->bhd", X, w)),
    "from heads": ((2, 4, 6), lambda w: jnp.einsum("bhd,hdo->bo", SQUARE.reshape(3, 2, 4), w)),
    "reshaped": ((6, 8), lambda w: jnp.einsum("bxy,xyhd->bhd", X.reshape(3, 2, 3), w.reshape(2, 3, 2, 4))),
    "broadcast": ((6, 8), lambda w: X[None] @ jnp.broadcast_to(w, (2, 6, 8))),
    "split": ((6, 8), lambda w: sum(X @ part for part in jnp.split(w, 2, 1))),
    "sliced": ((8, 8), lambda w: X @ w[1:7, ::-2]),
    "rows": ((6, 8), lambda w: w[ROWS]),
    "one row": ((6, 8), lambda w: w[3] + w[ROWS[0, 1]]),
    "filled": ((6, 8), lambda w: jnp.take(w, ROWS + 2, 0, mode="fill", fill_value=7)),
    "columns": ((6, 8), lambda w: w[:, ROWS]),
    "elements": ((6, 8), lambda w: w[ROWS, ROWS.T]),
    "conv": ((3, 3, 4, 6), lambda w: conv(IMAGE, w, rhs_dilation=(1, 2))),
    "grouped conv": ((3, 3, 2, 6), lambda w: conv(IMAGE, w, feature_group_count=2)),
    "batch-grouped conv": ((3, 3, 4, 6), lambda w: conv(IMAGE, w, batch_group_count=2)),
    "conv by inputs": ((3, 3, 6, 2), lambda w: conv(IMAGE, w, "HWOI", feature_group_count=2)),
    "permuted conv": ((3, 3, 4, 6), lambda w: conv(IMAGE, w.transpose(3, 2, 0, 1), "OIHW")),
    "jit and remat": ((6, 8), lambda w: jax.checkpoint(jax.jit(lambda w: jnp.tanh(X @ w)))(w)),
    "cond": ((6, 8), lambda w: lax.cond(X[0, 0] > 0, lambda: X @ w, lambda: -X @ w)),
    "scan": ((8, 8), lambda w: lax.scan(lambda x, _: (jnp.tanh(x @ w / 8), x), SQUARE, length=3)[1]),
    "stacked layers": ((3, 8, 8), lambda w: lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), SQUARE, w)[0]),
    "vmap inside": ((3, 6, 8), lambda w: jax.vmap(jnp.matmul)(X, w)),
    "grad inside": ((6, 8), lambda w: jax.grad(lambda x: jnp.sin(x @ w).sum())(X)),
    "custom_jvp": ((6, 8), lambda w: doubled_slope(jnp.tanh(X @ w)[:, :6], w)),
    "custom_vjp": ((6, 8), lambda w: tripled_slope(jnp.tanh(X @ w)[:, :6], w)),
}


@pytest.mark.parametrize("name", CASES)
def test_operations_agree_with_the_materialised_weight(name):
    shape, f = CASES[name]
    w = weight(*shape)
    dense = np.asarray(w.w) + 1.5 * np.asarray(w.b) @ np.asarray(w.a)
    close(use_implicit_args(f)(w), f(jnp.asarray(dense)))
    expected = jax.grad(lambda w: jnp.square(f(w.w + 1.5 * w.b @ w.a)).sum())(w)
    gradient = jax.grad(lambda w: jnp.square(use_implicit_args(f)(w)).sum())
    for found in gradient(w), jax.jit(gradient)(w):
        close(found.a, expected.a), close(found.b, expected.b)
        assert not found.w.any()


@pytest.mark.parametrize("name", ["right", "transposed", "rows", "conv", "jit and remat", "cond", "scan", "custom_jvp"])
def test_nothing_as_large_as_the_weight_is_computed(name):
    shape, f = CASES[name]
    w = weight(*shape)
    loss = lambda a, b: use_implicit_args(f)(LoraWeight(w.w, a, b)).sum()
    for eqn in all_equations(jax.make_jaxpr(jax.grad(loss, (0, 1)))(w.a, w.b).jaxpr):
        if eqn.primitive.name in ("add", "dot_general", "conv_general_dilated", "scatter-add"):
            assert sorted(eqn.outvars[0].aval.shape) != sorted(shape)


def test_casts_and_transposes_stay_lora_weights():
    w = weight(6, 8)
    turned = use_implicit_args(lambda w: w.astype("bfloat16").T)(w)
    assert isinstance(turned, LoraWeight) and (turned.shape, turned.dtype) == ((8, 6), jnp.bfloat16)
    close(turned.materialize(), w.materialize().T.astype("bfloat16"), 3e-2)
    mixed, x = LoraWeight(w.w.astype("bfloat16"), w.a, w.b), X.astype("bfloat16")
    close(use_implicit_args(jnp.matmul)(x, mixed), x @ mixed.materialize(), 3e-2)


def test_vmap_over_adapters():
    w, a, b = normal(6, 8), normal(5, 2, 8), normal(5, 6, 2)
    found = jax.vmap(lambda a, b: use_implicit_args(jnp.matmul)(X, LoraWeight(w, a, b)))(a, b)
    close(found, X @ (w + b @ a / 2))
    close(jax.vmap(use_implicit_args(lambda w: X @ w))(LoraWeight(jnp.stack([w] * 5), a, b)), found)


def test_mismatched_factors_are_refused():
    with pytest.raises(ValueError, match=r"but got w\[6, 8\], a\[6, 2\] and b\[2, 8\]"):
        LoraWeight(normal(6, 8), normal(6, 2), normal(2, 8))


def layer(*shape):
    return {"kernel": normal(*shape) / 3, "bias": normal(shape[-1])}


PARAMS = {"conv": layer(3, 3, 4, 6), "layers": [layer(6, 6), layer(6, 6)], "fixed": layer(6, 6), "head": layer(6, 1)}


def model(params, image):
    x = conv(image, params["conv"]["kernel"]).mean((1, 2))
    for each in *params["layers"], params["fixed"], params["head"]:
        x = jnp.tanh(x) @ each["kernel"] + each["bias"]
    return x


class Momentum:
    def init(self, params):
        return jax.tree.map(jnp.zeros_like, params)

    def update(self, gradients, state, params):
        state = jax.tree.map(lambda m, g: m / 2 + g, state, gradients)
        return jax.tree.map(lambda m, p: -0.05 * (m + 0.01 * p), state, params), state


def adapted(tune_vectors=False):
    config = XRapTureConfig(5, ["head"], ["conv", "layers", "head"], tune_vectors)
    return XRapTure(config).apply_lora(model, PARAMS, Momentum())


@pytest.mark.parametrize("tune_vectors", [False, True])
def test_specs_follow_the_names_and_tune_vectors(tune_vectors):
    specs, vector = adapted(tune_vectors).lora_specs, -int(tune_vectors)
    assert specs["head"] == {"kernel": -1, "bias": -1}
    assert specs["layers"][1] == specs["conv"] == {"kernel": 5, "bias": vector}
    assert specs["fixed"] == {"kernel": 0, "bias": vector}


def test_the_factors_start_as_stated_with_a_key_each():
    lora = adapted()
    first, second = (each["kernel"] for each in lora.lora_parameters["layers"])
    assert not first.b.any() and 0.005 < first.a.std() < 0.02 and not (first.a == second.a).any()
    close(lora.lora_module(lora.lora_parameters, IMAGE), model(PARAMS, IMAGE))
    kernel = lora.lora_parameters["conv"]["kernel"]
    assert (kernel.a.shape, kernel.b.shape) == ((5, 6), (3, 3, 4, 5))
    close(LoraWeight(kernel.w * 0, kernel.a * 0 + 1, kernel.b + 1).materialize(), jnp.ones(kernel.shape))


def test_training_changes_only_what_is_trained_and_merges():
    lora = adapted()
    loss = lambda params: jnp.square(lora.lora_module(params, IMAGE) - 1).mean()

    @jax.jit
    def step(params, state):
        updates, state = lora.lora_tx.update(jax.grad(loss)(params), state, params)
        return jax.tree.map(jnp.add, params, updates), state

    params, state = lora.lora_parameters, lora.lora_opt_state
    assert len(jax.tree.leaves(state)) == 3 * 2 + 2
    assert not jax.grad(loss)(params)["fixed"]["kernel"].any()
    for _ in range(20):
        params, state = step(params, state)
    assert loss(params) < loss(lora.lora_parameters) / 2
    assert params["layers"][0]["kernel"].b.any()
    np.testing.assert_array_equal(params["layers"][0]["kernel"].w, PARAMS["layers"][0]["kernel"])
    jax.tree.map(np.testing.assert_array_equal, params["fixed"], PARAMS["fixed"])
    merged = merge_parameters(params)
    assert jax.tree.structure(merged) == jax.tree.structure(PARAMS)
    assert not any(x.is_deleted() for x in jax.tree.leaves(params))
    close(model(merged, IMAGE), lora.lora_module(params, IMAGE))


def test_names_that_match_nothing_are_refused():
    with pytest.raises(ValueError, match=r"No parameter is named by any of \['q_proj'\].*conv/bias"):
        XRapTure(XRapTureConfig(2, None, ["q_proj"])).apply_lora(model, PARAMS)


def test_flax_modules_train_with_optax():
    run_aliased(Path(__file__).parent / "lora_on_flax.py")


def test_an_adapted_bias_of_two_axes_needs_no_warning():
    bias, x = weight(3, 8), normal(2, 3, 8)
    close(use_implicit_args(lambda b: b * x + b)(bias), bias.materialize() * (x + 1))
