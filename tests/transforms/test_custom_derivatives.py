"""Custom rules. Most are deliberately not the true derivative, which shows that the rule was used."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import check, check_error, lookup

import cotan
import cotan.numpy as jnp
from cotan.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, linear_call, zero_from_primal

X = np.float32([0.3, -1.2, 2.0])


def with_jvp(jax):
    f = jax.custom_jvp(lambda x, y: jax.numpy.sin(x) * y)
    f.defjvp(lambda p, t: (f(*p), 2 * jax.numpy.cos(p[0]) * t[0] * p[1] + 3 * p[0] * t[1]))
    return f


def with_jvps(jax):
    f = jax.custom_jvp(lambda x, y: jax.numpy.sin(x) * y)
    f.defjvps(lambda t, out, x, y: t * out * y, None)
    return f


def with_vjp(jax, **options):
    f = jax.custom_vjp(lambda x, y: jax.numpy.sin(x) * y)
    f.defvjp(lambda x, y: (f(x, y), (x, y)), lambda r, g: (2 * jax.numpy.cos(r[0]) * g * r[1], 3 * r[0] * g), **options)
    return f


def with_gradient(jax):
    return jax.custom_gradient(lambda x, y: (x * y, lambda g: (g * x * x, g * 5 * y)))


RULES = [with_jvp, with_jvps, with_vjp, with_gradient]
NESTINGS = {
    "call": lambda jax, f, x: f(x, x),
    "grad": lambda jax, f, x: jax.grad(f, (0, 1))(x[0], x[1]),
    "grad of jit": lambda jax, f, x: jax.grad(jax.jit(f), (0, 1))(x[0], x[1]),
    "second order": lambda jax, f, x: jax.grad(jax.grad(lambda a: jax.jit(f)(a, a) ** 2))(x[0]),
    "vmap of grad": lambda jax, f, x: jax.vmap(jax.grad(f, (0, 1)), (0, None))(x, x[0]),
    "grad of vmap": lambda jax, f, x: jax.grad(lambda a, b: jax.vmap(f, (0, None))(a, b) @ X, (0, 1))(x, x[0]),
    "grad of jit of vmaps": lambda jax, f, x: jax.grad(
        jax.jit(lambda a, b: (jax.vmap(jax.vmap(f, (None, 0)), (0, None), 1)(a, b) @ X).sum()), (0, 1)
    )(x, x[:2]),
    "scan": lambda jax, f, x: jax.grad(lambda a: jax.lax.scan(lambda c, b: (f(c, b), None), a[0], a)[0])(x),
    "cond": lambda jax, f, x: jax.grad(lambda a: jax.lax.cond(a > 0, f, jax.numpy.add, a, a))(x[0]),
    "checkpoint": lambda jax, f, x: jax.grad(jax.checkpoint(lambda a: f(f(a, a), a)))(x[0]),
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("rule", RULES)
def test_rules_survive_other_transformations(rule, nesting):
    check(lambda jax, x: NESTINGS[nesting](jax, rule(jax), x), X, weak=False)


@pytest.mark.parametrize("rule", [*RULES, functools.partial(with_vjp, optimize_remat=True)])
def test_second_derivatives_through_scan_use_the_rule_as_a_python_loop_does(rule):
    f = rule(cotan)

    def scanned(a):
        return cotan.lax.scan(lambda c, b: (f(c, b) * f(a, b), None), a, X)[0]

    def looped(a):
        return functools.reduce(lambda c, b: f(c, b) * f(a, b), X, a)

    assert_allclose(cotan.grad(cotan.grad(scanned))(X[0]), cotan.grad(cotan.grad(looped))(X[0]), rtol=1e-5)


def nondiff(jax, x):
    f = jax.custom_jvp(lambda g, y, n: g(y) * n, nondiff_argnums=(0, 2))
    f.defjvp(lambda g, n, p, t: (f(g, *p, n), t[0] * n * 7))
    h = jax.custom_vjp(lambda y, name: y * len(name), nondiff_argnames=("name",))
    h.defvjp(lambda y, name: (y, None), lambda name, _, g: (g * len(name) * 10,))
    return jax.grad(lambda y: f(jax.numpy.sin, y, y) + h(y, name="abc"))(x[0])


def trees_and_defaults(jax, x):
    f = jax.custom_vjp(lambda p, n, scale=2.0: {"sum": p["a"] + p["b"] * scale, "count": n + 1})
    f.defvjp(lambda *args: (f(*args), args[2]), lambda s, g: ({"a": g["sum"] * s, "b": None}, None, None))
    return jax.grad(lambda p: f(p, n=3)["sum"].sum())({"a": x, "b": x})


def closure_under_vmap(jax, x):
    def scaled(y, scale):
        f = jax.custom_vjp(lambda z: z * scale)
        f.defvjp(lambda z: (f(z), scale), lambda s, g: (2 * g * s,))
        return f(y)

    return jax.vmap(scaled, (None, 0))(1.0, x), jax.vmap(jax.grad(scaled), (None, 0))(1.0, x)


def converted_closure(jax, x):
    def apply(g, y):
        converted, values = jax.closure_convert(g, y)
        f = jax.custom_vjp(converted)
        f.defvjp(lambda *a: (f(*a), a), lambda a, c: jax.vjp(converted, *a)[1](2 * c))
        return f(y, *values)

    return jax.grad(lambda a, b: apply(lambda y: (y * a * X).sum(), b), (0, 1))(x, x[0])


def custom_call_on_tangents(jax, x):
    double = jax.custom_jvp(lambda y: 2 * y)
    double.defjvp(lambda p, t: (double(*p), double(*t)))
    pair = jax.custom_jvp(lambda y, t: (y * y, y * t))
    pair.defjvp(lambda p, t: (pair(*p), t))
    square = jax.custom_jvp(lambda y: y * y)
    square.defjvp(lambda p, t: pair(*p, *t))
    return jax.value_and_grad(lambda y: square(double(y)))(x[0])


def transposed_linear_call(jax, x):
    call = lookup(jax, "custom_derivatives").linear_call

    def f(y):
        return call(lambda r, v: v * r, lambda r, c: c * r * 10, x, y)

    once = jax.linear_transpose(f, x)
    return f(x), once(x), jax.linear_transpose(lambda c: once(c)[0], x)(x), jax.grad(lambda y: f(y).sum())(x)


@pytest.mark.parametrize(
    "case",
    [
        nondiff,
        trees_and_defaults,
        closure_under_vmap,
        converted_closure,
        custom_call_on_tangents,
        transposed_linear_call,
    ],
)
def test_agrees_with_jax(case):
    check(case, X, weak=False)


def _jvp_returning(jax, rule):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(rule)
    return f


def _vjp_returning(jax, fwd, bwd):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(fwd, bwd)
    return f


ERRORS = {
    "no jvp": lambda jax: jax.custom_jvp(lambda x: x)(1.0),
    "no vjp": lambda jax: jax.custom_vjp(lambda x: x)(1.0),
    "jvp is no pair": lambda jax: jax.grad(_jvp_returning(jax, lambda p, t: t[0]))(1.0),
    "tangent shape": lambda jax: jax.grad(_jvp_returning(jax, lambda p, t: (p[0], t[0] * X)))(1.0),
    "tangent structure": lambda jax: jax.grad(_jvp_returning(jax, lambda p, t: (p[0], t)))(1.0),
    "primal differs": lambda jax: jax.jvp(jax.jit(_jvp_returning(jax, lambda p, t: (X, X))), (1.0,), (1.0,)),
    "fwd is no pair": lambda jax: jax.grad(_vjp_returning(jax, lambda x: x, lambda r, g: (g,)))(1.0),
    "bwd is no tuple": lambda jax: jax.grad(_vjp_returning(jax, lambda x: (x, None), lambda r, g: g))(1.0),
    "bwd too long": lambda jax: jax.grad(_vjp_returning(jax, lambda x: (x, None), lambda r, g: (g, g)))(1.0),
    "cotangent shape": lambda jax: jax.grad(_vjp_returning(jax, lambda x: (x, None), lambda r, g: (X,)))(1.0),
    "forward mode": lambda jax: jax.jvp(with_vjp(jax), (1.0, 1.0), (1.0, 1.0)),
    "forward mode in jit": lambda jax: jax.jit(lambda: jax.jvp(with_vjp(jax), (1.0, 1.0), (1.0, 1.0)))(),
}


@pytest.mark.parametrize("name", ERRORS)
def test_fails_as_jax_does(name):
    check_error(ERRORS[name])


def test_rules_see_concrete_values_and_run_only_when_differentiated():
    calls = []
    f = cotan.custom_jvp(lambda x: x if x > 0 else -x)
    f.defjvp(lambda p, t: (f(*p), 2 * t[0] if p[0] > 0 else 3 * t[0]))
    g = cotan.custom_vjp(lambda x: x)
    g.defvjp(lambda x: (calls.append(1) or x, x), lambda x, c: (c if x > 0 else 5 * c,))
    assert cotan.jit(cotan.vmap(g))(X).shape == (3,) and not calls
    assert [cotan.grad(lambda x: f(g(x)))(x) for x in (1.0, -1.0)] == [2, 15]


def test_linearize_of_custom_vjp_can_be_transposed():
    _, tangent_map = cotan.linearize(with_vjp(cotan), 0.0, 2.0)
    assert cotan.linear_transpose(tangent_map, 0.0, 0.0)(1.0) == (4, 0)
    of_first, _ = cotan.linear_transpose(cotan.vmap(tangent_map, (0, None)), X, 0.0)(X)
    assert_allclose(of_first, 4 * X)


@pytest.mark.parametrize("wrap", [lambda f: f, cotan.jit, lambda f: lambda *a: cotan.vmap(f, None, axis_size=1)(*a)[0]])
def test_symbolic_zeros(wrap):
    seen = []
    f = cotan.custom_jvp(lambda x, y: (x * y, y))

    def jvp(primals, tangents):
        seen.append([type(t) is SymbolicZero for t in tangents])
        return f(*primals), (tangents[0] * 4, zero_from_primal(primals[1], symbolic_zeros=True))

    f.defjvp(jvp, symbolic_zeros=True)
    g = cotan.custom_vjp(lambda x, y: (x * y, y))

    def forward(*args):
        seen.append([x.perturbed for x in args])
        return g(*custom_vjp_primal_tree_values(args)), None

    def backward(_, cotangents):
        seen.append([type(c) is SymbolicZero for c in cotangents])
        return cotangents[0] * 5, cotangents[1]

    g.defvjp(forward, backward, symbolic_zeros=True)
    assert cotan.grad(wrap(lambda x, y: g(*f(x, y))[0]))(1.0, 2.0) == 20
    assert seen == [[False, True], [True, False], [False, True]]


def closing_over(scale, kind):
    if kind == "jvp":
        f = cotan.custom_jvp(lambda x: x * scale)
        f.defjvp(lambda p, t: (f(*p), 2 * cotan.jit(lambda: scale)() * t[0]))
    else:
        f = cotan.custom_vjp(lambda x: x * scale)
        f.defvjp(lambda x: (f(x), None), lambda _, g: (2 * scale * g,))
    return f


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_rule_may_close_over_the_tracers_of_a_trace_that_has_ended(kind):
    def f(x, scale):
        return closing_over(scale, kind)(x)

    assert cotan.grad(cotan.jit(f))(1.0, 3.0) == 6
    assert cotan.grad(lambda x: cotan.lax.scan(lambda c, s: (f(c, s), None), x, jnp.array([3.0, 5.0]))[0])(1.0) == 60
    for mapped in (cotan.vmap(f, (None, 0)), cotan.jit(cotan.vmap(f, (None, 0))), cotan.vmap(cotan.jit(f), (None, 0))):
        assert_allclose(cotan.grad(lambda x: mapped(x, X).sum())(1.0), 2 * X.sum(), rtol=1e-6)


def test_the_derivative_in_a_closed_over_value_is_never_dropped():
    assert cotan.grad(cotan.jit(lambda x: closing_over(x, "jvp")(x)))(3.0) == 2 * 3 + 3
    for wrap, kind in [(lambda f: f, "jvp"), (lambda f: f, "vjp"), (cotan.jit, "vjp")]:
        for f in (lambda x: closing_over(x, kind)(x), lambda x: closing_over(x, kind)(1.0)):
            for run in (cotan.grad(wrap(f)), cotan.jit(cotan.grad(wrap(f)))):
                with pytest.raises(cotan.errors.UnexpectedTracerError):
                    run(3.0)


def test_optimize_remat_drops_the_forward_rule_when_its_residuals_are_unused():
    f = cotan.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * x,), optimize_remat=True)
    assert_allclose(cotan.value_and_grad(f)(2.0), [np.tanh(2), 2], rtol=1e-6)
    assert_allclose(cotan.value_and_grad(cotan.checkpoint(f))(2.0), [np.sin(2), 2], rtol=1e-6)


def test_linear_call_under_vmap_and_in_its_residuals():
    def f(r, v):
        return linear_call(lambda r, v: r * v, lambda r, c: 10 * r * c, r, v)

    of_r, of_v = cotan.grad(lambda r, v: cotan.vmap(f, (0, None))(r, v).sum(), (0, 1))(X, 2.0)
    assert_allclose(of_r, [2, 2, 2])
    assert_allclose(of_v, 10 * X.sum(), rtol=1e-6)
