"""Variational inference for Bayesian linear regression.

The log probability is written for one set of weights. `vmap` batches it over draws from the approximate posterior, and
`grad` goes through the draws.
"""

import cotan as jax
import cotan.numpy as jnp
from cotan.scipy.stats import norm

Params = tuple[jax.Array, jax.Array]  # each weight's mean and log standard deviation
NOISE, STEPS, DRAWS = 2.0, 1500, 32


def log_joint(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return norm.logpdf(weights).sum() + norm.logpdf(y, x @ weights, NOISE).sum()


def evidence_bound(params: Params, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    mean, log_scale = params
    draws = mean + jnp.exp(log_scale) * jax.random.normal(key, (DRAWS, mean.size))
    return jax.vmap(log_joint, (0, None, None))(draws, x, y).mean() + log_scale.sum()


@jax.jit
def fit(key: jax.Array, x: jax.Array, y: jax.Array) -> Params:
    def step(count: jax.Array, params: Params) -> Params:
        gradient = jax.grad(evidence_bound)(params, jax.random.fold_in(key, count), x, y)
        return jax.tree.map(lambda p, g: p + 0.02 * (1 - count / STEPS) * g, params, gradient)

    return jax.lax.fori_loop(0, STEPS, step, (jnp.zeros(x.shape[1]), jnp.zeros(x.shape[1])))


def main() -> None:
    x_key, noise_key, fit_key = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(x_key, (60, 4))
    y = x @ jnp.array([1.5, -2.0, 0.0, 0.5]) + NOISE * jax.random.normal(noise_key, (60,))
    mean, log_scale = fit(fit_key, x, y)
    print(f"weights {mean}\n     +- {jnp.exp(log_scale)}")
    # The posterior is Gaussian, so the best independent approximation to it is known.
    precision = jnp.eye(4) + x.T @ x / NOISE**2
    assert jnp.allclose(mean, jnp.linalg.solve(precision, x.T @ y / NOISE**2), atol=0.03)
    assert jnp.allclose(jnp.exp(log_scale), jnp.diag(precision) ** -0.5, rtol=0.05)


if __name__ == "__main__":
    main()
