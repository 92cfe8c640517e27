"""Huge arrays, long programs, deep nesting and long runs."""

import gc
import tracemalloc

import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan import lax

HUGE = 2**31 + 1000


def test_positions_beyond_32_bits_need_no_memory():
    @cotan.jit
    def last_of_each(row, column):
        with cotan.enable_x64(True):
            positions = jnp.arange(3 * HUGE).reshape(3, HUGE)
            return positions[:, -1], positions[row, column], positions[::-1, ::-1].T[0]

    ends = [HUGE - 1, 2 * HUGE - 1, 3 * HUGE - 1]
    assert cotan.tree.map(lambda x: x.tolist(), last_of_each(2, -2)) == (ends, 3 * HUGE - 2, ends[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("transform", [cotan.jit, lambda f: f], ids=["jit", "eager"])
def test_an_array_of_over_2_to_the_31_elements(transform):
    x, places = cotan.jit(lambda: jnp.zeros(HUGE, "int8").at[HUGE - 3].set(5))(), np.array([HUGE - 3, 3], "uint32")
    checks = [
        (lambda x, i: [x[HUGE - 3], x[-3], x[::-1][2], x.max(), x.sum(), x.reshape(8, -1)[i[1] + 4, -3]], [5] * 6),
        (lambda x, i: x[i], [5, 0]),
        (lambda x, i: x.at[i].add(2)[-4:], [0, 7, 0, 0]),
        (lambda x, i: jnp.pad(x, 1)[-5:], [0, 5, 0, 0, 0]),
    ]
    for function, expected in checks:
        np.testing.assert_array_equal(transform(function)(x, places), expected)
    with cotan.enable_x64(True):
        assert transform(jnp.argmax)(x) == HUGE - 3


@pytest.mark.parametrize("function", [jnp.argmax, jnp.argsort, lambda x: jnp.flatnonzero(x, size=1)])
def test_positions_that_int32_cannot_hold_are_refused(function):
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        cotan.eval_shape(function, cotan.ShapeDtypeStruct((HUGE,), "int8"))


def test_an_eager_sum_makes_no_wide_copy():
    x = jnp.ones(1 << 22, "int8")
    assert x.sum() == x.size and x.sum().dtype == "int32" and (x > 0).reshape(4, -1).sum(1).tolist() == [1 << 20] * 4
    assert cotan.grad(lambda x: x.sum())(x.astype("bfloat16")).min() == 1


@pytest.mark.parametrize(
    "make", [lambda: jnp.ones(1 << 45), lambda: cotan.jit(lambda x: jnp.full(1 << 45, x))(1.0).block_until_ready()]
)
def test_an_allocation_that_is_too_large_names_its_size(make):
    with pytest.raises(MemoryError, match=f"{4 << 45}|128\\. TiB"):
        make()
    assert jnp.ones(3).sum() == 3


@pytest.mark.parametrize("steps", [1500, pytest.param(25_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(), (50,)])
def test_a_long_program_does_not_recurse(steps, shape):
    def chain(x):
        for n in range(steps):
            x = (x[..., ::-1] if shape and n % 100 == 0 else x) * 2 - x
        return x.sum()

    value, gradient = cotan.jit(cotan.value_and_grad(chain))(jnp.full(shape, 3.0))
    assert value == 3 * gradient.size and (gradient == 1).all()


NESTINGS = {
    "jit": cotan.jit,
    "checkpoint": cotan.checkpoint,
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.negative, x),
    "scan": lambda f: lambda x: lax.scan(lambda y, _: (f(y), None), x, length=1)[0],
}


@pytest.mark.parametrize("name", NESTINGS)
def test_deep_nesting_works_or_is_refused(name):
    def nested(depth):
        function = lambda x: x * x
        for _ in range(depth):
            function = NESTINGS[name](lambda x, inner=function: inner(x) + 1)
        return function

    assert cotan.jit(cotan.value_and_grad(nested(30)))(3.0) == (39, 6)
    with pytest.raises(RecursionError, match="nest about 40 deep"):
        cotan.jit(nested(400))(3.0)
    assert cotan.grad(nested(2))(3.0) == 6


def test_a_program_that_doubles_at_every_level_is_refused():
    function = jnp.sin
    for _ in range(40):
        function = cotan.jit(lambda x, inner=function: inner(inner(x)))
    with pytest.raises(ValueError, match="at most 2,000,000"):
        function(1.0)


def test_calls_leave_nothing_behind():
    step, x = cotan.jit(lambda state: {"w": jnp.sin(state["w"])}, donate_argnums=0), jnp.ones(4)

    def in_use_after(calls):
        for _ in range(calls):
            step({"w": cotan.grad(lambda y: (y * y).sum())(x)})
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -in_use_after(100) + in_use_after(1000) < 8000
    finally:
        tracemalloc.stop()
