"""Arrays and calls on a GPU: where they are, their memory, and replaying them."""

import concurrent.futures
import copy
import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import random_programs
import simulated_gpu
from numpy.testing import assert_allclose, assert_array_equal
from simulated_gpu import only_simulated

import cotan as jax
import cotan.numpy as jnp
from cotan import lax

X = np.arange(24, dtype=np.float32).reshape(4, 6) / 8


@pytest.fixture
def gpu():
    with simulated_gpu.gpus() as [device]:
        yield device


@pytest.fixture
def calls(gpu):
    from simulated_gpu import driver

    return driver.machine.calls


def cpu():
    return jax.devices("cpu")[0]


def test_a_gpu_is_the_default_device_and_says_what_it_is(gpu):
    assert jax.default_backend() == gpu.platform == "gpu" and gpu in jax.devices("gpu") and gpu in jax.devices("cuda")
    assert (str(gpu), repr(gpu)) == ("cuda:0", "CudaDevice(id=0)") and pickle.loads(pickle.dumps(gpu)) is gpu
    assert jax.extend.backend.get_backend().platform == "gpu" and set(jax.extend.backend.backends()) == {"cpu", "cuda"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: jnp.asarray(X),
        lambda: jnp.array([1, 2]),
        lambda: jnp.zeros(3),
        lambda: jnp.arange(5),
        lambda: jnp.sin(X),
        lambda: jax.device_put(X),
        lambda: jax.jit(lambda: 1.0)(),
        lambda: jax.random.key(0),
        lambda: jax.random.split(jax.random.PRNGKey(0)),
    ],
)
def test_new_arrays_are_on_the_default_device_and_stay_there(gpu, make):
    x = make()
    with jax.default_device(cpu()):
        on_cpu = make()
        assert x.devices() == {gpu} and not x.committed
    assert on_cpu.devices() == {cpu()} and x.dtype == on_cpu.dtype


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "int32", "bfloat16", "float16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 300)])
def test_elements_come_back_as_they_went(gpu, dtype, shape):
    value = np.random.default_rng(0).integers(0, 7, shape).astype(jnp.dtype(dtype))
    x = jax.device_put(value, gpu)
    for y in x, copy.copy(x), pickle.loads(pickle.dumps(x)), jax.device_put(x, cpu()):
        assert y.dtype == dtype and np.array_equal(y, value)


@pytest.mark.parametrize("send", [jax.device_put, jnp.asarray, jnp.abs, jax.jit(jnp.abs)])
@pytest.mark.parametrize("size", [10, 1 << 15])
def test_a_host_array_may_be_overwritten_as_soon_as_it_has_been_sent(gpu, send, size):
    batch = np.ones(size, np.float32)
    sent = send(batch)
    batch[:] = 2
    assert_array_equal(sent, np.ones(size))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + jnp.ones(6),
        lambda x: x[1:, ::2].T,
        lambda x: x.at[0, 1].set(5),
        lambda x: list(x)[2],
        jnp.zeros_like,
        lambda x: jnp.argwhere(x > 1),
        lambda x: x[x > 1],
        lambda x: lax.full_like(x, 2),
        lambda x: jnp.array([x[0], x[1]]),
        jax.jit(lambda x: x.sum(0)),
        jax.grad(lambda x: jnp.tanh(x).sum()),
        jax.vmap(jnp.cumsum),
        lambda x: lax.scan(lambda total, row: (total + row, None), x[0], x)[0],
        lambda x: lax.cond(x[0, 1] > 0, jnp.negative, jnp.abs, x),
        lambda x: jax.random.uniform(jax.random.key(x[1, 2].astype(int)), (3,)),
    ],
)
def test_results_follow_a_committed_argument(gpu, function):
    with jax.default_device(cpu()):
        there = function(jax.device_put(X, gpu))
    here = function(jax.device_put(X, cpu()))
    assert (there.device, here.device) == (gpu, cpu()) and there.committed and here.committed
    assert_allclose(there, here, 1e-5)


def test_arguments_that_are_committed_to_two_devices_are_refused(gpu):
    for add in jnp.add, jax.jit(jnp.add):
        with pytest.raises(ValueError, match=r"(?s)incompatible devices.*device_put.*test_runtime.py"):
            add(jax.device_put(X, gpu), jax.device_put(X, cpu()))


