"""The discrete Fourier transform as a primitive."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotan._core import dtypes
from cotan._core.array import Array, to_array
from cotan._core.avals import ShapedArray, canonicalize_shape
from cotan._core.sizes import max_dim
from cotan._core.source import with_user_line
from cotan._core.typing import ArrayLike, Shape
from cotan.interpreters import ad, batching
from cotan.lax._arithmetic import mul
from cotan.lax._builtin import Builtin
from cotan.lax._convert import conj, convert
from cotan.lax._formula import Term
from cotan.lax._typed import counting

__all__ = ["FftType", "fft", "fft_p"]


class FftType(enum.IntEnum):
    """Forward or inverse, and between complex arrays or between a real one and half of its spectrum."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def _halved(shape: Shape) -> Shape:
    """The shape of the spectrum of a real array."""
    return (*shape[:-1], shape[-1] // 2 + 1 if shape[-1] else 0)


def _multiplicities(spectrum: ShapedArray, length: int) -> Term:
    """How many frequencies each entry of half a spectrum stands for."""
    k = Term(counting((*[1] * (spectrum.ndim - 1), spectrum.shape[-1]), spectrum.ndim - 1))
    return 2 - ((k == 0) | (2 * k == length)).astype(dtypes.to_real(spectrum.dtype))


class Fft(Builtin):
    """A transform over the last `len(fft_lengths)` axes."""

    linear = True

    def abstract(self, x: ShapedArray, *, fft_type: FftType, fft_lengths: Shape) -> ShapedArray:
        wanted = (dtypes.float32, dtypes.float64) if fft_type == FftType.RFFT else (dtypes.complex64, dtypes.complex128)
        if x.dtype not in wanted:
            raise ValueError(f"{FftType(fft_type).name} takes {wanted[0]} or {wanted[1]}, got {x.dtype}.")
        batch = x.shape[: x.ndim - len(fft_lengths)]
        expected = _halved(fft_lengths) if fft_type == FftType.IRFFT else fft_lengths
        if not fft_lengths or x.shape != batch + expected:
            raise ValueError(
                f"{FftType(fft_type).name} of lengths {fft_lengths} needs last axes {expected}, got {x.shape}."
            )
        if fft_type == FftType.IRFFT:
            return x.update(batch + fft_lengths, dtypes.to_real(x.dtype), False)
        return x.update(_halved(x.shape) if fft_type == FftType.RFFT else x.shape, dtypes.to_complex(x.dtype), False)

    def reference(self, x: np.ndarray, *, fft_type: FftType, fft_lengths: Shape) -> np.ndarray:
        if not x.size:
            out = self.abstract(ShapedArray(x.shape, x.dtype), fft_type=fft_type, fft_lengths=fft_lengths)
            return np.zeros(out.shape, out.dtype)
        name = FftType(fft_type).name.lower()
        if len(fft_lengths) == 1:
            return getattr(np.fft, name)(x, fft_lengths[0])
        return getattr(np.fft, name + "n")(x, fft_lengths, range(-len(fft_lengths), 0))

    def expand(self, x: Any, *, fft_type: FftType, fft_lengths: Shape) -> Array:
        from cotan.lax._algorithms import fourier

        x = to_array(x)
        out = self.abstract(x.aval, fft_type=fft_type, fft_lengths=fft_lengths)
        return fourier.transform(x, out, fft_lengths, inverse=fft_type in (FftType.IFFT, FftType.IRFFT))

    def transpose(self, cotangent: Any, x: Any, *, fft_type: FftType, fft_lengths: Shape) -> list[Any]:
        if type(cotangent) is ad.Zero:
            return [None]
        if fft_type in (FftType.FFT, FftType.IFFT):  # Their matrices are symmetric.
            return [self.bind(cotangent, fft_type=fft_type, fft_lengths=fft_lengths)]
        size = max_dim(math.prod(fft_lengths), 1)
        if fft_type == FftType.RFFT:
            spectrum = to_array(cotangent)
            weights = size / _multiplicities(spectrum.aval, fft_lengths[-1])
            weighted = mul(conj(spectrum), weights.astype(spectrum.dtype).value)
            return [self.bind(weighted, fft_type=FftType.IRFFT, fft_lengths=fft_lengths)]
        spectrum = self.bind(cotangent, fft_type=FftType.RFFT, fft_lengths=fft_lengths)
        return [mul(conj(spectrum), (_multiplicities(x.aval, fft_lengths[-1]) / size).astype(spectrum.dtype).value)]

    def batch(self, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> tuple[Any, int]:
        return self.bind(batching.moveaxis(args[0], dims[0], 0), **params), 0


fft_p = Fft("fft")


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """The Fourier transform over the last axes, whose lengths in the signal (not its spectrum) are `fft_lengths`."""
    if not isinstance(fft_type, (str, FftType)):
        raise TypeError(with_user_line(f"fft_type must be an FftType or its name, got {fft_type!r}."))
    if isinstance(fft_type, str):
        if fft_type.upper() not in FftType.__members__:
            raise ValueError(with_user_line(f"Unknown FFT type {fft_type!r}. Use 'fft', 'ifft', 'rfft' or 'irfft'."))
        fft_type = FftType[fft_type.upper()]
    x = to_array(x)
    dtype = dtypes.to_inexact(x.dtype) if fft_type == FftType.RFFT else dtypes.to_complex(x.dtype)
    if x.dtype != dtype:
        x = convert(x, dtype)
    lengths = canonicalize_shape(fft_lengths)
    return fft_p.bind(x, fft_type=fft_type, fft_lengths=lengths) if lengths else x
