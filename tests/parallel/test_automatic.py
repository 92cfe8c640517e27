import copy
import random

import numpy as np
import pytest
import random_programs
from meshes import assert_trees_close, collectives, mesh_of, numbers, put, random_sharding
from oracle import x64

import cotan as jax
import cotan.numpy as jnp
from cotan import NamedSharding, P, lax
from cotan.sharding import AbstractMesh

LINE, GRID = mesh_of(d=4), mesh_of(a=2, b=2)
MESHES = [mesh_of(d=2), LINE, GRID, mesh_of(a=2, b=3), mesh_of(a=2, one=1, b=2, c=2)]


def check_blocks(found, expected):
    """Every device, and not only the first replica, has the right elements."""
    for x, whole in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (whole.shape, whole.dtype)
        for shard in x.addressable_shards:
            ours, theirs = (np.asarray(part).astype(complex) for part in (shard.data, np.asarray(whole)[shard.index]))
            np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-4)


def check_random_program(seed, interpret):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    mesh = rng.choice(MESHES)
    shapes = [[rng.choice([2, 4, 6, 8, 12]) for _ in range(rng.randint(1, 3))] for _ in range(3)]
    args = [data.integers(-3, 4, shape).astype(np.float32) for shape in shapes]

    def program(*args, sharded):
        values, choices = list(args), random.Random(seed)
        for part in range(3):
            values = random_programs.Program(3 * seed + part, values, 2000).run(3).values
            if sharded:
                values[-1] = lax.with_sharding_constraint(values[-1], random_sharding(choices, mesh, values[-1].shape))
        return values[3:]

    with x64(), jax._core.config.interpret(True):
        expected = jax.jit(lambda *args: program(*args, sharded=False))(*args)
        placed = [jax.device_put(x, random_sharding(rng, mesh, x.shape)) for x in args]
        with jax._core.config.interpret(interpret):
            check_blocks(jax.jit(lambda *args: program(*args, sharded=True))(*placed), expected)


@pytest.mark.parametrize("seed", range(45))
def test_random_programs(seed):
    check_random_program(seed, interpret=seed % 3 != 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(45, 800))
def test_many_random_programs(seed):
    check_random_program(seed, interpret=seed % 10 != 0)


ROWS = np.array([[3, 0, 7, 7], [1, 2, 5, 3]] * 2)
# Differentiable functions of two arrays of shape (8, 8).
STEPS = [
    lambda x, y: x @ y / 3,
    lambda x, y: jax.nn.softmax(x.T) * y[0],
    lambda x, y: x.reshape(2, 4, 8).swapaxes(0, 1).reshape(8, 8) + y.mean(1, keepdims=True),
    lambda x, y: x[ROWS].sum(0).repeat(2, 0) * y,
    lambda x, y: x.at[ROWS].add(y.reshape(4, 4, 4).repeat(2, 2)),
    lambda x, y: jnp.take_along_axis(x, jnp.argsort(y, 1), 1),
    lambda x, y: jnp.cumsum(x, 0) * y.max(0) + jnp.sort(y, 1),
    lambda x, y: lax.scan(lambda c, row: (jnp.tanh(c @ y + row), c), x[0], x)[1],
    lambda x, y: lax.fori_loop(0, 2, lambda i, c: jnp.sin(c.T) + y, x),
    lambda x, y: lax.cond(x.sum() > 0, lambda: x * y, lambda: y.T),
    lambda x, y: jax.checkpoint(lambda x: jnp.einsum("ab,cb->ca", jnp.sin(x), y))(x),
    lambda x, y: lax.conv(x.reshape(4, 2, 8), y.reshape(2, 2, 16)[..., :3], (1,), "SAME").reshape(8, 8),
    lambda x, y: jnp.linalg.solve(x.reshape(4, 4, 4) / 9 + 3 * jnp.eye(4), y.reshape(4, 4, 4)).reshape(8, 8),
    lambda x, y: jnp.fft.ifft(jnp.fft.fft(x) * y).real,
    lambda x, y: jnp.concatenate([x[:, 5:], jnp.pad(y[:, 1:4], ((0, 0), (1, 1)))], 1)[::-1],
    lambda x, y: lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 1), "SAME") * y,
    lambda x, y: x * jax.random.normal(jax.random.key(1), (8, 8)) + jnp.tril(y),
]


