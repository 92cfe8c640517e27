import numpy as np
import pytest
from oracle import assert_close, check, check_error, x64
from primitive_checks import check_batching, sample

import cotan
import cotan.numpy as jnp

INTS = np.array([3, 1, 3, 2, 1, 7])
FLOATS = np.float32([0, np.nan, 1, -0.0, np.nan, 1, -np.inf])
MATRIX = np.array([[2, 1], [0, 5], [2, 1]])
EMPTY = np.zeros(0, np.float32)

# Each takes the library's numpy, then INTS, FLOATS and MATRIX.
TRACEABLE = {
    "sort": lambda xp, a, z, m: (xp.sort(z), xp.sort(m, 0, descending=True), xp.sort(m, None), xp.sort_complex(m)),
    "argsort": lambda xp, a, z, m: (xp.argsort(z, descending=True), xp.argsort(m, 0), xp.argsort(a, dtype=np.uint8)),
    "lexsort": lambda xp, a, z, m: (xp.lexsort((a, z[1:])), xp.lexsort(m), xp.lexsort((m, -m), 0), xp.lexsort((3, 4))),
    "lexsort many": lambda xp, a, z, m: xp.lexsort(xp.stack([a, a % 2, -a, a % 3, a // 4, a > 1])),
    "partition": lambda xp, a, z, m: (xp.partition(a, 2), xp.argpartition(a, 2), xp.partition(m, -1, 0)),
    "searchsorted": lambda xp, a, z, m: [xp.searchsorted(xp.sort(z), z, side) for side in ("left", "right")],
    "sorter": lambda xp, a, z, m: (xp.searchsorted(a, m, sorter=xp.argsort(a)), xp.searchsorted(EMPTY, 1)),
    "digitize": lambda xp, a, z, m: [xp.digitize(m, xp.sort(a)[::step], right) for step in (1, -1) for right in (0, 1)],
    "nonzero": lambda xp, a, z, m: (xp.nonzero(m, size=7, fill_value=(8, 9)), xp.flatnonzero(z, size=2)),
    "argwhere": lambda xp, a, z, m: (xp.argwhere(m[None], size=6), xp.argwhere(a[0], size=2)),
    "unique": lambda xp, a, z, m: [xp.unique(x, True, True, True, size=n) for x, n in ((a, 6), (a, 2), (z, 5), (m, 4))],
    "unique rows": lambda xp, a, z, m: xp.unique(m.T, True, True, True, 1, size=3, fill_value=np.array([7, 8])),
    "unique_all": lambda xp, a, z, m: (tuple(xp.unique_all(z, size=6, fill_value=9)), xp.unique_values(a, size=3)),
    "isin": lambda xp, a, z, m: (xp.isin(m, a), xp.isin(z, z, invert=True), xp.isin(1, EMPTY)),
    "intersect1d": lambda xp, a, z, m: [xp.intersect1d(a, x, return_indices=True, size=4) for x in (m, m + 9)],
    "setdiff1d": lambda xp, a, z, m: (xp.setdiff1d(a, m, size=4), xp.setdiff1d(a, m, True, size=5, fill_value=-1)),
    "setxor1d": lambda xp, a, z, m: (xp.setxor1d(a, m + 1, size=5), xp.union1d(a, m, size=8, fill_value=-1)),
    "bincount": lambda xp, a, z, m: (xp.bincount(a - 2, length=4), xp.bincount(a, z[1:], length=9)),
    "histogram": lambda xp, a, z, m: (xp.histogram(a, 3), xp.histogram(a * 0, 2), xp.histogram(z, 2, (0, 1))),
    "density": lambda xp, a, z, m: xp.histogram(a, xp.array([0, 2, 3]), weights=a, density=True),
    "histogramdd": lambda xp, a, z, m: (xp.histogramdd(m, (2, 3)), xp.histogramdd(m, 2, [(0, 1), None], a[:3], True)),
    "histogram2d": lambda xp, a, z, m: (xp.histogram2d(a, a[::-1], [1, 2, 3]), xp.histogram2d(a, a, 2)),
}
CONCRETE = {
    "nonzero": lambda xp, a, z, m: (xp.nonzero(m), xp.argwhere(z), xp.nonzero(np.zeros((2, 0))), xp.argwhere(a[0])),
    "unique": lambda xp, a, z, m: [xp.unique(x, True, True, True) for x in (a, z, m, EMPTY, a > 2, a + 1j)],
    "unique rows": lambda xp, a, z, m: [
        xp.unique(x, True, True, True, 0) for x in (m, np.zeros((3, 0)), np.tile(m, 4))
    ],
    "unique_counts": lambda xp, a, z, m: (tuple(xp.unique_counts(z)), tuple(xp.unique_inverse(m))),
    "sets": lambda xp, a, z, m: [
        f(x, y)
        for f in (xp.intersect1d, xp.setdiff1d, xp.setxor1d, xp.union1d)
        for x, y in ((a, m), (z, z), (EMPTY, a))
    ],
    "bincount": lambda xp, a, z, m: (xp.bincount(a), xp.bincount(a > 1, minlength=4), xp.bincount(a[:0])),
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_traceable(name):
    check(lambda m, *args: TRACEABLE[name](m.numpy, *args), INTS, FLOATS, MATRIX)


@pytest.mark.parametrize("name", CONCRETE)
def test_with_shapes_that_depend_on_values(name):
    check(lambda m, *args: CONCRETE[name](m.numpy, *args), INTS, FLOATS, MATRIX, jit=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACEABLE)
def test_index_dtypes_with_64_bits(name):
    with x64():
        check(lambda m, *args: TRACEABLE[name](m.numpy, *args), INTS, FLOATS, MATRIX, tol=1e-6)


@pytest.mark.parametrize("length", [17, 64, 100])
def test_binary_search(length):
    table, queries = np.sort(sample(length, np.int32)), np.arange(-50, 50, dtype=np.int32)
    for side in "left", "right":
        got = cotan.jit(jnp.searchsorted, static_argnums=2)(table, queries, side)
        assert_close(got, np.searchsorted(table, queries, side).astype(np.int32))
    assert_close(cotan.jit(jnp.isin)(queries, table), np.isin(queries, table))
    check_batching(lambda a, v: jnp.searchsorted(jnp.sort(a), v), table, queries)


def test_counts_do_not_stall_in_half_precision():
    assert jnp.bincount(np.zeros(3000, np.int32), np.ones(3000, np.float16))[0] == 3000
    assert jnp.histogram(np.zeros(3000, np.float16), 1)[0][0] == 3000


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("sizes", [(7, 3), (7, 4), (2, 6), (4, 4)])
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_convolve(name, sizes, mode):
    a, v = sample(sizes[0], np.complex64), sample(sizes[1], np.complex64, 1)
    for transform in (lambda f: f), cotan.jit:
        assert_close(transform(lambda a, v: getattr(jnp, name)(a, v, mode))(a, v), getattr(np, name)(a, v, mode))


@pytest.mark.parametrize(
    "function",
    [
        lambda m: m.numpy.sort(INTS, kind="stable"),
        lambda m: m.numpy.sort(3),
        lambda m: m.numpy.lexsort(()),
        lambda m: m.numpy.lexsort((INTS, FLOATS)),
        lambda m: m.numpy.partition(INTS, 6),
        lambda m: m.numpy.searchsorted(MATRIX, 1),
        lambda m: m.numpy.searchsorted(INTS, 1, "middle"),
        lambda m: m.numpy.nonzero(1),
        lambda m: m.numpy.unique(EMPTY, size=2),
        lambda m: m.jit(m.numpy.nonzero)(INTS),
        lambda m: m.jit(m.numpy.unique)(INTS),
        lambda m: m.jit(m.numpy.bincount)(INTS),
        lambda m: m.numpy.bincount(FLOATS),
        lambda m: m.numpy.bincount(INTS, FLOATS),
        lambda m: m.numpy.histogram(INTS, "auto"),
        lambda m: m.numpy.histogramdd(MATRIX, [1, 2, 3]),
        lambda m: m.numpy.convolve(INTS, EMPTY),
        lambda m: m.numpy.convolve(INTS, INTS, "circular"),
    ],
)
def test_errors(function):
    check_error(function)
