"""Eager against compiled, `vmap` against a loop, and second derivatives against differences, for the primitives that
their own family's tests do not put through all three."""

import itertools

import numpy as np
import pytest
from oracle import assert_close
from primitive_checks import check_derivatives

import cotan
import cotan.numpy as jnp
import cotan.scipy.linalg
from cotan import lax, random
from cotan.ad_checkpoint import checkpoint_name
from cotan.custom_batching import sequential_vmap
from cotan.custom_derivatives import linear_call
from cotan.extend.random import threefry2x32_p
from cotan.lax import linalg
from cotan.lax._arithmetic import fma_p
from cotan.scipy import special

RNG = np.random.default_rng(0)
U, V, W = RNG.uniform(0.1, 0.7, (3, 2, 3)).astype(np.float32)
I, J = RNG.integers(-99, 99, (2, 3), np.int32), RNG.integers(1, 9, (2, 3), np.int32)
A = np.float32([[3, 1, -0.5], [0.2, 2, 1], [0.7, -1, 5]])
PLACES = np.int32([1, 0, 1])
WINDOWS = {"window_dimensions": (2, 2), "window_strides": (1, 1), "padding": ((0, 0), (0, 0))}


def named(module, functions, *args):
    return {name: (getattr(module, name), *args) for name in functions.split()}


def collective(f):
    return cotan.vmap(lambda row: jnp.sin(f(row, "i")), axis_name="i")


def scattered(kind):
    return lambda x, y: getattr(x.at[:, PLACES], kind)(y)


def pooled(x):
    return lax.reduce_window(jnp.sin(x), -np.inf, lax.max, **WINDOWS)


def selected_and_scattered(x, source):
    zero = jnp.zeros((), x.dtype)
    select, add = (cotan.make_jaxpr(f)(zero, zero).jaxpr for f in (lax.ge, lax.add))
    functions = {"select_jaxpr": select, "select_consts": (), "scatter_jaxpr": add, "scatter_consts": ()}
    return lax.select_and_scatter_p.bind(x, source, zero, **functions, **WINDOWS)


@cotan.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),), optimize_remat=True)


def through_ref(x, y):
    cell = cotan.new_ref(x)
    cotan.jit(lambda: cotan.ref.set(cell, 0, cell[1] * y[0]))()
    return cell[...]


def keys(seeds):
    return random.wrap_key_data(jnp.asarray(seeds[:, :2], np.uint32))


