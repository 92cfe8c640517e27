import numpy as np
import pytest
import scipy.stats
from oracle import check, check_error, x64

import cotan
from cotan import random
from cotan.test_util import check_grads

A = np.float32([0.05, 0.7, 1.0, 9.0])
P = np.float32([0.1, 0.2, 0.3, 0.4])
TABLE = np.arange(24, dtype=np.float32).reshape(2, 3, 4) % 5
COV = np.float32([[2, 0.5], [0.5, 1]])
SLOW = pytest.mark.slow

# Each gets `random` and a key.
DRAWS = {
    "uniform": lambda r, k: [r.uniform(k), r.uniform(k, (3, 4), minval=-A, maxval=2), r.uniform(k, 200)],
    "uniform_narrow": lambda r, k: [r.uniform(k, (9,), dtype) for dtype in ("float16", "bfloat16")],
    "normal": lambda r, k: [r.normal(k, (500,)), r.normal(k, (2, 3), "complex64"), r.normal(k, (0,))],
    "normal_narrow": lambda r, k: [r.normal(k, (9,), dtype) for dtype in ("float16", "bfloat16")],
    "truncated_normal": lambda r, k: [r.truncated_normal(k, -1, A), r.truncated_normal(k, -2, 2, (5, 2))],
    "randint": lambda r, k: [r.randint(k, (50,), -3, 1000), r.randint(k, (2, 3), np.int32([0, 5, 9]), 7)],
    "randint_full_range": lambda r, k: [
        r.randint(k, (9,), -(2**31), 2**31 - 1),
        r.randint(k, (9,), 0, np.uint32(2**31)),
        r.randint(k, (9,), -5, np.uint32(2**32 - 1), "uint32"),
    ],
    "randint_narrow": lambda r, k: [r.randint(k, (40,), 0, 256, "uint8"), r.randint(k, (40,), -999, 999, "int8")],
    "bernoulli": lambda r, k: [r.bernoulli(k), r.bernoulli(k, P, (9, 4)), r.bernoulli(k, 0.3, (40,), "high")],
    "rademacher": lambda r, k: [r.rademacher(k, (9,)), r.rademacher(k, (9,), "float32")],
    "categorical": lambda r, k: [r.categorical(k, TABLE), r.categorical(k, TABLE, 1, (5, 2, 4))],
    "categorical_distinct": lambda r, k: r.categorical(k, TABLE, -1, (3, 2, 3), replace=False),
    "gumbel": lambda r, k: [r.gumbel(k, (50,), mode=mode) for mode in (None, "high", "highest")],
    "permutation": lambda r, k: [r.permutation(k, 2000), r.permutation(k, TABLE, 2), r.permutation(k, TABLE, 1, True)],
    "choice": lambda r, k: [r.choice(k, 9, (2, 3)), r.choice(k, TABLE, (2,), False, axis=2), r.choice(k, A, (0,))],
    "choice_weighted": lambda r, k: [r.choice(k, A, (20,), p=P), r.choice(k, 4, (3,), False, P)],
    "exponential": lambda r, k: r.exponential(k, (20,)),
    "cauchy": lambda r, k: r.cauchy(k, (20,)),
    "laplace": lambda r, k: r.laplace(k, (20,)),
    "logistic": lambda r, k: r.logistic(k, (20,)),
    "pareto": lambda r, k: r.pareto(k, 1 + A, (5, 4)),
    "weibull_min": lambda r, k: r.weibull_min(k, 2.0, 1.5, (20,)),
    "rayleigh": lambda r, k: r.rayleigh(k, A, (5, 4)),
    "lognormal": lambda r, k: [r.lognormal(k), r.lognormal(k, P, (5, 4))],
    "maxwell": lambda r, k: r.maxwell(k, (20,)),
    "double_sided_maxwell": lambda r, k: [r.double_sided_maxwell(k, 1.0, 2.0, (9,)), r.double_sided_maxwell(k, A, P)],
    "wald": lambda r, k: r.wald(k, P, (5, 4)),
    "triangular": lambda r, k: r.triangular(k, -1, P, 2, (5, 4)),
    "multivariate_normal": lambda r, k: [
        r.multivariate_normal(k, A[:2], COV, (3,), method=method) for method in ("cholesky", "eigh", "svd")
    ],
    "multivariate_normal_batched": lambda r, k: r.multivariate_normal(k, A[:2], COV * P[:, None, None], (3, 4)),
    "orthogonal": lambda r, k: [r.orthogonal(k, 3, (2,)), r.orthogonal(k, 2, m=4), r.orthogonal(k, 3, (), "complex64")],
    "geometric": lambda r, k: r.geometric(k, P, (5, 4)),
    "gamma": lambda r, k: r.gamma(k, A, (100, 4)),
    "loggamma": lambda r, k: r.loggamma(k, A / 100, (5, 4)),
    # Small and large rates are apart: in one draw, float32 rounding in unused lanes can decide when the loop ends.
    "poisson_small": lambda r, k: r.poisson(k, np.float32([0, 0.5, 9.9, -1, np.nan]), (30, 5)),
    "poisson_large": lambda r, k: r.poisson(k, np.float32([10, 40, 300]), (30, 3)),
    "binomial": lambda r, k: r.binomial(
        k,
        np.float32([0, 5.5, 40, 900, 900, -1, np.inf, 7, 7]),
        np.float32([0.3, 0.9, 0.5, 0.01, 0.8, 0.5, 0.5, 2, 1]),
        (30, 9),
    ),
}
# JAX compiles a loop for each of these.
SLOW_DRAWS = {
    "beta": lambda r, k: r.beta(k, A, 2.0, (5, 4)),
    "dirichlet": lambda r, k: r.dirichlet(k, A, (5,)),
    "chisquare": lambda r, k: r.chisquare(k, A, (5, 4)),
    "f": lambda r, k: r.f(k, 1 + A[None], 3.0, (5, 4)),
    "t": lambda r, k: r.t(k, 1 + A, (5, 4)),
    "generalized_normal": lambda r, k: r.generalized_normal(k, 1.5, (5, 4)),
    "ball": lambda r, k: r.ball(k, 4, 3, (5,)),
    "multinomial": lambda r, k: [r.multinomial(k, 100, P), r.multinomial(k, A * 10, P, shape=(4, 4), dtype="int32")],
}
ALL_DRAWS = DRAWS | SLOW_DRAWS


