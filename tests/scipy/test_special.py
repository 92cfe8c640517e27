"""`scipy.special` and the special primitives of `lax`, against SciPy, mpmath, JAX and finite differences."""

import mpmath
import numpy as np
import pytest
import scipy.special
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import lax
from cotan.scipy import special
from cotan.test_util import check_grads

COUNT = 300
rng = np.random.default_rng(0)


def between(low, high):
    return rng.uniform(low, high, COUNT)


def decades(low, high):
    return 10 ** between(low, high)


def signed(low, high):
    return decades(low, high) * rng.choice([-1, 1], COUNT)


def whole(low, high):
    return rng.integers(low, high, COUNT)


def near_mean(a, b):
    mean = a / (a + b)
    return a, b, np.clip(mean + between(-2, 2) * np.sqrt(mean * (1 - mean) / (a + b)), 0, 1)


SHAPES = decades(-2, 8)
# The function, the relative error allowed in float64, and arguments. Near a zero, the error allowed is absolute.
RANGES = [
    ("gammaln", 1e-14, signed(-30, 2)),
    ("gammaln", 1e-14, decades(0, 30)),
    ("digamma", 1e-14, signed(-30, 2)),
    ("digamma", 1e-14, decades(0, 30)),
    ("gamma", 1e-14, between(-170, 171)),
    ("gamma", 1e-14, signed(-5, 1)),
    ("gamma", 1e-12, signed(-2, 1.5) + 1j * signed(-2, 1.5)),
    ("gammasgn", 0, between(-9, 9)),
    ("loggamma", 1e-12, signed(-2, 3) + 1j * signed(-2, 3)),
    ("factorial", 1e-14, whole(-2, 30)),
    ("comb", 1e-12, whole(0, 200), whole(-1, 60)),
    ("poch", 1e-12, between(-9, 90), between(-9, 30)),
    ("beta", 1e-12, between(-9, 30), between(-9, 30)),
    ("betaln", 1e-12, decades(-3, 2), decades(-3, 2)),
    ("polygamma", 1e-12, whole(0, 9), between(-9, 30)),
    ("zeta", 1e-12, 1 + decades(-3, 1.5), decades(-1, 4)),
    ("zeta", 1e-12, between(-60, 60)),
    ("gammainc", 1e-12, decades(-3, 2), decades(-3, 2)),
    ("gammaincc", 1e-12, decades(-2, 2), decades(-3, 2)),
    ("gammainc", 1e-12, SHAPES, abs(SHAPES + between(-4, 4) * np.sqrt(SHAPES))),
    ("betainc", 1e-10, decades(-2, 2), decades(-2, 2), between(0, 1)),
    ("betainc", 1e-10, *near_mean(decades(-2, 5), decades(-2, 5))),
    ("i0e", 1e-14, signed(-3, 4)),
    ("i1e", 1e-14, signed(-3, 4)),
    ("i0", 1e-14, signed(-3, 2.8)),
    ("i1", 1e-14, signed(-3, 2.8)),
    ("ndtr", 1e-12, between(-37, 9)),
    ("log_ndtr", 1e-12, signed(-2, 1.5)),
    ("log_ndtr", 1e-12, -decades(1, 15)),
    ("ndtri", 1e-14, between(0, 1)),
    ("ndtri", 1e-14, decades(-300, 0)),
    ("erfcx", 1e-12, between(-26, 40)),
    ("erfcx", 1e-12, signed(-3, 0.8) + 1j * signed(-3, 0.8)),
    ("wofz", 1e-12, signed(-3, 9) + 1j * decades(-3, 9)),
    ("dawsn", 1e-12, signed(-12, 4)),
    ("fresnel", 1e-12, signed(-2, 2)),
    ("owens_t", 1e-12, signed(-2, 1.4), signed(-2, 2)),
    ("expn", 1e-12, whole(0, 30), decades(-3, 2.5)),
    ("exp1", 1e-12, decades(-3, 1)),
    ("expi", 1e-12, signed(-3, 2.8)),
    ("sici", 1e-12, signed(-3, 3)),
    ("spence", 1e-12, decades(-4, 4)),
    ("hyp1f1", 1e-9, between(-5, 10), between(-5, 10), between(-30, 30)),
    ("hyp1f1", 1e-9, between(0, 10), between(0, 10), -decades(0, 5)),
    ("hyp1f1", 1e-9, whole(-5, 6), whole(1, 6), between(-30, 30)),
    ("hyp2f1", 1e-9, between(-5, 5), between(-5, 5), between(-5, 8), between(-1, 1)),
    ("hyp2f1", 1e-9, between(0, 5), between(0, 5), between(0, 8), 1 - decades(-6, 6)),
    ("hyp2f1", 1e-9, whole(-3, 4), whole(-3, 4), whole(1, 8), 1 - decades(-1, 0.3)),
    ("logit", 1e-14, between(0, 1)),
    ("xlogy", 1e-14, between(-1, 1), between(0, 3)),
    ("xlog1py", 1e-14, between(-1, 1), between(-1, 3)),
    ("entr", 1e-14, between(-1, 3)),
    ("rel_entr", 1e-14, between(-0.1, 3), between(-0.1, 3)),
    ("kl_div", 1e-14, between(-0.1, 3), between(-0.1, 3)),
    ("boxcox", 1e-14, decades(-2, 2), signed(-9, 0.5)),
    ("boxcox1p", 1e-14, decades(-9, 2), signed(-9, 0.5)),
]
CROSS_ZERO = {"gammaln", "digamma", "betaln", "sici", "expi", "kl_div", "loggamma", "zeta"}


