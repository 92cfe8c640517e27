"""Random grids and index maps, against NumPy running the steps of a kernel whose result depends on their order."""

import numpy as np
import pytest

import cotan.numpy as jnp
from cotan.experimental import pallas as pl


def random_map(rng, rank):
    weights, shifts = rng.choice([0, 0, 0, 1, 1, 2], (2, rank)).tolist(), rng.choice([0, 0, 0, 1, -1], 2).tolist()
    if rng.random() < 0.5:
        weights = np.eye(rank, dtype=int)[rng.integers(rank, size=2)].tolist()
    return lambda *ids: tuple(sum(w * i for w, i in zip(row, ids)) + shift for row, shift in zip(weights, shifts))


def block_of(array, block, indices):
    counts = [size // n for size, n in zip(array.shape, block)]
    chosen = [min(max(i + count * (i < 0), 0), count - 1) for i, count in zip(indices, counts)]
    return array[tuple(slice(i * n, i * n + n) for i, n in zip(chosen, block))]


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(n, marks=pytest.mark.slow) for n in range(30, 400))])
def test_any_grid_gives_what_its_steps_give_in_order(seed):
    rng = np.random.default_rng(seed)
    grid, block = tuple(rng.integers(1, 4, rng.integers(1, 4)).tolist()), tuple(rng.integers(1, 4, 2).tolist())
    source_map, target_map = random_map(rng, len(grid)), random_map(rng, len(grid))
    x, start = (rng.integers(0, 9, rng.integers(2, 10, 2), "int32") for _ in range(2))
    resetting = int(rng.integers(len(grid) + 1))  # the scratch starts afresh when the ids from here on are all 0

    def kernel(x, _, out, total):
        @pl.when(sum(map(pl.program_id, range(resetting, len(grid))), jnp.int32(0)) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...]
        out[...] = 3 * out[...] + total[...]

    specs = [pl.BlockSpec(block, source_map), pl.BlockSpec(block, target_map)]
    options = {"in_specs": specs, "out_specs": specs[1], "scratch_shapes": [pl.ANY(block, "int32")]}
    found = pl.pallas_call(kernel, start, grid=grid, input_output_aliases={1: 0}, **options)(x, start)

    pad = lambda a: np.pad(a, [(0, -size % n) for size, n in zip(a.shape, block)], constant_values=-(2**31))
    source, target, total = pad(x), pad(start), 0
    for ids in np.ndindex(grid):
        total = total * any(ids[resetting:]) + block_of(source, block, source_map(*ids))
        out = block_of(target, block, target_map(*ids))
        out[...] = 3 * out + total
    np.testing.assert_array_equal(found, target[: len(start), : start.shape[1]])