def check_draw(name, tol):
    check(lambda lib, seed: ALL_DRAWS[name](lib.random, lib.random.key(seed)), np.int32(11), tol=tol)


@pytest.mark.parametrize("name", [*DRAWS, *(pytest.param(name, marks=SLOW) for name in SLOW_DRAWS)])
def test_a_key_gives_the_samples_of_jax(name):
    check_draw(name, 2e-2 if name == "normal_narrow" else 5e-5)


@pytest.mark.parametrize(
    "name", [name if name in ("uniform", "randint") else pytest.param(name, marks=SLOW) for name in ALL_DRAWS]
)
def test_with_64_bits(name):
    with x64():
        check_draw(name, None)


def test_vmap_equals_a_loop():
    def draws(key, a):
        return random.gamma(key, a, (3,)), random.uniform(key, (2,), maxval=a), random.poisson(key, 4 * a)

    keys = random.split(random.key(0), 4)
    for axes in [(0, 0), (None, 0), (0, None)]:
        args = [x if axis == 0 else x[0] for x, axis in zip((keys, A), axes)]
        loop = [draws(*[x[i] if axis == 0 else x for x, axis in zip(args, axes)]) for i in range(4)]
        for batched, each in zip(cotan.vmap(draws, axes)(*args), zip(*loop)):
            np.testing.assert_allclose(batched, np.stack(each), rtol=1e-5)


N = (4000,)
LAWS = {
    "beta": (lambda k: random.beta(k, 0.4, 2.0, N), scipy.stats.beta(0.4, 2)),
    "dirichlet": (lambda k: random.dirichlet(k, np.float32([0.4, 2]), N)[:, 0], scipy.stats.beta(0.4, 2)),
    "chisquare": (lambda k: random.chisquare(k, 3, N), scipy.stats.chi2(3)),
    "f": (lambda k: random.f(k, 3, 7, N), scipy.stats.f(3, 7)),
    "t": (lambda k: random.t(k, 2.5, N), scipy.stats.t(2.5)),
    "generalized_normal": (lambda k: random.generalized_normal(k, 0.8, N), scipy.stats.gennorm(0.8)),
    "ball": (lambda k: abs(random.ball(k, 1, 3, N))[:, 0], scipy.stats.uniform()),
    "wald": (lambda k: random.wald(k, 5000.0, N), scipy.stats.invgauss(5000)),
}


