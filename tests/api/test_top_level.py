import copy
import importlib
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from oracle import check, check_error

import cotan
import cotan.numpy as jnp
from cotan import random


def test_every_listed_name_and_submodule_loads():
    for name in cotan.__all__:
        assert getattr(cotan, name) is not None
    for name in cotan._SUBMODULES:
        module = getattr(cotan, name)
        assert module is importlib.import_module(f"cotan.{name}")
        assert all(hasattr(module, public) for public in getattr(module, "__all__", ()))
    assert not hasattr(cotan, "no_such_name")


def run(code, **environment):
    command = [sys.executable, "-c", f"import os, sys, cotan\n{code}"]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout.strip()


def test_importing_loads_nothing_heavy():
    heavy = "{'scipy', 'llvmlite', 'opt_einsum', 'tqdm', 'jax', 'cotan.random', 'cotan.nn'}"
    assert run(f"print({heavy} & set(sys.modules))") == "set()"


def test_the_device_count_is_read_at_first_use():
    code = """
os.environ["XLA_FLAGS"] = "--other=1 --xla_force_host_platform_device_count=3"
last = cotan.devices()[-1]
with cotan.default_device(last):
    print(cotan.device_count(), cotan.numpy.ones(1).device, cotan.device_put(1.0, cotan.devices()[1]).devices())
"""
    assert run(code) == "3 cpu:2 {CpuDevice(id=1)}"
    assert run("print(cotan.local_device_count())", JAX_NUM_CPU_DEVICES="4") == "4"


def test_devices_and_placement_read_as_in_jax():
    def described(lib):
        device = lib.devices("cpu")[0]
        free, placed = lib.numpy.ones((2, 3)), lib.device_put(np.ones((2, 3)), device)
        (shard,) = placed.addressable_shards
        facts = [device, lib.default_backend(), lib.process_index(), lib.process_count(), lib.local_devices()]
        facts += [free.committed, placed.committed, placed.sharding, placed.devices(), placed.is_fully_replicated]
        facts += [shard.index, shard.data.shape, lib.typeof(free).sharding.spec, lib.typeof(free).sharding.mesh.empty]
        return repr([*facts, free.to_device(device).committed, lib.jit(lambda x: hasattr(x, "sharding"))(free)])

    assert described(cotan) == described(pytest.importorskip("jax"))
    assert pickle.loads(pickle.dumps(jnp.ones(1).sharding)) == jnp.ones(2).sharding


def test_device_put_and_get():
    def moved(lib, x):
        tree = lib.device_put({"a": x, "b": [1, 2.0]}, {"a": lib.devices()[0], "b": None})
        return tree, lib.grad(lambda x: lib.device_put(x * x).sum())(x)

    check(moved, np.ones(2))
    fetched = cotan.device_get(cotan.copy_to_host_async(cotan.block_until_ready([jnp.ones(2), "text", 3, np.int8(1)])))
    assert list(map(type, fetched)) == [np.ndarray, str, int, np.int8]


def test_a_placed_array_survives_its_source():
    source = np.ones(3, np.float32)
    first = cotan.device_put(source)
    second = cotan.device_put(first, cotan.devices()[0])
    source[:] = 5
    cotan.jit(lambda x: x + 1, donate_argnums=0)(first)
    np.testing.assert_array_equal(second, 1)


def test_the_device_put_primitive():
    def moved(x):
        return cotan.lax.device_put_p.bind(x, devices=(None,))[0] ** 2

    np.testing.assert_array_equal(cotan.jit(cotan.vmap(cotan.grad(moved)))(np.float32([1, 2])), [2, 4])
    assert moved(3.0) == 9


@pytest.mark.parametrize(
    "call",
    [
        lambda lib: lib.devices("abacus"),
        lambda lib: lib.local_devices(3),
        lambda lib: lib.device_put("text"),
        lambda lib: lib.device_put(1.0, "cpu"),
        lambda lib: lib.default_device(3).__enter__(),
        lambda lib: lib.transfer_guard("never").__enter__(),
        lambda lib: lib.named_scope(3).__enter__(),
    ],
)
def test_errors(call):
    check_error(call)


def test_live_arrays():
    x = jnp.ones(3)
    assert any(found is x for found in cotan.live_arrays())
    x.delete()
    assert not any(found is x for found in cotan.live_arrays())


def test_a_user_context_is_part_of_the_cache_key():
    factor = cotan.make_user_context(1)
    scaled = cotan.jit(lambda x: x * factor.value)
    with factor(2.5):
        assert scaled(2) == 5
    assert scaled(2) == 2


def test_names_change_nothing():
    named = cotan.named_scope("outer")(cotan.named_call(jnp.square, name="inner"))
    assert cotan.jit(cotan.grad(named))(3.0) == 6 and named(2) == 4