def test_a_shortcut_does_not_outlive_a_change_of_device():
    double = jax.jit(lambda x: 2 * x)
    assert [double(X).device for _ in range(3)] == [cpu()] * 3
    with simulated_gpu.gpus() as [gpu]:
        assert [double(X).device for _ in range(3)] == [gpu] * 3
        assert jax.jit(jnp.negative, backend="cpu")(X).device == cpu()
        with jax.default_device("cpu"):
            assert double(X).device == cpu()
    assert double(X).device == cpu()


def test_arrays_move_between_gpus():
    with simulated_gpu.gpus(2) as (first, second):
        y = jax.device_put(jnp.asarray(X) * 2, second) + jnp.ones(6)
        assert y.device == second
        assert_array_equal(y.to_device(first) - 1, 2 * X)


def test_donation_reuses_memory_and_spares_other_arrays(gpu):
    step, x = jax.jit(lambda x: x + 1, donate_argnums=0), jax.device_put(X)
    address = x.buffer().address
    y = step(x)
    assert x.is_deleted() and y.buffer().address == address
    with pytest.raises(RuntimeError, match="deleted"):
        x + 1
    alias = jax.device_put(y, gpu)
    assert_array_equal(step(y), X + 2)
    assert_array_equal(alias, X + 1)
    twice = jax.jit(lambda a, b: (a + b, a * b), donate_argnums=(0, 1))(alias, alias)
    assert_array_equal(twice, [2 * (X + 1), (X + 1) ** 2])


def test_a_function_that_closes_over_a_gpu_array_still_donates(gpu):
    weights, x = jnp.asarray(X), jnp.ones(X.shape)
    step = jax.jit(lambda x: x * weights, donate_argnums=0)
    for _ in range(3):
        old, x = x, step(x)
        assert old.is_deleted()
    assert_allclose(x, X**3)


@only_simulated
def test_calls_return_before_the_gpu_has_run_them(gpu):
    first = jnp.asarray(X) + 1
    second = first * 2
    assert not first.is_ready() and first.block_until_ready().is_ready()
    assert_array_equal(first, X + 1)
    assert not second.is_ready() and jax.block_until_ready([second])[0].is_ready()


def training_step(w, x):
    return w - 0.1 * jax.grad(lambda w: (jnp.tanh(x @ w) ** 2).sum())(w)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_a_replayed_step_reads_each_call_s_own_arguments(gpu, donate):
    rng, step = np.random.default_rng(0), jax.jit(training_step, donate_argnums=donate)
    expected, batches = rng.normal(0, 0.1, (64, 64)).astype("f4"), rng.normal(0, 0.1, (5, 64, 64)).astype("f4")
    w, kept = jnp.asarray(expected), list(map(jnp.asarray, batches))
    with jax.default_matmul_precision("highest"):
        for n, x in enumerate(kept):
            w = step(w, x)
            jax.jit(lambda x, n=n: jnp.tile(x, (9 * n + 1, 1)).cumsum(0).sum())(x)  # the shared arena grows
    for x in batches:
        hidden = np.tanh(x @ expected)
        expected = expected - 0.1 * x.T @ (2 * hidden * (1 - hidden**2))
    assert_allclose(w, expected, atol=1e-5)


@only_simulated
def test_a_repeated_step_is_one_launch_of_one_graph(calls):
    def steps(w, x):
        return lax.fori_loop(0, 3, lambda _, w: training_step(w, x), w)

    step, w, x = jax.jit(steps, donate_argnums=0), jnp.ones((64, 64)), jnp.ones((64, 64))
    for _ in range(3):
        calls.clear()
        w = step(w, x)
    queued = {name: count for name, count in calls.items() if not name.startswith(("cuCtx", "cuEvent"))}
    assert queued == {"cuGraphLaunch": 1}


@only_simulated
def test_a_product_in_a_loop_is_captured_once_for_new_addresses(calls):
    power = jax.jit(lambda x: lax.fori_loop(0, 8, lambda _, y: jnp.abs(y @ x), jnp.eye(64)))
    for n, x in enumerate([2**n * jnp.eye(64) for n in range(4)]):
        calls.clear()
        assert_array_equal(power(x), 256**n * np.eye(64))
    assert calls["cuGraphExecChildGraphNodeSetParams"] == 8 and calls["cuStreamBeginCapture"] <= 2