@pytest.mark.parametrize("name", LAWS)
def test_samples_follow_their_law(name):
    draw, law = LAWS[name]
    assert scipy.stats.kstest(np.asarray(draw(random.key(2))), law.cdf).pvalue > 1e-3


def test_multinomial_counts_add_up_and_have_the_right_means():
    counts = np.asarray(random.multinomial(random.key(0), 50, P, shape=(2000, 4)))
    np.testing.assert_array_equal(counts.sum(axis=1), 50)
    np.testing.assert_allclose(counts.mean(axis=0), 50 * P, atol=0.3)


def test_extreme_parameters_end_their_loops():
    key, odd = random.key(0), np.float32([0, np.inf, np.nan, -1])
    np.testing.assert_array_equal(random.poisson(key, odd), [0, 2**31 - 1, -1, -1])
    np.testing.assert_array_equal(random.binomial(key, 5, odd), [0, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(random.gamma(key, odd), [0, np.inf, np.nan, np.nan])


@pytest.mark.parametrize("draw", [random.gamma, random.loggamma])
def test_a_gamma_sample_keeps_its_quantile_as_the_concentration_moves(draw):
    with cotan.enable_x64():
        key, a = random.key(4), np.float64([0.3, 1.0, 6.0])
        x, slope = np.asarray(random.gamma(key, a)), cotan.grad(lambda a: draw(key, a).sum())(a)
    quantile, ppf = scipy.stats.gamma.cdf(x, a), scipy.stats.gamma.ppf
    expected = (ppf(quantile, a + 1e-6) - ppf(quantile, a - 1e-6)) / 2e-6
    np.testing.assert_allclose(slope, expected if draw is random.gamma else expected / x, rtol=1e-5)


def test_reparameterised_gradients():
    def draws(low, high):
        key = random.key(0)
        return random.uniform(key, (3,), None, low, high) * random.truncated_normal(key, low, high, (3,))

    with cotan.enable_x64():
        check_grads(draws, (-0.5, 1.5), order=2)


def test_samplers_work_under_strict_promotion():
    with cotan.numpy_dtype_promotion("strict"), cotan.numpy_rank_promotion("raise"):
        for name, draw in ALL_DRAWS.items():
            assert cotan.eval_shape(lambda key: draw(random, key), random.key(0)) is not None, name


@pytest.mark.parametrize(
    "call",
    [
        lambda r, k: r.uniform(k, dtype="int32"),
        lambda r, k: r.uniform(k, (3,), minval=A),
        lambda r, k: r.normal(k, (2.0,)),
        lambda r, k: r.bits(k, dtype="float32"),
        lambda r, k: r.randint(k, (), 0, 3, "float32"),
        lambda r, k: r.bernoulli(k, 1),
        lambda r, k: r.bernoulli(k, P, (3,)),
        lambda r, k: r.bernoulli(k, mode="middle"),
        lambda r, k: r.gumbel(k, mode="middle"),
        lambda r, k: r.categorical(k, P, shape=(5,), replace=False),
        lambda r, k: r.categorical(k, TABLE, shape=(3,)),
        lambda r, k: r.permutation(k, 2.0),
        lambda r, k: r.choice(k, 3, (4,), False),
        lambda r, k: r.choice(k, 0),
        lambda r, k: r.choice(k, 3, 2),
        lambda r, k: r.choice(k, 3, p=P),
        lambda r, k: r.gamma(k, A, (3,)),
        lambda r, k: r.dirichlet(k, np.float32(1)),
        lambda r, k: r.multivariate_normal(k, A, COV),
        lambda r, k: r.multivariate_normal(k, A[:2], COV, method="lu"),
    ],
)
def test_errors(call):
    check_error(lambda lib: call(lib.random, lib.random.key(0)))


def test_mixed_poisson_rates_have_their_means_and_variances():
    rates = np.float32([0.5, 9.9, 10, 3000])
    counts = np.asarray(random.poisson(random.key(0), rates, (20000, 4)))
    np.testing.assert_allclose([counts.mean(axis=0), counts.var(axis=0)], [rates, rates], rtol=0.05)


def test_huge_poisson_rates_have_their_variances():
    rates = np.float32([1e6, 1e8, 1e9])
    counts = np.asarray(random.poisson(random.key(0), rates, (20000, 3)), float)
    np.testing.assert_allclose(counts.var(axis=0), rates, rtol=0.04)
