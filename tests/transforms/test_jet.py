import math

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import check, lookup

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan.experimental.jet import jet

SERIES = np.random.default_rng(0).uniform(0.2, 1, (5, 3)).astype(np.float32)


@pytest.mark.parametrize("scaled", [True, False])
def test_agrees_with_jax(scaled):
    def run(jax, terms):
        def f(x, y):
            z = jax.numpy.tanh(jax.numpy.outer(x, y) @ x) / jax.numpy.sqrt(y)
            return {"a": jax.jit(lambda v: jax.numpy.exp(v).sum())(z), "b": jax.numpy.where(x > 0.5, x**3, z[::-1])}

        series = [list(terms[1:]), list(terms[:0:-1])]
        return lookup(jax, "experimental.jet").jet(f, (terms[0], terms[1]), series, factorial_scaled=scaled)

    check(run, SERIES, tol=2e-3, weak=False)


FUNCTIONS = {
    "tan of log": (lambda x: jnp.tan(jnp.log(x)), lambda x: mpmath.tan(mpmath.log(x))),
    "power": (lambda x: x**x, lambda x: x**x),
    "lgamma": (lax.lgamma, mpmath.loggamma),
    "softplus": (cotan.nn.softplus, lambda x: mpmath.log(1 + mpmath.exp(x))),
    "scan": (lambda x: lax.scan(lambda c, _: (c * x, None), x, length=4)[0], lambda x: x**5),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_high_orders_agree_with_mpmath(name):
    ours, exact = FUNCTIONS[name]
    order = 4 if name == "scan" else 7
    with cotan.enable_x64(), mpmath.workdps(40):
        value, terms = jet(ours, (1.3,), [[1.0] + [0.0] * (order - 1)], factorial_scaled=False)
        expected = [float(c) for c in mpmath.taylor(exact, mpmath.mpf(1.3), order)]
    assert_allclose([value, *terms], expected, rtol=1e-8)


def test_the_work_is_polynomial_in_the_order():
    def size(order):
        return len(cotan.make_jaxpr(lambda x: jet(lambda y: jnp.tanh(jnp.sin(y)), (x,), [[x] * order]))(1.0).eqns)

    assert size(16) < 2**4 * size(8)


def test_long_programs_constant_outputs_and_gradients():
    def long(x):
        for _ in range(1500):
            x = x + 1
        return x, 2.0

    assert jet(long, (0.0,), [[1.0, 5.0]]) == ((1500, 2), ([1, 5], [0, 0]))
    assert_allclose(cotan.grad(lambda x: jet(jnp.sin, (x,), [[1.0, 0.0]])[1][1])(1.0), -math.cos(1), rtol=1e-6)
    with pytest.raises(ValueError, match="inconsistent lengths"):
        jet(jnp.add, (1.0, 1.0), [[1.0], [1.0, 2.0]])
