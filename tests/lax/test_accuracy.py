"""The expansions of the elementary functions, against references of higher precision, in units in the last place."""

import pathlib
import re

import mpmath
import numpy as np
import pytest
import scipy.special

import cotan
from cotan import lax

# A wider NumPy or SciPy function checks float32, and mpmath checks float64. The range is where the function varies.
FUNCTIONS = {
    "exp": (np.exp, mpmath.exp, (-760, 760)),
    "exp2": (np.exp2, lambda x: 2**x, (-1100, 1100)),
    "expm1": (np.expm1, mpmath.expm1, (-40, 720)),
    "log": (np.log, mpmath.log, (0, 4)),
    "log1p": (np.log1p, mpmath.log1p, (-1, 4)),
    "logistic": (lambda x: np.exp(-np.logaddexp(0, -x)), mpmath.sigmoid, (-760, 40)),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mpmath.sqrt(x), (0, 4)),
    "cbrt": (np.cbrt, lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), (-8, 8)),
    "sin": (np.sin, mpmath.sin, (-2e5, 2e5)),
    "cos": (np.cos, mpmath.cos, (-2e5, 2e5)),
    "tan": (np.tan, mpmath.tan, (-2e5, 2e5)),
    "asin": (np.arcsin, mpmath.asin, (-1, 1)),
    "acos": (np.arccos, mpmath.acos, (-1, 1)),
    "atan": (np.arctan, mpmath.atan, (-4, 4)),
    "sinh": (np.sinh, mpmath.sinh, (-720, 720)),
    "cosh": (np.cosh, mpmath.cosh, (-720, 720)),
    "tanh": (np.tanh, mpmath.tanh, (-22, 22)),
    "asinh": (np.arcsinh, mpmath.asinh, (-4, 4)),
    "acosh": (np.arccosh, mpmath.acosh, (1, 4)),
    "atanh": (np.arctanh, mpmath.atanh, (-1, 1)),
    "erf": (scipy.special.erf, mpmath.erf, (-7, 7)),
    "erfc": (scipy.special.erfc, lambda x: mpmath.erfc(max(-30, min(x, 30))), (-7, 28)),
    "erf_inv": (lambda x: np.copysign(scipy.special.erfinv(x), x), mpmath.erfinv, (-1, 1)),
}
BINARY = {"pow": (np.power, mpmath.power), "atan2": (np.arctan2, mpmath.atan2)}
DTYPES = [np.float32, np.float64]


@pytest.fixture(autouse=True)
def wide_and_quiet():
    with cotan.enable_x64(True), np.errstate(all="ignore"), mpmath.workprec(140):
        yield


def documented_bound(name, dtype):
    text = (pathlib.Path(__file__).parents[2] / "docs" / "accuracy.md").read_text()
    row = re.search(rf"^\|[^|\n]*`{name}`[^|\n]*\| ([\d.]+) \| ([\d.]+) \|", text, re.M)
    return float(row[1 if dtype == np.float32 else 2])


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 3, info.max]
    return np.array([*sizes, *np.negative(sizes, dtype=float), np.inf, -np.inf, np.nan], dtype)


def samples(dtype, low, high, count, seed=0):
    """Any bit patterns, the function's own range at three scales, and the neighbours of 1 and of multiples of pi/2."""
    rng, size = np.random.default_rng(seed), np.dtype(dtype).itemsize
    spread = rng.uniform(low, high, count)
    tiny = rng.choice([-1, 1], count) * 2 ** rng.uniform(-7 * size, 0, count)
    turns = np.pi / 2 * np.round(2 ** rng.uniform(0, 5 * size, count))
    groups = [spread, spread / 7, rng.uniform(-4, 4, count), tiny, np.sign(spread) + tiny, turns]
    patterns = np.frombuffer(rng.bytes(size * count), dtype)
    return np.concatenate([edges(dtype), patterns, np.concatenate(groups).astype(dtype)])


def ulps(got, wide, exact, *args):
    """The error of each result. Zeros, infinities and NaN must be exactly those of the wide reference."""
    got = np.asarray(got)
    expected = wide(*[x.astype(np.float64) for x in args])
    rounded = expected.astype(got.dtype)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(rounded))
    ordinary = np.isfinite(rounded) & np.all([np.isfinite(x) & (x != 0) for x in args], axis=0)
    exceptional = ~ordinary & ~np.isnan(rounded) & ((rounded == 0) | np.isinf(rounded) | (abs(rounded) == 1))
    np.testing.assert_array_equal(got[exceptional], rounded[exceptional])
    np.testing.assert_array_equal(np.signbit(got[exceptional]), np.signbit(rounded[exceptional]))
    errors = np.where(np.isfinite(rounded), abs(got - expected), 0)
    if got.dtype == np.float64:
        for index in np.flatnonzero(ordinary):
            errors[index] = abs(exact(*[mpmath.mpf(x[index]) for x in args]) - got[index])
    return errors / np.spacing(np.minimum(abs(np.nan_to_num(rounded)), np.finfo(got.dtype).max * 0.75))


def arguments(name, dtype, count):
    if name in FUNCTIONS:
        return [samples(dtype, *FUNCTIONS[name][2], count)]
    x, y = samples(dtype, 0, 50, count), np.random.default_rng(1).permutation(samples(dtype, -30, 30, count, 1))
    # Powers that reach across the whole range of the type magnify the logarithm's error the most.
    reach = np.random.default_rng(2).uniform(-1, 1, x.size) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    pairs = [grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype))]
    return [np.concatenate([x, abs(x), pairs[0]]), np.concatenate([y, reach.astype(dtype), pairs[1]])]


def worst_error(name, dtype, count, run):
    args = arguments(name, dtype, count)
    errors = ulps(run(*args), *(FUNCTIONS | BINARY)[name][:2], *args)
    return errors.max(), [x[errors.argmax()] for x in args]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*FUNCTIONS, *BINARY])
@pytest.mark.parametrize("way", ["expanded", "compiled", pytest.param("thorough", marks=pytest.mark.slow)])
def test_error_is_within_the_documented_bound(name, dtype, way):
    count = (3000 if dtype == np.float32 else 60) * (100 if way == "thorough" else 1)
    run = getattr(lax, f"{name}_p").expand if way == "expanded" else cotan.jit(getattr(lax, name))
    error, where = worst_error(name, dtype, count, run)
    assert error <= documented_bound(name, dtype), where


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_are_whole_numbers_are_exact(dtype):
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-40, 41), np.arange(0, 40)))
    exact = np.array([int(base) ** int(exponent) for base, exponent in zip(bases, exponents)])
    kept = abs(exact) < 2 ** np.finfo(dtype).nmant
    for exponent_type in (dtype, np.int32):
        got = lax.pow_p.expand(bases[kept].astype(dtype), exponents[kept].astype(exponent_type))
        np.testing.assert_array_equal(got, exact[kept].astype(dtype))
    whole = np.arange(-120, 121).astype(dtype)
    np.testing.assert_array_equal(lax.exp2_p.expand(whole), 2**whole)
    np.testing.assert_array_equal(lax.cbrt_p.expand(whole**3), whole)
    np.testing.assert_array_equal(lax.sin_p.expand(dtype(np.pi / 2)), 1)


@pytest.mark.parametrize("name, low, high", [("sin", 1.56, 1.58), ("tanh", 7, 10), ("erf", 3.5, 4.5)])
def test_bounded_functions_never_exceed_one(name, low, high):
    x = np.linspace(low, high, 200_000, dtype=np.float32)
    assert np.max(np.asarray(getattr(lax, f"{name}_p").expand(x))) == 1