@pytest.mark.parametrize("seed", range(2 * len(STEPS)))
def test_random_programs_with_gradients(seed):
    rng = random.Random(seed)
    mesh, steps = rng.choice(MESHES), [STEPS[seed % len(STEPS)], *rng.sample(STEPS, 2)]
    shardings = [random_sharding(rng, mesh, (8, 8)) for _ in range(4)]

    def loss(x, y, place):
        x, y = jnp.sin(steps[0](x, y)), place(steps[1](y, x), shardings[2])
        return jnp.sin(place(steps[2](x, y), shardings[3])).mean()

    args = numbers(8, 8, seed=seed), numbers(8, 8, seed=seed + 99)
    step = jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=2)
    with jax._core.config.interpret(seed >= len(STEPS)):
        found = step(*map(jax.device_put, args, shardings), lax.with_sharding_constraint)
    check_blocks(found, jax.value_and_grad(loss, (0, 1))(*args, lambda x, sharding: x))


def test_the_collectives_are_the_necessary_ones():
    x, w = numbers(8, 8), numbers(8, 12)
    rows, columns = put(x, LINE, "d"), put(x, LINE, None, "d")
    to = lambda *spec: lambda y: lax.with_sharding_constraint(y, NamedSharding(LINE, P(*spec)))
    assert collectives(lambda x: jax.nn.softmax(x @ w).reshape(8, 3, 4).sum(1), rows) == []
    assert collectives(lambda x: x @ w, columns) == ["all-reduce f32[8,12]"]
    assert collectives(lambda x: to("d")(x @ w), columns) == ["reduce-scatter f32[4,2,12]"]
    assert collectives(to(None, "d"), rows) == ["all-to-all f32[4,2,2]"]
    assert collectives(to(), rows) == ["all-gather f32[2,8]"]
    assert collectives(lambda key: to("d")(jax.random.normal(key, (8, 8))), jax.random.key(0)) == []
    assert collectives(lambda x: lax.scan(lambda c, _: (jnp.sin(c) + x, c), jnp.zeros((8, 8)), length=3), rows) == []
    assert collectives(lambda x: jnp.sort(x, 0), rows) == ["all-gather f32[2,8]"]


def test_jit_shardings_spread_both_ways():
    x, rows = numbers(8, 4), NamedSharding(LINE, P("d", None))
    compiled = jax.jit(lambda x, n: jnp.sin(x.T) * n, static_argnums=1, out_shardings=rows).lower(x, 2).compile()
    assert compiled.input_shardings[0][0].spec == P(None, "d")
    assert compiled(x).sharding == compiled.output_shardings == rows
    assert_trees_close(compiled(x), np.sin(x.T) * 2)
    with LINE:
        result = jax.jit(lambda p, y: p["w"].T + y, in_shardings=({"w": P("d")}, None))({"w": x}, 1.0)
    assert result.sharding.spec == P(None, "d")
    partly = NamedSharding(GRID, P(P.UNCONSTRAINED, "b"))
    assert jax.jit(lambda x: lax.with_sharding_constraint(x, partly))(put(x, GRID, "a")).sharding.spec == P("a", "b")


def test_one_function_serves_plain_and_sharded_arrays_and_donation():
    f, x = jax.jit(lambda x: x + 1), numbers(8)
    for _ in range(3):
        assert not isinstance(f(jnp.asarray(x)).sharding, NamedSharding)
    assert f(put(x, LINE, "d")).sharding.spec == P("d")
    given = put(x, LINE, "d")
    assert_trees_close(jax.jit(lambda x: x * 2, donate_argnums=0)(given), x * 2)
    with pytest.raises(RuntimeError, match="deleted"):
        given + 1


