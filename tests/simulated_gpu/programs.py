"""Programs that between them use every GPU schedule. Each entry gives a function, its arguments and a tolerance."""

import numpy as np
import pytest

import cotan
import cotan.numpy as jnp
import simulated_gpu
from cotan import lax
from cotan._backends.cuda.plan import Gpu
from cotan._backends.cuda.ptx import compile_text
from simulated_gpu.machine import assemble, interpreted, lowered, simulate

PROGRAMS = {}


def whole(shape, dtype="float32", low=-3, high=4):
    """Small whole numbers, whose sums are the same in any order."""
    dtype = jnp.dtype(dtype)
    values = np.random.default_rng(int(np.sum(shape))).integers(0 if dtype.kind in "ub" else low, high, shape)
    return (values + 1j * np.flip(values) if dtype.kind == "c" else values).astype(dtype)


def agree(ours, theirs, tolerance):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = (x.astype(complex if x.dtype.kind == "c" else float) for x in (ours, theirs))
    scale = np.abs(theirs[np.isfinite(theirs)]).mean() if tolerance > 1e-6 else 0
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale)


def _on_hardware(lowering, args):
    """The very plan that the simulator would run."""
    from cotan._backends.cuda.runtime.executable import Executable

    with simulated_gpu.gpus() as [gpu]:
        card = gpu.client.card(gpu)
        if card.capability < lowering.gpu.capability:
            pytest.skip("the code is for a later GPU")
        with card:
            inputs = [card.upload(np.array(x, order="C")) for x in args]
        return list(map(gpu.client.fetch, Executable(card, lowering)(inputs), lowering.jaxpr.out_avals))


def check(function, args, tolerance=0, capability=80, **options):
    """Simulate and assemble a function and, unless the tolerance is None, compare its results with the interpreter's.

    PTX for one capability is also valid for later ones. Under `make test-gpu`, the results are a real GPU's.
    """
    with cotan.enable_x64(True):
        lowering = lowered(function, *args, gpu=Gpu(capability), **options)
        results = (_on_hardware if simulated_gpu.IS_REAL else simulate)(lowering, args)
        for pair in zip(results, interpreted(lowering.jaxpr, args), strict=True) if tolerance is not None else ():
            agree(*pair, tolerance)
        for target in () if simulated_gpu.IS_REAL else (80, 90):
            text = lowering.text("llvm")
            assemble(text and compile_text(text, Gpu(min(target, capability))), target, optimisation=0)
    return results


def program(name, function, *shapes, tolerance=0):
    """A shape may start with a dtype and a range, or be an array."""

    def argument(shape):
        if isinstance(shape, np.ndarray):
            return shape
        return whole(shape[3:], *shape[:3]) if shape and isinstance(shape[0], str) else whole(shape)

    PROGRAMS[name] = lambda: (function, [argument(shape) for shape in shapes], tolerance)


def integers(high, *shape):
    return ("int32", 0, high, *shape)


def typed(dtype, *shape):
    return (dtype, -3, 4, *shape)


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return gain * centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def wrapped(x):
    return x - 7 * jnp.floor(x / 7)


def timed_steps(x):
    """Its time is one number for all the rows, and is carried."""

    def step(state, _):
        x, time = state
        return (wrapped(x + x.sum(1, keepdims=True) + time), time * 2 - 1), x[:, 0]

    return lax.scan(step, (x, x[0, 0]), length=5, reverse=True)


def collatz(n):
    def step(state):
        return jnp.where(state[0] % 2 == 0, state[0] // 2, 3 * state[0] + 1), state[1] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def oscillator(p):
    def step(y, _):
        return y + 0.05 * jnp.stack([p[0] * y[1], -p[1] * y[0]]), y

    return (lax.scan(step, jnp.ones(2, p.dtype), length=40)[1] ** 2).sum()


def tree_sum(xs):
    return xs[0] if len(xs) == 1 else tree_sum(xs[::2]) + tree_sum(xs[1::2])


def smoothed(u):
    return wrapped(jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1))


def summed_products(xs):
    return lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((48, 48), xs.dtype), xs)[0]


