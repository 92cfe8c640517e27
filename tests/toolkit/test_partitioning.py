"""Rules and meshes against Flax and round trips, and the utilities against NumPy."""

import collections
import itertools

import numpy as np
import pytest
from flax import linen
from meshes import cpu_devices, mesh_of, numbers

import cotan
from cotan import P
from cotan import numpy as jnp
from cotan.toolkit import partitioning, utils

PARAMS = {
    "layers": [{"kernel": numbers(4, 8), "bias": numbers(8)}],
    "scale": numbers(1, 1),
    "ids": np.arange(4, dtype="i4"),
}
RULES = [(r"layers/\d+/kernel", P("x", "y")), ("kernel|bias", P("y")), (".*", P(None))]
SPECS = {"layers": [{"kernel": P("x", "y"), "bias": P("y")}], "scale": P(), "ids": P(None)}


def test_the_first_matching_rule_wins():
    assert partitioning.match_partition_rules(RULES, PARAMS) == SPECS
    with pytest.raises(ValueError, match="matches 'ids'"):
        partitioning.match_partition_rules(RULES[:2], PARAMS)


@pytest.mark.parametrize("context", [lambda mesh: mesh, cotan.set_mesh])
def test_gathering_undoes_sharding(context):
    with context(mesh_of(x=2, y=2)):
        shard, gather = partitioning.make_shard_and_gather_fns(SPECS)
    placed = cotan.tree.map(lambda f, x: f(x), shard, PARAMS)
    assert cotan.tree.map(lambda x: x.sharding.spec, placed) == SPECS
    assert placed["layers"][0]["kernel"].addressable_shards[0].data.shape == (2, 4)
    cotan.tree.map(lambda f, x, y: np.testing.assert_array_equal(f(x), y, strict=True), gather, placed, PARAMS)


def test_the_functions_cast_only_floats():
    like = cotan.tree.map(lambda x: x.astype(np.float16), PARAMS)
    for dtypes, function in itertools.product([jnp.float16, like], range(2)):
        functions = partitioning.make_shard_and_gather_fns(SPECS, dtypes, mesh_of(x=2, y=2))[function]
        found = cotan.tree.map(lambda f, x: f(jnp.asarray(x)).dtype.name, functions, PARAMS)
        assert cotan.tree.leaves(found) == ["int32", "float16", "float16", "float16"]
    with pytest.raises(RuntimeError, match="no mesh"):
        partitioning.make_shard_and_gather_fns(P("x"))[0](numbers(4))


def test_meshes():
    with cpu_devices(8):
        assert dict(partitioning.create_mesh().shape) == {"dp": 1, "fsdp": 8, "tp": 1, "sp": 1}
        for text in ("2,-1", "dp:2,tp:-1", "!dp:2, tp:4"):
            mesh = partitioning.get_jax_mesh(text, ("dp", "tp"))
            assert mesh.axis_names == ("dp", "tp") and mesh.device_ids.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert partitioning.get_jax_mesh("tp:4,dp:2", ("dp", "tp")).device_ids.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
        for text in ("3,-1", "-1,-1", "8", "dp:2,4", "dp:2,sp:4", "two,4", "0,8"):
            with pytest.raises(ValueError, match="size"):
                partitioning.get_jax_mesh(text, ("dp", "tp"))


@pytest.mark.parametrize("context", [lambda mesh: mesh, cotan.set_mesh])
def test_a_constraint_applies_only_if_the_mesh_has_its_names(context):
    def constraints(spec):
        program = cotan.make_jaxpr(lambda x: partitioning.with_sharding_constraint(x, spec))(numbers(4, 4))
        return str(program).count("sharding_constraint")

    assert constraints(P("x")) == constraints(P()) == 0
    with context(mesh_of(x=2, y=2)):
        assert [constraints(spec) for spec in (P("x"), P(None, ("x", "y")), P("z"), P(("x", "z")))] == [1, 1, 0, 0]


@pytest.mark.parametrize(("act", "param"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_logical_axes_agree_with_flax(act, param):
    rules = partitioning.standard_logical_axis_rules(act, param, [("length", ("data", "model")), ("kv", None)])
    for axes in itertools.permutations(
        ["batch", "vocab", "mlp", "heads", "joined_kv", "embed", "length", "kv", None], 3
    ):
        assert tuple(partitioning.logical_to_mesh_axes(axes, rules)) == tuple(linen.logical_to_mesh_axes(axes, rules))
    assert partitioning.logical_to_mesh_axes(["batch", "embed"], rules) == P("data", "model" if act == 2 else None)
    assert partitioning.logical_to_mesh_axes(["embed", "mlp"], rules) == P("data" if param == 2 else None, "model")


def test_the_partitioner():
    with cpu_devices(4):
        partitioner = partitioning.PjitPartitioner(num_partitions=2)
    specs = partitioner.get_mesh_axes({"x": ("batch", "embed"), "w": P("embed", "mlp"), "none": None})
    assert specs == {"x": P("data", None), "w": P(None, "model"), "none": None}

    def layer(x, w, bias, power):
        return partitioning.with_sharding_constraint(x @ w, P("data")) ** power + bias

    run = partitioner.partition(layer, (specs["x"], specs["w"], None), P("data", "model"), static_argnums=3)
    x, w = numbers(4, 3), numbers(3, 6)
    assert run(x, w, 1.0, 2).sharding == cotan.NamedSharding(partitioner.mesh, P("data", "model"))
    np.testing.assert_allclose(run(x, w, 1.0, 2), (x @ w) ** 2 + 1, rtol=1e-5)
    assert partitioner.get_data_layout(6) == (6, 0, 1, True)
    with pytest.raises(ValueError, match="multiple"):
        partitioner.get_data_layout(3)


def test_tree_utilities():
    nested = {"a": [1.0, collections.namedtuple("Pair", "x y")(np.float16([300, 400]), None)]}
    assert list(utils.flatten_tree(nested)) == ["a/0", "a/1/x"]
    assert list(utils.flatten_tree(nested, sep=None)) == [("a", "0"), ("a", "1", "x")]
    assert utils.named_tree_map(lambda name, x, y: f"{name}{x}{y}", {"a": [1]}, {"a": [2]}, sep=".") == {"a": ["a.012"]}
    np.testing.assert_allclose(utils.global_norm(nested), np.hypot(1, 500))
    assert utils.count_num_params(PARAMS) == utils.count_num_params(cotan.eval_shape(lambda: PARAMS)) == 45
    assert utils.average_metrics([{"loss": 1.0, "n": 2}, {"loss": 2.0, "n": 5}]) == {"loss": 1.5, "n": 3.5}
    with pytest.raises(ValueError, match="both named 'a/b'"):
        utils.flatten_tree({"a": {"b": 1}, "a/b": 2})


def test_keys_are_fresh_and_repeatable():
    def words(source):
        keys = [source(), *source(2), *source(["params", "dropout"]).values()]
        return [tuple(cotan.random.key_data(key).tolist()) for key in keys]

    assert len(set(words(utils.JaxRNG.from_seed(1)))) == 5
    assert words(utils.JaxRNG.from_seed(1)) == words(utils.JaxRNG(cotan.random.key(1)))
    assert list(utils.JaxRNG.from_seed(0)(("params", "dropout"))) == ["params", "dropout"]
    assert len({float(cotan.random.uniform(key)) for key in itertools.islice(utils.GenerateRNG(1), 5)}) == 5
