"""Pallas, against JAX's interpreter and against NumPy."""

import types

import jax
import numpy as np
import pytest
from oracle import assert_close, assert_same
from pallas_programs import PROGRAMS, copy, normal

import cotan
import cotan.numpy as jnp
from cotan import ShapeDtypeStruct, lax
from cotan._core.jaxpr import all_equations
from cotan.experimental import pallas as pl
from cotan.test_util import check_grads

X = normal(10)
LIKE_X = ShapeDtypeStruct((10,), "f")


def the_call(f, *args):
    (eqn,) = [x for x in all_equations(cotan.make_jaxpr(f)(*args).jaxpr) if x.primitive is pl.pallas_call_p]
    return eqn


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_the_interpreter_and_run_in_parallel_where_safe(name, monkeypatch):
    build, parallel = PROGRAMS[name]
    (ours, args), (theirs, _) = build(cotan), build(jax)
    expected = theirs(*args)
    assert_same(ours(*args), expected)
    assert the_call(ours, *args).params["grid_mapping"].parallel == parallel
    monkeypatch.setitem(cotan.interpreters.mlir.lowerings, pl.pallas_call_p, pl.pallas_call_p.expand_on_accelerator)
    assert_same(build(cotan)[0](*args), expected)


@pytest.mark.parametrize("name", ["matmul", "matmul_with_scratch", "softmax", "attention", "sum_over_the_first_axis"])
def test_vmap_and_derivatives(name):
    f, (first, *rest) = PROGRAMS[name][0](cotan)
    many = np.stack([first, -first, 2 * first], 1)
    assert_close(cotan.vmap(lambda x: f(x, *rest), 1)(many), np.stack([f(many[:, i], *rest) for i in range(3)]))
    check_grads(f, (first, *rest), order=1, atol=3e-2, rtol=3e-2)


def test_the_gradient_of_a_ragged_matmul_is_exact():
    f, (x, y) = PROGRAMS["matmul"][0](cotan)
    found = cotan.grad(lambda x, y: (f(x, y) ** 2).sum(), (0, 1))(x, y)
    assert_close(found[0], 2 * x @ y @ y.T, 1e-3), assert_close(found[1], 2 * x.T @ x @ y, 1e-3)


def test_a_kernel_may_close_over_values_and_have_a_custom_derivative():
    scaled = lambda a: pl.pallas_call(lambda x, out: out.set(a * x[...] + X), LIKE_X)(X)
    assert_close(cotan.grad(lambda a: scaled(a).sum())(2.0), X.sum())
    f = cotan.custom_vjp(pl.pallas_call(copy, LIKE_X))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (scaled(g),))
    assert_close(cotan.grad(lambda x: f(x).sum())(X), 2 * X)