def test_equations_record_their_scopes():
    def scopes(lib):
        inner = lib.named_call(lib.lax.sin, name="inner")
        outer = lib.named_scope("outer")(lambda x: lib.lax.cos(inner(x)))
        return [str(eqn.source_info.name_stack or "") for eqn in lib.make_jaxpr(lambda x: -outer(x))(1.0).eqns]

    assert scopes(cotan) == scopes(jax) == ["outer/inner", "outer", ""]


def test_fwd_and_bwd():
    def passes(lib, x, w):
        forward, backward = lib.fwd_and_bwd(lambda x, n, w: (lib.numpy.sin(x @ w) * n, n), (0, 2), has_aux=True)
        y, residuals, aux = forward(x, 2, w)
        return y, aux, backward(residuals, y)

    check(passes, np.float32([[1, 2]]), np.float32([[0.1], [0.3]]), jit=False)


def test_environment_info():
    assert f"numpy: {np.__version__}" in cotan.print_environment_info(return_string=True)


def test_key_reuse():
    def twice(key):
        return random.uniform(key) + random.gamma(key, 1.0)

    with cotan.debug_key_reuse(True):
        for function in (twice, cotan.jit(twice), lambda key: (random.split(key), random.normal(key))):
            with pytest.raises(cotan.errors.KeyReuseError, match="already used at .*test_top_level.py"):
                function(random.key(0))
        key = random.key(0)
        assert random.bits(random.clone(key)) == cotan.lax.cond(
            True, lambda: random.bits(key), lambda: random.bits(key)
        )


def test_rng_uniform_differs_at_every_draw():
    draw = cotan.jit(lambda: [cotan.lax.rng_uniform(a, b, (2000,)) for a, b in [(-1.0, 3.0), (-1.0, 3.0), (-2, 3)]])
    first, second, integers = map(np.asarray, draw())
    assert -1 <= first.min() < -0.9 and 2.9 < first.max() < 3 and set(integers) == {-2, -1, 0, 1, 2}
    assert (first != second).any() and (first != np.asarray(draw()[0])).any()


def test_a_platform_that_is_absent_is_named():
    with cotan._core.devices.platforms("tpu"), pytest.raises(RuntimeError, match="Unknown backend tpu"):
        cotan.default_backend()
    with cotan._core.devices.platforms("cuda,cpu"):
        assert cotan.default_backend() == ("gpu" if cotan._core.devices._sees_a_gpu() else "cpu")


def test_options_that_forbid_things():
    with cotan.allow_f16_reductions(False), pytest.raises(ValueError, match="float16"):
        cotan.lax.reduce_sum(np.ones(2, np.float16), (0,))
    double = cotan.jit(lambda x: 2 * x)
    assert double(1) == 2
    with cotan.no_tracing(True):
        assert double(2) == 4
        with pytest.raises(RuntimeError, match="has to be traced"):
            double(2.0)


def test_no_execution():
    x, double = cotan.numpy.ones(3), cotan.jit(lambda x: 2 * x)
    double(x), double(x)
    with cotan.no_execution(True):
        assert cotan.eval_shape(cotan.numpy.sum, x).shape == ()
        for function in (double, cotan.numpy.sin, cotan.grad(cotan.numpy.sum)):
            with pytest.raises(RuntimeError, match="no_execution"):
                function(x)
        with cotan.no_execution(False):
            assert double(x).sum() == 6


def test_stop_gradient_makes_arrays_while_tracing():
    assert cotan.jit(lambda i: cotan.lax.stop_gradient(np.arange(3))[i])(2) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cotan.fwd_and_bwd(3, 0), TypeError, "Expected a callable"),
        (lambda: cotan.fwd_and_bwd(max, (0, 0))[0](1.0, 2.0), ValueError, "one argument twice"),
        (lambda: cotan.fwd_and_bwd(max, 5)[0](1.0, 2.0), TypeError, "at least 6 positional"),
        (lambda: cotan.pmap(abs)(1.0), ValueError, "^pmap was requested"),
        (lambda: cotan.pmap(abs, in_axes=((0, 0),))(np.ones(1)), ValueError, "^pmap in_axes"),
    ],
)
def test_bad_arguments_are_blamed_on_the_right_transformation(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_key_has_no_scalar_type():
    with pytest.raises(TypeError, match="No Python scalar type"):
        cotan.dtypes.scalar_type_of(cotan.random.key(0))


def test_a_copy_of_a_jitted_function_keeps_its_device():
    jitted = cotan.jit(abs, device=cotan.devices()[0])
    assert copy.deepcopy(jitted)._place == jitted._place
