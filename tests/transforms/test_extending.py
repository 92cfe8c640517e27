"""Users' own primitives and interpreters; leak checking; tracebacks."""

import functools
import importlib
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import check, lookup

import cotan
import cotan.numpy as jnp
from cotan import api_util, lax
from cotan.extend import backend, core, source_info_util
from cotan.extend import linear_util as lu
from cotan.extend.core import primitives
from cotan.interpreters import ad, mlir, xla
from cotan.interpreters import partial_eval as pe

X = np.float32([0.3, -1.2, 2.0])


def new_primitive(jax, name, function):
    p = lookup(jax, "extend.core").Primitive(name)
    p.def_abstract_eval(lambda x, *rest, **params: x)
    p.def_impl(functools.partial(lookup(jax, "interpreters.xla").apply_primitive, p))
    lowering = lookup(jax, "interpreters.mlir")
    lowering.register_lowering(p, lowering.lower_fun(function, multiple_results=False))
    batching = lookup(jax, "interpreters.batching")
    (batching.defvectorized if name in ("grow", "triple") else batching.defbroadcasting)(p)
    return p


def by_defjvp(jax, rules):
    p = new_primitive(jax, "power", lambda x, y, *, n: x**n * y)
    rules.defjvp(p, lambda t, x, y, *, n: t * n * x ** (n - 1) * y, None)
    return lambda x: p.bind(x, x, n=3)


def by_defjvp2(jax, rules):
    p = new_primitive(jax, "grow", jax.numpy.exp)
    rules.defjvp2(p, lambda t, out, x: t * out)
    return p.bind


def by_deflinear(jax, rules):
    p, q = new_primitive(jax, "triple", lambda x: 3 * x), new_primitive(jax, "minus", lambda x, y: x - y)
    rules.deflinear(p, lambda c: [p.bind(c)])
    rules.deflinear2(q, lambda c, x, y: [c, -c])
    return lambda x: q.bind(p.bind(x * x), x)


def by_defbilinear(jax, rules):
    p = new_primitive(jax, "times", jax.numpy.multiply)
    rules.defbilinear(p, lambda c, x, y: c * y, lambda c, x, y: c * x)
    return lambda x: p.bind(x, jax.numpy.sin(x))


@pytest.mark.parametrize("define", [by_defjvp, by_defjvp2, by_deflinear, by_defbilinear])
def test_a_primitive_of_ones_own(define):
    def run(jax, x):
        f = define(jax, lookup(jax, "interpreters.ad"))
        return f(jax.numpy.asarray(x)), jax.vmap(jax.grad(jax.grad(jax.jit(f))))(x)

    check(run, X)


def test_missing_and_wrong_rules_are_named():
    p = core.Primitive("mine")
    with pytest.raises(NotImplementedError, match="Evaluation rule for 'mine'"):
        p.bind(1.0)
    p.def_impl(lambda x: x)
    with pytest.raises(NotImplementedError, match="Differentiation rule for 'mine'"):
        cotan.grad(p.bind)(1.0)
    with pytest.raises(NotImplementedError, match="Abstract evaluation for 'mine'"):
        cotan.jit(p.bind)(1.0)
    p.def_abstract_eval(lambda x: x)
    ad.defjvp(p, lambda t, x: p.bind(t))
    with pytest.raises(NotImplementedError, match="Transpose rule .* for 'mine'"):
        cotan.grad(p.bind)(1.0)
    mlir.register_lowering(p, lambda context, x: mlir.lower_fun(jnp.sum, False)(context, x))
    with pytest.raises(TypeError, match="abstract evaluation gives"):
        xla.apply_primitive(p, X)


def rebind(jaxpr, consts, *args):
    """An interpreter as libraries write them, which turns sines into cosines."""
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args]))

    def read(atom):
        return atom.val if isinstance(atom, core.Literal) else env[atom]

    for eqn in jaxpr.eqns:
        primitive = primitives.cos_p if eqn.primitive is primitives.sin_p else eqn.primitive
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            out = primitive.bind(*map(read, eqn.invars), **primitive.get_bind_params(eqn.params))
        env.update(zip(eqn.outvars, out if primitive.multiple_results else [out]))
    return list(map(read, jaxpr.outvars))


def test_an_interpreter_over_a_jaxpr():
    def f(x):
        (called,) = primitives.call_p.bind(x, subfuns=(lu.wrap_init(lambda y: [y * x]),))
        return jnp.sin(cotan.nn.relu(called)) * X

    closed = cotan.make_jaxpr(f)(2.0)
    core.check_jaxpr(closed.jaxpr)
    assert closed.eqns[0].primitive is primitives.call_p and len(list(core.subjaxprs(closed.jaxpr))) >= 2
    assert_allclose(cotan.jit(core.jaxpr_as_fun(closed))(2.0)[0], np.sin(4) * X, rtol=1e-6)
    swapped = functools.partial(rebind, closed.jaxpr, closed.consts)
    assert_allclose(cotan.jacrev(swapped)(2.0)[0], -4 * np.sin(4) * X, rtol=1e-6)
    assert source_info_util.summarize(cotan.make_jaxpr(swapped)(2.0).eqns[-1].source_info).endswith("<locals>.f)")


def test_a_trace_of_ones_own():
    class Counting(cotan.core.Trace):
        def __init__(self, parent):
            self.parent_trace, self.names = parent, []

        def process_primitive(self, primitive, args, params):
            self.names.append(primitive.name)
            return primitive.bind_with_trace(self.parent_trace, args, params)

    before = core.get_opaque_trace_state()
    with core.take_current_trace() as parent, core.set_current_trace(Counting(parent)) as trace:
        assert cotan.nn.relu(lax.neg(-2.0)) == 2 and core.get_opaque_trace_state() != before
    assert trace.names[:2] == ["neg", "max"] and core.get_opaque_trace_state() == before


