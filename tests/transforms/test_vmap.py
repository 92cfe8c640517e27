"""vmap, custom_vmap, and the interface in `cotan.interpreters.batching`."""

import collections
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import check, check_error, lookup

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan.custom_batching import custom_vmap
from cotan.extend import linear_util as lu
from cotan.extend.core import Primitive, TraceTag, find_top_trace
from cotan.interpreters import ad, batching

M = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "a b")
AXIS = batching.AxisData("i", 2, None, None)


def doubled_when_mapped(jax):
    f = lookup(jax, "custom_batching").custom_vmap(lambda x, y: jax.numpy.sin(x) * y)
    f.def_vmap(lambda size, batched, x, y: (2 * jax.numpy.sin(x) * y, True))
    return f


CASES = {
    "axes": lambda jax, m: jax.vmap(lambda a, b: (a + b, b), (-1, None), (1, 0))(m, m[:, 0]),
    "trees": lambda jax, m: jax.vmap(lambda p: {"s": p.a["x"] * p.b}, (Pair({"x": 1}, None),), {"s": -1})(
        Pair({"x": m}, 2.0)
    ),
    "list of axes": lambda jax, m: jax.vmap(jax.numpy.dot, [0, 1])(m, m.T),
    "keywords": lambda jax, m: jax.vmap(lambda a, *, b: a * b, 1)(m, b=m[0]),
    "unmapped output": lambda jax, m: jax.vmap(lambda a, b: (a + 1, jax.numpy.sin(b)), (0, None), (0, None))(m, m),
    "constant output": lambda jax, m: jax.vmap(lambda: 1.0, axis_size=3)(),
    "any unmapped argument": lambda jax, m: jax.vmap(lambda a, text: a * len(text), (0, None))(m, "abc"),
    "no examples": lambda jax, m: jax.vmap(lambda a: (a.sum(), jax.numpy.ones(2)))(m[:0]),
    "sum_match": lambda jax, m: jax.vmap(lambda a: a * 2, out_axes=None, sum_match=True)(m),
    "closure": lambda jax, m: jax.vmap(lambda a: jax.vmap(lambda b: a * b)(m))(m),
    "custom": lambda jax, m: jax.vmap(doubled_when_mapped(jax), (1, None))(m, 3.0),
    "custom, not mapped": lambda jax, m: jax.vmap(lambda a: a * doubled_when_mapped(jax)(1.0, 3.0))(m),
    "jvp of custom": lambda jax, m: jax.jvp(jax.vmap(doubled_when_mapped(jax)), (m, m), (m, m)),
    "custom of jvp": lambda jax, m: jax.vmap(lambda a: jax.jvp(doubled_when_mapped(jax), (a, a), (a, a)))(m),
    "sequential": lambda jax, m: jax.vmap(lookup(jax, "custom_batching").sequential_vmap(jax.numpy.dot), (0, None))(
        m, m[0]
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_jax(name):
    check(CASES[name], M)


ERRORS = {
    "sizes": lambda jax: jax.vmap(lambda a, b: a)(M, M.T),
    "axis_size": lambda jax: jax.vmap(lambda a: a, axis_size=3)(M),
    "rank": lambda jax: jax.vmap(lambda a: a, 2)(M),
    "scalar": lambda jax: jax.vmap(lambda a: a)(1.0),
    "nothing mapped": lambda jax: jax.vmap(lambda a: a, None)(M),
    "too many axes": lambda jax: jax.vmap(lambda a: a, (0, 0))(M),
    "not a prefix": lambda jax: jax.vmap(lambda a: a, ((0, 0),))(M),
    "out_axes not a prefix": lambda jax: jax.vmap(lambda a: a, 0, (0, 0))(M),
    "out_axes out of range": lambda jax: jax.vmap(lambda a: a, 0, 2)(M),
    "mapped output": lambda jax: jax.vmap(lambda a: a, 0, None)(M),
    "axis type": lambda jax: jax.vmap(lambda a: a, ("x",)),
    "dictionary of axes": lambda jax: jax.vmap(lambda a: a, {"a": 0}),
    "control flow": lambda jax: jax.vmap(lambda a: 1 if a > 0 else 0)(M[0]),
}


@pytest.mark.parametrize("name", ERRORS)
def test_fails_as_jax_does(name):
    check_error(ERRORS[name])


def test_a_size_error_names_the_arguments():
    with pytest.raises(ValueError, match=r"(?s)args\[0\]\['a'\].*kwargs\['b'\].*test_vmap.py"):
        cotan.vmap(lambda a, b: a)({"a": M}, b=M.T)


def test_derivatives_of_custom_vmap():
    f = doubled_when_mapped(cotan)
    assert_allclose([cotan.grad(f)(1.0, 3.0), cotan.jacfwd(f)(1.0, 3.0)], 3 * np.cos(1), rtol=1e-6)
    assert_allclose(cotan.grad(lambda a: cotan.vmap(f)(a, M).sum())(M), 2 * np.cos(M) * M, rtol=1e-5)


def test_a_custom_vmap_rule_is_checked():
    f = custom_vmap(lambda x: x)
    for result, error in [(lambda x: (x, False), TypeError), (lambda x: ((x, x), True), ValueError)]:
        f.def_vmap(lambda size, batched, x: result(x))
        with pytest.raises(error, match="custom vmap rule"):
            cotan.vmap(f)(M)


class Named:
    def __init__(self, names, data):
        self.names, self.data = names, data


class By(NamedTuple):
    name: str
    axis: int = 0


@pytest.fixture
def named_arrays():
    def to_elt(cont, get_idx, x, spec):
        return Named(
            [name for name in x.names if name != spec.name], cont(x.data, x.names.index(spec.name)) + get_idx()
        )

    def from_elt(cont, size, elt, spec):
        names = [*elt.names[: spec.axis], spec.name, *elt.names[spec.axis :]]
        return Named(names, cont(size, elt.data, spec.axis))

    batching.register_vmappable(Named, By, int, to_elt, from_elt, None)
    yield
    batching.unregister_vmappable(Named)
    assert batching.spec_types - {int} == {batching.JumbleAxis} and not batching.is_vmappable(Named([], 0))


def test_vmappable_containers(named_arrays):
    scale = cotan.vmap(lambda x, s: Named(x.names, x.data * s), (By("column"), 0), By("c", 1))
    out = scale(Named(["row", "column"], M), np.float32([1, 2, 3]))
    assert out.names == ["row", "c"]
    assert_array_equal(out.data, (M + np.arange(3)) * [1, 2, 3])
    totals = cotan.vmap(lambda x: x.data.sum(), (By("row"),), axis_size=2)(Named(["row", "column"], M))
    assert_array_equal(totals, [3, 15])


def primitive(function):
    p = Primitive(function.__name__)
    p.def_impl(function)
    p.def_abstract_eval(
        lambda *avals, **params: cotan.make_jaxpr(lambda *x: function(*x, **params))(*avals).out_avals[0]
    )
    return p


def test_ready_made_rules():
    negate, subtract, total, size = map(primitive, (lax.neg, lax.sub, lax.reduce_sum, lax.abs))
    batching.defvectorized(negate)
    batching.defbroadcasting(subtract)
    batching.defreducer(total)
    batching.axis_primitive_batchers[size] = lambda n, name, _, args, dims: (jnp.float32(n), None)
    assert_array_equal(cotan.vmap(negate.bind, 1)(M), -M.T)
    assert_array_equal(cotan.vmap(subtract.bind, (1, 0))(M, M[0]), (M - M[0]).T)
    assert_array_equal(cotan.vmap(subtract.bind, (None, 0))(M[1], M), M[1] - M)
    assert_array_equal(cotan.vmap(lambda x: total.bind(x, axes=(0,)), 1)(M), M.sum(0))
    assert_array_equal(cotan.vmap(lambda x: size.bind(0.0))(M), [2, 2])
    with pytest.raises(NotImplementedError, match="Batching rule for 'sign'"):
        cotan.vmap(primitive(lax.sign).bind)(M)


def test_ragged_dims():
    dim = batching.RaggedAxis(0, ((1, np.int32([1, 3])),))
    assert dim.size == 2 and dim.move_stacked_axis(1).ragged_axes[0][0] == 0
    out, out_dim = batching.reducer_batcher(lax.reduce_prod_p, lambda dtype: 1, [M + 1], [dim], (0,))
    assert out_dim == 0
    assert_array_equal(out, [1, 120])
    jumble = batching.matchaxis("i", 2, None, dim.move_stacked_axis(1), batching.jumble_axis, M.T)
    assert_array_equal(jumble.data, M)
    trace = batching.BatchTrace(find_top_trace(()), TraceTag(), AXIS)
    element = batching.to_elt(trace, None, jumble, batching.jumble_axis)
    assert element.shape[0].lengths is dim.ragged_axes[0][1]
    back = batching.from_elt(trace, 2, None, 0, element, batching.jumble_axis)
    assert_array_equal(cotan.vmap(jnp.sum, batching.jumble_axis)(back), [0, 12])


def test_moving_axes():
    assert_array_equal(batching.bdim_at_front(M, 1, 3), M.T)
    assert_array_equal(batching.broadcast(M[0], 2, 1), np.stack([M[0]] * 2, 1))
    assert_array_equal(batching.matchaxis("i", 2, None, 0, None, M, sum_match=True), M.sum(0))
    assert_array_equal(batching.make_iota(3), np.int32([0, 1, 2]), strict=True)


def test_batching_wrapped_functions():
    def wrapped():
        return lu.wrap_init(lambda a, b: [a * b, b])

    product, shared = batching.batch(wrapped(), AXIS, lambda: [0, None], [1, batching.zero_if_mapped]).call_wrapped(
        M, 2.0
    )
    assert_array_equal(product, 2 * M.T)
    assert shared == 2
    inner, dims = batching.batch_subtrace(wrapped(), TraceTag(), AXIS, (1, None))
    assert_array_equal(inner.call_wrapped(M.T, 2.0)[0], 2 * M.T)
    assert dims() == (1, None)
    rule, dims = batching.batch_custom_jvp_subtrace(lu.wrap_init(lambda x, t: [1.0, t]), TraceTag(), AXIS, (0,))
    assert_array_equal(rule.call_wrapped(M[:, 0], M[:, 1]), [[1, 1], M[:, 1]])
    assert dims() == (0,)
    backward = lu.wrap_init(lambda g, zero: [g, g, zero])
    results = batching.batch_custom_vjp_bwd(backward, TraceTag(), AXIS, (0, 0), (None, 1, 1)).call_wrapped(
        M, ad.Zero(cotan.typeof(M))
    )
    assert_array_equal(results[0], M.sum(0))
    assert results[1].shape == results[2].aval.shape == (3, 2)
    flat, out_tree = batching.flatten_fun_for_vmap(
        lu.wrap_init(lambda a, b: {"x": a + b}), cotan.tree.structure(((0,), {"b": 0}))
    )
    assert flat.call_wrapped(1, 2) == [3] and out_tree() == cotan.tree.structure({"x": 0})


def test_batching_jaxprs():
    closed = cotan.make_jaxpr(lambda a, b: (a * b, b))(M[0], 2.0)
    assert batching.batch_jaxpr(closed, AXIS, [True, False], False)[1] == [True, False]
    forced, flags = batching.batch_jaxpr(closed, AXIS, [True, False], True)
    assert flags == [True, True] and forced(M, 2.0)[1].shape == (2,)
    assert batching.batch_jaxpr2(closed, AXIS, (1, None))[1] == [1, None]
    assert_array_equal(batching.batch_jaxpr_axes(closed, AXIS, (0, None), (1, None))[0](M, 2.0)[0], 2 * M.T)


def test_vtile():
    centre = lu.wrap_init(lambda x, shift: [x - x.mean(1, keepdims=True) + shift * lax.axis_index("t")])
    x = np.float32([[1, 3, 10, 20, 5, 5]])
    assert_array_equal(
        batching.vtile(centre, (1, None), (1,), 3, "t").call_wrapped(x, 100.0)[0], [[-1, 1, 95, 105, 200, 200]]
    )
    with pytest.raises(ValueError, match="equal tiles"):
        batching.vtile(centre, (1, None), (1,), 4, "t").call_wrapped(x, 0.0)
