"""Checkpoints against `flax.serialization`, `msgpack` and `safetensors`."""

import collections
import concurrent.futures
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import sysconfig
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest
import safetensors.numpy
from flax import serialization
from meshes import mesh_of, numbers, put

import cotan
from cotan import P
from cotan import numpy as jnp
from cotan.toolkit import checkpoints, partitioning, utils
from cotan.toolkit.checkpoints import CheckpointError, _msgpack

both_formats = pytest.mark.parametrize("format", ["safetensors", "msgpack"])
Pair = collections.namedtuple("Pair", "first second")
ARRAYS = {
    "dense": {"kernel": numbers(3, 4), "bias": numbers(4).astype(jnp.bfloat16)},
    "wide": np.array([2**40, -1]),
    "exact": np.array(1 / 3),
    "flags": np.array([True, False, True]),
    "empty": np.zeros((0, 3), np.uint8),
    "strided": numbers(300, 80).T[::2],
}
VALUES = [None, True, -33, -(2**63), 2**64 - 1, 200, 0.1, float("inf"), "é" * 40, 1 - 2j, np.float32(2.5)]
TREE = ARRAYS | {"values": VALUES, "pair": Pair(np.complex64([1j]), {}), "a.b": {7: 1}}
SMALL = {"a": {"w": numbers(2, 3)}, "b": numbers(5, seed=1)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def assert_same(found, expected):
    found, expected = (utils.flatten_tree(x, lambda leaf: leaf is None) for x in (found, expected))
    assert sorted(found) == sorted(expected)
    for name, wanted in expected.items():
        if hasattr(wanted, "dtype"):
            a, b = np.asarray(found[name]), np.asarray(wanted)
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), name
        else:
            assert (type(found[name]), found[name]) == (type(wanted), wanted)


@both_formats
def test_round_trips_keep_every_bit(path, format):
    checkpoints.save(path, TREE, format=format)
    assert_same(checkpoints.load(path), TREE)
    restored = checkpoints.load(path, TREE)
    assert_same(restored, TREE)
    assert cotan.tree.structure(restored) == cotan.tree.structure(TREE)
    checkpoints.save(path, jnp.arange(3), format=format)
    assert checkpoints.load(path).tolist() == [0, 1, 2]


@both_formats
def test_keys_counters_and_abstract_targets(path, format):
    state = {"key": cotan.random.split(cotan.random.key(5)), "step": jnp.int32(9), "w": jnp.ones(3)}
    checkpoints.save(path, state, format=format)
    for target in (state | {"step": 0}, cotan.eval_shape(lambda: state)):
        restored = checkpoints.load(path, target)
        assert (
            (restored["key"] == state["key"]).all() and restored["step"] == 9 and isinstance(restored["w"], cotan.Array)
        )


def test_integers_that_would_wrap_on_a_device_are_an_error(path):
    checkpoints.save(path, {"fits": np.int64([-5]), "wide": np.int64([2**40])})
    with pytest.raises(CheckpointError, match="'wide'.*do not fit in int32"):
        checkpoints.load(path, dict.fromkeys(["fits", "wide"], jnp.zeros(1, int)))


def test_the_stream_is_msgpack_with_flaxs_leaves(path, monkeypatch):
    monkeypatch.setattr(_msgpack, "CHUNK_BYTES", 10_000)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 10_000)
    checkpoints.save(path, TREE, format="msgpack")
    leaves = utils.flatten_tree(TREE, lambda x: x is None, sep=None)
    expected = b"".join(msgpack.packb((key, serialization.msgpack_serialize(x))) for key, x in leaves.items())
    assert b"__msgpack_chunked_array__" in expected and path.read_bytes() == expected
    assert_same(checkpoints.load(path), TREE)
    path.write_bytes(serialization.to_bytes(TREE))
    assert_same(checkpoints.load(path, mode="flax_params"), {"params": TREE})
    assert_same(checkpoints.load(path, TREE), TREE)


