import array
import enum

import numpy as np
import pandas
import pytest
from expressions import check_expression, check_expression_error, table
from oracle import x64

import cotan
import cotan.numpy as jnp

CREATION = """
    jnp.array(1), jnp.array(1.5), jnp.array(True), jnp.array(1j), jnp.array(1, float), jnp.array(1, ndmin=2)
    jnp.array([1, 2.0]), jnp.array([]), jnp.array([[], []]), jnp.array([True, 2]), jnp.array(range(3))
    jnp.array([np.float16(1), 1.0]), jnp.array([np.int8(1), 1]), jnp.array([jnp.bfloat16(1), 1.0])
    jnp.array([2**31, 1.0]), jnp.array(2**31, "uint32"), jnp.array([1.7], int), jnp.array(np.arange(3.0))
    jnp.array([w, 1.0]), jnp.array([[k, 2], (3, w)]), jnp.array([v, v], "float16"), jnp.array([v, np.ones(5)])
    jnp.array(["1.5", 2], float), jnp.array(np.array(["2020-01-01"], "M8[D]"), int), jnp.array(np.timedelta64(3), float)
    jnp.array([v[0] * 1e10, k], int), jnp.astype(1e10, int), lax.full(2, 1.0)
    jnp.asarray(w), jnp.asarray(w, "float32"), jnp.array(w), jnp.asarray(x, int), jnp.asarray(n, bool)
    jnp.astype(n, None), jnp.astype(w, float), jnp.astype(z, bool), jnp.astype(3, "int8"), jnp.copy(w), x.copy()
    jnp.frombuffer(b"abcd", "uint8", 2, 1), jnp.fromstring("1 2.5", sep=" ")
    jnp.zeros(2), jnp.ones((2, 0), int), jnp.empty((), bool)
    jnp.zeros(np.array([1, 2])), jnp.ones(np.int64(2), complex)
    jnp.full(2, 3), jnp.full((), w), jnp.full((2, 5), v), jnp.full(2, -1, "uint32"), jnp.full(2, 1.5, int)
    jnp.zeros_like(w), jnp.ones_like(n, float), jnp.empty_like(x, shape=2), jnp.zeros_like(1), jnp.ones_like(np.ones(2))
    jnp.full_like(n, 2.5), jnp.full_like(w, v, shape=5), jnp.zeros_like(jax.ShapeDtypeStruct((2,), "int8"))
    jnp.arange(3), jnp.arange(2.5), jnp.arange(2, 11, 3), jnp.arange(5, -4, -2), jnp.arange(3, 1), jnp.arange(-2)
    jnp.arange(1, 2, 0.3), jnp.arange(3, step=2), jnp.arange(np.int8(3)), jnp.arange(0.5, 4, dtype=int)
    jnp.arange(9, 0, -3, "uint8"), jnp.arange(1, 4, dtype="bfloat16"), jnp.arange(3, dtype=complex)
    jnp.linspace(0, 1, 5), jnp.linspace(0, 10, 4, dtype=int), jnp.linspace(w, 1, 3, False, True)
    jnp.linspace(0, 1, 1, retstep=True), jnp.linspace(0, 1, 0), jnp.linspace(0, 1, 1, False), jnp.linspace(0, 1j, 3)
    jnp.linspace(x, 1, 3, axis=-1), jnp.linspace(v, v * 2, 2, axis=1, retstep=True), jnp.linspace(jnp.float16(0), 1, 3)
    jnp.logspace(0, w, 4), jnp.logspace(v, 2, 3, False, 2.0, axis=1), jnp.geomspace(-1, -8, 4)
    jnp.geomspace(abs(v), 9, 3, False, axis=1), jnp.geomspace(1j, 8j, 4)
    jnp.eye(3), jnp.eye(2, 4, k), jnp.eye(3, 2, -1, int), jnp.identity(2, bool), jnp.eye(0), jnp.tri(3, 4, -1)
    jnp.meshgrid(v, i), jnp.meshgrid(v, i, b, indexing="ij", sparse=True), jnp.meshgrid(v), jnp.meshgrid()
    jnp.mgrid[:3], jnp.mgrid[:2, 0:1:3j], jnp.ogrid[:2, 1:7:2], jnp.indices((2, 3)), jnp.indices((2, 3), float, True)
    jnp.r_[1:4, 0, v], jnp.c_[v, v], jnp.r_["0,2,0", 1:3, 4], jnp.r_["c", v], jnp.r_["1,2", v, v], jnp.r_[0:1:3j]
    jnp.fromfunction(lambda p, q: p * 10 + q, (2, 3)), jnp.fromfunction(lambda p: jnp.stack([p, p]), (3,), dtype=int)
    jnp.vander(v), jnp.vander(i, 3, True), jnp.vander(z[0], 2), jnp.vander(v, 0)
    lax.full((2,), w), lax.full_like(w, 1, shape=(2,)), lax.iota(float, 3), lax.broadcasted_iota(int, (2, 3), 1)
"""


