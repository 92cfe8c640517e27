"""Arrays on PJRT devices: placement, donation, callbacks, errors, and a process that never imports JAX."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan import demo, lax
from cotan._backends import platforms
from cotan._backends.xla import pjrt
from cotan._core import config
from cotan.errors import JaxRuntimeError
from cotan.experimental import io_callback

X = np.arange(6, dtype="float32")


@pytest.fixture
def device(xla_devices):
    return xla_devices[1]


def test_results_stay_on_their_device(device, xla_devices, monkeypatch):
    x, table = cotan.device_put(X, device), cotan.device_put(np.arange(5000.0), device)
    with monkeypatch.context() as patch:
        patch.setattr(pjrt, "fetch", lambda buffer: pytest.fail("An array left the device."))
        y = cotan.jit(lambda x: table[x.astype(int)] * 2)(x) + 1
        moved = cotan.device_put(y, xla_devices[2])
    assert (y.block_until_ready().device, (moved * 2).device) == (device, xla_devices[2])
    np.testing.assert_array_equal(moved, X * 2 + 1)
    np.testing.assert_array_equal(np.from_dlpack(y), X * 2 + 1)


def test_a_numpy_array_may_change_once_it_is_put(device):
    source = np.ones(1 << 16, "float32")
    x = cotan.device_put(source, device)
    source[:] = 0
    assert x.sum() == 1 << 16


def test_donation_reuses_memory(device):
    x = cotan.device_put(X, device)
    address, seen = x.buffer().unsafe_buffer_pointer(), np.asarray(x)
    y = cotan.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted() and y.buffer().unsafe_buffer_pointer() == address
    np.testing.assert_array_equal([seen, y], [X, X + 1])
    np.testing.assert_array_equal(cotan.jit(lambda a, b: (a * b).sum(), donate_argnums=0)(y, y), ((X + 1) ** 2).sum())


def test_a_ref_outlives_the_array_that_it_was_made_from(device):
    x = cotan.device_put(X, device)
    ref = cotan.new_ref(x)
    cotan.jit(lambda x: x + 1, donate_argnums=0)(x)
    cotan.jit(lambda ref: cotan.ref.set(ref, 0, 7.0))(ref)
    assert ref[...].device == device and ref[...].tolist() == [7, 1, 2, 3, 4, 5]


def test_callbacks_keep_their_order(device):
    seen = []

    def note(x):
        cotan.debug.callback(lambda x: seen.append(int(x)), x)

    def program(x):
        note(x[5])
        lax.scan(lambda _, y: (lax.cond(y > 1, note, lambda y: None, y), None), None, x[:4])
        lax.while_loop(lambda n: (note(n), n < 1)[1], lambda n: n + 1, 0)
        io_callback(lambda: seen.append(9), None)
        return cotan.pure_callback(lambda m: jnp.sin(m), x.reshape(2, 3).T, x.reshape(2, 3).T)

    y = cotan.jit(program)(cotan.device_put(X, device))
    assert seen == [5, 2, 3, 0, 1, 9]
    np.testing.assert_allclose(y, np.sin(X.reshape(2, 3).T), rtol=1e-6)


def test_checks_raise_their_own_errors(device):
    x, take = cotan.device_put(X, device), cotan.jit(lambda x, i: x[i])
    with config.check_bounds(True):
        with pytest.raises(IndexError, match="17"):
            take(x, 17)
        assert take(x, 2) == 2
    with cotan.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        cotan.jit(lambda x: jnp.log(x - 3))(x)


def test_stages(device):
    described = cotan.ShapeDtypeStruct((6,), "float32", sharding=cotan.sharding.SingleDeviceSharding(device))
    lowered = cotan.jit(jnp.exp).lower(described)
    compiled = lowered.compile()
    assert "stablehlo.exponential" in lowered.as_text() and "HloModule" in compiled.as_text()
    assert compiled.memory_analysis().output_size_in_bytes == 24
    assert compiled(X).device == device
    np.testing.assert_allclose(compiled(X), np.exp(X), rtol=1e-6)


def test_running_out_of_memory(device):
    with cotan.default_device(device), pytest.raises(JaxRuntimeError, match="ran out of memory.*smaller batch"):
        jnp.ones((1 << 24, 1 << 24)).block_until_ready()
    with cotan.default_device(device), pytest.raises(JaxRuntimeError, match="no device can hold"):
        cotan.jit(lambda x: jnp.broadcast_to(x, (1 << 31, 1 << 31, 6)))(X)
    assert cotan.device_put(X, device).sum() == 15


@pytest.mark.parametrize(("content", "advice"), [(None, "no file"), (b"not a library", "Unable to initialize")])
def test_a_plugin_that_cannot_be_loaded(content, advice, tmp_path, monkeypatch):
    if content:
        (tmp_path / "plugin.so").write_bytes(content)
    monkeypatch.setenv("PJRT_NAMES_AND_LIBRARY_PATHS", f"abacus:{tmp_path / 'plugin.so'}")
    with pytest.raises(RuntimeError, match=advice):
        cotan.devices("abacus")


def test_a_plugin_runs_programs_but_not_callbacks(tmp_path, monkeypatch):
    """The CPU client stands in for the one that the library would make."""
    (tmp_path / "libtpu.so").touch()
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    asked = []
    monkeypatch.setattr(pjrt, "plugin_client", lambda *args: asked.append(args) or pjrt.cpu_client(1))
    (device,) = platforms.start_platform("tpu").devices
    assert asked == [("tpu", str(tmp_path / "libtpu.so"))] and repr(device) == "TpuDevice(id=0)"
    assert cotan.device_put(X, device).sum() == 15
    with pytest.raises(NotImplementedError, match="'debug_callback' calls Python"):
        cotan.jit(lambda x: cotan.debug.print("{}", x))(cotan.device_put(X, device))


def test_the_demo_gives_the_same_losses_and_sample(device):
    text, small = np.frombuffer(demo.python_manual(), np.uint8), demo.Config(layers=1, width=16, heads=2, context=8)
    losses, samples = [], []
    for place in cotan.devices("cpu")[0], device:
        with cotan.default_device(place):
            history = list(demo.train(text, 12, small))
            samples.append(demo.sample(history[-1][0], cotan.random.key(1), text[:8].astype("int32"), 6, small))
        losses.append([float(value) for _, value in history])
    assert samples[1].device == device and losses[1][-1] < losses[1][0]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    np.testing.assert_array_equal(*map(np.asarray, samples))


def in_a_new_process(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_jax_is_never_imported():
    code = """
