"""`odeint` against closed forms and SciPy."""

import numpy as np
import pytest
from oracle import assert_close
from scipy.integrate import solve_ivp

import cotan
import cotan.numpy as jnp
from cotan.experimental.ode import odeint
from cotan.test_util import check_grads


def test_a_pendulum_as_a_pytree():
    ts = np.linspace(0, 4, 9)
    slope = lambda y, t, drag: {"angle": y["speed"], "speed": jnp.cos(t) - drag * y["speed"] - jnp.sin(y["angle"])}
    reference = lambda t, y: [y[1], np.cos(t) - 0.3 * y[1] - np.sin(y[0])]
    expected = solve_ivp(reference, (0, 4), [2, 0], "DOP853", ts, rtol=1e-12, atol=1e-12).y
    found = odeint(slope, {"angle": 2.0, "speed": 0}, ts, 0.3)
    assert_close(np.stack([found["angle"], found["speed"]]), np.float32(expected))


def test_gradients_of_the_start_the_times_the_arguments_and_a_closure():
    def solved(y0, ts, a, b):
        return odeint(lambda y, t, a, n: -(a * t + b) * y * n, y0, ts, a, 1).sum()

    def exact(y0, ts, a, b):
        return (y0 * jnp.exp(-a * (ts[:, None] ** 2 - ts[0] ** 2) / 2 - b * (ts[:, None] - ts[0]))).sum()

    # A start at rest takes huge steps, which would be far too coarse for its derivative.
    for y0 in np.float32([[1, 2], [0, 0]]):
        args = y0, np.float32([0.5, 1, 1, 3]), 0.4, 0.7
        cotan.tree.map(assert_close, cotan.grad(solved, (0, 1, 2, 3))(*args), cotan.grad(exact, (0, 1, 2, 3))(*args))


def test_batches_complex_states_and_limits():
    rates, ts = np.complex64([1j, -1 + 3j]), np.float32([0, 1])
    found = cotan.vmap(lambda rate: odeint(lambda y, t: rate * y, 1 + 0j, ts))(rates)
    assert_close(found, np.exp(rates[:, None] * ts))
    pulse = lambda y, t: jnp.exp(-(((t - 0.5) * 50) ** 2))
    assert_close(odeint(pulse, 0.0, ts, hmax=0.02)[1], np.float32(np.sqrt(np.pi) / 50))
    assert np.isnan(odeint(pulse, 0.0, ts, hmax=0.02, mxstep=3)[1])
    assert np.isnan(odeint(lambda y, t: jnp.sqrt(0.5 - t), 0.0, ts)[1])
    with pytest.raises(TypeError, match="array of floats"):
        odeint(pulse, 0.0, np.arange(2))


@pytest.mark.slow
def test_second_order():
    with cotan.enable_x64():
        f = lambda y0, a: odeint(lambda y, t, a: jnp.sin(a * y + t), y0, np.float64([0, 0.5]), a)
        check_grads(f, (0.3, 0.8), order=2, modes=["rev"], atol=1e-4, rtol=1e-4)
