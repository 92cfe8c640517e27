"""Loops and branches: their values, derivatives and batches, against JAX, finite differences and Python loops."""

import functools

import jax
import numpy as np
import pytest
from oracle import assert_close, check, check_error

import cotan
from cotan import lax
from cotan.test_util import check_grads

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(2, 3)).astype(np.float32)
XS = RNG.normal(size=(5, 3)).astype(np.float32)


def recurrent(lib, w, x, xs, **options):
    def step(carry, row):
        h = lib.lax.sin(carry["h"] * lib.lax.exp(w / 2) + row)
        return {"h": h, "n": carry["n"] + 1, "same": carry["same"], "old": carry["h"]}, (h * carry["old"], row, None)

    carry, ys = lib.lax.scan(step, {"h": x, "n": 0, "same": w, "old": lib.lax.full_like(x, 1)}, xs, **options)
    return carry["h"] * carry["same"], ys


def nested(lib, w, x, xs):
    def outer(h, row):
        return lib.lax.fori_loop(0, 2, lambda i, c: lib.lax.sin(c * w + row * i), h), h

    return lib.lax.scan(outer, x, xs)


def branching(lib, w, x, xs):
    def step(h, row):
        return lib.lax.cond(total(lib, row) > 0, lambda v: lib.lax.sin(v * w), lambda v: v * row, h), h

    return lib.lax.scan(step, x, xs)


def total(lib, x):
    return lib.lax.reduce_sum(x, tuple(range(x.ndim)))


def switched(lib, w, x, xs):
    index = lib.lax.convert_element_type(total(lib, x * w) * 2, np.int32)
    costly = lambda v: lib.lax.scan(lambda c, row: (lib.lax.cos(c + row * w), None), v, xs)[0]
    return lib.lax.switch(index, [lambda v: v * w, costly, lambda v: lib.lax.full_like(v, 2)], x)


def looping(lib, w, x, xs):
    def step(state):
        return state[0] + 1 + total(lib, x * x), lib.lax.sin(state[1] * w) + x

    return lib.lax.while_loop(lambda state: state[0] < 8, step, (total(lib, w * w), x))[1]


PROGRAMS = {
    "scan": recurrent,
    "reversed": functools.partial(recurrent, reverse=True, unroll=2),
    "nested": nested,
    "branching": branching,
    "switch": switched,
    "while": looping,
    "map": lambda lib, w, x, xs: lib.lax.map(lambda row: lib.lax.sin(row * w) * x, xs),
    "map in batches": lambda lib, w, x, xs: lib.lax.map(lambda row: (row * w, x), xs, batch_size=2),
    "associative": lambda lib, w, x, xs: lib.lax.associative_scan(
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (xs, xs * total(lib, w * x)), reverse=True
    ),
}
programs = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def arrays(lib, *values):
    return [lib.device_put(x) for x in values]


@programs
def test_values(program):
    check(lambda lib, *args: program(lib, *arrays(lib, *args)), W, X, XS)
    expected = program(cotan, *arrays(cotan, W, X, XS))
    with cotan.disable_jit():
        found = program(cotan, *arrays(cotan, W, X, XS))
    cotan.tree.map(assert_close, found, expected)


@programs
def test_derivatives(program):
    with cotan.enable_x64():
        args = arrays(cotan, *[x.astype(np.float64) for x in (W, X, XS)])
        check_grads(cotan.jit(functools.partial(program, cotan)), args, order=2)