SMOOTH = {
    "scatter_sub": (scattered("subtract"), U, V),
    "scatter_min": (scattered("min"), U, V),
    "scatter_max": (scattered("max"), U, V),
    "scatter_mul": (lambda x, y: x.at[:, PLACES[:2]].multiply(y, unique_indices=True), U, V[:, :2]),
    "reduce_window": (lambda x: lax.reduce_window(x, jnp.ones((), x.dtype), lax.mul, **WINDOWS), U),
    "select_and_gather_add": (lambda x, t: cotan.jvp(pooled, (x,), (t,))[1], U, V),
    "select_and_scatter": (selected_and_scattered, U, V[:1, :2]),
    "det": (jnp.linalg.det, A),
    "slogdet": (lambda a: jnp.linalg.slogdet(a)[1], A),
    "eigvalsh": (jnp.linalg.eigvalsh, A),
    "solve": (jnp.linalg.solve, A, U.T),
    "cholesky_update": (lambda r, w: jnp.triu(linalg.cholesky_update(jnp.triu(r), w)), A, U[0]),
    "eigh_tridiagonal": (lambda d, e: cotan.scipy.linalg.eigh_tridiagonal(d, e, eigvals_only=True), A[0], U[0, :2]),
    "cond": (lambda x, y: lax.cond(x[0, 0] > y[0, 1], jnp.multiply, jnp.divide, x, y), U, V),
    "optimization_barrier": (lambda x, y: lax.optimization_barrier((x * y, y))[0], U, V),
    "composite": (lax.composite(jnp.multiply, "test.product"), U, V),
    "checkpoint": (cotan.checkpoint(lambda x, y: jnp.sin(checkpoint_name(x * y, "product"))), U, V),
    "custom_jvp": (cotan.nn.softplus, U),
    "custom_vjp": (cotan.grad(lambda x: sine(x * x).sum()), U),
    "custom_vmap": (sequential_vmap(lambda x, y: jnp.sin(x) * y), U, V),
    "linear_call": (lambda r, x: linear_call(jnp.multiply, jnp.multiply, 2.0, x * r), U, V),
    "ref": (through_ref, U, V),
    "device_put": (lambda x: cotan.device_put(x) * lax.stage(x), U),
    **{name: (collective(getattr(lax, name)), U) for name in ("psum", "pmax", "pmin", "all_gather")},
    "psum_scatter": (collective(lax.psum_scatter), A),
    "all_to_all": (collective(lambda x, name: lax.all_to_all(x, name, 0, 0)), A),
    "ppermute": (collective(lambda x, name: lax.ppermute(x, name, [(0, 1), (1, 2)]) * lax.axis_index(name)), A),
}
NOT_DIFFERENTIATED = {
    "reduce_and": (lambda x: lax.reduce_and(x, (1,)), I),
    "reduce_or": (lambda x: lax.reduce_or(x, (0,)), I),
    "searchsorted": (lambda x, y: jnp.searchsorted(jnp.sort(x), y), U[0], V),
    "hessenberg": (linalg.hessenberg, A),
    "tridiagonal": (linalg.tridiagonal, A),
    "schur": (lambda a: (lambda t, z: z @ t @ z.T)(*linalg.schur(a)), A),
    "geqrf": (lambda a: jnp.linalg.qr(a, "raw"), A),
    "geqp3": (lambda a: linalg.qr(a, pivoting=True), A),
    "lu_pivots_to_permutation": (lambda p: linalg.lu_pivots_to_permutation(p % 4, 4), J),
    "threefry2x32": (lambda x, y: threefry2x32_p.bind(x, y, y, x), J.astype(np.uint32), I.astype(np.uint32)),
    "random_wrap": (lambda x: random.key_data(keys(x)), J),
    "random_gamma": (lambda x, a: random.gamma(keys(x)[0], a), J, U + 1),
    "random_gamma_grad": (lax.random_gamma_grad, U + 1, V),
    "igamma_grad_a": (lax.igamma_grad_a, U + 1, V),
    "dce_sink": (lambda x: (lax.dce_sink(x), lax.after_all(lax.create_token()), x)[2], U),
}
ELEMENTWISE = {
    **named(lax, "acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cosh digamma erf erf_inv erfc", U),
    **named(lax, "exp exp2 expm1 floor is_finite lgamma log log1p logistic round rsqrt sign sinh sqrt square tan", U),
    **named(lax, "atan2 complex igammac le min nextafter pow rem", U, V),
    **named(lax, "bitwise_not clz population_count", I),
    **named(lax, "mulhi shift_right_arithmetic", I, J),
    **named(lax, "acosh tanh", U + 1),
    **named(lax, "betainc clamp", U, V, W),
    **named(lax, "conj", U + 1j * V),
    **named(lax, "zeta", U + 2, V),
    **named(special, "dawsn erfcx expi fresnel gamma gammasgn i0 i1 log_ndtr logit ndtr ndtri sici spence", U),
    **named(special, "beta betaln owens_t poch xlog1py xlogy", U, V),
    **named(special, "loggamma wofz", U + 1j * V),
    **named(special, "expn polygamma", J % 3, U),
    "hyp1f1": (special.hyp1f1, U, V, W),
    "hyp2f1": (lambda a, x: special.hyp2f1(a, 1.5, 2.0, x), U, V),
    "fma": (fma_p.bind, U, V, W),
    "reduce_precision": (lambda x: lax.reduce_precision(x, 5, 4), U),
    **{name: (getattr(lax, f"{name}_p").bind, U, V) for name in ("eq_to", "le_to", "lt_to")},
}
CASES = SMOOTH | NOT_DIFFERENTIATED


def names(cases):
    # The derivatives of the incomplete gamma function compile a loop for each shape.
    return [pytest.param(name, marks=[pytest.mark.slow] * ("gamma_grad" in name)) for name in cases]


def assert_all_close(got, expected):
    for a, b in zip(cotan.tree.leaves(got), cotan.tree.leaves(expected), strict=True):
        assert_close(a, b, 1e-4)


@pytest.mark.parametrize("name", names(CASES))
def test_compiled_equals_eager(name):
    f, *args = CASES[name]
    assert_all_close(cotan.jit(f)(*args), f(*map(jnp.asarray, args)))


@pytest.mark.parametrize("name", names(CASES | ELEMENTWISE))
def test_vmap_equals_a_loop(name):
    f, *args = (CASES | ELEMENTWISE)[name]
    examples = [[jnp.asarray(x), jnp.asarray(x + 1 if x.dtype.kind in "iu" else x[..., ::-1] * 1.1)] for x in args]
    for axes in itertools.product((0, -1, None), repeat=len(args)):
        if any(axis is not None for axis in axes) and (len(args) < 3 or len(set(axes)) == 3):
            batched = [xs[0] if axis is None else jnp.stack(xs, axis) for xs, axis in zip(examples, axes)]
            loop = [f(*[xs[0 if axis is None else i] for xs, axis in zip(examples, axes)]) for i in range(2)]
            assert_all_close(cotan.vmap(f, axes)(*batched), cotan.tree.map(lambda *xs: np.stack(xs), *loop))


@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives(name):
    f, *args = SMOOTH[name]
    check_derivatives(lambda *xs: f(*map(jnp.asarray, xs)), *args)
