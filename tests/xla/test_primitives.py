"""The primitives that are not elementwise, their gradients and control flow, through StableHLO."""

import numpy as np
import pytest
import random_programs
from on_xla import check
from primitive_checks import sample

import cotan
import cotan.numpy as jnp
from cotan import lax, nn, random


def slow(*values):
    return [pytest.param(x, marks=pytest.mark.slow) for x in values]


WIDER = "uint2 uint8 int16 int32 uint64 float4_e2m1fn float8_e4m3fn float8_e5m2 float16 float64 complex128".split()
DTYPES = ["int4", "float32", "complex64", *slow("bool", "bfloat16", *WIDER)]
WILD = np.int32([0, 3, -1, 4, 3, -9, 2**31 - 1, -(2**31)])


@pytest.fixture(autouse=True)
def wide_types():
    with cotan.enable_x64(True):
        yield


def whole(shape, dtype):
    values = sample(shape, np.int32) % 4
    return (values + 1j * values[::-1] if "complex" in dtype else values).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_moving_data(dtype):
    def moves(x, at):
        return {
            "views": (x.T[::2, ::-1], lax.reshape(x, (20,), (1, 0)), jnp.tile(x, (2, 1)), x[:0]),
            "joins": (jnp.concatenate([x, x[:0], x[1:]]), jnp.stack([x, x], 1), jnp.split(x, [1, 3])),
            "pad": lax.pad(x, x[1, 1], [(-1, 2, 1), (3, -2, 0)]),
            "pad of nothing": lax.pad(x[:0], x[1, 1], [(1, 2, 1), (0, 0, 0)]),
            "slices": [lax.dynamic_slice(x, (i, i), (2, 3), allow_negative_indices=False) for i in at],
            "updates": [lax.dynamic_update_slice(x, x[:2, 1:], (i, i)) for i in at[:3]],
            "takes": [x.at[at].get(mode=mode) for mode in ("clip", "fill")],
            "writes": [x.at[at].set(x[at % 4][:, ::-1], mode=mode) for mode in ("clip", "drop")],
            "constant": jnp.where(x == x[0], whole((4, 5), dtype)[::-1], x),
            "loop": lax.scan(lambda last, row: (row, last), x[0], x, reverse=True),
        }

    check(moves, whole((4, 5), dtype), WILD, tol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_combining(dtype):
    def combinations(x, at):
        found = {name: getattr(x.at[at], name)(x[at % 4]) for name in ("min", "max")}
        found |= {name: getattr(lax, name)(x, (0,)) for name in ("reduce_max", "reduce_min")}
        found |= {"sort": lax.sort((x, x[::-1], x[:, ::-1]), num_keys=2), "argmax": lax.argmax(x, 1, "int32")}
        found |= {"dot": lax.dot(x, x.T), "empty": (lax.dot(x[:, :0], x[:0]), lax.reduce_max(x[:0], (0,)))}
        if dtype != "bool":
            found |= {name: getattr(x.at[at], name)(x[at % 4]) for name in ("add", "subtract", "multiply")}
            found |= {name: getattr(lax, name)(x, (1,)) for name in ("reduce_sum", "reduce_prod")}
            found |= {name: getattr(lax, name)(x, 1, True) for name in ("cumsum", "cummax", "cummin")}
            found["conv"] = lax.conv(x[None], x[None, :, :2], (1,), "SAME")
        if dtype == "bool" or "int" in dtype:
            found |= {name: getattr(lax, name)(x, (1,)) for name in ("reduce_and", "reduce_or", "reduce_xor")}
        return found | ({} if "complex" in dtype else {"top_k": lax.top_k(x, 3)})

    check(combinations, whole((4, 5), dtype), WILD, tol=0)


@pytest.mark.parametrize("dtype", ["int8", "uint64", *slow("uint8", "uint32", "int64")])
def test_windows_at_indices_of_any_type(dtype):
    info = np.iinfo(dtype)
    at = np.array([1, 100, 126, info.max, info.min, info.max // 2 + 2, 298 % info.max], dtype)[:, None]

    def windows(x, at):
        reads = [lax.gather(x, at, lax.GatherDimensionNumbers((1,), (), (0,)), (3,), mode=m) for m in ("fill", "clip")]
        numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
        writes = [lax.scatter_add(x, at, reads[1], numbers, mode=mode) for mode in ("drop", "clip")]
        return reads, writes, [lax.dynamic_slice(x, (i[0],), (2,), allow_negative_indices=False) for i in at]

    check(windows, np.arange(300, dtype="float32"), at, tol=0)


def test_order_with_nans_and_zeros():
    def orders(x):
        extremes = x.max(), x[2:8].min(), x.argmax(), x[2:].argmin(), lax.cummax(x[::-1])
        return jnp.argsort(x), jnp.signbit(jnp.sort(x)), lax.top_k(x, 9)[1], extremes, jnp.searchsorted(jnp.sort(x), x)

    check(orders, np.float32([1, np.nan, 0, -0.0, np.inf, -np.inf, 0, 1, -np.nan, -2]))


def test_narrow_floats_are_added_up_in_float32():
    check(lambda x: (lax.reduce_sum(x, (0,)), lax.cumsum(x), x @ x), np.ones(3000, "bfloat16"), tol=0)


def pool(x, start, combine, **options):
    return lax.reduce_window(x, start, combine, (1, 3, 2), (1, 2, 1), ((0, 0), (1, 2), (-1, 1)), **options)


def convolve(x, kernel, **options):
    return lax.conv_general_dilated(x, kernel, (2,), ((2, -1),), **options)


def newton(x):
    return lax.while_loop(lambda y: abs(y * y - x) > 1e-9, lambda y: (y + x / y) / 2, x)


def recurrent(x):
    return lax.scan(cotan.checkpoint(lambda h, row: (jnp.tanh(h @ row.T @ row), h)), x[0], x)


SMOOTH = {
    "softmax": lambda x: nn.log_softmax(nn.gelu(x, approximate=False)),
    "einsum": lambda x: jnp.einsum("abc,adc->dba", x, x[:, 1:], precision="highest"),
    "attention": lambda x: nn.dot_product_attention(x, x * 2, x + 1, is_causal=True),
    "dilated convolution": lambda x: convolve(x, x[:3, :, :2], lhs_dilation=(2,), rhs_dilation=(3,)),
    "feature groups": lambda x: convolve(x, x[:, :3, :2], feature_group_count=2),
    "batch groups": lambda x: convolve(x, x[:, :, :2], batch_group_count=2),
    "channels last": lambda x: convolve(x, x[:3, :5], dimension_numbers=("NHC", "HIO", "HNC")),
    "max pooling": lambda x: pool(x, -np.inf, lax.max),
    "tied min pooling": lambda x: pool(x - lax.stop_gradient(x - jnp.round(x)), np.inf, lax.min),
    "dilated pooling": lambda x: pool(x, -np.inf, lax.max, window_dilation=(1, 2, 1), base_dilation=(1, 1, 2)),
    "sum pooling": lambda x: pool(x, 0.0, lax.add, base_dilation=(1, 2, 1)),
    "any pooling": lambda x: pool(x, 1.0, lax.mul),
    "any reduction": lambda x: lax.reduce(x, -np.inf, jnp.logaddexp, (2, 0)),
    "running": lambda x: (lax.cumprod(x, 1), lax.cumlogsumexp(x, 2, True), lax.associative_scan(jnp.add, x)),
    "sort": lambda x: (jnp.sort(x, 1), lax.top_k(x, 2, axis=1)[0], jnp.median(x)),
    "indexing": lambda x: (
        x.at[1, WILD].add(x[2, WILD % 6]).at[WILD[:3]].apply(jnp.sin) + jnp.take_along_axis(x, x.argsort(), 2)
    ),
    "fft": lambda x: (jnp.fft.irfftn(jnp.fft.rfftn(x) ** 2), jnp.fft.ifft(x * 1j, 7).real),
    "fft of four axes": lambda x: abs(jnp.fft.fftn(x.reshape(2, 2, 6, 5))),
    "scan": recurrent,
    "switch": lambda x: [lax.switch(x.argmax() * n, [jnp.sin, jnp.cos, jnp.exp], x) for n in (-1, 0, 9)],
    "batched while": lambda x: cotan.vmap(newton)(abs(x[0, 0]) + 1),
    "no steps": lambda x: lax.scan(lambda a, b: (a + b, a), x[0], x[:0]),
    "resize": lambda x: cotan.image.resize(x, (4, 9, 3), "cubic"),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_values_and_gradients(name):
    def with_gradient(x):
        y, backward = cotan.vjp(SMOOTH[name], x)
        return y, backward(cotan.tree.map(jnp.cos, y))

    check(with_gradient, sample((4, 6, 5), np.float64), tol=1e-8)


def test_tangents_of_pooling_and_of_integers():
    x = sample((4, 6, 5))
    check(lambda x: cotan.jvp(SMOOTH["max pooling"], (x,), (x * x,)), x)
    check(cotan.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True), x, np.int32(3))


@pytest.mark.parametrize("impl", ["threefry2x32", *slow("rbg")])
def test_random_numbers_are_the_same(impl):
    def draws(key):
        keys = random.split(random.fold_in(key, 7), 4)
        numbers = random.normal(keys[0], (9,)), random.randint(keys[1], (3, 3), 0, 99), random.permutation(keys[2], 20)
        return keys[::-1], keys == keys[1], numbers, random.bits(keys[3], (5,), "uint8"), random.gamma(keys[3], 2.5)

    check(draws, random.key(3, impl=impl))


@pytest.mark.parametrize("first", [0, 10, *slow(*range(20, 300, 10))])
def test_random_programs(first, xla_devices):
    for seed in range(first, first + 10):
        try:
            with cotan.default_device(xla_devices[0]):
                random_programs.check(seed)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