def test_safetensors_in_both_directions(path):
    flat = {name: np.array(x, order="C") for name, x in utils.flatten_tree(ARRAYS, sep=".").items()}
    checkpoints.save(path, ARRAYS | {"step": 3}, metadata={"note": 'a "run"'})
    assert_same(safetensors.numpy.load_file(path), flat)
    with safetensors.safe_open(path, "numpy") as file:  # the metadata is text, and nothing is pickled
        assert file.metadata()["note"] == 'a "run"' and json.loads(file.metadata()["cotan"])["values"] == {"step": 3}
    assert checkpoints.read_metadata(path) == {"note": 'a "run"'}
    safetensors.numpy.save_file(flat, path)
    assert_same(checkpoints.load(path), ARRAYS)
    assert_same(checkpoints.load(path, flat), flat)
    safetensors.numpy.save_file({"a": flat["wide"], "a.b": flat["flags"]}, path)
    assert list(checkpoints.load(path)) == ["a", "a.b"]


def test_stored_samples(path):
    expected = {"a": {"w": np.int8([1, 2])}}
    checkpoints.save(path, expected, format="msgpack")
    assert path.read_bytes() == bytes.fromhex("92 92 a161 a177 c40f c70c01 93 9102 a4696e7438 c4020102")
    assert_same(checkpoints.load(path), expected)
    header = (
        rb'{"__metadata__":{"cotan":"{\"version\":1,\"paths\":{\"x.y\":[\"x.y\"]},\"values\":{\"x.y\":[1.0,2.0]}}"},'
        rb'"a.w":{"dtype":"I8","shape":[2],"data_offsets":[0,2]}}'
    )
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\1\2")
    assert_same(checkpoints.load(path), expected | {"x.y": 1 + 2j})
    path.write_bytes(path.read_bytes().replace(b":1,", b":2,"))
    with pytest.raises(CheckpointError, match="version 2"):
        checkpoints.load(path)


@both_formats
def test_casts_touch_only_floats_and_only_when_asked(path, format):
    tree = {"float": numbers(3), "int": np.int32([70_001]), "key": cotan.random.key(1), "number": 0.1}
    expected = tree | {"float": tree["float"].astype(jnp.bfloat16), "key": cotan.random.key_data(tree["key"])}
    checkpoints.save(path, tree, float_dtype=jnp.bfloat16, format=format)
    assert_same(checkpoints.load(path), expected)
    checkpoints.save(path, tree, format=format)
    assert checkpoints.load(path)["float"].dtype == np.float32
    assert_same(checkpoints.load(path, float_dtype="bfloat16"), expected)


@both_formats
def test_resharding(path, format):
    tree, before, after = {"w": numbers(4, 8), "b": numbers(8)}, mesh_of(x=2, y=2), mesh_of(z=8)
    shard, gather = partitioning.make_shard_and_gather_fns({"w": P("x", "y"), "b": P()}, mesh=before)
    target = {
        "w": put(tree["w"], after, None, "z"),
        "b": cotan.ShapeDtypeStruct((8,), "f4", sharding=cotan.NamedSharding(after, P("z"))),
    }
    for gather_fns in (None, gather):
        checkpoints.save(path, cotan.tree.map(lambda f, x: f(x), shard, tree), gather_fns, format=format)
        restored = checkpoints.load(path, target)
        assert_same(restored, tree)
        assert all(restored[name].sharding == target[name].sharding for name in tree)
    assert checkpoints.load(path, shard_fns=shard)["w"].sharding.spec == P("x", "y")
    with pytest.raises(CheckpointError, match="shard_fns has no function for leaf 'b'"):
        checkpoints.load(path, shard_fns={"w": shard["w"]})
    with pytest.raises(CheckpointError, match="gather_fns has no function for leaf 'w'"):
        checkpoints.save(path, tree, {"b": gather["b"], "w": None}, format=format)
    with pytest.raises(CheckpointError, match="leaf 'w' could not be placed"):
        checkpoints.load(
            path, target | {"w": cotan.ShapeDtypeStruct((4, 8), "f4", sharding=cotan.NamedSharding(after, P("z")))}
        )


