"""Convolution, detrending and spectral analysis."""

from cotan.scipy.signal._convolution import convolve, convolve2d, correlate, correlate2d, fftconvolve
from cotan.scipy.signal._spectral import csd, detrend, istft, stft, welch

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "csd",
    "detrend",
    "fftconvolve",
    "istft",
    "stft",
    "welch",
]
