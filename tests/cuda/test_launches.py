"""The shape of GPU code: how many launches a program takes, and how their threads use memory."""

import re

import numpy as np
import pytest
from simulated_gpu.machine import lowered
from simulated_gpu.programs import collatz, layer_norm, oscillator, timed_steps

import cotan
import cotan.numpy as jnp
from cotan import lax
from cotan._backends.cuda import plan


def array(*shape, dtype="float32"):
    return cotan.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def planned(function, *args, **options):
    return lowered(function, *args, **options).device_plan()


def products(device_plan):
    return [step for step in plan.all_steps(device_plan.steps) if isinstance(step, plan.Matmul)]


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda x, b: cotan.nn.gelu(x + b), [array(4096, 1000), array(1000)]),
        (cotan.nn.softmax, [array(4096, 1000)]),
        (cotan.nn.softmax, [array(300, 8192)]),
        (lambda x, g: cotan.vjp(cotan.nn.softmax, x)[1](g), [array(4096, 512)] * 2),
        (layer_norm, [array(4096, 768, dtype="bfloat16"), array(768, dtype="bfloat16")]),
        (lambda x, y: x.T + y, [array(1000, 3000), array(3000, 1000)]),
        (lambda x: jnp.cumsum(x, 1), [array(4096, 2048)]),
        (oscillator, [array(2)]),
        (cotan.vmap(collatz), [array(100_000, dtype="int32")]),
    ],
)
def test_no_intermediate_result_of_any_size_reaches_global_memory(function, args):
    found = planned(function, *args)
    assert found.arena <= 1024
    assert len(found.steps) <= (3 if function is oscillator else 1)


def test_a_cross_entropy_s_gradient_stores_no_array_of_zeros():
    def loss(logits, labels):
        return jnp.take_along_axis(cotan.nn.log_softmax(logits.astype("float32")), labels, -1).mean()

    logits = array(8, 512, 30_000, dtype="bfloat16")
    assert planned(cotan.grad(loss), logits, array(8, 512, 1, dtype="int32")).arena < 1 << 20


def test_a_normalisations_gradient_is_one_pass_and_a_sum_of_partial_results():
    x = array(8192, 768)
    found = planned(lambda x, gain, g: cotan.vjp(layer_norm, x, gain)[1](g), x, array(768), x)
    reading = [step for step in found.steps if any(memory.nbytes >= 8192 * 768 * 4 for memory in step.buffers)]
    assert len(reading) == 1 and len(found.steps) == 2


@pytest.mark.parametrize("function, shape", [(cotan.vmap(oscillator), (50_000, 2)), (timed_steps, (50_000, 24))])
def test_a_loop_over_independent_rows_is_inside_a_kernel_of_many_blocks(function, shape):
    found = planned(function, array(*shape))
    assert all(isinstance(step, plan.Launch) for step in found.steps)
    assert max(step.blocks for step in found.steps) > 100


def test_a_loop_of_launches_copies_no_carry():
    (loop,) = (
        x
        for x in planned(lambda u: lax.fori_loop(0, 10, lambda _, u: u[::-1] + u, u), array(999, 999)).steps
        if isinstance(x, plan.Loop)
    )
    first, second = loop.body[len(loop.body) // 2 - 1], loop.body[-1]
    assert loop.length == 5 and first.kernel == second.kernel and first.buffers != second.buffers


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("function", [lambda x: x * x, lambda x: x[::-1, ::-1], lambda x: x.max(0), lambda x: x.T])
def test_large_arrays_are_read_sixteen_bytes_at_a_time(function, dtype):
    with cotan.enable_x64(True):
        ptx = planned(function, array(4096, 4096, dtype=dtype)).ptx
    assert set(re.findall(r"ld\.global\S*", ptx)) <= {"ld.global.nc.v4.b32", "ld.global.nc.v2.b64"}


def test_many_small_updates_make_no_huge_kernel():
    def update(xs):
        return [x / jnp.sqrt((x * x).sum() + x) for x in xs]

    found = planned(update, [array(768)] * 60)
    assert len(found.steps) <= 20 and max(kernel.count("\n") for kernel in found.ptx.split(".entry")) < 2000


def test_equal_layers_share_their_kernels():
    def network(x, weights):
        for w in weights:
            x = cotan.nn.softmax(x @ w)
        return x

    found = planned(network, array(512, 512), [array(512, 512)] * 6)
    assert len(found.steps) == 12 and found.ptx.count(".entry") == 1


@pytest.mark.parametrize(
    "function",
    [jnp.exp, lambda x: x + x[0], lambda x: x.sum(1), lambda x: x.max(0), jnp.transpose, lambda x: x[1:, 3:-2]],
)
@pytest.mark.parametrize("step, rest", [(32, 0), (2, 1)])
def test_kernels_for_any_size_depend_on_little_but_alignment(function, step, rest):
    shapes = (step * np.random.default_rng(0).integers(2100 // step, 3000 // step, (12, 2)) + rest).tolist()
    assert len({planned(function, array(*shape), any_size=True).ptx for shape in shapes}) <= 3


@pytest.mark.parametrize(
    "dtype, options, compute, out",
    [
        ("float32", {}, "tf32", "float32"),
        ("float32", {"precision": "high"}, "tf32", "float32"),
        ("float32", {"precision": "highest"}, "float32", "float32"),
        ("float32", {"precision": "F32_F32_F32"}, "float32", "float32"),
        ("float64", {}, "float64", "float64"),
        ("bfloat16", {}, "float32", "bfloat16"),
        ("float16", {"preferred_element_type": "float32"}, "float32", "float32"),
        ("int8", {"preferred_element_type": "int32"}, "int32", "int32"),
    ],
)
def test_products_go_to_the_library_as_they_lie(dtype, options, compute, out):
    with cotan.enable_x64(True):
        (step,) = planned(lambda a, b: jnp.dot(a, b.T, **options), *[array(256, 512, dtype=dtype)] * 2).steps
    assert (step.left.dtype, step.compute, step.out.dtype, step.right.transposed) == (dtype, compute, out, True)


def test_large_products_are_padded_for_tensor_cores():
    def loss(x, w):
        return ((x @ w.T).astype("float32") ** 2).sum()

    found = planned(cotan.grad(loss, (0, 1)), array(2048, 256, dtype="bfloat16"), array(5003, 256, dtype="bfloat16"))
    assert len(products(found)) == 3
    assert all(matrices.leading % 8 == 0 for step in products(found) for matrices in step[:3])


def test_arrays_too_large_for_32_bits_get_wider_positions():
    small, large = (lowered(lambda x: x + 1, array(size, dtype="int8")).text("llvm") for size in (2**30, 2**33))
    assert not re.search(r"(mul|add) i64", small) and not re.search(r"(mul|add) i32", large)
