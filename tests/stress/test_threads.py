"""Threads that trace, compile and call at the same time."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import random_programs

import cotan
import cotan.numpy as jnp
from cotan import lax

THREADS = 8


@pytest.fixture
def together():
    """Runs `work(number)` on each thread, all starting at once and switching very often."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(work):
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(THREADS)))

    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_different_programs(together, count):
    together(lambda number: [random_programs.check(70_000 + count * number + n) for n in range(count)])


def test_one_function_under_many_transformations(together):
    @cotan.jit
    def powers(x):
        return lax.scan(lambda total, _: (total * x, None), jnp.ones_like(x), length=3)[0].sum()

    def work(number):
        for size in 1, 2, 3, 40_000:
            x = np.full(size, number, "float32")
            assert powers(x) == pytest.approx(size * number**3)
            np.testing.assert_array_equal(cotan.grad(powers)(x), 3 * x**2)
            np.testing.assert_array_equal(cotan.vmap(powers)(x), x**3)
            np.testing.assert_array_equal(cotan.jit(cotan.vmap(cotan.grad(cotan.grad(powers))))(x), 6 * x)

    together(work)


def test_contexts_belong_to_their_threads(together):
    third, barrier = cotan.jit(lambda x: jnp.asarray(x, float) / 3), threading.Barrier(THREADS)

    def work(number):
        wide, eager = number % 2 == 0, number % 4 < 2
        with cotan.enable_x64(wide), cotan.disable_jit(eager):
            barrier.wait()
            for _ in range(50):
                assert third(1).item() == (np.float64 if wide else np.float32)(1) / 3
            seen = []
            cotan.jit(lambda x: seen.append(isinstance(x, cotan.core.Tracer)))(1.0)
            assert seen == [not eager]
            barrier.wait()

    together(work)
    assert third(1).dtype == "float32"


def test_long_calls_and_donation(together):
    step = cotan.jit(lambda x: lax.fori_loop(0, 400, lambda _, y: y @ jnp.eye(128), x) + 1, donate_argnums=0)

    def work(number):
        x = jnp.full((128, 128), float(number))
        for _ in range(3):
            x = step(x)
        np.testing.assert_array_equal(x, np.full((128, 128), number + 3))

    together(work)


@pytest.mark.parametrize("mapped", [False, True])
def test_threads_inside_one_custom_rule_that_closes_over_a_tracer(mapped):
    first_inside, second_inside, first_done = threading.Event(), threading.Event(), threading.Event()

    def scaled(scale, x):
        function = cotan.custom_jvp(lambda y: scale * y)

        @function.defjvp
        def rule(primals, tangents):
            if first_inside.is_set():
                second_inside.set()
                assert first_done.wait(20)
            else:
                first_inside.set()
                assert second_inside.wait(20)
            return scale * primals[0], 3 * scale * tangents[0]

        return function(x)

    scale = x = jnp.full((2,) * mapped, 2.0)
    jaxpr = cotan.make_jaxpr(cotan.vmap(scaled) if mapped else scaled)(scale, x)

    def slope():
        return cotan.jvp(lambda x: cotan.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, scale, x)[0], (x,), (x,))[1]

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(slope)
        assert first_inside.wait(20)
        second = pool.submit(slope)
        np.testing.assert_array_equal(first.result(), 12)
        first_done.set()
        np.testing.assert_array_equal(second.result(), 12)


def test_caches_can_be_cleared_while_other_threads_call_jit(together):
    kept = [cotan.jit(lambda x: x) for _ in range(3000)]

    def work(number):
        for _ in range(20):
            if number:
                kept.extend(cotan.jit(lambda x: x) for _ in range(50))
            else:
                cotan.clear_caches()

    together(work)
