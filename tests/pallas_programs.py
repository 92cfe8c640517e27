"""Pallas programs that run on Cotan and on JAX. Each takes the library, and gives a function and its arguments."""

import functools
import importlib

import numpy as np

PROGRAMS = {}


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("f")


def program(*parallel):
    """Register a program, with the axes of its grid that can run in parallel."""

    def register(build):
        def for_library(lib):
            pl = importlib.import_module(f"{lib.__name__}.experimental.pallas")

            def call(kernel, shape, **options):
                shape = lib.ShapeDtypeStruct(shape, "f") if isinstance(shape, tuple) else shape
                return pl.pallas_call(kernel, shape, interpret=True, **options)

            return build(lib, lib.numpy, pl, call)

        PROGRAMS[build.__name__] = for_library, parallel
        return build

    return register


def copy(x, out):
    out[...] = x[...]


@program(0, 1)
def matmul(jax, jnp, pl, call):
    def kernel(x, y, out):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += x[...] @ y[...]

    ins = [pl.BlockSpec((16, 8), lambda i, j, k: (i, k)), pl.BlockSpec((8, 16), lambda i, j, k: (k, j))]
    out = pl.BlockSpec((16, 16), lambda i, j, k: (i, j))
    return call(kernel, (40, 27), grid=(3, 2, 3), in_specs=ins, out_specs=out), (normal(40, 24), normal(24, 27))


@program(0, 1)
def matmul_with_scratch(jax, jnp, pl, call):
    def kernel(x, y, out, total, *, activation):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[:, :] = jnp.zeros(total.shape)

        total[...] += jnp.dot(x[...], y[...])

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = activation(total[...])

    ins = [pl.BlockSpec((8, 8), lambda j, i, k: (i, k)), pl.BlockSpec((8, 16), lambda j, i, k: (k, j))]
    spec = pl.GridSpec((2, 3, 2), ins, pl.BlockSpec((8, 16), lambda j, i, k: (i, j)), [pl.ANY((8, 16), jnp.float32)])
    return call(functools.partial(kernel, activation=jnp.tanh), (24, 32), grid_spec=spec), (
        normal(24, 16),
        normal(16, 32),
    )


@program(0)
def softmax(jax, jnp, pl, call):
    def kernel(x, out):
        row = jnp.where(jnp.arange(32) < 27, x[:], -jnp.inf)
        weights = jnp.exp(row - row.max())
        out[:] = weights / weights.sum()

    spec = pl.BlockSpec((None, pl.next_power_of_2(27)), lambda i: (i, 0))
    return call(kernel, (9, 27), grid=9, in_specs=[spec], out_specs=spec), (normal(9, 27),)


@program(0, 1)
def attention(jax, jnp, pl, call):
    def kernel(q, k, v, out):
        block = pl.program_id(1)

        def step(n, state):
            total, weighted, previous = state
            keys = pl.ds(pl.multiple_of(8 * n, 8), 8)
            seen = 8 * n + jnp.arange(8) <= 8 * block + jnp.arange(8)[:, None]
            scores = jnp.where(seen, q[...] @ k[keys, :].T, -1e30)
            largest = jnp.maximum(previous, scores.max(1, keepdims=True))
            weights, decay = jnp.exp(scores - largest), jnp.exp(previous - largest)
            return decay * total + weights.sum(1, keepdims=True), decay * weighted + weights @ v[keys, :], largest

        start = jnp.zeros((8, 1)), jnp.zeros(out.shape), jnp.full((8, 1), -1e30)
        total, weighted, _ = jax.lax.fori_loop(0, block + 1, step, start)
        out[...] = weighted / total

    rows = pl.BlockSpec((8, pl.squeezed, 4), lambda h, i: (i, h, 0))
    whole = pl.BlockSpec((pl.Blocked(24), None, 4), lambda h, i: (0, h, 0))
    q = normal(24, 2, 4)
    return call(kernel, q.shape, grid=(2, 3), in_specs=[rows, whole, whole], out_specs=rows), (q, q[::-1], q * q)


@program(1)
def sum_over_the_first_axis(jax, jnp, pl, call):
    def kernel(x, start, out):
        out[...] = 0.5 * out[...] + x[...]

    spec = pl.BlockSpec((4,), lambda k, i: i)
    ins = [pl.BlockSpec((None, 4), lambda k, i: (k, i)), spec]
    return call(kernel, (10,), grid=(3, 3), in_specs=ins, out_specs=spec, input_output_aliases={1: 0}), (
        normal(3, 10),
        normal(10),
    )