@pytest.mark.parametrize("spec", [pl.BlockSpec(), pl.BlockSpec((64,), lambda i: i)], ids=["in order", "in parallel"])
def test_an_aliased_input_is_updated_in_place(spec):
    def kernel(x, out):
        out[pl.ds(0 if spec.block_shape else pl.program_id(0) * 64, 64)] *= 2

    x = jnp.ones(1 << 20)
    f = pl.pallas_call(kernel, x, grid=100, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    f = cotan.jit(f, donate_argnums=0)
    memory = f.lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.nbytes / 50 and memory.alias_size_in_bytes == x.nbytes
    assert f(x).sum() == (1 << 20) + 6400


@pytest.mark.parametrize("form", ["slice", "array", "view"])
def test_masked_loads_and_stores_may_reach_past_the_end(form):
    def kernel(x, out):
        start = 4 * pl.program_id(0)
        positions = start + jnp.arange(4)
        index, mask = (..., positions if form == "array" else pl.dslice(start, 4)), positions < 10
        if form == "view":
            values = pl.load(x.at[index], mask=mask, other=100)
            pl.store(out.at[index], values + values.sum(), mask=mask)
        else:
            values = pl.load(x, index, mask=mask, other=100)
            pl.store(out, index, values + values.sum(), mask=mask)

    blocks = np.append(X, np.float32([100, 100])).reshape(3, 4)
    expected = (blocks + blocks.sum(1, keepdims=True)).reshape(1, -1)[:, :10]
    assert_close(pl.pallas_call(kernel, X[None], grid=3)(X[None]), expected)


def test_a_mask_on_a_whole_block():
    def kernel(x, out):
        pl.store(out, ..., -pl.load(x, (slice(None),), mask=x[...] > -1), mask=x[...] < 1)

    found = pl.pallas_call(kernel, LIKE_X, input_output_aliases={0: 0})(X)
    assert_close(found, np.where(X < 1, -np.where(X > -1, X, 0), X))


@pytest.mark.parametrize("far", [2**31 - 1, -(2**31), 10**6, 8])
def test_nothing_goes_out_of_bounds(far):
    def kernel(n, x, out):
        out[pl.ds(n[...], 4)] = x[pl.ds(n[...], 4)]
        out[n[...] + jnp.arange(2) * 1000] = x[n[...]]
        pl.store(out, pl.ds(n[...], 4), pl.load(x, pl.ds(n[...], 4), mask=True), mask=True)

    spec = pl.BlockSpec((5,), lambda i: i * far)
    f = pl.pallas_call(
        kernel, LIKE_X, grid=4, in_specs=[pl.BlockSpec(), spec], out_specs=spec, input_output_aliases={1: 0}
    )
    assert np.isin(f(far, X), X).all()


def test_a_jitted_helper_sees_each_grid():
    helper = cotan.jit(lambda: pl.num_programs(0))
    for size in 2, 3:
        assert pl.pallas_call(lambda out: out.set(helper()), ShapeDtypeStruct((), "int32"), grid=size)() == size


def test_printing_is_in_order_and_checks_are_optional(capsys):
    def kernel(x, out):
        pl.debug_print("step {}", pl.program_id(0))
        pl.debug_print("of", pl.num_programs(0))
        pl.debug_check(x[0] > 100, "too small")
        out[...] = x[...]

    spec = pl.BlockSpec((5,), lambda i: i)
    f = pl.pallas_call(kernel, LIKE_X, grid=2, in_specs=[spec], out_specs=spec)
    assert_close(f(X), X)
    assert capsys.readouterr().out == "step 0\nof 2\nstep 1\nof 2\n"
    with pl.enable_debug_checks(True), pytest.raises(RuntimeError, match="too small"):
        f(X).block_until_ready()


def test_helpers():
    assert [pl.cdiv(9, 2), pl.cdiv(-7, 2), pl.cdiv(jnp.uint32(8), 2), pl.align_to(5, 4)] == [5, -3, 4, 8]
    assert list(map(pl.next_power_of_2, [0, 1, 5, 8])) == [1, 1, 8, 8] and pl.strides_from_shape((2, 3, 4)) == (
        12,
        4,
        1,
    )
    digits = lambda *bounds, step: pl.loop(*bounds, step=step, init_carry=0)(lambda i, total: 10 * total + i)
    assert (digits(1, 8, step=3), cotan.jit(digits)(8, 1, step=-3), digits(3, 3, step=1)) == (147, 852, 0)
    a = np.full((300, 2), 100, "int8")
    assert_close(pl.dot(a, a, trans_a=True), np.full((2, 2), 3_000_000, "int32"))
    assert_close(pl.broadcast_to(pl.reciprocal(X), (1, 10)), 1 / X[None])
    assert pl.empty_like({"x": LIKE_X})["x"].shape == pl.empty_ref_like(X).shape == (10,)
    f, shapes = lambda lib: lambda a, b: lib.numpy.exp(a @ b) + 1, (normal(3, 4), normal(4, 5))
    from jax.experimental import pallas as theirs

    assert vars(pl.estimate_cost(f(cotan), *shapes)) == vars(theirs.estimate_cost(f(jax), *shapes))


def test_scoped_and_selected_refs():
    @pl.with_scoped(pl.ANY((10,), "f"), second=LIKE_X)
    def kernel(x, out, first, second):
        first[...], second[...] = x[...], -x[...]
        chosen = pl.select_ref(pl.program_id(0), first, second)
        chosen[...] *= 2
        out[...] = first[...] + second[...]

    assert_close(pl.pallas_call(kernel, LIKE_X, grid=2)(X), -X)
    assert_close(pl.run_state(lambda refs: refs[0].set(refs[1][...] + 1))((X, X))[0], X + 1)


def test_a_kernel_on_a_mesh_of_cores():
    @pl.kernel(out_type=LIKE_X, mesh=types.SimpleNamespace(shape={"core": 2}))
    def scale(x, count, out):
        count[...] += 1

        @pl.loop(0, 5)
        def _(i):
            core = lax.axis_index("core")
            out[5 * core + i] = x[5 * core + i] * (core + 1)

    count = cotan.new_ref(0)
    assert_close(scale(X, count), X * np.repeat(np.float32([1, 2]), 5))
    assert count[...] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_specs": [pl.BlockSpec((5, 1))]}, r"inputs\[0\] has the block shape \(5, 1\)"),
        ({"in_specs": [pl.BlockSpec((0,))]}, "must be positive"),
        ({"in_specs": [pl.BlockSpec((pl.Indirect(2),))]}, "does not support"),
        ({"in_specs": [pl.BlockSpec()] * 2}, "specs of the inputs must have their structure"),
        ({"in_specs": [None]}, "specs of the inputs"),
        ({"in_specs": pl.BlockSpec()}, "must be a tuple or a list"),
        ({"grid": 2, "out_specs": pl.BlockSpec((5,), lambda i: (i, 0))}, "must return 1 values"),
        ({"grid": 2, "out_specs": pl.BlockSpec((5,), lambda i: i / 2)}, "integer scalars"),
        ({"grid": -1}, "sizes of a grid"),
        ({"grid": 2, "grid_spec": pl.GridSpec()}, "leave out grid"),
        ({"input_output_aliases": {1: 0}}, "maps input 1 to output 0"),
        ({"out_shape": X[:3], "input_output_aliases": {0: 0}}, "types differ"),
        ({"out_shape": (10,)}, "Expected a shape and a dtype"),
        ({"kernel": lambda x, out: x[...]}, "should return None"),
        ({"kernel": lambda x, out: pl.program_id(0)}, "out of bounds for the grid"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        pl.pallas_call(**{"kernel": copy, "out_shape": LIKE_X} | options)(X)
