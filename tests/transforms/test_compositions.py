"""Transformations that meet in unusual ways: odd tangents, closures, donation, threads and depth."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import check

import cotan
import cotan.numpy as jnp
from cotan import lax

X = np.float32([0.5, -1, 2])
Z = np.complex64([1 + 2j, -0.5j, 0.3])
HOLED = np.float32([0.5, np.nan, 2])


def repeat(lib, f, x, times=2):
    return lib.lax.scan(lambda carry, _: (f(carry), None), x, length=times)[0]


def counting(lib):
    """A custom rule that is not the true derivative, with an integer beside its float."""
    f = lib.custom_vjp(lambda i, x: (i + 1, x * i))
    f.defvjp(lambda i, x: (f(i, x), i), lambda i, g: (None, 3 * i * g[1]))
    return lambda pair: f(*pair)


def noisy(lib, pair):
    return lib.random.split(pair[0])[0], pair[1] * lib.random.normal(pair[0])


AS_IN_JAX = {
    "integer carry": lambda j: j.grad(lambda y: repeat(j, counting(j), (1, y), 3)[1])(1.5),
    "key carry": lambda j: j.grad(lambda y: repeat(j, functools.partial(noisy, j), (j.random.key(0), y))[1])(X[0]),
    "complex carry": lambda j: j.grad(lambda z: abs(repeat(j, lambda c: c * z.conj() + 1j, z)).sum())(Z),
    "complex transpose": lambda j: j.linear_transpose(j.jit(lambda z: z.conj() * 1j + z.real), Z)(j.numpy.asarray(Z)),
    "no examples": lambda j: j.vmap(j.grad(lambda y: j.lax.cond(y > 0, j.numpy.sin, j.numpy.exp, y)))(X[:0]),
    "no steps": lambda j: j.grad(lambda y: j.lax.scan(lambda c, x: (c * x, c), y, X[:0], unroll=2)[1].sum() + y)(1.0),
    "masked NaN": lambda j: j.grad(lambda y: j.numpy.nanvar(y) + j.nn.softmax(y, where=X > 0)[0])(HOLED),
    "unused NaN carry": lambda j: j.grad(lambda y: repeat(j, lambda c: (c[0] * 2, (-c[1]) ** 0.5), (y, y))[0])(1.0),
    "stray static index": lambda j: j.grad(lambda y: y[7] + 2 * y[-9])(X),
    "weak input": lambda j: j.grad(lambda y: (y * X).sum())(1.0),
    "strong cotangent": lambda j: j.vjp(j.jit(lambda y: repeat(j, j.numpy.sin, y)), 1.0)[1](np.float32(1)),
}


@pytest.mark.parametrize("name", AS_IN_JAX)
def test_agrees_with_jax(name):
    check(AS_IN_JAX[name])


def scaling(a, reverse):
    """`x * a`, whose rule closes over `a` and claims ten times the slope."""
    if reverse:
        f = cotan.custom_vjp(lambda x: x * a)
        f.defvjp(lambda x: (x * a, None), lambda _, g: (10 * a * g,))
    else:
        f = cotan.custom_jvp(lambda x: x * a)
        f.defjvps(lambda t, out, x: 10 * a * t)
    return f


@pytest.mark.parametrize("reverse", [False, True])
def test_rules_that_close_over_the_tracers_of_several_transformations(reverse):
    def product(y, factors):
        step = cotan.checkpoint(lambda c, a: (lax.cond(a > 0, scaling(a, reverse), lambda c: c * a, c), None))
        return lax.scan(step, y, factors)[0]

    gradient = cotan.grad(lambda y: cotan.vmap(product, (None, 0))(y, np.stack([X, -X])).sum())
    assert gradient(1.0) == cotan.jit(gradient)(1.0) == -100 + 10


PASSING_ON = {
    "cond": lambda x: lax.cond(True, lambda y: y, jnp.negative, x),
    "no steps": lambda x: lax.fori_loop(0, 0, lambda _, y: -y, x),
    "checkpoint": cotan.checkpoint(lambda y: y),
    "remembered constant": cotan.checkpoint(lambda y: jnp.asarray(X)),
}


@pytest.mark.parametrize("f", PASSING_ON.values(), ids=PASSING_ON)
def test_donating_a_result_spares_what_it_was_made_from(f):
    x = jnp.asarray(X)
    assert_array_equal(cotan.jit(jnp.negative, donate_argnums=0)(f(x)), -X)
    assert_array_equal(f(x), X)


def test_threads_transform_one_jitted_function_at_once():
    shared = cotan.jit(lambda x: lax.while_loop(lambda y: y < 20, lambda y: repeat(cotan, lambda c: c * x, y), x))
    barrier = threading.Barrier(4)

    def work(transform):
        barrier.wait(timeout=60)
        return float(transform(shared)(2.0))

    transforms = [cotan.grad, cotan.jacfwd, cotan.hessian, lambda f: cotan.jit(cotan.grad(f))]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, transforms)) == [80, 80, 160, 80]


LAYERS = {
    "jit": cotan.jit,
    "checkpoint": cotan.checkpoint,
    "scan": lambda f: lambda x: repeat(cotan, f, x, 1),
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.negative, x),
    "vmap": lambda f: lambda x: cotan.vmap(f)(x[None])[0],
}


@pytest.mark.parametrize("name", LAYERS)
def test_deep_nesting(name):
    f, value, slope = jnp.sin, np.sin(1.0), np.cos(1.0)
    for _ in range(20):
        f = LAYERS[name](lambda x, inner=f: jnp.sin(inner(x)))
        value, slope = np.sin(value), slope * np.cos(value)
    assert_allclose(cotan.jit(cotan.value_and_grad(f))(1.0), (value, slope), rtol=1e-5)


@pytest.mark.parametrize("size", [512, 530])
def test_a_loop_over_many_examples_runs_in_slices(size):
    def power(count, x, w):
        return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] * x * w), (0, jnp.ones(3)))[1]

    counts, xs = np.arange(size) % 5, np.linspace(0.5, 1.5, 3 * size, dtype=np.float32).reshape(3, size)
    mapped = cotan.vmap(power, (0, 1, None), 1)
    assert "scan" in str(cotan.make_jaxpr(mapped)(counts, xs, 0.9))
    values = (xs * 0.9) ** counts
    assert_allclose(cotan.jit(mapped)(counts, xs, 0.9), values, rtol=1e-5)
    of_xs, of_w = cotan.jit(cotan.grad(lambda *args: mapped(counts, *args).sum(), (0, 1)))(xs, 0.9)
    assert_allclose(of_xs, counts * values / xs, rtol=1e-5)
    assert_allclose(of_w, (counts * values).sum() / 0.9, rtol=1e-4)
    inside = cotan.vmap(cotan.grad(lambda *args: power(*args).sum(), 1), (0, 1, None), 1)
    assert_allclose(cotan.jit(inside)(counts, xs, 0.9), of_xs, rtol=1e-5)
