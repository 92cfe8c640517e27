"""Callbacks, printing and run-time errors, inside loops and under transformations."""

import io
import logging

import numpy as np
import pytest
from oracle import assert_close, check, check_error

import cotan
from cotan import debug, lax
from cotan.errors import JaxRuntimeError
from cotan.lax._callbacks import io_callback
from cotan.lax._checks import raise_if

X = np.float32([1, -2, 3])
SCALAR = cotan.ShapeDtypeStruct((), np.float32)
staged = pytest.mark.parametrize("stage", [lambda f: f, cotan.jit], ids=["eager", "jit"])


@pytest.mark.parametrize("method", ["sequential", "sequential_unrolled", "expand_dims", "broadcast_all"])
def test_pure_callback_under_vmap(method):
    def f(lib, xs, y):
        host = lambda x, *, y: {"sum": np.asarray(x) + y, "rank": np.full(x.shape, y.ndim)}
        results = {"sum": lib.ShapeDtypeStruct((), np.float32), "rank": lib.ShapeDtypeStruct((), np.int32)}
        return lib.vmap(lambda x: lib.pure_callback(host, results, x, y=y, vmap_method=method))(xs)

    check(f, X, np.float32(5))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lib: lib.pure_callback(lambda x: np.ones(2), X, X),
        lambda lib: lib.pure_callback(lambda x: np.ones(3, int), X, X),
        lambda lib: lib.pure_callback(lambda x: (x, x), X, X),
        lambda lib: lib.pure_callback(np.sin, np.ones(3), X),
        lambda lib: lib.pure_callback(np.sin, X, X, vmap_method="fast"),
        lambda lib: lib.vmap(lambda x: lib.pure_callback(np.sin, x, x))(X),
        lambda lib: lib.grad(lambda x: lib.pure_callback(np.sin, x, x))(1.0),
        lambda lib: lib.debug.print("{}", 1, 2),
        lambda lib: lib.debug.print("{a}", a=1, b=2),
        lambda lib: lib.debug.print("{} {}", 1),
        lambda lib: lib.debug.print(X),
        lambda lib: lib.debug.callback(lambda: 1 / 0),
    ],
)
def test_mistakes(mistake):
    check_error(mistake)


@staged
def test_an_exception_stops_the_loop_and_reaches_the_caller(stage):
    seen = []

    def host(x):
        seen.append(float(x))
        if x < 0:
            raise KeyError("negative")
        return x

    with pytest.raises(JaxRuntimeError, match="(?s)test_callbacks.py.*KeyError: 'negative'"):
        stage(lambda xs: lax.map(lambda x: io_callback(host, SCALAR, x), xs))(X)
    assert seen == [1, -2]


def test_an_unused_pure_callback_is_dropped_and_a_callback_may_call_jit():
    def f(x):
        cotan.pure_callback(lambda x: 1 / 0, x, x)
        return cotan.pure_callback(cotan.jit(lambda x: x * 2), x, x)

    jaxpr = cotan.make_jaxpr(f)(X)
    assert len(cotan.interpreters.partial_eval.dce_jaxpr(jaxpr.jaxpr, [True])[0].eqns) == 1
    assert_close(cotan.jit(lambda x: cotan.pure_callback(cotan.jit(lambda x: x * 2), x, x))(X), 2 * X)


@staged
def test_prints_keep_their_order_and_happen_once_under_grad(stage, capsys):
    def f(x):
        debug.print("start {x:.1f} {}", "text", x=x)

        def step(c, i):
            debug.print("scan {}", i)
            debug.print("fixed")
            return c * c, None

        def grow(v):
            debug.print("while {}", v)
            return v * 2

        return lax.while_loop(lambda v: v < 60, grow, lax.scan(step, x, np.arange(2))[0])

    assert stage(cotan.grad(f))(2.0) == 128
    cotan.effects_barrier()
    lines = ["start 2.0 text", "scan 0", "fixed", "scan 1", "fixed", "while 16.0", "while 32.0"]
    assert capsys.readouterr().out.splitlines() == lines


@staged
def test_under_vmap_only_the_lanes_that_get_there_have_effects(stage):
    seen = []
    note = lambda tag, x: debug.callback(lambda x: seen.append((tag, float(x))), x)

    def f(x):
        lax.cond(x > 0, lambda: note("cond", x), lambda: None)
        return lax.while_loop(lambda v: v > 1, lambda v: (note("while", v), v - 1)[1], x)

    assert_close(stage(cotan.vmap(f))(X), np.float32([1, -2, 1]))
    assert seen == [("cond", 1), ("cond", 3), ("while", 3), ("while", 2)]


def test_a_loop_that_reads_from_the_host_is_not_replayed():
    def f(x):
        return lax.while_loop(lambda v: v < 9, lambda v: v * io_callback(lambda: np.float32(2), SCALAR), x)

    with pytest.raises(ValueError, match="must run only once"):
        cotan.grad(f)(1.0)


@staged
@pytest.mark.parametrize(
    "transform",
    [cotan.vmap, lambda f: cotan.vmap(cotan.grad(f)), lambda f: lambda xs: lax.map(f, xs)],
    ids=["vmap", "grad", "loop"],
)
def test_raise_if_reports_the_first_fault(stage, transform):
    def f(x):
        raise_if(x < 0, lambda value: ArithmeticError(f"got {value}"), x)
        return x * x / 2

    assert_close(stage(transform(f))(np.float32([2, 2])), np.float32([2, 2]))
    with pytest.raises(ArithmeticError, match="got -2.0"):
        stage(transform(f))(np.float32([1, -2, -3]))


def test_log_and_curried_forms(caplog, capsys):
    with caplog.at_level(logging.INFO, "cotan.debug"):
        cotan.jit(lambda x: debug.log("100% of {}", x))(1)
    assert caplog.messages == ["100% of 1"]
    debug.print(ordered=True)("{.shape} {[0]}", X, X)
    debug.callback(ordered=True)(print, 4)
    assert capsys.readouterr().out == "(3,) 1.0\n4\n"


def test_breakpoint_shows_the_values_of_each_frame():
    screen = io.StringIO()

    def inner(y):
        pair = {"twice": y * 2, "label": "text"}
        debug.breakpoint(stdin=io.StringIO("p float(pair['twice'])\nmissing\nup\nx + 10\nbt\nc\n"), stdout=screen)
        return pair["twice"]

    assert cotan.jit(lambda x: inner(x + 1))(2.0) == 6
    for text in ("6.0", "NameError", "Array(12.", "in inner"):
        assert text in screen.getvalue()


def test_showing_a_sharding(capsys):
    cotan.jit(debug.visualize_array_sharding)(X)
    assert capsys.readouterr().out == "+---------+\n|  CPU 0  |\n+---------+\n"


def test_operations_that_compute_nothing():
    def f(lib, x):
        lib.lax.after_all(lib.lax.create_token(), lib.lax.create_token())
        return lib.lax.platform_dependent(lib.lax.stage(x), cpu=lib.lax.sin, default=lib.lax.cos)

    check(lambda lib, x: lib.vmap(lib.grad(lambda x: f(lib, x)))(x), X)
    jaxpr = cotan.make_jaxpr(lambda x: lax.dce_sink(lax.sin(x)))(X).jaxpr
    assert cotan.interpreters.partial_eval.dce_jaxpr(jaxpr, [])[0] is jaxpr
