"""Places where array compilers and differentiation tend to go wrong. Expected values come from mathematics or NumPy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cotan as jax
import cotan.numpy as jnp
from cotan import lax

both_ways = pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "compiled"])


def derivatives(f, x, count):
    found = []
    for _ in range(count):
        f = jax.grad(f)
        found.append(f(x))
    return found


# A function, a point where its usual formula divides by zero or multiplies zero by infinity, and its derivatives there.
SINGULAR = {
    "array of powers": (lambda x: (x ** jnp.arange(5)).sum(), 0.0, [1, 2, 6]),
    "float powers": (lambda x: (x ** jnp.arange(5.0)).sum(), 0.0, [1, 2, 6]),
    "float_power": (lambda x: jnp.float_power(x, 2), 0.0, [0, 2, 0]),
    "power zero": (lambda x: x**0 + x**1, 0.0, [1, 0, 0]),
    "exponent of zero": (lambda y: 0.0**y, 3.0, [0, 0]),
    "polyval": (lambda x: jnp.polyval(jnp.array([2.0, 5, -3, 7]), x), 0.0, [-3, 10, 12]),
    "vander": (lambda x: jnp.vander(x[None], 4).sum(), 0.0, [1, 2, 6]),
    "product": (lambda x: jnp.prod(jnp.stack([x, x, x, 2.0])), 0.0, [0, 0, 12]),
    "running product": (lambda x: jnp.cumprod(jnp.stack([x, 3.0, x])).sum(), 0.0, [4, 6, 0]),
    "scattered product": (lambda x: jnp.stack([x, 2.0]).at[0].multiply(x, unique_indices=True).sum(), 0.0, [0, 2]),
    "determinant": (lambda x: jnp.linalg.det(jnp.array([[1.0, 2], [2, 4]]) + x * jnp.eye(2)), 0.0, [5, 2]),
    "sinc": (jnp.sinc, 0.0, [0, -(np.pi**2) / 3, 0, np.pi**4 / 5]),
    "logaddexp tie": (lambda x: jnp.logaddexp(x, 0.0), 0.0, [0.5, 0.25, 0]),
    "logaddexp masked": (lambda x: jnp.logaddexp(x, -jnp.inf), 1.0, [1, 0]),
    "logsumexp masked": (lambda x: jax.nn.logsumexp(jnp.stack([x, -jnp.inf, 0.0])), 0.0, [0.5, 0.25]),
    "softmax masked": (lambda x: jax.nn.softmax(jnp.stack([x, -jnp.inf, 0.0]))[0], 0.0, [0.25, 0]),
    "softplus": (jax.nn.softplus, 200.0, [1, 0]),
    "sigmoid": (jax.nn.sigmoid, -200.0, [0, 0]),
    "log_sigmoid": (jax.nn.log_sigmoid, -200.0, [1, 0]),
    "elu": (jax.nn.elu, 200.0, [1, 0]),
    "tanh": (jnp.tanh, 200.0, [0, 0]),
    "xlogy": (lambda y: jax.scipy.special.xlogy(0.0, y), 0.0, [0]),
    "arctan2": (lambda y: jnp.arctan2(y, 2.0), 0.0, [0.5, 0]),
    "hypot": (lambda x: jnp.hypot(x, 2.0), 0.0, [0, 0.5]),
}


@both_ways
@pytest.mark.parametrize("name", SINGULAR)
def test_derivatives_where_the_usual_formula_breaks(name, run):
    f, x, expected = SINGULAR[name]
    assert_allclose(run(lambda x: derivatives(f, x, len(expected)))(x), expected, rtol=1e-5, atol=1e-6)


# Slopes whose usual formula cancels, overflows or underflows in float32 although the answer is representable.
DELICATE = {
    "sinc": (jnp.sinc, mpmath.sincpi, [1e-6, 1e-4, 1e-2, 0.1, 0.4]),
    "expm1": (jnp.expm1, mpmath.expm1, [-30, -12, 1e-8]),
    "sigmoid": (jax.nn.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), [-30, -10]),
    "log1p": (jnp.log1p, mpmath.log1p, [1e-9, -0.999]),
    "arcsinh": (jnp.arcsinh, mpmath.asinh, [1e-9, 1e25]),
    "arccosh": (jnp.arccosh, mpmath.acosh, [1.001, 1e25]),
    "arcsin": (jnp.arcsin, mpmath.asin, [0.9999]),
    "hypot": (lambda x: jnp.hypot(x, x), lambda x: mpmath.hypot(x, x), [1e-25, 1e25]),
    "quotient": (lambda x: 1e-20 / x, lambda x: mpmath.mpf(1e-20) / x, [1e-22]),
}


@both_ways
@pytest.mark.parametrize("name", DELICATE)
def test_slopes_keep_their_relative_accuracy(name, run):
    f, exact, points = DELICATE[name]
    points = np.float32(points)
    with mpmath.workdps(80):
        expected = [float(mpmath.diff(exact, mpmath.mpf(float(x)), h=abs(float(x)) * 1e-20)) for x in points]
    assert_allclose(run(jax.vmap(jax.grad(f)))(points), expected, rtol=1e-3)


@both_ways
def test_branches_and_steps_that_an_example_does_not_take_leave_its_gradient_alone(run):
    def chosen(x, scale):
        return lax.switch((x > 0).astype(int) + (x > 5), [lambda v: v * scale, jnp.log, lambda v: jnp.sqrt(v - 5)], x)

    def rooted(x, count):
        return lax.fori_loop(0, count, lambda _, v: jnp.sqrt(v), x)

    of_x, of_scale = run(jax.grad(lambda x, s: jax.vmap(chosen, (0, None))(x, s).sum(), (0, 1)))(
        np.float32([-2, 0, 4, 9]), 3.0
    )
    assert_allclose([*of_x, of_scale], [3, 3, 0.25, 0.25, -2], rtol=1e-6)
    x, counts = np.float32([-1, 0, 16]), np.int32([0, 0, 2])
    assert_allclose(run(jax.vmap(jax.grad(rooted)))(x, counts), [1, 1, 1 / 32], rtol=1e-6)
    assert_allclose(run(jax.grad(lambda v: jax.vmap(rooted)(v, counts).sum()))(x), [1, 1, 1 / 32], rtol=1e-6)


@both_ways
def test_two_mapped_axes_of_one_size_are_not_confused(run):
    def f(n, x):
        total = lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] + x), (0, 0.0))[1]
        return lax.cond(n > 1, lambda: total, lambda: -x) + jnp.arange(3.0).at[n].set(x)[2]

    ns, xs = np.int32([2, 0, 1]), np.float32([1, 10, 100])
    expected = np.array([[f(n, x) for x in xs] for n in ns])
    assert_array_equal(run(jax.vmap(jax.vmap(f, (None, 0)), (0, None)))(ns, xs), expected)
    assert_array_equal(run(jax.vmap(jax.vmap(f, (0, None)), (None, 0), 1))(ns, xs), expected)


EMPTY = {
    "sum": lambda x: x.sum(0),
    "product": lambda x: x.prod(0),
    "contraction": lambda x: x.T @ x,
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "sort": lambda x: jnp.sort(x, 0),
    "join": lambda x: jnp.concatenate([x, jnp.ones((1, 2))]),
    "pad": lambda x: jnp.pad(x, 1),
    "gather": lambda x: x[:, jnp.array([1, 1, 0])],
    "scatter": lambda x: jnp.ones((3, 2)).at[jnp.zeros(0, int)].add(x),
    "scan": lambda x: lax.scan(lambda c, row: (c * row, c), jnp.ones(2), x, reverse=True)[0],
    "map": lambda x: lax.map(jnp.sin, x),
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x),
    "vmap": lambda x: jax.vmap(jnp.outer)(x, x),
}


@both_ways
@pytest.mark.parametrize("name", EMPTY)
def test_empty_arrays_under_grad_and_vmap(name, run):
    f, x = EMPTY[name], jnp.zeros((0, 2))
    assert run(jax.grad(lambda y: f(y).sum()))(x).shape == (0, 2)
    assert_array_equal(run(jax.vmap(f))(jnp.zeros((3, 0, 2))), np.stack([f(x)] * 3), strict=True)
    assert run(jax.vmap(f))(jnp.zeros((0, 0, 2))).shape == (0, *f(x).shape)


@both_ways
def test_every_slice_transposes_to_its_own_elements(run):
    x = np.arange(1, 6, dtype=np.float32)
    ends = [None, -7, -2, 0, 3, 7]
    slices = [slice(a, b, step) for a in ends for b in ends for step in (-4, -1, 2, 6)][::5]
    gradients = run(lambda v: [jax.grad(lambda y: (y[s] ** 2).sum() / 2)(v) for s in slices])(jnp.asarray(x))
    for s, gradient in zip(slices, gradients):
        expected = np.zeros(5)
        expected[s] = x[s]
        assert_array_equal(gradient, expected, err_msg=str(s))


@both_ways
def test_repeated_and_dropped_indices_in_gradients(run):
    index, weights = np.array([2, 0, 2, 9]), np.float32([1, 10, 100])

    def gradient(f, x):
        return run(jax.grad(f))(jnp.asarray(x, float))

    assert_array_equal(gradient(lambda v: jnp.zeros(3).at[index].add(v) @ weights, [1] * 4), [100, 1, 100, 0])
    assert_array_equal(gradient(lambda v: v.at[index].get(mode="fill", fill_value=0).sum(), [1] * 3), [1, 0, 2])
    assert_array_equal(gradient(lambda v: jax.ops.segment_max(v, index, 3)[2], [5, 9, 7, 99]), [0, 0, 1, 0])
    # Whichever of two updates wins, the gradient belongs to that one.
    value, slope = run(jax.value_and_grad(lambda v: jnp.zeros(3).at[index].set(v)[2]))(jnp.array([5.0, 9, 7, 99]))
    assert slope @ np.float32([5, 9, 7, 99]) == value and slope.sum() == 1


@both_ways
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_sums_that_transformations_make_are_accurate(run, dtype):
    ones = jnp.ones(4096, dtype)
    assert run(jax.grad(lambda s: (s * ones).sum()))(dtype(1)) == 4096
    assert run(jax.grad(lambda s: jax.vmap(jnp.multiply, (None, 0))(s, ones) @ ones))(dtype(1)) == 4096
    assert run(jax.vmap(lambda x: lax.psum(x, "i"), axis_name="i", out_axes=None))(ones) == 4096
    assert run(jnp.cumsum)(ones)[-1] == 4096
    assert run(jax.vmap(lambda x: lax.pmean(x, "i"), axis_name="i", out_axes=None))(ones * 32) == 32


@both_ways
def test_an_update_reads_the_array_as_it_was(run):
    x = np.arange(64, dtype=np.float32).reshape(8, 8)

    def step(_, a):
        a = a.at[:, 1:].set(a[:, :-1]).at[::-1].add(a)
        return lax.dynamic_update_slice(a, a.T[:7], (1, 0))

    expected = x
    for _ in range(2):
        shifted = np.concatenate([expected[:, :1], expected[:, :-1]], 1) + expected[::-1]
        expected = np.concatenate([shifted[:1], shifted.T[:7]])
    assert_array_equal(run(lambda a: lax.fori_loop(0, 2, step, a))(x), expected)
    swapped = run(lambda a: lax.fori_loop(0, 3, lambda _, pair: (pair[1].T, pair[0]), (a, a + 1)))(x)
    assert_array_equal(swapped, [(x + 1), x.T])


def test_cached_traces_tell_equal_values_of_different_types_apart():
    f = jax.checkpoint(lambda k, x: jnp.full(2, k), static_argnums=0)
    assert [f(k, 0).dtype.kind for k in (1, True, 1.0)] == ["i", "b", "f"]
    g = jax.checkpoint(lambda k, x: x / k, static_argnums=0)
    assert [g(k, 1.0) for k in (0.0, -0.0)] == [np.inf, -np.inf]
    h = jax.jit(lambda k, x: x / k, static_argnums=0)
    assert [h(k, 1.0) for k in (0.0, -0.0)] == [np.inf, -np.inf]


def test_threads_keep_their_own_traces_and_axis_names():
    barrier = threading.Barrier(3)

    def work(size):
        def f(x):
            barrier.wait(timeout=60)
            return lax.psum(jax.checkpoint(jnp.square)(x), "i") * lax.axis_size("i")

        return float(jax.grad(lambda x: jax.vmap(f, None, None, "i", size)(x))(1.0))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [2, 3, 5])) == [8, 18, 50]
