"""grad, jvp, vjp, linearize, linear_transpose and the Jacobians, against JAX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import check, check_error

import cotan
import cotan.numpy as jnp
from cotan.test_util import check_grads, check_jvp, check_vjp

X = np.float32([0.3, -1.2, 2.0])
M = np.float32([[1, 2, 0], [0.5, -1, 3]])
Z = np.complex64([1 + 2j, -0.5j])


def loss(jax, params, x):
    return jax.numpy.tanh(params["w"] @ x + params["b"]).sum()


def split(jax, x):
    return {"a": jax.numpy.sin(x) * x[0], "b": (x.sum(), M @ x)}


CASES = {
    "grad of a number": lambda jax, x: jax.grad(lambda y: y * y)(3.0),
    "grad of the identity": lambda jax, x: jax.grad(lambda y: y)(x[0]),
    "grad of a constant": lambda jax, x: jax.grad(lambda y: 1.0)(x),
    "grad of a tree": lambda jax, x: jax.grad(lambda p: loss(jax, p, x))({"w": M, "b": x[:2]}),
    "argnums": lambda jax, x: jax.grad(lambda a, b, c: (a * b * c).sum(), (2, 0))(x, x + 1, x + 2),
    "negative argnums": lambda jax, x: jax.grad(lambda a, b: (a * b).sum(), -1)(x, x + 1),
    "keywords": lambda jax, x: jax.grad(lambda a, scale: (a * scale).sum())(x, scale=x),
    "aux": lambda jax, x: jax.value_and_grad(lambda y: ((y * y).sum(), {"k": y * 2}), has_aux=True)(x),
    "grad of aux": lambda jax, x: jax.grad(lambda y: jax.grad(lambda z: (z * y, z * y**2), has_aux=True)(y)[1])(x[0]),
    "no confusion": lambda jax, x: jax.grad(lambda a: a * jax.grad(lambda b: a + b)(1.0))(x[0]),
    "third order": lambda jax, x: jax.grad(jax.grad(jax.grad(jax.numpy.sin)))(x[0]),
    "complex input": lambda jax, x: jax.grad(lambda z: jax.numpy.abs(z * x[0]).sum())(Z),
    "holomorphic": lambda jax, x: jax.grad(lambda z: jax.numpy.sin(z).sum(), holomorphic=True)(Z),
    "bfloat16": lambda jax, x: jax.grad(lambda y: (y * y).sum())(jax.numpy.asarray(x, jax.numpy.bfloat16)),
    "jvp": lambda jax, x: jax.jvp(lambda y: split(jax, y), (x,), (x + 1,)),
    "jvp aux": lambda jax, x: jax.jvp(lambda y: (y * y, y + 1), [x], [x], has_aux=True),
    "vjp": lambda jax, x: (lambda out, back: back(out))(*jax.vjp(lambda y: split(jax, y), x)),
    "vjp through jit": lambda jax, x: jax.jit(lambda back, c: back(c))(jax.vjp(jax.numpy.sin, x)[1], x),
    "vjp out of vmap": lambda jax, x: jax.vmap(lambda f: f(1.0))(jax.vmap(lambda y: jax.vjp(jax.numpy.sin, y)[1])(x)),
    "linearize": lambda jax, x: jax.linearize(lambda y: (split(jax, y), jax.numpy.ones(2)), x)[1](x + 1),
    "linearize out of jit": lambda jax, x: jax.jit(lambda y: jax.linearize(jax.numpy.exp, y)[1])(x)(x),
    "transpose": lambda jax, x: jax.linear_transpose(lambda a, b: M @ a - b, x, x[:2])(x[1:]),
    "transpose by type": lambda jax, x: jax.linear_transpose(lambda a: a[::-1], jax.ShapeDtypeStruct((3,), "f"))(x),
    "transpose complex": lambda jax, x: jax.linear_transpose(lambda z: z * (1 + 2j), Z)(Z),
    "transpose integers": lambda jax, x: jax.linear_transpose(jax.jit(lambda n: n * 2 + n), np.int32(1))(np.int32(3)),
    "jacfwd": lambda jax, x: jax.jacfwd(lambda p: split(jax, p[0] * p[1]))((x, x[0])),
    "jacrev": lambda jax, x: jax.jacrev(lambda a, b: split(jax, a * b), (0, 1))(x, x[0]),
    "jacobian aux": lambda jax, x: [
        j(lambda y: (y * y, jax.numpy.sin(y)), has_aux=True)(x) for j in (jax.jacfwd, jax.jacobian)
    ],
    "jacobian complex": lambda jax, x: [j(jax.numpy.exp, holomorphic=True)(Z) for j in (jax.jacfwd, jax.jacrev)],
    "jacobian empty": lambda jax, x: jax.jacfwd(lambda y: y.sum() + x)(x[:0]),
    "hessian": lambda jax, x: jax.hessian(lambda p: loss(jax, p, x))({"w": M, "b": x[:2]}),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_jax(name):
    check(CASES[name], X, weak=not name.startswith(("jac", "hess")))


ERRORS = {
    "vector output": lambda jax: jax.grad(lambda x: x)(X),
    "tuple output": lambda jax: jax.grad(lambda x: (x, x))(1.0),
    "integer input": lambda jax: jax.grad(lambda x: x * 1.0)(1),
    "integer output": lambda jax: jax.grad(lambda x: 1)(1.0),
    "complex output": lambda jax: jax.grad(lambda x: x * 1j)(1.0),
    "real holomorphic": lambda jax: jax.grad(lambda x: x, holomorphic=True)(1.0),
    "string": lambda jax: jax.grad(lambda x: 1.0)("a"),
    "not callable": lambda jax: jax.grad(3),
    "too few arguments": lambda jax: jax.grad(lambda x: x, 1)(1.0),
    "aux is missing": lambda jax: jax.grad(lambda x: x, has_aux=True)(1.0),
    "jvp without tuples": lambda jax: jax.jvp(lambda x: x, 1.0, 1.0),
    "jvp structure": lambda jax: jax.jvp(lambda x: x, (1.0,), ((1.0,),)),
    "jvp dtype": lambda jax: jax.jvp(lambda x: x, (1.0,), (np.float16(1),)),
    "jvp shape": lambda jax: jax.jvp(lambda x: x, (X,), (X[:2],)),
    "vjp shape": lambda jax: jax.vjp(lambda x: x, X)[1](X[:2]),
    "vjp structure": lambda jax: jax.vjp(lambda x: x, X)[1]((X, X)),
    "vjp two cotangents": lambda jax: jax.vjp(lambda x: (x, x), X)[1](X, X),
    "linearize shape": lambda jax: jax.linearize(lambda x: x, X)[1](X[:2]),
    "transpose mixed": lambda jax: jax.linear_transpose(lambda n: n * 1.0, 1),
    "transpose shape": lambda jax: jax.linear_transpose(lambda x: x, X)(X[:2]),
    "transpose not linear": lambda jax: jax.linear_transpose(jax.numpy.sin, X)(X),
    "jacfwd complex": lambda jax: jax.jacfwd(lambda z: z)(Z),
    "jacrev complex": lambda jax: jax.jacrev(lambda z: z)(Z),
    "float of a tracer": lambda jax: jax.grad(lambda x: float(x))(1.0),
}


@pytest.mark.parametrize("name", ERRORS)
def test_fails_as_jax_does(name):
    check_error(ERRORS[name])


def test_integers_have_float0_tangents():
    of_index, of_values = cotan.grad(lambda i, x: x[i], (0, 1), allow_int=True)(1, jnp.asarray(X))
    assert (of_index.dtype, of_index.shape) == (cotan.float0, ())
    assert_allclose(of_values, [0, 1, 0])
    nothing = np.zeros((), cotan.float0)
    _, (count, scaled) = cotan.jvp(lambda n, x: (n + 1, n * x), (2, 1.0), (nothing, 1.0))
    assert count.dtype == cotan.float0 and scaled == 2
    assert cotan.vjp(lambda x: (x > 0, 3 * x), 1.0)[1]((nothing, 1.0)) == (3,)
    assert cotan.jit(cotan.grad(lambda n: n * 1.0, allow_int=True))(1).dtype == cotan.float0
    assert cotan.jacrev(lambda n: n * X, allow_int=True)(1).shape == (3,)


def test_eager_grad_allows_python_control_flow_and_any_aux():
    def f(x):
        return (x * x if x > 0 else -x), "text"

    assert cotan.grad(f, has_aux=True)(3.0) == (6, "text")
    assert cotan.grad(f, has_aux=True)(-3.0) == (-1, "text")


def test_a_pullback_keeps_the_values_that_it_was_made_at():
    x = X.copy()
    pullback = cotan.vjp(lambda y: y * x, x)[1]
    x[:] = 0
    assert_allclose(pullback(np.ones(3, np.float32))[0], X)


def test_an_argument_named_twice_is_refused():
    with pytest.raises(ValueError, match="twice"):
        cotan.grad(lambda x: x, (0, -1))(1.0)


def test_the_checkers_catch_wrong_derivatives():
    @cotan.custom_jvp
    def right_to_first_order(x):
        return jnp.sin(x)

    right_to_first_order.defjvps(lambda t, out, x: t * cotan.lax.stop_gradient(jnp.cos(x)))
    check_grads(lambda x, z: (jnp.sin(x), z * z.conj() * x[0]), (X, Z), 2, eps=1e-2, atol=1e-2, rtol=1e-2)
    check_grads(right_to_first_order, (X,), 1, eps=1e-2)
    for modes in (["fwd"], ["rev"]):
        with pytest.raises(AssertionError):
            check_grads(right_to_first_order, (X,), 2, modes, eps=1e-2)
    with pytest.raises(AssertionError, match="tangent"):
        check_jvp(jnp.sin, lambda xs, ts: (jnp.sin(*xs), ts[0]), (X,))
    with pytest.raises(AssertionError, match="cotangent"):
        check_vjp(jnp.sin, lambda x: (jnp.sin(x), lambda c: (c,)), (X,))


def test_linear_transpose_passes_through_a_conversion_between_integers():
    transposed = cotan.linear_transpose(lambda x: (2 * x).astype(np.int16), np.int32(1))
    assert transposed(np.int16(3)) == (6,)