import sys, cotan
x = cotan.numpy.arange(2.0)
cotan.jit(lambda x: cotan.debug.print("{}", x[1]))(x)
y = cotan.pmap(lambda x: cotan.lax.psum(x, "i"), "i")(x)
print(x.device, float(y[1]), "jaxlib" in sys.modules, [name for name in sys.modules if name.split(".")[0] == "jax"])
"""
    assert (
        in_a_new_process(code, JAX_PLATFORMS="xla_cpu", JAX_NUM_CPU_DEVICES="2") == "1.0 xla_cpu:0 1.0 True []".split()
    )


def test_a_program_that_imports_the_alias_runs_on_the_device():
    code = """
import cotan.compat
cotan.compat.install()
import jax
y = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.arange(2.0) + 1)
print(jax.default_backend(), float(y[1]))
"""
    assert in_a_new_process(code, JAX_PLATFORMS="xla_cpu", JAX_NUM_CPU_DEVICES="2") == ["xla_cpu", "3.0"]


def test_text_needs_no_extra_and_devices_ask_for_it():
    code = """
import sys
sys.modules["jaxlib"] = None
import cotan
print("stablehlo.tanh" in cotan.jit(cotan.numpy.tanh).lower(1.0).as_text("stablehlo"))
try:
    cotan.devices("xla_cpu")
except RuntimeError as error:
    print("cotan[xla]" in str(error))
"""
    assert in_a_new_process(code) == ["True", "True"]