@only_simulated
def test_a_graph_that_cannot_be_patched_is_built_again(calls):
    from simulated_gpu import driver

    driver.machine.refused["cuGraphExecChildGraphNodeSetParams"] = driver.Status.CUDA_ERROR_INVALID_VALUE
    product, inputs = jax.jit(lambda x: jnp.abs(x @ x)), [jnp.full((64, 64), float(n)) for n in range(4)]
    assert [float(product(x)[0, 0]) for x in inputs] == [0, 64, 256, 576]
    assert calls["cuGraphInstantiateWithFlags"] == 3


@only_simulated
def test_eager_operations_of_new_sizes_load_no_new_code(calls):
    for n, size in enumerate([1200, 1204, 2400, 9000]):
        x = np.arange(size, dtype="f4")
        assert_array_equal(jnp.asarray(x) * 2 - x, x)
        assert n == 0 or not calls["cuModuleLoadData"]
        calls.clear()


@only_simulated
def test_indexing_by_an_array_does_not_wait_for_the_gpu(calls):
    picked = jnp.asarray(X).at[jnp.array([0, -1])].add(1)[jnp.array([-1, 9]), jnp.arange(2)]
    assert not calls["cuMemcpyDtoHAsync"]
    assert_array_equal(picked, X[3, :2] + 1)


@pytest.mark.parametrize("seed", [*range(8), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 200)]])
def test_random_programs(gpu, seed):
    with jax.default_matmul_precision("highest"):
        random_programs.check(seed)


def collatz(n):
    def step(state):
        return lax.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_loops_and_branches(gpu, monkeypatch):
    assert [int(jax.jit(collatz)(n)) for n in (1, 6, 7)] == [0, 8, 16]
    assert_array_equal(jax.jit(lambda x: lax.while_loop(lambda x: x.sum() < 999, lambda x: 2 * x, x))(X), 32 * X)
    choose = jax.jit(lambda n, x: lax.switch(n, [jnp.sort, jnp.negative, lambda x: x - x.mean(0)], x))
    assert_allclose([choose(n, X) for n in (0, 1, 5)], [X, -X, X - X.mean(0)], atol=1e-6)
    monkeypatch.setattr("cotan._backends.cuda.runtime.executable._UNROLLED", 4)
    assert_array_equal(jax.jit(lambda x: lax.fori_loop(0, 9, lambda n, x: x[::-1] + n, x))(X), X[::-1] + 36)


