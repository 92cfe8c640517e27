"""Distributions against SciPy, tails included, and their types and the sample statistics against JAX."""

import functools

import jax.scipy.stats
import mpmath
import numpy as np
import pytest
import scipy.stats
from calls import Call
from numpy.testing import assert_allclose
from oracle import check, lookup, x64

import cotan
from cotan.scipy import stats
from cotan.test_util import check_grads

POINTS = np.array([-np.inf, -1e4, -30, -2.2, 0.2, 0.5, 0.501, 0.9, 1.7, 1.999, 2.4, 6, 45, 1e4, np.inf, np.nan])
COUNTS = np.array([-3, 0, 1, 2, 3, 7, 12, 13, 400, np.nan])
LEVELS = np.array([-0.1, 0, 1e-30, 1e-9, 0.2, 0.49, 0.6, 0.9, 1 - 1e-9, 1, 1.1, np.nan])
PLACE = (0.5, 1.5)
# For each distribution: ordinary parameters first, then extreme and invalid ones.
PARAMETERS = {
    **dict.fromkeys("cauchy expon gumbel_l gumbel_r laplace logistic uniform".split(), [PLACE, (0, -1)]),
    "norm": [PLACE],
    "beta": [(2.5, 3.5, *PLACE), (0.4, 1, *PLACE), (200, 300, 0, 1), (-1, 2, 0, 1)],
    "chi2": [(3.5, *PLACE), (2, *PLACE), (0, 0, 1)],
    "gamma": [(2.5, *PLACE), (0.3, *PLACE), (1, *PLACE), (-2.5, 0, 1)],
    "gennorm": [(1.5,), (0.5,), (-1,)],
    "pareto": [(2.5, 0, 1.5), (-1, 0, 1)],
    "t": [(3.5, *PLACE), (1e9, 0, 1), (np.inf, 0, 1), (-1, 0, 1)],
    "truncnorm": [(-1, 2, *PLACE), (40, 50, 0, 1), (-np.inf, -20, 0, 1), (0, np.inf, 0, 1), (1, -1, 0, 1)],
    "vonmises": [(2.5,), (0,), (1e4,)],
    "wrapcauchy": [(0.4,), (0.999,), (1.5,)],
    "bernoulli": [(0.3,), (0,), (1.5,)],
    "betabinom": [(12, 1.5, 2.5, 1), (12, -1, 2, 0)],
    "binom": [(12, 0.3, 1), (12, 0, 0), (12, 1, 0), (10**6, 1e-5, 0), (12, 2, 0)],
    "geom": [(0.3, 1), (1, 0), (2, 0)],
    "nbinom": [(3.5, 0.3, 1), (3, 1, 0), (3, 2, 0)],
    "poisson": [(3.5, 1), (0, 0), (-1, 0)],
}
FUNCTIONS = [
    (name, function) for name in PARAMETERS for function in getattr(stats, name).__all__ if function != "entropy"
]


def is_discrete(name):
    return isinstance(getattr(scipy.stats, name), scipy.stats.rv_discrete)


def arguments(name, function, parameters):
    points = LEVELS if function in ("ppf", "isf") else COUNTS if is_discrete(name) else POINTS
    return points, *parameters


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "function"), FUNCTIONS)
def test_against_scipy(name, function):
    for parameters in PARAMETERS[name]:
        args = arguments(name, function, parameters)
        expected = getattr(getattr(scipy.stats, name), function)(*args)
        with x64():
            found = np.asarray(lookup(stats, f"{name}.{function}")(*args))
        # SciPy gives up on some infinite arguments, and takes the logarithm of some underflows.
        known = ~((np.isinf(args[0]) & np.isnan(expected)) | (np.isneginf(expected) & (found < -700)))
        if (name, function) == ("bernoulli", "ppf"):
            known &= (args[0] > 0) & (args[0] < 1)
        assert_allclose(found[known], expected[known], rtol=1e-8, atol=1e-300, err_msg=str(parameters))


@pytest.mark.parametrize(
    ("name", "function"),
    [pytest.param(*row, marks=() if row[1] in ("logpdf", "logpmf") else pytest.mark.slow) for row in FUNCTIONS],
)
def test_against_jax(name, function):
    points = [0.2, 0.7] if function in ("ppf", "isf") else [1, 2] if is_discrete(name) else [0.9, 1.7]
    parameters = [np.float32([x]) for x in PARAMETERS[name][0]]
    Call(f"{name}.{function}", np.float32(points), *parameters).check("scipy.stats")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "function"), FUNCTIONS)
def test_weak_types(name, function):
    args = (0.5, *PARAMETERS[name][0])
    ours, theirs = (m.make_jaxpr(lookup(m, f"scipy.stats.{name}.{function}"))(*args).out_avals[0] for m in (cotan, jax))
    assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type)


@pytest.mark.parametrize("name", [name for name in PARAMETERS if not is_discrete(name)])
def test_derivatives(name):
    module, parameters = getattr(stats, name), tuple(map(float, PARAMETERS[name][0]))
    with x64():
        check_grads(module.logpdf, (1.7, *parameters), order=2, modes=["rev"])
        points = np.array([-9, 0.9, 1.7, 5.0])  # some of them outside the support
        for function, sign in [("cdf", 1), ("sf", -1)]:
            if hasattr(module, function):
                slopes = cotan.vmap(cotan.grad(lambda x: getattr(module, function)(x, *parameters)))(points)
                assert_allclose(sign * slopes, module.pdf(points, *parameters), rtol=1e-8)


