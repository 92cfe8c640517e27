import copy
import pickle

import jax
import numpy as np
import pytest
from meshes import cpu_devices, mesh_of, numbers, put

import cotan
from cotan import NamedSharding, P
from cotan.experimental import mesh_utils, multihost_utils
from cotan.sharding import AxisType, Mesh

GRID = mesh_of(a=2, b=2)


def test_shards():
    x = numbers(4, 6)
    y = put(x, GRID, "b")
    assert [(s.device.id, s.index[0], s.replica_id) for s in y.addressable_shards] == [
        (0, slice(0, 2), 0),
        (1, slice(2, 4), 0),
        (2, slice(0, 2), 1),
        (3, slice(2, 4), 1),
    ]
    assert [s.index[0].start for s in put(x, GRID, ("b", "a")).addressable_shards] == [0, 2, 1, 3]
    assert y.addressable_data(3).device.id == 3 and y.committed and not y.is_fully_replicated
    assert isinstance(y, cotan.Array) and repr(y) == repr(cotan.numpy.asarray(x))
    for same in (y, copy.deepcopy(y), pickle.loads(pickle.dumps(y)), cotan.device_put(y, cotan.devices()[5])):
        np.testing.assert_array_equal(same, x)
    assert cotan.device_put(y, cotan.devices()[5]).devices() == {cotan.devices()[5]}
    assert pickle.loads(pickle.dumps(y.sharding)) == y.sharding
    assert y.sharding.is_equivalent_to(NamedSharding(GRID, P("b", None)), 2)
    assert not y.sharding.is_equivalent_to(NamedSharding(GRID, P("a")), 2)


def test_making_arrays():
    x, sharding, asked = numbers(4, 6), NamedSharding(GRID, P(None, "a")), []
    from_callback = cotan.make_array_from_callback(x.shape, sharding, lambda index: asked.append(index) or x[index])
    pieces = [shard.data for shard in from_callback.addressable_shards]
    from_pieces = cotan.make_array_from_single_device_arrays(x.shape, sharding, pieces[::-1])
    for made in (from_callback, from_pieces, cotan.make_array_from_process_local_data(sharding, {"x": x})["x"]):
        assert made.sharding == sharding
        np.testing.assert_array_equal(made, x)
    assert len(asked) == 2
    with pytest.raises(ValueError, match=r"shape \(4, 3\)"):
        cotan.make_array_from_callback(x.shape, sharding, lambda index: x)
    with pytest.raises(ValueError, match="one array on each"):
        cotan.make_array_from_single_device_arrays(x.shape, sharding, pieces[:1] * 4)


def test_meshes_print_as_jax_s_do():
    ours, theirs = (library.make_mesh((1, 1), ("a", "b")) for library in (cotan, jax))
    assert str(ours) == str(theirs) and ours.shape == theirs.shape
    assert str(NamedSharding(ours, P("a"))) == str(jax.NamedSharding(theirs, jax.P("a")))


def test_the_mesh_in_force():
    assert cotan.sharding.get_mesh().empty and not cotan.sharding.get_abstract_mesh().are_all_axes_explicit
    with cotan.set_mesh(GRID):
        assert cotan.sharding.get_mesh() is GRID and cotan.sharding.get_abstract_mesh() == GRID.abstract_mesh
        assert cotan.device_put(np.ones(4), P("a")).sharding == NamedSharding(GRID, P("a"))
        assert cotan.numpy.ones(4).sharding == NamedSharding(GRID, P())
    with pytest.raises(RuntimeError, match="set_mesh"):
        cotan.device_put(np.ones(4), P("a"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: put(np.ones((4, 3)), GRID, None, "b"), r"axis 1 .* \(4, 3\) .* 'b' of size 2"),
        (lambda: put(np.ones(4), GRID, "a", "b"), "rank at least 2"),
        (lambda: NamedSharding(GRID, P("c")), "not found in mesh"),
        (lambda: NamedSharding(GRID, P("a", "a")), "duplicate"),
        (lambda: cotan.make_mesh((3, 3), ("a", "b")), "Number of devices 8"),
        (lambda: Mesh(cotan.devices(), ("a", "b")), "one name"),
        (lambda: Mesh(cotan.devices()[:1] * 2, "a"), "distinct"),
        (lambda: mesh_utils.create_device_mesh((3,)), "must equal"),
    ],
)
def test_bad_layouts(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_utilities_in_one_process(capsys):
    assert Mesh(mesh_utils.create_device_mesh((2, 4)), ("a", "b")).axis_types == (AxisType.Auto,) * 2
    assert mesh_utils.create_hybrid_device_mesh((2, 4), (1, 1))[1, 0].id == 4
    assert multihost_utils.process_allgather(np.arange(3)).tolist() == [[0, 1, 2]]
    cotan.debug.visualize_array_sharding(put(np.ones((2, 2)), GRID, "a"))
    assert [line.strip("| ") for line in capsys.readouterr().out.splitlines()[1::2]] == ["CPU 0,1", "CPU 2,3"]


def test_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=out --xla_force_host_platform_device_count=3")
    with cpu_devices(-1), pytest.warns(UserWarning, match="ignores these XLA_FLAGS: --xla_dump_to=out$") as warned:
        assert cotan.device_count() == cotan.local_device_count() == 3
    assert len(warned) == 1