def test_meshes_over_the_same_devices_mix_and_others_do_not():
    x = numbers(4, 4)
    check_blocks(jax.jit(jnp.matmul)(put(x, LINE, "d"), put(x, GRID, "b", "a")), jnp.matmul(x, x))
    backwards = LINE.update(devices=LINE.devices[::-1])
    check_blocks(put(x, LINE, "d") + put(x, backwards, "d"), 2 * x)
    with pytest.raises(ValueError, match="incompatible devices"):
        put(x, LINE, "d") + put(x, mesh_of(d=2), "d")


def test_effects_happen_once_on_whole_arrays(capsys):
    seen, x = [], put(np.arange(4), LINE, "d")

    def f(x):
        jax.debug.print("{}", x)
        jax.debug.inspect_array_sharding(x * 2, callback=seen.append)
        return x + jax.experimental.io_callback(lambda x: x[::-1], x, x)

    assert jax.jit(f)(x).tolist() == [3] * 4
    assert capsys.readouterr().out == "[0 1 2 3]\n" and seen == [x.sharding]


def test_batched_while_and_eager_operations():
    x = put(np.arange(1.0, 9, dtype=np.float32), LINE, "d")
    doubled = jax.vmap(lambda x: lax.while_loop(lambda x: x < 9, lambda x: 2 * x, x))
    assert doubled(x).tolist() == [16, 16, 12, 16, 10, 12, 14, 16]
    gradient = jax.grad(lambda x: (x**2).mean())(x)
    assert gradient.sharding.spec == P("d") and float(gradient[3]) == 1 and x.at[0].set(5)[:2].tolist() == [5, 2]
    total = x.sum()
    assert jax.jit(lambda y: y * total + x)(2.0).tolist() == list(range(73, 81))


def test_lowering_for_a_large_abstract_mesh():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

    def lowered(count):
        mesh = AbstractMesh((count,), ("data",))
        w = jax.ShapeDtypeStruct((16, 16), np.float32, sharding=NamedSharding(mesh, P()))
        x = jax.ShapeDtypeStruct((8 * count, 16), np.float32, sharding=NamedSharding(mesh, P("data")))
        return jax.jit(step).lower(w, x)

    small, large = lowered(4), lowered(1024)
    assert len(small.as_text().splitlines()) == len(large.as_text().splitlines())
    assert "all-reduce f32[16,16] over data (1024 devices): 1024 bytes" in large.as_text()
    assert large.cost_analysis()["bytes sent"] == 2 * 1023
    assert large.compile().memory_analysis().output_size_in_bytes == 1024


@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_along_a_split_axis_exchanges_only_edges(seed):
    rng = random.Random(seed)
    size, taps, spread = rng.choice([8, 16]), rng.randint(1, 5), rng.choice([1, 1, 3])
    stride, spacing = rng.choice([(1, 1), (2, 1), (1, 2), (2, 3)])
    # Any padding that gives a whole number of outputs for each device.
    total = (size * spacing // stride - 1) * stride + (taps - 1) * spread - (size - 1) * spacing
    low = rng.randint(-1, max(total, 0) + 1)

    def loss(x, w):
        y = lax.conv_general_dilated(x, w, (stride, 1), [(low, total - low), (1, 1)], (spacing, 1), (spread, 1))
        return jnp.sin(y).mean()

    mesh, spec = rng.choice([(LINE, ["d"]), (GRID, ["b", "a"])])
    x, w = numbers(2, 3, size, 4, seed=seed), numbers(2, 3, taps, 3)
    step, split = jax.value_and_grad(loss, (0, 1)), put(x, mesh, None, None, *spec)
    with jax._core.config.interpret(seed % 6 != 0):
        check_blocks(jax.jit(step)(split, w), step(x, w))
    assert {line.split()[0] for line in collectives(step, split, w)} <= {"collective-permute", "all-reduce"}


def test_pooling_along_a_split_axis_moves_nothing():
    pool = lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 3), (2, 1), ((0, 0), (1, 1)))
    f, x = lambda x: jax.vjp(pool, x)[1](pool(x)), numbers(16, 5)
    check_blocks(jax.jit(f)(put(x, LINE, "d")), f(x))
    assert collectives(f, put(x, LINE, "d")) == []


