"""Learn a damped pendulum's dynamics from its trajectories, by differentiating through Diffrax's adaptive solver.

This is plain JAX code. To run it on Cotan: python -m cotan.compat examples/diffrax_neural_ode.py
"""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax

STEPS, TRAJECTORIES = 300, 32
Field = Callable[[jax.Array], jax.Array]


def pendulum(state: jax.Array) -> jax.Array:
    angle, velocity = state
    return jnp.stack([velocity, -jnp.sin(angle) - 0.2 * velocity])


def trajectory(field: Field, start: jax.Array) -> jax.Array:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, args: field(y)),
        diffrax.Tsit5(),
        t0=0.0,
        t1=3.0,
        dt0=0.1,
        y0=start,
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
        saveat=diffrax.SaveAt(ts=jnp.linspace(0.0, 3.0, 20)),
    ).ys


def main() -> None:
    data_key, model_key = jax.random.split(jax.random.key(0))
    starts = jax.random.uniform(data_key, (TRAJECTORIES, 2), minval=-1.5, maxval=1.5)
    observed = jax.vmap(lambda start: trajectory(pendulum, start))(starts)

    model = eqx.nn.MLP(2, 2, width_size=32, depth=2, activation=jax.nn.softplus, key=model_key)
    optimiser = optax.adam(1e-2)
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    def loss_of(model: Field) -> jax.Array:
        return jnp.mean((jax.vmap(lambda start: trajectory(model, start))(starts) - observed) ** 2)

    @eqx.filter_jit
    def step(model: Field, state: Any) -> tuple[Field, Any, jax.Array]:
        loss, grads = eqx.filter_value_and_grad(loss_of)(model)
        updates, state = optimiser.update(grads, state)
        return eqx.apply_updates(model, updates), state, loss

    for number in range(STEPS + 1):
        model, state, loss = step(model, state)
        if number % 100 == 0:
            print(f"step {number}: loss {loss:.5f}")


if __name__ == "__main__":
    main()