@programs
@pytest.mark.parametrize(
    "axes",
    [
        (None, 1, None),
        (1, 0, 2),
        *[pytest.param(axes, marks=pytest.mark.slow) for axes in [(0, None, None), (None, None, 0)]],
    ],
)
def test_batches_and_their_gradients(program, axes):
    rng = np.random.default_rng(1)
    examples = [
        arrays(
            cotan, *[x if axis is None else np.float32(rng.normal(size=x.shape)) for x, axis in zip((W, X, XS), axes)]
        )
        for _ in range(4)
    ]
    args = [column[0] if axis is None else lax.stack(column, axis) for column, axis in zip(zip(*examples), axes)]
    function = cotan.jit(functools.partial(program, cotan))

    def summed(f):
        return lambda *args: sum(total(cotan, x * x) for x in cotan.tree.leaves(f(*args)))

    def each(f):
        return cotan.tree.map(lambda *xs: np.stack(xs), *[f(*example) for example in examples])

    close = functools.partial(assert_close, tol=2e-4)
    cotan.tree.map(close, cotan.vmap(function, axes)(*args), each(function))
    gradient = cotan.jit(cotan.grad(summed(function), (0, 1, 2)))
    expected = each(gradient)
    cotan.tree.map(close, cotan.vmap(gradient, axes)(*args), expected)
    found = cotan.grad(summed(cotan.vmap(function, axes)), (0, 1, 2))(*args)
    for ours, theirs, axis in zip(found, expected, axes):
        close(ours, theirs.sum(0) if axis is None else np.moveaxis(theirs, 0, axis))


CASES = [
    lambda lib: lib.lax.scan(lambda c, _: (c + 1.0, c), 0.0, length=2),
    lambda lib: lib.lax.scan(lambda c, x: (c + x, c), 0, X),
    lambda lib: lib.lax.scan(lambda c, x: [c * x, (x, c)], lib.device_put(X), XS[:0]),
    lambda lib: lib.lax.scan(lambda c, x: ((c[1], c[0]), c[0]), (1, 2), length=3, unroll=True),
    lambda lib: lib.lax.while_loop(lambda c: c < 2, lambda c: c + np.float32(1), 0),
    lambda lib: lib.lax.fori_loop(2, 5, lambda i, c: c + i, 0, unroll=0),
    lambda lib: lib.lax.fori_loop(5, 2, lambda i, c: c + 1.0, 0),
    lambda lib: lib.jit(lambda n: lib.lax.fori_loop(1, n, lambda i, c: c * i, 1))(5),
    lambda lib: lib.lax.cond(0.5, lambda: 1.0, lambda: 2.0),
    lambda lib: lib.lax.cond(False, lambda x: x, lambda x: -x, operand=X),
    lambda lib: [lib.lax.switch(i, [lambda: 1, lambda: 2, lambda: 3]) for i in (-4, 1, np.uint8(200))],
    lambda lib: lib.vmap(lambda i: lib.lax.switch(i, [lambda: 1, lambda: 2, lambda: 3]))(np.arange(-1, 5)),
    lambda lib: lib.lax.map(lambda x: x + 1, XS, batch_size=0),
    lambda lib: [
        lib.lax.associative_scan(lib.lax.add, lib.device_put(np.arange(2 * n).reshape(2, n)), axis=-1) for n in range(7)
    ],
]


@pytest.mark.parametrize("case", CASES)
def test_small_cases(case):
    check(case)


