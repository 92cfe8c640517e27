"""Compiled kernels against NumPy, at the edges of their tiles and of their types."""

import itertools
import random

import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan._core import config

rng = np.random.default_rng(0)


def interpreted(function, *args):
    with config.interpret(True):
        return cotan.jit(function)(*args)


@pytest.mark.parametrize("target", ["host", "512", "128"])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ki,kj->ij", "ik,jk->ji", "bik,kbj->ibj", "kil,lkj->ij"])
def test_products_of_odd_sizes(subscripts, target):
    chooser = random.Random(subscripts + target)
    for dtype in "float32", "float64", "int32", "float32":
        sizes = {name: chooser.choice([2, 7, 33, 150, 301]) for name in "ij"} | {"k": chooser.choice([5, 64, 1100])}
        sizes |= {"b": 3, "l": 2}
        a, b = (
            rng.integers(-4, 5, [sizes[n] for n in names]).astype(dtype)
            for names in subscripts.split("->")[0].split(",")
        )
        with config.cpu_target(target), cotan.enable_x64(True):
            ours = cotan.jit(lambda a, b: jnp.einsum(subscripts, a, b))(a, b)
        np.testing.assert_array_equal(ours, np.einsum(subscripts, a, b, optimize=True))


@pytest.mark.parametrize("target", ["512", "avx2", "128"])
def test_the_rounding_error_of_a_long_product(target):
    a, b = (np.random.default_rng(seed).normal(size=(128, 4096)).astype("f") for seed in (1, 2))
    exact = a.astype("d") @ b.T.astype("d")
    with config.cpu_target(target):
        ours = cotan.jit(lambda a, b: a @ b.T)(a, b)
    assert np.std(np.asarray(ours) - exact) < 7e-7 * np.std(exact)


def test_a_bfloat16_product_is_rounded_before_it_is_widened():
    ones = np.ones((2, 257), jnp.bfloat16)  # 257 needs one bit more than the type has
    np.testing.assert_array_equal(cotan.jit(lambda x: (x @ x[0]).astype("float32"))(ones), [256, 256])


@pytest.mark.parametrize("columns", [100, 128])
def test_a_loop_of_products_with_packed_weights(columns):
    def run(w, xs):
        def step(total, x):
            return total + x.T @ (x @ w.T), x @ w.T

        return lax.scan(step, jnp.zeros((70, columns)), xs)

    w, xs = (rng.integers(-3, 4, shape).astype("f") for shape in ((columns, 70), (4, 9, 70)))
    total, ys = cotan.jit(run)(w, xs)
    np.testing.assert_array_equal(ys, xs @ w.T)
    np.testing.assert_array_equal(total, (xs.mT @ (xs @ w.T)).sum(0))


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_carries_that_trade_buffers(steps):
    def run(u, v, count):
        inner = lambda _, x: x[::-1] + 1
        return lax.fori_loop(0, count, lambda _, s: (lax.fori_loop(0, 3, inner, s[1]), s[0][::-1] * 2), (u, v))

    args = *rng.integers(0, 9, (2, 999)).astype("i"), steps
    np.testing.assert_array_equal(cotan.jit(run)(*args), interpreted(run, *args))


