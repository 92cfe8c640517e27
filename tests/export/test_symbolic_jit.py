"""`jit` with `symbolic_shapes`."""

import pickle

import numpy as np
import pytest
from symbolic_checks import assert_close, compilations

import cotan as jax
import cotan.numpy as jnp
from cotan._core.config import interpret
from cotan.errors import InconclusiveDimensionOperation


def normal(*shape):
    return jnp.asarray(np.random.default_rng(sum(shape)).standard_normal(shape, np.float32))


def layer(w, x):
    return jax.nn.relu(x @ w) / x.shape[0]


def transformer_loss(params, tokens):
    batch, length = tokens.shape
    x = params["embedding"][tokens] + jnp.sin(jnp.arange(length)[:, None] / (1.0 + jnp.arange(16)))

    def block(x, w):
        q, k, v = jnp.split((jax.nn.standardize(x) @ w["qkv"]).reshape(batch, length, 6, 8), 3, axis=2)
        x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(batch, length, -1)
        return x + jax.nn.gelu(x @ w["up"]) @ w["up"].T, None

    x, _ = jax.lax.scan(jax.checkpoint(block), x, params["blocks"])
    scores = jax.nn.log_softmax(x[:, :-1] @ params["embedding"].T)
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).sum() / tokens.size


def test_a_transformer_and_its_gradient_compile_once():
    params = {"embedding": normal(11, 16), "blocks": {"qkv": normal(2, 16, 48) / 4, "up": normal(2, 16, 24) / 8}}
    step = jax.jit(jax.value_and_grad(transformer_loss), compiler_options={"symbolic_shapes": (None, "b, n")})
    batches = [np.random.default_rng(0).integers(0, 11, size) for size in [(1, 2), (3, 17), (16, 64), (2, 131), (5, 1)]]
    with compilations() as messages:
        results = [step(params, tokens) for tokens in batches[:-1]]
    assert len(messages) == 1
    for tokens, result in zip(batches, [*results, step(params, batches[-1])]):
        assert_close(result, jax.jit(jax.value_and_grad(transformer_loss))(params, tokens))


TRANSFORMATIONS = {
    "nothing": lambda f: f,
    "grad": lambda f: jax.grad(lambda w, x: jnp.sum(f(w, x)), (0, 1)),
    "second order": lambda f: jax.grad(lambda w, x: jax.grad(lambda w: jnp.sum(f(w, x) ** 2))(w).sum()),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (0, None))(jnp.stack([w, -w]), x),
}
STAGED = {
    "jit": jax.jit,
    "grad of jit": lambda f: jax.grad(lambda w, x: jax.jit(f)(w, x).sum()),
    "symbolic jit": lambda f: jax.jit(f, compiler_options={"symbolic_shapes": ("k, _", "rows, k")}),
    "remat": lambda f: jax.grad(lambda w, x: jax.checkpoint(f)(w, x).sum()),
    "scan": lambda f: lambda w, x: jax.lax.map(lambda w: f(w, x), w[None]),
    "eval_shape": lambda f: lambda w, x: jnp.zeros_like(jax.eval_shape(f, w, x)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS | STAGED)
def test_under_transformations(name):
    transform, w = (TRANSFORMATIONS | STAGED)[name], normal(4, 3)
    function = transform(jax.jit(lambda w, x: layer(w, x), compiler_options={"symbolic_shapes": (None, "b, _")}))
    counts = []
    for size in 5, 1, 33, 5, 1, 5, 1:
        with compilations() as messages:
            found = function(w, normal(size, 4))
        counts.append(len(messages))
        assert_close(found, transform(layer)(w, normal(size, 4)))
    assert name in STAGED or counts[0] == sum(counts) > 0


def test_a_custom_rule_that_uses_a_size_and_a_closure_over_a_tracer():
    def scaled(x, by):
        double = jax.custom_vjp(lambda y: y)
        double.defvjp(lambda y: (y, None), lambda _, g: (g * x.shape[0],))
        return double(x) * by

    def loss(x, by):
        return jax.jit(lambda x: scaled(x, by), compiler_options={"symbolic_shapes": "b"})(x).sum()

    for size in 2, 7:
        assert_close(jax.grad(loss, (0, 1))(jnp.ones(size), 3.0), (jnp.full(size, 3.0 * size), jnp.float32(size)))


def test_pytrees_keywords_statics_and_donation():
    def f(batch, power, scale):
        return {"x": batch["x"] ** power * scale[:, None], "y": batch["y"].sum()}

    specs = ({"x": "b, ...", "y": "2*b"}, None, "b")
    jitted = jax.jit(f, compiler_options={"symbolic_shapes": specs}, static_argnums=1, donate_argnums=0)
    for size in 3, 8, 8, 8:
        batch, scale = {"x": normal(size, 2), "y": normal(2 * size)}, normal(size)
        expected = f(batch, 2, scale)
        assert_close(jitted(batch, 2, scale=scale), expected)
        assert batch["x"].is_deleted()
    assert jitted._cache_size() == 1


def test_the_gradient_of_max_pooling():
    slope = jax.grad(lambda x: jnp.sum(jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2, 2), (2, 2)) ** 2))
    jitted = jax.jit(slope, compiler_options={"symbolic_shapes": "h, w", "xla_embed_ir_in_executable": True})
    for shape in (6, 2), (7, 3), (12, 20):
        assert_close(jitted(normal(*shape)), slope(normal(*shape)))


