"""Fourier transforms, by cuFFT."""

import ctypes
import enum
import math
from typing import Any

import numpy as np

from cotan import lax
from cotan._backends.cuda import plan
from cotan._backends.cuda.expansions import unfilled
from cotan._backends.cuda.runtime.card import Card, Owned
from cotan._backends.cuda.runtime.libraries.binding import Call, Library, routine
from cotan._core.array import scalar_like, typeof
from cotan._core.typing import Shape
from cotan.interpreters.batching import moveaxis
from cotan.lax._fft import FftType, fft_p
from cotan.lax._opaque import foreign_call_p

library = Library(
    "cufft",
    {
        "cufftCreate": "p",
        "cufftDestroy": "i",
        "cufftSetAutoAllocation": "ii",
        "cufftMakePlanMany64": "iippllpllilp",
        "cufftSetWorkArea": "ip",
        "cufftSetStream": "ip",
        "cufftXtExec": "ippi",
    },
    out_of_memory=2,
)


class C(enum.IntEnum):
    CUFFT_FORWARD = -1
    CUFFT_INVERSE = 1
    CUFFT_C2C = 0x29
    CUFFT_R2C = 0x2A
    CUFFT_C2R = 0x2C
    CUFFT_Z2Z = 0x69
    CUFFT_D2Z = 0x6A
    CUFFT_Z2D = 0x6C


_LETTERS = {"float32": "R", "complex64": "C", "float64": "D", "complex128": "Z"}
_MOST_AXES = 3


def _half_spectrum(x: Any, lengths: Shape) -> Any:
    """Invert along all axes but the last, and drop the imaginary parts that cuFFT requires to be zero."""
    if len(lengths) > 1:
        last, first = x.ndim - 1, x.ndim - len(lengths)
        x = moveaxis(lax.fft(moveaxis(x, last, first), FftType.IFFT, lengths[:-1]), first, last)
    frequency = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)
    is_real = lax.bitwise_or(
        lax.eq(frequency, np.int32(0)), lax.eq(lax.add(frequency, frequency), np.int32(lengths[-1]))
    )
    imaginary = lax.imag(x)
    return lax.complex(lax.real(x), lax.select(is_real, lax.full_like(imaginary, 0), imaginary))


def transform(x: Any, *, fft_type: FftType, fft_lengths: Shape) -> Any:
    aval = typeof(x)
    out = fft_p.abstract(aval, fft_type=fft_type, fft_lengths=fft_lengths)
    if len(fft_lengths) > _MOST_AXES or not aval.size or min(fft_lengths) < 2:
        return NotImplemented
    kind = f"CUFFT_{_LETTERS[aval.dtype.name]}2{_LETTERS[out.dtype.name]}"
    lengths = fft_lengths[-1:] if fft_type == FftType.IRFFT else tuple(fft_lengths)
    is_inverse = fft_type in (FftType.IFFT, FftType.IRFFT)
    options = kind, lengths, math.prod(aval.shape[: aval.ndim - len(lengths)]), int(is_inverse)
    if fft_type == FftType.IRFFT:  # which overwrites its input
        operands = _half_spectrum(x, fft_lengths), unfilled(out.shape, out.dtype)
        result = foreign_call_p.bind(*operands, function=plan.Routine("fft", options), written=(0, 1))[1]
    else:
        [result] = routine("fft", options, [x], (out.shape, out.dtype))
    return lax.mul(result, scalar_like(result, 1 / math.prod(lengths))) if is_inverse else result


def prepare(card: Card, kind: str, lengths: Shape, batch: int, is_inverse: int) -> Call:
    handle, workspace = ctypes.c_int(), ctypes.c_size_t()
    library.cufftCreate(ctypes.byref(handle))
    made = Owned(card, handle.value, library.cufftDestroy)
    library.cufftSetAutoAllocation(made.handle, 0)
    sizes, dense = (ctypes.c_longlong * len(lengths))(*lengths), (None, 1, 0)
    library.cufftMakePlanMany64(
        made.handle, len(lengths), sizes, *dense, *dense, C[kind], batch, ctypes.byref(workspace)
    )

    def run(pointers: list[int], workspace: int, stream: int) -> None:
        library.cufftSetStream(made.handle, stream)
        library.cufftSetWorkArea(made.handle, workspace)
        library.cufftXtExec(made.handle, *pointers, C.CUFFT_INVERSE if is_inverse else C.CUFFT_FORWARD)

    return Call(run, workspace.value)
