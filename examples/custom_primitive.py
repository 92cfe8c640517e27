"""A primitive of your own, `lerp(a, b, t) = a + t * (b - a)`, with a rule for each transformation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cotan as jax
import cotan.numpy as jnp
from cotan.extend.core import Primitive
from cotan.interpreters import ad, batching, mlir
from cotan.test_util import check_grads

lerp_p = Primitive("lerp")


def lerp(a: Any, b: Any, t: Any) -> jax.Array:
    return lerp_p.bind(*jnp.broadcast_arrays(a, b, t))


@lerp_p.def_impl
def evaluate(a: jax.Array, b: jax.Array, t: jax.Array) -> jax.Array:
    """Concrete arrays in and out. Any Python code will do."""
    a, b, t = map(np.asarray, (a, b, t))
    return jnp.asarray(a + t * (b - a))


@lerp_p.def_abstract_eval
def result_type(a: Any, b: Any, t: Any) -> jax.core.ShapedArray:
    return jax.core.ShapedArray(a.shape, a.dtype)


def differentiate(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    (a, b, t), (da, db, dt) = primals, map(ad.instantiate_zeros, tangents)
    return lerp(a, b, t), lerp(da, db, t) + dt * (b - a)


def transpose(cotangent: Any, a: Any, b: Any, t: Any) -> tuple[Any, ...]:
    """Reverse mode transposes `lerp(da, db, t)` above, which is linear in its first two inputs."""
    cotangent = ad.instantiate_zeros(cotangent)
    return cotangent * (1 - t), cotangent * t, None


def batch(args: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, int]:
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    return lerp(*[batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims)]), 0


mlir.register_lowering(lerp_p, mlir.lower_fun(lambda a, b, t: a + t * (b - a), multiple_results=False))
ad.primitive_jvps[lerp_p] = differentiate
ad.primitive_transposes[lerp_p] = transpose
batching.primitive_batchers[lerp_p] = batch


def main() -> None:
    print(jax.make_jaxpr(jax.grad(lerp))(2.0, 6.0, 0.25))
    assert lerp(2.0, 6.0, 0.25) == jax.jit(lerp)(2.0, 6.0, 0.25) == 3
    slopes = jax.jit(jax.vmap(jax.grad(lerp, (0, 1, 2)), (None, None, 0)))(2.0, 6.0, jnp.array([0.0, 0.25]))
    assert jnp.array_equal(jnp.stack(slopes), jnp.array([[1, 0.75], [0, 0.25], [4, 4]]))
    check_grads(lerp, (2.0, 6.0, 0.25), order=2, eps=1e-2)


if __name__ == "__main__":
    main()