def test_every_way_to_run():
    jitted, w, x = jax.jit(layer, compiler_options={"symbolic_shapes": (None, "b, 4")}), normal(4, 3), normal(6, 4)
    expected = layer(w, x)
    assert_close(pickle.loads(pickle.dumps(jitted))(w, x), expected)
    assert_close(jitted.lower(w, x).compile()(w, x), expected)
    assert jitted(w, x[:0]).shape == (0, 3)
    for context in jax.disable_jit(), jax.debug_nans(), interpret(True):
        with context:
            assert_close(jitted(w, x), expected)


def test_printing_and_references(capsys):
    def f(total, x):
        jax.debug.print("{} of {}", x, x.shape[0])
        total[...] += x.sum()

    total, jitted = jax.new_ref(0.0), jax.jit(f, compiler_options={"symbolic_shapes": (None, "n")})
    for size in 1, 3:
        jitted(total, jnp.ones(size))
    assert total[...] == 4 and capsys.readouterr().out == "[1.] of 1\n[1. 1. 1.] of 3\n"


@pytest.mark.parametrize(
    "function, options, error, words",
    [
        (jnp.add, {"symbolic_shapes": "b"}, ValueError, "inconsistency"),
        (jnp.add, {"symbolic_shapes": ("b, n", "n")}, ValueError, "has 2 sizes"),
        (jnp.add, {"symbolic_shapes": ("a", "b")}, (TypeError, ValueError), "broadcasting"),
        (jnp.outer, {"symbolic_shapes": ("2*b", "a")}, ValueError, "remainder"),
        (jnp.outer, {"symbolic_shapes": ("a", "b"), "symbolic_constraints": ["a >= b"]}, ValueError, "a >= b"),
        (lambda x, y: x, {"symbolic_shapes": ("a", "b", "c")}, ValueError, "3 entries"),
        (lambda x, y: x, {"symbolic_shapes": (["a"], "b")}, ValueError, "prefix"),
        (
            lambda x, y: x if x.size > 2 else -x,
            {"symbolic_shapes": ("a",)},
            InconclusiveDimensionOperation,
            "'a' > '2'",
        ),
        (jnp.outer, {"symbolic_shape": "a"}, ValueError, "Did you mean 'symbolic_shapes'"),
        (jnp.outer, {"symbolic_constraints": ["a >= 2"]}, ValueError, "needs 'symbolic_shapes'"),
        (lambda x, y: x / len(x), {"symbolic_shapes": ("a",)}, TypeError, "requires a constant"),
    ],
)
def test_errors_name_the_cause_and_the_line(function, options, error, words):
    with pytest.raises(error, match=words) as raised:
        jax.jit(function, compiler_options=options)(jnp.ones(3), jnp.ones(4))
    assert "test_symbolic_jit.py" in str(raised.value)


def test_a_size_beyond_32_bits_gets_its_own_trace():
    jitted = jax.jit(lambda x: jnp.zeros(x.shape[0] ** 2, bool), compiler_options={"symbolic_shapes": "b"})
    assert jitted.eval_shape(jax.ShapeDtypeStruct((1 << 16,), bool)).shape == (1 << 32,)
