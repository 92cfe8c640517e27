"""The optimisers against Optax on JAX."""

import jax
import numpy as np
import optax
import pytest
from meshes import numbers

import cotan
from cotan import numpy as jnp
from cotan.toolkit import optimizers

SHAPES = {"dense": {"kernel": (130, 2, 128), "bias": (5,)}, "small": (4, 200), "gain": ()}
RULES = {
    "adamw": optax.scale_by_adam(),
    "lion": optax.scale_by_lion(),
    "rmsprop": optax.scale_by_rms(),
    "adafactor": optax.chain(
        optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms()
    ),
}
WARMUP = optax.linear_schedule(5e-8, 5e-5, 500)
SCHEDULES = {
    "linear": optax.linear_schedule(5e-5, 1e-5, 2000),
    "cosine": optax.cosine_decay_schedule(5e-5, 2000),
    "warmup_linear": optax.join_schedules([WARMUP, optax.linear_schedule(5e-5, 1e-5, 1500)], [500]),
    "warm_up_cosine": optax.warmup_cosine_decay_schedule(5e-8, 5e-5, 500, 2000),
}


def tree_of(seed):
    return jax.tree.map(lambda shape: numbers(*shape, seed=seed), SHAPES, is_leaf=lambda x: isinstance(x, tuple))


def run(library, tx, apply_updates, steps=6, jit=True):
    params, history = tree_of(0), []
    state, update = tx.init(params), library.jit(tx.update) if jit else tx.update
    for step in range(steps):
        updates, state = update(jax.tree.map(lambda x: x * (1 + step % 3), tree_of(step + 1)), state, params)
        params = apply_updates(params, updates)
        history += map(np.asarray, jax.tree.leaves(updates))
    return history


def check(ours, direction, schedule, decay, mask=None, every=1):
    theirs = optax.chain(direction, optax.add_decayed_weights(decay, mask), optax.scale_by_learning_rate(schedule))
    expected = run(jax, optax.MultiSteps(theirs, every) if every > 1 else theirs, optax.apply_updates)
    for jit in (False, True):
        for found, wanted in zip(run(cotan, ours, optimizers.apply_updates, jit=jit), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("rule", RULES)
def test_rules(rule):
    ours, _ = getattr(optimizers, f"get_{rule}_with_linear_scheduler")(4, 0.1, 0.02)
    check(ours, RULES[rule], optax.linear_schedule(0.1, 0.02, 4), 0.0 if rule == "lion" else 0.1)


def test_momentum_masks_and_accumulation():
    mask = optimizers.get_weight_decay_mask(["bias$", "^gain"])
    expected_mask = {"dense": {"kernel": True, "bias": False}, "small": True, "gain": False}
    assert mask(tree_of(0)) == expected_mask
    ours, _ = optimizers.get_rmsprop_with_cosine_scheduler(
        4, 0.1, momentum=0.8, weight_decay=0.3, weight_decay_mask=mask, gradient_accumulation_steps=2
    )
    direction = optax.chain(optax.scale_by_rms(), optax.trace(0.8))
    check(ours, direction, optax.cosine_decay_schedule(0.1, 4), 0.3, expected_mask, every=2)


@pytest.mark.parametrize("kind", SCHEDULES)
def test_default_schedules_which_all_decay(kind):
    steps = np.array([0, 1, 250, 499, 500, 501, 1200, 1999, 2000, 9000])
    for rule in RULES:
        _, schedule = getattr(optimizers, f"get_{rule}_with_{kind}_scheduler")(2000)
        np.testing.assert_allclose(schedule(steps), SCHEDULES[kind](steps), rtol=1e-4, atol=1e-11)
        assert schedule(2000) < schedule(1200) < schedule(500)


@pytest.mark.parametrize("rule", RULES)
def test_weight_decay_shrinks_and_narrow_parameters_stay_finite(rule):
    tx, params = (
        getattr(optimizers, f"get_{rule}_with_cosine_scheduler")(9, 0.5, weight_decay=0.25)[0],
        jnp.array([2.0, -4.0], jnp.float16),
    )
    updates, _ = tx.update(jnp.zeros_like(params), tx.init(params), params)
    assert updates.dtype == jnp.float16 and updates.tolist() == [-0.25, 0.5]


def test_a_large_matrix_has_factored_statistics():
    state = optimizers.get_adafactor_with_linear_scheduler(9)[0].init(jnp.zeros((300, 200)))
    assert sum(x.size for x in cotan.tree.leaves(state.moments)) == 500


def test_the_state_keeps_its_types_through_a_scan():
    tx, _ = optimizers.get_adafactor_with_linear_scheduler(9, 0.1, 0.1, gradient_accumulation_steps=2)

    def step(carry, _):
        updates, state = tx.update(carry[0], carry[1], carry[0])
        return (optimizers.apply_updates(carry[0], updates), state), None

    start = jnp.ones(3, jnp.bfloat16)
    assert (cotan.lax.scan(step, (start, tx.init(start)), length=4)[0][0] < 0.9).all()


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_sweep_of_rates_can_be_traced(kind):
    def rate_at(peak):
        return getattr(optimizers, f"get_adamw_with_{kind}_scheduler")(1000, peak)[1](600)

    np.testing.assert_allclose(
        cotan.jit(cotan.vmap(rate_at))(jnp.array([0.1, 0.2])), [rate_at(0.1), rate_at(0.2)], 1e-5
    )


def test_errors():
    with pytest.raises(ValueError, match="warmup_steps=500 leaves none of 100"):
        optimizers.get_lion_with_warm_up_cosine_scheduler(100)
    with pytest.raises(ValueError, match="at least 1"):
        optimizers.get_lion_with_linear_scheduler(100, gradient_accumulation_steps=0)
    with pytest.raises(TypeError, match="linear_scheduler has no option 'learning_rate'. It takes .*_start.*b1=0.9"):
        optimizers.get_adamw_with_linear_scheduler(100, learning_rate=0.1)
    tx, _ = optimizers.get_adamw_with_linear_scheduler(100)
    with pytest.raises(ValueError, match="reads the parameters"):
        tx.update(1.0, tx.init(1.0))
