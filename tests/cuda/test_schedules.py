"""Programs aimed at each of the GPU's schedules, simulated and compared with the reference interpreter."""

import mpmath
import numpy as np
import pytest
from simulated_gpu.programs import PROGRAMS, agree, check, whole

import cotan
import cotan.numpy as jnp
from cotan import lax

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64".split()


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check(*PROGRAMS[name]())


@pytest.mark.parametrize(
    "name", [name if n % 6 == 0 else pytest.param(name, marks=pytest.mark.slow) for n, name in enumerate(PROGRAMS)]
)
def test_program_with_sizes_given_at_run_time(name):
    check(*PROGRAMS[name](), capability=90, any_size=True)


@pytest.mark.parametrize("dtype", [*DTYPES, "float8_e4m3fn", "int4"])
def test_every_dtype_in_every_schedule(dtype):
    def function(x, i):
        results = [x[::-1], x.T, x[i], x.at[i].set(x[:50]), jnp.pad(x, 4), jnp.sort(x[:3, :40])]
        if dtype in DTYPES:
            results += [x + x] + ([x.max(0), x.max(1), x.min(), x.at[i].max(x[:50])] if dtype != "complex64" else [])
            results += [x.at[i].add(x[:50])] if dtype != "bool" else []
            results += [x[:6].sum(1, x.dtype), jnp.cumsum(x[:2, :70], 1), x[:8, :40] @ x[:40, :12]]
        return results

    check(function, (whole((160, 256), dtype), whole(50, "int32", 0, 30)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_give_the_same_bits_as_on_the_cpu(dtype):
    names = "exp log tanh erf erf_inv lgamma sqrt rsqrt logistic atan round floor sign cbrt".split()
    x = np.concatenate([np.linspace(-30, 30, 200), [np.nan, np.inf, -np.inf, -0.0, 1e-42, 0.5, 2.5, -0.3]]).astype(
        dtype
    )

    def function(x):
        narrowed = [x.astype(name) for name in ("bfloat16", "float16", "int8", "uint32", "int64")]
        return [*(getattr(lax, name)(x) for name in names), lax.max(x, x[::-1]), x / x[::-1], *narrowed]

    with cotan.enable_x64(True):
        expected = cotan.jit(function)(x)
    for ours, theirs in zip(check(function, (x,), None), expected, strict=True):
        # NumPy's fused multiply-add, which the simulator uses, rounds twice in rare cases.
        agree(ours, np.asarray(theirs), 2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_halves_round_after_each_operation(dtype, capability):
    x, y = np.random.default_rng(0).integers(0, 2**16, (2, 4096), np.uint16).view(jnp.dtype(dtype))
    y = np.concatenate([y[:2000], (x[2000:].view(np.uint16) + np.arange(2096, dtype=np.uint16)).view(x.dtype)])
    check(lambda x, y: (x + y, x - y, x * y + x, x * 0.3 - 1, x / y, -x, abs(x), x + np.inf), (x, y), 0, capability)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_huge_angles_and_remainders_are_exact(dtype):
    rng, top = np.random.default_rng(0), np.finfo(dtype).maxexp
    x = np.ldexp(rng.uniform(-1, 1, 500), rng.integers(17, top, 500)).astype(dtype)
    x[:4] = np.inf, np.nan, np.finfo(dtype).max, 6381956970095103 * 2.0**797 if top > 200 else 16367173 * 2.0**72
    y = np.ldexp(rng.uniform(-1, 1, 500), np.frexp(x)[1] - rng.integers(-3, 70, 500)).astype(dtype)
    y[4:8] = 0, np.inf, np.nan, np.finfo(dtype).smallest_subnormal
    *circular, remainder = check(lambda x, y: (jnp.sin(x), jnp.cos(x), jnp.tan(x), lax.rem(x, y)), (x, y), None)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(remainder, np.fmod(x, y))
    for ours, function in zip(circular, (mpmath.sin, mpmath.cos, mpmath.tan)):
        exact = [np.nan, np.nan, *(float(function(float(angle))) for angle in x[2:])]
        np.testing.assert_allclose(ours, exact, rtol=4 * np.finfo(dtype).eps)


def test_sorting_is_stable_and_puts_nans_last():
    x = whole((2, 2500), "float32")
    x[:, ::7], x[:, 1::11] = np.nan, -0.0
    order, values = check(lambda x: (jnp.argsort(x), jnp.sort(x)), (x,))
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
    assert values.tobytes() == np.sort(x, kind="stable").tobytes()


def test_long_sums_stay_accurate():
    x = np.full(1 << 20, 0.1, np.float32)
    total, running = check(lambda x: (x.sum(), jnp.cumsum(x)), (x,), None)
    np.testing.assert_allclose(total, 0.1 * x.size, rtol=1e-6)
    np.testing.assert_allclose(running, np.cumsum(x, dtype="float64"), rtol=1e-7)


def test_callbacks_run_in_order_within_loops():
    seen = []

    def function(x):
        def step(n, x):
            cotan.debug.callback(lambda n, total: seen.append((int(n), float(total))), n, x.sum(), ordered=True)
            return cotan.pure_callback(lambda x: x + 1, x, x)

        return lax.fori_loop(0, 3, step, x)

    (result,) = check(function, (np.zeros(300, np.float32),), None)
    assert seen == [(0, 0), (1, 300), (2, 600)] and (result == 3).all()


def test_a_routine_that_only_the_cpu_has_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="sgeev, a routine that runs only on the CPU"):
        check(jnp.linalg.eigvals, (whole((30, 30), "float32"),))
