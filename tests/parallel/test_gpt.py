import runpy
import types
from pathlib import Path

import numpy as np
import pytest
from meshes import collectives, cpu_devices, mesh_of, numbers, put

import cotan

gpt = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "parallel_gpt.py")))


@pytest.fixture(autouse=True)
def four_devices(eight_devices):
    with cpu_devices(4):
        yield


@pytest.fixture(scope="module")
def expected():
    losses = gpt.train("single", 5)
    assert losses[-1] < losses[0]
    return losses


@pytest.mark.parametrize("strategy", gpt.STRATEGIES[1:])
def test_losses_are_those_of_one_device(strategy, expected):
    np.testing.assert_allclose(gpt.train(strategy, 5), expected, rtol=2e-5)


def step_collectives(strategy):
    step, state, load = gpt.prepare(strategy)
    return state, collectives(step, state, load(0))


def test_data_parallelism_all_reduces_only_the_gradients_and_the_loss():
    kinds, types = zip(*map(str.split, step_collectives("data")[1]))
    sizes = [np.prod([int(n) for n in text[4:-1].split(",") if n], dtype=int) for text in types]
    assert set(kinds) == {"all-reduce"}
    assert sorted(sizes) == sorted([1, *map(np.prod, (gpt.SHAPES | gpt.LAYER_SHAPES).values())])


def test_a_fully_sharded_state_is_in_quarters_and_only_parameters_and_gradients_move():
    state, found = step_collectives("sharded")
    assert all(4 * shard.data.size == x.size for x in cotan.tree.leaves(state) for shard in x.addressable_shards)
    kinds = [line.split()[0] for line in found]
    assert kinds.count("reduce-scatter") == len(gpt.SHAPES), found
    assert [line for line in found if not line.startswith(("all-gather", "reduce-scatter"))] == ["all-reduce f32[]"]


def test_a_tensor_parallel_mlp_has_one_all_reduce():
    mesh = mesh_of(model=4)
    layer = {"up": put(numbers(8, 32), mesh, None, "model"), "down": put(numbers(32, 8), mesh, "model")}
    assert collectives(gpt.mlp, layer, numbers(2, 3, 8)) == ["all-reduce f32[2,3,8]"]
    assert step_collectives("tensor")[1] == ["all-reduce f32[8,16,32]"] * 4