def test_check_jaxpr_finds_faults():
    jaxpr = cotan.make_jaxpr(lambda x: lax.sin(lax.cos(x)))(X).jaxpr
    first, second = jaxpr.eqns
    scalar = core.gensym()(cotan.typeof(1.0))
    retyped = core.new_jaxpr_eqn(second.invars, [scalar], second.primitive, second.params, core.no_effects)
    for eqns, problem in [
        ([second, first], "not defined"),
        ([first, first], "already"),
        ([first, retyped], "inconsis"),
    ]:
        with pytest.raises(core.JaxprTypeError, match=problem):
            core.check_jaxpr(jaxpr.replace(eqns=eqns))


def test_wrapped_functions():
    @lu.transformation_with_aux
    def counted(offset, *args):
        result = yield [x + offset for x in args], {}
        yield result, len(args)

    calls = []
    call = lu.cache(lambda fun, x: calls.append(x) or fun.call_wrapped(x))
    for _ in range(2):
        wrapped, count = counted(lu.wrap_init(jnp.power, {}), 1)
        assert wrapped.call_wrapped(1, 2) == 8 and lu.merge_linear_aux(counted(wrapped, 0)[1], count) == (False, 2)
        wrapped, count = counted(lu.wrap_init(jnp.square), 1)
        assert call(wrapped, 2) == 9 and count() == 1
    assert calls == [2]
    with pytest.raises(lu.StoreException):
        counted(wrapped, 1)[1]()


def test_partial_evaluation_of_a_flattened_function():
    fun = lu.wrap_init(lambda a, b: {"known": a * 2, "later": a * b}, debug_info=api_util.debug_info("f", abs, (), {}))
    flat, out_tree = api_util.flatten_fun(fun, cotan.tree.structure(((0,), {"b": 0})))
    _, results, _ = pe.trace_to_jaxpr_nounits(flat, [pe.PartialVal.known(3.0), pe.PartialVal.unknown(cotan.typeof(X))])
    assert out_tree().unflatten(result.get_known() for result in results) == {"known": 6, "later": None}


def test_the_unchecked_forms_of_jvp_and_linearize():
    zero = ad.Zero.from_primal_value(1.0)
    _, (product, constant) = ad.jvp(lambda a, b: (a * b, b), (2.0, 3.0), (1.0, zero), instantiate=False)
    assert product == 3 and type(constant) is ad.Zero
    _, zeros, jaxpr, consts = ad.linearize(lambda a: (a * a, 1.0), (3.0,))
    assert zeros == [False, True] and cotan.core.eval_jaxpr(jaxpr, consts, 1.0) == [6]


def test_small_helpers():
    assert str(source_info_util.new_name_stack("a").transform("jvp").extend("b")) == "a/jvp(b)"
    assert isinstance(lax.create_token(), core.Token) and isinstance(lax.create_token().aval, core.AbstractToken)
    assert core.valid_jaxtype(X) and not core.valid_jaxtype("x")
    assert core.primal_dtype_to_tangent_dtype(np.int32) == cotan.float0
    seen = []
    cotan.vmap(lambda x: seen.append(core.unsafe_get_axis_names_DO_NOT_USE()), axis_name="i")(X)
    assert seen == [["i"]] and not core.unsafe_am_i_under_a_vmap_DO_NOT_USE()
    remembered = functools.cache(abs)
    backend.register_backend_cache(remembered, "a test")
    remembered(1)
    backend.clear_backends()
    assert remembered.cache_info().currsize == 0 and backend.get_backend().devices() == cotan.devices()


@pytest.mark.parametrize(
    "module", ["extend.core", "extend.core.primitives", "interpreters.ad", "interpreters.batching"]
)
def test_every_exported_name_exists(module):
    module = importlib.import_module(f"cotan.{module}")
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


TRANSFORMATIONS = {
    "jit": cotan.jit,
    "grad": lambda f: cotan.grad(lambda x: f(x).sum()),
    "vmap": cotan.vmap,
    "checkpoint": cotan.checkpoint,
    "scan": lambda f: lambda xs: lax.scan(lambda c, x: (c, f(x)), 0, xs),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_leaks(name):
    kept = []

    def leaky(x):
        kept.append(x * 2)
        return x

    with cotan.checking_leaks():
        TRANSFORMATIONS[name](lambda x: cotan.nn.relu(jnp.sin(x)))(X)
        with pytest.raises(Exception, match="(?s)Leaked trace.*held by a list"):
            TRANSFORMATIONS[name](leaky)(X)
    for use in (jnp.sin, cotan.jit(jnp.sin), cotan.vmap(lambda y: y, None, axis_size=1), cotan.grad(jnp.sum)):
        with pytest.raises(cotan.errors.UnexpectedTracerError):
            use(kept[0])


def test_tracebacks_show_only_the_users_frames():
    def faulty(x):
        return x + jnp.ones(2)

    def frames():
        with pytest.raises((TypeError, ValueError)) as caught:
            cotan.vmap(cotan.grad(faulty))(np.ones((2, 3)))
        return [frame.name for frame in traceback.extract_tb(caught.tb)]

    assert frames() == ["frames", "faulty"]
    cotan.config.update("jax_traceback_filtering", "off")
    try:
        assert len(frames()) > 5
    finally:
        cotan.config.update("jax_traceback_filtering", "auto")
