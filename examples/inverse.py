"""An interpreter of your own: invert a function by running its jaxpr backwards.

The result is made of ordinary operations, so it can be compiled, mapped and differentiated like any other function.
"""

from collections.abc import Callable
from typing import Any

import cotan as jax
import cotan.numpy as jnp
from cotan.extend.core import ClosedJaxpr, Literal, primitives

# For each primitive: its unknown input, from its output and its other input, if it has one.
INVERSES: dict[Any, Callable[..., Any]] = {
    primitives.exp_p: jnp.log,
    primitives.log_p: jnp.exp,
    primitives.tanh_p: jnp.arctanh,
    primitives.neg_p: jnp.negative,
    primitives.add_p: jnp.subtract,
    primitives.mul_p: jnp.divide,
}


def run_backwards(program: ClosedJaxpr, output: jax.Array) -> jax.Array:
    """The input of a chain of invertible steps, each of which has one unknown input."""
    known = dict(zip(program.jaxpr.constvars, program.consts))
    values = {program.jaxpr.outvars[0]: output}
    for eqn in reversed(program.eqns):
        others = [
            x.val if isinstance(x, Literal) else known[x] for x in eqn.invars if isinstance(x, Literal) or x in known
        ]
        unknown = [x for x in eqn.invars if not isinstance(x, Literal) and x not in known]
        if eqn.primitive not in INVERSES or len(unknown) != 1:
            raise NotImplementedError(f"Cannot invert {eqn.primitive} at {eqn.source_info}.")
        values[unknown[0]] = INVERSES[eqn.primitive](values[eqn.outvars[0]], *others)
    return values[program.jaxpr.invars[0]]


def inverse(f: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """The inverse of a function whose output has the shape of its input."""
    return lambda y: run_backwards(jax.make_jaxpr(f)(y), y)


def squash(x: jax.Array) -> jax.Array:
    return jnp.exp(2 * jnp.tanh(x) + 1)


def main() -> None:
    x = jnp.linspace(-1, 1, 5)
    print(jax.make_jaxpr(inverse(squash))(1.0))
    assert jnp.allclose(inverse(squash)(squash(x)), x, atol=1e-5)
    slopes = jax.jit(jax.vmap(jax.grad(inverse(squash))))(squash(x))
    assert jnp.allclose(slopes, 1 / jax.vmap(jax.grad(squash))(x), rtol=1e-4)


if __name__ == "__main__":
    main()