@table(CREATION)
def test_matches_jax(expression):
    check_expression(expression)


@pytest.mark.slow
@table(CREATION)
def test_matches_jax_in_64_bits(expression):
    with x64():
        check_expression(expression)


@table("""
    jnp.array([2**31])
    jnp.array(2**31)
    jnp.array(np.nan, int)
    jnp.array(-1, "uint32")
    jnp.array([None, 1])
    jnp.array(["a"])
    jnp.array([1.0, "1.5"])
    jnp.array(np.array(["2020-01-01"], "M8[D]"))
    jnp.array({1: 2})
    jnp.array([[1], [1, 2]])
    jnp.array([1], order="F")
    jnp.zeros(2, 3)
    jnp.zeros(-1)
    jnp.zeros(2.0)
    jnp.zeros_like([1])
    jnp.full(2, v)
    jnp.arange(v)
    jnp.arange(0, 3, 0)
    jnp.arange(0, 3, 1j)
    jnp.linspace(0, 1, -1)
    jnp.eye(-1)
    jnp.meshgrid(x)
    jnp.fromiter([1], int)
    jax.jit(jnp.arange)(3)
    jax.jit(jnp.zeros)(3)
    jax.jit(jnp.eye)(3)
""")
def test_errors_match_jax(expression):
    check_expression_error(expression)


def test_reads_other_containers():
    class Wrapper:
        def __jax_array__(self):
            return jnp.arange(3)

    level = enum.IntEnum("level", "low high")
    sources = [
        Wrapper(),
        array.array("i", [0, 1, 2]),
        pandas.Series([0, 1, 2]),
        np.arange(3, dtype=">i4"),
        np.arange(6)[::2] // 2,
        [0, level.low, level.high],
    ]
    for source in sources:
        for dtype in (None, "int32"):
            np.testing.assert_array_equal(jnp.asarray(source, dtype), np.int32([0, 1, 2]), strict=True)


def test_numpy_data_is_copied():
    source = np.zeros(3, np.float32)
    made = [jnp.asarray(source), jnp.asarray(source, "float32"), jnp.full(3, source), jnp.frombuffer(source, "f4")]
    source[:] = 1
    assert not any(x.any() for x in made)


def test_a_copy_outlives_its_source():
    x = jnp.arange(3)
    copies = [jnp.array(x), x.copy(), x.astype(x.dtype, copy=True), cotan.vmap(jnp.copy)(x)]
    x.delete()
    assert [copy.tolist() for copy in copies] == [[0, 1, 2]] * 4


def test_whole_numbers_in_linspace_stay_whole():
    for count in range(2, 60):
        assert jnp.linspace(0, count - 1, count, dtype=int).tolist() == list(range(count))


def test_asking_for_64_bits_warns():
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert jnp.zeros(2, "float64").dtype == "float32"


@pytest.mark.parametrize("k", [np.int32(2**31 - 1), np.int32(-(2**31)), np.uint32(2**32 - 1), np.int8(-1)])
def test_a_traced_diagonal_may_be_far_outside_the_matrix(k):
    x = np.ones((3, 4), np.float32)
    np.testing.assert_array_equal(cotan.jit(jnp.tril)(x, k), np.tril(x, max(-9, min(int(k), 9))))


def test_size_refuses_a_repeated_axis():
    with pytest.raises(ValueError, match="repeated axis"):
        jnp.size(jnp.ones((2, 3)), (0, -2))