def narrowed(x):
    return x.astype({"f": np.float32, "c": np.complex64, "i": np.int32}[x.dtype.kind])


@pytest.mark.parametrize("row", RANGES, ids=lambda row: row[0])
@pytest.mark.parametrize("double", [True, False])
def test_whole_range_against_scipy(row, double):
    name, tolerance, *args = row
    args = args if double else [narrowed(x) for x in args]
    with np.errstate(all="ignore"), cotan.enable_x64(double):
        expected = getattr(scipy.special, name)(*[x.astype(np.result_type(x, np.int64)) for x in args])
        for function in (getattr(special, name), cotan.jit(getattr(special, name))):
            got = np.asarray(function(*args))
            # The complex gamma function is the exponential of a rounded logarithm.
            rtol = tolerance if double else 2e-5 if name == "gamma" and got.dtype.kind == "c" else 2e-6
            atol = rtol if name in CROSS_ZERO else np.finfo(got.dtype).smallest_normal
            np.testing.assert_allclose(got, np.asarray(expected).astype(got.dtype), rtol, atol)


EDGES = np.array([0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize(
    "name",
    "gamma gammasgn digamma ndtr ndtri log_ndtr erfcx dawsn fresnel i0e i1e exp1 expi logit expit entr "
    "xlogy xlog1py rel_entr gammainc gammaincc owens_t".split(),
)
def test_poles_and_infinities_against_scipy(name):
    reference = getattr(scipy.special, name)
    args = np.meshgrid(*[EDGES] * reference.nin)
    expected = reference(*args)
    if name == "rel_entr":  # SciPy's inf * log(inf / inf) aside
        args = [np.where(np.isinf(x), 4, x) for x in args]
        expected = reference(*args)
    with cotan.enable_x64(True):
        for function in (getattr(special, name), cotan.jit(getattr(special, name))):
            np.testing.assert_allclose(function(*args), expected, rtol=1e-12)


X = np.float32([0.2, 0.7])
UNARY = (
    "dawsn digamma entr erf erfc erfcx erfinv exp1 expi expit factorial fresnel gamma gammaln gammasgn i0 i0e i1 i1e "
    "log_ndtr loggamma logit ndtr ndtri sici spence zeta"
).split()
BINARY = "beta betaln boxcox boxcox1p comb gammainc gammaincc kl_div owens_t poch rel_entr xlog1py xlogy".split()
POINTS = {
    **dict.fromkeys(UNARY, (X,)),
    **dict.fromkeys(BINARY, (X + 2, X[:, None])),
    "betainc": (X + 1, X[:, None] + 2, X),
    "hyp1f1": (X - 1, X[:, None] + 2, 3 * X - 1),
    "hyp2f1": (X, X + 1, X[:, None] + 2, np.float32([-20, 0.95])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(POINTS) - {"hyp2f1", "zeta"}))
def test_types_and_values_match_jax(name):
    check(lambda library, *args: getattr(library.scipy.special, name)(*args), *POINTS[name], tol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda special: special.bernoulli(12),
        lambda special: special.bernoulli(0),
        lambda special: special.multigammaln(X + 3, 3),
        lambda special: special.softmax(np.outer(X, X)),
        lambda special: special.log_softmax(np.outer(X, X), axis=0),
        lambda special: special.logsumexp(X),
        lambda special: special.comb(np.int32([0, 5]), 2, repetition=True),
        lambda special: special.gammaln(np.int32([1, 5])),
        lambda special: special.expit(1),
        lambda special: special.ndtr([0.3, 1.0]),
        lambda special: [special.ndtr(0.3), special.gamma(3), special.beta(3, 2), special.sici(-1.0)],
        lambda special: special.expn(2.5, 1.0),
        lambda special: special.xlogy(0, 0.0),
        lambda special: special.erf(X[:0]),
        lambda special: special.gammainc(X[:0], 1.0),
    ],
)
def test_calls_match_jax(call):
    check(lambda library: call(library.scipy.special))


@pytest.mark.parametrize(
    "call",
    [
        lambda special: special.bernoulli(-1),
        lambda special: special.factorial(3, exact=True),
        lambda special: special.polygamma(1.0, 1.0),
        lambda special: special.gammaln(1j),
        lambda special: special.gammasgn(1j),
        lambda special: special.entr(1j),
        lambda special: special.erf([1.0]),
        lambda special: special.log_ndtr(1.0, -1),
        lambda special: special.sph_harm_y(np.int32([1]), np.int32([1]), X[:1], X[:1], diff_n=1),
    ],
)
def test_errors_match_jax(call):
    check_error(lambda library: call(library.scipy.special))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("hyp")) for name in POINTS]
)
def test_derivatives(name):
    with x64():
        check_grads(getattr(special, name), [np.float64(x) for x in POINTS[name]], order=2, modes=["rev"])