MISTAKES = [
    lambda lib: lib.lax.scan(lambda c, x: c, 0.0, X),
    lambda lib: lib.lax.scan(lambda c, x: ((c, c), x), 0.0, X),
    lambda lib: lib.lax.scan(lambda c, x: (c, x), 0.0, (X, XS)),
    lambda lib: lib.lax.scan(lambda c, x: (c, x), 0.0, X, length=2),
    lambda lib: lib.lax.scan(lambda c, x: (c, x), 0.0, [1, 2]),
    lambda lib: lib.lax.scan(lambda c, x: (c, x), 0.0),
    lambda lib: lib.lax.scan(lambda c, x: (c, "text"), 0.0, X),
    lambda lib: lib.lax.scan(lambda c, x: (c, x), 0.0, X, unroll=-1),
    lambda lib: lib.lax.while_loop(lambda c: c, lambda c: c, 1),
    lambda lib: lib.lax.while_loop(lambda c: c < 0, lambda c: c, X),
    lambda lib: lib.lax.fori_loop(np.int8(0), np.int32(3), lambda i, c: c, 0),
    lambda lib: lib.jit(lambda n: lib.lax.fori_loop(0, n, lambda i, c: c, 0, unroll=2))(3),
    lambda lib: lib.lax.cond(X > 0, lambda: 1, lambda: 2),
    lambda lib: lib.lax.cond(True, lambda: 1, lambda: 2.0),
    lambda lib: lib.lax.cond(True, lambda: 1, lambda: (1,)),
    lambda lib: lib.lax.cond(True, 1, 2),
    lambda lib: lib.lax.switch(0.5, [lambda: 1, lambda: 2]),
    lambda lib: lib.lax.switch(0, []),
    lambda lib: lib.lax.associative_scan(lambda a, b: a, (X, XS)),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistakes(mistake):
    check_error(mistake)


@pytest.mark.parametrize("taken", [True, False])
def test_a_state_that_cond_may_keep_stays_weakly_typed(taken):
    def step(lib, accept):
        new = lib.numpy.float32(2)
        return lib.lax.cond(accept, lambda: (new, 1.0), lambda: (1.0, new))

    check(step, np.bool_(taken))


def test_a_changed_carry_is_named_with_its_line():
    def tally(carry, x):
        return {"total": lax.convert_element_type(carry["total"], np.float32) + x}, None

    line = tally.__code__.co_firstlineno + 1
    message = rf"(?s)carry\['total'\] enters tally as int32\[3\] but leaves as float32\[3\].*flow.py:{line}\."
    with pytest.raises(TypeError, match=message):
        lax.scan(tally, {"total": np.zeros(3, np.int32)}, XS)


def test_a_repeated_loop_is_traced_once_but_a_method_sees_its_object_change():
    traces = []

    def step(c, x):
        traces.append(x)
        return c + x, None

    for _ in range(3):
        lax.scan(step, X, XS)
    assert len(traces) == 1

    class Model:
        def step(self, i, c):
            return c + self.rate

    model = Model()
    for model.rate in (1, 2):
        assert lax.fori_loop(0, 3, model.step, 0) == 3 * model.rate


def test_gradient_of_scan_stacks_only_what_changes():
    cell = cotan.jit(lambda h, w, row: h * lax.exp(w) * row)

    def loss(w, xs):
        return total(cotan, lax.scan(lambda h, row: (cell(h, w, row), None), X, xs)[0])

    forward = next(eqn for eqn in cotan.make_jaxpr(cotan.grad(loss))(W, XS).eqns if eqn.primitive is lax.scan_p)
    assert [var.aval.shape for var in forward.outvars] == [(3,), (5, 3)]


def test_transposing_a_scan_with_a_counter():
    def weighted(lib, xs):
        linear = lambda xs: lib.lax.scan(lambda c, x: ((c[0] + 1, c[1] + c[0] * x), None), (1.0, 0.0), xs)[0][1]
        return lib.linear_transpose(linear, xs)(np.float32(2))

    assert_close(weighted(cotan, X)[0], np.float32([2, 4, 6]))


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.parametrize("xs", [[-9, 0, 16], [-1, -2, -3]])
def test_an_untaken_branch_does_not_reach_a_gradient(costly, xs):
    def root(w, x):
        return lax.fori_loop(0, 1, lambda i, v: lax.sqrt(v * w), x) if costly else lax.sqrt(x * w)

    def f(w, x):
        return lax.cond(x > 0, root, lambda w, x: w * x, w, x)

    xs = np.float32(xs)
    dw, dx = cotan.grad(lambda w, xs: total(cotan, cotan.vmap(f, (None, 0))(w, xs)), (0, 1))(np.float32(4), xs)
    assert_close(dw, np.where(xs > 0, 1, xs).sum())
    assert_close(dx, np.float32(np.where(xs > 0, 0.25, 4)))


def test_a_loop_in_an_untaken_branch_ends():
    countdown = lambda n: lax.while_loop(lambda v: v != 0, lambda v: v - 1, n)
    found = cotan.vmap(lambda n: lax.cond(n >= 0, countdown, lambda n: n, n))(np.float32([3, -1, 0]))
    assert_close(found, np.float32([0, -1, 0]))


def test_nested_batches_of_while():
    def repeat(lib, n, rate):
        power = lambda n, rate: lib.lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * rate), (0, 1.0))[1]
        return lib.vmap(lib.vmap(power, (None, 0)), (0, None))(n, rate), lib.vmap(
            lib.vmap(power, (0, None)), (None, 0)
        )(n, rate)

    check(repeat, np.int32([4, 0, 1]), X)