@pytest.mark.parametrize(
    ("function", "args", "mass"),
    [
        ("beta.logsf", (0.9, 200, 300), lambda x, a, b: mpmath.betainc(b, a, 0, 1 - x, regularized=True)),
        ("beta.logsf", (1e-30, 0.01, 3), lambda x, a, b: 1 - mpmath.betainc(a, b, 0, x, regularized=True)),
        ("beta.logcdf", (1e-9, 200, 3), lambda x, a, b: mpmath.betainc(a, b, 0, x, regularized=True)),
        ("gamma.logsf", (2000, 3), lambda x, a: mpmath.gammainc(a, x, regularized=True)),
        ("gamma.logcdf", (1e-3, 300), lambda x, a: mpmath.gammainc(a, 0, x, regularized=True)),
    ],
)
def test_far_tails(function, args, mass):
    args = np.float32(args)
    assert_allclose(lookup(stats, function)(*args), float(mpmath.log(mass(*map(float, args)))), rtol=1e-6)


def test_poisson_entropy():
    means = np.array([1e-3, 0.5, 8, 49.9, 50, 300])
    exact = [scipy.stats.entropy(scipy.stats.poisson.pmf(np.arange(900), mu)) for mu in means]
    with x64():
        assert_allclose(stats.poisson.entropy(means), exact, rtol=1e-10)


RNG = np.random.default_rng(2)
DATA = RNG.normal(size=(2, 9)).astype(np.float32)
TIES = RNG.integers(0, 3, (3, 7)).astype(np.int32)
HOLES = np.where(DATA > 1, np.nan, DATA.round())
COV = np.float32([[2, 0.5], [0.5, 1]])
SHARES = np.float32([0.2, 0.3, 0.5])


@pytest.mark.parametrize(
    "call",
    [
        Call("poisson.entropy", np.float32([0, -1, 2, 70]), np.float32([[0], [1]])),
        Call("bernoulli.logpmf", SHARES, 0.3),
        Call("dirichlet.logpdf", SHARES, SHARES * 7),
        Call("dirichlet.pdf", np.abs(DATA) / 2, SHARES * 7),
        Call("multinomial.logpmf", np.int32([1, 0, 3]), 4, SHARES),
        Call("multinomial.pmf", np.int32([1, 0, 3]), 5, SHARES),
        Call("multivariate_normal.logpdf", DATA.T, DATA[:, 0], COV),
        Call("multivariate_normal.logpdf", DATA.T[:, None], DATA[:, 0], np.stack([COV, 2 * COV, 3 * COV])),
        Call("multivariate_normal.logpdf", DATA.T, DATA[:, 0], 2.0),
        Call("multivariate_normal.pdf", DATA, 1.0, 2.0),
        Call("mode", TIES),
        Call("mode", TIES, None, keepdims=True),
        Call("mode", HOLES, 1),
        Call("mode", TIES[:0], keepdims=True),
        *[Call("rankdata", TIES, method, axis=0) for method in "average min max dense ordinal".split()],
        Call("rankdata", TIES),
        Call("rankdata", HOLES, axis=0),
        Call("sem", TIES, 1, 0, keepdims=True),
        Call("sem", HOLES, None, nan_policy="omit"),
    ],
    ids=str,
)
def test_vectors_and_samples(call):
    call.check("scipy.stats")


def test_multinomial_takes_a_batch():
    counts = np.int32([[1, 0, 3], [2, 1, 1], [2, 2, 2]])
    expected = scipy.stats.multinomial.logpmf(counts, 4, [0.2, 0.3, 0.5])
    assert_allclose(stats.multinomial.logpmf(counts, 4, SHARES), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        Call("norm.logpdf", [1.0]),
        Call("dirichlet.logpdf", SHARES[:1], SHARES),
        Call("multinomial.logpmf", SHARES, 1, SHARES),
        Call("multivariate_normal.logpdf", SHARES, SHARES, COV),
        Call("mode", TIES, nan_policy="omit"),
        Call("rankdata", TIES, "best"),
        Call("sem", DATA, nan_policy="raise"),
        Call("gaussian_kde", DATA, "best"),
        Call("gaussian_kde", DATA, weights=SHARES),
        Call("gaussian_kde", DATA * 1j),
    ],
    ids=str,
)
def test_errors(call):
    call.check_error("scipy.stats")


@pytest.mark.parametrize(("method", "weights"), [(None, None), ("silverman", np.abs(DATA[0])), (0.7, None)])
def test_kde(method, weights):
    def uses(library, data):
        estimate = functools.partial(lookup(library, "scipy.stats.gaussian_kde"), bw_method=method, weights=weights)
        plane, line = estimate(data), estimate(data[0])
        integrals = plane.integrate_gaussian(data[:, 0], COV), plane.integrate_kde(plane), line.integrate_box_1d(0, 1)
        draws = plane.resample(library.random.key(0), (4,))
        return plane, plane(data), plane.logpdf(data[:, 0] * 9), line.pdf(data[1]), integrals, draws

    check(uses, DATA)