@pytest.mark.parametrize(
    "function, x",
    [
        (lambda x: special.polygamma(2, x), [0.4, -1.3]),
        (lambda x: special.zeta(x + 1, x), [0.4, 3.0]),
        (lambda x: special.expn(np.int32([0, 3]), x), [0.4, 3.0]),
        (lambda x: special.bessel_jn(x, v=3), [0.0, 3.0]),
        (lambda x: special.sph_harm_y(np.int32([3, 2]), np.int32([-1, 2]), x, 2 * x), [0.4, 2.0]),
        (lambda x: special.boxcox(3.0, x), [0.0, 0.5]),
        (special.spence, [1.0, 0.99]),
        (special.i1, [0.0, -2.0]),
        (special.log_ndtr, [-40.0, 9.0]),
        (special.erfcx, [9.0, -1.0]),
        (special.dawsn, [9.0, -30.0]),
        (special.wofz, [1 + 1j, -2 - 0.3j]),
        (special.loggamma, [1 + 1j, -2 - 0.3j]),
    ],
)
def test_derivatives_at_awkward_points(function, x):
    with x64():
        check_grads(function, [np.array(x)], order=2, modes=["rev"])


def slope_in_first(function, points):
    with mpmath.workdps(40):
        return [float(mpmath.diff(lambda a: function(a, *rest), first)) for first, *rest in points]


def test_derivatives_in_parameters_against_mpmath():
    # Whole parameters end a series or a continued fraction early, but not its derivative.
    points = np.array([(1, 3), (2, 9), (3, 0.5), (0.01, 1e-5), (0.3, 40), (50, 45), (900, 950), (2e5, 2e5 + 90)])
    a, x = points.T
    upper = lambda a, x: mpmath.gammainc(a, x, mpmath.inf, regularized=True)
    slopes = -np.array(slope_in_first(upper, points))
    density = [float(mpmath.exp((a - 1) * mpmath.log(x) - x - mpmath.loggamma(a))) for a, x in points]
    with x64():
        np.testing.assert_allclose(lax.igamma_grad_a(a, x), slopes, rtol=1e-10)
        np.testing.assert_allclose(lax.random_gamma_grad(a, x), -slopes / density, rtol=1e-8)
        for name, rows in [
            ("betainc", [(1.0, 2.0, 0.3), (3.0, 1.0, 0.9)]),
            ("hyp1f1", [(-2.0, 3.0, 4.0), (3.0, 3.0, -5.0), (0.0, 1.0, 1.0)]),
            ("hyp2f1", [(-2.0, 1.0, 3.0, 0.97), (1.0, 1.0, 2.0, -9.0), (2.0, 1.0, 2.0, 0.5)]),
        ]:
            exact = getattr(mpmath, name)
            if name == "betainc":
                exact = lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True)
            got = cotan.vmap(cotan.grad(getattr(special, name)))(*np.array(rows).T)
            np.testing.assert_allclose(got, slope_in_first(exact, rows), rtol=1e-10)


def test_large_arguments_of_betaln_do_not_cancel():
    a, b = decades(-2, 12)[:40], decades(6, 12)[:40]
    with x64(), mpmath.workdps(40):
        expected = [float(mpmath.log(mpmath.beta(p, q))) for p, q in zip(a, b)]
        np.testing.assert_allclose(cotan.jit(special.betaln)(a, b), expected, rtol=1e-14, atol=1e-14)


def test_counts_are_exact():
    with x64():
        assert cotan.jit(special.factorial)(np.arange(23)).tolist() == [float(mpmath.factorial(n)) for n in range(23)]
        assert cotan.jit(special.comb)(40, np.arange(41)).tolist() == [mpmath.binomial(40, k) for k in range(41)]


def test_bessel_jn():
    z = np.array([0, 1e-4, -3, 2.404825557695773, 15])
    with x64():
        assert_close(special.bessel_jn(z, v=6), scipy.special.jv(np.arange(7)[:, None], z))


def test_spherical_harmonics():
    n = whole(0, 40)
    m, theta, phi = rng.integers(-n, n + 1), between(0, np.pi), between(0, 2 * np.pi)
    with x64():
        expected = scipy.special.sph_harm_y(n, m, theta, phi)
        assert_close(special.sph_harm_y(n, m, theta, phi), expected)
        assert_close(cotan.jit(special.sph_harm_y, static_argnames="n_max")(n, m, theta, phi, n_max=40), expected)


@pytest.mark.parametrize("name", ["beta", "betaln", "poch", "spence", "sici"])
def test_eager_and_compiled_agree_at_poles(name):
    points = np.float32([0, 1, -1, 2, -2, -3, 0.5, -0.5, 1e-30, np.inf, -np.inf])
    args = [points] if name in ("spence", "sici") else np.meshgrid(points[:-2], points[:-2])
    function = getattr(special, name)
    np.testing.assert_allclose(cotan.jit(function)(*args), function(*args), rtol=1e-5, atol=1e-20)