def loops_in_gradient(f, *args):
    return [eqn for eqn in cotan.make_jaxpr(cotan.grad(f))(*args).eqns if eqn.primitive is lax.scan_p]


def test_cheap_residuals_are_computed_again():
    def f(lib, x):
        step = lambda h, _: (lib.lax.tanh(h) * lib.lax.broadcast(lib.lax.sin(total(lib, h)), (3,)), None)
        return total(lib, lib.lax.scan(step, x, length=5)[0])

    forward, _ = loops_in_gradient(functools.partial(f, cotan), X)
    assert sorted(var.aval.shape for var in forward.outvars[1:]) == [(5,), (5,), (5, 3)]
    check(lambda lib, x: lib.grad(functools.partial(f, lib))(x), X)


def test_the_gradient_of_indexing_in_a_loop_updates_in_place():
    def f(lib, x):
        def step(i, state):
            table, product = state
            read = lib.jit(lambda j: x[lib.numpy.stack([j, j, 9 * j])].sum())
            return table.at[i + 1].set(table[i] * x[i]), product * x[i] + read(i) + table[i - 1]

        table, product = lib.lax.fori_loop(0, 6, step, (x, 1.0))
        return table.sum() + product

    x = np.linspace(0.5, 1.5, 7, dtype=np.float32)
    check(lambda lib, x: lib.grad(functools.partial(f, lib))(x), x)
    _, backward = loops_in_gradient(functools.partial(f, cotan), x)
    whole = {eqn.primitive.name for eqn in backward.params["jaxpr"].eqns if eqn.outvars[0].aval.shape == x.shape}
    assert "add_any" not in whole and "broadcast_in_dim" not in whole


@pytest.mark.parametrize("formula", ["ij,j->i", "ji,j->i", "j,ji->i", "bij,bj->bi"])
def test_outer_products_are_summed_after_the_loop(formula):
    rng = np.random.default_rng(2)
    batch = (2,) if "b" in formula else ()
    w, xs = (np.float32(rng.normal(size=shape)) / 8 for shape in [(*batch, 24, 24), (9, *batch, 24)])

    def f(lib, w):
        product = lambda h: lib.numpy.einsum(formula, *((h, w) if formula[1] == "," else (w, h)))
        step = lambda h, x: (lib.numpy.tanh(product(h) + lib.jit(product)(x)), None)
        return lib.lax.scan(step, xs[0], xs)[0].sum()

    check(
        lambda lib, w: lib.value_and_grad(lambda w: (lib.grad(functools.partial(f, lib))(w) ** 2).sum())(w), w, tol=2e-4
    )
    _, backward = loops_in_gradient(functools.partial(f, cotan), w)
    assert w.shape not in [var.aval.shape for var in backward.outvars]


@pytest.mark.parametrize("dtype", [float, np.float32, np.int8, np.int32])
@pytest.mark.parametrize("lower, upper", [(0, 3), (0.5, 2.7), (-1.5, 1.2), (2.5, 2.75)])
def test_fori_loop_with_bounds_of_any_dtype(dtype, lower, upper):
    def counted(lib, lower, upper):
        return lib.lax.fori_loop(lower, upper, lambda i, total: total + 1 + i * 100, np.float32(0))

    bounds = dtype(lower), dtype(upper)
    assert_close(counted(cotan, *bounds), counted(jax, *bounds))
    ours, theirs = (lib.jit(functools.partial(counted, lib)) for lib in (cotan, jax))
    assert_close(ours(*bounds), theirs(*bounds))
    ours, theirs = (lib.jit(lambda lib=lib: counted(lib, *map(lib.numpy.asarray, bounds))) for lib in (cotan, jax))
    assert_close(ours(), theirs())