@both_formats
def test_every_truncation_is_an_error(path, format):
    checkpoints.save(path, SMALL, format=format)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match="checkpoint"):
            checkpoints.load(path, SMALL)
    for name, leaf in utils.flatten_tree(SMALL).items():
        path.write_bytes(whole[: whole.index(leaf.tobytes()) + 3])
        with pytest.raises(CheckpointError, match=f"truncated in leaf '{name}'"):
            checkpoints.load(path)


@both_formats
def test_damage_gives_no_other_error(path, format):
    checkpoints.save(path, SMALL | {"z": 1j}, format=format)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(min(len(whole), 260))
        path.write_bytes(whole[:at] + rng.choice([rng.randbytes(1), b"9", b"-"]) + whole[at + 1 :])
        try:
            checkpoints.load(path, SMALL | {"z": 1j})
        except CheckpointError:
            refused += 1
    assert refused > 100


@both_formats
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (SMALL | {"c": numbers(1)}, "no leaf 'c'"),
        ({"b": SMALL["b"]}, "leaf 'a/w' that the target lacks"),
        (SMALL | {"a": {"w": numbers(3, 2)}}, r"'a/w' is float32\[2, 3\] in the file, but float32\[3, 2\]"),
        (SMALL | {"b": np.arange(5)}, "'b' is float32.5. in the file, but int64"),
        (SMALL | {"b": None}, "'b' is float32.5. in the file, but NoneType"),
    ],
)
def test_another_tree_is_an_error_that_names_the_leaf(path, format, target, message):
    checkpoints.save(path, SMALL, format=format)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(path, target)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (pickle.dumps(SMALL), "neither safetensors nor msgpack"),
        (b"version https://git-lfs", "neither safetensors nor msgpack"),
        (serialization.to_bytes(SMALL)[:-4], "truncated in or after leaf 'b'"),
        (b"\x81\xa1a" * 10_000, "nested over 100 deep"),
        (msgpack.packb({"x": msgpack.ExtType(1, msgpack.packb([[1], "object", bytes(8)]))}), "not a dtype of numbers"),
        (msgpack.packb({"x": msgpack.ExtType(1, msgpack.packb([[2**50], "int8", b"1"]))}), "do not make"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_files_that_are_not_checkpoints(path, content, message):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        checkpoints.load(path)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"f": len}, {}, "'f' is a builtin_function"),
        ({"a": numbers(2), "s": np.array(["text"])}, {"format": "msgpack"}, "'s' has dtype"),
        ({"z": np.complex128([1])}, {}, "'z' is complex128"),
        ({"a.b": 1, "a": {"b": 2}}, {}, "would share its name"),
        ({"n": 2**70}, {"format": "msgpack"}, "'n' is too large"),
        (SMALL, {"float_dtype": "int8"}, "floating dtype"),
        (SMALL, {"metadata": {"step": 1}}, "to strings"),
    ],
)
def test_a_failed_save_leaves_the_old_file(path, tree, options, message):
    checkpoints.save(path, SMALL)
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoints.save(path, tree, **options)
    assert_same(checkpoints.load(path), SMALL)
    assert os.listdir(path.parent) == [path.name]