@pytest.mark.parametrize("f", [lambda x: jnp.cumsum(x, 0), jnp.flipud, lambda x: jnp.tile(x, (2, 2))])
def test_work_along_a_split_axis_leaves_it_split(f):
    found = f(put(numbers(8, 2), LINE, "d"))
    check_blocks(found, f(numbers(8, 2)))
    assert found.sharding.spec == P("d")


def test_within_a_program_a_constraint_that_does_not_divide_is_a_wish():
    constrain = lambda x: lax.with_sharding_constraint(x, NamedSharding(GRID, P("a", "b")))
    assert jax.jit(constrain)(numbers(1, 4)).sharding.spec == P(None, "b")
    with pytest.raises(ValueError, match="1 is not evenly divisible by 2"):
        constrain(numbers(1, 4))


def test_eval_shape_shows_out_shardings():
    f = jax.jit(jnp.sin, out_shardings=NamedSharding(LINE, P("d")))
    for found in (f.eval_shape(numbers(8)), jax.eval_shape(f, numbers(8)), f.trace(numbers(8)).out_info):
        assert found.sharding == NamedSharding(LINE, P("d"))


@pytest.mark.parametrize("spec", [(), ("a",), ("a", "b")])
def test_donated_blocks_are_reused_unless_something_else_holds_them(spec):
    step, start = jax.jit(lambda x, y: x + y, donate_argnums=0), numbers(64, 64)
    addresses = lambda x: [block.ctypes.data for block in x.blocks().values()]
    x = step(first := put(start, GRID, *spec), 1.0)
    before, x = addresses(x), step(x, 1.0)
    assert first.is_deleted() and addresses(x) == before
    kept, shard = copy.copy(x), x.addressable_shards[0]
    check_blocks((step(x, x), kept), ((start + 2) * 2, start + 2))
    assert_trees_close(shard.data, (start + 2)[shard.index])


@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
@pytest.mark.parametrize(
    ("dtype", "index_dtype"), [("float32", "int32"), ("int8", "uint32"), ("bool", "int8"), ("bfloat16", "uint8")]
)
def test_each_device_serves_the_indices_in_its_block(mode, dtype, index_dtype):
    table = jnp.asarray(np.round(numbers(200, 4, 2) * 2)).astype(dtype)
    rows, columns = np.array([[0, 49, 50], [127, 250, -128]]).astype(index_dtype), np.array([3, 0, 9], index_dtype)

    def f(table):
        at, both = table.at[rows], table.at[rows, columns]
        options = {"mode": mode, "wrap_negative_indices": False}
        return (
            at.get(**options),
            both.get(**options),
            at.max(table.dtype.type(1), **options),
            both.set(table[0, 0, 0], **options),
        )

    with jax._core.config.interpret(mode != "fill"):
        for split in (put(table, LINE, "d"), put(table, GRID, "b", "a")):
            found = jax.jit(f)(split)
            check_blocks(found, f(table))
            assert np.array_equal(np.signbit(np.float32(found[0])), np.signbit(np.float32(f(table)[0])))


def test_a_split_embedding_is_never_gathered():
    f = jax.value_and_grad(lambda table: jnp.sin(table[ROWS]).sum())
    assert collectives(f, put(numbers(64, 2), LINE, "d")) == ["all-reduce f32[4,4,2]"]
    keys = jax.random.split(jax.random.key(0), 64)
    assert (put(keys, LINE, "d")[ROWS] == keys[ROWS]).all()
