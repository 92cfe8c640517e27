"""Mutable references, eagerly and inside every transformation."""

import copy

import numpy as np
import pytest
from oracle import assert_close, check, check_error

import cotan
from cotan import lax, ref
from cotan.test_util import check_grads

X = np.float32([0.5, -1, 2])


def indexing(lib, x):
    r = lib.new_ref(x)
    before = r[...]
    r[1] = r[0] * r[2]
    r[1:] += x[:2]
    old = lib.ref.swap(r, 0, x[2] ** 2)
    lib.ref.addupdate(r, slice(0, 2), x[1:])
    return before, old, lib.freeze(r)


def through_calls(lib, x):
    r, untouched = lib.new_ref(x), lib.new_ref(x * 3)

    @lib.jit
    def scale(target, by):
        assert isinstance(target, lib.Ref)
        target[...] = lib.numpy.sin(target[...]) * by + untouched[0]

    scale(r, x[0])
    lib.jit(lambda: scale(r, 2.0))()
    return r[...]


def through_scan(lib, x):
    total, rows = lib.new_ref(x[0]), lib.new_ref(x * x)

    def step(carry, parts):
        row, value = parts
        total[...] = total[...] * value + row[...]
        row[...] = total[...]
        return carry + total[...], total[...] * 2

    return lib.lax.scan(step, x[1], (rows, x)), total[...], rows[...]


def through_branches(lib, x):
    a, b = lib.new_ref(x), lib.new_ref(x + 1)

    def body(i, count):
        lib.lax.cond(x[i] > 0, lambda r: lib.ref.set(r, i, b[i] * r[0]), lambda r: lib.ref.addupdate(b, i, r[i]), a)
        return count + 1

    return lib.lax.fori_loop(0, 3, body, 0.0), a[...], b[...]


def through_while(lib, x):
    r, limit = lib.new_ref(x * x), lib.new_ref(np.float32(40))

    def double(steps):
        r[...] *= 2
        return steps + 1

    return lib.lax.while_loop(lambda _: r[...].sum() < limit[...], double, 0.0), r[...]


PROGRAMS = [indexing, through_calls, through_scan, through_branches, through_while]


def test_a_condition_sees_the_writes_of_the_body():
    steps, found = through_while(cotan, X)
    assert steps == 3
    assert_close(found, 8 * X * X)


@pytest.mark.parametrize("program", PROGRAMS[:-1])  # JAX refuses the last
def test_values(program):
    check(lambda lib, x: program(lib, lib.numpy.asarray(x)), X, weak=False)


@pytest.mark.parametrize("program", PROGRAMS)
def test_derivatives_and_batches(program):
    f = lambda x: program(cotan, cotan.numpy.asarray(x))
    with cotan.enable_x64():
        check_grads(f, (np.float64(X),), order=1)
    rows = np.stack([X, -2 * X])
    expected = cotan.tree.map(lambda *xs: np.stack(xs), *map(f, rows))
    cotan.tree.map(assert_close, cotan.vmap(f)(rows), expected)
    cotan.tree.map(assert_close, cotan.jacrev(f)(X), cotan.jit(cotan.jacfwd(f))(X))


def test_a_jitted_function_changes_the_refs_it_is_given():
    count = ref.new_ref(0)

    @cotan.jit
    def record(log, x):
        log.at[count[...]][...] = x
        count[...] += 1

    log = ref.new_ref(np.zeros(3, np.float32))
    for x in X:
        record(log, x)
    assert_close(log[...], X)
    assert repr(count) == "Ref(3, dtype=int32, weak_type=True)"
    assert copy.deepcopy(count)[...] == 3


def test_refs_as_arguments_of_vmap_and_jvp():
    def f(lib, x):
        grid, tangent = lib.new_ref(lib.numpy.outer(x, x + 1)), lib.new_ref(lib.numpy.ones((3, 3)))
        lib.vmap(lib.jit(lambda column, v: lib.ref.addupdate(column, 1, v)), (1, 0))(grid, x)
        lib.jvp(lambda r: lib.ref.set(r, ..., r[...] ** 2), (grid,), (tangent,))
        return grid[...], tangent[...]

    check(f, X)


@cotan.custom_vjp
def stash(target, x):
    return x


stash.defvjp(lambda target, x: (stash(target, x), target), lambda target, g: (ref.addupdate(target, ..., g), g))


@pytest.mark.parametrize("stage", [lambda f: f, cotan.jit])
def test_values_and_gradients_can_be_stashed(stage):
    def gradient(values, slopes, x):
        def loss(x):
            values[...] = lax.stop_gradient(x * 2)
            return (stash(slopes, x * 2) ** 2).sum()

        return cotan.grad(loss)(x)

    values, slopes = ref.new_ref(X), ref.new_ref(0 * X)
    assert_close(stage(gradient)(values, slopes, X), 8 * X)
    assert_close(values[...], 2 * X)
    assert_close(slopes[...], 4 * X)


def twice(f, x):
    return lax.scan(lambda carry, _: (f(carry), None), x, length=2)[0]


def stash_if_positive(target, x):
    return lax.cond(x[0] > 0, cotan.jit(stash), lambda _, x: x, target, x)


