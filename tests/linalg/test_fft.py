"""Fourier and cosine transforms against NumPy, SciPy and JAX."""

import numpy as np
import pytest
import scipy.fft
from matrices import normal
from oracle import assert_close, check, check_error, x64

import cotan
from cotan import numpy as jnp
from cotan.test_util import check_grads

# Every method: one pass, several, four steps, blocks of columns, a prime as a matrix, and Bluestein's convolution.
SHAPES = [(1,), (2,), (3, 7), (12,), (20, 90), (1024,), (70, 512), (2, 127), (131,), (3, 2 * 257), (1 << 16,)]


def assert_accurate(ours, exact):
    eps = np.finfo(ours.dtype).eps
    assert ours.shape == exact.shape
    assert np.linalg.norm(np.asarray(ours) - exact) <= 5 * eps * np.linalg.norm(exact)


def check_compiled(shape, dtype):
    def transforms(fft, z):
        return fft.fft(z), fft.ifft(z), fft.rfft(z.real), fft.irfft(z[..., : shape[-1] // 2 + 1], shape[-1])

    z = normal(*shape, dtype=dtype)
    for ours, exact in zip(
        cotan.jit(lambda z: transforms(jnp.fft, z))(z), transforms(np.fft, z.astype(np.clongdouble))
    ):
        assert_accurate(ours, exact)


@pytest.mark.parametrize("shape", SHAPES)
def test_compiled_transforms_are_accurate(shape):
    check_compiled(shape, "c8")


@pytest.mark.parametrize("shape", [(20, 90), (131,), (1024,)])
def test_double_precision(shape):
    with x64():
        check_compiled(shape, "c16")


@pytest.mark.slow
@pytest.mark.parametrize("n", [*range(1, 70), 1000, 2310, 4099, 17 * 17 * 4, 127 * 127, 100_003])
def test_every_length(n):
    check_compiled((2, n), "c8")


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_options(name):
    def transforms(library, x):
        one, two, many = (getattr(library.numpy.fft, name + suffix) for suffix in ("", "2", "n"))
        return one(x, 7, 0, "ortho"), one(x, 3, norm="forward"), two(x), many(x), many(x, (3, 8), (2, 0)), one(x[:0])

    check(transforms, normal(4, 5, 6, dtype="f4" if name == "rfft" else "c8"), tol=1e-4)


def test_helpers():
    def helpers(library, x):
        fft = library.numpy.fft
        shifts = fft.fftshift(x), fft.ifftshift(x), fft.fftshift(x, 1), fft.ifftshift(x, (0,))
        frequencies = fft.fftfreq(5), fft.fftfreq(6, x[0, 1]), fft.rfftfreq(5, 0.1), fft.rfftfreq(6, dtype=np.float16)
        return fft.hfft(x + 1j), fft.hfft(x, 5), fft.ihfft(x), fft.ihfft(x, 6, 0), fft.fft(x), shifts, frequencies

    check(helpers, np.arange(12, dtype=np.int32).reshape(3, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.fft.fft2(x + 1j * x**2),
        lambda x: jnp.fft.ifft(x),
        lambda x: jnp.fft.rfft2(x),
        lambda x: jnp.fft.rfft(x, 5),
        lambda x: jnp.fft.irfft2(x + 1j * x**2),
        lambda x: jnp.fft.irfft(x + 1j * x**2, 7),
        lambda x: cotan.scipy.fft.dct(x),
    ],
)
def test_derivatives_and_batching(function):
    with x64():
        xs = jnp.asarray(normal(3, 2, 4, dtype="f8"))
        check_grads(function, (xs[:, 0],), 2)
        assert_close(cotan.vmap(function, 1)(xs), np.stack([function(xs[:, k]) for k in range(2)]))


@pytest.mark.parametrize("name", ["dct", "idct"])
@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_cosine_transforms(name, norm):
    def transforms(fft, x):
        one, many = getattr(fft, name), getattr(fft, name + "n")
        return [
            *[one(x, n=n, axis=0, norm=norm) for n in (1, 2, 7)],
            many(x, norm=norm),
            many(x * 1j, s=(4,), norm=norm),
        ]

    x = normal(5, 6)
    for ours in transforms(cotan.scipy.fft, x), cotan.jit(lambda x: transforms(cotan.scipy.fft, x))(x):
        cotan.tree.map(assert_close, ours, transforms(scipy.fft, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.numpy.fft.rfft(x + 1j),
        lambda m, x: m.numpy.fft.fft(x, norm="unit"),
        lambda m, x: m.numpy.fft.fft(x, axis=(0, 1)),
        lambda m, x: m.numpy.fft.fft(x, -1),
        lambda m, x: m.numpy.fft.fftn(x, axes=(0, 0)),
        lambda m, x: m.numpy.fft.fftn(x, (2, 2), (0,)),
        lambda m, x: m.numpy.fft.fft2(x, axes=(0,)),
        lambda m, x: m.lax.fft(x, "FFT", (5,)),
        lambda m, x: m.lax.fft(x, "dct", (4,)),
        lambda m, x: m.scipy.fft.dct(x, type=1),
    ],
)
def test_errors(function):
    check_error(function, normal(3, 4))