program("vectors", lambda x, b: x * b + 1, (600, 1024), (1024,))
program("hundreds of operands", lambda *xs: tree_sum(xs), *[(40,)] * 580)
program("odd size", lambda x: x * 2 + x[::-1], (70001,))
program("unaligned slices", lambda x: x[1:-3] + x[4:], (4100,))
program("complex", lambda z: z * z.conj() + z, typed("complex64", 3000))
program("padding", lambda x: jnp.pad(x, ((1, 2), (4, 8))) * 2, (40, 64))
program("short rows", lambda x: x.sum(1), (3000, 6))
program("rows for a warp", lambda x: (x.sum(1), x.argmax(1)), (700, 100))
program("rows for a block", lambda x: x.max(1), (140, 4100))
program("few long rows", lambda x: x.sum(1), (3, 50001))
program("everything", lambda x: (x.sum(), x.max(), (x * x).sum()), (300007,))
program("columns", lambda x: (x.sum(0), x.min(0)), (2051, 260))
program("narrow columns", lambda x: x.sum(0), (40000, 3))
program("outer and inner axes", lambda x: x.sum((0, 2, 3)), (16, 12, 30, 30))
program("middle axis", lambda x: x.sum(1), (30, 70, 36))
program("rows and columns", lambda x: (x.sum(0), x.sum(1), x + 1), (1100, 512))
program("softmax", cotan.nn.softmax, (301, 1000), tolerance=1e-5)
program("softmax of short rows", cotan.nn.softmax, (1001, 10), tolerance=1e-5)
program("softmax too long for shared memory", cotan.nn.softmax, (135, 11000), tolerance=1e-5)
program("softmax of columns", lambda x: cotan.nn.softmax(x, 0), (300, 500), tolerance=1e-5)
program("softmax gradient", cotan.grad(lambda x: (cotan.nn.softmax(x) ** 2).sum()), (300, 256), tolerance=1e-4)
program(
    "normalisation gradient",
    cotan.grad(lambda x, gain: jnp.sin(layer_norm(x, gain)).sum(), (0, 1)),
    (1203, 256),
    (256,),
    tolerance=1e-4,
)
program("transpose", lambda x: x + x.T, (301, 301))
program("batched transpose", lambda x: x.transpose(0, 3, 2, 1), typed("bfloat16", 3, 100, 5, 72))
program("transpose of a narrow matrix", lambda x: x.T, (5000, 12))
program("cumsum", jnp.cumsum, (40003,))
program("cumsum of long rows", lambda x: lax.cumsum(x, 1, reverse=True), (3, 12288))
program("cumsum of columns", lambda x: jnp.cumsum(x, 0), (300, 70))
program("cummax and cumprod", lambda x: (lax.cummax(x, 1), jnp.cumprod(x | 1, 1)), typed("int32", 200, 77))
program("cumlogsumexp", lax.cumlogsumexp, (9000,), tolerance=1e-5)
program("sort", jnp.argsort, integers(500, 9001))
program("sort of rows", lambda x: jnp.sort(x, 0), (150, 140))
program("sort by two keys", lambda a, b, c: lax.sort((a, b, c), num_keys=2), (1500,), typed("int64", 1500), (1500,))
program("top 3", lambda x: lax.top_k(x, 3), (20, 900))
program("top 40", lambda x: lax.top_k(x, 40), integers(900, 2, 5000))
program("searchsorted", lambda x, q: jnp.searchsorted(jnp.cumsum(x), q), integers(5, 700), integers(1500, 9000))
program("embedding", lambda x, i: x[i], (100, 128), integers(110, 900))
program("segment sum", lambda x, i: cotan.ops.segment_sum(x, i, 40), (3000, 8), integers(45, 3000))
program("scatter of products", lambda x, i: x.at[i].mul(-1).at[i // 2].min(-2), (50,), integers(50, 999))
program("scatter with duplicates", lambda x, i, y: x.at[i].set(y), (60, 16), integers(65, 2000), (2000, 16))
program(
    "scatter of overlapping windows",
    lambda x, i, y: lax.scatter(x, i, y, lax.ScatterDimensionNumbers((1,), (), (0,))),
    (100,),
    integers(100, 300, 1),
    (300, 5),
)
program("scatter to one place", lambda x, i, y: (x.at[i].add(y), x.at[i].set(y)), (1, 9), integers(2, 70), (70, 9))
program(
    "one update for each row",
    lambda i, y: [
        cotan.vmap(cotan.vmap(lambda i, y: jnp.full(9, 2, y.dtype).at[i].add(y, mode=mode)), out_axes=axis)(i, y)
        for mode, axis in (("clip", 0), ("drop", 2))
    ],
    ("int32", -12, 12, 5, 7),
    (5, 7),
)
program(
    "gradient of picking along an axis",
    lambda x, i: [cotan.grad(lambda x: (jnp.take_along_axis(x, j, 1) ** 2).sum())(x) for j in (i[:, :1], i)],
    typed("bfloat16", 6, 200, 4),
    ("int8", 0, 127, 6, 2, 4),
)
program("random bits", lambda seed: cotan.random.bits(cotan.random.key(seed), (5001,)), np.array(7))
program(
    "random numbers",
    lambda seed: [f(cotan.random.key(seed), (4000,), "float32") for f in (cotan.random.normal, cotan.random.gumbel)],
    np.array(7),
    tolerance=1e-5,
)
program("shuffle", lambda seed: cotan.random.permutation(cotan.random.key(seed), 1500), np.array(7))
program("library product", lambda a, b: (a @ b, b.T @ a.T, a[:, 4:] @ b[4:]), (64, 96), (96, 40))
program("attention's products", lambda q, k: jnp.einsum("bqhd,bkhd->bhqk", q, k), (2, 40, 3, 16), (2, 24, 3, 16))
program(
    "product of halves",
    lambda a, b: (a @ b, jnp.dot(a, b, preferred_element_type="float32")),
    *[typed("bfloat16", 48, 48)] * 2,
)
program("product of bytes", lambda a, b: jnp.dot(a, b, preferred_element_type="int32"), *[typed("int8", 48, 48)] * 2)
program("integer product", jnp.matmul, typed("int32", 771, 20), typed("int32", 20, 770))
program("small batched product", jnp.matmul, (4000, 12, 12), (4000, 12, 12))
program("matrix and vector", lambda a, x: (a @ x, x @ a), (500, 500), (500,))
program("products summed in a loop", summed_products, (3, 40, 48))
program("convolution", lambda x, w: lax.conv(x, w, (2, 1), "SAME"), (2, 5, 20, 20), (16, 5, 3, 3))
program("pooling", lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 3), (2, 2), "SAME"), (60, 61))
program("fft", lambda x: jnp.fft.rfft(x), (20, 120), tolerance=1e-5)
program("small solve", lambda a, b: jnp.linalg.solve(a + 20 * jnp.eye(3), b), (50, 3, 3), (50, 3, 1), tolerance=1e-5)
program("serial loop", cotan.grad(oscillator), (2,), tolerance=1e-5)
program("loop over many rows", cotan.vmap(oscillator), (3001, 2), tolerance=1e-5)
program("loop with a shared time", timed_steps, (2001, 24))
program(
    "loop of unknown length",
    lambda x, n: lax.fori_loop(0, n + 2, lambda i, x: wrapped(x * 3 + i), x),
    (50000,),
    integers(3),
)
program("batched while", cotan.vmap(collatz), integers(30, 700))
program("map of scalar loops", lambda n: lax.map(collatz, n), integers(30, 300))
program("map of rows", lambda x: lax.map(lambda row: lax.cond(row[0] > 0, jnp.cumsum, jnp.flip, row), x), (40, 90))
program("map of large steps", lambda x: lax.map(lambda u: smoothed(smoothed(u)), x), (140, 100, 60))
program("loop of launches", lambda u: lax.fori_loop(0, 5, lambda i, u: smoothed(u) + i, u), (400, 400))
program(
    "while of launches",
    lambda u: lax.while_loop(lambda s: s[1] < 3, lambda s: (smoothed(s[0]), s[1] + 1), (u, 0)),
    (400, 400),
)
program(
    "branch of launches",
    lambda u, n: lax.switch(n + 1, [jnp.negative, smoothed, jnp.transpose], u),
    (400, 400),
    integers(2),
)
