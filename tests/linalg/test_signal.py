"""`scipy.signal`, `ndimage`, `interpolate`, `cluster` and `integrate`, against SciPy and JAX."""

import numpy as np
import pytest
import scipy.interpolate
import scipy.signal
from matrices import normal, slow
from oracle import assert_close, check, check_error, lookup

import cotan
from cotan.scipy import signal
from cotan.scipy.interpolate import RegularGridInterpolator


def as_scipy(function, *args):
    expected = cotan.tree.leaves(function(scipy.signal, *args))
    for ours in function(signal, *args), cotan.jit(lambda *args: function(signal, *args))(*args):
        for x, y in zip(cotan.tree.leaves(ours), expected, strict=True):
            assert_close(x, y.astype(np.complex64 if y.dtype.kind == "c" else np.float32), 1e-4)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    "shapes", [((9,), (4,)), ((2,), (5,)), ((5, 6), (2, 3)), ((2, 3), (4, 5)), ((3, 4, 5), (2, 1, 3))]
)
def test_convolution(shapes, mode):
    def products(S, x, y):
        flat = [S.convolve2d(x, y, mode), S.correlate2d(x, y, mode)] if x.ndim == 2 else []
        return S.convolve(x, y, mode), S.correlate(x, y, mode), S.fftconvolve(x, y, mode), flat

    as_scipy(products, normal(*shapes[0]), normal(*shapes[1], dtype="c8" if len(shapes[0]) == 2 else "f4"))


def test_fftconvolve_along_an_axis():
    as_scipy(lambda S, x, y: S.fftconvolve(x, y, "same", axes=1), normal(3, 8), normal(1, 3))


def test_detrend():
    as_scipy(lambda S, x: [S.detrend(x), S.detrend(x, 0, "constant"), S.detrend(x, 0, bp=[1, 4])], normal(9, 5))


@pytest.mark.parametrize(
    "options",
    [
        slow({"nperseg": 8}),
        {"nperseg": 7, "noverlap": 2, "nfft": 11, "fs": 3.0, "detrend": "linear"},
        {"nperseg": 8, "window": ("tukey", 0.3), "return_onesided": False, "detrend": False},
        slow({"nperseg": 6, "window": np.hamming(6), "detrend": lambda x: x * 2}),
    ],
)
def test_spectra(options):
    inverse = {name: value for name, value in options.items() if name not in ("detrend", "return_onesided")}

    def spectra(S, x):
        z = S.stft(x, axis=0, **options)
        back = S.istft(z[2], freq_axis=0, input_onesided=options.get("return_onesided", True), **inverse)[1]
        edges = [
            S.stft(x.T, boundary=boundary, padded=False, **options) for boundary in (None, "odd", "even", "constant")
        ]
        cross = S.csd(x.T, x.T[::-1, :30], scaling="spectrum", average="median", **options)
        return z, back, edges, S.welch(x, axis=0, **options), cross

    as_scipy(spectra, normal(41, 2))


def test_spectra_have_jax_types():
    def spectra(library, x):
        S = lookup(library, "scipy.signal")
        return (
            S.istft(S.stft(x, nperseg=8)[2]),
            S.csd(x, None, nperseg=8),
            S.welch(x + 1j, nperseg=8, return_onesided=False),
        )

    check(spectra, np.arange(32, dtype=np.int32), tol=1e-4)


@pytest.mark.parametrize("mode", ["constant", "nearest", "mirror", "reflect", "wrap"])
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_map_coordinates(mode, dtype):
    def sample(library, image, points):
        return [lookup(library, "scipy.ndimage").map_coordinates(image, points, order, mode, 2) for order in (0, 1)]

    check(sample, (normal(3, 4) * 20).astype(dtype), np.round(normal(2, 60) * 20) / 4)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("fill_value", [np.nan, None])
def test_grid_interpolation(method, fill_value):
    grid, values, points = (np.float32([-1, 0, 2]), np.float32([1, 0.5, 0, -2])), normal(3, 4, 2), normal(5, 4, 2)
    ours = RegularGridInterpolator(grid, values, method, fill_value=fill_value)
    expected = scipy.interpolate.RegularGridInterpolator(grid, values, method, False, fill_value)(points).astype("f4")
    assert_close(ours((points[..., 0], points[..., 1])), expected)
    assert_close(cotan.jit(lambda f, x: f(x))(ours, points), expected)


def test_quantisation_and_integration():
    def results(library, x):
        vq = lookup(library, "scipy.cluster.vq").vq
        return vq(x, x[:3] + 0.1), vq(x[:, 0], x[0]), library.scipy.integrate.trapezoid(x, dx=0.5, axis=0)

    check(results, normal(9, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda S, x: S.convolve(x, x[0]),
        lambda S, x: S.convolve(x, x.T),
        lambda S, x: S.convolve(x, x, "middle"),
        lambda S, x: S.fftconvolve(x, x.T, "valid"),
        lambda S, x: S.convolve2d(x, x, boundary="wrap"),
        lambda S, x: S.detrend(x, bp=[99]),
        lambda S, x: S.stft(x, nperseg=4, noverlap=4),
        lambda S, x: S.welch(x, nperseg=4, nfft=2),
        lambda S, x: S.istft(x[0]),
    ],
)
def test_errors(function):
    check_error(lambda library, x: function(lookup(library, "scipy.signal"), x), normal(3, 8))