def test_callbacks_may_use_the_gpu_and_may_fail(gpu, capsys):
    def callback(x):
        return np.asarray(jax.jit(lambda x: (x - x.mean(0)).cumsum(1))(jax.device_put(x, gpu)))

    def function(x):
        jax.debug.print("{}", x[0, 1])
        centred = x - x.mean(1, keepdims=True)
        return jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), centred + x) + centred.sum(0)

    centred = X - X.mean(1, keepdims=True)
    for _ in range(3):
        assert_allclose(jax.jit(function)(X), (X - X.mean(0)).cumsum(1) + centred.sum(0), atol=1e-5)
    assert capsys.readouterr().out == "0.125\n" * 3
    with pytest.raises(Exception, match="ZeroDivisionError"):
        jax.jit(lambda x: jax.debug.callback(lambda x: 1 // 0, x))(X)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jnp.log(jnp.asarray(X) - 1)
    assert jnp.asarray(X).sum() == X.sum()


def test_threads_share_a_gpu(gpu):
    function = jax.jit(lambda x: (x - x.mean(0)).cumsum(1).sum(0) + x[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: np.asarray(function(jax.device_put(X + n, gpu))), range(16))
        assert_allclose(list(found), [X[0] + n for n in range(16)], atol=1e-4)


def test_the_pool_grows_on_demand_and_counts_what_is_in_use(gpu):
    gc.collect()
    before = gpu.memory_stats()
    assert before["pool_bytes"] < before["bytes_limit"] / 4
    x = jax.device_put(np.zeros(1 << 20, np.uint8)).block_until_ready()
    assert gpu.memory_stats()["bytes_in_use"] == before["bytes_in_use"] + (1 << 20)
    assert any(y is x for y in jax.live_arrays("gpu"))
    x.delete()
    after = gpu.memory_stats()
    assert (
        after["bytes_in_use"] == before["bytes_in_use"] and after["pool_bytes"] >= after["peak_bytes_in_use"] >= 1 << 20
    )


def test_a_dropped_function_gives_back_its_constants(gpu):
    function = jax.jit(lambda x: x + np.arange(1 << 14, dtype="f4"))
    result = function(1.0)
    gc.collect()
    before = gpu.memory_stats()["bytes_in_use"]
    del function
    gc.collect()
    assert gpu.memory_stats()["bytes_in_use"] <= before - result.nbytes
    assert result[-1] == 1 << 14


def test_running_out_of_memory_says_what_to_do_and_can_be_recovered_from(gpu):
    x = jnp.asarray(X)
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"(?s)RESOURCE_EXHAUSTED.*1024.00 GiB.*smaller batch.*test_runtime"
    ):
        jnp.ones((1 << 19, 1 << 19))
    assert_array_equal(x + 1, X + 1)


@only_simulated
@pytest.mark.parametrize(
    ("settings", "limit", "held"),
    [
        ({}, 1024, 0),
        ({"PREALLOCATE": "true"}, 768, 768),
        ({"PREALLOCATE": "true", "MEM_FRACTION": ".50"}, 512, 512),
        ({"PREALLOCATE": "false", "MEM_FRACTION": "0.25"}, 256, 0),
        ({"PREALLOCATE": "true", "ALLOCATOR": "platform"}, 1024, 0),
    ],
)
def test_jax_s_memory_settings(monkeypatch, settings, limit, held):
    for name, value in settings.items():
        monkeypatch.setenv(f"XLA_PYTHON_CLIENT_{name}", value)
    with simulated_gpu.gpus(memory=1 << 20) as [gpu]:
        assert [gpu.memory_stats()[key] >> 10 for key in ("bytes_limit", "pool_bytes")] == [limit, held]
        jax.device_put(np.zeros(limit << 10, np.uint8))
        with pytest.raises(jax.errors.JaxRuntimeError, match="XLA_PYTHON_CLIENT_MEM_FRACTION"):
            jax.device_put(np.zeros((limit << 10) + 1, np.uint8))


@only_simulated
@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        ({"count": 0}, "sees no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"version": 12040}, "too old: it supports CUDA 12.4.*driver 580"),
        ({"capability": 75}, "capability 7.5.*needs 8.0"),
    ],
)
def test_an_unusable_gpu_is_an_error_and_nothing_runs_on_the_cpu(hardware, message):
    with simulated_gpu.computer(**hardware), jax._core.devices.platforms("cuda"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"(?s){message}.*JAX_PLATFORMS=cpu"):
                jnp.ones(3)


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
@pytest.mark.parametrize(
    ("before", "message"),
    [("", "no NVIDIA driver was found. Install"), ("sys.modules['cuda'] = None;", "pip install 'cotan[cuda]'")],
)
def test_asking_for_a_gpu_that_is_absent_says_what_to_install(before, message):
    pytest.importorskip("cuda.bindings")
    script = f"import sys, cotan; {before} cotan.devices('gpu')"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("RuntimeError: Unknown backend gpu") and message in error and "JAX_PLATFORMS=cpu" in error


def test_a_gpu_becomes_the_default_only_with_the_extra(monkeypatch):
    installed, devices = {"cuda", "cuda.bindings"}, jax._core.devices
    monkeypatch.setattr(devices, "_DRIVER_FILES", (__file__,))
    monkeypatch.setattr(devices, "_sees_a_gpu", lambda: True)
    monkeypatch.setattr(devices, "importlib", SimpleNamespace(util=SimpleNamespace(find_spec=installed.__contains__)))
    with pytest.warns(UserWarning, match=r"Running on the CPU.*cotan\[cuda\]"):
        assert devices._detected.__wrapped__() == "cpu"
    installed.add("cudnn")
    assert devices._detected.__wrapped__() == "cuda"


@only_simulated
@pytest.mark.slow
def test_the_benchmark_runs():
    command = [sys.executable, Path(__file__).parents[2] / "bench/gpu.py", "--simulated"]
    done = subprocess.run([*command, "softmax", "matmul_tf32", "gpt2_small_step"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("target") == 4, done.stdout + done.stderr


@only_simulated
@pytest.mark.parametrize(
    ("function", "status", "advice"),
    [
        ("cuModuleLoadData", "UNSUPPORTED_PTX_VERSION", "driver 580"),
        ("cuEventSynchronize", "ILLEGAL_ADDRESS", "cannot be used again"),
        ("cuCtxPushCurrent", "NOT_INITIALIZED", "spawn"),
    ],
)
def test_the_driver_s_errors_are_explained(gpu, function, status, advice):
    from simulated_gpu import driver

    driver.machine.refused[function] = getattr(driver.Status, f"CUDA_ERROR_{status}")
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{status}.*{advice}"):
        jnp.ones(3).block_until_ready()


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "complex64"])
def test_dlpack_shares_memory_and_keeps_it_alive(gpu, dtype):
    x = jnp.asarray(X.astype(jnp.dtype(dtype)))
    y = jnp.from_dlpack(x)
    assert x.__dlpack_device__() == (2, 0) and y.device == gpu and y.buffer().address == x.buffer().address
    assert jnp.from_dlpack(x, copy=True).buffer().address != x.buffer().address
    jax.jit(jnp.zeros_like, donate_argnums=0, keep_unused=True)(jnp.from_dlpack(x))
    x.delete()
    jnp.ones_like(y).block_until_ready()
    assert y.dtype == dtype and np.array_equal(y, X.astype(y.dtype))


@pytest.mark.parametrize("donate", [(), (0,)])
def test_memory_that_was_lent_is_not_reused_before_the_borrower_has_read_it(gpu, donate):
    from cotan._backends.cuda.runtime.driver import check, cu

    x, seen, card = jnp.asarray(X) + 0, np.zeros_like(X), gpu.client.card(gpu)
    with card.current:
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        capsule = x.__dlpack__(stream=int(stream))
        check(cu.cuMemcpyDtoHAsync(seen.ctypes.data, x.buffer().address, X.nbytes, stream))
    del capsule
    x = jax.jit(jnp.negative, donate_argnums=donate)(x)
    jax.block_until_ready([x, x + 1, x + 2])
    with card.current:
        check(cu.cuStreamSynchronize(stream))
    assert_array_equal(seen, X)


class Foreign:
    """Another library's view of some of an array, as it was before DLPack 1.0."""

    def __init__(self, x, select):
        self.x, self.select = x, select
        self.__array_interface__ = x.__cuda_array_interface__ | {"data": (x.buffer().address, False)}
        self.__dlpack_device__ = x.__dlpack_device__

    def __dlpack__(self, stream):
        from cotan._backends.cuda.runtime.dlpack import _tensor_in

        capsule = self.select(np.asarray(self)).__dlpack__()
        _tensor_in(capsule).device_type = 2
        return capsule


@pytest.mark.parametrize("select", [np.transpose, lambda x: x[1:], lambda x: x[::-1, ::2], lambda x: x.view("i8")[:0]])
def test_dlpack_imports_views(gpu, select):
    assert_array_equal(jnp.from_dlpack(Foreign(jnp.asarray(X), select)), select(X))
    if select(X).size:
        with pytest.raises(ValueError, match="copy=False"):
            jnp.from_dlpack(Foreign(jnp.asarray(X), select), copy=False)


def test_dlpack_reaches_the_host_only_when_asked_to(gpu):
    x = jnp.asarray(X) + 0
    assert_array_equal(np.from_dlpack(x, device="cpu"), X)
    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(x)


def test_a_function_is_compiled_ahead_of_time(gpu):
    compiled = jax.jit(lambda x: x + 1, donate_argnums=0).lower(jnp.asarray(X)).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == X.nbytes and "blocks" in compiled.as_text()
    assert compiled(X).device == gpu and np.array_equal(compiled(X), X + 1)


def _read_after_free(card):
    address = card.allocate(8).address
    card._tidy()
    card.read(address, (8,), np.uint8, card.stream)


def _wait_during_capture(card):
    from cotan._backends.cuda.runtime.driver import check, cu

    cu.cuStreamBeginCapture(card.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    check(cu.cuStreamSynchronize(card.stream))


@only_simulated
@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (_read_after_free, "not in a live allocation"),
        (lambda card: card.read(card.arena(256).address, (257,), np.uint8, card.stream), "not in a live allocation"),
        (_wait_during_capture, "during capture"),
    ],
)
def test_the_simulated_driver_objects_to_misuse(misuse, complaint):
    with pytest.raises(AssertionError, match=complaint), simulated_gpu.gpus() as [gpu]:
        with (card := gpu.client.card(gpu)):
            misuse(card)
