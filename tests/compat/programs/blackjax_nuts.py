"""Adapt and run BlackJAX's NUTS on a normal distribution, and check the moments with Chex."""

import blackjax
import chex
import jax
import jax.numpy as jnp

MEAN, SCALE = jnp.array([1.0, -2.0]), jnp.array([0.5, 3.0])


def log_density(x):
    return jax.scipy.stats.norm.logpdf(x, MEAN, SCALE).sum()


warmup_key, sample_key = jax.random.split(jax.random.key(0))
(state, parameters), _ = blackjax.window_adaptation(blackjax.nuts, log_density).run(warmup_key, jnp.zeros(2), 500)
kernel = blackjax.nuts(log_density, **parameters).step


def step(state, key):
    state, _ = kernel(key, state)
    return state, state.position


_, draws = jax.lax.scan(step, state, jax.random.split(sample_key, 10_000))
standard = (draws - MEAN) / SCALE
chex.assert_trees_all_close((standard.mean(0), standard.std(0)), (jnp.zeros(2), jnp.ones(2)), atol=0.06)
