"""The shapes of plans that the speed depends on."""

import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan._backends.cpu.executable import Lowering
from cotan._compiler import steps
from cotan._core import config


def floats(*shape):
    return cotan.ShapeDtypeStruct(shape, np.float32)


def lowered(function, *args, donated=()):
    return Lowering(cotan.make_jaxpr(function)(*args), donated)


def plan(function, *args, donated=()):
    return lowered(function, *args, donated=donated).plan


def of_kind(kind, block):
    return [step for step in steps.all_steps(block) if isinstance(step, kind)]


def kernels(block):
    """The kernels that have loops."""
    calls = of_kind(steps.Call, block) + [call for tiles in of_kind(steps.Tiles, block) for call in tiles.calls]
    return [call for call in calls if call.kernel.extents]


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return gain * centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def test_views_and_elementwise_operations_are_one_kernel():
    found = plan(lambda x, b: jnp.tanh(jnp.pad(x[::-1, 2:], 1).reshape(2, -1, 300) + b), floats(400, 300), floats(300))
    assert len(kernels(found.steps)) == 1
    assert found.arena == 0


def test_softmax_reads_memory_once():
    found = plan(cotan.nn.softmax, floats(1000, 777))
    assert [type(step) for step in found.steps] == [steps.Tiles]
    assert found.arena == 0


def test_layer_norm_gradient_stores_no_whole_temporary():
    gradient = cotan.grad(lambda x, gain: jnp.sin(layer_norm(x, gain)).sum(), (0, 1))
    assert plan(gradient, floats(3000, 500), floats(500)).arena < 3000 * 500 * 4 // 10


def test_sibling_reductions_share_a_pass():
    found = plan(lambda x: (x.sum(0), x.max(0), (x * x).sum(0)), floats(5000, 200))
    assert sum(any(buffer.place == "input" for buffer in call.reads) for call in kernels(found.steps)) == 1


def test_small_state_stays_in_registers():
    def simulate(y):
        return lax.scan(lambda y, _: (y + 0.1 * jnp.stack([y[1], -jnp.sin(y[0])]), None), y, length=100)[0]

    found = plan(simulate, floats(2))
    assert not kernels(found.steps)
    assert found.arena == 0


@pytest.mark.parametrize("branches", [False, True])
def test_an_update_in_a_loop_copies_nothing(branches):
    def swap(i, x):
        return x.at[i].set(x[i + 1]).at[i + 1].set(x[i])

    def step(i, x):
        return lax.cond(x[i] > x[i + 1], swap, lambda i, x: x, i, x) if branches else swap(i, x)

    (loop,) = of_kind(steps.Loop, plan(lambda x: lax.fori_loop(0, 999, step, x), floats(1000)).steps)
    assert not kernels(loop.body)
    assert not loop.swaps


def test_a_stencil_trades_buffers_instead_of_copying():
    def step(_, u):
        return jnp.pad(u[2:] + u[:-2], 1)

    (loop,) = of_kind(steps.Loop, plan(lambda u: lax.fori_loop(0, 9, step, u), floats(9000)).steps)
    assert len(kernels(loop.body)) == len(loop.swaps) == 1


def test_weights_are_packed_outside_a_loop():
    def run(w, h):
        return lax.scan(lambda h, _: (jnp.tanh(h @ (2 * w).T), None), h, length=50)[0]

    (loop,) = of_kind(steps.Loop, plan(run, floats(250, 250), floats(12, 250)).steps)
    (product,) = of_kind(steps.Multiply, loop.body)
    assert not product.tiles.packs_right
    assert len(kernels(loop.body)) == 1


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
def test_convolution_and_its_gradients_unfold_nothing(layout):
    def loss(x, w):
        return (lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout) ** 2).sum()

    sizes = dict(N=4, H=30, W=30, C=24), dict(H=3, W=3, I=24, O=24)
    x, w = (floats(*map(size.get, names)) for size, names in zip(sizes, layout))
    assert plan(cotan.grad(loss, (0, 1)), x, w).arena < 5 * 4 * x.size


def test_a_donated_argument_is_updated_where_it_lies():
    found = plan(lambda x, i: x.at[i].set(0), floats(1000, 64), np.int32(1), donated=[0])
    assert found.outputs[0].place == "input"
    assert sum(np.prod(call.kernel.extents) for call in kernels(found.steps)) == 64


def test_equal_layers_compile_once():
    def loss(ws, x):
        for w in ws:
            x = x + cotan.nn.gelu(layer_norm(x, 1) @ w)
        return x.sum()

    few, many = (lowered(cotan.grad(loss), [floats(128, 128)] * n, floats(256, 128)).module for n in (4, 48))
    assert len(many.functions) <= len(few.functions) + 4


@pytest.mark.parametrize(
    "function, shapes",
    [
        (jnp.tanh, [(1 << 22,)]),
        (jnp.sum, [(1 << 24,)]),
        (lambda x: x.sum(0), [(1 << 15, 512)]),
        (lambda x: x.sum(1), [(2, 1 << 23)]),
        (lambda x: x.T + x, [(2048, 2048)]),
        (cotan.nn.softmax, [(4, 8, 128, 1024)]),
        (jnp.matmul, [(1024, 1024)] * 2),
        (jnp.matmul, [(64, 4096), (4096, 4096)]),
        (jnp.sort, [(256, 5000)]),
    ],
)
def test_large_work_is_split_for_64_cores(function, shapes):
    with config.num_threads(64):
        largest = max(plan(function, *(floats(*shape) for shape in shapes)).steps, key=lambda step: step.cycles)
    assert largest.parallel
    assert (largest.tiles if isinstance(largest, steps.Multiply) else largest).tasks >= 64


def test_debug_prints_each_stage(capsys):
    with config.debug("1"):
        cotan.jit(lambda x: jnp.exp(x).sum())(jnp.ones(100))
    printed = capsys.readouterr().err
    for part in "--- program", "reduce_sum", "--- kernels", "kernel i0<100 by", "--- llvm", "define", "--- time", " ms":
        assert part in printed


def test_a_loop_reads_narrow_weights_as_they_are():
    def generate(w, x):
        step = lambda x, _: (cotan.lax.dot(w, x, preferred_element_type="int32").astype("int8"), None)
        return cotan.lax.scan(step, x, length=5)[0]

    w = jnp.ones((1024, 1024), "int8")
    assert cotan.jit(generate).lower(w, w[0]).compile().memory_analysis().temp_size_in_bytes < w.nbytes // 4
