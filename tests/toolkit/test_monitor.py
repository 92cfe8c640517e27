"""The monitor against allocations of known size."""

import copy
import gc
import io
import sys
import threading
import time

import numpy as np
import pytest
from meshes import cpu_devices, mesh_of, put

import cotan
from cotan import numpy as jnp
from cotan.toolkit import monitor

MIB = 1 << 20


@pytest.fixture(autouse=True)
def small_heap():
    """A sample searches the heap, which earlier tests have filled."""
    gc.freeze()
    yield
    gc.unfreeze()


def used():
    gc.collect()
    return np.array([row["used"] for row in monitor.get_capacity_matrix().values()])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert condition()


def test_an_allocation_counts_on_its_devices_until_it_is_deleted():
    with cpu_devices(2):
        before = used()
        whole = cotan.device_put(np.zeros(8 * MIB, np.int8), cotan.devices()[1])
        split = put(np.zeros(MIB, np.float32), mesh_of(x=2), "x")
        np.testing.assert_allclose((used() - before) / MIB, [2, 10], atol=0.01)
        assert [line.split(": ")[0] for line in monitor.get_memory_information().splitlines()] == ["cpu:0", "cpu:1"]
        assert all(row["capacity"] > row["used"] for row in monitor.get_capacity_matrix().values())
        whole.delete()
        del split
        np.testing.assert_allclose((used() - before) / MIB, 0, atol=0.01)


def test_trackers_are_separate_need_no_program_or_file_and_stop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    before = used()[0]
    with monitor.initialise_tracking(0.01) as long:
        with monitor.initialise_tracking(1000) as short:
            pass
        x = jnp.zeros(16 * MIB, jnp.int8)
        wait_for(lambda: long.peak["cpu:0"] >= before + 16 * MIB)
        x.delete()
    assert short.peak["cpu:0"] < before + MIB and len(short.samples) == 2
    assert long.samples[-1][1]["cpu:0"]["used"] < before + MIB
    assert not list(tmp_path.iterdir()) and "cotan-monitor" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(ValueError, match="positive"):
        monitor.initialise_tracking(0)


def test_the_live_view_shows_changes():
    stream, before = io.StringIO(), used()[0]
    with monitor.run(0.01, stream):
        x = jnp.zeros(32 * MIB, jnp.int8)
        wait_for(lambda: f"{(before + x.nbytes) / MIB:,.1f} MiB" in stream.getvalue())


def test_sampling_survives_arrays_that_are_being_made():
    key, interval = cotan.random.key(0), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with monitor.initialise_tracking(0.0001) as tracker:
            while len(tracker.samples) < 40 and "cotan-monitor" in [thread.name for thread in threading.enumerate()]:
                [copy.copy(key) for _ in range(1000)]
    finally:
        sys.setswitchinterval(interval)
    assert len(tracker.samples) >= 40


def test_sampling_leaves_a_tuple_that_is_being_built_alone():
    with monitor.initialise_tracking(0.0001) as tracker:
        while len(tracker.samples) < 8:
            assert len(tuple(number for number in range(100_000))) == 100_000
