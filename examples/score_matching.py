"""Score matching (Hyvärinen, 2005): fit a density without its normalising constant.

The loss needs the gradient of the log density and the trace of its Hessian at each sample, and training
differentiates both: `grad` of `vmap` of `jacfwd` of `grad`.
"""

import cotan as jax
import cotan.numpy as jnp

Params = dict[str, jax.Array]


def log_density(params: Params, x: jax.Array) -> jax.Array:
    """A Gaussian, up to a constant."""
    return -0.5 * jnp.sum((params["root"] @ (x - params["mean"])) ** 2)


def loss(params: Params, samples: jax.Array) -> jax.Array:
    score = jax.grad(log_density, argnums=1)

    def at(x: jax.Array) -> jax.Array:
        return jnp.trace(jax.jacfwd(score, argnums=1)(params, x)) + 0.5 * jnp.sum(score(params, x) ** 2)

    return jax.vmap(at)(samples).mean()


@jax.jit
def fit(samples: jax.Array) -> Params:
    def step(_: int, params: Params) -> Params:
        return jax.tree.map(lambda p, g: p - 0.05 * g, params, jax.grad(loss)(params, samples))

    return jax.lax.fori_loop(0, 600, step, {"mean": jnp.zeros(2), "root": jnp.eye(2)})


def main() -> None:
    samples = jax.random.normal(jax.random.key(0), (500, 2)) @ jnp.array([[1.0, 0.5], [0.0, 0.8]]) + jnp.array([1, -1])
    params = fit(samples)
    covariance = jnp.linalg.inv(params["root"].T @ params["root"])
    print(f"mean {params['mean']}\ncovariance\n{covariance}")
    # For a Gaussian, the minimum of this loss is at the samples' own moments.
    assert jnp.allclose(params["mean"], samples.mean(0), atol=1e-2)
    assert jnp.allclose(covariance, jnp.cov(samples.T, bias=True), atol=1e-2)


if __name__ == "__main__":
    main()
