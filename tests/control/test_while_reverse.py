"""Reverse mode through loops whose number of steps is traced."""

import math

import numpy as np
import pytest
from oracle import assert_close

import cotan
from cotan import lax
from cotan.lax import _while_reverse


def wander(n, rate, x):
    return lax.fori_loop(0, n, lambda i, v: v + rate * lax.sin(v + i), x)


@pytest.fixture
def few_slots(monkeypatch):
    monkeypatch.setattr(_while_reverse, "FEWEST_SLOTS", 4)
    monkeypatch.setattr(_while_reverse, "MOST_SLOTS", 4)


def test_every_number_of_steps_agrees_with_forward_mode(few_slots):
    reverse, forward = (cotan.jit(jac(wander, (1, 2))) for jac in (cotan.grad, cotan.jacfwd))
    for n in (-1, 0, 1, 2, 3, 4, 5, 9, 10, 11, 21, 57):
        cotan.tree.map(assert_close, reverse(n, 0.1, 0.3), forward(n, 0.1, 0.3))


def test_recomputation_is_binomial(few_slots):
    steps = []

    def forward(state):
        cotan.debug.callback(lambda: steps.append(1))
        return [state[0] + 1]

    def backward(state, digits):
        return [digits[0] * 3 + state[0]]

    n = math.comb(3 + 4, 3)  # three slots and the spare one, so no step should run more than four times
    with cotan.enable_x64():
        zero = cotan.numpy.uint64(0)
        (found,) = _while_reverse.reverse_steps(cotan.numpy.int64(n), [zero], forward, [zero], backward)
    assert int(found) == sum(i * 3**i for i in range(n)) % 2**64
    assert len(steps) == 4 * n - math.comb(3 + 4, 3 + 1)


def test_second_order_and_batches(few_slots):
    counts, rates = np.int32([3, 0, 12]), np.float32([0.1, 0.2, 0.3])
    expected = np.stack([cotan.jacfwd(cotan.jacfwd(wander, 1), 1)(int(n), r, 0.3) for n, r in zip(counts, rates)])
    for outer in (cotan.jacfwd, cotan.grad):
        second = outer(cotan.grad(wander, 1), 1)
        assert_close(cotan.jit(cotan.vmap(second, (0, 0, None)))(counts, rates, 0.3), expected, 1e-4)


def test_a_finished_lane_does_not_reach_a_gradient():
    def shrink(a, x):
        return lax.while_loop(lambda v: v > 0, lambda v: a * lax.sqrt(v) - 2, x)

    xs = np.float32([[100, -1, 0], [1, 9, 0], [-4, -5, -6]])
    total = lambda a, xs: lax.reduce_sum(cotan.vmap(cotan.vmap(shrink, (None, 0)), (None, 0))(a, xs), (0, 1))
    each = [cotan.jacfwd(shrink, (0, 1))(np.float32(1.1), x) for x in xs.flat]
    da, dx = cotan.grad(total, (0, 1))(np.float32(1.1), xs)
    assert_close(da, sum(pair[0] for pair in each))
    assert_close(dx, np.reshape([pair[1] for pair in each], xs.shape))


def test_linearize_and_transpose():
    def power(x):
        return lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] * s[0]), (1.0, x))[1]

    assert cotan.linearize(power, 1.0)[1](2.0) == 12
    assert cotan.linear_transpose(power, 1.0)(2.0)[0] == 12