@program(0)
def two_outputs(jax, jnp, pl, call):
    def kernel(inputs, doubled, last):
        doubled[...] = inputs["x"][...] * inputs["factor"][...]
        last[...] = inputs["x"][...]

    block, row = pl.BlockSpec((2, 3), lambda i, j: (i, j)), pl.BlockSpec((2, 3), lambda i, j: (i, 0))
    shapes = [jax.ShapeDtypeStruct(shape, "f") for shape in ((4, 9), (4, 3))]
    f = call(kernel, shapes, grid=(2, 3), in_specs=[{"x": block, "factor": pl.BlockSpec()}], out_specs=[block, row])
    return f, ({"x": normal(4, 9), "factor": np.float32(2)},)


@program(0)
def permuted_and_partly_written(jax, jnp, pl, call):
    ins, out = [pl.BlockSpec((2, 2), lambda i: (i, 0))], pl.BlockSpec((2, 2), lambda i: (2 - i // 2, i % 2))
    return call(copy, (6, 5), grid=4, in_specs=ins, out_specs=out), (normal(8, 2),)


@program(0)
def diagonal_of_an_aliased_input(jax, jnp, pl, call):
    def kernel(x, out):
        out[...] += x[...].T

    spec = pl.BlockSpec((2, 2), lambda i: (i, i))
    return call(kernel, (6, 6), grid=3, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0}), (normal(6, 6),)


@program()
def blocks_that_collide(jax, jnp, pl, call):
    ins, out = [pl.BlockSpec((2,), lambda i, j: 3 * i + j)], pl.BlockSpec((2,), lambda i, j: i + j)
    return call(copy, (8,), grid=(2, 3), in_specs=ins, out_specs=out), (normal(12),)


@program()
def blocks_out_of_range(jax, jnp, pl, call):
    ins, out = [pl.BlockSpec((4,), lambda i: 2 * i - 1)], pl.BlockSpec((4,), lambda i: i + 1)
    return call(copy, (12,), grid=3, in_specs=ins, out_specs=out), (normal(12),)


@program(0)
def stencil(jax, jnp, pl, call):
    def kernel(x, out):
        values = jnp.where(jnp.isnan(x[...]), 0, x[...])
        out[...] = values[:-2] + values[2:]

    ins = [pl.BlockSpec((pl.Element(6, (1, 1)),), lambda i: 4 * i)]
    return call(kernel, (16,), grid=4, in_specs=ins, out_specs=pl.BlockSpec((4,), lambda i: i)), (normal(16),)


@program()
def overlapping_outputs(jax, jnp, pl, call):
    ins, out = [pl.BlockSpec((4,), lambda i: i)], pl.BlockSpec((pl.Element(4),), lambda i: 2 * i)
    return call(copy, (8,), grid=3, in_specs=ins, out_specs=out), (normal(12),)


@program(0)
def running_sum_in_scratch(jax, jnp, pl, call):
    def kernel(x, out, *, total):
        @pl.when(pl.program_id(1) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    spec, scratch = pl.BlockSpec((2, 2), lambda i, j: (i, j)), {"total": pl.ANY((2, 2), jnp.float32)}
    return call(kernel, (4, 6), grid=(2, 3), in_specs=[spec], out_specs=spec, scratch_shapes=scratch), (normal(4, 6),)


@program()
def scratch_that_links_all_steps(jax, jnp, pl, call):
    def kernel(x, out, total):
        @pl.when((pl.program_id(0) == 0) & (pl.program_id(1) == 0))
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = total[...]

    spec, scratch = pl.BlockSpec((2, 2), lambda i, j: (i, j)), [pl.ANY((2, 2), jnp.float32)]
    return call(kernel, (4, 6), grid=(2, 3), in_specs=[spec], out_specs=spec, scratch_shapes=scratch), (normal(4, 6),)


@program()
def input_that_is_written(jax, jnp, pl, call):
    def kernel(x, out):
        out[...] = x[...]
        x[...] *= 2

    return call(kernel, (6,), grid=3, in_specs=[pl.BlockSpec((2,))], out_specs=pl.BlockSpec((2,), lambda i: i)), (
        normal(4),
    )


@program()
def whole_refs_and_views(jax, jnp, pl, call):
    def kernel(x, out):
        i = pl.program_id(0)
        row = out.at[i]

        @pl.loop(0, row.shape[0], step=2)
        def _(j):
            row[pl.ds(j, 2)] = x[jnp.array([j, 0]), i]

    return call(kernel, (3, 4), grid=3), (normal(4, 3),)


@program()
def grid_of_a_traced_size(jax, jnp, pl, call):
    def kernel(x, out):
        out[...] = x[...] * pl.num_programs(0)

    spec = pl.BlockSpec((2,), lambda i: i)
    return jax.jit(lambda x, n: call(kernel, (10,), grid=(n,), in_specs=[spec], out_specs=spec)(x)), (normal(10), 3)


@program()
def empty_grid_and_unwritten_outputs(jax, jnp, pl, call):
    shapes = [jax.ShapeDtypeStruct((3,), dtype) for dtype in ("f", "int32", "uint8", "bool")]
    return call(lambda x, out, *_: copy(x, out), shapes, grid=(0, 2)), (normal(3),)
