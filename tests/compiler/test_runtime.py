"""Calling compiled code: the caches, threads, processes and memory."""

import gc
import pathlib
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import python

import cotan
import cotan.numpy as jnp
from cotan._backends import background, disk_cache
from cotan._backends.cpu import allocator, linker, target
from cotan._core import config


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    calls, compile_texts = [], linker.compile_texts
    cotan.jit(lambda: 0)()
    monkeypatch.setattr(
        linker, "compile_texts", lambda *args, **kwargs: calls.append(1) or compile_texts(*args, **kwargs)
    )
    with config.compilation_cache_dir(str(tmp_path)):
        yield calls


def fresh_product():
    cotan.clear_caches()
    return float(cotan.jit(lambda x: (x @ x).sum())(np.ones((40, 40), "f")))


def test_the_disk_cache_saves_compiling(compilations):
    assert fresh_product() == fresh_product() == 40**3
    assert len(compilations) == 1


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-99] + b"\xff" + x[-98:]])
def test_a_damaged_entry_is_a_miss(compilations, tmp_path, damage):
    fresh_product()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fresh_product() == 40**3
    assert len(compilations) == 2


def test_another_target_or_version_is_a_miss(compilations, monkeypatch):
    fresh_product()
    with config.cpu_target("128"):
        fresh_product()
    monkeypatch.setattr(disk_cache, "_compiler_stamp", lambda: "another version")
    fresh_product()
    assert len(compilations) == 3 - (target.target_for("host") == target.target_for("128"))


def test_programs_that_differ_only_in_constants_give_their_own_results():
    for size in 3, 300:
        for table in np.arange(size), np.arange(size)[::-1]:
            assert cotan.jit(lambda x: (x + table)[1])(0) == table[1]


def test_the_disk_cache_is_bounded_and_leaves_other_files(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with config.compilation_cache_dir(str(tmp_path)), config.compilation_cache_max_size(50_000):
        for n in range(200):
            disk_cache.write(disk_cache.key_for(str(n)), {}, [bytes(2000)])
    assert 20_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 50_000
    assert (tmp_path / "notes").read_text() == "mine"


def test_another_process_uses_the_cache_and_an_unwritable_one_is_harmless(tmp_path):
    source = "print(jax.jit(lambda x: (x @ x).sum())(jnp.ones((40, 40))))"
    forbid = "from cotan._backends.cpu import linker; linker.compile_texts = None\n"
    assert python(source, XDG_CACHE_HOME=str(tmp_path)) == python(forbid + source, XDG_CACHE_HOME=str(tmp_path))
    (tmp_path / "file").touch()
    assert python(source, XDG_CACHE_HOME=str(tmp_path / "file")) == "64000.0"


@pytest.mark.parametrize(
    "files, cores",
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, np.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, np.inf),
    ],
)
def test_container_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert target.quota_cores(tmp_path) == cores


def test_a_forked_child_computes_on_threads_of_its_own():
    source = """
f, x = jax.jit(lambda x: (x @ x).sum()), jnp.ones((1200, 1200))
pending = f(x)
if os.fork() == 0:
    os._exit(0 if pending == f(x) and jax.jit(jnp.sum)(x) == 1200**2 else 1)
print(os.wait()[1])
f(x)
"""
    assert python(source, COTAN_NUM_THREADS="3") == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_spare_workers_sleep_until_the_limit_is_raised_again():
    def switches():
        files = pathlib.Path("/proc/self/task").glob("*/status")
        return {file: re.findall(r"ctxt_switches:\s+(\d+)", file.read_text()) for file in files}

    def threads_that_ran(limit):
        with config.num_threads(limit):
            product = cotan.jit(lambda x: x @ x)
            product(x).block_until_ready()
            time.sleep(0.3)
            before = switches()
            for _ in range(3):
                assert (np.asarray(product(x)) == 1000).all()
            time.sleep(0.3)
            return sum(before.get(file) != counts for file, counts in switches().items())

    x = jnp.ones((1000, 1000))
    many, few, again = map(threads_that_ran, (24, 2, 24))
    assert few < 12 < min(many, again)


def test_threads_call_one_function_at_once():
    f = cotan.jit(lambda x: cotan.nn.softmax(x @ x.T).sum(0) * x[0, 0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: f(np.full((256, 64), n, "f")), range(60)))
    np.testing.assert_array_equal(np.array(results), np.arange(60)[:, None] * np.ones(256))


def long_call():
    return cotan.jit(lambda x: cotan.lax.fori_loop(0, 3000, lambda _, x: x @ x / len(x), x)), jnp.ones((128, 128))


def test_a_long_call_returns_before_it_has_run():
    (f, x), held = long_call(), threading.Event()
    background._worker().submit(held.wait)
    try:
        y = f(f(x))
        assert not y.is_ready()
        assert y[3, 4] == 1
        assert y.is_ready()
    finally:
        held.set()


def test_the_error_of_a_long_call_surfaces_when_its_result_is_used(monkeypatch):
    def refuse(*args):
        raise MemoryError("no room")

    f, x = long_call()
    monkeypatch.setattr(allocator, "pooled", refuse)
    y = f(f(x))
    with pytest.raises(MemoryError, match="no room"):
        np.asarray(y)


def test_pooled_memory_is_reused_only_when_every_view_has_gone():
    f = cotan.jit(lambda value: jnp.full(123_456, value))
    view = np.asarray(f(1.0)[5:])[7:]
    gc.collect()
    addresses = {np.asarray(f(2.0)).ctypes.data for _ in range(5)}
    assert (view == 1).all()
    assert len(addresses) == 1


@pytest.mark.parametrize("rows", [1 << 18, 1 << 40])
def test_an_impossible_allocation_is_an_error(rows):
    with pytest.raises(MemoryError):
        cotan.jit(lambda x: jnp.broadcast_to(x, (rows, 1 << 30)))(1.0).block_until_ready()


@pytest.mark.parametrize("size", [70_000, 1 << 20])
def test_large_eager_operations_repeat_their_results(size):
    x = np.random.default_rng(0).standard_normal((size // 16, 16), "f")
    results = [np.asarray(jnp.tanh(jnp.asarray(x) * 2 + 1).sum(0)) for _ in range(20)]
    np.testing.assert_allclose(results[0], np.tanh(x * 2.0 + 1).sum(0, "d"), rtol=1e-5)
    assert all((result == results[0]).all() for result in results)


def test_small_eager_operations_compile_nothing(compilations):
    for size in range(1, 30):
        assert cotan.grad(lambda x: jnp.tanh(x @ x).sum())(jnp.zeros((size, size))).shape == (size, size)
    assert not compilations


def test_the_modules_of_a_program_may_be_far_apart():
    with config.num_threads(2):
        lowering = cotan.jit(jnp.tanh).lower(cotan.ShapeDtypeStruct((1 << 20,), "float32"))._lowering
    (entry,) = linker.compile_texts([lowering.module.text(["entry"])], lowering.target)
    distant = dict.fromkeys([*lowering.module.functions.keys() - {"entry"}, "cotan_parallel"], 0x10000)
    assert linker.link([entry], lowering.target, distant, ["entry"])["entry"] > 1 << 32
