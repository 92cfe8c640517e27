"""`jit` as users call it: signatures, donation, errors and the stages."""

import collections
import functools
import inspect
import logging
import pickle

import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan._transforms import jit_misses

Point = collections.namedtuple("Point", "x y")


@cotan.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, value, factor):
        self.value, self.factor = value, factor

    def tree_flatten(self):
        return (self.value,), self.factor

    @classmethod
    def tree_unflatten(cls, factor, children):
        return cls(*children, factor)


def described(tree):
    leaves, structure = cotan.tree.flatten(tree)
    return structure, [(cotan.typeof(x), np.asarray(x).tolist()) for x in leaves]


def test_a_repeated_call_notices_every_change_of_signature():
    one = jnp.ones(2)
    arguments = [
        *(one, jnp.ones(3), jnp.ones(2, "int32"), np.ones(2, "f"), np.arange(4, dtype="f")[::2], np.ones(2), None),
        *(1, 1.0, True, jnp.float32(1), np.float32(1), (one,), [one], (one, one), (), Point(one, 2), (one, 2)),
        *({"a": one}, {"b": one}, {"a": None}, {"a": one, "b": one}, {"'\n": one}, Scaled(one, 2), Scaled(one, 3)),
    ]
    double = lambda x: cotan.tree.map(lambda leaf: jnp.multiply(leaf, 2), x)
    f = cotan.jit(double)
    for first in arguments:
        for second in arguments:
            f(first), f(first)
            assert described(f(second)) == described(double(second))
    assert described(f(x=one)) == described(2 * one)


def test_static_arguments():
    @functools.partial(cotan.jit, static_argnames="k")
    def f(x, k):
        return 1 / (x * k), type(k) is int

    for k in 1, 1, 1, 1.0, 0.0, 0.0, 0.0, -0.0:
        for result in f(1.0, k), f(1.0, k), f(1.0, k=k):
            assert result == (1 / jnp.float32(k), type(k) is int)
    with pytest.raises(ValueError, match="Non-hashable static"):
        f(1.0, [1])
    with pytest.raises(ValueError, match="invalid argnames"):
        cotan.jit(lambda x: x, static_argnames="y")


def test_options_and_transformations_are_seen_after_many_calls():
    f, x = cotan.jit(lambda x: x * jnp.ones(())), jnp.array(2.0)
    assert [f(x).dtype for _ in range(3)] == [np.float32] * 3
    with cotan.enable_x64(True):
        assert f(x).dtype == np.float64
    assert cotan.make_jaxpr(lambda: f(x))().eqns[0].primitive.name == "jit"


@pytest.mark.parametrize("size", [5, 100_000])
def test_donation_deletes_the_argument_but_spares_its_views(size):
    f = cotan.jit(lambda x, y: x.at[0].add(y[1]), donate_argnums=0)
    x = jnp.ones(size)
    for step in range(1, 6):
        old, view = x, np.asarray(x) if step % 2 else None
        x = f(x, x if step == 4 else jnp.ones(size))
        assert old.is_deleted() and x[0] == step + 1
        assert view is None or view[0] == step
    with pytest.raises(RuntimeError, match="deleted"):
        f(old, x)


def test_donated_memory_is_reused():
    f = cotan.jit(lambda x: x + 1, donate_argnums=0)
    x = f(jnp.ones(50_000))
    address = np.asarray(x).ctypes.data
    assert np.asarray(f(f(x))).ctypes.data == address


def test_a_result_does_not_share_a_numpy_argument():
    f, x = cotan.jit(lambda x: x), np.zeros(3, "f")
    results = [f(x) for _ in range(4)]
    x += 1
    assert not np.any(results)


def shape_mismatch():
    return cotan.jit(lambda x: x + jnp.ones(3))(jnp.ones(2))


def dtype_mismatch():
    return cotan.jit(lambda x: cotan.lax.add(x, jnp.ones(2, "int32")))(jnp.ones(2))


def control_flow():
    return cotan.jit(lambda x: x if x > 0 else -x)(1.0)


def leaked_tracer():
    return (lambda kept: (cotan.jit(kept.append)(1.0), kept[0] + 1))([])


def not_an_array():
    return cotan.jit(lambda config: 0)({"name": "text"})


@pytest.mark.parametrize(
    "mistake, error, words",
    [
        (shape_mismatch, TypeError, "incompatible shapes"),
        (dtype_mismatch, TypeError, "same dtypes"),
        (control_flow, cotan.errors.TracerBoolConversionError, "argument x"),
        (leaked_tracer, cotan.errors.UnexpectedTracerError, "escaped"),
        (not_an_array, TypeError, "config['name']"),
    ],
)
def test_errors_name_the_users_line(mistake, error, words):
    with pytest.raises(error) as raised:
        mistake()
    assert words in str(raised.value)
    assert f"{__file__}:{inspect.getsourcelines(mistake)[1] + 1}" in str(raised.value)


def test_cache_misses_are_explained(caplog):
    f = cotan.jit(lambda params, mode: params["w"].sum(), static_argnums=1)
    with cotan.explain_cache_misses(True), caplog.at_level(logging.WARNING):
        for size, mode in (2, "a"), (3, "a"), (3, "a"), (3, "b"):
            f({"w": np.ones(size, "f")}, mode)
    first, second, third = caplog.messages
    assert "not been called before" in first
    assert "params['w'] changed from float32[2] to float32[3]" in second
    assert "mode changed from 'a' to 'b'" in third


def test_a_function_that_keeps_recompiling_warns_once():
    f = cotan.jit(lambda x: x)
    with pytest.warns(UserWarning, match="argument x changed") as warned:
        for size in range(jit_misses.WARN_AFTER + 9):
            f.eval_shape(np.ones(size))
    assert [warning.filename for warning in warned] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_function_can_still_be_traced_after_that_warning_was_raised():
    f = cotan.jit(lambda x: x)
    with pytest.raises(UserWarning, match="has been traced"):
        for size in range(jit_misses.WARN_AFTER + 1):
            f.eval_shape(np.ones(size))
    assert f.eval_shape(np.ones(500)).shape == (500,)


def test_stages():
    f = cotan.jit(lambda x, n, y: (x @ y) ** n, static_argnums=1)
    square = cotan.ShapeDtypeStruct((32, 32), "float32")
    traced = f.trace(square, 1, square)
    assert "dot_general" in str(traced.jaxpr) and traced.out_info == square
    assert "dot" in traced.lower().as_text() and "define" in traced.lower().as_text("llvm")
    compiled = f.lower(square, 1, square).compile()
    assert "product" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] == 2 * 32**3
    assert compiled.memory_analysis().argument_size_in_bytes == 2 * 4 * 32**2
    assert compiled(jnp.ones((32, 32)), jnp.ones((32, 32)))[0, 0] == 32
    with pytest.raises(TypeError, match="compiled with float32.32,32. and called with float32.3."):
        compiled(jnp.ones(3), jnp.ones((32, 32)))
    with pytest.raises(TypeError, match="transformations"):
        cotan.vmap(compiled)(jnp.ones((2, 32, 32)), jnp.ones((2, 32, 32)))


def test_methods_and_pickling():
    class Model:
        factor = 3

        @functools.partial(cotan.jit, static_argnums=0)
        def apply(self, x):
            return self.factor * x

    assert Model().apply(2) == 6
    assert pickle.loads(pickle.dumps(cotan.jit(abs)))(-2) == 2
