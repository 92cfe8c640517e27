"""Implicit arrays, against the same functions on the materialised arrays."""

import dataclasses
from typing import Any

import numpy as np
import pytest

import cotan as jax
import cotan.numpy as jnp
from cotan import lax
from cotan.toolkit.implicit import (
    ImplicitArray,
    SymbolicConstant,
    aux_field,
    materialize_nested,
    primitive_handler,
    use_implicit_args,
)

pytestmark = pytest.mark.filterwarnings("error")
rng = np.random.default_rng(0)
X = rng.normal(size=(3, 4)).astype("f")


@dataclasses.dataclass
class Scaled(ImplicitArray):
    base: Any
    factor: Any
    sign: int = aux_field(default=1)

    def materialize(self):
        return self.sign * self.base * self.factor


@primitive_handler("dot_general")
def _product(primitive, x: jax.Array, w: Scaled, **params):
    return w.sign * primitive.bind(x, w.base, **params) * w.factor if w.factor.ndim == 0 else NotImplemented


@primitive_handler(lax.mul_p)
def _times(primitive, w: Scaled, x: jax.Array, **params):
    return NotImplemented if x.shape else Scaled(w.base, w.factor * x, w.sign)


@dataclasses.dataclass
class Transposed(ImplicitArray):
    x: Any

    def materialize(self):
        return self.x.T


W = Scaled(jnp.asarray(rng.normal(size=(4, 4)), "f"), jnp.float32(0.5), -1)


def close(a, b):
    np.testing.assert_allclose(materialize_nested(a), b, rtol=1e-4, atol=1e-5)


def test_it_is_a_dataclass_pytree_with_a_type():
    assert (W.shape, W.dtype, W.ndim, W.size) == ((4, 4), np.float32, 2, 16)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(W)] == [".base", ".factor"]
    assert jax.tree.map(lambda x: x[None], W).shape == (1, 4, 4)
    assert jax.jit(lambda w: w)(W).sign == -1
    with pytest.raises(TypeError, match=r"says that it is float32\[2\]"):
        materialize_nested(Scaled(W.base, W.factor, shape=(2,), dtype="f"))


PROGRAMS = {
    "plain": lambda w: X @ w,
    "commuted": lambda w: X @ (2.0 * w),
    "jit": lambda w: X @ jax.jit(lambda w: w * 3.0)(w),
    "closure": lambda w: jax.jit(lambda x: x @ w)(X),
    "remat": lambda w: jax.checkpoint(lambda w: jnp.sin(X @ w))(w),
    "cond": lambda w: X @ lax.cond(X[0, 0] > 0, lambda w: w * 2.0, lambda w: w, w),
    "scan": lambda w: lax.scan(lambda x, _: (jnp.tanh(x @ w), x), X, length=3)[1],
    "carry": lambda w: lax.scan(lambda w, x: (w * 0.5, x @ w), w, X)[1],
    "while": lambda w: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ c[2], c[2] * 2.0), (0, X, w))[1],
    "vmap": lambda w: jax.vmap(lambda x: x @ w)(X),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_passes_through_without_being_formed(name):
    f = PROGRAMS[name]
    close(use_implicit_args(f)(W), f(W.materialize()))
    ours = jax.jit(jax.grad(lambda w: use_implicit_args(f)(w).sum()))(W)
    jax.tree.map(close, ours, jax.grad(lambda w: f(w.materialize()).sum())(W))


def test_results_can_be_implicit():
    assert isinstance(use_implicit_args(lambda d: {"w": d["w"] * 2.0})(d={"w": W})["w"], Scaled)


@pytest.mark.parametrize(
    "f",
    [
        jnp.sin,
        lambda w: w * jnp.ones((4, 4)),
        lambda w: lax.cond(True, lambda: w, lambda: jnp.ones((4, 4))),
        lambda w: lax.scan(lambda w, _: (w + 1, None), w, length=2)[0],
    ],
)
def test_what_has_no_handler_warns_and_materialises(f):
    with pytest.warns(UserWarning, match="a Scaled of type float32.4,4., so it is materialized"):
        close(use_implicit_args(f)(W), f(W.materialize()))


def test_implicit_arrays_nest():
    nested = Scaled(W, jnp.float32(3))
    close(use_implicit_args(lambda w: X @ w)(nested), 3 * X @ W.materialize())
    assert isinstance(use_implicit_args(lambda w: w * 2.0)(nested).base, Scaled)


@dataclasses.dataclass
class Packed(ImplicitArray):
    q: Any
    scale: Any

    def materialize(self):
        return self.q.astype("f") * self.scale


@primitive_handler("dot_general")
def _packed_product(primitive, x: jax.Array, w: Packed, **params):
    return primitive.bind(x, w.q.astype("f"), **params) * w.scale


def test_a_scan_slices_leaves_only_where_that_slices_the_array():
    def layers(ws):
        return lax.scan(lambda x, w: (x @ w, None), X, ws)[0]

    stack = Packed(jnp.asarray(rng.integers(-3, 3, (4, 4, 4)), "int8"), jnp.asarray(rng.normal(size=(4, 1, 4)), "f"))
    close(use_implicit_args(layers)(stack), layers(stack.materialize()))
    turned = Transposed(stack.materialize())
    with pytest.warns(UserWarning, match="Transposed"):
        close(use_implicit_args(layers)(turned), layers(turned.materialize()))


def test_a_handler_must_give_the_right_shape():
    @dataclasses.dataclass
    class Wrong(Transposed):
        pass

    @primitive_handler("neg")
    def negate(primitive, x: Wrong):
        return x.x

    with pytest.raises(TypeError, match=r"negate gave float32\[3,4\] where neg gives float32\[4,3\]"):
        use_implicit_args(jnp.negative)(Wrong(X))


def test_a_symbolic_constant_is_a_lazy_fill():
    huge = SymbolicConstant(2.0, shape=(1 << 20, 1 << 20), dtype="f")
    result = use_implicit_args(lambda c: (jnp.exp(c * c - 4) + 1).T[:3, :2].astype("int32"))(huge)
    assert isinstance(result, SymbolicConstant) and not jax.tree.leaves(result)
    np.testing.assert_array_equal(result.materialize(), np.full((3, 2), 2, "int32"), strict=True)
    zero, x = SymbolicConstant(0, shape=(3, 4), dtype="f"), jnp.asarray(X)
    assert use_implicit_args(lambda z, x: z + x)(zero, x) is x
    close(jax.jit(use_implicit_args(lambda z, x: jnp.maximum(z, x) - (z - x)))(zero, x), np.maximum(0, X) + X)