@both_formats
def test_a_killed_save_leaves_the_old_file_and_the_next_one_tidies_up(path, format):
    checkpoints.save(path, SMALL, format=format)
    source = f"""
import os, numpy, cotan
tree = dict.fromkeys("ab", numpy.ones(100_000))
gather = dict(a=numpy.asarray, b=lambda x: os.kill(os.getpid(), 9))
cotan.toolkit.checkpoints.save({str(path)!r}, tree, gather, format={format!r})
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == -signal.SIGKILL
    assert_same(checkpoints.load(path), SMALL)
    checkpoints.save(path, ARRAYS, format=format)
    assert_same(checkpoints.load(path), ARRAYS)
    assert os.listdir(path.parent) == [path.name]


def test_saves_at_one_time_do_not_mix(path):
    def save_and_load(number):
        checkpoints.save(path, [np.full(50_000, number)] * 4)
        return len(np.unique(list(checkpoints.load(path).values())))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_load, range(16))) == {1}


@both_formats
@pytest.mark.parametrize("megabytes", [48, pytest.param(1024, marks=pytest.mark.slow)])
def test_memory_beyond_the_tree_stays_under_twice_a_leaf(path, format, megabytes):
    leaf = put(np.ones((megabytes, 1 << 15), np.float32), mesh_of(x=2), "x")
    tracemalloc.start()
    try:
        checkpoints.save(path, [leaf] * 8, format=format)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * leaf.nbytes
        restored = checkpoints.load(path, [leaf] * 8)
        assert tracemalloc.get_traced_memory()[1] < (len(restored) + 1.2) * leaf.nbytes
    finally:
        tracemalloc.stop()
        path.unlink()


def test_the_processes_of_a_job_share_a_checkpoint(tmp_path):
    command = [
        Path(sysconfig.get_path("scripts"), "mpiexec"),
        "-n",
        "2",
        sys.executable,
        Path(__file__).with_name("mpi_job.py"),
        tmp_path,
    ]
    job = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200)
    assert job.stdout.count("fine") == 2, job.stderr


def test_the_manager_and_the_load_modes(tmp_path):
    state = {"step": jnp.int32(7), "params": {"params": SMALL}, "opt_state": (numbers(2), ())}
    whole, bare = (
        checkpoints.CheckpointManager(dir=tmp_path / "run"),
        checkpoints.CheckpointManager(tmp_path / "run", False),
    )
    for manager in (whole, bare):
        manager.save_all(state, cotan.tree.map(lambda _: np.asarray, state), milestone=True)
        manager.save_all(state | {"step": jnp.int32(8)})
    names = ["streaming_params", "streaming_params_7", "streaming_state", "streaming_state_7"]
    assert sorted(os.listdir(tmp_path / "run")) == names
    assert whole.load(state)["step"] == 8
    assert_same(whole.load(state, step=7), state)
    for target in None, SMALL, state["params"]:
        assert_same(bare.load(target), state["params"])
    assert_same(checkpoints.load(whole.path(), SMALL, mode="state_params"), state["params"])
    assert_same(checkpoints.load(whole.path(), remove_dict_prefix=("params", "params", "a")), SMALL["a"])
    with pytest.raises(CheckpointError, match="no leaf under 'params/params'"):
        checkpoints.load(bare.path(), mode="state_params")


def test_torch_export(path):
    params = {"dense": {"kernel": numbers(3, 4), "table": numbers(3, 4)}, "conv": [{"kernel": numbers(2, 3, 4, 5)}]}
    expected = {
        "dense.kernel": params["dense"]["kernel"].T,
        "dense.table": params["dense"]["table"],
        "conv.0.kernel": params["conv"][0]["kernel"].transpose(3, 2, 0, 1),
    }
    checkpoints.export_torch(path, params)
    assert_same(safetensors.numpy.load_file(path), expected)
    checkpoints.export_torch(path, params, rename={"kernel": "weight"})
    assert sorted(safetensors.numpy.load_file(path)) == ["conv.0.weight", "dense.table", "dense.weight"]


def test_a_folder_is_not_taken_for_a_file(tmp_path):
    for call in (lambda: checkpoints.save(f"{tmp_path}/new/", {"a": 1}), lambda: checkpoints.load(tmp_path)):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            call()
    with pytest.raises(TypeError, match="the path and then the tree"):
        checkpoints.save({"a": 1}, tmp_path / "state")
    assert list(tmp_path.iterdir()) == []