@pytest.mark.parametrize("shape", [(1000,), (37, 29)])
def test_batched_while_in_slices(shape):
    def count(n, limit):
        step = lambda s: (jnp.where(s[0] % 2 == 0, s[0] // 2, 3 * s[0] + 1), s[1] + 1)
        return lax.while_loop(lambda s: (s[0] != 1) & (s[1] < limit), step, (n, 0))

    args = rng.integers(1, 500, (2, *shape)).astype("i")
    np.testing.assert_array_equal(cotan.jit(jnp.vectorize(count))(*args), interpreted(jnp.vectorize(count), *args))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integer_operations_at_their_limits(dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, info.min + 1, info.max, 0, 1, 2, 7, 8, 31, 32, 64, -(info.min < 0)], dtype)
    x, y = map(np.array, zip(*itertools.product(values, values)))
    names = "div rem shift_left shift_right_logical shift_right_arithmetic max lt".split()

    def everything(x, y):
        return [getattr(lax, name)(x, y) for name in names] + [lax.clz(x), lax.population_count(x), -x, abs(x), x // 3]

    with cotan.enable_x64(True):
        for ours, theirs in zip(cotan.jit(everything)(x, y), interpreted(everything, x, y)):
            np.testing.assert_array_equal(ours, theirs)


SPECIAL = np.float32([0, -0.0, 0.5, -2.5, 1.5, 127.9, -129, 7e4, 2**31, -(2**31), 1e30, 1e-40, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(
    "dtype", "bool int4 int8 uint8 int32 uint32 float16 bfloat16 float8_e4m3fn float8_e5m2".split()
)
def test_conversions_of_special_values(dtype):
    there_and_back = lambda x: x.astype(getattr(jnp, dtype)).astype("float32")
    np.testing.assert_array_equal(cotan.jit(there_and_back)(SPECIAL), interpreted(there_and_back, SPECIAL))


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, -1.0, 2.0, 3.0, -2.5])
def test_constant_powers_of_special_values(exponent):
    with np.errstate(all="ignore"):
        expected = np.power(SPECIAL, np.full_like(SPECIAL, exponent))
    ours = np.asarray(cotan.jit(lambda x: lax.pow(x, exponent))(SPECIAL))
    np.testing.assert_allclose(ours, expected, rtol=3e-7)
    np.testing.assert_array_equal(np.signbit(ours[~np.isnan(ours)]), np.signbit(expected[~np.isnan(expected)]))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_extremes_keep_nan(axis):
    x = rng.standard_normal((700, 301)).astype("f")
    x[5, 300] = x[699, 0] = np.nan
    np.testing.assert_array_equal(cotan.jit(lambda x: (x.max(axis), x.min(axis)))(x), (x.max(axis), x.min(axis)))


@pytest.mark.parametrize(
    "shape, axis", [((20_000_003,), 0), ((3_000_001, 3), 0), ((400_000, 40), 0), ((3, 5_000_011), 1)]
)
def test_long_sums_are_accurate(shape, axis):
    total = cotan.jit(lambda x: x.sum(axis))(np.full(shape, 0.1, "f"))
    np.testing.assert_allclose(total, 0.1 * shape[axis], rtol=5e-5)


def test_results_do_not_depend_on_the_number_of_threads():
    def function(x, w, ids):
        y = cotan.nn.softmax(x @ w)
        return y.sum(), y.sum(0), x.T @ y, jnp.cumsum(x), cotan.ops.segment_sum(x, ids, 7)

    args = rng.standard_normal((2000, 700), "f"), rng.standard_normal((700, 130), "f"), rng.integers(0, 7, 2000, "i")
    results = []
    for threads in 1, 2, 5, 64:
        with config.num_threads(threads):
            results.append([np.asarray(x).tobytes() for x in cotan.jit(function)(*args)])
    assert results[1:] == results[:1] * 3


def test_a_very_long_chain_compiles():
    def chain(x):
        for n in range(3000):
            x = (x * 3 + n) % 1009 if n % 50 == 0 else x + 1
        return x

    x = np.arange(40, dtype="i")
    np.testing.assert_array_equal(cotan.jit(chain)(x), chain(x))


@pytest.mark.parametrize("target", ["host", "128"])
@pytest.mark.parametrize(
    "left, right, result", [("int8", "int8", "int32"), ("uint8", "uint8", "int32"), ("bfloat16",) * 2 + ("float32",)]
)
@pytest.mark.parametrize("terms", [67, 2101])
def test_narrow_products(terms, left, right, result, target):
    a, b = (
        rng.integers(-128, 128, (45, terms)).astype(getattr(jnp, left)),
        rng.integers(-128, 128, (terms, 50)).astype(getattr(jnp, right)),
    )
    with config.cpu_target(target):
        ours = cotan.jit(lambda a, b: [lax.dot(x, y, preferred_element_type=result) for x, y in ((a, b), (b.T, a.T))])(
            a, b
        )
    np.testing.assert_array_equal(ours[0], a.astype(result) @ b.astype(result))
    np.testing.assert_array_equal(ours[1].T, ours[0])


@pytest.mark.parametrize("dtype", ["float32", "bool", "int16"])
@pytest.mark.parametrize("count", [2, 3, 5])
def test_interleaved_stores(count, dtype):
    parts = list(rng.integers(0, 3, (count, 77, 13)).astype(dtype))
    np.testing.assert_array_equal(cotan.jit(lambda parts: jnp.stack(parts, -1))(parts), np.stack(parts, -1))


def test_uint32_with_a_signed_type_stays_in_32_bits():
    assert jnp.promote_types("uint32", "int8") == cotan.jit(jnp.add)(np.uint32(1), np.int8(1)).dtype == np.int32


@pytest.mark.parametrize("left, right", [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8")])
@pytest.mark.parametrize("terms", [16, 100, 768, 5001])
def test_bytes_times_a_vector(left, right, terms):
    rng = np.random.default_rng(terms)
    x, v = rng.integers(0, 256, (37, terms)).astype(left), rng.integers(0, 256, terms).astype(right)
    x[0], v[:8] = x.dtype.type(np.iinfo(left).min or 255), np.iinfo(right).min or 255
    product = cotan.jit(lambda x, v: cotan.lax.dot(x, v, preferred_element_type="int32"))
    np.testing.assert_array_equal(product(x, v), x.astype("int32") @ v.astype("int32"))


@pytest.mark.parametrize("shape", [(512, 300), (701, 257), (3, 200, 256), (300_001,), (300_000,)])
def test_reductions_that_read_both_halves_at_once(shape):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype("float32")
    reductions = [lambda x: x.sum(), lambda x: x.sum(0), lambda x: x.max(-1), lambda x: x @ np.ones(shape[-1], "f")]
    for reduce in reductions:
        np.testing.assert_array_equal(cotan.jit(reduce)(x), reduce(x))


def test_a_function_that_is_used_very_often_is_called_rather_than_repeated():
    def chain(x, numpy):
        for n in range(150):
            x = numpy.sin(x + n)
        return x

    x, compiled = np.linspace(0, 1, 100, dtype="float32"), cotan.jit(lambda x: chain(x, jnp))
    assert "x float> @routine" in compiled.lower(x).as_text("llvm")
    np.testing.assert_allclose(compiled(x), chain(x, np), atol=1e-5)


@pytest.mark.parametrize("size", [17, 40, 300])
@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_an_update_at_positions_that_are_computed_from_its_target(size, mode):
    """The positions are stored for the update's sake, after other nodes had been fused with them."""

    def update(x):
        y = jnp.floor(x[::2] / 3) * x[1::2] - 1
        at = (y[1:].astype("int32") + 5 * jnp.arange(size - 1)) % (size + 3)
        return y.at[at].add(y[0], mode=mode), y[1:] * 2, at + 1, lax.cond(x[0] > 0, lambda: at * 3, lambda: -at)

    x = np.random.default_rng(size).integers(-3, 4, 2 * size).astype("float32")
    for used in [0], [0, 1], [0, 2], [0, 3]:
        some = lambda x: [update(x)[n] for n in used]
        cotan.tree.map(np.testing.assert_array_equal, cotan.jit(some)(x), interpreted(some, x))


@pytest.mark.parametrize("width", [200, 1000])
def test_a_scatter_whose_tasks_have_partial_results_is_finished_before_it_is_read(width):
    def update(x, at, updates):
        numbers = lax.ScatterDimensionNumbers((0, 2), (), (0,), (2,), (0,))
        y = lax.scatter_add(x, at, jnp.broadcast_to(updates, (5, width, 1, 11)), numbers, mode="clip")
        return y * 3

    shapes = (2, 7, 1, width), (2, width, 11, 1), (2, 1, width, 1, 1)
    args = [rng.integers(0, 9, shape).astype(dtype) for shape, dtype in zip(shapes, "fif")]
    found = cotan.jit(cotan.vmap(update), donate_argnums=0)(*map(jnp.array, args))
    np.testing.assert_array_equal(found, interpreted(cotan.vmap(update), *args))


@pytest.mark.parametrize("shape", [(5000, 10), (10, 5000), (40000, 3)])
def test_reductions_that_read_one_array_in_different_orders(shape):
    def reductions(x):
        return (x != x).any(), x.sum(0), (x > 1).all(1), x.T.argmax()

    x = rng.integers(0, 9, shape).astype("float32")
    for pair in itertools.permutations(range(4), 2):
        some = lambda x: [reductions(x)[n] for n in pair]
        cotan.tree.map(np.testing.assert_array_equal, cotan.jit(some)(x), some(x))
