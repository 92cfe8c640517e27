import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import check, check_error

import cotan
import cotan.numpy as jnp
from cotan import checkpoint_policies as policies
from cotan import lax
from cotan._transforms.remat import saved_residuals
from cotan.ad_checkpoint import checkpoint_name, print_saved_residuals

W = np.float32([[0.5, -1, 0.2], [0.3, 0.1, 0.9], [-0.4, 0.7, 0.6]])
X = np.float32([0.3, -1.2, 2.0])


def layers(w, x):
    x = jnp.sin(checkpoint_name(w @ x, "first"))
    x = cotan.jit(lambda y: jnp.sin(checkpoint_name(w @ y, "second")))(x)
    return x.sum()


# Each policy, and how many vectors it stores besides the two arguments.
POLICIES = [
    (None, 0),
    (policies.nothing_saveable, 0),
    (policies.dots_saveable, 2),
    (policies.dots_with_no_batch_dims_saveable, 2),
    (policies.offload_dot_with_no_batch_dims("device", "pinned_host"), 2),
    (policies.everything_saveable, 3),
    (policies.save_only_these_names("second"), 1),
    (policies.save_any_names_but_these("second"), 1),
    (policies.save_anything_except_these_names("first", "second"), 3),
    (policies.save_from_both_policies(*map(policies.save_only_these_names, ("first", "second"))), 2),
    (
        policies.save_and_offload_only_these_names(
            names_which_can_be_saved=["first"], names_which_can_be_offloaded=["second"], offload_src="", offload_dst=""
        ),
        2,
    ),
]


@pytest.mark.parametrize(("policy", "stored"), POLICIES)
def test_a_policy_changes_what_is_stored_and_no_result(policy, stored):
    f = cotan.checkpoint(layers, policy=policy)
    assert len(saved_residuals(f, W, X)) == 2 + stored
    for transform in (cotan.grad, cotan.hessian, lambda g, n: cotan.jit(cotan.grad(g, n))):
        assert_allclose(transform(f, 1)(W, X), transform(layers, 1)(W, X), rtol=1e-5, atol=1e-6)


def test_a_policy_reaches_into_a_scan():
    def loop(w, x):
        return lax.scan(lambda y, _: (jnp.sin(w @ y), None), x, length=5)[0].sum()

    f = cotan.checkpoint(loop, policy=policies.dots_saveable)
    assert sorted(aval.shape for aval, _ in saved_residuals(f, W, X)) == [(3,), (3, 3), (5, 3)]
    assert_allclose(cotan.grad(f)(W, X), cotan.grad(loop)(W, X), rtol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_policy_reaches_into_both_branches_of_a_cond(sign):
    def branching(w, x):
        return lax.cond(x[0] > 0, layers, lambda w, x: jnp.tanh(checkpoint_name(w[:2] @ x, "first")).sum(), w, x)

    f = cotan.checkpoint(branching, policy=policies.save_only_these_names("first"))
    assert sorted(aval.shape for aval, _ in saved_residuals(f, W, X)) == [(2,), (3,), (3,), (3, 3)]
    for transform in (cotan.hessian, lambda g: cotan.jit(cotan.grad(g))):
        assert_allclose(transform(f)(W, sign * X), transform(branching)(W, sign * X), rtol=1e-5, atol=1e-6)


def test_print_saved_residuals(capsys):
    print_saved_residuals(cotan.checkpoint(layers, policy=policies.save_only_these_names("first")), W, X)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["f32[3,3] from the argument w", "f32[3] from the argument x"]
    assert lines[2].startswith("f32[3] named 'first' from ") and "test_checkpoint.py" in lines[2]


CASES = {
    "nested": lambda jax, x: jax.grad(jax.checkpoint(lambda y: jax.checkpoint(jax.numpy.sin)(y * y).sum()))(x),
    "closure": lambda jax, x: jax.grad(lambda a: jax.checkpoint(lambda b: jax.numpy.sin(a * b).sum())(a + 1))(x),
    "static": lambda jax, x: jax.grad(jax.remat(lambda y, n: (y ** len(n)).sum(), static_argnums=1))(x, [0, 0, 0]),
    "integers": lambda jax, x: jax.jvp(lambda y: jax.checkpoint(lambda i, z: (i + 1, z[i]))(1, y)[1], (x,), (x,)),
    "vmap": lambda jax, x: jax.grad(lambda y: jax.vmap(jax.checkpoint(jax.numpy.outer), (0, None))(y, y).sum())(x),
    "scan": lambda jax, x: jax.grad(lambda y: jax.lax.scan(jax.checkpoint(lambda c, a: (c * a, c)), y[0], y)[0])(x),
    "transpose": lambda jax, x: jax.linear_transpose(jax.checkpoint(lambda y: y * jax.numpy.cos(x)), x)(x),
    "barrier": lambda jax, x: jax.vmap(jax.grad(lambda y: jax.lax.optimization_barrier((y * y, 1))[0]))(x),
    "composite": lambda jax, x: jax.lax.composite(lambda y, *, n: y * n, "my.scale")(x, n=3),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_jax(name):
    check(CASES[name], X)


def test_fails_as_jax_does():
    check_error(lambda jax: jax.checkpoint(lambda x: x if x > 0 else -x)(1.0))
    check_error(lambda jax: jax.checkpoint(lambda x: x, static_argnums=1)(1.0))


def test_static_names_and_cached_traces():
    traced = []

    def f(x, power):
        traced.append(power)
        return x**power

    g = cotan.checkpoint(f, static_argnames="power")
    assert [cotan.grad(g)(2.0, power=n) for n in (2, 3, 2)] == [4, 12, 4] and g(2.0, 3) == 8
    assert traced == [2, 3, 3]


def test_an_effect_happens_once():
    seen = []

    def f(x):
        cotan.debug.callback(seen.append, x)
        return jnp.sin(cotan.jit(lambda y: (cotan.debug.callback(seen.append, y), jnp.exp(y))[1])(x))

    assert_allclose(cotan.jit(cotan.grad(cotan.checkpoint(f)))(0.0), np.cos(1), rtol=1e-6)
    assert len(seen) == 2


def test_the_compiler_keeps_the_recomputation_and_so_needs_less_memory():
    def block(x, w):
        for _ in range(6):
            x = jnp.tanh(x @ w)
        return x

    def scratch_bytes(wrap):
        def loss(w, x):
            for _ in range(6):
                x = wrap(block)(x, w)
            return x.sum()

        compiled = cotan.jit(cotan.grad(loss)).lower(jnp.ones((32, 32)), jnp.ones((2048, 32))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(cotan.checkpoint) < scratch_bytes(lambda f: f) / 2


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_primitive_can_decide_what_is_stored(recomputed, monkeypatch):
    from cotan.interpreters.partial_eval import partial_eval_jaxpr_custom_rules

    def rule(saveable, unknown, available, eqn):
        assert (unknown, available, bool(saveable(eqn.primitive))) == ([False], [True], recomputed)
        return eqn, eqn if recomputed else None, [False], [recomputed], []

    monkeypatch.setitem(partial_eval_jaxpr_custom_rules, lax.exp_p, rule)
    # Each rule does the opposite of what the policy says.
    policy = (lambda primitive, *_, **__: primitive is lax.exp_p) if recomputed else None
    f, x = cotan.checkpoint(lambda x: cotan.jit(lambda y: jnp.exp(y))(x).sum(), policy=policy), jnp.arange(3.0)
    assert str(cotan.make_jaxpr(cotan.grad(f))(x)).count(" exp ") == 1 + recomputed
    assert_allclose(cotan.grad(f)(x), np.exp(x), rtol=1e-6)