# Ways to reach the rule, and how many times each does.
ROUTES = {
    "jit": (cotan.jit(stash), 1),
    "checkpoint": (lambda r, x: cotan.checkpoint(lambda x: stash(r, x))(x), 1),
    "scan": (lambda r, x: twice(lambda x: stash(r, x), x), 2),
    "scanned over": (lambda r, x: lax.map(lambda pair: stash(*pair), (r, x)), 1),
    "cond": (stash_if_positive, 1),
    "vmap": (cotan.vmap(cotan.jit(stash)), 1),
    "all": (cotan.jit(lambda r, x: twice(cotan.checkpoint(lambda x: stash_if_positive(r, x)), x)), 2),
}


@pytest.mark.parametrize(("route", "count"), ROUTES.values(), ids=ROUTES)
def test_a_backward_pass_writes_from_inside_calls_and_loops(route, count):
    def gradient(slopes):
        return cotan.grad(lambda x: (route(slopes, x) ** 2).sum())(X)

    def with_new_ref(gradient):
        slopes = ref.new_ref(0 * X)
        return route(slopes, cotan.numpy.asarray(X)), gradient(slopes), slopes[...]

    for results in (
        with_new_ref(gradient),
        with_new_ref(cotan.jit(gradient)),
        cotan.jit(lambda: with_new_ref(gradient))(),
    ):
        assert_close(np.stack(results), np.stack([X, 2 * X, 2 * count * X]))


def test_a_backward_pass_writes_to_a_ref_that_is_mapped_and_scanned_over():
    slopes, rows = ref.new_ref(np.zeros((2, 3), np.float32)), np.stack([X, 3 * X])
    cotan.vmap(cotan.grad(lambda r, x: (ROUTES["scanned over"][0](r, x) ** 2).sum(), 1))(slopes, rows)
    assert_close(slopes[...], 2 * rows)


def test_where_a_rule_cannot_reach_its_ref():
    slopes = ref.new_ref(np.float32(0))
    with pytest.raises(NotImplementedError, match="through a while_loop"):
        cotan.grad(lambda x: lax.while_loop(lambda y: y < 3, lambda y: stash(slopes, y) * 2, x))(np.float32(1))


def test_vjp_adds_cotangents_to_refs():
    def f(lib, x):
        total = lib.new_ref(lib.numpy.ones(3))
        pullback = lib.vjp(lambda x, y, z: (x**2).sum() * y * z["a"], x, x[0], {"a": x[1]})[1]
        first, second, third = pullback.with_refs(total, lib.ad.DontWant(), {"a": lib.ad.GradValue()})(x[2])
        assert (first, second) == (lib.ad.GradRef(), lib.ad.DidntWant())
        return total[...], third

    check(f, X)
    total = ref.new_ref(X)
    assert cotan.jit(cotan.vjp(lax.neg, X)[1].with_refs(total))(X) == (cotan.ad.GradRef(),) and not total[...].any()
    check_error(lambda lib: lib.vjp(lib.numpy.sin, X)[1].with_refs(lib.new_ref(X[:2]))(X))
    with pytest.raises(ValueError, match="with respect to a Ref"):
        cotan.grad(lambda r: r[0])(ref.new_ref(X))


def test_checkpoint_writes_once():
    calls = ref.new_ref(0)

    @cotan.checkpoint
    def f(x):
        calls[...] += 1
        return lax.sin(x)

    assert_close(cotan.grad(f)(np.float32(1)), np.cos(np.float32(1)))
    assert calls[...] == 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lib, r: r[5],
        lambda lib, r: r + 1,
        lambda lib, r: lib.numpy.sin(r),
        lambda lib, r: lib.ref.set(r, ..., np.int32([1, 2, 3])),
        lambda lib, r: lib.ref.set(r, ..., X[:2]),
        lambda lib, r: lib.jit(lambda r: r)(r),
        lambda lib, r: lib.jit(lambda: lib.new_ref(X))(),
        lambda lib, r: lib.jit(lambda a, b: a[0])(r, r),
        lambda lib, r: lib.jit(lambda a: r[0])(r),
        lambda lib, r: lib.lax.scan(lambda c, _: (c, None), r, length=2),
        lambda lib, r: lib.grad(lambda x: (lib.ref.set(r, 0, x), x)[1])(1.0),
        lambda lib, r: lib.vmap(lambda x: lib.ref.set(r, 0, x))(X),
    ],
)
def test_mistakes(mistake):
    check_error(lambda lib: mistake(lib, lib.new_ref(lib.numpy.asarray(X))))


def test_a_frozen_ref_and_a_donated_source():
    x = cotan.numpy.asarray(X)
    r = ref.new_ref(x)
    cotan.jit(lambda a, b: a + b, donate_argnums=(0, 1))(x, r[...])
    assert_close(ref.freeze(r), X)
    with pytest.raises(ValueError, match="frozen"):
        r[0]


@pytest.mark.parametrize("stage", [cotan.jit, cotan.vmap, lambda f: f])
def test_a_write_is_the_swap_primitive(stage):
    from cotan.extend.core.primitives import swap_p

    cell = cotan.new_ref(np.ones(3, np.float32))
    assert stage(swap_p.bind)(cell, np.arange(3, dtype=np.float32)).tolist() == [1, 1, 1]
    assert cell[...].tolist() == [0, 1, 2]
    assert swap_p in [eqn.primitive for eqn in cotan.make_jaxpr(lambda r: r.set(1.0))(cell).eqns]
    with pytest.raises(ValueError, match="swap needs a value of the type"):
        stage(swap_p.bind)(cell, np.ones((3, 2), np.float32))
