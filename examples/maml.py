"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017) on sine waves.

The network learns starting weights from which a few gradient steps fit any new wave. Training differentiates through
those steps, for a batch of waves at once: `jit` of `grad` of `vmap` of `scan` of `grad`.
"""

import itertools
from typing import Any

import cotan as jax
import cotan.numpy as jnp

Params = list[tuple[jax.Array, jax.Array]]
SHOTS, INNER_STEPS, INNER_RATE, OUTER_RATE = 10, 3, 0.02, 0.003


def new_params(key: jax.Array, sizes: tuple[int, ...] = (1, 32, 32, 1)) -> Params:
    pairs = zip(jax.random.split(key, len(sizes) - 1), itertools.pairwise(sizes))
    return [(jax.random.normal(k, shape) / shape[0] ** 0.5, jnp.zeros(shape[1])) for k, shape in pairs]


def error(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    for weights, bias in params[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return jnp.mean((x @ params[-1][0] + params[-1][1] - y) ** 2)


def descend(params: Any, gradient: Any, rate: float) -> Any:
    return jax.tree.map(lambda p, g: p - rate * g, params, gradient)


def error_after_adapting(params: Params, key: jax.Array) -> jax.Array:
    """Draw a wave, learn from a few of its points, and measure the error on others."""
    wave_key, points_key = jax.random.split(key)
    amplitude, phase = jax.random.uniform(wave_key, (2,)) * jnp.array([2.0, jnp.pi])
    x = jax.random.uniform(points_key, (2, SHOTS, 1), minval=-4, maxval=4)
    y = (amplitude + 0.5) * jnp.sin(x + phase)
    adapted = jax.lax.fori_loop(
        0, INNER_STEPS, lambda _, p: descend(p, jax.grad(error)(p, x[0], y[0]), INNER_RATE), params
    )
    return error(adapted, x[1], y[1])


def mean_error(params: Params, key: jax.Array, waves: int) -> jax.Array:
    return jax.vmap(error_after_adapting, (None, 0))(params, jax.random.split(key, waves)).mean()


@jax.jit
def train(params: Params, keys: jax.Array) -> Params:
    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        params, velocity = state
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, jax.grad(mean_error)(params, key, 8))
        return (descend(params, velocity, OUTER_RATE), velocity), None

    return jax.lax.scan(step, (params, jax.tree.map(jnp.zeros_like, params)), keys)[0][0]


def main() -> None:
    start_key, train_key, test_key = jax.random.split(jax.random.key(0), 3)
    params = new_params(start_key)
    before = mean_error(params, test_key, 200)
    after = mean_error(train(params, jax.random.split(train_key, 1000)), test_key, 200)
    print(
        f"Error on new waves after {INNER_STEPS} steps: {before:.3f} from random weights, {after:.3f} from learnt ones"
    )
    assert after < before / 2


if __name__ == "__main__":
    main()
